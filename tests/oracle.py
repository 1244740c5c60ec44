"""What h5py alone sees in a file, as plain data that two files can be compared by."""

import contextlib

import h5py
import numpy as np
from h5py import h5t

import chunkflow


def there_and_back(source, **options):
    """Convert, verify and export a file, check that nothing has changed, and return the store."""
    store, copy = source.with_name("there.zarr"), source.with_name("back.h5")
    chunkflow.convert(source, store, **options)
    assert chunkflow.verify(store, source).problems == []
    assert all("kept as a link" in line for line in chunkflow.export(store, copy).omissions)
    assert contents(copy) == contents(source)
    assert chunkflow.verify(store, copy).problems == []
    return store


def contents(path):
    with contextlib.chdir(path.parent), h5py.File(path) as file:
        homes, facts = {file["/"]: b""}, {"user block": path.read_bytes()[: file.userblock_size]}
        _walk(file["/"], homes, facts)
        items = list(homes)
        for item in items:  # grows with what only references lead to
            where, known = homes[item], len(homes)
            facts[where] = _object(item, homes)
            for name in item.attrs:
                attribute = item.attrs.get_id(name)
                value = _value(lambda item=item, name=name: item.attrs[name], item.file, homes)
                facts[where, name] = (_type(attribute.get_type()), attribute.shape, value)
            for found in list(homes)[known:]:
                _walk(found, homes, facts)
            items += list(homes)[known:]
    return facts


def _walk(top, homes, facts):
    groups = [top] if isinstance(top, h5py.Group) else []
    for group in groups:
        for name in sorted(group.id):
            where, kind = homes[group] + b"/" + name, group.id.links.get_info(name).type
            if kind == h5py.h5l.TYPE_SOFT or (item := _open(group, name)) is None:
                facts[where] = group.id.links.get_val(name)
            elif homes.setdefault(item, where) != where:
                facts[where] = ("hard link", homes[item])
            elif isinstance(item, h5py.Group):
                groups.append(item)


def _open(group, name):
    with contextlib.suppress(KeyError):
        return group[name]


def _object(item, homes):
    if isinstance(item, h5py.Group):
        return "group"
    if isinstance(item, h5py.Datatype):
        return _type(item.id)
    stored = item.id.get_type()
    values = _value(lambda: item[()], item.file, homes)
    if values == "unreadable" and stored.get_class() not in (h5t.REFERENCE, h5t.STRING):
        raw = np.zeros(item.shape, f"V{stored.get_size()}")
        item.id.read(h5py.h5s.ALL, h5py.h5s.ALL, raw, stored)
        values = raw.tobytes()
    is_number = stored.get_class() in (h5t.INTEGER, h5t.FLOAT) and stored.get_size() <= 8
    fill = _value(lambda: item.fillvalue, item.file, homes) if is_number else None
    return _type(stored), stored.committed(), item.shape, item.maxshape, fill, values


def _type(stored):
    kind = stored.get_class()
    if kind == h5t.COMPOUND:
        return stored.get_size(), [
            (
                stored.get_member_name(n),
                stored.get_member_offset(n),
                _type(stored.get_member_type(n)),
            )
            for n in range(stored.get_nmembers())
        ]
    if kind in (h5t.ARRAY, h5t.VLEN):
        return kind == h5t.ARRAY and stored.get_array_dims(), _type(stored.get_super())
    if kind == h5t.STRING:
        return stored.is_variable_str(), stored.get_size(), stored.get_cset(), stored.get_strpad()
    return _Equal(stored.copy())


class _Equal:
    def __init__(self, stored):
        self.stored = stored

    def __eq__(self, other):
        return isinstance(other, _Equal) and self.stored.equal(other.stored)


def _value(read, file, homes):
    def plain(value):
        if isinstance(value, h5py.Reference):
            if not value:
                return None
            is_region = isinstance(value, h5py.RegionReference)
            home = homes.setdefault(file[value], b"unlinked %d" % len(homes))
            return home, is_region and plain(file[value][value])
        if isinstance(value, str | bytes | h5py.Empty):
            return repr(value)
        array = np.asarray(value)
        if array.dtype.names:
            return [plain(array[name]) for name in array.dtype.names]
        if array.dtype.hasobject or array.dtype.char in "gG":
            each = plain if array.dtype.hasobject else repr
            return array.shape, list(map(each, array.flat))
        return array.shape, array.tobytes()

    try:
        value = read()
    except (OSError, TypeError, ValueError):
        return "unreadable"
    return plain(value)

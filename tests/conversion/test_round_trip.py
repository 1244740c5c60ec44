"""Generated HDF5 trees, and the names of axes, go there and back."""

import tempfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import xarray
from hypothesis import given, settings
from hypothesis import strategies as st

import chunkflow
from tests.oracle import there_and_back

NAMES = st.sampled_from(["a", "A", "b", "..", "zarr.json", "__c", "é\\", "%41", "row", "a_1", "c"])
ATTRIBUTE_NAMES = NAMES | st.sampled_from(["_FillValue", "chunkflow", "units", "scale_factor"])
NUMBERS = st.sampled_from(["?", "i1", ">u2", "i4", ">i8", "u8", "f2", ">f4", "f8", "c8", ">c16"])
FIXED = NUMBERS | st.sampled_from(
    ["S1", "S5", "V3", h5py.string_dtype("utf-8", 4), h5py.enum_dtype({"x": 0, "y": 9}, "u1")]
)
VARIABLE = st.sampled_from(
    [h5py.string_dtype(), h5py.string_dtype("ascii"), h5py.vlen_dtype("f4"), h5py.ref_dtype]
)
SHAPES = st.lists(st.integers(0, 6), max_size=3).map(tuple)


def compounds(members):
    fields = st.tuples(NAMES, members, st.sampled_from([(), (), (2,), (2, 3)]))
    return st.lists(fields, min_size=1, max_size=4, unique_by=lambda field: field[0])


# h5py does not write strings or ragged arrays inside array types reliably, so those are left out.
TYPES = st.one_of(
    FIXED,
    VARIABLE,
    compounds(st.recursive(FIXED, compounds, max_leaves=3)),
    st.tuples(VARIABLE, FIXED, VARIABLE).map(lambda types: list(zip("uvw", types, strict=True))),
).map(np.dtype)


def values_of(dtype, shape, random, targets):
    values = np.zeros(shape, dtype)
    if dtype.names:
        for name in dtype.names:
            values[name] = values_of(dtype[name].base, values[name].shape, random, targets)
    elif dtype.hasobject:
        for index in np.ndindex(shape):
            raw = random.integers(1, random.choice([128, 256]), 4 * random.integers(1, 4), np.uint8)
            if h5py.check_ref_dtype(dtype):
                values[index] = targets[raw[0] % len(targets)].ref
            else:
                values[index] = raw.tobytes() if h5py.check_string_dtype(dtype) else raw.view("f4")
    else:
        raw = random.integers(0, 2 if dtype.kind == "b" else 256, values.nbytes, np.uint8)
        values = np.ndarray(shape, dtype, raw)
    return values


def add_dataset(draw, group, name, random, targets):
    dtype, shape = draw(TYPES), draw(SHAPES)
    options = {}
    if shape and draw(st.booleans()):
        options["maxshape"] = tuple(draw(st.sampled_from([None, length + 4])) for length in shape)
        options["chunks"] = tuple(draw(st.integers(1, 4)) for _ in shape)
        options["compression"] = draw(st.sampled_from([None, "gzip", "lzf"]))
    if dtype.kind in "iuf" and draw(st.booleans()):
        options["fillvalue"] = values_of(dtype, (), random, targets)
    dataset = group.create_dataset(name, shape, dtype, **options)
    part = tuple(slice(draw(st.sampled_from([0, 0, length // 2])), length) for length in shape)
    values = values_of(dtype, np.empty(shape)[part].shape, random, targets)
    if values.size:
        dataset.write_direct(np.ascontiguousarray(values).reshape(values.shape), None, part or None)
    return dataset


@settings(max_examples=60)
@given(st.data())
def test_any_tree(data):
    draw, random = data.draw, np.random.default_rng(data.draw(st.integers(0, 999)))
    with tempfile.TemporaryDirectory() as folder:
        options = {"libver": draw(st.sampled_from(["earliest", "latest"]))}
        options |= {
            "track_order": draw(st.booleans()),
            "userblock_size": draw(st.sampled_from([0, 512])),
        }
        with h5py.File(Path(folder, "in.h5"), "w", **options) as file:
            groups, items = [file["/"]], [file["/"]]
            for _ in range(draw(st.integers(1, 8))):
                group, name = draw(st.sampled_from(groups)), draw(NAMES)
                kind = draw(
                    st.sampled_from([*["dataset"] * 4, "group", "hard", "soft", "null", "type"])
                )
                if name in list(group):
                    continue
                if kind == "dataset":
                    items.append(add_dataset(draw, group, name, random, items))
                elif kind == "group":
                    groups.append(group.create_group(name))
                    items.append(groups[-1])
                elif kind == "hard":
                    group[name] = draw(st.sampled_from(items))
                elif kind == "soft":
                    group[name] = h5py.SoftLink(
                        "/".join(draw(st.lists(NAMES, min_size=1, max_size=2)))
                    )
                else:
                    is_null = kind == "null"
                    group[name] = h5py.Empty(draw(TYPES)) if is_null else np.dtype(draw(FIXED))
                    items.append(group[name])
            shapes = [item.shape for item in items if isinstance(item, h5py.Dataset)]
            for item in items:
                for name in draw(st.lists(ATTRIBUTE_NAMES, max_size=2, unique=True)):
                    dtype = draw(TYPES)
                    item.attrs.create(
                        name, values_of(dtype, draw(SHAPES), random, items), dtype=dtype
                    )
            if len(file) > 1 and draw(st.booleans()):
                # References may still lead to it, and a group that has no name keeps it.
                keeper, name = (
                    file.create_group("keeper"),
                    draw(st.sampled_from(sorted({*file} - {"keeper"}))),
                )
                keeper["itself"] = keeper
                file.move(name, "keeper/moved")
                del file["keeper"]
                shapes = []
        options = {"chunks": draw(st.sampled_from([None, 1, 2]))}
        has_rows = any(shape and shape[0] > 1 for shape in shapes)
        if has_rows and draw(st.booleans()):
            options["shuffle_columns"] = "*"
        there_and_back(Path(folder, "in.h5"), **options)


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("way", ["direct", "converted", "packed"])
def test_an_export_has_the_dimension_names_of_xarray(tmp_path, target, way, zarr_format):
    axes = {"a": ("t", "é"), "b": ("row", "col"), "c": ("dim_0", "dim_1"), "row": ("row",)}
    arrays = {name: (names, np.ones([2] * len(names))) for name, names in axes.items()}
    store = tmp_path / "xarray.zarr"
    xarray.Dataset(arrays).to_zarr(store, zarr_format=zarr_format, consolidated=False)
    if way != "direct":
        store = chunkflow.convert(store, target, pack=way == "packed").target
    copy = chunkflow.export(store, tmp_path / "back.h5").target
    with h5py.File(copy) as file:
        assert {name: tuple(axis.label for axis in file[name].dims) for name in file} == axes
    tree = chunkflow.open_datatree(copy)
    assert {name: tree[name].dims for name in axes} == axes
    assert chunkflow.verify(store, copy).problems == []
    with h5py.File(copy, "a") as file:
        file["a"].dims[0].label = "other"
    assert "/a@DIMENSION_LABELS" in str(chunkflow.verify(store, copy))

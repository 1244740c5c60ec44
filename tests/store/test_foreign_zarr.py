"""All of another program's store is carried or named, and none of it is read in two versions."""

import json
import pickle

import numpy as np
import pytest
import zarr
from zarr.storage import LocalStore

import chunkflow
from chunkflow import ChunkflowError
from chunkflow.base.errors import ChunkflowWarning
from tests.helpers import assert_same

VALUES = np.arange(40)


@pytest.fixture
def source(tmp_path):
    zarr.open_group(tmp_path / "in.zarr", mode="w").create_array("x", data=VALUES)
    return tmp_path / "in.zarr"


@pytest.mark.parametrize("place", [str, LocalStore])
def test_arrays_that_zarr_does_not_list_are_carried(source, target, place):
    zarr.create_array(source / "plain/deeper/y", data=VALUES + 1)
    zarr.create_array(source / "older", data=VALUES + 2, zarr_format=2)
    group = zarr.open_group(source / "plain/group", zarr_format=2, attributes={"a": 1})
    group.create_array("z", data=VALUES + 3)
    zarr.create_array(source / "plain/group/newer", data=VALUES + 4)
    zarr.open_group(source / "stale").create_array("early", data=VALUES + 5)
    zarr.consolidate_metadata(source / "stale")
    zarr.create_array(source / "stale/late", data=VALUES + 6)
    (source / "notes").mkdir()
    for name in ("notes/read.me", "LICENSE"):
        (source / name).write_text("no array")
    names = ["x", "plain/deeper/y", "older", "plain/group/z", "plain/group/newer"]
    names += ["stale/early", "stale/late"]
    report = chunkflow.convert(place(source), target)
    assert (sorted(report.arrays), report.skipped) == (sorted(names), {})
    copy = zarr.open_group(target, mode="r")
    for number, name in enumerate(names):
        assert_same(copy[name][:], VALUES + number)
    assert copy["plain/group"].attrs["a"] == 1


def without(name):
    def spoil(file):
        file.write_text(
            json.dumps({k: v for k, v in json.loads(file.read_text()).items() if k != name})
        )

    return spoil


SPOILED = {
    "no fill value": without("fill_value"),
    "no node type": without("node_type"),
    "no JSON": lambda file: file.write_text('{"zarr_fo'),
    "an unknown codec": lambda file: file.write_text(file.read_text().replace("zstd", "other")),
    "deleted": lambda file: file.unlink(),
}


@pytest.mark.parametrize("spoil", SPOILED.values(), ids=SPOILED)
def test_an_array_with_broken_metadata_is_named(source, target, spoil):
    zarr.create_array(source, name="g/broken", data=VALUES)
    spoil(source / "g/broken/zarr.json")
    with pytest.raises(ChunkflowError, match=r"/g/broken: .*metadata"):
        chunkflow.convert(source, target)
    with pytest.raises(ChunkflowError, match="g/broken"):
        chunkflow.open_dataset(source)
    assert_same(chunkflow.open_dataset(source, columns="x").take(slice(None))["x"], VALUES)
    report = chunkflow.convert(source, target, skip_unreadable=True)
    assert (list(report.arrays), list(report.skipped)) == (["x"], ["/g/broken"])


@pytest.mark.parametrize("dtype", ["M8[s]", "m8[ns]", ">M8[D]", "f4", "S2"])
def test_a_null_fill_value_reads_as_in_zarr(tmp_path, target, dtype):
    array = zarr.create_array(tmp_path / "a", shape=(4,), chunks=(2,), dtype=dtype, zarr_format=2)
    array[:2] = np.arange(1, 3).astype(dtype)
    document = json.loads((file := tmp_path / "a/.zarray").read_text())
    file.write_text(json.dumps(document | {"fill_value": None}))
    expected = zarr.open_array(file.parent)[:]
    assert_same(chunkflow.load(file.parent, "data"), expected)
    assert_same(
        zarr.open_array(chunkflow.convert(file.parent, target).target / "data")[:], expected
    )


def write(store, values, **options):
    group = zarr.open_group(store, mode="w", zarr_format=options.pop("zarr_format", 3))
    return group.create_array("x", data=values, chunks=(10,), **options)


@pytest.mark.parametrize(
    "options", [{}, {"zarr_format": 2}, {"shards": (20,)}, {"compressors": zarr.codecs.GzipCodec()}]
)
@pytest.mark.parametrize("values", [VALUES / 2, -VALUES, -np.arange(50)])
def test_an_array_that_is_written_anew(target, options, values):
    write(target, VALUES, **options)
    ds = chunkflow.open_dataset(target)
    pickled = pickle.dumps(ds)
    write(target, values, **options)
    for reader in (ds, pickle.loads(pickled)):
        with pytest.raises(ChunkflowError, match="replaced or removed"):
            reader.take([35])


def test_a_remote_one_of_another_type_after_pickling(target):
    write(target, VALUES)
    pickled = pickle.dumps(chunkflow.open_dataset(LocalStore(target)))
    assert pickle.loads(pickled).take([35], cache=False)["x"] == [35]
    write(target, VALUES / 2)
    with pytest.raises(ChunkflowError, match="replaced or removed"):
        pickle.loads(pickled).take([35])


@pytest.mark.parametrize("rows", [5, 35])
def test_one_that_gains_rows_or_attributes_is_still_read(target, rows):
    array = write(target, VALUES[:rows])
    ds = chunkflow.open_dataset(target)
    for change in (lambda: array.append(VALUES), lambda: array.attrs.update(unit="m")):
        change()
        assert_same(ds.take(slice(None), cache=False)["x"], VALUES[:rows])


@pytest.mark.parametrize(
    ("old", "new", "options"),
    [
        (VALUES // 10, VALUES // 10 * 2, {}),
        (VALUES // 10, VALUES // 10 * 2, {"zarr_format": 2}),
        (VALUES[:5], -VALUES, {}),
        (VALUES[:25] // 10, VALUES // 10 * 2, {"shards": (100,)}),
        (VALUES[:5], VALUES, {"attributes": {"scale_factor": 2}}),
    ],
)
def test_one_without_a_first_chunk_or_within_one_file_is_written_anew(target, old, new, options):
    write(target, old, **options | {"attributes": {}})
    ds = chunkflow.open_dataset(target)
    pickled = pickle.dumps(ds)
    write(target, new, **options)
    for reader in (ds, pickle.loads(pickled)):
        with pytest.raises(ChunkflowError, match="replaced or removed"):
            reader.take([len(old) - 1])


def test_a_remote_one_of_another_scale_after_pickling(target):
    write(target, VALUES, attributes={"scale_factor": 1})
    pickled = pickle.dumps(chunkflow.open_dataset(LocalStore(target)))
    write(target, VALUES * 2, attributes={"scale_factor": 0.5})
    with pytest.raises(ChunkflowError, match="replaced or removed"):
        pickle.loads(pickled).take([35])


def test_one_that_is_resized_and_filled_later_is_still_read(target):
    array = write(target, VALUES[:22], shards=(100,))
    ds = chunkflow.open_dataset(target)
    array.resize((100,))
    assert ds.take([1], cache=False)["x"] == [1]
    array[22:] = 3
    array.append(VALUES)
    assert_same(ds.take(slice(None), cache=False)["x"], VALUES[:22])


@pytest.mark.parametrize("name", ["logs/1", "raw/2020", "notes/1.0"])
def test_a_file_that_is_only_named_like_a_chunk(source, target, name):
    zarr.create_array((source / name).with_name("y"), data=VALUES)
    (source / name).write_text("no chunk")
    with pytest.warns(ChunkflowWarning, match=name):
        assert len(chunkflow.open_dataset(source).columns) == 2
    with pytest.warns(ChunkflowWarning, match=name):
        (omission,) = chunkflow.convert(source, target).omissions
    assert name in omission
    with pytest.warns(ChunkflowWarning, match=name):
        assert chunkflow.verify(target, source)


def test_an_array_of_format_2_that_lost_its_metadata(source):
    zarr.create_array(source / "old", data=VALUES, zarr_format=2, attributes={"unit": "m"})
    (source / "old/.zarray").unlink()
    with pytest.raises(ChunkflowError, match="no metadata; restore it"):
        chunkflow.open_dataset(source)

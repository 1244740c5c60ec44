"""`convert(shuffle=True)` moves all columns alike, and `verify` and `export` undo it."""

import h5py
import netCDF4
import numpy as np
import pandas as pd
import pytest
import zarr
from click.testing import CliRunner

import chunkflow
from chunkflow import ChunkflowError
from chunkflow.cli.main import main
from chunkflow.transforms.buckets import Buckets
from tests.helpers import (
    assert_rows,
    assert_same,
    flip,
    forget_stamps,
    read_with_tensorstore,
    read_with_zarr,
    shard_files,
    smallest_budget,
    snapshot,
    write_hdf5,
)
from tests.oracle import contents, there_and_back

pytestmark = pytest.mark.slow


def assert_shuffled(store, arrays, index="source_row"):
    rows = read_with_tensorstore(store, index)
    assert sorted(rows) == list(range(len(rows))) != rows.tolist()
    assert_rows({name: read_with_zarr(store, name) for name in arrays}, arrays, rows)
    return rows


def test_columns_stay_aligned_and_rows_are_mixed_from_end_to_end(hdf5, data, target):
    report = chunkflow.convert(hdf5, target, shuffle=True, chunks=10)
    rows = assert_shuffled(target, data)
    assert abs(np.corrcoef(rows, np.arange(1003))[0, 1]) < 0.1
    assert np.mean(np.abs(np.diff(rows))) > 300
    assert report.shuffled == ["id", "nested/tokens", "source_row", "x"]
    assert report.files == sum(path.is_file() for path in target.rglob("*"))
    assert chunkflow.open_dataset(target).columns == list(data)
    batch = chunkflow.open_dataset(target, columns=["*", "source_row"]).take([4, 900])
    assert_rows(batch, data, batch["source_row"])


def test_no_part_or_join_of_shuffled_stores_passes_for_rows_in_order(hdf5, tmp_path):
    stores = [chunkflow.convert(hdf5, tmp_path / name, shuffle=True).target for name in "ab"]
    both = chunkflow.convert(stores, tmp_path / "both").target
    for source in (stores[0], stores, both, stores[0] / "nested", stores[0] / "id"):
        with pytest.raises(ChunkflowError, match="without shuffle"):
            chunkflow.open_dataset(source).sequences(4)
    for part in (both, stores[0] / "nested"):
        assert "in a random order" in str(chunkflow.export(part, tmp_path / "x.h5", overwrite=True))


def test_a_seed_alone_is_refused(hdf5, target):
    with pytest.raises(ChunkflowError, match="Add shuffle=True"):
        chunkflow.convert(hdf5, target, seed=7)


def test_the_order_follows_from_the_seed_alone(hdf5, tmp_path):
    def order(name, **options):
        return read_with_zarr(
            chunkflow.convert(hdf5, tmp_path / name, shuffle=True, **options).target, "id"
        ).tolist()

    assert (
        order("a") == order("b", memory_budget="2MiB", chunks=7, include="id") != order("c", seed=1)
    )
    assert order("d")[:6] == [347, 642, 457, 120, 295, 796]


@pytest.mark.parametrize(
    ("shape", "chunks", "options"),
    [
        ((3000, 100), (50, 100), {}),
        ((3000, 100), (3000, 1), {"chunks": 40}),
        ((300_000,), None, {"chunks": 1000, "shards": 7000}),
        ((9, 200, 200), (1, 50, 50), {"chunks": (1, 20, 200), "shards": (2, 40, 200)}),
    ],
)
def test_the_smallest_budget_goes_there_and_back(tmp_path, target, shape, chunks, options):
    def in_smallest_budget(function, *arguments, **options):
        with pytest.raises(ChunkflowError, match="too small") as error:
            function(*arguments, **options, memory_budget=1)
        return function(*arguments, **options, memory_budget=smallest_budget(error))

    values = {"x": np.arange(np.prod(shape)).reshape(shape)}
    source = write_hdf5(tmp_path / "in.h5", values, chunks=chunks)
    in_smallest_budget(chunkflow.convert, source, target, shuffle=True, **options)
    assert_shuffled(target, values)
    assert chunkflow.verify(target, source, memory_budget="12MiB").problems == []
    (tmp_path / ".back.h5.chunkflow-scratch" / "left by a kill").mkdir(parents=True)
    in_smallest_budget(chunkflow.export, target, tmp_path / "back.h5")
    assert contents(tmp_path / "back.h5") == contents(source)
    assert {path.name for path in tmp_path.iterdir()} == {"in.h5", "out.zarr", "back.h5"}


@pytest.mark.filterwarnings("ignore:The references in")
def test_strings_records_and_unwritten_rows_go_there_and_back(tmp_path):
    texts = ["é" * (row % 50 + 90_000 * (row == 7)) for row in range(500)]
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["text"] = texts
        file["table"] = np.rec.fromarrays([np.arange(500), np.arange(500).astype("S3")])
        file.create_dataset("sparse", (500, 4), "f4", chunks=(10, 4), fillvalue=2)[100:120] = 5
        file["nothing"], file["scalar"], file["Source_Row"] = np.zeros((500, 0)), 3, np.arange(500)
        file.attrs["first"] = file["text"].regionref[:3]
    store = there_and_back(tmp_path / "in.h5", shuffle=True, memory_budget="4MiB", chunks=16)
    ds = chunkflow.open_dataset(store, columns=["text", "table", "source_row_2"])
    batch = ds.take(slice(None))
    assert batch["text"].tolist() == [texts[row] for row in batch["source_row_2"]]
    assert_same(batch["table/f0"], batch["source_row_2"])
    place = batch["source_row_2"].tolist().index(7)
    assert ds.subset(slice(place, place + 1)).nbytes > 180_000


@pytest.mark.parametrize("order", "CF")
def test_a_compressed_npz_file_is_shuffled(tmp_path, target, order):
    values = {"x": np.arange(240_000).reshape(6000, 40).copy(order)}
    np.savez_compressed(tmp_path / "in.npz", **values)
    chunkflow.convert(tmp_path / "in.npz", target, shuffle=True, memory_budget="3MiB", chunks=100)
    assert_shuffled(target, values)
    assert chunkflow.verify(target, tmp_path / "in.npz").problems == []


def test_where_lengths_differ_the_user_says_what_is_shuffled(tmp_path, target):
    train, test = {"X": np.arange(90), "y": -np.arange(90)}, {"X_test": np.arange(30)}
    source = write_hdf5(tmp_path / "in.h5", {**train, **test, "names": np.arange(9), "n": 1})
    with pytest.raises(ChunkflowError, match=r"90 rows: X, y\n.*\n.*names\n.*shuffle_columns='X'"):
        chunkflow.convert(source, target, shuffle=True)
    flags = ["--shuffle-columns", "X*", "--seed", "3"]
    result = CliRunner().invoke(main, ["convert", str(source), str(target), *flags])
    assert "In a random order: X, X_test, source_row, source_row_2, y." in result.output
    assert "(seed 3)" in CliRunner().invoke(main, ["info", str(target)]).output
    assert_shuffled(target, train)
    assert_shuffled(target, test, "source_row_2")
    assert_same(read_with_zarr(target, "names"), np.arange(9))
    assert chunkflow.verify(target, source).problems == []


def test_a_dimension_that_is_also_a_later_axis_is_not_shuffled(tmp_path, target):
    with netCDF4.Dataset(tmp_path / "in.nc", "w") as file:
        file.createDimension("station", 6)
        file.createVariable("distance", "f4", ("station", "station"))[:] = 1
        file.createVariable("height", "f4", ("station",))[:] = np.arange(6)
    with pytest.raises(ChunkflowError, match="'station' is a later axis of 'distance'"):
        chunkflow.convert(tmp_path / "in.nc", target, shuffle=True)
    chunkflow.convert(tmp_path / "in.nc", target, shuffle=True, exclude="distance")
    assert_shuffled(target, {"height": np.arange(6, dtype="f4")})


@pytest.mark.parametrize("options", [{}, {"shuffle": True, "seed": 1}, {"include": "x"}])
def test_a_shuffled_store_converted_again_still_leads_to_its_source(hdf5, data, tmp_path, options):
    first, second = tmp_path / "first.zarr", tmp_path / "second.zarr"
    chunkflow.convert(hdf5, first, shuffle=True)
    chunkflow.convert(first, second, **options)
    assert_shuffled(second, {"x": data["x"]})
    assert chunkflow.verify(second, first).problems == []
    assert chunkflow.verify(second, hdf5).problems == []


def test_verify_names_the_source_s_row_and_finds_a_wrong_or_damaged_order(
    hdf5, data, tmp_path, target
):
    chunkflow.convert(hdf5, target, shuffle=True, compression="none")
    other = write_hdf5(
        tmp_path / "other.h5", data | {"id": data["id"] + (data["id"] == 77)}, compression="gzip"
    )
    assert chunkflow.verify(target, other).problems == ["/id differs in 1 value, first in row 77."]
    forget_stamps(target)
    rows = zarr.open_array(target, path="source_row", mode="r+")
    rows[:2] = rows[:2][::-1]
    assert "/id differs in 2 values" in str(chunkflow.verify(target, hdf5))
    for wrong in (rows[1], 1003):
        rows[0] = wrong
        assert "does not name each row" in str(chunkflow.verify(target, hdf5))
        with pytest.raises(ChunkflowError, match="does not name each row"):
            chunkflow.export(target, tmp_path / "back.h5")
    flip(shard_files(target / "source_row")[0], 3)
    assert "source_row" in chunkflow.verify(target, hdf5).problems[0]
    assert not (tmp_path / "back.h5").exists()


def test_a_dry_run_gives_the_scratch_space_and_writes_nothing(hdf5, data, tmp_path, target):
    report = chunkflow.convert(hdf5, target, shuffle=True, dry_run=True)
    assert report.scratch_bytes == data["nested/tokens"].nbytes + 8 * 1003
    assert not snapshot(tmp_path)


@pytest.mark.parametrize("pack", [False, True])
def test_saved_objects_keep_their_order(tmp_path, target, pack):
    saved = {f"r{n}": {"v": n} for n in range(6)} | {"large": np.arange(40_000)}
    store = tmp_path / "in.zarr"
    chunkflow.convert(write_hdf5(tmp_path / "in.h5", {"x": np.arange(40_000)}), store)
    chunkflow.save(saved, store, "best")
    chunkflow.convert(store, target, shuffle=True, pack=pack)
    found = chunkflow.load(target, "best")
    assert_same(found.pop("large"), saved.pop("large"))
    assert found == saved
    assert chunkflow.load(target, "x")[:5].tolist() != list(range(5))
    assert chunkflow.verify(target, store).problems == []
    with pytest.raises(ChunkflowError, match="keep their order"):
        chunkflow.convert(store, target, shuffle_columns="best", overwrite=True)


def test_a_packed_store_is_shuffled_as_its_arrays(tmp_path, target):
    source = write_hdf5(tmp_path / "in.h5", {name: np.arange(4) for name in "abc"})
    packed = chunkflow.convert(source, tmp_path / "packed", pack=True).target
    chunkflow.convert(packed, target, shuffle=True, seed=1)
    found = {name: values.tolist() for name, values in chunkflow.load(target).items()}
    assert found["a"] == found["b"] == found["c"] == found["source_row"] != [0, 1, 2, 3]


@pytest.mark.filterwarnings("ignore:The default value of .track_times")
def test_a_pandas_table_is_shuffled_without_its_categories(tmp_path, target):
    frame = pd.DataFrame({"c": pd.Categorical(list("fedcba")), "n": range(6)})
    frame.to_hdf(source := tmp_path / "in.h5", key="df", format="table")
    chunkflow.convert(source, target, shuffle=True)
    found = chunkflow.load(target, "df")
    assert list(found.index) != list(frame.index)
    pd.testing.assert_frame_equal(found.sort_index(), frame)
    assert chunkflow.verify(target, source).problems == []
    with pytest.raises(ChunkflowError, match="shuffle"):
        chunkflow.open_dataset(target, group="df").sequences(2)
    pd.DataFrame(np.eye(6)).to_hdf(source, key="df", mode="w")
    with pytest.raises(ChunkflowError, match="format='table'"):
        chunkflow.convert(source, target, shuffle=True, overwrite=True)


@pytest.fixture
def pieces(monkeypatch):
    """Boxes of 16 KiB, so that a small array is very many. Gets each piece's length of box."""
    monkeypatch.setattr("chunkflow.transforms.reordered.box_nbytes", lambda *_: 2**14)
    written, add = [], Buckets.add
    monkeypatch.setattr(Buckets, "add", lambda to, *row: (written.append(to.rows), add(to, *row)))
    return written


def test_very_many_buckets_take_more_passes_and_give_the_same_order(tmp_path, request):
    values = {"x": np.arange(2**17).reshape(-1, 16)}  # 64 boxes
    source, options = write_hdf5(tmp_path / "in.h5", values), {"shuffle": True, "chunks": 120}
    plain = chunkflow.convert(source, tmp_path / "plain", **options)
    written = request.getfixturevalue("pieces")
    report = chunkflow.convert(source, tmp_path / "passes", **options)
    assert_same(assert_shuffled(report.target, values), assert_shuffled(plain.target, values))
    assert len(written) < 1400  # one pass would write 3,800
    assert report.scratch_bytes > plain.scratch_bytes


def test_strings_and_columns_of_chunks_go_there_and_back_through_heaps(tmp_path, pieces):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["text"] = ["é" * (row % 90) for row in range(2500)]
        wide = np.arange(2500 * 20).reshape(2500, 20)
        file.create_dataset("wide", data=wide, chunks=(2500, 3), compression="gzip")
    store = there_and_back(tmp_path / "in.h5", shuffle=True, chunks=16)
    rows = assert_shuffled(store, {"wide": wide})
    assert read_with_zarr(store, "text").tolist() == ["é" * (row % 90) for row in rows]
    assert len(set(pieces)) > 4  # two kinds of bucket each way, and then heaps

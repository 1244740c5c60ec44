import pickle
from xml.etree import ElementTree

import dask.array
import h5py
import numpy as np
import pytest

import chunkflow
from chunkflow import ChunkflowError
from tests.helpers import assert_rows, assert_same, joined, write_hdf5


def ids(ds):
    return ds.take(slice(None))["id"].tolist()


def test_a_dataset_describes_itself_without_reading(ds):
    assert (len(ds), ds.columns, ds.attrs) == (1003, ["id", "nested/tokens", "x"], {})
    assert "1,003 rows" in repr(ds)
    assert "x              float32  (1003, 4, 8)" in repr(ds)
    assert ds.stats.bytes_read == 0


@pytest.mark.parametrize(
    ("options", "columns"),
    [
        ({"columns": ["x", "id"]}, ["x", "id"]),
        ({"columns": "nested"}, ["nested/tokens"]),
        ({"columns": ["/x", "*"]}, ["x", "id", "nested/tokens"]),
        ({"group": "/nested/"}, ["tokens"]),
    ],
)
def test_choosing_columns(store, hdf5, options, columns):
    for source in (store, hdf5):
        assert chunkflow.open_dataset(source, **options).columns == columns


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": ["X"]}, r"No column matches 'X'. Did you mean 'x'\? Choose from: id, "),
        ({"columns": []}, "No array with rows"),
        ({"columns": [0]}, "a name or a list of names"),
        ({"group": "nest"}, "Did you mean 'nested'"),
        ({"group": "x"}, r"columns=\['x'\]"),
    ],
)
def test_choosing_wrongly(store, options, message):
    with pytest.raises(ChunkflowError, match=message):
        chunkflow.open_dataset(store, **options)


def test_columns_of_different_lengths_are_listed_and_not_guessed(tmp_path):
    lengths = {"X_train": 60, "y_train": 60, "X_test": 10, "y_test": 10, "class_names": 3}
    arrays = {name: np.zeros(length) for name, length in lengths.items()}
    source = write_hdf5(tmp_path / "in.h5", {**arrays, "version": 2})
    with pytest.raises(ChunkflowError) as error:
        chunkflow.open_dataset(source)
    for part in (
        "60 rows: X_train, y_train",
        "10 rows: X_test, y_test",
        "columns=['X_train', 'y_train']",
    ):
        assert part in str(error.value)
    assert len(chunkflow.open_dataset(source, columns="*_test")) == 10
    with pytest.raises(ChunkflowError, match="scalar"):
        chunkflow.open_dataset(source, columns=["y_test", "version"])


SELECTIONS = [
    [5, 3, 9, 3, -1, 1002],
    [7] * 45,
    [],
    slice(95, 312),
    slice(None, None, -7),
    slice(9, 2),
    range(3, 40),
    np.arange(1003) % 3 == 0,
    np.array([250, 1], np.uint8),
]


@pytest.mark.parametrize("rows", SELECTIONS)
def test_take_and_subset_keep_order_and_repeats(store, hdf5, data, rows):
    expected = data["id"][rows]
    for source in (store, hdf5):
        ds = chunkflow.open_dataset(source)
        subset = ds.subset(rows)
        assert_rows(ds.take(rows), data, expected)
        assert_same(subset["x"].compute(), data["x"][expected])
        assert_same(subset.to_xarray()["x"].values, data["x"][expected])
        assert ids(subset.subset(slice(1, None, 2))) == expected[1::2].tolist()
        assert [row for batch in subset.batches(16) for row in batch["id"]] == expected.tolist()
        assert [
            row for part in subset.partitions(rows=9) for row in part.load()["id"]
        ] == expected.tolist()
        shuffled = subset.batches(16, shuffle=True, shuffle_window=2)
        assert sorted(row for batch in shuffled for row in batch["id"]) == sorted(expected)


@pytest.mark.parametrize(
    ("rows", "kind", "message"),
    [
        ([0, 1003], IndexError, "no row 1003 in a dataset of 1,003 rows"),
        ([-1004], IndexError, "no row -1004"),
        (np.array([2**64 - 1], np.uint64), IndexError, "no row 1844"),
        ([True, False], IndexError, "one value for each"),
        ([1.5], ValueError, "whole numbers"),
        (slice(0, 2.5), ValueError, "whole numbers"),
        ([[1], [2, 3]], ValueError, "whole numbers"),
        (3, ValueError, "a list of"),
    ],
)
def test_wrong_rows(ds, rows, kind, message):
    with pytest.raises(kind, match=message) as error:
        ds.take(rows)
    assert isinstance(error.value, ChunkflowError)


def test_take_decodes_each_chunk_once_inside_the_budget(tmp_path, target):
    random = np.random.default_rng(0)
    values = random.integers(0, 4, (300_000, 30), np.uint8)
    np.save(tmp_path / "in.npy", values)
    chunkflow.convert(tmp_path / "in.npy", target, chunks=3000)
    ds = chunkflow.open_dataset(target, memory_budget="2MiB")
    rows = random.integers(0, len(values), 20_000)
    assert_same(ds.take(rows)["data"], values[rows])
    assert ds.stats.decodes == 100
    assert ds.stats.peak_bytes <= 2 * 2**20


@pytest.mark.parametrize("by", ["row", "chunk"])
def test_splits_are_disjoint_whole_and_seeded(ds, by):
    parts = [ids(part) for part in ds.split([0.8, 0.1, 0.1], by=by)]
    assert sorted(row for part in parts for row in part) == list(range(1003))
    np.testing.assert_allclose(
        list(map(len, parts)), [802.4, 100.3, 100.3], atol=1 if by == "row" else 10
    )
    assert parts == [ids(part) for part in ds.split([0.8, 0.1, 0.1], by=by)]
    assert parts != [ids(part) for part in ds.split([0.8, 0.1, 0.1], by=by, seed=1)]


def test_a_split_by_chunk_reads_only_its_own_chunks(ds):
    _, validation = ds.split([0.9, 0.1], by="chunk")
    assert len(joined(validation.batches(32, shuffle=True))["id"]) == len(validation)
    assert ds.stats.misses == 3 * 10


@pytest.mark.parametrize(
    "arguments",
    [([80, 20],), ([1.2, -0.2],), (0.8,), ([],), ([1], "user"), ([0.999, 0.001], "chunk")],
)
def test_wrong_splits(ds, arguments):
    with pytest.raises(ChunkflowError, match=r"add up to 1|by"):
        ds.split(*arguments)


def test_columns_are_dask_arrays_that_pickle_and_slice(store, hdf5, data):
    for source in (store, hdf5):
        lazy = pickle.loads(pickle.dumps(chunkflow.open_dataset(source)["x"]))
        assert isinstance(lazy, dask.array.Array)
        for key in (
            ...,
            5,
            np.s_[-3:, 1],
            np.s_[900:10:-7, ::2, None, 3],
            np.s_[[9, 2]],
            np.s_[4:4],
        ):
            assert_same(lazy[key].compute(), data["x"][key])


def test_dask_blocks_are_large_and_end_with_chunks(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file.create_dataset("x", (10**6, 100), "f4", chunks=(700, 100), compression="gzip")
    ds = chunkflow.open_dataset(tmp_path / "in.h5")
    for start in (0, 1234):
        lengths = ds.subset(slice(start, None))["x"].chunks[0]
        assert all((start + end) % 700 == 0 for end in np.cumsum(lengths)[:-1])
        assert 32 * 2**20 < max(lengths) * 400 <= 64 * 2**20


def test_a_rewritten_store_shows_its_new_values_beside_a_persisted_array(tmp_path, target):
    def rewrite(value):
        np.save(tmp_path / "in.npy", np.full(4, value))
        chunkflow.convert(tmp_path / "in.npy", target, overwrite=True)
        return chunkflow.open_dataset(target)["data"]

    old = rewrite(1).persist()
    assert (rewrite(5) - old).compute().tolist() == [4] * 4


def test_xarray_views_are_lazy_and_aligned(store, hdf5, data):
    for source in (store, hdf5):
        view = chunkflow.open_dataset(source).to_xarray()
        assert view.chunks["row"] == (1003,)
        assert_rows(
            {name: array.values for name, array in view.isel(row=[4, 2]).items()}, data, [4, 2]
        )
        tree = chunkflow.open_datatree(source)
        assert tree["nested/tokens"].chunks
        assert_same(tree["nested"]["tokens"].values, data["nested/tokens"])


def test_text_columns(tmp_path, target):
    text = np.array([f"review é {number} " * (number % 7) for number in range(500)], object)
    source = write_hdf5(tmp_path / "in.h5", {"text": text}, dtype=h5py.string_dtype())
    for path in (source, chunkflow.convert(source, target, chunks=20).target):
        ds = chunkflow.open_dataset(path)
        epoch = joined(ds.batches(33, shuffle=True, shuffle_window=3, row_index="row"))
        assert_same(epoch["text"], text[epoch["row"]])
        assert ds.nbytes > sum(map(len, text))


def test_no_rows(tmp_path, target):
    chunkflow.convert(write_hdf5(tmp_path / "in.h5", {"x": np.zeros((0, 3))}), target)
    ds = chunkflow.open_dataset(target)
    assert (
        list(ds.batches(4, shuffle=True)) == list(ds.partitions()) == list(ds.partitions(3)) == []
    )
    assert ds["x"].compute().shape == ds.take([])["x"].shape == (0, 3)
    assert [len(part) for part in ds.split([0.5, 0.5])] == [0, 0]


def test_a_notebook_gets_a_table(ds):
    page = ElementTree.fromstring(ds.subset(range(5))._repr_html_())
    rows = [[cell.text for cell in row] for row in page.iter("tr")]
    assert ["nested/tokens", "int64", "(5, 64)", "lz4"] in rows
    assert "5 rows of 1,003" in "".join(page.itertext())

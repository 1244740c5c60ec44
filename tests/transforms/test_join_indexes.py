"""Joins and shuffles of arrays that index or describe others: right, or refused by name."""

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import chunkflow
from chunkflow import ChunkflowError
from tests.helpers import write_hdf5
from tests.transforms.test_join_dimensions import routes

ALL = slice(None)
pytestmark = pytest.mark.filterwarnings("ignore:The default value of .track_times")


def cells(number, kinds="BTN", genes="abc", matrix=np.asarray):
    """As many genes and kinds as cells, so that lengths tell nothing."""
    kind = pd.Categorical.from_codes(np.roll([0, 1, 2], number), pd.Index(list(kinds), object))
    obs = pd.DataFrame({"kind": kind}, pd.Index([f"c{number}{n}" for n in range(3)], object))
    var = pd.DataFrame({"size": [1, 2, 3]}, pd.Index(list(genes), object))
    values = np.arange(9.0).reshape(3, 3) + 10 * number
    return anndata.AnnData(matrix(values), obs, var, obsm={"pca": values[:, :2]})


def write(folder, parts):
    paths = [folder / f"{number}.h5ad" for number in range(len(parts))]
    for part, path in zip(parts, paths, strict=True):
        part.write_h5ad(path)
    return paths


def read(store):
    return anndata.read_h5ad(
        chunkflow.export(store, store.with_name("back.h5"), overwrite=True).target
    )


def test_cells_with_the_same_genes_and_categories_are_joined_as_anndata_does(tmp_path, target):
    paths = write(tmp_path, parts := [cells(0), cells(1)])
    chunkflow.convert(paths, target)
    assert chunkflow.verify(target, paths).problems == []
    found, expected = read(target), anndata.concat(parts, merge="same")
    assert found.X.tolist() == expected.X.tolist()
    assert found.obsm["pca"].tolist() == expected.obsm["pca"].tolist()
    assert (found.obs.to_dict(), found.var.to_dict()) == (
        expected.obs.to_dict(),
        expected.var.to_dict(),
    )
    assert chunkflow.open_dataset(paths).take(ALL)["obs/kind/codes"].tolist() == [0, 1, 2, 2, 0, 1]


@pytest.mark.parametrize(
    ("other", "name", "message"),
    [
        ({"kinds": "BTX"}, "obs/kind/codes", "depends on the categories"),
        ({"kinds": "TBN"}, "obs/kind/codes", "depends on the categories"),
        ({"genes": "bac"}, "X", "depends on the genes in var"),
    ],
)
def test_other_genes_or_categories_are_refused_by_every_route(tmp_path, other, name, message):
    paths = write(tmp_path, [cells(0), cells(1, **other)])
    for job in routes(paths, name):
        with pytest.raises(ChunkflowError, match=message):
            job()
    with pytest.raises(ChunkflowError, match=f"{message}.*open each source by itself"):
        chunkflow.open_dataset(paths, columns=name, stack=True)
    assert [len(chunkflow.open_dataset(path, columns=name)) for path in paths] == [3, 3]
    assert len(chunkflow.open_dataset(paths, columns="obsm")) == 6


def test_a_shuffle_keeps_each_cell_with_its_labels_and_the_genes_in_order(tmp_path, target):
    (path,) = write(tmp_path, [cells(0)])
    chunkflow.convert(path, target, shuffle=True, seed=1)
    found = chunkflow.load(target)
    expected, kind = cells(0)[found["source_row"]], found["obs"]["kind"]
    assert found["X"].tolist() == expected.X.tolist() != cells(0).X.tolist()
    assert kind["categories"][kind["codes"]].tolist() == expected.obs["kind"].tolist()
    assert found["var"]["size"].tolist() == [1, 2, 3]
    with pytest.raises(ChunkflowError, match="tables such as categories"):
        chunkflow.convert(path, target, shuffle_columns="var", overwrite=True)


def ten_x(path, number):
    matrix = scipy.sparse.csc_matrix(np.eye(3) + number)
    names = {"barcodes": [b"a", b"b", b"c"], "features/id": [b"x", b"y", b"z"]}
    parts = {name: getattr(matrix, name) for name in ("data", "indices", "indptr", "shape")}
    write_hdf5(path, {f"matrix/{name}": values for name, values in (parts | names).items()})


def with_neighbours(number):
    (part := cells(number)).obsp["distances"] = np.eye(3)
    return part


def nwb(path, _):
    with h5py.File(
        write_hdf5(path, {"id": [7, 8, 9], "series/site": [2, 0], "t/x": [1, 2, 3]}), "a"
    ) as f:
        f["series/site"].attrs.update(neurodata_type="DynamicTableRegion", table=f["t"].ref)


def plain(arrays):
    return lambda path, _: write_hdf5(path, arrays)


def compressed(kind):
    return lambda path, number: cells(number, matrix=kind).write_h5ad(path)


TOKENS = {"tokens": np.arange(10) + 50, "label": [0.0, 1, 1]}
BINS = {"bins/start": [0, 9], "chroms/name": [b"1"], "pixels/count": [1, 2, 3]}
TIED = {
    "csr": (compressed(scipy.sparse.csr_matrix), "X/indptr", "obsm/pca"),
    "csc": (compressed(scipy.sparse.csc_matrix), "X/indices", "obsm/pca"),
    "neighbours": (lambda path, n: with_neighbours(n).write_h5ad(path), "obsp/distances", "X"),
    "10x": (ten_x, "matrix/indptr", "matrix/barcodes"),
    "coo": (plain({"row": [0, 1], "col": [1, 0], "shape": [3, 3], "y": [1, 2, 3]}), "row", "y"),
    "cooler": (
        plain(BINS | {"indexes/bin1_offset": [0, 1, 1, 3]}),
        "indexes/bin1_offset",
        "pixels/count",
    ),
    "nwb": (nwb, "series/site", "id"),
    "offsets": (plain(TOKENS | {"offsets": [0, 3, 4, 10]}), "offsets", "label"),
    "offsets by another name": (plain(TOKENS | {"where": [0, 3, 4, 10]}), "where", "tokens"),
    "ends": (plain(TOKENS | {"meta/episode_ends": [3, 4, 10]}), "meta/episode_ends", "tokens"),
    "starts": (plain(TOKENS | {"Start": [0, 3, 4]}), "Start", "label"),
    "pairs": (plain(TOKENS | {"offsets": [[0, 3], [3, 4], [4, 10]]}), "offsets", "tokens"),
    "from 1": (plain(TOKENS | {"offsets": [1, 4, 5]}), "offsets", "tokens"),
    "captions": (
        plain({"images": np.eye(2), "image_idx": [0, 0, 1], "n": [4, 5, 6]}),
        "image_idx",
        "images",
    ),
    "mesh": (
        plain({"vertices": np.eye(3), "faces": [[0, 1, 2]], "area": [0.5]}),
        "faces",
        "vertices",
    ),
    "row numbers": (plain(TOKENS | {"train_idx": [7, 2]}), "train_idx", "tokens"),
    "edges": (plain({"x": np.ones((4, 3)), "edge_index": [[0, 1], [1, 3]]}), "edge_index", "x"),
}


@pytest.mark.slow
@pytest.mark.parametrize(("make", "tied", "rows"), TIED.values(), ids=TIED)
def test_what_counts_rows_is_not_joined_and_those_rows_are_not_shuffled(
    tmp_path, target, make, tied, rows
):
    paths = [tmp_path / "0.h5", tmp_path / "1.h5"]
    for number, path in enumerate(paths):
        make(path, number)
    for job in routes(paths, tied):
        with pytest.raises(ChunkflowError, match="which a join would break"):
            job()
    with pytest.raises(ChunkflowError, match=f"/{tied}: it is"):
        chunkflow.convert(paths, target)
    with pytest.raises(ChunkflowError, match=r"counts on their order. Convert without shuffle"):
        chunkflow.convert(paths[0], target, shuffle_columns=rows)
    chunkflow.convert(paths[0], target)
    with h5py.File(paths[0]) as file:
        batches = chunkflow.open_dataset(target, columns=rows).batches(99, shuffle=True)
        assert len(next(iter(batches))[rows]) == len(file[rows])
        assert len(chunkflow.open_dataset(paths, columns=rows)) == 2 * len(file[rows])


def test_offsets_of_groups_are_gathered_as_rows_but_not_as_episodes(tmp_path, target):
    arrays = TOKENS | {"offsets": [0, 3, 4, 10]}
    path = write_hdf5(tmp_path / "in.h5", {f"g{n}/{k}": arrays[k] for n in (0, 1) for k in arrays})
    for exclude in (None, "*/tokens"):
        with pytest.raises(ChunkflowError, match="/offsets: it is a list of offsets"):
            chunkflow.convert(path, target, gather="g*", gather_as="episodes", exclude=exclude)
    chunkflow.convert(path, target, gather="g*")
    assert chunkflow.load(target, "offsets").tolist() == [arrays["offsets"]] * 2


def test_frames_are_compared_even_without_their_categories(tmp_path, target):
    for key, names in (("run0/df", "ab"), ("run1/df", "xy")):
        frame = pd.DataFrame({"c": pd.Categorical(list(names))})
        frame.to_hdf(tmp_path / "in.h5", key=key, format="table")
    store = chunkflow.convert(tmp_path / "in.h5", tmp_path / "in.zarr").target
    with pytest.raises(ChunkflowError, match="categories of its frame"):
        chunkflow.open_dataset([store / "run0/df/table", store / "run1/df/table"])


def test_the_shape_of_one_file_is_not_that_of_the_join(tmp_path, target):
    arrays = {"x": np.ones((4, 6)), "x_shape": [4, 6], "image_shape": [1, 2, 3]}
    paths = [write_hdf5(tmp_path / f"{number}.h5", arrays) for number in (0, 1)]
    assert list(chunkflow.convert(paths, target, skip_unreadable=True).skipped) == ["/x_shape"]
    assert chunkflow.load(target, "image_shape").tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("table", "user"),
    [
        ("classes", "y"),
        ("meta/Class_Names", "y"),
        ("site_names", "site_id"),
        ("feature_names", "x"),
        ("y@classes", "y"),
        ("/@class_names", "y"),
        ("x@columns", "x"),
        ("y@flag_meanings", "y"),
    ],
)
def test_names_are_kept_once_or_must_not_differ(tmp_path, target, table, user):
    arrays = {"x": np.ones((4, 2)), "y": [0, 1, 255, 0], "site_id": [1, 1, 0, 0]}
    owner, _, attribute = table.partition("@")
    for number, names in enumerate(([b"cat", b"dog"], [b"cat", b"dog"], [b"dog", b"cat"])):
        with h5py.File(write_hdf5(tmp_path / f"{number}.h5", arrays), "a") as file:
            (file[owner].attrs if attribute else file)[attribute or table] = names
    chunkflow.convert(tmp_path / "[01].h5", target)
    assert len(chunkflow.load(target, user)) == 8
    assert attribute or chunkflow.load(target, table).tolist() == ["cat", "dog"]
    for job in routes([tmp_path / "1.h5", tmp_path / "2.h5"], user):
        with pytest.raises(ChunkflowError, match=attribute or table.split("/")[-1]):
            job()


def test_columns_that_only_look_like_indexes_are_joined_and_shuffled(tmp_path, target):
    def arrays(number):
        table = {
            "index": [0, 1, 2, 3],
            "frame_idx": [0, 1, 0, 1],
            "start": [0, 2, 2, 3],
            "x": np.eye(4, 3),
        }
        names = {"file_names": [b"a%d" % number] * 4, "authors": [b"%d" % number] * 3}
        return (
            table
            | names
            | {"test/y": [0, 0, 1, 1, 1, 2], "test/offset": [5, 1, 3, 3, 2, 6], "rare": [0, 0, 1]}
        )

    paths = [write_hdf5(tmp_path / f"{number}.h5", arrays(number)) for number in (0, 1)]
    chunkflow.convert(paths, target)
    for name, values in arrays(0).items():
        assert len(chunkflow.load(target, name)) == 2 * len(values)
    chunkflow.convert(paths[0], target, shuffle_columns=["x", "test"], overwrite=True)
    assert chunkflow.verify(target, paths[0]).problems == []


def test_a_reference_to_shuffled_rows_is_named(tmp_path, target):
    with h5py.File(path := write_hdf5(tmp_path / "in.h5", {"x": np.arange(9) + 10}), "a") as file:
        file.attrs["train"] = file["x"].regionref[:2]
    with pytest.warns(chunkflow.ChunkflowWarning, match="/@train keep .* in source_row"):
        chunkflow.convert(path, target, shuffle=True)
    found = chunkflow.load(target)
    assert sorted(found["x"][found["source_row"] < 2]) == [10, 11]


def test_a_clock_that_ends_at_the_length_of_another_episode_is_no_offset(tmp_path, target):
    arrays = {f"demo{n}/{name}": 2 * np.arange(n) for n in (3, 4) for name in ("clock", "junk")}
    path = write_hdf5(tmp_path / "in.h5", arrays)
    chunkflow.convert(path, target, gather="demo*", gather_as="episodes", exclude="*/junk")
    assert chunkflow.load(target, "clock").tolist() == [0, 2, 4, 0, 2, 4, 6]

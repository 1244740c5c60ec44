"""`decode=True` against anndata and SciPy, on files that anndata wrote."""

import pickle
import warnings

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import chunkflow
from chunkflow import ChunkflowWarning, SourceError, UsageError
from chunkflow.transforms import regrouped
from tests.helpers import assert_same, write_hdf5
from tests.science import dense, make_cells, write_cells, write_tenx

pytestmark = pytest.mark.filterwarnings("ignore:.*autosharding")


def assert_cells(ds, batch, cells):
    """Compare a batch with the cells of its names."""
    own = cells[batch["obs/_index"].tolist()]
    assert_same(dense(batch["X"]), dense(own.X))
    assert_same(dense(batch["layers/counts"]), dense(own.layers["counts"]))
    assert_same(batch["obsm/pca"], own.obsm["pca"])
    types = pd.Categorical.from_codes(batch["obs/type"], ds.categories["obs/type"])
    assert types.astype(object).tolist() == own.obs["type"].astype(object).tolist()
    for name in ("age", "ill"):
        assert_same(batch[f"obs/{name}"], own.obs[name].to_numpy("f8", na_value=np.nan))


def assert_epoch(ds, cells, **options):
    batches = list(ds.batches(16, shuffle=True, **options))
    assert sorted(name for batch in batches for name in batch["obs/_index"]) == sorted(
        cells.obs_names
    )
    for batch in batches:
        assert_cells(ds, batch, cells)
    return batches


def assert_equal(found, expected):
    found = found[expected.obs_names].copy() if "source_row" in found.uns else found
    assert found.var_names.tolist() == expected.var_names.tolist()
    for one, other in [(found.X, expected.X), (found.layers["counts"], expected.layers["counts"])]:
        assert_same(dense(one), dense(other))
    assert_same(found.obsm["pca"], expected.obsm["pca"])
    pd.testing.assert_frame_equal(
        found.obs, expected.obs, check_index_type=False, check_categorical=False
    )


@pytest.mark.parametrize("kind", ["h5ad", "gzip", "zarr", "store", "decoded store"])
@pytest.mark.parametrize("matrix", ["csr", "dense"])
def test_batches_are_cells_with_their_labels(tmp_path, target, kind, matrix):
    cells, name = make_cells(matrix=matrix), "c.zarr" if kind == "zarr" else "c.h5ad"
    path = write_cells(
        tmp_path / name, cells, **({"compression": "gzip"} if kind == "gzip" else {})
    )
    if "store" in kind:
        path = chunkflow.convert(path, target, decode=kind != "store", chunks=5).target
    ds = pickle.loads(pickle.dumps(chunkflow.open_dataset(path, decode=True)))
    (first, *_) = assert_epoch(ds, cells, shuffle_window=3)
    assert isinstance(first["X"], scipy.sparse.csr_array) == (matrix == "csr")
    (first, *_) = assert_epoch(ds, cells, dense=True)
    assert type(first["X"]) is np.ndarray
    assert_cells(ds, ds.take([9, 0, 9, 7]), cells)
    assert ds.take([])["X"].shape == (0, 17)
    assert_epoch(ds.subset(slice(3, None, 4)), cells[3::4])
    for part in ds.partitions(3):
        assert_cells(ds, part.load(), cells)
    assert_same(dense(ds["X"].compute()), dense(cells.X))
    assert_same(dense(ds["X"][5:20:2, 3:9].compute()), dense(cells.X)[5:20:2, 3:9])
    assert_same(ds.subset([8, 2]).to_xarray()["X"].values, dense(cells.X)[[8, 2]])


def test_a_sparse_column_has_sparse_blocks_casts_and_a_shape(tmp_path):
    cells = make_cells(3000, 400)
    ds = chunkflow.open_dataset(write_cells(tmp_path / "c.h5ad", cells), decode=True)
    assert scipy.sparse.issparse(ds["X"].blocks[0].compute())
    assert "sparse float32  (3000, 400)" in repr(ds)
    for is_dense in (False, True):
        batches = list(ds.batches(700, dtypes={"X": "int16"}, dense=is_dense))
        assert_same(
            np.vstack([dense(batch["X"]) for batch in batches]), dense(cells.X).astype("i2")
        )
    codes = np.concatenate(
        [batch["obs/type"] for batch in ds.batches(99, True, balance="obs/type")]
    )
    assert np.ptp(np.bincount(codes + 1)) < 60
    for call in (
        lambda: ds.sequences(2),
        lambda: ds.patches((2,)),
        lambda: ds.batches(2, True, weights="X"),
    ):
        with pytest.raises(UsageError, match="'X' is sparse"):
            call()


@pytest.mark.parametrize("dtype", ["i4", "i8", "u2"])
def test_many_blocks_are_read_at_once_whatever_the_type_of_the_indices(tmp_path, target, dtype):
    cells = make_cells(6000, 400)
    with h5py.File(path := write_cells(tmp_path / "c.h5ad", cells), "a") as file:
        file["X/indices"] = file["X"].pop("indices")[:].astype(dtype)
    for source in (path, chunkflow.convert(path, target).target):
        ds = chunkflow.open_dataset(source, columns="X", decode=True, memory_budget="16MiB")
        batches = list(ds.batches(500, shuffle=True, row_index="at"))
        rows = np.concatenate([batch["at"] for batch in batches])
        assert sorted(rows) == list(range(6000))
        assert_same(np.vstack([dense(batch["X"]) for batch in batches]), dense(cells.X)[rows])


def several(tmp_path, **second):
    one = make_cells(50, seed=1, types=("T10", "T2", "B"))
    other = make_cells(41, seed=2, types=("NK", "T2"), **second)[
        :, np.random.default_rng(0).permutation(17)
    ].copy()
    paths = [write_cells(tmp_path / "1.h5ad", one), write_cells(tmp_path / "2.zarr", other)]
    return paths, anndata.concat([one, other])


@pytest.mark.parametrize("second", [{}, {"dtype": "f8"}])
def test_a_join_unites_categories_and_orders_the_genes(tmp_path, second):
    paths, cells = several(tmp_path, **second)
    with pytest.raises(SourceError, match="decode=True joins cells"):
        chunkflow.open_dataset(paths)
    ds = chunkflow.open_dataset(paths, decode=True, source_index="file")
    assert ds.categories["obs/type"].tolist() == cells.obs["type"].cat.categories.tolist()
    assert_epoch(ds, cells)
    assert ds.take([49, 50])["file"].tolist() == [0, 1]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("matrix", ["csr", "csc"])
def test_a_converted_join_is_anndatas_concat(tmp_path, target, monkeypatch, shuffle, matrix):
    monkeypatch.setattr(regrouped, "_LEAST_ENTRIES", 1)
    monkeypatch.setattr(regrouped, "_MOST_ENTRIES", 23)
    monkeypatch.setattr(regrouped, "_MOST_BINS", 19)
    paths, cells = several(tmp_path, matrix=matrix)
    chunkflow.convert(paths, target, decode=True, shuffle=shuffle, chunks=4)
    found = anndata.read_zarr(target)
    assert (found.obs_names.tolist() != cells.obs_names.tolist()) == shuffle
    assert found.X.format == "csr"
    assert found.obs["type"].cat.categories.tolist() == cells.obs["type"].cat.categories.tolist()
    assert_equal(found, cells)
    assert_epoch(chunkflow.open_dataset(target, decode=True), cells)
    assert chunkflow.verify(target, paths).problems == []
    chunkflow.export(target, tmp_path / "back.h5ad")
    assert_equal(anndata.read_h5ad(tmp_path / "back.h5ad"), cells)
    with h5py.File(paths[0], "a") as file:
        file["X/data"][3] += 1
    assert "/X/data differs in 1 value" in str(chunkflow.verify(target, paths))


def test_dense_genes_are_ordered_too(tmp_path):
    one, other = (make_cells(seed=seed, matrix="dense") for seed in (1, 2))
    paths = [
        write_cells(tmp_path / "1.h5ad", one),
        write_cells(tmp_path / "2.h5ad", other[:, ::-1].copy()),
    ]
    assert_epoch(chunkflow.open_dataset(paths, decode=True), anndata.concat([one, other]))


def test_other_genes_are_refused(tmp_path, target):
    one, other = make_cells(), make_cells(seed=1)
    other.var_names = [*other.var_names[1:], "new"]
    paths = [write_cells(tmp_path / "1.h5ad", one), write_cells(tmp_path / "2.h5ad", other)]
    for call in (
        lambda: chunkflow.open_dataset(paths, decode=True, columns="X"),
        lambda: chunkflow.convert(paths, target, decode=True),
        lambda: chunkflow.concat([chunkflow.open_dataset(path, decode=True) for path in paths]),
    ):
        with pytest.raises(SourceError, match="the genes in var"):
            call()


def test_concat_unites_categories(tmp_path):
    one, other = make_cells(seed=1), make_cells(seed=2, types=("A", "T"))
    paths = [write_cells(tmp_path / "1.h5ad", one), write_cells(tmp_path / "2.h5ad", other)]
    ds = chunkflow.concat([chunkflow.open_dataset(path, decode=True) for path in paths])
    assert_epoch(ds, anndata.concat([one, other]))


def test_what_belongs_to_one_file_is_left_out_and_named(tmp_path, target):
    parts = [make_cells(seed=seed) for seed in (1, 2)]
    for number, cells in enumerate(parts):
        cells.obsp["graph"] = scipy.sparse.eye(60, format="csr")
        cells.var["seen"], cells.uns["colours"] = np.arange(17) * number, np.arange(3 + number)
    parts[0].obs["donor"] = pd.Categorical(["x"] * 60)
    paths = [write_cells(tmp_path / f"{n}.h5ad", cells) for n, cells in enumerate(parts)]
    with pytest.warns(ChunkflowWarning, match="lacks 'obs/donor', as it is in"):
        assert_epoch(chunkflow.open_dataset(paths, decode=True), anndata.concat(parts))
    with pytest.raises(SourceError, match="obs/donor"):
        chunkflow.open_dataset(paths, decode=True, columns=["X", "obs/donor"])
    report = chunkflow.convert(paths, target, decode=True, source_index="file")
    assert set(report.skipped) == {"/obs/donor", "/obsp/graph", "/var/seen", "/uns/colours"}
    found = anndata.read_zarr(target)
    assert found.obs.pop("file").tolist() == [0] * 60 + [1] * 60
    assert_equal(found, anndata.concat(parts))
    assert chunkflow.verify(target, paths).problems == []


def test_columns_of_several_kinds_are_joined_by_their_values(tmp_path):
    one, other = make_cells(3, seed=1), make_cells(2, seed=2)
    one.obs["a"], other.obs["a"] = pd.Categorical(["x", None, "x"]), ["y", "z"]
    one.obs["b"], other.obs["b"] = pd.array([1, None, 3], "Int8"), [400, 500]
    one.obs["c"], other.obs["c"] = pd.array([1, None, 3], "Int8"), [0.5, 1.5]
    one.obs["d"], other.obs["d"] = pd.Categorical([7, 9, 7]), pd.Categorical([8, 8])
    paths = [write_cells(tmp_path / "1.h5ad", one), write_cells(tmp_path / "2.h5ad", other)]
    ds = chunkflow.open_dataset(paths, "obs", decode=True)
    batch = ds.take(slice(None))
    assert batch["a"].tolist() == ["x", None, "x", "y", "z"]
    assert_same(batch["b"], [1, np.nan, 3, 400, 500])
    assert_same(batch["c"], [1, np.nan, 3, 0.5, 1.5])
    assert ds.categories["d"][batch["d"]].tolist() == [7, 9, 7, 8, 8]


def test_a_shuffle_moves_the_graph_and_keeps_the_genes(tmp_path, target):
    cells = make_cells(17, 17)
    cells.obsp["graph"] = cells.varp["pairs"] = scipy.sparse.csr_matrix(np.triu(dense(cells.X)))
    cells.raw = cells
    path = write_cells(tmp_path / "c.h5ad", cells)
    with pytest.raises(UsageError, match="Or add decode=True"):
        chunkflow.convert(path, target, shuffle=True, shuffle_columns="obs/id")
    chunkflow.convert(path, target, decode=True, shuffle=True)
    found = anndata.read_zarr(target)[cells.obs_names]
    for part in (lambda a: a.obsp["graph"], lambda a: a.varp["pairs"], lambda a: a.raw.X):
        assert_same(dense(part(found)), dense(part(cells)))
    assert chunkflow.verify(target, path).problems == []
    genes = chunkflow.open_dataset(target, "var", decode=True).take(slice(None))["_index"]
    assert genes.tolist() == cells.var_names.tolist()


def test_a_matrix_by_columns_is_told_to_convert_which_fits_a_small_budget(tmp_path, target):
    cells = make_cells(6000, 900, matrix="csc")
    path = write_cells(tmp_path / "c.h5ad", cells)
    with pytest.raises(SourceError, match=r"by columns \(CSC\).*convert it with decode=True"):
        chunkflow.open_dataset(path, decode=True)
    assert len(chunkflow.open_dataset(path, decode=True, columns="obs")) == 6000
    report = chunkflow.convert(path, target, decode=True, memory_budget="6MiB")
    assert report.nbytes > 4 * report.peak_bytes
    assert_equal(anndata.read_zarr(target), cells)


@pytest.mark.parametrize("genome", [None, "hg19"])
def test_a_10x_matrix_has_a_row_for_each_cell(tmp_path, target, genome):
    parts = [make_cells(seed=seed, dtype="i4") for seed in (1, 2)]
    paths = [write_tenx(tmp_path / f"{n}.h5", cells, genome) for n, cells in enumerate(parts)]
    with pytest.raises(UsageError, match="give decode=True"):
        chunkflow.open_dataset(paths[0])
    cells = anndata.concat(parts)
    for group in (None, genome or "matrix"):
        batch = chunkflow.open_dataset(paths, group, decode=True).take(slice(None))
        assert batch["obs/_index"].tolist() == cells.obs_names.tolist()
        assert_same(dense(batch["X"]), dense(cells.X))
    chunkflow.convert(paths, target, decode=True, shuffle=True)
    found = anndata.read_zarr(target)[cells.obs_names]
    assert_same(dense(found.X), dense(cells.X))
    assert found.var["gene_ids"].tolist() == [f"ENS{name}" for name in cells.var_names]
    assert chunkflow.verify(target, paths).problems == []


def test_the_categories_of_anndata_0_7_are_read_and_joined(tmp_path, target):
    with h5py.File(old := tmp_path / "0.h5ad", "w") as file:
        file["X"], file["obs/type"] = np.ones((2, 17), "f4"), np.array([1, 0], "i1")
        file["obs/__categories/type"], file["obs/_index"] = ["T", "Z"], ["a", "b"]
        file["obs/type"].attrs["categories"] = file["obs/__categories/type"].ref
        file["var/_index"] = [f"g{n}" for n in range(17)]
        for frame, order in {"obs": ["type"], "var": []}.items():
            marks = {"encoding-type": "dataframe", "encoding-version": "0.1.0"}
            file[frame].attrs.update({**marks, "_index": "_index", "column-order": order})
    paths = [old, write_cells(tmp_path / "1.h5ad", make_cells(matrix="dense"))]
    with warnings.catch_warnings(action="ignore"):
        expected = anndata.concat(list(map(anndata.read_h5ad, paths)))
    chunkflow.convert(paths, target, decode=True)
    assert anndata.read_zarr(target).obs["type"].tolist() == expected.obs["type"].tolist()


def change(path, name, index, value):
    with h5py.File(path, "a") as file:
        (file[name].attrs if isinstance(index, str) else file[name])[index] = value


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (("X/indptr", 9, 0), r"offsets run backwards at indptr\[9\]"),
        (("X/indptr", 60, 10**6), "do not run from 0 to at most"),
        (("X/indices", 4, 17), r"indices\[4\] is 17, in an axis of 17"),
        (("X/indices", 4, -1), r"indices\[4\] is -1"),
        (("X", "shape", [61, 17]), "61 offsets"),
        (("X", "encoding-version", "0.9.0"), "csr_matrix of version 0.9.0.*upgrade chunkflow"),
        (("obs/type", "encoding-version", "1.0.0"), "categorical of version 1.0.0"),
        (("/", "encoding-version", "2.0.0"), "anndata of version 2.0.0"),
    ],
)
def test_a_damaged_or_later_file_is_named(tmp_path, target, fault, message):
    change(path := write_cells(tmp_path / "c.h5ad", make_cells()), *fault)
    with pytest.raises(SourceError, match=message):
        chunkflow.open_dataset(path, decode=True).take(slice(None))
    with pytest.raises(SourceError, match=message):
        chunkflow.convert(path, target, decode=True)


def test_no_label_is_given_that_is_not_there(tmp_path):
    change(path := write_cells(tmp_path / "c.h5ad", make_cells()), "obs/type/codes", 0, 3)
    change(path, "obs/age/values", slice(None), 2**53 + 1)
    with pytest.raises(SourceError, match="the code 3, and 3 categories"):
        chunkflow.open_dataset(path, decode=True, columns="obs/type").take([0])
    with pytest.raises(
        SourceError, match="Read 'obs/age/values' and 'obs/age/mask' without decode"
    ):
        chunkflow.open_dataset(path, decode=True, columns="obs/age").take([0])
    stored = chunkflow.open_dataset(path, columns=["obs/age/values", "obs/age/mask"])
    assert stored.take([0])["obs/age/values"] == [2**53 + 1]
    assert "decode=True would change" in repr(stored)


def write_10x(path, ids, names):
    matrix = scipy.sparse.csc_array(np.array([[int(own[1])] * 2 for own in ids], "i4"))
    arrays = {name: getattr(matrix, name) for name in ("data", "indices", "indptr", "shape")}
    arrays |= {"barcodes": np.array(["A", "C"], "S"), "features/id": np.array(ids, "S")}
    arrays |= {"features/name": np.array(names, "S")}
    return write_hdf5(path, {f"matrix/{name}": np.array(own) for name, own in arrays.items()})


def test_genes_of_one_name_are_told_apart_by_their_ids(tmp_path):
    orders = [["E1", "E2"], ["E1", "E2"], ["E2", "E1"]]
    files = [write_10x(tmp_path / f"{n}.h5", ids, ["G", "G"]) for n, ids in enumerate(orders)]
    assert len(chunkflow.open_dataset(files[:2], decode=True)) == 4
    with pytest.raises(chunkflow.SourceError, match="the genes in var"):
        chunkflow.open_dataset(files[1:], decode=True)
    genes = chunkflow.open_dataset(files[2], "var", decode=True).take(slice(None))
    assert genes["gene_ids"].tolist() == ["E2", "E1"]


def test_concat_points_to_the_join_that_orders_genes(tmp_path):
    files = [write_10x(tmp_path / "a.h5", ["E1", "E2"], ["A", "B"])]
    files += [write_10x(tmp_path / "b.h5", ["E2", "E1"], ["B", "A"])]
    with pytest.raises(chunkflow.SourceError, match="as a list with decode=True"):
        chunkflow.concat([chunkflow.open_dataset(path, decode=True) for path in files])
    cells = chunkflow.open_dataset(files, decode=True).take(slice(None))
    assert cells["X"].toarray().tolist() == [[1, 2]] * 4

"""Small files of each field, as their own libraries write them."""

import warnings

import anndata
import h5py
import numpy as np
import pandas as pd
import scipy.sparse
import xarray

from tests.helpers import write_hdf5


def write_volume(path, shape=(20, 33, 41), seed=0, **options):
    random = np.random.default_rng(seed)
    arrays = {"label": random.integers(0, 3, shape, np.uint8), "raw": random.random(shape, "f4")}
    write_hdf5(path, arrays, **options)
    return arrays


def cut(values, corners, shape):
    """NumPy's own slices of the leading axes."""
    boxes = (tuple(slice(a, a + n) for a, n in zip(c, shape, strict=True)) for c in corners)
    return np.stack([values[box] for box in boxes])


def write_month(path, month, days=6, calendar="standard", grid=(9, 12), **encoding):
    """Each has its own packing and origin, as a download has."""
    random, start = np.random.default_rng(month), f"2001-{month:02}-01"
    values = random.normal(270 + 5 * month, 8, (days, *grid))
    values[random.random(values.shape) < 0.05] = np.nan
    times = xarray.date_range(start, periods=days, calendar=calendar)
    month_of = xarray.Dataset(
        {
            "t2m": (("time", "lat", "lon"), values, {"units": "K"}),
            "land": (("lat", "lon"), np.indices(grid).sum(axis=0) % 3 == 0),
        },
        {"time": times, "lat": np.linspace(-60, 60, grid[0]), "lon": np.arange(grid[1]) * 30.0},
    )
    packing = {
        "dtype": "int16",
        "scale_factor": np.float32(0.002 + month / 1000),
        "add_offset": np.float32(270 + 5 * month),
        "_FillValue": -32767,
        "zlib": True,
    }
    time = {"units": f"hours since {start}", "calendar": calendar}
    month_of.to_netcdf(path, encoding={"t2m": packing | encoding, "time": time})
    return path


def xarrays(paths):
    months = [xarray.load_dataset(path) for path in paths]
    return xarray.concat(months, "time", data_vars="minimal", coords="minimal", compat="equals")


def make_cells(count=60, genes=17, seed=0, types=("B", "T", "NK"), matrix="csr", dtype="f4"):
    random = np.random.default_rng(seed)
    dense = (random.integers(1, 9, (count, genes)) * (random.random((count, genes)) < 0.3)).astype(
        dtype
    )
    dense[::7] = 0
    make = {"csr": scipy.sparse.csr_matrix, "csc": scipy.sparse.csc_matrix, "dense": np.array}[
        matrix
    ]
    gaps = random.random(count) < 0.2
    obs = {
        "id": np.arange(count) + 1000 * seed,
        "type": pd.Categorical.from_codes(random.integers(-1, len(types), count), list(types)),
        "age": pd.arrays.IntegerArray(random.integers(0, 90, count), gaps),
        "ill": pd.arrays.BooleanArray(random.random(count) < 0.5, gaps[::-1].copy()),
    }
    return anndata.AnnData(
        make(dense),
        pd.DataFrame(obs, pd.Index([f"cell{seed}-{n}" for n in range(count)], object)),
        pd.DataFrame(
            {"length": np.arange(genes)}, pd.Index([f"g{n}" for n in range(genes)], object)
        ),
        layers={"counts": make(dense * 2)},
        obsm={"pca": random.random((count, 3), "f4")},
    )


def write_cells(path, cells, **options):
    with (
        warnings.catch_warnings(action="ignore"),  # of anndata's coming defaults
        anndata.settings.override(allow_write_nullable_strings=True),
    ):
        (cells.write_zarr if path.suffix == ".zarr" else cells.write_h5ad)(path, **options)
    return path


def dense(matrix):
    return matrix.toarray() if scipy.sparse.issparse(matrix) else np.asarray(matrix)


def write_tenx(path, cells, genome=None):
    """The layout of Cell Ranger 3, or with a genome that of Cell Ranger 2."""
    matrix, names = cells.X.T.tocsc(), np.array(cells.var_names.tolist(), "S")
    ids = np.char.add(b"ENS", names)
    genes = {"genes": ids, "gene_names": names}
    if not genome:
        genes = {"features/id": ids, "features/name": names, "features/_all_tag_keys": [b"genome"]}
    parts = {
        "barcodes": np.array(cells.obs_names.tolist(), "S"),
        "data": matrix.data.astype("i4"),
        "indices": matrix.indices.astype("i8"),
        "indptr": matrix.indptr.astype("i8"),
        "shape": np.array(matrix.shape, "i4"),
    }
    with h5py.File(path, "a") as file:
        for name, values in (parts | genes).items():
            file.create_dataset(f"{genome or 'matrix'}/{name}", data=values, compression="gzip")
    return path


def write_episodes(path, lengths=(5, 3, 7)):
    """As robomimic has them. `step` counts through all."""
    with h5py.File(path, "w") as file:
        for number, (length, end) in enumerate(zip(lengths, np.cumsum(lengths), strict=True)):
            steps, demo = np.arange(end - length, end), file.create_group(f"data/demo_{number}")
            demo["step"], demo["action"] = steps, np.stack([steps, -steps], 1).astype("f4")
            demo["action"].attrs["gain"] = 0.5 * number
            demo.attrs.update(task=f"task {number}", label=number % 2)
    return path

"""Write stores in one environment and read them in another: `write FOLDER`, then `read FOLDER`."""

import sys
from pathlib import Path

import numpy as np
import xarray
import zarr

import chunkflow
from tests.helpers import assert_rows, read_with_zarr, write_hdf5

DATA = {
    "tokens": np.arange(6000).reshape(300, 20) % 7,
    "noise": np.random.default_rng(0).random((300, 40)),
    "flags": np.arange(300) % 3 == 0,
    "fixed": np.arange(300).astype("S3"),
    "text": np.array([f"é{number}" for number in range(300)], object),
}


def write(folder):
    folder.mkdir()
    source = write_hdf5(folder / "in.h5", DATA)
    for compression in ("auto", "zstd"):
        chunkflow.convert(
            source, folder / f"{compression}.zarr", chunks=16, compression=compression
        )
    for name, values in DATA.items():
        dtype = str if name == "text" else values.dtype
        dimensions = ["row", name + "_1"][: values.ndim]
        options = {"shape": values.shape, "dtype": dtype, "dimension_names": dimensions}
        zarr.create_array(folder / "plain.zarr", name=name, **options)[...] = values


def read(folder):
    for name in ("auto", "zstd", "plain"):
        store, everything = folder / f"{name}.zarr", slice(None)
        assert_rows(chunkflow.open_dataset(store).take(everything), DATA, everything)
        assert_rows({path: read_with_zarr(store, path) for path in DATA}, DATA, everything)
        assert xarray.open_zarr(store)["text"].values.tolist() == DATA["text"].tolist()


if __name__ == "__main__":
    {"write": write, "read": read}[sys.argv[1]](Path(sys.argv[2]))

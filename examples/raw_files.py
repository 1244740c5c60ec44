"""Write small files like those of a field: python examples/raw_files.py FIELD [FOLDER].

The fields are volumes, cells (which needs anndata), weather (netCDF4) and episodes.
"""

import sys
from pathlib import Path

import h5py
import numpy as np

random = np.random.default_rng(0)


def volumes(folder):
    """Three scans of unlike shapes, each with a bright ball that `label` marks."""
    for number, shape in enumerate([(48, 96, 80), (64, 64, 100), (40, 120, 72)]):
        centre = random.integers(12, 28, (3, 1, 1, 1))
        label = np.linalg.norm(np.indices(shape) - centre, axis=0) < 12
        with h5py.File(folder / f"scan{number}.h5", "w") as file:
            raw = random.integers(0, 150, shape, np.uint8) + label * np.uint8(100)
            file.create_dataset("raw", data=raw, compression="gzip")
            file.create_dataset("label", data=label, compression="gzip")


def cells(folder):
    """Two donors, with other cell types and another order of the genes."""
    import anndata
    import pandas as pd
    from scipy.sparse import csr_matrix

    anndata.settings.allow_write_nullable_strings = True
    rates = {kind: random.gamma(0.3, 1, 200) for kind in ("B", "NK", "T")}
    for number, kinds in enumerate([["B", "T"], ["NK", "T"]]):
        types, genes = random.choice(kinds, 1000), random.permutation(200)
        counts = random.poisson([rates[kind][genes] for kind in types]).astype("float32")
        obs = pd.DataFrame({"type": pd.Categorical(types)}, [f"{number}-{n}" for n in range(1000)])
        var = pd.DataFrame(index=[f"gene{n}" for n in genes])
        anndata.AnnData(csr_matrix(counts), obs, var).write_h5ad(folder / f"donor{number}.h5ad")


def weather(folder):
    """Three months of a drifting wave, each with its own packing and origin of time."""
    import xarray

    lat, lon = np.linspace(-60, 60, 48), np.arange(0, 360, 3.75)
    for month in (1, 2, 3):
        time = xarray.date_range(f"2024-{month}-01", periods=28)
        wave = np.sin(np.radians(4 * lon + 10 * time.dayofyear.values[:, None, None]))
        t2m = (("time", "lat", "lon"), 280 + 15 * wave * np.cos(np.radians(lat))[:, None])
        packing = {"scale_factor": np.float32(month / 1000), "add_offset": np.float32(280 + month)}
        xarray.Dataset({"t2m": t2m}, {"time": time, "lat": lat, "lon": lon}).to_netcdf(
            folder / f"2024-{month:02}.nc",
            encoding={"t2m": {"dtype": "int16", "_FillValue": -32767, **packing}},
        )


def episodes(folder):
    """A group for each demonstration, in which an arm moves towards the origin."""
    with h5py.File(folder / "demos.h5", "w") as file:
        for number in range(20):
            steps = np.arange(random.integers(30, 60))[:, None]
            state = (random.normal(size=4) * 0.9**steps).astype("float32")
            demo = file.create_group(f"data/demo_{number}")
            demo["state"], demo["action"] = state, -state
            demo.attrs["task"] = ["lift", "push"][number % 2]


if __name__ == "__main__":
    field, folder = [*sys.argv[1:], "."][:2]
    {write.__name__: write for write in (volumes, cells, weather, episodes)}[field](Path(folder))

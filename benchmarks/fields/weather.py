"""Decoded patches of twelve months, each packed in its own way."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import netCDF4
import numpy as np
import xarray
import zarr

import chunkflow
from benchmarks.contenders import BUDGET
from benchmarks.fields import Batch, in_batches

NAMES, SHAPE, BATCH = ["t2m", "u10", "v10", "sp"], (124, 361, 720), 32
PATCH = {"time": 4, "lat": 64, "lon": 64}
_CUT_PATCHES, _CUT_CHUNK = 8192, 16


def write_month(path: Path, month: int, shape: tuple[int, ...] = SHAPE) -> None:
    random = np.random.default_rng(month)
    with netCDF4.Dataset(path, "w") as file:
        for name, length in zip(PATCH, shape, strict=True):
            file.createDimension(name, None if name == "time" else length)
            file.createVariable(name, "f8", (name,))[:] = np.arange(length) * (
                5 if name == "time" else 0.5
            )
        file["time"].units = f"hours since {2001 + month // 12}-{month % 12 + 1}-01"
        for name in NAMES:
            variable = file.createVariable(name, "i2", tuple(PATCH), "zlib", 1, fill_value=-32767)
            variable.scale_factor, variable.add_offset = random.uniform(
                (1e-3, 250), (2e-3, 300)
            ).astype("f4")
            variable.set_auto_maskandscale(False)
            t, y, x = (np.sin(np.arange(n, dtype="f4") / random.uniform(9, 60)) for n in shape)
            smooth = (t * 8000).astype("i2")[:, None, None] + (y[:, None] * x * 20_000).astype("i2")
            variable[:] = smooth + random.integers(0, 64, shape, np.int16)


def write(folder: Path, scale: float) -> None:
    for month in range(max(1, round(12 * scale))):
        write_month(folder / f"{month}.nc", month)
    chunkflow.convert(folder / "*.nc", folder / "weather.zarr", decode=True, chunks=PATCH)
    # insitubatch has samples along one axis only, so it gets some patches ready cut.
    patches = _patches("weather.zarr", folder)
    some = patches.subset(slice(_CUT_PATCHES))
    group = zarr.open_group(folder / "cut.zarr", mode="w")
    for number, batch in enumerate(some.batches(32 * _CUT_CHUNK, row_index="at")):
        for name in (*NAMES, "at"):
            row = batch[name].shape[1:]
            array = group.require_array(
                name,
                shape=(len(some), *row),
                dtype=batch[name].dtype,
                chunks=(_CUT_CHUNK, *row),
                compressors=None,
            )
            start = number * 32 * _CUT_CHUNK
            array[start : start + len(batch[name])] = batch[name]


def _patches(name: str, folder: Path) -> chunkflow.Dataset:
    options = {"columns": NAMES, "memory_budget": BUDGET, "decode": True}
    return chunkflow.open_dataset(folder / name, **options).patches(PATCH)


def count(folder: Path) -> int:
    return len(_patches("weather.zarr", folder))


def _ours(name: str, folder: Path) -> Iterable[Batch]:
    return _patches(name, folder).batches(BATCH, shuffle=True, row_index="at")


def _xbatcher(folder: Path) -> Iterator[Batch]:
    import xbatcher

    with zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"}):
        grid = xarray.open_zarr(folder / "weather.zarr", chunks=None)[NAMES]
        patches = xbatcher.BatchGenerator(grid, PATCH)
        counts = [grid.sizes[name] // side for name, side in PATCH.items()]
        for numbers in in_batches(
            np.random.default_rng(0).permutation(len(patches)).tolist(), BATCH
        ):
            own = [patches[number] for number in numbers]
            corners = np.column_stack(np.unravel_index(numbers, counts)) * list(PATCH.values())
            yield {"at": corners} | {n: np.stack([patch[n].values for patch in own]) for n in NAMES}


def _insitubatch(folder: Path) -> Iterator[Batch]:
    import insitubatch

    store = insitubatch.obstore_store((folder / "cut.zarr").as_uri())
    shapes = insitubatch.open_geometries(store, variables=[*NAMES, "at"])
    split = insitubatch.split_by_chunk(shapes["at"], fractions=(1.0, 0.0, 0.0))
    dataset = insitubatch.InSituDataset(store, split, shapes, batch_size=BATCH, block_chunks=16)
    return (batch.arrays for batch in dataset.train)


def check(folder: Path, batches: Iterable[Batch]) -> str:
    months = []
    for batch in batches:
        months.append(len(set(batch["at"][:, 0] // SHAPE[0])))
        month, step = divmod(int(batch["at"][0, 0]), SHAPE[0])
        box = tuple(
            map(slice, corner := (step, *batch["at"][0, 1:]), np.add(corner, [*PATCH.values()]))
        )
        with xarray.open_dataset(folder / f"{month}.nc") as expected:
            for name in NAMES:
                np.testing.assert_array_equal(
                    batch[name][0], expected[name][box].values, strict=True
                )
    return f"{np.mean(months):.1f}"


CONTENDERS = {
    "chunkflow": partial(_ours, "weather.zarr"),
    "chunkflow, from the source": partial(_ours, "*.nc"),
    "xbatcher": _xbatcher,
    "insitubatch, of cut patches": _insitubatch,
}
NEEDS = {"xbatcher": "xbatcher", "insitubatch, of cut patches": "insitubatch"}

"""Jittered patches of eight labelled volumes."""

from collections import deque
from collections.abc import Iterable, Iterator
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import h5py
import numpy as np

import chunkflow
from benchmarks.contenders import BUDGET
from benchmarks.fields import Batch, in_batches

SIDE, BATCH, VOLUMES, NAMES = 64, 8, 8, ("label", "raw")
_WORKERS, _BATCHES_IN_FLIGHT = 2, 4


def write(folder: Path, scale: float) -> None:
    random = np.random.default_rng(0)
    for number in range(VOLUMES):
        shape = random.integers((360, 480, 480), (441, 545, 545)) * (scale, 1, 1)
        z, y, x = (np.sin(np.arange(int(n), dtype="f4") / random.uniform(9, 30)) for n in shape)
        cells = z[:, None, None] + y[:, None] * x
        noise = random.integers(0, 24, cells.shape, np.uint8)
        arrays = {
            "label": (cells > 0.4).view("u1") + (cells > 1.2),
            "raw": (cells * 50 + 110).astype("u1") + noise,
        }
        with h5py.File(path := folder / f"{number}.h5", "w") as file:
            for name, values in arrays.items():
                file.create_dataset(name, data=values, compression="gzip", compression_opts=1)
        chunkflow.convert(path, path.with_suffix(".zarr"), chunks=(SIDE // 2,) * 3)
        chunkflow.convert(path, path.with_suffix(".whole.zarr"), chunks=(SIDE,) * 3)


def patches(folder: Path, suffix: str, *, jitter: bool = True) -> chunkflow.Dataset:
    budget = chunkflow.MemoryBudget(BUDGET)
    volumes = (
        chunkflow.open_dataset(folder / f"{n}{suffix}", memory_budget=budget)
        for n in range(VOLUMES)
    )
    return chunkflow.concat(
        [ds.patches((SIDE,) * 3, jitter=jitter) for ds in volumes], source_index="volume"
    )


def count(folder: Path) -> int:
    return len(patches(folder, ".h5"))


def _ours(suffix: str, folder: Path) -> Iterable[Batch]:
    return patches(folder, suffix).batches(BATCH, shuffle=True, row_index="at")


def tiled_decodes(folder: Path, suffix: str) -> float:
    """Count how often a tiled epoch decodes the average chunk."""
    ds, chunks = patches(folder, suffix, jitter=False), 0
    deque(ds.batches(BATCH, shuffle=True), maxlen=0)
    for number in range(VOLUMES):
        with h5py.File(folder / f"{number}.h5") as file:
            for array in file.values():
                chunk = array.chunks if suffix == ".h5" else SIDE // (1 if "whole" in suffix else 2)
                chunks += np.ceil(np.divide(array.shape, chunk)).prod()
    return ds.stats.decodes / chunks


def _places(folder: Path) -> list[tuple[int, np.ndarray]]:
    random, places = np.random.default_rng(0), []
    for number in range(VOLUMES):
        with h5py.File(folder / f"{number}.h5") as file:
            last = np.subtract(file["raw"].shape, SIDE)
        corners = np.array(list(product(*(range(0, n + SIDE, SIDE) for n in last))))
        moves = random.integers(-SIDE // 2, SIDE // 2 + 1, corners.shape)
        places += [(number, corner) for corner in (corners.clip(0, last) + moves).clip(0, last)]
    return [places[number] for number in random.permutation(len(places))]


def _box(corner: np.ndarray) -> tuple[slice, ...]:
    return tuple(slice(start, start + SIDE) for start in corner.tolist())


def _h5py(folder: Path) -> Iterable[Batch]:
    from torch.utils.data import DataLoader

    @cache
    def opened(number: int) -> dict[str, h5py.Dataset]:
        cached = BUDGET // (_WORKERS * VOLUMES * len(NAMES))
        return dict(h5py.File(folder / f"{number}.h5", rdcc_nbytes=cached, rdcc_nslots=10_007))

    class Patches(list):
        def __getitem__(self, index: int) -> Batch:
            number, corner = super().__getitem__(index)
            return {"volume": number, "at": corner} | {
                n: a[_box(corner)] for n, a in opened(number).items()
            }

    return DataLoader(
        Patches(_places(folder)), BATCH, num_workers=_WORKERS, multiprocessing_context="fork"
    )


def _tensorstore(suffix: str, folder: Path) -> Iterator[Batch]:
    import tensorstore

    context = tensorstore.Context({"cache_pool": {"total_bytes_limit": BUDGET}})

    def opened(path: Path) -> Any:
        spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path)}}
        return tensorstore.open(spec, context=context, recheck_cached=False).result()

    arrays = {
        name: [opened(folder / f"{n}{suffix}" / name) for n in range(VOLUMES)] for name in NAMES
    }

    def begin(places: list[tuple[int, np.ndarray]]) -> tuple[Any, dict[str, Any]]:
        def boxes(name: str) -> list[Any]:
            return [arrays[name][n][_box(corner)].translate_to[0] for n, corner in places]

        return places, {name: tensorstore.stack(boxes(name)).read() for name in NAMES}

    def finish(places: Any, reads: dict[str, Any]) -> Batch:
        numbers, corners = zip(*places, strict=True)
        return {"volume": numbers, "at": corners} | {
            name: read.result() for name, read in reads.items()
        }

    flying: deque[Any] = deque()
    for places in in_batches(_places(folder), BATCH):
        flying.append(begin(places))
        if len(flying) > _BATCHES_IN_FLIGHT:
            yield finish(*flying.popleft())
    yield from (finish(*each) for each in flying)


def check(folder: Path, batches: Iterable[Batch]) -> str:
    volumes = []
    for batch in batches:
        volumes.append(len(set(map(int, batch["volume"]))))
        for row, (number, corner) in enumerate(zip(batch["volume"], batch["at"], strict=True)):
            with h5py.File(folder / f"{int(number)}.h5") as file:
                for name in NAMES:
                    np.testing.assert_array_equal(batch[name][row], file[name][_box(corner)])
    return f"{np.mean(volumes):.1f}"


CONTENDERS = {
    "chunkflow": partial(_ours, ".zarr"),
    "chunkflow, from the source": partial(_ours, ".h5"),
    "tensorstore, chunks of 32": partial(_tensorstore, ".zarr"),
    "tensorstore, chunks of 64": partial(_tensorstore, ".whole.zarr"),
    "h5py in workers": _h5py,
}
NEEDS = {"h5py in workers": "torch"}

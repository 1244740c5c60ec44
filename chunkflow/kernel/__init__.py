"""The inner loops of reading: compiled if the installation had a compiler, and else in NumPy.

twin.py says what each does. `CHUNKFLOW_KERNEL=numpy` chooses it where there are both.
"""

import ctypes
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkflow.kernel import files_twin, twin
from chunkflow.kernel.arguments import Block, Integers, Memory, Target

is_compiled = False
if os.environ.get("CHUNKFLOW_KERNEL", "").strip().lower() != "numpy":
    with suppress(ImportError):
        from chunkflow.kernel import _compiled

        is_compiled = True


@cache
def takes_chunks() -> bool:
    """Whether `scatter` can read and decode chunks, or has to be given their values."""
    if not is_compiled:
        return hasattr(os, "preadv")
    with suppress(AttributeError, ImportError, OSError):  # a build may hide these
        checks = _address("google_crc32c._crc32c", "crc32c_extend")
        _compiled.bind(checks, _address("numcodecs.blosc", "blosc_decompress_ctx"))
        return True
    return False


def _address(module: str, function: str) -> int:
    found = ctypes.CDLL(import_module(module).__file__)[function]
    return ctypes.cast(found, ctypes.c_void_p).value or 0


def scatter(
    target: Target,
    blocks: tuple[Block, ...],
    runs: Integers,
    rows: Integers | None,
    places: Integers | None,
) -> int:
    if not target.pieces[0].size:
        return len(blocks)
    chosen = _compiled if is_compiled and not target.pieces[0].dtype.hasobject else twin
    return int(chosen.scatter(target, blocks, runs, rows, places))


def gather(source: NDArray[Any], rows: Integers, out: NDArray[Any]) -> None:
    chosen = _compiled if is_compiled and not source.dtype.hasobject else twin
    chosen.gather(source, source.nbytes // max(1, len(source)), rows, out)


def shuffle(count: int, key: int, *, inverts: bool = False) -> Integers:
    """Return 0 to `count` - 1 in a random order, using 8 bytes for each."""
    # NumPy promises that PCG64's raw stream stays as it is; Generator's methods may change.
    draws = np.random.PCG64(key)
    if not is_compiled or count >> 31:
        return twin.shuffle(draws, count, inverts)
    same_draws, out = np.random.PCG64(key), np.empty(count, np.int64)
    _compiled.shuffle(draws.capsule, same_draws.capsule, out, inverts)
    return out


def find_items(heap: Memory, spans: Integers) -> None:
    (_compiled if is_compiled else twin).find_items(heap, spans)


def join_items(
    heaps: tuple[Memory, ...], spans: Integers, empty: Callable[[int], NDArray[Any]] | None = None
) -> NDArray[np.uint8]:
    nbytes = int(spans[..., 2].sum())
    out = empty(nbytes) if empty else np.empty(nbytes, np.uint8)
    (_compiled if is_compiled else twin).join_items(heaps, spans, out)
    return out


def fill_in(matrix: Any, out: NDArray[Any]) -> bool:
    """Make a CSR matrix dense a row at a time, within the CPU's cache, as SciPy does not.

    This has no twin: False leaves it to SciPy, which also adds up entries at one place.
    """
    if not is_compiled or matrix.indices.dtype != np.int32 or matrix.dtype != out.dtype:
        return False
    return _compiled.fill_in(matrix.data, matrix.indices, matrix.indptr.astype(np.int64), out)


def read_spans(descriptor: int, spans: Integers, out: memoryview) -> int:
    return int((_compiled if is_compiled else files_twin).read_spans(descriptor, spans, out))


@cache
def _has_inflater() -> bool:
    with suppress(AttributeError, ImportError, OSError):  # a build may hide these
        names = ("alloc_decompressor", "free_decompressor", "zlib_decompress")
        _compiled.bind_inflater(*(_address("deflate._deflate", f"libdeflate_{n}") for n in names))
        return True
    return False


def inflate(
    stored: tuple[Memory, ...] | Integers,
    descriptor: int,
    corners: Integers,
    shape: Integers,
    is_shuffled: bool,
    out: NDArray[Any],
) -> NDArray[np.bool_]:
    is_sound = np.empty(len(stored), bool)
    chosen = _compiled if is_compiled and _has_inflater() else files_twin
    chosen.inflate(stored, descriptor, corners, shape, is_shuffled, out, is_sound)
    return is_sound


def paste(
    patches: NDArray[Any], tile: Sequence[int], blocks: tuple[Block, ...], pairs: Integers
) -> int:
    chosen = _compiled if is_compiled and not patches.dtype.hasobject else twin
    return int(chosen.paste(patches, np.array(tile, np.int64), blocks, pairs))


def chunk_noter() -> ctypes.c_void_p | None:
    """Return a compiled callback for H5Dchunk_iter, if there is one.

    Its data is an array of int64: the rank, the rows that there is room for, the chunks seen so
    far, and then those rows. A row has a chunk's first item, offset, size and filter mask.
    """
    return ctypes.c_void_p(_compiled.chunk_noter()) if is_compiled else None

"""The functions of twin.py, compiled. They copy bytes, and must get no array of objects."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkflow.kernel.arguments import Block, Integers, Memory, Target

def bind(crc32c_extend: int, blosc_decompress_ctx: int, /) -> None:
    """Give `scatter` the addresses of the C functions that it needs for a `Chunk`."""

def scatter(
    target: Target,
    blocks: tuple[Block, ...],
    runs: Integers,
    rows: Integers | None,
    places: Integers | None,
    /,
) -> int: ...
def gather(source: NDArray[Any], stride: int, rows: Integers, out: NDArray[Any], /) -> None: ...
def shuffle(draws: object, same_draws: object, out: Integers, inverts: bool, /) -> None:
    """It takes the capsules of two bit generators in the same state."""

def find_items(heap: Memory, spans: Integers, /) -> None: ...
def join_items(heaps: tuple[Memory, ...], spans: Integers, out: NDArray[np.uint8], /) -> None: ...
def fill_in(
    data: NDArray[Any], indices: NDArray[np.int32], offsets: Integers, out: NDArray[Any], /
) -> bool: ...
def read_spans(descriptor: int, spans: Integers, out: memoryview, /) -> int: ...
def bind_inflater(alloc_decompressor: int, free_decompressor: int, zlib_decompress: int, /) -> None:
    """Give `inflate` the addresses of libdeflate's functions."""

def inflate(
    stored: tuple[Memory, ...] | Integers,
    descriptor: int,
    corners: Integers,
    shape: Integers,
    is_shuffled: bool,
    out: NDArray[Any],
    is_sound: NDArray[np.bool_],
    /,
) -> None: ...
def paste(
    patches: NDArray[Any], tile: Integers, blocks: tuple[Block, ...], pairs: Integers, /
) -> int: ...
def chunk_noter() -> int: ...

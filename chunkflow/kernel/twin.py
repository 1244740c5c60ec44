"""The kernel in NumPy. It gives what the compiled one gives, and so says what that has to do."""

import os
import struct
from contextlib import suppress
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np
from fastcrc import crc32
from numcodecs import VLenBytes, blosc
from numpy.typing import NDArray

from chunkflow.kernel.arguments import Block, Chunk, Integers, Memory, Target
from chunkflow.kernel.files_twin import common_boxes

_STRIP = 2**16
_BLOSC_HEADER = struct.Struct("<4xI4xI")
_LENGTH_NBYTES = 4
_NO_SUCH_ROW = "a row lies outside its block"
_NO_TILES = "the tiles do not go with the patches"
_NO_SUCH_ITEM = "an item lies outside its heap"


def scatter(
    target: Target,
    blocks: tuple[Block, ...],
    runs: Integers,
    rows: Integers | None,
    places: Integers | None,
) -> int:
    """Copy rows of blocks to their places. Stop at a chunk that is not sound, and count the rest.

    A run is a block's number, an origin, a start and a stop. For each n from start to stop, row
    `rows[n] - origin` of the block goes to `places[n]`; where either array is None, n stands for
    its item. The runs of each block come together, in the order of `blocks`.
    """
    _require_integers(runs, rows, places)
    target, groups = _of_items(target), groupby(runs.reshape(-1, 4).tolist(), itemgetter(0))
    dtype = target.pieces[0].dtype
    for done, (block, (_, group)) in enumerate(zip(blocks, groups, strict=True)):
        own = list(group)
        if isinstance(block, Chunk):
            out = _room_for(block, target, own) if rows is None and places is None else None
            if (content := _content(block, out)) is None:
                return done
            if out is not None:
                continue
            values = np.frombuffer(content, dtype, len(content) // dtype.itemsize)
        elif len(values := _as_items(block)) and values.dtype != dtype:
            raise ValueError("a block has rows of another size than its target")
        for _, origin, start, stop in own:
            picked = _picked(values, rows, origin, start, stop)
            _put(target, picked, None if places is None else _part(places, start, stop), start)
    return len(blocks)


def _room_for(chunk: Chunk, target: Target, runs: list[list[int]]) -> memoryview | None:
    """Return the part of a target that takes a whole chunk as it is, which spares a copy."""
    (_, origin, start, stop), *more_runs = runs
    piece, first = target.pieces[0], start + target.shift
    if more_runs or not 0 <= start == origin or first < 0:
        return None
    out = piece[first : max(first, min(stop + target.shift, target.limit))]
    nbytes = chunk.decoded_nbytes or (chunk.content_nbytes if chunk.memory is None else 0)
    is_whole = 0 < out.nbytes == nbytes and len(out) == stop - start
    return out.view(np.uint8).data if is_whole else None


def _require_integers(*arrays: Integers | None) -> None:
    if any(numbers is not None and numbers.dtype != np.int64 for numbers in arrays):
        raise TypeError("it takes an array of int64")


def _require_contiguous(values: NDArray[Any]) -> None:
    if not (values.flags.c_contiguous or values.dtype.hasobject):
        raise ValueError("an array is not C-contiguous")


def _of_items(target: Target) -> Target:
    pieces, shift, limit = target
    if any(not piece.size or piece.nbytes != pieces[0].nbytes for piece in pieces):
        raise ValueError("the pieces of a target have one size, which is not 0")
    if not pieces or abs(shift) >> 62 or not 0 <= limit <= len(pieces[0]) * len(pieces):
        raise ValueError("a target has no room for its places")
    return target._replace(pieces=tuple(map(_as_items, pieces)))


def _as_items(values: NDArray[Any]) -> NDArray[Any]:
    """See each row as one item, which NumPy moves several times as fast."""
    if values.dtype.hasobject:
        return values
    _require_contiguous(values)
    return np.ndarray(len(values), f"V{values.nbytes // max(1, len(values))}", values)


def _part(numbers: Integers, start: int, stop: int) -> Integers:
    if not 0 <= start <= stop <= len(numbers):
        raise ValueError("a run lies outside its rows or places")
    return numbers[start:stop]


def _picked(
    values: NDArray[Any], rows: Integers | None, origin: int, start: int, stop: int
) -> NDArray[Any]:
    if rows is not None:
        return np.asarray(values.take(_checked(_part(rows, start, stop) - origin, len(values)), 0))
    if not 0 <= start - origin <= stop - origin <= len(values) or start < 0:
        raise ValueError(_NO_SUCH_ROW)
    return values[start - origin : stop - origin]


def _checked(rows: Integers, count: int, fault: str = _NO_SUCH_ROW) -> Integers:
    if len(rows) and rows.view(np.uint64).max() >= max(0, count):
        raise ValueError(fault)
    return rows


def _put(target: Target, values: NDArray[Any], places: Integers | None, start: int) -> None:
    pieces, shift, limit = target
    if places is None and len(pieces) == 1 and 0 <= start + shift <= limit - len(values):
        pieces[0][start + shift :][: len(values)] = values
        return
    places = np.arange(start, start + len(values)) if places is None else places
    places = places + shift if shift else places
    if len(places) and places.view(np.uint64).max() >= limit:
        is_inside = places.view(np.uint64) < limit
        values, places = values[is_inside], places[is_inside]
    if len(pieces) == 1:
        pieces[0][places] = values
        return
    numbers, places = np.divmod(places, len(pieces[0]))
    for number in np.unique(numbers):
        pieces[number][places[numbers == number]] = values[numbers == number]


def paste(patches: NDArray[Any], tile: Integers, blocks: tuple[Block, ...], pairs: Integers) -> int:
    """Copy what tiles have of patches. Each block is one tile; they are counted as by `scatter`.

    A pair is a tile's number, a patch, and the place in the patch of the tile's first item. The
    pairs of each tile come together, in the order of `blocks`.
    """
    _require_integers(tile, pairs)
    if not 0 < len(tile) == patches.ndim - 1 or tile.min() <= 0:
        raise ValueError(_NO_TILES)
    pairs = pairs.reshape(-1, patches.ndim + 1)
    _checked(pairs[:, 1], len(patches), "a pair names no patch")
    boxes = common_boxes(pairs[:, 2:], tile.tolist(), patches.shape[1:])
    groups = groupby(pairs[:, :2].tolist(), itemgetter(0))
    for done, (block, (_, group)) in enumerate(zip(blocks, groups, strict=True)):
        if isinstance(block, Chunk):
            if (content := _content(block, None)) is None:
                return done
            block = np.frombuffer(content, patches.dtype)
        if block.size != tile.prod() or block.itemsize != patches.itemsize:
            raise ValueError(_NO_TILES)
        for (_, patch), (in_patch, in_tile) in zip(group, boxes, strict=False):
            patches[patch][in_patch] = block.reshape(tile)[in_tile]
    return len(blocks)


def _content(chunk: Chunk, out: memoryview | None) -> memoryview | None:
    """Return a chunk's values, in `out` if there is one, or None if it is not sound."""
    with suppress(BufferError, MemoryError, OSError, RuntimeError, struct.error):
        stored = _stored(chunk, None if chunk.decoded_nbytes else out)
        if stored is None or not chunk.decoded_nbytes:
            return stored
        if _BLOSC_HEADER.unpack_from(stored) == (chunk.decoded_nbytes, len(stored)):
            return memoryview(blosc.decompress(stored, out))
    return None


def _stored(chunk: Chunk, out: memoryview | None) -> memoryview | None:
    memory: Any = chunk.memory
    if chunk.descriptor < 0:
        return None if memory is None else memoryview(memory)
    if chunk.content_nbytes < 0 or (memory is not None and len(memory) != chunk.nbytes):
        return None
    if out is None:
        whole = memoryview(np.empty(chunk.nbytes, np.uint8) if memory is None else memory)
        out, end = whole[: chunk.content_nbytes], whole[chunk.content_nbytes :]
    else:
        end = memoryview(bytearray(chunk.nbytes - len(out)))
    if not 0 < chunk.nbytes == os.preadv(chunk.descriptor, [out, end], chunk.offset):
        return None
    if not chunk.is_checksummed:
        return out
    checksum = int.from_bytes(end, "little")
    is_listed = chunk.checksum < 0 or chunk.checksum == checksum
    return out if is_listed and crc32.iscsi(out) == checksum else None


def gather(source: NDArray[Any], stride: int, rows: Integers, out: NDArray[Any]) -> None:
    """Fill each row of `out` from the source, from so many times `stride` bytes on.

    A row of `out` may be longer than that, and then takes several of the source's.
    """
    _require_integers(rows)
    _require_contiguous(source)
    _require_contiguous(out)
    if not out.size:
        return
    if not len(rows) or out.nbytes % len(rows) or stride <= 0:
        raise ValueError(_NO_SUCH_ROW)
    size = out.nbytes // len(rows)
    rows = _checked(rows, (source.nbytes - size) // stride + 1)
    if size == stride:  # the default mode would gather into a temporary array first
        source.reshape(-1, *out.shape[1:]).take(rows, 0, out, "clip")
    else:
        items = source.reshape(-1)
        runs = np.lib.stride_tricks.sliding_window_view(items, size // source.itemsize)
        out.reshape(len(rows), -1)[...] = runs[:: stride // source.itemsize][rows]


def shuffle(draws: np.random.BitGenerator, count: int, inverts: bool) -> Integers:
    """Order the numbers up to `count` by a key drawn for each. Inverted, give each one's place."""
    keys: NDArray[np.uint64] = draws.random_raw(count)
    strips = [slice(start, min(count, start + _STRIP)) for start in range(0, count, _STRIP)]
    for strip in strips:
        number_keys(keys[strip], strip, count)
    keys.sort()
    keys &= _low_bits(count)
    if not inverts or count >> 32:
        return np.argsort(keys) if inverts else keys.view(np.int64)
    # The upper halves are free to take the inverse.
    lower, upper = keys.view(np.uint32).reshape(-1, 2).T[:: 1 if np.little_endian else -1]
    for strip in strips:
        upper[lower[strip].astype(np.intp)] = np.arange(strip.start, strip.stop, dtype=np.uint32)
    keys >>= np.uint64(32)
    return keys.view(np.int64)


def number_keys(keys: NDArray[np.uint64], strip: slice, count: int) -> NDArray[np.uint64]:
    """With its number in the low bits of each key, a plain sort does a slower argsort's work."""
    keys &= ~_low_bits(count)
    keys |= np.arange(strip.start, strip.stop, dtype=np.uint64)
    return keys


def _low_bits(count: int) -> np.uint64:
    return np.uint64((1 << count.bit_length()) - 1)


def find_items(heap: Memory, spans: Integers) -> None:
    """Find the items of a list as Zarr's `vlen-bytes` has it: its length, then each after its own.

    A span is the number of a heap, here 0, and the start and size of an item in it.
    """
    _require_integers(spans)
    _require_contiguous(spans)
    spans = spans.reshape(-1, 3)
    if bytes(heap[:_LENGTH_NBYTES]) != struct.pack("<I", len(spans)):
        raise ValueError("it holds another number of items")
    try:
        sizes = np.fromiter(map(len, VLenBytes().decode(heap)), np.int64, len(spans))
    except (SystemError, ValueError):  # the first is for a length of 2 GiB or more
        raise ValueError("it ends within its items") from None
    starts = np.cumsum(sizes + _LENGTH_NBYTES) - sizes + _LENGTH_NBYTES
    spans[:, 0], spans[:, 1], spans[:, 2] = 0, starts, sizes


def join_items(heaps: tuple[Memory, ...], spans: Integers, out: NDArray[np.uint8]) -> None:
    """Fill `out` with some items, one after another."""
    _require_integers(spans)
    numbers, starts, sizes = spans.reshape(-1, 3).T
    ends = np.array(list(map(len, heaps)), np.int64)[_checked(numbers, len(heaps), _NO_SUCH_ITEM)]
    if np.any((starts < 0) | (sizes < 0) | (starts > ends - sizes)):
        raise ValueError(_NO_SUCH_ITEM)
    if sizes.sum() != len(out):
        raise ValueError("the items have another size")
    bounds = zip(numbers.tolist(), starts.tolist(), (starts + sizes).tolist(), strict=True)
    out[:] = np.frombuffer(b"".join([heaps[n][start:stop] for n, start, stop in bounds]), np.uint8)

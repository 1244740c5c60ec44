"""`scatter` from chunks as they are stored, in a file or in memory."""

import os
import struct
from itertools import product

import google_crc32c
import numpy as np
import pytest
from numcodecs import Blosc

from chunkflow import kernel
from chunkflow.kernel.arguments import Chunk, Target
from tests.kernel.kernels import FAR, each_kernel, integers, needs_compiled, read_only

ROWS = 50
LARGE = 2**50  # more than can be allocated
CODECS = [None, Blosc("lz4"), Blosc("zstd", shuffle=Blosc.BITSHUFFLE), Blosc("lz4", 0)]
VALUES = np.random.default_rng(0).integers(1, 9, (3, ROWS, 6), np.int32)


@pytest.fixture
def descriptor(tmp_path):
    with (tmp_path / "shard").open("w+b", buffering=0) as file:
        yield file.fileno()


def append(descriptor, values, codec, is_checksummed=True):
    stored = bytes(codec.encode(values)) if codec else values.tobytes()
    checksum = google_crc32c.value(stored)
    stored += struct.pack("<I", checksum) * is_checksummed
    offset = os.lseek(descriptor, 0, os.SEEK_END)
    os.write(descriptor, stored)
    decoded_nbytes = values.nbytes if codec else 0
    return Chunk(None, decoded_nbytes, descriptor, offset, len(stored), is_checksummed, checksum)


def in_memory(stored, decoded_nbytes):
    return Chunk(np.frombuffer(stored, np.uint8).copy(), decoded_nbytes)


def scattered(loops, *chunks):
    """Return how many chunks were taken, and the rows of each, which went in backwards."""
    out = np.zeros((len(chunks) * ROWS, 6), np.int32)
    runs = integers(*((n, n * ROWS, n * ROWS, (n + 1) * ROWS) for n in range(len(chunks))))
    done = loops.scatter(Target.of(out), chunks, runs, None, np.arange(len(out))[::-1].copy())
    return done, out[::-1].reshape(-1, ROWS, 6)


def assert_stops_at(loops, chunk):
    done, found = scattered(loops, VALUES[0], chunk, VALUES[2])
    assert done == 1
    assert np.array_equal(found[0], VALUES[0])
    assert not found[1:].any()


@needs_compiled
def test_the_compiled_kernel_reaches_its_libraries():
    assert kernel.takes_chunks()


@each_kernel
def test_chunks_of_any_codecs_and_sizes_come_in_one_call(loops, descriptor):
    for codecs in product(CODECS, repeat=2):
        for is_checksummed, is_listed in product([False, True], repeat=2):
            longer = np.concatenate(VALUES[1:])  # the kernel's buffers have to grow
            pairs = zip([VALUES[0], longer, VALUES[2]], [*codecs, codecs[0]], strict=True)
            chunks = [append(descriptor, *pair, is_checksummed) for pair in pairs]
            chunks = chunks if is_listed else [chunk._replace(checksum=-1) for chunk in chunks]
            done, found = scattered(loops, *chunks)
            assert done == 3
            assert np.array_equal(found, VALUES)


@each_kernel
@pytest.mark.parametrize("codec", CODECS, ids=str)
def test_a_chunk_is_read_into_given_memory_and_taken_from_there_again(loops, descriptor, codec):
    chunk = append(descriptor, VALUES[0], codec)
    memory = np.zeros(chunk.nbytes, np.uint8)
    assert np.array_equal(scattered(loops, chunk._replace(memory=memory))[1], VALUES[:1])
    assert memory.tobytes() == os.pread(descriptor, chunk.nbytes, chunk.offset)
    for kept in (memory[:-4], memory[:-4].tobytes(), memoryview(memory)[:-4]):
        assert np.array_equal(scattered(loops, Chunk(kept, chunk.decoded_nbytes))[1], VALUES[:1])


@each_kernel
@pytest.mark.parametrize("codec", CODECS, ids=str)
@pytest.mark.parametrize("is_checksummed", [False, True])
def test_rows_in_order_go_only_where_they_belong(loops, descriptor, codec, is_checksummed):
    chunk = append(descriptor, VALUES[0], codec, is_checksummed)
    cases = product([0, 3], [ROWS - 2, ROWS], [-9, 0, 9, ROWS + 9], [ROWS, 2 * ROWS], [1, 2])
    for start, stop, shift, limit, count in cases:
        out = np.zeros((2 * ROWS, 6), np.int32)
        expected, rows = out.copy(), np.arange(max(start, -shift), min(stop, limit - shift))
        expected[rows + shift] = VALUES[0, rows]
        target = Target(tuple(np.split(out, count)), shift, limit)
        assert loops.scatter(target, (chunk,), integers((0, 0, start, stop)), None, None) == 1
        assert np.array_equal(out, expected)


@each_kernel
@pytest.mark.parametrize("codec", CODECS[:2], ids=str)
def test_no_flipped_bit_or_cut_gets_past_the_checksum(loops, descriptor, codec):
    chunk = append(descriptor, VALUES[1], codec)._replace(checksum=-1)
    stored = os.pread(descriptor, chunk.nbytes, 0)
    for at, byte in enumerate(stored):
        os.pwrite(descriptor, bytes([byte ^ 1 << at % 8]), at)
        assert_stops_at(loops, chunk)
        os.pwrite(descriptor, bytes([byte]), at)
    assert scattered(loops, chunk)[0] == 1
    for length in (chunk.nbytes - 1, chunk.nbytes - 4, 16, 3, 0):
        os.ftruncate(descriptor, length)
        assert_stops_at(loops, chunk)
        assert_stops_at(loops, chunk._replace(nbytes=length))
        assert_stops_at(loops, chunk._replace(is_checksummed=False))


@each_kernel
def test_it_stops_at_a_chunk_that_is_not_as_described(loops, descriptor, tmp_path):
    chunk, other = (append(descriptor, values, Blosc()) for values in VALUES[1:])
    size = chunk.nbytes
    changes = {
        "checksum": [other.checksum, chunk.checksum + 2**32],
        "offset": [1, *FAR],
        "nbytes": [0, 1, 4, size - 1, size + 1, LARGE, *(n for n in FAR if not 0 < n < LARGE)],
        "decoded_nbytes": [1, chunk.decoded_nbytes - 24, chunk.decoded_nbytes + 2**32, *FAR],
        "memory": [bytearray(n) for n in (0, size - 1, size + 1)],
        "descriptor": [-1, 2**31 - 1],
        "is_checksummed": [False],
    }
    changes["memory"] += [bytes(size), read_only(np.zeros(size, np.uint8))]
    for name, values in changes.items():
        for value in values:
            assert_stops_at(loops, chunk._replace(**{name: value}))
    assert_stops_at(loops, Chunk(None, 0, nbytes=VALUES[1].nbytes))
    with (tmp_path / "shard").open("ab") as unreadable:
        assert_stops_at(loops, chunk._replace(descriptor=unreadable.fileno()))
    assert scattered(loops, chunk)[0] == 1


@each_kernel
@pytest.mark.parametrize("codec", CODECS[1:], ids=str)
def test_blosc_gets_no_chunk_of_another_length_than_its_header_says(loops, codec):
    stored = bytes(codec.encode(VALUES[1]))
    for content in [stored + b"\0", *(stored[:length] for length in range(len(stored)))]:
        assert_stops_at(loops, in_memory(content, VALUES[1].nbytes))


@needs_compiled
@pytest.mark.parametrize("codec", CODECS[1:], ids=str)
def test_both_stop_at_the_same_damage_where_there_is_no_checksum(codec):
    stored, outcomes = bytes(codec.encode(VALUES[1])), set()
    for at, bit in product(range(40), range(8)):
        damaged = bytearray(stored)
        damaged[at] ^= 1 << bit
        chunk = in_memory(damaged, VALUES[1].nbytes)
        outcomes.add(done := scattered(kernel._compiled, chunk)[0])
        assert done == scattered(kernel.twin, chunk)[0]
    assert outcomes == {0, 1}


@each_kernel
@pytest.mark.parametrize("codec", CODECS[:2], ids=str)
def test_a_sound_chunk_that_lacks_a_row_is_refused(loops, descriptor, codec):
    for short in (VALUES[0, :-1], VALUES[0].reshape(-1)[:-1]):
        with pytest.raises(ValueError, match="a row lies outside its block"):
            scattered(loops, append(descriptor, short, codec))

"""The compiled loops over a file and their twins, each against slices of what was written."""

import os
import zlib
from contextlib import contextmanager

import numpy as np
import pytest

from chunkflow import kernel
from chunkflow.kernel import files_twin

CONTENT = np.random.default_rng(0).bytes(300)


@pytest.fixture(params=["compiled", "numpy"] if kernel.is_compiled else ["numpy"])
def loops(request):
    if request.param == "numpy":
        return files_twin
    assert kernel._has_inflater()
    return kernel._compiled


@contextmanager
def opened(path, content):
    path.write_bytes(content)
    with path.open("rb") as file:
        yield file.fileno()


def test_spans_are_read_up_to_the_first_run_that_the_file_lacks(loops, tmp_path):
    random, outcomes = np.random.default_rng(1), set()
    with opened(tmp_path / "file", CONTENT) as descriptor:
        for _ in range(500):
            spans = random.integers((-30, 0), (300, 20), (random.integers(8), 2))
            for n in np.flatnonzero(random.random(len(spans)) < 0.5)[1:]:
                spans[n, 0] = spans[n - 1].sum()
            out = memoryview(bytearray(b"?" * spans[:, 1].sum()))
            done = loops.read_spans(descriptor, spans, out)
            assert done == files_twin.read_spans(descriptor, spans, memoryview(bytearray(out)))
            parts = [CONTENT[at : at + n] if at >= 0 else b"?" * n for at, n in spans.tolist()]
            is_whole = sum(map(len, parts)) == len(out)
            assert (done == len(spans)) == is_whole
            assert bytes(out[: spans[:done, 1].sum()]) == b"".join(parts[:done])
            outcomes.add(is_whole)
    assert outcomes == {True, False}


@pytest.mark.parametrize("sizes", [[3], [5], [5, -1], [2**62] * 4 + [4], []])
def test_spans_must_fill_the_buffer(loops, sizes):
    spans = np.array([(0, size) for size in sizes], np.int64)
    with pytest.raises(ValueError, match="another size"):
        loops.read_spans(-1, spans, memoryview(bytearray(4)))


def test_a_failed_read_is_left_to_the_caller(loops, tmp_path):
    descriptor = os.open(tmp_path, os.O_RDONLY)
    done = loops.read_spans(descriptor, np.array([[-1, 1], [0, 1]]), memoryview(bytearray(2)))
    os.close(descriptor)
    assert done == 1


def stored_chunk(random, chunk, is_shuffled):
    """Return it as HDF5 would store it, or now and then spoilt, and whether it is sound."""
    items = chunk.reshape(-1).view(np.uint8).reshape(chunk.size, -1)
    plain = (items.T if is_shuffled else items).tobytes()
    stored = zlib.compress(plain)
    flipped = stored[:-1] + bytes([stored[-1] ^ 1])
    spoilt = [b"", stored[:-2], flipped, zlib.compress(plain[1:]), zlib.compress(plain + b"!")]
    return (stored, True) if random.random() < 0.7 else (spoilt[random.integers(5)], False)


@pytest.mark.parametrize("is_in_file", [False, True])
def test_sound_chunks_land_where_they_meet_the_array(loops, tmp_path, is_in_file):
    random = np.random.default_rng(2)
    for _ in range(200):
        rank, is_shuffled = random.integers(1, 5), bool(random.integers(2))
        dtype = np.dtype(random.choice(["u1", "i2", ">u4", "M8[s]", "V3", "V20"]))
        shape, lengths = random.integers(1, 4, rank), random.integers(1, 5, rank)
        corners = random.integers(-3, lengths + 1, (random.integers(6), rank))
        corners[random.random(corners.shape) < 0.5] = 0
        # Around `out` lies a margin, in which a chunk that is not cut would show.
        steps, inner = random.choice([1, 1, 2, -1], rank), tuple(slice(4, n + 4) for n in lengths)
        strided = tuple(slice(None, None, step) for step in steps)
        canvas = np.zeros(abs(steps) * (lengths + 8), dtype)[strided]
        is_alone = random.random() < 0.5
        out = np.zeros(lengths, dtype) if is_alone else canvas[inner]
        painted, stored, expected = np.zeros_like(canvas), [], []
        for corner in corners:
            chunk = np.ndarray(shape, dtype, random.bytes(shape.prod() * dtype.itemsize))
            content, is_sound = stored_chunk(random, chunk, is_shuffled)
            stored.append(content)
            expected.append(is_sound)
            if is_sound:
                painted[tuple(map(slice, corner + 4, corner + 4 + shape))] = chunk
        sizes = np.array(list(map(len, stored)), np.int64)
        given = np.column_stack([sizes.cumsum() - sizes, sizes]) if is_in_file else tuple(stored)
        found = np.ones(len(stored), bool)
        with opened(tmp_path / "file", b"".join(stored)) as descriptor:
            loops.inflate(given, descriptor, corners, shape, is_shuffled, out, found)
        assert found.tolist() == expected
        assert out.tobytes() == painted[inner].tobytes()
        out[...] = np.zeros((), dtype)
        assert not any(canvas.tobytes())


@pytest.mark.parametrize("span", [(-1, 9), (0, -1), (0, 2**62), (2**62, 9), (0, 50)])
def test_a_chunk_outside_its_file_is_not_sound(loops, tmp_path, span):
    found, out, corners = np.ones(1, bool), np.zeros(1, "u1"), np.zeros((1, 1), int)
    with opened(tmp_path / "file", zlib.compress(b"x")) as descriptor:
        loops.inflate(np.array([span]), descriptor, corners, np.array([1]), False, out, found)
    assert (found[0], out[0]) == (False, 0)


@pytest.mark.parametrize(
    ("corners", "shape", "fault"),
    [
        ([[0, 0], [0, 0]], [1, 1], "do not go with"),
        ([[0]], [1, 1], "do not go with"),
        ([[0, 0]], [1], "do not go with"),
        ([[0, 0]], [1, 0], "cannot have that shape"),
        ([[0, 0]], [-1, -1], "cannot have that shape"),
        ([[0, 0]], [2**32, 2**32], "cannot have that shape"),
    ],
)
def test_chunks_that_cannot_be_placed_are_refused(loops, corners, shape, fault):
    out, found = np.zeros((2, 2), "u1"), np.ones(1, bool)
    with pytest.raises(ValueError, match=fault):
        loops.inflate((b"",), -1, np.array(corners), np.array(shape), False, out, found)

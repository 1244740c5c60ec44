"""Pasting tiles and filling in sparse rows, against NumPy's slices and SciPy."""

import numpy as np
import pytest
import scipy.sparse
from numcodecs import blosc

from chunkflow import kernel
from chunkflow.kernel import twin
from chunkflow.kernel.arguments import Chunk


@pytest.fixture(params=["compiled", "numpy"] if kernel.is_compiled else ["numpy"])
def loops(request):
    assert kernel.takes_chunks()
    return twin if request.param == "numpy" else kernel._compiled


@pytest.mark.parametrize("dtype", ["u1", "f8", "M8[s]", "S3"])
def test_tiles_are_pasted_where_they_meet_patches(loops, dtype):
    random = np.random.default_rng(2)
    for rank in [1, 2, 3, 4] * 30:
        most = 80 if rank == 1 else 5
        tile, patch = random.integers(1, most, (2, rank))
        tiles = random.integers(1, 99, (3, 1, *tile)).astype(dtype)
        corners = random.integers(-5, 6, (4, rank))
        pairs = np.column_stack([[0, 1, 1, 2], random.integers(2, size=4), corners])
        out, wide = np.zeros((2, *patch), dtype), np.zeros((2, *patch + most + 10), dtype)
        stored = Chunk(blosc.compress(tiles[1].tobytes(), b"lz4", 5), tiles[1].nbytes)
        assert loops.paste(out, tile, (tiles[0], stored, tiles[2]), pairs) == 3
        for source, number, *corner in pairs.tolist():
            wide[number][tuple(map(slice, np.add(corner, 5), corner + tile + 5))] = tiles[source]
        assert out.tobytes() == wide[:, *(slice(5, 5 + n) for n in patch)].tobytes()


def test_pasting_stops_at_a_chunk_that_is_not_sound(loops):
    out, blocks = np.zeros((1, 4)), (np.ones((1, 2)), Chunk(b"?" * 40, 16))
    assert loops.paste(out, np.array([2]), blocks, np.array([[0, 0, 0], [1, 0, 2]])) == 1
    assert out.tolist() == [[1, 1, 0, 0]]


@pytest.mark.parametrize("patch", [1, -1, -(2**63), 2**62])
def test_a_pair_outside_its_arrays_is_refused(loops, patch):
    with pytest.raises(ValueError, match="no patch"):
        loops.paste(np.ones((1, 3)), np.array([3]), (np.ones((1, 3)),), np.array([[0, patch, 0]]))


@pytest.mark.parametrize("tile", [[4], [0], [-3], [3, 1], [2**62], []])
def test_a_tile_of_another_shape_is_refused(loops, tile):
    with pytest.raises(ValueError, match=r"do not go with|another size"):
        loops.paste(np.ones((1, 3)), np.array(tile, int), (np.ones((1, 3)),), np.zeros((1, 3), int))


@pytest.mark.parametrize("dtype", ["?", "u2", "f4", "i8", "c16"])
def test_sparse_rows_are_filled_in_unless_two_entries_share_a_place(dtype):
    random, outcomes = np.random.default_rng(0), set()
    for _ in range(100):
        offsets = np.append(0, random.integers(4, size=3).cumsum()).astype("i4")
        indices = random.integers(9, size=offsets[-1], dtype="i4")
        data = random.integers(1, 9, len(indices)).astype(dtype)
        matrix, out = (
            scipy.sparse.csr_array((data, indices, offsets), (3, 9)),
            np.ones((3, 9), dtype),
        )
        outcomes.add(is_done := kernel.fill_in(matrix, out))
        expected = matrix.toarray()
        assert is_done == (kernel.is_compiled and np.count_nonzero(expected) == len(data))
        assert not is_done or (out == expected).all()
    assert outcomes == {False, kernel.is_compiled}


@pytest.mark.parametrize("dtype", ["u1", "f4", "f8"])
@pytest.mark.parametrize("width", [31, 64, 257, 20_001, 600_000])
def test_dense_rows_are_whole_whether_or_not_they_are_streamed(dtype, width):
    random = np.random.default_rng(0)
    expected = random.integers(-20, 9, (5, width)).clip(0).astype(dtype)
    expected[2] = 0
    out = np.ones((7, width), dtype)
    is_done = kernel.fill_in(scipy.sparse.csr_array(expected), out[1:-1])
    assert is_done == kernel.is_compiled
    assert not is_done or (out[1:-1] == expected).all()
    assert out[[0, -1]].all()


@pytest.mark.parametrize(("name", "wrong"), [("indices", 2), ("indices", -1), ("indptr", 9)])
def test_sparse_rows_that_point_outside_are_not_filled_in(name, wrong):
    matrix = scipy.sparse.csr_array(np.eye(2))
    getattr(matrix, name)[-1] = wrong
    assert not kernel.fill_in(matrix, np.empty((2, 2)))

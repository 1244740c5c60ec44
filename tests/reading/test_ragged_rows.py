"""Ragged rows, which are spans of bytes until a batch is finished."""

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numcodecs import VLenBytes

import chunkflow
from chunkflow.model.forms import Ragged, form_of, objects
from chunkflow.model.items import Items

ROWS = 1500
_random = np.random.default_rng(0)
TOKENS = [_random.integers(0, 999, n, np.int32) for n in _random.choice([0, 1, 9, 900], ROWS)]


@pytest.fixture(scope="module", params=["hdf5", "store"])
def source(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("ragged") / "in.h5"
    with h5py.File(path, "w") as file:
        file["id"] = np.arange(ROWS)
        column = file.create_dataset("tokens", (ROWS,), h5py.vlen_dtype(np.int32))
        for row, tokens in enumerate(TOKENS):
            column[row] = tokens
    if request.param == "hdf5":
        return path
    return chunkflow.convert(path, path.with_suffix(".zarr"), chunks=40).target


def assert_tokens(batch):
    assert batch["tokens"].shape == batch["id"].shape
    for row, tokens in zip(batch["id"].flat, batch["tokens"].flat, strict=True):
        assert tokens.dtype == np.int32
        assert np.array_equal(tokens, TOKENS[row])


@settings(max_examples=12)
@given(
    size=st.integers(5, 300),
    window=st.none() | st.integers(1, 5),
    step=st.sampled_from([1, 4]),
    span=st.none() | st.integers(2, 5),
    cache=st.booleans(),
)
def test_each_row_has_its_own_items(source, size, window, step, span, cache):
    ds = chunkflow.open_dataset(source, memory_budget="32MiB")
    ds = (ds.sequences(span) if span else ds).subset(slice(0, None, step))
    loader = ds.batches(size, bool(window), shuffle_window=window, cache=cache)
    for _ in range(2):
        batches = list(loader)
        assert sum(len(batch["id"]) for batch in batches) == len(ds)
        for batch in batches:
            assert_tokens(batch)
    assert_tokens(ds.take([7, 300, 7, 0, len(ds) - 1], cache=cache))
    assert_tokens(ds.partitions(count=3)[1].load())


def test_an_item_that_ends_within_an_element_is_refused():
    stored = VLenBytes().encode(objects([b"1234", b"123456"], (2,)))
    short, long = (Ragged(element=form_of(np.dtype(name))) for name in ("i2", "i4"))
    assert Items.parse(stored, short, (2,)).spans[:, 2].tolist() == [4, 6]
    with pytest.raises(ValueError, match="no multiple of 4 bytes"):
        Items.parse(stored, long, (2,))

"""The debug log says how each array is read and cached, once, and not for each chunk."""

import logging

import h5py
import numpy as np
import pytest
import zarr

import chunkflow

VALUES = np.arange(2**15, dtype="f4").reshape(-1, 32)


@pytest.fixture
def logged(caplog):
    caplog.set_level(logging.DEBUG, "chunkflow")
    return lambda words: [message for message in caplog.messages if words in message]


@pytest.mark.parametrize(
    ("storage", "choice"),
    [
        ({}, "directly: it is contiguous"),
        ({"chunks": (64, 32)}, "directly: its chunks are unfiltered"),
        (
            {"chunks": (64, 32), "compression": "gzip", "shuffle": True},
            "directly: its gzip chunks can be found by their offsets",
        ),
        ({"chunks": (2, 32)}, "through the HDF5 library: its chunks are small"),
        (
            {"chunks": (64, 32), "compression": "lzf"},
            "through the HDF5 library: its filters are lzf",
        ),
    ],
)
def test_the_way_to_an_hdf5_dataset_is_logged_once(tmp_path, logged, storage, choice):
    with h5py.File(path := tmp_path / "in.h5", "w") as file:
        file.create_dataset("x", data=VALUES, **storage)
    batches = chunkflow.open_dataset(path).batches(100)
    np.testing.assert_array_equal(np.concatenate([batch["x"] for batch in batches]), VALUES)
    assert logged(" is read ") == [f"/x in {path} is read {choice}."]


@pytest.mark.parametrize(
    ("codec", "choice"),
    [
        (zarr.codecs.ZstdCodec(), "directly: its codecs are common ones"),
        (zarr.codecs.GzipCodec(), "through zarr-python: its codecs or its layout are unusual"),
    ],
)
def test_the_way_to_a_zarr_array_is_logged_once(tmp_path, logged, codec, choice):
    group = zarr.open_group(path := tmp_path / "in.zarr", mode="w")
    group.create_array("x", data=VALUES, chunks=(256, 32), compressors=codec)
    list(chunkflow.open_dataset(path).batches(100))
    assert logged(" is read ") == [f"/x in {path} is read {choice}."]


@pytest.mark.parametrize(
    ("budget", "choice"),
    [
        ("512MiB", "decoded: the budget has room for all the values"),
        ("24MiB", "compressed: the budget has no room for all the values"),
    ],
)
def test_what_the_cache_keeps_is_logged_once_a_pass(tmp_path, logged, budget, choice):
    with h5py.File(path := tmp_path / "in.h5", "w") as file:
        file.create_dataset("x", data=np.ones((2**15, 256), "f4"), chunks=(256, 256), compression=1)
    dataset = chunkflow.open_dataset(path, memory_budget=budget)
    assert sum(len(batch["x"]) for batch in dataset.batches(256)) == 2**15
    dataset.take([3, 5])
    assert logged("The cache keeps") == [f"The cache keeps 'x' of {path} {choice}."]


def test_a_loader_says_where_it_resumes(ds, caplog):
    loader = ds.batches(4)
    next(iter(loader))
    with caplog.at_level("INFO", "chunkflow"):
        loader.load_state_dict(loader.state_dict())
    assert caplog.messages == ["A loader resumes at epoch 0, step 1."]

"""Strings, ragged arrays and fields as columns, counted at their true size."""

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import chunkflow
from chunkflow import ChunkflowError
from chunkflow.base.sizes import MiB
from chunkflow.formats.hdf5 import filters
from chunkflow.plans.row_sizes import RowSizes
from tests.helpers import assert_same, read_with_zarr, write_hdf5

# The long rows lie where no sample of the start, the middle and the end would find them.
LENGTHS = np.where((np.arange(4000) >= 700) & (np.arange(4000) < 900), 50_000, 10)
STORAGE = {"contiguous": {}, "gzip": {"compression": "gzip"}, "lzf": {"compression": "lzf"}}


@pytest.fixture(scope="module", params=[*STORAGE, "store"])
def skewed(request, tmp_path_factory):
    folder, options = tmp_path_factory.mktemp("skewed"), STORAGE.get(request.param, {})
    text = np.array(["x" * length for length in LENGTHS], object)
    steps = np.fromiter((np.ones(length // 2, "i2") for length in LENGTHS), h5py.vlen_dtype("i2"))
    source = write_hdf5(folder / "in.h5", {"text": text, "steps": steps}, **options)
    return source if request.param in STORAGE else chunkflow.convert(source, folder / "out").target


def test_sizes_are_true_for_the_whole_and_for_parts(skewed):
    ds = chunkflow.open_dataset(skewed)
    assert ds.nbytes == pytest.approx(2 * LENGTHS.sum(), abs=MiB)
    for part in ds.partitions(count=5):
        assert part.nbytes == pytest.approx(2 * LENGTHS[part.rows].sum(), abs=MiB / 2)


def test_a_budget_allows_for_the_longest_rows(skewed):
    with pytest.raises(ChunkflowError, match="too small"):
        chunkflow.open_dataset(skewed, memory_budget="300kB").batches(2)
    budget = chunkflow.MemoryBudget("96MiB")
    loader = chunkflow.open_dataset(skewed, memory_budget=budget).batches(50, True, row_index="n")
    for batch in loader:
        assert list(map(len, batch["text"])) == LENGTHS[batch["n"]].tolist()
        assert [steps.nbytes for steps in batch["steps"]] == LENGTHS[batch["n"]].tolist()
        assert budget.reserved_bytes > 2 * LENGTHS.sum() * 0.9
    assert budget.cached_bytes > 2 * LENGTHS.sum()


def test_writing_to_a_ragged_item_harms_no_cache(skewed):
    ds = chunkflow.open_dataset(skewed, columns="steps")
    for _ in range(2):
        first, again = ds.take([3, 3])["steps"]
        assert first.tolist() == [1] * 5
        first[:] = 9
        assert again.tolist() == [1] * 5


def test_one_huge_string_does_not_shrink_the_shuffle_window(tmp_path, target):
    text = np.array(["x" * 100] * 30_000, object)
    text[12_345] = "y" * 5 * MiB
    chunkflow.convert(write_hdf5(tmp_path / "in.h5", {"text": text}), target, chunks=100)
    loader = chunkflow.open_dataset(target, memory_budget="256MiB").batches(8, shuffle=True)
    assert "windows of 256 chunks" in repr(loader)


def test_records_are_decoded_once_for_all_their_fields(tmp_path, target, monkeypatch):
    values = np.zeros(60_000, [(f"f{n}", "i8" if n % 2 else "i1") for n in range(30)])
    for number, name in enumerate(values.dtype.names):
        values[name] = (np.arange(60_000) + number) % 101
    source = write_hdf5(
        tmp_path / "in.h5", {"t": values}, chunks=(1000,), compression="gzip", shuffle=True
    )
    calls, inflate = [], filters.inflate
    monkeypatch.setattr(filters, "inflate", lambda *a, **k: calls.extend(a[0]) or inflate(*a, **k))
    chunkflow.convert(source, target, compression="none")
    assert len(calls) == 60
    for name in values.dtype.names:
        assert_same(read_with_zarr(target, f"t/{name}"), values[name])


@given(st.lists(st.sampled_from([0, 1, 900, 70_000, 10**7]), min_size=1, max_size=3000), st.data())
def test_row_sizes_are_close_and_bound_any_chunks(sizes, data):
    sizes, band = np.array(sizes), data.draw(st.integers(1, 500))
    bands = ((start, sizes[start : start + band]) for start in range(0, len(sizes), band))
    summary = RowSizes.of_bands(len(sizes), bands)
    error = 2 * max(2**16, sizes.sum() // 256)
    count = data.draw(st.integers(1, len(sizes)))
    runs = np.convolve(sizes, np.ones(count, int), "valid")
    assert summary.total == sizes.sum()
    assert abs(summary.between(0, count) - runs[0]) <= error
    assert abs(summary.most(count) - runs.max()) <= error
    typical, excess = summary.typical_and_excess(count)
    assert typical + excess + error >= np.add.reduceat(sizes, np.arange(0, len(sizes), count)).max()


def test_a_run_of_long_strings_does_not_multiply_the_files(tmp_path, target):
    text = np.array(["x"] * 50_000, object)
    text[700:740] = "y" * MiB
    report = chunkflow.convert(write_hdf5(tmp_path / "in.h5", {"text": text}), target, dry_run=True)
    assert report.arrays["text"].chunks[0] <= 16
    assert report.files < 8

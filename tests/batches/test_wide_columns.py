"""Columns whose rows go straight into their batches, from every kind of source."""

import gc
import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice

import fsspec
import h5py
import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import chunkflow
from chunkflow import SourceError
from chunkflow.memory import pages
from tests.helpers import assert_rows, flip, ids, joined, shard_files, write_hdf5

ROWS = 3001
DATA = {
    "id": np.arange(ROWS),
    "noise": np.random.default_rng(0).integers(0, 256, (ROWS, 4099), np.uint8),
    "tokens": np.random.default_rng(1).integers(0, 9, (ROWS, 4, 128)),
}
TIGHT, ROOMY = "24MiB", "1GiB"
SOURCES = ["store", "contiguous", "chunked", "interleaved", "gzip", "swapped", "npz", "joined"]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")

    def chunked(name, rows, step=ROWS, **options):
        with h5py.File(folder / name, "w", rdcc_nbytes=0) as file:
            for key, values in DATA.items():
                chunks = (rows, *values.shape[1:])
                file.create_dataset(key, values.shape, values.dtype, chunks=chunks, **options)
            for start in range(0, ROWS, step):
                for key, values in DATA.items():
                    file[key][start : start + step] = values[start : start + step]
        return folder / name

    def part(rows):
        return write_hdf5(folder / f"{rows.start}.h5", {n: v[rows] for n, v in DATA.items()})

    np.savez(folder / "in.npz", **DATA)
    swapped = {name: v.astype(v.dtype.newbyteorder(">")) for name, v in DATA.items()}
    contiguous = write_hdf5(folder / "contiguous.h5", DATA)
    return {
        "store": chunkflow.convert(contiguous, folder / "in.zarr", chunks=50, shards=400).target,
        "contiguous": contiguous,
        "chunked": chunked("chunked.h5", 7),
        "interleaved": chunked("interleaved.h5", 1, step=5),
        "gzip": chunked("gzip.h5", 30, compression=1),
        "swapped": write_hdf5(folder / "swapped.h5", swapped),
        "npz": folder / "in.npz",
        "joined": [part(slice(0, 1234)), part(slice(1234, ROWS))],
    }


@pytest.mark.parametrize("source", SOURCES)
@settings(max_examples=5)
@given(
    size=st.integers(17, 200),
    window=st.none() | st.integers(1, 6),
    budget=st.sampled_from([TIGHT, ROOMY]),
    cache=st.booleans(),
    step=st.sampled_from([1, 1, 3]),
    ranks=st.integers(1, 3),
    stop=st.integers(0, 4),
)
def test_batches_have_their_rows_before_and_after_a_resume(
    sources, source, size, window, budget, cache, step, ranks, stop
):
    ds = chunkflow.open_dataset(sources[source], memory_budget=budget).subset(slice(0, None, step))
    options = {"shuffle_window": window, "cache": cache, "world_size": ranks}
    seen = []
    for rank in range(ranks):
        whole, first, second = (
            ds.batches(size, bool(window), rank=rank, **options) for _ in range(3)
        )
        batches = list(whole)
        before = list(islice(first, stop)) if stop < len(batches) else []
        second.load_state_dict(json.loads(json.dumps(first.state_dict())))
        resumed = before + list(second)
        assert ids(resumed) == ids(batches)
        for batch in batches + resumed:
            assert_rows(batch, DATA, batch["id"])
            seen += batch["id"].tolist()
    assert sorted(seen) == sorted(2 * list(range(0, ROWS, step)))


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("cache", [False, True])
def test_take_and_partitions_give_the_same_rows(sources, source, cache):
    ds = chunkflow.open_dataset(sources[source], memory_budget=TIGHT)
    random = np.random.default_rng(0)
    for count in (1, 5, 900, 5):
        rows = random.integers(0, ROWS, count)
        assert_rows(ds.take(rows, cache=cache), DATA, rows)
    for _ in range(2):
        assert_rows(joined(part.load() for part in ds.partitions(count=13)), DATA, slice(None))


def test_a_few_rows_of_a_plain_file_cost_only_their_own_bytes(sources):
    ds = chunkflow.open_dataset(sources["contiguous"], columns=["noise", "tokens"])
    ds.take([2000, 3, 77])
    assert ds.stats.bytes_read == 3 * (4099 + 4096)


def order_digest(source, budget):
    ds = chunkflow.open_dataset(source, memory_budget=budget)
    loaders = ds.batches(100, True, seed=5), ds.batches(64, True, rank=1, world_size=2)
    orders = [ids(loader) for loader in loaders for _ in range(2)]
    return hashlib.sha256(repr(orders).encode()).hexdigest()[:12]


@pytest.mark.parametrize(
    ("source", "tight", "roomy"),
    [
        ("store", "40cec4406348", "532394f73b2a"),
        ("contiguous", "dc1857ef99ea", "08af758d21c7"),
        ("chunked", "e3c393460ede", "f1f7f781c4d7"),
        ("interleaved", "26455fd2d3c2", "d6414bb8688c"),
        ("gzip", "f12ab78efb98", "944b0b888dba"),
        ("swapped", "dc1857ef99ea", "08af758d21c7"),
        ("npz", "dc1857ef99ea", "08af758d21c7"),
        ("joined", "dc1857ef99ea", "08af758d21c7"),
    ],
)
def test_default_windows_give_the_orders_of_the_first_release(sources, source, tight, roomy):
    assert [order_digest(sources[source], budget) for budget in (TIGHT, ROOMY)] == [tight, roomy]


def held_nbytes(collects=True):
    if collects:
        gc.collect()
    alive = (each for each in gc.get_objects() if type(each) is pages._Pages)
    return sum(each.stop - each.start for each in alive)


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_batch_that_is_kept_holds_only_its_own_memory(sources, shuffle):
    before = held_nbytes()
    with chunkflow.open_dataset(sources["store"], memory_budget=TIGHT) as ds:
        (kept,) = islice(ds.batches(64, shuffle), 7, 8)
    assert 0 < held_nbytes() - before <= kept["noise"].nbytes + kept["tokens"].nbytes
    assert_rows(kept, DATA, kept["id"])


@pytest.mark.parametrize("budget", [TIGHT, ROOMY])
@pytest.mark.parametrize("column", DATA)
def test_a_flipped_bit_is_named_in_every_pass_and_spoils_no_batch(sources, target, column, budget):
    chunkflow.convert(sources["contiguous"], target, chunks=50, shards=400)
    flip(shard_files(target / column)[3], 10)
    ds = chunkflow.open_dataset(target, memory_budget=budget)
    for shuffle in (True, True, False):
        batches = []
        with pytest.raises(SourceError, match=f"rows 1200 to 1249 of column '{column}'.*damaged"):
            batches.extend(ds.batches(64, shuffle))
        for batch in batches:
            assert_rows(batch, DATA, batch["id"])


@pytest.mark.parametrize("source", ["contiguous", "chunked", "npz"])
def test_a_file_that_is_cut_short_during_a_pass_gives_no_wrong_row(sources, tmp_path, source):
    (path := tmp_path / sources[source].name).write_bytes(sources[source].read_bytes())
    loader = iter(chunkflow.open_dataset(path, memory_budget="16MiB").batches(64))
    batches = [next(loader)]
    with path.open("r+b") as file:
        file.truncate(path.stat().st_size // 4)
    with pytest.raises(SourceError, match="has changed"):
        batches.extend(loader)
    assert_rows(joined(batches), DATA, slice(64 * len(batches)))


def test_passes_that_fill_a_cached_table_together_decode_each_block_once(sources):
    ds = chunkflow.open_dataset(sources["store"], memory_budget=ROOMY)
    alone = chunkflow.open_dataset(sources["store"], memory_budget=ROOMY)
    joined(alone.batches(64))
    next(iter(ds.subset(slice(1)).batches(1)))  # this puts the table into the cache
    with ThreadPoolExecutor(3) as threads:
        loaders = [ds.batches(64, True, seed=seed, shuffle_window=9) for seed in range(3)]
        for epoch in threads.map(joined, loaders):
            assert_rows(epoch, DATA, epoch["id"])
    assert ds.stats.decodes == alone.stats.decodes


@pytest.mark.parametrize("source", SOURCES)
def test_data_that_fits_only_beside_a_pass_is_read_once(sources, source):
    ds = chunkflow.open_dataset(sources[source], memory_budget="44MiB")
    loader = ds.batches(64, shuffle=True, shuffle_window=2)
    joined(loader)
    first = ds.stats.bytes_read
    assert_rows(epoch := joined(loader), DATA, epoch["id"])
    assert ds.stats.bytes_read == first


def test_the_memory_of_a_failed_pass_is_freed_before_the_next_read(sources):
    def fail(batch):
        raise ZeroDivisionError

    ds = chunkflow.open_dataset(sources["store"], memory_budget=TIGHT)
    before = held_nbytes()
    gc.disable()
    try:
        with suppress(chunkflow.ChunkflowError):
            list(ds.batches(64, shuffle=True, transform=fail, cache=False))
        ds.take([0], cache=False)
        assert held_nbytes(collects=False) == before
    finally:
        gc.enable()


@pytest.mark.parametrize("change", [lambda b: bytes(8) + b, lambda b: b[8:]])
@pytest.mark.parametrize("is_remote", [False, True])
def test_a_plain_chunk_of_another_size_gives_no_rows(tmp_path, change, is_remote):
    place = f"memory://{tmp_path}/in.zarr" if is_remote else str(tmp_path / "in.zarr")
    zarr.create_array(place, name="x", data=np.arange(3 << 17), chunks=(1 << 17,), compressors=None)
    files, path = fsspec.url_to_fs(f"{place}/x/c/1")
    files.pipe(path, change(files.cat(path)))
    for cache in (False, True):
        with pytest.raises(SourceError, match="damaged"):
            chunkflow.open_dataset(place).take([1 << 17], cache=cache)

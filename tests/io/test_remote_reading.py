"""Reading from S3, web servers and zarr stores, through a proxy that counts and spoils requests."""

import itertools
import json
import logging
import pickle
import shutil
import sys
import threading
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest
import zarr
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from zarr.storage import FsspecStore, LocalStore, MemoryStore, WrapperStore, ZipStore

import chunkflow
from chunkflow import ChunkflowError
from chunkflow.cli.main import main
from chunkflow.io.remote import loops
from chunkflow.plans.requests import merge_spans
from tests.helpers import (
    assert_rows,
    assert_same,
    flat,
    ids,
    joined,
    run_python,
    write_hdf5,
)
from tests.servers import KEY, SECRET

SHUFFLED = {"shuffle": True, "shuffle_window": 8}


@pytest.fixture
def url(bucket, store):
    return bucket.upload(store)


def assert_reads(ds, data):
    epoch = joined(ds.batches(64, **SHUFFLED))
    assert sorted(epoch["id"]) == list(range(1003))
    assert_rows(epoch, data, epoch["id"])
    assert_rows(ds.take([1002, 5, 5]), data, [1002, 5, 5])
    assert_same(pickle.loads(pickle.dumps(ds))["x"][7:300].compute(), data["x"][7:300])


def write_foreign(path, data, **options):
    group = zarr.open_group(path, mode="w", zarr_format=options.pop("zarr_format", 3))
    for name, values in data.items():
        shards = {"shards": (500, *values.shape[1:])} if options.get("shards") else {}
        group.create_array(name, data=values, chunks=(250, *values.shape[1:]), **options | shards)
    zarr.consolidate_metadata(path)


WRITERS = {
    "contiguous.h5": write_hdf5,
    "chunked.h5": lambda path, data: write_hdf5(path, data, chunks=True),
    "gzip.h5": lambda path, data: write_hdf5(path, data, compression="gzip", shuffle=True),
    "lzf.h5": lambda path, data: write_hdf5(path, data, compression="lzf"),
    "plain.npz": lambda path, data: np.savez(path, **data),
    "packed.npz": lambda path, data: np.savez_compressed(path, **data),
    "v2.zarr": lambda path, data: write_foreign(path, data, zarr_format=2),
    "sharded.zarr": lambda path, data: write_foreign(path, data, shards=True),
    "gzip.zarr": lambda path, data: write_foreign(
        path, data, shards=True, compressors=zarr.codecs.GzipCodec()
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_kind_of_source_is_read_in_place(bucket, tmp_path, data, name):
    WRITERS[name](tmp_path / name, data)
    assert_reads(chunkflow.open_dataset(bucket.upload(tmp_path / name), **bucket.access), data)
    assert_reads(chunkflow.open_dataset(f"{bucket.http}/{name}", cache_dir=tmp_path), data)
    chunkflow.convert(f"{bucket.http}/{name}", tmp_path / "out.zarr")
    assert chunkflow.verify(tmp_path / "out.zarr", f"{bucket.url}/{name}", **bucket.access).ok


def test_a_store_gives_the_same_batches_and_states_wherever_it_lies(bucket, url, store, tmp_path):
    options = bucket.access["storage_options"]
    archive = shutil.make_archive(tmp_path / "all", "zip", store)
    contents = {
        k: zarr.core.buffer.cpu.Buffer.from_bytes(v)
        for k, v in bucket.contents("data.zarr/").items()
    }
    local = chunkflow.open_dataset(store).batches(64, shuffle=True)
    begun = next(iter(local))["id"].tolist()
    state, rest = (
        local.state_dict(),
        ids(chunkflow.open_dataset(store).batches(64, shuffle=True))[1:],
    )
    with ZipStore(archive, mode="r") as zipped:
        for source, own in (
            (url + "/", options),
            (
                url,
                {"s3": options | {"config_kwargs": {"read_timeout": 9}}, "https": {"ssl": False}},
            ),
            (f"{bucket.http}/data.zarr?signature=1", {"s3": options}),
            (store.as_uri(), None),
            (f"zip://::{archive}", None),
            (LocalStore(store), None),
            (MemoryStore(contents), None),
            (FsspecStore.from_url(url, options), None),
            (WrapperStore(FsspecStore.from_url(url, options)), None),
            (zipped, None),
        ):
            loader = chunkflow.open_dataset(source, storage_options=own).batches(64, shuffle=True)
            loader.load_state_dict(state)
            assert ids(loader) == rest, source
    assert len(begun) == 64


def test_globs_parts_of_stores_links_and_info_work_on_urls(bucket, url, tmp_path, data):
    for number in (10, 2):
        bucket.upload(write_hdf5(tmp_path / f"part{number}.h5", {"id": [number]}))
    assert ids(chunkflow.open_dataset(f"{bucket.url}/part*.h5", **bucket.access).batches(2)) == [
        [2, 10]
    ]
    inner = chunkflow.open_datatree(f"{url}/nested", **bucket.access)
    assert_same(inner["tokens"].values, data["nested/tokens"])
    with h5py.File(tmp_path / "links.h5", "w") as file:
        file["linked"] = h5py.ExternalLink("part2.h5", "id")
        layout = h5py.VirtualLayout((1,), int)
        layout[:] = h5py.VirtualSource("part2.h5", "id", (1,))
        file.create_virtual_dataset("virtual", layout)
    links = bucket.upload(tmp_path / "links.h5")
    assert chunkflow.open_dataset(links, columns="linked", **bucket.access).take([0])["linked"] == 2
    with pytest.raises(ChunkflowError, match=r"'virtual' .* only from a local disk"):
        chunkflow.open_dataset(links, **bucket.access)
    flags = ["--json", "--storage-options", json.dumps({"s3": bucket.access["storage_options"]})]
    for source in (url, f"{bucket.http}/data.zarr"):
        facts = json.loads(CliRunner().invoke(main, ["info", source, *flags]).output)
        assert (facts["path"], facts["stored_bytes"] > 100_000) == (source, True)


def test_a_store_opens_in_few_requests_and_neighbours_and_indexes_come_once(bucket, url):
    ds = chunkflow.open_dataset(url, columns="x", **bucket.access)
    assert len(bucket.requests()) == 2
    for _ in range(2):
        list(ds.batches(100, cache=False))
    shards = [request for request in bucket.requests() if "/c/" in request.path]
    assert Counter(request.range.startswith("bytes=-") for request in shards) == {
        True: 11,
        False: 22,
    }


def test_small_chunks_come_early_with_their_neighbours_if_they_will_be_needed(bucket, url, store):
    def epoch(source, **options):
        ds = chunkflow.open_dataset(source, columns="x", memory_budget="64MiB", **bucket.access)
        list(ds.batches(64, **SHUFFLED, **options))
        return ds.stats.bytes_read, len(chunk_requests(bucket))

    assert epoch(url)[1] < 60 < epoch(url, cache=False)[1]
    assert epoch(url, rank=0, world_size=2)[0] == epoch(store, rank=0, world_size=2)[0]


def test_requests_are_under_way_together(bucket, url):
    ds = chunkflow.open_dataset(url, columns="x", **bucket.access)
    meeting = threading.Barrier(11, timeout=60)
    bucket.proxy.fault = lambda request: ("/c/" in request.path and meeting.wait() < 0) or None
    assert len(ds.take(range(0, 1003, 100))["x"]) == 11
    assert not meeting.broken


@pytest.mark.parametrize("chunks", [None, (1, 4000)])
def test_only_the_needed_part_of_an_hdf5_file_is_fetched(bucket, tmp_path, chunks):
    values = np.arange(4_000_000).reshape(1000, -1)
    source = bucket.upload(write_hdf5(tmp_path / "big.h5", {"x": values}, chunks=chunks))
    assert_same(
        chunkflow.open_dataset(source, **bucket.access).take(range(500, 520))["x"], values[500:520]
    )
    ranges = [request.range[6:].split("-") for request in bucket.requests() if request.range]
    assert sum(int(last) - int(first) for first, last in ranges) < values.nbytes / 4
    assert any(int(last) - int(first) > values[:19].nbytes for first, last in ranges)


@given(st.lists(st.tuples(st.integers(0, 10**6), st.integers(0, 10**5))))
def test_merged_requests_cover_each_span_once_and_little_else(spans):
    requests = merge_spans(spans)
    assert sorted(flat(r.spans for r in requests)) == [n for n, span in enumerate(spans) if span[1]]
    for start, stop, members in requests:
        assert start == min(spans[n][0] for n in members)
        assert stop == max(sum(spans[n]) for n in members)
    wanted = sum(size for _, size in spans)
    assert sum(stop - start for start, stop, _ in requests) <= wanted + max(wanted, 2**18)


@pytest.mark.parametrize("way", ["s3", "s3fs alone", "http"])
def test_errors_and_short_reads_are_retried(bucket, url, hdf5, data, way):
    bucket.upload(hdf5)
    faults, failed = itertools.cycle([503, "short", "cut", 500, 429]), Counter()

    def fault(request):
        failed[request[:3]] += 1
        return next(faults) if failed[request[:3]] % 3 == 1 else None

    bucket.proxy.fault, top = fault, bucket.http if way == "http" else bucket.url
    options = bucket.access["storage_options"] | ({"use_ssl": False} if way != "s3" else {})
    for name in ("data.zarr", "data.h5"):
        ds = chunkflow.open_dataset(f"{top}/{name}", storage_options={"s3": options})
        assert_rows(joined(ds.batches(500)), data, ...)


@pytest.mark.parametrize("name", ["v2.zarr", "gzip.zarr", "lzf.h5"])
@pytest.mark.parametrize("fault", [503, 403])
def test_a_failing_server_is_never_taken_for_missing_or_damaged_data(
    bucket, tmp_path, data, target, name, fault
):
    WRITERS[name](tmp_path / name, data | {"z": np.random.default_rng(0).random((1003, 99))})
    bucket.upload(tmp_path / name)

    def is_late(request):
        return (
            "/z/" in request.path and "." not in request.path[-9:-4]
            if ".zarr" in name
            else not (request.range or "bytes=0-").startswith("bytes=0-")
        )

    bucket.proxy.fault = lambda request: fault if is_late(request) else None
    with pytest.raises(ChunkflowError, match="8 times" if fault == 503 else "credentials"):
        chunkflow.convert(f"{bucket.http}/{name}", target, skip_unreadable=True)


def test_damage_is_named(bucket, url):
    shard = bucket.contents("data.zarr/x/c/1/")["0/0"]
    bucket.put("data.zarr/x/c/1/0/0", b"?" + shard[1:])
    bucket.put("data.zarr/x/c/2/0/0", shard[:50])
    bucket.delete("data.zarr/x/c/3/0/0")
    ds = chunkflow.open_dataset(url, **bucket.access)
    for number, message in (
        (1, "damaged: its checksum"),
        (2, "damaged: it is trunc"),
        (3, "missing"),
    ):
        with pytest.raises(ChunkflowError, match=f"{url}/x/c/{number}/0/0 is {message}"):
            ds.take([100 * number])
    assert len(chunkflow.verify(url, **bucket.access).problems) == 3


@pytest.mark.parametrize("way", ["s3", "s3fs alone", "store"])
def test_a_source_that_is_replaced_gives_an_error_and_never_a_mixture(bucket, tmp_path, way):
    options = bucket.access["storage_options"] | ({"use_ssl": False} if way != "s3" else {})
    store = MemoryStore() if way == "store" else f"{bucket.url}/out.zarr"

    def write(value):
        file = bucket.upload(write_hdf5(tmp_path / "in.h5", {"x": np.full(10**5, value)}))
        layout = {"chunks": 100, "shards": 50_000, "compression": "none"}
        chunkflow.convert(file, store, **layout, overwrite=True, storage_options=options)
        return file, store

    opened = [chunkflow.open_dataset(source, storage_options=options) for source in write(1)]
    assert [ds.take([0])["x"] for ds in opened] == [1, 1]
    write(2)
    for ds, row in itertools.product(opened, (40_000, 99_999)):
        with pytest.raises(ChunkflowError, match="Open it again"):
            ds.take([row])


@pytest.mark.parametrize("name", ["v2.zarr", "sharded.zarr", "gzip.zarr"])
def test_another_program_s_store_that_is_deleted_gives_no_fill_values(bucket, tmp_path, data, name):
    WRITERS[name](tmp_path / name, data)
    ds = chunkflow.open_dataset(bucket.upload(tmp_path / name), **bucket.access)
    for key in bucket.contents():
        bucket.delete(key)
    with pytest.raises(ChunkflowError, match="replaced or removed"):
        ds.take([7])


def test_an_empty_listing_is_not_taken_for_an_empty_array(bucket, url, tmp_path, data):
    """A cache in front of a bucket may hand out its files, and answer 404 when asked for a list."""
    zarr.create_array(tmp_path / "array.zarr", data=data["x"], chunks=(250, *data["x"].shape[1:]))
    write_foreign(tmp_path / "group.zarr", {"x": data["x"]})
    sources = [bucket.upload(tmp_path / name) for name in ("array.zarr", "group.zarr")]

    def forecast():
        return chunkflow.open_dataset(url, **bucket.access).batches(64, cache=False).explain()

    listed = forecast()
    bucket.proxy.fault = lambda request: 404 if "list-type" in request.query else None
    for source in sources:
        copy = chunkflow.convert(source, tmp_path / "copy.zarr", overwrite=True, **bucket.access)
        (values,) = chunkflow.open_dataset(copy.target).take(slice(None)).values()
        assert_same(values, data["x"])
    assert forecast().bytes_read == pytest.approx(listed.bytes_read, rel=0.05)


def test_urls_that_differ_in_their_query_are_different_files(bucket, hdf5, tmp_path):
    bucket.upload(hdf5)
    urls = [f"{bucket.http}/data.h5?id={number}&X-Amz-Signature=" for number in (1, 2)]
    assert len(chunkflow.open_dataset(urls)) == 2006
    counts = []
    for url in (urls[0] + "a", urls[0] + "b", urls[1] + "a"):
        chunkflow.open_dataset(url, cache_dir=tmp_path).take([0])
        counts.append(len(cached_files(tmp_path)))
    assert counts == [counts[0], counts[0], 2 * counts[0]]


def test_wrong_urls_and_options_are_explained(bucket, url, hdf5, monkeypatch):
    bucket.upload(hdf5)
    for source, options, message in (
        (f"{bucket.url}/nothing", bucket.access, "neither a file nor a Zarr store"),
        (f"{bucket.url}-nothing/a.h5", bucket.access, "neither a file nor a Zarr store"),
        (f"{bucket.url}/*.npy", bucket.access, "matches nothing"),
        (f"{bucket.http}/data.h5", bucket.access, "Check the URL and storage_options"),
        ("s4://a/b", {}, "no protocol s4"),
        (f"{bucket.url}//data.zarr", bucket.access, "has '//'"),
        ("s3://", bucket.access, "names nothing"),
        (" s3://a/b", {}, "is no URL"),
        (url, {"storage_options": "anon"}, "must be a dict"),
        (url, {"cache_dir": hdf5, **bucket.access}, "Cannot use .* as cache_dir"),
    ):
        with pytest.raises(ChunkflowError, match=message):
            chunkflow.open_dataset(source, **options)
    bucket.proxy.fault = lambda _: "no ranges"
    with pytest.raises(ChunkflowError, match="does not send ranges"):
        chunkflow.open_dataset(f"{bucket.http}/data.h5")
    monkeypatch.setitem(sys.modules, "adlfs", None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, "az", raising=False)
    with pytest.raises(ImportError, match="pip install adlfs"):
        chunkflow.open_dataset("az://container/data.h5")


def test_credentials_are_shown_and_stored_nowhere(bucket, hdf5, caplog):
    caplog.set_level(logging.INFO)
    bucket.upload(hdf5)
    bucket.put("more.h5", hdf5.read_bytes())
    host = bucket.http.replace("//", f"//user:{SECRET}@")
    sources = [f"{host}/{name}?token={SECRET}" for name in ("data.h5", "more.h5")]
    access = {"storage_options": {"s3": bucket.access["storage_options"]}}
    report = chunkflow.convert(sources, f"{bucket.url}/out.zarr", **access)
    shown = [
        report,
        report.target,
        chunkflow.verify(report.target, sources),
        bucket.contents("out"),
    ]
    for source in (sources, report.target):
        loader = (ds := chunkflow.open_dataset(source)).batches(8)
        shown += [
            ds,
            ds.partitions(),
            loader,
            loader.state_dict(),
            dict(ds["x"].dask),
            ds.to_xarray(),
        ]
        for status in (403, 404, 503):
            bucket.proxy.fault = lambda _, status=status: status
            with pytest.raises(ChunkflowError) as error:
                ds.take([500], cache=False)
            shown.append(traceback.format_exception(error.value))
        bucket.proxy.fault = lambda _: None
    shown.append(CliRunner().invoke(main, ["info", "x", "--storage-options", SECRET]).output)
    text = repr([*shown, caplog.text])
    assert f"{bucket.http}/data.h5" in text
    assert f"Trying again to read {bucket.http}/data.h5 (ClientResponseError: 503" in caplog.text
    assert [secret for secret in (KEY, SECRET) if secret in text] == []


def test_h5py_is_served_while_the_loop_waits_for_its_lock(bucket, hdf5):
    """The garbage collector can make the loop's thread do that."""

    async def free_an_h5py_object():
        with h5py._objects.phil:
            pass

    file = chunkflow.open_dataset(bucket.upload(hdf5), **bucket.access)._table.arrays["x"].file
    with h5py._objects.phil:
        stuck = loops.start(free_an_h5py_object())
        assert file.read_for_library(0, 4) == b"\x89HDF"
    stuck.result()


def chunk_requests(bucket):
    return [r for r in bucket.requests() if "/c/" in r.path and not r.range.startswith("bytes=-")]


def cached_files(folder):
    return sorted(folder.glob("chunkflow-cache/*/*"))


def test_the_disk_cache_spares_later_runs_and_mends_itself(bucket, url, data, tmp_path):
    def epoch():
        ds = chunkflow.open_dataset(url, **bucket.access, cache_dir=tmp_path)
        assert_rows(joined(ds.batches(64)), data, ...)
        return len(chunk_requests(bucket))

    bucket.proxy.fault = lambda r: "flipped" if "/x/c/4" in r.path and "=-" not in r.range else None
    with pytest.raises(ChunkflowError, match="damaged"):
        epoch()
    bucket.proxy.fault = lambda _: None
    assert epoch() > 0 == epoch()
    first, second, *_ = cached_files(tmp_path)
    first.write_bytes(b"?" + first.read_bytes()[1:])
    second.write_bytes(b"")
    assert 1 <= epoch() <= 2
    assert epoch() == 0


def test_a_full_disk_cache_keeps_its_set_and_yields_to_other_data(bucket, url, hdf5, tmp_path):
    def epoch(source):
        options = {"cache_dir": tmp_path, "cache_size": "40KiB", **bucket.access}
        list(chunkflow.open_dataset(source, columns="x", **options).batches(64))
        files = cached_files(tmp_path)
        assert 0 < sum(file.stat().st_size for file in files) <= 40 * 1024
        return files

    (own := tmp_path / "notes.txt").write_text("kept")
    kept = epoch(url)
    assert epoch(url) == kept
    assert set(epoch(bucket.upload(hdf5))) - set(kept)
    assert own.exists()


def test_runs_share_a_disk_cache_within_its_size(bucket, url, data, tmp_path):
    script = f"""if True:
        import chunkflow, sys
        cache = dict(cache_dir={str(tmp_path)!r}, cache_size="400KiB")
        ds = chunkflow.open_dataset({url!r}, **{bucket.access}, **cache)
        loader = ds.batches(50, True, int(sys.argv[1]), shuffle_window=9)
        print(sum(int(b["nested/tokens"].sum(1) @ b["id"]) for b in loader))
    """
    with ThreadPoolExecutor(3) as threads:
        runs = list(
            threads.map(lambda seed: run_python("-W", "error", "-c", script, seed), range(3))
        )
    assert {(run.stdout, run.stderr) for run in runs} == {
        (f"{data['nested/tokens'].sum(1) @ data['id']}\n", "")
    }
    assert len(cached_files(tmp_path)) == 100  # of 4 KiB on disk each


def test_a_forked_child_reads_while_its_parent_does(bucket, url, hdf5):
    script = f"""if True:
        import multiprocessing, os, sys, chunkflow, zarr
        access = {bucket.access}
        store = zarr.storage.FsspecStore.from_url({url!r}, **access)
        sources = [{url!r}, {bucket.upload(hdf5)!r}, store]
        opened = [chunkflow.open_dataset(source, **access) for source in sources]
        def check():
            for ds in opened:
                assert sum(b["id"].sum() for b in ds.batches(99, True, cache=False)) == 502503
        passes = [iter(ds.batches(9, True, shuffle_window=4, cache=False)) for ds in opened]
        begun = list(map(next, passes))
        child = multiprocessing.get_context("fork").Process(target=check)
        child.start(), check(), child.join(), check()
        if not (plain := os.fork()):
            sys.exit()
        os.waitpid(plain, 0), check()
        print(child.exitcode)
    """
    result = run_python("-c", script)
    assert (result.returncode, result.stdout) == (0, "0\n"), result.stderr

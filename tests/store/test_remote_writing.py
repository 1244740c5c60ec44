"""Converting and exporting into S3 and zarr stores."""

import json
import threading

import h5py
import numpy as np
import pytest
import tensorstore
import zarr
from click.testing import CliRunner
from zarr.storage import FsspecStore, MemoryStore, WrapperStore, ZipStore

import chunkflow
from chunkflow import ChunkflowError
from chunkflow.cli.main import main
from tests.helpers import assert_same, smallest_budget, snapshot, stamp_alike, write_hdf5
from tests.servers import KEY, SECRET

LAYOUT = {"chunks": 50, "shards": 250}


@pytest.fixture
def url(bucket):
    return f"{bucket.url}/out.zarr"


def fail_on(bucket, method, part, status=403):
    bucket.proxy.fault = lambda r: status if r.method == method and part in r.path else None


@pytest.mark.parametrize("options", [{}, {"shuffle": True}])
def test_a_store_in_s3_is_that_of_a_local_run(bucket, url, tmp_path, target, options, monkeypatch):
    stamp_alike(monkeypatch)
    with h5py.File(source := tmp_path / "in.h5", "w") as file:
        file["text"], file["scalar"] = ["café", *["row"] * 499], 3
        file["odd #name?/table"] = np.rec.fromarrays([np.arange(500), np.arange(500) / 2])
        file.create_dataset("sparse", (500, 9), "i4", chunks=(5, 9), fillvalue=7)[300] = 1
    local = chunkflow.convert(source, target, **LAYOUT, **options)
    report = chunkflow.convert(bucket.upload(source), url, **LAYOUT, **options, **bucket.access)
    expected = {key: content for key, content in snapshot(target).items() if content}
    found = bucket.contents("out.zarr/")
    assert found | {"zarr.json": b""} == expected | {"zarr.json": b""}
    assert (report.files, report.stored_bytes) == (local.files, sum(map(len, found.values())))
    assert str(report.target) == url
    assert chunkflow.verify(url, source, **bucket.access).problems == []
    assert chunkflow.verify(f"{bucket.http}/out.zarr", source).problems == []
    spec = {"driver": "zarr3", "kvstore": f"{bucket.http}/out.zarr/sparse/"}
    assert tensorstore.open(spec).result().read().result().sum() == 7 * 9 * 499 + 9
    chunkflow.export(url, f"{bucket.url}/back.h5", **bucket.access)
    assert chunkflow.verify(target, f"{bucket.url}/back.h5", **bucket.access).problems == []


def test_other_file_systems_and_store_objects_are_targets(bucket, url, hdf5, data, tmp_path):
    in_s3 = FsspecStore.from_url(url, **bucket.access)
    for target in (MemoryStore(), in_s3, f"memory://{tmp_path.name}/out.zarr"):
        chunkflow.convert(write_hdf5(tmp_path / "old.h5", {"old": [1]}), target)
        chunkflow.convert(hdf5, target, overwrite=True)
        assert chunkflow.verify(target, hdf5).problems == []
        group = zarr.open_group(target, mode="r", use_consolidated=False)
        assert sorted(group) == ["id", "nested", "x"]
        assert_same(group["x"][:], data["x"])


class ShortReads(WrapperStore):
    """Cuts the first answer to each question short."""

    def __init__(self, store):
        super().__init__(store)
        self.asked = set()

    async def get(self, key, prototype, byte_range=None):
        found = await super().get(key, prototype, byte_range)
        if found is None or (question := (key, repr(byte_range))) in self.asked:
            return found
        self.asked.add(question)
        return found[: len(found) // 2]


def test_short_reads_of_a_store_object_are_retried(bucket, hdf5):
    store = ShortReads(MemoryStore())
    for _ in range(2):
        chunkflow.convert(hdf5, store, overwrite=True)
    assert chunkflow.verify(store, hdf5).problems == []


def test_names_that_look_like_globs_delete_nothing_else(bucket, hdf5, tmp_path):
    def store(name):
        return FsspecStore.from_url(f"{bucket.url}/{name}", **bucket.access)

    chunkflow.convert(hdf5, store("run1"))
    before = bucket.contents("run1/")
    for _ in range(2):
        chunkflow.convert(hdf5, store("run[1]"), overwrite=True)
    with pytest.raises(ChunkflowError, match="can only be read"):
        chunkflow.convert(hdf5, WrapperStore(store("run*")))
    assert bucket.contents("run1/") == before


def test_the_commands_take_storage_options(bucket, url, hdf5, tmp_path):
    flag = "--storage-options", json.dumps(bucket.access["storage_options"])
    source = bucket.upload(hdf5)
    for words in (
        ["convert", source, url],
        ["verify", url, source],
        ["export", url, tmp_path / "a"],
    ):
        assert CliRunner().invoke(main, [*map(str, words), *flag]).exit_code == 0


def test_a_stopped_conversion_is_refused_by_readers_and_resumes(bucket, url, hdf5, caplog):
    caplog.set_level("INFO", "chunkflow")
    source = bucket.upload(hdf5)
    fail_on(bucket, "PUT", "/x/c/4")
    with pytest.raises(ChunkflowError, match=r"Cannot write .*/x/c/4/0/0"):
        chunkflow.convert(source, url, **LAYOUT, **bucket.access)
    with pytest.raises(ChunkflowError, match="unfinished"):
        chunkflow.open_dataset(url, **bucket.access)
    with pytest.raises(ChunkflowError, match="with other options"):
        chunkflow.convert(source, url, **bucket.access)
    failures = iter([503, "cut", 500])
    bucket.proxy.fault = lambda request: next(failures, None) if request.method == "PUT" else None
    written = len(bucket.contents("out.zarr/")) - 1
    assert chunkflow.convert(source, url, **LAYOUT, **bucket.access).reused_shards == written > 9
    assert caplog.messages.count(f"Resuming the unfinished conversion into {url}.") == 1
    assert f"Trying again to write {url}/" in caplog.text
    assert [secret for secret in (KEY, SECRET) if secret in caplog.text] == []
    assert chunkflow.verify(url, hdf5, **bucket.access).problems == []


@pytest.mark.parametrize(
    ("method", "part", "keeps_old"),
    [
        ("PUT", "scratch/x/c/4", True),
        ("DELETE", "out.zarr/old/c", False),
        ("PUT", "out.zarr/x/c/2", False),
        ("DELETE", "scratch/x/c/2", False),
    ],
)
def test_a_replaced_store_stays_whole_until_the_new_one_is_written(
    bucket, url, hdf5, tmp_path, method, part, keeps_old
):
    old = write_hdf5(tmp_path / "old.h5", {"old": [1], "x": np.zeros((1003, 4, 8), "f4")})
    chunkflow.convert(old, url, **LAYOUT, **bucket.access)
    fail_on(bucket, method, part)
    with pytest.raises(ChunkflowError, match="credentials"):
        chunkflow.convert(hdf5, url, **LAYOUT, overwrite=True, **bucket.access)
    problems = chunkflow.verify(url, old, **bucket.access).problems
    assert ["unfinished" in problem for problem in problems] == ([] if keeps_old else [True])
    bucket.proxy.fault = lambda _: None
    report = chunkflow.convert(hdf5, url, **LAYOUT, overwrite=True, **bucket.access)
    assert chunkflow.verify(url, hdf5, **bucket.access).problems == []
    assert len(bucket.contents()) == report.files


def test_a_later_conversion_takes_over_and_the_earlier_one_stops(bucket, url, hdf5, tmp_path):
    other = write_hdf5(tmp_path / "other.h5", {"x": np.ones((1003, 4, 8), "f4")})

    def cut_in(request):
        if (
            request.method == "GET"
            and bucket.contents("out.zarr/zarr.json")
            and turn.acquire(False)
        ):
            bucket.proxy.fault = lambda _: None
            chunkflow.convert(other, url, **LAYOUT, overwrite=True, **bucket.access)

    bucket.proxy.fault, turn = cut_in, threading.Lock()
    with pytest.raises(ChunkflowError, match="Another run has taken over"):
        chunkflow.convert(hdf5, url, include="x", **bucket.access)
    assert chunkflow.verify(url, other, **bucket.access).problems == []


def test_nothing_but_a_store_is_ever_replaced(bucket, url, hdf5, tmp_path):
    source = bucket.upload(hdf5)
    chunkflow.convert(source, url, **bucket.access)
    chunkflow.convert(source, f"{url}2", **bucket.access)
    bucket.put("out.zarr2/notes.txt", b"mine")
    before, access = (
        bucket.contents(),
        {"storage_options": {"s3": bucket.access["storage_options"]}},
    )
    with pytest.raises(ChunkflowError, match="already exists"):
        chunkflow.convert(source, url, **access)
    with ZipStore(tmp_path / "a.zip", mode="w") as zipped:
        zarr.create_group(zipped)  # zarr 3.1 cannot close one that it has not opened
        for origin, target, message in (
            (hdf5, source, "is a file"),
            (source, bucket.url, "contains the source"),
            (url, url.replace("s3:", "s3a:") + "/", "is the source"),
            (url, FsspecStore.from_url(url, **bucket.access), "is the source"),
            (url, url.replace("/out", "//out"), "has '//'"),
            (hdf5, FsspecStore.from_url(f"{url}/x", **bucket.access), "inside a Zarr store"),
            (hdf5, bucket.url, "holds other things"),
            (hdf5, f"{url}/more/inner", "inside a Zarr store"),
            (hdf5, f"{url}2", "no part of the store: notes.txt"),
            (hdf5, f"{bucket.http}/new.zarr", "can only be read"),
            (hdf5, MemoryStore(read_only=True), "can only be read"),
            (hdf5, zipped, "convert into a folder"),
            (hdf5, f"{bucket.url}-nothing/out.zarr", "bucket does not exist"),
        ):
            with pytest.raises(ChunkflowError, match=message):
                chunkflow.convert(origin, target, overwrite=True, **access)
    for target, message in ((source, "already exists"), (f"{url}2", "only an HDF5 file")):
        with pytest.raises(ChunkflowError, match=message):
            chunkflow.export(url, target, **access)
    assert bucket.contents() == before


def test_the_budget_counts_the_shard_that_is_uploaded(bucket, url, tmp_path):
    np.save(source := tmp_path / "in.npy", np.zeros(2**21))
    with pytest.raises(ChunkflowError, match="smaller shards") as error:
        chunkflow.convert(source, url, memory_budget="16MiB", **bucket.access)
    report = chunkflow.convert(source, url, memory_budget=smallest_budget(error), **bucket.access)
    assert (report.threads, report.peak_bytes > 2**25) == (1, True)

"""`hf://`, against a hub on loopback that answers as the Hugging Face Hub does."""

import hashlib
import json
import re
from urllib.parse import unquote

import numpy as np
import pytest
import zarr

import chunkflow
from chunkflow import ChunkflowError
from tests.helpers import assert_rows, joined, needs, write_hdf5
from tests.servers import SECRET, Proxy, Reply

pytestmark = pytest.mark.extras

needs("huggingface_hub")

URL = "hf://datasets/lab/data"
ACCESS = {"storage_options": {"token": SECRET}}
MISSING = Reply(404, {"X-Error-Code": "EntryNotFound"})


class Hub:
    """One private repository. Documents are served by the hub, and other files by a second host."""

    def __init__(self, front, storage):
        self.front, self.storage, self.files, self._blobs = front, storage, {}, {}
        front.requests, front.fault = [], self._answer
        storage.requests, storage.fault = [], lambda r: _part(self._blobs[r.path[1:]], r.range)

    def upload(self, path):
        for file in filter(lambda each: each.is_file(), [path, *path.rglob("*")]):
            self.files[str(file.relative_to(path.parent))] = file.read_bytes()
        return f"{URL}/{path.name}"

    def _answer(self, request):
        path = unquote(request.path)
        if request.headers.get("authorization") != f"Bearer {SECRET}":
            return Reply(401, {"X-Error-Message": "Invalid credentials in Authorization header"})
        if re.fullmatch(r"/api/datasets/lab/data(/revision/main)?", path):
            return _json({"id": "lab/data", "sha": "0" * 40})
        if found := re.fullmatch(r"/api/datasets/lab/data/tree/main/?(.*)", path):
            return self._tree(found[1], "recursive=true" in request.query.lower())
        if not (found := re.fullmatch(r"/datasets/lab/data/resolve/main/(.*)", path)):
            return Reply(404, {"X-Error-Code": "RepoNotFound"})
        if (content := self.files.get(found[1])) is None:
            return MISSING
        if path.endswith(".json"):
            return _part(content, request.range)
        self._blobs[digest := _digest(content)] = content
        return Reply(302, {"Location": f"{self.storage.url}/{digest}", "X-Linked-ETag": digest})

    def _tree(self, folder, is_recursive):
        entries, prefix = {}, folder and f"{folder}/"
        for name, content in self.files.items():
            steps = name.removeprefix(prefix).split("/") if name.startswith(prefix) else []
            for depth in range(1, len(steps) + 1)[: None if is_recursive else 1]:
                kind = "file" if depth == len(steps) else "directory"
                path, digest = prefix + "/".join(steps[:depth]), _digest(content)
                entries[path] = {"type": kind, "path": path, "oid": digest, "size": len(content)}
        return _json(list(entries.values())) if entries else MISSING


def _digest(content):
    return hashlib.sha1(content).hexdigest()


def _json(value):
    return Reply(200, {"Content-Type": "application/json"}, json.dumps(value).encode())


def _part(content, wanted):
    headers = {"ETag": f'"{_digest(content)}"'}
    if not wanted:
        return Reply(200, headers, content)
    first, last = wanted.removeprefix("bytes=").split("-")
    start = int(first) if first else max(0, len(content) - int(last))
    part = content[start : int(last) + 1 if first and last else None]
    headers["Content-Range"] = f"bytes {start}-{start + len(part) - 1}/{len(content)}"
    return Reply(206, headers, part)


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    with Proxy(None) as front, Proxy(None) as storage, pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_ENDPOINT", front.url)
        patch.setenv("HF_HOME", str(tmp_path_factory.mktemp("hub")))
        from huggingface_hub import close_session, constants

        assert front.url == constants.ENDPOINT, "it was imported before, for another hub"
        yield front, storage
        close_session()


@pytest.fixture
def hub(hosts, short_pauses):
    return Hub(*hosts)


def test_files_globs_and_stores_are_read(hub, hdf5, store, data, tmp_path):
    group = zarr.open_group(tmp_path / "foreign.zarr", mode="w")
    for name, values in data.items():
        group.create_array(name, data=values, chunks=(600, *values.shape[1:]))
    urls = [hub.upload(path) for path in (hdf5, store, tmp_path / "foreign.zarr")]
    for url in (*urls, f"{URL}@main/d*.h5"):
        assert_rows(joined(chunkflow.open_dataset(url, **ACCESS).batches(500)), data, ...)
    chunkflow.convert(urls[2], tmp_path / "out.zarr", **ACCESS)
    assert_rows(zarr.open_group(tmp_path / "out.zarr"), data, ...)
    assert hub.storage.requests
    assert not any("authorization" in request.headers for request in hub.storage.requests)


def test_a_read_is_one_request_to_the_hub_and_lists_nothing(hub, store):
    ds = chunkflow.open_dataset(hub.upload(store), columns="x", **ACCESS)
    assert len(hub.front.requests) <= 4
    ds.take([0], cache=False)
    hub.front.requests = []
    ds.take([50], cache=False)
    (request,) = hub.front.requests
    assert request.path.endswith("/resolve/main/data.zarr/x/c/0/0/0")


@pytest.mark.parametrize("name", ["in.h5", "in.zarr"])
def test_a_changed_file_is_an_error_and_never_comes_from_the_cache(hub, tmp_path, name):
    def opened(value):
        values, path = np.full(10**5, value), tmp_path / name
        if name == "in.h5":
            write_hdf5(path, {"data": values})
        else:
            layout = {"chunks": (1000,), "shards": (10**5,), "compressors": None}
            zarr.create_array(path, data=values, **layout, overwrite=True)
        return chunkflow.open_dataset(hub.upload(path), cache_dir=tmp_path, **ACCESS)

    first, again = opened(1), opened(1)
    hub.storage.requests = []
    assert first.take([5])["data"] == 1
    fetched, hub.storage.requests = len(hub.storage.requests), []
    assert again.take([5])["data"] == 1
    assert len(hub.storage.requests) == fetched - 1
    assert opened(2).take([5])["data"] == 2
    with pytest.raises(ChunkflowError, match="has changed since it was opened"):
        first.take([99_999])


def test_what_is_denied_or_missing_is_named(hub, hdf5):
    url = hub.upload(hdf5)
    with pytest.raises(ChunkflowError, match="Check the credentials"):
        chunkflow.open_dataset(url, storage_options={"token": "wrong"})
    for missing in (f"{URL}/nothing.h5", f"{URL}2/data.h5", "hf://datasets"):
        with pytest.raises(ChunkflowError, match="neither a file nor a Zarr store"):
            chunkflow.open_dataset(missing, **ACCESS)

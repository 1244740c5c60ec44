"""S3 for those who may not list it, and the directory buckets of S3 Express."""

import uuid
from urllib.parse import parse_qs

import h5py
import numpy as np
import pytest
import zarr

import chunkflow
from chunkflow import ChunkflowError
from tests.helpers import assert_rows, joined, write_hdf5
from tests.servers import KEY, SECRET, Bucket, Reply

# S3 gives a reason only to callers from the bucket's own organisation.
NO_REASON = "Access Denied"
REASON = "User: arn:aws:iam::1:user/a is not authorized to perform: s3:{} on resource: b"


def refusal(status, code, message):
    content = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
    return Reply(status, {}, content.encode())


def forbid_listing(bucket, message, hidden=()):
    """Without ListBucket, a missing key is denied as a listing is."""
    paths = {f"/{bucket.name}/{key}" for key in bucket.contents()}

    def fault(request):
        if request.path.endswith(hidden):
            return refusal(403, "AccessDenied", message.format("GetObject"))
        if request.path not in paths:
            return refusal(403, "AccessDenied", message.format("ListBucket"))
        return None

    bucket.proxy.fault = fault


def write_foreign(path, zarr_format, rows=1003):
    group = zarr.open_group(path, mode="w", zarr_format=zarr_format)
    array = group.create_array("x", shape=(1003,), dtype="i4", chunks=(600,), fill_value=7)
    array[:rows] = np.arange(rows)
    zarr.consolidate_metadata(path)
    return {"x": array[:]}


@pytest.mark.parametrize("message", [REASON, NO_REASON])
def test_files_and_stores_are_read_without_the_right_to_list(
    bucket, hdf5, store, data, tmp_path, message
):
    urls = [*map(bucket.upload, (hdf5, store)), f"{bucket.http}/data.zarr"]
    forbid_listing(bucket, message)
    for url in urls:
        ds = chunkflow.open_dataset(url, storage_options={"s3": bucket.access["storage_options"]})
        assert_rows(joined(ds.batches(999)), data, ...)
    chunkflow.convert(f"{bucket.url}/data.h5", tmp_path / "out.zarr", **bucket.access)
    assert_rows(zarr.open_group(tmp_path / "out.zarr"), data, ...)


def test_a_sparse_store_is_read_and_verified_without_the_right_to_list(bucket, tmp_path, target):
    with h5py.File(source := tmp_path / "in.h5", "w") as file:
        file.create_dataset("x", (300,), "i4", chunks=(10,), fillvalue=7)[150] = 1
        expected = {"x": file["x"][:]}
    url = bucket.upload(chunkflow.convert(source, target, chunks=10, shards=100).target)
    forbid_listing(bucket, NO_REASON)
    assert_rows(joined(chunkflow.open_dataset(url, **bucket.access).batches(99)), expected, ...)
    assert chunkflow.verify(url, source, **bucket.access).problems == []


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_denied_chunk_is_unwritten_only_if_s3_says_so(bucket, tmp_path, target, zarr_format):
    expected = write_foreign(tmp_path / "a.zarr", zarr_format, rows=600)
    url = bucket.upload(tmp_path / "a.zarr")
    forbid_listing(bucket, REASON)
    chunkflow.convert(url, target, **bucket.access)
    assert_rows(zarr.open_group(target), expected, ...)
    ds = chunkflow.open_dataset(url, cache_dir=tmp_path, **bucket.access)
    assert_rows(ds.take(slice(None)), expected, ...)
    for message, hidden, row, other in ((REASON, ("x/0", "c/0"), 5, 999), (NO_REASON, (), 999, 5)):
        forbid_listing(bucket, message, hidden)
        ds = chunkflow.open_dataset(url, **bucket.access)
        assert ds.take([other])["x"] == expected["x"][other]
        with pytest.raises(ChunkflowError, match="Without the right to list"):
            ds.take([row])


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_group_is_read_from_a_web_server_that_denies_what_is_missing(
    bucket, tmp_path, zarr_format
):
    expected = write_foreign(tmp_path / "a.zarr", zarr_format)
    bucket.upload(tmp_path / "a.zarr")
    forbid_listing(bucket, NO_REASON)
    assert_rows(chunkflow.open_dataset(f"{bucket.http}/a.zarr").take(slice(None)), expected, ...)


def test_a_denied_document_is_not_taken_for_a_missing_one_by_those_who_may_list(bucket, tmp_path):
    zarr.create_array(tmp_path / "a.zarr", data=np.arange(9), zarr_format=2, attributes={"a": 1})
    url = bucket.upload(tmp_path / "a.zarr")
    bucket.proxy.fault = lambda request: 403 if request.path.endswith(".zattrs") else None
    with pytest.raises(ChunkflowError, match=r"Cannot read .*zattrs.* Check the credentials"):
        chunkflow.open_dataset(url, **bucket.access)


def test_a_glob_is_not_cut_short_by_a_listing_that_fails(bucket, tmp_path):
    for number, folder in enumerate(["a", "b", "b/c"]):
        bucket.put(f"{folder}/1.h5", write_hdf5(tmp_path / "1.h5", {"id": [number]}).read_bytes())
    bucket.put("notes.txt", b"")
    for pattern, expected in (("*/1.h5", [0, 1]), ("**/*.h5", [0, 1, 2]), ("[b]/?/1*", [2])):
        ds = chunkflow.open_dataset(f"{bucket.url}/{pattern}", **bucket.access)
        assert ds.take(slice(None))["id"].tolist() == expected
    bucket.proxy.fault = lambda request: 503 if "prefix=b%2F" in request.query else None
    with pytest.raises(ChunkflowError, match=r"Cannot list .* 8 times"):
        chunkflow.open_dataset(f"{bucket.url}/*/1.h5", **bucket.access)


@pytest.fixture
def express(bucket):
    """It wants the token of a session, and lists only whole folders, a few keys at a time."""
    express = Bucket(bucket.proxy, f"b{uuid.uuid4().hex}--use1-az4--x-s3")
    keys = f"<AccessKeyId>{KEY}</AccessKeyId><SecretAccessKey>{SECRET}</SecretAccessKey>"
    session = (
        f"<CreateSessionResult><Credentials><SessionToken>token</SessionToken>{keys}"
        "<Expiration>2100-01-01T00:00:00Z</Expiration></Credentials></CreateSessionResult>"
    )

    def fault(request):
        query = {k.lower(): v for k, (v,) in parse_qs(request.query, True).items()}
        if "session" in query:
            return Reply(200, {}, session.encode())
        is_copy = "x-amz-copy-source" in request.headers  # which takes the caller's own keys
        if (request.headers | query).get("x-amz-s3session-token") != "token" and not is_copy:
            return refusal(403, "AccessDenied", NO_REASON)
        if "list-type" not in query:
            return None
        if query.get("delimiter", "/") != "/" or query.get("prefix", "")[-1:] not in ("", "/"):
            return refusal(400, "InvalidRequest", "This bucket lists by folder")
        limit = "" if {"max-keys", "delimiter"} & query.keys() else "&max-keys=5"
        return bucket.proxy.forward("GET", f"{request.path}?{request.query}{limit}")

    bucket.proxy.fault = fault
    return express


def test_a_directory_bucket_is_read_written_and_globbed(express, hdf5, data, tmp_path):
    express.upload(hdf5)
    url, access = f"{express.url}/out.zarr", express.access
    chunkflow.convert(write_hdf5(tmp_path / "old.h5", {"old": [1]}), url, **access)
    chunkflow.convert(f"{express.url}/da*.h5", url, overwrite=True, **access)
    for key, content in express.contents("out.zarr/").items():
        (file := tmp_path / "copy" / key).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
    group = zarr.open_group(tmp_path / "copy", use_consolidated=False)
    assert sorted(group) == ["id", "nested", "x"]
    assert_rows(group, data, ...)
    express.requests()
    assert_rows(joined(chunkflow.open_dataset(url, **access).batches(999)), data, ...)
    assert all("Signature" in r.query for r in express.requests() if "/c/" in r.path)

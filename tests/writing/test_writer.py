"""Appending batches, committing, crashing and going on."""

import itertools
import os
import random
import subprocess
import sys
import time

import fsspec
import h5py
import numpy as np
import pandas as pd
import pytest
import xarray
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import chunkflow
from chunkflow import ChunkflowError, Writer
from chunkflow.store.spec.shards import ShardWriter
from tests.helpers import (
    assert_rows,
    assert_same,
    needs,
    read_with_tensorstore,
    read_with_zarr,
    run_python,
    smallest_budget,
    snapshot,
    write_hdf5,
)

LAYOUT = {"chunks": 10, "shards": 40}


def rows(data, start, stop):
    return {name: values[start:stop] for name, values in data.items()}


def everything(store, **options):
    return chunkflow.open_dataset(store, **options).take(slice(None))


@settings(max_examples=30)
@given(
    steps=st.lists(
        st.tuples(st.integers(0, 90), st.sampled_from(["", "commit", "reopen", "fail"])), max_size=7
    ),
    layout=st.sampled_from([{}, LAYOUT, {"chunks": {"x": (7, 3, 8)}, "shards": {"x": (21, 3, 8)}}]),
    compression=st.sampled_from(["auto", "none", "zstd"]),
)
def test_a_store_has_just_the_committed_rows(tmp_path_factory, data, steps, layout, compression):
    target = tmp_path_factory.mktemp("written") / "out.zarr"
    writer = Writer(target, **layout, compression=compression)
    writer.append(rows(data, 0, committed := 3))
    writer.commit()
    for count, then in steps:
        writer.append(rows(data, len(writer), len(writer) + count))
        committed = len(writer) if then in ("commit", "reopen") else committed
        if then == "commit":
            writer.commit()
        elif then:
            writer.__exit__(KeyError if then == "fail" else None)
            writer = Writer(target, mode="append")
        assert_rows(everything(target), data, slice(committed))
    writer.close()
    assert chunkflow.verify(target).problems == []
    assert_same(read_with_zarr(target, "nested/tokens"), data["nested/tokens"][: len(writer)])
    assert_same(read_with_tensorstore(target, "x"), data["x"][: len(writer)])


def test_text_ragged_columns_attributes_and_a_copied_array(target, tmp_path):
    with h5py.File(other := tmp_path / "other.h5", "w") as file:
        file["names"] = np.arange(7)
        file["names"].attrs["unit"] = "m"
    schema = {"id": "u1", "text": str, "raw": bytes, "boxes": {"all": ("f4", (None, 2))}}
    with Writer(target, schema=schema, chunks=2) as writer:
        writer.append(
            {
                "id": [1, 2],
                "text": np.array(["é", ""]),
                "raw": [b"\0", b""],
                "boxes/all": [[[1, 2]], []],
            }
        )
        writer.copy(other, "names", "extra/names")
        writer.attrs.update(mean=np.float32([1, np.nan]), config={"depth": [1, None]}, gone=1)
    with Writer(target, "append") as writer:
        writer.append(
            {"id": [3.0], "text": ["a"], "raw": [b"x"], "boxes": {"all": np.ones((1, 3, 2))}}
        )
        del writer.attrs["gone"]
    chunkflow.set_attrs(target, {"note": b"\xff"}, "extra")
    ds = chunkflow.open_dataset(target, columns=list(schema))
    found = ds.take([0, 1, 2])
    assert_same(found["id"], np.uint8([1, 2, 3]))
    assert (found["text"].tolist(), found["raw"].tolist()) == (["é", "", "a"], [b"\0", b"", b"x"])
    assert [box.shape for box in found["boxes/all"]] == [(1, 2), (0, 2), (3, 2)]
    assert (sorted(ds.attrs), ds.attrs["config"]) == (["config", "mean"], {"depth": [1, None]})
    assert_same(ds.attrs["mean"], np.float32([1, np.nan]))
    assert chunkflow.open_dataset(target, "extra").attrs == {"note": b"\xff"}
    assert xarray.open_datatree(target, engine="zarr")["extra/names"].attrs["unit"] == "m"
    chunkflow.export(target, tmp_path / "back.h5")
    assert chunkflow.verify(target).problems == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": np.zeros((2, 4))}, r"shape \(4,\), and not \(3,\)"),
        ({"x": None}, "lacks 'x'"),
        ({"y": [1, 2]}, "has the unknown 'y'"),
        ({"n": [1]}, "need one length"),
        ({"n": 1}, "single value"),
        ({"n": [1, 300]}, "300 does not fit int8"),
        ({"n": [1, 0.5]}, "0.5 does not fit"),
        ({"n": [1, np.nan]}, "nan does not fit"),
        ({"n": ["1", "2"]}, "not int8"),
        ({"n": np.ma.array([1, 2], mask=[0, 1])}, "masked"),
        ({"x": np.full((2, 3), 1e60)}, "does not fit float32"),
        ({"x": np.full((2, 3), 2**24 + 1)}, "does not fit float32"),
        ({"x": [[1, 2, 3], [1]]}, "differ in shape"),
        ({"x": [[2**24 + 1, 0.5, 0]] * 2}, "does not fit float32"),
        ({"x": [np.ma.zeros(3)] * 2}, "masked"),
        ({"n": pd.array([1, None], "Int8")}, "missing values"),
        ({"s": ["a", 1]}, "1 is not str"),
    ],
)
def test_a_batch_that_does_not_fit_is_refused_whole(target, change, message):
    good = {"x": np.full((2, 3), 0.1), "s": ["a", "b"], "n": [1, 2]}
    with Writer(target, schema={"x": "f4", "s": str, "n": "i1"}) as writer:
        writer.append(good)
        with pytest.raises(ChunkflowError, match=message):
            writer.append({name: v for name, v in (good | change).items() if v is not None})
        writer.append(good)
    assert everything(target)["n"].tolist() == [1, 2, 1, 2]


@pytest.mark.extras
def test_tensors_are_appended_and_the_caller_may_reuse_a_batch(target):
    needs("torch")
    import torch

    batch = {
        "x": torch.ones(3, 2, requires_grad=True),
        "h": torch.ones(3, dtype=torch.bfloat16),
        "r": [torch.arange(n) for n in (1, 2, 0)],
    }
    with Writer(target) as writer:
        writer.append(batch)
        batch["x"].data.zero_()
    found = everything(target)
    assert (found["x"].sum(), found["h"].dtype, found["r"][1].tolist()) == (6, np.float32, [0, 1])


def test_no_batches_make_no_rows_and_no_commit_makes_no_store(target, tmp_path, store):
    with Writer(target, schema={"x": ("f4", (3,))}):
        pass
    assert everything(target)["x"].shape == (0, 3)
    with Writer(target, "append") as writer:
        writer.append({"x": np.ones((2, 3))})
    before = snapshot(tmp_path)
    for path, options in ((tmp_path / "new.zarr", {}), (target, {"overwrite": True})):
        with pytest.raises(KeyError), Writer(path, **options, **LAYOUT) as writer:  # noqa: PT012
            writer.append({"y": np.arange(500)})
            raise KeyError
    assert snapshot(tmp_path) == before
    with pytest.raises(ChunkflowError, match="is closed"):
        writer.append({"y": [1]})
    with pytest.raises(ChunkflowError, match="already exists"):
        Writer(target)
    with Writer(target, overwrite=True) as writer:
        writer.append({"y": [1]})
        with pytest.raises(ChunkflowError, match="Another run"):
            Writer(target, "append")
    assert list(everything(target)) == ["y"]


def test_lists_and_frames_keep_every_value_or_are_refused(target):
    moments = [np.datetime64("3000-01-01"), np.datetime64(1, "ns")]
    with Writer(target, schema={"big": "u8", "none": "f4"}) as writer:
        writer.commit()
        writer.append({"big": [2**64 - 1, 1], "none": np.zeros((2, 0))})
    assert everything(target)["big"].tolist() == [2**64 - 1, 1]
    with Writer(target, overwrite=True) as writer:
        for batch in (
            {"a": moments},
            {"a": [2**53 + 1, 1j]},
            pd.DataFrame([[1, 2]], columns=["a", "a"]),
        ):
            with pytest.raises(ChunkflowError):
                writer.append(batch)
        writer.append(pd.DataFrame({"a": pd.array([2**53 + 1], "Int64"), "s": ["x"]}))
    assert {name: v.tolist() for name, v in everything(target).items()} == {
        "a": [2**53 + 1],
        "s": ["x"],
    }


def test_what_others_have_put_in_a_store_is_kept(target, hdf5):
    Writer(target).close()
    with Writer(target, overwrite=True) as writer:
        writer.append({"a": [1]})
        (target / "log.txt").write_text("mine")
    zarr.open_array(target / "a", mode="r+").attrs["mine"] = 1
    (target / "notes/c").mkdir(parents=True)
    (target / "notes/c/1").write_text("mine")
    with Writer(target, "append") as writer:
        writer.append({"a": [2]})
        with pytest.raises(ChunkflowError, match="no part of the store"):
            writer.copy(hdf5, "id", "notes")
    assert [(target / name).read_text() for name in ("log.txt", "notes/c/1")] == ["mine"] * 2
    assert (zarr.open_array(target / "a").attrs["mine"], chunkflow.verify(target).ok) == (1, True)


@pytest.mark.slow
def test_an_array_that_a_crash_left_half_copied_is_swept_up(target, hdf5):
    Writer(target).close()
    script = f"import os, chunkflow; w = chunkflow.Writer({str(target)!r}, 'append'); "
    run_python("-c", script + f"w.copy({str(hdf5)!r}, 'id'); os._exit(1)")
    assert (target / "id").exists()
    with Writer(target, "append") as writer:
        assert not (target / "id").exists()
        writer.copy(hdf5, "id")
    assert len(chunkflow.open_dataset(target)) == 1003


def test_rows_are_added_to_a_converted_store(hdf5, data, target, tmp_path):
    chunkflow.convert(
        write_hdf5(tmp_path / "in.h5", rows(data, 0, 55), maxshape=None), target, **LAYOUT
    )
    with Writer(target, "append") as writer:
        writer.append(rows(data, 55, 1003))
    chunkflow.export(target, tmp_path / "back.h5")
    assert_rows(everything(tmp_path / "back.h5"), data, ...)
    chunkflow.convert(hdf5, target, shuffle=True, overwrite=True)
    with pytest.raises(ChunkflowError, match="is shuffled"):
        Writer(target, "append")
    zarr.open_group(tmp_path / "other.zarr", mode="w")
    with pytest.raises(ChunkflowError, match="Convert it first"):
        Writer(tmp_path / "other.zarr", "append")


@pytest.mark.slow
@pytest.mark.parametrize("compression", ["lz4", "none"])
@pytest.mark.parametrize("place", ["disk", "s3", "store"])
def test_an_earlier_reader_keeps_its_view(request, target, tmp_path, data, place, compression):
    access, target = {}, zarr.storage.MemoryStore() if place == "store" else target
    if place == "s3":
        bucket = request.getfixturevalue("bucket")
        access, target = bucket.access, f"{bucket.url}/out.zarr"
    readers = []
    for stop in (15, 18, 95):
        with Writer(target, "append", **LAYOUT, compression=compression, **access) as writer:
            writer.append(rows(data, len(writer), stop))
        readers.append(chunkflow.open_dataset(target, **access, cache_dir=tmp_path))
        for ds in readers:
            assert_rows(ds.take(slice(None), cache=False), data, slice(len(ds)))
    assert list(map(len, readers)) == [15, 18, 95]


def test_a_failure_in_the_background_ends_the_writer_and_keeps_the_last_commit(
    target, data, monkeypatch
):
    def fail(*_):
        raise OSError(28, "No space left on device")

    writer = Writer(target, **LAYOUT)
    writer.append(rows(data, 0, 15))
    writer.commit()
    monkeypatch.setattr(ShardWriter, "add", fail)
    with pytest.raises(ChunkflowError, match="Free some space"):  # noqa: PT012
        writer.append(rows(data, 15, 200))
        writer.commit()
    with pytest.raises(ChunkflowError, match="has failed"):
        writer.close()
    assert_rows(everything(target), data, slice(15))


def test_the_budget_is_kept_or_refused(target):
    batch, budget = {"x": np.ones((3000, 1000))}, chunkflow.MemoryBudget("100KiB")
    with Writer(target, memory_budget=budget) as writer, pytest.raises(ChunkflowError) as error:
        writer.append(batch)
    budget = chunkflow.MemoryBudget(smallest_budget(error))
    with Writer(target, memory_budget=budget, overwrite=True) as writer:
        writer.append(batch)
        assert 0 < budget.reserved_bytes <= budget.nbytes
    assert (budget.reserved_bytes, len(chunkflow.open_dataset(target))) == (0, 3000)


def long_rows(count, nbytes=2**17):
    return [os.urandom(nbytes // 2).hex() for _ in range(count)]


@pytest.mark.parametrize(
    ("budget", "is_remote", "is_committed"),
    [("8MiB", False, False), ("1GiB", False, True), ("128MiB", True, False)],
)
def test_a_column_is_cut_again_for_rows_that_outgrow_the_first(
    target, budget, is_remote, is_committed
):
    budget, texts = chunkflow.MemoryBudget(budget), [*map(str, range(100))]
    place = zarr.storage.LocalStore(target) if is_remote else target
    schema = {"text": (str, ()), "id": ("int64", ())}
    with Writer(place, memory_budget=budget, schema=schema, compression="none") as writer:
        if is_committed:  # with no rows
            writer.commit()
        writer.append({"text": texts, "id": range(100)})
        for _ in range(20):
            writer.append({"text": (more := long_rows(8)), "id": len(writer) + np.arange(8)})
            texts += more
    stored = zarr.open_group(target, mode="r")
    assert stored["text"].chunks[0] <= 16
    assert (stored["text"][:].tolist(), stored["id"][:].tolist()) == (texts, list(range(260)))
    assert chunkflow.verify(target).problems == []


def test_one_long_row_leaves_the_chunks_as_they_are(target):
    with Writer(target, compression="none") as writer:
        for texts in (["a"] * 100, ["b" * 20_000_000], ["c"] * 100):
            writer.append({"text": texts})
    assert zarr.open_array(target / "text", mode="r").chunks[0] > 1000


def test_after_a_commit_such_rows_are_refused_where_they_do_not_fit(target, tmp_path):
    first, later = ["a"] * 100, long_rows(32)
    with Writer(target, memory_budget="8MiB") as writer:
        writer.append({"text": first})
        writer.commit()
        with pytest.raises(ChunkflowError, match=r"shorter ones.*two as a list") as error:
            writer.append({"text": later})
        writer.append({"text": ["b"]})
    with Writer(tmp_path / "rest.zarr", memory_budget="8MiB") as writer:
        writer.append({"text": later})
    assert everything([target, tmp_path / "rest.zarr"])["text"].tolist() == [*first, "b", *later]
    with Writer(target, "append", memory_budget="13MiB") as writer:
        assert chunkflow.MemoryBudget(smallest_budget(error)).nbytes <= 13 * 2**20
        writer.append({"text": later})
    assert everything(target)["text"].tolist() == [*first, "b", *later]


@pytest.mark.parametrize("mode", ["create", "overwrite", "append"])
def test_a_commit_that_fails_says_if_its_rows_are_in(tmp_path, monkeypatch, mode):
    fsync, said = os.fsync, set()

    def attempt(target, moment):
        calls = itertools.count()

        def fail_once(descriptor):
            if next(calls) == moment:
                raise OSError(5, "Input/output error")
            fsync(descriptor)

        options = {"overwrite": True} if mode == "overwrite" else {"mode": mode}
        with monkeypatch.context() as patch, Writer(target, **options) as writer:
            writer.append({"x": [7, 8]})
            patch.setattr(os, "fsync", fail_once)

    for moment in itertools.count():
        target, before = tmp_path / str(moment), [] if mode == "create" else [1]
        if before:
            with Writer(target) as writer:
                writer.append({"x": before})
        try:
            attempt(target, moment)
            break
        except ChunkflowError as error:
            said.add(is_in := "its rows are in the store" in str(error))
        with Writer(target, "append", schema={"x": "int64"}):
            pass
        after = [1, 7, 8] if mode == "append" else [7, 8]
        assert read_with_zarr(target, "x").tolist() == (after if is_in else before), moment
        assert chunkflow.verify(target).problems == []
    assert said == {False, True}


def test_a_commit_whose_end_cannot_be_seen_says_how_to_find_out(bucket):
    url, puts = f"{bucket.url}/out.zarr", []

    def cut_off(request):
        if request.method == "PUT" and request.path.endswith("out.zarr/zarr.json"):
            puts.append(request)
        return 503 if puts else None

    writer = Writer(url, **bucket.access)
    writer.append({"x": [1]})
    writer.commit()
    writer.append({"x": [2]})
    bucket.proxy.fault = cut_off
    with pytest.raises(ChunkflowError, match=r"may have happened.*mode='append'"):
        writer.close()
    bucket.proxy.fault = lambda _: None
    with Writer(url, "append", **bucket.access) as writer:
        assert len(writer) == 1


WRITING = """if True:
    import sys, numpy as np, chunkflow
    writer = chunkflow.Writer(sys.argv[1], "append", chunks=16, shards=64)
    while True:
        for _ in range(4):
            ids = np.arange(len(writer), len(writer) + 25)
            writer.append({"id": ids, "x": np.outer(ids, np.ones(300)), "s": list(map(str, ids))})
        writer.commit()
        print(len(writer), flush=True)
"""


@pytest.mark.slow
def test_a_writer_that_is_killed_at_any_moment_leaves_its_commits(target):
    moments = random.Random(0)
    for _ in range(8):
        with subprocess.Popen(
            [sys.executable, "-c", WRITING, target], stdout=subprocess.PIPE
        ) as process:
            lines = [process.stdout.readline()]
            time.sleep(moments.uniform(0, 0.15))
            process.kill()
            confirmed = int([*lines, *process.stdout][-1])
        found = everything(target)
        assert len(found["id"]) in (confirmed, confirmed + 100)
        assert (
            found["id"].tolist()
            == found["x"][:, -1].tolist()
            == list(map(int, found["s"]))
            == list(range(len(found["id"])))
        )
        assert chunkflow.verify(target).problems == []
    Writer(target, "append").close()
    assert_same(read_with_zarr(target, "id"), found["id"])
    assert sum(map(os.path.isfile, (target / "id").rglob("*"))) == 1 + -(-len(found["id"]) // 64)


def test_a_dimension_that_is_called_row_keeps_its_name(target, tmp_path):
    def found():
        ds = xarray.open_zarr(target)
        return ds["img"].dims, sorted(ds.indexes)

    coordinates = {"row": [10, 20, 30], "col": [1, 2, 3, 4]}
    images = xarray.Dataset({"img": (("row", "col"), np.ones((3, 4)))}, coordinates)
    images.to_zarr(tmp_path / "in.zarr", consolidated=False)
    chunkflow.convert(tmp_path / "in.zarr", target)
    chunkflow.set_attrs(target, {"note": 1})
    chunkflow.save([1], target, "notes")
    assert found() == (("row", "col"), ["col", "row"])
    with Writer(target, "append", schema={"img": "f8", "row": "i8"}) as writer:
        writer.append({"img": np.ones((2, 4)), "row": [40, 50]})
    assert found() == (("row", "col"), ["col", "row"])


def test_an_array_that_was_left_behind_can_catch_up(target, tmp_path):
    chunkflow.convert(write_hdf5(tmp_path / "in.h5", dict.fromkeys("xyz", np.arange(2))), target)
    for names, row in (("x", 2), ("yz", 2), ("xyz", 3)):
        with Writer(target, "append", schema=dict.fromkeys(names, "i8")) as writer:
            writer.append({name: [row] for name in names})
    assert [column.tolist() for column in everything(target).values()] == [[0, 1, 2, 3]] * 3
    with pytest.raises(ChunkflowError, match="also has the columns y, z"):
        Writer(target, "append", schema={"x": "i8"})


@pytest.mark.parametrize("place", ["disk", "memory"])
@pytest.mark.parametrize("fault", ["deleted", "flipped", "older"])
def test_a_lost_or_damaged_last_shard_is_named(target, place, fault):
    url = f"memory://{target}" if place == "memory" else str(target)
    files, shard = fsspec.url_to_fs(url)[0], f"{target}/x/c/0"
    with Writer(url, chunks=2, shards=8) as writer:
        writer.append({"x": [0, 1]})
        writer.commit()
        older = files.cat(shard)
        writer.append({"x": [2, 3]})
    content = files.cat(shard)
    files.rm(shard)
    if fault != "deleted":
        files.pipe(shard, older if fault == "older" else bytes([content[0] ^ 1]) + content[1:])
    writer = Writer(url, "append")
    with pytest.raises(ChunkflowError, match=r"x/c/0 is (missing|damaged)"), writer:
        writer.append({"x": [4, 5]})


def test_what_no_store_can_hold_is_refused_as_it_is_given(target, hdf5):
    deep, large = "g/" * 199 + "x", {"\ud800": np.arange(50_000)}
    with Writer(target) as writer:
        for name, message in ((f"g/{deep}", "over 200 names"), ("\ud800", "lone surrogate")):
            with pytest.raises(ChunkflowError, match=message):
                writer.append({name: [1]})
            with pytest.raises(ChunkflowError, match=message):
                writer.copy(hdf5, "id", name)
        with pytest.raises(ChunkflowError, match="over 200 names"):
            writer.append({"g": {deep: [1]}})
        with pytest.raises(ChunkflowError, match="lone surrogate"):
            writer.attrs["\ud800"] = 1
        with pytest.raises(ChunkflowError, match="over 4,300 digits"):
            writer.attrs["n"] = [-(10**4300)]
        writer.attrs["n"] = 10**4300 - 1
        writer.append({"x": [1]})
    for root in (deep, "g/" * 1200 + "x"):  # the arrays of a root lie below it
        with pytest.raises(ChunkflowError, match="over 200 names"):
            chunkflow.save(1, target, root)
    assert (chunkflow.load(target).keys(), (target / "g").exists()) == ({"x"}, False)
    assert chunkflow.open_dataset(target).attrs == {"n": 10**4300 - 1}
    chunkflow.save(large, target)
    assert_same(chunkflow.load(target)["\ud800"], large["\ud800"])

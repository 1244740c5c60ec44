"""Whatever chunkflow's own parsers are given, they accept it or refuse it in their own words."""

import copy
import datetime
import json
import os
import pickle
import shutil
import struct
import warnings
from contextlib import suppress
from random import Random

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import chunkflow
from chunkflow import ChunkflowError
from chunkflow.base.sizes import format_size, parse_size
from chunkflow.conversion.options import wishes
from chunkflow.formats.pandas.pickles import RefusedError, unpickle
from chunkflow.store.spec.attributes import RECORD, RECORD_NAMES
from chunkflow.store.spec.codecs import checksum
from chunkflow.store.spec.format import FORMAT_VERSION
from tests.formats.kinds import CONVERTED, STORES, unpack
from tests.helpers import assert_same, flat, ids, reseal, run_command, spelled

pytestmark = pytest.mark.slow

EFFORT = int(os.environ.get("CHUNKFLOW_FUZZ_EFFORT", 1))
ODD = [
    None,
    True,
    -1,
    0,
    1,
    3,
    2**31,
    2**63,
    10**30,
    0.5,
    "",
    "?",
    "..",
    "/",
    "<i4",
    "|O",
    "\ud800",
]
ODD += [[], [[]], [0], [-1, 2**40], [[0, 2**40]], ["x"], {}, {"": {}}, {"value": 1}]


def places(value):
    """Yield each container in a tree of JSON with each of its keys."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def mutate(value, random, among=lambda found: found):
    holder, key = random.choice(among(list(places(value))))
    others = [other[k] for other, k in places(value) if not isinstance(other[k], dict)]
    change = copy.deepcopy(random.choice(random.choice([ODD, ODD, others])))
    if random.random() < 0.15:
        del holder[key]
        return key, "deleted"
    holder[key] = change
    return key, change


def in_records(found):
    """Keep to what is in the records, as zarr-python parses the rest."""
    return [place for holder, key in found if key in RECORD_NAMES for place in places(holder[key])]


def mutate_root(root, random):
    """The record of an array may be text, which is changed as the JSON that it is."""
    owners = [holder for holder, key in places(root) if key == RECORD and type(holder[key]) is str]
    for holder in owners:
        holder[RECORD] = json.loads(holder[RECORD])
    change = mutate(root, random, random.choice([in_records, in_records, lambda found: found]))
    for holder in filter(lambda holder: RECORD in holder, owners):
        holder[RECORD] = json.dumps(holder[RECORD], ensure_ascii=False)
    return change


def outcomes(store, source):
    """Return what each use of a store gives, or its error."""
    found, folder = {}, store.parent
    for name, use in {
        "load": lambda: spelled(chunkflow.load(store, "")),
        "take": lambda: chunkflow.open_dataset(store).take([0]),
        "tree": lambda: chunkflow.open_datatree(store),
        "verify": lambda: chunkflow.verify(store, source).ok,
        "convert": lambda: str(chunkflow.convert(store, folder / "out.zarr", dry_run=True)),
        "export": lambda: str(chunkflow.export(store, folder / "out.h5", overwrite=True)),
        "info": lambda: run_command("info", store).exit_code,
    }.items():
        try:
            with warnings.catch_warnings(action="ignore"):
                found[name] = use()
        except ChunkflowError as error:
            found[name] = error
    return found


@pytest.mark.parametrize("name", STORES)
def test_a_store_s_metadata(tmp_path, name):
    """Any change is refused. With a checksum to match, it still cannot pass for what was there."""
    random = Random(name)
    store = unpack(1 + STORES.index(name) % FORMAT_VERSION, tmp_path) / f"{name}.zarr"
    source = tmp_path / CONVERTED[name][0] if name in CONVERTED else None
    original, sound = (store / "zarr.json").read_text(), outcomes(store, source)
    assert (sound["verify"], sound["info"], type(sound["load"])) == (True, 0, dict)
    for _ in range(5 * EFFORT):
        root = json.loads(original)
        change = mutate_root(root, random)
        if json.dumps(root) == json.dumps(json.loads(original)) or change == (
            "checksum",
            "deleted",
        ):
            continue
        (store / "zarr.json").write_text(json.dumps(root))
        with pytest.raises(ChunkflowError, match=str(store)):
            chunkflow.load(store, "")
        reseal(store, lambda _: None)
        try:
            found = outcomes(store, source)
        except Exception as error:
            error.add_note(f"after the change {change}")
            raise
        if copies_in(root) != copies_in(json.loads(original)):
            assert found["verify"] is not True, change
        if source and found["verify"] is True:
            assert found["load"] == sound["load"], change


def copies_in(root):
    with suppress(LookupError, TypeError):
        return root["consolidated_metadata"]["metadata"]
    return None


@settings(max_examples=60 * EFFORT)
@given(
    entry=st.integers(0, 19),
    number=st.integers(0, 4000) | st.sampled_from([2**31, 2**40, 2**63 - 1, 2**63, 2**64 - 1]),
    column=st.sampled_from(["id", "nested/tokens"]),
)
def test_a_shard_s_index_with_a_checksum_that_matches(
    tmp_path_factory, store, data, entry, number, column
):
    if not (forged := tmp_path_factory.getbasetemp() / "forged.zarr").exists():
        shutil.copytree(store, forged)
    key = f"{column}/c" + "/0" * data[column].ndim
    content = (store / key).read_bytes()
    index = bytearray(content[-164:-4])
    struct.pack_into("<Q", index, 8 * entry, number)
    (forged / key).write_bytes(content[:-164] + index + checksum(bytes(index)))
    try:
        found = chunkflow.open_dataset(forged, columns=column).take(range(100))[column]
    except ChunkflowError as error:
        assert key in str(error)  # noqa: PT017
    else:
        assert_same(found, data[column][:100])


@settings(max_examples=300 * EFFORT)
@given(
    st.text("0123456789._,eE+- %kKmMgGiIbBx()\u0661\n") | st.floats() | st.integers() | st.text()
)
@example("9" * 5000)
@example("9" * 400 + "%")
@example(10**400)
def test_a_size(size):
    with suppress(ChunkflowError):
        nbytes = chunkflow.MemoryBudget(size).nbytes
        assert 0 < nbytes <= parse_size(format_size(nbytes, round_up=True), "size")
    with suppress(ChunkflowError):
        (wish,) = wishes(size, {"x": None}, "chunks").values()
        assert min(np.ravel(wish)) >= 1


def test_a_loader_s_state(ds):
    """One that is accepted gives no row twice, and leaves the next epoch whole."""
    random, accepted = Random(0), 0
    state = None
    for size, ranks in ((50, 2), (96, 1)):
        loader = ds.batches(size, shuffle=True, rank=0, world_size=ranks)
        if state:
            loader.load_state_dict(state)
        next(iter(loader))
        state = loader.state_dict()
    for _ in range(150 * EFFORT):
        changed, loader = json.loads(json.dumps(state)), ds.batches(96, shuffle=True)
        mutate(changed, random)
        with suppress(ChunkflowError):
            loader.load_state_dict(changed)
            rows = flat(ids(loader))
            assert len(set(rows)) == len(rows)
            assert sorted(flat(ids(loader))) == list(range(len(ds)))
            accepted += 1
    assert accepted > 10


PICKLED = [
    np.array(["a", None, 1.5, (1, 2), [3]], object),
    np.arange(6).reshape(2, 3).astype("M8[s]"),
    {1: {"names": [None], "type": "Index"}, "index": {"freq": pd.offsets.Day(2)}},
    [pd.Timestamp(2020, 1, 1, tz="Europe/Paris"), pd.Timedelta(1), pd.NaT, np.float32(1)],
    (datetime.date(2020, 1, 1), datetime.UTC, frozenset({1j})),
]


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_a_pickle(protocol):
    random, pickles = Random(protocol), [pickle.dumps(value, protocol) for value in PICKLED]
    for content, value in zip(pickles, PICKLED, strict=True):
        assert repr(unpickle(content)) == repr(value)
    for _ in range(2000 * EFFORT):
        content = bytearray(random.choice(pickles))
        for _ in range(random.randint(1, 3)):
            donor, at = (
                random.choice([*pickles, random.randbytes(9)]),
                random.randrange(len(content)),
            )
            start = random.randrange(len(donor))
            content[at : at + random.randrange(3)] = donor[start : start + random.randint(1, 9)]
        with suppress(RefusedError), warnings.catch_warnings(action="ignore"):
            unpickle(bytes(content), in_part=random.random() < 0.5)


def doubled(kind, times):
    value = kind([1])
    for _ in range(times):
        value = kind([value, value])
    return pickle.dumps(value, 2)[2:-1]


@pytest.mark.parametrize(
    "content",
    [
        b"Nr\xff\xff\xff\x7f.",
        b"\x8e" + struct.pack("<Q", 2**40) + b".",
        doubled(list, 60) + b".",
        b"}" + doubled(tuple, 60) + b"Ns.",
        b"})" + b"\x85" * 10**6 + b"Ns.",
    ],
    ids=["a huge memo", "huge bytes", "doubling lists", "a doubling key", "a deep key"],
)
def test_a_small_pickle_that_would_take_all_memory_or_time_or_the_stack(content):
    with pytest.raises(RefusedError):
        unpickle(content)

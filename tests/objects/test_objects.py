"""Saving and loading trees of objects, and reading them a record at a time."""

import dataclasses
import datetime as dt
import enum
import pickle
import threading
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from decimal import Decimal
from pathlib import Path
from random import Random
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import h5py
import numpy as np
import pandas as pd
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import chunkflow
from chunkflow import ChunkflowError, load, open_mapping, save
from chunkflow.objects import encoding
from chunkflow.writing.editor import Editor
from tests.helpers import assert_same, flat, flip, needs, read_with_zarr, shard_files, snapshot

LARGE = np.arange(100_000.0).reshape(100, -1)


def assert_equal(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, pd.DataFrame):
        pd.testing.assert_frame_equal(found, expected, check_index_type=True, check_exact=True)
    elif isinstance(expected, pd.Series):
        pd.testing.assert_series_equal(found, expected, check_index_type=True, check_exact=True)
    elif isinstance(expected, np.ndarray):
        assert (found.dtype, found.flags.writeable) == (expected.dtype, True)
        assert_same(found, expected) if found.dtype.kind != "T" else assert_equal(
            found.tolist(), expected.tolist()
        )
    elif isinstance(expected, dict):
        assert_equal(list(found.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_equal(*pair)
    elif isinstance(expected, set | frozenset):
        assert sorted(map(repr, found)) == sorted(map(repr, expected))
    else:
        assert repr(found) == repr(expected)


KEYS = st.one_of(
    st.none(), st.booleans(), st.integers(), st.text(), st.binary(), st.floats(allow_nan=False)
)
DTYPES = st.one_of(
    arrays.scalar_dtypes(), arrays.byte_string_dtypes(), arrays.unicode_string_dtypes()
)
LEAVES = st.one_of(
    KEYS,
    st.floats(),
    st.complex_numbers(),
    st.datetimes(),
    st.timedeltas(),
    arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, min_side=0, max_side=4)),
    st.frozensets(st.integers()),
)
TREES = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.lists(inner),
        st.lists(inner).map(tuple),
        st.dictionaries(KEYS | st.tuples(KEYS, KEYS), inner),
        st.dictionaries(st.text("a/.A%", max_size=2), inner).map(OrderedDict),
    ),
    max_leaves=20,
)


@settings(max_examples=120)
@given(tree=TREES, is_split=st.booleans())
def test_any_tree_comes_back(tmp_path_factory, tree, is_split):
    store = tmp_path_factory.mktemp("tree") / "out.zarr"
    with pytest.MonkeyPatch.context() as patch:
        for limit in ("SMALL_NBYTES", "_ROW_NBYTES", "_OWN_ROW_NBYTES") if is_split else ():
            patch.setattr(encoding, limit, 20)
        save(tree, store)
    assert_equal(load(store), tree)


def frames():
    times = pd.date_range("2021-03-28", periods=3, freq="h", tz=ZoneInfo("Europe/Paris"), name="t")
    mixed = pd.DataFrame(
        {
            "n": pd.array([1, None, 2**62], "Int64"),
            "f": pd.array([None, 1.5, 2], "Float32"),
            "b": pd.array([True, None, False], "boolean"),
            "s": ["a", None, "é"],
            "t": pd.array(["a", None, ""], "string"),
            "o": pd.array(["a", "b", "c"], object),
            "m": [1, "x", None],
            "c": pd.Categorical(["u", None, "v"], ["v", "u", "w"], ordered=True),
            "z": times.tz_convert(dt.timezone(dt.timedelta(hours=-3))),
            "d": pd.to_timedelta([1, None, 3], "s"),
            "p": pd.period_range("2020", periods=3, freq="Q"),
            7: pd.cut([1, 5, 9], 2),
        },
    ).set_index(times)
    mixed["o"] = mixed["o"].astype(object)
    return {
        "mixed": mixed,
        "levels": mixed.set_index(["s", "c"]).T.T,
        "twice": pd.DataFrame([[1, 2.0]], columns=["a", "a"]),
        "large": pd.DataFrame(LARGE).assign(n=1),
        "empty": [pd.DataFrame(), pd.Series(), mixed.iloc[:0], mixed[[]]],
        "series": [mixed[name] for name in mixed]
        + [pd.Series([1], pd.Index([(1, 2)], tupleize_cols=False), name=("a", 1))],
        "scalars": [
            pd.NA,
            pd.NaT,
            times[2],
            pd.Timedelta(1),
            pd.Period("2020-01"),
            pd.Interval(0, 1),
            times,
        ],
    }


def test_pandas_objects_and_other_types_come_back(target):
    point = namedtuple("Point", "x y")
    tree = frames() | {
        "numpy": [
            np.float16(1),
            np.str_(""),
            np.datetime64("2020"),
            np.dtype(">i2"),
            np.array(["a"], "T"),
        ],
        "records": [np.zeros(n, [("a", ">i2", (2,)), ("b", "U3")]) for n in (2, 50_000)],
        "large": {"a/b": LARGE.astype(">f4"), 1: LARGE.T, "1": bytes(300_000)},
        "others": [
            Decimal("1.10"),
            Path("a/b"),
            range(1, 9, 2),
            10**5000 % 10**40,
            bytearray(b"a"),
            {1, "a"},
        ],
        "containers": [
            Counter("aab"),
            defaultdict(list, a=[1]),
            deque([1], 3),
            np.array([[1], "a"], object),
        ],
        "moment": dt.datetime(2021, 10, 31, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris")),
    }
    save(tree | {"point": point(1, 2), "masked": np.ma.array([1, 2], mask=[0, 1])}, target)
    found = load(target)
    assert (found.pop("point").y, found.pop("masked").tolist()) == (2, [1, None])
    assert_equal(found, tree)
    assert (found["containers"][1].default_factory, found["containers"][2].maxlen) == (list, 3)
    assert_same(read_with_zarr(target, "data/large/1"), LARGE.T)
    assert chunkflow.verify(target).problems == []


@dataclasses.dataclass(frozen=True, slots=True)
class Config:
    depth: int


class Model:
    __extra_attr__ = ("_step", "double")

    def __init__(self, depth):
        self.config, self.parts, self._step, self._secret = (
            Config(depth),
            [Config(depth)],
            depth,
            depth,
        )

    @property
    def double(self):
        return 2 * self._step


def test_a_forgotten_root_does_not_leave_an_object_as_it_was(target):
    chunkflow.save(SimpleNamespace(w=1), target, root="best")
    with pytest.raises(ChunkflowError, match="has the roots 'best'"):
        chunkflow.load(target, into=SimpleNamespace(w=0))
    assert chunkflow.load(target, "best", into=SimpleNamespace(w=0)).w == 1
    assert chunkflow.load(target, "", into=SimpleNamespace(w=0)).best.w == 1
    assert chunkflow.load(target, into={})["best"].w == 1


def test_objects_become_namespaces_or_go_into_an_existing_one(target):
    (saved := Model(3)).more = SimpleNamespace(items={})
    save(saved, target)
    config = SimpleNamespace(depth=3)
    assert load(target) == SimpleNamespace(
        config=config, parts=[config], more=saved.more, _step=3, double=6
    )
    model = Model(1)
    assert load(target, into=model) is model
    assert vars(model) == vars(saved) | {"_secret": 1}
    with pytest.raises(ChunkflowError, match="cannot be loaded into"):
        load(target, into=5)
    with pytest.raises(ChunkflowError, match="__slots__"):
        load(target, into=Config(1))
    with pytest.raises(ChunkflowError, match="takes no other"):
        save(1, target, "data/inner")
    save({7: {"a": 1}}, target, "nested")
    assert load(target, "nested", into={7: {"a": 0, "f": len}}) == {7: {"a": 1, "f": len}}
    assert load(target, "nested/7/a") == 1


@pytest.mark.extras
def test_tensors_and_modules_keep_their_full_state(target, tmp_path):
    needs("torch")
    import torch
    from torch import nn

    def build(width=300):
        return nn.Sequential(nn.Linear(600, width), nn.BatchNorm1d(width), nn.LSTM(2, 2)).to(
            torch.bfloat16
        )

    (trained := build())[1](torch.rand(4, 300, dtype=torch.bfloat16))
    others = [
        torch.device("cuda:1"),
        torch.bfloat16,
        torch.Size([2]),
        torch.tensor(1j).conj(),
        torch.ones(2, requires_grad=True),
    ]
    save(SimpleNamespace(net=trained.eval(), others=others), target)
    assert repr(load(target).others) == repr(others)
    fresh = SimpleNamespace(net=build())
    weight = fresh.net[0].weight
    load(target, into=fresh)
    torch.testing.assert_close(fresh.net.state_dict(), trained.state_dict(), rtol=0, atol=0)
    assert (fresh.net[0].weight is weight, fresh.net[1].training) == (True, False)
    with pytest.raises(ChunkflowError, match=r"0\.weight .* Nothing was loaded"):
        load(target, "data/net", into=(other := build(5)))
    assert other.training
    save(trained.state_dict(), target, "state")
    torch.testing.assert_close(load(target, "state", build()).state_dict(), trained.state_dict())
    load(target, "state", (other := build()).state_dict())
    torch.testing.assert_close(other.state_dict(), trained.state_dict())
    with h5py.File(tmp_path / "dump.h5", "w") as file:
        file["A/0/bias"], file["A/notes/step"] = np.ones(300, "f4"), 7
    dumped = load(tmp_path / "dump.h5", "A", build())
    assert (dumped[0].bias.sum().item(), dumped.notes.step) == (300, 7)


def test_what_cannot_be_saved_is_named_and_changes_nothing(target, tmp_path):
    save(1, target, "first")
    before, loop = snapshot(tmp_path), []
    loop.append({"again": loop})
    bad = [
        len,
        lambda: 0,
        threading.Lock(),
        enum.Enum("E", "a").a,
        Model,
        iter([]),
        Random(1),
        np.array(["a", None], np.dtypes.StringDType(na_object=None)),
        np.zeros(1, "i1,i1")[["f1", "f0"]],
        object(),
        np,
        {Config(1): 1},
    ]
    for value in bad:
        for store in (target, tmp_path / "new.zarr"):
            with pytest.raises(ChunkflowError, match=r"Cannot save \['z'\]\.f\[1\]"):
                save(
                    {
                        "a": bytes(2**17),
                        "b": [bytes(2**17)] * 9,
                        "z": SimpleNamespace(f=[0, value]),
                    },
                    store,
                )
    with pytest.raises(ChunkflowError, match=r"\[0\]\['again'\]: it contains itself"):
        save(loop, target)
    assert snapshot(tmp_path) == before
    with pytest.warns(UserWarning, match="Left out 2 values"):
        root = save({"f": len, "list": [len, 2], "n": 1}, target, skip_unsupported=True)
    assert (list(root.skipped), load(target)) == (
        ["['f']", "['list'][0]"],
        {"list": [None, 2], "n": 1},
    )
    assert len(chunkflow.verify(target).omissions) == 2


@pytest.mark.slow
@pytest.mark.parametrize("place", ["disk", "s3"])
def test_roots_are_added_renamed_and_replaced(request, target, place):
    access = request.getfixturevalue("bucket").access if place == "s3" else {}
    target = f"{request.getfixturevalue('bucket').url}/out.zarr" if access else target
    save({"x": LARGE}, target, "A", **access)
    chunkflow.set_attrs(target, {"kept": 1}, **access)
    save({"x": LARGE + 1}, target, "A", "replace", **access)
    assert open_mapping(target, **access).attrs == {"kept": 1}
    save(3, target, "A_3", **access)
    with pytest.raises(ChunkflowError, match="has 'A' already"):
        save(0, target, "A", **access)
    assert [save(n, target, "A", "rename", **access) for n in (2, 4)] == ["A_2", "A_4"]
    earlier = open_mapping(target, "A", **access)
    save({"x": LARGE + 2}, target, "A", "replace", **access)
    with pytest.raises(ChunkflowError, match="missing|changed"):  # noqa: RUF043
        earlier["x"]
    chunkflow.set_attrs(target, {"step": np.int8(3)}, "A", **access)
    assert_equal(load(target, **access), {"A": {"x": LARGE + 2}, "A_2": 2, "A_3": 3, "A_4": 4})
    assert_equal(open_mapping(target, "A", **access).attrs, {"step": np.int8(3)})
    assert chunkflow.verify(target, **access).problems == []
    with pytest.raises(ChunkflowError, match="No root matches 'B'"):
        load(target, "B", **access)


@pytest.fixture(scope="module", params=["saved", "hdf5", "converted", "packed"])
def runs(request, tmp_path_factory):
    """A source of 200 records, and what they are."""
    folder, random = tmp_path_factory.mktemp("runs"), np.random.default_rng(0)
    records = {f"run{n:03}": {"a": {"x": random.random(200)}, "n": np.int64(n)} for n in range(200)}
    if request.param == "saved":
        save(records, folder / "out.zarr")
        return folder / "out.zarr", records
    with h5py.File(source := folder / "in.h5", "w") as file:
        for name, record in records.items():
            file[f"{name}/a/x"], file[f"{name}/n"] = record["a"]["x"], record["n"]
    if request.param != "hdf5":
        source = chunkflow.convert(
            source, folder / "out.zarr", pack=request.param == "packed"
        ).target
    return source, records


def test_a_mapping_reads_one_record_at_a_time_through_the_cache(runs):
    source, records = runs
    mapping = open_mapping(source)
    assert (list(mapping), "run007" in mapping, mapping.get("nothing")) == (
        list(records),
        True,
        None,
    )
    before = mapping.stats.bytes_read
    mapping["run007"]["a"]["x"][:] = 0
    assert 1000 < (read := mapping.stats.bytes_read) - before < 2500
    assert_equal(mapping["run007"], records["run007"])
    assert (mapping.stats.bytes_read, mapping.stats.hits) == (read, 1)
    assert_equal(dict(pickle.loads(pickle.dumps(mapping)).items()), records)
    assert_equal(load(source, "run003/a"), records["run003"]["a"])
    assert list(open_mapping(source, "run003")) == ["a", "n"]
    with pytest.raises(ChunkflowError, match="has no members"):
        open_mapping(source, "run003/n")


def test_records_are_shuffled_and_shared_among_ranks_inside_the_budget(runs):
    mapping = open_mapping(runs[0], memory_budget="200KiB")

    def numbers(**options):
        return [int(record["n"]) for _, record in mapping.records(**options)]

    shares = [numbers(shuffle=True, rank=rank, world_size=3) for rank in range(3)]
    assert (sorted(flat(shares)), list(map(len, shares))) == (list(range(200)), [67, 67, 66])
    assert sorted(shares[0]) != shares[0] != numbers(shuffle=True, seed=1, rank=0, world_size=3)
    assert 0 < mapping.stats.hits <= 67
    assert mapping.stats.peak_bytes <= 200 * 1024


def test_a_plain_hdf5_file_loads_with_its_links_and_types(tmp_path):
    table = np.rec.fromarrays([[1, 2], [0.5, 1]], names="a,b/c").view(np.ndarray)
    with h5py.File(source := tmp_path / "in.h5", "w") as file:
        file["a/text"], file["a/table"], file["a/none"] = "é", table, h5py.Empty("f")
        file["b/soft"], file["b/hard"], file["b/to"] = (
            h5py.SoftLink("/a"),
            file["a/text"],
            file.create_group("empty").ref,
        )
        file["c/loop"] = h5py.SoftLink("/c")
    for each in (source, chunkflow.convert(source, tmp_path / "out.zarr", pack=True).target):
        b = open_mapping(each)["b"]
        assert (b["hard"], b["to"], b["soft"]["none"], b["soft"]["table"]["b/c"].tolist()) == (
            "é",
            "/empty",
            None,
            [0.5, 1],
        )
        assert load(each, "empty") == {}
        with pytest.raises(ChunkflowError, match="/c/loop .* a group around it"):  # noqa: RUF043
            load(each)


def test_a_flipped_bit_in_a_saved_tree_is_an_error(target):
    save({"a": np.arange(9)}, target)
    flip(shard_files(target / "data/chunkflow.objects/values")[0], 30)
    with pytest.raises(ChunkflowError, match="damaged"):
        load(target)


def test_replacing_a_root_keeps_what_others_put_beside_it(target):
    class Intruder:
        __extra_attr__ = "n"

        @property
        def n(self):
            return zarr.create_array(target / "mine", data=np.arange(3), overwrite=True).size

    save(1, target)
    save({"x": LARGE}, target, if_exists="replace")
    assert_same(read_with_zarr(target, "data/x"), LARGE)
    with pytest.raises(ChunkflowError, match="mine came into"):
        save(Intruder(), target, if_exists="replace")
    assert_same(load(target)["x"], LARGE)
    save(2, target, if_exists="replace")
    assert (load(target), zarr.open_array(target / "mine")[:].tolist()) == (2, [0, 1, 2])


def test_a_remote_root_stays_readable_while_it_is_replaced(monkeypatch):
    def fail(_):
        assert load(store) == 1
        raise ConnectionError

    save(1, store := zarr.storage.MemoryStore())
    with monkeypatch.context() as patch:
        patch.setattr(Editor, "commit", fail)
        with pytest.raises(ConnectionError):
            save(2, store, if_exists="replace")
    assert load(store) == 1
    save({"x": LARGE}, store, if_exists="replace")
    assert_same(load(store)["x"], LARGE)
    assert [name[:5] for name in zarr.open_group(store, mode="r")] == ["data~"]


@pytest.mark.parametrize("name", ["bfloat16", "float8_e5m2", "float8_e4m3fn"])
def test_types_added_to_numpy_are_refused(target, name):
    import ml_dtypes

    small = np.ones(2, dtype := np.dtype(getattr(ml_dtypes, name)))
    refusal = f"{name} is no type of NumPy's own; convert it"
    records = np.zeros(2, [("a", [("b", dtype, (2,))])])
    for value in (small, np.ones(300_000, dtype), small[0], dtype, records):
        with pytest.raises(ChunkflowError, match=refusal):
            save({"w": value}, target)
    with pytest.raises(ChunkflowError, match=refusal):
        chunkflow.Writer(target, schema={"x": dtype})
    for schema in (None, {"x": "f4"}):
        with chunkflow.Writer(target, schema=schema, overwrite=True) as writer:
            with pytest.raises(ChunkflowError, match=refusal):
                writer.append({"x": small})
            with pytest.raises(ChunkflowError, match=refusal):
                writer.attrs["x"] = small


def test_a_record_may_be_larger_than_the_budget(target):
    save(tree := {"small": [1], "large": ["x" * 900] * 3000}, target)
    mapping = open_mapping(target, memory_budget="1MiB")
    assert dict(mapping) == load(target, memory_budget="1MiB") == tree
    assert mapping.stats.peak_bytes <= 2**20


def test_a_set_takes_only_what_loads_into_one(target):
    for value in ({Config(1)}, frozenset([(1, Config(1))])):
        with pytest.raises(ChunkflowError, match=r"\['seen'\].* no set can hold"):
            save({"seen": value}, target)
    plain = {1, (b"a", frozenset([Decimal(2)])), pd.Timestamp(0)}
    with pytest.warns(UserWarning, match="Left out 1 value"):
        save(plain | {Config(1)}, target, skip_unsupported=True)
    assert load(target) == plain


@pytest.mark.parametrize(
    ("count", "names", "message"), [(600, "l", "over 200 deep"), (60, "lr", "5,000,000 values")]
)
def test_links_that_nest_or_multiply_without_measure_are_refused(tmp_path, count, names, message):
    with h5py.File(source := tmp_path / "in.h5", "w") as file:
        groups = [file.create_group(f"g{number:03}") for number in range(count)]
        for number in range(1, count):
            groups[number].update(dict.fromkeys(names, groups[number - 1]))
    with pytest.raises(ChunkflowError, match=message):
        load(source)
    assert load(source, "g002") == {name: {inner: {} for inner in names} for name in names}


class Optimizer:
    def __init__(self, parameters, rate):
        self.param_groups = [{"params": parameters, "lr": rate}]

    def state_dict(self):
        (group,) = self.param_groups
        return {"param_groups": [group | {"params": list(range(len(group["params"])))}]}

    def load_state_dict(self, state):
        (group,), (saved,) = self.param_groups, state["param_groups"]
        if len(saved["params"]) != len(group["params"]):
            raise ValueError("the sizes differ")
        group["lr"] = saved["lr"]


def test_a_saved_state_goes_through_load_state_dict(target):
    save({"step": 7, "opt": Optimizer(["w", "b"], 0.1).state_dict()}, target)
    whole = load(target, into={"opt": Optimizer(["w", "b"], 1)})
    for optimizer in (whole["opt"], load(target, "opt", Optimizer(["w", "b"], 1))):
        assert optimizer.param_groups == [{"params": ["w", "b"], "lr": 0.1}]
    with pytest.raises(ChunkflowError, match=r"of \['opt'\] refuses .*sizes differ"):
        load(target, into=(other := {"step": 0, "opt": Optimizer(["w"], 1)}))
    assert (whole["step"], other["step"]) == (7, 0)

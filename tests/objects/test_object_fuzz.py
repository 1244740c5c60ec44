"""A saved root that is damaged or odd gives an error of ours, or just what its record says."""

import copy
import datetime as dt
import os
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from random import Random
from types import SimpleNamespace
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from chunkflow import ChunkflowError, load, open_mapping, save
from chunkflow.memory.ledger import Ledger
from chunkflow.model.forms import Bytes, objects
from chunkflow.model.in_memory import MemoryArray
from chunkflow.objects import grammar, saving
from chunkflow.objects.decoding import Decoder
from chunkflow.objects.encoding import Encoder
from chunkflow.objects.grammar import COLUMNS, from_row, to_row
from chunkflow.objects.reads import RecordReads
from chunkflow.objects.scalars import read_dtype
from chunkflow.store.packs import framed
from tests.helpers import needs

pytestmark = pytest.mark.slow

EFFORT = int(os.environ.get("CHUNKFLOW_FUZZ_EFFORT", "1"))
TIMES = pd.date_range("2021-03-28", periods=2, freq="h", tz=ZoneInfo("Europe/Paris"), unit="s")
SAMPLES = [
    {"a": 1, (2, b"b"): [None, 2.5]},
    OrderedDict(a=(1,), b=frozenset([2])),
    defaultdict(list, a=Counter("a")),
    SimpleNamespace(a={3}, b=bytearray(b"ab")),
    [deque([1, 2], 3), namedtuple("Point", "x y")(1, 2), range(1, 9, 2)],
    [2**70, float("inf"), 1j, Decimal("1.5"), Fraction(1, 3), UUID(int=5), Path("a/b")],
    [dt.date(2020, 1, 2), dt.time(3, 4), dt.timedelta(1, 2, 3), TIMES[0].to_pydatetime()],
    [np.arange(6, dtype=">i2").reshape(2, 3), np.float32(1), np.dtype("U2")],
    [np.zeros(2, "i1,S2"), np.array(["a", "b"], "T"), np.array([1, "a"], object)],
    [np.ma.array([1, 2], mask=[0, 1]), np.ma.array([0.5], hard_mask=True, fill_value=2)],
    [scipy.sparse.csr_array(np.eye(3, k=1)), scipy.sparse.coo_matrix(np.eye(2))],
    [scipy.sparse.dia_array(np.eye(3, k=1)), scipy.sparse.bsr_array(np.eye(2))],
    pd.DataFrame(np.eye(2), TIMES.tz_convert(dt.UTC), ["a", "b"]),
    pd.DataFrame({"a": pd.array([1, None]), "b": pd.array(["x", None], "string[python]")}),
    pd.Series(pd.Categorical([5, 7]), pd.MultiIndex.from_arrays([[1, 2], [3, 4]]), name="n"),
    [pd.period_range("2020", periods=2, freq="D").array, pd.Interval(0, 1), pd.NA, pd.NaT],
]
ODDITIES = [
    *(
        None,
        True,
        0,
        1,
        -1,
        3,
        2**62,
        10**30,
        0.5,
        1e300,
        "",
        "a",
        "O",
        "T",
        "..",
        "1/0",
        "1e999999999",
    ),
    *("<f8", "<i8", "|u1", "|b1", "|S0", "<M8[s]", "[('a', '|O')]", "[" * 300, b"", b"\1" * 8),
    *([], [[]], [2], [-1], [2**40, 2**40], ["row", 0], ["row", -1], ["row", 9], ["list", [1, 2]]),
    *grammar._PARTS,
]


def spec_of(value):
    return from_row(*to_row(Encoder(None, skips=False).root([value])))[1][0]


def decoded(*rows):
    """Load from memory, as writing a store would take a hundred times as long."""
    arrays = {
        f"data/{name}": MemoryArray.of(name, objects(column, (len(rows),)), Bytes())
        for name, column in zip(COLUMNS, zip(*rows, strict=True), strict=True)
    }
    source = SimpleNamespace(arrays=arrays, location="memory")
    decoder = Decoder(source, "data", RecordReads(Ledger(2**30), Counter()))
    return decoder.value(decoder.root_spec())


def places_in(spec):
    for place, part in enumerate(spec):
        yield spec, place
        if type(part) is list:
            yield from places_in(part)


def edited(spec, random, donors):
    holder, place = random.choice(list(places_in(spec := copy.deepcopy(spec))))
    new = copy.deepcopy(random.choice(random.choice([ODDITIES, donors])))
    holder[place : place + 1] = random.choice([[new], [new], [new], [], [holder[place], new]])
    return spec


def outline(spec):
    """What saving the value again must give, however a library has spelt the rest."""
    if type(spec) is not list:
        return type(spec) if type(spec) in (str, bytes) else None
    tag, *parts = spec
    match tag:
        case "list" | "tuple" | "deque" | "namedtuple" | "objects" | "pd.strings":
            return tag, list(map(outline, parts[0]))
        case "dict" | "OrderedDict" | "Counter" | "defaultdict" | "object":
            return tag, [list(map(outline, part)) for part in parts[:2]]
        case "array" | "scalar":
            return tag, parts[0], read_dtype(parts[1]), parts[2:]
        case "bytes" | "bytearray" | "range" | "date":
            return spec
        case "pd.array":
            return outline(parts[0])
        case "sparse":
            return spec[:3]
    return None if tag in ("int", "float") else tag


def assert_edits_are_refused_or_obeyed(samples, seed, count):
    random, specs = Random(seed), list(map(spec_of, samples))
    donors = [holder[place] for spec in specs for holder, place in places_in(spec)]
    outcomes = Counter()
    for _ in range(count * EFFORT):
        spec = edited(random.choice(specs), random, donors)
        try:
            value = decoded(to_row(spec))
        except ChunkflowError:
            outcomes["refused"] += 1
        else:
            outcomes["loaded"] += 1
            assert outline(spec_of(value)) == outline(spec)
    assert outcomes["refused"] > outcomes["loaded"] > count // 20


@pytest.mark.parametrize("seed", range(2))
def test_edited_specs(seed):
    assert_edits_are_refused_or_obeyed(SAMPLES, seed, 1500)


@pytest.mark.extras
def test_edited_specs_of_tensors():
    needs("torch")
    import torch

    tensors = [torch.ones(2, 1), torch.nn.Parameter(torch.ones(1, dtype=torch.bfloat16))]
    others = [torch.device("cpu"), torch.int8, torch.Size([2])]
    assert_edits_are_refused_or_obeyed([tensors, others], 0, 500)


def test_rows_with_changed_bytes():
    random, rows, refused = Random(0), [to_row(spec_of(value)) for value in SAMPLES], 0
    for _ in range(1500 * EFFORT):
        row = list(map(bytearray, random.choice(rows)))
        part = random.choice([part for part in row if part])
        start = random.randrange(len(part))
        part[start : start + random.choice([0, 1, 1, 4, 999])] = random.randbytes(
            random.randrange(3)
        )
        try:
            value = decoded(tuple(map(bytes, row)))
        except ChunkflowError:
            refused += 1
        else:
            assert outline(spec_of(value)) == outline(from_row(*map(bytes, row)))
    assert refused > 750 * EFFORT


def array(values, dtype="<i8"):
    return spec_of(np.array(values, dtype))


def csr(indices, starts):
    return [
        "sparse",
        "csr_array",
        [2, 2],
        [array([1] * len(indices)), array(indices), array(starts)],
    ]


THREE_ROWS = ["pd.RangeIndex", None, 0, 3, 1]
ODD_SPECS = {
    "text as items": ["list", "abc"],
    "a key twice": ["dict", [1, True], ["a", "b"]],
    "a key that is a list": ["dict", [["list", []]], [1]],
    "fewer values than keys": ["dict", ["a", "b"], [1]],
    "a tag that is a list": [["dict"], [], []],
    "a row from the end": ["list", [["row", -1]]],
    "a row that holds itself": ["list", [["row", 0]]],
    "a count as bytes": ["bytearray", 2**40],
    "a fraction without end": ["Fraction", "1e999999999"],
    "a folder as a zone": ["datetime", "2020-01-01T00:00:00", "Europe", 0],
    "a zone in the text": ["datetime", "2020-01-01T00:00:00+02:00", None, 0],
    "more items than a deque takes": ["deque", [1, 2], 1],
    "more items than the shape": ["objects", [1, 2], [1], "O"],
    "pointers from a file": ["array", bytes(8), "[('a', '|O')]", [1]],
    "a mask to repeat": ["masked", array([1, 2]), array([True], "?"), 0],
    "a column past the last": csr([2], [0, 1, 1]),
    "rows past the values": csr([], [0, 9, 0]),
    "a class that is none": ["sparse", "load_npz", [1], []],
    "a short column": [
        "pd.DataFrame",
        THREE_ROWS,
        None,
        ["pd.RangeIndex", None, 0, 1, 1],
        None,
        [array([1])],
    ],
    "a value to repeat": ["pd.Series", THREE_ROWS, None, None, array([1])],
    "an array that is not there": ["stored", "../x", "<f8"],
}


@pytest.mark.parametrize("name", ODD_SPECS)
def test_odd_specs_in_a_real_store(target, monkeypatch, name):
    monkeypatch.setattr(Encoder, "root", lambda _, spec: spec)
    save(ODD_SPECS[name], target)
    for read in (load, lambda store: dict(open_mapping(store)), lambda store: load(store, "a")):
        with pytest.raises(ChunkflowError, match=r"Cannot load /data|has no members"):
            read(target)
    with pytest.raises(ChunkflowError, match="It was edited"):
        load(target)


def test_a_large_array_is_never_cast_to_the_type_in_its_spec(target, monkeypatch):
    monkeypatch.setattr(saving, "to_row", lambda spec: to_row([*spec[:2], "<i8"]))
    save(np.full(100_000, 0.5), target)
    with pytest.raises(ChunkflowError, match="It was edited"):
        load(target)


@pytest.mark.parametrize(
    "rows",
    [
        [to_row(1), *(to_row(["list", [["row", n], ["row", n]]]) for n in range(60))],
        [to_row(1), *(to_row(["row", n]) for n in range(3000))],
        [(b"[" * 100_000, b"")],
        [(b'["scalar",{"blob":-1},"|u1"]', framed([b"a"]))],
        [(b"1", b"\xff\xff\xff\x7f")],
    ],
    ids=["doubling", "chained", "nested", "a blob from the end", "two billion blobs"],
)
def test_rows_that_would_never_end(rows):
    with pytest.raises(ChunkflowError, match="It was edited"):
        decoded(*rows)


def test_damaged_files_give_an_error_or_what_was_saved(target):
    save(tree := {"a": [1, "x" * 99], "b": {"c": (b"bytes", 2.5)}, "d": bytes(300_000)}, target)
    random, refused = Random(0), 0
    files = sorted(path for path in target.rglob("*") if path.is_file())
    for _ in range(60 * EFFORT):
        content = (file := random.choice(files)).read_bytes()
        place = random.randrange(len(content))
        flipped = bytes([content[place] ^ 1 << random.randrange(8)]) + content[place + 1 :]
        file.write_bytes(content[:place] + random.choice([flipped, flipped, b""]))
        try:
            assert load(target) == tree
        except ChunkflowError:
            refused += 1
        file.write_bytes(content)
    assert refused > 10

"""Each usual column of a DataFrame is written, or named with a remedy that works."""

import datetime as dt
import re
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

import chunkflow
from chunkflow import ChunkflowError
from tests.helpers import needs, spelled

UTC = np.array(["2021-10-31T00:30", "NaT", "2021-10-31T01:30"], "M8[us]")
ZONED = pd.Series(UTC).dt.tz_localize("UTC").dt.tz_convert("Europe/Oslo")  # 02:30, twice
DAYS = np.array(["2020-01-01", "NaT"], "M8[D]")
PERIODS = pd.Series(pd.period_range("2020-01", periods=2, freq="M"))
BIG = 2**62 + 1


def text(*items):
    return np.array(items, object)


def rows(*items):
    return np.fromiter(items, object)


def written(target, column, **options):
    with chunkflow.Writer(target, overwrite=True, **options) as writer:
        writer.append(pd.DataFrame({"c": column}))
    return chunkflow.load(target, "c")


def assert_written(target, column, expected):
    found = written(target, column)
    assert (found.dtype, spelled(found)) == (expected.dtype, spelled(expected))


def assert_remedies_work(target, column, expected):
    with pytest.raises(ChunkflowError, match=r"Cannot append to 'c': .+\. No row") as error:
        written(target, column)
    remedies = re.search(r"Give (.+) in its place\.$", str(error.value))[1].split(" or ")
    for remedy, values in zip(remedies, expected, strict=True):
        found = written(target, eval(remedy, {"column": column, "np": np, "pd": pd}))
        found = found.astype("M8[us]") if found.dtype.kind == "M" else found
        assert [row.tolist() if hasattr(row, "shape") else row for row in found] == values


WRITTEN = {
    "zoned": (ZONED, UTC),
    "zoned categories": (ZONED.astype("category"), UTC),
    "zoned objects": (ZONED.astype(object), UTC.astype(f"M8[{pd.to_datetime([ZONED[0]]).unit}]")),
    "dates": (pd.Series([dt.date(2020, 1, 1), None]), DAYS),
    "durations": (pd.Series(np.array([1, "NaT"], "m8[s]")), np.array([1, "NaT"], "m8[s]")),
    "text categories": (pd.Categorical(["b", "a"], ["b", "z", "a"]), text("b", "a")),
    "integer categories": (pd.Categorical([BIG, 7]), np.array([BIG, 7])),
    "float categories": (pd.Categorical([0.5, None]), np.array([0.5, np.nan])),
    "Int16": (pd.array([1, 2], "Int16"), np.array([1, 2], "i2")),
    "UInt64": (pd.array([2**64 - 1], "UInt64"), np.array([2**64 - 1], "u8")),
    "boolean": (pd.array([True, False], "boolean"), np.array([True, False])),
    "Float32": (pd.array([0.5, None], "Float32"), np.array([0.5, np.nan], "f4")),
    "string": (pd.array(["é", ""], "string"), text("é", "")),
    "bytes": ([b"\0", b""], text(b"\0", b"")),
    "sparse": (pd.arrays.SparseArray([0, 3]), np.array([0, 3])),
    "integer objects": (pd.Series([BIG, 1], dtype=object), np.array([BIG, 1])),
    "float objects": (pd.Series([0.5, None], dtype=object), np.array([0.5, np.nan])),
    "lists": ([[1, 2], [3, 4]], rows(np.array([1, 2]), np.array([3, 4]))),
}
NAMED = {
    "Int64": (pd.array([BIG, None], "Int64"), [[BIG, 0]]),
    "UInt64": (pd.array([2**64 - 1, None], "UInt64"), [[2**64 - 1, 0]]),
    "boolean": (pd.array([True, None], "boolean"), [[True, False]]),
    "boolean objects": ([True, None], [[True, False]]),
    "str": (["a", None], [["a", ""]]),
    "string": (pd.array([None, "a"], "string"), [["", "a"]]),
    "nothing": ([None, None], [["", ""]]),
    "bytes": ([b"a", None], [[b"a", b""]]),
    "text categories": (pd.Categorical(["a", None]), [["a", ""]]),
    "integer categories": (pd.Categorical([BIG, None]), [[BIG, 0]]),
    "periods": (
        PERIODS,
        [[dt.datetime(2020, 1, 1), dt.datetime(2020, 2, 1)], ["2020-01", "2020-02"]],
    ),
    "intervals": (pd.interval_range(0, 2), [[0.5, 1.5], ["(0, 1]", "(1, 2]"]]),
    "bins": (pd.cut([1, 3], [0, 2, 4]), [[1, 3], ["(0, 2]", "(2, 4]"]]),
    "decimals": ([Decimal("1.50")], [[1.5], ["1.50"]]),
    "times of day": ([dt.time(3, 4), None], [["03:04:00", ""]]),
    "mixed": ([1, "a"], [["1", "a"]]),
    "dicts": ([{"a": 1}], [["{'a': 1}"]]),
    "some zoned": (
        [ZONED[0], dt.datetime(2020, 1, 1)],
        [["2021-10-31 02:30:00+02:00", "2020-01-01 00:00:00"]],
    ),
    "lists": ([[1, 2], None], [[[1, 2], []]]),
}


@pytest.mark.parametrize("name", WRITTEN)
def test_a_column_is_written(target, name):
    assert_written(target, *WRITTEN[name])


@pytest.mark.parametrize("name", NAMED)
def test_a_column_is_named_with_remedies_that_work(target, name):
    assert_remedies_work(target, pd.Series(NAMED[name][0]), NAMED[name][1])


def test_columns_that_arrow_holds(target):
    needs("pyarrow")
    import pyarrow as pa

    def column(values, kind=None):
        return pd.Series(pd.arrays.ArrowExtensionArray(pa.array(values, kind)))

    for given, expected in [
        (column([BIG]), np.array([BIG])),
        (column([0.5, None], pa.float32()), np.array([0.5, np.nan], "f4")),
        (column([True]), np.array([True])),
        (column(["é"], pa.large_string()), text("é")),
        (column([b"\0"]), text(b"\0")),
        (pd.array(["a"], "string[pyarrow]"), text("a")),
        (column(ZONED), UTC),
        (column(DAYS), DAYS),
        (column([1, None], pa.duration("s")), np.array([1, "NaT"], "m8[s]")),
        (column(pd.Categorical(["b", "a"])), text("b", "a")),
        (column([[1], []], pa.list_(pa.int8())), rows(np.array([1], "i1"), np.array([], "i1"))),
    ]:
        assert_written(target, given, expected)
    for given, expected in [
        (column([BIG, None]), [[BIG, 0]]),
        (column([True, None]), [[True, False]]),
        (column(["a", None]), [["a", ""]]),
        (column([b"a", None]), [[b"a", b""]]),
        (column(pd.Categorical(["a", None])), [["a", ""]]),
        (column([Decimal("1.50")]), [[1.5], ["1.50"]]),
        (column([dt.time(3, 4)]), [["03:04:00"]]),
        (column([{"a": 1}]), [["{'a': 1}"]]),
        (column([[1], None]), [[[1], []]]),
    ]:
        assert_remedies_work(target, given, expected)
    with pytest.raises(ChunkflowError, match="one of its lists lacks a value"):
        written(target, column([[BIG, None]]))


def test_later_frames_may_have_other_zones_units_and_categories(target):
    with chunkflow.Writer(target, schema={"at": "datetime64[ms]", "label": str}) as writer:
        writer.append(pd.DataFrame({"at": ZONED, "label": pd.Categorical(list("bab"))}))
        later = ZONED.dt.tz_convert("Asia/Tokyo").dt.as_unit("s")
        writer.append({"at": pd.Index(later), "label": pd.Categorical(list("cbc"))})
    found = chunkflow.load(target)
    assert found["at"].tolist() == UTC.tolist() * 2
    assert "".join(found["label"]) == "babcbc"


def test_labels_that_are_not_text_are_named_with_a_remedy(target):
    with chunkflow.Writer(target) as writer:
        with pytest.raises(ChunkflowError, match=r"0 is no name.* frame\.rename\(columns=str\)"):
            writer.append(frame := pd.DataFrame([[1, 2]]))
        writer.append(frame.rename(columns=str))
    assert chunkflow.load(target, "1").tolist() == [2]

"""Files of pandas' `HDFStore`, with pandas itself as the oracle."""

import datetime as dt
import os
import pickle
from decimal import Decimal

import h5py
import numpy as np
import pandas as pd
import pytest

import chunkflow
from chunkflow import ChunkflowError
from chunkflow.formats.pandas.pickles import RefusedError, unpickle
from tests.helpers import assert_same, joined

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings(
        "ignore::pandas.errors.PerformanceWarning",
        "ignore:The default value of .track_times",
        "ignore::tables.NaturalNameWarning",
    ),
]

TIMES = pd.date_range("2021-03-28", periods=3, freq="h", tz="Europe/Paris", name="t")
FRAME = pd.DataFrame(
    {
        "i": [1, 2, 3],
        "s": ["nan", None, "é"],
        "f": np.float32([1, np.nan, 2]),
        "j": [4, 5, 6],
        "b": [True, False, True],
        "u": np.uint8([0, 1, 2]),
        "z": TIMES,
        "t": TIMES.tz_localize(None).as_unit("s"),
        "d": pd.to_timedelta([1, None, 3], "s"),
    }
)
BOTH = {
    "frame": FRAME,
    "zoned": FRAME.set_index(TIMES),
    "utc": FRAME[["i"]].set_index(TIMES.tz_convert("UTC")),
    "levels": FRAME.set_index(["i", "t"]),
    "wide": pd.DataFrame(
        np.eye(2), ["a", "b"], pd.MultiIndex.from_tuples([("a", 1), ("a", 2)], names=["x", None])
    ),
    "numbered": pd.DataFrame(np.eye(2), pd.period_range("2020", periods=2, freq="M")).rename_axis(
        columns="c"
    ),
    "durations": pd.Series([1.5], pd.timedelta_range("1s", periods=1, freq="s")),
    "kinds": pd.DataFrame({"a": [1, 2]}, pd.CategoricalIndex(["v", "u"], name="k")),
    "named": pd.Series([1], [0.5], name="N."),
    "series_levels": FRAME.set_index(["i", "j"]).rename_axis([None, "j"])["f"],
    **{f"column_{name}": FRAME[name] for name in FRAME},
}
FIXED = {
    "dates": pd.Series([1, 2], [dt.date(2020, 1, 1), dt.date(2021, 1, 2)]),
    "objects": pd.DataFrame(
        {"o": [1, "x", None], 3: [dt.date(2020, 1, 1), TIMES[0], np.float32(1)]}
    ),
    "tupled": pd.Series([1], name=("a", 1)),
    "nullable_text": pd.DataFrame({"a": pd.array(["a", None], "string")}),
    "empty": FRAME.iloc[:0],
    "bare": pd.Series(),
    "no_columns": FRAME[[]],
}
TABLE = {
    "categories": FRAME.assign(
        c=pd.Categorical(["u", None, "v"], ["v", "u"], ordered=True), k=pd.Categorical([3, 1, 3])
    )
}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    path = tmp_path_factory.mktemp("pandas") / "all.h5"
    for name, value in (BOTH | FIXED).items():
        # With PyTables 3.12, pandas cannot compress dates in this format.
        level = 0 if any(dtype.kind == "M" for dtype in pd.DataFrame(value).dtypes) else 1
        value.to_hdf(path, key=f"fixed/{name}", complib="blosc", complevel=level)
    with pd.HDFStore(path, complib="blosc", complevel=1) as store:
        for name, value in (BOTH | TABLE).items():
            store.put(
                f"table/{name}",
                value,
                format="table",
                data_columns=["s", "i"] if name == "zoned" else None,
            )
    return path, chunkflow.convert(path, path.with_suffix(".zarr"), pack=True).target


@pytest.mark.parametrize(
    "key", [f"fixed/{n}" for n in BOTH | FIXED] + [f"table/{n}" for n in BOTH | TABLE]
)
def test_objects_come_back_as_pandas_gives_them(stored, key):
    expected, (group, name) = pd.read_hdf(stored[0], key), key.split("/")
    compare = getattr(pd.testing, f"assert_{'series' if expected.ndim == 1 else 'frame'}_equal")
    for found in (chunkflow.load(stored[0], key), chunkflow.open_mapping(stored[1], group)[name]):
        compare(found, expected, check_exact=True)


@pytest.mark.parametrize("key", ["fixed/frame", "table/categories", "table/zoned"])
def test_a_frame_opens_as_its_named_columns(stored, key):
    expected = pd.read_hdf(stored[0], key)
    for source in stored:
        found = joined(pickle.loads(pickle.dumps(chunkflow.open_dataset(source, key))).batches(2))
        assert list(found) == list(expected)
        for name, column in expected.assign(z=TIMES.tz_convert(None)).items():
            assert repr(found[name].tolist()) == repr(
                np.asarray(column, found[name].dtype).tolist()
            )
            assert found[name].dtype == column.dtype or column.dtype.kind == "O"
    assert_same(chunkflow.open_dataset(source, key, "j")["j"].compute(), FRAME["j"])
    with pytest.raises(ChunkflowError, match="Choose one with group="):
        chunkflow.open_dataset(source)


def test_dates_stay_dates_in_a_table_where_pandas_gives_their_ordinals(tmp_path):
    FIXED["dates"].to_hdf(tmp_path / "in.h5", key="s", format="table")
    pd.testing.assert_series_equal(chunkflow.load(tmp_path / "in.h5", "s"), FIXED["dates"])


class Touch:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("make", [Touch, lambda _: Decimal(1)])
def test_a_pickle_that_is_not_on_the_list_stays_bytes(tmp_path, make):
    pd.Series([make(tmp_path / "made")]).to_hdf(source := tmp_path / "in.h5", key="s")
    with pytest.warns(UserWarning, match="pickles as bytes, as a pickle needs"):
        found = chunkflow.load(source, "s")
    with h5py.File(source) as file:
        assert found["values"] == file["s/values"][0].tobytes()
    with pytest.raises(ChunkflowError, match="not known to be safe"):
        chunkflow.open_dataset(source)
    assert not (tmp_path / "made").exists()


def test_the_list_gives_no_way_to_other_attributes_or_to_raw_pointers():
    with pytest.raises(RefusedError):
        unpickle(b"c__builtin__\ngetattr\n(cdatetime\ndate\nVfunc\ntR.")
    with pytest.raises(RefusedError):
        unpickle(b"cnumpy.core.multiarray\nscalar\n(cnumpy\ndtype\n(VO\ntRVAAAAAAAA\ntR.")

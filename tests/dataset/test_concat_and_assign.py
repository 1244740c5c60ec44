import pickle
import warnings

import anndata
import dask.array as da
import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import chunkflow
from chunkflow import SourceError, UsageError, concat, open_dataset
from tests.helpers import assert_rows, assert_same, joined, snapshot, write_hdf5

CHOICES = {
    "all": slice(None),
    "run": slice(100, 900),
    "stepped": slice(5, None, 7),
    "backwards": slice(None, None, -3),
    "mask": np.arange(1003) % 5 < 2,
    "numbers": np.random.default_rng(0).permutation(1003)[:300],
    "none": slice(0),
}


@pytest.mark.parametrize("choice", CHOICES)
def test_datasets_come_in_turn_by_every_route(ds, hdf5, data, choice):
    second, rows = open_dataset(hdf5).subset(CHOICES[choice]), np.arange(1003)
    both = concat([ds.subset(slice(990, None)), second, ds], source_index="part")
    parts = [rows[990:], rows[CHOICES[choice]], rows]
    expected = {name: values[np.concatenate(parts)] for name, values in data.items()}
    expected["part"] = np.repeat([0, 1, 2], list(map(len, parts)))
    both = pickle.loads(pickle.dumps(both))
    assert_rows(joined(both.batches(64)), expected, slice(None))
    assert_rows(joined(part.load() for part in both.partitions(count=4)), expected, slice(None))
    assert_rows(both.take([20, 3, -1]), expected, [20, 3, -1])
    assert_same(both["x"].compute(), expected["x"])
    assert_same(both.to_xarray()["part"].values, expected["part"])
    halves = [joined(half.batches(64, shuffle=True)) for half in both.split([0.5, 0.5])]
    found = joined(halves)
    assert_rows(found, data, found["id"])
    pairs = [sorted(zip(each["part"], each["id"], strict=True)) for each in (found, expected)]
    assert pairs[0] == pairs[1]
    assert [source.rows for source in both.sources] == [range(n, n + 1003) for n in (0, 1003, 2006)]


def test_it_reads_under_the_first_budget_and_ends_with_any_part(store, hdf5):
    budgets = chunkflow.MemoryBudget("32MiB"), chunkflow.MemoryBudget("32MiB")
    parts = [open_dataset(s, memory_budget=b) for s, b in zip((store, hdf5), budgets, strict=True)]
    with concat(parts) as both:
        assert len(list(both.batches(1003))) == 2
        assert budgets[0].cached_bytes > budgets[1].cached_bytes == 0
    both = concat(parts)
    parts[1].close()
    with pytest.raises(UsageError, match="is closed"):
        both.take([0])


def test_no_sequence_spans_two_datasets(ds):
    early, late = ds.subset(slice(1000, None)), ds.subset(slice(3))
    expected = [[1000, 1001], [1001, 1002], [0, 1], [1, 2]]
    for runs in (
        concat([early, late]).sequences(2),
        concat([early.sequences(2), late.sequences(2)]),
    ):
        assert runs.take(slice(None))["id"].tolist() == expected


@pytest.mark.parametrize("shares", [[0.7, 0.3], [1, 9], [5, 0]])
def test_each_epoch_has_the_shares_and_a_small_dataset_repeats_evenly(ds, shares):
    both = concat([ds, ds.subset(slice(13, 50))], shares, source_index="part")
    loader, due = both.batches(64, shuffle=True), 1040 * shares[1] / sum(shares)
    for _ in range(3):
        epoch = joined(loader)
        counts = np.bincount(epoch["id"][epoch["part"] == 1], minlength=50)[13:]
        assert (len(epoch["id"]), counts.sum()) == (1040, pytest.approx(due, abs=1))
        assert np.abs(counts - due / 37).max() < 1.3
        assert np.bincount(epoch["id"][epoch["part"] == 0]).max() <= 2
    assert joined(both.batches(64))["id"].tolist() == [*range(1003), *range(13, 50)]


def test_shares_hold_in_subsets_and_within_other_shares(ds):
    inner = concat([ds.assign(kind=np.full(1003, n)) for n in (0, 1)], [0.25, 0.75])
    outer = concat([inner, ds.assign(kind=np.full(1003, 2))], [0.8, 0.2]).subset(slice(0, 3000, 3))
    counts = np.bincount(joined(outer.batches(64, shuffle=True))["kind"])
    assert counts == pytest.approx([200, 600, 200], abs=2)
    with pytest.raises(UsageError, match="Dataset 1 of concat has a share, but no row"):
        inner.subset(slice(10)).batches(64, shuffle=True)
    with pytest.raises(UsageError, match="Give shares for all"):
        concat([inner, inner])


def test_columns_that_do_not_match_are_named(ds, store, data):
    others = {
        "lacks 'nested/tokens' and also has 'y'": open_dataset(store, columns=["id", "x"]).assign(
            y=data["id"]
        ),
        r"'x' is float64 in rows of shape \(4, 8\), not float32": ds.assign(
            x=data["x"].astype(float)
        ),
        r"'id' is int64 in rows of shape \(1,\)": ds.assign(id=data["id"][:, None]),
        "of sequences of 2, to rows": ds.sequences(2),
    }
    for message, other in others.items():
        with pytest.raises(UsageError, match=message):
            concat([ds, other])


def test_wrong_arguments_of_concat_are_refused(ds, store):
    for datasets in (ds, [], [ds, store], 3):
        with pytest.raises(UsageError, match="takes a list of datasets"):
            concat(datasets)
    for shares in ([1], [1, -1], [0, 0], [1, np.nan], "ab", 1):
        with pytest.raises(UsageError, match="a number from 0 for each of 2 datasets"):
            concat([ds, ds], shares)
    with pytest.raises(UsageError, match="source_index must be a name that no column has"):
        concat([ds, ds], source_index="x")


def test_values_that_mean_something_else_are_not_joined(tmp_path):
    for name, units, kinds in (("a", "K", "bt"), ("b", "degC", "tx"), ("c", "K", "bt")):
        xr.Dataset({"t": ("n", np.ones(5), {"units": units})}).to_netcdf(tmp_path / f"{name}.nc")
        obs = pd.DataFrame(
            {"kind": pd.Categorical(list(kinds))}, index=pd.Index(["p", "q"], object)
        )
        anndata.AnnData(np.ones((2, 3)), obs).write_h5ad(tmp_path / f"{name}.h5ad")
    for suffix, column, message in (
        ("nc", "t", "units 'degC'"),
        ("h5ad", "obs/kind/codes", "categ"),
    ):
        a, b, c = (open_dataset(tmp_path / f"{n}.{suffix}", columns=[column]) for n in "abc")
        assert len(concat([a, c])) == 2 * len(a)
        with pytest.raises(SourceError, match=f"Cannot join '{column}': .*{message}"):
            concat([a, b])


def test_groups_of_one_file_are_joined_and_checked_too(tmp_path):
    path = write_hdf5(tmp_path / "in.h5", {f"{group}/x": np.arange(3) for group in "abc"})
    with h5py.File(path, "a") as file:
        file["c/x"].attrs["scale_factor"] = 0.5
    a, b, c = (open_dataset(path, group) for group in "abc")
    assert concat([a, b]).take(slice(None))["x"].tolist() == [0, 1, 2] * 2
    with pytest.raises(SourceError, match="scale_factor"):
        concat([a, c])


@pytest.mark.parametrize("choice", [name for name in CHOICES if name != "none"])
@pytest.mark.parametrize("lazy", [False, True])
def test_assigned_values_stay_with_their_rows(ds, store, data, choice, lazy):
    before, part = snapshot(store), ds.subset(CHOICES[choice])
    rows = np.arange(1003)[CHOICES[choice]]
    scores = np.stack([rows / 2, -rows], axis=1)
    given = da.from_array(scores, chunks=(37, 1)) if lazy else scores.copy()
    assigned = part.assign(score=given, name=[f"row {row}" for row in rows], x=rows * 3)
    if not lazy:
        given[:] = 0
    expected = {"score": np.stack([data["id"] / 2, -data["id"]], axis=1), "x": data["id"] * 3}
    assert assigned.columns == [*ds.columns, "score", "name"]
    assert_rows(joined(assigned.batches(50)), expected, rows)
    assert_same(assigned.to_xarray()["score"].values, scores)
    half = pickle.loads(pickle.dumps(assigned.split([0.5, 0.5])[0]))
    found = joined(half.batches(50, shuffle=True, weights="x"))
    assert_rows(found, expected, found["id"])
    assert found["name"].tolist() == [f"row {row}" for row in found["id"]]
    assert_rows(part.take(slice(None)), data, rows)
    assert snapshot(store) == before


@pytest.mark.parametrize(("width", "times"), [(1, 1), (1200, 2)])
def test_a_dask_array_is_computed_as_it_is_read_and_only_once_if_it_is_small(store, width, times):
    calls = []

    def note(block):
        calls.append(len(block))
        return block

    lazy = da.ones((1003, width), chunks=(20, -1)).map_blocks(note, meta=np.empty((0, 0)))
    assigned = open_dataset(store, memory_budget="32MiB").assign(ones=lazy)
    assert not calls
    for _ in range(2):
        assert joined(assigned.batches(100, cache=False))["ones"].sum() == lazy.size
    assert sum(calls) == 1003 * times


def test_what_cannot_be_assigned_is_refused(ds):
    refused = {
        r"the shape \(3,\), for 1,003 rows": lambda: ds.assign(y=[1, 2, 3]),
        r"the shape \(4,\), for 1,003 rows": lambda: ds.assign(y=da.ones(4)),
        "it is a single value": lambda: ds.assign(y=1),
        "masked array": lambda: ds.assign(y=np.ma.masked_all(1003)),
        "compute_chunk_sizes": lambda: ds.assign(y=ds["id"][ds["id"] >= 0]),
        "has a row more than once": lambda: ds.subset([4, 4]).assign(y=[1, 2]),
        "and then make the sequences": lambda: ds.sequences(1003).assign(y=[1]),
    }
    for message, call in refused.items():
        with pytest.raises(UsageError, match=message):
            call()
    assigned = ds.assign(y=ds["id"][ds["id"] >= 0].compute_chunk_sizes())
    assert assigned.subset([4, 4]).take([1])["y"].tolist() == [4]
    assert assigned.sequences(2).take([4])["y"].tolist() == [[4, 5]]


@pytest.mark.parametrize("layout", ["fixed", "table"])
def test_frames_whose_codes_differ_are_joined_once_they_have_their_values(tmp_path, layout):
    parts = []
    for letters in ("abab", "wxyz"):
        words = pd.Series(list(letters), dtype="category" if layout == "table" else object)
        days = pd.date_range("2020-01-01", periods=4)
        frame = pd.DataFrame(
            {"word": words if layout == "table" else [*letters[:3], 1], "day": days}
        )
        with warnings.catch_warnings(action="ignore"):  # of pickling
            frame.to_hdf(tmp_path / f"{letters}.h5", key="frame", format=layout)
        parts.append(open_dataset(tmp_path / f"{letters}.h5", "frame").subset(slice(3)))
    with pytest.raises(SourceError, match=r"Cannot join 'word'.*ds\.assign\(word=ds\.take"):
        concat(parts)
    both = concat([ds.assign(word=ds.take(slice(None))["word"]) for ds in parts]).take(slice(None))
    assert both["word"].tolist() == list("abawxy")
    assert (both["day"] == np.tile(days[:3], 2)).all()


def test_a_column_that_one_dataset_assigns_is_still_compared_among_the_others(tmp_path):
    for name in ("K", "degC"):
        xr.Dataset({"t": ("n", np.ones(5), {"units": name})}).to_netcdf(tmp_path / f"{name}.nc")
    kelvin, celsius = (open_dataset(tmp_path / f"{n}.nc", columns=["t"]) for n in ("K", "degC"))
    converted = celsius.assign(t=celsius["t"] + 273.15)
    assert len(concat([kelvin, converted])) == 10
    with pytest.raises(SourceError, match="units"):
        concat([kelvin, celsius, converted])


def test_labels_are_balanced_within_each_share(ds, data):
    parts = [ds.assign(label=rare) for rare in (data["id"] % 10 == 0, data["id"] % 10 != 0)]
    epoch = joined(concat(parts, [0.9, 0.1], "part").batches(100, shuffle=True, balance="label"))
    counts = np.bincount(2 * epoch["part"] + epoch["label"])
    assert counts == pytest.approx([903, 903, 100, 100], abs=25)


def test_the_remedies_for_columns_that_do_not_match_work(ds, store, data):
    few = open_dataset(store, columns=["id", "x"])
    for parts in (
        [open_dataset(store, columns=few.columns), few],
        [ds, few.assign(**{"nested/tokens": data["nested/tokens"]})],
    ):
        found = concat(parts).take([5, 1008])
        assert_rows(found, {name: data[name] for name in parts[0].columns}, [5, 5])

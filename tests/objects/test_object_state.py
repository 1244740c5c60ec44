"""What `save` is given comes back with all its state, or what it lacks is named."""

import array
import dataclasses
import functools
import ipaddress
import time
from collections import Counter, OrderedDict, defaultdict, namedtuple
from pathlib import Path, PurePosixPath
from types import SimpleNamespace

import dask.array
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray

from chunkflow import ChunkflowError, ChunkflowWarning, load, open_mapping, save, verify
from tests.helpers import assert_same, read_with_zarr, run_python

DENSE = np.array([[0, 1, 0, 0, 0, 0], [2, 0, 3, 0, 0, 0], [0] * 6, [0] * 6], "f4")


def test_sparse_matrices_and_arrays_come_back(target):
    tree = {
        (format, kind, case): getattr(scipy.sparse, f"{format}_{kind}")(dense)
        for format in ("csr", "csc", "bsr", "dia", "coo", "lil", "dok")
        for kind in ("matrix", "array")
        for case, dense in enumerate([DENSE, DENSE > 1, DENSE * 1j, DENSE * 0, DENSE[:0]])
    }
    tree["blocks"] = scipy.sparse.bsr_array(DENSE, blocksize=(2, 3))
    tree["twice"] = scipy.sparse.coo_array(([1, 2, 0], ([1, 1, 0], [2, 2, 0])), shape=(3, 3))
    tree["unsorted"] = scipy.sparse.csr_array(([1, 2], [2, 0], [0, 2]), shape=(1, 3))
    tree["cube"] = scipy.sparse.coo_array(DENSE.reshape(2, 2, 6))
    tree["line"] = scipy.sparse.csr_array(DENSE[1])
    save(tree, target)
    for key, found in load(target).items():
        assert (type(found), found.nnz) == (type(tree[key]), tree[key].nnz)
        assert_same(found.toarray(), tree[key].toarray())
    assert open_mapping(target)["blocks"].blocksize == (2, 3)


def test_a_large_sparse_matrix_is_kept_as_its_arrays(target):
    places = np.arange(50_000) * 100_000
    save({"x": scipy.sparse.csr_matrix((places / 2, places, [0, 50_000]), (1, 2**33))}, target)
    assert_same(read_with_zarr(target, "data/x/indices"), places)
    assert (load(target)["x"].shape, load(target)["x"][0, places[-1]]) == ((1, 2**33), 2499950000)


@pytest.mark.parametrize("make", [scipy.sparse.csr_array, scipy.sparse.dok_array])
def test_a_sparse_matrix_replaces_the_one_that_it_is_loaded_over(target, make):
    save(SimpleNamespace(x=make(DENSE)), target)
    assert_same(load(target, into=SimpleNamespace(x=make(DENSE + 1))).x.toarray(), DENSE)


@pytest.mark.slow
def test_scipy_is_named_if_it_is_missing(target):
    save(scipy.sparse.csr_array(DENSE), target)
    script = "import sys, chunkflow; sys.modules['scipy'] = None; chunkflow.load(sys.argv[1])"
    assert run_python("-c", script, target).stderr.endswith("Run `pip install scipy`.\n")


def test_masked_arrays_keep_their_mask_its_hardness_and_their_fill_value(target):
    arrays = [
        np.ma.array([1, 2], "i1", mask=[0, 1]),
        np.ma.array([1, 2], "f2", mask=[0, 1], fill_value=-1, hard_mask=True),
        np.ma.array(["a", "b"]),
        np.ma.array([None, "b"], mask=[0, 1]),
        np.ma.array([(1, 2.0)], "i2,f4", mask=[(0, 1)]),
        np.ma.array(np.array(["2020", "NaT"], "M8[s]"), mask=[1, 0]),
        np.ma.array(3.0, mask=True),
        np.ma.masked_less(np.arange(300_000), 9),
    ]
    save(arrays, target)
    for found, given in zip(load(target), arrays, strict=True):
        assert_same(found.data, given.data)
        assert_same(np.ma.getmaskarray(found), np.ma.getmaskarray(given))
        assert (repr(found.fill_value), found.hardmask) == (repr(given.fill_value), given.hardmask)


def instance(*bases, args=(), members=None, **attributes):
    value = type("Own", bases, members or {})(*args)
    for name, attribute in attributes.items():
        object.__setattr__(value, name, attribute)
    return value


def with_attribute(value):
    object.__setattr__(value, "unit", "m")
    return value


ELSEWHERE = {"state": [1.5]}
SIZE = {"size": property(lambda self: self._size)}
LACKING = {
    "_size": lambda: instance(members=SIZE, name="a", _size=3),
    "_rows": lambda: instance(members={"__len__": lambda self: 1}, name="a", _rows=[1]),
    "_n": lambda: instance(members={"__slots__": ("name", "_n")}, name="a", _n=1),
    "_Own__n": lambda: instance(members={"__slots__": ("name", "__n")}, name="a", _Own__n=1),
    "_kept": lambda: instance(members={"__getstate__": vars}, name="a", _kept=1),
    "_only": lambda: dataclasses.make_dataclass("Own", ["_only"])(1),
    "_limit": lambda: instance(dict, args=[{"a": 1}], _limit=5),
    "_order": lambda: instance(list, args=[[1]], _order="up"),
    "_host": lambda: instance(PurePosixPath, args=["a"], _host="b"),
    "default_factory": lambda: defaultdict(lambda: 7, a=1),
    "dtype.metadata": lambda: np.zeros(2, h5py.enum_dtype({"off": 0})),
    "_crs": lambda: instance(
        pd.DataFrame, args=[{"a": [1]}], members={"_metadata": ["_crs"]}, _crs=1
    ),
}
CASES = [
    *LACKING.items(),
    ("__reduce__()", lambda: time.gmtime(0)),
    ("__reduce__()", lambda: instance(members={"__getstate__": lambda _: ELSEWHERE}, name="a")),
    ("__reduce__()", lambda: instance(members={"__reduce__": lambda _: (int, ("7",))}, name="a")),
    ("unit", lambda: instance(namedtuple("Point", "x"), args=[1], unit="m")),
    ("unit", lambda: with_attribute(OrderedDict(a=1))),
    ("unit", lambda: with_attribute(Counter("a"))),
    ("unit", lambda: with_attribute(pd.Series([1]))),
    ("unit", lambda: with_attribute(np.ma.array([1]))),
    ("unit", lambda: with_attribute(scipy.sparse.csr_array(DENSE))),
]


@pytest.mark.parametrize(("part", "make"), CASES)
def test_state_that_is_left_behind_is_named_once_for_its_class(target, part, make):
    with pytest.warns(ChunkflowWarning, match="Left out 1 value") as caught:
        root = save({"x": [make()] * 3}, target)
    assert list(root.skipped) == [path := f"['x'][0].{part}"]
    assert path in str(caught[0].message)
    assert path in verify(target).omissions[0]


def test_extra_attr_settles_which_private_attributes_count(target):
    with pytest.warns(ChunkflowWarning):
        root = save(instance(members=SIZE, name="a", _size=3), target)
    assert "__extra_attr__" in root.skipped["._size"]
    for listed, size in ((["_size"], 3), ((), 0)):
        members = SIZE | {"__extra_attr__": listed}
        save(instance(members=members, name="a", _size=3), target, if_exists="replace")
        assert load(target, into=instance(members=members, _size=0)).size == size


def test_what_loses_nothing_is_saved_without_a_word(target):
    frozen = dataclasses.make_dataclass("Own", ["name"], frozen=True, slots=True)
    without_its_file = {"__getstate__": lambda self: {"name": self.name}}
    objects = [
        frozen("a"),
        instance(name="a", _memo={1: 2}),
        instance(members=SIZE, name="a", _size=None),
        instance(members=without_its_file, name="a"),
        instance(members=without_its_file, name="a", _file=object()),
        instance(SimpleNamespace, name="a"),
    ]
    others = [
        namedtuple("Point", "x y")(1000, [2.5]),
        *(instance(base, args=["ab"]) for base in (list, set, tuple, Counter)),
        instance(OrderedDict, args=[{"a": 1}]),
        defaultdict(list, a=[1]),
        Path("/a/b"),
    ]
    save([objects, others, np.zeros(1, h5py.string_dtype(length=2))], target)
    assert load(target)[:2] == [[SimpleNamespace(name="a")] * len(objects), others]


@pytest.mark.parametrize(
    "make",
    [
        lambda: array.array("i", [1]),
        lambda: np.random.default_rng(0),
        lambda: ipaddress.ip_address("127.0.0.1"),
        lambda: functools.partial(int, 1),
        lambda: xarray.DataArray([1]),
        lambda: xarray.Dataset({"a": ("t", [1])}),
        lambda: dask.array.ones(2),
        lambda: np.arange(2).view(type("Own", (np.ndarray,), {})),
        lambda: instance(members={"__array__": lambda self: self._values}, unit="m", _values=DENSE),
        lambda: instance(instance(members={"__slots__": "_n"}).__class__, _n=1),
        lambda: instance(members={"__getstate__": lambda _: ELSEWHERE}),
        lambda: instance(ValueError, args=["why"], code=1),
        lambda: instance(str, args=["a"], unit="m"),
        lambda: instance(float, args=[1], unit="m"),
        lambda: instance(frozenset, args=[[1]], unit="m"),
        lambda: instance(dict, unit="m"),
        lambda: instance(defaultdict, unit="m"),
    ],
)
def test_an_object_whose_substance_would_be_lost_is_refused(target, make):
    with pytest.raises(ChunkflowError, match=r"Cannot save \['x'\]: a \w+ (is not|would lose)"):
        save({"x": make()}, target)
    assert not target.exists()

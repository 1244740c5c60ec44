import json

import h5py
import numpy as np
import pytest
import xarray
import zarr

import chunkflow
from tests.helpers import assert_same, read_with_tensorstore

# Each value, and how it reads to a program that knows nothing of chunkflow.
ATTRIBUTES = {
    "text": ("héllo", "héllo"),
    "spelled_nan": ("NaN", "NaN"),
    "count": (3, 3),
    "rate": (0.5, 0.5),
    "flag": (True, True),
    "bytes": (np.bytes_(b"abc"), "abc"),
    "binary": (np.bytes_(b"\xff\x00z"), "\ufffd\x00z"),
    "latin": (b"caf\xe9", "caf\ufffd"),
    "small": (np.int8(-3), -3),
    "huge": (np.uint64(2**64 - 1), 2**64 - 1),
    "half": (np.float32(0.5), 0.5),
    "nan": (np.nan, "NaN"),
    "limits": (np.array([-np.inf, 1, -np.nan], "f4"), ["-Infinity", 1, "NaN"]),
    "complex": (np.complex64(1 + 2j), [1, 2]),
    "matrix": (np.arange(4, dtype=">i8").reshape(2, 2), [[0, 1], [2, 3]]),
    "labels": (np.array([b"cat", b"dog"], "S8"), ["cat", "dog"]),
    "names": (np.array(["a", "é"], object), ["a", "é"]),
    "nothing": (np.zeros((0, 2), "i2"), []),
}


def convert_with(tmp_path, attributes, dtype="i2"):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["x"] = np.array([1, 2, 9], dtype)
        for node in (file, file["x"]):
            node.attrs.update(attributes)
    return chunkflow.convert(tmp_path / "in.h5", tmp_path / "out.zarr").target


def assert_attributes_come_back(store):
    ds = chunkflow.open_dataset(store)
    with h5py.File(store.with_name("in.h5")) as file:
        expected = dict(file.attrs)
    in_view = ds.to_xarray()["x"].attrs
    assert ds.attrs.keys() == in_view.keys() == expected.keys()
    for name, value in expected.items():
        assert_same(ds.attrs[name], value)
        if name in ("bytes", "labels", "names"):
            assert np.asarray(in_view[name]).tolist() == ATTRIBUTES[name][1]
        else:
            is_single = name in ("_FillValue", "scale_factor")
            assert_same(in_view[name], np.squeeze(value) if is_single else value)


def test_attributes_are_valid_json_that_reads_naturally_and_comes_back_exactly(tmp_path):
    store = convert_with(tmp_path, {name: value for name, (value, _) in ATTRIBUTES.items()})
    for document in store.rglob("zarr.json"):
        json.loads(document.read_bytes(), parse_constant=pytest.fail)
    plain = dict(zarr.open_array(store, path="x", mode="r").attrs)
    del plain["_nc_chunkflow"]
    assert plain == {name: shown for name, (_, shown) in ATTRIBUTES.items()}
    assert read_with_tensorstore(store, "x").tolist() == [1, 2, 9]
    assert_attributes_come_back(store)


def test_plain_attributes_need_no_note(tmp_path):
    store = convert_with(tmp_path, {"unit": "m", "count": 3})
    found = dict(zarr.open_array(store, path="x", mode="r").attrs)
    assert "attributes" not in json.loads(found.pop("_nc_chunkflow"))
    assert found == {"unit": "m", "count": 3}


@pytest.mark.parametrize(
    ("dtype", "attributes", "decoded"),
    [
        ("f4", {"_FillValue": np.array([9], "f4")}, [1, 2, np.nan]),
        ("f4", {"_FillValue": np.float32("nan")}, [1, 2, 9]),
        (
            "i2",
            {"_FillValue": np.array([9], "i2"), "scale_factor": np.array([0.5])},
            [0.5, 1, np.nan],
        ),
        ("i2", {"_FillValue": "none", "scale_factor": "big", "missing_value": np.nan}, [1, 2, 9]),
        ("i2", {"coordinates": np.array([1.0, 2.0]), "dtype": "bool"}, [1, 2, 9]),
        ("i2", {"chunkflow": "the user's own"}, [1, 2, 9]),
    ],
)
def test_attributes_that_xarray_or_chunkflow_act_on(tmp_path, dtype, attributes, decoded):
    store = convert_with(tmp_path, attributes, dtype)
    np.testing.assert_array_equal(xarray.open_zarr(store)["x"].values, decoded)
    assert_attributes_come_back(store)

import json
import re
import subprocess
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import h5py
import numpy as np
import pytest
import tensorstore
import zarr
from click.testing import CliRunner

from chunkflow.cli.main import main
from chunkflow.store.spec.attributes import RECORD
from chunkflow.store.spec.format import metadata_checksum, record_name
from chunkflow.store.spec.stamps import WriterOpening
from chunkflow.store.write.target import Target

ROOT = Path(__file__).parent.parent


def write_hdf5(path, arrays, **options):
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file.create_dataset(name, data=values, **options)
    return path


def add_unknown_filter(group, name, number=40_000):
    options = {"compression": number, "allow_unknown_filter": True}
    group.create_dataset(name, (2,), "i1", **options).id.write_direct_chunk((0,), b"??")


def flip(path, position):
    content = bytearray(path.read_bytes())
    content[position] ^= 4
    path.write_bytes(content)


def shard_files(store):
    files = (path for path in store.rglob("*") if path.is_file())
    return sorted(path for path in files if not path.name.startswith("zarr.json"))


def read_with_zarr(store, path):
    return np.asarray(zarr.open_array(store, path=path, mode="r")[...])


def read_with_tensorstore(store, path):
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(store / path)}}
    return tensorstore.open(spec).result().read().result()


def assert_same(found, expected):
    """The same shape, type (byte order aside) and bits."""
    found, expected = np.asarray(found), np.asarray(expected)
    assert found.shape == expected.shape
    if expected.dtype.hasobject:
        assert found.tolist() == expected.tolist()
        return
    native = expected.dtype.newbyteorder("=")
    assert found.dtype.newbyteorder("=") == native
    assert found.astype(native).tobytes() == expected.astype(native).tobytes()


def assert_rows(batch, data, rows):
    for name, values in data.items():
        assert_same(batch[name], values[rows])


def joined(batches):
    batches = list(batches)
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def ids(batches):
    return [batch["id"].tolist() for batch in batches]


def flat(lists):
    return [item for items in lists for item in items]


def needs(*packages):
    """Skip a test, or the module that calls this, unless some frameworks are installed."""
    if missing := sorted({package for package in packages if not find_spec(package)}):
        reason = f"needs {' and '.join(missing)}, which `make test-all` installs"
        pytest.skip(reason, allow_module_level=True)


def snapshot(folder):
    """Every file below a folder with its content, and every folder."""
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


def contents(store):
    """As `snapshot`, with a root whose keys may have another order."""
    return snapshot(store) | {"zarr.json": json.loads((store / "zarr.json").read_bytes())}


def smallest_budget(error):
    return re.search(r"smallest that works is ([\d.]+ \w+)\.", str(error.value))[1]


def run_python(*arguments, python=sys.executable, **options):
    command = [python, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=100, **options)


def run_command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, color=True)


def spelled(value):
    """Make what `load` gives comparable with ==."""
    if isinstance(value, dict):
        return {key: spelled(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        items = list(map(spelled, value.flat)) if value.dtype.hasobject else value.tobytes()
        return value.shape, value.dtype.kind, items
    return value.to_dict() if hasattr(value, "to_dict") else value


def record_of(store, path):
    return json.loads(zarr.open_array(store, path=path, mode="r").attrs[RECORD])


def stamp_alike(monkeypatch):
    """Have all conversions stamp as one, so that their files can be compared."""
    monkeypatch.setattr(Target, "opening", WriterOpening("store", "run"))


def forget_stamps(store):
    """Let zarr-python change the values of a store, which chunkflow would notice."""

    def forget(root):
        for key, document in root["consolidated_metadata"]["metadata"].items():
            if document["node_type"] == "array":
                record = json.loads(document["attributes"][RECORD])
                record.pop("stamps", None)
                document["attributes"][RECORD] = json.dumps(record)
            (store / key / "zarr.json").write_text(json.dumps(document))

    reseal(store, forget)


def reseal(store, change):
    """Change a store's root document, and give it the checksum that goes with that."""
    root = json.loads((store / "zarr.json").read_text())
    change(root)
    with suppress(KeyError, TypeError):
        root["attributes"][record_name(root)]["checksum"] = metadata_checksum(root)
    (store / "zarr.json").write_text(json.dumps(root))

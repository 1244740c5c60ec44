"""A small store of each kind, kept for each format: `python -m tests.formats.kinds` writes one.

An archive is written once, as its format is released, and never again.
"""

import datetime
import json
import shutil
import zipfile
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import h5py
import numpy as np
import pandas as pd

import chunkflow
from chunkflow.store.spec.format import FORMAT_VERSION

CONVERTED = {
    "plain": ("kinds.h5", {"chunks": 4, "shards": 8}),
    "packed": ("kinds.h5", {"pack": True}),
    "netcdf": ("weather.nc", {"compression": "zstd"}),
    "shuffled": ("part1.h5", {"shuffle": True, "seed": 7, "chunks": 4, "compression": "lz4"}),
    "joined": ("part*.h5", {"exclude": "text"}),
    "episodes": ("demos.h5", {"gather": "demo_*", "gather_as": "episodes"}),
    "rows": ("demos.h5", {"gather": "demo_*", "include": "*/goal"}),
    "numpy": ("arrays.npz", {}),
}
STORES = [*CONVERTED, "written", "saved"]
BATCH = {"id": [0, 1], "words": [[4, 7], []], "text": ["a", "é"]}
SAVED = {
    "none": None,
    "huge": 2**70,
    "when": datetime.datetime(2020, 2, 29, 12, tzinfo=datetime.UTC),
    (1, "key"): [1.5, (b"\xff", {3}), range(4)],
    "small": np.arange(6, dtype="i2").reshape(2, 3),
    "large": np.arange(40_000) // 1000,
    "frame": pd.DataFrame({"n": [1, 2], "kind": pd.Categorical(["a", "b"])}, index=["x", "y"]),
}


def archive(version):
    return Path(__file__).with_name(f"format-{version}.zip")


def unpack(version, folder):
    shutil.unpack_archive(archive(version), folder)
    return folder


def loader_of(store):
    return chunkflow.open_dataset(store).batches(3, shuffle=True, seed=5, shuffle_window=2)


def write_kinds(path):
    with h5py.File(path, "w", userblock_size=512, track_order=True) as file:
        file["numbers"], file["scalar"] = np.arange(40, dtype=">f4").reshape(20, 2), 2.5
        file["fixed"], file["text"], file["label"] = np.array([b"ab", b"c"]), ["é", ""], "one"
        file["bytes"] = np.array([b"caf\xe9"], h5py.string_dtype("ascii"))
        file["table"] = np.array([(1, (2.5, 3))], [("n", "i2"), ("pair", "f4", 2)])
        file["opaque"], file["null"] = np.array([b"\1\2"], "V2"), h5py.Empty("i4")
        file["enum"] = np.array([0, 1], h5py.enum_dtype({"no": 0, "yes": 1}, "u1"))
        file.create_dataset("ragged", (2,), h5py.vlen_dtype("i4"))[0] = [1, 2, 3]
        file.create_dataset("sparse", (100,), "i4", chunks=(4,), fillvalue=-1)[40:44] = 7
        file["type"], file["g/__odd\\name"] = np.dtype("i2"), [True]
        file["hard"], file["soft"] = file["numbers"], h5py.SoftLink("/g")
        file["references"] = np.array([file["g"].ref, h5py.Reference()], h5py.ref_dtype)
        file.attrs.update(title="kinds", nan=np.float32("nan"), labels=np.array([b"cat", b"dog"]))


def write_sources():
    import xarray

    write_kinds("kinds.h5")
    heat = xarray.DataArray([[1.5, np.nan]], {"time": [3], "y": [10.0, 20]}, attrs={"units": "K"})
    heat.to_dataset(name="heat").to_netcdf("weather.nc", engine="netcdf4", unlimited_dims="time")
    np.savez("arrays.npz", words=["é", "ab"], days=np.array([1, 2], "M8[D]"), long=np.ones(2, "g"))
    with h5py.File("demos.h5", "w") as demos:
        for number in (1, 2):
            demos[f"demo_{number}/obs"] = np.arange(2 + number)
            demos[f"demo_{number}/goal"] = number
            with h5py.File(f"part{number}.h5", "w") as file:
                file["id"], file["text"] = np.arange(20) + 20 * number, list("abcd" * 5)
                file.attrs["part"] = number


def write_stores():
    for name, (source, options) in CONVERTED.items():
        chunkflow.convert(source, f"{name}.zarr", **options)
    schema = {"id": "int64", "words": ("int32", (None,)), "text": str}
    for _ in range(2):
        with chunkflow.Writer("written.zarr", "append", schema=schema, chunks=3) as writer:
            writer.append(BATCH)
            writer.attrs["scale"] = np.float32(0.5)
    chunkflow.save(SAVED, "saved.zarr")
    for step in range(2):
        chunkflow.save({"step": step}, "saved.zarr", "best", "replace")
    batches = iter(loader := loader_of("shuffled.zarr"))
    next(batches), next(batches)
    state, rest = loader.state_dict(), [batch["id"].tolist() for batch in batches]
    Path("state.json").write_text(json.dumps({"state": state, "rest": rest}))


if __name__ == "__main__":
    with (
        zipfile.ZipFile(archive(FORMAT_VERSION), "x", zipfile.ZIP_DEFLATED) as kept,
        TemporaryDirectory() as folder,
        chdir(folder),
    ):
        write_sources()
        write_stores()
        for file in sorted(filter(Path.is_file, Path().rglob("*"))):
            kept.write(file)

"""What a message advises is tried: each row has a call that fails, and its remedies by their words.

A remedy has to give the column `x`, whatever way it goes. Those of DataFrames' columns, of joins
and of remote storage are tried beside their own tests.
"""

import ast
import datetime as dt
import re
import shutil
import tempfile
from contextlib import ExitStack
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import h5py
import numpy as np
import pandas as pd
import pytest
import zarr
from dateutil import tz
from numpy.lib.recfunctions import repack_fields

import chunkflow
from chunkflow import (
    ChunkflowError,
    Writer,
    convert,
    export,
    load,
    open_dataset,
    open_mapping,
    save,
    verify,
)
from tests.helpers import joined, needs, read_with_zarr, run_command, write_hdf5

X = np.arange(100, 112)
DATA = {"x": X, "label": np.arange(12) // 4}


class Scene:
    """Files to fail on, each made when it is first asked for."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.patch, self.held = folder, monkeypatch, ExitStack()
        self.new, self.out = folder / "new.zarr", folder / "out.h5"
        self.message = ""

    def h5(self, name="in", **arrays):
        path = self.folder / f"{name}.h5"
        return path if path.exists() else write_hdf5(path, arrays or DATA)

    def store(self, name="in", source=None, **options):
        path = self.folder / f"{name}.zarr"
        return path if path.exists() else convert(source or self.h5(), path, **options).target

    def foreign(self):
        zarr.open_group(path := self.folder / "foreign.zarr", mode="w").create_array("x", data=X)
        return path

    def ds(self, **options):
        return open_dataset(self.h5(), **options)

    def converted(self, source, **options):
        return read_with_zarr(convert(source, self.new, **options).target, "x")

    def exported(self, store, **options):
        with h5py.File(export(store, self.out, **options).target) as file:
            return file["x"][...]

    def written(self, batch, target=None, mode="create", **options):
        with Writer(target or self.new, mode, **options) as writer:
            writer.append(batch)
        return load(target or self.new, "x")

    def saved(self, value, *arguments, **options):
        return load(self.new, save(value, self.new, *arguments, **options))

    def said(self, pattern):
        return re.search(pattern, self.message)[1]


def x_of(batches):
    return joined(batches)["x"]


def command(*arguments):
    if (result := run_command(*arguments)).exit_code:
        raise ChunkflowError(" ".join(result.stderr.split()))
    return result.stdout


def resumed(loader, state):
    loader.load_state_dict(state)
    return x_of(loader)


def at_epoch(loader, epoch):
    loader.set_epoch(epoch)
    return x_of(loader)


def state_of(loader):
    next(iter(loader))
    return loader.state_dict()


def by_columns(ds, **options):
    batch = joined(ds.batches(5, row_index="n", **options))
    return batch["x"][np.argsort(batch["n"])]


def unshuffled(at, store):
    assert read_with_zarr(store, "x").tolist() != X.tolist()
    return at.exported(store, overwrite=True)


def full_folder(at):
    (at.folder / "full" / "other").mkdir(parents=True)
    return at.folder / "full"


def halves(at):
    return [at.h5("a", **{"demo_0/x": X[:6]}), at.h5("b", **{"demo_0/x": X[6:]})]


def demos(at):
    return at.h5("demos", **{"data/demo_0/x": X[:6], "data/demo_1/x": X[6:]})


def uneven(at):
    return at.store("uneven", at.h5("uneven", x=X[:6], other=np.arange(2)))


def begun(at):
    if not at.new.exists():
        at.written({"x": X[:6], "y": X[:6]})
    return at.new


def episodes(at):
    source = at.h5("first", **{"demo_0/x": X[:2], "demo_1/x": X[2:6]})
    return at.store("episodes", source, gather="demo_*", gather_as="episodes")


def closed_writer(at):
    with Writer(at.new) as writer:
        writer.append({"x": X[:6]})
    return writer


def copied(at, *array):
    with Writer(at.new, overwrite=True) as writer:
        writer.copy(at.h5(), *array)
    return read_with_zarr(at.new, "x")


def replaced_under(at, path, replace):
    ds = open_dataset(path)
    replace()
    ds.take([0])


def rewrite(at):
    with at.h5().open("ab") as file:
        file.write(b"\0")


def with_loop(at):
    with h5py.File(path := at.h5("loop"), "a") as file:
        file["g/loop"] = h5py.SoftLink("/g")
    return path


def endless(at):
    with h5py.File(path := at.folder / "endless.h5", "w") as file:
        file.create_dataset("x", (2**48,), int, chunks=(2**16,))[:12] = X
    return path


def with_two_roots(at):
    if not at.new.exists():
        save(SimpleNamespace(x=X), at.new, "best")
        save(1, at.new, "step")
    return at.new


def zipped(at):
    path = shutil.make_archive(at.folder / "in", "zip", at.store())
    return at.held.enter_context(zarr.storage.ZipStore(path, mode="r"))


def without_room(at):
    """Verifying a shuffled store puts its rows back in a temporary folder."""
    at.patch.setattr(tempfile, "tempdir", str(at.folder / "gone"))
    verify(at.store(shuffle=True), at.h5())


def with_tmpdir(at):
    at.patch.setenv("TMPDIR", str(at.folder))
    at.patch.setattr(tempfile, "tempdir", None)  # as in a new process
    return verify(at.store(), at.h5()) and X


def wide(at):
    """6 MiB in one chunk, whose first column is `x`."""
    values = np.zeros((12, 2**16), int) + X[:, None]
    path = at.folder / "wide.h5"
    return (
        path
        if path.exists()
        else write_hdf5(path, {"x": values}, chunks=values.shape, compression="gzip")
    )


def wide_x(at, budget, source=None, **options):
    ds = open_dataset(source or wide(at), memory_budget=budget)
    return np.sort([batch["x"][0, 0] for batch in ds.batches(1, **options)])


def narrow(at):
    return at.store("narrow", wide(at), chunks=1)


def beside_another(at, budget="10MiB", window=12, *, closes=False):
    ds = open_dataset(narrow(at), memory_budget=budget)
    next(first := iter(ds.batches(1, True, shuffle_window=window)))
    at.held.callback(first.close)
    if closes:
        first.close()
    return np.sort([batch["x"][0, 0] for batch in ds.batches(1, True, shuffle_window=window)])


def smallest(at):
    return at.said(r"smallest that works is ([\d.]+ \w+)")


def with_bad_rank(at, **options):
    at.patch.setenv("RANK", "2")
    at.patch.setenv("WORLD_SIZE", "2")
    return x_of(at.ds().batches(5, **options))


def nearly_done(at, **options):
    loader = at.ds().batches(1, rank=0, world_size=4, **options)
    loader.load_state_dict(state_of(at.ds().batches(9)))
    return loader


RECORDS = np.rec.fromarrays([X, X], names="x,y").view(np.ndarray)[["y", "x"]]
WITH_MISSING = np.array(list(map(str, X)), np.dtypes.StringDType(na_object=None))
ODD_DAYS = pd.date_range("2020", periods=12, freq=pd.DateOffset(days=2))

CONVERTING = {
    "a seed without a shuffle": (
        lambda at: at.converted(at.h5(), seed=1),
        {
            "shuffle=True": lambda at: unshuffled(at, at.store(seed=1, shuffle=True)),
            "--shuffle": lambda at: (
                command("convert", at.h5(), at.new, "--seed", 1, "--shuffle")
                and unshuffled(at, at.new)
            ),
        },
    ),
    "a store is there": (
        lambda at: convert(at.h5(), at.foreign()),
        {
            "overwrite=True": lambda at: load(
                convert(at.h5(), at.foreign(), overwrite=True).target, "x"
            ),
            "--overwrite": lambda at: load(
                command("convert", at.h5(), path := at.foreign(), "--overwrite") and path, "x"
            ),
        },
    ),
    "a folder is there": (
        lambda at: convert(at.h5(), full_folder(at)),
        {
            "a new path, such as": lambda at: load(
                convert(at.h5(), at.said(r"such as (.+)\.$")).target, "x"
            ),
        },
    ),
    "a file is there": (
        lambda at: [at.exported(at.store()) for _ in range(2)],
        {
            "overwrite=True": lambda at: at.exported(at.store(), overwrite=True),
            "--overwrite": lambda at: (
                command("export", at.store(), at.out, "--overwrite") and load(at.out, "x")
            ),
        },
    ),
    "a target named like HDF5": (
        lambda at: command("convert", at.store(), at.out),
        {
            "`chunkflow export`": lambda at: (
                command("export", at.store(), at.out) and load(at.out, "x")
            ),
        },
    ),
    "shards of part chunks": (
        lambda at: at.converted(at.h5(), chunks=4, shards=6),
        {
            "Try shards of": lambda at: at.converted(
                at.h5(), chunks=4, shards=ast.literal_eval(at.said(r"Try shards of (.+)\."))
            ),
        },
    ),
    "chunks of other axes": (
        lambda at: at.converted(at.h5(x=X, y=np.eye(12)), chunks=(2, 2)),
        {
            "only a number of rows": lambda at: at.converted(at.h5(), chunks=2),
            "name the arrays": lambda at: at.converted(
                at.h5(), chunks={"y": (2, 2)}, overwrite=True
            ),
        },
    ),
    "nothing to gather": (
        lambda at: at.converted(demos(at), gather_as="episodes"),
        {
            "gather='data/demo_*'": lambda at: load(
                at.store("demos", demos(at), gather_as="episodes", gather="data/demo_*"), "data/x"
            ),
        },
    ),
    "two sources to gather": (
        lambda at: at.converted(halves(at), gather="demo_*"),
        {
            "open the stores as a list": lambda at: x_of(
                open_dataset(
                    [
                        at.store(f"part{n}", source, gather="demo_*")
                        for n, source in enumerate(halves(at))
                    ]
                ).batches(5)
            ).ravel(),
        },
    ),
    "a foreign store to verify": (
        lambda at: verify(at.foreign()),
        {
            "Name its source": lambda at: verify(at.foreign(), at.h5("x", x=X)) and X,
        },
    ),
    "no room for scratch": (without_room, {"Set TMPDIR": with_tmpdir}),
    "a zip to write": (
        lambda at: convert(at.h5(), zarr.storage.ZipStore(at.folder / "a.zip", mode="w")),
        {
            "mode='r'": lambda at: load(zipped(at), "x"),
        },
    ),
}
LOADING = {
    "a loop over a dataset": (
        lambda at: list(at.ds()),
        {
            ".batches()": lambda at: x_of(at.ds().batches(5)),
            ".partitions()": lambda at: x_of(part.load() for part in at.ds().partitions()),
            ".columns": lambda at: at.ds()[max(at.ds().columns)].compute(),
        },
    ),
    "rows as an index": (
        lambda at: at.ds()[:],
        {
            ".take()": lambda at: at.ds().take(slice(None))["x"],
            ".subset()": lambda at: at.ds().subset(slice(None))["x"].compute(),
            "columns=": lambda at: x_of(at.ds(columns=["x", "label"]).batches(5)),
        },
    ),
    "one chunk to split": (
        lambda at: open_dataset(at.store()).split([0.5, 0.5], "chunk"),
        {
            "by='row'": lambda at: np.sort(
                x_of(
                    part.take(slice(None))
                    for part in open_dataset(at.store()).split([0.5, 0.5], by="row")
                )
            ),
        },
    ),
    "groups and chunks to split": (
        lambda at: at.ds().split([1], "chunk", group="label"),
        {
            "Leave out by=": lambda at: at.ds().split([1], group="label")[0]["x"].compute(),
        },
    ),
    "sequences of a shuffled store": (
        lambda at: open_dataset(at.store(shuffle=True)).sequences(12),
        {
            "without shuffle": lambda at: (
                open_dataset(at.store("plain")).sequences(12).take([0])["x"][0]
            ),
        },
    ),
    "a label within a sequence": (
        lambda at: at.ds().sequences(4).split([1], group="label"),
        {
            "group='label'": lambda at: (
                at.ds()
                .sequences(4, group="label")
                .split([1], group="label")[0]
                .take(slice(None))["x"]
                .ravel()
            ),
            "a value for each sequence": lambda at: (
                at.ds().sequences(4).split([1], group=range(9))[0].take([0, 4, 8])["x"].ravel()
            ),
        },
    ),
    "a window without a shuffle": (
        lambda at: at.ds().batches(5, shuffle_window=1),
        {
            "shuffle=True": lambda at: by_columns(at.ds(), shuffle_window=1, shuffle=True),
        },
    ),
    "text as numbers": (
        lambda at: open_dataset(at.h5(x=X.astype("S"))).batches(5, dtypes={"x": int}),
        {
            "a transform": lambda at: x_of(
                at.ds().batches(5, transform=lambda batch: {"x": batch["x"].astype(int)})
            ),
        },
    ),
    "fractions as integers": (
        lambda at: x_of(open_dataset(at.h5(x=X + 0.25)).batches(5, dtypes="i2")),
        {
            "a wider type": lambda at: x_of(at.ds().batches(5, dtypes="f4")) - 0.25,
            "round the values in a transform": lambda at: x_of(
                at.ds().batches(5, transform=lambda batch: {"x": batch["x"].round().astype("i2")})
            ),
        },
    ),
    "a rank that is none": (
        with_bad_rank,
        {
            "rank= and world_size=": lambda at: with_bad_rank(at, rank=0, world_size=1),
        },
    ),
    "a state that is none": (
        lambda at: resumed(at.ds().batches(5), {"epoch": 1}),
        {
            "state_dict()": lambda at: resumed(at.ds().batches(5), at.ds().batches(5).state_dict()),
        },
    ),
    "a state of other data": (
        lambda at: resumed(at.ds().batches(5), state_of(at.ds().subset([1, 2]).batches(1))),
        {
            "set_epoch": lambda at: at_epoch(at.ds().batches(5), 3),
        },
    ),
    "a state of another order": (
        lambda at: resumed(at.ds().batches(5, True), state_of(at.ds().batches(5))),
        {
            "shuffle=False": lambda at: [
                *X[:5],
                *resumed(at.ds().batches(5, shuffle=False), state_of(at.ds().batches(5))),
            ],
        },
    ),
    "too few rows left": (
        lambda at: list(nearly_done(at)),
        {
            "drop_last=True": lambda at: list(nearly_done(at, drop_last=True)) == [] and X,
            "set_epoch(1)": lambda at: len(at_epoch(nearly_done(at), 1)) == 3 and X,
        },
    ),
    "a changed file": (
        lambda at: replaced_under(at, at.h5(), lambda: rewrite(at)),
        {
            "Open it again": lambda at: x_of(at.ds().batches(5)),
        },
    ),
    "a replaced store": (
        lambda at: replaced_under(
            at, at.store(), lambda: convert(at.h5(), at.store(), overwrite=True)
        ),
        {
            "Open it again": lambda at: x_of(open_dataset(at.store()).batches(5)),
        },
    ),
}
BUDGETS = {
    "a large chunk": (
        lambda at: wide_x(at, "8MiB"),
        {
            "smallest that works": lambda at: wide_x(at, smallest(at)),
            "convert the data": lambda at: wide_x(at, "8MiB", at.store("converted", wide(at))),
        },
    ),
    "a large window": (
        lambda at: wide_x(at, "5MiB", narrow(at), shuffle=True, shuffle_window=12),
        {
            "smallest that works": lambda at: wide_x(
                at, smallest(at), narrow(at), shuffle=True, shuffle_window=12
            ),
            "smaller shuffle_window": lambda at: wide_x(
                at, "5MiB", narrow(at), shuffle=True, shuffle_window=2
            ),
        },
    ),
    "another loader": (
        beside_another,
        {
            "close their iterators": lambda at: beside_another(at, closes=True),
            "smaller shuffle_window": lambda at: beside_another(at, window=1),
            "raise the budget": lambda at: beside_another(at, at.said(r"budget to (.+) or more")),
        },
    ),
    "large chunks to write": (
        lambda at: at.written({"x": X}, chunks=2**20, memory_budget="2MiB"),
        {
            "smallest that works": lambda at: at.written(
                {"x": X}, chunks=2**20, memory_budget=smallest(at), overwrite=True
            ),
            "smaller chunks and shards": lambda at: at.written(
                {"x": X}, chunks=4, shards=8, memory_budget="2MiB", overwrite=True
            ),
        },
    ),
}
WRITING = {
    "a foreign store to add to": (
        lambda at: Writer(at.foreign(), "append"),
        {
            "Convert it first": lambda at: at.written(
                {"x": X}, at.store("own", at.foreign()), "append"
            )[12:],
        },
    ),
    "a closed writer": (
        lambda at: closed_writer(at).append({"x": X[6:]}),
        {
            "mode='append'": lambda at: at.written({"x": X[6:]}, mode="append"),
        },
    ),
    "a schema that lacks a column": (
        lambda at: Writer(begun(at), "append", schema={"x": int}),
        {
            "Declare them": lambda at: at.written(
                {"x": X[6:], "y": X[6:]}, mode="append", schema={"x": int, "y": int}
            ),
        },
    ),
    "a schema of another type": (
        lambda at: Writer(begun(at), "append", schema={"x": "f4", "y": int}),
        {
            "or no schema": lambda at: at.written({"x": X[6:], "y": X[6:]}, mode="append"),
        },
    ),
    "arrays of two lengths": (
        lambda at: Writer(uneven(at), "append"),
        {
            "schema=": lambda at: at.written({"x": X[6:]}, uneven(at), "append", schema={"x": int}),
        },
    ),
    "rows without their episode": (
        lambda at: Writer(episodes(at), "append", schema={"x": int}),
        {
            "Add that to the schema": lambda at: at.written(
                {"x": X[6:], (name := at.said(r"their (\S+) too")): [2] * 6},
                episodes(at),
                "append",
                schema={"x": int, name: load(episodes(at), name).dtype},
            ),
        },
    ),
    "a type that is none": (
        lambda at: Writer(at.new, schema={"x": "Int64"}),
        {
            "'int64'": lambda at: at.written({"x": pd.array(X, "Int64")}, schema={"x": "int64"}),
            "('int32', (None,))": lambda at: at.written(
                {"x": [X]}, schema={"x": ("int32", (None,))}, overwrite=True
            )[0],
        },
    ),
    "a value that does not fit": (
        lambda at: at.written({"x": X}, schema={"x": bool}),
        {
            "another type in the schema": lambda at: at.written({"x": X}, schema={"x": "u1"}),
        },
    ),
    "several arrays to copy": (copied, {"Name the array": lambda at: copied(at, "x")}),
    "a set as an attribute": (
        lambda at: chunkflow.set_attrs(at.store(), {"x": set(X.tolist())}),
        {
            "chunkflow.save": lambda at: sorted(
                load(at.store(), save(set(X.tolist()), at.store(), "seen"))
            ),
        },
    ),
    "a root before the attributes": (
        lambda at: chunkflow.set_attrs(at.store(), "x", {"a": X}),
        {
            "Give the root after it": lambda at: (
                chunkflow.set_attrs(with_two_roots(at), {"a": X}, "best")
                or open_mapping(at.new, "best").attrs["a"]
            ),
        },
    ),
}
OBJECTS = {
    "a name that is taken": (
        lambda at: save(X, with_two_roots(at), "step"),
        {
            "if_exists='rename'": lambda at: at.saved(X, "step", if_exists="rename"),
            "'replace'": lambda at: at.saved(X, "step", if_exists="replace"),
        },
    ),
    "fields out of order": (
        lambda at: at.saved(RECORDS),
        {
            "repack_fields": lambda at: at.saved(repack_fields(RECORDS))["x"],
        },
    ),
    "text with missing values": (
        lambda at: at.saved(WITH_MISSING),
        {
            "an array of objects": lambda at: at.saved(WITH_MISSING.astype(object)).astype(int),
        },
    ),
    "a zone with no name": (
        lambda at: at.saved(dt.datetime(2020, 1, 1, tzinfo=tz.tzstr("CET-1CEST"))),
        {
            "zoneinfo": lambda at: (
                at.saved(dt.datetime(2020, 1, 1, tzinfo=ZoneInfo("CET"))).tzname() == "CET" and X
            ),
        },
    ),
    "a freq with no name": (
        lambda at: at.saved(pd.Series(X, ODD_DAYS)),
        {
            "set that to None": lambda at: at.saved(
                pd.Series(X, pd.DatetimeIndex(ODD_DAYS, freq=None))
            )[ODD_DAYS],
        },
    ),
    "roots for an object": (
        lambda at: load(with_two_roots(at), into=SimpleNamespace(x=0)),
        {
            "root=": lambda at: load(at.new, root="best", into=SimpleNamespace(x=0)).x,
            'root=""': lambda at: load(at.new, root="", into=SimpleNamespace(x=0)).best.x,
        },
    ),
    "an array for an object": (
        lambda at: load(at.h5(), "x", into=SimpleNamespace()),
        {
            "Leave out into=": lambda at: load(at.h5(), "x"),
        },
    ),
    "an object as a root": (
        lambda at: load(at.h5(), {}),
        {
            "into=": lambda at: load(at.h5(), into={})["x"],
        },
    ),
    "an array as a mapping": (
        lambda at: open_mapping(at.h5(), "x"),
        {
            "Use load": lambda at: load(at.h5(), "x"),
        },
    ),
    "a link to a group around it": (
        lambda at: load(with_loop(at)),
        {
            "root=": lambda at: load(at.h5("loop"), root="x"),
            "open_mapping": lambda at: open_mapping(at.h5("loop"))["x"],
        },
    ),
    "an array of petabytes": (
        lambda at: load(endless(at), "x"),
        {
            "open_dataset": lambda at: open_dataset(at.folder / "endless.h5").take(slice(12))["x"],
        },
    ),
}
CASES = CONVERTING | LOADING | BUDGETS | WRITING | OBJECTS


@pytest.fixture
def at(tmp_path, monkeypatch):
    with (scene := Scene(tmp_path, monkeypatch)).held:
        yield scene


def assert_remedies_work(at, fail, remedies):
    with pytest.raises((ChunkflowError, TypeError)) as error:
        fail(at)
    at.message = str(error.value)
    at.held.close()
    for words, remedy in remedies.items():
        assert words in at.message
        assert np.asarray(remedy(at)).tolist() == X.tolist(), words


@pytest.mark.parametrize("name", CASES)
def test_a_remedy_works(at, name):
    assert_remedies_work(at, *CASES[name])


@pytest.mark.extras
def test_the_remedies_for_pytorch_work(at):
    needs("torch")
    import torch
    from torch.utils.data import DataLoader

    def optimizer(rates):
        return torch.optim.SGD([{"params": [torch.ones(1)], "lr": rate} for rate in rates])

    def rates(at):
        save(optimizer(X.tolist()).state_dict(), at.new)
        return [group["lr"] for group in load(at.new, into=optimizer([1] * 12)).param_groups]

    def long_doubles(at, **options):
        ds = open_dataset(at.h5("long", x=X.astype(np.longdouble)))
        return x_of(ds.batches(5, **options).to_torch())

    for case in [
        (
            lambda at: at.ds()[0],
            {".to_torch()": lambda at: [at.ds().to_torch()[n]["x"] for n in range(12)]},
        ),
        (
            lambda at: list(DataLoader(at.ds().batches(5))),
            {
                ".to_torch()": lambda at: x_of(DataLoader(at.ds().batches(5).to_torch(), None)),
                ".to_dataloader()": lambda at: x_of(at.ds().batches(5).to_dataloader()),
            },
        ),
        (long_doubles, {"dtypes=": lambda at: long_doubles(at, dtypes="f8")}),
        (lambda at: at.saved(optimizer([1])), {"state_dict()": rates}),
    ]:
        assert_remedies_work(at, *case)

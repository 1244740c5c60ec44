"""What a release has stored opens in every later one, and its names stay."""

import inspect
import json
import re
from pathlib import Path

import click
import numpy as np
import pytest

import chunkflow
from chunkflow import ChunkflowError
from chunkflow.base import errors
from chunkflow.cli.main import main
from chunkflow.store.spec.format import FORMAT_VERSION, record_name
from tests.formats.kinds import BATCH, CONVERTED, SAVED, loader_of, unpack
from tests.helpers import ROOT, ids, needs, snapshot, spelled
from tests.oracle import contents


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def kept(request, tmp_path):
    return unpack(request.param, tmp_path)


@pytest.mark.parametrize("name", CONVERTED)
def test_a_converted_store_still_holds_its_source(kept, name):
    assert chunkflow.verify(kept / f"{name}.zarr", kept / CONVERTED[name][0]).problems == []


@pytest.mark.parametrize("name", ["plain", "packed", "netcdf", "shuffled"])
def test_it_is_exported_as_its_source(kept, name):
    exported = chunkflow.export(kept / f"{name}.zarr", kept / "back.h5").target
    assert contents(exported) == contents(kept / CONVERTED[name][0])


def test_joined_and_gathered_rows(kept):
    assert chunkflow.load(kept / "joined.zarr", "id").tolist() == list(range(20, 60))
    assert chunkflow.load(kept / "rows.zarr", "goal").tolist() == [1, 2]
    sequences = chunkflow.open_dataset(kept / "episodes.zarr", columns="obs").sequences(3)
    assert sequences.take(slice(None))["obs"].tolist() == [[0, 1, 2], [0, 1, 2], [1, 2, 3]]


def test_a_written_store_takes_more_rows(kept):
    with chunkflow.Writer(kept / "written.zarr", "append") as writer:
        writer.append(BATCH)
    ds = chunkflow.open_dataset(kept / "written.zarr")
    assert spelled(ds.attrs) == spelled({"scale": np.float32(0.5)})
    for name, values in ds.take(slice(None)).items():
        assert [np.asarray(item).tolist() for item in values] == BATCH[name] * 3


def test_saved_objects(kept):
    found = chunkflow.load(kept / "saved.zarr")
    assert spelled(found) == spelled(SAVED)
    # pandas 2 has another default type for text.
    assert found["frame"].to_dict() == SAVED["frame"].to_dict()
    assert [dtype.name for dtype in found["frame"].dtypes] == ["int64", "category"]
    assert chunkflow.open_mapping(kept / "saved.zarr", "best")["step"] == 1


def test_a_loader_goes_on_from_its_state(kept):
    record, loader = (
        json.loads((kept / "state.json").read_text()),
        loader_of(kept / "shuffled.zarr"),
    )
    loader.load_state_dict(record["state"])
    assert ids(loader) == record["rest"]
    with pytest.raises(ChunkflowError, match="Upgrade chunkflow"):
        loader.load_state_dict(record["state"] | {"chunkflow": 99})


@pytest.mark.parametrize(
    "use",
    [
        chunkflow.open_dataset,
        lambda store: chunkflow.open_dataset(store / "id"),
        chunkflow.open_datatree,
        chunkflow.load,
        lambda store: chunkflow.convert(store, store.with_name("copy.zarr")),
        lambda store: chunkflow.export(store, store.with_name("copy.h5")),
        lambda store: chunkflow.Writer(store, "append"),
        lambda store: chunkflow.save(1, store),
        lambda store: chunkflow.set_attrs(store, {"a": 1}),
    ],
)
@pytest.mark.parametrize("lost", ["", "finished"])
def test_a_later_format_is_refused_and_left_alone(kept, use, lost):
    root = json.loads((file := kept / "written.zarr/zarr.json").read_text())
    root["attributes"][record_name(root)]["version"] = FORMAT_VERSION + 1
    root["attributes"][record_name(root)].pop(lost, None)
    file.write_text(json.dumps(root))
    before = snapshot(kept)
    with pytest.raises(ChunkflowError, match=f"format {FORMAT_VERSION + 1}.*Upgrade chunkflow"):
        use(file.parent)
    assert snapshot(kept) == before


def signature(name, function):
    own = inspect.signature(function)
    parameters = [
        p.replace(annotation=p.empty) for p in own.parameters.values() if p.name != "self"
    ]
    return f"{name}{inspect.Signature(parameters)}"


PROTOCOLS = {"__contains__", "__enter__", "__getitem__", "__getitems__", "__iter__", "__len__"}


def members(value):
    """Yield what the classes of chunkflow give an object."""
    own = [kind for kind in type(value).__mro__ if kind.__module__.startswith("chunkflow")]
    is_ours = not hasattr(value, "collate_fn")  # a DataLoader's attributes are PyTorch's
    for name in sorted({name for holder in (*[value] * is_ours, *own) for name in vars(holder)}):
        if name in PROTOCOLS or not name.startswith("_"):
            member, label = getattr(type(value), name, None), f"{type(value).__name__}.{name}"
            yield signature(label, member) if inspect.isroutine(member) else label


# The other classes are for annotations and `except`, and their constructors are private.
MADE_BY_USERS = {"MemoryBudget", "Writer"}


def public_names(store, folder):
    for name in chunkflow.__all__:
        value = getattr(chunkflow, name)
        is_called = inspect.isfunction(value) or name in MADE_BY_USERS
        yield signature(name, value) if is_called else name
    ds, report = chunkflow.open_dataset(store), chunkflow.convert(store, folder / "a", dry_run=True)
    loader, parts = ds.batches(1), ds.partitions()
    values = [ds, ds.stats, loader, loader.explain(), parts, parts[0], chunkflow.MemoryBudget()]
    values += [report, report.arrays["x"], chunkflow.verify(store), chunkflow.open_mapping(store)]
    values += [chunkflow.export(store, folder / "b"), chunkflow.save(1, folder / "c")]
    with chunkflow.Writer(folder / "d") as writer:
        yield from (line for value in (*values, writer) for line in members(value))
    for name, command in main.commands.items():
        for parameter in command.params:
            is_option = isinstance(parameter, click.Option)
            spellings = (*parameter.opts, *parameter.secondary_opts)
            yield from (f"chunkflow {name} {s if is_option else s.upper()}" for s in spellings)


PINNED = Path(__file__).with_name("public_names.txt").read_text().splitlines()


def test_the_public_names_are_those_that_are_pinned(store, tmp_path):
    """A line may gain a keyword, and the file may gain lines. Nothing else may change."""
    assert list(public_names(store, tmp_path)) == [p for p in PINNED if not p.startswith("Torch")]


@pytest.mark.extras
def test_so_are_those_for_pytorch(ds):
    needs("torch")
    found = [*members(ds.batches(1).to_torch()), *members(ds.to_torch())]
    found += members(ds.batches(1).to_dataloader())
    assert found == [line for line in PINNED if line.startswith("Torch")]


def test_every_kind_of_error_can_be_imported():
    kinds = {name for name in vars(errors) if name.endswith(("Error", "Warning"))}
    assert kinds == {name for name in chunkflow.__all__ if name.endswith(("Error", "Warning"))}


def test_what_the_functions_give_has_the_public_types(store, ds):
    assert isinstance(ds, chunkflow.Dataset)
    assert isinstance(ds.batches(1), chunkflow.Loader)
    assert isinstance(ds.partitions()[0], chunkflow.Partition)
    assert isinstance(chunkflow.verify(store), chunkflow.VerificationReport)


def test_the_manual_has_every_public_name():
    words = {
        page: set(re.findall(r"[\w-]+", (ROOT / "docs" / f"{page}.md").read_text()))
        for page in ("api", "command-line")
    }
    for line in PINNED:
        is_command = line.startswith("chunkflow ")
        name = line.split()[-1] if is_command else line.partition("(")[0].rpartition(".")[2]
        assert name in words["command-line" if is_command else "api"] | PROTOCOLS | {"SOURCES"}

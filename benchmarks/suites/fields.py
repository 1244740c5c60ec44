"""Volumes, cells and weather."""

import shutil
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from benchmarks import fields
from benchmarks.cases import RACE, Case
from benchmarks.processes import in_new_process
from benchmarks.tables import heading, row


def volume(cases: list[Case]) -> None:
    folder = _race("volume", cases[0], "patches", "Volumes in a batch")
    heading("A tiled epoch of", "Decodes of a chunk")
    layouts = {"The source": ".h5", "Chunks of 32": ".zarr", "Chunks of 64": ".whole.zarr"}
    for title, suffix in layouts.items():
        row(title, f"{in_new_process(fields.module('volume').tiled_decodes, folder, suffix):.2f}")


def cells(cases: list[Case]) -> None:
    _race("cells", cases[0], "cells", "Entropy of a batch's labels, bits")


def weather(cases: list[Case]) -> None:
    _race("weather", cases[0], "patches", "Months in a batch")


def folder_of(field: str, case: Case) -> Path:
    if not (folder := case.folder / f"{field}-{case.scale:g}").exists():
        shutil.rmtree(partial_folder := folder.with_name("partial"), ignore_errors=True)
        partial_folder.mkdir()
        in_new_process(fields.write, field, partial_folder, case.scale)
        partial_folder.rename(folder)
    return folder


def _race(field: str, case: Case, samples: str, mixing: str) -> Path:
    folder, own = folder_of(field, case), fields.module(field)
    names = [name for name in own.CONTENDERS if find_spec(own.NEEDS.get(name, "chunkflow"))]
    said = {name: in_new_process(fields.check, field, name, folder) for name in names}
    count = own.count(folder)
    heading(*(column.replace("GB/s", f"Thousand {samples} a second") for column in RACE), mixing)

    def run(ending: str, name: str) -> fields.Trial:
        return in_new_process(fields.time_samples, field, name + ending, folder, count)

    for ending in dict.fromkeys(", dense" * name.endswith(", dense") for name in names):
        alike = [n.removesuffix(", dense") for n in names if n.endswith(", dense") == bool(ending)]
        notes = {name: said[name + ending] for name in alike}
        case.race(alike, partial(run, ending), count / 1000, field + ending, notes)
    return folder

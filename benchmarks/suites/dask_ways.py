"""Dask's arrays and xarray, from a store and into one."""

from functools import partial

import numpy as np

from benchmarks import with_dask
from benchmarks.cases import RACE, Case
from benchmarks.processes import in_new_process
from benchmarks.suites.fields import folder_of
from benchmarks.tables import heading, row
from benchmarks.workloads import opened

_BOX_RACE = [column.replace("GB/s", "Thousand a second") for column in RACE]


def reductions(cases: list[Case]) -> None:
    heading(*RACE)
    names = [with_dask.widest(case.store) for case in cases]
    for case, name in zip(cases, names, strict=True):
        with opened(case.source) as columns:
            values = np.asarray(columns[name])
        trial = partial(_reduction, case, name, values.max())
        case.race(with_dask.VIEWS, trial, values.nbytes / 1e9)
    heading("Workload", "First run, s", "Second run, s", "Bytes that it reads")
    for case, name in zip(cases, names, strict=True):
        *seconds, nbytes = in_new_process(with_dask.second_reduction, case.store, name)
        row(case.name, *(f"{own:.2f}" for own in seconds), nbytes)


def _reduction(case: Case, name: str, expected: object, contender: str) -> with_dask.Trial:
    return in_new_process(with_dask.time_reduction, contender, case.store, name, expected)


def slices(cases: list[Case]) -> None:
    heading(*_BOX_RACE)
    folder, amount = folder_of("volume", cases[0]), with_dask.BOXES / 1000
    cases[0].race(
        with_dask.BOX_READERS,
        lambda contender: in_new_process(with_dask.time_boxes, contender, folder),
        amount,
        "volume",
    )
    for case in (case for case in cases if case.name == "reviews"):
        inputs = case.store, case.source, with_dask.widest(case.store)
        case.race(
            ["chunkflow", "`take`", "h5py, from the source"],
            lambda contender, inputs=inputs: in_new_process(
                with_dask.time_slices, contender, *inputs
            ),
            amount,
        )


def computed(cases: list[Case]) -> None:
    heading(*RACE)
    for case in cases:
        with opened(case.source) as columns:
            nbytes = columns[name := with_dask.widest(case.store)].nbytes
        inputs = case.store, name, case.folder / "computed.zarr"
        case.race(
            with_dask.WRITERS,
            lambda contender, inputs=inputs: in_new_process(
                with_dask.time_write, contender, *inputs
            ),
            nbytes / 1e9,
        )


def appends(cases: list[Case]) -> None:
    heading("Shards in the store", "Appending 8 MiB, s")
    for shards in (10, 100, 1000, 10_000):
        row(
            f"{shards:,}",
            f"{in_new_process(with_dask.time_appends, cases[0].folder, shards).seconds:.3f}",
        )

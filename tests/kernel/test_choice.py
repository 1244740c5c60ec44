"""Which kernel is in use, and what `explain` and `chunkflow bench` say of it."""

import os
import sys

from chunkflow import kernel
from tests.helpers import run_command, run_python
from tests.kernel.kernels import needs_compiled

EXPLAIN = "import chunkflow; print(chunkflow.open_dataset(sys.argv[1]).batches(8).explain())"


def last_line(store, before="", choice=""):
    script = f"import sys\n{before}\n{EXPLAIN}"
    result = run_python("-c", script, store, env=os.environ | {"CHUNKFLOW_KERNEL": choice})
    assert result.stderr == ""
    return result.stdout.splitlines()[-1]


@needs_compiled
def test_explain_and_bench_name_the_compiled_kernel(ds, store):
    assert repr(ds.batches(8).explain()).endswith("\nThe kernel is compiled.")
    assert "\nThe kernel is compiled.\n" in run_command("bench", store, "--epochs", 2).stdout


@needs_compiled
def test_the_twin_can_be_chosen(store):
    assert last_line(store, choice="NumPy") == (
        "The kernel is in NumPy. For the faster, compiled one, unset CHUNKFLOW_KERNEL."
    )


def test_an_installation_without_a_compiler_is_told_what_it_lacks(store):
    line = last_line(store, before="sys.modules['chunkflow.kernel._compiled'] = None")
    assert line.startswith("The kernel is in NumPy.")
    assert "with a C compiler" in line


@needs_compiled
def test_so_is_one_whose_libraries_hide_their_functions(ds, monkeypatch, request):
    monkeypatch.setitem(sys.modules, "google_crc32c._crc32c", None)
    kernel.takes_chunks.cache_clear()
    request.addfinalizer(kernel.takes_chunks.cache_clear)
    assert "is compiled, but cannot call" in repr(ds.batches(8).explain())

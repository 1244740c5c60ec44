"""Every public callable describes its parameters and result, and has an example that runs."""

import doctest
import inspect
import re
from functools import reduce
from pkgutil import resolve_name
from typing import NoReturn, get_type_hints

import pytest

import chunkflow
from tests.helpers import ROOT, needs, run_python

pytestmark = pytest.mark.extras

PINNED = (ROOT / "tests/public_names.txt").read_text().splitlines()
CALLABLES = [line.partition("(")[0] for line in PINNED if "(" in line]
FOR_TENSORFLOW = "Loader.to_tensorflow"
# The classes that users are given, and that `chunkflow` does not export.
HOMES = {
    "Partitions": "chunkflow.dataset.partitions",
    "Records": "chunkflow.objects.mapping",
    "TorchBatches": "chunkflow.frameworks.pytorch",
    "TorchLoader": "chunkflow.frameworks.torch_loader",
    "TorchRows": "chunkflow.frameworks.pytorch",
}


def find(name):
    first, *rest = name.split(".")
    needs(*["torch"] * first.startswith("Torch"))
    return reduce(getattr, rest, resolve_name(f"{HOMES.get(first, 'chunkflow')}:{first}"))


def sections(value):
    """Return the parts of an object's own docstring by their titles. The summary has none."""
    summary, *rest = re.split(r"\n\n(\w+)\n-{3,}\n", inspect.cleandoc(value.__doc__ or ""))
    return {"": summary, **dict(zip(rest[::2], rest[1::2], strict=True))}


@pytest.mark.parametrize("name", CALLABLES)
def test_a_callable_is_described(name):
    found, signature = sections(value := find(name)), inspect.signature(value)
    assert found[""]
    assert ">>> " in found.get("Examples", "")
    entries = re.findall(r"^(\S.*)\n    \S", found.get("Parameters", ""), re.M)
    described = [parameter for entry in entries for parameter in entry.split(", ")]
    assert sorted(described) == sorted(signature.parameters.keys() - {"self"})
    # An operator's summary says what it gives.
    if signature.return_annotation not in (None, NoReturn) and not name.endswith("__"):
        assert "Returns" in found
    for error in re.findall(r"^\S+", found.get("Raises", ""), re.M):
        assert error in [*chunkflow.__all__, "TypeError"]


@pytest.mark.parametrize("name", CALLABLES)
def test_the_annotations_of_a_callable_can_be_evaluated(name):
    needs(*["torch"] * name.endswith(("to_torch", "to_dataloader")))
    value = find(name)
    hints = get_type_hints(value.__init__ if inspect.isclass(value) else value)
    assert "ForwardRef" not in repr(hints)


@pytest.mark.parametrize("name", chunkflow.__all__)
def test_an_exported_name_and_its_properties_are_described(name):
    value = find(name)
    assert value.__doc__
    assert not value.__doc__.startswith(f"{name}(")  # as `dataclass` would have it
    properties = {key: own for key, own in vars(value).items() if isinstance(own, property)}
    assert [key for key, own in properties.items() if key[0] != "_" and not own.__doc__] == []


def example_of(name):
    return "\n".join(sections(value)["Examples"] for value in (chunkflow, find(name)))


@pytest.mark.parametrize("name", [name for name in CALLABLES if name != FOR_TENSORFLOW])
def test_an_example_runs(name, tmp_path, monkeypatch):
    needs(*["torch"] * name.endswith(("to_torch", "to_dataloader")))
    monkeypatch.chdir(tmp_path)
    example, report = doctest.DocTestParser().get_doctest(example_of(name), {}, name, None, 0), []
    failed, _ = doctest.DocTestRunner(verbose=False).run(example, out=report.append)
    assert not failed, "".join(report)


def test_so_does_that_for_tensorflow(tmp_path):
    """In a process of its own, as other tests fork this one."""
    needs("tensorflow")
    (tmp_path / "example.txt").write_text(example_of(FOR_TENSORFLOW))
    result = run_python("-m", "doctest", "example.txt", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (0, ""), result.stderr

"""Convert HDF5 to Zarr, and train from it inside a memory budget."""

from importlib import import_module
from typing import TYPE_CHECKING

from chunkflow.base.errors import ChunkflowError, ChunkflowWarning

if TYPE_CHECKING:
    from chunkflow.conversion.convert import convert
    from chunkflow.conversion.export import export
    from chunkflow.dataset.opening import open_dataset, open_datatree
    from chunkflow.memory.budget import MemoryBudget
    from chunkflow.objects.loading import load
    from chunkflow.objects.mapping import open_mapping
    from chunkflow.objects.saving import save
    from chunkflow.verification.verify import verify
    from chunkflow.writing.attributes import set_attrs
    from chunkflow.writing.writer import Writer

__all__ = [
    "ChunkflowError",
    "ChunkflowWarning",
    "MemoryBudget",
    "Writer",
    "convert",
    "export",
    "load",
    "open_dataset",
    "open_datatree",
    "open_mapping",
    "save",
    "set_attrs",
    "verify",
]
__version__ = "0.1.0"

# Imported on first use, so that `import chunkflow` and `chunkflow --help` wait for no library.
_HOMES = {
    "MemoryBudget": "chunkflow.memory.budget",
    "convert": "chunkflow.conversion.convert",
    "export": "chunkflow.conversion.export",
    "open_dataset": "chunkflow.dataset.opening",
    "open_datatree": "chunkflow.dataset.opening",
    "verify": "chunkflow.verification.verify",
    "Writer": "chunkflow.writing.writer",
    "load": "chunkflow.objects.loading",
    "open_mapping": "chunkflow.objects.mapping",
    "save": "chunkflow.objects.saving",
    "set_attrs": "chunkflow.writing.attributes",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'chunkflow' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return list(__all__)

"""Convert HDF5 to Zarr, and train from it inside a memory budget.

Examples
--------
The examples of every function and method begin with these imports, and with this file.

>>> import chunkflow, h5py, numpy as np
>>> with h5py.File("data.h5", "w") as file:
...     file["id"] = np.arange(6)
...     file["x"] = np.ones((6, 2), "float32")
"""

from importlib import import_module
from typing import TYPE_CHECKING

from chunkflow.base.errors import (
    BudgetError,
    ChunkflowError,
    ChunkflowWarning,
    ClusterError,
    DamageError,
    DeniedError,
    MissingPackageError,
    RemoteError,
    RowError,
    SourceError,
    TargetError,
    UnknownNameError,
    UsageError,
)

if TYPE_CHECKING:
    from chunkflow.conversion.export import ExportReport, export
    from chunkflow.conversion.report import ArrayReport, ConversionReport
    from chunkflow.dataset.concatenating import concat
    from chunkflow.dataset.dataset import Dataset
    from chunkflow.dataset.loader import Loader
    from chunkflow.dataset.opening import open_dataset, open_datatree
    from chunkflow.dataset.partitions import Partition
    from chunkflow.frameworks.hugging_face import HuggingFaceMixin
    from chunkflow.memory.budget import MemoryBudget
    from chunkflow.objects.loading import load
    from chunkflow.objects.mapping import open_mapping
    from chunkflow.objects.saving import save
    from chunkflow.verification.verify import VerificationReport, verify
    from chunkflow.writing.adding import add_columns
    from chunkflow.writing.attributes import set_attrs
    from chunkflow.writing.convert import convert
    from chunkflow.writing.writer import Writer

__all__ = [
    "ArrayReport",
    "BudgetError",
    "ChunkflowError",
    "ChunkflowWarning",
    "ClusterError",
    "ConversionReport",
    "DamageError",
    "Dataset",
    "DeniedError",
    "ExportReport",
    "HuggingFaceMixin",
    "Loader",
    "MemoryBudget",
    "MissingPackageError",
    "Partition",
    "RemoteError",
    "RowError",
    "SourceError",
    "TargetError",
    "UnknownNameError",
    "UsageError",
    "VerificationReport",
    "Writer",
    "add_columns",
    "concat",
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
    "ArrayReport": "chunkflow.conversion.report",
    "ConversionReport": "chunkflow.conversion.report",
    "Dataset": "chunkflow.dataset.dataset",
    "ExportReport": "chunkflow.conversion.export",
    "HuggingFaceMixin": "chunkflow.frameworks.hugging_face",
    "Loader": "chunkflow.dataset.loader",
    "MemoryBudget": "chunkflow.memory.budget",
    "Partition": "chunkflow.dataset.partitions",
    "VerificationReport": "chunkflow.verification.verify",
    "Writer": "chunkflow.writing.writer",
    "add_columns": "chunkflow.writing.adding",
    "concat": "chunkflow.dataset.concatenating",
    "convert": "chunkflow.writing.convert",
    "export": "chunkflow.conversion.export",
    "load": "chunkflow.objects.loading",
    "open_dataset": "chunkflow.dataset.opening",
    "open_datatree": "chunkflow.dataset.opening",
    "open_mapping": "chunkflow.objects.mapping",
    "save": "chunkflow.objects.saving",
    "set_attrs": "chunkflow.writing.attributes",
    "verify": "chunkflow.verification.verify",
}

if not TYPE_CHECKING:  # or a type checker would accept any misspelt name

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'chunkflow' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return list(__all__)

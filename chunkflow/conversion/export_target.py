"""Where an HDF5 file is exported to. It takes its name only when it is whole."""

import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from chunkflow.base.errors import TargetError
from chunkflow.io.durability import explaining_errors, flush, locked
from chunkflow.io.remote.loops import run
from chunkflow.io.remote.paths import AnyPath, RemotePath
from chunkflow.io.remote_files import open_file
from chunkflow.sources import has_hdf5_signature
from chunkflow.store.write.guards import inside_a_store, is_in_a_store
from chunkflow.store.write.remote_guards import no_bucket, require_writable


def check_target(path: AnyPath, overwrite: bool) -> None:
    with explaining_errors(path):
        if isinstance(path, RemotePath):
            require_writable(path)
            is_taken = path.is_file() or not path.key or bool(run(path.names()))
        elif is_in_a_store(path):
            raise inside_a_store(path)
        else:
            is_taken = path.exists()
        if not is_taken or (path.is_file() and not (file := open_file(path)).size):
            return
        if not path.is_file() or not has_hdf5_signature(file):
            raise TargetError(
                f"{path} exists, and only an HDF5 file is ever replaced. Choose another target."
            )
    if not overwrite:
        raise TargetError(f"{path} already exists. Replace it with overwrite=True or --overwrite.")


def whole_file(path: AnyPath) -> AbstractContextManager[Path]:
    """Give a local path to write the file at."""
    return _uploaded(path) if isinstance(path, RemotePath) else _renamed(path)


@contextmanager
def _uploaded(path: RemotePath) -> Iterator[Path]:
    with explaining_errors(path), TemporaryDirectory(prefix="chunkflow-") as folder:
        yield (draft := Path(folder) / "export.h5")
        try:
            run(path.upload(draft))
        except FileNotFoundError:
            raise no_bucket(path) from None


@contextmanager
def _renamed(path: Path) -> Iterator[Path]:
    partial_path = path.with_name(f".{path.name[-200:]}.chunkflow-new")
    with explaining_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        partial_path.touch()
        with locked(partial_path, path):
            try:
                shutil.rmtree(scratch_of(partial_path), ignore_errors=True)  # left by a kill
                yield partial_path
                flush(partial_path)
                partial_path.replace(path)
            finally:
                partial_path.unlink(missing_ok=True)
                shutil.rmtree(scratch_of(partial_path), ignore_errors=True)
        flush(path.parent)


def scratch_of(partial_path: Path) -> Path:
    return partial_path.with_suffix(".chunkflow-scratch")

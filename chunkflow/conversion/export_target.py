"""Which paths may take an exported HDF5 file."""

from chunkflow.base.errors import TargetError
from chunkflow.io.durability import explaining_errors
from chunkflow.io.paths import AnyPath, is_taken
from chunkflow.io.remote_files import open_file
from chunkflow.sources import has_hdf5_signature
from chunkflow.store.write.guards import require_writable


def check_target(path: AnyPath, overwrite: bool) -> None:
    with explaining_errors(path):
        require_writable(path)
        if not is_taken(path) or (path.is_file() and not (file := open_file(path)).size):
            return
        if not path.is_file() or not has_hdf5_signature(file):
            raise TargetError(
                f"{path} exists, and only an HDF5 file is ever replaced. Choose another target."
            )
    if not overwrite:
        raise TargetError(f"{path} already exists. Replace it with overwrite=True or --overwrite.")

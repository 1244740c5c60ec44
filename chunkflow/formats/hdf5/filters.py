"""HDF5 filter pipelines, and undoing the common ones outside h5py's lock."""

import math
from collections.abc import Sequence
from typing import Any

import deflate
import numpy as np
from h5py import h5z

from chunkflow.base.limits import chunk_refusal
from chunkflow.model.arrays import Buffer
from chunkflow.model.forms import Values
from chunkflow.plans.regions import Shape

GZIP, SHUFFLE = h5z.FILTER_DEFLATE, h5z.FILTER_SHUFFLE
FAST_PIPELINES = ((GZIP,), (SHUFFLE, GZIP))

_NAMES = {
    GZIP: "gzip",
    SHUFFLE: "shuffle",
    h5z.FILTER_FLETCHER32: "fletcher32",
    h5z.FILTER_SZIP: "szip",
    h5z.FILTER_NBIT: "nbit",
    h5z.FILTER_SCALEOFFSET: "scaleoffset",
    h5z.FILTER_LZF: "lzf",
    305: "lzo",
    307: "bzip2",
    32001: "blosc",
    32004: "lz4",
    32008: "bitshuffle",
    32013: "zfp",
    32015: "zstd",
    32020: "vbz",
    32026: "blosc2",
}
_HOMES = {
    305: "PyTables has it if built with LZO: `ptrepack --complib=zlib` rewrites the file",
    32020: "the package ont-vbz-hdf-plugin has it, as does vbz-h5py-plugin: install one, and set "
    "HDF5_PLUGIN_PATH to the folder of its library",
}
_ANY_HOME = (
    "upgrade hdf5plugin, or find its maker in The HDF Group's list of registered filters and set "
    "HDF5_PLUGIN_PATH to the folder of their library"
)
# A loop over the bytes of an item beats NumPy's transposition up to about this size.
_NARROW_ITEM_NBYTES = 16


def pipeline(properties: Any) -> dict[int, str]:
    """Return the number and name of each filter of a dataset, in the order of writing."""
    filters = (properties.get_filter(step) for step in range(properties.get_nfilters()))
    return {
        number: _NAMES.get(number) or name.decode(errors="replace").split(";")[0] or f"#{number}"
        for number, _, _, name in filters
    }


def missing_filter(filters: dict[int, str]) -> str | None:
    """Name a filter that this HDF5 cannot undo, or return None."""
    for number, name in filters.items():
        if not h5z.filter_avail(number):
            home = _HOMES.get(number, _ANY_HOME)
            return f"it needs the filter {name} ({number}), which is not installed; {home}"
    return None


def oversized(properties: Any, stored_type: Any) -> str | None:
    """Refuse chunks past the limit, unless they have no filter and so can be read in parts."""
    if not properties.get_nfilters():
        return None
    return chunk_refusal(math.prod(properties.get_chunk()) * stored_type.get_size())


def inflate(
    stored: Sequence[Buffer], shape: Shape, dtype: np.dtype[Any], *, shuffled: bool
) -> Values:
    """Decode gzip chunks of one shape, along a new first axis."""
    nbytes, shape = math.prod(shape) * dtype.itemsize, (len(stored), *shape)
    chunks = [deflate.zlib_decompress(chunk, nbytes) for chunk in stored]
    if set(map(len, chunks)) != {nbytes}:
        raise ValueError(f"it does not hold {nbytes:,} bytes")
    inflated = b"".join(chunks) if chunks[1:] else chunks[0]
    del chunks
    if not shuffled:
        return np.ndarray(shape, dtype, inflated)
    planes = np.frombuffer(inflated, np.uint8).reshape(len(stored), dtype.itemsize, -1)
    items = np.empty((len(stored), planes.shape[2], dtype.itemsize), np.uint8)
    if dtype.itemsize > _NARROW_ITEM_NBYTES:
        items[...] = planes.swapaxes(1, 2)
    else:
        for byte in range(dtype.itemsize):
            items[..., byte] = planes[:, byte]
    return np.ndarray(shape, dtype, items)

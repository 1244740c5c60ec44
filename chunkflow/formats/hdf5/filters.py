"""HDF5 filter pipelines, and undoing the common ones outside h5py's lock."""

import math
from typing import Any

import numpy as np
from h5py import h5z

from chunkflow import kernel
from chunkflow.base.limits import chunk_refusal
from chunkflow.model.arrays import Buffer
from chunkflow.model.forms import Values
from chunkflow.model.raw import is_swapped
from chunkflow.plans.permutation import Integers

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
    stored: tuple[Buffer, ...] | Integers,
    descriptor: int,
    corners: Integers,
    shape: Integers,
    dtype: np.dtype[Any],
    out: Values,
    *,
    shuffled: bool,
) -> list[int]:
    """Decode gzip chunks into `out`, as the kernel does. Return the numbers that failed."""
    is_sound = kernel.inflate(stored, descriptor, corners, shape, shuffled, out)
    if is_swapped(dtype, out):
        for corner in corners[is_sound]:
            out[tuple(map(slice, corner.clip(0), corner + shape))].byteswap(inplace=True)
    return [] if is_sound.all() else np.flatnonzero(~is_sound).tolist()

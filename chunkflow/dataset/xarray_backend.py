"""`engine="chunkflow"`. xarray imports this whenever it opens anything, so it imports little."""

from typing import TYPE_CHECKING, Any

import xarray
from xarray.backends import BackendEntrypoint

if TYPE_CHECKING:
    from chunkflow.dataset.xarray_files import OpenedFile


class Backend(BackendEntrypoint):
    """Each method takes xarray's options for decoding, and `open_dataset`'s for access."""

    description = "Open Zarr stores and any HDF5 file through chunkflow's cache"
    supports_groups = True
    open_dataset_parameters = (
        *("filename_or_obj", "drop_variables", "mask_and_scale", "decode_times"),
        *("concat_characters", "decode_coords", "use_cftime", "decode_timedelta"),
    )

    def open_dataset(self, filename_or_obj: Any, **options: Any) -> xarray.Dataset:
        return _opened(filename_or_obj, options).groups(below=False, as_tree=False)["/"]

    def open_groups_as_dict(
        self, filename_or_obj: Any, **options: Any
    ) -> dict[str, xarray.Dataset]:
        return _opened(filename_or_obj, options).groups(below=True, as_tree=False)

    def open_datatree(self, filename_or_obj: Any, **options: Any) -> xarray.DataTree:
        opened = _opened(filename_or_obj, options)
        tree = xarray.DataTree.from_dict(opened.groups(below=True, as_tree=True))
        tree.set_close(opened.close)
        return tree


def _opened(location: Any, options: dict[str, Any]) -> "OpenedFile":
    from chunkflow.dataset.xarray_files import OpenedFile

    return OpenedFile(location, **options)

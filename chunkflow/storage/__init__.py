"""Arrays in HDF5, NumPy and Zarr files behind one protocol, and the store format."""

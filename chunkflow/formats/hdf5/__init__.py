"""HDF5 files as sources."""

"""Zarr stores: chunkflow's own format, and those of other programs."""

"""Zarr stores: their format, reading them and writing them."""

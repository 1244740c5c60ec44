"""Turning a source into a Zarr store: plan first, then copy."""

"""Files behind a URL or in a zarr `Store`. Their clients are imported on first use."""

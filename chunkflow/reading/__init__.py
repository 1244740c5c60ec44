"""Rows of columns into buffers, through the cache."""

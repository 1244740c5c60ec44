"""Datasets, and the partitions and batches read from them."""

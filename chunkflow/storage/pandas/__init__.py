"""What pandas has put in HDF5 files, read without PyTables and without trusting its pickles."""

from chunkflow.storage.tree import Group, Node


def is_of_pandas(node: Node) -> bool:
    return type(node) is Group and "pandas_type" in node.attributes

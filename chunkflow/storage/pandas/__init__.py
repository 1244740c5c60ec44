"""What pandas has put in HDF5 files, read without PyTables and without trusting its pickles."""

from chunkflow.storage.tree import Group, Node, Source, child

CATEGORIES, SEARCH_INDEXES = "meta", "_i_table"
"""The groups beside a table, whose rows are not the table's."""


def is_of_pandas(node: Node) -> bool:
    return type(node) is Group and "pandas_type" in node.attributes


def is_pandas_table(source: Source, path: str) -> bool:
    return is_of_pandas(source.nodes[path]) and child(path, "table") in source.nodes

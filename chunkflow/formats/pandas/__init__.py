"""What pandas has put in HDF5 files, read without PyTables and without trusting its pickles."""

from chunkflow.base.errors import DamageError
from chunkflow.model.tree import Group, Node, Source, child
from chunkflow.plans.regions import whole

CATEGORIES, SEARCH_INDEXES = "meta", "_i_table"
"""The groups beside a table, whose rows are not the table's."""


def is_of_pandas(node: Node) -> bool:
    return type(node) is Group and "pandas_type" in node.attributes


def is_pandas_table(source: Source, path: str) -> bool:
    return is_of_pandas(source.nodes[path]) and child(path, "table") in source.nodes


def table_facts(source: Source, path: str) -> dict[str, object]:
    """Return all that gives the rows of a table their meaning, or raise a `DamageError`."""
    from chunkflow.formats.pandas.formats import TableFrame, refusing_damage
    from chunkflow.formats.pandas.pickles import RefusedError

    try:
        with refusing_damage():
            return TableFrame(
                source, path, lambda a: a.form.present(a.values(whole(a.shape)))
            ).facts()
    except RefusedError as error:
        raise DamageError(str(error)) from None

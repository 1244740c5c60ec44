"""Which arrays of a source are the columns of a dataset."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from chunkflow.base.errors import SourceError, UnknownNameError, UsageError, listing, warn
from chunkflow.base.patterns import as_patterns, lineage, select
from chunkflow.formats import anndata
from chunkflow.formats.meaning.axes import Axes
from chunkflow.formats.meaning.conventions import add_conventions
from chunkflow.formats.meaning.relations import Relations
from chunkflow.formats.pandas import is_of_pandas
from chunkflow.model.arrays import Array
from chunkflow.model.tree import Leaf, Link, Node, Source, Unreadable, child, name_of
from chunkflow.transforms.joining.alignment import by_length, describe_lengths, misaligned
from chunkflow.transforms.joining.join import Unjoined
from chunkflow.transforms.source_columns import attribute_column, require_free_name, source_numbers

_NAMES_SHOWN = 12


def choose_columns(
    source: Source,
    group: str,
    columns: str | Iterable[str] | None,
    source_index: str | None,
    *,
    is_decoded: bool,
) -> tuple[dict[str, Leaf], Leaf]:
    """Return them, and an array of the source that has their rows."""
    patterns = None if columns is None else as_patterns(columns, "columns")
    attributes = [own for own in patterns or () if _is_attribute(source, group, own)]
    stored = patterns and [pattern for pattern in patterns if pattern not in attributes]
    leaves = _stored_columns(
        source, group, None if attributes and not stored else stored, is_decoded
    )
    model = next(iter(leaves.values()))
    if attributes and patterns:
        leaves = dict(leaves if stored else {})
        for label in attributes:
            owner, _, name = label.rpartition("@")
            path = child(group, owner).strip("/")
            leaves[label] = Leaf(array=attribute_column(source, path, name, model.array, label))
        if leaves.keys() == set(patterns):
            leaves = {name: leaves[name] for name in patterns}
    if source_index is not None:
        name = require_free_name(source_index, leaves)
        leaves[name] = Leaf(array=source_numbers(source, model.array, name))
    return leaves, model


def _is_attribute(source: Source, group: str, pattern: str) -> bool:
    """The name of an array may have an "@" too."""
    if "@" not in pattern:
        return False
    with suppress(UnknownNameError):
        return not select(source.nodes, child(group, pattern.strip("/")), "column")
    return True


def _stored_columns(
    source: Source, group: str, columns: list[str] | None, is_decoded: bool
) -> dict[str, Leaf]:
    leaves = _frame_columns(source, group, columns) or _array_columns(
        source, group, columns, is_decoded
    )
    arrays = {name: leaf.array for name, leaf in leaves.items()}
    mismatches = {name: Unreadable(reason=why) for name, why in misaligned(arrays).items()}
    check_readable(source, mismatches, "Mend that source, or choose other arrays with columns=.")
    _check_lengths(source, arrays, is_decoded)
    return leaves


def _frame_columns(
    source: Source, group: str, columns: str | Iterable[str] | None
) -> dict[str, Leaf]:
    """Return those of a pandas frame, if the group is one or holds nothing else."""
    while not is_of_pandas(source.nodes[group]) and len(source.members[group]) == 1:
        (group,) = source.members[group]
    if not is_of_pandas(source.nodes[group]):
        frames = [path for path in source.below(group) if is_of_pandas(source.nodes[path])]
        if frames and columns is None:
            raise UsageError(
                f"{source.location} holds objects of pandas. Choose one with group=: "
                f"{listing(frames)}."
            )
        return {}
    from chunkflow.formats.pandas.columns import frame_columns

    below = {path: source.nodes[path] for path in source.below(group)}
    check_readable(source, below, "Choose another group.")
    arrays = frame_columns(source, group)
    patterns = [""] if columns is None else as_patterns(columns, "columns")
    is_shuffled = any(isinstance(node, Leaf) and node.is_shuffled for node in below.values())
    return {
        name: Leaf(array=arrays[name], is_shuffled=is_shuffled)
        for pattern in patterns
        for name in select(arrays, pattern, "column")
    }


def reachable(source: Source, group: str, prefix: str = "") -> dict[str, Node]:
    """Return what is under a group, by its name there. Each object comes once, links or not."""
    found: dict[str, Node] = {}
    seen: set[str] = set()
    tops = [(prefix, group)]
    for name, top in tops:  # grows as links are found
        stack = [(name, top)]
        while stack:
            name, path = stack.pop()
            if path in seen:
                continue
            seen.add(path)
            node = source.nodes[path]
            if isinstance(node, Link) and (target := source.resolve(path)) is not None:
                tops.append((name, target))
            elif isinstance(node, Leaf | Unreadable) or (isinstance(node, Link) and node.file):
                found[name] = node
            stack += [(child(name, name_of(m)), m) for m in reversed(source.members[path])]
    return found


def _array_columns(
    source: Source, group: str, columns: list[str] | None, is_decoded: bool
) -> dict[str, Leaf]:
    # A shuffled store's old rows, and what only references reach, are columns only by name.
    unlinked = [] if group else [p for top in source.unlinked_groups for p in source.below(top)]
    no_cells = _not_of_cells(source, group) if is_decoded else []
    unasked = {source.nodes[path] for path in [*source.source_rows, *unlinked, *no_cells]}
    nodes = everything = {n: v for n, v in reachable(source, group).items() if v not in unasked}
    named: set[str] = set()
    if columns is not None:
        nodes = {}
        for pattern in as_patterns(columns, "columns"):
            name = pattern.strip("/")
            path = source.resolve(whole := child(group, name))
            if path is None and whole not in source.nodes:
                nodes |= {name: everything[name] for name in select(everything, pattern, "column")}
            elif path is None:
                nodes[name] = source.nodes[whole]
            elif path in source.arrays and not source.arrays[path].shape:
                raise UsageError(
                    f"{name!r} is a scalar, so it has no rows. Read it with open_datatree."
                )
            else:
                nodes |= reachable(source, path, name)
                named.add(name)
    wanted = {n: v for n, v in nodes.items() if not (isinstance(v, Unjoined) and v.is_scalar)}
    for name, node in list(wanted.items()):
        if isinstance(node, Unjoined) and node.is_optional and name not in (columns or ()):
            warn(f"The dataset lacks {name!r}, as {node.reason}.")
            del wanted[name]
    check_readable(source, wanted or nodes, _remedy(source, nodes))
    leaves = {n: node for n, node in nodes.items() if isinstance(node, Leaf) and node.array.shape}
    return _along_rows(source, leaves, named)


def _not_of_cells(source: Source, group: str) -> Iterator[str]:
    """Yield what has no row for each cell, in an AnnData that is opened as a whole."""
    for root in (root for root in anndata.roots(source) if group in lineage(root)):
        for top in (child(root, name) for name in (*anndata.OF_GENES, "uns", "obsp")):
            yield from source.below(top) if top in source.nodes else ()


def _remedy(source: Source, nodes: Mapping[str, Node]) -> str:
    """Name a choice that works, as a glob would take the same arrays again."""
    sound = {n: node for n, node in nodes.items() if isinstance(node, Leaf) and node.array.shape}
    if len(sound) == len(nodes) or not (leaves := _along_rows(source, sound, set(), anyhow=False)):
        return "Choose other arrays with columns= or group=."
    sets = by_length({name: leaf.array for name, leaf in leaves.items()})
    return f"Choose the other arrays, as in columns={sets[max(sets)][:_NAMES_SHOWN]}, or a group=."


def _along_rows(
    source: Source, leaves: Mapping[str, Leaf], named: set[str], *, anyhow: bool = True
) -> dict[str, Leaf]:
    """Leave out coordinates and tables, however long they are, unless they were asked for."""
    homes = {node: path for path, node in source.nodes.items()}
    paths = {name: homes[leaf] for name, leaf in leaves.items()}
    axes, relations = Axes(source, paths.values()), Relations()
    add_conventions(relations, source)
    relations.tables.update(source.record.get("join", {}).get("repeated", ()))
    rows = {
        name for name, path in paths.items() if axes.has_rows(path) and path not in relations.tables
    }
    chosen = {name: leaf for name, leaf in leaves.items() if name in rows | named}
    if len({leaf.array.shape[0] for leaf in chosen.values()}) == 1:
        _check_dimensions(axes, {name: paths[name] for name in chosen})
    return chosen or (dict(leaves) if anyhow else {})


def _check_dimensions(axes: Axes, paths: Mapping[str, str]) -> None:
    firsts = {axes.first(path): name for name, path in paths.items()}
    for name, path in paths.items():
        for later in {*axes.dimensions[path][1:]} & firsts.keys() - {None, axes.first(path)}:
            raise UsageError(
                f"{firsts[later]!r} runs along the dimension {later}, which is not the first of "
                f"{name!r}, so they share no rows. Leave one of them out of columns=."
            )


def check_readable(source: Source, nodes: Mapping[str, Node], remedy: str) -> None:
    reasons = [
        f"{name!r} ({node.reason if isinstance(node, Unreadable) else f'its {node} leads nowhere'})"
        for name, node in nodes.items()
        if isinstance(node, Unreadable | Link)
    ]
    if reasons:
        raise SourceError(
            f"These parts of {source.location} cannot be read: {listing(reasons)}. {remedy}"
        )


def _check_lengths(source: Source, arrays: Mapping[str, Array], is_decoded: bool) -> None:
    sets = by_length(arrays)
    if not sets:
        raise UsageError(
            f"No array with rows was chosen in {source.location}. See what it holds with "
            "`chunkflow info`."
        )
    if len(sets) > 1:
        shapes, advice = {array.shape for array in arrays.values()}, ""
        if not is_decoded and anndata.has_cells(source):
            advice = " For a row for each cell, give decode=True."
        elif min(map(len, shapes)) > 1 and len({shape[-2:] for shape in shapes}) == 1:
            advice = " For patches of a volume that has its channels first, give stack=True."
        elif len({shape[-1] for shape in shapes}) == 1:
            advice = " If the samples are along the last axis, as in MATLAB, give row_axis=-1."
        raise UsageError(
            f"The columns of a dataset need one length, and those in {source.location} differ. "
            f"These line up:\n{describe_lengths(sets)}\nChoose a set, as in "
            f"columns={sets[max(sets)][:_NAMES_SHOWN]}, or a group with group=.{advice}"
        )

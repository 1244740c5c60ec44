"""Adding the rows of further sources to a store, which comes out as a join of all would.

Only the last shards are written again. So is an array whose type or categories have to change.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from chunkflow.base.errors import SourceError, TargetError, UsageError, listing
from chunkflow.base.patterns import as_patterns, lineage
from chunkflow.base.text import as_lines
from chunkflow.conversion.convert import Settings
from chunkflow.conversion.plan import Settled, plan_conversion
from chunkflow.conversion.report import ArrayReport, ConversionReport, report_of
from chunkflow.conversion.selection import Patterns, find_unreadable, selected, without
from chunkflow.conversion.storing import storable
from chunkflow.formats import anndata
from chunkflow.formats.meaning.relations import are_equal
from chunkflow.formats.pandas import SEARCH_INDEXES
from chunkflow.io.locations import AccessOptions
from chunkflow.io.paths import AnyPath, is_remote
from chunkflow.model.arrays import Array
from chunkflow.model.mapped import ItemwiseArray, RunOfRows
from chunkflow.model.tree import Group, Leaf, Node, Source, child, name_of, parent_of
from chunkflow.plans.layout import Layout
from chunkflow.sources import expand, joined_as, open_source, read_as
from chunkflow.store.read.direct import DirectArray
from chunkflow.store.spec.names import quoted
from chunkflow.store.write.guards import check_apart
from chunkflow.transforms.folders import is_plain_folder
from chunkflow.transforms.joining.join import Unjoined
from chunkflow.transforms.joining.options import JoinOptions, Reading
from chunkflow.transforms.joining.order import sorted_by
from chunkflow.transforms.matrices import with_matrices_as_groups
from chunkflow.transforms.pruning import with_replaced
from chunkflow.transforms.reordered import SpilledArray
from chunkflow.writing.computing import in_parts, scratch_parts
from chunkflow.writing.editor import Editor
from chunkflow.writing.growing_join import Sources, redescribe

_AS_A_LIST = "Convert the new data to a store of its own, and open the two as a list."
_ANEW = "Mend the source, or convert all sources anew with exclude=."
_WITH_ADDED = (
    "The store has columns from add_columns. Give the new rows those too, and append "
    "open_dataset(...).assign(...)."
)
_NOT_OF_CELLS = {*anndata.OF_GENES, "uns"}


class Addition(NamedTuple):
    """What is to be added, with the keywords that say how it is read."""

    source: object
    access: AccessOptions
    joining: JoinOptions
    include: Patterns
    exclude: Patterns
    source_index: str | None


def extend(
    path: AnyPath, addition: Addition, settings: Settings, *, dry_run: bool
) -> ConversionReport:
    with ExitStack() as held:
        editor = None if dry_run else held.enter_context(Editor(path, extends=True))
        stored = held.enter_context(closing(open_source(path)))
        _require_extensible(stored, addition)
        if isinstance(given := addition.source, Source):
            if not editor:
                raise UsageError("Only files can be appended in a dry run. Leave out dry_run.")
            site = editor.site_with_scratch
            writer = held.enter_context(scratch_parts(site, given.files, settings))
            addition = addition._replace(source=in_parts(given, writer, settings))
        quiet = JoinOptions(sort=True, readings=(Reading(decode=True),) * stored.is_decoded)
        first = read_as(stored, quiet)
        history, new, known = Sources.of(first, path), dict[Source, str](), list[str]()
        for name, source in _opened(addition, stored, held):
            if history.has(name, partial(joined_as, [first, source], quiet)):
                known.append(name)
            else:
                new[_numbered(source, stored, len(history.records) + len(new))] = name
        joining = replace(quiet, sort=None) if addition.joining.sort is None else quiet
        joined = joined_as([first, *new], joining)
        whole = _as_stored(joined, stored, settings) if new else stored
        tails, settled, rewritten = _to_write(whole, stored)
        if editor and new:
            settled |= {own: editor.replace(own) for own in rewritten}
            plan, storage = editor.copy(tails, settings, {}, settled)
            redescribe(editor, stored, whole, storage, rewritten, len(history.records))
            editor.record().update(quoted(history.with_more(joined, whole, new)))
            editor.commit()
        else:
            place: Any = {"uploads": is_remote(path), "settled": settled}
            plan = plan_conversion(tails, {}, {}, settings.compression, settings.ledger, **place)
        skipped = {k: why for k, why in whole.record.get("skipped", {}).items() if new}
        report = report_of(plan, replace(tails, record={"skipped": skipped}), stored, path)
        arrays = {
            own: _of_new_rows(array, whole.arrays[own].shape[0] - stored.arrays[own].shape[0])
            for own, array in report.arrays.items()
        }
        return replace(
            report,
            arrays=arrays,
            sources=len(new),
            stored_bytes=None if dry_run else 0,
            appended=list(new.values()),
            passed_over=known,
        )


def _of_new_rows(array: ArrayReport, rows: int) -> ArrayReport:
    nbytes = array.nbytes * rows // max(1, array.shape[0])
    return replace(array, shape=(rows, *array.shape[1:]), nbytes=nbytes)


def _require_extensible(stored: Source, addition: Addition) -> None:
    record, selections = stored.record, stored.record.get("selections", [])
    obstacles = {
        "is shuffled": any(isinstance(n, Leaf) and n.is_shuffled for n in stored.nodes.values()),
        "is packed": "pack" in record,
        "has gathered groups": any("gather" in selection for selection in selections),
    }
    for obstacle in (words for words, applies in obstacles.items() if applies):
        raise TargetError(f"{stored.location} {obstacle}, so it takes no more rows. {_AS_A_LIST}")
    asked = {"include": addition.include, "exclude": addition.exclude}
    asked |= {"source_index": addition.source_index}
    odd = [
        key
        for key, given in asked.items()
        if given and not any(own.get(key) == as_patterns(given, key) for own in selections)
    ]
    odd += ["stack"] * (addition.joining.stack and not record.get("join", {}).get("stack"))
    for reading in addition.joining.readings:
        odd += [
            key
            for key, given in reading._asdict().items()
            if given and given not in [own[key] for own in record.get("readings", ())]
        ]
    if odd:
        raise UsageError(
            f"{stored.location} was converted with another {listing(odd)}. Leave that out, as new "
            "files are read as the first were."
        )


def _opened(addition: Addition, stored: Source, held: ExitStack) -> list[tuple[str, Source]]:
    """Read each source as those of the store were read."""
    record, sort = stored.record, addition.joining.sort
    readings = tuple(Reading(**own) for own in record.get("readings", ()))
    names: dict[Source, str] = {}
    if isinstance(given := addition.source, Source):
        decoding = JoinOptions(readings=(Reading(decode=True),) * stored.is_decoded)
        sources = [read_as(held.enter_context(closing(given)), decoding)]
    else:
        sources = []
        for path in expand(given, addition.access, sort):
            if is_plain_folder(path):
                raise UsageError(f"A folder has no rows to append. For its files, give '{path}/*'.")
            source = held.enter_context(closing(open_source(path, addition.access)))
            check_apart(stored.files[0], source.files, ())
            own = readings[len(source.record.get("readings", ())) :]
            sources.append(source := read_as(source, JoinOptions(readings=own)))
            names[source] = path.name
    found = []
    for source in sorted_by(sources, sort, "") if isinstance(sort, str) else sources:
        name = names.get(source, "")
        if name and record.get("join", {}).get("stack") and "join" not in source.record:
            source = joined_as([source], JoinOptions(stack=True))
        chosen = [own for own in record.get("selections", ()) if "source_index" not in own]
        source = without(reduce(selected, chosen, source), record.get("skipped", {}))
        found.append((name, source))
    return found


def _numbered(source: Source, stored: Source, number: int) -> Source:
    for selection in (s for s in stored.record.get("selections", ()) if "source_index" in s):
        numbered = selected(replace(source, record={}, joined=()), selection)
        for path in numbered.arrays.keys() - source.nodes.keys():
            zeros = numbered.arrays[path]
            array = ItemwiseArray.of(zeros, zeros.form, partial(np.add, number))
            leaf = Leaf(array=array, attributes=numbered.nodes[path].attributes)
            source = replace(source, nodes=source.nodes | {path: leaf})
    return source


def _as_stored(joined: Source, stored: Source, settings: Settings) -> Source:
    """Return the join as a store has it, if that loses nothing that this store has."""
    reasons, kept = find_unreadable(joined), dict[str, Mapping[str, Node]]()
    optional = {
        f"/{p}" for p, n in joined.nodes.items() if isinstance(n, Unjoined) and n.is_optional
    }
    faults = {}
    for label, reason in reasons.items():
        is_new = label[1:] not in stored.nodes
        if label in optional and not is_new and _NOT_OF_CELLS.intersection(lineage(label[1:])):
            kept[label[1:]] = {path: stored.nodes[path] for path in stored.below(label[1:])}
        elif not is_new or not (label in optional or settings.skip_unreadable):
            faults[label] = reason
    if not faults:
        left = without(
            with_replaced(joined, kept), {k: v for k, v in reasons.items() if k[1:] not in kept}
        )
        left.record["added"] = list(dict.fromkeys([*stored.record.get("added", ()), *kept]))
        left.record["skipped"] = left.record.get("skipped", {}) | reasons
        whole = with_matrices_as_groups(storable(left), settings.ledger.limit)
        faults = dict(_changes_of_kind(whole, stored))
    if faults:
        lines = as_lines(f"  {label}: {reason}" for label, reason in faults.items())
        is_added = not set(stored.record.get("added", ())).isdisjoint(at[1:] for at in faults)
        raise SourceError(
            f"Nothing was appended to {stored.location}, as these do not go on from it:\n{lines}\n"
            f"{_WITH_ADDED if is_added else _ANEW}"
        )
    return whole


def _changes_of_kind(whole: Source, stored: Source) -> Iterator[tuple[str, str]]:
    def kind(node: Node | None) -> object:
        return len(node.array.shape) if isinstance(node, Leaf) else type(node)

    for path in {**stored.nodes, **whole.nodes}:
        is_dropped = SEARCH_INDEXES in path.split("/")  # they know the old rows only
        if kind(stored.nodes.get(path)) != kind(whole.nodes.get(path)) and not is_dropped:
            yield f"/{path}", "it would become another kind of thing"
        elif isinstance(whole.arrays.get(path), SpilledArray) and name_of(path) == "data":
            yield f"/{parent_of(path)}", "it is compressed by columns; convert it, and append that"


def _to_write(whole: Source, stored: Source) -> tuple[Source, dict[str, Settled], list[str]]:
    """Return what is to be written, how, and which of those arrays are written anew."""
    arrays, settled, rewritten = dict[str, Array](), dict[str, Settled](), list[str]()
    for path, array in whole.arrays.items():
        old = stored.arrays[path]
        if array.shape and (array.dtype != old.dtype or _is_recoded(whole, stored, path)):
            arrays[path] = array
            rewritten.append(path)
        elif array.shape != old.shape:
            assert isinstance(old, DirectArray)
            layout = Layout(old.chunks, old.shards or old.chunks)
            first = old.shape[0] - old.shape[0] % layout.shards[0]
            arrays[path] = RunOfRows.of(array, range(first, array.shape[0]))
            settled[path] = Settled(old.key_separator, layout, old.codec, first, old.history)
    groups: dict[str, Node] = {above: Group() for path in arrays for above in lineage(path)[:-1]}
    nodes = {"": Group(), **groups, **{path: Leaf(array=own) for path, own in arrays.items()}}
    return (
        Source(location=whole.location, kind="", nodes=nodes, files=whole.files),
        settled,
        rewritten,
    )


def _is_recoded(whole: Source, stored: Source, path: str) -> bool:
    """Whether an array is of a categorical whose old codes now stand for other names."""
    names = child(parent_of(path), "categories")
    if name_of(path) not in ("codes", "categories") or names not in stored.arrays:
        return False
    old, new = stored.arrays[names], whole.arrays[names]
    return bool(old.shape) and not are_equal(old, RunOfRows.of(new, range(old.shape[0])))

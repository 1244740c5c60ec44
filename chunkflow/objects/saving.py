"""The `save` function."""

import uuid
from contextlib import ExitStack, closing
from typing import Literal

from chunkflow.base.errors import TargetError, UsageError, counted, listing, warn
from chunkflow.base.patterns import free_name, lineage
from chunkflow.base.sizes import MiB
from chunkflow.base.text import one_line, printable
from chunkflow.conversion.compression import check_compression
from chunkflow.io.locations import AccessOptions, Location, StorageOptions
from chunkflow.memory.budget import DEFAULT_BUDGET, MemoryBudget, ledger_of
from chunkflow.memory.ledger import Ledger
from chunkflow.model.arrays import Array
from chunkflow.model.forms import Bytes, Text, objects
from chunkflow.model.tree import OBJECTS, Group, Leaf, Node, child, name_of, parent_of
from chunkflow.objects.encoding import Encoder, Way
from chunkflow.objects.grammar import COLUMNS, DEFAULT_ROOT, to_row
from chunkflow.objects.scalars import Spec
from chunkflow.store.spec.names import quoted, unquoted
from chunkflow.writing.appender import Appender
from chunkflow.writing.batches import ColumnType, checked_path, name_refusal
from chunkflow.writing.editor import Editor

_BATCH_NBYTES, _BATCH_ROWS = MiB, 1024
_LONGEST_NAME, _MOST_NAMES = 64, 12


class SavedRoot(str):
    """The name that a root was saved under.

    Attributes
    ----------
    skipped
        Why each value was left out, by its path, such as "['model'].hook".
    """

    skipped: dict[str, str]


def save(
    obj: object,
    store: "Location",
    root: str | None = None,
    if_exists: Literal["error", "rename", "replace"] = "error",
    *,
    skip_unsupported: bool = False,
    compression: str | None = "auto",
    memory_budget: int | str | MemoryBudget = DEFAULT_BUDGET,
    storage_options: StorageOptions = None,
) -> SavedRoot:
    """Save a tree of objects in a new store or an existing one, whole or not at all.

    Parameters
    ----------
    obj
        Arrays, tensors, DataFrames, numbers and text, in any nest of containers and objects.
    store
        A path or URL. The store is made if there is none.
    root
        Its name in the store; by default "data".
    if_exists
        What to do if that name is taken. "rename" takes the first that is free of `name_2`,
        `name_3` and so on.
    skip_unsupported
        Leave out the values that cannot be saved, and list them in the result and the store.
    compression
        As for `convert`.
    memory_budget
        The most to hold beside the objects.
    storage_options
        For a store that is a URL, as fsspec takes it.

    Returns
    -------
    SavedRoot
        The root's name, as text that has `skipped`.

    Raises
    ------
    TargetError
        The name is taken, or the store cannot be written.
    UsageError
        A value cannot be saved.

    Examples
    --------
    >>> chunkflow.save({"step": 3}, "run.zarr", "best")
    'best'
    >>> chunkflow.save({"step": 4}, "run.zarr", "best", if_exists="rename")
    'best_2'
    """
    if if_exists not in ("error", "rename", "replace"):
        raise UsageError(f"if_exists must be 'error', 'rename' or 'replace', not {if_exists!r}.")
    name = checked_path(DEFAULT_ROOT if root is None else root)
    ledger, compression = ledger_of(memory_budget), check_compression(compression)
    with ExitStack() as held:
        editor = held.enter_context(
            Editor(AccessOptions.of(storage_options).locate(store), extends=True)
        )
        siblings, tag = editor.names[parent_of(name)], ""
        if name_of(name) in siblings:
            if if_exists == "rename":
                name = child(parent_of(name), free_name(name_of(name), siblings))
            elif if_exists == "error" or child(name, OBJECTS) not in editor.keys:
                remedy = "if_exists='rename' or 'replace'" if if_exists == "error" else "a new name"
                what = "" if if_exists == "error" else ", and only a saved root is ever replaced"
                raise TargetError(f"{editor.path} has {name!r} already{what}. Give {remedy}.")
            elif editor.holds_only(name):
                # A new store lets the arrays keep their paths, for other readers of Zarr.
                editor = held.enter_context(editor.replaced())
            else:
                # Those who are reading the old root must not find new files under its keys.
                editor.remove(name)
                tag = f"~{uuid.uuid4().hex[:8]}"
        if outer := [above for above in lineage(name)[:-1] if child(above, OBJECTS) in editor.keys]:
            raise TargetError(
                f"{outer[0]!r} is a saved root, which takes no other. Choose a name beside it."
            )
        editor.require_free([name])
        editor.claim(name, tag)
        editor.describe(name, Group())
        with closing(_Sink(editor, name, ledger, compression)) as sink:
            encoder = Encoder(sink, skips=skip_unsupported)
            sink.finish(encoder.root(obj))
        editor.add(sink.arrays, compression, ledger)
        _record_skipped(editor, name, encoder.skipped)
        editor.commit()
    if encoder.skipped:
        what = f"{counted(len(encoder.skipped), 'value')} of {name!r}"
        warn(f"Left out {what}: {listing(encoder.skipped)}.")
    saved = SavedRoot(name)
    saved.skipped = encoder.skipped
    return saved


def _record_skipped(editor: Editor, root: str, skipped: dict[str, str]) -> None:
    earlier = unquoted(editor.record().pop("skipped", {}))
    kept = {k: why for k, why in earlier.items() if not k.startswith((f"/{root}[", f"/{root}."))}
    if labels := kept | {
        printable(f"/{root}{path}"): printable(why) for path, why in skipped.items()
    }:
        editor.record()["skipped"] = quoted(labels)


def _name_for(key: object) -> str:
    text = one_line(str(key)) if name_refusal(str(key)) else printable(str(key))
    return text[:_LONGEST_NAME].replace("/", "%2F") or "_"


class _Sink:
    """Writes rows as they come, and collects the large arrays under paths like their keys."""

    def __init__(self, editor: Editor, root: str, ledger: Ledger, compression: str) -> None:
        self._editor, self._root, self._ledger, self._compression = (
            editor,
            root,
            ledger,
            compression,
        )
        self.arrays: dict[str, Node] = {}
        self._appender: Appender | None = None
        self._rows: list[tuple[bytes, bytes]] = []
        self._count = self._nbytes = 0
        self._groups: dict[tuple[str, ...], str] = {(): ""}
        self._taken = {OBJECTS}

    def add_row(self, spec: Spec) -> int:
        self._rows.append(row := to_row(spec))
        self._count, self._nbytes = self._count + 1, self._nbytes + sum(map(len, row))
        if self._nbytes > _BATCH_NBYTES or len(self._rows) == _BATCH_ROWS:
            self._flush()
        return self._count - 1

    def _flush(self) -> Appender:
        names = [child(self._root, column) for column in COLUMNS]
        columns = (objects((row[n] for row in self._rows), (len(self._rows),)) for n in range(2))
        batch = dict(zip(names, columns, strict=True))
        if self._appender is None:
            kinds = dict(zip(names, (ColumnType(Text(), ()), ColumnType(Bytes(), ())), strict=True))
            # One row is no sample of the others.
            compression = "lz4" if self._compression == "auto" else self._compression
            self._appender = Appender.new(
                self._editor, kinds, batch, self._ledger, (1, None), compression
            )
        self._appender.append(batch)
        self._rows, self._nbytes = [], 0
        return self._appender

    def finish(self, spec: Spec) -> None:
        self.add_row(spec)
        self._flush().settle()

    def close(self) -> None:
        if self._appender is not None:
            self._appender.close()

    def add_array(self, way: Way, array: Array) -> str:
        names = tuple(map(_name_for, way[-_MOST_NAMES:])) or ("array",)
        path = self._free(self._group(names[:-1]), names[-1])
        self.arrays[child(self._root, path)] = Leaf(array=array)
        return path

    def _group(self, names: tuple[str, ...]) -> str:
        if names not in self._groups:
            self._groups[names] = self._free(self._group(names[:-1]), names[-1])
        return self._groups[names]

    def _free(self, group: str, name: str) -> str:
        self._taken.add(path := free_name(child(group, name), self._taken))
        return path

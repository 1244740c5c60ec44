"""The `Writer` class."""

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from typing import Any, Literal, Self

from chunkflow.base.errors import SourceError, TargetError, UsageError, counted, listing, warn
from chunkflow.base.patterns import unknown_name
from chunkflow.base.workers import leave_to_this_process
from chunkflow.conversion.compression import check_compression
from chunkflow.conversion.options import ExtentChoice
from chunkflow.conversion.selection import dataset_of
from chunkflow.io.locations import AccessOptions, Location, StorageOptions
from chunkflow.memory.budget import DEFAULT_BUDGET, MemoryBudget, ledger_of
from chunkflow.model.forms import Reference, Values
from chunkflow.model.tree import Compound, Group, Leaf, Source
from chunkflow.sources import Locations, open_source
from chunkflow.store.read.direct import DirectArray
from chunkflow.store.spec.names import quoted, unquoted
from chunkflow.transforms.episodes import episode_columns
from chunkflow.transforms.joining.alignment import by_length, describe_lengths
from chunkflow.writing.appender import Appender
from chunkflow.writing.attributes import WriterAttributes
from chunkflow.writing.batches import ColumnType, checked_path, declared_kind, flattened, prepare
from chunkflow.writing.editor import Editor


class Writer:
    """Writes batches of rows into a store, with no total given.

    `commit`, `close` and the clean end of a `with` block make all that was written durable. After
    a crash or an exception, the store has just what was committed.

    Parameters
    ----------
    target
        The store's path or URL.
    mode
        "create" makes a store. "append" adds to the one at `target`, or makes it if there is none.
    schema
        For each column its type, or its type and the shape of a row, as in ("float32", (9, 2048)).
        `str` and `bytes` are types too, and a first axis of None is ragged. By default, the first
        batch decides.
    overwrite
        Replace a Zarr store at `target`, at the first commit.
    memory_budget
        The most memory to hold, beside the batch that is being appended.
    chunks, shards, compression
        As for `convert`. Columns that exist keep theirs.
    storage_options
        For a target, or a source to copy, that is a URL.

    Attributes
    ----------
    attrs
        The store's attributes, as a dict.

    Raises
    ------
    TargetError
        The target is taken, is being written by another, or cannot be written.
    UsageError
        The schema is wrong, or does not fit the store.

    Examples
    --------
    >>> with chunkflow.Writer("new.zarr", schema={"x": ("float32", (2,))}) as writer:
    ...     writer.append({"x": [[0, 1], [2, 3]]})
    >>> chunkflow.load("new.zarr", "x").dtype
    dtype('float32')
    """

    def __init__(
        self,
        target: "Location",
        mode: Literal["create", "append"] = "create",
        *,
        schema: Mapping[str, Any] | None = None,
        overwrite: bool = False,
        memory_budget: int | str | MemoryBudget = DEFAULT_BUDGET,
        chunks: ExtentChoice = None,
        shards: ExtentChoice = None,
        compression: str | None = "auto",
        storage_options: StorageOptions = None,
    ) -> None:
        if mode not in ("create", "append") or (overwrite and mode == "append"):
            raise UsageError("mode must be 'create' or 'append', and only 'create' may overwrite.")
        self._ledger, self._access = ledger_of(memory_budget), AccessOptions.of(storage_options)
        self._layout, self._compression = (chunks, shards), check_compression(compression)
        declared = {} if schema is None else flattened(schema, "schema")
        self._kinds = {name: declared_kind(name, entry) for name, entry in declared.items()}
        self._appender: Appender | None = None
        self._turn, self._process = threading.Lock(), os.getpid()
        leave_to_this_process(self)
        self._end: str | None = None
        self._keeps_columns = False
        with ExitStack() as self._held:
            path = self._access.locate(target)
            self._editor = Editor(path, extends=mode == "append", overwrite=overwrite)
            self._held.enter_context(self._editor)
            self.attrs = WriterAttributes(Group()) if self._editor.is_new else self._resume()
            self._held = self._held.pop_all()

    def _resume(self) -> WriterAttributes:
        store = open_source(self._editor.path)
        self._editor.require_free(())
        recorded = unquoted(self._editor.record().get("columns"))
        left_out = [name for name in recorded or () if self._kinds and name not in self._kinds]
        # Arrays that an earlier writer left behind must be able to catch up with its columns.
        others = store.arrays.keys() - set(recorded or ())
        self._keeps_columns = bool(left_out) and self._kinds.keys() <= others
        if left_out and not self._keeps_columns:
            raise UsageError(
                f"{store.location} also has the columns {listing(left_out)}. Declare them."
            )
        is_first = recorded == [] and not self._kinds.keys() & store.arrays.keys()
        if not is_first and (arrays := _columns_of(store, list(self._kinds) or recorded)):
            for name, (form, row_shape) in self._kinds.items():
                if form != arrays[name].form or row_shape not in (None, arrays[name].shape[1:]):
                    raise UsageError(
                        f"{name!r} is {arrays[name].form.name} in rows of shape "
                        f"{arrays[name].shape[1:]} in {store.location}. Declare that, or no schema."
                    )
            self._kinds = {name: ColumnType(a.form, a.shape[1:]) for name, a in arrays.items()}
            self._appender = Appender.resumed(self._editor, arrays, self._ledger)
            self._held.callback(self._appender.close)
        return WriterAttributes(store.nodes[""])

    def __len__(self) -> int:
        """Count the rows so far, committed or not.

        Examples
        --------
        >>> with chunkflow.Writer("new.zarr") as writer:
        ...     writer.append({"id": [0, 1]})
        ...     len(writer)
        2
        """
        return 0 if self._appender is None else len(self._appender)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<chunkflow writer: {counted(len(self), 'row')} in {self._editor.path}>"

    def append(self, batch: Mapping[str, Any]) -> None:
        """Add rows. The values are copied.

        Parameters
        ----------
        batch
            A dict, nested or not, of arrays, tensors or lists of one length.

        Raises
        ------
        UsageError
            The batch does not fit the columns. It is refused whole, and changes nothing.
        TargetError
            The writer is closed, or the store cannot be written.

        Examples
        --------
        >>> with chunkflow.Writer("new.zarr") as writer:
        ...     writer.append({"id": np.arange(2), "word": ["a", "b"]})
        >>> chunkflow.load("new.zarr", "word").tolist()
        ['a', 'b']
        """
        with self._in_use():
            values, kinds = prepare(batch, self._kinds)
            if self._appender is None and not len(next(iter(values.values()))):
                return  # an empty list says nothing of its type
            appender = self._begin(kinds, values) if self._appender is None else self._appender
            appender.make_room(values, self._at_stake)
            with self._at_stake():
                appender.append(values)

    def _begin(self, kinds: dict[str, ColumnType], sample: Mapping[str, Values]) -> Appender:
        options = self._ledger, self._layout, self._compression
        self._appender = Appender.new(self._editor, kinds, sample, *options)
        self._held.callback(self._appender.close)
        self._kinds = kinds
        return self._appender

    def copy(
        self,
        source: "Locations",
        array: str | None = None,
        name: str | None = None,
        *,
        allow_outside: bool = False,
    ) -> None:
        """Copy a whole array, with its attributes, from anything that `open_dataset` opens.

        Parameters
        ----------
        source
            The file or store that has it.
        array
            Its path in the source, unless that has only one.
        name
            Its path here; by default, the same.
        allow_outside
            As for `open_dataset`.

        Raises
        ------
        SourceError
            The source is missing or cannot be read.
        TargetError
            An array has that name already, or the writer is closed.

        Examples
        --------
        >>> with chunkflow.Writer("new.zarr") as writer:
        ...     writer.copy("data.h5", "x", "features")
        >>> chunkflow.open_dataset("new.zarr").columns
        ['features']
        """
        access = AccessOptions.of(self._access.options, allow_outside=allow_outside)
        with self._in_use(), closing(open_source(source, access)) as opened:
            path = _array_in(opened, array)
            name = checked_path(name or array or path)
            if name in self._kinds:
                raise UsageError(f"{name!r} is a column that is appended to. Choose another name.")
            self._editor.require_free([name])
            nodes = {name + below[len(path) :]: opened.nodes[below] for below in opened.below(path)}
            self._editor.add(nodes, self._compression, self._ledger)

    def commit(self) -> None:
        """Make all that was written durable, and visible to those who open the store from now.

        Raises
        ------
        TargetError
            The writer is closed, or the store cannot be written.

        Examples
        --------
        >>> with chunkflow.Writer("new.zarr") as writer:
        ...     writer.append({"id": [0, 1]})
        ...     writer.commit()
        ...     len(chunkflow.open_dataset("new.zarr"))
        2
        """
        self._commit(is_last=False)

    def _commit(self, *, is_last: bool) -> None:
        with self._in_use(), self._at_stake():
            has_shapes = all(kind.row_shape is not None for kind in self._kinds.values())
            if self._appender is None and self._kinds and (has_shapes or is_last):
                kinds = {
                    n: ColumnType(form, shape or ()) for n, (form, shape) in self._kinds.items()
                }
                self._begin(
                    kinds, {n: k.form.blank((0, *(k.row_shape or ()))) for n, k in kinds.items()}
                )
            if self._appender is not None:
                self._appender.settle()
            if (self._appender is not None and not self._keeps_columns) or self._editor.is_new:
                self._editor.record()["columns"] = quoted(
                    [] if self._appender is None else list(self._kinds)
                )
            self.attrs._apply(self._editor, "")
            self._editor.commit()

    def close(self) -> None:
        """Commit, and let others write to the store. Closing again does no harm.

        Raises
        ------
        TargetError
            The store cannot be written.

        Examples
        --------
        >>> writer = chunkflow.Writer("new.zarr")
        >>> writer.append({"id": [0, 1]})
        >>> writer.close()
        >>> len(chunkflow.open_dataset("new.zarr"))
        2
        """
        if self._end != _CLOSED:
            try:
                self._commit(is_last=True)
            finally:
                self._release()

    def __enter__(self) -> Self:
        """Give the writer to a `with` block, whose end commits unless there was an exception.

        Examples
        --------
        >>> with chunkflow.Writer("new.zarr") as writer:
        ...     writer.append({"id": [0, 1]})
        """
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._release() if failure else self.close()

    def __del__(self) -> None:
        if hasattr(self, "attrs") and self._end is None:
            self._release()
            message = f"{self!r} was not closed, so it has only what was committed."
            warn(message)

    def _release(self) -> None:
        self._end = _CLOSED
        if self._process == os.getpid():
            self._held.close()

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        if self._process != os.getpid():
            raise UsageError("A writer works only in the process that made it. Make one here.")
        with self._turn:
            if self._end:
                raise TargetError(
                    f"The writer of {self._editor.path} {self._end}. Open one with mode='append' "
                    "to go on from the last commit."
                )
            yield

    @contextmanager
    def _at_stake(self) -> Iterator[None]:
        """After a failure here, some columns may have rows that others lack."""
        try:
            yield
        except BaseException as error:
            self._end = f"has failed ({error!r})"
            self._held.close()
            raise


_CLOSED = "is closed"


def _columns_of(store: Source, names: list[str] | None) -> dict[str, DirectArray]:
    """Return the arrays to append to: those named, or all that have rows."""
    if names is None:
        names = [path for path, array in store.arrays.items() if array.shape]
    arrays = {}
    for name in names:
        if not isinstance(array := store.arrays.get(name), DirectArray) or not array.shape:
            raise unknown_name(name, store.arrays, "column")
        if obstacle := _obstacle(store, name, array):
            place = "a file like its source" if "dimension" in obstacle else "another store"
            raise TargetError(
                f"{name!r} in {store.location} {obstacle}, so it takes no more rows. Write them "
                f"to {place}, and open the two as a list."
            )
        arrays[name] = array
    if left_out := set(episode_columns(store, arrays)) - arrays.keys():
        raise UsageError(f"New rows need their {listing(left_out)} too. Add that to the schema.")
    if len(lengths := by_length(arrays)) > 1:
        raise UsageError(
            f"The arrays of {store.location} differ in length. Name some of one length in "
            f"schema=, to append to those alone. These line up:\n{describe_lengths(lengths)}"
        )
    return arrays


def _obstacle(store: Source, name: str, array: DirectArray) -> str | None:
    node = store.nodes[name]
    obstacles = {
        "is shuffled": isinstance(node, Leaf) and node.is_shuffled,
        "is sparse": array.written is not None,
        "is a field of a compound": dataset_of(store, name) != name,
        "holds references": isinstance(array.form, Reference),
        "runs along a dimension of its source": "shape" in node.hdf5
        or "DIMENSION_LIST" in node.attributes,
    }
    return next((words for words, applies in obstacles.items() if applies), None)


def _array_in(source: Source, array: str | None) -> str:
    datasets = list(dict.fromkeys(dataset_of(source, path) for path in source.arrays))
    if array is None and len(datasets) != 1:
        raise UsageError(f"Name the array to copy from {source.location}: {listing(datasets)}.")
    wanted = datasets[0] if array is None else checked_path(array)
    path = source.resolve(wanted)
    for label, reason in source.unreadable.items():
        if label[1:] == (path or wanted) or label.startswith(f"/{path}@"):
            raise SourceError(f"Cannot copy {label} from {source.location}: {reason}.")
    if path is None or not isinstance(source.nodes[path], Leaf | Compound):
        raise unknown_name(wanted, datasets, "array")
    if any(
        isinstance(source.arrays[p].form, Reference)
        for p in source.below(path)
        if p in source.arrays
    ):
        raise SourceError(f"{wanted!r} holds references, which mean nothing outside their file.")
    return path

"""What a conversion did, or would do."""

from dataclasses import dataclass, field, replace

from chunkflow.base.errors import counted, listing
from chunkflow.base.sizes import format_size
from chunkflow.base.text import aligned, as_lines, format_shape
from chunkflow.conversion.omissions import losses
from chunkflow.conversion.plan import ConversionPlan
from chunkflow.io.paths import AnyPath
from chunkflow.model.tree import Source
from chunkflow.plans.regions import Shape
from chunkflow.store.packs import SMALL_NBYTES
from chunkflow.transforms.reordered import SpilledArray

_MANY_SMALL_ARRAYS = 500


@dataclass(frozen=True)
class ArrayReport:
    """How one array is stored, as `ConversionReport.arrays` has it."""

    shape: Shape
    dtype: str
    chunks: Shape
    shards: Shape
    compression: str
    nbytes: int


@dataclass(frozen=True, repr=False)
class ConversionReport:
    """What `convert` did. It prints as a line of summary, or after a dry run as the plan."""

    target: AnyPath
    arrays: dict[str, ArrayReport]
    files: int
    threads: int
    peak_bytes: int
    scratch_bytes: int
    """The size of the temporary files in the target, for a shuffle or chunks that cross."""
    skipped: dict[str, str]
    """What could not be read, as "/path" or "/path@attribute", and why."""
    dangling: dict[str, str]
    """The links that lead nowhere. They are kept as they are."""
    omissions: list[str]
    """A sentence for each thing that the store lacks, other than by `include` or `exclude`."""
    sources: int
    shuffled: list[str]
    """The arrays whose rows this conversion put in a random order."""
    packed: int
    """How many small arrays are in the pack. `arrays` has the pack's own two instead."""
    stored_bytes: int | None = None
    """None after a dry run."""
    reused_shards: int = 0
    """Those that a stopped run had written already."""
    started_over: bool = False
    """Whether the shards of a stopped run were of no use, as the source or the options differ."""
    seconds: float = 0.0
    appended: list[str] | None = None
    """The sources that `append` has added to a store. `arrays` then has only their rows, and
    `stored_bytes` is 0."""
    passed_over: list[str] = field(default_factory=list)
    """Those that it had already."""

    @property
    def nbytes(self) -> int:
        """The size of the arrays in memory."""
        return sum(array.nbytes for array in self.arrays.values())

    def __repr__(self) -> str:
        lines = self._plan() if self.stored_bytes is None else [self._summary(self.stored_bytes)]
        if self.passed_over:
            lines = lines if self.appended else []
            lines.append(f"{self.target} has {listing(self.passed_over)} already.")
        small = sum(array.nbytes <= SMALL_NBYTES for array in self.arrays.values())
        if small >= _MANY_SMALL_ARRAYS:
            lines.append(
                f"{small:,} arrays are small. With pack=True or --pack, they share a few files."
            )
        if self.shuffled:
            lines.append(f"In a random order: {listing(self.shuffled)}.")
        return as_lines([*lines, *self.omissions])

    @property
    def _data(self) -> str:
        count = len(self.arrays) + self.packed - (2 if self.packed else 0)
        data = f"{counted(count, 'array')} ({format_size(self.nbytes)})"
        return f"{data} of {self.sources:,} sources" if self.sources > 1 else data

    def _summary(self, stored_bytes: int) -> str:
        stored = f"{format_size(stored_bytes)} in {counted(self.files, 'file')}"
        if self.appended is not None:
            return f"Appended {self._data} to {self.target} in {self.seconds:.1f} s."
        summary = f"Converted {self._data} to {self.target} ({stored}) in {self.seconds:.1f} s."
        if self.reused_shards:
            return f"{summary} Resumed, reusing {counted(self.reused_shards, 'shard')}."
        if self.started_over:
            return f"{summary} Started over, as the source or the options had changed."
        return summary

    def _plan(self) -> list[str]:
        rows = [["array", "type", "shape", "chunks", "shards", "compression", "size"]]
        for path, array in self.arrays.items():
            shapes = map(format_shape, (array.shape, array.chunks, array.shards))
            rows.append([path, array.dtype, *shapes, array.compression, format_size(array.nbytes)])
        outcome = f"Would convert {self._data} to {self.target}, in {counted(self.files, 'file')}."
        needs = f"Peak memory: {format_size(self.peak_bytes)} on {counted(self.threads, 'thread')}."
        if self.scratch_bytes:
            needs += f" Scratch space: {format_size(self.scratch_bytes)}."
        return [*aligned(rows), outcome, needs]


def report_of(
    plan: ConversionPlan, copied: Source, chosen: Source, target: AnyPath
) -> ConversionReport:
    plans = [each for each in plan.arrays if each.path in copied.nodes]
    arrays = {
        each.path: ArrayReport(
            each.array.shape,
            each.array.form.name,
            *each.layout,
            each.codec.name,
            each.array.nbytes,
        )
        for each in plans
    }
    files = len(copied.groups) + sum(1 + each.file_count for each in plans)
    scratch = max((each.scratch_nbytes for each in plans), default=0)
    whole = copied
    if "pack" in copied.record and copied.twin:
        gone = plan.source.nodes.keys() - copied.nodes.keys()
        nodes = {path: node for path, node in copied.twin.nodes.items() if path not in gone}
        whole = replace(copied, nodes=nodes)
    earlier = chosen.record.get("skipped", {})
    skipped = {k: why for k, why in copied.record.get("skipped", {}).items() if k not in earlier}
    return ConversionReport(
        target,
        arrays,
        files,
        plan.threads,
        plan.nbytes,
        scratch,
        skipped,
        whole.dangling,
        list(losses(whole)),
        len(copied.record.get("sources", [None])),
        [each.path for each in plans if isinstance(each.array, SpilledArray) and each.array.places],
        len(whole.arrays.keys() - copied.arrays.keys()),
    )

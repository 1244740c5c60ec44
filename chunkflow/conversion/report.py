"""What a conversion did, or would do."""

from dataclasses import dataclass
from pathlib import Path

from chunkflow.conversion.plan import ConversionPlan
from chunkflow.errors import counted
from chunkflow.plans.regions import Shape
from chunkflow.sizes import format_size
from chunkflow.text import aligned, format_shape


@dataclass(frozen=True)
class ArrayReport:
    shape: Shape
    dtype: str
    chunks: Shape
    shards: Shape
    compression: str
    nbytes: int


@dataclass(frozen=True, repr=False)
class ConversionReport:
    """Prints as a line of summary, or after a dry run as the plan."""

    target: Path
    arrays: dict[str, ArrayReport]
    files: int
    threads: int
    peak_bytes: int
    scratch_bytes: int
    """The size of the temporary file in the target, if the chunk shapes call for one."""
    skipped: dict[str, str]
    """What was left out and could not have been carried: "/path" or "/path@name", and why."""
    stored_bytes: int | None = None
    """None after a dry run."""
    seconds: float = 0.0

    @classmethod
    def of_plan(
        cls, plan: ConversionPlan, target: Path, skipped: dict[str, str]
    ) -> "ConversionReport":
        arrays = {
            each.array.path: ArrayReport(
                each.array.shape,
                each.array.type_name,
                *each.layout,
                each.codec.name,
                each.array.nbytes,
            )
            for each in plan.arrays
        }
        files = 1 + len(plan.documents) + sum(each.file_count for each in plan.arrays)
        scratch = max((each.array.nbytes for each in plan.arrays if each.tile), default=0)
        return cls(target, arrays, files, plan.threads, plan.nbytes, scratch, skipped)

    @property
    def nbytes(self) -> int:
        """The size of the arrays in memory."""
        return sum(array.nbytes for array in self.arrays.values())

    def __repr__(self) -> str:
        data = f"{counted(len(self.arrays), 'array')} ({format_size(self.nbytes)})"
        files = counted(self.files, "file")
        if self.stored_bytes is not None:
            stored = f"{format_size(self.stored_bytes)} in {files}"
            return f"Converted {data} to {self.target} ({stored}) in {self.seconds:.1f} s."
        rows = [["array", "type", "shape", "chunks", "shards", "compression", "size"]]
        for path, array in self.arrays.items():
            shapes = map(format_shape, (array.shape, array.chunks, array.shards))
            rows.append([path, array.dtype, *shapes, array.compression, format_size(array.nbytes)])
        needs = f"Peak memory: {format_size(self.peak_bytes)} on {counted(self.threads, 'thread')}."
        if self.scratch_bytes:
            needs += f" Scratch file: {format_size(self.scratch_bytes)}."
        return "\n".join(
            [*aligned(rows), f"Would convert {data} to {self.target}, in {files}.", needs]
        )

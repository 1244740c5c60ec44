"""Reading many parts of remote files at once, in as few requests as is worth it."""

from collections import defaultdict
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, NamedTuple

from chunkflow.base.errors import DamageError, SourceError
from chunkflow.io.remote.loops import run, together
from chunkflow.io.remote.paths import RemotePath
from chunkflow.plans.requests import merge_spans


class Snapshot(NamedTuple):
    """A file as it was when it was opened."""

    path: RemotePath
    version: str | None

    @property
    def identity(self) -> str:
        return f"{self.path.identity} {self.version}"

    async def confirm(self) -> None:
        status = await self.path.find_status()
        if status is None or status.version != self.version:
            raise self.changed()

    def changed(self) -> SourceError:
        return SourceError(f"{self.path} has changed since it was opened. Open it again.")


class Span(NamedTuple):
    """A range of bytes in one version of a remote file."""

    file: Snapshot
    offset: int
    size: int


Confirm = Callable[[Sequence[Snapshot]], Coroutine[Any, Any, object]]
"""Raises if files have changed, after reads whose answers told no version."""


async def confirm_each(files: Sequence[Snapshot]) -> None:
    await together(file.confirm() for file in files if file.version)


async def fetch_spans(spans: Sequence[Span], confirm: Confirm = confirm_each) -> list[bytes]:
    numbers: dict[Snapshot, list[int]] = defaultdict(list)
    for number, span in enumerate(spans):
        numbers[span.file].append(number)
    parts, unconfirmed = [b""] * len(spans), set()

    async def fetch(file: Snapshot, start: int, stop: int, members: list[int]) -> None:
        try:
            content, version = await file.path.get(start, stop)
        except FileNotFoundError:
            raise file.changed() from None
        if version and file.version and version != file.version:
            raise file.changed()
        if len(content) != stop - start:
            await confirm([file])
            raise DamageError(
                f"{file.path} is truncated: it ends before byte {stop:,}. Copy it again."
            )
        if not version or not file.version:
            unconfirmed.add(file)
        for number in members:
            offset = spans[number].offset - start
            parts[number] = content[offset : offset + spans[number].size]

    await together(
        fetch(file, start, stop, [own[place] for place in places])
        for file, own in numbers.items()
        for start, stop, places in merge_spans([spans[number][1:] for number in own])
    )
    if unconfirmed:
        await confirm(list(unconfirmed))
    return parts


def read_spans(
    spans: Sequence[Span],
    source: str | None,
    confirm: Confirm = confirm_each,
    is_sound: Callable[[bytes], bool] = bool,
) -> list[bytes]:
    """Read through the disk cache. `source` names all that the files belong to, or is None if
    nothing would tell a later version of them from this one."""
    cache = spans[0].file.path.cache if spans else None
    if cache is None or source is None:
        return run(fetch_spans(spans, confirm)) if spans else []
    names = [f"{span.file.identity} {span.offset} {span.size}" for span in spans]
    kept = cache.get(source, names)
    missing = {name: span for name, span, part in zip(names, spans, kept, strict=True) if not part}
    fresh = dict(zip(missing, read_spans(list(missing.values()), None, confirm), strict=True))
    cache.put(source, {name: part for name, part in fresh.items() if is_sound(part)})
    return [part or fresh[name] for name, part in zip(names, kept, strict=True)]

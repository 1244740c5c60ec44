"""Work on very many rows goes in strips, so that its temporary arrays stay small."""

from collections.abc import Iterator

STRIP_ROWS = 2**16


def strips(count: int) -> Iterator[slice]:
    return (slice(start, min(count, start + STRIP_ROWS)) for start in range(0, count, STRIP_ROWS))

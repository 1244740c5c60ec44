"""Which parts of a file to ask for in one request."""

from collections.abc import Sequence
from typing import NamedTuple

from chunkflow.base.sizes import KiB, MiB

# Reading through such a gap costs less than another request.
_CHEAP_GAP_NBYTES = 64 * KiB
_MOST_REQUEST_NBYTES = 8 * MiB


class Request(NamedTuple):
    """One range of bytes to fetch, which covers some wanted spans and the gaps between them."""

    start: int
    stop: int
    spans: list[int]
    """The numbers of those that lie in it."""


def merge_spans(spans: Sequence[tuple[int, int]]) -> list[Request]:
    """Cover some offsets and sizes, in any order. Empty ones need no request."""
    requests: list[Request] = []
    # Gaps take memory too.
    spare = max(4 * _CHEAP_GAP_NBYTES, sum(size for _, size in spans))
    for number in sorted(range(len(spans)), key=spans.__getitem__):
        offset, size = spans[number]
        if not size:
            continue
        last = requests[-1] if requests else None
        gap = max(0, offset - last.stop) if last else 0
        is_near = gap <= min(spare, _CHEAP_GAP_NBYTES)
        if last and is_near and offset + size - last.start <= _MOST_REQUEST_NBYTES:
            spare -= gap
            last.spans.append(number)
            requests[-1] = Request(last.start, max(last.stop, offset + size), last.spans)
        else:
            requests.append(Request(offset, offset + size, [number]))
    return requests

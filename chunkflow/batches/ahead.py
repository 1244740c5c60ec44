"""Keeping an iterator a few items ahead, on another thread."""

from collections.abc import Generator, Iterator
from queue import SimpleQueue
from typing import TypeVar

from chunkflow.base.workers import end_threads, start_thread, until_forked

T = TypeVar("T")


def ahead(items: Iterator[T], count: int) -> Generator[T, None, None]:
    """Yield the items, none of them None. With the one that the caller has, `count` are made.

    The thread closes a generator: it may still be running that when the caller stops waiting.
    """
    # After a training step the caller's core is cold, and futures would cost it more than all
    # else. These queues are written in C.
    wishes: SimpleQueue[bool] = SimpleQueue()
    made: SimpleQueue[T | None] = SimpleQueue()
    failures: list[BaseException] = []

    def make() -> None:
        try:
            while wishes.get() and (item := next(items, None)) is not None:
                made.put(item)
            if isinstance(items, Generator):
                items.close()
        except BaseException as error:
            failures.append(error)
        made.put(None)

    threads = []
    try:
        threads.append(start_thread(make))
        for _ in range(count):
            wishes.put(True)
        remedy = "Start a new pass over the loader in this process."
        for item in until_forked(iter(made.get, None), remedy):
            yield item
            wishes.put(True)
        if failures:
            raise failures[0]
    finally:
        wishes.put(False)
        end_threads(threads)

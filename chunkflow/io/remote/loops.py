"""The event loop on which a process makes its requests, and waiting for it from other threads."""

import asyncio
import os
import selectors
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from itertools import islice
from typing import Any, TypeVar

T = TypeVar("T")
Loop = asyncio.AbstractEventLoop

MOST_REQUESTS = 128
"""How many a process has under way with one service."""

_GROUP_SIZE = 1024
_PATIENCE_SECONDS = 1.0
_THREAD_NAME = "chunkflow-requests"
_loops: dict[tuple[int, int], Loop] = {}


def _loop(number: int = 0) -> Loop:
    if (key := (os.getpid(), number)) not in _loops:
        # A forked child would share an epoll with its parent, and spoil it by closing a socket.
        selector = getattr(selectors, "PollSelector", selectors.SelectSelector)
        loop = asyncio.SelectorEventLoop(selector())
        if _loops.setdefault(key, loop) is loop:
            loop.set_default_executor(ThreadPoolExecutor(MOST_REQUESTS // 4, _THREAD_NAME))
            threading.Thread(target=loop.run_forever, name=_THREAD_NAME, daemon=True).start()
        else:
            loop.close()
    return _loops[key]


def start(work: Coroutine[Any, Any, T]) -> Future[T]:
    return asyncio.run_coroutine_threadsafe(work, _loop())


def run(work: Coroutine[Any, Any, T]) -> T:
    future = start(work)
    try:
        return future.result()
    except KeyboardInterrupt:
        future.cancel()
        raise


class LockHolder:
    """Runs requests for a thread that holds h5py's lock.

    The garbage collector may stop the loop's thread for that lock, to free an h5py object. Only one
    thread collects at a time, so a request that is late is also given to a second loop.
    """

    def __init__(self) -> None:
        self._order = [0, 1]

    def run(self, request: Callable[[], Coroutine[Any, Any, T]]) -> T:
        futures = [asyncio.run_coroutine_threadsafe(request(), _loop(self._order[0]))]
        try:
            if not wait(futures, _PATIENCE_SECONDS).done:
                futures.append(asyncio.run_coroutine_threadsafe(request(), _loop(self._order[1])))
            first = wait(futures, return_when=FIRST_COMPLETED).done.pop()
            if first is not futures[0]:
                self._order.reverse()
            return first.result()
        finally:
            for future in futures:
                future.cancel()


async def together(requests: Iterable[Awaitable[T]]) -> list[T]:
    """Make requests at once. The first to fail ends the others."""
    tasks = list(map(asyncio.ensure_future, requests))
    try:
        return await asyncio.gather(*tasks)
    except BaseException:
        for task in tasks:
            task.cancel()
        with suppress(Exception):
            await asyncio.gather(*tasks, return_exceptions=True)
        raise


def run_in_groups(
    requests: Iterable[Callable[[], Coroutine[Any, Any, None]]], size: int | None = None
) -> None:
    """Make any number of requests, with few of them in memory at a time."""
    remaining = iter(requests)
    while group := list(islice(remaining, size or _GROUP_SIZE)):
        run(together(request() for request in group))


class PerLoop(dict[Loop, T]):
    """What works on one event loop only, such as a client or a lock. It pickles empty."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def here(self, make: Callable[[], T]) -> T:
        if (loop := asyncio.get_running_loop()) not in self:
            self[loop] = make()
        return self[loop]

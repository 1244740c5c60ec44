"""What a forked child makes of its parent's work."""

import multiprocessing
import warnings

import pytest

from chunkflow import ChunkflowError
from tests.helpers import flat, ids


def in_a_fork(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child.start()
    child.join(30)
    child.kill()
    assert child.exitcode == 0


def assert_a_fork_ends(begin, *, can_go_on):
    """A child takes over a pass through the 1,003 rows, and the parent's is none the worse."""

    def in_child():
        if can_go_on:
            assert flat(ids([first, *rest])) == list(range(1003))
            return
        with pytest.raises(ChunkflowError, match=r"began before a fork.* in this process"):
            list(rest)
        assert flat(ids(begin())) == list(range(1003))

    first = next(rest := begin())
    in_a_fork(in_child)
    assert flat(ids([first, *rest])) == list(range(1003))

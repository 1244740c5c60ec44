"""The budget's accounts and the cache, as a state machine."""

from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from chunkflow.base.errors import BudgetError
from chunkflow.memory.cache import CachePriority
from chunkflow.memory.ledger import Ledger
from chunkflow.memory.recycling import Recycler

LIMIT = 100
OWNERS, BLOCKS = "ab", range(8)


def size_of(block):
    return 5 + 4 * block


def put(ledger, owner, block, worth):
    ledger.put(owner, [(block, (owner, block), size_of(block))], worth)


def demand(nbytes):
    return lambda room: SimpleNamespace(nbytes=nbytes)


class LedgerMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.ledger = Ledger(LIMIT)
        self.reservations = []

    def held(self):
        found = (self.ledger.get(owner, BLOCKS, CachePriority.RECENT) for owner in OWNERS)
        return {block for blocks in found for block in blocks if block}

    @rule(
        owner=st.sampled_from(OWNERS),
        block=st.sampled_from(BLOCKS),
        worth=st.sampled_from(CachePriority),
    )
    def offer(self, owner, block, worth):
        before, free = self.held(), LIMIT - self.ledger.reserved - self.ledger.cached
        put(self.ledger, owner, block, worth)
        if size_of(block) <= free:
            assert self.held() == before | {(owner, block)}
        assert self.ledger.get(owner, [block], CachePriority.RECENT) in ([None], [(owner, block)])

    @precondition(lambda self: self.ledger.reserved < LIMIT)
    @rule(data=st.data())
    def reserve(self, data):
        nbytes = data.draw(st.integers(1, LIMIT - self.ledger.reserved))
        stack = ExitStack()
        stack.enter_context(self.ledger.reserve(demand(nbytes)))
        self.reservations.append((stack, nbytes))

    @precondition(lambda self: self.reservations)
    @rule()
    def release(self):
        self.reservations.pop(0)[0].close()

    @rule(owner=st.sampled_from(OWNERS))
    def forget(self, owner):
        kept = {key for key in self.held() if key[0] != owner}
        self.ledger.forget(owner)
        assert self.ledger.cached == sum(size_of(block) for _, block in kept)

    @invariant()
    def accounts_add_up(self):
        assert self.ledger.reserved == sum(nbytes for _, nbytes in self.reservations)
        assert self.ledger.cached == sum(size_of(block) for _, block in self.held())
        assert self.ledger.reserved + self.ledger.cached <= self.ledger.peak <= LIMIT


TestLedger = LedgerMachine.TestCase


def kept(ledger):
    return [found[1] for found in ledger.get("a", BLOCKS, CachePriority.RECENT) if found]


def test_a_pass_keeps_a_fixed_set():
    ledger = Ledger(30)
    for block in [*BLOCKS, *reversed(BLOCKS)]:
        put(ledger, "a", block, CachePriority.EACH_PASS)
    assert kept(ledger) == [0, 1, 2]


def test_random_reads_displace_the_least_recent_and_never_a_pass():
    ledger = Ledger(40)
    put(ledger, "a", 0, CachePriority.EACH_PASS)
    for block in (1, 2):
        put(ledger, "a", block, CachePriority.RECENT)
    ledger.get("a", [1], CachePriority.RECENT)
    put(ledger, "a", 3, CachePriority.RECENT)
    assert kept(ledger) == [0, 1, 3]


def test_a_block_used_many_times_a_pass_displaces_one_used_once():
    ledger = Ledger(20)
    put(ledger, "a", 3, CachePriority.EACH_PASS)
    put(ledger, "a", 0, CachePriority.MANY_TIMES_A_PASS)
    assert kept(ledger) == [0]


def test_a_reservation_that_others_leave_no_room_for_is_refused():
    ledger = Ledger(LIMIT)
    with ledger.reserve(demand(70)):
        with (
            pytest.raises(BudgetError, match=r"Other reads hold 70 B.*110 B"),
            ledger.reserve(demand(40)),
        ):
            pass
        assert ledger.reserved == 70


def test_memory_is_recycled_only_once_its_last_view_is_gone():
    recycler = Recycler((512, 512), np.dtype(float), most=2)
    first = recycler.empty(512)
    address, view = first.ctypes.data, first[3:].T[0]
    del first
    second = recycler.empty(512)
    assert second.ctypes.data != address
    del view
    assert recycler.empty(512).ctypes.data == address

import pytest
from distributed.system import memory_limit
from hypothesis import given
from hypothesis import strategies as st

from chunkflow import ChunkflowError, MemoryBudget
from chunkflow.sizes import format_size, parse_size


@pytest.mark.parametrize(
    ("typed", "nbytes"),
    [
        ("2GB", 2 * 10**9),
        ("2 gib", 2 * 2**30),
        ("1.5G", 1_500_000_000),
        ("512m", 512 * 10**6),
        ("512Mi", 512 * 2**20),
        (" 64\N{NO-BREAK SPACE}KiB\r\n", 65536),
        ("1_000_000", 10**6),
        ("1e9", 10**9),
        ("300 bytes", 300),
        (4096, 4096),
        (2e9, 2 * 10**9),
    ],
)
def test_budgets_as_people_type_them(typed, nbytes):
    assert MemoryBudget(typed).nbytes == nbytes


@pytest.mark.parametrize(
    "typed",
    [
        "1,5GB",
        "-1",
        -1,
        0,
        0.25,
        "",
        "lots",
        "2 gigs",
        "GB",
        None,
        True,
        float("inf"),
        "0%",
        "101%",
    ],
)
def test_a_mistyped_budget_is_shown_in_the_error(typed):
    with pytest.raises(ChunkflowError, match="memory_budget") as error:
        MemoryBudget(typed)
    assert repr(typed) in str(error.value)


def test_a_percentage_is_divided_among_local_ranks(monkeypatch):
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
    assert MemoryBudget("25%").nbytes == memory_limit() // 4
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert MemoryBudget("25 %").nbytes == memory_limit() // 8


@given(st.integers(1, 2**55))
def test_a_size_rounded_up_reads_back_as_a_little_more(nbytes):
    assert nbytes <= parse_size(format_size(nbytes, round_up=True), "size") <= nbytes * 1.1

"""Which rank of a distributed run this process is."""

import os
import sys
from typing import NamedTuple

from chunkflow.base.arguments import whole_number
from chunkflow.base.errors import UsageError


class Rank(NamedTuple):
    """One process of a distributed run, and how many there are."""

    number: int = 0
    world_size: int = 1


def given_rank(rank: object, world_size: object) -> Rank | None:
    if rank is None and world_size is None:
        return None
    if rank is None or world_size is None:
        raise UsageError("Give rank and world_size together, or neither to have them detected.")
    given = Rank(whole_number("rank", rank, 0), whole_number("world_size", world_size, 1))
    if given.number >= given.world_size:
        raise UsageError(f"Ranks count from 0, so a world_size of {world_size} has no rank {rank}.")
    return given


def detect_rank() -> Rank:
    group = sys.modules.get("torch.distributed")
    if group and group.is_available() and group.is_initialized():
        return Rank(group.get_rank(), group.get_world_size())
    rank, world_size = (os.environ.get(name, "").strip() for name in ("RANK", "WORLD_SIZE"))
    if not rank or not world_size:
        return Rank()
    if not (rank.isdecimal() and world_size.isdecimal() and int(rank) < int(world_size)):
        raise UsageError(
            f"The environment has RANK={rank!r} and WORLD_SIZE={world_size!r}, which name no rank. "
            "Correct them, or give rank= and world_size=."
        )
    return Rank(int(rank), int(world_size))

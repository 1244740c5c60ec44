"""How many ranks of a distributed run share this machine."""

import os
import re
import sys
from functools import cache

# Of Open MPI, MPICH and srun. The last is a list like "4(x2),3", with the most first.
_TASK_COUNTS = ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_STEP_TASKS_PER_NODE")
_THIS_MACHINE = ("127.0.0.1", "localhost", "::1")


def local_ranks() -> int:
    if by_torchrun := _number("LOCAL_WORLD_SIZE"):
        return by_torchrun
    # A lone task may start ranks of its own.
    tasks = max(map(_number, _TASK_COUNTS))
    return tasks if tasks > 1 else _started_by_lightning()


def _started_by_lightning() -> int:
    """It tells only the ranks of all machines together. On one of several, a rank takes a GPU."""
    if "LOCAL_RANK" not in os.environ:
        return 1
    group = sys.modules.get("torch.distributed")
    has_group = group and group.is_available() and group.is_initialized()
    ranks: int = group.get_world_size() if group and has_group else _number("WORLD_SIZE") or 1
    if group and os.environ.get("MASTER_ADDR") not in _THIS_MACHINE:
        ranks = min(ranks, _gpu_count() or ranks)
    return ranks


@cache
def _gpu_count() -> int:
    return int(sys.modules["torch"].cuda.device_count())


def _number(variable: str) -> int:
    digits = re.match(r"[0-9]+", os.environ.get(variable, ""))
    return int(digits[0]) if digits else 0

"""What bounds an epoch, and the setting that changes it."""

from collections.abc import Callable, Iterator
from enum import Enum

from chunkflow.base.sizes import MiB, format_size
from chunkflow.batches.forecast import Forecast
from chunkflow.cli.bench.trials import Epoch, Setup
from chunkflow.memory.budget import MemoryBudget, ledger_of
from chunkflow.model.stacked import pieces

_NEGLIGIBLE_WAIT = 0.1
_BUDGET_STEP = 1.1


class Bottleneck(Enum):
    """What an epoch spent most of its time waiting for."""

    CONSUMER = "the consumer"
    STORAGE = "storage"
    DECODING = "decoding"
    COPYING = "copying rows into batches"


def find_bottleneck(epoch: Epoch, rate_without_storage: Callable[[], float]) -> Bottleneck:
    if epoch.wait_seconds < _NEGLIGIBLE_WAIT * epoch.seconds:
        return Bottleneck.CONSUMER
    if epoch.bytes_read and 2 * epoch.rate < rate_without_storage():
        return Bottleneck.STORAGE
    return Bottleneck.DECODING if epoch.decodes else Bottleneck.COPYING


def remedies(bottleneck: Bottleneck, setup: Setup, budget: int) -> Iterator[str]:
    if bottleneck is Bottleneck.CONSUMER:
        yield "The loader keeps ahead of your steps, so no setting of it will speed them up."
        return
    if bottleneck is Bottleneck.COPYING:
        yield "All rows are in memory. Only fewer columns=, or a larger batch_size, can help."
        return
    table = setup.open(budget)._table
    compressions = {array.compression for array in table.arrays.values()}
    if bottleneck is Bottleneck.STORAGE:
        enough = _least_budget(setup, budget, lambda forecast: not forecast.bytes_read)
        yield f"With a memory_budget of {enough}, later epochs read nothing."
        if table.costs.is_remote:
            yield "Or give open_dataset a cache_dir, to keep chunks on a local disk."
        elif "zstd" not in compressions:
            yield 'Or convert it with compression="zstd", which may leave less to read.'
        return
    if not all(array.shards for column in table.arrays.values() for array in pieces(column)):
        yield "Run `chunkflow convert` on it: a store decodes faster, and on all cores."
    elif compressions - {"lz4", "none"}:
        yield 'Convert it with compression="lz4", which decodes fastest.'
    enough = _least_budget(setup, budget, lambda forecast: not forecast.decodes)
    yield f"With a memory_budget of {enough}, later epochs decode nothing."


def _least_budget(setup: Setup, start: int, is_enough: Callable[[Forecast], bool]) -> str:
    """Go by the forecast, which takes no memory."""
    budget = MemoryBudget(start)
    dataset = setup.open(budget)
    while not is_enough(setup.loader(dataset).explain()):
        ledger_of(budget).resize(int(budget.nbytes * _BUDGET_STEP) + MiB)
    return format_size(budget.nbytes, round_up=True)

"""Batches in pinned memory, and their copying to a device."""

import weakref
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple, Self

import torch

from chunkflow.base.errors import UsageError, warn
from chunkflow.batches.ahead import ahead
from chunkflow.batches.source import Batches
from chunkflow.frameworks.arrays import map_leaves
from chunkflow.memory.pages import Memory, own_pages

_PORTABLE = 1  # pinned for all devices, as the threads that read have none of their own


class Placement(NamedTuple):
    """Where a loader's tensors go."""

    device: Any = None
    pins: bool = False

    @classmethod
    def checked(cls, device: Any, pin_memory: bool) -> Self:
        try:
            # With a tensor there, "cuda" gets the number of the caller's own device.
            device = None if device is None else torch.empty(0, device=device).device
        except (AssertionError, ImportError, RuntimeError, TypeError) as error:
            reason = str(error).partition("\n")[0].rstrip(".")
            raise UsageError(f"Cannot use the device {device!r}: {reason}. Give another.") from None
        if pin_memory and not torch.cuda.is_available():
            warn("pin_memory has no effect without a CUDA device.")
        return cls(device, bool(pin_memory) and torch.cuda.is_available())

    def deliver(self, batches: Batches) -> Batches:
        """Copy each batch while the caller works on the one before."""
        if self.device is None or self.device.type == "cpu":
            yield from batches
            return
        is_cuda = self.device.type == "cuda"
        copies = self._copies(batches, torch.cuda.Stream(self.device) if is_cuda else None)
        with closing(ahead(copies, 2)) as ready:
            for box in ready:
                yield map_leaves(_claim, box.pop()) if is_cuda else box.pop()

    def _copies(self, batches: Batches, stream: Any) -> Iterator[list[Any]]:
        copy = partial(_to_device, device=self.device, non_blocking=stream is not None)
        with closing(batches):
            for batch in batches:
                with torch.cuda.stream(stream):
                    box = [map_leaves(copy, batch)]
                if stream:
                    stream.synchronize()  # only then may the batch's memory be used again
                del batch
                yield box


def _to_device(value: Any, **options: Any) -> Any:
    return value.to(**options) if isinstance(value, torch.Tensor) else value


def _claim(value: Any) -> Any:
    """Tell PyTorch's allocator that the caller's stream uses what the other one has made."""
    if isinstance(value, torch.Tensor):
        value.record_stream(torch.cuda.current_stream(value.device))
    return value


def pinned(batch: Any) -> Any:
    """Pin what was not written into `pinned_memory`: narrow columns, and what was computed."""
    return map_leaves(lambda v: v.pin_memory() if isinstance(v, torch.Tensor) else v, batch)


def pinned_memory(nbytes: int) -> Memory:
    """PyTorch's own allocator would round it up to a power of two, and keep it for good."""
    memory, runtime = own_pages(nbytes), torch.cuda.cudart()
    torch.cuda.check_error(runtime.cudaHostRegister(memory.ctypes.data, nbytes, _PORTABLE))
    # An array's weak references are called before its memory is freed.
    weakref.finalize(memory, runtime.cudaHostUnregister, memory.ctypes.data).atexit = False
    return memory

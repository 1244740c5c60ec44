"""The specs of PyTorch's objects. torch is imported only to load one."""

import inspect
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from chunkflow.base.errors import needing
from chunkflow.model.forms import Values, form_of
from chunkflow.model.in_memory import MemoryArray
from chunkflow.objects.grammar import MemberEncoder
from chunkflow.objects.scalars import Spec, UnsupportedError, extra_attributes
from chunkflow.objects.state import added_attributes
from chunkflow.store.packs import SMALL_NBYTES

EXTRA_STATE = "_extra_state"


def encode(value: Any, encoder: MemberEncoder) -> Spec | None:
    torch = sys.modules["torch"]
    if isinstance(value, torch.Tensor):
        encoder.leave_out(value, added_attributes(value))
        name = str(value.dtype).removeprefix("torch.")
        is_parameter = isinstance(value, torch.nn.Parameter)
        return ["tensor", _values(value, encoder), name, value.requires_grad, is_parameter]
    if isinstance(value, torch.nn.Module):
        return encoder.object(_state(value))
    if isinstance(value, torch.device | torch.dtype):
        return [f"torch.{type(value).__name__}", str(value).removeprefix("torch.")]
    if isinstance(value, torch.Size):
        return ["torch.Size", list(value)]
    if hasattr(value, "state_dict"):
        raise UnsupportedError(f"a {type(value).__name__} is saved as its state_dict()")
    return None


def _values(tensor: Any, encoder: MemberEncoder) -> Spec:
    torch = sys.modules["torch"]
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    if not is_plain or tensor.is_quantized or tensor.is_meta or tensor.is_nested:
        raise UnsupportedError("only dense tensors that have their values are saved")
    tensor = tensor.detach()
    if tensor.numel() * tensor.element_size() <= SMALL_NBYTES:
        return encoder.array(_as_numpy(tensor))
    dtype = _as_numpy(tensor.new_empty(0)).dtype
    array = MemoryArray(
        path="", shape=tuple(tensor.shape), form=form_of(dtype), content=tensor, as_values=_as_numpy
    )
    return ["stored", encoder.large(array), dtype.str]


def _as_numpy(tensor: Any) -> Values:
    """A type that NumPy lacks, such as bfloat16, gives its bits as integers."""
    try:
        return np.asarray(tensor.numpy(force=True))
    except TypeError:
        bits = getattr(sys.modules["torch"], f"int{8 * tensor.element_size()}")
        return np.asarray(tensor.resolve_conj().resolve_neg().view(bits).numpy(force=True))


def _state(module: Any) -> Iterator[tuple[str, Any]]:
    """Yield parameters, buffers, submodules and public attributes. A function is no state."""
    torch = sys.modules["torch"]
    if isinstance(module, torch.jit.ScriptModule):
        raise UnsupportedError("a TorchScript module is saved as its state_dict()")
    public = {n: v for n, v in vars(module).items() if not n.startswith("_") and not _is_code(v)}
    state = public | module._parameters | module._buffers | module._modules
    own: dict[str, Any] = {}
    module._save_to_state_dict(own, "", keep_vars=True)
    if hidden := own.keys() - state.keys() - {EXTRA_STATE}:
        raise UnsupportedError(f"only its state_dict() has {min(hidden)!r}; save that")
    yield from (state | own).items()
    yield from extra_attributes(module, state)


def _is_code(value: object) -> bool:
    return inspect.isroutine(value) or isinstance(value, type | partial)


def _torch() -> Any:
    with needing("Loading a tensor", "torch"):
        import torch

    return torch


def _dtype(name: str) -> Any:
    if not isinstance(dtype := vars(_torch()).get(name), _torch().dtype):
        raise ValueError(f"this release of torch has no type {name}")
    return dtype


def decode(values: Values, dtype: str, requires_grad: bool, is_parameter: bool) -> Any:
    if _as_numpy(_torch().empty(0, dtype=_dtype(dtype))).dtype != values.dtype:
        raise ValueError(f"a tensor of {dtype} has values of {values.dtype}")
    tensor = _torch().from_numpy(values).view(_dtype(dtype))
    if is_parameter:
        return _torch().nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_(requires_grad)


DECODERS = {
    "torch.device": lambda name: _torch().device(name),
    "torch.dtype": _dtype,
    "torch.Size": lambda lengths: _torch().Size(lengths),
}

"""What stands in, during export, for the functions that read memory. Only here are a tensor's strides known."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from transplant._support.torch_private import base_of, get_proxy_mode, get_proxy_slot
from transplant.capture import locations
from transplant.capture.trace.custom_ops import SymbolicLength
from transplant.errors import UnsupportedError


def _refusal(name: str, complaint: str) -> UnsupportedError:
    return UnsupportedError(f"{name} at {locations.describe(locations.model_frames())} {complaint}")


def _as_vector(tensor: Tensor) -> Tensor | None:
    """A view of the elements in the order of their memory, if they fill it without gaps."""
    # Comparing symbolic strides would add conditions on the sizes.
    strides = [step.node.hint if isinstance(step, torch.SymInt) else step for step in tensor.stride()]
    order = sorted(range(tensor.ndim), key=lambda axis: -(strides[axis] or 0))
    ordered = tensor if tensor.is_contiguous() else tensor.permute(order)
    return ordered.view(-1) if ordered.is_contiguous() else None


def _memory(input: Tensor, storage_offset: SymbolicLength | None) -> tuple[Tensor, SymbolicLength | None]:
    """A vector that views the input's memory, and the offset in it: None is its start."""
    base, mode = base_of(input), get_proxy_mode()
    # A slice may be read beyond its ends. The base is not traced where it lies inside an operator.
    is_traced = base is not None and base.dtype == input.dtype and mode and get_proxy_slot(base, mode.tracer, None)
    for whole in (base, input) if base is not None and is_traced else (input,):
        if (vector := _as_vector(whole)) is None:
            continue
        if whole is input and storage_offset is None:
            return vector, None
        if whole.storage_offset() == 0:
            return vector, input.storage_offset() if storage_offset is None else storage_offset
    raise _refusal("as_strided", "reads memory that lies outside its input. Call it on a clone().")


def _read(
    function: Callable[..., Tensor],
    input: Tensor,
    size: Sequence[SymbolicLength],
    stride: Sequence[SymbolicLength],
    storage_offset: SymbolicLength | None = None,
) -> Tensor:
    vector, offset = _memory(input, storage_offset)
    return function(vector, size, stride, offset)


def _write(
    input: Tensor,
    src: Tensor,
    size: Sequence[SymbolicLength],
    stride: Sequence[SymbolicLength],
    storage_offset: SymbolicLength | None = None,
) -> Tensor:
    (vector, offset), start = _memory(input, storage_offset), _memory(input, None)[1]
    return vector.as_strided_scatter(src, size, stride, offset).as_strided(input.shape, input.stride(), start)


def _resize(function: Callable[..., Tensor], input: Tensor, *args: object, **kwargs: object) -> Tensor:
    is_plain = input.is_contiguous() and kwargs.get("memory_format") in (None, torch.contiguous_format)
    count = input.numel()
    result = function(input, *args, **kwargs)
    if not is_plain or result.numel() > count:
        raise _refusal(function.__name__, "grows a tensor, or depends on its memory layout. Use reshape, or pad.")
    return result


STRIDE_STAND_INS: dict[Any, Callable[..., object]] = {
    **{
        function: functools.partial(_read, function)
        for function in (torch.as_strided, Tensor.as_strided, torch.as_strided_copy)
    },
    torch.as_strided_scatter: _write,
    Tensor.as_strided_scatter: _write,
    **{function: functools.partial(_resize, function) for function in (Tensor.resize_, Tensor.resize_as_)},
}

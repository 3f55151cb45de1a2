"""Overrides `narrow`, so that its start may come from a tensor's values."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from transplant.capture.trace.custom_ops import SymbolicLength


def _narrow(
    function: Callable[..., Tensor], input: Tensor, dim: int, start: Tensor | SymbolicLength, length: SymbolicLength
) -> Tensor:
    """Calls `narrow` or `narrow_copy` with a number as the start, because export fails on a tensor there.

    If the start is data-dependent, export takes the result's length to be so too. It is told that this is `length`.
    """
    result = function(input, dim, start.item() if isinstance(start, Tensor) else start, length)
    if not isinstance(length, Tensor):
        torch._check(result.shape[dim] == length)
    return result


NARROW_OVERRIDES: dict[object, Callable[..., object]] = {
    function: functools.partial(_narrow, function)
    for function in (torch.narrow, Tensor.narrow, torch.narrow_copy, Tensor.narrow_copy)
}

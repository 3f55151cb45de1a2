"""Keeps the length of a slice exact where a bound may lie beyond the axis.

    x[:, :300]     ->     x[:, :min(300, n)]
    x[:, -4:]      ->     x[:, n - min(4, n):]

Export would take the length to be `n` or 300, whichever it is for the example, and the model may go on to use it.

The two forms above are always rewritten. Other slices, such as `table[:n]` or a crop, fill library models, where the
rewrite would only make the sizes longer. There export's guess stays, as long as the model has no branch: every use of
the length then runs on every input, and the check runs the model past the bound.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from transplant._support.torch_private import is_from_values, statically_known_true
from transplant.registry.values import Arguments

_ENDLESS = 2**31


def axes_indexed_by(index: object) -> int:
    """How many of a tensor's axes an index stands for."""
    if isinstance(index, Tensor) and index.dtype in (torch.bool, torch.uint8):
        return int(index.ndim)
    return int(index is not None and not isinstance(index, bool))


class Slices(TorchFunctionMode):
    """Rewrites the bounds of slices.

    Attributes:
        are_all_exact: Whether every slice is rewritten.
        has_guessed: Whether export has assumed something about the bounds of a slice that was not.
    """

    def __init__(self, are_all_exact: bool, count_guards: Callable[[], int]) -> None:
        super().__init__()
        self.are_all_exact, self.count_guards, self.has_guessed = are_all_exact, count_guards, False

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Sequence[Any] = (), kwargs: Arguments | None = None
    ) -> object:
        if func is not Tensor.__getitem__:
            return func(*args, **kwargs or {})
        tensor, where = args
        parts = list(where) if type(where) is tuple else [where]
        axis, may_guess = 0, False
        for place, part in enumerate(parts):
            if isinstance(part, slice) and axis < tensor.ndim and _depends_on_a_size(part, tensor.shape[axis]):
                exact = _clamped(part, tensor.shape[axis]) if self.are_all_exact or _is_a_window(part) else None
                parts[place], may_guess = exact or part, may_guess or exact is None
            if part is ...:
                axis = tensor.ndim - sum(map(axes_indexed_by, parts[place + 1 :]))
            else:
                axis += axes_indexed_by(part)
        before = self.count_guards()
        result = func(tensor, tuple(parts) if type(where) is tuple else parts[0])
        self.has_guessed |= may_guess and self.count_guards() > before
        return result


def _depends_on_a_size(part: slice, length: object) -> bool:
    """Export itself is exact for numbers that come from a tensor's values."""
    bounds = [bound for bound in (part.start, part.stop) if bound is not None]
    dynamic = [number for number in (*bounds, length) if isinstance(number, torch.SymInt)]
    are_numbers = all(isinstance(bound, int | torch.SymInt) for bound in bounds)
    return bool(bounds and dynamic) and are_numbers and not any(is_from_values(n.node.expr) for n in dynamic)


def _is_a_window(part: slice) -> bool:
    """Whether it takes the first or the last few items."""
    if type(part.stop) is int and 1 < part.stop < _ENDLESS:
        return part.start is None or (type(part.start) is int and part.start == 0)
    return type(part.start) is int and part.start < -1 and part.stop is None


def _clamped(part: slice, length: Any) -> slice | None:
    """The same slice with bounds that lie within the axis. None if the sign of a bound is not known."""

    def clamped(bound: Any) -> Any:
        if type(bound) is int and abs(bound) <= 1:  # No axis is shorter than that.
            return bound
        if statically_known_true(bound >= 0):
            return torch.sym_min(bound, length)
        return length - torch.sym_min(-bound, length) if statically_known_true(bound < 0) else NotImplemented

    start, stop = (None if bound is None else clamped(bound) for bound in (part.start, part.stop))
    if start is NotImplemented or stop is NotImplemented:
        return None
    if isinstance(start, torch.SymInt) and isinstance(stop, torch.SymInt):
        stop = torch.sym_max(start, stop)
    return slice(start, stop, part.step)

"""Clamps the bounds of a slice to its axis, so that the slice's traced length is right at every size.

    x[:, :300]     ->     x[:, :min(300, n)]
    x[:, -4:]      ->     x[:, n - min(4, n):]

Without this, export takes the length to be `n` or 300, whichever it is for the example, and the model may go on to use
that length.

The two forms above are always rewritten. Other slices, such as `table[:n]` or a crop, are very common in library
models, where the rewrite would only make the size expressions longer. For those, export's guess stays as long as the
model has no branch: every use of the length then runs on every input, and the check runs the model past the bound.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from transplant._support.torch_private import is_data_dependent, statically_known_true
from transplant.capture.trace.custom_ops import SymbolicLength
from transplant.registry.values import Arguments

_OPEN_END = 2**31  # A bound this large, such as `sys.maxsize`, means "to the end".


def axes_indexed_by(index: object) -> int:
    """Counts the axes that one part of an index consumes: a mask's rank, none for None or a bool, and else one."""
    if isinstance(index, Tensor) and index.dtype in (torch.bool, torch.uint8):
        return int(index.ndim)
    return 0 if index is None or isinstance(index, bool) else 1


class SliceClamping(TorchFunctionMode):
    """A function mode that clamps the bounds of the slices in `tensor[...]`.

    Args:
        are_all_exact: The initial value of that attribute.
        count_guards: Returns how many guards the trace has so far.

    Attributes:
        are_all_exact: Whether every slice is clamped, and not only those that take the first or last few items.
        has_guessed: Whether export has added a guard for a slice that was not clamped. It has then assumed, from the
            example, on which side of the axis's end a bound lies.
    """

    def __init__(self, are_all_exact: bool, count_guards: Callable[[], int]) -> None:
        super().__init__()
        self.are_all_exact = are_all_exact
        self.has_guessed = False
        self._count_guards = count_guards

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Sequence[Any] = (), kwargs: Arguments | None = None
    ) -> object:
        if func is not Tensor.__getitem__:
            return func(*args, **kwargs or {})
        tensor, index = args
        parts = list(index) if type(index) is tuple else [index]
        are_all_clamped = self._clamp_slices(tensor, parts)
        guards_before = self._count_guards()
        result = func(tensor, tuple(parts) if type(index) is tuple else parts[0])
        if not are_all_clamped and self._count_guards() > guards_before:
            self.has_guessed = True
        return result

    def _clamp_slices(self, tensor: Tensor, parts: list[object]) -> bool:
        """Clamps the slices among an index's parts, in place. Returns False if a dynamic one stays unclamped."""
        are_all_clamped = True
        axis = 0
        for position, part in enumerate(parts):
            if isinstance(part, slice) and axis < tensor.ndim and _depends_on_dynamic_size(part, tensor.shape[axis]):
                should_clamp = self.are_all_exact or _takes_first_or_last_items(part)
                clamped = _clamp_slice(part, tensor.shape[axis]) if should_clamp else None
                if clamped is None:
                    are_all_clamped = False
                else:
                    parts[position] = clamped
            if part is ...:
                axis = tensor.ndim - sum(map(axes_indexed_by, parts[position + 1 :]))
            else:
                axis += axes_indexed_by(part)
        return are_all_clamped


def _depends_on_dynamic_size(part: slice, length: SymbolicLength) -> bool:
    """Whether a slice has integer bounds, and one of them or the axis's length is computed from the inputs' sizes.

    A number that comes from a tensor's values does not count, because export does not guess about those.
    """
    bounds = [bound for bound in (part.start, part.stop) if bound is not None]
    if not bounds or not all(isinstance(bound, int | torch.SymInt) for bound in bounds):
        return False
    symbolic = [number for number in (*bounds, length) if isinstance(number, torch.SymInt)]
    return bool(symbolic) and not any(is_data_dependent(number.node.expr) for number in symbolic)


def _takes_first_or_last_items(part: slice) -> bool:
    """Whether the slice is `[:k]` or `[-k:]`, for a fixed `k` above 1."""
    if type(part.stop) is int and 1 < part.stop < _OPEN_END:
        return part.start is None or (type(part.start) is int and part.start == 0)
    return type(part.start) is int and part.start < -1 and part.stop is None


def _clamp_slice(part: slice, length: SymbolicLength) -> slice | None:
    """Returns an equivalent slice whose bounds lie within the axis. None if the sign of a bound is not known."""
    start, stop = (None if bound is None else _clamp_bound(bound, length) for bound in (part.start, part.stop))
    if start is NotImplemented or stop is NotImplemented:
        return None
    if isinstance(start, torch.SymInt) and isinstance(stop, torch.SymInt):
        stop = torch.sym_max(start, stop)  # A slice that ends before it starts is empty.
    return slice(start, stop, part.step)


def _clamp_bound(bound: SymbolicLength, length: SymbolicLength) -> SymbolicLength:
    """Returns an equivalent slice bound that lies within an axis of this length, without adding a guard.

    The bounds -1, 0 and 1 stay as they are, and any other becomes a position from 0 to `length`. The result is
    NotImplemented if the bound's sign is not known, since None would mean an open end.
    """
    if type(bound) is int and abs(bound) <= 1:  # No dynamic axis is shorter than 1.
        return bound
    if statically_known_true(bound >= 0):
        return torch.sym_min(bound, length)
    if statically_known_true(bound < 0):
        return length - torch.sym_min(-bound, length)
    return NotImplemented

"""Keeps the length of a slice exact where a constant bound may lie beyond a dynamic axis.

    x[:, :300]     ->     x[:, :min(300, n)]
    x[:, -4:]      ->     x[:, n - min(4, n):]

Export would take the length to be `n` or 300, whichever it is for the example, and the model may go on to use it.
"""

import torch
from torch import Tensor


def axes_indexed_by(index: object) -> int:
    """How many of a tensor's axes an index stands for."""
    if isinstance(index, Tensor) and index.dtype in (torch.bool, torch.uint8):
        return int(index.ndim)
    return int(index is not None and not isinstance(index, bool))


def get_item(tensor: Tensor, where: object) -> Tensor:
    parts = list(where) if type(where) is tuple else [where]
    axis = 0
    for place, part in enumerate(parts):
        if isinstance(part, slice) and axis < tensor.ndim and isinstance(tensor.shape[axis], torch.SymInt):
            parts[place] = _within(part, tensor.shape[axis])
        if part is ...:
            axis = tensor.ndim - sum(map(axes_indexed_by, parts[place + 1 :]))
        else:
            axis += axes_indexed_by(part)
    return Tensor.__getitem__(tensor, tuple(parts) if type(where) is tuple else parts[0])


def _within(part: slice, length: torch.SymInt) -> slice:
    start, stop = part.start, part.stop
    if type(stop) is int and 1 < stop < 2**31 and (start is None or (type(start) is int and start == 0)):
        stop = torch.sym_min(stop, length)
    if type(start) is int and start < -1 and stop is None:
        start = length - torch.sym_min(-start, length)
    return slice(start, stop, part.step)

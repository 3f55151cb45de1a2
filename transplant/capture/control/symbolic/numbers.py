"""Python's numbers and their symbolic twins. Branches and loops hand them on as tensors."""

from typing import Any

import torch
from torch import Tensor

SYMBOLIC: Any = (torch.SymBool, torch.SymInt, torch.SymFloat)
_KINDS: dict[torch.dtype, Any] = {
    torch.bool: (bool, torch.SymBool),
    torch.int64: (int, torch.SymInt),
    torch.float32: (float, torch.SymFloat),
}
NUMBERS: Any = (int, float, *SYMBOLIC)


def dtype_of(*things: object) -> torch.dtype:
    """That of a tensor, or the one that holds all of these numbers."""
    if isinstance(things[0], Tensor):
        return things[0].dtype
    own = [next(dtype for dtype, kinds in _KINDS.items() if isinstance(thing, kinds)) for thing in things]
    return max(own, key=list(_KINDS).index)


def as_tensor(thing: object, dtype: torch.dtype | None = None) -> Tensor:
    return thing if isinstance(thing, Tensor) else torch.scalar_tensor(thing, dtype=dtype or dtype_of(thing))


def shape_of(thing: object) -> list[Any]:
    return list(thing.shape) if isinstance(thing, Tensor) else []

"""Traces a function that PyTorch vectorizes with `torch.vmap`, such as the `score_mod` of `flex_attention`.

Export would record the steps of `vmap` itself, which no mapping converts. Below autograd, it sees only the ordinary
operators that `vmap` runs on the whole batch.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from transplant._support.torch_private import traced_below_autograd
from transplant.registry.values import Arguments


@contextlib.contextmanager
def vmap_traced() -> Iterator[None]:
    """Make the trace record the calls of `torch.vmap` inside the block as ordinary operators."""
    with traced_below_autograd(), _ScalarIndices():
        yield


class _ScalarIndices(TorchFunctionMode):
    """Makes `table[i]` a gather if `i` is a scalar tensor. PyTorch would ask for its number, which `vmap` forbids."""

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Sequence[Tensor] = (), kwargs: Arguments | None = None
    ) -> object:
        if func is Tensor.__getitem__:
            table, index = args
            parts = index if isinstance(index, tuple) else (index,)
            if any(map(_is_scalar_index, parts)) and all(map(_is_index_or_number, parts)):
                return torch.ops.aten.index(table, [_as_tensor(part) for part in parts])
        return func(*args, **kwargs or {})


def _is_scalar_index(part: object) -> bool:
    return isinstance(part, Tensor) and part.ndim == 0 and part.dtype != torch.bool


def _is_index_or_number(part: object) -> bool:
    return isinstance(part, Tensor) or type(part) in (int, torch.SymInt)


def _as_tensor(part: Tensor | int) -> Tensor:
    return part if isinstance(part, Tensor) else torch.full((), part, dtype=torch.int64)

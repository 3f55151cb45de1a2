"""Weights that `forward` writes anew on each call, as a masked convolution does. The graph computes them each time."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from transplant._support.torch_private import is_exporting
from transplant.registry.values import Arguments


@contextlib.contextmanager
def as_copies(model: nn.Module, keys: Collection[str]) -> Iterator[None]:
    """During export the model holds copies of these tensors, to which a write is like any other."""
    copy_of = functools.cache(Tensor.clone)
    copies = []
    for key in keys:
        path, _, name = key.rpartition(".")
        owner = model.get_submodule(path)
        held = owner._parameters if name in owner._parameters else vars(owner)
        held[name] = copy_of(held[name])
        copies.append(held[name])
    with through_data(copies):
        yield


def through_data(tensors: list[Tensor]) -> contextlib.AbstractContextManager[object]:
    """During export, a write to the `data` of one of these tensors becomes a write to the tensor."""
    return _ThroughData(tensors) if tensors and is_exporting() else contextlib.nullcontext()


class _ThroughData(TorchFunctionMode):
    """Export does not see what is done to a tensor's `data`."""

    def __init__(self, copies: list[Tensor]) -> None:
        super().__init__()
        self.copies = copies

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Sequence[Any] = (), kwargs: Arguments | None = None
    ) -> object:
        if getattr(func, "__self__", None) is not Tensor.data or not any(args[0] is own for own in self.copies):
            return func(*args, **kwargs or {})
        return args[0] if func.__name__ == "__get__" or args[0] is args[1] else args[0].copy_(args[1])

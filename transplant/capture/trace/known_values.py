"""A tensor that is the same on every call keeps its values in a trace, so they can give sizes and steer Python."""

from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch.overrides import TorchFunctionMode

from transplant._support.torch_private import outside_export, pytree
from transplant._support.trees import leaves
from transplant.registry.values import Arguments

_TRACED = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)


class Known(torch.Tensor):
    """Marks such a tensor, and what is computed from it alone."""

    __torch_function__ = torch.nn.Parameter.__torch_function__  # outside a trace, the mark does not spread


class KnownValues(TorchFunctionMode):
    """Once it has met a `Known` tensor, the model's own ranges and lists of numbers are known too."""

    is_on = False

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Sequence[object] = (), kwargs: Arguments | None = None
    ) -> object:
        kwargs = kwargs or {}
        marks = [type(x) is Known for x in leaves([args, kwargs], _TRACED)]
        self.is_on |= any(marks)
        if not any(marks) and not (self.is_on and not marks and func in (torch.arange, torch.tensor)):
            return func(*args, **kwargs)
        with outside_export():
            args, kwargs = pytree.tree_map_only(Known, lambda x: x.as_subclass(torch.Tensor), (args, kwargs))
            if all(marks):
                results = func(*args, **kwargs)
                return cast(object, pytree.tree_map_only(torch.Tensor, lambda y: y.as_subclass(Known), results))
        return func(*args, **kwargs)

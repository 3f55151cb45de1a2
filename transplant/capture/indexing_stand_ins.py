"""Stand-ins for `linspace`, `one_hot` and `take_along_dim`, whose own shape rules pin dynamic sizes during export."""

from typing import Any

import torch

_library = torch.library.Library("transplant", "FRAGMENT")
_library.define("linspace(Tensor like, Scalar start, Scalar end, SymInt steps) -> Tensor")
_library.impl("linspace", lambda like, *numbers: torch.linspace(*numbers, dtype=like.dtype), "CPU")
_library.define("take_along_dim(Tensor input, Tensor indices, int? dim=None) -> Tensor")
_library.impl("take_along_dim", torch.take_along_dim, "CPU")


@torch.library.register_fake("transplant::linspace", lib=_library)
def _spaced(like: Any, start: Any, end: Any, steps: Any) -> Any:
    return like.new_empty(steps)


@torch.library.register_fake("transplant::take_along_dim", lib=_library)
def _taken(input: Any, indices: Any, dim: int | None = None) -> Any:
    if dim is None:
        return input.new_empty(indices.numel())
    shape = list(input.shape)
    shape[dim] = 1
    return input.new_empty(torch.broadcast_shapes(shape, indices.shape))


def _linspace(start: Any, end: Any, steps: Any, **options: Any) -> Any:
    numbers = (start, end, steps)
    if any(map(torch.is_tensor, numbers)) or not any(isinstance(it, torch.SymInt | torch.SymFloat) for it in numbers):
        return torch.linspace(*numbers, **options)
    return torch.ops.transplant.linspace(torch.empty(0, **options), *numbers)


def _take_along_dim(input: Any, indices: Any, dim: int | None = None) -> Any:
    return (torch.ops.transplant if input.ndim else torch).take_along_dim(input, indices, dim)


def _one_hot(tensor: Any, num_classes: Any = -1) -> Any:
    if not isinstance(num_classes, torch.SymInt):
        return torch.nn.functional.one_hot(tensor, num_classes)
    return (tensor.unsqueeze(-1) == torch.arange(num_classes)).long()


INDEXING_STAND_INS: dict[Any, Any] = {
    torch.linspace: _linspace,
    torch.nn.functional.one_hot: _one_hot,
    torch.take_along_dim: _take_along_dim,
    torch.Tensor.take_along_dim: _take_along_dim,
}

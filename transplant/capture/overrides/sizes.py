"""What stands in, during export, for functions that PyTorch traces only at fixed sizes.

One with a mapping becomes an operator of the same name. The others are spelled out in functions that stay free.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from transplant._support.torch_private import tell_item
from transplant._support.trees import as_list, leaves, per_axis
from transplant.capture.trace.custom_ops import SymbolicLength, define

StandIn: TypeAlias = Callable[..., object]
_FACTORY_OPTIONS = ("dtype", "layout", "device", "pin_memory", "requires_grad")


def _is_dynamic(*things: object) -> bool:
    shapes = [list(tensor.shape) for tensor in leaves(things, Tensor)]
    return any(True for _ in leaves([things, shapes], (torch.SymInt, torch.SymFloat)))


def _where_dynamic(function: Callable[..., object], free: StandIn) -> dict[object, StandIn]:
    def stand_in(*args: object, **kwargs: object) -> object:
        is_needed = _is_dynamic(args, list(kwargs.values())) and kwargs.get("out") is None
        return (free if is_needed else function)(*args, **kwargs)

    return {function: stand_in}


def _factory(
    name: str, arguments: str, shape: Callable[..., list[SymbolicLength]], dtype: torch.dtype | None = None
) -> dict[object, StandIn]:
    """For a function of numbers. Its operator takes the dtype from a first argument, `like`."""
    function = getattr(torch, name)
    operator = define(
        name,
        lambda like, *numbers: function(*numbers, dtype=like.dtype),
        lambda like, *numbers: like.new_empty(shape(*numbers)),
        default=f"Tensor like, {arguments}",
    )

    def free(*args: object, **kwargs: object) -> object:
        if any(map(torch.is_tensor, (*args, *kwargs.values()))):
            return function(*args, **kwargs)
        options = {key: option for key in _FACTORY_OPTIONS if (option := kwargs.pop(key, None)) is not None}
        return operator(torch.empty(0, **{"dtype": dtype, **options}), *args, **kwargs)

    return _where_dynamic(function, free)


def _window(name: str, more: str = "") -> dict[object, StandIn]:
    return _factory(f"{name}_window", f"SymInt window_length, bool periodic=True{more}", lambda length, *_: [length])


def _lower_count(row: SymbolicLength, col: SymbolicLength, offset: SymbolicLength = 0) -> SymbolicLength:
    """The elements on and below a diagonal: a triangle, less the corners that lie outside the matrix."""

    def triangle(side: SymbolicLength) -> SymbolicLength:
        side = torch.sym_max(side, 0)
        return side * (side + 1) // 2

    return triangle(row + offset) - triangle(offset) - triangle(row + offset - col) + triangle(offset - col)


def _triangle(name: str, count: Callable[..., SymbolicLength]) -> dict[object, StandIn]:
    return _factory(name, "SymInt row, SymInt col, SymInt offset=0", lambda *sizes: [2, count(*sizes)], torch.int64)


def _scaled(input: Tensor, scale_factor: list[float], *_: object) -> Tensor:
    lengths = [torch.sym_int(length * factor) for length, factor in zip(input.shape[2:], scale_factor, strict=True)]
    return input.new_empty(*input.shape[:2], *lengths)


_INTERPOLATE = define(
    "interpolate",
    lambda input, factors, mode, corners, antialias: functional.interpolate(
        input, None, factors, mode, corners, antialias=antialias
    ),
    _scaled,
    default="Tensor input, Scalar[] scale_factor, str mode, bool? align_corners, bool antialias",
)


def _interpolate(input: Tensor, size: Any = None, scale_factor: Any = None, **options: Any) -> Tensor:
    if options["mode"] == "area" and input.ndim == 3 and _is_dynamic([input, scale_factor] if size is None else size):
        size, scale_factor = (None if given is None else [1, *as_list(given)] for given in (size, scale_factor))
        return functional.interpolate(input.unsqueeze(2), size, scale_factor, **options).squeeze(2)
    if not _is_dynamic(scale_factor) or options["recompute_scale_factor"] or options["mode"] == "area":
        return functional.interpolate(input, size, scale_factor, **options)
    factors = per_axis(scale_factor, input.ndim - 2)
    return _INTERPOLATE(input, factors, options["mode"], options["align_corners"], options["antialias"])


def _adaptive_avg_pool1d(input: Tensor, output_size: SymbolicLength | Sequence[SymbolicLength]) -> Tensor:
    if not _is_dynamic(output_size):
        return functional.adaptive_avg_pool1d(input, output_size)
    return functional.adaptive_avg_pool2d(input.unsqueeze(-2), [1, *as_list(output_size)]).squeeze(-2)


_GEQRF = define(
    "geqrf",
    lambda input: tuple(part.contiguous() for part in torch.geqrf(input)),
    lambda input: (input.new_empty(input.shape), input.new_empty(*input.shape[:-2], torch.sym_min(*input.shape[-2:]))),
    "(Tensor, Tensor)",
    default="Tensor input",
)


def _geqrf(input: Tensor) -> object:
    return torch.return_types.geqrf(_GEQRF(input))


def _div(input: Any, other: Any, **options: Any) -> Tensor:
    """A whole quotient of sizes is a tensor, which a model may use as a size again."""
    result, mode = torch.div(input, other, **options), options.get("rounding_mode")
    is_of_sizes = isinstance(input, torch.SymInt) and isinstance(other, int | torch.SymInt)
    if is_of_sizes and (mode == "floor" or (mode == "trunc" and input >= 0 and other > 0)):
        tell_item(result, input // other)
    return result


def _kron(input: Tensor, other: Tensor) -> Tensor:
    rank = max(input.ndim, other.ndim)
    outer, inner = ([1] * (rank - tensor.ndim) + list(tensor.shape) for tensor in (input, other))
    blocks = input.reshape([n for length in outer for n in (length, 1)])
    within = other.reshape([n for length in inner for n in (1, length)])
    return (blocks * within).reshape([one * two for one, two in zip(outer, inner, strict=True)])


def _tensor_split(input: Tensor, *args: Any, **kwargs: Any) -> object:
    given = dict(zip(("indices", "dim"), args, strict=False)) | kwargs
    if not isinstance(given.get("indices"), list | tuple):
        return torch.tensor_split(input, *args, **kwargs)
    ends = itertools.pairwise([None, *given["indices"], None])
    return tuple(torch.ops.aten.slice(input, given.get("dim", 0), start, stop) for start, stop in ends)


def _slopes(x: Tensor, spacing: Tensor | float, edge_order: int) -> Tensor:
    """Along the last axis. `spacing` is the step, or a vector of coordinates."""
    if not isinstance(spacing, Tensor) or not spacing.ndim:
        first, last = x[..., 1:2] - x[..., :1], x[..., -1:] - x[..., -2:-1]
        if edge_order == 2:
            first = -1.5 * x[..., :1] + 2 * x[..., 1:2] - 0.5 * x[..., 2:3]
            last = 0.5 * x[..., -3:-2] - 2 * x[..., -2:-1] + 1.5 * x[..., -1:]
        return torch.cat([first / spacing, (x[..., 2:] - x[..., :-2]) / 2 / spacing, last / spacing], -1)
    steps = spacing[1:] - spacing[:-1]
    chords = (x[..., 1:] - x[..., :-1]) / steps
    bends = (chords[..., 1:] - chords[..., :-1]) / (steps[1:] + steps[:-1])  # of the parabola through three points
    first, last = chords[..., :1], chords[..., -1:]
    if edge_order == 2:
        first, last = first - bends[..., :1] * steps[:1], last + bends[..., -1:] * steps[-1:]
    return torch.cat([first, chords[..., :-1] + bends * steps[:-1], last], -1)


def _gradient(
    input: Tensor, *, spacing: Any = None, dim: int | Sequence[int] | None = None, edge_order: int = 1
) -> tuple[Tensor, ...]:
    axes = range(input.ndim) if dim is None else as_list(dim)
    pairs = zip(axes, per_axis(1 if spacing is None else spacing, len(axes)), strict=True)
    return tuple(_slopes(input.movedim(axis, -1), step, edge_order).movedim(-1, axis) for axis, step in pairs)


def _cov(
    input: Tensor, *, correction: int = 1, fweights: Tensor | None = None, aweights: Tensor | None = None
) -> Tensor:
    x = torch.atleast_2d(input)
    given = [weights for weights in (fweights, aweights) if weights is not None]
    weights = functools.reduce(torch.mul, given, torch.ones_like(x[0]))
    total = weights.sum()
    centred = x - (x * weights).sum(1, keepdim=True) / total
    degrees = total - correction * (1 if aweights is None else (weights * aweights).sum() / total)
    return (centred @ (centred * weights).T.conj() / degrees.clamp(min=0)).squeeze()


def _corrcoef(input: Tensor) -> Tensor:
    if input.is_complex():
        return torch.corrcoef(input)
    covariance = _cov(input)
    if not covariance.ndim:
        return covariance / covariance
    spread = covariance.diagonal().sqrt()
    return (covariance / spread[:, None] / spread).clamp(-1, 1)


SIZE_STAND_INS: dict[Any, StandIn] = {
    **_window("hann"),
    **_window("bartlett"),
    **_window("blackman"),
    **_window("hamming", ", float alpha=0.54, float beta=0.46"),
    **_window("kaiser", ", float beta=12.0"),
    **_factory("logspace", "Scalar start, Scalar end, SymInt steps, float base=10.0", lambda *given: [given[2]]),
    **_triangle("tril_indices", _lower_count),
    **_triangle("triu_indices", lambda row, col, offset=0: _lower_count(col, row, -offset)),
    **_where_dynamic(torch.div, _div),
    **_where_dynamic(torch.geqrf, _geqrf),
    **_where_dynamic(Tensor.geqrf, _geqrf),
    **_where_dynamic(torch.kron, _kron),
    **_where_dynamic(Tensor.kron, _kron),
    **_where_dynamic(torch.gradient, _gradient),
    **_where_dynamic(torch.tensor_split, _tensor_split),
    **_where_dynamic(Tensor.tensor_split, _tensor_split),
    **dict.fromkeys([torch.cov, Tensor.cov], _cov),
    **dict.fromkeys([torch.corrcoef, Tensor.corrcoef], _corrcoef),
    functional.interpolate: _interpolate,
    functional.adaptive_avg_pool1d: _adaptive_avg_pool1d,
}

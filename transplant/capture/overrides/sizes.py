"""Overrides the functions that PyTorch can trace only at fixed sizes.

A function that has a mapping becomes a custom operator of the same name, with a shape rule that stays symbolic. The
others are decomposed into functions that export can trace at dynamic sizes. `functions` dispatches to all of them.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from transplant._support.torch_private import is_data_dependent, set_item_memo
from transplant._support.trees import as_list, has_leaf, leaves, per_axis
from transplant._support.versions import release_of
from transplant.capture.trace.custom_ops import SymbolicLength, define

OverrideTable = dict[object, Callable[..., object]]  # It maps real functions to their overrides.
_FACTORY_OPTIONS = ("dtype", "layout", "device", "pin_memory", "requires_grad")


def _has_dynamic_size(*arguments: object) -> bool:
    """Whether the nested arguments hold a symbolic number, or a tensor with a dynamic axis."""
    shapes = [list(tensor.shape) for tensor in leaves(arguments, Tensor)]
    return has_leaf([arguments, shapes], (torch.SymInt, torch.SymFloat))


def _override_if_dynamic(function: Callable[..., object], override: Callable[..., object]) -> OverrideTable:
    """Returns a table entry that uses `override` only for calls that involve a dynamic size, and that have no `out`."""

    def dispatch(*args: object, **kwargs: object) -> object:
        if _has_dynamic_size(args, kwargs) and "out" not in kwargs:
            return override(*args, **kwargs)
        return function(*args, **kwargs)

    return {function: dispatch}


def _factory_override(
    name: str, parameters: str, shape_of: Callable[..., list[SymbolicLength]], dtype: torch.dtype | None = None
) -> OverrideTable:
    """Overrides a function that makes a tensor from numbers alone, such as `torch.hann_window`, by a custom operator.

    The operator's first argument, `like`, is an empty tensor that only carries the dtype.

    Args:
        name: The function's name in `torch`, which the operator also takes.
        parameters: The function's numeric parameters, written as in an operator's schema.
        shape_of: Returns the result's shape for those numbers.
        dtype: The result's dtype if the call gives none. None means PyTorch's default float type.
    """
    function = getattr(torch, name)
    operator = define(
        name,
        lambda like, *numbers: function(*numbers, dtype=like.dtype),
        lambda like, *numbers: like.new_empty(shape_of(*numbers)),
        default=f"Tensor like, {parameters}",
    )

    def call_operator(*args: object, **kwargs: object) -> object:
        if any(map(torch.is_tensor, (*args, *kwargs.values()))):
            return function(*args, **kwargs)
        options = {key: kwargs[key] for key in _FACTORY_OPTIONS if kwargs.get(key) is not None}
        numbers = {key: number for key, number in kwargs.items() if key not in _FACTORY_OPTIONS}
        return operator(torch.empty(0, **{"dtype": dtype, **options}), *args, **numbers)

    return _override_if_dynamic(function, call_operator)


def _window_override(name: str, extra_parameters: str = "") -> OverrideTable:
    """Overrides `torch.<name>_window`. `extra_parameters` continues the schema after the two that all windows have."""
    parameters = f"SymInt window_length, bool periodic=True{extra_parameters}"
    return _factory_override(f"{name}_window", parameters, lambda window_length, *_: [window_length])


def _count_lower_triangle(row: SymbolicLength, col: SymbolicLength, offset: SymbolicLength = 0) -> SymbolicLength:
    """Counts the elements of a `row` by `col` matrix that lie on or below the diagonal at `offset`.

    The formula has no case distinction, so it adds no guard on the sizes. It takes a whole triangle, subtracts the
    corners above and to the right of the matrix, and adds back the part that those two corners share.
    """

    def triangle(side: SymbolicLength) -> SymbolicLength:
        side = torch.sym_max(side, 0)
        return side * (side + 1) // 2

    return triangle(row + offset) - triangle(offset) - triangle(row + offset - col) + triangle(offset - col)


def _count_upper_triangle(row: SymbolicLength, col: SymbolicLength, offset: SymbolicLength = 0) -> SymbolicLength:
    """Counts the elements on or above a diagonal, which are those on or below it in the transposed matrix."""
    return _count_lower_triangle(col, row, -offset)


def _triangle_indices_override(name: str, count: Callable[..., SymbolicLength]) -> OverrideTable:
    """Overrides `tril_indices` or `triu_indices`, whose result has the shape `[2, count(row, col, offset)]`."""
    parameters = "SymInt row, SymInt col, SymInt offset=0"
    return _factory_override(name, parameters, lambda *sizes: [2, count(*sizes)], torch.int64)


def _interpolate_shape_rule(input: Tensor, scale_factor: list[float], *_: object) -> Tensor:
    """Returns an empty tensor in which each spatial length is multiplied by its factor and rounded down."""
    lengths = [torch.sym_int(length * factor) for length, factor in zip(input.shape[2:], scale_factor, strict=True)]
    return input.new_empty(*input.shape[:2], *lengths)


_INTERPOLATE = define(
    "interpolate",
    lambda input, scale_factor, mode, align_corners, antialias: functional.interpolate(
        input, None, scale_factor, mode, align_corners, antialias=antialias
    ),
    _interpolate_shape_rule,
    default="Tensor input, Scalar[] scale_factor, str mode, bool? align_corners, bool antialias",
)


def _interpolate(input: Tensor, size: Any = None, scale_factor: Any = None, **options: Any) -> Tensor:
    """Overrides `F.interpolate` in the two cases in which it would specialize a size.

    A 1-D "area" resize to a dynamic length becomes a 2-D one of height 1. A `scale_factor` that is computed from
    dynamic sizes goes to a custom operator, unless PyTorch only derives a size from it. PyTorch passes all the
    `options` by keyword, also those that the model has left out.
    """
    is_area = options["mode"] == "area"
    if is_area and input.ndim == 3 and _has_dynamic_size([input, scale_factor] if size is None else size):
        size, scale_factor = (None if given is None else [1, *as_list(given)] for given in (size, scale_factor))
        return functional.interpolate(input.unsqueeze(2), size, scale_factor, **options).squeeze(2)
    if not _has_dynamic_size(scale_factor) or options["recompute_scale_factor"] or is_area:
        return functional.interpolate(input, size, scale_factor, **options)
    factors = per_axis(scale_factor, input.ndim - 2)
    return _INTERPOLATE(input, factors, options["mode"], options["align_corners"], options["antialias"])


def _adaptive_avg_pool1d(input: Tensor, output_size: SymbolicLength | Sequence[SymbolicLength]) -> Tensor:
    """Overrides `adaptive_avg_pool1d`. Only the 2-D function takes a dynamic output size, so that does the work."""
    if not _has_dynamic_size(output_size):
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
    """Overrides `geqrf` by a custom operator, and returns the named tuple that the real function returns."""
    return torch.return_types.geqrf(_GEQRF(input))


def _div(input: Tensor | SymbolicLength, other: Tensor | SymbolicLength, **options: object) -> Tensor:
    """Overrides `torch.div`, so that an integer quotient of two sizes can be used as a size again.

    `torch.div(n, 2, rounding_mode="floor")` gives a tensor, whose value export would treat as data. This tells export
    that the tensor's `item()` is `n // 2`.
    """
    result = torch.div(input, other, **options)
    if isinstance(input, torch.SymInt) and isinstance(other, int | torch.SymInt):
        mode = options.get("rounding_mode")
        if mode == "floor" or (mode == "trunc" and input >= 0 and other > 0):
            set_item_memo(result, input // other)
    return result


def _frequencies(
    is_two_sided: bool, n: SymbolicLength, d: float = 1.0, *, dtype: torch.dtype | None = None, **_: object
) -> Tensor:
    """Computes `fftfreq` or `rfftfreq` from a range. In the first, the upper half of the bins is negative."""
    bins = torch.arange(n if is_two_sided else n // 2 + 1)
    if is_two_sided:
        bins = torch.where(2 * bins < n, bins, bins - n)
    return bins.to(dtype or torch.get_default_dtype()) / n / d


def _kron(input: Tensor, other: Tensor) -> Tensor:
    """Computes the Kronecker product by broadcasting: `[a, 1, b, 1] * [1, c, 1, d]` is reshaped to `[a * c, b * d]`."""
    rank = max(input.ndim, other.ndim)
    outer_shape, inner_shape = ([1] * (rank - tensor.ndim) + list(tensor.shape) for tensor in (input, other))
    outer = input.reshape([size for length in outer_shape for size in (length, 1)])
    inner = other.reshape([size for length in inner_shape for size in (1, length)])
    return (outer * inner).reshape([first * second for first, second in zip(outer_shape, inner_shape, strict=True)])


def _tensor_split(input: Tensor, *args: object, **kwargs: object) -> object:
    """Computes `tensor_split` at a list of indices as slices. A number of sections or a tensor goes to the real one."""
    arguments = dict(zip(("indices", "dim"), args, strict=False)) | kwargs
    indices = arguments.get("indices")
    if not isinstance(indices, list | tuple):
        return torch.tensor_split(input, *args, **kwargs)
    bounds = itertools.pairwise([None, *indices, None])
    return tuple(torch.ops.aten.slice(input, arguments.get("dim", 0), start, stop) for start, stop in bounds)


def _gradient(
    input: Tensor, *, spacing: object = None, dim: int | Sequence[int] | None = None, edge_order: int = 1
) -> tuple[Tensor, ...]:
    """Computes `torch.gradient`, the numerical derivative along each axis in `dim`, from slices."""
    axes = range(input.ndim) if dim is None else as_list(dim)
    spacings = per_axis(1 if spacing is None else spacing, len(axes))
    derivatives = []
    for axis, axis_spacing in zip(axes, spacings, strict=True):
        has_coordinates = isinstance(axis_spacing, Tensor) and axis_spacing.ndim > 0
        differentiate = _derivative_at_coordinates if has_coordinates else _derivative_at_even_steps
        derivatives.append(differentiate(input.movedim(axis, -1), axis_spacing, edge_order).movedim(-1, axis))
    return tuple(derivatives)


def _derivative_at_even_steps(x: Tensor, step: Tensor | float, edge_order: int) -> Tensor:
    """Differentiates along the last axis, by central differences inside and by one-sided ones at the two ends."""
    if edge_order == 2:
        first = -1.5 * x[..., :1] + 2 * x[..., 1:2] - 0.5 * x[..., 2:3]
        last = 0.5 * x[..., -3:-2] - 2 * x[..., -2:-1] + 1.5 * x[..., -1:]
    else:
        first = x[..., 1:2] - x[..., :1]
        last = x[..., -1:] - x[..., -2:-1]
    return torch.cat([first / step, (x[..., 2:] - x[..., :-2]) / 2 / step, last / step], -1)


def _derivative_at_coordinates(x: Tensor, coordinates: Tensor, edge_order: int) -> Tensor:
    """Differentiates along the last axis, whose samples lie at these coordinates.

    The derivative at a sample is the slope of the parabola through it and its two neighbours. At the ends, it is the
    slope of the nearest such parabola for `edge_order=2`, and otherwise that of the line to the next sample.
    """
    steps = coordinates[1:] - coordinates[:-1]
    slopes = (x[..., 1:] - x[..., :-1]) / steps
    curvatures = (slopes[..., 1:] - slopes[..., :-1]) / (steps[1:] + steps[:-1])  # each parabola's leading coefficient
    first = slopes[..., :1]
    last = slopes[..., -1:]
    if edge_order == 2:
        first = first - curvatures[..., :1] * steps[:1]
        last = last + curvatures[..., -1:] * steps[-1:]
    return torch.cat([first, slopes[..., :-1] + curvatures * steps[:-1], last], -1)


def _cov(
    input: Tensor, *, correction: int = 1, fweights: Tensor | None = None, aweights: Tensor | None = None
) -> Tensor:
    """Computes `torch.cov`, the weighted covariance of the rows, from sums and one matrix product."""
    x = torch.atleast_2d(input)
    given_weights = [weights for weights in (fweights, aweights) if weights is not None]
    weights = functools.reduce(torch.mul, given_weights, torch.ones_like(x[0]))
    total = weights.sum()
    centred = x - (x * weights).sum(1, keepdim=True) / total
    degrees_of_freedom = total - correction * (1 if aweights is None else (weights * aweights).sum() / total)
    return (centred @ (centred * weights).T.conj() / degrees_of_freedom.clamp(min=0)).squeeze()


def _corrcoef(input: Tensor) -> Tensor:
    """Computes `torch.corrcoef` of a real tensor: the covariance, divided by both standard deviations."""
    if input.is_complex():
        return torch.corrcoef(input)
    covariance = _cov(input)
    if covariance.ndim == 0:  # For a single variable, the result is 1, or NaN if the variable is constant.
        return covariance / covariance
    deviations = covariance.diagonal().sqrt()
    return (covariance / deviations[:, None] / deviations).clamp(-1, 1)


def _narrow(
    function: Callable[..., Tensor], input: Tensor, dim: int, start: Tensor | SymbolicLength, length: SymbolicLength
) -> Tensor:
    """Calls `narrow` or `narrow_copy` with a number as the start, because export fails on a tensor there.

    If the start is data-dependent, export takes the result's length to be so too. It is told that this is `length`.
    """
    start = start.item() if isinstance(start, Tensor) else start
    # An older PyTorch takes a data-dependent start to be positive when it removes a write to the result.
    if release_of("torch") < (2, 14) and isinstance(start, torch.SymInt) and is_data_dependent(start.node.expr):
        signed = torch.full((), start, dtype=torch.int64)
        start = torch.where(signed < 0, signed + input.shape[dim], signed).item()
    result = function(input, dim, start, length)
    if not isinstance(length, Tensor):
        torch._check(result.shape[dim] == length)
    return result


SIZE_OVERRIDES: dict[Any, Callable[..., Any]] = {
    **_window_override("hann"),
    **_window_override("bartlett"),
    **_window_override("blackman"),
    **_window_override("hamming", ", float alpha=0.54, float beta=0.46"),
    **_window_override("kaiser", ", float beta=12.0"),
    **_factory_override(
        "logspace", "Scalar start, Scalar end, SymInt steps, float base=10.0", lambda start, end, steps, *_: [steps]
    ),
    **_triangle_indices_override("tril_indices", _count_lower_triangle),
    **_triangle_indices_override("triu_indices", _count_upper_triangle),
    **_override_if_dynamic(torch.div, _div),
    **_override_if_dynamic(torch.fft.fftfreq, functools.partial(_frequencies, True)),
    **_override_if_dynamic(torch.fft.rfftfreq, functools.partial(_frequencies, False)),
    **_override_if_dynamic(torch.geqrf, _geqrf),
    **_override_if_dynamic(Tensor.geqrf, _geqrf),
    **_override_if_dynamic(torch.kron, _kron),
    **_override_if_dynamic(Tensor.kron, _kron),
    **_override_if_dynamic(torch.gradient, _gradient),
    **_override_if_dynamic(torch.tensor_split, _tensor_split),
    **_override_if_dynamic(Tensor.tensor_split, _tensor_split),
    **dict.fromkeys([torch.cov, Tensor.cov], _cov),
    **dict.fromkeys([torch.corrcoef, Tensor.corrcoef], _corrcoef),
    **{
        function: functools.partial(_narrow, function)
        for function in (torch.narrow, Tensor.narrow, torch.narrow_copy, Tensor.narrow_copy)
    },
    functional.interpolate: _interpolate,
    functional.adaptive_avg_pool1d: _adaptive_avg_pool1d,
}

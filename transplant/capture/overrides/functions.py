"""What stands in, during export, for the functions that would pin a dynamic size or stop it without need."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from transplant._support.torch_private import base_of, is_left_aligned, statically_known_true
from transplant._support.trees import leaves, per_axis
from transplant.capture import locations
from transplant.capture.module.quantized import pt2e_override
from transplant.capture.overrides.sizes import SIZE_STAND_INS
from transplant.capture.overrides.strides import STRIDE_STAND_INS
from transplant.capture.trace.constant_folding import fixed_value
from transplant.capture.trace.custom_ops import SymbolicLength, define
from transplant.errors import UnsupportedError
from transplant.registry.values import Arguments

_PLAIN_POOLING = {"padding": 0, "dilation": 1, "ceil_mode": False, "return_indices": False, "divisor_override": None}


class FunctionOverrides(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Sequence[object] = (), kwargs: Arguments | None = None
    ) -> object:
        is_pooling = getattr(func, "__name__", "")[:-2] in ("avg_pool", "max_pool")
        stand_in = functools.partial(_pool, func) if is_pooling else _STAND_INS.get(func, func)
        if str(getattr(func, "__module__", "")).endswith("quantized_decomposed"):
            stand_in = pt2e_override(func, _STAND_INS[torch.fake_quantize_per_tensor_affine]) or func
        keywords = dict(kwargs or {})
        if stand_in is not func and "axis" in keywords and _takes_dim(stand_in):
            keywords["dim"] = keywords.pop("axis")  # PyTorch's own functions accept NumPy's name for it.
        return stand_in(*args, **keywords)


def _takes_dim(override: Callable[..., object]) -> bool:
    return inspect.isfunction(override) and "dim" in inspect.signature(override).parameters


def _pooled(input: Tensor, type: str, kernel_size: list[SymbolicLength], stride: list[SymbolicLength]) -> Tensor:
    axes = zip(input.shape[-len(stride) :], kernel_size, stride, strict=True)
    lengths = [(length - size) // step + 1 for length, size, step in axes]
    return input.new_empty([*input.shape[: -len(stride)], *lengths])


def _taken(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    if dim is None:
        return input.new_empty(indices.numel())
    shape = list(input.shape)
    shape[dim] = 1
    return input.new_empty(torch.broadcast_shapes(shape, indices.shape))


def _like_input(input: Tensor, *_: object) -> Tensor:
    return input.new_empty(input.shape)


def _signal(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: SymbolicLength | None = None,
    return_complex: bool = False,
) -> Tensor:
    if length is None:
        length = (input.shape[-1] - 1) * (hop_length or n_fft // 4) + (n_fft % 2 if center else n_fft)
    return input.new_empty(*input.shape[:-2], length, dtype=input.dtype if return_complex else input.dtype.to_real())


_POOL = define(
    "pool",
    lambda input, type, *window: getattr(functional, type)(input, *window),
    _pooled,
    default="Tensor input, str type, SymInt[] kernel_size, SymInt[] stride",
)
_LINSPACE = define(
    "linspace",
    lambda like, *numbers: torch.linspace(*numbers, dtype=like.dtype),
    lambda like, start, end, steps: like.new_empty(steps),
    default="Tensor like, Scalar start, Scalar end, SymInt steps",
)
_TAKE = define("take_along_dim", torch.take_along_dim, _taken, default="Tensor input, Tensor indices, int? dim=None")


def _pool(function: Callable[..., Tensor], *args: object, **kwargs: Any) -> Tensor:
    given = dict(zip(("input", "kernel_size", "stride", "padding"), args, strict=False)) | kwargs
    window, stride = (
        per_axis(argument, int(function.__name__[-2]))
        for argument in (given["kernel_size"], given["kernel_size"] if given.get("stride") is None else given["stride"])
    )
    is_plain = len(args) <= 4 and all(given.get(option, plain) == plain for option, plain in _PLAIN_POOLING.items())
    if is_plain and any(isinstance(length, torch.SymInt) for length in window + stride):
        return _POOL(given["input"], function.__name__, window, stride)
    return function(*args, **kwargs)


def _linspace(
    start: SymbolicLength | float, end: SymbolicLength | float, steps: SymbolicLength, **options: object
) -> Tensor:
    numbers = (start, end, steps)
    if any(map(torch.is_tensor, numbers)) or not any(
        isinstance(number, torch.SymInt | torch.SymFloat) for number in numbers
    ):
        return torch.linspace(*numbers, **options)
    return _LINSPACE(torch.empty(0, **options), *numbers)


def _take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    return (_TAKE if input.ndim else torch.take_along_dim)(input, indices, dim)


def _one_hot(tensor: Tensor, num_classes: SymbolicLength = -1) -> Tensor:
    if not isinstance(num_classes, torch.SymInt):
        return functional.one_hot(tensor, num_classes)
    classes = torch.arange(num_classes)
    known = classes.index_select(0, tensor.flatten()).view_as(tensor)  # fails on a class out of range, as PyTorch does
    return (known.unsqueeze(-1) == classes).long()


def _where(condition: Tensor, *choices: object, **more: object) -> object:
    """Like `_meshgrid`, it spares a second trace, in which PyTorch would take the operator apart."""
    return (
        torch.where(condition, *choices, **more)
        if choices or more
        else condition.nonzero(as_tuple=True)
        if not condition.ndim
        else condition.nonzero().unbind(1)
    )


def _meshgrid(*tensors: Any, indexing: str | None = None) -> tuple[Tensor, ...]:
    axes = list(leaves(tensors, Tensor))
    if indexing == "xy" and len(axes) > 1:
        rows, columns, *others = _meshgrid(axes[1], axes[0], *axes[2:])
        return columns, rows, *others
    shape = [axis.numel() for axis in axes]
    return tuple(
        x.reshape([-1 if own == place else 1 for own in range(len(axes))]).expand(shape) for place, x in enumerate(axes)
    )


def _diff(
    input: Tensor, n: int = 1, dim: int = -1, prepend: Tensor | None = None, append: Tensor | None = None, **out: Tensor
) -> Tensor:
    """Like `_meshgrid`, it spares a second trace. Every causal language model of transformers calls it."""
    if out or n != 1 or not input.ndim:
        return torch.diff(input, n, dim, prepend, append, **out)
    parts = [part for part in (prepend, input, append) if part is not None]
    joined = torch.cat(parts, dim) if len(parts) > 1 else input
    later, earlier = torch.ops.aten.slice(joined, dim, 1), torch.ops.aten.slice(joined, dim, 0, -1)
    return torch.logical_xor(later, earlier) if joined.dtype == torch.bool else later - earlier


def _sparse(indices: Tensor, values: Tensor, size: Sequence[SymbolicLength] | None = None, **options: Any) -> Tensor:
    """As a dense tensor, with which products and sums are the same."""
    indices, values = torch.as_tensor(indices), torch.as_tensor(values, dtype=options.get("dtype"))
    size = size or [*(row.max().item() + 1 for row in indices), *values.shape[1:]]
    return values.new_zeros(size).index_put(tuple(indices), values, accumulate=True)


def _assign_data(tensor: Tensor, value: Tensor) -> None:
    """Export does not see `tensor.data = value`. It sees the same numbers being written into the tensor."""
    is_alike = (tensor.ndim, tensor.dtype) == (value.ndim, value.dtype) and base_of(tensor) is None
    if not is_alike or not all(statically_known_true(a == b) for a, b in zip(tensor.shape, value.shape, strict=True)):
        raise UnsupportedError(
            f"The model gives the `data` of a view, or `data` of another shape or dtype, at {locations.here()}. "
            "Assign the tensor itself."
        )
    tensor.detach().copy_(value)


def _requires_grad(tensor: Tensor) -> bool:
    """The real runs are under `no_grad`, and the trace is not."""
    is_hidden = not isinstance(tensor, torch.nn.Parameter) and locations.calling_user_frame() is not None
    return not is_hidden and tensor.requires_grad


def _truth(tensor: Tensor) -> bool:
    fixed = fixed_value(tensor) if tensor.numel() == 1 else None
    return bool(tensor) if fixed is None else bool(next(leaves(fixed.numbers, (int, float, complex))))


def _twin(
    function: Callable[..., Tensor], shape_rule: Callable[..., Tensor], **overloads: str
) -> dict[object, Callable[..., object]]:
    """An operator with the function's own name and arguments."""
    return {function: define(function.__name__, function, shape_rule, **overloads)}


_STAND_INS: dict[Any, Any] = {
    is_left_aligned: lambda *_: False,  # newer PyTorch itself skips this test in export
    **SIZE_STAND_INS,
    **STRIDE_STAND_INS,
    torch.Tensor.__bool__: _truth,
    torch.Tensor.data.__get__: torch.Tensor.detach,  # export would lose track of it
    torch.Tensor.data.__set__: _assign_data,
    torch.Tensor.requires_grad.__get__: _requires_grad,
    torch.sparse_coo_tensor: _sparse,
    torch.spmm: torch.mm,
    torch.sparse.mm: torch.mm,
    torch.Tensor.coalesce: lambda tensor: tensor,
    torch.Tensor.to_dense: lambda tensor, *_: tensor,
    torch.where: _where,
    torch.meshgrid: _meshgrid,
    torch.diff: _diff,
    torch.Tensor.diff: _diff,
    torch.linspace: _linspace,
    functional.one_hot: _one_hot,
    torch.take_along_dim: _take_along_dim,
    torch.Tensor.take_along_dim: _take_along_dim,
    **_twin(
        functional.affine_grid,
        lambda theta, size, *_: theta.new_empty(theta.shape[0], *size[2:], len(size) - 2),
        default="Tensor theta, SymInt[] size, bool? align_corners=None",
    ),
    **_twin(
        torch.istft,
        _signal,
        default="Tensor input, int n_fft, int? hop_length=None, int? win_length=None, Tensor? window=None, "
        "bool center=True, bool normalized=False, bool? onesided=None, SymInt? length=None, bool return_complex=False",
    ),
    **_twin(
        torch.fake_quantize_per_tensor_affine,
        _like_input,
        tensors="Tensor input, Tensor scale, Tensor zero_point, int quant_min, int quant_max",
        default="Tensor input, float scale, int zero_point, int quant_min, int quant_max",
    ),
    **_twin(
        torch.fake_quantize_per_channel_affine,
        _like_input,
        default="Tensor input, Tensor scale, Tensor zero_point, int axis, int quant_min, int quant_max",
    ),
}

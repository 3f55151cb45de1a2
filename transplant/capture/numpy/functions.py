"""NumPy's functions on tensors: PyTorch's own versions, and ours where those differ from NumPy or pin a size."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from transplant._support.torch_private import torch_numpy
from transplant._support.trees import as_list, leaves, map_leaves
from transplant.reference.torch_forms import dtype_name

SIZES = (torch.SymInt, torch.SymFloat)
# Not all of PyTorch's: some of the others give other shapes or numbers than NumPy. Each of these has a test.
_PYTORCHS = """
    all amax amin any append argmax argmin argsort argwhere atleast_1d atleast_2d average broadcast_to column_stack
    concatenate copy count_nonzero diff dstack einsum empty empty_like expand_dims flip fliplr flipud full_like hstack
    isclose linalg.norm max mean meshgrid min moveaxis nan_to_num ndim nonzero ones ones_like prod ptp ravel
    repeat roll searchsorted shape size sort split stack std sum swapaxes take take_along_axis tensordot tile transpose
    tril triu var vstack zeros zeros_like
"""
_NOT_ON_ONE_ARRAY = "column_stack concatenate dstack einsum empty hstack ones stack vstack zeros"
_UFUNCS = """
    absolute add arccos arccosh arcsin arcsinh arctan arctan2 arctanh bitwise_and bitwise_or bitwise_xor ceil copysign
    cos cosh deg2rad degrees divide equal exp exp2 expm1 fabs floor floor_divide fmax fmin fmod greater greater_equal
    hypot invert isfinite isinf isnan left_shift less less_equal log log10 log1p log2 logaddexp logical_and logical_not
    logical_or logical_xor matmul maximum minimum multiply negative not_equal positive power rad2deg radians reciprocal
    remainder right_shift rint sin sinh sqrt subtract tan tanh trunc
"""


def numpy_dtype(thing: Any) -> np.dtype[Any]:
    if isinstance(thing, torch.dtype):
        return np.dtype(dtype_name(thing))
    if isinstance(thing, type) and thing.__bases__ in ((int,), (float,)) and thing is not bool:
        thing = thing.__base__  # what shadows the builtin in the model's file
    dtype: np.dtype[Any] = np.dtype(thing)
    return dtype


def torch_dtype(thing: object) -> torch.dtype:
    return getattr(torch, numpy_dtype(thing).name)


def as_tensor(thing: Any, dtype: object = None) -> Tensor:
    """What `np.asarray` would make of tensors, arrays, numbers, sizes and lists of them."""
    if isinstance(thing, Tensor):
        return thing if dtype is None or torch_dtype(dtype) == thing.dtype else thing.to(torch_dtype(dtype))
    if isinstance(thing, SIZES):
        return torch.full((), thing, dtype=torch_dtype(dtype or type(_sample(thing))))
    if not any(True for _ in leaves(thing, (Tensor, *SIZES))):
        array = np.array(thing, None if dtype is None else numpy_dtype(dtype), order="C")
        return torch.tensor(array if array.ndim else array.item(), dtype=torch_dtype(array.dtype))
    return torch.stack(_promoted([as_tensor(item, dtype) for item in thing]))


def _sample(number: object) -> Any:
    """A Python number of that kind, or None. NumPy lets these take the dtype of the array beside them."""
    kinds: dict[type, complex] = {int: 0, torch.SymInt: 0, float: 0.0, torch.SymFloat: 0.0, complex: 0j}
    return kinds.get(type(number))


def _typed(things: Sequence[object]) -> list[Any]:
    return [as_tensor(thing) if _sample(thing) is None else thing for thing in things]


def _promoted(things: Sequence[object]) -> list[Tensor]:
    things = _typed(things)
    dtype = np.result_type(*(numpy_dtype(x.dtype) if isinstance(x, Tensor) else _sample(x) for x in things))
    return [as_tensor(thing, dtype) for thing in things]


def _pytorchs(name: str) -> Callable[..., Any]:
    function = operator.attrgetter(name)(torch_numpy)

    def call(*args: object, **kwargs: object) -> object:
        if args and name not in _NOT_ON_ONE_ARRAY.split():
            args = as_tensor(args[0]), *args[1:]
        result = function(*map(_for_pytorch, args), **{key: _for_pytorch(given) for key, given in kwargs.items()})
        return mapped(result, torch_numpy.ndarray, lambda array: array.tensor)

    return call


def _for_pytorch(given: object) -> object:
    given = mapped(given, np.ndarray, as_tensor)
    given = mapped(given, np.generic, lambda number: number.item())
    given = mapped(given, (type, np.dtype), lambda dtype: numpy_dtype(dtype).name)
    return mapped(given, Tensor, torch_numpy.ndarray)


def mapped(tree: Any, kind: type | tuple[type, ...], change: Callable[[Any], object]) -> Any:
    """`map_leaves` that keeps tuples, which index otherwise than lists, and looks into slices."""
    if issubclass(type(tree), kind):
        return change(tree)
    if isinstance(tree, slice):
        return slice(*mapped((tree.start, tree.stop, tree.step), kind, change))
    if type(tree) in (list, tuple, torch.Size):
        return (list if isinstance(tree, list) else tuple)(mapped(branch, kind, change) for branch in tree)
    return {key: mapped(branch, kind, change) for key, branch in tree.items()} if type(tree) is dict else tree


def ufunc_result(ufunc: np.ufunc, operands: Sequence[object], dtype: object = None) -> Tensor:
    """NumPy itself says in which dtypes it computes."""
    if ufunc.__name__ not in UFUNCS:
        raise NotImplementedError
    operands = _typed(operands)
    kinds = [numpy_dtype(x.dtype) if isinstance(x, Tensor) else type(_sample(x)) for x in operands]
    signature: Any = (*[None] * ufunc.nin, dtype and numpy_dtype(dtype))
    *taken, given = ufunc.resolve_dtypes((*kinds, None), signature=signature)  # type: ignore[arg-type]
    tensors = list(map(as_tensor, operands, taken))
    is_whole = ufunc in (np.floor, np.ceil, np.trunc) and given.kind != "f"
    return as_tensor(tensors[0] if is_whole else UFUNCS[ufunc.__name__](*tensors), given)


UFUNCS: dict[str, Callable[..., Tensor]] = {
    **{name: _pytorchs(name) for name in _UFUNCS.split()},
    "square": lambda x: x * x,
    "sign": lambda x: torch.where(x != x, x, x.sign()),
}


def _array(object: object, dtype: object = None, *, ndmin: int = 0) -> Tensor:
    tensor = as_tensor(object, dtype)
    return tensor[(None,) * (ndmin - tensor.ndim)] if ndmin > tensor.ndim else tensor


def _number(thing: Any) -> Any:
    return thing.item() if isinstance(thing, Tensor | np.generic) else thing


def _arange(start: Any = 0, stop: Any = None, step: Any = 1, dtype: object = None) -> Tensor:
    start, stop, step = map(_number, (0, start, step) if stop is None else (start, stop, step))
    if all(isinstance(number, int | torch.SymInt) for number in (start, stop, step)):
        return as_tensor(torch.arange(start, stop, step), dtype)
    if dtype is not None and numpy_dtype(dtype).kind != "f":
        raise NotImplementedError("with fractions and an integer dtype")
    steps = torch.arange(torch.sym_max(math.ceil((stop - start) / step), 0)).double()
    return as_tensor(steps * as_tensor(start + step - start, float) + as_tensor(start, float), dtype)


def _linspace(start: object, stop: object, num: Any = 50, endpoint: bool = True, *, dtype: object = None) -> Tensor:
    """In NumPy's own steps: whole numbers are often cut from the result, and there the last bit counts."""
    first, last = _promoted([start, stop, 0.0])[:2]
    if first.ndim or last.ndim:
        raise NotImplementedError("between arrays")
    counts, gaps = torch.arange(_number(num)), as_tensor(_number(num) - int(endpoint)).clamp(min=1)
    values = counts.to(first.dtype) * ((last - first) / gaps.to(first.dtype)) + first
    values = torch.where(counts == gaps, last, values) if endpoint else values
    return as_tensor(values.floor() if dtype and numpy_dtype(dtype).kind in "iu" else values, dtype)


def _full(shape: object, fill_value: object, dtype: object = None) -> Tensor:
    return as_tensor(fill_value, dtype).expand(list(map(_number, as_list(shape))))


def _eye(N: Any, M: Any = None, k: int = 0, dtype: object = float) -> Tensor:
    return as_tensor(torch.arange(N).unsqueeze(1) + k == torch.arange(N if M is None else M), dtype)


def _where(condition: object, *choices: object) -> object:
    chosen = as_tensor(condition, bool)
    return torch.where(chosen, *_promoted(choices)) if choices else chosen.nonzero().unbind(1)


def _clip(a: object, a_min: object = None, a_max: object = None, *, min: object = None, max: object = None) -> Tensor:
    result = as_tensor(a)
    for ufunc, limit in ((np.maximum, a_min), (np.maximum, min), (np.minimum, a_max), (np.minimum, max)):
        result = result if limit is None else ufunc_result(ufunc, [result, limit])
    return result


def _dot(a: object, b: object) -> Tensor:
    one, other = _promoted([as_tensor(a), as_tensor(b)])
    if other.ndim > 2 and one.ndim:
        return torch.tensordot(one, other, ([one.ndim - 1], [other.ndim - 2]))
    return one @ other if one.ndim and other.ndim else one * other


def _round(a: object, decimals: int = 0) -> Tensor:
    tensor = as_tensor(a)
    if tensor.is_floating_point() and decimals >= 0:
        return (tensor * 10**decimals).round() / 10**decimals if decimals else tensor.round()
    if decimals < 0 or tensor.is_complex():
        raise NotImplementedError("with these arguments")
    return tensor


def _along(a: object, axis: int | None) -> tuple[Tensor, int]:
    return (as_tensor(a).flatten(), 0) if axis is None else (as_tensor(a), operator.index(axis))


def _running(method: Callable[..., Tensor], a: object, axis: int | None = None, dtype: object = None) -> Tensor:
    return method(*_along(a, axis), dtype=dtype and torch_dtype(dtype))


def _median(a: object, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    values, along = _along(_promoted([as_tensor(a), 0.0])[0], axis)
    # PyTorch's is the lower of the two middle numbers.
    middle = (values.median(along, keepdims).values - (-values).median(along, keepdims).values) / 2
    return middle.reshape([1] * as_tensor(a).ndim) if keepdims and axis is None else middle


def _reshape(a: object, shape: object) -> Tensor:
    return as_tensor(a).reshape(list(map(_number, as_list(shape))))


def _squeeze(a: object, axis: int | tuple[int, ...] | None = None) -> Tensor:
    return as_tensor(a).squeeze() if axis is None else as_tensor(a).squeeze(axis)


def _pad(array: object, pad_width: Any, mode: str = "constant", *, constant_values: float = 0) -> Tensor:
    result = as_tensor(array)
    widths = np.broadcast_to(np.array(map_leaves(pad_width, np.generic, _number), object), (result.ndim, 2)).tolist()
    if mode == "constant":
        return torch.nn.functional.pad(result, [side for pair in widths[::-1] for side in pair], value=constant_values)
    if mode not in ("edge", "wrap", "reflect", "symmetric"):
        raise NotImplementedError(f"with mode='{mode}'")
    for axis, (before, after) in enumerate(widths):
        length = result.shape[axis]
        at = torch.arange(-before, length + after)
        if mode in ("reflect", "symmetric"):
            period = 2 * length if mode == "symmetric" else torch.sym_max(2 * length - 2, 1)
            at = torch.minimum(at % period, period - int(mode == "symmetric") - at % period)
        result = result.index_select(axis, at % length if mode == "wrap" else at.clamp(0, length - 1))
    return result


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: _pytorchs(name) for name in _PYTORCHS.split()},
    "arange": _arange,
    "around": _round,
    "array": _array,
    "asanyarray": lambda a, dtype=None: as_tensor(a, dtype),
    "asarray": lambda a, dtype=None: as_tensor(a, dtype),
    "ascontiguousarray": lambda a, dtype=None: _array(a, dtype, ndmin=1).contiguous(),
    "clip": _clip,
    "cumprod": functools.partial(_running, torch.cumprod),
    "cumsum": functools.partial(_running, torch.cumsum),
    "dot": _dot,
    "eye": _eye,
    "full": _full,
    "linspace": _linspace,
    "median": _median,
    "outer": lambda a, b: torch.outer(*_promoted([as_tensor(a).flatten(), as_tensor(b).flatten()])),
    "pad": _pad,
    "reshape": _reshape,
    "round": _round,
    "squeeze": _squeeze,
    "where": _where,
}

"""Lets export see through NumPy: what comes from a tensor or a dynamic size stays one, behind an array's interface."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from transplant._support.patches import Patch, patched_all
from transplant._support.torch_private import FakeTensor, is_fake, outside_export
from transplant._support.trees import leaves
from transplant.capture.numpy.functions import FUNCTIONS, SIZES, as_tensor, mapped, numpy_dtype
from transplant.capture.numpy.ndarray import Array, Listed, Scalar, call_function, call_ufunc, refuse_values, tensors_in
from transplant.registry.values import Arguments

_ARRAYS: Any = (Array, Listed)
_TRACED: Any = (*_ARRAYS, FakeTensor, *SIZES)


@contextlib.contextmanager
def traced_arrays() -> Iterator[None]:
    """NumPy asks an array's own type about most calls. It asks none about shapes, lists, or `asarray`."""
    patches: list[Patch] = [
        *((np, name, _watching(name, getattr(np, name))) for name in FUNCTIONS if hasattr(np, name)),
        *((kind, "__array_ufunc__", call_ufunc) for kind in (FakeTensor, *SIZES)),
        *((kind, "astype", _size_as) for kind in SIZES),
        *((kind, "item", lambda size: size) for kind in SIZES),
        (FakeTensor, "tolist", _listing(FakeTensor.tolist)),
        *((FakeTensor, name, _indexing(getattr(Tensor, name))) for name in ("__getitem__", "__setitem__")),
        (torch, "from_numpy", _unwrapping(torch.from_numpy)),
        (torch.utils.dlpack, "from_dlpack", _unwrapping(torch.utils.dlpack.from_dlpack)),
    ]
    with patched_all(patches), _Crossings():
        yield


def _watching(name: str, function: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(function)
    def call(*args: object, **kwargs: object) -> object:
        asks_the_tensor = args and isinstance(args[0], Tensor) and hasattr(np.ndarray, name)  # for its own method
        if asks_the_tensor or not any(True for _ in leaves([args, kwargs], _TRACED)):
            return function(*args, **kwargs)
        return call_function(name, *mapped((args, kwargs), Tensor, _array_of))

    return call


def _unwrapping(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def call(array: object, *args: object, **kwargs: object) -> Tensor:
        # A tensor object of its own, since `unsqueeze_` on it must leave the array's shape alone.
        if isinstance(array, Array):
            return array.tensor[...]
        return function(array, *args, **kwargs)

    return call


def _indexing(method: Callable[..., object]) -> Callable[..., object]:
    """PyTorch walks through an index that is an array before it asks a mode, which pins its length."""

    def call(*args: object) -> object:
        return method(*_without_arrays(args))

    return call


def _without_arrays(args: Sequence[object]) -> Any:
    return tensors_in(mapped(tuple(args), Scalar, Scalar.plain)) if _holds_arrays(args) else args


def _holds_arrays(tree: object) -> bool:
    return any(True for _ in leaves(tree, _ARRAYS))


def _listing(tolist: Callable[[Tensor], object]) -> Callable[[Tensor], object]:
    def call(tensor: Tensor) -> object:
        is_free = tensor.ndim == 1 and isinstance(tensor.shape[0], torch.SymInt) and tensor.dtype == torch.int64
        return Listed(tensor.clone()) if is_free else tolist(tensor)

    return call


def _size_as(size: Any, dtype: object) -> object:
    name = numpy_dtype(dtype).name
    if name in ("int32", "int64", "float64"):
        return torch.sym_float(size) if name == "float64" else torch.sym_int(size)
    return Scalar(as_tensor(as_tensor(size), dtype))


def _array_of(tensor: Tensor, force: bool = False) -> Any:
    if is_fake(tensor):
        return Array(tensor.detach())
    with outside_export():  # a constant from outside the module
        return tensor.numpy(force=force)


class _Crossings(TorchFunctionMode):
    """The calls of PyTorch's that give or take an array."""

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Sequence[Any] = (), kwargs: Arguments | None = None
    ) -> object:
        kwargs = kwargs or {}
        if func is Tensor.numpy:
            return _array_of(*args, **kwargs)
        if func is Tensor.__array__ and is_fake(args[0]):
            refuse_values()
        if func in (Tensor.__getitem__, Tensor.__setitem__):
            args = _without_arrays(args)
        if func in _CONSTRUCTORS and _holds_arrays([args, kwargs]):
            return _constructed(func, *args, **kwargs)
        return func(*args, **kwargs)


_CONSTRUCTORS = (torch.tensor, torch.as_tensor, Tensor.new_tensor)


def _constructed(func: Callable[..., object], *args: Any, requires_grad: bool = False, **options: Any) -> Tensor:
    if func is Tensor.new_tensor:
        like, *args = args  # type: ignore[assignment]
        options["dtype"] = options.get("dtype") or like.dtype
    data, *others = args or [options.pop("data")]
    tensor = torch.as_tensor(as_tensor(tensors_in(data))[...], *others, **options)
    is_shared = func is torch.as_tensor and type(data) is Array
    return (tensor if is_shared else tensor.clone()).requires_grad_(requires_grad)

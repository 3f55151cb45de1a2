"""What the model holds in place of a NumPy array while it is traced: a tensor that behaves as one."""

import contextlib
import functools
import inspect
import operator
from collections import UserList
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.lib.mixins import NDArrayOperatorsMixin
from torch import Tensor

from transplant._support.torch_private import torch_numpy, version_of
from transplant._support.trees import leaves
from transplant.capture import locations
from transplant.capture.numpy.functions import FUNCTIONS, as_tensor, mapped, numpy_dtype, torch_dtype, ufunc_result
from transplant.capture.numpy.sizes import OPERATORS, size_result
from transplant.errors import UnsupportedError, first_line
from transplant.registry.values import Arguments

# NumPy's results of these may share their argument's memory. All others have their own.
_VIEWS = """
    asanyarray asarray ascontiguousarray atleast_1d atleast_2d broadcast_to expand_dims moveaxis ravel reshape split
    squeeze swapaxes transpose
"""
_MIRRORS = ("flip", "fliplr", "flipud")  # views in NumPy, but copies in PyTorch


def refusal(what: str, advice: str = "Write that step with PyTorch's functions") -> UnsupportedError:
    place = locations.describe(locations.model_frames())
    return UnsupportedError(
        f"{what}{place and f', at {place},'} is not reproduced. {advice}, or give that module a mapping of its own "
        "(docs/mappings.md)."
    )


def refuse_values(*_: object, **__: object) -> NoReturn:
    raise refusal(
        "NumPy code that needs a tensor's actual numbers",
        "Use the functions that docs/real-code.md lists, and write to or index only arrays that come from tensors",
    )


@contextlib.contextmanager
def _refusing(name: str) -> Iterator[None]:
    """The model has run for real, so these errors mean that a stand-in lacks something."""
    try:
        yield
    except (NotImplementedError, TypeError) as problem:
        raise refusal(f"NumPy's {name}" + (f" ({first_line(problem)})" if str(problem) else "")) from problem


def call_function(name: str, args: Sequence[object], kwargs: Arguments) -> Any:
    if not kwargs and (size := size_result(name, args)) is not None:
        return size
    source = next((given for given in (*args, *kwargs.values()) if isinstance(given, Array)), None)
    with _refusing(name):
        if name not in FUNCTIONS:
            raise NotImplementedError
        if any(True for _ in leaves(kwargs.get("out"), np.ndarray)):
            raise NotImplementedError("with 'out'")
        result = FUNCTIONS[name](*tensors_in(tuple(args)), **tensors_in(kwargs))
    if name in _MIRRORS and source is not None:
        return source.mirrored(result)
    if name in _VIEWS.split():
        return mapped(result, Tensor, Array if source is None else source.viewed)
    return mapped(result, Tensor, _fresh)


def call_ufunc(_: object, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
    """`__array_ufunc__` of arrays, tensors and sizes."""
    name = ufunc.__name__
    if method != "__call__" or options.keys() - {"out", "dtype"}:
        raise refusal(f"NumPy's {name}" + (f".{method}" if method != "__call__" else f" with {', '.join(options)}"))
    if not options and (size := size_result(name, operands)) is not None:
        return size
    is_tensor = any(isinstance(operand, Tensor) for operand in operands)
    if is_tensor and not options and name in OPERATORS and isinstance(operands[0], np.generic):
        return OPERATORS[name](operands[0].item(), operands[1])  # `number * tensor`, which NumPy leaves to PyTorch
    with _refusing(name):
        result = ufunc_result(ufunc, tensors_in(operands), options.get("dtype"))
    if "out" not in options:
        return result.detach().clone() if is_tensor else _fresh(result)
    (out,) = options["out"]
    if not isinstance(out, Array):
        refuse_values()
    out.writable().copy_(result)
    return out


def tensors_in(tree: object) -> Any:
    return mapped(tree, (Array, Listed), lambda thing: thing.tensor)


def _fresh(tensor: Tensor) -> "Array":
    return (Array if tensor.ndim else Scalar)(tensor.clone())


class Array(NDArrayOperatorsMixin):
    """`mirrors` are the tensors that it is a reversed view of in NumPy, each with its version at that time."""

    __array_ufunc__ = call_ufunc
    __array__ = refuse_values

    def __init__(self, tensor: Tensor, mirrors: Sequence[tuple[Tensor, int]] = ()) -> None:
        self._tensor, self._mirrors = tensor, mirrors
        self._items: list[Array] = []

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return np.ndarray

    @property
    def tensor(self) -> Tensor:
        if any(version_of(source) != version for source, version in self._mirrors):
            raise refusal("Reading a reversed view of an array that was written since", "Copy the view")
        return self._tensor

    def writable(self) -> Tensor:
        if self._mirrors:
            raise refusal("Writing to a reversed view of an array", "Copy the view")
        return self._tensor

    def viewed(self, tensor: Tensor) -> "Array":
        return Array(tensor, self._mirrors if tensor.untyped_storage() is self._tensor.untyped_storage() else ())

    def mirrored(self, tensor: Tensor) -> "Array":
        return Array(tensor, [*self._mirrors, (self._tensor, version_of(self._tensor))])

    def __array_function__(self, function: Any, types: object, args: Sequence[object], kwargs: Arguments) -> Any:
        return call_function(f"{function.__module__}.{function.__name__}".removeprefix("numpy."), args, kwargs)

    def __dlpack__(self, **_: object) -> NoReturn:
        """PyTorch's constructors, even `FloatTensor`, hand what has this to `from_dlpack`."""
        refuse_values()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        if name not in FUNCTIONS:
            raise refusal(f"NumPy's ndarray.{name}")
        return lambda *args, **kwargs: call_function(name, (self, *args), kwargs)

    shape = property(lambda self: tuple(self._tensor.shape))
    ndim = property(lambda self: self._tensor.ndim)
    size = property(lambda self: self._tensor.numel())
    dtype = property(lambda self: numpy_dtype(self._tensor.dtype))
    T = property(lambda self: self.transpose())

    def astype(self, dtype: object, *, copy: bool = True) -> "Array":
        return self if not copy and torch_dtype(dtype) == self.tensor.dtype else _fresh(as_tensor(self.tensor, dtype))

    def reshape(self, *shape: object) -> Any:
        return call_function("reshape", (self, shape[0] if len(shape) == 1 else shape), {})

    def transpose(self, *axes: object) -> Any:
        return call_function("transpose", (self, axes[0] if len(axes) == 1 else axes), {})

    def flatten(self) -> "Array":
        return _fresh(self.tensor.flatten())

    def fill(self, value: object) -> None:
        self[...] = value

    def sort(self, *args: object, **kwargs: object) -> None:
        self[...] = call_function("sort", (self, *args), kwargs)

    def item(self) -> Any:
        return self.tensor.item()

    def tolist(self) -> Any:
        return self.tensor.tolist()

    def __getitem__(self, index: object) -> "Array":
        parts = _index(index)
        steps = [part.step for part in parts if isinstance(part, slice) and part.step is not None]
        if any(step < 0 for step in steps):
            return self._backwards(parts)
        result = torch_numpy.ndarray(self.tensor)[parts].tensor
        item = self.viewed(result) if result.ndim or any(part is ... for part in parts) else _fresh(result)
        self._items.append(item)  # PyTorch looks through an index, and uses its items after it has let go of them
        return item

    def _backwards(self, parts: tuple[Any, ...]) -> "Array":
        """Place i of an axis is place -1 - i of the flipped one."""
        axes, forwards = [], list(parts)
        spans = [
            part.ndim if torch.is_tensor(part) and part.dtype == torch.bool else part is not None for part in parts
        ]
        for place, part in enumerate(parts):
            if isinstance(part, slice) and part.step is not None and part.step < 0:
                is_from_end = any(earlier is ... for earlier in parts[:place])
                axes.append(-sum(spans[place:]) if is_from_end else sum(spans[:place]))
                start, stop = (None if end is None else -1 - end for end in (part.start, part.stop))
                forwards[place] = slice(start, stop, -part.step)
        return self.mirrored(self.tensor.flip(axes))[tuple(forwards)]

    def __setitem__(self, index: object, value: object) -> None:
        with _refusing("assignment at this index"):
            parts, tensor = _index(index), self.writable()
            if any(isinstance(part, slice) and part.step is not None and part.step < 0 for part in parts):
                raise NotImplementedError("it has a negative step")
            # NumPy reads all of an overlapping value before it writes.
            torch_numpy.ndarray(tensor)[parts] = as_tensor(tensors_in(value), tensor.dtype).clone()

    def __len__(self) -> Any:
        if not self._tensor.ndim:
            raise TypeError("len() of unsized object")
        return self._tensor.shape[0]

    def __iter__(self) -> Iterator["Array"]:
        return (self[place] for place in range(self._tensor.shape[0]))

    def __bool__(self) -> bool:
        return bool(self.tensor)

    def __int__(self) -> int:
        return int(self.tensor)

    def __float__(self) -> float:
        return float(self.tensor)


def _index(index: object) -> tuple[Any, ...]:
    parts = mapped(index if type(index) is tuple else (index,), (Scalar, np.generic), lambda number: number.item())
    return tuple(as_tensor(part) if isinstance(part, list | np.ndarray) else part for part in tensors_in(parts))


class _Deferring:
    """PyTorch's functions get what `plain` gives."""

    plain: Callable[[], object]

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., object], types: object, args: Sequence[object] = (), kwargs: Arguments | None = None
    ) -> object:
        args, kwargs = mapped((tuple(args), kwargs or {}), _Deferring, lambda thing: thing.plain())
        return func(*args, **kwargs or {})


class Scalar(Array, _Deferring):
    """One of NumPy's numbers: it never changes, and PyTorch takes it for one of Python's."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return np.generic

    def plain(self) -> object:
        return self.tensor if self.tensor.dtype == torch.bool else self.item()

    def __index__(self) -> int:
        return operator.index(self.item())


for _name in dir(NDArrayOperatorsMixin):
    if _name.startswith("__i") and inspect.isfunction(_plain := getattr(Array, f"__{_name[3:]}", None)):
        setattr(Scalar, _name, _plain)


class Listed(UserList[Any], _Deferring):
    """`tolist()` of an int64 vector of dynamic length. Only reading its items pins that length."""

    def __init__(self, vector: Tensor) -> None:
        self._vector = vector

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return list

    @functools.cached_property
    def data(self) -> list[Any]:  # type: ignore[override]
        return [item.item() for item in self._vector.unbind()]

    @property
    def tensor(self) -> Tensor:
        return as_tensor(self.data) if "data" in vars(self) else self._vector

    def plain(self) -> object:
        return self.data

"""Sequences whose length is known only when the model runs: a `range` of a size, the rows of a batch, a filled list."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from transplant.capture.control.python.tensor_lists import Column, TensorList, has_run
from transplant.capture.control.signals import Refusal
from transplant.capture.numpy.ndarray import Array, Listed


@dataclass(frozen=True, slots=True, eq=False)
class Counted:
    """`reaches` says whether there is an item at an index, where that is simpler than comparing it with the length."""

    length: Any
    item: Callable[[Any], Any]
    reaches: Callable[[Any], Any] | None = None
    kind: type = list  # that it stands for

    def has(self, index: Any) -> Any:
        return self.reaches(index) if self.reaches else index < self.length

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, slice):
            index = index + self.length if index < 0 else index
            if not (index >= 0 and self.has(index)):
                raise IndexError("list index out of range")
            return self.item(index)
        step = 1 if index.step is None else index.step
        low, high = (0, self.length) if step > 0 else (-1, self.length - 1)

        def bound(given: Any, usual: Any) -> Any:
            if given is None:
                return usual
            return torch.sym_max(given + self.length, low) if given < 0 else torch.sym_min(given, high)

        first, last = (low, high) if step > 0 else (high, low)
        return self.at(counting(bound(index.start, first), bound(index.stop, last), step))

    def at(self, places: "Counted") -> "Counted":
        return Counted(places.length, lambda index: self.item(places.item(index)), places.reaches, self.kind)

    def __bool__(self) -> bool:
        return bool(self.has(0))

    def _refuse(self, *_: object) -> NoReturn:
        raise Refusal("hands a sequence of dynamic length to code that needs to know how long it is", FIX_THE_LENGTH)

    __iter__ = __len__ = __add__ = __radd__ = __setitem__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        if hasattr(list, name):
            self._refuse()
        raise AttributeError(name)


FIX_THE_LENGTH = "Give that axis a number, or walk through it with `for`."


def counting(start: Any, stop: Any, step: Any = 1) -> Counted:
    is_rising = bool(step > 0)
    span, stride = (stop - start, step) if is_rising else (start - stop, -step)

    def item(index: Any) -> Any:
        return start + index * step

    length = span if isinstance(stride, int) and stride == 1 else (span + stride - 1) // stride
    return Counted(
        torch.sym_max(length, 0), item, lambda index: item(index) < stop if is_rising else item(index) > stop, range
    )


def counted(thing: Any) -> Counted | None:
    """None for what has a fixed length, or is no sequence."""
    if isinstance(thing, Counted):
        return thing
    if has_run(thing):
        run = TensorList.of(thing)
        return Counted(run.columns[0].count, run.item)
    if isinstance(thing, Listed):
        return as_numbers(thing.tensor)
    tensor = thing.tensor if isinstance(thing, Array) else thing
    if isinstance(tensor, Tensor) and tensor.ndim and isinstance(tensor.shape[0], torch.SymInt):
        return Counted(tensor.shape[0], thing.__getitem__)
    return None


def as_numbers(tensor: Tensor) -> Counted:
    return Counted(tensor.shape[0], lambda index: tensor[index].tolist())


def unbound(input: Tensor, dim: int = 0) -> Counted | None:
    length = input.shape[dim]
    return (
        Counted(length, functools.partial(input.select, dim), kind=tuple) if isinstance(length, torch.SymInt) else None
    )


def split(tensor: Tensor, split_size: Any = None, dim: int = 0, split_size_or_sections: Any = None) -> Counted | None:
    size, length = split_size_or_sections if split_size is None else split_size, tensor.shape[dim]
    if isinstance(size, Listed) or has_run(size):
        lengths = size.tensor if isinstance(size, Listed) else TensorList.of(size).columns[0].rows
        return Counted(lengths.shape[0], Column(tensor.movedim(dim, 0), False, dim % tensor.ndim, lengths).item)
    if isinstance(size, list | tuple) or not any(isinstance(number, torch.SymInt) for number in (size, length)):
        return None
    starts = counting(0, length, size)

    def part(index: Any) -> Tensor:
        start = starts.item(index)
        return tensor.narrow(
            dim, start, size if isinstance(size, int) and size == 1 else torch.sym_min(size, length - start)
        )

    return Counted(starts.length, part, starts.reaches, tuple)


def chunked(input: Tensor, chunks: Any, dim: int = 0) -> Counted | None:
    return split(input, (input.shape[dim] + chunks - 1) // chunks, dim) if isinstance(chunks, torch.SymInt) else None

"""What stands in for the functions that would turn a dynamic number or sequence into a fixed one.

Each returns NotImplemented where the function itself will do.
"""

import builtins
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from transplant._support import torch_private
from transplant._support.trees import leaves
from transplant.capture.control.path_explorer import PathExplorer
from transplant.capture.control.python import plain_python, sequences
from transplant.capture.control.python.sequences import Counted, counted, counting
from transplant.capture.control.python.tensor_lists import TensorList, has_run
from transplant.capture.control.symbolic.numbers import NUMBERS, SYMBOLIC, as_tensor, dtype_of
from transplant.capture.numpy.ndarray import Array

StandIn = Callable[..., Any]
_PLAIN = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_TYPED = {torch.Tensor: torch.float32, torch.FloatTensor: torch.float32, torch.DoubleTensor: torch.float64,
          torch.LongTensor: torch.int64, torch.IntTensor: torch.int32, torch.BoolTensor: torch.bool}  # fmt: skip


def is_dynamic(*things: object) -> bool:
    return any(True for _ in leaves(things, SYMBOLIC))


def _may_be_nan(number: object) -> bool:
    return isinstance(number, torch.SymFloat) and torch_private.is_from_values(number.node.expr)


def _number(thing: Any) -> Any:
    thing = thing.tensor if isinstance(thing, Array) else thing
    return thing.item() if isinstance(thing, Tensor) else thing


def _on_numbers(symbolic: StandIn, plain: StandIn) -> StandIn:
    def call(*args: object, **kwargs: object) -> object:
        given = list(map(_number, args))
        return (symbolic if is_dynamic(*(x for x in given if isinstance(x, NUMBERS))) else plain)(*given, **kwargs)

    return call


def _whole(number: Any) -> object:
    return as_tensor(number).long().item() if isinstance(number, torch.SymBool) else torch.sym_int(number)


def _logarithm(number: Any, base: Any = math.e) -> object:
    def log2(x: Any) -> Any:
        return torch_private.symbolic_log2(torch.sym_float(x)) if is_dynamic(x) else math.log2(x)

    return log2(number) / log2(base)


def _by_tensor(name: str) -> StandIn:
    return lambda number: getattr(torch, name)(as_tensor(number, torch.float32)).item()


def _range(*bounds: Any) -> Counted:
    return counting(*((0, *bounds) if len(bounds) == 1 else bounds))


def is_instance(thing: object, kinds: Any) -> bool:
    """`isinstance`, for which a symbolic number or a dynamic sequence also counts as the plain one."""
    return isinstance(thing, kinds) or (plain_type(thing) is not type(thing) and issubclass(plain_type(thing), kinds))


def plain_type(thing: object) -> type:
    """The type that the thing has when the model really runs."""
    if type(thing) is torch_private.FakeTensor:
        tensor_type: type = torch.nn.Parameter if isinstance(thing, torch.nn.Parameter) else Tensor
        return tensor_type
    return thing.kind if type(thing) is Counted else _PLAIN.get(type(thing), type(thing))


def _length(thing: object) -> object:
    return NotImplemented if (items := counted(thing)) is None else items.length


def _zip(*iterables: Any, strict: bool = False) -> Any:
    all_items = list(map(counted, iterables))
    dynamic = [items for items in all_items if items is not None]
    if not dynamic:
        return NotImplemented
    if len(dynamic) == len(iterables):
        length = functools.reduce(torch.sym_min, [items.length for items in dynamic])
        return Counted(
            length,
            lambda index: tuple(items.item(index) for items in dynamic),
            lambda index: functools.reduce(lambda a, b: a & b, [items.has(index) for items in dynamic]),
        )

    def asking(items: Counted) -> Iterator[object]:
        return map(items.item, itertools.takewhile(items.has, itertools.count()))

    # The fixed ones come first, so that nothing is asked past their end.
    fixed = zip(*(own for own, items in zip(iterables, all_items, strict=True) if items is None), strict=False)
    rows = ((iter(row), iter(rest)) for row, *rest in zip(fixed, *map(asking, dynamic), strict=False))
    return (tuple(next(row if items is None else rest) for items in all_items) for row, rest in rows)


def _enumerate(iterable: object, start: int = 0) -> object:
    if (items := counted(iterable)) is None:
        return NotImplemented
    return Counted(items.length, lambda index: (index + start, items.item(index)), items.reaches)


def _tensor_of(data: Any, dtype: torch.dtype | None = None, **_: object) -> object:
    """From dynamic numbers or tensors."""
    if not any(
        True for _ in leaves(data if isinstance(data, list | tuple) else [data] * is_dynamic(data), (Tensor, *SYMBOLIC))
    ):
        return NotImplemented
    if has_run(data):
        return NotImplemented
    things = list(leaves(data, (Tensor, *NUMBERS)))
    dtype = dtype or functools.reduce(torch.promote_types, map(dtype_of, things))

    def stacked(part: Any) -> Tensor:
        if isinstance(part, list | tuple):
            return torch.stack(list(map(stacked, part)))
        return part.detach().reshape([]).to(dtype) if isinstance(part, Tensor) else as_tensor(part, dtype)

    return stacked(data)


class Builtins:
    """`call` gives what stands for any function, with the model's own ones interpreted."""

    def __init__(self, call: Callable[[object], StandIn], explorer: PathExplorer) -> None:
        self.call, self.explorer = call, explorer
        own = self._interpreted
        by_numbers = {
            int: _whole,
            float: torch.sym_float,
            range: _range,
            math.sqrt: torch.sym_sqrt,
            math.log: _logarithm,
            math.log2: functools.partial(_logarithm, base=2),
            math.log10: functools.partial(_logarithm, base=10),
            math.floor: math.floor,
            math.ceil: math.ceil,
            math.fabs: lambda number: abs(torch.sym_float(number)),
            divmod: lambda a, b: (a // b, a % b),
            **{
                getattr(math, name): _by_tensor(name)
                for name in ("exp", "sin", "cos", "tan", "tanh", "isnan", "isinf", "isfinite")
            },
        }
        self.table: dict[object, StandIn] = {
            **{function: _on_numbers(symbolic, function) for function, symbolic in by_numbers.items()},
            len: _length,
            isinstance: is_instance,
            type: lambda *args, **options: plain_type(args[0]) if len(args) == 1 else NotImplemented,
            zip: _zip,
            enumerate: _enumerate,
            reversed: lambda thing: NotImplemented if (items := counted(thing)) is None else items[::-1],
            map: self._map,
            list: self._gathered,
            tuple: lambda *things: (
                NotImplemented if (found := self._gathered(*things)) is NotImplemented else tuple(found)
            ),
            sum: self._over(own(plain_python.summed)),
            any: self._over(lambda items: own(plain_python.is_any)(items, True)),
            all: self._over(lambda items: not own(plain_python.is_any)(items, False)),
            functools.reduce: lambda function, items, *first: self._over(
                functools.partial(own(plain_python.reduced), function)
            )(items, *first),
            builtins.max: functools.partial(self._extreme, torch.sym_max, "__gt__"),
            builtins.min: functools.partial(self._extreme, torch.sym_min, "__lt__"),
            torch.stack: self._stack,
            **dict.fromkeys((torch.cat, torch.concat, torch.concatenate), self._cat),
            **dict.fromkeys((torch.tensor, torch.as_tensor), self._tensor),
            **{kind: functools.partial(self._typed, dtype) for kind, dtype in _TYPED.items()},
            **dict.fromkeys((torch.unbind, Tensor.unbind), _or_itself(sequences.unbound)),
            **dict.fromkeys((torch.split, Tensor.split), _or_itself(sequences.split)),
            **dict.fromkeys((torch.chunk, Tensor.chunk), _or_itself(sequences.chunked)),
            Tensor.new_tensor: lambda like, data, dtype=None, **_: self._tensor(data, dtype or like.dtype),
            torch._assert: own(plain_python.asserted),
            **{function: own(getattr(plain_python, name)) for function, name in torch_private.control_flow().items()},
        }

    def _interpreted(self, function: StandIn) -> StandIn:
        return lambda *args, **kwargs: self.call(function)(*args, **kwargs)

    def _over(self, function: StandIn) -> StandIn:
        return lambda items, *rest, **more: NotImplemented if counted(items) is None else function(items, *rest, **more)

    def _gathered(self, *things: object) -> Any:
        if not things or has_run(things[0]) or counted(things[0]) is None:
            return NotImplemented
        return self.call(plain_python.gathered)(things[0])

    def _map(self, function: object, *iterables: Any) -> object:
        rows = _zip(*iterables)
        if rows is NotImplemented:
            return map(self.call(function), *iterables)
        if not isinstance(rows, Counted):
            return itertools.starmap(self.call(function), rows)
        return Counted(rows.length, lambda index: self.call(function)(*rows.item(index)), rows.reaches)

    def _extreme(self, symbolic: StandIn, beats: str, *things: Any, **options: object) -> object:
        def better(best: Any, other: Any) -> object:
            are_dynamic = isinstance(best, NUMBERS) and isinstance(other, NUMBERS) and is_dynamic(best, other)
            if are_dynamic and not any(map(_may_be_nan, (best, other))):
                return symbolic(best, other)
            if are_dynamic:  # Python keeps the first one unless the other is better, and NaN never is.
                return better(as_tensor(best, torch.float32), as_tensor(other, torch.float32)).item()  # type: ignore[attr-defined]
            is_better = other > best if beats == "__gt__" else other < best
            are_tensors = isinstance(best, Tensor) and isinstance(other, Tensor)
            if are_tensors and (best.dtype, best.ndim) == (other.dtype, other.ndim):
                chosen = self.explorer.selected([best, other], lambda: torch.where(is_better, other, best))
                if chosen is not None:
                    return chosen
            return other if is_better else best

        items = things[0] if len(things) == 1 else things
        if options:
            return NotImplemented
        if counted(items) is not None:
            return self.call(plain_python.reduced)(better, items)
        items = list(items)
        return functools.reduce(better, items) if items else max(items)

    def _run_of(self, tensors: object) -> TensorList | None:
        if isinstance(tensors, Tensor) or (items := counted(tensors)) is None:
            return None
        if not items:
            raise RuntimeError("expected a non-empty list of Tensors")
        return TensorList.of(tensors if has_run(tensors) else self._gathered(tensors))  # type: ignore[arg-type]

    def _stack(self, tensors: object, dim: int = 0, axis: int | None = None, **_: object) -> object:
        run = self._run_of(tensors)
        return (
            NotImplemented
            if run is None
            else run.columns[0]
            .stacked()
            .movedim(0, dim if axis is None else axis)
            .clone(memory_format=torch.contiguous_format)
        )

    def _cat(self, tensors: object, dim: int = 0, axis: int | None = None, **_: object) -> object:
        if (run := self._run_of(tensors)) is None:
            return NotImplemented
        along = (dim if axis is None else axis) % len(run.columns[0].item_shape)
        return run.columns[0].along(along).rows.movedim(0, along).clone(memory_format=torch.contiguous_format)

    def _tensor(self, data: Any, dtype: torch.dtype | None = None, **_: object) -> object:
        if isinstance(data, Counted) or has_run(data):
            columns = TensorList.of(data if has_run(data) else self._gathered(data)).columns
            rows = columns[0].rows if len(columns) == 1 else torch.stack([column.rows for column in columns], 1)
            return rows.detach().to(dtype or rows.dtype, copy=True)
        return _tensor_of(data, dtype)

    def _typed(self, dtype: torch.dtype, *args: Any, **_: object) -> object:
        if (args and all(isinstance(size, int | torch.SymInt) for size in args)) or (
            args and isinstance(args[0], torch.Size)
        ):
            return torch.zeros(*args, dtype=dtype)
        return self._tensor(args[0], dtype) if len(args) == 1 else NotImplemented


def _or_itself(function: StandIn) -> StandIn:
    return lambda *args, **kwargs: NotImplemented if (items := function(*args, **kwargs)) is None else items

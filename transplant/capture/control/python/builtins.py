"""Overrides the functions that would turn a symbolic number, or a sequence of dynamic length, into a fixed one.

    len(x)                  ->      x.shape[0], which stays symbolic
    range(n)                ->      a `SymbolicSequence`
    math.sqrt(n)            ->      torch.sym_sqrt(n)
    sum(rows)               ->      a traced loop, from `plain_python`

An override takes the arguments of its function, and returns NotImplemented where the function itself will do.
`CallInterceptor` looks up each function that the model's interpreted code calls in `BuiltinOverrides.table`.
The docstring of this package explains how to add one.
"""

import builtins
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import cast

import torch
from torch import Tensor

from transplant._support import torch_private
from transplant.capture import locations
from transplant.capture.control.forking import failure_message
from transplant.capture.control.path_explorer import PathExplorer
from transplant.capture.control.python import plain_python, sequences
from transplant.capture.control.python.containers import DistinctItems
from transplant.capture.control.python.sequences import SymbolicSequence, as_symbolic_sequence, has_dynamic_length
from transplant.capture.control.python.tensor_constructors import TensorConstructors
from transplant.capture.control.symbolic.numbers import (
    NUMBERS,
    PLAIN_TYPES,
    SYMBOLIC,
    BoolLike,
    IntLike,
    NumberLike,
    as_tensor,
    contains_symbolic,
    expression_of,
)
from transplant.capture.control.tensor_lists import holds_tensor_list
from transplant.capture.numpy.ndarray import TracedArray

_UNEQUAL = "the arguments of zip() have different lengths"
# These functions of `math` are computed by the tensor function of the same name.
_COMPUTED_BY_TENSORS = ("exp", "sin", "cos", "tan", "tanh", "isnan", "isinf", "isfinite")


def plain_type(value: object) -> type:
    """Return the type that a traced value has when the model really runs, such as `int` for a `SymInt`."""
    if type(value) is torch_private.FakeTensor:
        tensor_type: type = torch.nn.Parameter if isinstance(value, torch.nn.Parameter) else Tensor
        return tensor_type
    if type(value) is SymbolicSequence:
        return value.python_type
    return PLAIN_TYPES.get(type(value), type(value))


def is_instance(value: object, types: type | tuple[type, ...]) -> bool:
    """Override `isinstance`, so that a traced value also counts as an instance of its `plain_type`."""
    return isinstance(value, types) or (plain_type(value) is not type(value) and issubclass(plain_type(value), types))


class BuiltinOverrides:
    """Builds the overrides of one trace.

    Args:
        explorer: Forks on predicates.
        resolve_call: Returns what to call in place of any function. It makes the model's own functions interpreted.

    Attributes:
        table: The override of each function. It is built during the trace, since export replaces some of those
            functions, such as `max`, by its own.
    """

    def __init__(self, explorer: PathExplorer, resolve_call: Callable[[object], Callable[..., object]]) -> None:
        self._explorer = explorer
        self._resolve_call = resolve_call
        self.table: dict[object, Callable[..., object]] = {
            # Types and attributes.
            isinstance: is_instance,
            type: _type,
            getattr: functools.partial(self._look_up_attribute, getattr),
            hasattr: functools.partial(self._look_up_attribute, hasattr),
            # Functions that derive one sequence from another.
            len: _len,
            zip: self._also_for_long_sequences(self._zip),
            enumerate: self._also_for_long_sequences(_enumerate, sequence_count=1),
            reversed: self._also_for_long_sequences(_reversed),
            itertools.pairwise: self._also_for_long_sequences(_pairwise),
            map: self._map,
            next: self._next,
            **dict.fromkeys((set, frozenset), _set),
            **dict.fromkeys((torch.unbind, Tensor.unbind), functools.partial(sequences.symbolic_unbind, explorer)),
            **dict.fromkeys((torch.split, Tensor.split), functools.partial(sequences.symbolic_split, explorer)),
            **dict.fromkeys((torch.chunk, Tensor.chunk), functools.partial(sequences.symbolic_chunk, explorer)),
            # Functions that loop over a sequence.
            list: self._list,
            tuple: self._tuple,
            sum: _only_for_dynamic_length(self._interpreted(plain_python.sum_items)),
            any: _only_for_dynamic_length(self._any),
            all: _only_for_dynamic_length(self._all),
            functools.reduce: self._reduce,
            builtins.max: functools.partial(self._extreme, torch.sym_max, operator.gt),
            builtins.min: functools.partial(self._extreme, torch.sym_min, operator.lt),
            **TensorConstructors(self.list_items).table(),
            torch._assert: self._interpreted(plain_python.assert_true),
            sorted: self._sorted,
        }
        for reduction in (sum, any, all, builtins.max, builtins.min, sorted):
            self.table[reduction] = self._also_for_sets(reduction, self.table[reduction])
        for function, symbolic_version in _number_functions().items():
            self.table[function] = _number_override(function, symbolic_version)
        for control_flow, name in torch_private.control_flow().items():  # `torch.cond`, `torch.while_loop` and others.
            self.table[control_flow] = self._interpreted(getattr(plain_python, name))

    def _interpreted(self, function: Callable[..., object]) -> Callable[..., object]:
        """Wrap a function of `plain_python`, so that the interpreter runs it."""
        return lambda *args, **kwargs: self._resolve_call(function)(*args, **kwargs)

    def _also_for_long_sequences(
        self, override: Callable[..., object], sequence_count: int | None = None
    ) -> Callable[..., object]:
        """Extend an override to long ranges and tensors. All its arguments are sequences, or the first few are."""

        def call(*args: object, **kwargs: object) -> object:
            iterables = sequences.with_long_sequences_symbolic(self._explorer.constant_loops, args[:sequence_count])
            return override(*iterables, *args[len(iterables) :], **kwargs)

        return call

    def _also_for_sets(self, function: object, override: Callable[..., object]) -> Callable[..., object]:
        """Extend an override to a set of symbolic numbers, for a function that does not depend on their order."""

        def call(*args: object, **kwargs: object) -> object:
            if args and isinstance(args[0], DistinctItems) and "key" not in kwargs:
                return self._resolve_call(function)(args[0].items, *args[1:], **kwargs)
            return override(*args, **kwargs)

        return call

    def _sorted(self, items: object, **options: object) -> object:
        """Refuse to sort texts that contain a symbolic number. Otherwise leave the call to the builtin."""
        self._explorer.texts.check_call(sorted, items)
        return NotImplemented

    def _zip(self, *iterables: Iterable[object], strict: bool = False) -> object:
        """Override `zip` where a sequence has a dynamic length.

        If all lengths are dynamic, the result is a `SymbolicSequence`, and `strict` becomes a run-time check. Otherwise
        it is an iterator, which forks at each item on whether the dynamic sequences still have one.
        """
        views = [as_symbolic_sequence(iterable) for iterable in iterables]
        dynamic = [view for view in views if view is not None]
        if not dynamic:
            return NotImplemented
        if len(dynamic) < len(iterables):
            return _zip_with_fixed(iterables, views, strict)
        lengths = [sequence.length for sequence in dynamic]
        if strict:
            self._require_equal_lengths(lengths)

        def item(index: IntLike) -> tuple[object, ...]:
            return tuple(sequence.item(index) for sequence in dynamic)

        def has(index: IntLike) -> BoolLike:
            return functools.reduce(operator.and_, [sequence.has(index) for sequence in dynamic])

        return SymbolicSequence(functools.reduce(torch.sym_min, lengths), item, has)

    def _require_equal_lengths(self, lengths: Sequence[IntLike]) -> None:
        """Make the converted model fail where `zip(..., strict=True)` gets sequences of different lengths."""
        for length in lengths[1:]:
            if not self._explorer.decide(length == lengths[0]):
                message = failure_message(ValueError(_UNEQUAL), locations.here())
                self._explorer.require(as_tensor(length == lengths[0]), message)

    def list_items(self, items: object) -> list[object]:
        """Trace a loop that collects the items of a sequence of dynamic length. The result holds a `TensorList`."""
        return cast(list[object], self._interpreted(plain_python.list_items)(items))

    def _list(self, items: object = ()) -> object:
        """Override `list`. A list that holds a tensor list is copied by the builtin, like any other list."""
        if holds_tensor_list(items) or not has_dynamic_length(items):
            return NotImplemented
        return self.list_items(items)

    def _tuple(self, items: object = ()) -> object:
        """Override `tuple`, in the same cases as `list`."""
        result = self._list(items)
        return tuple(result) if isinstance(result, list) else NotImplemented

    def _any(self, items: object) -> object:
        return self._interpreted(plain_python.has_item_with_truth)(items, True)

    def _all(self, items: object) -> object:
        return not self._interpreted(plain_python.has_item_with_truth)(items, False)

    def _reduce(self, function: object, items: object, *initial: object) -> object:
        """Override `functools.reduce` for a sequence of dynamic length."""
        if not has_dynamic_length(items):
            return NotImplemented
        return self._interpreted(plain_python.reduce_items)(function, items, *initial)

    def _map(self, function: object, *iterables: Iterable[object]) -> object:
        """Override `map`. Even over fixed sequences, the function must be interpreted or overridden like any call."""
        rows = self._zip(*iterables)
        if rows is NotImplemented:
            return map(self._resolve_call(function), *iterables)
        if not isinstance(rows, SymbolicSequence):
            return itertools.starmap(self._resolve_call(function), cast(Iterable[tuple[object, ...]], rows))

        def item(index: IntLike) -> object:
            return self._resolve_call(function)(*cast(tuple[object, ...], rows.item(index)))

        return SymbolicSequence(rows.length, item, rows.has_test)

    def _next(self, iterator: object, *default: object) -> object:
        """Refuse `next` on an iterator that a fork could not put back. Otherwise leave the call to the builtin."""
        self._explorer.check_may_advance(iterator)
        return NotImplemented

    def _look_up_attribute(self, look_up: Callable[..., object], owner: object, name: str, *default: object) -> object:
        """Override `getattr` or `hasattr` for a name such as `f"head{k}"`, by comparing it with each real name."""
        texts = self._explorer.texts
        if not texts.occur_in(name):
            return NotImplemented
        real_name = next((candidate for candidate in dir(owner) if texts.are_equal(name, candidate)), name)
        return look_up(owner, real_name, *default)

    def _extreme(
        self,
        symbolic_extreme: Callable[..., object],
        beats: Callable[..., object],
        *arguments: Iterable[object],
        **options: object,
    ) -> object:
        """Override `max` or `min` without `key` and `default`, so that it forks only where no operator can choose.

        Args:
            symbolic_extreme: `torch.sym_max` or `torch.sym_min`.
            beats: `operator.gt` or `operator.lt`.
            arguments: The candidates, or one iterable of them.
            options: The keyword arguments. With any, the builtin runs.
        """
        if options:
            return NotImplemented
        candidates = arguments[0] if len(arguments) == 1 else arguments
        choose = functools.partial(self._choose_extreme, symbolic_extreme, beats)
        if has_dynamic_length(candidates):
            return self._interpreted(plain_python.reduce_items)(choose, candidates)
        candidates = list(candidates)
        return functools.reduce(choose, candidates) if candidates else NotImplemented

    def _choose_extreme(
        self, symbolic_extreme: Callable[..., object], beats: Callable[..., object], best: object, other: object
    ) -> object:
        """Return `other` if it beats `best`, and otherwise `best`, as one step of Python's `max` or `min` does."""
        if isinstance(best, NUMBERS) and isinstance(other, NUMBERS) and contains_symbolic(best, other):
            if not _may_be_nan(best) and not _may_be_nan(other):
                return symbolic_extreme(best, other)
            # Python keeps the first one unless the other beats it, and no comparison with NaN is true.
            floats = self._explorer.floats
            dtype = floats.dtype_for_choice(best, other)
            chosen = self._choose_extreme(symbolic_extreme, beats, as_tensor(best, dtype), as_tensor(other, dtype))
            result = cast(Tensor, chosen).item()
            floats.note_carried(result, best, other)
            return result
        is_other_better = beats(other, best)
        if _are_like_tensors(best, other):
            select = functools.partial(torch.where, is_other_better, other, best)
            selected = self._explorer.select_without_branch([best, other], select)
            if selected is not None:
                return selected
        return other if is_other_better else best


def _only_for_dynamic_length(override: Callable[..., object]) -> Callable[..., object]:
    """Restrict an override to the calls whose first argument is a sequence of dynamic length."""

    def call(items: object, *args: object, **kwargs: object) -> object:
        return override(items, *args, **kwargs) if has_dynamic_length(items) else NotImplemented

    return call


def _are_like_tensors(one: object, other: object) -> bool:
    """Return whether both are tensors of one dtype and rank, so that `torch.where` can choose between them."""
    if not (isinstance(one, Tensor) and isinstance(other, Tensor)):
        return False
    return (one.dtype, one.ndim) == (other.dtype, other.ndim)


def _may_be_nan(number: object) -> bool:
    """Return whether a number depends on a float that has passed through a tensor. One made of integers is no NaN."""
    symbols = expression_of(number).free_symbols
    return any(not symbol.is_integer and torch_private.is_data_dependent(symbol) for symbol in symbols)


def _number_functions() -> dict[Callable[..., object], Callable[..., object]]:
    """Return each overridden function of numbers, with its version for symbolic numbers."""
    functions: dict[Callable[..., object], Callable[..., object]] = {
        int: _symbolic_int,
        float: torch.sym_float,
        range: _symbolic_range,
        divmod: lambda dividend, divisor: (dividend // divisor, dividend % divisor),
        math.sqrt: torch.sym_sqrt,
        math.log: _symbolic_log,
        math.log2: functools.partial(_symbolic_log, base=2),
        math.log10: functools.partial(_symbolic_log, base=10),
        math.floor: math.floor,  # These two work on symbolic numbers, and are listed so that they take tensors too.
        math.ceil: math.ceil,
        math.fabs: lambda number: abs(torch.sym_float(number)),
    }
    for name in _COMPUTED_BY_TENSORS:
        functions[getattr(math, name)] = functools.partial(_compute_by_tensor, name)
    return functions


def _number_override(function: Callable[..., object], symbolic_version: Callable[..., object]) -> Callable[..., object]:
    """Build the override of a function of numbers. It reads the number out of each tensor, and picks the version."""

    def override(*args: object, **kwargs: object) -> object:
        numbers = list(map(_read_number, args))
        is_symbolic = any(isinstance(number, SYMBOLIC) for number in numbers)
        return (symbolic_version if is_symbolic else function)(*numbers, **kwargs)

    return override


def _read_number(value: object) -> object:
    """Return the number in a tensor or a traced array of one element. Any other value is returned as it is."""
    if isinstance(value, TracedArray):
        value = value.tensor
    return value.item() if isinstance(value, Tensor) else value


def _symbolic_int(number: NumberLike) -> object:
    """Return `int(number)` without forking. A symbolic bool becomes 0 or 1 by way of a tensor."""
    return as_tensor(number).long().item() if isinstance(number, torch.SymBool) else torch.sym_int(number)


def _symbolic_range(*bounds: IntLike) -> SymbolicSequence:
    """Return `range(*bounds)`, which takes either a stop alone, or a start, a stop and perhaps a step."""
    if len(bounds) == 1:
        return sequences.symbolic_range(0, bounds[0])
    return sequences.symbolic_range(*bounds)


def _symbolic_log(number: NumberLike, base: NumberLike = math.e) -> object:
    """Return `math.log(number, base)` from logarithms to the base 2, the only ones that symbolic numbers have."""

    def log2(operand: NumberLike) -> NumberLike:
        if contains_symbolic(operand):
            return torch_private.symbolic_log2(torch.sym_float(operand))
        return math.log2(operand)

    return log2(number) / log2(base)


def _compute_by_tensor(name: str, number: NumberLike) -> object:
    """Apply PyTorch's function of this name to a symbolic number, in float32, and return a symbolic number."""
    return getattr(torch, name)(as_tensor(number, torch.float32)).item()


def _type(*args: object, **options: object) -> object:
    """Override `type(value)`. The form with three arguments, which creates a class, is left to the builtin."""
    return plain_type(args[0]) if len(args) == 1 else NotImplemented


def _len(value: object) -> object:
    """Override `len`, which in Python must return a plain integer."""
    sequence = as_symbolic_sequence(value)
    return NotImplemented if sequence is None else sequence.length


def _reversed(value: object) -> object:
    """Override `reversed` for a sequence of dynamic length."""
    sequence = as_symbolic_sequence(value)
    return NotImplemented if sequence is None else sequence[::-1]


def _enumerate(iterable: object, start: int = 0) -> object:
    """Override `enumerate` for a sequence of dynamic length."""
    sequence = as_symbolic_sequence(iterable)
    if sequence is None:
        return NotImplemented
    return SymbolicSequence(sequence.length, lambda index: (index + start, sequence.item(index)), sequence.has_test)


def _pairwise(iterable: object) -> object:
    """Override `itertools.pairwise` for a sequence of dynamic length. With fewer than two items, there is no pair."""
    sequence = as_symbolic_sequence(iterable)
    if sequence is None:
        return NotImplemented
    return SymbolicSequence(
        length=torch.sym_max(sequence.length - 1, 0),
        item=lambda index: (sequence.item(index), sequence.item(index + 1)),
        has_test=lambda index: sequence.has(index + 1),
        python_type=itertools.pairwise,
    )


def _set(items: object = ()) -> object:
    """Override `set` and `frozenset` for a list or a tuple with symbolic numbers, which cannot be hashed."""
    if isinstance(items, list | tuple) and contains_symbolic(items):
        return DistinctItems(items)
    return NotImplemented


def _zip_with_fixed(
    iterables: Sequence[Iterable[object]], views: Sequence[SymbolicSequence | None], strict: bool
) -> Iterator[tuple[object, ...]]:
    """Yield the rows of a `zip` of fixed and dynamic sequences. `views` has None for each fixed one."""
    fixed = [iterable for iterable, view in zip(iterables, views, strict=True) if view is None]
    # The fixed ones advance first, so that nothing forks past their end.
    index = -1
    for index, fixed_row in enumerate(zip(*fixed, strict=strict)):
        fixed_items = iter(fixed_row)
        row = []
        for view in views:
            if view is None:
                row.append(next(fixed_items))
            elif view.has(index):
                row.append(view.item(index))
            elif strict:
                raise ValueError(_UNEQUAL)
            else:
                return
        yield tuple(row)
    if strict and any(view.has(index + 1) for view in views if view is not None):
        raise ValueError(_UNEQUAL)

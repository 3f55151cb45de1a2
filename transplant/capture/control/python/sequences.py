"""Represents the sequences whose length is known only when the model runs.

Examples are `range(n)` of a dynamic size, the rows of a batch, `x.unbind(1)`, and a list that a loop has filled. Python
cannot build such a list. A `SymbolicSequence` holds its length and a function from an index to the item instead, so
that the interpreter can trace a loop over it:

    for frame in x.unbind(1):       ->      while index < x.shape[1]:
        ...                                     frame = x.select(1, index)
                                                ...

The overrides in `builtins` create these sequences, and derive new ones for `zip`, `enumerate`, `pairwise` and so on.
In an attempt that keeps long loops, a long sequence of constant length is represented in the same way.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NoReturn, cast

import torch
from torch import Tensor

from transplant._support.torch_private import is_data_dependent
from transplant.capture import locations
from transplant.capture.control.constant_loops import ConstantLoops
from transplant.capture.control.path_explorer import PathExplorer
from transplant.capture.control.signals import TraceRefusal
from transplant.capture.control.symbolic.numbers import BoolLike, IntLike, as_tensor, contains_symbolic, expression_of
from transplant.capture.control.tensor_lists import TensorColumn, TensorList, holds_tensor_list
from transplant.capture.numpy.ndarray import TracedArray, TracedList

FIX_THE_LENGTH = (
    "Give that axis a fixed size, or iterate over the sequence with `for`."  # The advice of several refusals.
)


@dataclass(frozen=True, slots=True, eq=False)
class SymbolicSequence:
    """A read-only sequence of dynamic length. It supports indexing, slicing and a test of its truth.

    Attributes:
        length: The number of items.
        item: Returns the item at an index, which must lie between 0 and the length.
        has_test: The test that `has` applies to an index, if there is a simpler one than `index < length`.
        python_type: The type that the sequence has when the model really runs.
    """

    length: IntLike
    item: Callable[[IntLike], object]
    has_test: Callable[[IntLike], BoolLike] | None = None
    python_type: type = list

    def has(self, index: IntLike) -> BoolLike:
        """Return the predicate that there is an item at this index, which is not negative. It does not fork."""
        return self.has_test(index) if self.has_test else index < self.length

    def __getitem__(self, index: IntLike | slice) -> object:
        """Index or slice the sequence as Python does a list. This forks if the index may be out of range."""
        if isinstance(index, slice):
            return self._take_slice(index)
        if index < 0:
            index = index + self.length
        if not (index >= 0 and self.has(index)):
            raise IndexError("list index out of range")
        return self.item(index)

    def _take_slice(self, bounds: slice) -> "SymbolicSequence":
        """Return the sequence of the items in a slice, whose bounds are clamped to the length as Python does it."""
        step = 1 if bounds.step is None else bounds.step
        is_forward = bool(step > 0)
        lowest, highest = (0, self.length) if is_forward else (-1, self.length - 1)

        def clamp(bound: IntLike | None, default: IntLike) -> IntLike:
            if bound is None:
                return default
            return torch.sym_max(bound + self.length, lowest) if bound < 0 else torch.sym_min(bound, highest)

        start = clamp(bounds.start, lowest if is_forward else highest)
        stop = clamp(bounds.stop, highest if is_forward else lowest)
        indices = symbolic_range(start, stop, step)

        def item(index: IntLike) -> object:
            return self.item(cast(IntLike, indices.item(index)))

        return SymbolicSequence(indices.length, item, indices.has_test, self.python_type)

    def __bool__(self) -> bool:
        return bool(self.has(0))

    def _refuse(self, *_: object) -> NoReturn:
        complaint = "passes a sequence of dynamic length to code that needs a fixed length"
        raise TraceRefusal(complaint, FIX_THE_LENGTH)

    def __len__(self) -> int:
        return self.length if isinstance(self.length, int) else self._refuse()

    def __iter__(self) -> Iterator[object]:
        return map(self.item, range(len(self)))

    __add__ = __radd__ = __setitem__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        """Refuse the methods of a list, so that their absence does not pass for an error of the model's."""
        if hasattr(list, name):
            self._refuse()
        raise AttributeError(name)


# A sequence pattern then asks for the length, where `native_code` refuses it. Otherwise it would just fail.
Sequence.register(SymbolicSequence)


def symbolic_range(start: IntLike, stop: IntLike, step: IntLike = 1) -> SymbolicSequence:
    """Return `range(start, stop, step)` for bounds that may be symbolic. This forks if the step's sign is open."""
    is_rising = bool(step > 0)
    distance = stop - start if is_rising else start - stop
    stride = step if is_rising else -step

    def item(index: IntLike) -> IntLike:
        return start + index * step

    def has(index: IntLike) -> BoolLike:
        return item(index) < stop if is_rising else item(index) > stop

    length = distance if _is_plain_one(stride) else (distance + stride - 1) // stride
    return SymbolicSequence(torch.sym_max(length, 0), item, has, range)


def _is_plain_one(number: IntLike) -> bool:
    """Return whether this is the plain integer 1. Comparing a symbolic number with 1 would fork."""
    return isinstance(number, int) and number == 1


def as_symbolic_sequence(value: object) -> SymbolicSequence | None:
    """Return a view of any sequence of dynamic length. The result is None for a fixed length, or for no sequence.

    That covers a list that holds a `TensorList`, and the rows of a tensor or an array whose first axis is dynamic.
    """
    if isinstance(value, SymbolicSequence):
        return value
    if holds_tensor_list(value):
        tensor_list = TensorList.of(value)
        return SymbolicSequence(tensor_list.count, tensor_list.item)
    if isinstance(value, TracedList):
        return symbolic_tolist(value.tensor)
    tensor = value.tensor if isinstance(value, TracedArray) else value
    if isinstance(tensor, Tensor) and tensor.ndim and isinstance(tensor.shape[0], torch.SymInt):
        return SymbolicSequence(tensor.shape[0], cast(Tensor, value).__getitem__)
    return None


def as_indexed_sequence(value: object) -> SymbolicSequence | None:
    """Do what `as_symbolic_sequence` does, but also for a `range`, a tensor or an array of constant length.

    Unlike the items of a list, theirs can be computed from a symbolic index.
    """
    sequence = as_symbolic_sequence(value)
    if sequence is not None:
        return sequence
    if isinstance(value, range):
        return symbolic_range(value.start, value.stop, value.step)
    tensor = value.tensor if isinstance(value, TracedArray) else value
    if isinstance(tensor, Tensor) and tensor.ndim:
        return SymbolicSequence(tensor.shape[0], cast(Tensor, value).__getitem__)
    return None


def with_long_sequences_symbolic(loops: ConstantLoops, iterables: Sequence[object]) -> Sequence[object]:
    """Return the operands of a function such as `zip` as symbolic sequences, if all of them are long and can be."""
    sequences = [as_indexed_sequence(iterable) for iterable in iterables]
    for sequence in sequences:
        if sequence is None or not isinstance(sequence.length, int) or not loops.is_long(sequence.length):
            return iterables
    return sequences


def has_dynamic_length(value: object) -> bool:
    """Return whether a value is a sequence whose length is known only when the model runs."""
    return as_symbolic_sequence(value) is not None


def symbolic_tolist(tensor: Tensor) -> SymbolicSequence:
    """Return `tensor.tolist()` for a tensor whose first axis is dynamic."""
    return SymbolicSequence(tensor.shape[0], lambda index: tensor[index].tolist())


def symbolic_unbind(explorer: PathExplorer, input: Tensor, dim: int = 0) -> object:
    """Override `torch.unbind` along a dynamic or a long axis. Return NotImplemented for any other."""
    length = input.shape[dim]
    if not isinstance(length, torch.SymInt) and not explorer.constant_loops.is_long(length):
        return NotImplemented
    return SymbolicSequence(length, functools.partial(input.select, dim), python_type=tuple)


def symbolic_split(
    explorer: PathExplorer,
    tensor: Tensor,
    split_size: object = None,
    dim: int = 0,
    split_size_or_sections: object = None,
) -> object:
    """Override `torch.split` and `Tensor.split` for a dynamic or large number of parts. Else return NotImplemented.

    The function and the method have different names for the size, so both are accepted.
    """
    sizes = split_size_or_sections if split_size is None else split_size
    if isinstance(sizes, TracedList):
        return _split_by_lengths(tensor, sizes.tensor, dim)
    if holds_tensor_list(sizes):
        return _split_by_lengths(tensor, TensorList.of(sizes).columns[0].rows, dim)
    if isinstance(sizes, list | tuple):
        return NotImplemented
    size = cast(IntLike, sizes)
    if not contains_symbolic(size, tensor.shape[dim]):
        return _split_into_many(explorer.constant_loops, tensor, size, dim)
    return _split_into_single_items(explorer, tensor, dim) if _is_plain_one(size) else _split_evenly(tensor, size, dim)


def _split_into_many(loops: ConstantLoops, tensor: Tensor, size: int, dim: int) -> object:
    """Split a fixed axis into equal parts, if there are enough for a long loop. Otherwise return NotImplemented."""
    length = tensor.shape[dim]
    if not isinstance(size, int) or size < 1 or length % size or not loops.is_long(length // size):
        return NotImplemented
    return SymbolicSequence(length // size, lambda index: tensor.narrow(dim, index * size, size), python_type=tuple)


def _split_by_lengths(tensor: Tensor, lengths: Tensor, dim: int) -> SymbolicSequence:
    """Split a tensor into parts whose lengths a vector gives. That is the ragged layout of a `TensorColumn`."""
    column = TensorColumn(tensor.movedim(dim, 0), is_number=False, ragged_axis=dim % tensor.ndim, lengths=lengths)
    return SymbolicSequence(lengths.shape[0], column.item)


def _split_evenly(tensor: Tensor, size: IntLike, dim: int) -> SymbolicSequence:
    """Split a tensor into parts of one size. The last part may be shorter, and an empty axis gives one empty part."""
    length = tensor.shape[dim]
    starts = symbolic_range(0, torch.sym_max(length, 1), size)

    def part(index: IntLike) -> Tensor:
        start = starts.item(index)
        part_length = torch.sym_min(size, length - start)
        # The override of `Tensor.narrow` may hide the start from export, to allow for a negative one.
        result = torch.ops.aten.narrow.default(tensor, dim, start, part_length)
        torch._check(result.shape[dim] == part_length)
        return result

    return SymbolicSequence(starts.length, part, has_test=starts.has_test, python_type=tuple)


def _split_into_single_items(explorer: PathExplorer, tensor: Tensor, dim: int) -> object:
    """Split a tensor into parts of the fixed length 1, which a model that squeezes the parts relies on.

    PyTorch turns an empty axis into one part of the length 0. If a tensor's values decide the length, that case gets an
    arm of its own. If the inputs' sizes do, the converted model is made to fail there.
    """
    length = tensor.shape[dim]
    edge_case = "`split(1)` meets an empty axis"
    if is_data_dependent(expression_of(length)):
        if not explorer.branch_on_usual_case(length >= 1, edge_case):
            return (tensor,)
    elif not explorer.decide(length >= 1):
        explorer.require(as_tensor(length >= 1), f"{edge_case} at {locations.without_folder(locations.here())}")
        explorer.assume(length >= 1)
    starts = symbolic_range(0, length)
    return SymbolicSequence(starts.length, lambda index: tensor.narrow(dim, index, 1), starts.has_test, tuple)


def splits_into_dynamic_count(
    tensor: Tensor, split_size: object = None, dim: int = 0, split_size_or_sections: object = None
) -> bool:
    """Return whether `torch.split` with these arguments gives a number of parts that depends on the inputs.

    Export would fix that number at the example's, so only the interpreter can trace such a call. `x.split(16)` on a
    dynamic axis is one. `x.split(n)` on an axis of the length `2 * n` is not.
    """
    size = split_size_or_sections if split_size is None else split_size
    if not isinstance(size, int | torch.SymInt) or not contains_symbolic(size, tensor.shape[dim]):
        return False
    return not (expression_of(tensor.shape[dim]) / expression_of(size)).is_number


def symbolic_chunk(explorer: PathExplorer, input: Tensor, chunks: IntLike, dim: int = 0) -> object:
    """Override `torch.chunk` for a symbolic or large number of chunks. Otherwise return NotImplemented."""
    is_long = not contains_symbolic(chunks, input.shape[dim]) and explorer.constant_loops.is_long(chunks)
    if not isinstance(chunks, torch.SymInt) and not is_long:
        return NotImplemented
    return symbolic_split(explorer, input, (input.shape[dim] + chunks - 1) // chunks, dim)

"""Packed sequences during export: a padded batch and its lengths, behind a real `PackedSequence`.

Its four fields are traced too, with PyTorch's own numbers. Unless the model reads one, they are dead code.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import rnn
from torch.nn.utils.rnn import PackedSequence
from torch.utils.weak import WeakIdKeyDictionary

from transplant._support.patches import patched, redirected
from transplant._support.torch_private import statically_known_true, version_of
from transplant.capture import locations
from transplant.capture.trace.custom_ops import SymbolicLength, define
from transplant.errors import UnsupportedError
from transplant.reference import packing

_CHECKED = define(
    "checked_lengths",
    lambda *arguments: packing.checked_lengths(*arguments).clone(),
    lambda input, *_: input.new_empty(input.shape, dtype=torch.int64),
    default="Tensor input, SymInt most, bool enforce_sorted=False",
)


@dataclass(frozen=True)
class _Padded:
    values: Tensor
    lengths: Tensor
    batch_first: bool
    ends_in_zeros: bool = False

    def arranged(self, batch_first: bool) -> Tensor:
        return self.values if batch_first == self.batch_first else self.values.transpose(0, 1)


class _Layout(NamedTuple):
    """What a `batch_sizes` stands for. The steps are the padded batch's, and its sequences are sorted."""

    lengths: Tensor
    is_filled: Tensor  # by step and sequence
    places: Tensor  # of the rows of `data` among those
    longest: SymbolicLength


class _Source(NamedTuple):
    """What a `data` was packed from. It holds for these fields, until something writes to the data."""

    padded: _Padded
    fields: tuple[Tensor | None, ...]
    version: int


_LAYOUTS, _SOURCES = WeakIdKeyDictionary(), WeakIdKeyDictionary()


@contextlib.contextmanager
def packed_sequences() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(_LAYOUTS.clear)
        stack.callback(_SOURCES.clear)
        stack.enter_context(redirected(rnn.pack_padded_sequence, _pack_padded))
        stack.enter_context(redirected(rnn.pad_packed_sequence, _pad_packed))
        stack.enter_context(redirected(rnn.pack_sequence, _pack_each))
        for kind in (nn.LSTM, nn.GRU, nn.RNN):
            stack.enter_context(patched(kind, "forward", _unpacked_only(kind.forward)))
        yield


def _unpacked_only(forward: Callable[..., object]) -> Callable[..., object]:
    """Export gets into PyTorch's own `forward` only where the layer cannot stay whole."""

    @functools.wraps(forward)
    def checked(self: nn.Module, input: object, hx: object = None) -> object:
        if isinstance(input, PackedSequence):
            raise refusal(
                f"its {type(self).__name__} has other tensors or another forward than PyTorch's. Make pruning and "
                "parametrizations permanent, or hold a plain layer as a submodule."
            )
        return forward(self, input, hx)

    return checked


def through_layer(
    layer: Callable[..., Any], batch_first: bool, input: PackedSequence, hx: object = None
) -> tuple[PackedSequence, object]:
    """A recurrent layer's results, where `layer` takes a padded batch and its `lengths`."""
    padded = _padded(input)
    output, last = layer(padded.arranged(batch_first), hx, lengths=padded.lengths)
    return _packed(_Padded(output, padded.lengths, batch_first, ends_in_zeros=True), *input[1:]), last


def refusal(reason: str) -> UnsupportedError:
    place = locations.describe(locations.model_frames())
    return UnsupportedError(f"The packed sequence{place and f' at {place}'} is not reproduced: {reason}")


def _pack_padded(
    input: Tensor,
    lengths: Any,
    batch_first: bool = False,
    enforce_sorted: bool = True,
    longest: SymbolicLength | None = None,
) -> PackedSequence:
    lengths = getattr(lengths, "tensor", lengths)  # an array or a list that stands for a tensor
    if not torch.is_tensor(lengths):
        if all(isinstance(length, int) for length in lengths):
            longest, lengths = max(lengths), torch.tensor(lengths)
        else:
            lengths = torch.stack([_as_tensor(length) for length in lengths])
    steps = input.shape[int(batch_first)]
    torch._check(lengths.shape[0] == input.shape[1 - batch_first])
    lengths = _CHECKED(lengths, steps, enforce_sorted)
    if longest is None:
        longest = lengths.amax().item()
        torch._check(longest >= 1)
        torch._check(longest <= steps)
    falling, order = (lengths, None) if enforce_sorted else lengths.sort(descending=True)
    is_filled = torch.arange(steps).unsqueeze(1) < falling
    batch_sizes = is_filled.sum(1)[:longest]
    _LAYOUTS[batch_sizes] = _Layout(falling, is_filled, is_filled.flatten().nonzero()[:, 0], longest)
    padded = _Padded(input.clone(), lengths, batch_first)
    return _packed(padded, batch_sizes, order, None if order is None else order.argsort())


def _as_tensor(length: Any) -> Tensor:
    is_size = isinstance(length, torch.SymInt)
    return torch.full((), length, dtype=torch.int64) if is_size else torch.as_tensor(length, dtype=torch.int64)


def _pack_each(sequences: Sequence[Tensor], enforce_sorted: bool = True) -> PackedSequence:
    lengths = [sequence.shape[0] for sequence in sequences]
    longest = functools.reduce(torch.sym_max, lengths)
    rows = [functional.pad(row, [0, 0] * (row.ndim - 1) + [0, longest - row.shape[0]]) for row in sequences]
    return _pack_padded(torch.stack(rows), lengths, True, enforce_sorted, longest)


def _packed(padded: _Padded, batch_sizes: Tensor, order: Tensor | None, back: Tensor | None) -> PackedSequence:
    by_step = padded.arranged(batch_first=False)
    by_step = by_step if order is None else by_step.index_select(1, order)
    data = by_step.flatten(0, 1).index_select(0, _LAYOUTS[batch_sizes].places)
    _SOURCES[data] = _Source(padded, (batch_sizes, order, back), version_of(data))
    return PackedSequence(data, batch_sizes, order, back)


def _padded(sequence: PackedSequence) -> _Padded:
    data, batch_sizes, order, back = sequence
    source: _Source | None = _SOURCES.get(data)
    if source and source.version == version_of(data) and all(map(operator.is_, source.fields, sequence[1:])):
        return source.padded
    if batch_sizes not in _LAYOUTS or (order is None) != (back is None):
        raise refusal(
            "its batch_sizes or indices are not those of a packing function. Pass the model a padded batch and its "
            "lengths, and call pack_padded_sequence in forward."
        )
    lengths, is_filled, *_ = _LAYOUTS[batch_sizes]
    rows = is_filled.flatten().cumsum(0) - 1  # padding repeats the row before it
    values = data.index_select(0, rows).unflatten(0, is_filled.shape)
    if back is not None:
        values, lengths = values.index_select(1, back), lengths.index_select(0, back)
    return _Padded(values, lengths, batch_first=False)


def _pad_packed(
    sequence: PackedSequence,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: SymbolicLength | None = None,
) -> tuple[Tensor, Tensor]:
    padded = _padded(sequence)
    values, lengths, axis = padded.arranged(batch_first), padded.lengths, int(batch_first)
    steps, is_padded = values.shape[axis], padded.ends_in_zeros and padding_value == 0
    if total_length is None:
        values = values.narrow(axis, 0, _LAYOUTS[sequence.batch_sizes].longest)
    elif not statically_known_true(total_length == steps):
        lengths, is_padded = _CHECKED(lengths, total_length), False
        values = values.index_select(axis, torch.arange(total_length).clamp(max=steps - 1))
    if not is_padded:
        is_padding = torch.arange(values.shape[axis]).unsqueeze(1 - axis) >= lengths.unsqueeze(axis)
        values = values.masked_fill(is_padding[(..., *[None] * (values.ndim - 2))], padding_value)
    return values.clone(memory_format=torch.contiguous_format), lengths.clone()

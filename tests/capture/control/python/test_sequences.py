"""A symbolic sequence behaves as Python's own. Plain integers serve here in place of symbolic ones."""

import types

import pytest
import sympy
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from transplant.capture.control.python.sequences import SymbolicSequence, splits_into_dynamic_count, symbolic_range
from transplant.capture.control.signals import TraceRefusal

pytestmark = pytest.mark.unit

bounds = st.integers(-9, 9)
steps = st.sampled_from([-3, -1, 1, 2])


def items_of(sequence):
    assert not sequence.has(sequence.length) and (sequence.length == 0 or sequence.has(sequence.length - 1))
    return [sequence.item(index) for index in range(sequence.length)]


@settings(max_examples=100)
@given(bounds, bounds, steps, st.builds(slice, st.none() | bounds, st.none() | bounds, st.none() | steps))
def test_a_range_and_its_slices(start, stop, step, part):
    sequence, expected = symbolic_range(start, stop, step), range(start, stop, step)
    assert items_of(sequence) == list(expected)
    assert items_of(sequence[part]) == list(expected[part])


def test_an_index_counts_from_either_end():
    sequence = symbolic_range(10, 13)
    assert (sequence[0], sequence[-1], sequence[-3]) == (10, 12, 10)
    for index in (3, -4):
        with pytest.raises(IndexError):
            sequence[index]


@pytest.mark.parametrize("use", [len, iter, lambda sequence: [0] + sequence, lambda sequence: sequence.sort()])  # noqa: RUF005
def test_code_that_needs_the_length_is_refused(use):
    with pytest.raises(TraceRefusal, match="dynamic length"):
        use(SymbolicSequence(torch.SymInt(types.SimpleNamespace()), lambda index: index))


def test_which_splits_have_a_dynamic_number_of_parts():
    n = sympy.Symbol("s0", integer=True, positive=True)
    single, double = (torch.SymInt(types.SimpleNamespace(expr=size)) for size in (n, 2 * n))
    tensor = types.SimpleNamespace(shape=(double, 12))
    assert splits_into_dynamic_count(tensor, 16)
    assert splits_into_dynamic_count(tensor, split_size_or_sections=single, dim=1)
    assert not splits_into_dynamic_count(tensor, single)
    assert not splits_into_dynamic_count(tensor, 5, dim=-1)
    assert not splits_into_dynamic_count(tensor, [single, single])

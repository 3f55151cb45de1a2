"""What the interval analysis decides must hold for all values that satisfy the path condition."""

import itertools

import pytest
import sympy
from hypothesis import given, settings
from hypothesis import strategies as st

from transplant.capture.control.symbolic.path_conditions import analysis_for, conjuncts, negation, satisfy_nearby
from transplant.capture.control.symbolic.rebuilding import can_rebuild, rebuild

pytestmark = pytest.mark.unit

n, m = sympy.symbols("n m", integer=True, positive=True)
RANGES = {n: (1, sympy.oo), m: (1, sympy.oo)}
comparisons = st.builds(
    lambda compare, left, right: compare(left, right),
    st.sampled_from([sympy.Eq, sympy.Ne, sympy.Lt, sympy.Le, sympy.Gt, sympy.Ge]),
    st.sampled_from([n, m, n - m, 2 * n + 1, n + m]),
    st.integers(0, 6),
)


def truth_value(predicate, *facts):
    return analysis_for(predicate, facts, RANGES).truth_value(predicate)


@settings(max_examples=60)
@given(comparisons, st.lists(comparisons, max_size=2))
def test_a_decided_predicate_has_that_value_wherever_the_facts_hold(predicate, facts):
    answer = truth_value(predicate, *facts)
    for sizes in itertools.product(range(1, 10), repeat=2):
        values = dict(zip((n, m), sizes, strict=True))
        if answer is not None and all(rebuild(fact, values) for fact in facts):
            assert rebuild(predicate, values) == answer


@pytest.mark.parametrize(
    ("predicate", "facts", "expected"),
    [
        (n > 4, [n > 8], True),
        (sympy.Eq(n, 2), [n > 8], False),
        (n > 20, [n > 8], None),
        (n >= 2, [sympy.Ne(n, 1)], True),
        (n + 1 <= m, [n < m], True),
        (sympy.Or(n > 4, m > 4), [n > 8], True),
        (sympy.And(n > 4, m > 4), [n > 8], None),
    ],
)
def test_what_follows_from_facts(predicate, facts, expected):
    assert truth_value(predicate, *facts) is expected


def test_a_float_that_is_not_positive_may_be_nan():
    value = sympy.Symbol("value", real=True)
    assert truth_value(value > 0, negation(value > 0)) is False
    assert truth_value(value <= 0, negation(value > 0)) is None


def test_a_negated_alternative_gives_two_facts():
    assert set(conjuncts(sympy.Not(sympy.Or(n > 4, m > 4)))) == {n <= 4, m <= 4}


def test_a_witness_is_near_the_example_and_keeps_the_earlier_facts():
    example = {n: sympy.Integer(9)}
    assert satisfy_nearby(example, n > 256, (), RANGES) == {n: 257}
    assert satisfy_nearby(example, sympy.Eq(n % 4, 0), (n > 8,), RANGES) == {n: 12}


def test_an_expression_with_an_unknown_part_cannot_be_rebuilt():
    assert can_rebuild(sympy.Max(n, 3) + 1, {n: 2})
    assert not can_rebuild(n + m, {n: 2}) and not can_rebuild(sympy.sin(n), {n: 2})

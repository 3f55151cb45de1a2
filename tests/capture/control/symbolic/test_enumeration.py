"""What is proved about a size must hold at every size."""

import pytest
import sympy
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._sympy.functions import FloatPow, FloorDiv, IntTrueDiv, Max, Min, PythonMod, ToFloat

from transplant._support.torch_private import evaluate_expression
from transplant.capture.control.symbolic.enumeration import simplify_by_enumeration
from transplant.capture.control.symbolic.thresholds import as_threshold

pytestmark = pytest.mark.unit

n, m = sympy.symbols("n m", integer=True, positive=True)
SPANS = {n: (1, sympy.oo), m: (1, sympy.oo)}
constants = st.integers(1, 300)
expressions = st.recursive(
    st.just(n),
    lambda inner: st.one_of(
        st.builds(lambda a, b: a - b, inner, inner),
        st.builds(lambda a, k: a + k, inner, constants),
        st.builds(lambda a, k: a * k, inner, st.integers(-3, 9)),
        *(st.builds(kind, inner, st.integers(2, 40)) for kind in (FloorDiv, PythonMod)),
        *(st.builds(kind, inner, constants.map(sympy.Integer)) for kind in (Min, Max)),
    ),
    max_leaves=3,
)
conditions = st.builds(lambda sign, a, b: sign(a, b), st.sampled_from([sympy.Eq, sympy.Lt]), expressions, constants)


@settings(max_examples=150)
@given(conditions, conditions)
def test_a_simplified_condition_keeps_its_value(condition, fact):
    facts = (fact,) if fact.free_symbols else ()
    result = simplify_by_enumeration(condition, facts, SPANS)
    for size in (*range(1, 400, 7), 4097, 10**5 + 3, 10**7):
        if all(evaluate_expression(own, {n: size}) for own in facts):
            assert evaluate_expression(result, {n: size}) == evaluate_expression(condition, {n: size})


def test_a_padding_of_zero_means_whole_windows():
    pad = PythonMod(7 - PythonMod(n, 7), 7)
    assert simplify_by_enumeration(sympy.Eq(7 * FloorDiv(n, 7), n), (pad <= 0,), SPANS) is sympy.true
    assert simplify_by_enumeration(sympy.Eq(14 * FloorDiv(n, 14), n), (pad <= 0,), SPANS) is not sympy.true


def test_sides_that_agree_only_near_the_threshold():
    assert simplify_by_enumeration(FloorDiv(n, 256), (n > 256,), SPANS) == FloorDiv(n, 256)


def test_a_square_grid_of_a_known_area():
    facts = sympy.Eq(FloorDiv(n, 14) * FloorDiv(m, 14), 16), sympy.Eq(n, m)
    assert simplify_by_enumeration(FloorDiv(n, 14), facts, SPANS) == 4


def test_a_float_of_one_size_becomes_a_threshold():
    assert as_threshold(FloatPow(ToFloat(n), sympy.Float(-0.5)) > 0.3, lambda size: 1) == (n < 12)
    assert as_threshold(IntTrueDiv(n, 10) >= 0.3, lambda size: 1) == (n >= 3)
    assert as_threshold(IntTrueDiv(n, m) > 0.3, lambda size: 1) is None

"""Export's symbolic sizes, as size expressions."""

import pytest
import sympy
from helpers.ir_graphs import value

from transplant.capture.lower.symbols import SizeTranslator, make_axis_renamer
from transplant.errors import UnsupportedError
from transplant.ir import sizes

pytestmark = pytest.mark.unit
S0, S1, U0 = sympy.symbols("s0 s1 u0", integer=True, positive=True)
X, Y = value(S0, 3, S1), value(2 * U0)


def text(translator, size, own_input=None):
    return sizes.text_of(translator.translate(size, own_input), {X: "x", Y: "y"}.__getitem__, own_input)


@pytest.fixture
def translator():
    result = SizeTranslator()
    result.record_tensor(X)
    result.record_named_axis(X, 0, "batch")
    return result


def test_the_layers_own_input_comes_first_then_a_name_then_any_tensor(translator):
    assert text(translator, S0, own_input=X) == "size(0)"
    assert text(translator, S0) == "batch"
    assert text(translator, S1) == "x.size(2)"


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        (6 * S0 * S1, "size(0) * size(2) * 6"),
        (S1 / 2, "size(2) // 2"),
        (S1 - 1, "size(2) - 1"),
        (sympy.Max(S1, 4), "max(4, size(2))"),
        (sympy.Eq(S1, 4), "size(2) == 4"),
    ],
)
def test_operations(translator, size, expected):
    assert text(translator, size, own_input=X) == expected


def test_a_symbol_is_recovered_from_a_multiple_but_only_inside_its_body(translator):
    with translator.nested_scope():
        translator.record_tensor(Y)
        assert text(translator, U0) == "y.size(0) // 2"
    with pytest.raises(UnsupportedError, match="size u0"):
        translator.translate(U0, None)


@pytest.mark.parametrize(("dtype", "is_reused"), [("int64", True), ("int32", False), ("float32", False)])
def test_a_scalar_of_an_item_is_its_source_only_in_the_same_dtype(translator, dtype, is_reused):
    count = value(dtype="int64")
    translator.record_item(U0, count)
    assert translator.translate(U0 + 1, None).values == (count,)
    assert (translator.find_item_source(U0, value(dtype=dtype)) is count) == is_reused


def test_axes_of_one_name_become_equal():
    rename = make_axis_renamer({S0: "time", S1: "time"})
    assert rename(S0 - S1 + 2) == 2 and rename(7) == 7

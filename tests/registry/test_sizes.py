"""Dynamic sizes: the trees that arithmetic on them builds, and that those compute what Python does."""

import math
import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from transplant._support.formula_tree import TensorRef, Var, rewrite, text_of
from transplant.errors import UnsupportedError
from transplant.registry.sizes import SIZE_FUNCTIONS, Size, compare, factors, is_length, is_static, largest, smallest

pytestmark = pytest.mark.unit

TENSOR = object()
N, M = Size.of_axis(TENSOR, 0), Size.of_axis(TENSOR, 1)
ITEM = Size.of_item(TENSOR, "float32")
KERNELS = {
    "dim": lambda x, axis: x[axis],
    "cast": lambda x, dtype: np.dtype(dtype).type(x),
    "reshape": lambda x, shape: x,
    "stop_gradient": lambda x: x,
    "scaled_length": lambda n, factor: math.floor(n * factor),
    "truncate_divide": lambda a, b: math.trunc(a / b),
    **{name: getattr(np, name) for name in ("minimum", "maximum", "where", "equal", "not_equal", "floor", "ceil")},
    **{name: getattr(np, name) for name in ("trunc", "round")},
}
COMPARISONS = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne"}


def text(size):
    return text_of(rewrite(size.tree_in("float32"), lambda term: Var("x") if isinstance(term, TensorRef) else term))


def evaluate(size, x):
    return eval(text(size), {**KERNELS, "x": x}) if isinstance(size, Size) else size


def test_arithmetic_builds_a_tree():
    assert text((N + 1) // 2 - 3 * M) == "(dim(x, 0) + 1) // 2 - dim(x, 1) * 3"
    assert text(N / 2) == "cast(dim(x, 0), 'float32') / 2.0"
    assert text(N**2) == "dim(x, 0) * dim(x, 0)"


def test_neutral_operands_leave_no_trace_unless_they_make_a_float():
    assert (N + 0) * 1 // 1 - 0 is N
    assert (N * 1.0).is_float


def test_equal_expressions_of_the_same_tensor_are_equal():
    assert len({N * 2 + 1, Size.of_axis(TENSOR, 0) * 2 + 1, M * 2 + 1, Size.of_axis(object(), 0) * 2 + 1}) == 3


@pytest.mark.parametrize("use", [bool, range, lambda size: size < 3, lambda size: max(3, size)])
def test_a_size_cannot_be_branched_on(use):
    with pytest.raises(UnsupportedError, match="needs a fixed size"):
        use(N)


def test_what_is_static_and_what_is_a_length():
    assert is_static(1, [2.0, (None, "same")])
    assert not is_static(1, [2, (N,)])
    assert [is_length(number) for number in (N, smallest(N, 3), smallest(N, -3), N - 1)] == [True, True, False, False]


def test_a_dynamic_operand_of_an_extreme_comes_first():
    assert text(largest(1, 2, N)) == "maximum(dim(x, 0), 2)"


def test_a_static_truth_joins_a_dynamic_one_as_an_integer():
    assert text(smallest(compare("<", 1, 2), compare("<", N, 2))).endswith(", 1)")


def test_the_use_of_a_fraction_decides_its_precision():
    assert "float32" not in text(SIZE_FUNCTIONS["round"](N * 0.3))
    assert "float32" not in text((N * 0.3).as_dtype("float64"))
    assert "float64" not in text((N * 0.3).as_dtype("float16"))
    assert "float64" in text((Size.of_item(TENSOR, "float64") * 2).as_dtype("float32"))


@pytest.mark.parametrize(
    ("name", "size"), [("int", N * 1.7), ("int", (N - M) * 0.5), ("floor", N / 3), ("ceil", N / M), ("int", N / M)]
)
def test_the_usual_roundings_need_no_floats(name, size):
    assert "float" not in text(SIZE_FUNCTIONS[name](size))


@settings(max_examples=60)
@given(st.integers(1, 300), st.integers(1, 300), st.sampled_from([0.1, 0.5, 1.7, -0.3]))
def test_roundings_agree_with_python(n, m, factor):
    for expression in (lambda a, b: a * factor, lambda a, b: (a - b) * factor, lambda a, b: (a - 9) / b):
        for name in ("int", "floor", "ceil", "round"):
            rounded = SIZE_FUNCTIONS[name]
            assert evaluate(rounded(expression(N, M)), (n, m)) == rounded(expression(n, m))


@pytest.mark.parametrize("symbol", COMPARISONS)
def test_comparisons_agree_with_python(symbol):
    python = getattr(operator, COMPARISONS[symbol])
    for n in (2, 3, 4):
        assert evaluate(compare(symbol, N, 3), (n,)) == python(n, 3)
        assert evaluate(compare(symbol, N * 0.1, 0.3), (n,)) == python(n * 0.1, 0.3)
    nearest = np.float32(0.1)  # It is not 0.1, which only a comparison in double precision shows.
    for x in (np.nextafter(nearest, np.float32(0)), nearest, np.float32("nan")):
        assert evaluate(compare(symbol, ITEM, 0.1), x) == python(float(x), 0.1)


def test_products_are_compared_in_a_normal_form():
    assert factors(N * 2, 3, M) == factors(M, 6, N)
    assert factors(N * N, 2) != factors(N, 2)
    assert factors(N + N) != factors(N, 2)  # This is true, but not proven.

"""Size expressions: their values and their text."""

import math
import types

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from transplant.errors import SpecError
from transplant.ir import GraphValue, sizes
from transplant.spec.expressions import parse_expression

pytestmark = pytest.mark.unit
ATOMS = st.sampled_from(["size(0)", "x.size(1)", "x.shape[-1]", "x.numel()", "width", "2", "7", "0.1", "1.5", "-3"])
TEXTS = st.recursive(
    ATOMS,
    lambda part: (
        st.builds("({} {} {})".format, part, st.sampled_from(["+", "-", "*", "/", "//", "%"]), part)
        | st.builds(
            str.format, st.sampled_from(["int({})", "ceil({})", "round({})", "-{}", "max({}, 4)", "abs({})"]), part
        )
    ),
)


@given(st.lists(TEXTS, min_size=10, max_size=10))
def test_a_size_is_what_python_computes_also_after_it_is_written_again(texts):
    x, tensor = GraphValue(), torch.empty(5, 11, 3)
    names = {"x": tensor, "size": tensor.size, "width": 11, "ceil": math.ceil}
    for text in texts:
        try:
            expected = eval(text, names)
        except ZeroDivisionError:
            continue
        for _ in range(2):
            size = parse_expression(text, lambda name: x, x, {"width": (x, 1)})
            assert size.evaluate(lambda value: types.SimpleNamespace(shape=tensor.shape)) == expected, text
            text = sizes.text_of(size, lambda value: "x")


def parsed(text):
    x = GraphValue()
    return parse_expression(text, lambda name: x, x, {"width": (x, 1)})


@pytest.mark.parametrize(
    "text",
    ["width * 2 - 1", "width * width", "-width", "(-3) ** width", "x.shape[2:]", "x.item()", "width < 3 or width > 5"],
)
def test_a_plain_expression_is_written_as_it_was_typed(text):
    assert sizes.text_of(parsed(text), lambda value: "x") == text


def test_float_operations_keep_their_order():
    tensor = types.SimpleNamespace(shape=(1, 49))
    assert parsed("int(1 / width * width)").evaluate(lambda value: tensor) == int(1 / 49 * 49) == 0


@pytest.mark.parametrize(("text", "message"), [("x.shape * 2", "single sizes"), ("width ** 60 // 2", "too large")])
def test_what_cannot_be_evaluated(text, message):
    with pytest.raises(SpecError, match=message):
        parsed(text).evaluate(lambda value: types.SimpleNamespace(shape=(1, 49)))

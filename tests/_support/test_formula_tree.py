"""The expression tree of formulas: parsing, writing, rewriting and matching."""

import ast
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from transplant._support.formula_tree import (
    Const,
    KernelCall,
    Op,
    TensorRef,
    Var,
    call_with_constants,
    kernel_call,
    literal,
    parse,
    substitute,
    text_of,
    unused_identifier,
    walk,
)

pytestmark = pytest.mark.unit


def compound_terms(terms):
    binary = st.sampled_from(["+", "-", "*", "/", "//", "%", "&", "|", "<", "<=", ">", ">=", "index"])
    several = st.lists(terms, max_size=2).map(tuple)
    return st.one_of(
        st.builds(Op, binary, st.tuples(terms, terms)),
        st.builds(Op, st.sampled_from(["negate", "~"]), st.tuples(terms)),
        st.builds(Op, st.sampled_from(["list", "tuple"]), several),
        st.builds(lambda x, *parts: Op("index", (x, Op("slice", parts))), terms, terms, terms, terms),
        st.builds(lambda arguments, value: KernelCall("f", arguments, (("axis", value),)), several, terms),
    )


LEAVES = st.sampled_from([Var("x"), Var("y"), Const(2), Const(0.5), Const(None), Const("it's"), Const(...)])


@settings(max_examples=60)
@given(st.recursive(LEAVES, compound_terms, max_leaves=8))
def test_every_tree_survives_its_text(term):
    assert parse(text_of(term)).result == term


def test_text_comes_back_in_one_normal_form():
    assert parse("t=(exp( x ));\n[t[:,0], (t+1)*2];").to_text() == "t = exp(x); [t[:, 0], (t + 1) * 2]"


def test_what_follows_the_result_is_dropped():
    assert parse("x + 1; y.z").to_text() == "x + 1"


@pytest.mark.parametrize("text", ["x.shape", "x ** 2", "a < b < c", "a == b", "f(*x)", "f(**x)", "f(x)(y)", "not x"])
def test_other_python_syntax_is_refused(text):
    with pytest.raises(ValueError, match="A formula cannot hold"):
        parse(text)


def test_substitution_adds_the_brackets_that_precedence_needs():
    replacements = {"a": parse("x + 1").result, "b": literal(-2), "c": parse("y - z").result}
    assert text_of(substitute(parse("a * b - c").result, replacements)) == "(x + 1) * -2 - (y - z)"


def test_substitution_replaces_all_variables_at_once():
    assert text_of(substitute(parse("a - b").result, {"a": Var("b"), "b": Var("a")})) == "b - a"


def test_a_kernel_keeps_its_name_where_a_variable_has_the_same():
    tree = parse("fill(shape, fill, dtype=fill)")
    assert tree.variable_reads() == ["shape", "fill", "fill"]
    assert text_of(substitute(tree.result, {"fill": literal(3)})) == "fill(shape, 3, dtype=3)"


@pytest.mark.parametrize("value", [-2, 1e-05, -math.inf, True, None, "it's", 1 - 2j, [1, [-1]]])
def test_a_literal_is_written_as_its_value(value):
    written = ast.parse(text_of(literal(value)), mode="eval")
    assert repr(eval(compile(written, "<formula>", "eval"), {"inf": math.inf})) == repr(value)


def test_tensors_are_compared_by_identity_and_need_a_name():
    one, equal = [1], [1]
    assert len({TensorRef(one), TensorRef(one), TensorRef(equal)}) == 2
    term = kernel_call("dim", TensorRef(one), Const(0))
    assert list(walk(term)) == [term, TensorRef(one), Const(0)]
    with pytest.raises(TypeError, match="must get a name"):
        text_of(term)


def test_a_call_is_found_by_structure_and_not_by_text():
    assert parse("t = fake_quantize (x, 1, 0, 0, 7); t + 1").calls("fake_quantize")
    assert not parse("require(x, c, 'fake_quantize(x)')").calls("fake_quantize")


def test_reading_a_shape_is_not_reading_a_value():
    assert parse("reshape(x, [dim(x, 0), dims(y)[1], dim(z + 1, 0)])").variables_read_by_value() == {"x", "z"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("slice_axis(x, 1, None, -2)", ("slice_axis", [1, None, -2])),
        ("reshape(y, [-1, 4])", ("reshape", [[-1, 4]])),
        ("reshape(y, [dim(y, 0), 4])", None),
        ("reshape(y + 1, [4])", None),
        ("reshape(y, shape=[4])", None),
        ("y = x + 1; reshape(y, [4])", None),
        ("reshape(y, [4]) + 1", None),
    ],
)
def test_a_call_with_constants(text, expected):
    assert call_with_constants(parse(text)) == expected


def test_a_taken_identifier_gets_the_lowest_free_number():
    taken = {"x", "x2", "x4"}
    assert [unused_identifier(stem, taken) for stem in ("x", "y")] == ["x3", "y"]
    assert unused_identifier("x", taken, "_") == "x_2"

"""Filling a formula's template, and joining formulas. Neither needs Keras."""

from dataclasses import dataclass

import pytest

from transplant._support.formula_tree import parse
from transplant.build.joining import FormulaPart, join_formulas
from transplant.build.templates import fill_template
from transplant.registry.values import Value, item_of

pytestmark = pytest.mark.unit


@dataclass(eq=False)
class Computed:
    """Takes the place of a Keras tensor."""

    shape: tuple = (None, 3)
    dtype: str = "float32"
    name: str = "keras_tensor_7"


A, B, C, D = (Computed() for _ in range(4))


def fill(template, feeds_a_choice=False, **bindings):
    tree, inputs = fill_template(template, bindings, lambda value: value.source, feeds_a_choice)
    return tree.to_text(), inputs


def test_numbers_are_written_in_and_unread_tensors_are_no_inputs():
    filled = fill("pad(x * k, amounts, mode)", x=Value.of(A), pad=Value.of(B), k=-2, amounts=[(0, 1)], mode="reflect")
    assert filled == ("pad(x * -2, [[0, 1]], 'reflect')", {"x": A})


def test_a_size_reads_a_tensor_under_the_name_that_it_already_has():
    x, other = Value.of(A), Value.of(B)
    filled = fill("f(shape, x)", shape=[x.shape[0] + 1, other.shape[0]], x=x)
    assert filled == ("f([dim(x, 0) + 1, dim(like, 0)], x)", {"x": A, "like": B})


def test_the_tensors_of_a_list_never_take_the_name_of_another_input():
    filled = fill("concat(x, 0) + x2", x=[Value.of(A), Value.of(B)], x2=Value.of(C))
    assert filled == ("concat([x, x3], 0) + x2", {"x2": C, "x": A, "x3": B})


def test_assigning_to_an_input_does_not_change_another_binding_of_that_tensor():
    assert fill("x = x * 2; x + y", x=Value.of(A), y=Value.of(A))[0] == "x_ = x * 2; x_ + x"


def test_a_float64_number_goes_first_so_that_keras_does_not_round_it():
    double = Computed((), "float64")
    text, inputs = fill("x * k", x=Value.of(A), k=item_of(Value.of(double)))
    assert list(inputs.values()) == [double, A]
    assert text.startswith("cast(x, 'float32') * ")


@pytest.mark.parametrize(
    ("template", "k", "expected"),
    [
        ("x / k", 7, "exact_quotient(x, 7)"),
        ("x / k", -0.3, "exact_quotient(x, -0.3)"),
        ("x / k", 0.25, "x / 0.25"),
        ("x / k", 0, "x / 0"),
        ("x / k", 2j, "x / 2j"),
        ("power(x, 1 / k)", 3, "power(x, 1 / 3)"),
        ("x * (pi / k)", 3, "x * (pi / 3)"),
    ],
)
def test_division_before_a_choice_is_exact(template, k, expected):
    assert fill(template, feeds_a_choice=True, x=Value.of(A), k=k)[0] == expected
    assert "exact" not in fill(template, x=Value.of(A), k=k)[0]


def join(*parts, outputs):
    parts = [FormulaPart(parse(text), inputs, results, "step") for text, inputs, results in parts]
    tree, inputs = join_formulas(parts, outputs)
    return tree.to_text(), inputs


def test_a_result_that_is_read_once_is_inlined():
    joined = join(("x + 1", {"x": A}, [B]), ("y * x", {"x": B, "y": D}, [C]), outputs=[C])
    assert joined == ("y * (x + 1)", {"x": A, "y": D})


def test_a_result_that_is_read_twice_is_computed_once():
    assert join(("exp(x)", {"x": A}, [B]), ("x * x", {"x": B}, [C]), outputs=[C])[0] == "step = exp(x); step * step"


def test_a_long_result_gets_a_variable():
    long = " + ".join(["exp(x)"] * 8)
    assert join((long, {"x": A}, [B]), ("-x", {"x": B}, [C]), outputs=[C])[0] == f"step = {long}; -step"


def test_the_variables_of_different_parts_do_not_clash():
    text, _ = join(("t = -x; t * t", {"x": A}, [B]), ("t = x + y; t / t", {"x": B, "y": A}, [C]), outputs=[C])
    assert text == "t = -x; t2 = t * t + x; t2 / t2"


def test_a_kernel_with_several_results_is_called_once():
    text, _ = join(("f(x)", {"x": A}, [B, C]), ("-x", {"x": C}, [D]), outputs=[B, D])
    assert text == "step = f(x); [step[0], -step[1]]"


def test_an_input_is_named_after_its_tensor_and_a_formula_without_one_keeps_its_anchor():
    pixels = Computed(name="2d.pixels")
    assert join(("-x", {"x": pixels}, [B]), outputs=[B]) == ("-_d_pixels", {"_d_pixels": pixels})
    assert join(("arange(3)", {"anchor": A}, [B]), outputs=[B]) == ("arange(3)", {"anchor": A})

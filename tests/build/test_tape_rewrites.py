"""Fusion and splitting: steps in, steps out. The layers are real, but nothing is traced or run."""

import keras
import pytest

from transplant.build.fusion import fuse_formulas
from transplant.build.splitting import merge_slices
from transplant.build.tape import LayerNames, StepOrigin, TapeStep, needed_steps
from transplant.layers import Formula

pytestmark = pytest.mark.unit


class Steps(list):
    def add(self, layer, *inputs, module="", is_named=False, is_shared=False, dtype="float32"):
        """Appends the call of a layer, or of a formula that is given as text, and returns its result."""
        if isinstance(layer, str):
            layer = Formula(layer, ["x", "y"][: len(inputs)], name=f"step_{len(self)}")
        result = keras.KerasTensor((None, 5), dtype)
        origin = StepOrigin(module, layer_name=layer.name if is_named else "")
        self.append(TapeStep(layer, [list(inputs)], {}, list(inputs), [result], origin, is_shared))
        return result

    def fused(self, *outputs):
        return [describe(step.layer) for step in fuse_formulas(self, list(outputs), LayerNames())]


def describe(layer):
    return getattr(layer, "expression", type(layer).__name__)


@pytest.fixture
def steps():
    return Steps()


@pytest.fixture
def x():
    return keras.KerasTensor((None, 5))


def test_a_chain_becomes_one_formula_with_the_stock_layer_inside_it(steps, x):
    y = steps.add("abs(x)", steps.add(keras.layers.Subtract(), steps.add("exp(x)", x), x))
    assert steps.fused(y) == ["abs(exp(x) - x)"]


def test_a_stock_layer_stays_at_the_end_of_one_formula_but_not_of_two(steps, x):
    after_one = steps.add(keras.layers.Add(), steps.add("exp(x)", x), x)
    after_two = steps.add(keras.layers.Add(), steps.add("sin(x)", x), steps.add("cos(x)", x))
    assert steps.fused(after_one, after_two) == ["exp(x)", "Add", "sin(x) + cos(x)"]


def test_a_shared_transpose_ends_the_formula_that_only_it_reads(steps, x):
    y = steps.add(keras.layers.Permute((1,)), steps.add("exp(x)", x, module="a"), module="b", is_shared=True)
    assert steps.fused(y) == ["transpose(exp(x), [0, 1])"]


def test_a_result_that_the_model_returns_does_not_vanish(steps, x):
    y = steps.add("exp(x)", x)
    assert steps.fused(y, steps.add("sin(x)", y)) == ["exp(x)", "sin(x)"]


def test_a_named_layer_ends_a_chain_and_gives_it_its_name(steps, x):
    y = steps.add("cos(x)", steps.add("sin(x)", steps.add("exp(x)", x), is_named=True))
    fused = fuse_formulas(steps, [y], LayerNames())
    assert [(step.layer.name, describe(step.layer)) for step in fused] == [
        ("step_1", "sin(exp(x))"),
        ("step_2", "cos(x)"),
    ]


@pytest.mark.parametrize("obstacle", [{"module": "other"}, {"dtype": "float64"}])
def test_a_chain_crosses_neither_a_module_nor_a_precision(steps, x, obstacle):
    y = steps.add("sin(x)", steps.add("exp(x)", x, **obstacle))
    assert steps.fused(y) == ["exp(x)", "sin(x)"]


def test_two_chains_merge_only_if_they_read_nothing_else(steps, x):
    common = steps.add("exp(x)", x)
    outputs = [steps.add("sin(x)", common), steps.add("cos(x)", common)]
    assert steps.fused(*outputs) == ["step = exp(x); [sin(step), cos(step)]"]
    outputs.append(steps.add("x * y", common, x))
    assert len(steps.fused(*outputs)) == 4


def test_a_formula_has_a_limited_length(steps, x):
    for _ in range(33):
        x = steps.add("sin(x)", x)
    assert [text.count("sin") for text in steps.fused(x)] == [1, 32]


@pytest.mark.parametrize(
    ("text", "setting", "expected"),
    [
        ("2.0 * x + 0.5", "scale", 2.0),
        ("x + 0.5", "offset", 0.5),
        ("reshape(x, [-1, 5])", "expression", None),
        ("(x + 0.5) * 2.0", "expression", "(x + 0.5) * 2.0"),
        ("reshape(x, [dim(x, 0), 5])", "expression", "reshape(x, [dim(x, 0), 5])"),
    ],
)
def test_a_very_simple_formula_becomes_a_plain_layer(steps, x, text, setting, expected):
    y = steps.add(text, x)
    (step,) = fuse_formulas(steps, [y], LayerNames())
    assert step.layer.get_config().get(setting) == expected


def test_slices_in_any_order_become_one_split_at_the_earliest(steps, x):
    tail = steps.add("slice_axis(x, 1, -2, None, 1)", x)
    steps.add("exp(x)", tail)
    head = steps.add("slice_axis( x , 1, None, 3 )", x)
    split, reader = merge_slices(steps)
    assert (split.layer.sizes, split.layer.axis, describe(reader.layer)) == ((3, 2), -1, "exp(x)")
    assert list(map(id, split.outputs)) == [id(head), id(tail)]
    assert len(merge_slices(steps, among=set())) == 3


def test_every_item_of_an_axis_becomes_one_split_without_sizes(steps, x):
    for index in (0, 1, 2, 3, -1):
        steps.add(f"select_axis(x, 1, {index})", x)
    (split,) = merge_slices(steps)
    assert (split.layer.sizes, len(split.outputs)) == (None, 5)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("slice_axis(x, 1, 4, None)", {}),
        ("slice_axis(x, 1, 2, None)", {}),
        ("slice_axis(x, 1, 3, None, 2)", {}),
        ("slice_axis(x, 0, 3, None)", {}),
        ("slice_axis(x, 1, 3, dim(x, 0))", {}),
        ("slice_axis(x, 1, 3, None) * 2", {}),
        ("slice_axis(x, 1, 3, None)", {"is_named": True}),
        ("slice_axis(x, 1, 3, None)", {"module": "other"}),
    ],
)
def test_slices_that_do_not_just_cover_the_axis_stay(steps, x, text, options):
    steps.add("slice_axis(x, 1, None, 3)", x)
    steps.add(text, x, **options)
    assert len(merge_slices(steps)) == 2


def test_steps_that_no_output_needs_are_dropped(steps, x):
    y = steps.add("exp(x)", x)
    steps.add("sin(x)", y)
    z = steps.add("cos(x)", y)
    assert [describe(step.layer) for step in needed_steps(steps, [z])] == ["exp(x)", "cos(x)"]


def test_names_that_can_stay_are_taken_first():
    assert LayerNames().take_together(["a b", "a_b", "x", "x", "x_1", "_"]) == [
        "a_b_1",
        "a_b",
        "x",
        "x_2",
        "x_1",
        "layer",
    ]

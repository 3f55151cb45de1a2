"""Long loops with a constant count: which of them stay loops, and what the formats without loops make of them."""

import math
import operator
import random

import pytest
import sympy
import torch
from ai_edge_litert.interpreter import Interpreter
from helpers.control_checks import count_of, lite_outputs
from helpers.conversion_checks import Net, assert_same, from_own_spec, keras_outputs, torch_outputs
from torch import nn

import transplant
from transplant.capture import locations
from transplant.capture.control.constant_loops import Progression, values_in_last_iteration
from transplant.capture.long_loops import LongLoopFinder
from transplant.layers import While

STEPS = 53
_generator = torch.Generator().manual_seed(0)
EXAMPLE, OTHER = (torch.randn(batch, STEPS, 3, generator=_generator) for batch in (2, 5))


def model_of(run):
    torch.manual_seed(0)
    return Net(run, cell=nn.Linear(3, 3), head=nn.Linear(STEPS, 2)).eval()


def operators_in(path):
    return {operator["op_name"] for operator in Interpreter(str(path))._get_ops_details()}


def counts_by_hand(m, x):
    state, done, steps = x[:, 0], 0, []
    while done < 2 * STEPS:
        state = (m.cell(state) + x[:, done // 2] * (done / STEPS)).tanh()
        steps.append(state)
        done += 2
    return m.head(torch.stack(steps, 2))[:, : done - 2 * len(steps) + 2]


def fills_a_tensor(m, x):
    out, state = torch.zeros_like(x), None
    for index in range(STEPS - 1):
        state = x[:, index] if state is None else m.cell(state) * 0.5 + x[:, index]
        out[:, index] = state * math.sqrt(index + 1)
        out[:, index : index + 2] += x[:, index : index + 2]
    return out * index


def walks_through_tensors(m, x):
    out = x[:, :1]
    for index, (row, part) in enumerate(zip(reversed(x.transpose(0, 1)), x.split(1, 1), strict=True)):
        out = torch.cat([out, out[:, -1:].tanh() + row[:, None] * part + index], 1)
    return out


def nested(m, x):
    state, steps = x[:, 0], []
    for outer in range(9):
        for inner in range(8):
            state = state.sin() + x[:, 5 * outer + inner]
            steps.append(state)
    return torch.cat(steps, 1)


def adds_up_floats(m, x):
    state, time = x[:, 0], 0.0
    for _ in range(200):
        time += 0.01
        state = state + 0.1 * torch.sin(state + 300 * time - 300)
    return state


def comprehension(m, x):
    return torch.stack([frame * 2 - 1 for frame in x.unbind(1)])


@pytest.mark.parametrize(
    ("run", "loops"),
    [
        (fills_a_tensor, 1),
        (walks_through_tensors, 1),
        pytest.param(nested, 2, marks=pytest.mark.slow),
        pytest.param(adds_up_floats, 1, marks=pytest.mark.slow),
    ],
)
def test_a_long_loop_stays_a_loop_and_keeps_its_fixed_sizes(run, loops, tmp_path):
    model = model_of(run)
    result = transplant.convert(model, (EXAMPLE,))
    assert count_of(While, result.model) == loops
    assert result.model.outputs[0].shape.count(None) == 1
    result.save(tmp_path / "model.tflite")
    assert_same(lite_outputs(result, tmp_path / "model.tflite", (OTHER,)), torch_outputs(model, (OTHER,)))


@pytest.fixture(scope="module")
def counted():
    model = model_of(counts_by_hand)
    return model, transplant.convert(model, (EXAMPLE,))


def test_the_config_alone_gives_the_same_trainable_loop(counted, tmp_path):
    model, result = counted
    again = from_own_spec(result, model, tmp_path)
    assert count_of(While, again.model) == 1
    assert again.model.outputs[0].shape == (None, 2, 2)
    assert_same(keras_outputs(again, (OTHER,)), torch_outputs(model, (OTHER,)))
    again.check_gradients()


@pytest.mark.parametrize(
    "options",
    [
        {"quantize": "int8", "calibration": [EXAMPLE], "max_error": math.inf},
        pytest.param({"static": True}, marks=pytest.mark.slow),
        pytest.param({"target": "micro"}, marks=pytest.mark.slow),
        pytest.param({"target": "gpu"}, marks=pytest.mark.slow),
    ],
)
def test_a_file_that_is_better_without_loops_gets_it_unrolled(counted, options, tmp_path):
    counted[1].save(tmp_path / "model.tflite", **options)
    assert "WHILE" not in operators_in(tmp_path / "model.tflite")


@pytest.mark.slow
def test_unrolling_at_export_has_no_limit_of_512_steps(tmp_path):
    def run(m, x):
        for _ in range(600):
            x = x.sin()
        return x

    transplant.convert(model_of(run), (EXAMPLE,)).save(tmp_path / "model.tflite", static=True)
    assert "WHILE" not in operators_in(tmp_path / "model.tflite")


@pytest.mark.slow
def test_thousands_of_iterations_count_as_checked():
    def run(m, x):
        for _ in range(2100):
            x = x.sin()
        return x

    assert "No input that was tried" not in str(transplant.convert(model_of(run), (EXAMPLE,)).report)


@pytest.mark.parametrize("starts_from_the_input", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_an_input_that_a_loop_convolves_is_an_image(starts_from_the_input):
    def run(m, x):
        state = x if starts_from_the_input else torch.zeros(len(x), 2, 5, 7)
        for _ in range(STEPS):
            state = m.conv(state).tanh() * 0.1 + x
        return state

    result = transplant.convert(Net(run, conv=nn.Conv2d(2, 2, 3, padding=1)).eval(), (torch.randn(3, 2, 5, 7),))
    assert count_of(While, result.model) == 1
    assert result.model.input_shape == result.model.output_shape == (None, 5, 7, 2)


def reads_a_list(m, x):
    shifts = [index / 7 for index in range(STEPS)]
    for index in range(STEPS):
        x = x + shifts[index]
    return x


def changes_shapes(m, x):
    return sum(x[:, : index + 1].mean(1) for index in range(STEPS))


def overflows(m, x):
    for index in range(70):
        x = x + 1 / float(2**index)
    return x


def keeps_some_items(m, x):
    kept = []
    for index in range(STEPS):
        x = x.sin()
        if index % 20 == 0:
            kept.append(x)
    return torch.stack(kept)


def fills_a_dict(m, x):
    frames = {}
    for index in range(STEPS):
        frames[f"frame{index}"] = x[:, index]
    return frames["frame3"] - frames["frame50"]


@pytest.mark.parametrize(
    "run", [reads_a_list, overflows, keeps_some_items, pytest.param(changes_shapes, marks=pytest.mark.slow)]
)
def test_a_loop_that_cannot_stay_one_is_unrolled_with_a_note(run):
    model = model_of(run)
    result = transplant.convert(model, (EXAMPLE,))
    assert count_of(While, result.model) == 0
    assert any("is unrolled" in note for note in result.report.notes)
    assert_same(keras_outputs(result, (OTHER,)), torch_outputs(model, (OTHER,)))


def test_one_loop_stays_beside_another_that_is_unrolled():
    model = model_of(lambda m, x: comprehension(m, fills_a_dict(m, x)[:, None] + x))
    result = transplant.convert(model, (EXAMPLE,))
    assert count_of(While, result.model) == 1
    assert_same(keras_outputs(result, (OTHER,)), torch_outputs(model, (OTHER,)))


@pytest.mark.slow
@pytest.mark.parametrize(("is_noise_first", "loops"), [(False, 1), (True, 0)])
def test_the_noise_of_training_mode_is_kept_even_at_the_price_of_the_loop(is_noise_first, loops):
    def run(m, x):
        noisy = x + torch.randn_like(x) if m.training else x
        return comprehension(m, noisy if is_noise_first else x).sum(0)[:, None] + noisy

    result = transplant.convert(model_of(run), (EXAMPLE,))
    assert count_of(While, result.model) == loops
    assert "in_training" in result.spec.to_yaml()


@locations.model_entry
def lines_of_long_loops(run):
    with LongLoopFinder() as finder:
        run(torch.ones(3))
    return {line - run.__code__.co_firstlineno for _, line in finder.loops()}


@pytest.mark.unit
def test_only_loops_that_repeat_the_same_weights_are_found():
    layers = [nn.Linear(3, 3) for _ in range(80)]

    def deep(x):
        for layer in layers:
            x = layer(x).relu() + x

    def short(x):
        for _ in range(49):
            x = x + 1

    def iterative(x):
        for _ in range(60):
            for layer in layers[:2]:
                x = layer(x)
        for _ in range(3):
            x = x + 1

    assert lines_of_long_loops(deep) == lines_of_long_loops(short) == set()
    assert lines_of_long_loops(iterative) == {1, 2}


@pytest.mark.unit
def test_the_last_iteration_is_the_one_that_python_reaches():
    generator = random.Random(0)
    symbol = sympy.Symbol("i", integer=True)
    comparisons = {sympy.Lt: operator.lt, sympy.Le: operator.le, sympy.Gt: operator.gt, sympy.Ne: operator.ne}
    for _ in range(200):
        start, limit, step = generator.randint(-20, 20), generator.randint(-40, 40), generator.choice([-3, -1, 1, 2, 7])
        relation, holds = generator.choice(list(comparisons.items()))
        values = range(start, start + 100 * step, step)
        last = next((value for value in values if not holds(2 * (value + step), limit)), None)
        progressions = {symbol: Progression(sympy.Integer(start), sympy.Integer(step))}
        found = values_in_last_iteration(relation(2 * (symbol + step), limit), progressions)
        assert found == (None if last is None else {symbol: last})

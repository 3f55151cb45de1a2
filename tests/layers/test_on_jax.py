"""What is particular to the layers on JAX. `tests/backends` compares every operator with PyTorch there."""

import ast
import json
import pickle
import re
from pathlib import Path

import keras
import pytest
import torch
from helpers.conversion_checks import Net, function
from helpers.jax_checks import needs_jax, run_on_jax

import transplant
from transplant import layers
from transplant.layers import Formula
from transplant.layers.jax_support import infer_outputs, jax_limits
from transplant.layers.ops import numpy_dtypes, on_shapes

HERE = Path(__file__).parent
CASES = re.findall(r"@case\ndef (\w+)", (HERE / "cases_on_jax.py").read_text())
FREE = [("batch", "steps", 3)]


def control_flow(m, x):
    """It has a branch, a loop with a static count, one that must be unrolled, and one with a count from the data."""
    state, written, rows = x[:, 0], torch.zeros_like(x), []
    for step in range(x.shape[1]):
        state = m.cell(state + x[:, step])
        if state.sum() > 0:
            state = state.tanh()
        written[:, step] = state
        rows.append(state * 2)
    means = x[:, 0]
    for step in range(x.shape[1]):
        means = means * x[:, : step + 1].mean(1)
    while state.abs().sum() < 20:
        state = state * 1.5 + x[:, 1].sin() * state.sigmoid()
    return written, torch.stack(rows, 1), means, state


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jax")
    torch.manual_seed(0)
    model = Net(control_flow, cell=torch.nn.Linear(3, 3)).eval()
    result = transplant.convert(model, (torch.randn(2, 4, 3),), shapes=FREE)
    assert not jax_limits(result.model)
    result.model.save(folder / "control.keras")
    calls = []
    for x in torch.randn(2, 3, 5, 3):
        outputs = model(x.requires_grad_())
        sum(y.sum() for y in outputs).backward()
        calls.append((x.detach().numpy(), [y.detach().numpy() for y in outputs], x.grad.numpy()))
    (folder / "control.pickle").write_bytes(pickle.dumps(calls))
    code = f"import runpy; runpy.run_path({str(HERE / 'cases_on_jax.py')!r})['run_all']({str(folder)!r})"
    return json.loads(run_on_jax(code, devices=2).stdout)


@needs_jax
def test_on_jax(results):
    assert list(results) == CASES
    assert not any(results.values()), "\n".join(filter(None, results.values()))


def keeps_positive_steps(x):
    rows = [x[:, 0]]
    for step in x.unbind(1):
        if step.sum() > 0:
            rows.append(step)
    return torch.stack(rows)


def scales_by_the_window_if_positive(x):
    if x.sum() > 0:
        return x * (x.shape[1] // (x.shape[1] // 64))
    return x.sin()


def test_a_branch_may_divide_by_a_count_of_windows():
    model = function(scales_by_the_window_if_positive)
    result = transplant.convert(model, (torch.randn(2, 130, 3),), shapes=FREE, axes={"steps": {"min": 64}})
    assert not jax_limits(result.model)


def test_a_list_that_grows_by_the_data_is_a_limit():
    result = transplant.convert(function(keeps_positive_steps), (torch.randn(2, 4, 3),), shapes=FREE)
    assert ["different shapes" in limit.reason for limit in jax_limits(result.model)] == [True]


@pytest.mark.unit
@pytest.mark.parametrize(
    ("size", "limits"),
    [("cast(maximum(dim(x, 1) // 2, 1), 'int32')", []), ("cast(x[0, 0, 0], 'int32')", ["cut"])],
)
def test_a_size_is_a_limit_only_if_it_reads_the_data(size, limits):
    x = keras.Input((None, 3))
    model = keras.Model(x, Formula("x[:, :n]", ["x", "n"], name="cut")([x, Formula(size)(x)]))
    assert [limit.layer for limit in jax_limits(model)] == limits


@pytest.mark.unit
@pytest.mark.parametrize("side", [None, 9])
def test_inferred_shapes_are_tensorflows(side):
    x = keras.Input((side, 8, 4))
    expression = (
        "[pixel_shuffle(x, 2)[..., ::3, None, 0], einsum('...wc,bhvc->...wv', x, x), fourier(x, 'rfft', 6), "
        "convolve(x, fill([2, 3, 1, 8], 1.0, 'float32'), [2, 2], [1, 1], 4), sorted_positions(x, 2, count=3), "
        "reduce_max(x, [0, -1]) > 0, reshape(x, [dim(x, 0), -1, 2]), unfold(x, 2), x / dim(x, 2)]"
    )
    for layer in Formula(expression), layers.MaxPool(3, 2, 1, return_indices=True), layers.Resize(scale_factor=1.7):
        inferred = keras.tree.flatten(infer_outputs(layer, x)[0])
        traced = keras.tree.flatten(layer(x))
        assert [(y.shape, y.dtype.name) for y in inferred] == [(y.shape, y.dtype) for y in traced]


@pytest.mark.unit
def test_each_primitive_has_all_implementations():
    folder = Path(layers.__file__).parent
    sources = [path.read_text() for path in folder.rglob("*.py") if path.parent.name != "ops"]
    used = {name for source in sources for name in re.findall(r"(?<![\w.`])ops\.(\w+)", source)}
    used -= {"Tensor", "DType", "resize_bilinear", "resize_nearest", "traced_spec"}
    on_jax = set(vars(numpy_dtypes))
    for path in folder.glob("ops/jax_*.py"):
        for statement in ast.parse(path.read_text()).body:
            targets = getattr(statement, "targets", [])
            on_jax.update([getattr(statement, "name", ""), *map(ast.unparse, targets)])
    assert not used - on_jax
    assert used - {*vars(on_shapes), *vars(numpy_dtypes)} == {"cond", "run_loop", "with_optimizer_barriers"}

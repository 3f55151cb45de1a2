"""Zeros, infinities, NaNs, the largest numbers and values outside a domain give what PyTorch gives."""

import functools
import math

import keras
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers.conversion_checks import Net, function, torch_outputs
from helpers.export_checks import execution_plan, lite_operators, written
from torch import nn

import transplant
from transplant.errors import TransplantError
from transplant.export.formats import table

SIZES = [0.0, 1e-30, 0.5, 1.0, 2.0, 3.0, 20.0, 88.5, 200.0, 1e4, 1e10, 1e38, 3e38, math.inf]
SPECIAL = [*SIZES, *(-size for size in SIZES), math.nan]
NAMES = "cosh exp expm1 log log1p reciprocal rsqrt sigmoid sqrt tanh"
SINGLES = {
    **{name: getattr(torch, name) for name in NAMES.split()},
    **{name: getattr(F, name) for name in ("celu", "softplus")},
    **{f"pow {exponent}": functools.partial(torch.pow, exponent=exponent) for exponent in (-0.5, 5, 6)},
    "not below": lambda x: ~(x < 1),
    "clamp": lambda x: x.clamp(-0.5, 0.7),
    "root of a square": lambda x: x.square().clamp(max=1e30).rsqrt(),
}
PAIRS = {name: getattr(torch, name) for name in ("div", "maximum", "minimum", "logaddexp", "pow", "xlogy")}
FILES = ("saved", "model.tflite")


def every_pair(first, second):
    return [
        grid.contiguous() for grid in torch.meshgrid(torch.as_tensor(first), torch.as_tensor(second), indexing="ij")
    ]


def runners(model, inputs, folder, files=FILES):
    result = transplant.convert(model, tuple(torch.ones_like(x) for x in inputs))
    names = [x.name for x in result.model.inputs], result.model.output_names
    for file in files:
        table.write(result.model, folder / file)
        yield file, table.load(folder / file, *names)


def assert_every_element_matches(operators, inputs, folder, files=FILES):
    model = function(lambda *operands: [operator(*operands) for operator in operators.values()])
    expected = torch_outputs(model, inputs)
    for file, run in runners(model, inputs, folder, files):
        for name, got, wanted in zip(operators, run([x.numpy() for x in inputs]), expected, strict=True):
            tolerances = {"rtol": 1e-4, "atol": 1e-5} if wanted.dtype.kind == "f" else {"rtol": 0}
            np.testing.assert_allclose(got, wanted, **tolerances, err_msg=f"{name} in {file}")


def test_functions_of_one_tensor(tmp_path):
    assert_every_element_matches(SINGLES, [torch.tensor([SPECIAL * 3])], tmp_path)


def test_functions_of_two_tensors(tmp_path):
    assert_every_element_matches(PAIRS, every_pair(SPECIAL, SPECIAL), tmp_path)


def test_one_exponent_that_is_not_a_constant(tmp_path):
    inputs = [torch.tensor([SPECIAL]), torch.tensor([[5.0]])]
    assert_every_element_matches({"pow": torch.pow}, inputs, tmp_path, ["model.tflite"])


def test_edges_of_the_gamma_functions(tmp_path):
    values = [-math.inf, -2.0, 0.0, 0.5, 3.0, 1e4, 1e6, 1.001e6, 1e20, math.inf, math.nan]
    operators = {"igamma": torch.igamma, "igammac": torch.igammac}
    operators |= {f"polygamma {order}": lambda x, _, order=order: x.polygamma(order) for order in (2, 3)}
    assert_every_element_matches(operators, every_pair(values, values), tmp_path, ["saved"])


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.int64])
def test_shifts_beyond_the_width(dtype, tmp_path):
    inputs = [x.to(dtype) for x in every_pair([-77, -1, 0, 1, 93], [-3, 0, 3, 7, 8, 31, 32, 63, 64, 100])]
    operators = {"left": torch.bitwise_left_shift, "right": torch.bitwise_right_shift}
    assert_every_element_matches(operators, inputs, tmp_path, ["saved"] if dtype == torch.uint8 else FILES)


@pytest.mark.parametrize("operator", [torch.floor_divide, torch.fmod])
def test_integer_division_by_zero_fails(operator, tmp_path):
    inputs = every_pair([-7, 0, 5], [2, 0])
    with pytest.raises(RuntimeError, match="ZeroDivision"):
        operator(*inputs)
    for _, run in runners(function(operator), inputs, tmp_path):
        with pytest.raises(TransplantError, match=r"(?i)division by"):
            run([x.numpy() for x in inputs])


def test_guards_stay_in_the_delegate_and_out_of_norms(tmp_path):
    def run(m, x):
        normalized = m.norm(x) * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
        return torch.maximum(normalized.exp().log(), x).abs().rsqrt()

    x = torch.randn(2, 3, 5)
    transplant.convert(Net(run, norm=nn.LayerNorm(5)), (x,)).save(tmp_path / "model.tflite")
    assert lite_operators(tmp_path / "model.tflite").count("RSQRT") == 2
    assert execution_plan(tmp_path / "model.tflite", [x.numpy()]) == ["DELEGATE"]


def test_nan_passes_operators_whose_operand_is_bounded(tmp_path):
    """Bounds let a file leave out its guards against the largest numbers, but they say nothing about NaN."""
    operators = {name: getattr(torch, name) for name in ("log", "log2", "sqrt", "rsqrt", "exp")}
    x = torch.randn(3, 19)
    x[0, 3], x[1, 18] = math.nan, -math.nan
    bounded = {name: lambda x, operator=operator: operator(x.softmax(1)) for name, operator in operators.items()}
    assert_every_element_matches(bounded, [x], tmp_path, [*FILES, "model.keras"])


def test_a_softmax_spreads_nan_along_any_axis_and_stays_one_builtin(tmp_path):
    x = torch.randn(3, 5, 19)
    x[0, 1, 3], x[1, 4, 18], x[2, 0, 0] = math.nan, math.inf, -math.inf
    operators = {"last": lambda x: x.softmax(2), "middle": lambda x: x.softmax(1), "min": lambda x: F.softmin(x, 2)}
    assert_every_element_matches(operators, [x], tmp_path, [*FILES, "model.keras"])
    transplant.convert(nn.Softmax(-1), (torch.randn(2, 7),)).save(tmp_path / "alone.tflite")
    assert lite_operators(tmp_path / "alone.tflite") == ["SOFTMAX"]


@pytest.mark.parametrize("find_nan", [torch.isnan, torch.isfinite, torch.nan_to_num, lambda y: y != y])
def test_a_model_that_tests_for_nan_finds_it_where_pytorch_does(find_nan, tmp_path):
    """oneDNN's softmax and its fused ReLU would lose some."""

    def run(m, x):
        return [find_nan(y) for y in (m.first(x).relu(), F.relu6(m.second(x)), x.softmax(-1), F.softmin(x, -1))]

    model = Net(run, first=nn.Conv2d(3, 5, 1), second=nn.Conv2d(3, 5, 1))
    x = torch.randn(2, 3, 5, 19)
    result = transplant.convert(model, (x,), layout="torch")
    x[0, 0, 1, 3], x[1, 2, 4, 18] = math.nan, math.nan
    runs = [lambda arrays: keras.tree.flatten(result.model.predict(arrays[0], verbose=0))]
    runs += [written(result.model, tmp_path / file)[0] for file in FILES]
    for run_file in runs:
        for got, wanted in zip(run_file([x.numpy()]), torch_outputs(model, [x]), strict=True):
            np.testing.assert_allclose(got, wanted, atol=1e-5)


def test_extremes_along_any_axis_keep_nan(tmp_path):
    operators = {
        "amax": lambda x: x.amax(1),
        "amin": lambda x: x.amin(0),
        "max": lambda x: x.max(),
        "norm": lambda x: x.norm(math.inf, 1),
    }
    x = torch.randn(4, 19)
    x[0, 3], x[1, 18], x[2, :2] = math.nan, math.nan, torch.tensor([math.inf, -math.inf])
    assert_every_element_matches(operators, [x], tmp_path)


@pytest.mark.parametrize("axes", [-2, (0, 2)])
def test_equal_numbers_have_no_variance_where_a_choice_reads_it(axes, tmp_path):
    model = function(lambda x: (x.std(axes) > 0).float() + x.var(axes))
    result = transplant.convert(model, (torch.randn(2, 5, 3),), shapes=[("n", "t", 3)])
    for file in FILES:
        run = written(result.model, tmp_path / file)[0]
        for x in (torch.full((3, 41, 3), -1.7), torch.full((1, 24, 3), 0.3), torch.randn(2, 7, 3) + 5):
            np.testing.assert_allclose(run([x.numpy()])[0], model(x), rtol=1e-5, atol=1e-9)


def test_a_relu_in_a_loop_keeps_nan(tmp_path):
    def run(m, x):
        hidden = x[:, 0]
        for frame in x.unbind(1):
            hidden = m.fc(hidden + frame).relu()
        return hidden

    model, x = Net(run, fc=nn.Linear(5, 5)), torch.randn(3, 7, 5)
    result = transplant.convert(model, (x,), shapes=[("n", "t", 5)])
    x[1, 2, 3] = math.nan
    for file in FILES:
        (got,) = written(result.model, tmp_path / file)[0]([x.numpy()])
        np.testing.assert_allclose(got, torch_outputs(model, [x])[0], atol=1e-5)

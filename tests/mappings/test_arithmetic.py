"""Element-wise operators and reductions, in every dtype and on the numbers where formulas part."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers.conversion_checks import assert_same, converted, function, keras_outputs, torch_outputs

from transplant import export

DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float32, torch.float64]
EDGES = torch.tensor([torch.nan, -torch.inf, torch.inf, 0, 1, -1, 0.1, -0.5, 2.5, -7, 30, -100])
SINGLES = [
    *(torch.abs, torch.neg, torch.sign, torch.square, torch.relu, torch.floor, torch.round, torch.trunc, torch.sqrt),
    *(torch.sigmoid, torch.exp, torch.log2, torch.reciprocal, torch.isnan, torch.isfinite, torch.signbit),
    *(torch.logical_not, torch.bitwise_not, torch.sum, torch.prod, torch.amax, torch.amin, torch.any, torch.argmin),
    lambda x: x.cumsum(0),
    lambda x: x.clamp(1, 5),
    lambda x: x**2,
    lambda x: x**3,
    lambda x: 3 - x,
    lambda x: x * 2.5,
    lambda x: x.sort().values,
    lambda x: x.masked_fill(x > 1, 1).tril() if x.ndim > 1 else x[None].masked_fill(x > 1, 1).triu(1),
]
PAIRS = [
    *(torch.add, torch.sub, torch.mul, torch.div, torch.floor_divide, torch.remainder, torch.fmod, torch.maximum),
    *(torch.minimum, torch.fmax, torch.lt, torch.ge, torch.eq, torch.bitwise_xor, torch.logical_or, torch.copysign),
    lambda x, y: torch.div(x, y, rounding_mode="trunc"),
    lambda x, y: torch.where(x > y, x, y),
]


def accepted(operators, *inputs):
    """Those that PyTorch itself runs on these dtypes."""

    def runs(operator):
        try:
            operator(*inputs)
        except (RuntimeError, TypeError):
            return False
        return True

    chosen = list(filter(runs, operators))
    return function(lambda *given: [operator(*given) for operator in chosen])


def assert_each_element(model, *inputs):
    """Each number is held to its own size, where the usual measure looks at the largest."""
    result = converted(model, *inputs, shapes=[None] * len(inputs))
    for got, expected in zip(keras_outputs(result, inputs), torch_outputs(model, inputs), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype(dtype):
    x, y = torch.tensor([-7, 0, 3, 9, -2, 1, 50]).to(dtype), torch.tensor([2, -3, 3, -4, -5, 1, 7]).to(dtype)
    singles, pairs = accepted(SINGLES, x), accepted(PAIRS, x, y)
    converted(function(lambda x, y: singles(x) + pairs(x, y)), x, y, shapes=[None, None])


def test_promotion_between_all_dtypes():
    def run(*tensors):
        pairs = list(itertools.combinations(tensors, 2))
        return [x * y for x, y in pairs] + [x[1] + y for x, y in pairs[::3]] + [x + y[1] for x, y in pairs[1::3]]

    tensors = [torch.tensor([0, 100, -3.5]).long().to(dtype) for dtype in DTYPES]
    converted(function(run), *tensors, shapes=[None] * len(tensors))


def test_alpha_scales_after_promotion():
    converted(function(lambda x, y: torch.add(x, y, alpha=3)), torch.randn(3), torch.tensor([200, 9, 90]).byte())


def test_nans_infinities_and_zeros():
    activations = [F.elu, F.celu, F.softplus, F.logsigmoid, F.hardtanh, F.relu6, F.leaky_relu, F.hardshrink, F.softsign]
    assert_each_element(accepted([*SINGLES, *activations, torch.frexp, torch.expm1, torch.log10], EDGES), EDGES)
    assert_each_element(accepted([*PAIRS, torch.hypot, torch.pow], EDGES[:, None], EDGES), EDGES[:, None], EDGES)


def test_the_tail_of_gelu(tmp_path):
    x = -2 - torch.randn(3, 200).abs()
    converted(function(lambda x: [F.gelu(x, approximate=form) for form in ("none", "tanh")]), x).save(
        tmp_path / "m.tflite"
    )


def test_logarithms_of_whole_powers_are_whole():
    x = 2.0 ** torch.arange(-30, 31)
    got = keras_outputs(converted(function(torch.log2), x), [x])[0]
    np.testing.assert_array_equal(got, np.arange(-30, 31))


def test_integer_powers_with_negative_exponents():
    converted(
        function(torch.pow), torch.tensor([[-1], [1], [2], [-3]]), torch.tensor([-3, -2, 0, 5]), shapes=[None] * 2
    )


def test_polygamma_below_zero():
    assert_each_element(function(lambda x: [x.polygamma(n) for n in (2, 4)]), torch.tensor([-8.3, -5.25, -0.7, 3.0]))


def test_reductions_over_all_axes_that_keep_them():
    converted(function(lambda x: [f(x, dim=None, keepdim=True) for f in (torch.sum, torch.mean)]), torch.randn(3, 5))


def test_distances_between_many_points():
    def run(x, y):
        return [torch.cdist(x, y, p) for p in (0, 1, 2, torch.inf)] + [F.pdist(x[0])]

    converted(function(run), torch.randn(2, 30, 3), torch.randn(2, 7, 3))


@pytest.mark.parametrize("file", ["m.keras", "m.pb", "saved", "m.tflite"])
def test_a_quotient_that_is_rounded_is_exact_in_a_graph(file, tmp_path):
    x = torch.arange(-100.0, 100) * 7
    model = function(lambda x: [(x / 7).ceil(), (x / -49 + 1).floor(), x[: int(len(x[:196]) / 49.0)]])
    result = converted(model, x)
    result.save(tmp_path / file)
    runner = export.load(tmp_path / file, ["inputs_0"], result.model.output_names)
    assert_same(runner([x.numpy()]), torch_outputs(model, [x]))
    assert_same(result.model.predict_on_batch(x.numpy()), torch_outputs(model, [x]))

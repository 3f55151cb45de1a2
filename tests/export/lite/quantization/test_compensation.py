"""GPTQ, smoothing, and how a kernel finds the statistics of its input."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from transplant.export.lite.quantization import gptq, int4
from transplant.export.lite.quantization.dense_statistics import DenseStatistics, sample_rows, statistics_for

pytestmark = pytest.mark.unit
SEEDS = st.integers(0, 2**16)


def restored(weight):
    levels = np.stack([weight.levels << 4, weight.levels], -1).view("int8") >> 4
    return levels.reshape(len(levels), -1) * weight.scales.astype("float32").repeat(32, 1)


def layer(seed, rows=37, width=96):
    """A kernel, and inputs whose channels are correlated and of unlike size."""
    rng = np.random.default_rng(seed)
    inputs = rng.normal(size=(900, 12)) @ rng.normal(size=(12, width)) + 0.3 * rng.normal(size=(900, width))
    return rng.normal(size=(rows, width)).astype("float32"), (inputs * rng.uniform(0.5, 2, width)).astype("float32")


def statistics_of(kernel, inputs):
    return DenseStatistics(kernel.shape, sample_rows(kernel), np.sqrt(np.mean(inputs**2, 0)), inputs.T @ inputs)


@given(SEEDS)
def test_compensation_lowers_the_error_on_inputs_that_it_has_not_seen(seed):
    kernel, inputs = layer(seed)
    compensated = gptq.round_with_compensation(kernel, inputs[:600].T @ inputs[:600])
    errors = [restored(weight) - kernel for weight in (compensated, int4.round_to_nearest(kernel))]
    assert np.linalg.norm(inputs[600:] @ errors[0].T) < 0.7 * np.linalg.norm(inputs[600:] @ errors[1].T)
    assert compensated.error == pytest.approx(np.linalg.norm(errors[0]) / np.linalg.norm(kernel), rel=1e-3)


def test_the_levels_are_those_of_the_update_with_the_inverse_hessian():
    kernel, inputs = layer(0)
    got = gptq.round_with_compensation(kernel, inputs.T @ inputs)
    hessian = torch.tensor(gptq._damped(inputs.T @ inputs))
    left = hessian.diagonal().argsort(descending=True).tolist()
    weights, scales = torch.tensor(kernel).double(), torch.tensor(got.scales).double()
    while left:
        inverse, scale = hessian[left][:, left].inverse(), scales[:, left[0] // 32]
        error = weights[:, left[0]] - (weights[:, left[0]] / scale).round().clip(-8, 7) * scale
        weights[:, left] -= torch.outer(error / inverse[0, 0], inverse[0])
        left.pop(0)
    assert np.isclose(restored(got), weights, atol=1e-4).mean() > 0.995


@pytest.mark.parametrize("token_count", [0, 3])
def test_dead_channels_and_too_few_tokens_do_no_harm(token_count):
    kernel, inputs = layer(1)
    inputs[:, 20:80] = 0
    kernel[5, 32:64] = 0
    weight = gptq.round_with_compensation(kernel, inputs[:token_count].T @ inputs[:token_count])
    assert weight.error < 0.13 and (weight.scales > 0).all()


@given(SEEDS, st.floats(1e-7, 1e3))
def test_scales_are_exact_in_bfloat16(seed, size):
    scales = torch.tensor(int4.round_to_nearest(layer(seed)[0] * np.float32(size)).scales).float()
    assert torch.equal(scales.bfloat16().float(), scales) and (scales > 0).all()


@given(SEEDS)
def test_a_kernel_is_recognized_with_factors_folded_into_it(seed):
    (kernel, inputs), (other, other_inputs) = layer(seed), layer(seed + 1)
    rng = np.random.default_rng(seed)
    kernel[rng.random(kernel.shape) < 0.1] = 0
    columns, rows = (rng.uniform(0.1, 9, size) * rng.choice([-1, 1], size) for size in (96, (37, 1)))
    measured = [statistics_of(other, other_inputs), statistics_of(kernel, inputs)]
    found = statistics_for((rows * kernel * columns).astype("float32"), measured)
    expected = statistics_of(kernel, inputs / columns)
    factor = found.input_rms[0] / expected.input_rms[0]  # A common factor changes no rounding.
    np.testing.assert_allclose(found.input_rms, factor * expected.input_rms, rtol=1e-3)
    sizes = np.outer(found.input_rms, found.input_rms) * len(inputs)
    np.testing.assert_allclose(found.hessian / sizes, factor**2 * expected.hessian / sizes, atol=1e-3)
    assert statistics_for(kernel[:, ::-1], measured) is None


def test_only_outliers_are_smoothed():
    kernel, inputs = layer(2)
    inputs /= np.sqrt(np.mean(inputs**2, 0))
    inputs[:, 9] = 0
    assert statistics_of(kernel, inputs).smoothing_divisors() is None
    assert statistics_of(kernel, 0 * inputs).smoothing_divisors() is None
    inputs[:, 4] *= -70
    assert statistics_of(kernel, inputs).smoothing_divisors().tolist() == [1] * 4 + [8] + [1] * 91

"""The arithmetic of quantization: parameters, calibration, and the rounding of weights."""

import numpy as np
import pytest
from helpers.builtin_graphs import noise
from hypothesis import given
from hypothesis import strategies as st

from transplant.export.lite.quantization import int4
from transplant.export.lite.quantization.calibration import (
    TensorObserver,
    TensorRequest,
    best_clipped_params,
    histogram_of,
    survives_rounding,
)
from transplant.export.lite.quantization.params import QuantParams
from transplant.export.lite.quantization.weight_rounding import channel_scales, quantize_kernel_and_bias, round_kernel

pytestmark = pytest.mark.unit


@given(st.floats(-1e4, 1e4), st.floats(1e-3, 1e4), st.sampled_from(["int8", "int16"]))
def test_parameters_hold_zero_exactly_and_the_range_to_half_a_step(low, width, dtype):
    params, numbers = QuantParams.for_range(low, low + width, dtype), np.linspace(low, low + width, 50)
    assert params.round_trip(np.zeros(1)) == 0
    assert np.abs(params.round_trip(numbers) - numbers).max() <= 0.51 * params.scale


def test_only_what_is_rare_is_clipped():
    def kept_share(numbers):
        params = best_clipped_params(histogram_of(numbers.astype("float32")), 0, numbers.max())
        return params.scale * 255 / numbers.max()

    generator = np.random.default_rng(0)
    assert kept_share(generator.uniform(0, 3, 10**5)) == pytest.approx(1)
    assert kept_share(generator.exponential(3, 4 * 10**6)) < 0.95


def test_a_small_column_beside_a_large_one_does_not_survive():
    tensor = noise(200, 2) * np.float32([1, 0.01])
    params = QuantParams.for_range(tensor.min(), tensor.max())
    assert survives_rounding(tensor, params, by_slices=False) and not survives_rounding(tensor, params, by_slices=True)


def quantizable_in(samples, **request):
    observer = TensorObserver(TensorRequest(**request))
    for sample in samples:
        observer.observe(np.float32(sample))
    return [dtype for dtype, calibration in observer.calibrations().items() if calibration.is_quantizable]


@pytest.mark.parametrize("samples", [[[]], [[2, 2]], [[0, np.inf]], [[0, 1], [np.nan, 1]]])
def test_a_tensor_without_a_finite_range_is_not_quantizable(samples):
    assert quantizable_in(samples) == []


def test_an_output_beside_an_offset_needs_int16_to_keep_its_variation():
    samples = 290 + 0.2 * noise(6, 16)
    assert quantizable_in(samples) == ["int8", "int16"]
    assert quantizable_in(samples, must_keep_variation=True) == ["int16"]


def test_the_rounding_errors_of_a_window_cancel():
    kernel = np.random.default_rng(0).uniform(-127, 127, (5, 3, 3, 7))
    errors = round_kernel(kernel, np.ones(1)) - kernel
    assert np.abs(errors.sum((1, 2))).max() <= 0.5 and np.abs(errors).max() < 1
    assert round_kernel(np.reshape([0.4, 0.45, 0.3], (1, 1, 3, 1)), np.ones(1)).ravel().tolist() == [0, 1, 0]


def test_a_trained_scale_is_recovered():
    kernel = np.float32([[3, -50, 7], [1, 2, -9]]) * np.float32([[0.02], [0.3]])
    np.testing.assert_allclose(channel_scales(kernel, 0, may_be_trained=True), [[0.02], [0.3]], rtol=1e-6)
    np.testing.assert_allclose(channel_scales(kernel, 0, may_be_trained=False), [[1 / 127], [2.7 / 127]], rtol=1e-6)


def test_the_bias_cancels_the_mean_error_and_fits_beside_a_dead_channel():
    kernel, bias, means = noise(3, 40) * np.float32([[1], [1], [1e-20]]), np.float32([0, 1, 5]), np.full(40, 3.0)
    params = QuantParams(0.01, 0)
    levels, offsets = quantize_kernel_and_bias(
        kernel, bias, 0, input_params=params, output_params=params, input_means=means, may_be_trained=False
    )
    got = (levels.array * levels.scales) @ means + offsets.array * offsets.scales
    np.testing.assert_allclose(got, kernel @ means + bias, atol=5e-4)


def test_int4_packs_two_levels_into_a_byte_and_states_its_error():
    matrix = noise(3, 64)
    rounded = int4.round_to_nearest(matrix)
    value, error = int4.int4_constant(rounded), rounded.error
    halves = np.stack([value.array << 4, value.array], -1).view("int8") >> 4
    restored = halves.reshape(3, 2, 32) * value.block_scales.array[..., None].astype("float32")
    assert np.linalg.norm(restored.reshape(3, 64) - matrix) / np.linalg.norm(matrix) == pytest.approx(error, rel=1e-3)
    assert error < 0.12


@pytest.mark.parametrize("matrix", [noise(2, 40), noise(64), noise(2, 32) * 1e6, noise(2, 32) * np.nan])
def test_what_int4_cannot_hold(matrix):
    assert not int4.can_quantize(matrix)

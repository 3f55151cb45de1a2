import numpy as np
import pytest
import tensorflow as tf
import torch
import torch.nn.functional as F
from helpers.kernel_checks import (
    assert_same,
    channels_last,
    check,
    check_against,
    fewer_examples,
    lite_interpreter,
    noise,
    run_lite,
    traced,
)
from hypothesis import assume, given
from hypothesis import strategies as st

from transplant.layers.kernels.resize import RESIZE_MODES, resize, scaled_length

FACTORS = [0.3, 1 / 3, 0.5, 0.7, 1.0, 1.05, 1.5, 1.7, 2, 2.1, 3]


@st.composite
def resizes(draw, mode):
    rank = RESIZE_MODES[mode] or draw(st.integers(1, 3))
    lengths = draw(st.tuples(*[st.integers(1, 13)] * rank))
    options = {"mode": mode}
    if draw(st.booleans()):
        options["size"] = draw(st.tuples(*[st.integers(1, 20)] * rank))
    else:
        options["scale_factor"] = [draw(st.sampled_from([f for f in FACTORS if n * f >= 1])) for n in lengths]
        options["recompute_scale_factor"] = draw(st.sampled_from([None, None, True]))
    if mode == "lanczos":
        options["antialias"] = True
    elif RESIZE_MODES[mode]:
        options["align_corners"] = draw(st.booleans())
        options["antialias"] = rank == 2 and draw(st.booleans())
    return lengths, options


@pytest.mark.parametrize("mode", RESIZE_MODES)
@fewer_examples
@given(data=st.data())
def test_values_equal_interpolate(mode, data):
    lengths, options = data.draw(resizes(mode))
    x = noise(2, 3, *lengths)
    expected = F.interpolate(x, **options)
    # For an output one pixel wide, PyTorch's antialiasing disagrees with its own result on the transposed image.
    assume(not options.get("antialias") or expected.shape[-1] > 1)
    check(lambda x: resize(x, **options), [channels_last(x)], channels_last(expected))


@pytest.mark.parametrize(
    "options",
    [
        {"scale_factor": 2},
        {"size": (8, 17), "mode": "nearest-exact"},
        {"size": (5, 4), "mode": "area"},
        {"size": (1, 23), "mode": "bilinear"},
        {"size": (20, 1), "mode": "bilinear", "align_corners": True},
        {"scale_factor": 1.7, "mode": "bilinear"},
        {"scale_factor": 1.7, "mode": "bicubic"},
        {"size": (5, 4), "mode": "bicubic", "antialias": True},
    ],
    ids=str,
)
def test_gradients_equal_interpolate(options):
    check_against(lambda x: resize(x, **options), lambda x: F.interpolate(x, **options), noise(2, 3, 13, 10))


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.parametrize("rows", [None, 1, 129], ids=["1-D", "small 2-D", "large 2-D"])
def test_nearest_picks_the_same_pixels_where_rounding_decides(mode, rows):
    sizes = [(2, 41), (2, 47), (2, 55), (2, 61), (2, 83), (4, 94), (6, 111), (14, 46), (26, 22), (39, 33), (84, 20)]
    cases = [(n, {"size": [rows, out] if rows else out}) for n, out in sizes]
    cases += [(n, {"scale_factor": [1, f] if rows else f}) for n in (5, 9, 50) for f in (0.7, 1.1, 2.1, 20.5)]
    for n, options in cases:
        x = torch.arange(float(n)).expand([1, 1, rows, n] if rows else [1, 1, n]).repeat_interleave(2, 1)
        expected = channels_last(F.interpolate(x, mode=mode, **options))
        assert_same(resize(tf.constant(channels_last(x)), mode=mode, **options), expected, 0)


def test_float64_keeps_its_precision():
    options = {"size": (17, 7), "mode": "bilinear"}
    check_against(
        lambda x: resize(x, **options), lambda x: F.interpolate(x, **options), noise(2, 3, 13, 10).double(), 1e-12
    )


def test_area_on_an_axis_whose_products_outgrow_int32():
    x = noise(1, 1, 100_003)
    check(
        lambda x: resize(x, 60_001, mode="area"),
        [channels_last(x)],
        channels_last(F.interpolate(x, 60_001, mode="area")),
    )


def test_scaled_length_rounds_as_a_double_does_in_tflite_too():
    factors = [0.1, 0.29, 1 / 3, 0.35, 0.5, 0.57, 0.7, 1 / 49, 1.15, 1.5, 1.7, 2, 2.3, 4.35, 2**0.5, 0.001, -0.7]
    lengths = [*range(400), 700, 1000, 4900, 48_000, 16_777_217, 90_000_000, 100_000_100]

    def scale(n):
        return tf.stack([scaled_length(n[0], factor) for factor in factors])

    concrete = traced(scale, [np.int32([1])], dynamic=False)
    interpreter = lite_interpreter(concrete)
    for n in lengths:
        expected = np.int32([int(n * factor) for factor in factors])
        assert_same(concrete(tf.constant([n])), expected)
        assert_same(run_lite(interpreter, [np.int32([n])]), expected)

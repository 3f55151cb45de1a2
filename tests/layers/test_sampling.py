import itertools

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
    gradients,
    lite_interpreter,
    noise,
    run_lite,
    traced,
)
from hypothesis import given
from hypothesis import strategies as st
from torchvision import ops

from transplant.layers.kernels.patches import fold, pixel_shuffle, pixel_unshuffle, unfold
from transplant.layers.kernels.sampling import GRID_MODES, GRID_PADDING_MODES, grid_sample
from transplant.layers.kernels.sampling_vision import deform_conv2d, nms, roi_align

GRID_OPTIONS = list(itertools.product(GRID_MODES, GRID_PADDING_MODES, [False, True]))


@pytest.mark.parametrize(
    ("lengths", "options"),
    [
        *(((13, 10), options) for options in GRID_OPTIONS),
        ((1, 4), ("bilinear", "reflection", True)),
        ((5, 8, 7), ("bilinear", "zeros", False)),
        ((5, 8, 7), ("bilinear", "reflection", True)),
        ((5, 8, 7), ("nearest", "border", False)),
    ],
    ids=str,
)
def test_grid_sample(lengths, options):
    x = noise(2, 3, *lengths).requires_grad_()
    grid = (noise(2, *(5, 4, 3)[: len(lengths)], len(lengths), seed=2) * 1.5).requires_grad_()
    expected = F.grid_sample(x, grid, *options)
    arrays, weights = [channels_last(x), grid.detach().numpy()], noise(*expected.shape, seed=1)
    check(lambda x, grid: grid_sample(x, grid, *options), arrays, channels_last(expected))
    expected.backward(weights)
    found = gradients(lambda x, grid: grid_sample(x, grid, *options), arrays, channels_last(weights))
    assert_same(found, [channels_last(x.grad), grid.grad.numpy()], 1e-4)


@pytest.mark.parametrize("corners", [False, True])
@pytest.mark.parametrize("rank", [2, 3])
def test_nearest_sampling_half_way_between_pixels(corners, rank):
    for n, padding_mode in itertools.product([3, 4, 6, 7, 10, 11, 12, 26], GRID_PADDING_MODES):
        halves = torch.arange(-2 * n, 3 * n) + 0.5
        units = halves * 2 / (n - 1) - 1 if corners else (halves * 2 + 1) / n - 1
        x, grid = noise(1, 1, *[n] * rank), units.reshape(*[1] * rank, -1, 1).repeat_interleave(rank, -1)
        found = grid_sample(tf.constant(channels_last(x)), tf.constant(grid.numpy()), "nearest", padding_mode, corners)
        assert_same(found, channels_last(F.grid_sample(x, grid, "nearest", padding_mode, corners)), 0)


def pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


@fewer_examples
@given(pairs(1, 4), pairs(1, 2), pairs(0, 3), pairs(1, 3))
def test_unfold_and_fold(kernel_size, dilation, padding, stride):
    window, x = (kernel_size, dilation, padding, stride), noise(2, 3, 13, 10)
    patches = F.unfold(x, *window)
    check(lambda x: unfold(x, *window), [channels_last(x)], channels_last(patches), 0)
    patches = noise(*patches.shape)
    check_against(lambda x: fold(x, (13, 10), *window), lambda x: F.fold(x, (13, 10), *window), patches)


@pytest.mark.parametrize("factor", [1, 2, 3])
def test_pixel_shuffle_and_unshuffle(factor):
    check_against(lambda x: pixel_shuffle(x, factor), lambda x: F.pixel_shuffle(x, factor), noise(2, 72, 3, 5), 0)
    check_against(lambda x: pixel_unshuffle(x, factor), lambda x: F.pixel_unshuffle(x, factor), noise(2, 5, 6, 12), 0)


REGIONS = torch.tensor(
    [[0, 1.3, 2, 15, 23.5], [1, -6, -5, 4, 3], [1, 8, 9, 31, 40], [0, 5, 5, 5.2, 5], [1, 9, 8, 2, 3]]
)


@pytest.mark.parametrize(("ratio", "aligned"), [(-1, False), (-1, True), (2, False), (1, True), (3, True)])
def test_roi_align(ratio, aligned):
    options = ((3, 2), 0.5, ratio, aligned)
    check_against(
        lambda x: roi_align(x, tf.constant(REGIONS.numpy()), *options),
        lambda x: ops.roi_align(x, REGIONS, *options),
        noise(2, 3, 13, 10),
    )


@pytest.mark.parametrize("ratio", [-1, 2])
def test_roi_align_takes_any_number_of_regions_in_tflite(ratio):
    x = noise(2, 3, 13, 10)
    concrete = traced(lambda x, rois: roi_align(x, rois, 3, 0.5, ratio), [channels_last(x), REGIONS.numpy()], True)
    interpreter = lite_interpreter(concrete)
    for count in (5, 0, 1):
        arrays = [channels_last(x), REGIONS[:count].numpy()]
        expected = channels_last(ops.roi_align(x, REGIONS[:count], 3, 0.5, ratio))
        assert_same(concrete(*map(tf.constant, arrays)), expected)
        assert_same(run_lite(interpreter, arrays), expected)


@pytest.mark.parametrize(("groups", "fields", "masked"), [(1, 1, False), (2, 3, True)])
def test_deform_conv2d(groups, fields, masked):
    window = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2)}
    x, offset, mask = noise(2, 6, 13, 10), noise(2, 12 * fields, 7, 12, seed=1) * 2, noise(2, 6 * fields, 7, 12, seed=2)
    weight, bias = noise(4, 6 // groups, 3, 2, seed=3), noise(4, seed=4)
    images = [tensor.requires_grad_() for tensor in [x, offset, mask][: 2 + masked]]
    expected = ops.deform_conv2d(x, offset, weight, bias, **window, mask=mask if masked else None)

    def convolve(x, offset, mask=None):
        kernel = tf.constant(weight.permute(2, 3, 1, 0).numpy())
        return deform_conv2d(x, offset, kernel, tf.constant(bias.numpy()), **window, mask=mask)

    arrays, weights = list(map(channels_last, images)), noise(*expected.shape, seed=5)
    check(convolve, arrays, channels_last(expected))
    assert_same(run_lite(lite_interpreter(traced(convolve, arrays, True)), arrays), channels_last(expected))
    expected.backward(weights)
    assert_same(gradients(convolve, arrays, channels_last(weights)), [channels_last(image.grad) for image in images])


@pytest.mark.parametrize("threshold", [0.0, 0.2, 0.5])
def test_nms_with_equal_scores_exact_overlaps_and_reversed_boxes(threshold):
    corners = (noise(200, 2) * 2).round()
    boxes = torch.cat([corners, corners + (noise(200, 2, seed=1) + 2).round()], 1)
    scores = (noise(200, seed=2) * 3).round()
    scores[7] = -np.inf
    specs = [tf.TensorSpec([None, 4], name="x0"), tf.TensorSpec([None], name="x1")]
    concrete = tf.function(lambda *inputs: [nms(*inputs, threshold)], autograph=False).get_concrete_function(*specs)
    interpreter = lite_interpreter(concrete)
    for count in (200, 0, 1, 8):
        arrays = [boxes[:count].numpy(), scores[:count].numpy()]
        expected = ops.nms(boxes[:count], scores[:count], threshold).numpy()
        assert_same(concrete(*map(tf.constant, arrays)), expected)
        assert_same(run_lite(interpreter, arrays), expected)

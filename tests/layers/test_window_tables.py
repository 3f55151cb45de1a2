"""The arithmetic behind the pooling, resizing and padding kernels, compared with PyTorch or with plain Python."""

import math

import pytest
import tensorflow as tf
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st

from transplant.layers.kernels.padding import padded_sources
from transplant.layers.kernels.pooling import SlidingWindow
from transplant.layers.kernels.pooling_adaptive import adaptive_windows
from transplant.layers.kernels.resize import scaled_length
from transplant.layers.kernels.sorting import scan_by_doubling
from transplant.layers.kernels.spatial import lengths_per_axis

pytestmark = pytest.mark.unit

SMALL = st.integers(1, 4)


@given(st.integers(1, 20), SMALL, SMALL, st.integers(0, 2), SMALL, st.booleans())
def test_the_number_of_windows_is_pytorchs(n, size, stride, padding, dilation, ceil_mode):
    window = SlidingWindow(n, size, stride, padding, dilation, ceil_mode)
    assume(padding <= size // 2 and window.span <= n)
    assert window.out == F.max_pool1d(torch.zeros(1, n), size, stride, padding, dilation, ceil_mode).shape[1]


@pytest.mark.parametrize(("n", "out"), [(10, 3), (3, 7), (2**24 + 3, 299)])
def test_adaptive_windows(n, out):
    windows = adaptive_windows(n, out)
    assert windows.first.numpy().tolist() == [i * n // out for i in range(out)]
    assert (windows.first + windows.count).numpy().tolist() == [-(-(i + 1) * n // out) for i in range(out)]


@pytest.mark.parametrize(("n", "factor"), [(10, 0.7), (100, 0.29), (100, 0.57), (49, 1 / 49), (7, 1.5), (9, math.pi)])
def test_a_dynamic_length_is_scaled_as_python_does(n, factor):
    assert int(scaled_length(tf.constant(n), factor)) == int(n * factor)


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
@pytest.mark.parametrize("amounts", [(2, 3), (-1, 2)])
def test_padded_positions_are_pytorchs(mode, amounts):
    expected = F.pad(torch.arange(5.0)[None], amounts, mode)[0]
    assert padded_sources(5, *amounts, mode).numpy().tolist() == expected.tolist()


def test_a_scan_by_doubling_is_a_running_sum():
    (sums,) = scan_by_doubling(lambda earlier, later: [earlier[0] + later[0]], [tf.constant([1, 2, 3, 4, 5])], 0)
    assert sums.numpy().tolist() == [1, 3, 6, 10, 15]


@pytest.mark.parametrize("value", [0, 1.5, [1, 2, 3]])
def test_bad_lengths_are_named(value):
    assert lengths_per_axis("stride", 2, 2) == [2, 2]
    with pytest.raises(ValueError, match="`stride` must"):
        lengths_per_axis("stride", value, 2)

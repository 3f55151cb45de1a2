import pytest
import tensorflow as tf
import torch
import torch.nn.functional as F
from helpers.kernel_checks import channels_last, check, check_against, fewer_examples, noise
from hypothesis import given
from hypothesis import strategies as st

from transplant.layers.kernels.padding import PAD_MODES, pad
from transplant.layers.kernels.table import dim


def torch_order(pairs):
    return [amount for pair in reversed(pairs) for amount in pair]


@pytest.mark.parametrize("mode", PAD_MODES)
@fewer_examples
@given(pairs=st.lists(st.tuples(st.integers(-2, 3), st.integers(-2, 3)), min_size=1, max_size=3))
def test_every_mode_pads_and_crops(mode, pairs):
    x, value = noise(2, 3, *[7, 9, 8][: len(pairs)]), 0.5 if mode == "constant" else 0
    expected = channels_last(F.pad(x, torch_order(pairs), mode, value))
    check(lambda x: pad(x, [(0, 0), *pairs, (0, 0)], mode, value), [channels_last(x)], expected, 0)


@pytest.mark.parametrize("mode", PAD_MODES)
def test_dynamic_amounts_and_gradients(mode):
    check_against(
        lambda x: pad(x, [[0, 0], [1, -dim(x, 1) % 4], [dim(x, 2) - 11, 2], [0, 0]], mode),
        lambda x: F.pad(x, [x.shape[3] - 11, 2, 1, -x.shape[2] % 4], mode),
        noise(2, 3, 13, 10),
    )


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.float16, torch.float64, torch.complex64])
def test_any_dtype_and_rank(dtype):
    x, pairs = (noise(2, 3, 2, 3, 4, 5).abs() * 3).round().to(dtype), [(1, 0), (0, 0), (0, 2), (-1, 1), (0, -1), (2, 1)]
    check(lambda x: pad(x, pairs, value=1.0), [x.numpy()], F.pad(x, torch_order(pairs), value=1.0).numpy(), 0)


def test_a_reflection_longer_than_the_axis_is_refused():
    with pytest.raises(ValueError, match="too short"):
        pad(tf.ones([1, 3]), [[0, 0], [3, 0]], "reflect")

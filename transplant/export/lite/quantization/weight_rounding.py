"""Rounds the kernel of a convolution or dense layer to int8, with one scale for each output channel.

`weight_only.py` uses this for dynamic quantization. `integer_graph.py` uses it for integer files, whose biases are
rounded too. All kernels are in TFLite's layouts, in which the last axis runs over the input's channels.
"""

import numpy as np

from transplant.export.ir.graph import OpValue, constant
from transplant.export.lite.quantization.params import QuantParams

# The builtins whose constant kernel lies at input 1, and whose data lies at input 0.
CONVOLUTIONS_AND_DENSE = ("CONV_2D", "FULLY_CONNECTED", "DEPTHWISE_CONV_2D")
WEIGHTED_BUILTINS = (*CONVOLUTIONS_AND_DENSE, "TRANSPOSE_CONV")  # TRANSPOSE_CONV has its data at input 2
_SCREENED_WEIGHTS = 64  # of each channel; a candidate for the trained scale is tried on these before all the others


def channel_scales(kernel: np.ndarray, axis: int, may_be_trained: bool) -> np.ndarray:
    """Return the int8 scale of each channel along `axis`, in a shape that broadcasts against the kernel.

    The usual scale maps the channel's largest magnitude to 127. With `may_be_trained`, the weights may already be
    multiples of a scale that quantization-aware training has set. That scale is recovered, so they are kept exactly.
    """
    channels = np.moveaxis(kernel, axis, 0).reshape(kernel.shape[axis], -1)
    largest = np.abs(channels).max(1, keepdims=True).astype("float64")
    scales = largest / 127
    if may_be_trained:
        # The largest magnitude lies on some level from 1 to 128. The lowest level that fits is tried last, and wins.
        for top_level in range(128, 0, -1):
            candidates = np.maximum(largest, 1e-30) / top_level
            for channel in np.flatnonzero(_are_integers(channels[:, :_SCREENED_WEIGHTS] / candidates)):
                levels = channels[channel] / candidates[channel]
                if _are_integers(levels) and levels.max() < 127.5:
                    scales[channel] = candidates[channel]
    return np.asarray(scales.reshape([-1 if other == axis else 1 for other in range(kernel.ndim)]))


def _are_integers(levels: np.ndarray) -> np.ndarray:
    """Return, for each row, whether all its numbers are integers up to a rounding error."""
    return np.asarray((np.abs(levels - np.rint(levels)) < 1e-3).all(-1))


def round_kernel(kernel: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Return `kernel / scales` as int8 levels from -127 to 127.

    Neighbouring pixels are alike, so a convolution's error depends mostly on the sum of the errors in one window.
    Where rounding each tap to its nearest level makes that sum large, the taps that were closest to their other
    neighbour are rounded to that one. For example, [0.4, 0.45, 0.3] becomes [0, 1, 0] and not [0, 0, 0].

    A trained weight on the level -128 becomes -127. TFLite's specification forbids -128, and its kernels rely on that.
    """
    exact = np.clip(kernel / scales, -127, 127).reshape(len(kernel), -1, kernel.shape[-1])  # axis 1 runs over the taps
    levels = np.rint(exact)
    if kernel.ndim > 3 and exact.shape[1] > 1:
        excess = np.rint((levels - exact).sum(1, keepdims=True))  # by how many levels each window's sum is too high
        ranks = ((exact - levels) * np.sign(excess)).argsort(1).argsort(1)  # 0 for the tap that is cheapest to move
        levels = np.clip(levels - np.sign(excess) * (ranks < np.abs(excess)), -127, 127)
    return np.asarray(levels.astype("int8").reshape(kernel.shape))


def quantize_kernel_and_bias(
    kernel: np.ndarray,
    bias: np.ndarray,
    axis: int,
    *,
    input_params: QuantParams,
    output_params: QuantParams,
    input_means: np.ndarray | None,
    may_be_trained: bool,
) -> tuple[OpValue, OpValue]:
    """Return the int8 kernel and the integer bias of a layer whose input and output are quantized too.

    The layer adds the bias to its sum of integer products, so the bias has the scale `input scale * kernel scale`. It
    is int32 beside int8 inputs, and int64 beside int16 inputs.

    Args:
        kernel: The float weights.
        bias: One float for each output channel.
        axis: The kernel's axis of output channels: 3 for a depthwise convolution, and otherwise 0.
        input_params: The parameters of the layer's input.
        output_params: The parameters of the layer's output.
        input_means: The mean of each input channel. If given, the bias cancels the mean error of the rounded kernel.
        may_be_trained: As in `channel_scales`.
    """
    preferred = channel_scales(kernel, axis, may_be_trained)
    # A channel that is all but dead gets a coarser scale, at which its bias fits and which the runtime can rescale.
    finest = np.maximum(np.abs(bias) / 2**30, output_params.scale / 2**30) / input_params.scale
    scales = np.maximum(preferred.ravel(), finest).astype("float32")
    kernel_scales = scales.reshape(preferred.shape)
    integer_kernel = constant(round_kernel(kernel, kernel_scales))
    integer_kernel.scales = kernel_scales
    if input_means is not None:
        bias = bias - _mean_output_error(integer_kernel.array * kernel_scales - kernel, input_means, axis)
    bias_dtype = "int32" if input_params.dtype == "int8" else "int64"
    integer_bias = constant(np.rint(bias / (scales * input_params.scale)), bias_dtype)
    integer_bias.scales = scales * np.float32(input_params.scale)
    return integer_kernel, integer_bias


def _mean_output_error(kernel_errors: np.ndarray, input_means: np.ndarray, axis: int) -> np.ndarray:
    """Return what a kernel's rounding errors add to each output channel on average: the errors applied to the means."""
    errors = kernel_errors.sum(tuple(range(1, kernel_errors.ndim - 1)))  # summed over the window
    if axis != 0:  # depthwise: each input channel feeds its own consecutive output channels
        return np.asarray(errors[0] * np.repeat(input_means, errors.size // input_means.size))
    group_width = errors.shape[1]
    group_means = input_means.reshape(-1, group_width, 1)
    return np.asarray(errors.reshape(len(group_means), -1, group_width) @ group_means).ravel()

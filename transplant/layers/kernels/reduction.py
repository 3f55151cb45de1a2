"""Kernels that reduce or normalize along axes: softmax and its relatives, argmax, and standardization."""

import math
from collections.abc import Sequence

import tensorflow as tf

from transplant.layers.kernels.accumulation import reduce_mean, reduce_sum
from transplant.layers.kernels.table import KERNELS, AxisLength, Tensor, dim, kernel

# This names the maximum that a softmax subtracts. Export may let it skip a NaN, because the sum after it does not.
SOFTMAX_SHIFT = "softmax_shift"

KERNELS.update(
    einsum=tf.einsum,
    matmul=tf.matmul,
    reduce_all=tf.reduce_all,
    reduce_any=tf.reduce_any,
    reduce_max=tf.reduce_max,
    reduce_min=tf.reduce_min,
    reduce_prod=tf.reduce_prod,
)


@kernel
def count_along(x: Tensor, axes: Sequence[int]) -> AxisLength:
    """Return the number of elements that a reduction over these axes combines."""
    return math.prod(dim(x, axis) for axis in axes)


@kernel
def softmax(x: Tensor, axis: int) -> Tensor:
    """Compute the softmax along a non-negative axis, without the transposes that TensorFlow's own would add."""
    if axis == len(x.shape) - 1 and len(x.shape) <= 5:  # oneDNN's kernel takes no more axes.
        return tf.nn.softmax(x)
    powers = tf.exp(x - tf.stop_gradient(tf.reduce_max(x, axis, keepdims=True, name=SOFTMAX_SHIFT)))
    return powers / reduce_sum(powers, axis, keepdims=True)


@kernel
def log_softmax(x: Tensor, axis: int) -> Tensor:
    """Compute the logarithm of the softmax along a non-negative axis."""
    if axis == len(x.shape) - 1:
        return tf.nn.log_softmax(x)
    shifted = x - tf.stop_gradient(tf.reduce_max(x, axis, keepdims=True, name=SOFTMAX_SHIFT))
    return shifted - tf.math.log(reduce_sum(tf.exp(shifted), axis, keepdims=True))


@kernel
def log_sum_exp(x: Tensor, axes: Sequence[int], keepdims: bool) -> Tensor:
    """Compute `log(sum(exp(x)))` without overflow. An infinite maximum is not subtracted, which would give NaN."""
    peak = tf.stop_gradient(tf.reduce_max(x, axes, keepdims=True, name=SOFTMAX_SHIFT))
    peak = tf.where(tf.abs(peak) < math.inf, peak, tf.zeros_like(peak))
    total = tf.math.log(reduce_sum(tf.exp(x - peak), axes, keepdims=True)) + peak
    return total if keepdims else tf.squeeze(total, axes)


@kernel
def first_largest(x: Tensor, axis: int) -> Tensor:
    """Return the index of the first maximum. TensorFlow's argmax does not promise which of several it gives."""
    x = tf.cast(x, tf.int32) if x.dtype == tf.bool else x
    positions = tf.reshape(tf.range(dim(x, axis)), [-1] + [1] * (len(x.shape) - 1 - axis))
    wins = tf.equal(x, tf.reduce_max(x, axis, keepdims=True))
    if x.dtype.is_floating:  # A NaN beats every number.
        is_nan = tf.not_equal(x, x)
        wins = is_nan | (wins & ~tf.reduce_any(is_nan, axis, keepdims=True))
    return tf.cast(tf.reduce_min(tf.where(wins, positions, dim(x, axis)), axis), tf.int64)


@kernel
def standardize(x: Tensor, axes: Sequence[int], eps: float) -> Tensor:
    """Normalize to zero mean and unit variance over the axes, computing in at least single precision."""
    wide = tf.cast(x, tf.float32) if x.dtype.size < 4 else x
    centred = wide - reduce_mean(wide, axes, keepdims=True)
    return tf.cast(centred * tf.math.rsqrt(reduce_mean(tf.square(centred), axes, keepdims=True) + eps), x.dtype)

"""Keeps scans (running sums and running products) as accurate in TFLite's float32 as they are in PyTorch.

PyTorch and the Keras layers accumulate a scan in float64, which TFLite lacks. The first pass removes the float64 casts,
and one of the other two restores the accuracy. `passes/long_sums.py` does the same for reductions. A node that these
rules have made carries the attribute `is_stage`, so that it is not rewritten again.
"""

import math

import tensorflow as tf

from transplant.export.ir.graph import OpNode
from transplant.export.ir.passes import Pass, Replacement
from transplant.export.ir.tracing import call_op, tensor_of, trace, value_of
from transplant.export.passes.long_sums import BLOCK_LENGTH, block_lengths, remove_float64_accumulator

FLOAT32_SCANS = Pass(
    "float32-scans", "Cast(Cumsum(Cast(x, float64)), float32) -> Cumsum(x), where a kernel made the casts"
)
EXACT_SCANS = Pass("exact-scans", "Cumsum(x) -> Cumsum(x in int64 steps) * step + Cumsum(what the steps leave over)")
SCANS_IN_BLOCKS = Pass("scans-in-blocks", "Cumsum(x) -> Cumsum(each block) + Cumsum(the totals of earlier blocks)")
MAX_PLAIN_SCAN = 64  # A scan of up to this many numbers is accurate enough in float32.
FIXED_POINT_BITS = 32  # The largest number gets this many bits, which leaves room in int64 for the sum of any tensor.


@FLOAT32_SCANS.on("Cast")
def scan_in_float32(node: OpNode) -> Replacement:
    """Removes the float64 casts that a Keras layer put around a scan or a long einsum.

    Example:
        Cast(Cumsum(Cast(x, float64)), float32)  ->  Cumsum(x)
    """
    return remove_float64_accumulator(node, "Cumsum", "Cumprod", "Einsum")


def _axis_longer_than(node: OpNode, limit: int) -> int | None:
    """Returns the axis of a float32 scan if it is dynamic or longer than `limit`. Otherwise, or for a stage, None."""
    x, axis_input = node.inputs
    if x.dtype != "float32" or not x.rank or not axis_input.is_constant or "is_stage" in node.attrs:
        return None
    axis = int(axis_input.array) % x.rank
    return axis if x.shape[axis] is None or x.shape[axis] > limit else None


def _scan_stage(node: OpNode, x: tf.Tensor, axis: int) -> tf.Tensor:
    """Emits the node's scan on another tensor, marked as a stage so that no rule rewrites it again."""
    result = value_of(call_op(node.op, [x, tf.constant(axis)], node.attrs)[0])
    return tensor_of(result.node.output_with(is_stage=True))


def _finite_or_zero(x: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.abs(x) < math.inf, x, 0.0)


def _shift_by_one(x: tf.Tensor, axis: int, first: float) -> tf.Tensor:
    """Shifts `x` by one position along the axis: each number is replaced by its predecessor, the first by `first`."""
    longer = tf.pad(x, [[int(other == axis), 0] for other in range(x.shape.rank)], constant_values=first)
    return longer[(*[slice(None)] * axis, slice(None, -1))]


@EXACT_SCANS.on("Cumsum")
def cumsum_in_fixed_point(node: OpNode) -> Replacement:
    """Computes a long running sum in int64 fixed point, where additions are exact.

    A phase that is accumulated and then goes through a sine needs all of float32's digits. The step of the fixed point
    is a power of two, about 2**-32 of the largest finite number. Only the bits below it, and infinities and NaN, add as
    floats.

    Example:
        Cumsum(x)  ->  Cumsum(n) * step + Cumsum(x - n * step), with n = Cast(x / step, int64)
    """
    axis = _axis_longer_than(node, MAX_PLAIN_SCAN)
    if axis is None:
        return None

    def running_sum(x: tf.Tensor) -> tf.Tensor:
        finite = _finite_or_zero(x)
        largest = tf.maximum(tf.reduce_max(tf.abs(finite), axis, keepdims=True), 2.0**-90)
        step = tf.pow(2.0, tf.math.ceil(tf.math.log(largest) / math.log(2)) - FIXED_POINT_BITS)
        counts = tf.cast(finite / step, tf.int64)
        remainders = x - tf.cast(counts, tf.float32) * step
        return tf.cast(_scan_stage(node, counts, axis), tf.float32) * step + _scan_stage(node, remainders, axis)

    return trace(running_sum, node.inputs[0])


def _split_mantissa(x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Splits `x` into a high and a low part of 12 bits each (Veltkamp's split). Their products are exact in float32."""
    spread = x * 4097.0
    high = spread - (spread - x)
    return high, x - high


@EXACT_SCANS.on("Cumprod")
def compensate_cumprod(node: OpNode) -> Replacement:
    """Corrects a long running product for its rounding errors.

    Dekker's exact product tells how far each result is from its predecessor times x. To first order, the relative
    errors of all earlier steps add up, so their running sum is the correction.

    Example:
        Cumprod(x)  ->  p * (1 + Cumsum(the relative error of each step)), with p = Cumprod(x)
    """
    axis = _axis_longer_than(node, MAX_PLAIN_SCAN)
    if axis is None or node.attrs["exclusive"] or node.attrs["reverse"]:
        return None

    def corrected(x: tf.Tensor) -> tf.Tensor:
        products = _scan_stage(node, x, axis)
        high, low = _split_mantissa(_shift_by_one(products, axis, 1.0))
        x_high, x_low = _split_mantissa(x)
        errors = ((high * x_high - products) + high * x_low + low * x_high + low * x_low) / products
        # A larger error comes from an overflow or an underflow in these steps.
        drift = value_of(tf.cumsum(tf.where(tf.abs(errors) < 1e-3, errors, 0.0), axis))
        return products * (1 + tensor_of(drift.node.output_with(is_stage=True)))

    return trace(corrected, node.inputs[0])


@SCANS_IN_BLOCKS.on("Cumsum")
def cumsum_in_blocks(node: OpNode) -> Replacement:
    """Computes a long running sum within short blocks, and adds the total of all earlier blocks to each.

    This is for the GPU and TFLite Micro, which have no int64 for a fixed point. The shape must be static.

    Example:
        Cumsum(x[1000])  ->  Cumsum(x[20, 50], 1) + (the running sum of the blocks' totals, shifted by one)
    """
    axis = _axis_longer_than(node, BLOCK_LENGTH)
    if axis is None or not node.output.is_static or node.attrs["exclusive"] or node.attrs["reverse"]:
        return None
    shape = node.output.shape
    before = math.prod(shape[:axis])
    length = shape[axis]
    after = math.prod(shape[axis + 1 :])
    block = block_lengths(length, MAX_PLAIN_SCAN)[0]
    count = -(-length // block)

    def running_sum(x: tf.Tensor) -> tf.Tensor:
        padded = tf.pad(tf.reshape(x, [before, length, after]), [[0, 0], [0, count * block - length], [0, 0]])
        within = tf.cumsum(tf.reshape(padded, [before, count, block, after]), 2)
        earlier = _shift_by_one(tf.cumsum(within[:, :, -1:], 1), 1, 0.0)
        return tf.reshape(tf.reshape(within + earlier, [before, -1, after])[:, :length], shape)

    return trace(running_sum, node.inputs[0])

"""Running sums and running products, as accurate in TFLite's float32 as they are in PyTorch."""

import math

import tensorflow as tf

from transplant.export.ir.graph import OpNode
from transplant.export.ir.passes import Pass, Replacement
from transplant.export.ir.tracing import call_op, tensor_of, trace, value_of
from transplant.export.passes.long_sums import BLOCK, block_lengths, without_accumulator

NARROW_SCANS = Pass(
    "narrow-scans", "Cast(Cumsum(Cast(x, float64)), float32) -> Cumsum(x), where a kernel made the casts"
)
EXACT_SCANS = Pass("exact-scans", "Cumsum(x) -> Cumsum(x in int64 steps) * step + Cumsum(what the steps leave over)")
SCANS_IN_BLOCKS = Pass("scans-in-blocks", "Cumsum(x) -> Cumsum(each block) + Cumsum(the totals of earlier blocks)")
MAX_PLAIN_SCAN = 64
FIXED_POINT_BITS = 32  # of the largest number, which leaves room in int64 for the sum of any tensor


@NARROW_SCANS.on("Cast")
def scan_in_float32(node: OpNode) -> Replacement:
    return without_accumulator(node, "Cumsum", "Cumprod", "Einsum")


def _axis_longer_than(node: OpNode, limit: int) -> int | None:
    x, axis = node.inputs
    if x.dtype != "float32" or not x.rank or not axis.is_constant or "is_stage" in node.attrs:
        return None
    along = int(axis.array) % x.rank
    return along if x.shape[along] is None or x.shape[along] > limit else None


def _plain(node: OpNode, x: tf.Tensor, axis: int) -> tf.Tensor:
    """The node's own scan of another tensor, which no rule here rewrites again."""
    result = value_of(call_op(node.op, [x, tf.constant(axis)], node.attrs)[0])
    return tensor_of(result.node.but(is_stage=True))


def _finite_or_zero(x: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.abs(x) < math.inf, x, 0.0)


def _shifted(x: tf.Tensor, axis: int, first: float) -> tf.Tensor:
    """Each number's predecessor along the axis."""
    longer = tf.pad(x, [[int(other == axis), 0] for other in range(x.shape.rank)], constant_values=first)
    return longer[(*[slice(None)] * axis, slice(None, -1))]


@EXACT_SCANS.on("Cumsum")
def running_sum_in_fixed_point(node: OpNode) -> Replacement:
    """Integers add exactly. Only the bits below 2**-32 of the largest number, and infinities and NaN, add as floats.

    A phase that is accumulated and then goes through a sine needs all of float32's digits.
    """
    if (axis := _axis_longer_than(node, MAX_PLAIN_SCAN)) is None:
        return None

    def summed(x: tf.Tensor) -> tf.Tensor:
        finite = _finite_or_zero(x)
        largest = tf.maximum(tf.reduce_max(tf.abs(finite), axis, keepdims=True), 2.0**-90)
        step = tf.pow(2.0, tf.math.ceil(tf.math.log(largest) / math.log(2)) - FIXED_POINT_BITS)
        counts = tf.cast(finite / step, tf.int64)
        left_over = x - tf.cast(counts, tf.float32) * step
        return tf.cast(_plain(node, counts, axis), tf.float32) * step + _plain(node, left_over, axis)

    return trace(summed, node.inputs[0])


def _halves(x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Veltkamp's split into two numbers of 12 bits, whose products are exact in float32."""
    spread = x * 4097.0
    high = spread - (spread - x)
    return high, x - high


@EXACT_SCANS.on("Cumprod")
def running_product_with_its_errors(node: OpNode) -> Replacement:
    """Dekker's exact product gives how far each result is from its predecessor times x. These errors add up."""
    if (axis := _axis_longer_than(node, MAX_PLAIN_SCAN)) is None or node.attrs["exclusive"] or node.attrs["reverse"]:
        return None

    def corrected(x: tf.Tensor) -> tf.Tensor:
        products = _plain(node, x, axis)
        (high, low), (x_high, x_low) = _halves(_shifted(products, axis, 1.0)), _halves(x)
        errors = ((high * x_high - products) + high * x_low + low * x_high + low * x_low) / products
        # A larger error comes from an overflow or an underflow in these steps.
        drift = value_of(tf.cumsum(tf.where(tf.abs(errors) < 1e-3, errors, 0.0), axis))
        return products * (1 + tensor_of(drift.node.but(is_stage=True)))

    return trace(corrected, node.inputs[0])


@SCANS_IN_BLOCKS.on("Cumsum")
def running_sum_in_blocks(node: OpNode) -> Replacement:
    """For the targets that have no int64. Their sizes are fixed."""
    axis = _axis_longer_than(node, BLOCK)
    if axis is None or not node.output.is_static or node.attrs["exclusive"] or node.attrs["reverse"]:
        return None
    shape = node.output.shape
    before, length, after = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    block = block_lengths(length, MAX_PLAIN_SCAN)[0]
    count = -(-length // block)

    def summed(x: tf.Tensor) -> tf.Tensor:
        padded = tf.pad(tf.reshape(x, [before, length, after]), [[0, 0], [0, count * block - length], [0, 0]])
        within = tf.cumsum(tf.reshape(padded, [before, count, block, after]), 2)
        earlier = _shifted(tf.cumsum(within[:, :, -1:], 1), 1, 0.0)
        return tf.reshape(tf.reshape(within + earlier, [before, -1, after])[:, :length], shape)

    return trace(summed, node.inputs[0])

"""Long float32 sums, in stages that each add few numbers.

TensorFlow and TFLite add numbers one after the other, so the error grows with their count: to 1e-2 for the mean of a
1080p image. The Keras layers avoid that with float64, which a deployed file may not have. Here a sum runs over one
axis at a time, and a long axis is cut into blocks.
"""

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from transplant.export.ir.graph import OpNode, OpValue, constant
from transplant.export.ir.passes import Pass, Replacement
from transplant.export.ir.replay import normalize
from transplant.export.ir.tracing import call_op, tensor_of, trace, value_of
from transplant.layers.kernels.accumulation import ACCUMULATOR, MAX_PLAIN_SUM
from transplant.layers.kernels.spatial import all_static, reshaped
from transplant.layers.kernels.table import Length, dim, dims

NARROW_SUMS = Pass("narrow-sums", "Cast(Sum(Cast(x, float64)), float32) -> Sum(x), where a kernel made the casts")
LONG_PRODUCTS = Pass("long-products", "MatMul(x[8, 60000], y) -> Sum(MatMul(x[60, 8, 1000], y in blocks), 0)")
MAX_LAST_AXES = 2**13  # XNNPACK adds along the last axes in many lanes at once, so these may be longer
BLOCK = 256
CENTRING_BLOCK = 64  # a norm divides the error of its mean by the deviation, which may be small


def without_accumulator(cast: OpNode, *ops: str) -> Replacement:
    """One of these operators in float32, where `layers/kernels/accumulation.py` ran it in float64."""
    wide = cast.inputs[0]
    if wide.op not in ops or not any(map(_is_widened, wide.node.inputs)):
        return None
    attrs = {name: tf.float32 if value is tf.float64 else value for name, value in wide.node.attrs.items()}
    return cast.becomes(wide.node.op, list(map(_narrowed, wide.node.inputs)), **attrs | {"T": tf.float32})


def _is_widened(x: OpValue) -> bool:
    return x.op == "Cast" and x.node.attrs.get("role") == ACCUMULATOR


def _narrowed(x: OpValue) -> OpValue:
    if _is_widened(x):
        return x.node.inputs[0]
    return trace(tf.cast, x, tf.float32) if x.dtype == "float64" else x


@NARROW_SUMS.on("Cast")
def sum_in_float32(node: OpNode) -> Replacement:
    return without_accumulator(node, "Sum", "Mean", "MatMul", "BatchMatMulV2")


def _is_long(x: OpValue, axes: Sequence[int], max_last_axes: float) -> bool:
    if x.dtype != "float32" or not x.rank or 0 in x.shape:
        return False
    lengths = [x.shape[axis] for axis in axes]
    count = math.inf if None in lengths else math.prod(lengths)
    are_last = all(size == 1 or axis in axes for axis, size in enumerate(x.shape) if axis > min(axes, default=0))
    return count > (max_last_axes if are_last else MAX_PLAIN_SUM)


def _long_axes(node: OpNode, max_last_axes: float) -> list[int] | None:
    """The axes of a Sum or a Mean, if it is long and is not itself a stage."""
    x, given = node.inputs
    if not given.is_constant or not x.rank or "is_stage" in node.attrs:
        return None
    axes = sorted(set(np.ravel(given.array % x.rank).tolist()))
    return axes if _is_long(x, axes, max_last_axes) else None


def _stage(op: str, x: tf.Tensor, axes: Sequence[int], keep_dims: bool = True) -> tf.Tensor:
    result = value_of(call_op(op, [x, tf.constant(axes, tf.int32)], {"keep_dims": keep_dims})[0])
    return tensor_of(result.node.but(is_stage=True) if result.node else result)


def block_lengths(length: int, block: int) -> list[int]:
    """Factors of at most `block`, whose product is the length if that has such divisors, and else a little more."""
    if length <= block:
        return [length]
    first = next((size for size in range(block, block // 16, -1) if length % size == 0), block)
    return [first, *block_lengths(-(-length // first), block)]


def _dynamic_block_lengths(length: tf.Tensor, block: int) -> list[Length]:
    """Three positive factors, whose product is a little more than the length."""
    blocks = length // block + 1
    outer = blocks // block + 1
    middle = (blocks - 1) // outer + 1
    return [length // (outer * middle) + 1, middle, outer]


def _in_blocks(op: str, x: tf.Tensor, axis: int, block: int) -> tf.Tensor:
    """Reduces one axis, which is padded with zeros to a whole number of blocks, and then block by block."""
    sizes = dims(x)
    before, length, after = math.prod(sizes[:axis]), sizes[axis], math.prod(sizes[axis + 1 :])
    factors = block_lengths(length, block) if all_static(length) else _dynamic_block_lengths(length, block)
    padded = math.prod(factors)
    is_padded = not all_static(length) or padded != length
    y = tf.pad(reshaped(x, [before, length, after]), [[0, 0], [0, padded - length], [0, 0]]) if is_padded else x
    for done, factor in enumerate(factors, 1):
        y = _stage(op, reshaped(y, [before, math.prod(factors[done:]), factor, after]), [2])
    y = reshaped(y, [*sizes[:axis], 1, *sizes[axis + 1 :]])
    return y * (tf.cast(padded, tf.float32) / tf.cast(length, tf.float32)) if is_padded and op == "Mean" else y


def _in_stages(node: OpNode, axes: Sequence[int], block: int) -> OpValue:
    shape = node.inputs[0].shape
    dynamic = [axis for axis in axes if shape[axis] is None]
    # The sides of a channels-last image are each short enough, and XNNPACK would not take their dynamic blocks.
    is_image = len(dynamic) > 1 and dynamic[0] > 0 and shape[-1] is not None
    longest_first = sorted(axes, key=lambda axis: -(shape[axis] or 0))
    # The first stage reads the whole tensor, so it should be one that needs no padded copy.
    order = [axis for axis in (axes if is_image else longest_first) if shape[axis] != 1]

    def staged(x: tf.Tensor) -> tf.Tensor:
        for axis in order:
            is_short = is_image if shape[axis] is None else shape[axis] <= block
            x = _stage(node.op, x, [axis]) if is_short else _in_blocks(node.op, x, axis, block)
        return x if node.attrs["keep_dims"] else tf.squeeze(x, list(axes))

    return trace(staged, node.inputs[0])


def centring(max_last_axes: float = MAX_LAST_AXES) -> Pass:
    """Makes `x - mean(x)` accurate beside a small deviation. It runs before `long_sums`."""
    rules = Pass("centring", "x - Mean(x) -> c - Mean(c), c = x - Mean(x)")

    @rules.on("Normalize")
    def long_norm_spelled_out(node: OpNode) -> Replacement:
        x, axes = node.inputs[0], node.attrs["axes"]
        return trace(lambda x: normalize(x, **node.attrs), x) if _is_long(x, axes, max_last_axes) else None

    @rules.on("Sub")
    def difference_from_a_long_mean(node: OpNode) -> Replacement:
        """Fixed lengths get smaller blocks. Otherwise the mean of the difference, which is the error, is subtracted."""
        x, mean = node.inputs
        if mean.op != "Mean" or mean.node.inputs[0] is not x or not mean.node.attrs["keep_dims"]:
            return None
        if "is_centred" in node.attrs or not (axes := _long_axes(mean.node, max_last_axes)):
            return None
        if all(x.shape[axis] for axis in axes):
            return node.but([x, _in_stages(mean.node, axes, CENTRING_BLOCK)])
        centred = node.but(is_centred=True)
        return node.but([centred, mean.node.but([centred, constant(axes, "int32")])], is_centred=True)

    return rules


def long_sums(max_last_axes: float = MAX_LAST_AXES) -> Pass:
    """`max_last_axes` is the count up to which the runtime's own sum over the last axes is accurate."""
    rules = Pass("long-sums", "Mean(x[1, 60000, 8], 1) -> Mean(Mean(x[1, 240, 250, 8], 2), 1)")

    @rules.on("Sum", "Mean")
    def sum_in_stages(node: OpNode) -> Replacement:
        axes = _long_axes(node, max_last_axes)
        return _in_stages(node, axes, BLOCK) if axes else None

    return rules


def _holds_attention_weights(x: OpValue, depth: int = 6) -> bool:
    if x.op == "Softmax":
        return True
    is_passed_on = x.op in ("Reshape", "Transpose", "Squeeze", "ExpandDims", "BroadcastTo", "SelectV2", "Mul", "Cast")
    return is_passed_on and depth > 0 and any(_holds_attention_weights(source, depth - 1) for source in x.node.inputs)


@LONG_PRODUCTS.on("MatMul", "BatchMatMulV2")
def product_in_blocks(node: OpNode) -> Replacement:
    """A product that sums over all pixels or samples, as a Gram matrix does.

    XNNPACK and oneDNN add those one after the other. Attention is left as it is: blocks would copy a language
    model's cache for every token.
    """
    x, y = node.inputs
    if x.dtype != "float32" or min(x.rank, y.rank) < 2 or max(x.rank, y.rank) > 4 or "is_stage" in node.attrs:
        return None
    flags = ("transpose_a", "transpose_b") if node.op == "MatMul" else ("adj_x", "adj_y")
    inner_axes = (
        x.rank - 2 if node.attrs[flags[0]] else x.rank - 1,
        y.rank - 1 if node.attrs[flags[1]] else y.rank - 2,
    )
    known = x.shape[inner_axes[0]] or y.shape[inner_axes[1]]
    if (known and known <= MAX_LAST_AXES) or not all(node.output.shape[-2:]) or 0 in (*x.shape, *y.shape):
        return None
    if any(operand.is_constant or _holds_attention_weights(operand) for operand in node.inputs):
        return None

    def in_blocks(operand: tf.Tensor, axis: int) -> tf.Tensor:
        """With one more batch axis, which counts the blocks."""
        length, sizes, rank = known or dim(operand, axis), dims(operand), operand.shape.rank
        count = length // MAX_PLAIN_SUM + 1
        block = length // count + 1
        if all_static(length):
            block = block_lengths(length, MAX_PLAIN_SUM)[0]
            count = -(-length // block)
        padded = tf.pad(operand, [[0, count * block - length if other == axis else 0] for other in range(rank)])
        cut = reshaped(padded, [*sizes[:axis], count, block, *sizes[axis + 1 :]])
        return cut if axis == rank - 2 else tf.transpose(cut, [*range(rank - 2), rank - 1, rank - 2, rank])

    def product(*operands: tf.Tensor) -> tf.Tensor:
        parts = value_of(tf.matmul(*map(in_blocks, operands, inner_axes), *(node.attrs[flag] for flag in flags)))
        return tf.reduce_sum(tensor_of(parts.node.but(is_stage=True)), -3)

    return trace(product, x, y)

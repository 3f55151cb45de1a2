"""Decomposes the operators that move or combine elements and have no builtin into operators that have one.

`arithmetic.py` does the same for element-wise functions.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from transplant._support.trees import as_list
from transplant.export.ir.graph import OpNode
from transplant.export.ir.passes import Pass, Replacement
from transplant.export.ir.replay import normalize
from transplant.export.ir.tracing import trace
from transplant.export.lite.legalize import einsum
from transplant.layers.kernels.table import dim, dims

STRUCTURE = Pass("structure", "Einsum(x, y) -> Reshape(BatchMatMulV2(Transpose(x), Transpose(y)))")


@STRUCTURE.on("Normalize")
def decompose_normalize(node: OpNode) -> Replacement:
    """Decomposes the fused Normalize operator, the core of a layer norm.

    Example:
        Normalize(x)  ->  c * Rsqrt(Mean(Square(c)) + epsilon), with c = x - Mean(x)
    """
    return trace(functools.partial(normalize, **node.attrs), *node.inputs)


@STRUCTURE.on("Require")
def require_by_gather(node: OpNode) -> Replacement:
    """Implements a run-time check as a gather whose index is out of range if the condition is false.

    No builtin raises an error with a message, but an index out of range stops the run. The result depends on the
    gather, so the check cannot be dropped.

    Example:
        Require(x, condition)  ->  Slice(x, begin=GatherV2([zeros], 1 - condition), size=all)
    """

    def required(x: tf.Tensor, condition: tf.Tensor) -> tf.Tensor:
        if not x.shape.rank:
            return tf.gather(x[None], 1 - tf.cast(condition, tf.int32))
        start = tf.gather([[0] * x.shape.rank], 1 - tf.cast(condition, tf.int32))
        return tf.slice(x, start, [-1] * x.shape.rank)

    return trace(required, *node.inputs)


@STRUCTURE.on("FusedBatchNormV3")
def decompose_batch_norm(node: OpNode) -> Replacement:
    """Decomposes a channels-last batch norm in inference mode, if only its first output is read.

    Example:
        FusedBatchNormV3(x, scale, offset, mean, variance)  ->  x * s + (offset - mean * s)

    Here, s = scale * Rsqrt(variance + epsilon).
    """
    is_channels_last = node.attrs["data_format"].endswith(b"C")
    if node.attrs["is_training"] or not is_channels_last or any(x.uses for x in node.outputs[1:]):
        return None
    x, scale, offset, mean, variance = node.inputs
    y = trace(tf.nn.batch_normalization, x, mean, variance, offset, scale, node.attrs["epsilon"])
    return [y] * len(node.outputs)  # Every output needs a replacement, but nothing reads the statistics.


@STRUCTURE.on("Size")
def decompose_size(node: OpNode) -> Replacement:
    """Computes the number of elements from the shape.

    Example:
        Size(x)  ->  Prod(Shape(x))
    """
    return trace(lambda x: tf.reduce_prod(tf.shape(x, node.output.dtype)), *node.inputs)


@STRUCTURE.on("OnesLike")
def decompose_ones_like(node: OpNode) -> Replacement:
    """Fills a tensor of the operand's shape with ones.

    Example:
        OnesLike(x)  ->  Fill(Shape(x), 1)
    """
    return trace(lambda x: tf.fill(tf.shape(x), np.ones((), node.output.dtype)), *node.inputs)


@STRUCTURE.on("Select")
def select_as_select_v2(node: OpNode) -> Replacement:
    """Replaces the old Select, whose condition may pick whole rows, by SelectV2, which broadcasts from the last axis.

    Example:
        Select(condition[4], x[4, 3], y)  ->  SelectV2(condition[:, None], x, y)
    """

    def select(condition: tf.Tensor, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        return tf.where(condition[(..., *[None] * (x.shape.rank - condition.shape.rank))], x, y)

    return trace(select, *node.inputs)


@STRUCTURE.on("Atan2")
def broadcast_atan2_operands(node: OpNode) -> Replacement:
    """Broadcasts the operands of Atan2 explicitly, because its kernel does not. The new node is marked as done.

    Example:
        Atan2(y[4, 3], x[3])  ->  Atan2(y, BroadcastTo(x, [4, 3]))
    """
    y, x = node.inputs
    if node.attrs.get("is_broadcast") or (y.is_static and y.shape == x.shape):
        return None

    def broadcast(*pair: tf.Tensor) -> list[tf.Tensor]:
        return [tf.broadcast_to(part, tf.broadcast_dynamic_shape(*map(tf.shape, pair))) for part in pair]

    return node.output_with(as_list(trace(broadcast, y, x)), is_broadcast=True)


@STRUCTURE.on("ReverseV2")
def reverse_axis_by_axis(node: OpNode) -> Replacement:
    """Reverses one axis at a time, because the kernel does not take every combination of axes.

    Example:
        ReverseV2(x, [0, 2])  ->  ReverseV2(ReverseV2(x, [0]), [2])
    """
    x, axes = node.inputs
    if not axes.is_constant or axes.array.size == 1:
        return None
    return trace(lambda x: functools.reduce(lambda x, axis: tf.reverse(x, [axis]), axes.array.tolist(), x), x)


@STRUCTURE.on("Roll")
def decompose_roll(node: OpNode) -> Replacement:
    """Rolls each axis by cutting it in two and swapping the parts. The axes must be constants; the shifts need not be.

    Example:
        Roll(x, shift=2, axis=0)  ->  Concat(x[-2:], x[:-2])
    """

    def rolled(x: tf.Tensor, shifts: tf.Tensor) -> tf.Tensor:
        for entry, axis in enumerate(np.ravel(node.inputs[2].array) % x.shape.rank):
            cut = -tf.cast(tf.reshape(shifts, [-1])[entry], tf.int32) % dim(x, axis)
            leading = (slice(None),) * axis
            x = tf.concat([x[(*leading, slice(cut, None))], x[(*leading, slice(None, cut))]], axis)
        return x

    return trace(rolled, *node.inputs[:2]) if node.inputs[2].is_constant else None


@STRUCTURE.on("MatrixBandPart")
def decompose_band_part(node: OpNode) -> Replacement:
    """Keeps a band of diagonals, as `tril` and `triu` do, by masking. A negative limit keeps that whole triangle.

    Example:
        MatrixBandPart(x, below, above)  ->  SelectV2(-above <= row - column <= below, x, 0)
    """

    def banded(x: tf.Tensor, *limits: tf.Tensor) -> tf.Tensor:
        below, above = (tf.cast(limit, tf.int32) for limit in limits)
        row_minus_column = tf.range(dim(x, -2))[:, None] - tf.range(dim(x, -1))
        inside = ((below < 0) | (row_minus_column <= below)) & ((above < 0) | (-row_minus_column <= above))
        return tf.where(inside, x, tf.zeros((), x.dtype))

    return trace(banded, *node.inputs)


@STRUCTURE.on("Cumprod")
def decompose_cumprod(node: OpNode) -> Replacement:
    """Computes a running product, which has no builtin, by a loop of log2(n) steps (the Hillis-Steele scan).

    After the step with distance d, each position holds the product of the 2 * d numbers that end there.

    Example:
        Cumprod(x)  ->  y = x; for d in 1, 2, 4, ...: y[d:] = y[d:] * y[:-d]
    """
    x, axis_input = node.inputs
    if not axis_input.is_constant or x.shape is None or node.attrs["exclusive"] or node.attrs["reverse"]:
        return None
    axis = int(axis_input.array)

    def scan(x: tf.Tensor) -> tf.Tensor:
        length = dim(x, axis)
        positions = tf.range(length)

        def step(distance: tf.Tensor, y: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            earlier = tf.gather(y, tf.maximum(positions - distance, 0), axis=axis)
            has_earlier = tf.reshape(positions >= distance, [-1] + [1] * (x.shape.rank - 1 - axis % x.shape.rank))
            return distance * 2, tf.ensure_shape(tf.where(has_earlier, y * earlier, y), x.shape)

        return tf.while_loop(lambda distance, y: distance < length, step, (1, x))[1]

    return trace(scan, x)


@STRUCTURE.on("LowerBound", "UpperBound")
def decompose_search_sorted(node: OpNode) -> Replacement:
    """Finds each value's position in a sorted row by counting the edges that come before it.

    Example:
        LowerBound(edges, values)  ->  Sum(edges[:, None, :] < values[:, :, None], -1)
    """
    comes_before = tf.less if node.op == "LowerBound" else tf.less_equal

    def count(edges: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(tf.cast(comes_before(edges[:, None], values[:, :, None]), node.output.dtype), -1)

    return trace(count, *node.inputs)


@STRUCTURE.on("InvertPermutation")
def decompose_invert_permutation(node: OpNode) -> Replacement:
    """Inverts a permutation by writing each position i to the place x[i].

    Example:
        InvertPermutation(x)  ->  ScatterNd(x[:, None], Range(n), [n])
    """
    return trace(
        lambda x: tf.scatter_nd(x[:, None], tf.range(dim(x, 0), dtype=x.dtype), tf.shape(x, x.dtype)), *node.inputs
    )


@STRUCTURE.on("TensorScatterAdd", "TensorScatterSub", "TensorScatterUpdate", "TensorScatterMax", "TensorScatterMin")
def decompose_tensor_scatter(node: OpNode) -> Replacement:
    """Decomposes a scatter into an existing tensor. TFLite's only scatter adds into zeros.

        TensorScatterAdd(x, indices, updates)  ->  x + ScatterNd(indices, updates, Shape(x))

    For the others, x is viewed as rows, one for each place that an index can name. The updates are appended as more
    rows, and a segment reduction combines the rows of each place. An update takes the row with the highest number, so
    the last write wins.

        TensorScatterMax(x, indices, updates)  ->  UnsortedSegmentMax(Concat(x, updates), Concat(Range(n), indices))
    """

    def scatter(x: tf.Tensor, indices: tf.Tensor, updates: tf.Tensor) -> tf.Tensor:
        depth = indices.shape[-1]  # the number of leading axes of x that an index names
        indices = tf.cast(indices, tf.int32)
        if node.op in ("TensorScatterAdd", "TensorScatterSub"):
            return x + tf.scatter_nd(indices, updates if node.op == "TensorScatterAdd" else -updates, dims(x))
        sizes = dims(x)
        count = math.prod(sizes[:depth])
        width = math.prod(sizes[depth:])
        strides = [math.prod(sizes[axis + 1 : depth]) for axis in range(depth)]
        targets = tf.reshape(tf.reduce_sum(indices * strides, -1), [-1])
        rows = tf.concat([tf.reshape(x, [count, width]), tf.reshape(updates, [dim(targets, 0), width])], 0)
        targets = tf.concat([tf.range(count), targets], 0)
        if node.op == "TensorScatterUpdate":
            last_rows = tf.math.unsorted_segment_max(tf.range(dim(targets, 0)), targets, count)
            return tf.reshape(tf.gather(rows, last_rows), sizes)
        combine = tf.math.unsorted_segment_max if node.op == "TensorScatterMax" else tf.math.unsorted_segment_min
        return tf.reshape(combine(rows, targets, count), sizes)

    return trace(scatter, *node.inputs) if node.inputs[1].rank and node.inputs[1].shape[-1] else None


@STRUCTURE.on("MaxPool3D", "AvgPool3D")
def decompose_pool_3d(node: OpNode) -> Replacement:
    """Pools a channels-last volume over its height and width, and then over its depth, with two 2-D poolings.

    The maximum of a box is the maximum of its planes' maxima, and the same holds for the average.

    Example:
        MaxPool3D(x[n, d, h, w, c])  ->  y = MaxPool(x[n * d, h, w, c]); MaxPool(y[n, d, h' * w', c], depth x 1)
    """
    window, strides = node.attrs["ksize"], node.attrs["strides"]

    def pool(x: tf.Tensor, axes: Sequence[int]) -> tf.Tensor:
        """Pools with the window and strides of these four axes of the volume. Axes 0 and 4 have a window of 1."""
        pool_2d = tf.nn.max_pool2d if node.op == "MaxPool3D" else tf.nn.avg_pool2d
        return pool_2d(x, [window[a] for a in axes], [strides[a] for a in axes], node.attrs["padding"].decode())

    def pooled(x: tf.Tensor) -> tf.Tensor:
        batch, depth, *plane = dims(x)
        x = pool(tf.reshape(x, [batch * depth, *plane]), (0, 2, 3, 4))
        _, height, width, channels = dims(x)
        x = pool(tf.reshape(x, [batch, depth, height * width, channels]), (0, 1, 0, 4))
        return tf.reshape(x, [batch, dim(x, 1), height, width, channels])

    return trace(pooled, *node.inputs) if node.attrs["data_format"] == b"NDHWC" else None


@STRUCTURE.on("ExtractImagePatches")
def decompose_image_patches(node: OpNode) -> Replacement:
    """Extracts image patches, without padding, as one strided slice for each tap of the window.

    Example:
        ExtractImagePatches(x, 2x2)  ->  Concat(x[:, :-1, :-1], x[:, :-1, 1:], x[:, 1:, :-1], x[:, 1:, 1:], axis=3)
    """
    if node.attrs["padding"] != b"VALID":
        return None
    window, strides, rates = (node.attrs[name][1:3] for name in ("ksizes", "strides", "rates"))

    def tap_slices(axis: int) -> list[slice]:
        """Returns, for each tap along this spatial axis, the positions that it reads."""
        last = (window[axis] - 1) * rates[axis]
        return [slice(start, (start - last) or None, strides[axis]) for start in range(0, last + 1, rates[axis])]

    return trace(
        lambda x: tf.concat([x[:, rows, columns] for rows in tap_slices(0) for columns in tap_slices(1)], 3),
        *node.inputs,
    )


@STRUCTURE.on("Einsum")
def decompose_einsum(node: OpNode) -> Replacement:
    """Computes an einsum with transposes and one matrix product. One that takes a diagonal is left as it is.

    Example:
        Einsum("bij,bkj->bik", x, y)  ->  BatchMatMulV2(x, Transpose(y, [0, 2, 1]))
    """
    values = (*node.inputs, node.output)
    if any(x.shape is None for x in values):
        return None
    *operands, result = einsum.explicit_terms(node.attrs["equation"].decode(), [x.rank for x in values])
    if any(len(set(term)) < len(term) for term in (*operands, result)):
        return None
    return trace(functools.partial(einsum.contract, operands, result), *node.inputs)

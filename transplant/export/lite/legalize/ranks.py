"""Runs operators on tensors of more axes than their kernels take, by merging axes for the moment."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from transplant.export.ir.graph import OpNode, OpValue
from transplant.export.ir.passes import Pass, Replacement
from transplant.export.ir.tracing import activated, call_op, fused, tensor_of, trace, tracer, value_of
from transplant.export.lite.builtin_ops import BUILTINS, ELEMENTWISE
from transplant.layers.kernels.table import Length, dims

RANKS = Pass("ranks", "Less(x, y) of rank 6 -> Reshape(Less(Reshape(x), Reshape(y)))")
FOR_OLD_RUNTIMES = Pass("for-old-runtimes", "Mul(x, y) of rank 5 -> Reshape(Mul(Reshape(x), Reshape(BroadcastTo(y))))")


def most_axes(node: OpNode) -> int:
    return min(BUILTINS[node.op].max_rank, tracer().most_axes)


def is_too_high(node: OpNode) -> bool:
    known = all(x.shape is not None for x in node.inputs)
    return known and max(x.rank for x in (*node.inputs, *node.outputs)) > most_axes(node)


def _broadcast_shape(shapes: Sequence[Sequence[Length]]) -> list[Length]:
    def wider(size: Length, other: Length) -> Length:
        if isinstance(size, int):
            return other if size == 1 else size
        return wider(other, size) if isinstance(other, int) else tf.where(tf.equal(size, 1), other, size)

    rank = max(map(len, shapes))
    padded = [[1] * (rank - len(shape)) + list(shape) for shape in shapes]
    return [functools.reduce(wider, sizes) for sizes in zip(*padded, strict=True)]


@RANKS.on(*ELEMENTWISE)
def elementwise_when_flat(node: OpNode) -> Replacement:
    return _flattened(node) if is_too_high(node) else None


@FOR_OLD_RUNTIMES.on(*ELEMENTWISE)
def broadcast_over_five_axes(node: OpNode) -> Replacement:
    is_known = all(x.shape is not None for x in node.inputs)
    is_alike = all(x.is_static and x.shape == node.output.shape for x in node.inputs)
    if not is_known or is_alike or len(node.inputs) == 1 or node.output.rank < 5:
        return None
    return activated(_flattened(node), node.attrs.get("activation"))


def _flattened(node: OpNode) -> OpValue:
    def flat(*inputs: tf.Tensor) -> tf.Tensor:
        shape = _broadcast_shape([dims(x) for x in inputs])
        rows = [tf.reshape(x if x.shape.num_elements() == 1 else tf.broadcast_to(x, shape), [-1]) for x in inputs]
        if node.op == "Prelu":
            return tf.reshape(tensor_of(fused(node.op, [value_of(x) for x in rows], (None,))), shape)
        return tf.reshape(call_op(node.op, rows, node.attrs)[0], shape)

    return trace(flat, *node.inputs)


@RANKS.on("Bitcast")
def bitcast_when_flat(node: OpNode) -> Replacement:
    if not is_too_high(node) or node.inputs[0].rank != node.output.rank:
        return None
    return trace(lambda x: tf.reshape(tf.bitcast(tf.reshape(x, [-1]), node.output.dtype), dims(x)), *node.inputs)


@RANKS.on("BatchMatMulV2")
def product_with_one_batch_axis(node: OpNode) -> Replacement:
    def merged(*matrices: tf.Tensor) -> tf.Tensor:
        batch = _broadcast_shape([dims(x)[:-2] for x in matrices])
        stacks = [
            tf.reshape(tf.broadcast_to(x, batch + dims(x)[-2:]), [math.prod(batch), *dims(x)[-2:]]) for x in matrices
        ]
        (result,) = call_op(node.op, stacks, node.attrs)
        return tf.reshape(result, batch + dims(result)[-2:])

    return trace(merged, *node.inputs) if is_too_high(node) else None


@RANKS.on("Transpose")
def transpose_run_by_run(node: OpNode) -> Replacement:
    """Brings each run of neighbouring axes to its place with a transpose of rank 4."""
    if not is_too_high(node) or not node.inputs[1].is_constant:
        return None
    order = node.inputs[1].array.tolist()

    def stepwise(x: tf.Tensor) -> tf.Tensor:
        sizes, current = dims(x), list(range(len(order)))
        for place, axis in enumerate(order):
            start = stop = current.index(axis)
            while stop < len(order) and current[stop] == order[place + stop - start]:
                stop += 1
            if start != place:
                parts = [current[:place], current[place:start], current[start:stop], current[stop:]]
                x = tf.transpose(tf.reshape(x, [math.prod([sizes[a] for a in part]) for part in parts]), [0, 2, 1, 3])
                current = parts[0] + parts[2] + parts[1] + parts[3]
        return tf.reshape(x, [sizes[axis] for axis in order])

    return trace(stepwise, node.inputs[0])


def _around(x: tf.Tensor, axis: int) -> tf.Tensor:
    sizes = dims(x)
    return tf.reshape(x, [math.prod(sizes[:axis]), sizes[axis], math.prod(sizes[axis + 1 :])])


def along(x: tf.Tensor, axis: int, change: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
    """Applies a change of the middle axis of a rank-3 tensor to one axis of x."""
    sizes = dims(x)
    changed = change(_around(x, axis))
    return tf.reshape(changed, [*sizes[:axis], dims(changed)[1], *sizes[axis + 1 :]])


@RANKS.on("Squeeze", "ExpandDims")
def by_reshape(node: OpNode) -> Replacement:
    def reshaped(x: tf.Tensor) -> tf.Tensor:
        sizes = dims(x)
        if node.op == "ExpandDims":
            sizes.insert(node.inputs[1].array.item() % node.output.rank, 1)
        dropped = [axis % len(sizes) for axis in node.attrs.get("squeeze_dims", [])]
        return tf.reshape(x, [size for axis, size in enumerate(sizes) if axis not in dropped])

    known = node.inputs[1].is_constant if node.op == "ExpandDims" else node.attrs["squeeze_dims"]
    return trace(reshaped, node.inputs[0]) if known and is_too_high(node) else None


@RANKS.on("Softmax", "LogSoftmax")
def softmax_of_rows(node: OpNode) -> Replacement:
    def flat(x: tf.Tensor) -> tf.Tensor:
        return tf.reshape(call_op(node.op, [tf.reshape(x, [-1, dims(x)[-1]])], node.attrs)[0], dims(x))

    return trace(flat, *node.inputs) if is_too_high(node) else None


@RANKS.on("Mean", "Sum", "Prod", "Max", "Min", "Any", "All")
def reduce_axis_by_axis(node: OpNode) -> Replacement:
    if not is_too_high(node) or not node.inputs[1].is_constant:
        return None
    axes = np.ravel(node.inputs[1].array % node.inputs[0].rank).tolist()

    def stepwise(x: tf.Tensor) -> tf.Tensor:
        for axis in axes:
            x = along(x, axis, lambda x: call_op(node.op, [x, tf.constant([1])], {"keep_dims": True})[0])
        return x if node.attrs["keep_dims"] else tf.squeeze(x, axes)

    return trace(stepwise, node.inputs[0])


@RANKS.on("ConcatV2")
def join_in_rank_3(node: OpNode) -> Replacement:
    def joined(first: tf.Tensor, *others: tf.Tensor) -> tf.Tensor:
        axis = int(node.inputs[-1].array) % first.shape.rank
        return along(first, axis, lambda x: tf.concat([x, *(_around(other, axis) for other in others)], 1))

    return trace(joined, *node.inputs[:-1]) if is_too_high(node) else None


@RANKS.on("Pack", "Unpack")
def stack_by_joining(node: OpNode) -> Replacement:
    axis = node.attrs["axis"]
    if not is_too_high(node):
        return None
    if node.op == "Pack":
        return trace(lambda *parts: tf.concat([tf.expand_dims(part, axis) for part in parts], axis), *node.inputs)
    return trace(lambda x: [tf.gather(x, index, axis=axis) for index in range(node.attrs["num"])], *node.inputs)


@RANKS.on("Pad", "PadV2")
def pad_axis_by_axis(node: OpNode) -> Replacement:
    known = node.inputs[1].array

    def stepwise(x: tf.Tensor, amounts: tf.Tensor, fill: tf.Tensor = 0) -> tf.Tensor:
        for axis in range(x.shape.rank):
            if known is None or known[axis].any():
                pair = amounts[axis] if known is None else known[axis].tolist()
                x = along(x, axis, functools.partial(tf.pad, paddings=[[0, 0], pair, [0, 0]], constant_values=fill))
        return x

    return trace(stepwise, *node.inputs) if is_too_high(node) else None


@RANKS.on("Slice")
def slice_axis_by_axis(node: OpNode) -> Replacement:
    def stepwise(x: tf.Tensor, begin: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
        for axis in range(x.shape.rank):
            x = along(x, axis, functools.partial(tf.slice, begin=[0, begin[axis], 0], size=[-1, size[axis], -1]))
        return x

    return trace(stepwise, *node.inputs) if is_too_high(node) else None

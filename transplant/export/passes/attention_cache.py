"""Rewrites that let attention use a fixed key-value cache without copying it.

Written plainly, a step would copy the cache to update it, to repeat its heads for each group of queries, and to
transpose it. Each copy costs more than the attention itself.
"""

import numpy as np
import tensorflow as tf

from transplant.export.ir.graph import OpNode, OpValue, constant
from transplant.export.ir.passes import Pass, Replacement
from transplant.export.ir.tracing import trace

SLICE_UPDATES = Pass("slice-updates", "SelectV2(is_written, Gather(values), x) -> DynamicUpdateSlice(x, values, start)")
GROUPED_HEADS = Pass("grouped-heads", "MatMul(q[1, 8, n, 64], repeated k[1, 2, 64, t]) -> MatMul(q[1, 2, 4n, 64], k)")


@SLICE_UPDATES.on("SelectV2")
def recover_slice_update(node: OpNode) -> Replacement:
    """Replaces the operators of the kernel `update_slice` by TFLite's builtin, which can write in place.

    The builtin would move a slice that does not fit. It gets none, because the kernel has checked `start`.

    Example:
        offsets = [0, 1, ..., 63] - checked_index(start)
        nearest = Minimum(Maximum(offsets, 0), 3)
        SelectV2(offsets == nearest, GatherV2(values[4, 8], nearest), x[64, 8])
            ->  DynamicUpdateSlice(x, values, [checked_index(start), 0])
    """
    condition, spread, x = node.inputs
    comparison = condition.node.inputs[0] if condition.op == "Reshape" else condition
    if comparison.op != "Equal" or spread.op != "GatherV2" or not x.is_static or spread.shape != x.shape:
        return None
    offsets, nearest = comparison.node.inputs
    values, indices, axis_input = spread.node.inputs
    if indices is not nearest or offsets.op != "Sub" or not axis_input.is_constant or not values.is_static:
        return None
    axis = int(axis_input.array) % x.rank
    positions, start = offsets.node.inputs
    if not np.array_equal(positions.array, np.arange(x.shape[axis])) or not _is_checked_scalar(start):
        return None
    if condition.shape != (x.shape[axis], *[1] * (x.rank - 1 - axis)):
        return None
    if not _is_clamped(nearest, offsets, values.shape[axis] - 1):
        return None
    is_on_axis = constant(np.arange(x.rank) == axis, "int32")
    starts = trace(lambda start, is_on_axis: tf.reshape(start, [1]) * is_on_axis, start, is_on_axis)
    return node.becomes("DynamicUpdateSlice", [x, values, starts], axis=axis)


def _is_checked_scalar(index: OpValue) -> bool:
    """Returns whether this is a result of the kernel `checked_index`, which adds a gather from `[0]` to its index."""
    if index.shape != () or index.op != "AddV2":
        return False
    check = index.node.inputs[1]
    return check.op == "GatherV2" and np.array_equal(check.node.inputs[0].array, [0])


def _is_clamped(value: OpValue, x: OpValue, high: int) -> bool:
    """Returns whether `value` is computed as `Minimum(Maximum(x, 0), high)`."""
    if value.op != "Minimum" or not np.array_equal(value.node.inputs[1].array, high):
        return False
    raised = value.node.inputs[0]
    return raised.op == "Maximum" and raised.node.inputs[0] is x and np.array_equal(raised.node.inputs[1].array, 0)


@GROUPED_HEADS.on("BatchMatMulV2")
def stack_queries_of_a_group(node: OpNode) -> Replacement:
    """Multiplies all queries of a group with their shared head at once, where the model repeats that head for each.

    The heads of a group are neighbours, so a reshape puts their rows below each other. All shapes must be static.

    Example:
        MatMul(q[1, 8, 5, 64], repeated k[1, 2, 64, 99])  ->  Reshape(MatMul(q[1, 2, 20, 64], k), [1, 8, 5, 99])
    """
    x, y = node.inputs
    if node.attrs["adj_x"] or x.rank != 4 or not (x.is_static and y.is_static) or x.shape[:2] != y.shape[:-2]:
        return None
    is_transposed = _swaps_last_axes(y)
    shared = _before_head_repetition(y.node.inputs[0] if is_transposed else y)
    if shared is None or 0 in x.shape:
        return None

    def multiply(x: tf.Tensor, shared: tf.Tensor) -> tf.Tensor:
        stacked = tf.reshape(x, [*shared.shape[:2], -1, x.shape[3]])
        product = tf.matmul(stacked, shared, transpose_b=is_transposed != node.attrs["adj_y"])
        return tf.reshape(product, node.output.shape)

    return trace(multiply, x, shared)


@GROUPED_HEADS.on("BatchMatMulV2")
def read_cache_as_stored(node: OpNode) -> Replacement:
    """Lets a product read a cache in its stored order, by toggling the flag that transposes the operand.

    Example:
        MatMul(q, Transpose(DynamicUpdateSlice(...)), adj_y=True)  ->  MatMul(q, DynamicUpdateSlice(...))
    """
    x, y = node.inputs
    if not _swaps_last_axes(y) or y.node.inputs[0].op != "DynamicUpdateSlice":
        return None
    return node.output_with([x, y.node.inputs[0]], adj_y=not node.attrs["adj_y"])


def _swaps_last_axes(x: OpValue) -> bool:
    """Returns whether `x` is the transpose of each matrix in a stack."""
    swapped = [*range(x.rank - 2), x.rank - 1, x.rank - 2]
    return x.op == "Transpose" and np.array_equal(x.node.inputs[1].array, swapped)


def _before_head_repetition(x: OpValue) -> OpValue | None:
    """Returns a static tensor of rank 4 as it was before each entry of its axis 1 was repeated, or None if none was.

    The `Attention` layer repeats with a gather. Attention that is written out uses a broadcast and a reshape.
    """
    if x.op not in ("GatherV2", "Reshape"):
        return None
    source, *others = x.node.inputs
    batch, heads, *matrix = x.shape
    if x.op == "GatherV2":
        indices, axis = others
        if source.rank != 4 or not source.is_static or x.node.attrs["batch_dims"] or axis.array not in (1, -3):
            return None
        groups = np.arange(source.shape[1]).repeat(heads // source.shape[1])
        return source if np.array_equal(indices.array, groups) else None
    if source.op not in ("BroadcastTo", "Tile") or source.rank != 5 or not source.is_static:
        return None
    _, shared_heads, group, *_ = source.shape
    unsqueezed = source.node.inputs[0]
    if source.shape != (batch, shared_heads, group, *matrix) or unsqueezed.shape != (batch, shared_heads, 1, *matrix):
        return None
    return trace(tf.reshape, unsqueezed, [batch, shared_heads, *matrix])

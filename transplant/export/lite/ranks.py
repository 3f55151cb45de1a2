"""Runs operators on tensors of more axes than their kernels take, by merging axes for the moment."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from transplant.export.graph import Node, Replacement, Rules
from transplant.export.lite.operators import BUILTINS, ELEMENTWISE
from transplant.export.tracing import call_op, fused, tensor_of, trace, value_of
from transplant.layers.kernels.table import dims

RANKS = Rules()


def product(sizes: Sequence[Any]) -> Any:
    return functools.reduce(operator.mul, sizes, 1)


def _is_too_high(node: Node) -> bool:
    known = all(x.shape is not None for x in node.inputs)
    return known and max(x.rank for x in (*node.inputs, *node.outputs)) > BUILTINS[node.op].max_rank


def _broadcast_shape(shapes: Sequence[Sequence[Any]]) -> list[Any]:
    def wider(size: Any, other: Any) -> Any:
        if isinstance(size, int):
            return other if size == 1 else size
        return wider(other, size) if isinstance(other, int) else tf.where(tf.equal(size, 1), other, size)

    rank = max(map(len, shapes))
    padded = [[1] * (rank - len(shape)) + list(shape) for shape in shapes]
    return [functools.reduce(wider, sizes) for sizes in zip(*padded, strict=True)]


@RANKS.on(*ELEMENTWISE)
def elementwise_when_flat(node: Node) -> Replacement:
    if not _is_too_high(node):
        return None

    def flat(*inputs: Any) -> Any:
        shape = _broadcast_shape([dims(x) for x in inputs])
        rows = [tf.reshape(x if x.shape.num_elements() == 1 else tf.broadcast_to(x, shape), [-1]) for x in inputs]
        if node.op == "Prelu":
            return tf.reshape(tensor_of(fused(node.op, [value_of(x) for x in rows], (None,))), shape)
        return tf.reshape(call_op(node.op, rows, node.attrs)[0], shape)

    return trace(flat, *node.inputs)


@RANKS.on("BatchMatMulV2")
def product_with_one_batch_axis(node: Node) -> Replacement:
    def merged(*matrices: Any) -> Any:
        batch = _broadcast_shape([dims(x)[:-2] for x in matrices])
        stacks = [
            tf.reshape(tf.broadcast_to(x, batch + dims(x)[-2:]), [product(batch), *dims(x)[-2:]]) for x in matrices
        ]
        (result,) = call_op(node.op, stacks, node.attrs)
        return tf.reshape(result, batch + dims(result)[-2:])

    return trace(merged, *node.inputs) if _is_too_high(node) else None


@RANKS.on("Transpose")
def transpose_run_by_run(node: Node) -> Replacement:
    """Brings each run of neighbouring axes to its place with a transpose of rank 4."""
    if not _is_too_high(node) or not node.inputs[1].is_constant:
        return None
    order = node.inputs[1].array.tolist()

    def stepwise(x: Any) -> Any:
        sizes, current = dims(x), list(range(len(order)))
        for place, axis in enumerate(order):
            start = stop = current.index(axis)
            while stop < len(order) and current[stop] == order[place + stop - start]:
                stop += 1
            if start != place:
                parts = [current[:place], current[place:start], current[start:stop], current[stop:]]
                x = tf.transpose(tf.reshape(x, [product([sizes[a] for a in part]) for part in parts]), [0, 2, 1, 3])
                current = parts[0] + parts[2] + parts[1] + parts[3]
        return tf.reshape(x, [sizes[axis] for axis in order])

    return trace(stepwise, node.inputs[0])


def _along(x: Any, axis: int, change: Callable[[Any], Any]) -> Any:
    """Applies a change of the middle axis of a rank-3 tensor to one axis of x."""
    sizes = dims(x)
    changed = change(tf.reshape(x, [product(sizes[:axis]), sizes[axis], product(sizes[axis + 1 :])]))
    return tf.reshape(changed, [*sizes[:axis], dims(changed)[1], *sizes[axis + 1 :]])


@RANKS.on("Pad", "PadV2")
def pad_axis_by_axis(node: Node) -> Replacement:
    known = node.inputs[1].array

    def stepwise(x: Any, amounts: Any, fill: Any = 0) -> Any:
        for axis in range(x.shape.rank):
            if known is None or known[axis].any():
                pair = amounts[axis] if known is None else known[axis].tolist()
                x = _along(x, axis, functools.partial(tf.pad, paddings=[[0, 0], pair, [0, 0]], constant_values=fill))
        return x

    return trace(stepwise, *node.inputs) if _is_too_high(node) else None


@RANKS.on("Slice")
def slice_axis_by_axis(node: Node) -> Replacement:
    def stepwise(x: Any, begin: Any, size: Any) -> Any:
        for axis in range(x.shape.rank):
            x = _along(x, axis, functools.partial(tf.slice, begin=[0, begin[axis], 0], size=[-1, size[axis], -1]))
        return x

    return trace(stepwise, *node.inputs) if _is_too_high(node) else None


@RANKS.on("StridedSlice")
def plain_strided_slice(node: Node) -> Replacement:
    """One entry an axis, with no ellipsis and no new axis; XNNPACK also takes no slice that drops an axis."""
    x, attrs = node.inputs[0], node.attrs
    if x.shape is None or not node.inputs[1].is_static:
        return None
    count = node.inputs[1].shape[0]
    drops = attrs["shrink_axis_mask"] and x.dtype == "float32" and node.inputs[1].is_constant
    if not (attrs["ellipsis_mask"] or attrs["new_axis_mask"] or count != x.rank or drops or _is_too_high(node)):
        return None

    def flagged(mask: str, entry: int) -> bool:
        return bool(attrs[f"{mask}_mask"] >> entry & 1)

    def sliced(x: Any, *bounds: Any) -> Any:
        begin, end, step = (
            tf.unstack(tensor) if value.array is None else value.array.tolist()
            for tensor, value in zip(bounds, node.inputs[1:], strict=True)
        )
        cuts, dropped, added = [], [], []
        named = sum(not flagged("ellipsis", i) and not flagged("new_axis", i) for i in range(count))
        for i in range(count):
            if flagged("ellipsis", i):
                cuts += [slice(None)] * (x.shape.rank - named)
            elif flagged("new_axis", i):
                added.append(len(cuts) - len(dropped) + len(added))
            elif flagged("shrink_axis", i):
                dropped.append(len(cuts))
                start = (
                    begin[i] if isinstance(begin[i], int) else begin[i] % tf.cast(dims(x)[len(cuts)], begin[i].dtype)
                )
                cuts.append(slice(start, (start + 1 or None) if isinstance(start, int) else start + 1))
            else:
                cuts.append(
                    slice(None if flagged("begin", i) else begin[i], None if flagged("end", i) else end[i], step[i])
                )
        cuts += [slice(None)] * (x.shape.rank - len(cuts))
        whole = [cut.start is None and cut.stop is None and (cut.step is None or _is_one(cut.step)) for cut in cuts]
        if x.shape.rank > BUILTINS[node.op].max_rank:
            for axis, cut in enumerate(cuts):
                x = x if whole[axis] else _along(x, axis, operator.itemgetter((slice(None), cut, slice(None))))
        elif not all(whole):
            x = x[tuple(cuts)]
        x = tf.squeeze(x, dropped) if dropped else x
        return functools.reduce(tf.expand_dims, added, x)

    return trace(sliced, *node.inputs)


def _is_one(step: Any) -> bool:
    return isinstance(step, int) and step == 1

"""Spellings that XNNPACK, the CPU delegate, takes. Each operator that it leaves splits the graph in two."""

import functools
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from transplant.export.ir.graph import OpNode, constant, fixed_shape, is_open
from transplant.export.ir.passes import Pass, Replacement, RewriteRule
from transplant.export.ir.tracing import trace
from transplant.export.lite.legalize.ranks import is_too_high

FOR_XNNPACK = Pass("for-xnnpack", "Pow(x, 3) -> x * x * x")
MAX_JOINED = 5  # inputs of one concatenation
MAX_PIECES = 16  # beyond this many slices or copies, one plain kernel is cheaper than the split that it causes


def on_floats(*ops: str) -> Callable[[RewriteRule], RewriteRule]:
    """Registers a rule for operators of a float32 tensor of known rank, whose other inputs are constants."""

    def register(rule: RewriteRule) -> RewriteRule:
        @functools.wraps(rule)
        def guarded(node: OpNode) -> Replacement:
            x, *others = node.inputs
            return rule(node) if x.dtype == "float32" and x.rank and all(v.is_constant for v in others) else None

        return FOR_XNNPACK.on(*ops)(guarded)

    return register


def _cut(x: tf.Tensor, axis: int, start: int, stop: int) -> tf.Tensor:
    return x[(*[slice(None)] * (axis % x.shape.rank), slice(start, stop))]


@on_floats("Relu", "Relu6")
def activation_after_arithmetic(node: OpNode) -> Replacement:
    x = node.inputs[0]
    if is_open(x, "AddV2", "Mul") and not is_too_high(x.node):
        return x.node.but(activation=node.op)
    return None


@on_floats("Squeeze", "ExpandDims")
def as_reshape(node: OpNode) -> Replacement:
    shape = fixed_shape(node.output)
    return shape and node.becomes("Reshape", [node.inputs[0], shape])


@on_floats("Pow")
def small_power(node: OpNode) -> Replacement:
    x, exponent = node.inputs
    if exponent.rank or exponent.array not in (2, 3, 4):
        return None
    return trace(lambda x: functools.reduce(tf.multiply, [x] * int(exponent.array)), x)


@on_floats("SplitV")
def uneven_split(node: OpNode) -> Replacement:
    axis = int(node.inputs[2].array)
    sizes = [value.shape[axis] for value in node.outputs]
    if not all(sizes) or len(sizes) > MAX_PIECES:
        return None
    stops = np.cumsum(sizes).tolist()
    return trace(lambda x: [_cut(x, axis, b - n, b) for n, b in zip(sizes, stops, strict=True)], node.inputs[0])


@on_floats("Unpack")
def unstack(node: OpNode) -> Replacement:
    axis, count = node.attrs["axis"], node.attrs["num"]
    if count > MAX_PIECES:
        return None
    return trace(lambda x: [tf.squeeze(_cut(x, axis, i, i + 1), [axis]) for i in range(count)], *node.inputs)


@FOR_XNNPACK.on("Pack")
def stack(node: OpNode) -> Replacement:
    if node.output.dtype != "float32" or node.output.rank < 2:
        return None
    axis = node.attrs["axis"]
    return trace(lambda *parts: tf.concat([tf.expand_dims(part, axis) for part in parts], axis), *node.inputs)


@FOR_XNNPACK.on("ConcatV2")
def join_few_at_a_time(node: OpNode) -> Replacement:
    *parts, axis = node.inputs
    if node.output.dtype != "float32" or not MAX_JOINED < len(parts) <= MAX_JOINED**2:
        return None
    groups = [parts[start : start + MAX_JOINED] for start in range(0, len(parts), MAX_JOINED)]
    return trace(lambda groups, axis: tf.concat([tf.concat(group, axis) for group in groups], axis), groups, axis)


@on_floats("GatherV2")
def one_index(node: OpNode) -> Replacement:
    x, index, axis = node.inputs
    if index.rank or node.attrs["batch_dims"] or x.rank < 2:
        return None
    place, along = int(index.array), int(axis.array)
    return trace(lambda x: tf.squeeze(_cut(x, along, place, place + 1), [along]), x)


@on_floats("Tile")
def tile_by_joining(node: OpNode) -> Replacement:
    counts = node.inputs[1].array.tolist()
    if not all(1 <= count <= MAX_PIECES for count in counts):
        return None

    def tiled(x: tf.Tensor) -> tf.Tensor:
        return functools.reduce(lambda x, axis: tf.concat([x] * counts[axis], axis), range(len(counts)), x)

    return trace(tiled, node.inputs[0])


@on_floats("MirrorPad")
def mirror_by_joining(node: OpNode) -> Replacement:
    x, amounts = node.inputs
    padded = [(axis, *pair) for axis, pair in enumerate(amounts.array.tolist()) if any(pair)]
    if any(x.shape[axis] is None or before + after > MAX_PIECES for axis, before, after in padded):
        return None
    skip = int(node.attrs["mode"] == b"REFLECT")

    def mirrored(x: tf.Tensor) -> tf.Tensor:
        for axis, before, after in padded:
            sources = [*range(skip, skip + before)][::-1] + [x.shape[axis] - 1 - skip - i for i in range(after)]
            rows = [_cut(x, axis, source, source + 1) for source in sources]
            x = tf.concat([*rows[:before], x, *rows[before:]], axis)
        return x

    return trace(mirrored, x)


@on_floats("PadV2")
def fill_by_adding(node: OpNode) -> Replacement:
    x, amounts, fill = node.inputs
    inside = [size if pair.any() else 1 for size, pair in zip(x.shape, amounts.array, strict=True)]
    if None in inside or node.attrs.get("saturates"):
        return None
    border = constant(np.pad(np.zeros(inside, "float32"), amounts.array, constant_values=fill.array))
    return trace(lambda x, border: tf.pad(x, amounts.array) + border, x, border)


@on_floats("ResizeNearestNeighbor")
def repeat_pixels(node: OpNode) -> Replacement:
    x, size = node.inputs
    if None in x.shape[1:] or node.attrs["align_corners"]:
        return None
    factor = int(size.array[0]) // x.shape[1]
    if factor not in (2, 4) or size.array.tolist() != [factor * x.shape[1], factor * x.shape[2]]:
        return None
    return trace(lambda x: tf.nn.depth_to_space(tf.concat([x] * factor**2, 3), factor), x)

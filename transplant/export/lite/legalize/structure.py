"""Operators that move or combine elements and have no builtin, written with those that do."""

import functools
import math
import string
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from transplant._support.trees import as_list
from transplant.export.ir.graph import InferenceGraph, OpNode, fixed_shape
from transplant.export.ir.passes import Pass, Replacement
from transplant.export.ir.replay import normalize
from transplant.export.ir.tracing import fused, trace, tracer
from transplant.layers.kernels.table import dim, dims

STRUCTURE = Pass("structure", "Einsum(x, y) -> Reshape(BatchMatMulV2(Transpose(x), Transpose(y)))")


@STRUCTURE.on("Normalize")
def normalization(node: OpNode) -> Replacement:
    return trace(functools.partial(normalize, **node.attrs), *node.inputs)


@STRUCTURE.on("Require")
def failure_by_an_index(node: OpNode) -> Replacement:
    """No builtin raises a message. An index out of range stops the run."""

    def required(x: tf.Tensor, holds: tf.Tensor) -> tf.Tensor:
        if not x.shape.rank:
            return tf.gather(x[None], 1 - tf.cast(holds, tf.int32))
        start = tf.gather([[0] * x.shape.rank], 1 - tf.cast(holds, tf.int32))
        return tf.slice(x, start, [-1] * x.shape.rank)

    return trace(required, *node.inputs)


@STRUCTURE.on("FusedBatchNormV3")
def batch_norm(node: OpNode) -> Replacement:
    if (
        node.attrs["is_training"]
        or not node.attrs["data_format"].endswith(b"C")
        or any(x.uses for x in node.outputs[1:])
    ):
        return None
    x, scale, offset, mean, variance = node.inputs
    y = trace(tf.nn.batch_normalization, x, mean, variance, offset, scale, node.attrs["epsilon"])
    return [y] * len(node.outputs)


@STRUCTURE.on("Size")
def size(node: OpNode) -> Replacement:
    return trace(lambda x: tf.reduce_prod(tf.shape(x, node.output.dtype)), *node.inputs)


@STRUCTURE.on("OnesLike")
def ones_like(node: OpNode) -> Replacement:
    return trace(lambda x: tf.fill(tf.shape(x), np.ones((), node.output.dtype)), *node.inputs)


@STRUCTURE.on("Select")
def select_rows(node: OpNode) -> Replacement:
    def select(condition: tf.Tensor, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        return tf.where(condition[(..., *[None] * (x.shape.rank - condition.shape.rank))], x, y)

    return trace(select, *node.inputs)


@STRUCTURE.on("Atan2")
def atan2_of_equal_shapes(node: OpNode) -> Replacement:
    """The kernel does not broadcast."""
    y, x = node.inputs
    if node.attrs.get("is_broadcast") or (y.is_static and y.shape == x.shape):
        return None

    def broadcast(*pair: tf.Tensor) -> list[tf.Tensor]:
        return [tf.broadcast_to(part, tf.broadcast_dynamic_shape(*map(tf.shape, pair))) for part in pair]

    return node.but(as_list(trace(broadcast, y, x)), is_broadcast=True)


@STRUCTURE.on("ReverseV2")
def reverse_axis_by_axis(node: OpNode) -> Replacement:
    x, axes = node.inputs
    if not axes.is_constant or axes.array.size == 1:
        return None
    return trace(lambda x: functools.reduce(lambda x, axis: tf.reverse(x, [axis]), axes.array.tolist(), x), x)


@STRUCTURE.on("Roll")
def roll(node: OpNode) -> Replacement:
    def rolled(x: tf.Tensor, shifts: tf.Tensor) -> tf.Tensor:
        for entry, axis in enumerate(np.ravel(node.inputs[2].array) % x.shape.rank):
            cut = -tf.cast(tf.reshape(shifts, [-1])[entry], tf.int32) % dim(x, axis)
            x = tf.concat([x[(*[slice(None)] * axis, part)] for part in (slice(cut, None), slice(None, cut))], axis)
        return x

    return trace(rolled, *node.inputs[:2]) if node.inputs[2].is_constant else None


@STRUCTURE.on("MatrixBandPart")
def band(node: OpNode) -> Replacement:
    def banded(x: tf.Tensor, *limits: tf.Tensor) -> tf.Tensor:
        below, above = (tf.cast(limit, tf.int32) for limit in limits)
        depth = tf.range(dim(x, -2))[:, None] - tf.range(dim(x, -1))
        inside = ((below < 0) | (depth <= below)) & ((above < 0) | (-depth <= above))
        return tf.where(inside, x, tf.zeros((), x.dtype))

    return trace(banded, *node.inputs)


@STRUCTURE.on("Cumprod")
def cumulative_product(node: OpNode) -> Replacement:
    """Each round multiplies by the products that end twice as far back."""
    x, axis = node.inputs
    if not axis.is_constant or x.shape is None or node.attrs["exclusive"] or node.attrs["reverse"]:
        return None
    along = int(axis.array)

    def scan(x: tf.Tensor) -> tf.Tensor:
        length = dim(x, along)
        positions = tf.range(length)

        def step(distance: tf.Tensor, y: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            earlier = tf.gather(y, tf.maximum(positions - distance, 0), axis=along)
            reached = tf.reshape(positions >= distance, [-1] + [1] * (x.shape.rank - 1 - along % x.shape.rank))
            return distance * 2, tf.ensure_shape(tf.where(reached, y * earlier, y), x.shape)

        return tf.while_loop(lambda distance, y: distance < length, step, (1, x))[1]

    return trace(scan, x)


@STRUCTURE.on("LowerBound", "UpperBound")
def search_sorted(node: OpNode) -> Replacement:
    before = tf.less if node.op == "LowerBound" else tf.less_equal

    def count(edges: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(tf.cast(before(edges[:, None], values[:, :, None]), node.output.dtype), -1)

    return trace(count, *node.inputs)


@STRUCTURE.on("InvertPermutation")
def invert_permutation(node: OpNode) -> Replacement:
    return trace(
        lambda x: tf.scatter_nd(x[:, None], tf.range(dim(x, 0), dtype=x.dtype), tf.shape(x, x.dtype)), *node.inputs
    )


@STRUCTURE.on("TensorScatterAdd", "TensorScatterSub", "TensorScatterUpdate", "TensorScatterMax", "TensorScatterMin")
def scatter_into(node: OpNode) -> Replacement:
    def scatter(x: tf.Tensor, indices: tf.Tensor, updates: tf.Tensor) -> tf.Tensor:
        indices, depth = tf.cast(indices, tf.int32), indices.shape[-1]
        if node.op in ("TensorScatterAdd", "TensorScatterSub"):
            return x + tf.scatter_nd(indices, updates if node.op == "TensorScatterAdd" else -updates, dims(x))
        sizes = dims(x)
        count, width = math.prod(sizes[:depth]), math.prod(sizes[depth:])
        places = tf.reshape(tf.reduce_sum(indices * [math.prod(sizes[i + 1 : depth]) for i in range(depth)], -1), [-1])
        rows = tf.concat([tf.reshape(x, [count, width]), tf.reshape(updates, [dim(places, 0), width])], 0)
        places = tf.concat([tf.range(count), places], 0)
        if node.op == "TensorScatterUpdate":  # the last write to a place wins
            return tf.reshape(
                tf.gather(rows, tf.math.unsorted_segment_max(tf.range(dim(places, 0)), places, count)), sizes
            )
        best = tf.math.unsorted_segment_max if node.op == "TensorScatterMax" else tf.math.unsorted_segment_min
        return tf.reshape(best(rows, places, count), sizes)

    return trace(scatter, *node.inputs) if node.inputs[1].rank and node.inputs[1].shape[-1] else None


@STRUCTURE.on("MaxPool3D", "AvgPool3D")
def pool_in_two_steps(node: OpNode) -> Replacement:
    """A box is pooled over height and width, and then over depth."""
    window, strides = node.attrs["ksize"], node.attrs["strides"]

    def pool(x: tf.Tensor, axes: Sequence[int]) -> tf.Tensor:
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
def patches(node: OpNode) -> Replacement:
    if node.attrs["padding"] != b"VALID":
        return None
    window, strides, rates = (node.attrs[name][1:3] for name in ("ksizes", "strides", "rates"))

    def cuts(axis: int) -> list[slice]:
        last = (window[axis] - 1) * rates[axis]
        return [slice(start, (start - last) or None, strides[axis]) for start in range(0, last + 1, rates[axis])]

    return trace(lambda x: tf.concat([x[:, rows, columns] for rows in cuts(0) for columns in cuts(1)], 3), *node.inputs)


@STRUCTURE.on("Einsum")
def einsum_as_product(node: OpNode) -> Replacement:
    if any(x.shape is None for x in (*node.inputs, node.output)):
        return None
    equation = node.attrs["equation"].decode()
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    *operands, result = (
        term.replace("...", spare[len(spare) - (x.rank - len(term) + 3) :])
        for term, x in zip(equation.replace("->", ",").split(","), (*node.inputs, node.output), strict=True)
    )
    if any(len(set(term)) < len(term) for term in (*operands, result)):
        return None
    return trace(functools.partial(_contract, operands, result), *node.inputs)


def _contract(terms: list[str], result: str, *operands: tf.Tensor) -> tf.Tensor:
    def arranged(x: tf.Tensor, term: str, order: list[str]) -> tf.Tensor:
        """Sums over the axes that the order lacks, and transposes the rest."""
        if summed := [axis for axis, letter in enumerate(term) if letter not in order]:
            x = tf.reduce_sum(x, summed)
        kept = [letter for letter in term if letter in order]
        return tf.transpose(x, [kept.index(letter) for letter in order]) if kept != order else x

    if len(operands) == 1:
        return arranged(operands[0], terms[0], list(result))
    left, right = terms
    batch = [letter for letter in result if letter in left and letter in right]
    inner = [letter for letter in left if letter in right and letter not in result]
    rows = [letter for letter in result if letter not in right]
    columns = [letter for letter in result if letter not in left]

    def matrices(x: tf.Tensor, term: str, first: list[str], second: list[str]) -> tf.Tensor:
        size = dict(zip(term, dims(x), strict=True))
        shape = [math.prod([size[letter] for letter in group]) for group in (*batch, first, second)]
        return tf.reshape(arranged(x, term, batch + first + second), shape)

    y = tf.matmul(matrices(operands[0], left, rows, inner), matrices(operands[1], right, inner, columns))
    size = dict(zip(left + right, dims(operands[0]) + dims(operands[1]), strict=True))
    y = tf.reshape(y, dims(y)[:-2] + [size[letter] for letter in rows + columns])
    return arranged(y, "".join(batch + rows + columns), list(result))


def _separate_outputs(graph: InferenceGraph, is_step: bool = False) -> None:
    """Gives each output a tensor of its own, to carry its name: not an input, a constant or another output."""
    for position, value in enumerate(graph.outputs):
        if is_step and value is graph.inputs[position]:  # which a loop passes on without a copy
            continue
        if value.node is None or value in graph.outputs[:position]:
            tracer().layer = value.node.layer if value.node else "output"
            shape = fused("Shape", [value], (value.rank,))
            shape.dtype = "int32"
            graph.outputs[position] = fused("Reshape", [value, fixed_shape(value) or shape], value.shape)
    for node in graph.nodes():
        for body in node.bodies:
            _separate_outputs(body, is_step=node.op == "While" and body is node.bodies[1])


OWN_OUTPUTS = Pass("own-outputs", "return x, x -> return x, Reshape(x)", _separate_outputs)

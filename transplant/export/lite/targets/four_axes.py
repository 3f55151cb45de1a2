"""With fixed sizes, neighbouring axes that an operator treats alike can be one. The reshapes between then cancel."""

import itertools
import math
from collections.abc import Callable, Hashable

import numpy as np
import tensorflow as tf

from transplant.export.ir.graph import InferenceGraph, OpNode, OpValue, constant
from transplant.export.ir.passes import Pass, Replacement
from transplant.export.ir.tracing import fused, trace
from transplant.export.lite.builtin_ops import ELEMENTWISE
from transplant.export.lite.legalize.ranks import is_too_high
from transplant.export.runner import in_four_axes

FOUR_AXES = Pass("four-axes", "Transpose(x[1, 8, 8, 2, 3], [0, 1, 2, 4, 3]) -> Transpose(x[64, 2, 3], [0, 2, 1])")
MAX_AXES = 4


def _applies(node: OpNode) -> bool:
    return is_too_high(node) and all(x.is_static for x in (*node.inputs, *node.outputs))


def reshaped(x: OpValue, shape: tuple[int, ...] | list[int]) -> OpValue:
    if x.is_constant:
        return constant(x.array.reshape(shape))
    return fused("Reshape", [x, constant(shape, "int32")], tuple(shape))


def _runs(shape: tuple[int, ...], role: Callable[[int], Hashable]) -> list[list[int]]:
    return [list(run) for _, run in itertools.groupby((axis for axis, size in enumerate(shape) if size != 1), role)]


def _merged(shape: tuple[int, ...], runs: list[list[int]]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis] for axis in run) for run in runs)


def _aligned(x: OpValue, rank: int) -> tuple[int, ...]:
    return (1,) * (rank - x.rank) + tuple(x.shape)


def with_shape(node: OpNode, inputs: list[OpValue], shape: tuple[int, ...], **attrs: object) -> OpValue:
    result = node.but(inputs, **attrs)
    result.shape = shape
    return reshaped(result, node.output.shape)


def repeated(x: OpValue, shape: tuple[int, ...]) -> OpValue:
    """Broadcasts it, one run of axes at a time."""
    sizes = list(_aligned(x, len(shape)))
    if x.is_constant:
        return constant(np.broadcast_to(x.array, shape))
    for run in _runs(shape, lambda axis: sizes[axis] == 1):
        if sizes[run[0]] == 1:
            around = [1, math.prod(sizes[: run[0]]), 1, math.prod(sizes[run[0] :])]
            x = trace(tf.tile, reshaped(x, around), [1, 1, *_merged(shape, [run]), 1])
            sizes[run[0] : run[-1] + 1] = shape[run[0] : run[-1] + 1]
    return reshaped(x, shape)


@FOUR_AXES.on(*ELEMENTWISE, "Cast")
def elementwise(node: OpNode) -> Replacement:
    if not _applies(node):
        return None
    whole = node.output.shape
    shapes = [_aligned(x, len(whole)) for x in node.inputs]
    runs = _runs(whole, lambda axis: tuple(shape[axis] == 1 for shape in shapes))
    if len(runs) > MAX_AXES:
        return node.but([x if math.prod(x.shape) == 1 else repeated(x, whole) for x in node.inputs])
    ones = (1,) * (MAX_AXES - len(runs))
    inputs = [
        reshaped(x, ones + _merged(shape, runs)) if x.rank else x for x, shape in zip(node.inputs, shapes, strict=True)
    ]
    return with_shape(node, inputs, ones + _merged(whole, runs))


@FOUR_AXES.on("BroadcastTo")
def broadcast(node: OpNode) -> Replacement:
    return repeated(node.inputs[0], node.output.shape) if node.output.is_static and node.inputs[0].is_static else None


@FOUR_AXES.on("Tile")
def tile(node: OpNode) -> Replacement:
    x, counts = node.inputs
    if not _applies(node) or not counts.is_constant:
        return None
    spread = [size for pair in zip(counts.array.tolist(), x.shape, strict=True) for size in pair]
    return reshaped(
        repeated(reshaped(x, [size for length in x.shape for size in (1, length)]), tuple(spread)), node.output.shape
    )


@FOUR_AXES.on("Transpose")
def transpose(node: OpNode) -> Replacement:
    x, order = node.inputs
    if not _applies(node) or not order.is_constant:
        return None
    moved = [axis for axis in order.array.tolist() if x.shape[axis] != 1]
    kept = sorted(moved)
    runs = _runs(x.shape, lambda axis: moved.index(axis) - kept.index(axis))
    if len(runs) == x.rank:
        return None  # it takes several steps
    places = np.argsort([moved.index(run[0]) for run in runs]).astype("int32")
    return reshaped(trace(tf.transpose, reshaped(x, _merged(x.shape, runs)), places), node.output.shape)


@FOUR_AXES.on("Mean", "Sum", "Prod", "Max", "Min", "Any", "All")
def reduction(node: OpNode) -> Replacement:
    x, axes = node.inputs
    if not _applies(node) or not axes.is_constant:
        return None
    reduced = set(np.ravel(axes.array % x.rank).tolist())
    runs = _runs(x.shape, reduced.__contains__)
    if len(runs) > MAX_AXES:
        return None
    shape, first = (1,) * (MAX_AXES - len(runs)) + _merged(x.shape, runs), MAX_AXES - len(runs)
    own = [first + place for place, run in enumerate(runs) if run[0] in reduced]
    if not own:
        return reshaped(x, node.output.shape)
    result = tuple(1 if axis in own else size for axis, size in enumerate(shape))
    return with_shape(node, [reshaped(x, shape), constant(own, "int32")], result, keep_dims=True)


@FOUR_AXES.on("Dense")
def dense(node: OpNode) -> Replacement:
    if not _applies(node):
        return None
    (*leading, width), x = node.inputs[0].shape, node.inputs[0]
    rows = (1, math.prod(leading))
    return with_shape(node, [reshaped(x, (*rows, width)), *node.inputs[1:]], (*rows, node.output.shape[-1]))


@FOUR_AXES.on("Split", "SplitV")
def split(node: OpNode) -> Replacement:
    if not _applies(node):
        return None
    x, axis = node.inputs[::-1] if node.op == "Split" else node.inputs[::2]
    along = int(axis.array) % x.rank
    stops = np.cumsum([0, *(y.shape[along] for y in node.outputs)]).tolist()
    return trace(lambda x: [x[(*[slice(None)] * along, slice(*ends))] for ends in itertools.pairwise(stops)], x)


@FOUR_AXES.on("GatherV2")
def gather(node: OpNode) -> Replacement:
    """With a row of indices, as the accelerator takes them."""
    x, indices, axis = node.inputs
    if node.attrs["batch_dims"] or not all(one.is_static for one in (x, indices)) or not axis.is_constant:
        return None
    if indices.rank == 1 and not is_too_high(node):
        return None
    along, count = int(axis.array) % x.rank, math.prod(indices.shape)
    before, after = (
        ((), x.shape[1:])
        if (along, x.rank) == (0, 2)
        else ((1, math.prod(x.shape[:along])), (math.prod(x.shape[along + 1 :]),))
    )
    table = reshaped(x, (*before, x.shape[along], *after))
    return with_shape(
        node, [table, reshaped(indices, [count]), constant(len(before), "int32")], (*before, count, *after)
    )


def merge_ports(graph: InferenceGraph) -> list[str]:
    """In a graph of builtins. The accelerator takes no input or output of more axes either. Returns what to report."""
    changes, nodes = [], graph.nodes()
    for port in (x for x in (*graph.inputs, *graph.outputs) if x.rank > MAX_AXES and x.is_static):
        beside = [node for node in nodes if port in (*node.inputs, *node.outputs)]
        if all(node.op == "RESHAPE" for node in beside):
            changes.append(f"{port.shape} is {in_four_axes(port.shape)}")
            port.shape = in_four_axes(port.shape)
            if port.node:
                port.node.inputs[1] = constant(port.shape, "int32")
    return [f"inputs and outputs have four axes here, with the same bytes: {'; '.join(changes)}"] * bool(changes)

"""A batch of large pictures as a loop over single ones, whose activations stay in the cache."""

import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from transplant.export.ir.graph import LINEAR, InferenceGraph, OpNode, OpValue, constant
from transplant.export.ir.passes import Pass
from transplant.export.ir.tracing import fused, trace, tracer
from transplant.export.lite.builtin_ops import ELEMENTWISE

_MIN_ACTIVATION = 2**18  # elements of one item, from which a whole batch's no longer fit
_MAX_OUTPUT = 1 / 4  # of the largest activation, since each turn copies the outputs


def _spares_the_batch(axes: object, node: OpNode) -> bool:
    return axes is not None and not (np.asarray(axes) % node.inputs[0].rank == 0).any()


# Whether each item of the result comes from the same item of the inputs, given that all have the batch first.
_BY_ITEM: dict[str, Callable[[OpNode], bool]] = {
    **dict.fromkeys(ELEMENTWISE, lambda node: all(x.is_constant or x.rank == node.output.rank for x in node.inputs)),
    **dict.fromkeys(LINEAR, lambda node: all(x.is_constant for x in node.inputs[1:])),
    **dict.fromkeys(("Gelu", "HardSwish", "Prelu", "MaxPool", "AvgPool", "DepthToSpace", "SpaceToDepth"), bool),
    **dict.fromkeys(("ResizeBilinear", "ResizeNearestNeighbor", "Softmax", "Squeeze", "ExpandDims"), bool),
    **dict.fromkeys(("Mean", "Max", "Sum", "ConcatV2"), lambda node: _spares_the_batch(node.inputs[-1].array, node)),
    **dict.fromkeys(("Pad", "PadV2", "MirrorPad"), lambda node: not node.inputs[1].array[0].any()),
    "Normalize": lambda node: _spares_the_batch(node.attrs["axes"], node),
    "Transpose": lambda node: node.inputs[1].array[0] == 0,
    "Reshape": lambda node: _size(node.inputs[0]) == _size(node.output),
    "StridedSlice": lambda node: (
        bool(node.attrs["begin_mask"] & node.attrs["end_mask"] & 1) and node.inputs[3].array[0] == 1
    ),
}


def _size(x: OpValue) -> int:
    return math.prod(x.shape[1:])


def _pays(graph: InferenceGraph) -> bool:
    nodes = graph.nodes()
    values = [*graph.inputs, *graph.outputs, *(y for node in nodes for y in node.outputs)]
    if graph.inputs[1:] or not all(x.rank > 1 and x.shape[0] is None and all(x.shape[1:]) for x in values):
        return False
    if not all(node.op in _BY_ITEM and _BY_ITEM[node.op](node) for node in nodes):
        return False
    largest = max(map(_size, values))
    return largest >= _MIN_ACTIVATION and sum(map(_size, graph.outputs)) <= _MAX_OUTPUT * largest


def _loop(graph: InferenceGraph) -> None:
    if not _pays(graph):
        return
    tracer().layer = "each_item"
    (x,), nodes = graph.inputs, graph.nodes()
    count = trace(lambda x: tf.shape(x)[0], x)
    empty = [trace(lambda n, y=y: tf.zeros([n, *y.shape[1:]], y.dtype), count) for y in graph.outputs]
    first = [constant(0, "int32"), count, x, *empty]
    asked, taken, last = ([OpValue(one.dtype, one.shape) for one in first] for _ in range(3))
    place, _, batch, *stacks = taken
    items = {x: trace(lambda batch, place: tf.gather(batch, tf.reshape(place, [1])), batch, place)}
    for node in nodes:
        for old, new in zip(node.outputs, node.copy([items.get(x, x) for x in node.inputs]).outputs, strict=True):
            new.shape, items[old] = (1, *old.shape[1:]), new

    def with_item(stack: OpValue, item: OpValue) -> OpValue:
        start = trace(lambda place: tf.stack([place, *[0] * (item.rank - 1)]), place)
        return fused("DynamicUpdateSlice", [stack, item, start], stack.shape)

    ends = [trace(tf.add, place, 1), *taken[1:3], *map(with_item, stacks, (items[y] for y in graph.outputs))]
    bodies = [InferenceGraph(asked, [trace(tf.less, *asked[:2])]), InferenceGraph(taken, ends)]
    graph.outputs = OpNode("While", first, {}, last, tracer().layer, bodies).outputs[3:]
    graph.notes.append("A batch is run one item after the other, which keeps the activations in the cache.")


ONE_BY_ONE = Pass("one-by-one", "Conv(x[batch]) -> While(i < batch): y[i] = Conv(x[i])", _loop)

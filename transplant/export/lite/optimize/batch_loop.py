"""Runs a batch of large images as a loop over single images, whose activations stay in the cache.

The pass is used for `target="cpu"`. It rewrites the whole graph or nothing.
"""

import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from transplant._support.notes import Detail
from transplant.export.ir.graph import LINEAR_OPS, InferenceGraph, OpNode, OpValue, constant
from transplant.export.ir.passes import Pass
from transplant.export.ir.tracing import make_op, trace, tracer
from transplant.export.lite.builtin_ops import ELEMENTWISE

_MIN_ACTIVATION = 2**18  # From this many elements in one item's activation, a whole batch's no longer fit the cache.
_MAX_OUTPUT_SHARE = 1 / 4  # Each iteration copies the outputs, so they must be small beside the largest activation.


def _excludes_batch_axis(axes: ArrayLike | None, node: OpNode) -> bool:
    """Returns whether the axes are known, and none of them is axis 0 of the node's first input."""
    return axes is not None and not (np.asarray(axes) % node.inputs[0].rank == 0).any()


def _always(node: OpNode) -> bool:
    return True


def _slices_whole_batch(node: OpNode) -> bool:
    """Returns whether a StridedSlice has `:` for its first axis."""
    return bool(node.attrs["begin_mask"] & node.attrs["end_mask"] & 1) and node.inputs[3].array[0] == 1


# For each operator, a test of whether each item of its result depends only on the same item of its inputs. The tests
# assume that every computed tensor has the batch as its first axis.
_IS_PER_ITEM: dict[str, Callable[[OpNode], bool]] = {
    **dict.fromkeys(ELEMENTWISE, lambda node: all(x.is_constant or x.rank == node.output.rank for x in node.inputs)),
    **dict.fromkeys(LINEAR_OPS, lambda node: all(x.is_constant for x in node.inputs[1:])),
    **dict.fromkeys(("Gelu", "HardSwish", "Prelu", "MaxPool", "AvgPool", "DepthToSpace", "SpaceToDepth"), _always),
    **dict.fromkeys(("ResizeBilinear", "ResizeNearestNeighbor", "Softmax", "Squeeze", "ExpandDims"), _always),
    **dict.fromkeys(("Mean", "Max", "Sum", "ConcatV2"), lambda node: _excludes_batch_axis(node.inputs[-1].array, node)),
    **dict.fromkeys(("Pad", "PadV2", "MirrorPad"), lambda node: not node.inputs[1].array[0].any()),
    "Normalize": lambda node: _excludes_batch_axis(node.attrs["axes"], node),
    "Transpose": lambda node: node.inputs[1].array[0] == 0,
    "Reshape": lambda node: _item_size(node.inputs[0]) == _item_size(node.output),
    "StridedSlice": _slices_whole_batch,
}


def _item_size(x: OpValue) -> int:
    """Returns the number of elements in one item of the batch."""
    return math.prod(x.shape[1:])


def _should_loop(graph: InferenceGraph) -> bool:
    """Returns whether a loop over the batch is both valid and faster.

    It is valid if the graph has one input, every tensor has a dynamic first axis and no other, and no operator mixes
    items. It is faster if the activations are large and the outputs small.
    """
    nodes = graph.nodes()
    values = [*graph.inputs, *graph.outputs, *(y for node in nodes for y in node.outputs)]
    if len(graph.inputs) > 1 or not all(x.rank > 1 and x.shape[0] is None and all(x.shape[1:]) for x in values):
        return False
    if not all(node.op in _IS_PER_ITEM and _IS_PER_ITEM[node.op](node) for node in nodes):
        return False
    largest = max(map(_item_size, values))
    return largest >= _MIN_ACTIVATION and sum(map(_item_size, graph.outputs)) <= _MAX_OUTPUT_SHARE * largest


def _loop_over_batch(graph: InferenceGraph) -> None:
    """Moves the whole graph into the body of a loop that computes one item of the batch in each iteration.

    The loop carries the index, the batch size, the input, and for each output a buffer that starts as zeros.

    Example:
        y = f(x)  ->  y = zeros; for i in range(batch): y[i] = f(x[i : i + 1])
    """
    if not _should_loop(graph):
        return
    tracer().layer = "each_item"
    (x,) = graph.inputs
    batch_size = trace(lambda x: tf.shape(x)[0], x)
    buffers = [trace(lambda n, y=y: tf.zeros([n, *y.shape[1:]], y.dtype), batch_size) for y in graph.outputs]
    initial = [constant(0, "int32"), batch_size, x, *buffers]

    def new_loop_values() -> list[OpValue]:
        return [OpValue(value.dtype, value.shape) for value in initial]

    body = _build_body(graph, new_loop_values())
    condition_inputs = new_loop_values()
    condition = InferenceGraph(condition_inputs, [trace(tf.less, *condition_inputs[:2])])
    loop = OpNode("While", initial, {}, new_loop_values(), tracer().layer, [condition, body])
    graph.outputs = loop.outputs[3:]
    graph.notes.append(Detail("A batch is run one item after the other, which keeps the activations in the cache."))


def _build_body(graph: InferenceGraph, inputs: list[OpValue]) -> InferenceGraph:
    """Returns the loop's body: a copy of the graph for a batch of one, which writes its results into the buffers."""
    index, batch_size, batch, *buffers = inputs
    items = {graph.inputs[0]: trace(lambda batch, index: tf.gather(batch, tf.reshape(index, [1])), batch, index)}
    for node in graph.nodes():
        copy = node.copy([items.get(x, x) for x in node.inputs])
        for old, new in zip(node.outputs, copy.outputs, strict=True):
            new.shape = (1, *old.shape[1:])
            items[old] = new

    def write_item(buffer: OpValue, item: OpValue) -> OpValue:
        start = trace(lambda index: tf.stack([index, *[0] * (item.rank - 1)]), index)
        return make_op("DynamicUpdateSlice", [buffer, item, start], buffer.shape)

    next_index = trace(tf.add, index, 1)
    updated = [write_item(buffer, items[y]) for buffer, y in zip(buffers, graph.outputs, strict=True)]
    return InferenceGraph(inputs, [next_index, batch_size, batch, *updated])


BATCH_LOOP = Pass("batch-loop", "Conv(x[batch]) -> While(i < batch): y[i] = Conv(x[i])", _loop_over_batch)

"""Ways around the kernels that mishandle a tensor without elements, such as an empty batch."""

import tensorflow as tf

from transplant.export.ir.graph import InferenceGraph, OpNode, OpValue
from transplant.export.ir.passes import Pass, Replacement
from transplant.export.ir.tracing import trace
from transplant.layers.kernels.table import dim

EMPTY_TENSORS = Pass("empty-tensors", "ReverseV2(x) -> GatherV2(x, Range), where x may be empty")


@EMPTY_TENSORS.on("ReverseV2")
def reverse_by_gathering(node: OpNode) -> Replacement:
    """The kernel crashes the process where an axis after the reversed one is empty."""
    x, axes = node.inputs
    if not axes.is_constant or axes.array.size != 1 or not x.rank:
        return None
    axis = axes.array.item() % x.rank
    if all(x.shape[axis + 1 :]):
        return None
    return trace(lambda x: tf.gather(x, tf.range(dim(x, axis) - 1, -1, -1), axis=axis), x)


def _readable_outputs(graph: InferenceGraph) -> None:
    """Python cannot read an empty output whose size its operator learns only as it runs. It can read a copy."""
    may_be_empty = any(node.op in _SIZED_BY_VALUES for node in graph.nodes())
    for place, value in enumerate(graph.outputs):
        if value.node and (0 in (value.shape or ()) or (may_be_empty and not value.is_static)):
            attrs = {"SrcT": value.dtype, "DstT": value.dtype, "Truncate": False}
            graph.outputs[place] = OpNode(
                "Cast", [value], attrs, [OpValue(value.dtype, value.shape)], value.node.layer
            ).output


_SIZED_BY_VALUES = ("If", "While", "Where", "NonMaxSuppressionV4", "Unique")
READABLE_OUTPUTS = Pass("readable-outputs", "return Slice(x, count) -> return Cast(Slice(x, count))", _readable_outputs)

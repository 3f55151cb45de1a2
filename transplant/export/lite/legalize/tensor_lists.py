"""Replaces the TensorLists of loops, such as a recurrent layer's, with plain tensors that stack their items."""

import tensorflow as tf

from transplant.export.ir.graph import InferenceGraph, OpNode, OpValue
from transplant.export.ir.passes import Pass, Replacement, Rewriting
from transplant.export.ir.tracing import fused, tensor_of, trace, value_of
from transplant.layers.kernels.table import dim, dims

LISTS = Pass("list-operators", "TensorListGetItem(list, i) -> GatherV2(stack, i)")
LIST_OPS = tuple(f"TensorList{name}" for name in ("FromTensor", "Reserve", "GetItem", "SetItem", "Stack", "Length"))


def _lower(graph: InferenceGraph) -> None:
    nodes = [node for node in graph.all_nodes() if any(x.dtype == "variant" for x in (*node.inputs, *node.outputs))]
    if not nodes or any(node.op not in (*LIST_OPS, "While") for node in nodes):
        return
    items: dict[OpValue, OpValue] = {}  # for each list, one of its items
    links = []
    for node in nodes:
        if node.op == "While":
            test, step = node.bodies
            carried = zip(node.inputs, node.outputs, test.inputs, step.inputs, step.outputs, strict=True)
            links += [same for same in carried if same[0].dtype == "variant"]
        elif node.op == "TensorListFromTensor" and node.inputs[0].rank:
            items[node.output] = OpValue(node.inputs[0].dtype, node.inputs[0].shape[1:])
        elif node.op == "TensorListSetItem" and node.inputs[2].shape is not None:
            items[node.inputs[0]] = items[node.output] = node.inputs[2]
    for _ in links:  # enough rounds to reach through nested loops
        for same in links:
            if item := next((items[value] for value in same if value in items), None):
                items.update(dict.fromkeys(same, item))
    if any(x.dtype == "variant" and x not in items for node in nodes for x in (*node.inputs, *node.outputs)):
        return
    for value, item in items.items():
        value.dtype, value.shape, value.stand_in = item.dtype, (None,) * (item.rank + 1), None
    Rewriting().settle(graph, [LISTS])


TENSOR_LISTS = Pass("tensor-lists", "a While that carries a list -> one that carries its stacked items", _lower)


@LISTS.on("TensorListFromTensor", "TensorListStack")
def same_tensor(node: OpNode) -> Replacement:
    return node.inputs[0]


@LISTS.on("TensorListReserve")
def reserve(node: OpNode) -> Replacement:
    """The items' shape may not be known yet: the first write broadcasts to it."""
    ones = [1] * (node.output.rank - 1)
    return trace(lambda count: tf.zeros([count, *ones], node.output.dtype), node.inputs[1])


@LISTS.on("TensorListLength")
def length(node: OpNode) -> Replacement:
    return trace(lambda stack: dim(stack, 0), node.inputs[0])


@LISTS.on("TensorListGetItem")
def get_item(node: OpNode) -> Replacement:
    return trace(tf.gather, *node.inputs[:2])


@LISTS.on("TensorListSetItem")
def set_item(node: OpNode) -> Replacement:
    def updated(stack: tf.Tensor, index: tf.Tensor, item: tf.Tensor) -> tf.Tensor:
        stack = tf.broadcast_to(stack, [dim(stack, 0), *dims(item)])
        inputs = [stack, tf.expand_dims(item, 0), tf.stack([index, *[0] * item.shape.rank])]
        return tensor_of(fused("DynamicUpdateSlice", [value_of(x) for x in inputs], tuple(stack.shape)))

    return trace(updated, *node.inputs) if not node.attrs.get("resize_if_index_out_of_bounds") else None

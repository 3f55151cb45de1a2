"""Replaces the TensorLists of loops, such as a recurrent layer's, by plain tensors that stack their items.

TFLite has no builtins for lists. The pass first gives every list the type of its stack, and then runs the rules of this
module on the list operators.
"""

import tensorflow as tf

from transplant.export.ir.graph import InferenceGraph, OpNode, OpValue
from transplant.export.ir.passes import Pass, Replacement, Rewriter
from transplant.export.ir.tracing import make_op, tensor_of, trace, value_of
from transplant.layers.kernels.table import dim, dims

_LIST_OPERATORS = Pass("list-operators", "TensorListGetItem(list, i) -> GatherV2(stack, i)")
LIST_OPS = tuple(f"TensorList{name}" for name in ("FromTensor", "Reserve", "GetItem", "SetItem", "Stack", "Length"))


def _lower_lists(graph: InferenceGraph) -> None:
    """Turns every list in the graph and its bodies into a tensor whose first axis counts the items.

    It changes all lists or none: none if another operator than those of LIST_OPS or a loop touches a list, or if the
    dtype and rank of some list's items are unknown.

    Example:
        TensorListGetItem(TensorListFromTensor(x), i)  ->  GatherV2(x, i)
    """
    nodes = [node for node in graph.all_nodes() if _lists_of(node)]
    if not nodes or any(node.op not in (*LIST_OPS, "While") for node in nodes):
        return
    items = _infer_items(nodes)
    if any(x not in items for node in nodes for x in _lists_of(node)):
        return
    for value, item in items.items():
        value.dtype = item.dtype
        value.shape = (None,) * (item.rank + 1)
        value.tracer_tensor = None  # The tracer's tensor for this value still has the old dtype.
    Rewriter().run_to_fixed_point(graph, [_LIST_OPERATORS])


def _lists_of(node: OpNode) -> list[OpValue]:
    """Returns the node's inputs and outputs that are lists."""
    return [x for x in (*node.inputs, *node.outputs) if x.dtype == "variant"]


def _infer_items(nodes: list[OpNode]) -> dict[OpValue, OpValue]:
    """Maps each list to a value that has the dtype and rank of its items, as far as these nodes show them."""
    items: dict[OpValue, OpValue] = {}
    carried_lists = []  # for each list that a loop carries: its values before, after and inside the loop
    for node in nodes:
        if node.op == "While":
            condition, body = node.bodies
            carried = zip(node.inputs, node.outputs, condition.inputs, body.inputs, body.outputs, strict=True)
            carried_lists += [versions for versions in carried if versions[0].dtype == "variant"]
        elif node.op == "TensorListFromTensor" and node.inputs[0].rank:
            items[node.output] = OpValue(node.inputs[0].dtype, node.inputs[0].shape[1:])
        elif node.op == "TensorListSetItem" and node.inputs[2].shape is not None:
            items[node.inputs[0]] = items[node.output] = node.inputs[2]
    for _ in carried_lists:  # These are enough rounds to reach through nested loops.
        for versions in carried_lists:
            item = next((items[value] for value in versions if value in items), None)
            if item is not None:
                items.update(dict.fromkeys(versions, item))
    return items


TENSOR_LISTS = Pass("tensor-lists", "a While that carries a list -> one that carries its stacked items", _lower_lists)


@_LIST_OPERATORS.on("TensorListFromTensor", "TensorListStack")
def remove_list_conversion(node: OpNode) -> Replacement:
    """Removes a conversion between a list and its stack, which are now the same tensor.

    Example:
        TensorListFromTensor(x), TensorListStack(x)  ->  x
    """
    return node.inputs[0]


@_LIST_OPERATORS.on("TensorListReserve")
def reserve_as_zeros(node: OpNode) -> Replacement:
    """Replaces a new list by a stack of zeros.

    The items' shape may not be known yet. So each item starts with axes of length 1, and the first write broadcasts
    them.

    Example:
        TensorListReserve(count)  ->  zeros[count, 1, 1]
    """
    ones = [1] * (node.output.rank - 1)
    return trace(lambda count: tf.zeros([count, *ones], node.output.dtype), node.inputs[1])


@_LIST_OPERATORS.on("TensorListLength")
def length_as_size(node: OpNode) -> Replacement:
    """Replaces a list's length by the size of its stack's first axis.

    Example:
        TensorListLength(stack)  ->  Shape(stack)[0]
    """
    return trace(lambda stack: dim(stack, 0), node.inputs[0])


@_LIST_OPERATORS.on("TensorListGetItem")
def get_item_as_gather(node: OpNode) -> Replacement:
    """Reads an item with a gather along the stack's first axis.

    Example:
        TensorListGetItem(stack, i)  ->  GatherV2(stack, i)
    """
    return trace(tf.gather, *node.inputs[:2])


@_LIST_OPERATORS.on("TensorListSetItem")
def set_item_as_update(node: OpNode) -> Replacement:
    """Writes an item into the stack, after broadcasting the stack to the item's shape. A list that may grow is left.

    Example:
        TensorListSetItem(stack, i, item)  ->  DynamicUpdateSlice(BroadcastTo(stack), item[None], [i, 0, 0])
    """

    def update(stack: tf.Tensor, index: tf.Tensor, item: tf.Tensor) -> tf.Tensor:
        stack = tf.broadcast_to(stack, [dim(stack, 0), *dims(item)])
        inputs = [stack, tf.expand_dims(item, 0), tf.stack([index, *[0] * item.shape.rank])]
        return tensor_of(make_op("DynamicUpdateSlice", [value_of(x) for x in inputs], tuple(stack.shape)))

    return trace(update, *node.inputs) if not node.attrs.get("resize_if_index_out_of_bounds") else None

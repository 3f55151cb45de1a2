"""What is left of a loop's TensorLists once it is unrolled: every index is a constant."""

import tensorflow as tf

from transplant.export.ir.graph import OpNode, OpValue
from transplant.export.ir.passes import Pass, Replacement
from transplant.export.ir.tracing import trace

KNOWN_LISTS = Pass("known-lists", "TensorListGetItem(TensorListFromTensor(x), 2) -> x[2]")


@KNOWN_LISTS.on("TensorListGetItem")
def item_of_a_tensor(node: OpNode) -> Replacement:
    items, index = node.inputs[:2]
    is_known = items.op == "TensorListFromTensor" and index.is_constant
    return trace(lambda x: x[int(index.array)], items.node.inputs[0]) if is_known else None


@KNOWN_LISTS.on("TensorListStack")
def stack_of_what_was_written(node: OpNode) -> Replacement:
    items, written = node.inputs[0], dict[int, OpValue]()
    while items.op == "TensorListSetItem" and items.node.inputs[1].is_constant:
        items, index, item = items.node.inputs
        written.setdefault(int(index.array), item)
    if items.op != "TensorListReserve" or items.node.inputs[1].array != len(written) or not written:
        return None
    return trace(tf.stack, [written[index] for index in range(len(written))])


@KNOWN_LISTS.on("StridedSlice")
def one_of_a_stack(node: OpNode) -> Replacement:
    """So that only the last step's result is kept, where only that is read."""
    x, begin = node.inputs[:2]
    if x.op != "Pack" or x.node.attrs["axis"] or not begin.is_constant or begin.shape != (1,):
        return None
    return x.node.inputs[begin.array.item()] if node.attrs["shrink_axis_mask"] else None

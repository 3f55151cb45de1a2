"""Removes the TensorLists that remain of a loop after it has been unrolled.

A recurrent layer reads its steps from one list and writes its results to another. After unrolling, every index is a
constant, so plain slices and a stack can do the same.
"""

import tensorflow as tf

from transplant.export.ir.graph import OpNode, OpValue
from transplant.export.ir.passes import Pass, Replacement
from transplant.export.ir.tracing import trace

UNROLLED_LISTS = Pass("unrolled-lists", "TensorListGetItem(TensorListFromTensor(x), 2) -> x[2]")


@UNROLLED_LISTS.on("TensorListGetItem")
def read_item_by_slice(node: OpNode) -> Replacement:
    """Reads an item of a list that was made from a tensor by slicing that tensor, if the index is a constant.

    Example:
        TensorListGetItem(TensorListFromTensor(x), 2)  ->  x[2]
    """
    items, index = node.inputs[:2]
    is_known = items.op == "TensorListFromTensor" and index.is_constant
    return trace(lambda x: x[int(index.array)], items.node.inputs[0]) if is_known else None


@UNROLLED_LISTS.on("TensorListStack")
def stack_written_items(node: OpNode) -> Replacement:
    """Stacks a list's items directly, if every position of a new list was written at a constant index.

    The writes are visited from the last to the first, so the last write to a position wins.

    Example:
        TensorListStack(SetItem(SetItem(TensorListReserve(2), 0, a), 1, b))  ->  Pack(a, b)
    """
    items = node.inputs[0]
    written: dict[int, OpValue] = {}
    while items.op == "TensorListSetItem" and items.node.inputs[1].is_constant:
        items, index, item = items.node.inputs
        written.setdefault(int(index.array), item)
    if items.op != "TensorListReserve" or items.node.inputs[1].array != len(written) or not written:
        return None
    return trace(tf.stack, [written[index] for index in range(len(written))])


@UNROLLED_LISTS.on("StridedSlice")
def pick_stacked_item(node: OpNode) -> Replacement:
    """Replaces one item of a stack by the value that was stacked there.

    If a model reads only a loop's last step, the results of the other steps then need not be kept.

    Example:
        Pack(a, b, c)[-1]  ->  c
    """
    x, begin = node.inputs[:2]
    if x.op != "Pack" or x.node.attrs["axis"] or not begin.is_constant or begin.shape != (1,):
        return None
    return x.node.inputs[begin.array.item()] if node.attrs["shrink_axis_mask"] else None

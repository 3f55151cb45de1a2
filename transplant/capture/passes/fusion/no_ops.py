"""Removes operators that change nothing, and replaces constant tables that only hold a count or one number.

Transformer libraries build their masks and position ids from such steps. These patterns match by structure, and each
replacement gives the same values as the original.
"""

from typing import NamedTuple

import numpy as np

from transplant.capture.passes.fusion.editor import GraphEditor
from transplant.ir import Expression, GraphValue, Node, sizes

_NEUTRAL_ELEMENTS = {
    "add": 0,
    "sub": 0,
    "mul": 1,
    "div": 1,
    "bitwise_and": 1,
    "logical_and": 1,
    "bitwise_or": 0,
    "logical_or": 0,
}
_NOT_COMMUTATIVE = ("sub", "div")
_BITWISE = ("bitwise_and", "bitwise_or")  # The table above holds for these on booleans: `6 & 1` is not 6.


class _Count(NamedTuple):
    """Describes a tensor that holds 0, 1, 2, ... along one axis, and has length 1 on all others."""

    axis: int
    end: int | Expression  # the number of items


def _as_count(editor: GraphEditor, value: GraphValue) -> _Count | None:
    """Recognizes an int64 `arange(end)` behind any number of `unsqueeze` calls."""
    arange = editor.producer(editor.skip(value, "unsqueeze"), "arange")
    if arange is None or arange.arguments["start"] != 0 or "step" in arange.arguments or value.dtype != "int64":
        return None
    long_axes = [axis for axis, length in enumerate(value.shape) if length != 1]
    return _Count(long_axes[0], arange.arguments["end"]) if len(long_axes) == 1 else None


def remove_neutral_operand(editor: GraphEditor, node: Node) -> GraphValue | None:
    """Replaces a binary operator by one operand, if the other is the operator's neutral element.

        x + 0,  1 * x,  x / 1,  mask & True    ->    x
        mask & (arange(n) >= 0)[None]          ->    mask, expanded to length n if it has length 1 there

    The result must have the dtype of `x`, so `ids * 1.0` stays: it converts integers to floats.
    """
    if node.type not in _NEUTRAL_ELEMENTS or len(node.arguments) != 2:
        return None
    neutral = _NEUTRAL_ELEMENTS[node.type]
    (result,) = node.outputs
    left, right = node.arguments.values()
    orders = [(left, right)] if node.type in _NOT_COMMUTATIVE else [(left, right), (right, left)]
    for x, other in orders:
        if not isinstance(x, GraphValue) or x.dtype != result.dtype or (node.type in _BITWISE and x.dtype != "bool"):
            continue
        if editor.constant_number(other) == neutral and editor.shape(x) == editor.shape(result):
            return x
        if neutral == 1 and x.dtype == "bool" and x.shape:
            count = _count_in_true_comparison(editor, other)
            if count is not None:
                return _broadcast_along_count(editor, x, other, count, result)
    return None


def _count_in_true_comparison(editor: GraphEditor, value: object) -> _Count | None:
    """Recognizes `arange(n) >= 0`, which is true everywhere, and returns its count."""
    comparison = editor.producer(value, "ge")
    if comparison is None or comparison.arguments["other"] != 0:
        return None
    return _as_count(editor, comparison.arguments["input"])


def _broadcast_along_count(
    editor: GraphEditor, x: GraphValue, all_true: GraphValue, count: _Count, result: GraphValue
) -> GraphValue | None:
    """Returns `x` in the shape of `result`, which is `x` broadcast with `all_true`, the comparison of a count.

    Returns None unless `x` has that shape already, or all three have one rank and `x` only lacks the count's axis.
    """
    shape = editor.shape(x)
    wanted = editor.shape(result)
    if shape == wanted:
        return x
    if not len(shape) == len(all_true.shape) == len(wanted) or shape[count.axis] != 1:
        return None
    size = [-1 if length == wanted_length else count.end for length, wanted_length in zip(shape, wanted, strict=True)]
    return editor.add("expand", result, input=x, size=size)


def remove_identity_indexing(editor: GraphEditor, node: Node) -> GraphValue | None:
    """Replaces advanced indexing that reads every element in its original order. It can only add axes of length 1.

        x[arange(n)[:, None, None], arange(t)]    ->    x[:, None]        (for x of shape [n, t])

    Each axis of `x` must be indexed by a count of its full length, and the counts must lie on different axes of the
    result, in the same order. Otherwise the indexing would cut, take a diagonal or transpose.
    """
    if node.type != "index":
        return None
    x: GraphValue = node.arguments["input"]
    indices = node.arguments["indices"]
    if len(indices) != len(x.shape):
        return None
    result_rank = len(node.outputs[0].shape)
    result_axes = []  # where each axis of `x` lies in the result
    for index, length in zip(indices, editor.shape(x), strict=True):
        count = _as_count(editor, index) if isinstance(index, GraphValue) else None
        if count is None or editor.shape(index)[count.axis] != length:
            return None
        result_axes.append(count.axis + result_rank - len(index.shape))  # Broadcasting aligns the last axes.
    if result_axes != sorted(set(result_axes)):
        return None
    for axis in range(result_rank):
        if axis not in result_axes:
            x = editor.add("unsqueeze", x, [*x.shape[:axis], 1, *x.shape[axis:]], input=x, dim=axis)
    return x


def replace_table_prefix(editor: GraphEditor, node: Node) -> GraphValue | None:
    """Replaces the first items of a constant int64 row that holds a count or one number, by a computation of them.

        tensor([[0, 1, ..., 511]])[:, :t]                              ->    arange(min(t, 512))[None]
        gather(tensor([[0, ..., 0]]), 1, arange(min(t, 512))[None])    ->    full([1, min(t, 512)], 0)

    BERT keeps its position ids and token types in such rows. The `min` keeps the length that the slice would have for
    a longer input.
    """
    if node.type not in ("slice", "gather") or node.arguments.get("dim") not in (1, -1):
        return None
    table = editor.producer(node.arguments.get("input"), "tensor")
    if table is None:
        return None
    data = table.arguments["data"]
    if data.dtype != np.int64 or data.shape != (1, data.size):
        return None
    length = _gathered_length(editor, node, data.size) if node.type == "gather" else _sliced_length(node, data.size)
    if length is None:
        return None
    (result,) = node.outputs
    if np.ptp(data) == 0:
        return editor.add("full", result, size=[1, length], fill_value=data.item(0), dtype="int64")
    if np.array_equal(data[0], np.arange(data.size)):
        count = editor.add("arange", result, result.shape[1:], start=0, end=length)
        return editor.add("unsqueeze", result, input=count, dim=0)
    return None


def _gathered_length(editor: GraphEditor, gather: Node, table_length: int) -> Expression | None:
    """Returns the length of a gather's index if that is `arange(min(..., table_length))`, and so stays in range."""
    count = _as_count(editor, gather.arguments["index"])
    if count is None or not isinstance(count.end, Expression):
        return None
    formula = count.end.formula
    return count.end if sizes.operation_name(formula) == "min" and table_length in formula.args else None


def _sliced_length(node: Node, table_length: int) -> Expression | None:
    """Returns `min(t, table_length)` for a slice `[:t]`, if `t` is the length of some axis and so is not negative."""
    end = node.arguments.get("end")
    if node.arguments.keys() != {"input", "dim", "end"} or not isinstance(end, Expression):
        return None
    if not (end.formula.is_Symbol or sizes.operation_name(end.formula) == "size"):
        return None
    return sizes.expression(sizes.apply("min", end.formula, table_length))

"""Operators that do nothing, and lookups of what is only a count."""

import numpy as np

from transplant.capture.passes.fusion.editor import Editor
from transplant.ir import Expression, GraphValue, Node, sizes

_NEUTRAL = {
    "add": 0,
    "sub": 0,
    "mul": 1,
    "div": 1,
    "bitwise_and": 1,
    "logical_and": 1,
    "bitwise_or": 0,
    "logical_or": 0,
}


def neutral_operand(edit: Editor, node: Node) -> GraphValue | None:
    """x + 0 -> x"""
    if node.type not in _NEUTRAL or len(node.arguments) != 2:
        return None
    (result,), pair = node.outputs, list(node.arguments.values())
    for x, other in [pair, pair[::-1]][: 1 if node.type in ("sub", "div") else 2]:
        if not isinstance(x, GraphValue) or x.dtype != result.dtype or ("wise" in node.type and x.dtype != "bool"):
            continue
        if edit.number(other) == _NEUTRAL[node.type] and edit.shape(x) == edit.shape(result):
            return x
        if _NEUTRAL[node.type] and x.dtype == "bool" and _is_true_throughout(edit, other) and x.shape:
            return _broadcast(edit, x, other, result)
    return None


def _is_true_throughout(edit: Editor, value: GraphValue) -> bool:
    test = edit.made_by(value, "ge")
    return bool(test and test.arguments["other"] == 0 and _counted_axis(edit, test.arguments["input"]))


def _broadcast(edit: Editor, x: GraphValue, other: GraphValue, result: GraphValue) -> GraphValue | None:
    own, wanted = edit.shape(x), edit.shape(result)
    if own == wanted or len(own) != len(wanted) or len(other.shape) != len(wanted):
        return x if own == wanted else None
    test = edit.makers[other]
    axis, count = _counted_axis(edit, test.arguments["input"]) or (0, test)
    size = [count.arguments["end"] if own[place] != wanted[place] else -1 for place in range(len(own))]
    return edit.add("expand", result, input=x, size=size) if own[axis] == 1 else None


def _counted_axis(edit: Editor, value: GraphValue) -> tuple[int, Node] | None:
    """Where the value is 0, 1, 2... along one axis, and has no other: that axis, and the `arange`."""
    count = edit.made_by(edit.before(value, "unsqueeze"), "arange")
    axes = [axis for axis, length in enumerate(value.shape) if length != 1]
    is_plain = count and count.arguments["start"] == 0 and "step" not in count.arguments and value.dtype == "int64"
    return (axes[0], count) if count and is_plain and len(axes) == 1 else None


def lookup_of_everything(edit: Editor, node: Node) -> GraphValue | None:
    """x[arange(n)[:, None, None], arange(t)] -> x[:, None]"""
    if node.type != "index" or len(indices := node.arguments["indices"]) != len(node.arguments["input"].shape):
        return None
    x: GraphValue = node.arguments["input"]
    shape, axes = edit.shape(node.outputs[0]), []
    for index, length in zip(indices, edit.shape(x), strict=True):
        counted = _counted_axis(edit, index) if isinstance(index, GraphValue) else None
        if not counted or edit.shape(index)[counted[0]] != length:
            return None
        axes.append(counted[0] + len(shape) - len(index.shape))
    if axes != sorted(set(axes)):
        return None
    for axis in (axis for axis in range(len(shape)) if axis not in axes):
        x = edit.add("unsqueeze", x, [*x.shape[:axis], 1, *x.shape[axis:]], input=x, dim=axis)
    return x


def start_of_a_table(edit: Editor, node: Node) -> GraphValue | None:
    """tensor([[0, 1, ..., 511]])[:, :t] -> arange(min(t, 512))[None], and likewise for a table of one number"""
    table = edit.made_by(node.arguments.get("input"), "tensor") if node.type in ("slice", "gather") else None
    if not table or (data := table.arguments["data"]).dtype != np.int64 or data.shape != (1, data.size):
        return None
    (result,), given = node.outputs, node.arguments
    if given.get("dim") not in (1, -1):
        return None
    if node.type == "gather":
        counted = _counted_axis(edit, given["index"])
        end = counted and counted[1].arguments["end"]
        is_within = (
            isinstance(end, Expression) and type(end.formula).__name__ == "min" and data.size in end.formula.args
        )
    else:
        end = given.get("end")
        is_a_length = isinstance(end, Expression) and (end.formula.is_Symbol or type(end.formula).__name__ == "size")
        is_within = is_a_length and given.keys() == {"input", "dim", "end"}
        end = sizes.expression(sizes.apply("min", end.formula, data.size)) if end and is_within else None
    if is_within and not np.ptp(data):
        return edit.add("full", result, size=[1, end], fill_value=data.item(0), dtype="int64")
    if is_within and np.array_equal(data[0], np.arange(data.size)):
        return edit.add(
            "unsqueeze", result, input=edit.add("arange", result, result.shape[1:], start=0, end=end), dim=0
        )
    return None

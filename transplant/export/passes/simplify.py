"""Rewrites that drop needless operators and shape arithmetic, and give the rest one spelling."""

from typing import cast

import numpy as np
import tensorflow as tf

from transplant.export.ir.graph import OpNode, OpValue, constant, fixed_shape
from transplant.export.ir.passes import Pass, Replacement
from transplant.export.ir.tracing import call_op, trace
from transplant.layers.kernels.table import dims

SIMPLIFY = Pass("simplify", "Transpose(Transpose(x)) -> x")
RESHAPES = ("Reshape", "Squeeze", "ExpandDims")


@SIMPLIFY.on("Add", "BiasAdd")
def one_addition(node: OpNode) -> Replacement:
    """Keras also spells a sum as a BiasAdd where its second operand varies only along axis 1."""
    x, other = node.inputs
    if node.attrs.get("data_format") == b"NCHW":
        if x.shape is None:
            return None
        other = trace(tf.reshape, other, [-1, *[1] * (x.rank - 2)])
    return node.becomes("AddV2", [x, other])


@SIMPLIFY.on("Sub")
def subtracted_constant(node: OpNode) -> Replacement:
    x, other = node.inputs
    if other.is_constant and other.dtype == "float32":
        return node.becomes("AddV2", [x, constant(-other.array)])
    return None


@SIMPLIFY.on("AddV2", "Mul", "Maximum", "Minimum")
def constant_comes_second(node: OpNode) -> Replacement:
    first, second = node.inputs
    return node.but([second, first]) if first.is_constant and not second.is_constant else None


@SIMPLIFY.on("AddV2", "Mul", "RealDiv", "Pow")
def neutral_constant(node: OpNode) -> Replacement:
    x, other = node.inputs
    if not other.is_constant or x.shape is None or x.shape != node.output.shape:
        return None
    return x if np.all(other.array == (0 if node.op == "AddV2" else 1)) else None


@SIMPLIFY.on("Cast")
def cast_to_itself(node: OpNode) -> Replacement:
    return node.inputs[0] if node.inputs[0].dtype == node.output.dtype else None


@SIMPLIFY.on("MatMul", "BatchMatMulV2")
def product_of_nothing(node: OpNode) -> Replacement:
    """A layer of width 0. TFLite's kernel leaves the result unwritten, and TensorFlow's fused one aborts."""
    x, y = node.inputs
    is_plain = not any(node.attrs.get(turn) for turn in ("transpose_a", "adj_x")) and y.rank == 2 and x.rank >= 2
    if not is_plain or y.shape.count(0) == 0 or node.output.shape[-1] is None:
        return None
    return trace(lambda x: tf.zeros([*dims(x)[:-1], node.output.shape[-1]], x.dtype), x)


@SIMPLIFY.on("NotEqual")
def truth_of_a_truth(node: OpNode) -> Replacement:
    x, zero = node.inputs
    is_truth = x.op == "Cast" and x.node.inputs[0].dtype == "bool" and zero.is_constant and not zero.rank
    return x.node.inputs[0] if is_truth and zero.array == 0 else None


@SIMPLIFY.on("SelectV2")
def choice_between_equals(node: OpNode) -> Replacement:
    """A padding row's way to stop its gradient. A free axis of the condition could still widen the result."""
    condition, x, other = node.inputs
    if x is not other or x.shape is None or x.shape != node.output.shape or condition.shape is None:
        return None
    return x if condition.is_static else None


@SIMPLIFY.on("Pad", "PadV2", "MirrorPad")
def plain_padding(node: OpNode) -> Replacement:
    x, amounts, *fill = node.inputs
    if amounts.is_constant and not amounts.array.any():
        return x
    if fill and fill[0].is_constant and fill[0].array == 0:
        return node.becomes("Pad", [x, amounts])
    return None


@SIMPLIFY.on("StridedSlice")
def slice_of_everything(node: OpNode) -> Replacement:
    x, *bounds = node.inputs
    if x.shape is None or x.shape != node.output.shape or not all(bound.is_constant for bound in bounds):
        return None
    if any(node.attrs[f"{mask}_mask"] for mask in ("ellipsis", "new_axis", "shrink_axis")):
        return None
    for axis, (begin, _, step) in enumerate(zip(*(bound.array for bound in bounds), strict=True)):
        is_open = (begin == 0 or node.attrs["begin_mask"] >> axis & 1) and node.attrs["end_mask"] >> axis & 1
        if step != 1 or (x.shape[axis] is None and not is_open):
            return None
    return x


@SIMPLIFY.on("Transpose")
def needless_transpose(node: OpNode) -> Replacement:
    x, order = node.inputs
    if not order.is_constant or x.shape is None:
        return None
    if x.op == "Transpose" and x.node.inputs[1].is_constant:
        return node.but([x.node.inputs[0], constant(x.node.inputs[1].array[order.array])])
    if list(order.array) == list(range(x.rank)):
        return x
    moved = [axis for axis in order.array if x.shape[axis] != 1]
    return _reshaped(node, x) if moved == sorted(moved) else None


@SIMPLIFY.on(*RESHAPES)
def needless_reshape(node: OpNode) -> Replacement:
    """With at most one free axis, the target is a constant that holds -1, and earlier reshapes do not matter."""
    x = node.inputs[0]
    if node.op == "ExpandDims" and x.op == "Squeeze" and node.inputs[1].is_constant:
        axes = [axis % node.output.rank for axis in x.node.attrs["squeeze_dims"]]
        if axes == [node.inputs[1].array.item() % node.output.rank]:
            return cast(OpValue, x.node.inputs[0])
    if node.op == "Reshape" and (x.op in RESHAPES or not node.inputs[1].is_constant or x.shape == node.output.shape):
        return _reshaped(node, x.node.inputs[0] if x.op in RESHAPES else x)
    return None


def _reshaped(node: OpNode, x: OpValue) -> OpValue | None:
    shape = fixed_shape(node.output)
    return shape and (x if node.output.shape == x.shape else node.becomes("Reshape", [x, shape]))


@SIMPLIFY.on("GatherV2")
def look_up_without_wrapping(node: OpNode) -> Replacement:
    """Keras counts negative ids from the end, and a steep leaky ReLU before it undoes that. A gather needs neither."""
    table, wrapped, axis = node.inputs
    if wrapped.op != "SelectV2" or not axis.is_constant or not table.is_static:
        return None
    rows, (test, shifted, narrow) = table.shape[int(axis.array)], wrapped.node.inputs
    if not (_applies(test, "Less", narrow, 0) and _applies(shifted, "AddV2", narrow, rows)):
        return None
    steep = _before_cast(narrow)
    if steep.op != "LeakyRelu" or steep.node.attrs["alpha"] < rows + 1:
        return None
    ids = _before_cast(steep.node.inputs[0])
    return node.but([table, ids, axis]) if ids.dtype in ("int32", "int64") else None


def _applies(value: OpValue, op: str, x: OpValue, number: int) -> bool:
    """Whether the value is `op(x, number)`."""
    return value.op == op and value.node.inputs[0] is x and np.array_equal(value.node.inputs[1].array, number)


def _before_cast(value: OpValue) -> OpValue:
    return value.node.inputs[0] if value.op == "Cast" else value


@SIMPLIFY.on("ConcatV2")
def join_without_empty_parts(node: OpNode) -> Replacement:
    *parts, axis = node.inputs
    kept = [part for part in parts if not (axis.is_constant and part.rank and part.shape[int(axis.array)] == 0)]
    return trace(tf.concat, kept, axis) if 0 < len(kept) < len(parts) else None


@SIMPLIFY.on("BroadcastTo")
def broadcast_to_itself(node: OpNode) -> Replacement:
    x = node.inputs[0]
    return x if x.is_static and x.shape == node.output.shape else None


@SIMPLIFY.on("ConcatV2")
def token_before_a_batch(node: OpNode) -> Replacement:
    """Joining a class token, repeated for a free batch, needs the batch's size. Padding and adding does not."""
    *parts, axis = node.inputs
    tokens = {part: _repeated_constant(part) for part in parts}
    others = [part for part in parts if tokens[part] is None]
    if len(others) != 1 or len(parts) == 1 or not axis.is_constant or node.output.dtype != "float32":
        return None
    x, along = others[0], int(axis.array)
    if any(part.shape is None or part.shape[along] is None for part in parts):
        return None
    known = [token for token in tokens.values() if token is not None]
    shape = list(np.broadcast_shapes((1,) * x.rank, *(_without(token, x.rank, along) for token in known)))
    pieces = []
    for part in parts:
        shape[along] = part.shape[along]
        pieces.append(np.broadcast_to(np.asarray(0 if part is x else tokens[part], "float32"), shape))
    amounts = [[0, 0] for _ in shape]
    amounts[along] = [
        sum(p.shape[along] for p in side) for side in (parts[: parts.index(x)], parts[parts.index(x) + 1 :])
    ]
    return trace(lambda x, added: tf.pad(x, amounts) + added, x, constant(np.concatenate(pieces, along)))


def _repeated_constant(value: OpValue) -> np.ndarray | None:
    """The array that this value only repeats, or None."""
    if value.op == "Fill":
        return cast(np.ndarray | None, value.node.inputs[1].array)
    if value.op not in ("BroadcastTo", "Tile") or (array := value.node.inputs[0].array) is None or value.shape is None:
        return None
    sizes = zip(array.shape[::-1], value.shape[::-1], strict=False)
    return array if value.op == "BroadcastTo" or all(size in (1, tiled) for size, tiled in sizes) else None


def _without(array: np.ndarray, rank: int, axis: int) -> tuple[int, ...]:
    shape = [1] * (rank - array.ndim) + list(array.shape)
    shape[axis] = 1
    return tuple(shape)


@SIMPLIFY.on("AddV2", "Mul", "Relu", "Relu6", "LeakyRelu", "Sigmoid", "Tanh")
def stay_in_2d(node: OpNode) -> Replacement:
    """A 1-D convolution runs as a 2-D one. Squeezing later lets what follows fold into it."""
    x, *others = node.inputs
    if x.op != "Squeeze" or x.uses > 1 or x.rank != 3 or x.node.attrs["squeeze_dims"] not in ([1], [-3]):
        return None
    if not all(
        other.is_constant and other.rank <= 3 and other.array.size in (1, *other.shape[-1:]) for other in others
    ):
        return None
    flat = [constant(other.array.reshape(other.shape[-1:])) for other in others]
    return trace(lambda *xs: tf.squeeze(call_op(node.op, xs, node.attrs)[0], [1]), x.node.inputs[0], *flat)


@SIMPLIFY.on("ExpandDims")
def pad_in_2d(node: OpNode) -> Replacement:
    x, axis = node.inputs
    if x.op != "Pad" or x.uses > 1 or x.rank != 3 or not (axis.is_constant and x.node.inputs[1].is_constant):
        return None
    amounts = np.insert(x.node.inputs[1].array, axis.array.item() % 4, 0, axis=0)
    return trace(lambda x, axis: tf.pad(tf.expand_dims(x, axis), amounts), x.node.inputs[0], axis)


@SIMPLIFY.on("Cast")
def cast_of_a_widened_number(node: OpNode) -> Replacement:
    x = node.inputs[0]
    is_widened = x.op == "Cast" and (x.node.inputs[0].dtype, x.dtype) in (("int32", "int64"), ("float32", "float64"))
    return trace(tf.cast, x.node.inputs[0], node.output.dtype) if is_widened else None

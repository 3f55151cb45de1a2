"""Canonicalization: removes needless operators and shape arithmetic, and writes equivalent operators in one way.

Other passes rely on the result: for example, a sum is always AddV2, and its constant operand comes second. Most steps
of a pipeline include this pass, to clean up after the others.
"""

from typing import cast

import numpy as np
import tensorflow as tf

from transplant.export.ir.graph import OpNode, OpValue, constant, reshape_operand_for
from transplant.export.ir.passes import Pass, Replacement
from transplant.export.ir.tracing import apply_activation, call_op, trace
from transplant.layers.kernels.table import dims

SIMPLIFY = Pass("simplify", "Transpose(Transpose(x)) -> x")
RESHAPES = ("Reshape", "Squeeze", "ExpandDims")


@SIMPLIFY.on("Add", "BiasAdd")
def canonicalize_addition(node: OpNode) -> Replacement:
    """Replaces the other addition operators by AddV2.

    Keras also emits a channels-first BiasAdd for a sum whose second operand varies only along axis 1. That operand is
    reshaped, so that it broadcasts along the same axis.

    Example:
        BiasAdd(x, b)  ->  AddV2(x, b)
    """
    x, other = node.inputs
    if node.attrs.get("data_format") == b"NCHW":
        if x.shape is None:
            return None
        other = trace(tf.reshape, other, [-1, *[1] * (x.rank - 2)])
    return node.becomes("AddV2", [x, other])


@SIMPLIFY.on("Sub")
def add_negated_constant(node: OpNode) -> Replacement:
    """Replaces the subtraction of a float32 constant by an addition, which other rules match. Negation is exact.

    Example:
        Sub(x, 3)  ->  AddV2(x, -3)
    """
    x, other = node.inputs
    if other.is_constant and other.dtype == "float32":
        return node.becomes("AddV2", [x, constant(-other.array)])
    return None


@SIMPLIFY.on("AddV2", "Mul", "Maximum", "Minimum")
def move_constant_second(node: OpNode) -> Replacement:
    """Makes the constant the second operand of a commutative operator, where other rules look for it.

    Example:
        Mul(2, x)  ->  Mul(x, 2)
    """
    first, second = node.inputs
    return node.output_with([second, first]) if first.is_constant and not second.is_constant else None


@SIMPLIFY.on("AddV2", "Mul", "RealDiv", "Pow")
def remove_neutral_constant(node: OpNode) -> Replacement:
    """Removes an operation with its neutral element, unless the constant enlarges the result by broadcasting.

    Example:
        x + 0, x * 1, x / 1, x ** 1  ->  x
    """
    x, other = node.inputs
    if not other.is_constant or x.shape is None or x.shape != node.output.shape:
        return None
    neutral = 0 if node.op == "AddV2" else 1
    return apply_activation(x, node.attrs.get("activation")) if np.all(other.array == neutral) else None


@SIMPLIFY.on("Cast")
def remove_identity_cast(node: OpNode) -> Replacement:
    """Removes a cast to the dtype that its operand already has.

    Example:
        Cast(x in float32, float32)  ->  x
    """
    return node.inputs[0] if node.inputs[0].dtype == node.output.dtype else None


@SIMPLIFY.on("MatMul", "BatchMatMulV2")
def replace_empty_matmul(node: OpNode) -> Replacement:
    """Replaces a product with an empty matrix, as in a layer of width 0, by zeros. A sum of no terms is zero.

    TFLite's kernel would leave the result unwritten, and TensorFlow's fused kernel would abort.

    Example:
        MatMul(x[?, 0], w[0, 4])  ->  zeros[?, 4]
    """
    x, y = node.inputs
    is_rows_times_matrix = (
        not any(node.attrs.get(flag) for flag in ("transpose_a", "adj_x")) and y.rank == 2 and x.rank >= 2
    )
    if not is_rows_times_matrix or y.shape.count(0) == 0 or node.output.shape[-1] is None:
        return None
    return trace(lambda x: tf.zeros([*dims(x)[:-1], node.output.shape[-1]], x.dtype), x)


@SIMPLIFY.on("NotEqual")
def remove_bool_round_trip(node: OpNode) -> Replacement:
    """Removes the conversion of a bool to a number and back.

    Example:
        NotEqual(Cast(mask, int32), 0)  ->  mask
    """
    x, zero = node.inputs
    compares_cast_bool = x.op == "Cast" and x.node.inputs[0].dtype == "bool" and zero.is_constant and not zero.rank
    return x.node.inputs[0] if compares_cast_bool and zero.array == 0 else None


@SIMPLIFY.on("SelectV2")
def remove_select_of_equal_values(node: OpNode) -> Replacement:
    """Removes a selection between a value and itself.

    An embedding stops the gradient of its padding row in this way, and the inference graph has no StopGradient. The
    condition must have a static shape, because a dynamic axis could still enlarge the result by broadcasting.

    Example:
        SelectV2(condition, x, x)  ->  x
    """
    condition, x, other = node.inputs
    if x is not other or x.shape is None or x.shape != node.output.shape or condition.shape is None:
        return None
    return x if condition.is_static else None


@SIMPLIFY.on("Pad", "PadV2", "MirrorPad")
def simplify_padding(node: OpNode) -> Replacement:
    """Removes a padding that adds nothing, and uses the plain Pad operator where the fill value is zero.

    Example:
        Pad(x, no amounts)    ->  x
        PadV2(x, amounts, 0)  ->  Pad(x, amounts)
    """
    x, amounts, *fill = node.inputs
    if amounts.is_constant and not amounts.array.any():
        return x
    if fill and fill[0].is_constant and fill[0].array == 0:
        return node.becomes("Pad", [x, amounts])
    return None


@SIMPLIFY.on("StridedSlice")
def remove_full_slice(node: OpNode) -> Replacement:
    """Removes a slice that takes every element in order.

    A static axis is whole if the step is 1 and its length is unchanged. A dynamic axis must also start at 0 and have no
    end, since its shape proves nothing.

    Example:
        x[:, 0:]  ->  x
    """
    x, *bounds = node.inputs
    if x.shape is None or x.shape != node.output.shape or not all(bound.is_constant for bound in bounds):
        return None
    if any(node.attrs[f"{mask}_mask"] for mask in ("ellipsis", "new_axis", "shrink_axis")):
        return None
    for axis, (begin, _, step) in enumerate(zip(*(bound.array for bound in bounds), strict=True)):
        is_unbounded = (begin == 0 or node.attrs["begin_mask"] >> axis & 1) and node.attrs["end_mask"] >> axis & 1
        if step != 1 or (x.shape[axis] is None and not is_unbounded):
            return None
    return x


@SIMPLIFY.on("Transpose")
def simplify_transpose(node: OpNode) -> Replacement:
    """Merges two transposes, and removes one that moves no data.

    A transpose that moves only axes of length 1 keeps the order of the elements, so it is a reshape.

    Example:
        Transpose(Transpose(x, p), q)     ->  Transpose(x, p[q])
        Transpose(x, [0, 1, 2])           ->  x
        Transpose(x[4, 1, 3], [1, 0, 2])  ->  Reshape(x, [1, 4, 3])
    """
    x, order = node.inputs
    if not order.is_constant or x.shape is None:
        return None
    if x.op == "Transpose" and x.node.inputs[1].is_constant:
        return node.output_with([x.node.inputs[0], constant(x.node.inputs[1].array[order.array])])
    if list(order.array) == list(range(x.rank)):
        return x
    moved = [axis for axis in order.array if x.shape[axis] != 1]
    return _reshape_to_output(node, x) if moved == sorted(moved) else None


@SIMPLIFY.on(*RESHAPES)
def simplify_reshape(node: OpNode) -> Replacement:
    """Merges reshapes, and replaces a computed target shape by a constant.

    A reshape depends only on the order of the elements, so the reshapes before it do not matter. If the result has at
    most one dynamic axis, the target can be a constant with -1 there, and the shape arithmetic disappears.

    Example:
        ExpandDims(Squeeze(x, [1]), 1)          ->  x
        Reshape(Squeeze(x), [Shape(x)[0], 12])  ->  Reshape(x, [-1, 12])
    """
    x = node.inputs[0]
    if node.op == "ExpandDims" and x.op == "Squeeze" and node.inputs[1].is_constant:
        axes = [axis % node.output.rank for axis in x.node.attrs["squeeze_dims"]]
        if axes == [node.inputs[1].array.item() % node.output.rank]:
            return cast(OpValue, x.node.inputs[0])
    if node.op == "Reshape" and (x.op in RESHAPES or not node.inputs[1].is_constant or x.shape == node.output.shape):
        return _reshape_to_output(node, x.node.inputs[0] if x.op in RESHAPES else x)
    return None


def _reshape_to_output(node: OpNode, x: OpValue) -> OpValue | None:
    """Reshapes `x` to the shape of the node's output. Returns None if no constant can express that shape."""
    shape = reshape_operand_for(node.output)
    if shape is None:
        return None
    return x if node.output.shape == x.shape else node.becomes("Reshape", [x, shape])


@SIMPLIFY.on("GatherV2")
def remove_index_wrapping(node: OpNode) -> Replacement:
    """Removes the index arithmetic in front of an embedding's lookup.

    Keras counts a negative id from the end of the table, where PyTorch raises an error. So the Keras model first
    applies a leaky ReLU whose slope exceeds the number of rows, which keeps a negative id out of range. A plain gather
    treats it as out of range anyway, and needs neither step.

    Example:
        Gather(table, Select(i < 0, i + rows, i)), with i = LeakyRelu(ids)  ->  Gather(table, ids)
    """
    table, wrapped, axis = node.inputs
    if wrapped.op != "SelectV2" or not axis.is_constant or not table.is_static:
        return None
    rows = table.shape[int(axis.array)]
    is_negative, shifted, index = wrapped.node.inputs
    if not (_is_result_of(is_negative, "Less", index, 0) and _is_result_of(shifted, "AddV2", index, rows)):
        return None
    steep = _skip_cast(index)
    if steep.op != "LeakyRelu" or steep.node.attrs["alpha"] < rows + 1:
        return None
    ids = _skip_cast(steep.node.inputs[0])
    return node.output_with([table, ids, axis]) if ids.dtype in ("int32", "int64") else None


def _is_result_of(value: OpValue, op: str, x: OpValue, number: int) -> bool:
    """Returns whether `value` is computed as `op(x, number)`."""
    return value.op == op and value.node.inputs[0] is x and np.array_equal(value.node.inputs[1].array, number)


def _skip_cast(value: OpValue) -> OpValue:
    """Returns the operand of a cast. Any other value is returned as it is."""
    return value.node.inputs[0] if value.op == "Cast" else value


@SIMPLIFY.on("ConcatV2")
def drop_empty_concat_inputs(node: OpNode) -> Replacement:
    """Drops the inputs of a concatenation that have length 0 along its axis, unless all of them have.

    Example:
        Concat(a[2, 0], b[2, 3], c[2, 1], axis=1)  ->  Concat(b, c, axis=1)
    """
    *parts, axis = node.inputs
    if not axis.is_constant:
        return None
    kept = [part for part in parts if not part.rank or part.shape[int(axis.array)] != 0]
    return trace(tf.concat, kept, axis) if 0 < len(kept) < len(parts) else None


@SIMPLIFY.on("BroadcastTo")
def remove_identity_broadcast(node: OpNode) -> Replacement:
    """Removes a broadcast to the static shape that its operand already has.

    Example:
        BroadcastTo(x[2, 3], [2, 3])  ->  x
    """
    x = node.inputs[0]
    return x if x.is_static and x.shape == node.output.shape else None


@SIMPLIFY.on("ConcatV2")
def concat_constants_by_padding(node: OpNode) -> Replacement:
    """Joins repeated constants, such as a vision transformer's class token, to a tensor by padding and adding.

    Repeating the token for a dynamic batch needs the batch's size at run time, and a broadcasting addition does not.
    The tensor is padded with zeros where the tokens go. The added constant holds the tokens there, and zeros elsewhere.

    Example:
        Concat(BroadcastTo(token, [batch, 1, 8]), x[?, 4, 8], axis=1)  ->  Pad(x, 1 in front) + constant[1, 5, 8]
    """
    *parts, axis_input = node.inputs
    tokens = {part: _repeated_constant(part) for part in parts}
    others = [part for part in parts if tokens[part] is None]
    if len(others) != 1 or len(parts) == 1 or not axis_input.is_constant or node.output.dtype != "float32":
        return None
    (x,) = others
    axis = int(axis_input.array)
    if any(part.shape is None or part.shape[axis] is None for part in parts):
        return None

    token_shapes = [_shape_across_axis(token, x.rank, axis) for token in tokens.values() if token is not None]
    shape = list(np.broadcast_shapes((1,) * x.rank, *token_shapes))
    pieces = []
    for part in parts:
        shape[axis] = part.shape[axis]
        pieces.append(np.broadcast_to(np.asarray(0 if part is x else tokens[part], "float32"), shape))

    lengths = [part.shape[axis] for part in parts]
    position = parts.index(x)
    amounts = [[0, 0] for _ in shape]
    amounts[axis] = [sum(lengths[:position]), sum(lengths[position + 1 :])]
    return trace(lambda x, added: tf.pad(x, amounts) + added, x, constant(np.concatenate(pieces, axis)))


def _repeated_constant(value: OpValue) -> np.ndarray | None:
    """Returns the array that gives `value` when it is broadcast, if `value` is a Fill, BroadcastTo or Tile of one."""
    if value.op == "Fill":
        return cast(np.ndarray | None, value.node.inputs[1].array)
    if value.op not in ("BroadcastTo", "Tile") or not value.node.inputs[0].is_constant or value.shape is None:
        return None
    array: np.ndarray = value.node.inputs[0].array
    # Tiling is broadcasting only if it repeats no axis that is longer than 1.
    sizes = zip(array.shape[::-1], value.shape[::-1], strict=False)
    return array if value.op == "BroadcastTo" or all(size in (1, tiled) for size, tiled in sizes) else None


def _shape_across_axis(array: np.ndarray, rank: int, axis: int) -> tuple[int, ...]:
    """Returns the array's shape, extended to `rank` axes as broadcasting does, with length 1 along `axis`."""
    shape = [1] * (rank - array.ndim) + list(array.shape)
    shape[axis] = 1
    return tuple(shape)


@SIMPLIFY.on("AddV2", "Mul", "Relu", "Relu6", "LeakyRelu", "Sigmoid", "Tanh")
def move_before_squeeze(node: OpNode) -> Replacement:
    """Moves an element-wise operator in front of the Squeeze that ends a 1-D convolution.

    A 1-D convolution runs as a 2-D one of height 1. After the move, the operator can fold into the convolution, and
    the Squeeze can cancel against the next convolution's ExpandDims. A second operand must be a per-channel constant.

    Example:
        Relu(Squeeze(Conv(x), [1]))  ->  Squeeze(Relu(Conv(x)), [1])
    """
    x, *others = node.inputs
    if x.op != "Squeeze" or x.uses > 1 or x.rank != 3 or x.node.attrs["squeeze_dims"] not in ([1], [-3]):
        return None
    for other in others:
        if not (other.is_constant and other.rank <= 3 and other.array.size in (1, *other.shape[-1:])):
            return None
    vectors = [constant(other.array.reshape(other.shape[-1:])) for other in others]
    moved = trace(lambda *xs: tf.squeeze(call_op(node.op, xs, node.attrs)[0], [1]), x.node.inputs[0], *vectors)
    return apply_activation(
        moved, node.attrs.get("activation")
    )  # `lite/optimize/xnnpack.py` may have fused one already.


@SIMPLIFY.on("ExpandDims")
def move_padding_after_expand_dims(node: OpNode) -> Replacement:
    """Pads a 1-D convolution's input after it has become 2-D, so that the padding can fold into the convolution.

    Example:
        ExpandDims(Pad(x[?, ?, 8]), 1)  ->  Pad(ExpandDims(x, 1))
    """
    x, axis = node.inputs
    if x.op != "Pad" or x.uses > 1 or x.rank != 3 or not (axis.is_constant and x.node.inputs[1].is_constant):
        return None
    amounts = np.insert(x.node.inputs[1].array, axis.array.item() % 4, 0, axis=0)
    return trace(lambda x, axis: tf.pad(tf.expand_dims(x, axis), amounts), x.node.inputs[0], axis)


@SIMPLIFY.on("Cast")
def skip_widening_cast(node: OpNode) -> Replacement:
    """Skips a widening cast in front of another cast. Widening keeps every value, so the result is the same.

    Example:
        Cast(Cast(x in int32, int64), float32)  ->  Cast(x, float32)
    """
    x = node.inputs[0]
    is_widened = x.op == "Cast" and (x.node.inputs[0].dtype, x.dtype) in (("int32", "int64"), ("float32", "float64"))
    return trace(tf.cast, x.node.inputs[0], node.output.dtype) if is_widened else None

"""Forms for what the GPU accelerator rejects, or gets wrong."""

import functools
import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from transplant.export.ir.graph import OpNode, OpValue, constant
from transplant.export.ir.passes import Pass, Replacement
from transplant.export.ir.replay import EXPANSIONS
from transplant.export.ir.tracing import activated, trace
from transplant.export.lite.builtin_ops import ELEMENTWISE
from transplant.export.lite.targets.four_axes import MAX_AXES, repeated, reshaped, with_shape

FOR_GPU = Pass("for-gpu", "Ceil(x) -> -Floor(-x)")
SCALAR_OUTPUTS = Pass("scalar-outputs", "Reshape(x[1, 1], []) -> Sum(x)")


def _in_four_axes(x: OpValue) -> OpValue:
    return reshaped(x, (1,) * (MAX_AXES - x.rank) + x.shape) if x.rank else x


@FOR_GPU.on("ArgMax", "ArgMin")
def first_best(node: OpNode) -> Replacement:
    """Its own ARG_MAX gets some labels wrong."""
    x, axis = node.inputs
    if not x.is_static or not axis.is_constant:
        return None
    along = int(axis.array) % x.rank
    count, best = x.shape[along], tf.reduce_max if node.op == "ArgMax" else tf.reduce_min
    ranks = constant(np.arange(count, 0, -1).reshape(-1, *[1] * (x.rank - 1 - along)), "float32")

    def place(x: tf.Tensor, ranks: tf.Tensor) -> tf.Tensor:
        is_best = tf.cast(tf.equal(x, best(x, along, keepdims=True)), tf.float32)
        return tf.cast(count - tf.reduce_max(is_best * ranks, along, keepdims=True), node.output.dtype)

    return reshaped(trace(place, x, ranks), node.output.shape)


@FOR_GPU.on("NotEqual", "Equal")
def comparison_with_itself(node: OpNode) -> Replacement:
    """The test for NaN. No comparison takes one tensor twice."""
    x, other = node.inputs
    if x is not other or x.dtype != "float32":
        return None
    return trace(lambda x: tf.abs(x) >= 0 if node.op == "Equal" else ~(tf.abs(x) >= 0), x)


_LOGIC: dict[str, Callable[..., tf.Tensor]] = {
    "LogicalNot": lambda x: x < 0.5,
    "LogicalOr": lambda x, y: x + y > 0.5,
    "Any": lambda x, axes, keep_dims: tf.reduce_max(x, axes, keep_dims) > 0.5,
    "All": lambda x, axes, keep_dims: tf.reduce_min(x, axes, keep_dims) > 0.5,
}


@FOR_GPU.on(*_LOGIC)
def logic_in_floats(node: OpNode) -> Replacement:
    def computed(*inputs: tf.Tensor) -> tf.Tensor:
        numbers = (tf.cast(x, tf.float32) if x.dtype == tf.bool else x for x in inputs)
        return _LOGIC[node.op](*numbers, *[node.attrs.get("keep_dims")] * ("keep_dims" in node.attrs))

    return trace(computed, *node.inputs)


@FOR_GPU.on("SelectV2")
def choice_of_one_shape(node: OpNode) -> Replacement:
    if not all(x.is_static for x in node.inputs):
        return None
    whole, (condition, *sides) = node.output.shape, node.inputs
    inputs = [x if x.shape == whole or (x.is_constant and not x.rank) else repeated(x, whole) for x in sides]
    return None if inputs == sides else node.but([condition, *inputs])


@FOR_GPU.on(*ELEMENTWISE, "Cast")
def scalars_with_an_axis(node: OpNode) -> Replacement:
    """The accelerator rejects a computed operand without axes, such as the result of `x.mean()`."""
    if not node.output.is_static or all(x.is_constant or x.shape != () for x in node.inputs):
        return None
    ones = (1,) * max(node.output.rank, 1)
    inputs = [x if x.is_constant or x.rank else reshaped(x, ones) for x in node.inputs]
    return with_shape(node, inputs, node.output.shape or ones)


@FOR_GPU.on("Mean", "Sum", "Prod", "Max", "Min")
def reduction_to_a_scalar(node: OpNode) -> Replacement:
    """Keeping the axes lets the reshapes around the scalar cancel."""
    x = node.inputs[0]
    if node.output.shape != () or not x.rank:
        return None
    return with_shape(node, node.inputs, (1,) * x.rank, keep_dims=True)


@FOR_GPU.on("GatherV2")
def gather_of_floats(node: OpNode) -> Replacement:
    """The classic delegate does not gather bools."""
    x, *others = node.inputs
    if x.dtype != "bool":
        return None
    gathered = node.but([trace(tf.cast, x, tf.float32), *others])
    gathered.dtype = "float32"
    return trace(tf.greater, gathered, 0.5)


@FOR_GPU.on(*ELEMENTWISE)
def plain_broadcasts(node: OpNode) -> Replacement:
    """It misreads a computed operand of fewer axes, and an integer constant that has to be broadcast."""
    if not all(x.is_static for x in (*node.inputs, node.output)):
        return None
    whole = node.output.shape

    def aligned(x: OpValue) -> OpValue:
        if not x.rank or x.shape == whole:
            return x
        if x.is_constant:
            return repeated(x, whole) if x.dtype == "int32" else x
        return x if x.rank == len(whole) else reshaped(x, (1,) * (len(whole) - x.rank) + x.shape)

    inputs = list(map(aligned, node.inputs))
    return None if inputs == node.inputs else node.but(inputs)


@FOR_GPU.on(*ELEMENTWISE)
def tables_in_four_axes(node: OpNode) -> Replacement:
    """It takes the first of fewer axes for the batch, and a constant's first for something else."""
    whole = node.output.shape
    if not node.output.is_static or len(whole) not in (2, 3) or whole[0] == 1:
        return None
    if not any(x.is_constant and math.prod(x.shape[:-1]) > 1 for x in node.inputs):
        return None
    return with_shape(node, list(map(_in_four_axes, node.inputs)), (1,) * (MAX_AXES - len(whole)) + whole)


@FOR_GPU.on("Pad", "PadV2")
def padding_of_four_axes(node: OpNode) -> Replacement:
    """It rejects fewer than three, and pads the wrong ones of three."""
    x, margins, *filler = node.inputs
    if x.rank >= MAX_AXES or not x.is_static or not margins.is_constant:
        return None
    ones = (1,) * (MAX_AXES - x.rank)
    longer = constant(np.pad(margins.array, [(len(ones), 0), (0, 0)]))
    return with_shape(node, [reshaped(x, ones + x.shape), longer, *filler], ones + node.output.shape)


@FOR_GPU.on("Depthwise")
def window_of_more_than_one_tap(node: OpNode) -> Replacement:
    """It takes one of a single tap for a product by channel, even where that multiplies the channels."""
    x, kernel, bias = node.inputs
    if kernel.shape[:2] != (1, 1) or kernel.shape[3] == 1:
        return None
    wider, taps = (
        trace(tf.pad, one, np.outer(np.eye(4, dtype="int32")[axis], [0, 1])) for one, axis in ((x, 2), (kernel, 1))
    )
    return node.but([wider, taps, bias], padding="VALID", dilations=(1, 1))


@FOR_GPU.on("AvgPool", "MaxPool")
def pooling_that_sees_its_zeros(node: OpNode) -> Replacement:
    """It takes a padding before a pooling for the pooling's own, which counts for nothing."""
    x = node.inputs[0]
    if x.op != "Pad":
        return None
    source = x.node.inputs[0]
    if node.op == "MaxPool" and source.node and source.node.attrs.get("activation", source.op) in ("Relu", "Relu6"):
        return None
    return node.but([trace(tf.maximum, x, np.finfo("float32").min)])


@FOR_GPU.on("Ceil")
def ceiling(node: OpNode) -> Replacement:
    return trace(lambda x: -tf.floor(-x), *node.inputs)


@FOR_GPU.on("LogSoftmax")
def log_softmax(node: OpNode) -> Replacement:
    def spelled(x: tf.Tensor) -> tf.Tensor:
        shifted = x - tf.reduce_max(x, -1, keepdims=True)
        return shifted - tf.math.log(tf.reduce_sum(tf.exp(shifted), -1, keepdims=True))

    return trace(spelled, *node.inputs)


@FOR_GPU.on("ReverseV2")
def reversed_by_a_gather(node: OpNode) -> Replacement:
    x, axes = node.inputs
    if not x.is_static or not axes.is_constant or axes.array.size != 1:
        return None
    axis = axes.array.item()
    return trace(functools.partial(tf.gather, axis=axis), x, constant(np.arange(x.shape[axis])[::-1], "int32"))


@FOR_GPU.on("ConvTranspose")
def activation_apart(node: OpNode) -> Replacement:
    """The classic delegate takes no version that has a fused one."""
    if not (activation := node.attrs.get("activation")):
        return None
    plain = node.copy()
    del plain.attrs["activation"]
    return activated(plain.output, activation)


@FOR_GPU.on("Squeeze", "ExpandDims")
def as_reshape(node: OpNode) -> Replacement:
    return reshaped(node.inputs[0], node.output.shape) if node.output.is_static else None


@FOR_GPU.on("LeakyRelu")
def slope_outside_zero_to_one(node: OpNode) -> Replacement:
    """The GPU computes `max(x, min(slope * x, 0))`, which is a leaky ReLU only for slopes from 0 to 1.

    A trained PReLU often has another slope. The GPU's PRELU is right for all of them.
    """
    slope = node.attrs["alpha"]
    return None if 0 <= slope <= 1 else node.becomes("Prelu", [node.inputs[0], constant([slope], "float32")])


@FOR_GPU.on("Prelu")
def slopes_along_another_axis(node: OpNode) -> Replacement:
    """The GPU's PRELU takes constant slopes along the last axis, and it reads a vector as a batch."""
    x, slopes = node.inputs
    if x.rank > 1 and slopes.is_constant and slopes.array.size in (1, *slopes.shape[-1:]):
        return None
    return trace(EXPANSIONS["Prelu"], x, slopes)


@FOR_GPU.on("StridedSlice", "Slice")
def slice_of_four_axes(node: OpNode) -> Replacement:
    """The classic delegate slices only tensors of three or four axes. Leading axes of length 1 are added."""
    x, *bounds = node.inputs
    if x.rank not in (1, 2) or not x.is_static or not node.output.is_static:
        return None
    if not all(bound.is_constant and bound.shape == (x.rank,) for bound in bounds):
        return None
    if any(node.attrs.get(f"{mask}_mask") for mask in ("ellipsis", "new_axis")):
        return None
    arrays = [bound.array.tolist() for bound in bounds]
    cuts = [slice(None)] * (MAX_AXES - x.rank)
    for axis, begin in enumerate(arrays[0]):
        if node.op == "Slice":
            cuts.append(slice(begin, begin + node.output.shape[axis]))
        elif node.attrs["shrink_axis_mask"] >> axis & 1:
            cuts.append(slice(begin, begin + 1 or None))
        else:
            start = None if node.attrs["begin_mask"] >> axis & 1 else begin
            stop = None if node.attrs["end_mask"] >> axis & 1 else arrays[1][axis]
            cuts.append(slice(start, stop, arrays[2][axis]))
    return reshaped(trace(lambda x: x[tuple(cuts)], _in_four_axes(x)), node.output.shape)


@FOR_GPU.on("SelectV2")
def choice_between_matrices(node: OpNode) -> Replacement:
    """The classic delegate takes a computed operand of any rank but 2."""
    if not all(x.is_static for x in node.inputs) or all(x.is_constant or x.rank != 2 for x in node.inputs[1:]):
        return None
    if node.output.rank != 2:
        return None
    return with_shape(node, list(map(_in_four_axes, node.inputs)), (1, 1, *node.output.shape))


@FOR_GPU.on("Cast")
def cast_by_way_of_float(node: OpNode) -> Replacement:
    """The classic delegate casts a bool only to a float, and back."""
    x = node.inputs[0]
    if {x.dtype, node.output.dtype} != {"bool", "int32"}:
        return None
    return trace(lambda x: tf.cast(tf.cast(x, tf.float32), node.output.dtype), x)


@FOR_GPU.on("MatMul", "BatchMatMulV2")
def product_without_broadcasting(node: OpNode) -> Replacement:
    """The GPU multiplies stacks of matrices only if they are equally many, and only the second may be a constant.

    The classic delegate also ignores the flags that transpose an operand.
    """
    x, y = node.inputs
    if not (x.is_static and y.is_static) or (y.is_constant and y.rank == 2):  # which becomes a dense layer
        return None
    flags = ("transpose_a", "transpose_b") if node.op == "MatMul" else ("adj_x", "adj_y")
    turned = tf.linalg.matrix_transpose
    if any(node.attrs[flag] for flag in flags):
        operands = [trace(turned, one) if node.attrs[flag] else one for one, flag in zip((x, y), flags, strict=True)]
        return node.but(operands, **dict.fromkeys(flags, False))
    if x.is_constant and not y.is_constant:
        return trace(turned, trace(tf.matmul, trace(turned, y), trace(turned, x)))
    if x.shape[:-2] == y.shape[:-2]:
        return None
    if math.prod(y.shape[:-2]) == 1:
        rows = reshaped(x, (1, math.prod(x.shape[:-1]), x.shape[-1]))
        matrix = reshaped(y, y.shape[-2:] if y.is_constant else (1, *y.shape[-2:]))
        return reshaped(trace(tf.matmul, rows, matrix), node.output.shape)
    return node.but([repeated(one, node.output.shape[:-2] + one.shape[-2:]) for one in (x, y)])


@SCALAR_OUTPUTS.on("Reshape")
def scalar_by_a_sum(node: OpNode) -> Replacement:
    """The accelerator rejects a reshape to no axes, but it takes a reduction that leaves none."""
    x = node.inputs[0]
    return (
        trace(tf.reduce_sum, x, list(range(x.rank)))
        if node.output.shape == () and x.rank and x.dtype != "bool"
        else None
    )

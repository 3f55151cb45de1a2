"""Pooling in forms that keep infinities, and NaN."""

import tensorflow as tf

from transplant.export.ir.graph import OpNode
from transplant.export.ir.passes import Pass, Replacement
from transplant.export.ir.tracing import trace
from transplant.export.lite.legalize.non_finite import bounds
from transplant.export.passes.folding import pooled_at_full_scale
from transplant.layers.kernels.reduction import SHIFT
from transplant.layers.kernels.spatial import greatest_length
from transplant.layers.kernels.table import Length, Tensor, dim

POOLING = Pass("pooling", "MaxPool(x, size 2, stride 3) -> StridedSlice(MaxPool(x, size 2, stride 1))")
KEEPING_NAN = Pass("keeping-nan", "AvgPool(x) -> (AvgPool(x) - AvgPool(-x)) / 2")
DROPPING_NAN = Pass("dropping-nan", "MaxPool(x) + Minimum(AvgPool(Relu(x)), 0) -> MaxPool(x)")


def _is_plain(node: OpNode) -> bool:
    is_known = node.inputs[0].rank == 4 and node.attrs["padding"] in (b"VALID", b"SAME")
    return is_known and node.output.dtype == "float32" and node.attrs["data_format"] == b"NHWC"


def _same_padding_before(length: Length, size: int, stride: int) -> Length:
    return greatest_length(size - 1 - (length - 1) % stride, 0) // 2


@POOLING.on("AddV2")
def no_halving_for_xnnpack(node: OpNode) -> Replacement:
    """Its max pooling keeps -inf unaided."""
    found = pooled_at_full_scale(node)
    return found.result if found else None


@POOLING.on("MaxPool", "AvgPool")
def window_of_one(node: OpNode) -> Replacement:
    return node.inputs[0] if max(*node.attrs["ksize"], *node.attrs["strides"]) == 1 else None


@POOLING.on("MaxPool", "AvgPool")
def stride_beyond_the_window(node: OpNode) -> Replacement:
    """XNNPACK leaves it to the plain kernel, which clamps infinities. So all windows are pooled, and some dropped."""
    sizes, strides = node.attrs["ksize"], node.attrs["strides"]
    if not _is_plain(node) or all(stride <= size for size, stride in zip(sizes, strides, strict=True)):
        return None
    padding = node.attrs["padding"].decode()
    pool = tf.nn.max_pool2d if node.op == "MaxPool" else tf.nn.avg_pool2d

    def pooled(x: Tensor) -> Tensor:
        near_strides, cuts = list(strides), [slice(None)] * 4
        for axis, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
            if stride > size:
                start = (size - 1) // 2 - _same_padding_before(dim(x, axis), size, stride) if padding == "SAME" else 0
                near_strides[axis], cuts[axis] = 1, slice(start, None, stride)
        return pool(x, sizes, near_strides, padding)[tuple(cuts)]

    return trace(pooled, *node.inputs)


@KEEPING_NAN.on("AvgPool")
def average_that_keeps_nan(node: OpNode) -> Replacement:
    """XNNPACK turns a NaN average, and so inf - inf, into -inf. Only then do x and -x have the same infinite average.

    A depthwise convolution would be quicker, but gives pixels outside its window a weight of zero, and 0 * inf is NaN.
    """
    x = node.inputs[0]
    if not _is_plain(node) or node.attrs.get("is_guarded"):
        return None
    if bounds(x)[0] >= 0:  # then only a NaN gives a negative average, and -inf * 0 is NaN
        return trace(lambda average: average + tf.minimum(average, 0.0) * 0.0, node.but(is_guarded=True))
    averages = (node.but([signed], is_guarded=True) for signed in (x, trace(tf.negative, x)))
    return trace(lambda average, opposite: (average - opposite) * 0.5, *averages)


@KEEPING_NAN.on("Max", "Min")
def extreme_that_keeps_nan(node: OpNode) -> Replacement:
    """Restores the NaN that REDUCE_MAX and REDUCE_MIN drop: Max(x) -> Maximum(Max(x), -Sum(|x|)).

    The sum is NaN if an element is. Otherwise it bounds every element, so it changes nothing. Adding a correction
    would not do, because without XNNPACK, ADD and SUB clamp an infinity to the last finite number.
    """
    x, axes = node.inputs
    if x.dtype != "float32" or node.attrs.get("is_guarded") or node.attrs.get("role") == SHIFT:
        return None

    def corrected(extreme: Tensor, x: Tensor, axes: Tensor) -> Tensor:
        total = tf.reduce_sum(tf.abs(x), axes, node.attrs["keep_dims"])
        choose, bound = (tf.maximum, -total) if node.op == "Max" else (tf.minimum, total)
        # On x86 a NaN wins only as the second operand, and XNNPACK swaps the operands if there is one element.
        return choose(bound, choose(extreme, bound))

    return trace(corrected, node.but(is_guarded=True), x, axes)


@DROPPING_NAN.on("Add", "AddV2")
def without_a_term_that_is_nan_or_zero(node: OpNode) -> Replacement:
    """For the files that keep no NaN anyway: integer ones, and those for a device."""
    x, term = node.inputs
    is_zero = term.op in ("Minimum", "Maximum", "ClipByValue") and bounds(term, depth=16) == (0, 0)
    return x if is_zero and x.shape == term.shape == node.output.shape else None

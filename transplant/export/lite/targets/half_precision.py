"""Forms that stay within the range of float16, a GPU's default. In float32 they only round differently."""

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from transplant.export.ir.graph import OpNode, OpValue
from transplant.export.ir.passes import Pass, Replacement
from transplant.export.ir.tracing import call_op, tensor_of, trace, value_of
from transplant.export.lite.legalize.non_finite import bounds
from transplant.export.lite.legalize.structure import normalization

LOST_EPSILONS = Pass("lost-epsilons", "x / Maximum(d, 1e-12) -> x / (m + (m == 0) * 6e-5), m = Maximum(d, 1e-12)")
MIN_NORMAL = float(np.finfo("float16").tiny)
MIN_NONZERO = float(np.finfo("float16").smallest_subnormal)
MIN_SCALE = 2.0**-8  # rsqrt(MIN_NORMAL) / MIN_SCALE still fits float16
MAX_SUM = 2.0**15


class SumOfSquares(NamedTuple):
    """`combine(reduction(square(x)) * factor, epsilon)`, where `combine` is AddV2 or Maximum."""

    x: OpValue
    reduction: OpNode
    factor: float
    combine: str
    epsilon: float


def _number(x: OpValue, *ops: str) -> float | None:
    """The second operand, if x comes from one of these operators and that operand is one positive constant."""
    if x.op not in ops or not (other := x.node.inputs[1]).is_constant or other.rank:
        return None
    return float(other.array) if 0 < other.array < math.inf else None


def _squared(squares: OpValue) -> OpValue | None:
    is_product = squares.op == "Mul" and squares.node.inputs[0] is squares.node.inputs[1]
    is_square = squares.op == "Square" or is_product or _number(squares, "Pow") == 2
    return squares.node.inputs[0] if is_square else None


def _sum_of_squares(total: OpValue) -> SumOfSquares | None:
    combine, epsilon, factor = "AddV2", 0.0, 1.0
    if number := _number(total, "AddV2", "Maximum"):
        combine, epsilon, total = total.node.op, number, total.node.inputs[0]
    if number := _number(total, "Mul", "RealDiv"):
        factor, total = number if total.op == "Mul" else 1 / number, total.node.inputs[0]
    if total.op not in ("Sum", "Mean") or total.dtype != "float32":
        return None
    squares, axes = total.node.inputs
    x = _squared(squares)
    if x is None or not axes.is_constant or not x.is_static or 0 in x.shape:
        return None
    return SumOfSquares(x, total.node, factor, combine, epsilon)


def _never_zero(divisor: tf.Tensor) -> tf.Tensor:
    """For a divisor that an epsilon keeps positive in float32, where this therefore adds nothing."""
    return divisor + tf.cast(tf.equal(divisor, 0.0), tf.float32) * MIN_NORMAL


def _rescaled_root(op: str, found: SumOfSquares, x: tf.Tensor) -> tf.Tensor:
    reduction, axes = found.reduction, found.reduction.inputs[1].array
    count = math.prod(found.x.shape) // math.prod(reduction.output.shape)
    largest = tf.reduce_max(tf.abs(x), axes, keepdims=True)
    scale = tf.maximum(largest, max(MIN_SCALE, math.sqrt(found.epsilon)))
    if reduction.op == "Sum" and count > MAX_SUM:
        scale *= math.sqrt(count / MAX_SUM)
    total = call_op(reduction.op, [tf.square(x / scale), tf.constant(axes)], reduction.attrs)[0] * found.factor
    scale = tf.reshape(scale, reduction.output.shape)
    if found.epsilon:
        total = call_op(found.combine, [total, found.epsilon / scale / scale], {})[0]
    if 0 < found.epsilon < MIN_NONZERO:
        total = _never_zero(total)
    root = tensor_of(value_of(call_op(op, [total], {})[0]).node.but(is_rescaled=True))
    return root * scale if op == "Sqrt" else root / scale


def rescaled_norms(overflowing: Collection[str]) -> Pass:
    """Divides each row by its largest number before it is squared, and multiplies the root by that number.

    A sum of squares passes 65,504 on ordinary numbers, so it is always rescaled. A mean of squares is rescaled in
    the `overflowing` layers.
    """
    rules = Pass("rescaled-norms", "Sqrt(Sum(Square(x))) -> s * Sqrt(Sum(Square(x / s))), s = Max(Abs(x))")
    rules.on("Normalize")(normalization)

    @rules.on("SelectV2")
    def root_without_its_gradient_guard(node: OpNode) -> Replacement:
        """The kernel `root_of_sum` is `where(t > 0, sqrt(where(t > 0, t, 1)), t)`, which for t >= 0 is `sqrt(t)`."""
        test, root, total = node.inputs
        if root.op != "Sqrt" or (inner := root.node.inputs[0]).op != "SelectV2" or not _sum_of_squares(total):
            return None
        inner_test, inner_total, _ = inner.node.inputs
        tests_total = all(
            one.op == "Greater" and one.node.inputs[0] is total and np.array_equal(one.node.inputs[1].array, 0)
            for one in (test, inner_test)
        )
        return trace(tf.sqrt, total) if tests_total and inner_total is total else None

    @rules.on("Sqrt", "Rsqrt")
    def root_of_smaller_squares(node: OpNode) -> Replacement:
        found = None if node.attrs.get("is_rescaled") else _sum_of_squares(node.inputs[0])
        if not found or (found.reduction.op == "Mean" and found.reduction.inputs[0].node.layer not in overflowing):
            return None
        return trace(lambda x: _rescaled_root(node.op, found, x), found.x)

    return rules


@LOST_EPSILONS.on("RealDiv")
def divisor_before_it_is_expanded(node: OpNode) -> Replacement:
    """F.normalize expands its divisor, although the division broadcasts."""
    x, divisor = node.inputs
    if divisor.op != "BroadcastTo" or not x.is_static or x.shape != node.output.shape:
        return None
    return node.but([x, divisor.node.inputs[0]])


@LOST_EPSILONS.on("RealDiv", "Rsqrt")
def divisor_whose_epsilon_rounds_to_zero(node: OpNode) -> Replacement:
    """An epsilon such as F.normalize's 1e-12 is 0 in float16, so a row of zeros would give 0 / 0."""
    *others, divisor = node.inputs
    if divisor.dtype != "float32" or divisor.is_constant or node.attrs.get("is_guarded"):
        return None
    radicand = divisor.node.inputs[0] if divisor.op == "Sqrt" else divisor
    if not 0 < bounds(radicand)[0] < MIN_NONZERO:
        return None
    return node.but([*others, trace(_never_zero, divisor)], is_guarded=True)

"""Makes a file fail where float64 arithmetic, which it does in float32, needs more than float32's range.

`exp(100)` is finite in float64 and infinite in float32, and `exp(-110)` is zero only in float32. Such a number often
does no harm: `1 / (1 + exp(100))` is as good as zero either way. So the checks are placed where it would do harm.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Collection

import numpy as np
import tensorflow as tf

from transplant.export.ir.graph import InferenceGraph, OpNode, OpValue
from transplant.export.ir.tracing import fused, trace, tracer
from transplant.export.lite.legalize.non_finite import bounds

MESSAGE = "The model computes in float64, and for these inputs its numbers do not fit this file's float32."
LARGEST = float(np.finfo("float32").max)
NEARLY_ZERO = 1e-30  # below this, the terms of a sum that were flushed to zero may matter
MAX_NUMERATOR = 1e8  # over a divisor beyond float32, this gives at most NEARLY_ZERO
_MULTIPLYING = ("Exp", "Mul", "Square", "Pow", "RealDiv", "Reciprocal")
_ELEMENTWISE_GROWING = (*_MULTIPLYING, "AddV2", "Sub", "Expm1", "Sinh", "Cosh", "SquaredDifference")
_COMBINING_PRODUCTS = ("Prod", "Cumprod")
_COMBINING = (*_COMBINING_PRODUCTS, "Sum", "Mean", "Cumsum", "MatMul", "BatchMatMulV2", "Einsum")
# For each operator that magnifies a number near zero, the position of that operand.
_SENSITIVE_TO_ZERO = {"RealDiv": 1, "Reciprocal": 0, "Log": 0, "Rsqrt": 0}


def _floats(node: OpNode) -> list[OpValue]:
    return [x for x in node.inputs if x.dtype == "float32"]


def _is_finite(x: tf.Tensor) -> tf.Tensor:
    return tf.abs(x) < math.inf


def _anywhere(mask: tf.Tensor) -> tf.Tensor:
    return tf.reduce_any(tf.reshape(mask, [-1]))


def _arises(
    node: OpNode, is_lost: Callable[[tf.Tensor], tf.Tensor], is_ordinary: Callable[[tf.Tensor], tf.Tensor]
) -> OpValue:
    """Whether any result is lost although the operands that it comes from are ordinary."""

    def arises(y: tf.Tensor, *operands: tf.Tensor) -> tf.Tensor:
        if node.op in _COMBINING:
            return functools.reduce(
                tf.logical_and, [~_anywhere(~is_ordinary(x)) for x in operands], _anywhere(is_lost(y))
            )
        return _anywhere(functools.reduce(tf.logical_and, map(is_ordinary, operands), is_lost(y)))

    return trace(arises, node.output, *_floats(node))


def _is_finite_and_nonzero(x: tf.Tensor) -> tf.Tensor:
    return _is_finite(x) & tf.not_equal(x, 0.0)


def _overflows(node: OpNode) -> OpValue:
    divides = node.op in ("RealDiv", "Reciprocal", "Pow")  # by zero, which is infinite in float64 too
    return _arises(node, lambda y: tf.abs(y) > LARGEST, _is_finite_and_nonzero if divides else _is_finite)


def _underflows(node: OpNode) -> OpValue:
    return _arises(node, lambda y: tf.abs(y) < NEARLY_ZERO, _is_finite_and_nonzero)


def _may_overflow(node: OpNode) -> bool:
    return node.op in (*_ELEMENTWISE_GROWING, *_COMBINING) and max(map(abs, bounds(node.output))) > LARGEST


def _magnified_operand(node: OpNode) -> OpValue | None:
    """The operand for which it matters whether it is tiny or zero, if there is one."""
    if node.op == "Pow":
        return node.inputs[0] if bounds(node.inputs[1])[0] < 0.5 else None
    return node.inputs[_SENSITIVE_TO_ZERO[node.op]] if node.op in _SENSITIVE_TO_ZERO else None


def _either(*flags: OpValue) -> OpValue:
    return trace(lambda *flags: functools.reduce(tf.logical_or, flags), *flags)


def fail_beyond_float32(graph: InferenceGraph, narrowed: Collection[OpValue]) -> None:
    """`narrowed` holds the float32 values that stand for float64 ones. The first output waits for the checks."""
    nodes = [node for node in graph.nodes() if node.output in narrowed]
    readers: dict[OpValue, list[OpNode]] = defaultdict(list)
    for node in graph.nodes():
        for x in node.inputs:
            readers[x].append(node)

    def absorbs(reader: OpNode, x: OpValue) -> bool:
        """Whether the reader's result is right for an infinite x, or is checked as a division is below."""
        if reader.output not in narrowed:
            return reader.op in ("Cast", "Shape")  # PyTorch also rounds to infinity where it leaves float64
        if reader.op == "AddV2" and reader.inputs[1].is_constant:
            return is_harmless(reader.output)
        is_divisor = reader.op == "RealDiv" and reader.inputs[0] is not x
        return is_divisor or reader.op in ("Reciprocal", "Tanh", "Sigmoid")

    def is_harmless(x: OpValue) -> bool:
        is_widened = any(reader.output.dtype == "float64" for reader in readers[x])
        return not is_widened and all(absorbs(reader, x) for reader in readers[x])

    failures: list[OpValue] = []
    underflowed: dict[OpValue, OpValue] = {}  # for each value, whether a number that leads to it was flushed to zero
    for node in nodes:
        tracer().layer = node.layer
        if _may_overflow(node) and not is_harmless(node.output):
            failures.append(_overflows(node))
        if node.op == "RealDiv" and (divisor := node.inputs[1]) in narrowed and _may_overflow(divisor.node):
            failures.append(
                trace(lambda x, y: _anywhere((tf.abs(x) > MAX_NUMERATOR) & (tf.abs(y) > LARGEST)), *node.inputs)
            )
        if (small := _magnified_operand(node)) in underflowed:
            failures.append(trace(lambda x, flag: flag & _anywhere(tf.abs(x) < NEARLY_ZERO), small, underflowed[small]))
        flags = [underflowed[x] for x in node.inputs if x in underflowed]
        if node.op in (*_MULTIPLYING, *_COMBINING_PRODUCTS):
            flags.append(_underflows(node))
        if flags:
            underflowed[node.output] = _either(*flags)
    if failures:
        graph.outputs[0] = _required(graph.outputs[0], trace(tf.logical_not, _either(*failures)))


def _required(output: OpValue, condition: OpValue) -> OpValue:
    if output.op == "Cast" and output.dtype == "float64":  # only a cast can write float64
        return output.node.but([_required(output.node.inputs[0], condition)])
    return fused("Require", [output, condition], output.shape, message=MESSAGE)

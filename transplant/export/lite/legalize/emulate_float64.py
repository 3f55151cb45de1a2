"""Python computes a size such as `int(n / (m / 4))` in double precision, which TFLite lacks.

The last bit decides the result, so float32 will not do. Each step is done in int64, and rounded as IEEE 754 says.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from transplant.export.ir.graph import OpNode, OpValue
from transplant.export.ir.passes import Pass, Replacement
from transplant.export.ir.tracing import tensor_of, value_of
from transplant.layers.kernels.table import Tensor

DOUBLES = Pass("doubles", "Cast(RealDiv(n, m) in float64, int32) -> long division in int64")
_POWERS = 2 ** np.arange(63, dtype="int64")
_ZERO_EXPONENT = -2000


class Double(NamedTuple):
    """mantissa * 2 ** exponent, with 53 bits in the mantissa."""

    mantissa: Tensor
    exponent: Tensor


def _unit(bits: Tensor) -> Tensor:
    return tf.gather(_POWERS, tf.clip_by_value(bits, 0, 62))


def _nearest(number: Tensor, unit: Tensor) -> Tensor:
    """number / unit, with halves rounded to even."""
    whole, rest = number // unit, number % unit
    return whole + tf.cast(rest + whole % 2 > unit - rest, tf.int64)


def _marked(whole: Tensor, rest: Tensor) -> Tensor:
    """An odd last bit records that something was cut off, which is all that a later rounding needs."""
    return whole + tf.cast(tf.not_equal(rest, 0), tf.int64) * (1 - whole % 2)


def _rounded(number: Tensor, exponent: Tensor | int) -> Double:
    spare = tf.reduce_sum(tf.cast(tf.abs(number) >= _POWERS, tf.int64)) - 53
    is_zero = tf.cast(tf.equal(number, 0), tf.int64)
    return Double(
        _nearest(number, _unit(spare)) * _unit(-spare), (exponent + spare) * (1 - is_zero) + _ZERO_EXPONENT * is_zero
    )


def _widened(number: Tensor) -> Double:
    """A finite float32, from its bits."""
    bits = tf.bitcast(tf.abs(number), tf.int32)
    exponent, fraction = tf.cast(bits // 2**23, tf.int64), tf.cast(bits % 2**23, tf.int64)
    size = fraction + 2**23 * tf.minimum(exponent, 1)
    return _rounded(size * tf.cast(tf.sign(number), tf.int64), tf.maximum(exponent, 1) - 150)


def _unpacked(number: Tensor) -> Double:
    """A finite float64, from its bits."""
    bits = tf.bitcast(number, tf.int64)
    is_negative = tf.cast(bits < 0, tf.int64)
    bits = bits + is_negative * 2**62 + is_negative * 2**62  # This clears the sign bit.
    exponent, fraction = bits // 2**52, bits % 2**52
    size = fraction + 2**52 * tf.minimum(exponent, 1)
    return _rounded(size * (1 - 2 * is_negative), tf.maximum(exponent, 1) - 1075)


def packed(x: Double) -> Tensor:
    """The float64 with this value, which is zero or a normal number."""
    bits = (tf.abs(x.mantissa) + (x.exponent + 1074) * 2**52) * tf.abs(tf.sign(x.mantissa))
    is_negative = tf.cast(x.mantissa < 0, tf.int64)
    return tf.bitcast(bits - is_negative * 2**62 - is_negative * 2**62, tf.float64)


def _sum(x: Double, y: Double) -> Double:
    exponent = tf.maximum(x.exponent, y.exponent)
    terms = [(term.mantissa * 256, _unit(exponent - term.exponent)) for term in (x, y)]
    return _rounded(sum(_marked(number // unit, number % unit) for number, unit in terms), exponent - 8)


def _product(x: Double, y: Double) -> Double:
    (a, b), (c, d) = ((tf.abs(factor.mantissa) // 2**27, tf.abs(factor.mantissa) % 2**27) for factor in (x, y))
    middle = a * d + b * c + b * d // 2**27
    size = _marked(a * c * 2**9 + middle // 2**18, middle % 2**18 + b * d % 2**27)
    return _rounded(size * tf.sign(x.mantissa) * tf.sign(y.mantissa), x.exponent + y.exponent + 45)


def _quotient(x: Double, y: Double) -> Double:
    size, rest, divisor = 0, tf.abs(x.mantissa), tf.abs(y.mantissa)
    for _ in range(7):  # long division, by digits so short that float32 finds them
        shifted, rest = rest * 256, rest * 256 % divisor
        size = size * 256 + tf.cast(
            tf.round(tf.cast(shifted - rest, tf.float32) / tf.cast(divisor, tf.float32)), tf.int64
        )
    return _rounded(_marked(size, rest) * tf.sign(x.mantissa) * tf.sign(y.mantissa), x.exponent - y.exponent - 56)


def _negated(x: Double) -> Double:
    return Double(-x.mantissa, x.exponent)


def _floor(x: Double) -> Tensor:
    return x.mantissa * _unit(x.exponent) // _unit(-x.exponent)


def _chosen(condition: Tensor, x: Double, y: Double) -> Double:
    return Double(*(tf.where(condition, one, other) for one, other in zip(x, y, strict=True)))


def _is_less(x: Double, y: Double) -> Tensor:
    return _sum(x, _negated(y)).mantissa < 0


def _rough_root(x: Double) -> Double:
    """Of a whole number: exact where the root is whole, and else on the right side of every half."""
    square = _floor(x)
    root = tf.cast(tf.round(tf.sqrt(tf.cast(square, tf.float32))), tf.int64)
    root -= tf.cast(root * root > square, tf.int64)
    rest = square - root * root
    return _rounded(4 * root + tf.cast(rest > 0, tf.int64) + 2 * tf.cast(rest > root, tf.int64), -2)


_ROUNDINGS: dict[str, Callable[[Double], Tensor]] = {
    "Floor": _floor,
    "Ceil": lambda x: -_floor(_negated(x)),
    "Round": lambda x: _nearest(x.mantissa * _unit(x.exponent), _unit(-x.exponent)),
}
_STEPS: dict[str, Callable[..., Double]] = {
    "AddV2": _sum,
    "Sub": lambda x, y: _sum(x, _negated(y)),
    "Mul": _product,
    "RealDiv": _quotient,
    "Neg": _negated,
    "Maximum": lambda x, y: _chosen(_is_less(x, y), y, x),
    "Minimum": lambda x, y: _chosen(_is_less(x, y), x, y),
    "SelectV2": _chosen,
}
_PASSING_ON = {"Identity": 0, "StopGradient": 0, "Reshape": 0, "EnsureShape": 0, "Cast": 0, "Fill": 1}  # by which input
COMPARISONS = ("Less", "LessEqual", "Greater", "GreaterEqual")


class NotEmulated(Exception):
    """The number comes from something else than whole numbers, constants and carried numbers."""


def is_carried(value: OpValue) -> bool:
    """Whether it is a float64 scalar that comes from the state, a loop or a branch."""
    is_given = not value.is_constant and (value.node is None or bool(value.node.bodies) or value.op == "Bitcast")
    return is_given and value.dtype == "float64" and value.shape == ()


def read(value: OpValue, known: dict[OpValue, Double], is_rounded: bool = False) -> Double:
    """Emits the integer operators that compute a float64 scalar. `known` holds the values that are done."""
    if is_carried(value):
        return known[value] if value in known else known.setdefault(value, _unpacked(tensor_of(value)))
    if value.op in _PASSING_ON and value.node.inputs[_PASSING_ON[value.op]].dtype == "float64":
        return read(value.node.inputs[_PASSING_ON[value.op]], known, is_rounded)
    if value.shape != () or not (value.node or (value.is_constant and np.isfinite(value.array))):
        raise NotEmulated
    if value.is_constant:
        fraction, exponent = math.frexp(value.array)
        return Double(
            tf.constant(int(fraction * 2**53), tf.int64),
            tf.constant(exponent - 53 if fraction else _ZERO_EXPONENT, tf.int64),
        )
    node = value.node
    if node.op == "Pow" and is_rounded and node.inputs[1].array == 0.5 and node.inputs[0].op == "Cast":
        return _rough_root(read(node.inputs[0], known))
    if value not in known:
        if node.op == "Cast" and node.inputs[0].dtype in ("int32", "int64"):
            known[value] = _rounded(tf.cast(tensor_of(node.inputs[0]), tf.int64), 0)
        elif node.op == "Cast" and node.inputs[0].dtype == "float32":
            known[value] = _widened(tensor_of(node.inputs[0]))
        elif node.op in _ROUNDINGS:
            known[value] = _rounded(_ROUNDINGS[node.op](read(node.inputs[0], known, is_rounded=True)), 0)
        elif node.op in _STEPS:
            known[value] = _STEPS[node.op](
                *(read(x, known) if x.dtype == "float64" else truth_of(x, known) for x in node.inputs)
            )
        else:
            raise NotEmulated
    return known[value]


def truth_of(condition: OpValue, known: dict[OpValue, Double]) -> Tensor:
    if condition.op not in COMPARISONS or condition.node.inputs[0].dtype != "float64":
        return tensor_of(condition)
    x, y = condition.node.inputs[:: 1 if condition.op in ("Less", "GreaterEqual") else -1]
    is_less = _is_less(read(x, known, is_rounded=y.array == 0), read(y, known))
    truth = tf.logical_not(is_less) if condition.op.endswith("Equal") else is_less
    for value in known:
        if value.op == "Cast" and (single := value.node.inputs[0]).dtype == "float32":
            truth &= tf.equal(tensor_of(single), tensor_of(single))  # Every comparison with NaN is false.
    return truth


@DOUBLES.on("Cast")
def size_in_integers(node: OpNode) -> Replacement:
    if node.inputs[0].dtype != "float64" or node.output.dtype not in ("int32", "int64", "float32"):
        return None
    try:
        size = read(node.inputs[0], {})
    except NotEmulated:
        return None
    if node.output.dtype == "float32":  # such as the step of a resize by a dynamic factor
        fraction = tf.cast(size.mantissa, tf.float32) * 2.0**-52
        return value_of(fraction * tf.pow(2.0, tf.cast(size.exponent + 52, tf.float32)))
    towards_zero = tf.sign(size.mantissa) * _floor(Double(tf.abs(size.mantissa), size.exponent))
    return value_of(tf.cast(towards_zero, node.output.dtype))

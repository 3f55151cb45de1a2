"""Decomposes the element-wise functions that TFLite lacks into those that it has, to float32's precision.

A decomposition may use another operator of the table, which the pass then decomposes in its next round.
"""

import functools
import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from transplant.export.ir.graph import OpNode
from transplant.export.ir.passes import Pass, Replacement
from transplant.export.ir.tracing import trace
from transplant.layers.kernels.table import Tensor

ARITHMETIC = Pass("arithmetic", "Tan(x) -> RealDiv(Sin(x), Cos(x))")
SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _polynomial(function: Callable[[float], float], x: tf.Tensor, low: float, high: float, degree: int) -> tf.Tensor:
    """Emits a polynomial that approximates `function(x)` for x in [low, high].

    The polynomial interpolates the function at Chebyshev's points, and is fitted now, during export. It is evaluated by
    Horner's rule, after the interval has been mapped to [-1, 1].
    """
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, [low, high])
    t = x * (2 / (high - low)) - (high + low) / (high - low)
    coefficients = np.polynomial.chebyshev.cheb2poly(series.coef)[::-1].tolist()
    return functools.reduce(lambda total, coefficient: total * t + coefficient, coefficients)


def _erfc_of_abs(x: tf.Tensor) -> tf.Tensor:
    """Emits erfc(|x|) as exp(-x * x) * t * p(t), where t = 2 / (2 + |x|) and the polynomial p fits the smooth rest."""

    def smooth_part(t: float) -> float:
        size = 2 / t - 2
        return math.erfc(size) * math.exp(size * size) / t

    t = 2 / (2 + tf.minimum(tf.abs(x), 11.0))  # beyond 11, the result is below the smallest float32
    return tf.exp(-x * x) * t * _polynomial(smooth_part, t, 2 / 13, 1, 11)


def _erf(x: tf.Tensor) -> tf.Tensor:
    """Emits erf(x). Below 1 it is an odd polynomial, because 1 - erfc(x) would lose the digits of a small result."""
    near_zero = x * _polynomial(lambda square: math.erf(square**0.5) / square**0.5, x * x, 0, 1, 6)
    return tf.where(tf.abs(x) < 1, near_zero, tf.sign(x) * (1 - _erfc_of_abs(x)))


def _erfc(x: tf.Tensor) -> tf.Tensor:
    """Emits erfc(x), using erfc(-x) = 2 - erfc(x)."""
    tail = _erfc_of_abs(x)
    return tf.where(x < 0, 2 - tail, tail)


def _bessel_i0(x: tf.Tensor) -> tf.Tensor:
    """Emits the modified Bessel function I0 as exp(|x|) * sqrt(t) * p(t), where t = 4 / (4 + |x|) and p is fitted."""

    def smooth_part(t: float) -> float:
        size = 4 / t - 4
        return float(np.i0(size)) * math.exp(-size) / math.sqrt(t)

    t = 4 / (4 + tf.minimum(tf.abs(x), 92.0))  # beyond 92, the result is above the largest float32
    return tf.exp(tf.abs(x)) * tf.sqrt(t) * _polynomial(smooth_part, t, 1 / 24, 1, 14)


def _log1p(x: tf.Tensor) -> tf.Tensor:
    """Emits log(1 + x)."""
    # Near zero, 1 + x loses the digits of x. There, the equal 2 * atanh(x / (2 + x)) is used, as a polynomial.
    z = x / (2 + x)
    series = z * _polynomial(lambda square: 2 * math.atanh(square**0.5) / square**0.5, z * z, 0, 1 / 9, 4)
    return tf.where(tf.abs(x) < 0.5, series, tf.math.log(1 + x))


def _expm1(x: tf.Tensor) -> tf.Tensor:
    """Emits exp(x) - 1. Near zero the subtraction would cancel, so the equal tanh(x / 2) * (exp(x) + 1) is used."""
    return tf.where(tf.abs(x) < 1, tf.tanh(x * 0.5) * (tf.exp(x) + 1), tf.exp(x) - 1)


def _power_of_two(exponent: tf.Tensor) -> tf.Tensor:
    """Emits `1 << exponent` as a lookup in a table of the exponent's integer dtype."""
    dtype = exponent.dtype.name
    return tf.gather(np.left_shift(np.ones(64, dtype), np.arange(64, dtype=dtype)), exponent)


def _right_shift(x: Tensor, count: Tensor) -> Tensor:
    """Emits `x >> count` as two floor divisions. One would not do, because the highest power of two is negative."""
    return x // _power_of_two(count // 2) // _power_of_two(count - count // 2)


def _asinh(x: tf.Tensor) -> tf.Tensor:
    """Emits log(x + sqrt(1 + x * x)) without cancellation near 0, and as log(2 * |x|) where x * x could overflow."""
    size = tf.abs(x)
    moderate = _log1p(size + x * x / (1 + tf.sqrt(1 + x * x)))
    return tf.sign(x) * tf.where(size > 1e8, tf.math.log(size) + math.log(2), moderate)


def _acosh(x: tf.Tensor) -> tf.Tensor:
    """Emits log(x + sqrt(x * x - 1)) without cancellation near 1, and as log(2 * x) for a large x."""
    return tf.where(x > 1e8, tf.math.log(x) + math.log(2), _log1p(x - 1 + tf.sqrt(x - 1) * tf.sqrt(x + 1)))


def _cosh(x: tf.Tensor) -> tf.Tensor:
    """Emits (exp(x) + exp(-x)) / 2, from the square root of exp(|x|)."""
    root = tf.exp(tf.abs(x) * 0.5)  # exp(x) overflows a little before cosh(x) does
    return root * 0.5 * root + 0.5 / root / root


def _truncated_remainder(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """Emits the remainder that has the sign of x, as C's does."""
    size = tf.math.floormod(tf.abs(x), tf.abs(y))
    return tf.where(x < 0, -size, size)


def _truncated_quotient(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """Emits x / y, rounded towards zero."""
    if x.dtype.is_floating:
        return tf.where(x / y < 0, tf.math.ceil(x / y), tf.floor(x / y))
    return tf.math.floordiv(x - _truncated_remainder(x, y), y)


def _bitwise_and(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """Emits x & y from XOR, TFLite's only bitwise logic, using x + y = (x ^ y) + 2 * (x & y).

    The identity is applied to the halves of x and y, which keeps the sum in range. The lowest bit is added separately.
    """
    half_x, half_y = x // 2, y // 2
    return half_x - tf.bitwise.bitwise_xor(half_x, half_y) + half_y + (x % 2) * (y % 2)


DECOMPOSITIONS: dict[str, Callable[..., tf.Tensor]] = {
    "Erf": _erf,
    "Erfc": _erfc,
    "BesselI0": _bessel_i0,
    "Log1p": _log1p,
    "Expm1": _expm1,
    "Tan": lambda x: tf.sin(x) / tf.cos(x),
    "Atan": lambda x: tf.atan2(x, tf.ones_like(x)),
    "Asin": lambda x: tf.atan2(x, tf.sqrt((1 - x) * (1 + x))),
    "Acos": lambda x: tf.atan2(tf.sqrt((1 - x) * (1 + x)), x),
    "Sinh": lambda x: tf.tanh(x) * _cosh(x),
    "Cosh": _cosh,
    "Asinh": _asinh,
    "Acosh": _acosh,
    "Atanh": lambda x: 0.5 * (_log1p(x) - _log1p(-x)),
    "Softplus": lambda x: tf.nn.relu(x) + _log1p(tf.exp(-tf.abs(x))),
    "Softsign": lambda x: x / (1 + tf.abs(x)),
    "Selu": lambda x: tf.nn.relu(x) * SELU_SCALE + _expm1(tf.minimum(x, 0.0)) * (SELU_SCALE * SELU_ALPHA),
    "Reciprocal": lambda x: 1 / x,
    "Inv": lambda x: 1 / x,
    "IsNan": lambda x: tf.not_equal(x, x),
    "IsInf": lambda x: tf.equal(tf.abs(x), math.inf),
    "IsFinite": lambda x: tf.abs(x) < math.inf,
    "DivNoNan": lambda x, y: tf.where(tf.equal(y, 0), 0.0, x / y),
    "MulNoNan": lambda x, y: tf.where(tf.equal(y, 0), 0.0, x * y),
    "Xdivy": lambda x, y: tf.where(tf.equal(x, 0), 0.0, x / y),
    "Xlogy": lambda x, y: tf.where(tf.equal(x, 0), 0.0, x * tf.math.log(y)),
    "Xlog1py": lambda x, y: tf.where(tf.equal(x, 0), 0.0, x * _log1p(y)),
    "ClipByValue": lambda x, low, high: tf.maximum(tf.minimum(x, high), low),
    "Div": lambda x, y: x / y if x.dtype.is_floating else _truncated_quotient(x, y),
    "TruncateDiv": _truncated_quotient,
    "Mod": _truncated_remainder,
    "TruncateMod": _truncated_remainder,
    "AddN": lambda *terms: functools.reduce(tf.add, terms),
    "Invert": lambda x: -1 - x,
    "LeftShift": lambda x, count: x * _power_of_two(count),
    "RightShift": _right_shift,
    "BitwiseAnd": _bitwise_and,
    "BitwiseOr": lambda x, y: tf.bitwise.bitwise_xor(x, y) + _bitwise_and(x, y),
}


@ARITHMETIC.on(*DECOMPOSITIONS)
def decompose_elementwise(node: OpNode) -> Replacement:
    """Replaces an element-wise operator that has no builtin by its entry in DECOMPOSITIONS.

    Example:
        Tan(x)    ->  Sin(x) / Cos(x)
        IsNan(x)  ->  NotEqual(x, x)
    """
    if node.inputs[0].dtype not in ("float32", "int32", "int64"):
        return None
    return trace(DECOMPOSITIONS[node.op], *node.inputs)


@ARITHMETIC.on("NotEqual")
def not_equal_to_true_as_not(node: OpNode) -> Replacement:
    """Replaces a comparison of a bool tensor with the scalar True by the negation that it amounts to.

    Example:
        NotEqual(mask, True)  ->  LogicalNot(mask)
    """
    x, other = node.inputs
    is_true = other.dtype == "bool" and other.is_constant and not other.rank and other.array
    return node.becomes("LogicalNot", [x]) if is_true else None

"""Kernels for special functions, and for functions of a float's sign and exponent."""

import math

import tensorflow as tf

from transplant.layers.kernels.elementwise import cast_like
from transplant.layers.kernels.table import KERNELS, Tensor, TensorOrNumber, kernel

KERNELS.update(
    bessel_i0=tf.math.bessel_i0,
    erfinv=tf.math.erfinv,
    igamma=tf.math.igamma,
    igammac=tf.math.igammac,
    lgamma=tf.math.lgamma,
    nextafter=tf.math.nextafter,
)


@kernel
def polygamma(order: int, x: Tensor) -> Tensor:
    """Compute the derivative of this order of the digamma function, with PyTorch's values at poles and infinities."""
    if order:
        wide = tf.cast(x, tf.float64)  # TensorFlow's single-precision series is wrong below 0.
        result = tf.cast(tf.math.polygamma(cast_like(order, wide), wide), x.dtype)
        if order == 1:
            return tf.where(tf.equal(x, -math.inf), cast_like(math.nan, x), result)
        # PyTorch's poles are infinite, with the sign that they have from the right.
        result = tf.where((x <= 0) & tf.equal(x, tf.floor(x)), cast_like(-((-1) ** order) * math.inf, x), result)
        return tf.where(tf.equal(x, math.inf), cast_like(math.nan, x), result)
    return tf.where(tf.equal(x, 0), -1 / x, tf.math.digamma(x))  # TensorFlow gives NaN at 0.


@kernel
def incomplete_gamma(a: Tensor, x: Tensor, upper: bool) -> Tensor:
    """Compute the regularized lower or `upper` incomplete gamma function, with PyTorch's values at its edges."""
    dtype = a.dtype
    a = tf.cast(a, tf.float64)
    x = tf.cast(x, tf.float64)
    is_inside = (a > 0) & (a < math.inf) & (x > 0) & (x < math.inf)
    # At the edges, the lower function is 1 (full) or 0 (empty). Where both would hold, it is NaN.
    is_full = tf.equal(a, 0) | tf.equal(x, math.inf)
    is_empty = tf.equal(x, 0) | tf.equal(a, math.inf)
    is_edge = tf.not_equal(is_full, is_empty) & ~((a < 0) | (x < 0)) & (tf.not_equal(a, 0) | (x > 0))
    edge = tf.where(is_edge, tf.cast(is_empty if upper else is_full, tf.float64), cast_like(math.nan, x))
    a, x = (tf.where(is_inside, operand, cast_like(1, x)) for operand in (a, x))
    # TensorFlow's series stops too early for a large a, where Wilson and Hilferty's normal curve is within 1e-7.
    is_large = a > 5e4
    score = (tf.math.expm1(tf.math.log(x / a) / 3) + 1 / (9 * a)) * tf.sqrt(4.5 * a)
    series = (tf.math.igammac if upper else tf.math.igamma)(tf.where(is_large, cast_like(1, a), a), x)
    inside = tf.where(is_large, tf.math.erfc(score if upper else -score) / 2, series)
    return tf.cast(tf.where(is_inside, inside, edge), dtype)


@kernel
def sign_bit(x: TensorOrNumber) -> Tensor:
    """Return whether the sign bit is set, which it also is for -0.0."""
    return tf.bitcast(tf.stop_gradient(tf.cast(x, tf.float32)), tf.int32) < 0


@kernel
def hypotenuse(x: Tensor, y: Tensor) -> Tensor:
    """Compute `sqrt(x * x + y * y)`, with both scaled first so that no square overflows."""
    scale = tf.stop_gradient(tf.maximum(tf.abs(x), tf.abs(y)))
    scale = tf.where((scale > 0) & (scale < math.inf), scale, tf.ones_like(scale))
    is_infinite = tf.equal(tf.abs(x), math.inf) | tf.equal(tf.abs(y), math.inf)
    return tf.where(is_infinite, cast_like(math.inf, x), scale * tf.sqrt(tf.square(x / scale) + tf.square(y / scale)))


@kernel
def mantissa_and_exponent(x: Tensor) -> list[Tensor]:
    """Compute `torch.frexp`: a mantissa whose magnitude lies in [0.5, 1), and the exponent of two.

    A logarithm gives a guess of the exponent, which is then corrected by one. Zero, infinity and NaN have the
    exponent 0.
    """
    is_ordinary = (tf.abs(x) > 0) & (tf.abs(x) < math.inf)
    size = tf.stop_gradient(tf.where(is_ordinary, tf.abs(x), cast_like(0.75, x)))

    def scaled(number: Tensor, exponent: Tensor) -> Tensor:
        """Divide by `2 ** exponent` in two steps, because the whole power may be out of range."""
        half = tf.floor(exponent / 2)
        two = cast_like(2, x)
        return number * tf.pow(two, -half) * tf.pow(two, half - exponent)

    guess = tf.floor(tf.math.log(size) / math.log(2)) + 1
    rough = scaled(size, guess)
    exponent = guess + tf.cast(rough >= 1, x.dtype) - tf.cast(rough < 0.5, x.dtype)
    return [scaled(x, exponent), tf.cast(exponent, tf.int32)]

"""Special functions, and functions of a float's sign and exponent."""

import math
from typing import Any

import tensorflow as tf

from transplant.layers.kernels.elementwise import cast_like
from transplant.layers.kernels.table import KERNELS, Tensor, kernel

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
    if order:
        wide = tf.cast(x, tf.float64)  # TensorFlow's single-precision series is wrong below 0
        return tf.cast(tf.math.polygamma(cast_like(order, wide), wide), x.dtype)
    return tf.where(tf.equal(x, 0), -1 / x, tf.math.digamma(x))  # TensorFlow gives NaN at 0


@kernel
def sign_bit(x: Any) -> Tensor:
    """True also for -0.0."""
    return tf.bitcast(tf.stop_gradient(tf.cast(x, tf.float32)), tf.int32) < 0


@kernel
def hypotenuse(x: Tensor, y: Tensor) -> Tensor:
    """Scaled, so that no square overflows."""
    scale = tf.stop_gradient(tf.maximum(tf.abs(x), tf.abs(y)))
    scale = tf.where((scale > 0) & (scale < math.inf), scale, tf.ones_like(scale))
    is_infinite = tf.equal(tf.abs(x), math.inf) | tf.equal(tf.abs(y), math.inf)
    return tf.where(is_infinite, cast_like(math.inf, x), scale * tf.sqrt(tf.square(x / scale) + tf.square(y / scale)))


@kernel
def mantissa_and_exponent(x: Tensor) -> list[Tensor]:
    is_ordinary = (tf.abs(x) > 0) & (tf.abs(x) < math.inf)
    size = tf.stop_gradient(tf.where(is_ordinary, tf.abs(x), cast_like(0.75, x)))

    def scaled(number: Tensor, exponent: Tensor) -> Tensor:
        half, two = tf.floor(exponent / 2), cast_like(2, x)  # the whole power may be out of range
        return number * tf.pow(two, -half) * tf.pow(two, half - exponent)

    guess = tf.floor(tf.math.log(size) / math.log(2)) + 1
    rough = scaled(size, guess)
    exponent = guess + tf.cast(rough >= 1, x.dtype) - tf.cast(rough < 0.5, x.dtype)
    return [scaled(x, exponent), tf.cast(exponent, tf.int32)]

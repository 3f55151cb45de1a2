"""Computes which input pixels each output pixel of a resize reads along one axis, and with which weights.

A *tap* is one such pixel with its weight. Throughout, `n` and `out` are the lengths of the input and the output,
`factor` is the scale factor or None for their ratio, and `corners` is `align_corners`.

The order of the arithmetic is PyTorch's, because its rounding decides which pixel is read.
"""

import math

import tensorflow as tf

from transplant.layers.kernels.table import AxisLength, Tensor

ANTIALIAS_RADII = {"bilinear": 1.0, "bicubic": 2.0, "lanczos": 3.0}


def source_step(n: AxisLength, out: AxisLength, factor: float | None, corners: bool, dtype: tf.DType) -> Tensor:
    """Return the distance in the input between two neighbouring pixels of the output."""
    if corners:
        return tf.cast((n - 1) * tf.minimum(out - 1, 1), dtype) / tf.cast(tf.maximum(out - 1, 1), dtype)
    if factor is None:
        return tf.cast(n, dtype) / tf.cast(out, dtype)
    return tf.cast(1 / factor, dtype) if tf.is_tensor(factor) else tf.constant(1 / factor, dtype)


def source_coordinates(step: Tensor, out: AxisLength, corners: bool) -> Tensor:
    """Return the position in the input at which each of the `out` output pixels samples it."""
    positions = tf.cast(tf.range(out), step.dtype)
    return step * positions if corners else step * (positions + 0.5) - 0.5


def nearest_sources(n: AxisLength, out: AxisLength, factor: float | None, exact: bool, small: Tensor | bool) -> Tensor:
    """Return the input pixel that each output pixel copies. `exact` selects the mode "nearest-exact".

    PyTorch has one CPU kernel for `small` two-dimensional outputs and one for all others, and they differ at some
    sizes.
    """
    positions = tf.range(out)
    step = source_step(n, out, factor, False, tf.float32)
    centres = tf.cast(positions, tf.float32) + (0.5 if exact else 0.0)
    sources = tf.cast(centres * step, tf.int32)
    if exact:
        # The kernel for large outputs subtracts 0.5 in a fused multiply-add and adds it again, which rounds a
        # coordinate just under 1 up. Splitting the step in two gives the product without rounding.
        coarse = tf.floor(step * 4096) / 4096
        reached = (coarse * centres - 1) + (step - coarse) * centres > -1.5 * 2.0**-25
        sources = tf.maximum(sources, tf.cast(tf.logical_and(reached, tf.logical_not(small)), tf.int32))
    elif factor is not None:
        # The kernel for small outputs forgets the factor when the length is kept or doubled.
        for times in (1, 2):
            sources = tf.where(tf.logical_and(small, tf.equal(out, times * n)), positions // times, sources)
    return tf.minimum(sources, n - 1)


def linear_taps(
    n: AxisLength, out: AxisLength, factor: float | None, corners: bool, dtype: tf.DType
) -> list[tuple[Tensor, Tensor]]:
    """Return (input pixels, weights) for the left and for the right neighbour of each output pixel."""
    step = source_step(n, out, factor, corners, dtype)
    if factor is not None:  # An axis that keeps its length is copied, whatever the factor.
        step = tf.where(tf.equal(n, out), tf.ones_like(step), step)
    coordinates = tf.maximum(source_coordinates(step, out, corners), 0)
    left = tf.minimum(tf.cast(coordinates, tf.int32), n - 1)
    fraction = tf.minimum(coordinates - tf.cast(left, dtype), 1)
    return [(left, 1 - fraction), (tf.minimum(left + 1, n - 1), fraction)]


def cubic_weight(distance: Tensor, a: float) -> Tensor:
    """Evaluate Keys' cubic convolution kernel with the coefficient `a`, for distances from 0 to 2."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a
    return tf.where(distance < 1, near, far)


def cubic_taps(
    n: AxisLength, out: AxisLength, factor: float | None, corners: bool, dtype: tf.DType
) -> list[tuple[Tensor, Tensor]]:
    """Return (input pixels, weights) for each of the four neighbours. The border pixels are repeated outwards."""
    coordinates = source_coordinates(source_step(n, out, factor, corners, dtype), out, corners)
    floor = tf.floor(coordinates)
    left = tf.cast(floor, tf.int32)
    fraction = coordinates - floor
    return [
        (tf.minimum(tf.maximum(left + shift, 0), n - 1), cubic_weight(tf.abs(fraction - shift), -0.75))
        for shift in (-1, 0, 1, 2)
    ]


def antialias_filter(distance: Tensor, mode: str) -> Tensor:
    """Evaluate the triangle, cubic or Lanczos filter at distances within its radius."""
    if mode == "bilinear":
        return 1 - distance
    if mode == "bicubic":
        return cubic_weight(distance, -0.5)
    angle = tf.maximum(distance, 1e-9) * math.pi
    return 3 * tf.sin(angle) * tf.sin(angle / 3) / (angle * angle)


def antialias_taps(
    n: AxisLength, out: AxisLength, factor: float | None, corners: bool, mode: str, dtype: tf.DType
) -> tuple[Tensor, Tensor]:
    """Return the input pixels and the weights, both (out, taps), of a filter that widens as the axis shrinks."""
    step = source_step(n, out, factor, corners, dtype)
    step = tf.where(tf.equal(n, out), tf.ones_like(step), step)
    stretch = tf.maximum(step, 1)
    support = stretch * ANTIALIAS_RADII[mode]
    centres = tf.expand_dims(step * (tf.cast(tf.range(out), dtype) + 0.5), 1)
    first = tf.maximum(tf.cast(centres - support + 0.5, tf.int32), 0)
    end = tf.minimum(tf.cast(centres + support + 0.5, tf.int32), n)
    sources = first + tf.range(tf.reduce_max(end - first))
    distance = tf.abs((tf.cast(sources, dtype) - centres + 0.5) * (1 / stretch))
    inside = tf.logical_and(sources < end, distance < ANTIALIAS_RADII[mode])
    weights = antialias_filter(distance, mode) * tf.cast(inside, dtype)
    return tf.minimum(sources, n - 1), weights / tf.reduce_sum(weights, 1, keepdims=True)

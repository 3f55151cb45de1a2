"""Sums and maxima over any windows, one axis at a time: for the pooling that TensorFlow has no fused kernel for."""

from typing import NamedTuple

import tensorflow as tf

from transplant.layers.kernels.spatial import all_static, around_axis, before_axes, known_equal, precomputed, reshaped
from transplant.layers.kernels.table import Length, Tensor, dim, dims

MAX_UNROLLED_TAPS = 8


class AxisWindows(NamedTuple):
    """Window `i` holds `count[i]` positions, `step` apart, from `first[i]` on. None holds more than `taps`."""

    first: Tensor
    count: Tensor
    step: Length
    taps: Length


def window_position(windows: AxisWindows, tap: int) -> tuple[Tensor, Tensor]:
    """One position of each window, and its number there. A short window repeats its last, which changes no maximum."""
    number = tf.minimum(tap, windows.count - 1)
    return windows.first + number * windows.step, number


def window_positions(windows: AxisWindows, filler: Length | None) -> Tensor:
    """All positions, as (windows, taps). A short window is filled up with `filler`, or else with its last."""
    taps, first, count = tf.range(windows.taps), tf.expand_dims(windows.first, 1), tf.expand_dims(windows.count, 1)
    positions = first + tf.minimum(taps, count - 1) * windows.step
    return positions if filler is None else tf.where(taps < count, positions, filler)


def window_sums(x: Tensor, axis: int, windows: AxisWindows) -> Tensor:
    # Short windows read an appended zero: a weight of zero would turn an infinity into NaN.
    padded = tf.pad(x, [[0, int(other == axis)] for other in range(len(x.shape))])
    return tf.reduce_sum(tf.gather(padded, precomputed(window_positions, windows, dim(x, axis)), axis=axis), axis + 1)


def maxima_by_scan(x: Tensor, carried: Tensor | None, axis: int, windows: AxisWindows) -> tuple[Tensor, Tensor, Tensor]:
    """Each window's last NaN or else first maximum, the element of `carried` there, and its number in the window."""
    best, kept, number = None, None, None
    for tap in range(windows.taps):
        positions, numbers = precomputed(window_position, windows, tap)
        values = tf.gather(x, positions, axis=axis)
        others = None if carried is None else tf.gather(carried, positions, axis=axis)
        if best is None:
            best, kept = values, others
            continue
        better = (values > best) | tf.not_equal(values, values)
        best = tf.where(better, values, best)
        kept = None if carried is None else tf.where(better, others, kept)
        won = tf.cast(better, tf.int32) * before_axes(numbers, len(x.shape) - axis - 1)
        number = won if number is None else tf.maximum(number, won)
    return best, kept, tf.zeros_like(best, tf.int32) if number is None else number


def maxima_by_search(
    x: Tensor, carried: Tensor | None, axis: int, windows: AxisWindows
) -> tuple[Tensor, Tensor, Tensor]:
    """As `maxima_by_scan`, for windows that are long or of unknown length."""
    rows = around_axis(x, axis)
    outer, n, inner = dims(rows)
    places = precomputed(window_positions, windows, None)
    values = tf.gather(rows, places, axis=1)
    # An argmax of the values would skip NaN, and take -inf for the lowest finite number. A later NaN ranks higher.
    is_largest = tf.cast(tf.equal(values, tf.reduce_max(values, 2, keepdims=True)), tf.int32)
    number = tf.argmax(tf.where(tf.not_equal(values, values), before_axes(places + 2, 1), is_largest), 2, tf.int32)
    positions = before_axes(windows.first, 1) + number * windows.step
    flat = (before_axes(tf.range(outer), 2) * n + positions) * inner + tf.range(inner)
    shape = dims(x)
    shape[axis] = dim(windows.first, 0)

    def pick(source: Tensor) -> Tensor:
        return reshaped(tf.gather(tf.reshape(source, [-1]), flat), shape)

    return pick(x), None if carried is None else pick(carried), reshaped(number, shape)


def window_maxima(x: Tensor, windows: list[AxisWindows]) -> list[Tensor]:
    """The maxima, and their flat spatial indices. Starting from the last axis lets the first of equals win."""
    indices, pitch = None, 1
    for axis, along in reversed(list(enumerate(windows, 1))):
        n = dim(x, axis)
        unrolled = all_static(along.taps) and along.taps <= MAX_UNROLLED_TAPS
        x, inner, number = (maxima_by_scan if unrolled else maxima_by_search)(x, indices, axis, along)
        jump = along.step * pitch
        indices = number if known_equal(jump, 1) else number * jump
        indices += before_axes(along.first * pitch, len(x.shape) - axis - 1)
        if inner is not None:
            indices += inner
        pitch *= n
    return [x, tf.cast(indices, tf.int64)]

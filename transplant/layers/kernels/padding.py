"""`F.pad` over any axes."""

import numbers
from collections.abc import Sequence

import tensorflow as tf

from transplant.layers.kernels.spatial import (
    all_static,
    around_axis,
    greatest_length,
    known_equal,
    precomputed,
    reshaped,
    with_lengths,
)
from transplant.layers.kernels.table import Length, Operand, Tensor, dims, kernel

PAD_MODES = ("constant", "reflect", "replicate", "circular")
MAX_PADDED_AXES = 5  # TFLite's limit


def check_padding(amounts: Sequence[Sequence[Length]], mode: str, value: Operand | None) -> None:
    if mode not in PAD_MODES:
        raise ValueError(f"`mode` must be one of {', '.join(PAD_MODES)}. Received: {mode!r}")
    if mode != "constant" and (tf.is_tensor(value) or value):
        raise ValueError(f"Mode {mode!r} takes no `value`. Received: {value}")
    pairs = isinstance(amounts, Sequence) and all(isinstance(pair, Sequence) and len(pair) == 2 for pair in amounts)
    if not pairs or not all(tf.is_tensor(n) or isinstance(n, numbers.Integral) for pair in amounts for n in pair):
        raise ValueError(f"`amounts` must hold one [before, after] pair of integers an axis. Received: {amounts}")


def padded_sources(n: Length, before: Length, after: Length, mode: str) -> Tensor:
    positions = tf.range(n + before + after) - before
    if mode == "replicate":
        return tf.minimum(tf.maximum(positions, 0), n - 1)
    if mode == "reflect":
        return n - 1 - tf.abs(n - 1 - tf.abs(positions))
    # Only this mode crops first: it wraps around what is left.
    start, end = tf.maximum(-before, 0), n + tf.minimum(after, 0)
    return start + (positions - start) % (end - start)


def pad_with_value(x: Tensor, amounts: list[list[Length]], value: Operand | None) -> Tensor:
    if x.dtype in (tf.bool, tf.uint8, tf.int8, tf.int16):  # TFLite pads small integers only when they are quantized.
        return tf.cast(pad_with_value(tf.cast(x, tf.int32), amounts, tf.cast(value, x.dtype)), x.dtype)
    if len(amounts) > MAX_PADDED_AXES:
        for axis, (before, after) in enumerate(amounts):
            if not (known_equal(before, 0) and known_equal(after, 0)):
                shape = dims(x)
                shape[axis] += before + after
                x = reshaped(pad_with_value(around_axis(x, axis), [[0, 0], [before, after], [0, 0]], value), shape)
        return x
    cuts = [[greatest_length(-amount, 0) for amount in pair] for pair in amounts]
    if not all(known_equal(cut, 0) for pair in cuts for cut in pair):
        sizes = [-1 if known_equal(b, 0) else n - a - b for n, (a, b) in zip(dims(x), cuts, strict=True)]
        x = tf.slice(x, [before for before, _ in cuts], sizes)
    margins = [[greatest_length(amount, 0) for amount in pair] for pair in amounts]
    if all(known_equal(margin, 0) for pair in margins for margin in pair):
        return x
    filler = tf.cast(value, x.dtype) if tf.is_tensor(value) else x.dtype.as_numpy_dtype(value)
    return tf.pad(x, margins, constant_values=filler)


@kernel
def pad(x: Tensor, amounts: Sequence[Sequence[Length]], mode: str = "constant", value: Operand | None = 0) -> Tensor:
    """Pads by one [before, after] pair for every axis of `x`. A negative amount crops."""
    check_padding(amounts, mode, value)
    if len(amounts) != len(x.shape):
        raise ValueError(f"`amounts` must hold one pair for each axis of shape {x.shape}. Received: {amounts}")
    amounts = [list(pair) for pair in amounts]
    axes = [(n, before, after) for n, (before, after) in zip(dims(x), amounts, strict=True)]
    for n, before, after in filter(all_static, axes):
        most = {"reflect": max(n - 1, 0), "circular": n}.get(mode)
        if n + before + after < 0 or (most is not None and max(before, after) > most):
            raise ValueError(f"An axis of length {n} is too short for {mode} padding by {[before, after]}.")
    if mode == "constant":
        x = pad_with_value(x, amounts, 0 if value is None else value)
    elif (
        mode == "reflect"
        and x.dtype == tf.float32
        and len(axes) <= 4
        and 0 not in x.shape
        and all_static(amounts)
        and min(map(min, amounts)) >= 0
    ):
        x = tf.pad(x, amounts, "REFLECT")
    else:
        for axis, (n, before, after) in enumerate(axes):
            if not (known_equal(before, 0) and known_equal(after, 0)):
                x = tf.gather(x, precomputed(padded_sources, n, before, after, mode), axis=axis)
    return with_lengths(x, [sum(row) for row in axes])

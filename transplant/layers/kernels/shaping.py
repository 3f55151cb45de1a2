"""Kernels that create tensors, or that reshape, slice and repeat them without changing their values."""

from collections.abc import Sequence

import tensorflow as tf

from transplant.layers.kernels.elementwise import broadcast_leading, cast, require
from transplant.layers.kernels.table import KERNELS, AxisLength, Tensor, TensorOrNumber, dim, dims, kernel

KERNELS.update(concat=tf.concat, reverse=tf.reverse, transpose=tf.transpose)


def with_known_lengths(x: Tensor, shape: Sequence[AxisLength]) -> Tensor:
    """Record the static part of a shape on `x`, because TensorFlow's own inference sometimes drops it."""
    x.set_shape([length if isinstance(length, int) and length >= 0 else None for length in shape])
    return x


def shape_vector(shape: Sequence[AxisLength]) -> Tensor:
    """Convert a list of static and dynamic lengths to an int32 vector."""
    return tf.stack(list(shape)) if any(map(tf.is_tensor, shape)) else tf.constant(shape, tf.int32)


@kernel
def reshape(x: Tensor, shape: Sequence[AxisLength]) -> Tensor:
    return with_known_lengths(tf.reshape(x, shape_vector(shape)), shape)


@kernel
def with_length(x: Tensor, axis: int, length: int) -> Tensor:
    """Declare that an axis has a static length, by reshaping to it."""
    shape = dims(x)
    shape[axis] = length
    return reshape(x, shape)


@kernel
def broadcast_to(x: Tensor, shape: Sequence[AxisLength]) -> Tensor:
    if len(shape) > 5:  # TensorFlow's own kernel broadcasts at most five axes.
        x = broadcast_leading(reshape(x, [1] * (len(shape) - len(x.shape)) + dims(x)), [[length] for length in shape])
    return with_known_lengths(tf.broadcast_to(x, shape_vector(shape)), shape)


@kernel
def tile(x: Tensor, repeats: Sequence[AxisLength]) -> Tensor:
    shape = [length * count for length, count in zip(dims(x), repeats, strict=True)]
    return with_known_lengths(tf.tile(x, shape_vector(repeats)), shape)


@kernel
def fill(shape: Sequence[AxisLength], value: TensorOrNumber, dtype: str) -> Tensor:
    return with_known_lengths(tf.fill(shape_vector(shape), cast(value, dtype)), shape)


@kernel
def arange(count: AxisLength) -> Tensor:
    return tf.range(count)


@kernel
def evenly_spaced(start: Tensor, end: Tensor, steps: AxisLength) -> Tensor:
    """Compute `torch.linspace`. As there, the second half counts back from the end, so that both ends are exact."""
    positions = tf.range(steps)
    step = (end - start) / tf.cast(tf.maximum(steps - 1, 1), start.dtype)
    from_start = start + step * tf.cast(positions, start.dtype)
    from_end = end - step * tf.cast(steps - 1 - positions, start.dtype)
    return with_known_lengths(tf.where(positions < tf.maximum(steps // 2, 1), from_start, from_end), [steps])


@kernel
def slice_axis(x: Tensor, axis: int, start: AxisLength | None, stop: AxisLength | None, step: int = 1) -> Tensor:
    """Return `x[start:stop:step]` along one axis, by Python's rules."""
    shape = list(x.shape)
    known = shape[axis] is not None and not tf.is_tensor(start) and not tf.is_tensor(stop)
    shape[axis] = len(range(shape[axis])[start:stop:step]) if known else None
    return with_known_lengths(x[(slice(None),) * axis + (slice(start, stop, step),)], shape)


@kernel
def select_axis(x: Tensor, axis: int, index: AxisLength) -> Tensor:
    """Return `x[index]` along one axis, which the result lacks."""
    shape = [length for position, length in enumerate(x.shape) if position != axis]
    return with_known_lengths(x[(slice(None),) * axis + (index,)], shape)


@kernel
def write_slice(x: Tensor, src: Tensor, axis: int, start: AxisLength, step: int) -> Tensor:
    """Return `x` after `x[start::step] = src` along one axis, as far as `src` reaches."""
    length = dim(x, axis)
    count = dim(src, axis)
    if tf.is_tensor(start) or tf.is_tensor(length):
        first = tf.clip_by_value(tf.where(start < 0, start + length, start), 0, length)
    else:
        first = slice(start, None).indices(length)[0]
    if step == 1:
        parts = [slice_axis(x, axis, None, first), src, slice_axis(x, axis, first + count, None)]
        return with_known_lengths(tf.concat([part for part in parts if part.shape[axis] != 0] or [x], axis), x.shape)
    # With a step, each position is gathered from `x` and `src` joined together.
    positions = tf.range(length)
    source_positions = (positions - first) // step
    is_written = (positions >= first) & tf.equal((positions - first) % step, 0) & (source_positions < count)
    return tf.gather(tf.concat([x, src], axis), tf.where(is_written, source_positions + length, positions), axis=axis)


@kernel
def gather(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    return tf.gather(x, indices, axis=axis)


@kernel
def within_bounds(x: Tensor, axis: int, least: int, most: int | None, multiple_of: int, message: str) -> Tensor:
    """Return `x`, or fail unless the axis' length is from `least` to `most`, and a multiple of `multiple_of`."""
    length = tf.convert_to_tensor(dim(x, axis))
    holds = (length >= least) & (length <= (most or length)) & tf.equal(length % multiple_of, 0)
    return require(x, holds, message)

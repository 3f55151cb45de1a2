"""Maximum and average pooling with a sliding window."""

import math
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from transplant.layers.kernels.pooling_windows import AxisWindows, window_maxima, window_sums
from transplant.layers.kernels.spatial import (
    all_static,
    before_axes,
    least_length,
    lengths_per_axis,
    precomputed,
    reshaped,
    spatial_lengths,
    widened,
    with_lengths,
)
from transplant.layers.kernels.table import Length, Lengths, Tensor, dims, kernel


class Slide(NamedTuple):
    """How a window moves along one axis of length `n`."""

    n: Length
    size: Length
    stride: Length
    padding: Length
    dilation: Length
    ceil_mode: bool

    @property
    def span(self) -> Length:
        return (self.size - 1) * self.dilation + 1

    @property
    def overhang(self) -> Length:
        """How far a window may pass the end. With `ceil_mode` it must still start before the end."""
        return least_length(self.padding + self.stride - 1, self.span - 1) if self.ceil_mode else self.padding

    @property
    def out(self) -> Length:
        return (self.n + (self.padding + self.overhang - self.span + self.stride)) // self.stride

    @property
    def margins(self) -> list[int]:
        """The padding that the windows reach, before and after."""
        if not all_static(self.n):
            return [self.padding, self.overhang]
        return [self.padding, max((self.out - 1) * self.stride + self.span - self.padding - self.n, 0)]

    @property
    def is_same(self) -> bool:
        """Whether TensorFlow's SAME padding gives these windows. That depends only on the length modulo the stride."""
        lengths = [self.n] if all_static(self.n) else range(self.span, self.span + self.stride)
        return all(
            self._replace(n=n).out == -(-n // self.stride)
            and self.padding == max(self.span - (n % self.stride or self.stride), 0) // 2
            for n in lengths
        )


def window_slides(
    lengths: list[Length],
    kernel_size: Lengths,
    stride: Lengths | None,
    padding: Lengths,
    dilation: Lengths,
    ceil_mode: bool,
) -> list[Slide]:
    rank = len(lengths)
    sizes = lengths_per_axis("kernel_size", kernel_size, rank)
    unset = stride is None or (isinstance(stride, list | tuple) and not stride)
    strides = sizes if unset else lengths_per_axis("stride", stride, rank)
    paddings, dilations = lengths_per_axis("padding", padding, rank, 0), lengths_per_axis("dilation", dilation, rank)
    slides = [Slide._make([*row, ceil_mode]) for row in zip(lengths, sizes, strides, paddings, dilations, strict=True)]
    for slide in slides:
        if all_static(slide) and slide.out < 1:
            raise ValueError(f"A window that spans {slide.span} does not fit an axis of length {slide.n}.")
    return slides


def pooling_slides(
    x: Tensor, kernel_size: Lengths, stride: Lengths | None, padding: Lengths, dilation: Lengths, ceil: bool
) -> list[Slide]:
    slides = window_slides(spatial_lengths(x), kernel_size, stride, padding, dilation, ceil)
    if any(all_static(slide.padding, slide.size) and slide.padding > slide.size // 2 for slide in slides):
        raise ValueError(f"`padding` must be at most half of `kernel_size` ({kernel_size}). Received: {padding}")
    return slides


def sliding_windows(slide: Slide) -> AxisWindows:
    starts = tf.range(slide.out) * slide.stride - slide.padding
    skipped = (tf.maximum(-starts, 0) + slide.dilation - 1) // slide.dilation
    reached = tf.minimum((slide.n - starts + slide.dilation - 1) // slide.dilation, slide.size)
    return AxisWindows(starts + skipped * slide.dilation, reached - skipped, slide.dilation, slide.size)


def can_fuse(slides: list[Slide]) -> bool:
    return all(all_static(slide[1:]) and slide.dilation == 1 for slide in slides)


def fused_pool(pool: Callable[..., Tensor], x: Tensor, slides: list[Slide], filler: float | None) -> Tensor:
    """Runs a 2-D kernel, the only kind that TFLite has. A `filler` of None asks for SAME padding."""
    shape = dims(x)
    result = [shape[0], *(slide.out for slide in slides), shape[-1]]
    if filler is not None and any(any(slide.margins) for slide in slides):
        x = tf.pad(x, [[0, 0], *(slide.margins for slide in slides), [0, 0]], constant_values=filler)
        shape = dims(x)
    sizes, strides = [slide.size for slide in slides], [slide.stride for slide in slides]
    mode = "SAME" if filler is None else "VALID"
    if len(slides) == 2:
        return with_lengths(pool(x, sizes, strides, mode), result)
    if len(slides) == 1:
        return tf.squeeze(pool(tf.expand_dims(x, 1), [1, *sizes], [1, *strides], mode), 1)
    x = pool(reshaped(x, [shape[0] * shape[1], *shape[2:]]), sizes[1:], strides[1:], mode)
    x = reshaped(x, [*shape[:2], result[2] * result[3], shape[-1]])
    return reshaped(pool(x, [sizes[0], 1], [strides[0], 1], mode), result)


def needs_only_same(slides: list[Slide]) -> bool:
    return any(any(slide.margins) for slide in slides) and all(slide.is_same for slide in slides)


@kernel
def max_pool(
    x: Tensor,
    kernel_size: Lengths,
    stride: Lengths | None = None,
    padding: Lengths = 0,
    dilation: Lengths = 1,
    ceil_mode: bool = False,
) -> Tensor:
    slides = pooling_slides(x, kernel_size, stride, padding, dilation, ceil_mode)
    if x.dtype.is_floating and can_fuse(slides):
        # TensorFlow starts from the lowest finite number. No half is that low, so doubling overflows just for -inf.
        wide, is_same = widened(x), needs_only_same(slides)
        halves = fused_pool(tf.nn.max_pool2d, wide * 0.5, slides, None if is_same else -math.inf)
        # Its max pooling may also skip a NaN. An average of non-negative numbers is NaN just where there is one.
        averages = fused_pool(tf.nn.avg_pool2d, tf.nn.relu(tf.stop_gradient(wide)), slides, None if is_same else 0)
        return tf.cast(halves + halves + tf.minimum(averages, 0.0), x.dtype)
    return max_pool_with_indices(x, kernel_size, stride, padding, dilation, ceil_mode)[0]


@kernel
def max_pool_with_indices(
    x: Tensor,
    kernel_size: Lengths,
    stride: Lengths | None = None,
    padding: Lengths = 0,
    dilation: Lengths = 1,
    ceil_mode: bool = False,
) -> list[Tensor]:
    slides = pooling_slides(x, kernel_size, stride, padding, dilation, ceil_mode)
    for slide in slides:
        if all_static(slide) and precomputed(sliding_windows, slide).count.min() < 1:
            raise ValueError(f"With `dilation` {dilation}, a window holds only padding on an axis of length {slide.n}.")
    shape = [x.shape[0], *(slide.out for slide in slides), x.shape[-1]]
    results = window_maxima(x, [precomputed(sliding_windows, slide) for slide in slides])
    return [with_lengths(result, shape) for result in results]


def average_correction(slide: Slide, count_include_pad: bool, dtype: tf.DType) -> Tensor:
    """What turns each window's sum over its full size into its sum over PyTorch's divisor."""
    if count_include_pad:
        divisors = tf.minimum(slide.n + 2 * slide.padding - tf.range(slide.out) * slide.stride, slide.size)
    else:
        divisors = sliding_windows(slide).count
    return tf.cast(slide.size, dtype) / tf.cast(divisors, dtype)


@kernel
def avg_pool(
    x: Tensor,
    kernel_size: Lengths,
    stride: Lengths | None = None,
    padding: Lengths = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    if divisor_override == 0:
        raise ValueError("`divisor_override` must not be 0.")
    slides = pooling_slides(x, kernel_size, stride, padding, 1, ceil_mode)
    y, fused, area = widened(x), can_fuse(slides), math.prod(slide.size for slide in slides)
    if fused:
        counts_padding = count_include_pad and any(slide.padding for slide in slides)
        if divisor_override is None and not counts_padding and needs_only_same(slides):
            return tf.cast(fused_pool(tf.nn.avg_pool2d, y, slides, None), x.dtype)
        y = fused_pool(tf.nn.avg_pool2d, y, slides, 0)
    else:
        for axis, slide in enumerate(slides, 1):
            y = window_sums(y, axis, precomputed(sliding_windows, slide))
        y /= tf.cast(area, y.dtype)
    if divisor_override is not None:
        y *= tf.cast(area, y.dtype) / divisor_override
    else:
        for axis, slide in enumerate(slides, 1):
            if not fused or max(slide.margins) > (slide.padding if count_include_pad else 0):
                correction = precomputed(average_correction, slide, count_include_pad, y.dtype)
                y *= before_axes(correction, len(x.shape) - axis - 1)
    return with_lengths(tf.cast(y, x.dtype), [x.shape[0], *(slide.out for slide in slides), x.shape[-1]])

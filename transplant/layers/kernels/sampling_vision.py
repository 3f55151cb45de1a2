"""Kernels for torchvision's operators `roi_align`, `deform_conv2d` and `nms`, on channels-last tensors."""

import numpy as np
import tensorflow as tf

from transplant.layers.kernels.elementwise import exact_quotient
from transplant.layers.kernels.patches import image_dims, patch_coordinates, swap_channel_factors
from transplant.layers.kernels.pooling import make_sliding_windows
from transplant.layers.kernels.sampling import PixelTap, neighbour_taps, pixel_rows, read_pixels
from transplant.layers.kernels.spatial import (
    add_trailing_axes,
    lengths_per_axis,
    precomputed,
    reshaped,
    set_static_lengths,
    to_accumulation_dtype,
)
from transplant.layers.kernels.table import AxisLength, AxisLengths, Tensor, dim, kernel

MAX_UNROLLED_SAMPLES = 2


def region_taps(
    start: Tensor, cell: Tensor, count: Tensor, sample: Tensor, cells: Tensor, n: AxisLength
) -> list[PixelTap]:
    """Return the taps on one axis for one of the samples that `roi_align` takes in each cell of each region.

    Args:
        start: Each region's first coordinate.
        cell: The length of each region's cells.
        count: How many samples each region takes along a cell.
        sample: The number of this sample. A region that has fewer reads zeros, as does a sample outside the image.
        cells: Each output pixel's cell number on this axis.
        n: The image's length.
    """
    sample = tf.cast(sample, start.dtype)
    length = tf.cast(n, start.dtype)
    coordinates = start + cells * cell + (sample + 0.5) * cell / tf.maximum(count, 1)
    counted = (sample < count) & (coordinates >= -1) & (coordinates <= length)
    taps = neighbour_taps(tf.minimum(tf.maximum(coordinates, 0), length - 1))
    return [PixelTap(tf.where(counted, position, -1), weight) for position, weight in taps]


@kernel
def roi_align(
    x: Tensor,
    rois: Tensor,
    output_size: AxisLengths,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor:
    """Divide each region into `output_size` cells, and average bilinear samples in each cell.

    `rois` holds rows of (image number, x1, y1, x2, y2). The result is (regions, height, width, channels).
    """
    _, height, width, channels = image_dims(x)
    if not rois.shape.is_compatible_with([None, 5]):
        raise ValueError(f"`rois` must have shape (regions, 5). Received: {rois.shape}")
    sizes = lengths_per_axis("output_size", output_size, 2)
    shape = [dim(rois, 0), *sizes, channels]
    # A spare region at the end keeps the loop's tensors from ever being empty.
    rois = tf.pad(tf.stop_gradient(to_accumulation_dtype(rois)), [[0, 1], [0, 0]])
    image, *corners = tf.split(rois, 5, axis=1)
    x1, y1, x2, y2 = (corner * spatial_scale - (0.5 if aligned else 0.0) for corner in corners)
    starts = [y1, x1]
    extents = [extent if aligned else tf.maximum(extent, 1) for extent in (y2 - y1, x2 - x1)]
    cell = list(map(exact_quotient, extents, sizes))
    counts = [tf.ones_like(side) * sampling_ratio if sampling_ratio > 0 else tf.math.ceil(side) for side in cell]
    places = tf.range(sizes[0] * sizes[1])
    cells = [tf.cast(places // sizes[1], rois.dtype), tf.cast(places % sizes[1], rois.dtype)]
    rows = pixel_rows(to_accumulation_dtype(x), channels)
    origins = tf.cast(image, tf.int32) * (height * width)

    def read(*sample: Tensor) -> Tensor:
        """Return one sample of every cell, given its number down and across."""
        taps = list(map(region_taps, starts, cell, counts, sample, cells, [height, width]))
        return read_pixels(rows, origins, [height, width], taps)

    if 0 < sampling_ratio <= MAX_UNROLLED_SAMPLES:
        total = tf.add_n([read(i, j) for i in range(sampling_ratio) for j in range(sampling_ratio)])
    else:  # The loop reads one sample at a time, so that a large region does not multiply the memory of all.
        down, across = (tf.maximum(tf.cast(tf.reduce_max(count), tf.int32), 1) for count in counts)
        first = read(0, 0)
        _, total = tf.while_loop(
            lambda step, _: step < down * across,
            lambda step, total: (step + 1, total + read(step // across, step % across)),
            (tf.constant(1), first),
            shape_invariants=(tf.TensorShape([]), first.shape),
        )
    mean = total / tf.expand_dims(tf.cast(tf.maximum(counts[0] * counts[1], 1), total.dtype), -1)
    return set_static_lengths(tf.cast(reshaped(mean, [dim(rois, 0), *shape[1:]])[:-1], x.dtype), shape)


def grouped_product(columns: Tensor, weight: Tensor, groups: int) -> Tensor:
    """Multiply rows of (kernel elements * channels) by a convolution's weight."""
    height, width, inputs, outputs = weight.shape
    elements = height * width
    if groups == 1:
        return tf.matmul(columns, tf.reshape(weight, [-1, outputs]))
    columns = tf.reshape(columns, [-1, elements, groups, inputs])
    return tf.einsum("mkgc,kcgo->mgo", columns, tf.reshape(weight, [elements, inputs, groups, -1]))


@kernel
def deform_conv2d(
    x: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: AxisLengths = 1,
    padding: AxisLengths = 0,
    dilation: AxisLengths = 1,
    mask: Tensor | None = None,
) -> Tensor:
    """Convolve with kernel elements that `offset` moves: sample them bilinearly, then multiply by the weight.

    `x`, `offset` and `mask` are channels-last. `weight` is (height, width, inputs / groups, outputs).
    """
    batch, height, width, channels = image_dims(x)
    if x.shape[3] is None or offset.shape[-1] is None or len(weight.shape) != 4 or channels % weight.shape[2]:
        raise ValueError(f"The channels must be static, and fit the weight. Received: {x.shape} and {weight.shape}")
    down, across = make_sliding_windows([height, width], list(weight.shape[:2]), stride, padding, dilation, False)
    elements = down.size * across.size
    groups = channels // weight.shape[2]
    fields = max(offset.shape[-1] // (2 * elements), 1)  # A field is a group of channels that share their offsets.
    shape = [batch, down.out, across.out]
    for name, tensor, depth in [("offset", offset, 2 * fields * elements), ("mask", mask, fields * elements)]:
        wanted = [None if tf.is_tensor(n) else n for n in [*shape, depth]]
        if tensor is not None and (channels % fields or not tensor.shape.is_compatible_with(wanted)):
            raise ValueError(f"`{name}` must have shape {wanted}, for {channels} channels. Received: {tensor.shape}")

    def by_element(values: Tensor) -> Tensor:
        """Reshape offsets or a mask to (batch, patches, kernel elements, fields)."""
        values = swap_channel_factors(to_accumulation_dtype(values), fields, elements)
        return reshaped(values, [batch, down.out * across.out, elements, fields])

    taps = []
    starts = precomputed(patch_coordinates, down, across)
    for axis, (slide, start) in enumerate(zip((down, across), starts, strict=True)):
        shift = by_element(offset[..., axis::2])
        taps.append(neighbour_taps(tf.cast(add_trailing_axes(start - slide.padding, 1), shift.dtype) + shift))
    if mask is not None:
        strength = tf.cast(by_element(mask), shift.dtype)
        taps[0] = [PixelTap(position, share * strength) for position, share in taps[0]]
    origins = add_trailing_axes(tf.range(batch) * (height * width * fields), 3) + tf.range(fields)
    columns = read_pixels(
        pixel_rows(to_accumulation_dtype(x), channels // fields), origins, [height, width], taps, fields
    )
    y = grouped_product(
        tf.reshape(tf.cast(columns, x.dtype), [-1, elements * channels]), tf.cast(weight, x.dtype), groups
    )
    y = reshaped(y, [*shape, weight.shape[3]])
    return y if bias is None else y + tf.cast(bias, x.dtype)


@kernel
def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """Apply non-maximum suppression, and return the indices of the boxes that are kept, the best first.

    TensorFlow's own kernel is no substitute: it flips boxes with reversed corners, and drops scores of minus
    infinity.
    """
    if not boxes.shape.is_compatible_with([None, 4]) or not scores.shape.is_compatible_with(boxes.shape[:1]):
        raise ValueError(f"Expected boxes (n, 4) and scores (n,). Received: {boxes.shape} and {scores.shape}")
    count = dim(boxes, 0)
    # A spare box at the end keeps the loop's tensors from ever being empty. It is never a candidate.
    order = tf.math.top_k(tf.pad(to_accumulation_dtype(scores), [[0, 1]], constant_values=-np.inf), count + 1).indices
    x1, y1, x2, y2 = tf.unstack(tf.gather(tf.pad(to_accumulation_dtype(boxes), [[0, 1], [0, 0]]), order), 4, axis=1)
    areas = (x2 - x1) * (y2 - y1)
    ranks = tf.range(count + 1)
    # torchvision compares with the threshold as a double, which rounding it down reproduces.
    limit = areas.dtype.as_numpy_dtype(iou_threshold)
    limit = np.nextafter(limit, -np.inf, dtype=limit.dtype) if float(limit) > iou_threshold else limit

    def suppress(best: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
        """Drop the later boxes that overlap the box `best` too much, and return the next box that is kept."""
        width, height = (
            tf.maximum(tf.minimum(high, tf.gather(high, best)) - tf.maximum(low, tf.gather(low, best)), 0)
            for low, high in ((x1, x2), (y1, y2))
        )
        overlap = width * height
        is_later = ranks > best
        kept &= ~(is_later & (overlap / (tf.gather(areas, best) + areas - overlap) > limit))
        return tf.reduce_min(tf.where(kept & is_later, ranks, count)), kept

    _, kept = tf.while_loop(lambda best, _: best < count, suppress, (tf.constant(0), order < count))
    return tf.cast(tf.gather(order, tf.reshape(tf.where(kept), [-1])), tf.int64)

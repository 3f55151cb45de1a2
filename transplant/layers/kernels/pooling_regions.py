"""The kernel for torchvision's `roi_pool`, which takes the maximum over each bin of each region."""

import tensorflow as tf

from transplant.layers.kernels.elementwise import exact_quotient
from transplant.layers.kernels.patches import image_dims
from transplant.layers.kernels.sampling import pixel_rows
from transplant.layers.kernels.spatial import lengths_per_axis, reshaped, set_static_lengths, to_accumulation_dtype
from transplant.layers.kernels.table import AxisLength, AxisLengths, Tensor, dim, kernel


def nearest_pixel(coordinate: Tensor) -> Tensor:
    """Round halves away from zero. `tf.round` takes them to the even side, and adding 0.5 can itself round up."""
    whole = tf.cast(coordinate, tf.int32)
    return whole + tf.cast(2 * (coordinate - tf.cast(whole, coordinate.dtype)), tf.int32)


def region_bins(low: Tensor, high: Tensor, bins: Tensor, count: AxisLength, n: AxisLength) -> tuple[Tensor, Tensor]:
    """Return the first pixel and the length of each region's bins along one axis, cut to the image.

    Args:
        low: Each region's first coordinate.
        high: Each region's last coordinate.
        bins: The numbers of the bins to return.
        count: How many bins a region has on this axis.
        n: The image's length.
    """
    start = nearest_pixel(low)
    extent = tf.cast(tf.maximum(nearest_pixel(high) - start + 1, 1), low.dtype)
    side = exact_quotient(extent, count)
    edges = tf.floor(tf.cast(bins, low.dtype) * side), tf.math.ceil(tf.cast(bins + 1, low.dtype) * side)
    first, end = (tf.minimum(tf.maximum(start + tf.cast(edge, tf.int32), 0), n) for edge in edges)
    return first, end - first


@kernel
def roi_pool(x: Tensor, rois: Tensor, output_size: AxisLengths, spatial_scale: float = 1.0) -> Tensor:
    """Pool each region, a row of (image number, x1, y1, x2, y2). The result is (regions, height, width, channels)."""
    _, height, width, channels = image_dims(x)
    if not rois.shape.is_compatible_with([None, 5]):
        raise ValueError(f"`rois` must have shape (regions, 5). Received: {rois.shape}")
    down, across = lengths_per_axis("output_size", output_size, 2)
    shape = [dim(rois, 0), down, across, channels]
    # A spare region at the end keeps the loop's tensors from ever being empty.
    image, *corners = tf.split(tf.pad(tf.stop_gradient(to_accumulation_dtype(rois)), [[0, 1], [0, 0]]), 5, axis=1)
    x1, y1, x2, y2 = (corner * spatial_scale for corner in corners)
    bins = tf.range(down * across)
    top, rows = region_bins(y1, y2, bins // across, down, height)
    left, columns = region_bins(x1, x2, bins % across, across, width)
    area = rows * columns
    row_length = tf.maximum(columns, 1)
    origins = (tf.cast(image, tf.int32) * height + top) * width + left
    pixels = pixel_rows(to_accumulation_dtype(x), channels)
    zero_row = dim(pixels, 0) - 1  # Empty bins read this row of zeros.

    def update_maxima(step: Tensor, best: Tensor) -> tuple[Tensor, Tensor]:
        place = tf.minimum(step, area - 1)  # A bin that is done reads its last pixel again.
        places = origins + place // row_length * width + place % row_length
        values = tf.gather(pixels, tf.where(area > 0, places, zero_row))
        # Unlike `tf.maximum`, this skips NaN and gives the gradient to the first of equals, as torchvision does.
        return step + 1, tf.where(values > best, values, best)

    # The loop reads one pixel of each bin at a time, so that a large region does not multiply the memory of all.
    second, best = update_maxima(tf.constant(0), tf.constant(pixels.dtype.min, pixels.dtype))
    steps = tf.reduce_max(area)
    _, best = tf.while_loop(
        lambda step, _: step < steps, update_maxima, (second, best), shape_invariants=(second.shape, best.shape)
    )
    return set_static_lengths(tf.cast(reshaped(best, [shape[0] + 1, *shape[1:]])[:-1], x.dtype), shape)

"""Convolutions that XNNPACK would leave, or run slowly, as ones that it is quick at."""

import itertools
import operator
from typing import Any

import numpy as np
import tensorflow as tf

from transplant.export.ir.graph import OpNode, constant
from transplant.export.ir.passes import Pass, Replacement
from transplant.export.ir.tracing import activated, fused, trace
from transplant.layers.kernels.shaping import reshape
from transplant.layers.kernels.table import dim, dims

CONVOLUTIONS = Pass("convolutions", "Depthwise(x, 7x7) -> the sum of three smaller Depthwise")
MAX_TAPS = 25  # of XNNPACK's depthwise kernels; beyond, it runs one tiny matrix product a channel


@CONVOLUTIONS.on("Depthwise")
def seven_by_seven_in_lattices(node: OpNode) -> Replacement:
    """ConvNeXt's kernel. Lattices of taps around the centre are dilated kernels, which need no copies of the input."""
    x, kernel, bias = node.inputs
    plain = {"strides": (1, 1), "dilations": (1, 1), "padding": "SAME"}
    if kernel.shape[:2] != (7, 7) or kernel.shape[3] != 1 or not kernel.is_constant or node.attrs != plain:
        return None
    terms = []
    for rows, columns in (np.s_[::2, 1:6:1], np.s_[1::2, ::1], np.s_[::2, ::6]):
        terms.append(node.but([x, constant(kernel.array[rows, columns]), bias], dilations=(rows.step, columns.step)))
        bias = constant(np.zeros_like(bias.array))
    return trace(tf.add_n, terms)


@CONVOLUTIONS.on("Depthwise")
def large_depthwise_in_bands(node: OpNode) -> Replacement:
    """A 7x7 kernel is six times quicker as the sum of three bands of its rows."""
    x, kernel, bias = node.inputs
    height, width, _, multiplier = kernel.shape
    if height * width <= MAX_TAPS or multiplier != 1 or not kernel.is_constant:
        return None
    attrs: dict[str, Any] = node.attrs | {"padding": "VALID"}
    activation = attrs.pop("activation", None)
    if node.attrs["padding"] == "SAME":
        margins = []
        for size, taps, stride, gap in zip(
            x.shape[1:3], kernel.shape, attrs["strides"], attrs["dilations"], strict=False
        ):
            if size is None and stride > 1:
                return None
            total = max((taps - 1) * gap + 1 - ((size or 0) % stride or stride), 0)
            margins.append([total // 2, total - total // 2])
        x = trace(tf.pad, x, [[0, 0], *margins, [0, 0]])

    def bands(taps: int, most: int, gap: int) -> list[tuple[slice, slice]]:
        """Each band's taps, and the part of the input that they read."""
        return [
            (slice(start, start + most), slice(start * gap, -max(taps - start - most, 0) * gap or None))
            for start in range(0, taps, most)
        ]

    row_bands = bands(height, max(MAX_TAPS // width, 1), attrs["dilations"][0])
    column_bands = bands(width, MAX_TAPS, attrs["dilations"][1])
    terms = []
    for (tap_rows, rows), (tap_columns, columns) in itertools.product(row_bands, column_bands):
        part = trace(operator.itemgetter((slice(None), rows, columns)), x)
        taps = constant(kernel.array[tap_rows, tap_columns])
        terms.append(fused("Depthwise", [part, taps, bias], node.output.shape, **attrs))
        bias = constant(np.zeros_like(bias.array))
    return activated(trace(tf.add_n, terms), activation)


@CONVOLUTIONS.on("Conv")
def volume_slice_by_slice(node: OpNode) -> Replacement:
    """CONV_3D copies each window first, which takes gigabytes. A 2-D convolution for each tap in depth copies none."""
    x, kernel, bias = node.inputs
    if x.rank != 5 or not kernel.is_constant or x.shape[4] != kernel.shape[3]:
        return None
    (stride, *strides), (gap, *gaps), padding = (node.attrs[key] for key in ("strides", "dilations", "padding"))
    reach = (kernel.shape[0] - 1) * gap

    def padded(x: tf.Tensor) -> tf.Tensor:
        total = tf.maximum(reach + 1 - ((dim(x, 1) - 1) % stride + 1), 0) if stride > 1 else reach
        return tf.pad(x, [[0, 0], [total // 2, total - total // 2], *[[0, 0]] * 3])

    def planes(x: tf.Tensor, start: int) -> tf.Tensor:
        return reshape(x[:, start : start - reach or None : stride], [-1, *dims(x)[2:]])

    whole, terms = trace(padded, x) if padding == "SAME" and reach else x, []
    attrs: dict[str, Any] = {"strides": tuple(strides), "dilations": tuple(gaps), "padding": padding}
    for tap, taps in enumerate(kernel.array):
        inputs = [trace(planes, whole, tap * gap), constant(taps), bias]
        terms.append(fused("Conv", inputs, (inputs[0].shape[0], *node.output.shape[2:]), **attrs))
        bias = constant(np.zeros_like(bias.array))
    total = activated(trace(tf.add_n, terms), node.attrs.get("activation"))
    return trace(
        lambda y, x: reshape(y, [dim(x, 0), (dim(x, 1) - reach - 1) // stride + 1, *dims(y)[1:]]), total, whole
    )

"""Convolutions that XNNPACK would leave, or run slowly, as ones that it is quick at."""

import itertools
import operator
from typing import Any

import numpy as np
import tensorflow as tf

from transplant.export.graph import Node, Replacement, Rules, constant
from transplant.export.tracing import call_op, fused, trace

CONVOLUTIONS = Rules()
MOST_TAPS = 25  # of XNNPACK's depthwise kernels; beyond, it runs one tiny matrix product a channel


@CONVOLUTIONS.on("Depthwise")
def large_depthwise_in_bands(node: Node) -> Replacement:
    """A 7x7 kernel is six times quicker as the sum of three bands of its rows."""
    x, kernel, bias = node.inputs
    height, width, _, multiplier = kernel.shape
    if height * width <= MOST_TAPS or multiplier != 1 or not kernel.is_constant:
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

    row_bands = bands(height, max(MOST_TAPS // width, 1), attrs["dilations"][0])
    column_bands = bands(width, MOST_TAPS, attrs["dilations"][1])
    terms = []
    for (tap_rows, rows), (tap_columns, columns) in itertools.product(row_bands, column_bands):
        part = trace(operator.itemgetter((slice(None), rows, columns)), x)
        taps = constant(kernel.array[tap_rows, tap_columns])
        terms.append(fused("Depthwise", [part, taps, bias], node.output.shape, **attrs))
        bias = constant(np.zeros_like(bias.array))
    total = trace(tf.add_n, terms)
    return trace(lambda y: call_op(activation, [y], {})[0], total) if activation else total


@CONVOLUTIONS.on("ConvTranspose")
def subpixel_convolution(node: Node) -> Replacement:
    """The builtin needs its output's shape, so a free batch takes shape arithmetic.

    A plain convolution that computes each pixel's stride-by-stride block as channels needs none.
    """
    x, kernel, bias, shape = node.inputs
    if shape.is_constant or x.rank != 4 or not kernel.is_constant or None in (*x.shape[1:], *node.output.shape[1:]):
        return None
    strides, channels = node.attrs["strides"], kernel.shape[2]
    taps, margins, crops, lengths = [], [], [], []
    for size, out, span, stride in zip(x.shape[1:3], node.output.shape[1:3], kernel.shape[:2], strides, strict=True):
        start = max((size - 1) * stride + span - out, 0) // 2 if node.attrs["padding"] == "SAME" else 0
        taps.append(-(-span // stride))
        lengths.append(-(-(start + out) // stride))
        margins.append([taps[-1] - 1, lengths[-1] - size])
        crops.append(slice(start, start + out))
    blocks = np.zeros((taps[0] * strides[0], taps[1] * strides[1], *kernel.shape[2:]), "float32")
    blocks[: kernel.shape[0], : kernel.shape[1]] = kernel.array
    blocks = blocks.reshape(taps[0], strides[0], taps[1], strides[1], *kernel.shape[2:])[::-1, :, ::-1]
    blocks = blocks.transpose(0, 2, 5, 1, 3, 4).reshape(*taps, x.shape[3], -1)
    padded = trace(tf.pad, x, [[0, 0], *margins, [0, 0]])
    inputs = [padded, constant(blocks), constant(np.tile(bias.array, strides[0] * strides[1]))]
    attrs = node.attrs | {"strides": (1, 1), "padding": "VALID"}
    y = fused("Conv", inputs, (x.shape[0], *lengths, blocks.shape[-1]), **attrs)

    def spread(y: Any) -> Any:
        if strides[0] == strides[1] > 1:
            return tf.nn.depth_to_space(y, strides[0])[:, crops[0], crops[1]]
        y = tf.transpose(tf.reshape(y, [-1, *lengths, strides[0], strides[1] * channels]), [0, 1, 3, 2, 4])
        return tf.reshape(y, [-1, lengths[0] * strides[0], lengths[1] * strides[1], channels])[:, crops[0], crops[1]]

    return trace(spread, y)

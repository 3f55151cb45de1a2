"""A transposed convolution as a plain one that computes each pixel's stride-by-stride block as channels.

That is quicker on a CPU, in TensorFlow and in XNNPACK, and a free batch takes no arithmetic for the output's shape.
"""

import numpy as np
import tensorflow as tf

from transplant.export.ir.graph import OpNode, constant
from transplant.export.ir.passes import Pass, Replacement
from transplant.export.ir.tracing import fused, trace

SUBPIXEL = Pass("subpixel", "ConvTranspose(x, stride 2) -> DepthToSpace(Conv(Pad(x)))")


@SUBPIXEL.on("ConvTranspose")
def subpixel_convolution(node: OpNode) -> Replacement:
    x, kernel, bias, shape = node.inputs
    if x.rank != 4 or not kernel.is_constant or None in (*x.shape[1:], *node.output.shape[1:]):
        return None
    strides, channels = node.attrs["strides"], kernel.shape[2]
    if shape.is_constant and strides[0] != strides[1]:
        return None  # it would take five axes, which keep a static file from a GPU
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

    def spread(y: tf.Tensor) -> tf.Tensor:
        if strides[0] == strides[1] > 1:
            return tf.nn.depth_to_space(y, strides[0])[:, crops[0], crops[1]]
        y = tf.transpose(tf.reshape(y, [-1, *lengths, strides[0], strides[1] * channels]), [0, 1, 3, 2, 4])
        return tf.reshape(y, [-1, lengths[0] * strides[0], lengths[1] * strides[1], channels])[:, crops[0], crops[1]]

    return trace(spread, y)

"""Rewrites that make a SavedModel faster on TensorFlow's CPU runtime.

They choose operators that it fuses, or that pass over the activations less often.
"""

import math

import numpy as np
import tensorflow as tf

from transplant.export.ir.graph import OpNode, can_fuse_into, constant
from transplant.export.ir.passes import Pass, Replacement
from transplant.export.ir.tracing import make_op, trace
from transplant.layers.kernels.accumulation import MAX_PLAIN_SUM

FOR_TENSORFLOW = Pass("for-tensorflow", "Mean(x, [1, 2]) -> AvgPool(x)")
DENSE_AS_CONVOLUTION = Pass("dense-as-convolution", "Dense(x[batch, length]) -> Conv(x, 1x1)")
# The numbers of elements at which a kernel is worth packing. A smaller one gains nothing, and the packed copy of a
# larger one takes too much memory.
_PACKED_SIZES = range(2**14, 2**22)


@FOR_TENSORFLOW.on("Mean")
def mean_as_pooling(node: OpNode) -> Replacement:
    """Computes the mean over an image's height and width by an average pooling whose window is the whole image.

    TensorFlow's pooling is faster. The image must have a fixed size, and few enough pixels for a plain float32 sum.

    Example:
        Mean(x[?, 7, 7, 64], [1, 2])  ->  Squeeze(AvgPool(x, 7x7), [1, 2])
    """
    x, axes = node.inputs
    if x.rank != 4 or x.dtype != "float32" or not axes.is_constant or not all(x.shape[1:]):
        return None
    if sorted(np.ravel(axes.array % 4)) != [1, 2] or math.prod(x.shape[1:3]) > MAX_PLAIN_SUM:
        return None
    pooled = trace(lambda x: tf.nn.avg_pool2d(x, x.shape[1:3], 1, "VALID"), x)
    return pooled if node.attrs["keep_dims"] else trace(tf.squeeze, pooled, [1, 2])


@FOR_TENSORFLOW.on("Conv", "Depthwise", "Dense")
def fold_activation_factors(node: OpNode) -> Replacement:
    """Moves the constant factor of a HardSwish or an exact Gelu into the weights of the layer that reads it.

    Where TensorFlow does not fuse an activation, each constant factor is a pass of its own over the activations. The
    layer is linear, so its kernel can hold the factor. A HardSwish directly after a convolution is left for TensorFlow
    to fuse.

    Example:
        Conv(HardSwish(x), w)  ->  Conv(x * Relu6(x + 3), w / 6)
        Dense(Gelu(x), w)      ->  Dense(u * (Erf(u) + 1), w * sqrt(0.5)), with u = x * sqrt(0.5)
    """
    x, kernel, bias = node.inputs
    if x.uses > 1 or not kernel.is_constant:
        return None
    if x.op == "HardSwish" and not can_fuse_into(x.node.inputs[0], "Conv", "Depthwise"):
        return node.output_with(
            [trace(lambda x: x * tf.nn.relu6(x + 3), *x.node.inputs), constant(kernel.array / 6), bias]
        )
    if x.op == "Gelu" and not x.node.attrs["approximate"]:
        scaled = trace(lambda x: x * math.sqrt(0.5), *x.node.inputs)
        y = trace(lambda u: u * (tf.math.erf(u) + 1), scaled)
        return node.output_with([y, constant(kernel.array * math.sqrt(0.5)), bias])
    return None


@DENSE_AS_CONVOLUTION.on("Dense")
def dense_as_convolution(node: OpNode) -> Replacement:
    """Computes a dense layer on a sequence or an image by a 1x1 convolution, which is the same arithmetic.

    oneDNN packs a convolution's weights once, but a matrix product's on every call. A tied kernel is left alone.

    Example:
        Dense(x[?, ?, 256], w)  ->  Squeeze(Conv(ExpandDims(x, 1), w[None, None]), 1)
    """
    x, kernel, bias = node.inputs
    if x.rank not in (3, 4) or x.dtype != "float32" or not (kernel.is_constant and bias.is_constant):
        return None
    if kernel.uses > 1 or kernel.array.size not in _PACKED_SIZES or node.attrs.keys() - {"activation"}:
        return None
    image = x if x.rank == 4 else trace(tf.expand_dims, x, 1)
    window = {"strides": (1, 1), "dilations": (1, 1), "padding": "VALID", **node.attrs}
    shape = (*image.shape[:-1], kernel.shape[1])
    y = make_op("Conv", [image, constant(kernel.array[None, None]), bias], shape, **window)
    return y if x.rank == 4 else trace(tf.squeeze, y, [1])

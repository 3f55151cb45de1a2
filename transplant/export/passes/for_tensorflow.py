"""Forms that TensorFlow's CPU runtime fuses, or at least passes over less often."""

import math

import numpy as np
import tensorflow as tf

from transplant.export.ir.graph import OpNode, constant, is_open
from transplant.export.ir.passes import Pass, Replacement
from transplant.export.ir.tracing import fused, trace
from transplant.layers.kernels.accumulation import MAX_PLAIN_SUM

FOR_TENSORFLOW = Pass("for-tensorflow", "Mean(x, [1, 2]) -> AvgPool(x)")
PRODUCTS_BY_CONVOLUTION = Pass("products-by-convolution", "Dense(x[batch, length]) -> Conv(x, 1x1)")
_PACKED_SIZES = range(2**14, 2**22)  # of a kernel: a smaller one gains nothing, and the packed copy takes memory


@FOR_TENSORFLOW.on("Mean")
def mean_by_pooling(node: OpNode) -> Replacement:
    x, axes = node.inputs
    if x.rank != 4 or x.dtype != "float32" or not axes.is_constant or not all(x.shape[1:]):
        return None
    if sorted(np.ravel(axes.array % 4)) != [1, 2] or math.prod(x.shape[1:3]) > MAX_PLAIN_SUM:
        return None
    pooled = trace(lambda x: tf.nn.avg_pool2d(x, x.shape[1:3], 1, "VALID"), x)
    return pooled if node.attrs["keep_dims"] else trace(tf.squeeze, pooled, [1, 2])


@FOR_TENSORFLOW.on("Conv", "Depthwise", "Dense")
def factors_into_the_weights(node: OpNode) -> Replacement:
    """Where an activation is not fused, each constant factor is a pass of its own, unless a neighbour takes it in."""
    x, kernel, bias = node.inputs
    if x.uses > 1 or not kernel.is_constant:
        return None
    if x.op == "HardSwish" and not is_open(x.node.inputs[0], "Conv", "Depthwise"):
        return node.but([trace(lambda x: x * tf.nn.relu6(x + 3), *x.node.inputs), constant(kernel.array / 6), bias])
    if x.op == "Gelu" and not x.node.attrs["approximate"]:
        scaled = trace(lambda x: x * math.sqrt(0.5), *x.node.inputs)
        y = trace(lambda u: u * (tf.math.erf(u) + 1), scaled)
        return node.but([y, constant(kernel.array * math.sqrt(0.5)), bias])
    return None


@PRODUCTS_BY_CONVOLUTION.on("Dense")
def product_by_convolution(node: OpNode) -> Replacement:
    """oneDNN packs a convolution's weights once, and a product's on every call."""
    x, kernel, bias = node.inputs
    if x.rank not in (3, 4) or x.dtype != "float32" or not (kernel.is_constant and bias.is_constant):
        return None
    if kernel.uses > 1 or kernel.array.size not in _PACKED_SIZES or node.attrs.keys() - {"activation"}:
        return None
    image = x if x.rank == 4 else trace(tf.expand_dims, x, 1)
    window = {"strides": (1, 1), "dilations": (1, 1), "padding": "VALID", **node.attrs}
    shape = (*image.shape[:-1], kernel.shape[1])
    y = fused("Conv", [image, constant(kernel.array[None, None]), bias], shape, **window)
    return y if x.rank == 4 else trace(tf.squeeze, y, [1])

"""Gives convolutions and matrix products one form each, with a place for a bias and an activation."""

import numpy as np
import tensorflow as tf

from transplant.export.ir.graph import OpNode, OpValue, constant
from transplant.export.ir.passes import Pass, Replacement
from transplant.export.ir.tracing import fused, tensor_of, trace, value_of

LINEAR_FORMS = Pass("linear-forms", "MatMul(x, weights) -> Dense(x, weights, zeros)")


def _no_bias(node: OpNode) -> OpValue:
    return constant(np.zeros(node.output.shape[-1], node.output.dtype))


def _is_plain(node: OpNode) -> bool:
    channels_last = node.attrs["data_format"].endswith(b"C")
    return channels_last and node.inputs[1].is_static and node.output.rank > 0 and node.output.shape[-1] is not None


def _window(node: OpNode) -> dict[str, object]:
    window: dict[str, object] = {name: tuple(node.attrs[name][1:-1]) for name in ("strides", "dilations")}
    return window | {"padding": node.attrs["padding"].decode()}


@LINEAR_FORMS.on("Conv2D", "Conv3D", "DepthwiseConv2dNative")
def convolution(node: OpNode) -> Replacement:
    if not _is_plain(node):
        return None
    (x, kernel), window = node.inputs, _window(node)
    if window["padding"] == "EXPLICIT":
        x = trace(tf.pad, x, np.reshape(node.attrs["explicit_paddings"], (-1, 2)).tolist())
        window["padding"] = "VALID"
    op = "Depthwise" if node.op == "DepthwiseConv2dNative" else "Conv"
    return node.becomes(op, [x, kernel, _no_bias(node)], **window)


@LINEAR_FORMS.on("Conv2DBackpropInput", "Conv3DBackpropInputV2")
def transposed_convolution(node: OpNode) -> Replacement:
    if not _is_plain(node) or node.attrs["padding"] == b"EXPLICIT":
        return None
    shape, kernel, x = node.inputs
    return node.becomes("ConvTranspose", [x, kernel, _no_bias(node), shape], **_window(node))


@LINEAR_FORMS.on("MatMul", "BatchMatMulV2", "BatchMatMulV3")
def product_with_weights(node: OpNode) -> Replacement:
    x, kernel = node.inputs
    if not kernel.is_constant or kernel.rank != 2 or kernel.dtype != "float32" or x.shape is None:
        return None
    if node.attrs.get("transpose_a") or node.attrs.get("adj_x"):
        x = trace(tf.linalg.matrix_transpose, x)
    if node.attrs.get("transpose_b") or node.attrs.get("adj_y"):
        kernel = constant(kernel.array.T)
    return node.becomes("Dense", [x, kernel, _no_bias(node)])


@LINEAR_FORMS.on("Conv")
def one_channel_a_group_is_depthwise(node: OpNode) -> Replacement:
    x, kernel, bias = node.inputs
    if x.rank != 4 or kernel.shape[2] != 1 or x.shape[-1] in (1, None):
        return None
    kernel = trace(tf.reshape, kernel, [*kernel.shape[:2], x.shape[-1], -1])
    return node.becomes("Depthwise", [x, kernel, bias], **node.attrs)


@LINEAR_FORMS.on("BatchToSpaceND")
def dilation_by_space_to_batch(node: OpNode) -> Replacement:
    """`tf.nn.convolution` dilates by moving pixels into the batch and back."""
    y, block, crops = node.inputs
    is_1d = y.op == "Squeeze" and y.node.attrs["squeeze_dims"] in ([1], [-3])
    convolution = y.node.inputs[0].node if is_1d else y.node
    if convolution is None or convolution.op not in ("Conv", "Depthwise") or not block.is_constant:
        return None
    moved, *weights = convolution.inputs
    if is_1d and moved.op == "ExpandDims" and moved.node.inputs[1].array in (1, -3):
        moved = moved.node.inputs[0]
    attrs = convolution.attrs
    if moved.op != "SpaceToBatchND" or attrs["padding"] != "VALID" or max(*attrs["strides"], *attrs["dilations"]) > 1:
        return None
    x, same_block, amounts = moved.node.inputs
    if not np.array_equal(same_block.array, block.array) or block.array.size != x.rank - 2 or x.rank != y.rank:
        return None
    if amounts.is_constant and crops.is_constant and (amounts.array >= crops.array).all():
        amounts, crops = constant(amounts.array - crops.array), constant(np.zeros_like(crops.array))

    def dilated(x: tf.Tensor, amounts: tf.Tensor, cuts: tf.Tensor) -> tf.Tensor:
        x = tf.pad(x, tf.pad(amounts, [[1, 1], [0, 0]]))
        x = x[:, None] if is_1d else x
        dilations = (1,) * is_1d + tuple(block.array.tolist())
        spans = [(taps - 1) * gap for taps, gap in zip(weights[0].shape, dilations, strict=False)]
        lengths = [None if size is None else size - span for size, span in zip(x.shape[1:-1], spans, strict=True)]
        shape = (x.shape[0], *lengths, y.shape[-1])
        result = tensor_of(fused(convolution.op, [value_of(x), *weights], shape, **attrs | {"dilations": dilations}))
        result = tf.squeeze(result, [1]) if is_1d else result
        if crops.is_constant and not crops.array.any():
            return result
        cuts = tf.pad(tf.cast(cuts, tf.int32), [[1, 1], [0, 0]])
        return tf.slice(result, cuts[:, 0], tf.shape(result) - tf.reduce_sum(cuts, 1))

    return trace(dilated, x, amounts, crops)


@LINEAR_FORMS.on("Conv", "ConvTranspose")
def dilated_kernel(node: OpNode) -> Replacement:
    """No CPU kernel dilates a 3-D or a transposed convolution, so the gaps are written into the weights."""
    x, kernel, *rest = node.inputs
    dilations = node.attrs["dilations"]
    if max(dilations) == 1 or not kernel.is_constant or (node.op == "Conv" and x.rank == 4):
        return None
    spans = [(size - 1) * step + 1 for size, step in zip(kernel.shape, dilations, strict=False)]
    spread = np.zeros((*spans, *kernel.shape[-2:]), kernel.dtype)
    spread[tuple(slice(None, None, step) for step in dilations)] = kernel.array
    return node.but([x, constant(spread), *rest], dilations=(1,) * len(dilations))


@LINEAR_FORMS.on("Conv")
def groups_in_3d(node: OpNode) -> Replacement:
    """Nor does any take groups in 3-D."""
    x, kernel, _ = node.inputs
    if x.rank != 5 or x.shape[-1] in (kernel.shape[-2], None):
        return None
    groups = x.shape[-1] // kernel.shape[-2]
    shape = (*node.output.shape[:-1], kernel.shape[-1] // groups)
    parts = [trace(lambda whole: tf.split(whole, groups, -1), value) for value in node.inputs]
    return trace(tf.concat, [fused("Conv", part, shape, **node.attrs) for part in zip(*parts, strict=True)], -1)

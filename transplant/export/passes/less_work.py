"""Rewrites that save multiplications: those of upsampled pixels, which are copies, and those of unread tokens."""

import numpy as np
import tensorflow as tf

from transplant.export.ir.graph import OpNode, OpValue, constant
from transplant.export.ir.passes import Pass, Replacement
from transplant.export.ir.tracing import apply_activation, make_op, trace
from transplant.layers.kernels.table import dim

LESS_WORK = Pass("less-work", "Dense(x)[:, 0] -> Dense(x[:, 0])")
MIN_UPSAMPLED_CHANNELS = 16  # With fewer, moving the pixels costs more than the multiplications that are saved.


def _is_upsampled_by_two(x: OpValue) -> bool:
    """Returns whether `x` repeats each pixel of a fixed-size image as a 2x2 block, and has only one reader."""
    if x.op != "ResizeNearestNeighbor" or x.uses > 1 or x.node.attrs["align_corners"] or x.dtype != "float32":
        return False
    _, height, width, channels = x.node.inputs[0].shape
    return None not in (height, width, channels) and x.shape[1:3] == (2 * height, 2 * width)


@LESS_WORK.on("Conv")
def fuse_upsampling_into_convolution(node: OpNode) -> Replacement:
    """Computes a 3x3 convolution of a 2x nearest-neighbour upsampling, as in a U-Net, from the small image.

    A 3x3 window sees only 2x2 different pixels. Adding up the taps that read copies of one pixel gives the 4x4 kernel
    of a transposed convolution with stride 2, which does 4/9 of the multiplications.

        Conv(Upsample(x), 3x3)  ->  ConvTranspose(x, 4x4, strides=2)

    If the upsampled image is concatenated with others along the channels, the kernel is split between them.

        Conv(Concat(Upsample(x), skip), 3x3)  ->  ConvTranspose(x, 4x4, strides=2) + Conv(skip, 3x3)
    """
    x, kernel, bias = node.inputs
    window = {"strides": (1, 1), "dilations": (1, 1), "padding": "SAME"}
    if not kernel.is_constant or kernel.shape[:3] != (3, 3, x.shape[-1]) or not window.items() <= node.attrs.items():
        return None
    is_concatenated = x.op == "ConcatV2" and x.uses <= 1 and x.node.inputs[-1].array in (3, -1)
    parts = x.node.inputs[:-1] if is_concatenated else [x]
    upsampled = [part for part in parts if _is_upsampled_by_two(part) and part.shape[3] >= MIN_UPSAMPLED_CHANNELS]
    if not upsampled or any(part.shape[3] is None for part in parts):
        return None
    position = parts.index(upsampled[0])
    small = upsampled[0].node.inputs[0]
    first_channel = sum(part.shape[3] for part in parts[:position])
    channels = slice(first_channel, first_channel + small.shape[3])

    # A transposed convolution takes a flipped kernel, with its channel axes swapped. Each of a pixel's four copies
    # contributes that kernel, shifted by the copy's position.
    flipped = kernel.array[::-1, ::-1, channels].swapaxes(2, 3)
    merged_kernel = sum(np.pad(flipped, [(a, 1 - a), (b, 1 - b), (0, 0), (0, 0)]) for a in (0, 1) for b in (0, 1))
    sizes = (*upsampled[0].shape[1:3], kernel.shape[3])
    output_shape = trace(lambda x: tf.stack([dim(x, 0), *sizes]), small)
    inputs = [small, constant(merged_kernel), bias, output_shape]
    others = parts[:position] + parts[position + 1 :]
    if not others:
        return node.becomes("ConvTranspose", inputs, **node.attrs | {"strides": (2, 2)})

    from_small = make_op("ConvTranspose", inputs, node.output.shape, **window | {"strides": (2, 2)})
    other_weights = constant(np.delete(kernel.array, channels, 2)), constant(np.zeros_like(bias.array))
    from_others = make_op("Conv", [trace(tf.concat, others, 3), *other_weights], node.output.shape, **window)
    return apply_activation(trace(tf.add, from_small, from_others), node.attrs.get("activation"))


def _is_per_token(node: OpNode) -> bool:
    """Returns whether each token (a vector along the last axis) of the result depends only on that token's inputs."""
    if node.op == "Normalize":
        return bool(node.attrs["axes"] == [node.output.rank - 1])
    if node.op == "Dense":
        return node.inputs[1].is_constant and node.inputs[2].is_constant
    return node.op in ("AddV2", "Mul", "Gelu", "Relu") and all(
        (x.is_constant and x.rank <= 1) or (x.shape == node.output.shape and None not in x.shape[1:])
        for x in node.inputs
    )


@LESS_WORK.on("StridedSlice")
def select_token_first(node: OpNode) -> Replacement:
    """Moves the selection of one token, `x[:, i]`, in front of an operator that treats each token separately.

    A classifier reads only `x[:, 0]`, so a transformer's last layers need not compute the other tokens. The rule
    applies again to its own result, until it reaches an operator that mixes tokens, or a value that has other readers.

    Example:
        Dense(x)[:, 0]  ->  Dense(x[:, 0])
    """
    x, *bounds = node.inputs
    if x.rank != 3 or x.node is None or x.uses > 1 or not _is_per_token(x.node):
        return None
    if not all(bound.is_constant and bound.shape == (2,) for bound in bounds) or bounds[2].array[0] != 1:
        return None
    masks = {"begin": 1, "end": 1, "shrink_axis": 2, "ellipsis": 0, "new_axis": 0}  # those of x[:, i]
    if any(node.attrs[f"{name}_mask"] != bits for name, bits in masks.items()):
        return None
    inputs = [
        trace(lambda x: x[:, int(bounds[0].array[1])], operand) if operand.rank == 3 else operand
        for operand in x.node.inputs
    ]
    attrs = x.node.attrs | ({"axes": [1]} if x.op == "Normalize" else {})
    return OpNode(x.node.op, inputs, attrs, [OpValue(x.dtype, node.output.shape)], x.node.layer).output

"""Rewrites that spare multiplications: of pixels that are copies, and of rows that nothing reads."""

import numpy as np
import tensorflow as tf

from transplant.export.ir.graph import OpNode, OpValue, constant
from transplant.export.ir.passes import Pass, Replacement
from transplant.export.ir.tracing import activated, fused, trace
from transplant.layers.kernels.table import dim

LESS_WORK = Pass("less-work", "Dense(x)[:, 0] -> Dense(x[:, 0])")
FEWEST_CHANNELS = 16  # with fewer, moving the pixels costs more than the multiplications that it spares


def _is_doubled(x: OpValue) -> bool:
    """Whether each pixel of a smaller image became a 2x2 block, for this reader alone."""
    if x.op != "ResizeNearestNeighbor" or x.uses > 1 or x.node.attrs["align_corners"] or x.dtype != "float32":
        return False
    _, height, width, channels = x.node.inputs[0].shape
    return None not in (height, width, channels) and x.shape[1:3] == (2 * height, 2 * width)


@LESS_WORK.on("Conv")
def convolution_of_doubled_pixels(node: OpNode) -> Replacement:
    """As in a U-Net. A 3x3 window sees only 2x2 different pixels: a transposed convolution does 4/9 of the work."""
    x, kernel, bias = node.inputs
    window = {"strides": (1, 1), "dilations": (1, 1), "padding": "SAME"}
    if not kernel.is_constant or kernel.shape[:3] != (3, 3, x.shape[-1]) or not window.items() <= node.attrs.items():
        return None
    is_joined = x.op == "ConcatV2" and x.uses <= 1 and x.node.inputs[-1].array in (3, -1)
    parts = x.node.inputs[:-1] if is_joined else [x]
    position = next((i for i, part in enumerate(parts) if _is_doubled(part) and part.shape[3] >= FEWEST_CHANNELS), None)
    if position is None or any(part.shape[3] is None for part in parts):
        return None
    small, start = parts[position].node.inputs[0], sum(part.shape[3] for part in parts[:position])
    channels = np.s_[start : start + small.shape[3]]
    flipped = kernel.array[::-1, ::-1, channels].swapaxes(2, 3)
    spread = sum(np.pad(flipped, [(a, 1 - a), (b, 1 - b), (0, 0), (0, 0)]) for a in (0, 1) for b in (0, 1))
    sizes = (*parts[position].shape[1:3], kernel.shape[3])
    inputs = [small, constant(spread), bias, trace(lambda x: tf.stack([dim(x, 0), *sizes]), small)]
    others = parts[:position] + parts[position + 1 :]
    if not others:
        return node.becomes("ConvTranspose", inputs, **node.attrs | {"strides": (2, 2)})
    doubled = fused("ConvTranspose", inputs, node.output.shape, **window | {"strides": (2, 2)})
    weights = constant(np.delete(kernel.array, channels, 2)), constant(np.zeros_like(bias.array))
    rest = fused("Conv", [trace(tf.concat, others, 3), *weights], node.output.shape, **window)
    return activated(trace(tf.add, doubled, rest), node.attrs.get("activation"))


def _is_row_by_row(node: OpNode) -> bool:
    """Whether each vector along the last axis is computed from the inputs' vectors at the same place."""
    if node.op == "Normalize":
        return bool(node.attrs["axes"] == [node.output.rank - 1])
    if node.op == "Dense":
        return node.inputs[1].is_constant and node.inputs[2].is_constant
    return node.op in ("AddV2", "Mul", "Gelu", "Relu") and all(
        (x.is_constant and x.rank <= 1) or (x.shape == node.output.shape and None not in x.shape[1:])
        for x in node.inputs
    )


@LESS_WORK.on("StridedSlice")
def pick_the_token_first(node: OpNode) -> Replacement:
    """A classifier reads `x[:, 0]`, so a transformer's last layers need not compute the other tokens."""
    x, *bounds = node.inputs
    if x.rank != 3 or x.node is None or x.uses > 1 or not _is_row_by_row(x.node):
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

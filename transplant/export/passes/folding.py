"""Folds scales, shifts, activations and padding into the convolution or dense layer beside them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from transplant.export.ir.graph import LINEAR, OpNode, OpValue, constant, is_open
from transplant.export.ir.passes import Pass, Replacement
from transplant.export.passes.simplify import RESHAPES

FOLDING = Pass("folding", "Relu(Conv(x, w, b) * s + t) -> Conv(x, w * s, b * s + t, activation=Relu)")
_SMALL_BYTES = 2**12
MAX_POOLS = ("MaxPool", "MaxPool3D")


def _per_channel(other: OpValue, x: OpValue) -> np.ndarray | None:
    """The constant as one finite number for each channel of x, or None where it is anything else."""
    if not other.is_constant or not x.rank or other.rank > x.rank or x.shape[-1] is None or x.dtype != "float32":
        return None
    if any(size != 1 for size in other.shape[:-1]) or other.array.size not in (1, x.shape[-1]):
        return None
    return np.broadcast_to(other.array.reshape(-1), x.shape[-1:]) if np.isfinite(other.array).all() else None


def _is_tied(kernel: OpValue) -> bool:
    """Folding into it would store it twice."""
    return kernel.uses > 1 and kernel.array.nbytes > _SMALL_BYTES


@FOLDING.on("AddV2", "Mul")
def scale_or_shift_after(node: OpNode) -> Replacement:
    x, other = node.inputs
    if not is_open(x, *LINEAR) or (numbers := _per_channel(other, x)) is None:
        return None
    source, kernel, bias, *rest = x.node.inputs
    if node.op == "AddV2":
        return x.node.but([source, kernel, constant(bias.array + numbers), *rest])
    if not kernel.is_constant or _is_tied(kernel):
        return None
    layout = {"Depthwise": kernel.shape[-2:], "ConvTranspose": (-1, 1)}.get(x.node.op, (-1,))
    return x.node.but([source, constant(kernel.array * numbers.reshape(layout)), constant(bias.array * numbers), *rest])


@FOLDING.on("Dense", "Conv")
def scale_or_shift_before(node: OpNode) -> Replacement:
    """Takes in the weights of a layer norm, which saves two passes over the activations."""
    x, kernel, bias = node.inputs
    if x.op not in ("AddV2", "Mul") or x.uses > 1:
        return None
    if node.op == "Conv" and not (kernel.is_constant and kernel.shape[-2] == x.shape[-1] and _reads_no_padding(node)):
        return None
    source, other = x.node.inputs
    # Only values of order one: after an arbitrary shift, the sum could cancel and lose digits.
    normalized = source.node.inputs[0] if source.op == "Mul" and source.node.inputs[1].is_constant else source
    if normalized.op != "Normalize" or (numbers := _per_channel(other, source)) is None:
        return None
    if x.op == "Mul":
        return None if _is_tied(kernel) else node.but([source, constant(kernel.array * numbers[:, None]), bias])
    return node.but([source, kernel, constant(bias.array + (numbers @ kernel.array).reshape(-1, *bias.shape).sum(0))])


def _reads_no_padding(node: OpNode) -> bool:
    return node.attrs["padding"] == "VALID" or set(node.inputs[1].shape[:-2]) == {1}


@FOLDING.on("Relu", "Relu6")
def activation_after(node: OpNode) -> Replacement:
    x = node.inputs[0]
    return x.node.but(activation=node.op) if is_open(x, *LINEAR) else None


@FOLDING.on("AddV2", "Mul", "Relu", "Relu6")
def before_the_crop(node: OpNode) -> Replacement:
    """A transposed convolution is cropped before its batch norm. Cropping last lets the norm fold."""
    x, *others = node.inputs
    if x.op not in ("StridedSlice", "Slice") or x.uses > 1 or not is_open(whole := x.node.inputs[0], *LINEAR):
        return None
    attrs = x.node.attrs
    if attrs.get("shrink_axis_mask") or attrs.get("new_axis_mask") or whole.shape[-1] != x.shape[-1]:
        return None
    steps = x.node.inputs[3].array if x.op == "StridedSlice" else 1
    if steps is None or np.any(steps < 0) or any(_per_channel(other, whole) is None for other in others):
        return None
    moved = OpNode(node.op, [whole, *others], node.attrs, [OpValue(whole.dtype, whole.shape)], node.layer).output
    return x.node.but([moved, *x.node.inputs[1:]])


def _is_same_padding(pad: OpNode, spans: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether padding="same" would add exactly these amounts, at every size that the input can have."""
    x, amounts = pad.inputs[:2]
    if not amounts.is_constant or x.shape is None or amounts.array[[0, -1]].any():
        return False
    for size, span, stride, given in zip(x.shape[1:-1], spans, strides, amounts.array[1:-1], strict=True):
        for remainder in range(stride) if size is None else [size % stride]:
            total = max(span - (remainder or stride), 0)
            if tuple(given) != (total // 2, total - total // 2):
                return False
    return True


@FOLDING.on("Conv", "Depthwise")
def padding_before_convolution(node: OpNode) -> Replacement:
    x, kernel, bias = node.inputs
    if x.op != "Pad" or node.attrs["padding"] != "VALID":
        return None
    spans = [(size - 1) * step + 1 for size, step in zip(kernel.shape, node.attrs["dilations"], strict=False)]
    if _is_same_padding(x.node, spans, node.attrs["strides"]):
        return node.but([x.node.inputs[0], kernel, bias], padding="SAME")
    return None


def _is_not_negative(x: OpValue) -> bool:
    """Whether every element was picked from the output of a ReLU."""
    waiting, seen = [x], {x}
    while waiting:
        value = waiting.pop()
        if value.op in ("ConcatV2", *MAX_POOLS):
            sources = set(value.node.inputs[:-1] if value.op == "ConcatV2" else value.node.inputs) - seen
            waiting += sources
            seen |= sources
        elif value.node is None or value.node.attrs.get("activation", value.op) not in ("Relu", "Relu6"):
            return False
    return True


class Pooled(NamedTuple):
    source: OpValue
    result: OpValue


def pooled_at_full_scale(doubling: OpNode) -> Pooled | None:
    """Where a max pooling is of halves and is then doubled, which keeps -inf: the same pooling without either."""
    x, other = doubling.inputs
    if x is not other or "activation" in doubling.attrs:
        return None
    steps = []
    while x.op in (*MAX_POOLS, *RESHAPES, "Pad") or (x.op == "PadV2" and x.node.inputs[2].array == -np.inf):
        steps.append(x.node)
        x = x.node.inputs[0]
    if x.op != "Mul" or "activation" in x.node.attrs or not any(step.op in MAX_POOLS for step in steps):
        return None
    source, factor = x.node.inputs
    if not np.array_equal(factor.array, 0.5):
        return None
    result = source
    for step in reversed(steps):
        result = step.but([result, *step.inputs[1:]])
    return Pooled(source, result)


@FOLDING.on("AddV2")
def no_halving_after_relu(node: OpNode) -> Replacement:
    found = pooled_at_full_scale(node)
    return found.result if found and _is_not_negative(found.source) else None


@FOLDING.on("MaxPool")
def padding_before_max_pool(node: OpNode) -> Replacement:
    x = node.inputs[0]
    if x.op not in ("Pad", "PadV2") or node.attrs["padding"] != b"VALID" or node.attrs["data_format"] != b"NHWC":
        return None
    source, amounts, *fill = x.node.inputs
    not_negative = _is_not_negative(source)
    if not (fill[0].is_constant and fill[0].array == -np.inf if fill else not_negative):
        return None
    spans = node.attrs["ksize"][1:-1]
    if _is_same_padding(x.node, spans, node.attrs["strides"][1:-1]):
        return node.but([source], padding=b"SAME")
    # Zeros are the padding that every runtime is quick at; they never win where each window holds a real element.
    if fill and not_negative and amounts.is_constant and (amounts.array.max(1) < [1, *spans, 1]).all():
        return node.but([x.node.becomes("Pad", [source, amounts])])
    return None

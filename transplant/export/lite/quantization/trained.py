"""Keeps the scales of a model that was trained with fake quantization."""

import numpy as np
import tensorflow as tf

from transplant.export.ir.graph import InferenceGraph, OpNode, OpValue, constant
from transplant.export.ir.passes import Pass, Replacement
from transplant.export.ir.tracing import fused, trace
from transplant.export.lite.builtin_ops import builtin_node, tensor_type
from transplant.export.lite.quantization.calibration import Grid
from transplant.export.lite.quantization.integer_kernels import Kernel, kernel_of, operands

TRAINED_GRIDS = Pass("trained-grids", "(Clip(Round(x / 0.1) + 3) - 3) * 0.1 -> OnGrid(x, 0.1, 3)")
GRIDS_AS_COPIES = Pass("grids-as-copies", "OnGrid(x) -> RESHAPE(x), which remembers the grid")
ROUNDED_BY_THE_KERNEL = Pass("rounded-by-the-kernel", "Dense(x rounded to its own range) -> Dense(x)")
_SHOWN = 64  # numbers of a channel, from which its step is guessed


@TRAINED_GRIDS.on("AddV2")
def fake_quantization(node: OpNode) -> Replacement:
    """As the kernel `fake_quantize` spells it, with one scale."""
    x, gradient = node.inputs
    if gradient.op != "Sub" or gradient.node.inputs[0] is not gradient.node.inputs[1]:
        return None
    numbers = []
    for op in ("Mul", "Sub", "Minimum", "Maximum", "AddV2", "Round", "Mul"):
        if x.op != op or not all(other.is_constant and other.array.size == 1 for other in x.node.inputs[1:]):
            return None
        x, *others = x.node.inputs
        numbers += [other.array.item() for other in others]
    scale, zero, high, low, *_ = numbers
    if high - low > 255:
        return None
    if high - low < 255:
        x = trace(lambda x: tf.minimum(tf.maximum(x, (low - zero) * scale), (high - zero) * scale), x)
    return fused("OnGrid", [x], x.shape, grid=Grid(scale, int(zero - low) - 128))


@ROUNDED_BY_THE_KERNEL.on("Dense")
def input_on_a_computed_grid(node: OpNode) -> Replacement:
    """`quantize_dynamic` rounds a dense layer's input, and so does the kernel of a dynamic file."""
    x = node.inputs[0]
    if x.op != "AddV2" or (gradient := x.node.inputs[1]).op != "Sub" or len(set(gradient.node.inputs)) > 1:
        return None
    rounded, passed = x.node.inputs[0], gradient.node.inputs[0]
    if rounded.op != "Mul" or rounded.node.inputs[1].is_constant or passed.op != "SelectV2":
        return None
    return node.but([passed.node.inputs[1], *node.inputs[1:]])


@GRIDS_AS_COPIES.on("OnGrid")
def as_copy(node: OpNode) -> Replacement:
    x = node.inputs[0]
    shape = (
        constant(x.shape, "int32")
        if x.is_static
        else builtin_node("SHAPE", [x], node, ("Shape", {"outType": tensor_type("int32")})).output
    )
    shape.dtype, shape.shape = "int32", (x.rank,)
    copy = builtin_node("RESHAPE", [x, shape], node)
    copy.attrs["grid"] = node.attrs["grid"]
    return copy.output


def trained_grids(graph: InferenceGraph) -> dict[OpValue, Grid]:
    """They reach back through what only moves or clips numbers, and forward through what only moves them."""
    grids, nodes = dict[OpValue, Grid](), graph.nodes()
    graph.count_uses()
    for node in reversed(nodes):
        grids |= {node.output: node.attrs["grid"]} if "grid" in node.attrs else {}
        if node.output in grids and (kernel_of(node) in (Kernel.MOVES, Kernel.JOINS) or node.op in ("RELU", "RELU6")):
            grids |= {
                x: grids[node.output] for x in operands(node) if not x.is_constant and x.uses <= 2 and x not in grids
            }
    for node in (node for node in nodes if kernel_of(node) is Kernel.MOVES and operands(node)):
        if grid := grids.get(operands(node)[0]):
            grids = dict.fromkeys(node.outputs, grid) | grids
    return grids


def weight_steps(kernel: np.ndarray, axis: int, may_be_trained: bool) -> np.ndarray:
    """For each channel, shaped to divide the kernel: the step that its numbers are multiples of, or else the finest."""
    rows = np.moveaxis(kernel, axis, 0).reshape(kernel.shape[axis], -1)
    largest = np.abs(rows).max(1, keepdims=True).astype("float64")
    steps = largest / 127
    for count in range(128, 0, -1) if may_be_trained else ():
        tried = np.maximum(largest, 1e-30) / count
        for row in np.flatnonzero(_are_whole(rows[:, :_SHOWN] / tried)):
            if _are_whole(levels := rows[row] / tried[row]) and levels.max() < 127.5:
                steps[row] = tried[row]
    return np.asarray(steps.reshape([-1 if other == axis else 1 for other in range(kernel.ndim)]))


def _are_whole(levels: np.ndarray) -> np.ndarray:
    return np.asarray((np.abs(levels - np.rint(levels)) < 1e-3).all(-1))

"""Which builtins have an integer kernel, and which operators of a graph should use it."""

import enum
from collections import defaultdict
from collections.abc import Callable, Mapping

import numpy as np

from transplant.export.ir.graph import InferenceGraph, OpNode, OpValue
from transplant.export.lite.quantization.calibration import Grid, Measured, survives


class Kernel(enum.Enum):
    LINEAR = "has weights, with a scale for each channel"
    COMPUTES = "takes any grids"
    MOVES = "gives its result the grid of its input"
    JOINS = "takes its inputs on the grid of its result"


_NAMES = {
    Kernel.LINEAR: "CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED TRANSPOSE_CONV",
    Kernel.COMPUTES: "ABS ADD BATCH_MATMUL ELU GELU HARD_SWISH LEAKY_RELU LOGISTIC MEAN MUL PRELU RELU RELU6 SOFTMAX "
    "SUB SUM TANH",
    Kernel.MOVES: "AVERAGE_POOL_2D BROADCAST_TO DEPTH_TO_SPACE EXPAND_DIMS GATHER MAX_POOL_2D MIRROR_PAD PAD "
    "REDUCE_MAX REDUCE_MIN RESHAPE RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR REVERSE_V2 SLICE SPACE_TO_DEPTH SPLIT "
    "SPLIT_V SQUEEZE STRIDED_SLICE TILE TRANSPOSE",
    Kernel.JOINS: "CONCATENATION MAXIMUM MINIMUM PADV2",
}
KERNELS = {name: kernel for kernel, names in _NAMES.items() for name in names.split()}
FIXED_GRIDS = {
    op: {"int8": grid, "int16": Grid(1 / 32768, 0, "int16")}
    for op, grid in (("LOGISTIC", Grid(1 / 256, -128)), ("SOFTMAX", Grid(1 / 256, -128)), ("TANH", Grid(1 / 128, 0)))
}
_ONLY_INT8 = "DEPTH_TO_SPACE ELU GELU HARD_SWISH PRELU REVERSE_V2 SPACE_TO_DEPTH SUM TILE RESIZE_BILINEAR"
_MAX_RESCALING = 2**7  # beyond it, some kernels abort the process and XNNPACK refuses the file


def kernel_of(node: OpNode) -> Kernel | None:
    return Kernel.MOVES if node.attrs.get("saturates") else KERNELS.get(node.op)


def operands(node: OpNode) -> list[OpValue]:
    """The inputs that go onto a grid of their own."""
    if kernel_of(node) is Kernel.LINEAR:
        return [node.inputs[2 if node.op == "TRANSPOSE_CONV" else 0]]
    floats = [value for value in node.inputs if value.dtype == "float32"]
    return floats[:1] if kernel_of(node) is Kernel.MOVES else floats


def constant_grid(value: OpValue, dtype: str) -> Grid:
    return Grid.spanning(float(value.array.min(initial=0)), float(value.array.max(initial=0)), dtype)


def mixed_tensors(graph: InferenceGraph) -> set[OpValue]:
    """Where unlike quantities meet: in a concatenation, and before the first weights or after the last."""
    nodes = [node for node in graph.nodes() if kernel_of(node) is not Kernel.LINEAR]
    early, late = set(graph.inputs), set(graph.outputs)
    for node in nodes:
        early.update(node.outputs if all(x in early or x.is_constant for x in operands(node)) else ())
    for node in reversed(nodes):
        late.update(node.inputs if late.intersection(node.outputs) else ())
    return early | late | {node.output for node in nodes if node.op == "CONCATENATION"}


def integer_nodes(
    graph: InferenceGraph, measured: Mapping[str, Mapping[OpValue, Measured]], dtype_of: Callable[[OpNode], str | None]
) -> set[OpNode]:
    """`dtype_of` gives None for those that must stay float.

    All that can be, but for cheap operators beside float ones: rounding their numbers would gain nothing.
    """
    chosen: set[OpNode] = set()
    readers: dict[OpValue, list[OpNode]] = defaultdict(list)
    nodes = graph.nodes()
    for node in nodes:
        for value in operands(node) if node.op != "SHAPE" else ():
            readers[value].append(node)
        follows_float = any(x.node and x.node not in chosen for x in operands(node))
        is_able = (dtype := dtype_of(node)) and _can_be_integer(node, measured[dtype], dtype)
        if is_able and (kernel_of(node) is Kernel.LINEAR or not follows_float):
            chosen.add(node)
    for node in reversed(nodes):
        feeds_integer = any(y in graph.outputs or chosen.intersection(readers[y]) for y in node.outputs)
        reads_table = any(x.is_constant for x in operands(node)) and kernel_of(node) is Kernel.MOVES
        if kernel_of(node) is not Kernel.LINEAR and not feeds_integer and not reads_table:
            chosen.discard(node)
    return chosen


def _can_be_integer(node: OpNode, measured: Mapping[OpValue, Measured], dtype: str) -> bool:
    kernel, inputs = kernel_of(node), operands(node)
    if kernel is None or not inputs or node.output.dtype != "float32":
        return False
    if dtype == "int16" and node.op in _ONLY_INT8.split():
        return False
    floats = [x for x in node.inputs if x.dtype == "float32" and x not in inputs]
    if kernel is Kernel.LINEAR and not all(x.is_constant and np.isfinite(x.array).all() for x in floats):
        return False
    # Padding with minus infinity leaves no finite range to measure.
    computed = [x for x in inputs if not x.is_constant and not (x.node and x.node.attrs.get("saturates"))]
    results = [] if node.attrs.get("saturates") else node.outputs
    if not all(measured[value].fits for value in (*computed, *results)):
        return False
    if not all(_constant_fits(x, node, dtype) for x in inputs if x.is_constant):
        return False
    if node.op == "AVERAGE_POOL_2D":  # its result stays on the input's grid, which may be coarse for an average
        return measured[_grid_owner(inputs[0])].grid.scale < 6 * measured[node.output].grid.scale
    if kernel in (Kernel.LINEAR, Kernel.MOVES) or node.op in FIXED_GRIDS:
        return True
    scales = [(constant_grid(x, dtype) if x.is_constant else measured[x].grid).scale for x in inputs]
    step = float(np.prod(scales)) if node.op in ("MUL", "BATCH_MATMUL") else max(scales)
    return step < _MAX_RESCALING * measured[node.output].grid.scale


def _grid_owner(value: OpValue) -> OpValue:
    while value.node and kernel_of(value.node) is Kernel.MOVES and not (source := operands(value.node)[0]).is_constant:
        value = source
    return value


def _constant_fits(value: OpValue, reader: OpNode, dtype: str) -> bool:
    if not value.array.size or not np.isfinite(value.array).all():
        return False
    grid = constant_grid(value, dtype)
    if reader.op == "MUL":  # a factor's error is its product's
        return bool(np.allclose(grid.restored(grid.rounded(value.array)), value.array, rtol=0.03, atol=0))
    return survives(value.array, grid, by_slices=False)

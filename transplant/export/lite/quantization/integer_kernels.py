"""Lists the builtins that have an integer kernel, and chooses the nodes of a graph that should use theirs.

`integer_graph.py` calls `choose_integer_nodes` with the results of calibration. A node stays float if it has no
integer kernel, if rounding would ruin one of its tensors, or if it would gain nothing between float neighbours.
"""

import enum
from collections import defaultdict
from collections.abc import Callable, Mapping

import numpy as np

from transplant.export.ir.graph import InferenceGraph, OpNode, OpValue
from transplant.export.lite.quantization.calibration import TensorCalibration, survives_rounding
from transplant.export.lite.quantization.params import QuantParams
from transplant.export.lite.quantization.weight_rounding import WEIGHTED_BUILTINS

Calibrations = Mapping[OpValue, TensorCalibration]  # of all computed float32 values, for one integer dtype


class KernelKind(enum.Enum):
    """How an integer kernel ties the quantization parameters of its inputs to those of its result."""

    LINEAR = "has int8 weights, with a scale for each channel; its input and its result take any parameters"
    COMPUTES = "takes any parameters, and rescales"
    MOVES = "gives its result the parameters of its input"
    JOINS = "takes all its inputs with the parameters of its result"


_BUILTINS_BY_KIND = {
    KernelKind.LINEAR: " ".join(WEIGHTED_BUILTINS),
    KernelKind.COMPUTES: "ABS ADD BATCH_MATMUL ELU GELU HARD_SWISH LEAKY_RELU LOGISTIC MEAN MUL PRELU RELU RELU6 "
    "SOFTMAX SUB SUM TANH",
    KernelKind.MOVES: "AVERAGE_POOL_2D BROADCAST_TO DEPTH_TO_SPACE EXPAND_DIMS GATHER MAX_POOL_2D MIRROR_PAD PAD "
    "REDUCE_MAX REDUCE_MIN RESHAPE RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR REVERSE_V2 SLICE SPACE_TO_DEPTH SPLIT "
    "SPLIT_V SQUEEZE STRIDED_SLICE TILE TRANSPOSE",
    KernelKind.JOINS: "CONCATENATION MAXIMUM MINIMUM PADV2",
}
_KIND_BY_BUILTIN = {name: kind for kind, names in _BUILTINS_BY_KIND.items() for name in names.split()}
_WITHOUT_INT16_KERNEL = "DEPTH_TO_SPACE ELU GELU HARD_SWISH PRELU REVERSE_V2 SPACE_TO_DEPTH SUM TILE RESIZE_BILINEAR"

_INT16_UNIT_RANGE = QuantParams(1 / 32768, 0, "int16")
# These kernels dictate the parameters of their result, by dtype.
FIXED_OUTPUT_PARAMS = {
    "LOGISTIC": {"int8": QuantParams(1 / 256, -128), "int16": _INT16_UNIT_RANGE},
    "SOFTMAX": {"int8": QuantParams(1 / 256, -128), "int16": _INT16_UNIT_RANGE},
    "TANH": {"int8": QuantParams(1 / 128, 0), "int16": _INT16_UNIT_RANGE},
}
# The largest ratio of an input's scale to the result's. Beyond it, some kernels abort and XNNPACK refuses the file.
_MAX_RESCALING = 2**7
_MAX_AVERAGE_COARSENING = 6  # how many times coarser than its own scale an average's inherited scale may be
_MAX_FACTOR_ERROR = 0.03  # relative, for each number of a constant factor


def kernel_kind(node: OpNode) -> KernelKind | None:
    """Return the kind of the node's integer kernel, or None if it has none."""
    if _is_saturating_pad(node):
        return KernelKind.MOVES
    return _KIND_BY_BUILTIN.get(node.op)


def _is_saturating_pad(node: OpNode | None) -> bool:
    """Return whether this is a padding whose minus infinity may become the lowest integer; see `preparation.py`."""
    return node is not None and bool(node.attrs.get("saturates"))


def data_inputs(node: OpNode) -> list[OpValue]:
    """Return the float inputs that have a range of their own: all but a kernel, a bias or a saturating fill value."""
    kind = kernel_kind(node)
    if kind is KernelKind.LINEAR:
        return [node.inputs[2 if node.op == "TRANSPOSE_CONV" else 0]]
    floats = [value for value in node.inputs if value.dtype == "float32"]
    return floats[:1] if kind is KernelKind.MOVES else floats


def params_for_constant(value: OpValue, dtype: str) -> QuantParams:
    """Return the parameters that cover all numbers of a constant."""
    return QuantParams.for_range(float(value.array.min(initial=0)), float(value.array.max(initial=0)), dtype)


def mixed_tensors(graph: InferenceGraph) -> set[OpValue]:
    """Return the values whose slices may hold unlike quantities, such as box coordinates beside scores.

    These are the results of concatenations, the values before the first layer with weights (the user's raw features),
    and the values after the last one (the user's results).
    """
    nodes = [node for node in graph.nodes() if kernel_kind(node) is not KernelKind.LINEAR]
    before_weights = set(graph.inputs)
    for node in nodes:
        if all(x in before_weights or x.is_constant for x in data_inputs(node)):
            before_weights.update(node.outputs)
    after_weights = set(graph.outputs)
    for node in reversed(nodes):
        if after_weights.intersection(node.outputs):
            after_weights.update(node.inputs)
    return before_weights | after_weights | {node.output for node in nodes if node.op == "CONCATENATION"}


def choose_integer_nodes(
    graph: InferenceGraph, calibrations: Mapping[str, Calibrations], dtype_of: Callable[[OpNode], str | None]
) -> set[OpNode]:
    """Return the nodes that should compute in integers.

    A convolution or dense layer does so whenever it can. Any other operator is cheap, and rounding for its sake alone
    would gain nothing. So a forward sweep leaves it float after a float node, and a backward sweep leaves it float if
    only float nodes read it. The exception is a lookup in a constant table, which saves space.

    Args:
        graph: A graph of float builtins. The nodes inside its bodies are never chosen.
        calibrations: The calibrations by integer dtype.
        dtype_of: Gives the dtype that a node would compute in, or None if the node must stay float.
    """
    nodes = graph.nodes()
    chosen: set[OpNode] = set()
    readers: dict[OpValue, list[OpNode]] = defaultdict(list)
    for node in nodes:
        for value in data_inputs(node):
            readers[value].append(node)
        dtype = dtype_of(node)
        if dtype is None or not _can_compute_in(dtype, node, calibrations[dtype]):
            continue
        follows_float = any(x.node and x.node not in chosen for x in data_inputs(node))
        if kernel_kind(node) is KernelKind.LINEAR or not follows_float:
            chosen.add(node)

    for node in reversed(nodes):
        feeds_integer = any(y in graph.outputs or chosen.intersection(readers[y]) for y in node.outputs)
        reads_table = kernel_kind(node) is KernelKind.MOVES and any(x.is_constant for x in data_inputs(node))
        if kernel_kind(node) is not KernelKind.LINEAR and not feeds_integer and not reads_table:
            chosen.discard(node)
    return chosen


def _can_compute_in(dtype: str, node: OpNode, calibrations: Calibrations) -> bool:
    """Return whether the node has a kernel for this integer dtype, and whether its numbers suit that kernel."""
    kind = kernel_kind(node)
    inputs = data_inputs(node)
    if kind is None or not inputs or node.output.dtype != "float32":
        return False
    if dtype == "int16" and node.op in _WITHOUT_INT16_KERNEL.split():
        return False
    if kind is KernelKind.LINEAR:
        weights = [x for x in node.inputs if x.dtype == "float32" and x not in inputs]
        if not all(x.is_constant and np.isfinite(x.array).all() for x in weights):
            return False
    # The result of a padding with minus infinity has no finite range to measure, so it is exempt.
    measured = [x for x in (*inputs, *node.outputs) if not x.is_constant and not _is_saturating_pad(x.node)]
    if not all(calibrations[value].is_quantizable for value in measured):
        return False
    if not all(_is_constant_quantizable(x, node, dtype) for x in inputs if x.is_constant):
        return False
    return _are_scales_compatible(dtype, node, calibrations)


def _are_scales_compatible(dtype: str, node: OpNode, calibrations: Calibrations) -> bool:
    """Return whether the scales of the node's inputs are fine enough, in comparison with the scale of its result."""
    inputs = data_inputs(node)
    output_scale = calibrations[node.output].params.scale
    if node.op == "AVERAGE_POOL_2D":  # its result keeps the input's scale, which may be coarse for an average
        return calibrations[_source_of_params(inputs[0])].params.scale < _MAX_AVERAGE_COARSENING * output_scale
    if kernel_kind(node) in (KernelKind.LINEAR, KernelKind.MOVES) or node.op in FIXED_OUTPUT_PARAMS:
        return True
    scales = [(params_for_constant(x, dtype) if x.is_constant else calibrations[x].params).scale for x in inputs]
    input_scale = float(np.prod(scales)) if node.op in ("MUL", "BATCH_MATMUL") else max(scales)
    return input_scale < _MAX_RESCALING * output_scale


def _source_of_params(value: OpValue) -> OpValue:
    """Return the computed value whose parameters this one inherits, through operators that only move numbers."""
    while value.node and kernel_kind(value.node) is KernelKind.MOVES:
        source = data_inputs(value.node)[0]
        if source.is_constant:
            break
        value = source
    return value


def _is_constant_quantizable(value: OpValue, reader: OpNode, dtype: str) -> bool:
    """Return whether a constant operand keeps enough of its accuracy in this dtype, with a single scale."""
    if not value.array.size or not np.isfinite(value.array).all():
        return False
    params = params_for_constant(value, dtype)
    if reader.op == "MUL":  # A product inherits its factor's relative error, so the small numbers count fully.
        return bool(np.allclose(params.round_trip(value.array), value.array, rtol=_MAX_FACTOR_ERROR, atol=0))
    return survives_rounding(value.array, params, by_slices=False)

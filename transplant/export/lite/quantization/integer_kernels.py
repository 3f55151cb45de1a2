"""Lists the builtins that have an integer kernel, and chooses the nodes of a graph that should use theirs.

`integer_graph.py` calls `choose_integer_nodes` with the results of calibration. A node stays float if it has no
integer kernel, if rounding would ruin one of its tensors, or if it would gain nothing between float neighbours.
For an NPU, float is the last resort: see `IntegerPolicy`.
"""

import enum
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from transplant.export.ir.graph import InferenceGraph, OpNode, OpValue
from transplant.export.lite.quantization.calibration import TensorCalibration, survives_rounding
from transplant.export.lite.quantization.params import QuantParams
from transplant.export.lite.quantization.weight_rounding import WEIGHTED_BUILTINS
from transplant.export.options import MICRO_TARGETS, Options, Target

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
_WITHOUT_INT16_IN_MICRO = "MIRROR_PAD REDUCE_MAX REDUCE_MIN"
NEEDS_INT16 = "needs_int16"  # With this mark in its `attrs`, a node for the NPU computes in int16 if it can.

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


class IntegerPolicy(NamedTuple):
    """What a target needs of the choice between int8, int16 and float.

    Attributes:
        without_int16: The builtins that have no int16 kernel there.
        is_for_npu: A float node would run on a far slower processor, so one that int8 does not suit tries int16.
        accepts_loss: A node that neither dtype suits still computes in integers, if it has a kernel.
        may_use_xnnpack: The runtime may hand the file to XNNPACK, as all but those for microcontrollers do.
    """

    without_int16: frozenset[str]
    may_use_xnnpack: bool
    is_for_npu: bool = False
    accepts_loss: bool = False

    @staticmethod
    def for_options(options: Options) -> "IntegerPolicy":
        """Return the target's policy. Without calibration samples, only the scales from training can be trusted."""
        without_int16 = _WITHOUT_INT16_KERNEL.split()
        if options.target in MICRO_TARGETS:
            without_int16 += _WITHOUT_INT16_IN_MICRO.split()
        if options.target == Target.ETHOS_U:
            without_int16.append("BATCH_MATMUL")
        is_for_npu = options.target == Target.ETHOS_U and bool(options.calibration)
        may_use_xnnpack = options.target not in MICRO_TARGETS
        return IntegerPolicy(frozenset(without_int16), may_use_xnnpack, is_for_npu, accepts_loss=is_for_npu)

    def needs_symmetric_second_input(self, node: OpNode) -> bool:
        """Return whether the node's second input must have the zero point 0.

        In LiteRT 2.0 to 2.1.2, XNNPACK ignores the zero point of a matrix product's right operand.
        """
        return self.may_use_xnnpack and node.op == "BATCH_MATMUL"

    def compares_integers(self, node: OpNode) -> bool:
        """Return whether this is an ARG_MAX that should read int8 numbers, which have the order of their floats."""
        return self.is_for_npu and node.op == "ARG_MAX"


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


def values_after_weights(graph: InferenceGraph) -> set[OpValue]:
    """Return the values that reach an output without passing through a convolution or a dense layer."""
    found = set(graph.outputs)
    for node in reversed(graph.nodes()):
        if node.op not in WEIGHTED_BUILTINS and found.intersection(node.outputs):
            found.update(node.inputs)
    return found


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
    return before_weights | values_after_weights(graph) | {node.output for node in nodes if node.op == "CONCATENATION"}


def choose_integer_nodes(
    graph: InferenceGraph,
    calibrations: Mapping[str, Calibrations],
    dtype_of: Callable[[OpNode], str | None],
    policy: IntegerPolicy,
) -> dict[OpNode, str]:
    """Return the nodes that should compute in integers, each with its dtype.

    A convolution or dense layer does so whenever it can. On a CPU any other operator is cheap, and rounding for its
    sake alone would gain nothing. So a forward sweep leaves it float after a float node, and a backward sweep leaves it
    float if only float nodes read it. The exception is a lookup in a constant table, which saves space.

    Args:
        graph: A graph of float builtins. The nodes inside its bodies are never chosen.
        calibrations: The calibrations by integer dtype.
        dtype_of: Gives the dtype that a node would compute in, or None if the node must stay float.
        policy: What the target needs.
    """
    nodes = graph.nodes()
    chosen: dict[OpNode, str] = {}
    readers: dict[OpValue, list[OpNode]] = defaultdict(list)
    for node in nodes:
        for value in data_inputs(node):
            readers[value].append(node)
        wanted = dtype_of(node)
        dtype = wanted and _choose_dtype(node, wanted, calibrations, policy)
        follows_float = any(x.node and x.node not in chosen for x in data_inputs(node))
        kind = kernel_kind(node)
        is_worth_rounding = kind is KernelKind.LINEAR or (policy.is_for_npu and kind is not KernelKind.MOVES)
        if dtype and (is_worth_rounding or not follows_float):
            chosen[node] = dtype

    for node in reversed(nodes):
        all_readers = [reader for y in node.outputs for reader in readers[y]]
        feeds_integer = any(y in graph.outputs for y in node.outputs) or any(
            reader in chosen or policy.compares_integers(reader) for reader in all_readers
        )
        reads_table = kernel_kind(node) is KernelKind.MOVES and any(x.is_constant for x in data_inputs(node))
        if kernel_kind(node) is not KernelKind.LINEAR and not feeds_integer and not reads_table:
            chosen.pop(node, None)
    return chosen


def _choose_dtype(
    node: OpNode, wanted: str, calibrations: Mapping[str, Calibrations], policy: IntegerPolicy
) -> str | None:
    """Return the integer dtype in which the node can compute, or None. Only an NPU gets another than the wanted one."""
    dtypes = [wanted]
    if policy.is_for_npu:
        dtypes = ["int16", "int8"] if wanted == "int16" or NEEDS_INT16 in node.attrs else ["int8", "int16"]
    if node.op in policy.without_int16:
        dtypes = [dtype for dtype in dtypes if dtype != "int16"]
    possible = [dtype for dtype in dtypes if _can_compute_in(dtype, node, calibrations[dtype])]
    accurate = [dtype for dtype in possible if _is_accurate_in(dtype, node, calibrations[dtype])]
    if accurate:
        return accurate[0]
    if possible and policy.accepts_loss:
        return "int16" if "int16" in possible else "int8"
    return None


def _measured_values(node: OpNode, calibrations: Calibrations) -> list[OpValue]:
    """Return the node's computed inputs and outputs.

    A padding with minus infinity has no range, so it is exempt on its way through a max pooling.
    """
    values = [x for x in (*data_inputs(node), *node.outputs) if not x.is_constant]
    if kernel_kind(node) is not KernelKind.MOVES:
        return values
    return [x for x in values if calibrations[x].is_finite or not _follows_saturating_pad(x)]


def _follows_saturating_pad(value: OpValue) -> bool:
    while value.op in ("RESHAPE", "EXPAND_DIMS", "SQUEEZE", "MAX_POOL_2D"):
        value = value.node.inputs[0]
    return _is_saturating_pad(value.node)


def _can_compute_in(dtype: str, node: OpNode, calibrations: Calibrations) -> bool:
    """Return whether the node has a kernel for this integer dtype, and whether that kernel takes its numbers."""
    kind = kernel_kind(node)
    inputs = data_inputs(node)
    if kind is None or not inputs or node.output.dtype != "float32":
        return False
    weights = [x for x in node.inputs if x.dtype == "float32" and x not in inputs] if kind is KernelKind.LINEAR else []
    if not _has_finite_constants(node) or not all(x.is_constant and np.isfinite(x.array).all() for x in weights):
        return False
    if not all(calibrations[value].is_finite for value in _measured_values(node, calibrations)):
        return False
    return _rescaled_scale(dtype, node, calibrations) < _MAX_RESCALING * calibrations[node.output].params.scale


def _is_accurate_in(dtype: str, node: OpNode, calibrations: Calibrations) -> bool:
    """Return whether all tensors of a node that can compute in this dtype survive being rounded to it."""
    inputs = data_inputs(node)
    if not all(calibrations[value].is_quantizable for value in _measured_values(node, calibrations)):
        return False
    if node.op == "AVERAGE_POOL_2D":  # its result keeps the input's scale, which may be coarse for an average
        output_scale = calibrations[node.output].params.scale
        return calibrations[source_of_params(inputs[0])].params.scale < _MAX_AVERAGE_COARSENING * output_scale
    return all(_is_constant_quantizable(x, node, dtype) for x in inputs if x.is_constant)


def _rescaled_scale(dtype: str, node: OpNode, calibrations: Calibrations) -> float:
    """Return the coarsest scale that the node's kernel must convert to that of its result, or 0 if any will do.

    The constant of a MAXIMUM or MINIMUM does not count: beyond the result's range, it may saturate.
    """
    if kernel_kind(node) in (None, KernelKind.LINEAR, KernelKind.MOVES) or node.op in FIXED_OUTPUT_PARAMS:
        return 0.0
    inputs = [x for x in data_inputs(node) if not (x.is_constant and node.op in ("MAXIMUM", "MINIMUM"))]
    scales = [(params_for_constant(x, dtype) if x.is_constant else calibrations[x].params).scale for x in inputs]
    return float(np.prod(scales)) if node.op in ("MUL", "BATCH_MATMUL") else max(scales, default=0.0)


def coarsen_small_results(graph: InferenceGraph, int16: dict[OpValue, TensorCalibration]) -> None:
    """Give a coarser int16 scale to each result that is too small beside its operands, such as a mean of noise.

    Such a node could otherwise not compute in integers at all, and int16 has the levels to spare.
    """
    for node in graph.nodes():
        if kernel_kind(node) is KernelKind.COMPUTES and node.output in int16 and _has_finite_constants(node):
            finest = float(np.float32(_rescaled_scale("int16", node, int16) * 2 / _MAX_RESCALING))
            if int16[node.output].params.scale < finest:
                int16[node.output] = int16[node.output]._replace(params=QuantParams(finest, 0, "int16"))


def _has_finite_constants(node: OpNode) -> bool:
    return all(np.isfinite(x.array).all() for x in data_inputs(node) if x.is_constant)


def source_of_params(value: OpValue) -> OpValue:
    """Return the computed value whose parameters this one inherits, through operators that only move numbers."""
    while value.node and kernel_kind(value.node) is KernelKind.MOVES:
        source = data_inputs(value.node)[0]
        if source.is_constant:
            break
        value = source
    return value


def _is_constant_quantizable(value: OpValue, reader: OpNode, dtype: str) -> bool:
    """Return whether a constant operand keeps enough of its accuracy in this dtype, with a single scale."""
    if not value.array.size:
        return False
    params = params_for_constant(value, dtype)
    if reader.op == "MUL":  # A product inherits its factor's relative error, so the small numbers count fully.
        return bool(np.allclose(params.round_trip(value.array), value.array, rtol=_MAX_FACTOR_ERROR, atol=0))
    return survives_rounding(value.array, params, by_slices=False)

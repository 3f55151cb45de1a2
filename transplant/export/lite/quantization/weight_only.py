"""Quantizes only the weights of a graph of builtins: to float16, to int8 ("dynamic"), or to blocks of int4.

The tensors between operators stay float32, so no calibration is needed. `quantize.py` calls this module.

    float16   CONV_2D(x, w, b)  ->  CONV_2D(x, DEQUANTIZE(w in float16), DEQUANTIZE(b in float16))
    dynamic   CONV_2D(x, w, b)  ->  CONV_2D(x, w in int8, b), whose kernel quantizes x anew in each call
    int4      as `int4.py` says, and like dynamic where int4 does not apply
"""

from collections.abc import Hashable

import numpy as np
from ai_edge_litert.schema_py_generated import ActivationFunctionType

from transplant.export.ir.graph import InferenceGraph, OpNode, OpValue, constant, memory_key
from transplant.export.lite.builtin_node import BuiltinNode, BuiltinOptions, builtin_like, builtin_value
from transplant.export.lite.quantization import int4
from transplant.export.lite.quantization.error_budget import (
    LayerPrecisions,
    QuantizedGraph,
    describe_worst,
    rank_layers,
)
from transplant.export.lite.quantization.weight_rounding import WEIGHTED_BUILTINS, channel_scales, round_kernel
from transplant.export.lite.serialize.summary import count_names
from transplant.export.lite.versions import must_support_older_than
from transplant.export.options import Options, Quantization, Target

_MIN_WEIGHT_SIZE = 1024  # elements; a smaller constant saves little, and is often an epsilon or a mask's bound
_NEW_HYBRID_KERNELS_SINCE = "2.17"  # It brought int8 weights to TRANSPOSE_CONV, and channel scales to FULLY_CONNECTED.
_WEIGHT_ERROR = "weight_error"  # the attribute that holds the relative rms error of the weight that a node reads


def quantize_weights(graph: InferenceGraph, options: Options, precisions: LayerPrecisions) -> QuantizedGraph:
    """Return a copy of the graph and its bodies with quantized weights, except in the layers that stay float32."""
    return _WeightQuantizer(options, precisions.float32).copy_graph(graph)


def describe_weight_errors(graph: InferenceGraph) -> list[str]:
    """Return the report's lines for a result of `quantize_weights`: the worst weights, and those left in float32."""
    nodes = list(graph.all_nodes())
    errors = [(node.layer, node.attrs[_WEIGHT_ERROR]) for node in nodes if _WEIGHT_ERROR in node.attrs]
    weighted = [node for node in nodes if node.op in (*WEIGHTED_BUILTINS, "CONV_3D", "CONV_3D_TRANSPOSE")]
    float_ops = [node.op for node in weighted if node.inputs[1].is_constant and node.inputs[1].dtype == "float32"]
    return [
        f"weights that lose most (relative RMS error): {describe_worst(rank_layers(errors))}",
        f"kernels whose weights stayed float32: {count_names(float_ops) or 'none'}",
    ]


class _WeightQuantizer:
    """Makes one quantized copy of a graph. A weight that several nodes share is converted to float16 only once."""

    def __init__(self, options: Options, float_layers: tuple[str, ...]) -> None:
        self._options = options
        self._float_layers = float_layers
        self._is_for_old_runtime = must_support_older_than(_NEW_HYBRID_KERNELS_SINCE, options.min_runtime)
        # Each entry also holds the original weight, because its key is valid only while that array is alive.
        self._float16_weights: dict[Hashable, tuple[OpValue, OpValue]] = {}

    def copy_graph(self, graph: InferenceGraph) -> QuantizedGraph:
        """Copy the graph node by node, and quantize the weights of each. The copy has the same input values."""
        counterparts = {x: x for x in graph.inputs}
        for node in graph.nodes():
            copy = node.copy([counterparts.get(x, x) for x in node.inputs])
            copy.bodies = [self.copy_graph(body).graph for body in node.bodies]
            quantized = None if node.layer in self._float_layers else self._quantize_node(copy)
            counterparts.update(zip(node.outputs, quantized or copy.outputs, strict=True))
        outputs = [counterparts.get(y, y) for y in graph.outputs]
        return QuantizedGraph(InferenceGraph(graph.inputs, outputs), counterparts)

    def _quantize_node(self, node: OpNode) -> list[OpValue] | None:
        """Return the outputs of the node with its weights quantized, or None if the node stays as it is."""
        if self._options.quantize == Quantization.FLOAT16:
            return self._with_float16_weights(node)
        if not isinstance(node, BuiltinNode):
            return None  # a Flex operator takes only float weights
        output = _with_int4_weights(node) if self._options.quantize == Quantization.INT4 else None
        output = output or self._with_int8_weights(node)
        return [output] if output else None

    def _with_float16_weights(self, node: OpNode) -> list[OpValue] | None:
        """Store each large constant of any operator in float16. Return None if the node has none that can be."""
        if node.op == "GATHER" and self._options.target == Target.GPU:
            return None  # the accelerator rejects a float16 table
        inputs = [self._float16_weight(x, node.layer) if _is_weight(x) else x for x in node.inputs]
        if inputs == node.inputs:
            return None
        if node.op in WEIGHTED_BUILTINS and inputs[-1].is_constant:
            inputs[-1] = self._float16_weight(inputs[-1], node.layer)  # XNNPACK wants a bias stored like its kernel
        return node.copy(inputs).outputs

    def _float16_weight(self, weight: OpValue, layer: str) -> OpValue:
        """Return `_stored_in_float16(weight)`, and the same value for every reader of that weight."""
        key = memory_key(weight.array), weight.shape
        if key not in self._float16_weights:
            self._float16_weights[key] = weight, _stored_in_float16(weight, layer)
        _, converted = self._float16_weights[key]
        return converted

    def _with_int8_weights(self, node: BuiltinNode) -> OpValue | None:
        """Give a convolution, dense layer or table lookup int8 weights. Return None where no kernel takes them."""
        weight = self._weight_for_int8(node)
        if weight is None:
            return None
        scales = np.maximum(channel_scales(weight, 0, self._options.has_trained_scales), 1e-32).astype("float32")
        levels = constant(round_kernel(weight, scales))
        error = _relative_error(weight, levels.array * scales)
        if node.op == "GATHER":
            return _int8_lookup(node, levels, scales, error)
        levels.scales = scales
        hybrid = node.copy([node.inputs[0], levels, *node.inputs[2:]], **{_WEIGHT_ERROR: error})
        if node.op != "FULLY_CONNECTED":
            return hybrid.output
        hybrid = hybrid.with_options(asymmetricQuantizeInputs=True)
        if self._is_for_old_runtime or self._options.target == Target.GPU:
            return _with_one_kernel_scale(hybrid)
        return hybrid.output

    def _weight_for_int8(self, node: BuiltinNode) -> np.ndarray | None:
        """Return the weight of a node that should take it in int8, or None for any other node.

        Depthwise convolutions are left out: their kernels are tiny, and slower and less exact as integers.
        """
        if node.op == "GATHER":
            weight = node.inputs[0]
            is_supported = weight.rank >= 2 and _gathers_rows(node)
        elif node.op in ("FULLY_CONNECTED", "CONV_2D", "TRANSPOSE_CONV"):
            weight = node.inputs[1]
            is_supported = not (node.op == "TRANSPOSE_CONV" and self._is_for_old_runtime)
        else:
            return None
        if not is_supported or not _is_weight(weight) or not np.isfinite(weight.array).all():
            return None
        if node.op == "CONV_2D" and weight.shape[-1] != node.inputs[0].shape[-1]:
            return None  # no kernel takes groups with integer weights and float inputs
        return np.asarray(weight.array)


def _is_weight(value: OpValue) -> bool:
    """Return whether a value is a float32 constant that is large enough to be worth quantizing."""
    return value.is_constant and value.dtype == "float32" and value.array.size >= _MIN_WEIGHT_SIZE


def _gathers_rows(gather: BuiltinNode) -> bool:
    """Return whether a GATHER is a plain embedding lookup: along axis 0, without batch axes."""
    return gather.option("axis") == 0 and gather.option("batchDims") == 0


def _relative_error(exact: np.ndarray, rounded: np.ndarray) -> float:
    return float(np.linalg.norm(rounded - exact)) / max(float(np.linalg.norm(exact)), 1e-30)


def _stored_in_float16(weight: OpValue, layer: str) -> OpValue:
    """Return `DEQUANTIZE(weight in float16)`, or the weight itself if one of its numbers would overflow float16."""
    half = weight.array.astype("float16")
    if np.isinf(half).sum() > np.isinf(weight.array).sum():
        return weight
    restored = builtin_value("DEQUANTIZE", [constant(half)], "float32", weight.shape, layer)
    is_finite = np.isfinite(half)
    restored.node.attrs[_WEIGHT_ERROR] = _relative_error(weight.array[is_finite], half[is_finite].astype("float32"))
    return restored


def _with_int4_weights(node: BuiltinNode) -> OpValue | None:
    """Give a dense layer or an embedding lookup int4 weights. Return None for other nodes, and unsuitable weights."""
    if node.op == "FULLY_CONNECTED":
        weight = node.inputs[1]
    elif node.op == "GATHER" and _gathers_rows(node) and node.inputs[1].rank > 0:
        weight = node.inputs[0]
    else:
        return None
    if not any(map(_is_weight, node.inputs)) or not int4.can_quantize(weight):
        return None
    blocks, error = int4.quantize_matrix(weight.array)
    build = int4.int4_dense if node.op == "FULLY_CONNECTED" else int4.int4_lookup
    return build(node, blocks, {_WEIGHT_ERROR: error})


def _with_one_kernel_scale(dense: BuiltinNode) -> OpValue:
    """Move the channel scales of a hybrid dense layer into a multiplication after it.

    Before its version 12, FULLY_CONNECTED takes one scale for all its weights. The layer gets the largest scale s, and
    the bias and the activation move behind the multiplication:

        FULLY_CONNECTED(x, levels * scales, bias)  ->  FULLY_CONNECTED(x, levels * s, 0) * (scales / s) + bias
    """
    x, kernel, bias = dense.inputs
    scales = kernel.scales
    single_scale_kernel = constant(kernel.array)
    single_scale_kernel.scales = scales.max().reshape(1)
    product = dense.copy([x, single_scale_kernel, constant(np.zeros(len(scales), "float32"))])
    product = product.with_options(fusedActivationFunction=ActivationFunctionType.NONE)
    factors = constant(scales.ravel() / scales.max())
    scaled = builtin_like(dense, "MUL", [product.output, factors], BuiltinOptions("Mul", {}))
    activation = BuiltinOptions("Add", {"fusedActivationFunction": dense.option("fusedActivationFunction")})
    return builtin_like(dense, "ADD", [scaled.output, bias], activation).output


def _int8_lookup(gather: BuiltinNode, levels: OpValue, scales: np.ndarray, error: float) -> OpValue:
    """Look rows up in an int8 table that has one scale for each row.

        GATHER(table, ids)  ->  MUL(DEQUANTIZE(GATHER(levels, ids)), GATHER(scales, ids))

    The levels have the scale 1, so DEQUANTIZE only casts them. They are rounded just as a dense layer's kernel is, so a
    table that is tied to such a kernel is stored once.
    """
    ids = gather.inputs[1]
    shape = gather.output.shape
    levels.scales = np.ones(1, "float32")
    row_levels = gather.output_with([levels, ids], **{_WEIGHT_ERROR: error})
    row_levels.dtype = "int8"
    row_levels.scales = levels.scales
    row_scales = gather.output_with([constant(scales), ids])
    if shape is not None:
        row_scales.shape = (*shape[: ids.rank], *scales.shape[1:])
    rows = builtin_value("DEQUANTIZE", [row_levels], "float32", shape, gather.layer)
    return builtin_value("MUL", [rows, row_scales], "float32", shape, gather.layer, BuiltinOptions("Mul", {}))

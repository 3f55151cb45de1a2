"""Smaller files that still compute in float: weights in float16, in int8 ("dynamic"), or in blocks of int4."""

from collections.abc import Callable, Collection, Hashable

import numpy as np

from transplant.export.ir.graph import InferenceGraph, OpNode, OpValue, constant, memory_of
from transplant.export.lite.quantization.four_bits import in_four_bits
from transplant.export.lite.quantization.losses import Rounded, largest_first, worst_of
from transplant.export.lite.quantization.trained import weight_steps
from transplant.export.lite.serialize.summary import counted
from transplant.export.lite.versions import release_of
from transplant.export.options import Options, Quantization, Target

SMALLEST = 1024  # elements; a smaller constant saves little, and is often an epsilon or a mask's bound
CHANNEL_AXES = {"CONV_2D": 0, "FULLY_CONNECTED": 0, "DEPTHWISE_CONV_2D": 3}
Rule = Callable[[OpNode], list[OpValue] | None]


def with_rounded_weights(
    graph: InferenceGraph, options: Options, floats: Collection[str], wide: Collection[str] = ()
) -> Rounded:
    is_old = release_of(options.min_runtime or "9.0") < release_of("2.17")
    scales_apart = is_old or options.target == Target.GPU

    def in_int8(node: OpNode) -> list[OpValue] | None:
        if is_old and node.op == "TRANSPOSE_CONV":
            return None  # older runtimes take only float weights there
        return _in_int8(node, scales_apart, options.has_trained_scales)

    rules: list[Rule] = [_halving(options)] if options.quantize == Quantization.FLOAT16 else [in_int8]
    if options.quantize == Quantization.INT4:
        rules.insert(0, lambda node: in_four_bits(node) if any(map(_is_weight, node.inputs)) else None)

    def mapped(graph: InferenceGraph) -> Rounded:
        twins = {x: x for x in graph.inputs}
        for node in graph.nodes():
            twin = node.copy([twins.get(x, x) for x in node.inputs])
            twin.bodies = [mapped(body).graph for body in node.bodies]
            results = next(filter(None, (rule(twin) for rule in rules if node.layer not in floats)), twin.outputs)
            twins.update(zip(node.outputs, results, strict=True))
        return Rounded(InferenceGraph(graph.inputs, [twins.get(y, y) for y in graph.outputs], graph.notes), twins)

    return mapped(graph)


def _relative_error(exact: np.ndarray, rounded: np.ndarray) -> float:
    return float(np.linalg.norm(rounded - exact)) / max(float(np.linalg.norm(exact)), 1e-30)


def in_steps(kernel: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Neighbouring pixels are alike, so the taps of a window are rounded such that their errors cancel.

    A trained weight of -128 steps becomes -127. TFLite's specification forbids -128, and its kernels rely on that.
    """
    exact = np.clip(kernel / scales, -127, 127).reshape(len(kernel), -1, kernel.shape[-1])
    steps = np.rint(exact)
    if kernel.ndim > 3 and exact.shape[1] > 1:
        excess = np.rint((steps - exact).sum(1, keepdims=True))
        places = ((exact - steps) * np.sign(excess)).argsort(1).argsort(1)  # those nearest to the other step first
        steps = np.clip(steps - np.sign(excess) * (places < np.abs(excess)), -127, 127)
    return np.asarray(steps.astype("int8").reshape(kernel.shape))


def _is_weight(value: OpValue) -> bool:
    return value.is_constant and value.dtype == "float32" and value.array.size >= SMALLEST


def _halving(options: Options) -> Rule:
    """A new one for each file, since it remembers the weights that it has halved."""
    done: dict[Hashable, tuple[OpValue, OpValue]] = {}  # with the weight, so that its memory stays its own

    def halved(value: OpValue, layer: str) -> OpValue:
        if (key := (memory_of(value.array), value.shape)) not in done:
            done[key] = value, as_halves(value, layer)
        return done[key][1]

    def as_halves(value: OpValue, layer: str) -> OpValue:
        half = value.array.astype("float16")
        if np.isinf(half).sum() > np.isinf(value.array).sum():
            return value
        finite = np.isfinite(half)
        attrs = {"settings": None, "loss": _relative_error(value.array[finite], half[finite].astype("float32"))}
        return OpNode("DEQUANTIZE", [constant(half)], attrs, [OpValue("float32", value.shape)], layer).output

    def halve_weights(node: OpNode) -> list[OpValue] | None:
        if node.op == "GATHER" and options.target == Target.GPU:
            return None  # the accelerator rejects a float16 table
        inputs = [halved(x, node.layer) if _is_weight(x) else x for x in node.inputs]
        if node.op in (*CHANNEL_AXES, "TRANSPOSE_CONV") and inputs != node.inputs and inputs[-1].is_constant:
            inputs[-1] = halved(inputs[-1], node.layer)  # XNNPACK wants a bias stored like its kernel
        return None if inputs == node.inputs else node.copy(inputs).outputs

    return halve_weights


def _in_int8(node: OpNode, scales_apart: bool, may_be_trained: bool) -> list[OpValue] | None:
    """Before version 12, a dense layer takes one scale for all its weights. `scales_apart` multiplies after it."""
    if node.op not in (*CHANNEL_AXES, "TRANSPOSE_CONV", "GATHER"):
        return None
    position = 0 if node.op == "GATHER" else 1
    weight = node.inputs[position]
    # Depthwise kernels are tiny, and slower and less exact as integers.
    if not _is_weight(weight) or node.op == "DEPTHWISE_CONV_2D" or not np.isfinite(weight.array).all():
        return None
    if node.op == "CONV_2D" and weight.shape[-1] != node.inputs[0].shape[-1]:
        return None  # no kernel takes groups with integer weights and float inputs
    if node.op == "GATHER" and (
        weight.rank < 2 or "holds_scales" in node.attrs or node.attrs["settings"][1] != {"axis": 0, "batchDims": 0}
    ):
        return None
    scales = np.maximum(weight_steps(weight.array, 0, may_be_trained), 1e-32).astype("float32")
    rounded = constant(in_steps(weight.array, scales))
    loss = _relative_error(weight.array, rounded.array * scales)
    if node.op == "GATHER":
        return [_rows_with_their_scales(node, rounded, scales, loss)]
    rounded.scales = scales
    twin = node.copy([node.inputs[0], rounded, *node.inputs[2:]], loss=loss)
    if node.op != "FULLY_CONNECTED":
        return twin.outputs
    table, fields = node.attrs["settings"]
    twin.attrs["settings"] = table, fields | {"asymmetricQuantizeInputs": True}
    if not scales_apart:
        return twin.outputs
    rounded.scales, bias = scales.max().reshape(1), twin.inputs[2]
    twin.inputs[2], twin.attrs["settings"][1]["fusedActivationFunction"] = constant(np.zeros(len(scales), "float32")), 0
    scaled = twin.becomes("MUL", [twin.output, constant(scales.ravel() / scales.max())], settings=("Mul", {}))
    activation = {"fusedActivationFunction": fields["fusedActivationFunction"]}
    return [twin.becomes("ADD", [scaled, bias], settings=("Add", activation))]


def _rows_with_their_scales(gather: OpNode, rounded: OpValue, scales: np.ndarray, loss: float) -> OpValue:
    """Rounded as a dense layer's kernel is, so that a tied table is stored once."""
    ids, shape = gather.inputs[1], gather.output.shape
    rounded.scales = np.ones(1, "float32")
    steps, factors = gather.but([rounded, ids], loss=loss), gather.but([constant(scales), ids], holds_scales=True)
    steps.dtype, steps.scales = "int8", rounded.scales
    factors.shape = shape and (*shape[: ids.rank], *scales.shape[1:])
    rows = OpNode("DEQUANTIZE", [steps], {"settings": None}, [OpValue("float32", shape)], gather.layer).output
    return OpNode("MUL", [rows, factors], {"settings": ("Mul", {})}, [OpValue("float32", shape)], gather.layer).output


def weight_losses(graph: InferenceGraph) -> list[str]:
    nodes = list(graph.all_nodes())
    losses = [(node.layer, node.attrs["loss"]) for node in nodes if "loss" in node.attrs]
    kernels = (*CHANNEL_AXES, "TRANSPOSE_CONV", "CONV_3D", "CONV_3D_TRANSPOSE")
    kept = [n.op for n in nodes if n.op in kernels and n.inputs[1].is_constant and n.inputs[1].dtype == "float32"]
    return [
        f"weights that lose most (relative RMS error): {worst_of(largest_first(losses))}",
        f"kernels whose weights stayed float32: {counted(kept) or 'none'}",
    ]

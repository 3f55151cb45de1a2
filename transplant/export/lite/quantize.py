"""Smaller files: float16 weights, int8 weights ("dynamic"), or int8 weights and activations."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from transplant.errors import TransplantError, UnsupportedError
from transplant.export.graph import Graph, Node, Replacement, Rules, Value, constant
from transplant.export.lite.flex import invoke
from transplant.export.lite.report import counted, operators
from transplant.export.runner import fits

SMALLEST = 1024  # elements; a smaller constant saves little, and is often an epsilon or a mask's bound
CHANNEL_AXES = {"CONV_2D": 0, "FULLY_CONNECTED": 0, "DEPTHWISE_CONV_2D": 3}
WORST_SHOWN = 5


def _relative_error(exact: np.ndarray, rounded: np.ndarray) -> float:
    return float(np.linalg.norm(rounded - exact)) / max(float(np.linalg.norm(exact)), 1e-30)


def _is_weight(value: Value) -> bool:
    return value.is_constant and value.dtype == "float32" and value.array.size >= SMALLEST


def _float16_rules() -> Rules:
    rules = Rules()

    @functools.cache
    def halved(value: Value, layer: str) -> Value:
        half = value.array.astype("float16")
        if np.isinf(half).sum() > np.isinf(value.array).sum():
            return value
        finite = np.isfinite(half)
        attrs = {"settings": None, "loss": _relative_error(value.array[finite], half[finite].astype("float32"))}
        return Node("DEQUANTIZE", [constant(half)], attrs, [Value("float32", value.shape)], layer).output

    @rules.on()
    def halve_weights(node: Node) -> Replacement:
        inputs = [halved(x, node.layer) if _is_weight(x) else x for x in node.inputs]
        if node.op in (*CHANNEL_AXES, "TRANSPOSE_CONV") and inputs != node.inputs and inputs[-1].is_constant:
            inputs[-1] = halved(inputs[-1], node.layer)  # XNNPACK wants a bias stored like its kernel
        return None if inputs == node.inputs else node.copy(inputs).outputs

    return rules


def _dynamic_rules() -> Rules:
    rules = Rules()

    @rules.on(*CHANNEL_AXES, "TRANSPOSE_CONV", "GATHER")
    def round_weights(node: Node) -> Replacement:
        position = 0 if node.op == "GATHER" else 1
        weight = node.inputs[position]
        # Depthwise kernels are tiny, and slower and less exact as integers.
        if not _is_weight(weight) or node.op == "DEPTHWISE_CONV_2D" or not np.isfinite(weight.array).all():
            return None
        if node.op == "CONV_2D" and weight.shape[-1] != node.inputs[0].shape[-1]:
            return None  # no kernel takes groups with integer weights and float inputs
        axes = None if node.op == "GATHER" else tuple(range(1, weight.rank))
        scales = np.maximum(np.abs(weight.array).max(axes, keepdims=True), 1e-30) / np.float32(127)
        rounded = constant(np.rint(weight.array / scales), "int8")
        rounded.scales = scales
        inputs = [rounded if index == position else x for index, x in enumerate(node.inputs)]
        output = node.but(inputs, loss=_relative_error(weight.array, rounded.array * scales))
        if node.op == "GATHER":
            output.dtype, output.scales = "int8", scales
            return Node("DEQUANTIZE", [output], {"settings": None}, [Value("float32", output.shape)], node.layer).output
        if node.op == "FULLY_CONNECTED":
            table, fields = node.attrs["settings"]
            output.node.attrs["settings"] = table, fields | {"asymmetricQuantizeInputs": True}
        return output

    return rules


WEIGHT_RULES: dict[Any, Callable[[], Rules]] = {"float16": _float16_rules, "dynamic": _dynamic_rules}


def weight_losses(graph: Graph) -> list[str]:
    nodes = list(graph.all_nodes())
    losses = [(node.layer, node.attrs["loss"]) for node in nodes if "loss" in node.attrs]
    kernels = (*CHANNEL_AXES, "TRANSPOSE_CONV", "CONV_3D", "CONV_3D_TRANSPOSE")
    kept = [n.op for n in nodes if n.op in kernels and n.inputs[1].is_constant and n.inputs[1].dtype == "float32"]
    return [
        f"weights that lose most (relative RMS error): {_worst(losses)}",
        f"kernels whose weights stayed float32: {counted(kept) or 'none'}",
    ]


def _worst(losses: list[tuple[str, float]]) -> str:
    by_layer = dict(sorted(losses, key=lambda pair: pair[1]))  # a layer's largest loss comes last, and stays
    worst = sorted(by_layer.items(), key=lambda pair: -pair[1])[:WORST_SHOWN]
    return ", ".join(f"{layer} {loss:.2%}" for layer, loss in worst) or "none was quantized"


def to_int8(content: bytes, graph: Graph, samples: Sequence[Sequence[np.ndarray]]) -> tuple[bytes, list[str]]:
    """Inputs and outputs stay float, so the file is called like any other."""
    from tensorflow.lite.python.convert import mlir_quantize
    from tensorflow.lite.python.optimize.calibrator import Calibrator

    if layers := [node.layer for node in graph.nodes() if node.bodies]:
        raise UnsupportedError(f"--quantize int8 cannot calibrate the loop or branch in '{layers[0]}'. Use dynamic.")
    declared = [x.shape for x in graph.inputs]
    for number, sample in enumerate(samples):
        if not fits(shapes := [np.shape(x) for x in sample], declared):
            raise TransplantError(f"Calibration sample {number} has shapes {shapes}, but the model takes {declared}.")
        if not all(np.isfinite(x).all() for x in sample):
            raise TransplantError(f"Calibration sample {number} holds NaN or infinity. Drop it.")
    samples = [[np.asarray(x, v.dtype, order="C") for x, v in zip(s, graph.inputs, strict=True)] for s in samples]
    quantized = mlir_quantize(Calibrator(content).calibrate(lambda: samples))
    floats = [
        name
        for name, operator, subgraph in operators(quantized)
        if name not in ("QUANTIZE", "DEQUANTIZE")
        and subgraph.Tensors(operator.Outputs(0)).Type() == schema.TensorType.FLOAT32
    ]
    losses = _added_errors(graph, content, quantized, samples[0])
    return quantized, [
        f"layers that lose most (relative RMS error added, on the first sample): {_worst(losses)}",
        f"kernels that stayed float: {counted(floats) or 'none'}",
    ]


def _added_errors(graph: Graph, exact: bytes, quantized: bytes, sample: list[np.ndarray]) -> list[tuple[str, float]]:
    """How much each operator's output differs from the float file's, beyond what its inputs already do."""
    before, after = _activations(exact, sample), _activations(quantized, sample)
    errors: dict[int, float] = {}
    losses = []
    for node, (_, operator, subgraph) in zip(graph.nodes(), operators(exact), strict=True):
        inherited = max((errors.get(index, 0.0) for index in operator.InputsAsNumpy()), default=0.0)
        for index in operator.OutputsAsNumpy():
            name = subgraph.Tensors(index).Name().decode()
            comparable = name in before and name in after and before[name].shape == after[name].shape
            errors[index] = _relative_error(before[name], after[name]) if comparable else inherited
            if errors[index] > inherited:
                losses.append((node.layer, errors[index] - inherited))
    return losses


def _activations(content: bytes, sample: list[np.ndarray]) -> dict[str, np.ndarray]:
    interpreter = Interpreter(
        model_content=content,
        experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
        experimental_preserve_all_tensors=True,
    )
    invoke(interpreter, sample)
    computed = {index for op in interpreter._get_ops_details() for index in op["outputs"]}
    found = {}
    for detail in interpreter.get_tensor_details():
        scale, zero = detail["quantization"]
        if detail["index"] in computed and np.prod(detail["shape"]) and (scale or detail["dtype"] == np.float32):
            array = interpreter.get_tensor(detail["index"]).astype("float32")
            found[detail["name"]] = (array - zero) * scale if scale else array
    return found

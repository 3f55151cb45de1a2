"""Quantizes a graph as the options ask, and says what that loses."""

import functools
import math

from transplant._support.keras_private import inner_layers
from transplant.errors import TransplantError, did_you_mean
from transplant.export.ir.graph import InferenceGraph
from transplant.export.lite.quantization.integers import Calibrated
from transplant.export.lite.quantization.losses import Rounding, added_errors, within_budget, worst_of
from transplant.export.lite.quantization.weights import weight_losses, with_rounded_weights
from transplant.export.lite.serialize.summary import counted
from transplant.export.options import CALIBRATED, Quantization, Signature, Target


def quantized(graph: InferenceGraph, signature: Signature) -> tuple[InferenceGraph, list[str]]:
    options, kept, lines = signature.options, _kept_by_name(graph, signature), []
    is_calibrated, wide = options.quantize in CALIBRATED, list[str]()
    rounding: Rounding = (
        Calibrated(graph, options).rounded if is_calibrated else functools.partial(with_rounded_weights, graph, options)
    )
    if options.max_error is not None and math.isfinite(options.max_error) and options.trials and not options.allow_flex:
        has_int16 = options.quantize == Quantization.INT8 and options.target != Target.GPU
        floats, wide = within_budget(graph, rounding, kept, options.max_error, options.trials, has_int16)
        kept += floats
        lines += [
            f"moved to {bits} for --max-error: {', '.join(layers)}"
            for bits, layers in (("float32", floats), ("int16", wide))
            if layers
        ]
    result = rounding(kept, wide)
    if not is_calibrated:
        return result.graph, weight_losses(result.graph) + lines
    stayed = [n.op for n in result.graph.nodes() if n.op != "DEQUANTIZE" and n.output.dtype == "float32"]
    return result.graph, [
        "layers that lose most (relative RMS error added, on the first sample): "
        + worst_of(added_errors(graph, result, (options.calibration or options.trials)[0])),
        f"kernels that stayed float: {counted(stayed) or 'none'}",
        *lines,
    ]


def _kept_by_name(graph: InferenceGraph, signature: Signature) -> list[str]:
    """A module's path stands for all the layers inside it."""
    layers, kept = list(dict.fromkeys(node.layer for node in graph.all_nodes())), []
    for name in signature.options.keep_float:
        if not (inside := [layer for layer in layers if f"{layer}.".startswith(f"{name}.")]):
            is_folded = any(layer.name == name for layer in inner_layers(signature.model))
            cause = "is folded into a neighbour here; name that one." if is_folded else "is no layer of the model."
            raise TransplantError(f"--keep-float: '{name}' {cause}{did_you_mean(str(name), layers)}")
        kept += inside
    return kept

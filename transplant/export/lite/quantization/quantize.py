"""Holds the quantization pass, which quantizes a graph of float builtins as the options ask and reports the loss.

The pass runs after selection. It decides which layers keep more bits (`--keep-float`, `--max-error`), and leaves the
rewriting to `weight_only.py` or `integers.py`.
"""

import functools
import math

from transplant.errors import TransplantError, did_you_mean
from transplant.export.ir.graph import InferenceGraph
from transplant.export.ir.passes import Pass
from transplant.export.lite.quantization.error_budget import (
    LayerPrecisions,
    QuantizedGraph,
    Quantizer,
    choose_precisions,
    describe_worst,
    errors_added_by_layer,
)
from transplant.export.lite.quantization.integers import IntegerQuantizer
from transplant.export.lite.quantization.weight_only import describe_weight_errors, quantize_weights
from transplant.export.lite.serialize.summary import count_names
from transplant.export.options import CALIBRATED_MODES, Options, Quantization, Target


def quantization(options: Options) -> Pass:
    """Return the pass for the mode that `options.quantize` names."""
    example = "CONV_2D(x, w, b) -> DEQUANTIZE(CONV_2D(QUANTIZE(x), w in int8, b in int32))"
    return Pass("quantization", example, functools.partial(_quantize_graph, options=options))


def _quantize_graph(graph: InferenceGraph, options: Options) -> None:
    """Replace the graph's contents by their quantized form, and add notes on what that loses."""
    kept_float = _layers_kept_float(graph, options)
    quantizer: Quantizer
    if options.quantize in CALIBRATED_MODES:
        quantizer = IntegerQuantizer(graph, options).quantize
    else:
        quantizer = functools.partial(quantize_weights, graph, options)
    raised = _raised_for_max_error(graph, quantizer, kept_float, options)
    result = quantizer(LayerPrecisions((*kept_float, *raised.float32), raised.int16))

    if options.quantize in CALIBRATED_MODES:
        graph.notes += _describe_activation_errors(graph, result, options)
    else:
        graph.notes += describe_weight_errors(result.graph)
    if raised.float32:
        graph.notes.append(f"moved to float32 for --max-error: {', '.join(raised.float32)}")
    if raised.int16:
        graph.notes.append(f"moved to int16 for --max-error: {', '.join(raised.int16)}")
    if options.target == Target.CPU:
        graph.notes.append("--target cpu leaves quantized convolutions direct.")
    graph.inputs = result.graph.inputs
    graph.outputs = result.graph.outputs


def _layers_kept_float(graph: InferenceGraph, options: Options) -> list[str]:
    """Return the layers that `--keep-float` names. A module's path stands for all the layers inside the module.

    Raises:
        TransplantError: If a name matches no layer that is left in the graph.
    """
    layers = list(dict.fromkeys(node.layer for node in graph.all_nodes()))
    kept = []
    for name in options.keep_float:
        matching = [layer for layer in layers if f"{layer}.".startswith(f"{name}.")]
        if not matching:
            is_folded = str(name) in graph.model_layers
            cause = "is folded into a neighbour here; name that one." if is_folded else "is no layer of the model."
            raise TransplantError(f"--keep-float: '{name}' {cause}{did_you_mean(str(name), layers)}")
        kept += matching
    return kept


def _raised_for_max_error(
    graph: InferenceGraph, quantizer: Quantizer, kept_float: list[str], options: Options
) -> LayerPrecisions:
    """Return the further layers that need more bits for the file to meet `--max-error`.

    There are none without a finite limit, without inputs to measure on, or where the graph may hold Flex operators,
    which the measuring interpreter cannot run.
    """
    if options.max_error is None or not math.isfinite(options.max_error) or not options.trials or options.allow_flex:
        return LayerPrecisions()
    may_use_int16 = options.quantize == Quantization.INT8 and options.target != Target.GPU
    return choose_precisions(graph, quantizer, kept_float, options.max_error, options.trials, may_use_int16)


def _describe_activation_errors(exact: InferenceGraph, result: QuantizedGraph, options: Options) -> list[str]:
    """Return the report's lines for an integer file: the layers that add most error, and the kernels left in float."""
    errors = errors_added_by_layer(exact, result, (options.calibration or options.trials)[0])
    float_ops = [node.op for node in result.graph.nodes() if node.op != "DEQUANTIZE" and node.output.dtype == "float32"]
    return [
        f"layers that lose most (relative RMS error added, on the first sample): {describe_worst(errors)}",
        f"kernels that stayed float: {count_names(float_ops) or 'none'}",
    ]

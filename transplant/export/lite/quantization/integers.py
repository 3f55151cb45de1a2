"""Calibrates a graph of float builtins for integer quantization: weights in int8, and activations in int8 or int16.

`quantize.py` makes one `IntegerQuantizer`, which settles the quantization parameters of every tensor. It may then ask
for many quantized graphs, with different layers in float, and `integer_graph.py` builds each of them.
"""

import math
from collections.abc import Sequence

import numpy as np

from transplant.errors import TransplantError
from transplant.export.ir.graph import InferenceGraph, OpNode, OpValue
from transplant.export.isolation import isolated
from transplant.export.lite.quantization.calibration import (
    INTEGER_DTYPES,
    InputArrays,
    TensorCalibration,
    TensorRequest,
    calibrate_tensors,
)
from transplant.export.lite.quantization.error_budget import ExactOutputs, QuantizedGraph
from transplant.export.lite.quantization.fake_quant import trained_params
from transplant.export.lite.quantization.integer_graph import IntegerGraphBuilder
from transplant.export.lite.quantization.integer_kernels import (
    FIXED_OUTPUT_PARAMS,
    IntegerPolicy,
    coarsen_small_results,
    mixed_tensors,
    values_after_weights,
)
from transplant.export.lite.quantization.params import QuantParams
from transplant.export.lite.quantization.shared import LayerPrecisions
from transplant.export.lite.quantization.weight_rounding import CONVOLUTIONS_AND_DENSE
from transplant.export.lite.serialize.flatbuffer import content_of, tensor_indices
from transplant.export.lite.versions import INT8_SUM_SINCE, must_support_older_than
from transplant.export.options import Options, PixelNormalization, Quantization
from transplant.export.runner import shapes_fit

_MAX_TRIAL_SAMPLES = 16  # on which two ways of quantizing are compared
_MAX_ERROR_FOR_SPEED = 0.15  # Up to this rms error, half the default limit, a file for the NPU gives no node to floats.
_RAW_PIXEL_PARAMS = QuantParams(1.0, -128)  # They hold the integers from 0 to 255 exactly.


class IntegerQuantizer:
    """Holds a graph of float builtins with the calibration of its tensors. Loops and branches stay float inside.

    Making one runs the float graph on the calibration samples, and raises TransplantError if those are unusable.
    """

    def __init__(self, graph: InferenceGraph, options: Options) -> None:
        self._graph = graph
        self._options = options
        self._policy = IntegerPolicy.for_options(options)
        samples = checked_samples(options.calibration or options.trials, graph)
        self._calibrations = _calibrate(graph, samples, options)
        self._apply_known_params()
        if options.io_dtype and not options.calibration:
            self._require_params_at_ports()
        if self._policy.is_for_npu:
            coarsen_small_results(graph, self._calibrations["int16"])
        may_clip = bool(options.calibration) and options.quantize == Quantization.INT8
        if may_clip or self._policy.accepts_loss:
            expected = ExactOutputs(graph, samples[:: math.ceil(len(samples) / _MAX_TRIAL_SAMPLES)])
            error = self._clip_if_better(expected) if may_clip else self._error_on(expected)
            if self._policy.accepts_loss and not error <= _MAX_ERROR_FOR_SPEED:
                self._leave_floats_if_better(expected, error)

    def quantize(self, precisions: LayerPrecisions) -> QuantizedGraph:
        """Return a new, quantized graph, in which the layers in `precisions` keep more bits than the others."""
        default_dtype = "int8" if self._options.quantize == Quantization.INT8 else "int16"
        needs_float_sums = must_support_older_than(INT8_SUM_SINCE, self._options.min_runtime)

        def dtype_of(node: OpNode) -> str | None:
            if node.layer in precisions.float32 or (node.op == "SUM" and needs_float_sums):
                return None
            return "int16" if node.layer in precisions.wider else default_dtype

        return IntegerGraphBuilder(self._graph, self._calibrations, dtype_of, self._options, self._policy).build()

    def _apply_known_params(self) -> None:
        """Override the measured int8 parameters where better ones are known: from training, or for raw pixels.

        Without calibration samples, the ranges were measured on trial inputs and cannot be trusted. Then the only
        quantizable values are those with known parameters, and those whose kernel dictates them.
        """
        int8 = self._calibrations["int8"]
        if not self._options.calibration:
            for value, measured in list(int8.items()):
                int8[value] = TensorCalibration(measured.params, is_quantizable=value.op in FIXED_OUTPUT_PARAMS)
        for index, pixels in self._options.pixels.items():
            image = self._graph.inputs[index]
            if pixels == PixelNormalization() and image in int8:  # The input takes pixels that are not normalized.
                int8[image] = TensorCalibration(_RAW_PIXEL_PARAMS, is_quantizable=True)
        for value, params in trained_params(self._graph).items():
            int8[value] = TensorCalibration(params, is_quantizable=True)

    def _require_params_at_ports(self) -> None:
        """Raise TransplantError unless each float input and output has int8 parameters, as `--io-dtype` needs."""
        int8 = self._calibrations["int8"]
        if not all(int8[port].is_quantizable for port in (*self._graph.inputs, *self._graph.outputs) if port in int8):
            raise TransplantError(
                "--io-dtype needs a quantization scale for each input and output, but training has not set all of "
                "them. Pass calibration samples with --calibration."
            )

    def _error_on(self, expected: ExactOutputs) -> float:
        """Return the error that the file would have now, in its worst output."""
        return max(expected.errors_of(self.quantize(LayerPrecisions()).graph))

    def _leave_floats_if_better(self, expected: ExactOutputs, error: float) -> None:
        """Leave the nodes that no integer dtype suits to the CPU, if that at least halves the file's error."""
        all_integer = self._policy
        self._policy = all_integer._replace(accepts_loss=False)
        if not self._error_on(expected) <= error / 2:
            self._policy = all_integer

    def _clip_if_better(self, expected: ExactOutputs) -> float:
        """Switch the inner tensors to their clipped parameters if that lowers the file's error, and return that error.

        Clipping serves most networks, and ruins those whose rare large numbers carry the result. So both are tried.
        """
        unclipped = self._calibrations["int8"]
        unclipped_error = self._error_on(expected)
        exempt = {*self._graph.inputs, *values_after_weights(self._graph)}  # These keep their full range.
        clipped = dict(unclipped)
        for value, calibration in unclipped.items():
            if calibration.clipped_params and value not in exempt:
                clipped[value] = calibration._replace(params=calibration.clipped_params)
        self._calibrations["int8"] = clipped
        clipped_error = self._error_on(expected)
        if clipped_error < unclipped_error:
            return clipped_error
        self._calibrations["int8"] = unclipped
        return unclipped_error


def checked_samples(samples: Sequence[InputArrays], graph: InferenceGraph) -> list[InputArrays]:
    """Return calibration samples in the graph's dtypes. Raise TransplantError if one has wrong shapes or holds NaN."""
    return [_checked_sample(number, sample, graph) for number, sample in enumerate(samples)]


def _checked_sample(number: int, sample: InputArrays, graph: InferenceGraph) -> InputArrays:
    declared = [x.shape for x in graph.inputs]
    shapes = [np.shape(x) for x in sample]
    if not shapes_fit(shapes, declared):
        raise TransplantError(f"Calibration sample {number} has shapes {shapes}, but the model takes {declared}.")
    if any(np.isnan(x).any() for x in sample):
        raise TransplantError(f"Calibration sample {number} contains NaN. Remove that sample.")
    return [np.asarray(x, value.dtype, order="C") for x, value in zip(sample, graph.inputs, strict=True)]


def _calibrate(
    graph: InferenceGraph, samples: list[InputArrays], options: Options
) -> dict[str, dict[OpValue, TensorCalibration]]:
    """Run the float graph on the samples. Return the calibration of each computed float32 value, for each dtype."""
    indices = tensor_indices(graph)
    values = [value for value in indices if value.dtype == "float32" and not value.is_constant]
    mixed = mixed_tensors(graph)
    layer_inputs = {node.inputs[0] for node in graph.nodes() if node.op in CONVOLUTIONS_AND_DENSE}
    requests = {
        indices[value]: TensorRequest(
            fixed_params=FIXED_OUTPUT_PARAMS.get(value.op or ""),
            is_mixed=value in mixed,
            needs_means=value in layer_inputs,
            must_keep_variation=value in graph.outputs and not options.io_dtype,
        )
        for value in values
    }
    results = isolated(calibrate_tensors, content_of(graph), samples, requests)
    return {dtype: {value: results[indices[value]][dtype] for value in values} for dtype in INTEGER_DTYPES}

"""Builds the integer form of a calibrated graph of float builtins.

`integers.py` supplies the quantization parameters, and `integer_kernels.py` chooses the nodes. Each chosen node is
copied with integer inputs and outputs, and each other node is copied as it is. A QUANTIZE or DEQUANTIZE is inserted
wherever a reader needs a value in another form than it has:

    SQRT(CONV_2D(x, w, b))  ->  SQRT(DEQUANTIZE(CONV_2D(QUANTIZE(x), w in int8, b in int32)))
"""

import dataclasses
from collections.abc import Callable, Mapping

import numpy as np

from transplant.export.ir.graph import InferenceGraph, OpNode, OpValue
from transplant.export.lite.builtin_node import BuiltinNode
from transplant.export.lite.quantization.error_budget import QuantizedGraph
from transplant.export.lite.quantization.integer_kernels import (
    FIXED_OUTPUT_PARAMS,
    Calibrations,
    IntegerPolicy,
    KernelKind,
    choose_integer_nodes,
    data_inputs,
    kernel_kind,
    params_for_constant,
    source_of_params,
)
from transplant.export.lite.quantization.params import QuantParams, params_of, quantized_like
from transplant.export.lite.quantization.weight_rounding import CONVOLUTIONS_AND_DENSE, quantize_kernel_and_bias
from transplant.export.options import Options


class IntegerGraphBuilder:
    """Builds one quantized copy of a graph. The original graph is not changed.

    All methods take values of the original graph. The *counterpart* of such a value is the value of the copy that
    holds the same numbers, whether as floats or as integers.

    Args:
        graph: A graph of float builtins.
        calibrations: The calibration of its values, by integer dtype.
        dtype_of: Gives the dtype that a node should compute in, or None if the node must stay float.
        options: The save options, which describe the inputs, the outputs and the state.
        policy: What the target needs of the choice of dtypes.
    """

    def __init__(
        self,
        graph: InferenceGraph,
        calibrations: Mapping[str, Calibrations],
        dtype_of: Callable[[OpNode], str | None],
        options: Options,
        policy: IntegerPolicy,
    ) -> None:
        self._graph = graph
        self._calibrations = calibrations
        self._options = options
        self._policy = policy
        self._integer_dtypes = choose_integer_nodes(graph, calibrations, dtype_of, policy)
        self._concatenated_into = self._find_concatenated_values()
        self._symmetric_values = self._find_symmetric_values()
        self._state_params = self._choose_state_params()
        self._counterparts: dict[OpValue, OpValue] = {}
        self._conversions: dict[tuple[OpValue, QuantParams | None], OpValue] = {}  # so that each is made once

    def build(self) -> QuantizedGraph:
        """Copy the inputs, then each node in order, and then convert the outputs to the dtype that the file gives."""
        inputs = [self._copy_input(x) for x in self._graph.inputs]
        for node in self._graph.nodes():
            dtype = self._integer_dtypes.get(node)
            copy = self._copy_as_integer(node, dtype) if dtype else self._copy_as_float(node)
            self._counterparts.update(zip(node.outputs, copy.outputs, strict=True))
        outputs = [self._convert(y, self._port_params(y), "output") for y in self._graph.outputs]
        return QuantizedGraph(InferenceGraph(inputs, outputs), self._counterparts)

    def _find_concatenated_values(self) -> dict[OpValue, OpValue]:
        """Map each value whose only reader is an integer concatenation to that concatenation's result.

        Such a value is computed with the result's parameters at once, which spares it a second rounding.
        """
        self._graph.count_uses()
        concatenated_into = {}
        for node in self._integer_dtypes:
            if node.op == "CONCATENATION":
                for x in data_inputs(node):
                    if x.uses == 1 and x.op not in FIXED_OUTPUT_PARAMS:
                        concatenated_into[x] = node.output
        return concatenated_into

    def _find_symmetric_values(self) -> set[OpValue]:
        """Return the values to compute with the zero point 0, which spares them a second rounding for their reader.

        Parameters that come from training, or that a kernel dictates, must not change.
        """
        if self._options.has_trained_scales:
            return set()
        readers = filter(self._policy.needs_symmetric_second_input, self._integer_dtypes)
        sources = (source_of_params(node.inputs[1]) for node in readers)
        return {value for value in sources if value.op not in FIXED_OUTPUT_PARAMS}

    def _choose_state_params(self) -> dict[OpValue, QuantParams | None]:
        """Return the parameters of each state's input and output, or None where they stay float.

        The bytes that one call gives are those that the next one reads, so both must have the very same parameters.
        A state inside the file is no input or output to the user, so it keeps the dtype that it is computed in. It is
        float if other signatures share it, because each is calibrated on its own. Without `--io-dtype`, only a file for
        an NPU has an integer state.
        """
        options = self._options
        chosen: dict[OpValue, QuantParams | None] = {}
        if not options.io_dtype and not (options.state and self._policy.is_for_npu):
            return chosen
        for index, start in enumerate(options.starting_state, -len(options.starting_state)):
            current, following = self._graph.inputs[index], self._graph.outputs[index]
            if following.dtype != "float32":
                continue
            params = None
            if options.io_dtype and not options.state:
                params = self._params_for_state(following, start, "int8").in_8_bits(options.io_dtype)
            elif not options.shares_state and (dtype := self._integer_dtypes.get(following.node)):
                params = self._params_for_state(following, start, dtype)
            chosen[current] = chosen[following] = params
        return chosen

    def _params_for_state(self, following: OpValue, start: np.ndarray, dtype: str) -> QuantParams:
        """Return the parameters with which the next state is computed, widened if they do not hold its start."""
        is_integer = self._integer_dtypes.get(following.node) == dtype
        params = self._output_params(source_of_params(following) if is_integer else following, dtype)
        low, high = params.limits
        start = start[np.isfinite(start)]
        if np.all((low - params.scale <= start) & (start <= high + params.scale)):
            return params
        return QuantParams.for_range(float(start.min(initial=low)), float(start.max(initial=high)), dtype)

    def _counterpart(self, value: OpValue) -> OpValue:
        """Return the value's counterpart. A constant is its own."""
        return self._counterparts.get(value, value)

    def _copy_input(self, x: OpValue) -> OpValue:
        """Return the new graph's input for `x`. The kernels compute in int8, so a uint8 input is converted at once."""
        params = self._port_params(x)
        port = quantized_like(x, params) if params else x
        self._counterparts[x] = port
        if params and params.dtype == "uint8":
            self._counterparts[x] = self._convert(x, params.in_8_bits("int8"), "input")
        return port

    def _port_params(self, value: OpValue) -> QuantParams | None:
        """Return the parameters that an input or output gets from `--io-dtype`, or None if it keeps its dtype.

        An output that is computed in int8 keeps its scale.
        """
        if value in self._state_params:
            return self._state_params[value]
        io_dtype = self._options.io_dtype
        if not io_dtype or value.dtype != "float32":
            return None
        params = params_of(self._counterparts[value]) if value.node else None
        if params is None or params.dtype != "int8":
            params = self._calibrations["int8"][value].params
        return params.in_8_bits(io_dtype)

    def _copy_as_float(self, node: OpNode) -> OpNode:
        """Copy a node that stays float, and dequantize its inputs. SHAPE reads no numbers, so it takes integers too."""
        if node.op == "SHAPE":
            return node.copy([self._counterpart(x) for x in node.inputs])
        if self._policy.compares_integers(node) and params_of(self._counterpart(node.inputs[0])):
            scores, axis = node.inputs
            return node.copy([self._convert(scores, self._input_params(scores, "int8"), node.layer), axis])
        return node.copy([self._convert(x, None, node.layer) for x in node.inputs])

    def _copy_as_integer(self, node: OpNode, dtype: str) -> OpNode:
        """Copy a node with inputs and outputs in this integer dtype, and the parameters that its kernel demands."""
        assert isinstance(node, BuiltinNode)
        kind = kernel_kind(node)
        data = data_inputs(node)
        if kind is KernelKind.MOVES:
            output_params = self._input_params(data[0], dtype)
        else:
            output_params = self._output_params(node.output, dtype)

        inputs = []
        for index, x in enumerate(node.inputs):
            if kind in (KernelKind.MOVES, KernelKind.JOINS) and x.dtype == "float32":
                inputs.append(self._convert(x, output_params, node.layer))
            elif index == 1 and self._policy.needs_symmetric_second_input(node):
                inputs.append(self._convert(x, self._input_params(x, dtype).symmetric(), node.layer))
            elif x in data:
                inputs.append(self._convert(x, self._input_params(x, dtype), node.layer))
            else:  # an index, a shape, or a weight
                inputs.append(self._counterpart(x))
        if kind is KernelKind.LINEAR:
            inputs[1], inputs[-1] = self._quantize_weights(node, dtype, output_params)

        if dtype == "int16" and node.op in ("ADD", "SUB"):
            node = node.with_options(potScaleInt16=False)  # by default, the scales must be powers of two
        outputs = [quantized_like(y, output_params) for y in node.outputs]
        return dataclasses.replace(node, inputs=inputs, outputs=outputs)

    def _quantize_weights(self, node: OpNode, dtype: str, output_params: QuantParams) -> tuple[OpValue, OpValue]:
        """Return the integer kernel and bias for a convolution or dense layer whose input has this integer dtype."""
        (x,) = data_inputs(node)
        calibration = self._calibrations[dtype].get(x) if node.op in CONVOLUTIONS_AND_DENSE else None
        return quantize_kernel_and_bias(
            node.inputs[1].array,
            node.inputs[-1].array,
            axis=3 if node.op == "DEPTHWISE_CONV_2D" else 0,
            input_params=self._input_params(x, dtype),
            output_params=output_params,
            input_means=calibration.channel_means if calibration else None,
            may_be_trained=self._options.has_trained_scales,
        )

    def _output_params(self, value: OpValue, dtype: str) -> QuantParams:
        """Return the parameters to compute a value with: its own, or those of the concatenation that it ends up in."""
        while value in self._concatenated_into:
            value = self._concatenated_into[value]
        params = self._calibrations[dtype][value].params
        return params.symmetric() if value in self._symmetric_values else params

    def _input_params(self, value: OpValue, dtype: str) -> QuantParams:
        """Return the parameters to read a value with: those that it already has in this dtype, or else its range's."""
        if value.is_constant:
            return params_for_constant(value, dtype)
        current = params_of(self._counterparts[value])
        if current and current.dtype == dtype:
            return current
        calibration = self._calibrations[dtype][value]
        if not calibration.is_finite:  # It is padded with minus infinity, which saturates.
            return self._calibrations[dtype][source_of_params(value)].params
        if current and self._policy.is_for_npu and calibration.measured_params:
            return calibration.measured_params  # A softmax over many items computes in int16, as 1/256 is too coarse.
        return calibration.params

    def _convert(self, value: OpValue, params: QuantParams | None, layer: str) -> OpValue:
        """Return the value's counterpart with these parameters, or with None in the dtype of the float graph.

        If the counterpart has another form, a QUANTIZE or DEQUANTIZE node is added, which is attributed to `layer`.
        A constant is quantized right away.
        """
        source = self._counterpart(value)
        if params_of(source) == params:
            return source
        if params and (source.dtype, params.dtype) == ("int16", "uint8"):  # no kernel converts these directly
            source = self._convert(value, params.in_8_bits("int8"), layer)
        if (source, params) not in self._conversions:
            result = quantized_like(source, params) if params else OpValue("float32", source.shape)
            if not source.is_constant:
                BuiltinNode("QUANTIZE" if params else "DEQUANTIZE", [source], {}, [result], layer)
            self._conversions[source, params] = result
        return self._conversions[source, params]

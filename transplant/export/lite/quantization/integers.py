"""Weights in int8, and activations in int8 or int16."""

from collections.abc import Callable, Collection, Mapping

import numpy as np

from transplant.errors import TransplantError
from transplant.export.ir.graph import InferenceGraph, OpNode, OpValue, constant
from transplant.export.ir.passes import Pass, Replacement
from transplant.export.isolation import isolated
from transplant.export.lite.quantization.calibration import DTYPES, Grid, Measured, Sample, measure_tensors, outputs_on
from transplant.export.lite.quantization.integer_kernels import (
    FIXED_GRIDS,
    Kernel,
    constant_grid,
    integer_nodes,
    kernel_of,
    mixed_tensors,
    operands,
)
from transplant.export.lite.quantization.losses import Rounded, grid_of, worst_loss
from transplant.export.lite.quantization.trained import trained_grids, weight_steps
from transplant.export.lite.quantization.weights import CHANNEL_AXES, in_steps
from transplant.export.lite.serialize.flatbuffer import content_of, tensor_indices
from transplant.export.options import Options, Pixels, Quantization
from transplant.export.runner import fits

_MAX_COMPARED = 16  # samples
BEFORE_INT8 = Pass("before-int8", "RealDiv(x, 4) -> Mul(x, 0.25)")


@BEFORE_INT8.on("RealDiv")
def division_by_a_constant(node: OpNode) -> Replacement:
    """There is no int8 division."""
    x, divisor = node.inputs
    is_plain = divisor.is_constant and divisor.dtype == "float32" and (np.abs(divisor.array) > 1e-30).all()
    return node.becomes("Mul", [x, constant(1 / divisor.array)]) if is_plain else None


@BEFORE_INT8.on("MaxPool")
def padding_that_never_wins(node: OpNode) -> Replacement:
    """Before a max pooling, the lowest int8 does the work of minus infinity."""
    x = node.inputs[0]
    if x.op != "PadV2" or x.node.attrs.get("saturates") or x.node.inputs[2].array != -np.inf:
        return None
    return node.but([x.node.but(saturates=True)])


class Calibrated:
    """A graph of float builtins, with the ranges of its tensors. Its loops and branches stay float."""

    def __init__(self, graph: InferenceGraph, options: Options) -> None:
        self.graph, self.options, grids = graph, options, trained_grids(graph)
        samples = [
            _checked(number, sample, graph) for number, sample in enumerate(options.calibration or options.trials)
        ]
        indices = tensor_indices(graph)
        floats = {
            value: index for value, index in indices.items() if value.dtype == "float32" and not value.is_constant
        }
        fixed = {indices[node.output]: FIXED_GRIDS[node.op] for node in graph.nodes() if node.op in FIXED_GRIDS}
        mixed = {indices[value] for value in mixed_tensors(graph)}
        averaged = {indices[node.inputs[0]] for node in graph.nodes() if node.op in CHANNEL_AXES}
        consumed = set() if options.io_dtype else {indices[y] for y in graph.outputs}  # those can stay float
        found = isolated(
            measure_tensors, content_of(graph), samples, list(floats.values()), fixed, mixed, averaged, consumed
        )
        self.measured = {dtype: {value: found[index][dtype] for value, index in floats.items()} for dtype in DTYPES}
        known = self.measured["int8"]
        if not options.calibration:  # only what training has set counts
            known |= {x: Measured(one.grid, x.op in FIXED_GRIDS) for x, one in known.items()}
        raw = [graph.inputs[place] for place, pixels in options.pixels.items() if pixels == Pixels()]
        grids = {x: Grid(1.0, -128) for x in raw if x in floats} | grids
        known |= {x: Measured(grid, fits=True) for x, grid in grids.items()}
        if (
            options.io_dtype
            and not options.calibration
            and not all(known[x].fits for x in (*graph.inputs, *graph.outputs) if x in known)
        ):
            raise TransplantError("--io-dtype needs a scale for each input and output. Give calibration samples.")
        if options.calibration and options.quantize == Quantization.INT8:
            self.clip_if_better(samples[:: -(-len(samples) // _MAX_COMPARED)])

    def clip_if_better(self, samples: list[Sample]) -> None:
        """Clipping serves most networks, and ruins those whose rare large numbers carry the result."""

        def lost() -> float:
            return worst_loss(expected, isolated(outputs_on, content_of(self.rounded((), ()).graph), samples))

        expected, whole = isolated(outputs_on, content_of(self.graph), samples), self.measured["int8"]
        last, before = set(self.graph.outputs), lost()
        for node in reversed(self.graph.nodes()):
            if node.op not in (*CHANNEL_AXES, "TRANSPOSE_CONV") and last.intersection(node.outputs):
                last.update(node.inputs)
        kept = {*last, *self.graph.inputs}
        self.measured["int8"] = {
            x: one._replace(grid=one.tight) if one.tight and x not in kept else one for x, one in whole.items()
        }
        if not lost() < before:
            self.measured["int8"] = whole

    def rounded(self, floats: Collection[str], wide: Collection[str]) -> Rounded:
        """The layers in `floats` stay as they are, and those in `wide` compute in int16."""
        usual = "int8" if self.options.quantize == Quantization.INT8 else "int16"

        def dtype_of(node: OpNode) -> str | None:
            return None if node.layer in floats else "int16" if node.layer in wide else usual

        conversion = _Conversion(self.graph, self.measured, dtype_of, self.options)
        return Rounded(conversion.result, conversion.twins)


def _checked(number: int, sample: Sample, graph: InferenceGraph) -> Sample:
    declared = [x.shape for x in graph.inputs]
    if not fits(shapes := [np.shape(x) for x in sample], declared):
        raise TransplantError(f"Calibration sample {number} has shapes {shapes}, but the model takes {declared}.")
    if any(np.isnan(x).any() for x in sample):
        raise TransplantError(f"Calibration sample {number} holds NaN. Drop it.")
    return [np.asarray(x, value.dtype, order="C") for x, value in zip(sample, graph.inputs, strict=True)]


def _on_grid(like: OpValue, grid: Grid) -> OpValue:
    steps = grid.rounded(like.array) if like.is_constant else None
    return OpValue(grid.dtype, like.shape, steps, scales=np.array([grid.scale], "float32"), zero_point=grid.zero)


class _Conversion:
    """`result` is a new graph, and `twins` holds what stands in it for each value of the old one."""

    def __init__(
        self,
        graph: InferenceGraph,
        measured: Mapping[str, Mapping[OpValue, Measured]],
        dtype_of: Callable[[OpNode], str | None],
        options: Options,
    ) -> None:
        self.measured, self.options = measured, options
        self.twins = {x: _on_grid(x, grid) if (grid := self.edge_grid(x)) else x for x in graph.inputs}
        inputs, self.converted = list(self.twins.values()), dict[tuple[OpValue, Grid | None], OpValue]()
        for x in (x for x in graph.inputs if options.io_dtype == "uint8" and self.edge_grid(x)):
            self.twins[x] = self.on(measured["int8"][x].grid, x, "input")
        integer = integer_nodes(graph, measured, dtype_of)
        graph.count_uses()
        # What only a concatenation reads is computed on that one's grid, and needs no second rounding.
        self.joined_in = {
            x: node.output
            for node in graph.nodes()
            if node in integer and node.op == "CONCATENATION"
            for x in operands(node)
            if x.uses == 1 and x.op not in FIXED_GRIDS
        }
        for node in graph.nodes():
            twin = self.integer_node(node, str(dtype_of(node))) if node in integer else self.float_node(node)
            self.twins.update(zip(node.outputs, twin.outputs, strict=True))
        self.result = InferenceGraph(
            inputs, [self.on(self.edge_grid(y), y, "output") for y in graph.outputs], graph.notes
        )

    def edge_grid(self, value: OpValue) -> Grid | None:
        if not self.options.io_dtype or value.dtype != "float32":
            return None
        own = grid_of(self.twins[value]) if value.node else None
        scale, zero, _ = own if own and own.dtype == "int8" else self.measured["int8"][value].grid
        return Grid(scale, zero + 128 * (self.options.io_dtype == "uint8"), self.options.io_dtype)

    def float_node(self, node: OpNode) -> OpNode:
        if node.op == "SHAPE":
            return node.copy([self.twins.get(x, x) for x in node.inputs])
        return node.copy([self.on(None, x, node.layer) for x in node.inputs])

    def integer_node(self, node: OpNode, dtype: str) -> OpNode:
        kernel, first = kernel_of(node), operands(node)[0]
        grid = self.grid(first, dtype) if kernel is Kernel.MOVES else self.result_grid(node.output, dtype)
        shared = grid if kernel in (Kernel.MOVES, Kernel.JOINS) else None
        inputs = [
            self.on(shared or self.grid(x, dtype), x, node.layer)
            if x in operands(node) or (shared and x.dtype == "float32")
            else self.twins.get(x, x)
            for x in node.inputs
        ]
        if kernel is Kernel.LINEAR:
            weights, axis = inputs[1].array, 3 if node.op == "DEPTHWISE_CONV_2D" else 0
            steps = weight_steps(weights, axis, self.options.has_trained_scales)
            known = self.measured[dtype].get(first) if node.op in CHANNEL_AXES else None
            grids, means = (self.grid(first, dtype), grid), known.means if known else None
            inputs[1], inputs[-1] = _weights(weights, inputs[-1].array, steps, *grids, means, axis)
        attrs = node.attrs
        if dtype == "int16" and node.op in ("ADD", "SUB"):
            attrs = attrs | {"settings": (attrs["settings"][0], attrs["settings"][1] | {"potScaleInt16": False})}
        return OpNode(node.op, inputs, attrs, [_on_grid(y, grid) for y in node.outputs], node.layer)

    def result_grid(self, value: OpValue, dtype: str) -> Grid:
        while value in self.joined_in:
            value = self.joined_in[value]
        return self.measured[dtype][value].grid

    def grid(self, value: OpValue, dtype: str) -> Grid:
        """The one that it is on, or else the one for its own range."""
        if value.is_constant:
            return constant_grid(value, dtype)
        own = grid_of(self.twins[value])
        return own if own and own.dtype == dtype else self.measured[dtype][value].grid

    def on(self, grid: Grid | None, value: OpValue, layer: str) -> OpValue:
        """The value's twin, brought onto that grid; or with None, as it is in the float file."""
        twin = self.twins.get(value, value)
        if grid_of(twin) == grid:
            return twin
        if grid and (twin.dtype, grid.dtype) == ("int16", "uint8"):  # no kernel goes there directly
            twin = self.on(None, value, layer)
        if (twin, grid) not in self.converted:
            self.converted[twin, grid] = result = _on_grid(twin, grid) if grid else OpValue("float32", twin.shape)
            if not twin.is_constant:
                OpNode("QUANTIZE" if grid else "DEQUANTIZE", [twin], {"settings": None}, [result], layer)
        return self.converted[twin, grid]


def _drift(errors: np.ndarray, means: np.ndarray, axis: int) -> np.ndarray:
    """What the errors of a kernel add to each output channel, on average."""
    errors = errors.sum(tuple(range(1, errors.ndim - 1)))
    if axis:
        return np.asarray(errors[0] * np.repeat(means, errors.size // means.size))
    groups = means.reshape(-1, errors.shape[1], 1)
    return np.asarray(errors.reshape(len(groups), -1, errors.shape[1]) @ groups).ravel()


def _weights(
    kernel: np.ndarray, bias: np.ndarray, own: np.ndarray, taken: Grid, given: Grid, means: np.ndarray | None, axis: int
) -> tuple[OpValue, OpValue]:
    """`means` are those of the input's channels."""
    # A channel that is all but dead gets coarser steps, in which its bias fits and that the kernels can rescale.
    finest = np.maximum(np.abs(bias) / 2**30, given.scale / 2**30) / taken.scale
    scales = np.maximum(own.ravel(), finest).astype("float32")
    steps = constant(in_steps(kernel, scales.reshape(own.shape)))
    if means is not None:
        bias = bias - _drift(steps.array * scales.reshape(own.shape) - kernel, means, axis)
    offsets = constant(np.rint(bias / (scales * taken.scale)), "int32" if taken.dtype == "int8" else "int64")
    steps.scales, offsets.scales = scales.reshape(own.shape), scales * np.float32(taken.scale)
    return steps, offsets

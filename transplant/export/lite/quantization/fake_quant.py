"""Keeps the quantization parameters of a model that was trained with fake quantization.

The kernel `fake_quantize` rounds a float tensor in about ten operators. For an int8 file, those operators are replaced
by real quantization with the same parameters, in three steps:

1. `FUSE_FAKE_QUANT` runs before all optimizations, and replaces the operators by one `FakeQuant` node.
2. `FAKE_QUANT_AS_COPY` runs with selection. It makes that node a builtin that copies its input and holds the
   parameters, so that the float graph can be run for calibration.
3. The quantization pass calls `trained_params`, and uses the result in place of measured ranges.

For a dynamic file, `DROP_DYNAMIC_FAKE_QUANT` removes the rounding that the file's kernels do themselves.
"""

import tensorflow as tf

from transplant.export.ir.graph import InferenceGraph, OpNode, OpValue, constant
from transplant.export.ir.passes import Pass, Replacement
from transplant.export.ir.tracing import make_op, trace
from transplant.export.lite.builtin_node import builtin_like, builtin_shape_of
from transplant.export.lite.quantization.integer_kernels import KernelKind, data_inputs, kernel_kind
from transplant.export.lite.quantization.params import QuantParams

FUSE_FAKE_QUANT = Pass("fuse-fake-quant", "(Clip(Round(x / 0.1) + 3) - 3) * 0.1 -> FakeQuant(x, 0.1, 3)")
FAKE_QUANT_AS_COPY = Pass("fake-quant-as-copy", "FakeQuant(x) -> RESHAPE(x), which holds the parameters")
DROP_DYNAMIC_FAKE_QUANT = Pass("drop-dynamic-fake-quant", "Dense(x rounded to its own range) -> Dense(x)")
# The operators with which `fake_quantize` rounds, from its result back to its input.
_ROUNDING_CHAIN = ("Mul", "Sub", "Minimum", "Maximum", "AddV2", "Round", "Mul")


def _is_straight_through_term(value: OpValue) -> bool:
    """Return whether a value is `y - y`. That is what tracing leaves of `y - stop_gradient(y)`, which is zero."""
    return value.op == "Sub" and value.node.inputs[0] is value.node.inputs[1]


@FUSE_FAKE_QUANT.on("AddV2")
def fuse_fake_quantize(node: OpNode) -> Replacement:
    """Replace the operators of `fake_quantize` by a `FakeQuant` node, if they have one constant scale.

        (Minimum(Maximum(Round(x * (1 / scale)) + zero, low), high) - zero) * scale + (y - y)  ->  FakeQuant(x)

    The levels from `low` to `high` are shifted so that `low` becomes -128. If they are fewer than the 256 of int8, x is
    clipped to their range first. More than 256 levels do not fit, and stay as they are.
    """
    x, gradient_term = node.inputs
    if not _is_straight_through_term(gradient_term):
        return None
    numbers = []
    for op in _ROUNDING_CHAIN:
        if x.op != op or not all(other.is_constant and other.array.size == 1 for other in x.node.inputs[1:]):
            return None
        x, *others = x.node.inputs
        numbers += [other.array.item() for other in others]
    scale, zero, high, low, *_ = numbers
    if high - low > 255:
        return None
    if high - low < 255:
        x = trace(lambda x: tf.minimum(tf.maximum(x, (low - zero) * scale), (high - zero) * scale), x)
    return make_op("FakeQuant", [x], x.shape, params=QuantParams(scale, int(zero - low) - 128))


@DROP_DYNAMIC_FAKE_QUANT.on("Dense")
def drop_rounding_of_input(node: OpNode) -> Replacement:
    """Remove a fake quantization with a computed scale from the input of a dense layer.

    PyTorch's `quantize_dynamic` rounds a dense layer's input to that input's own range. The kernel of a dynamic file
    does the same, so the input would be rounded twice. The unrounded x is found in the term for the gradient:

        Dense(levels * scale + (y - y)), y = SelectV2(is_unclipped, x, 0)  ->  Dense(x)
    """
    x = node.inputs[0]
    if x.op != "AddV2":
        return None
    rounded, gradient_term = x.node.inputs
    if not _is_straight_through_term(gradient_term):
        return None
    selected = gradient_term.node.inputs[0]
    if rounded.op != "Mul" or rounded.node.inputs[1].is_constant or selected.op != "SelectV2":
        return None
    return node.output_with([selected.node.inputs[1], *node.inputs[1:]])


@FAKE_QUANT_AS_COPY.on("FakeQuant")
def select_copy(node: OpNode) -> Replacement:
    """Replace `FakeQuant(x)` by a RESHAPE of x to its own shape, with the parameters in its `trained_params`."""
    x = node.inputs[0]
    shape = constant(x.shape, "int32") if x.is_static else builtin_shape_of(x, node.layer)
    copy = builtin_like(node, "RESHAPE", [x, shape])
    copy.attrs["trained_params"] = node.attrs["params"]
    return copy.output


def trained_params(graph: InferenceGraph) -> dict[OpValue, QuantParams]:
    """Return the parameters that training has set, for each value of a graph of builtins that they apply to.

    They start at the copies that `select_copy` has made. They then spread backward through operators that only move,
    join or clip numbers, and forward through operators that only move them. In `RESHAPE(RELU(CONV_2D(x)))`, for
    example, the convolution thus computes its result with the trained parameters at once.
    """
    params: dict[OpValue, QuantParams] = {}
    nodes = graph.nodes()
    graph.count_uses()
    for node in reversed(nodes):
        if "trained_params" in node.attrs:
            params[node.output] = node.attrs["trained_params"]
        keeps_numbers = kernel_kind(node) in (KernelKind.MOVES, KernelKind.JOINS) or node.op in ("RELU", "RELU6")
        if keeps_numbers and node.output in params:
            for x in data_inputs(node):
                if not x.is_constant and x.uses <= 2:  # a copy of a dynamic shape reads x twice
                    params.setdefault(x, params[node.output])
    for node in nodes:
        sources = data_inputs(node) if kernel_kind(node) is KernelKind.MOVES else []
        if sources and sources[0] in params:
            for y in node.outputs:
                params.setdefault(y, params[sources[0]])
    return params

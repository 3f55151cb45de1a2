"""Builds the inference graph out of TensorFlow operators, in the forms that its CPU runtime fuses."""

import math
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import tensorflow as tf

from transplant.export.ir.graph import LINEAR, InferenceGraph, OpNode, OpValue, constant, memory_of
from transplant.export.ir.tracing import call_op
from transplant.layers.control import repeat_while, shielded
from transplant.layers.kernels.elementwise import gelu_tanh, require
from transplant.layers.kernels.table import dims


def replay(graph: InferenceGraph, inputs: Sequence[tf.Tensor], read: Callable[[OpValue], tf.Tensor]) -> list[tf.Tensor]:
    """The graph's outputs for these input tensors. `read` makes the tensor of a constant."""
    tensors = dict(zip(graph.inputs, inputs, strict=True))
    weights: dict[Hashable, tf.Tensor] = {}

    def tensor(value: OpValue) -> tf.Tensor:
        if value not in tensors:
            key = memory_of(value.array), value.shape
            tensors[value] = weights[key] = weights[key] if key in weights else read(value)
        return tensors[value]

    tables = {
        memory_of(x.array) for node in graph.nodes() if node.op == "GatherV2" and (x := node.inputs[0]).is_constant
    }
    for node in graph.nodes():
        outputs = node.outputs
        with tf.name_scope(re.sub(r"[^A-Za-z0-9_.]", "_", node.layer).lstrip("_") or "layer"):
            if node.op == "Dense" and (kernel := node.inputs[1]).is_constant and memory_of(kernel.array.T) in tables:
                node = node.copy([node.inputs[0], constant(kernel.array.T), node.inputs[2]], transpose_b=True)
            results = _build(node, [tensor(value) for value in node.inputs], read)
        for value, result in zip(outputs, results, strict=True):
            result.set_shape(value.shape)
            tensors[value] = result
    return [tensor(value) for value in graph.outputs]


def _build(node: OpNode, inputs: list[tf.Tensor], read: Callable[[OpValue], tf.Tensor]) -> list[tf.Tensor]:
    if node.op == "If":
        then, otherwise = (lambda body=body: replay(body, shielded(inputs[1:]), read) for body in node.bodies)
        return list(tf.nest.flatten(tf.cond(inputs[0], then, otherwise)))
    if node.op == "While":
        return _loop(node.bodies[0], node.bodies[1], inputs, read)
    if node.op in LINEAR:
        return [_linear(node, *inputs)]
    if node.op in EXPANSIONS:
        return [EXPANSIONS[node.op](*inputs, **node.attrs)]
    results = call_op(node.op, inputs, node.attrs)
    return call_op(node.attrs["activation"], results, {}) if "activation" in node.attrs else results


def _loop(
    test: InferenceGraph, step: InferenceGraph, inputs: list[tf.Tensor], read: Callable[[OpValue], tf.Tensor]
) -> list[tf.Tensor]:
    step.count_uses()
    tested = {*test.outputs, *(x for node in test.nodes() for x in node.inputs)}
    rows = {
        place: y.node.inputs[1]
        for place, (x, y) in enumerate(zip(step.inputs, step.outputs, strict=True))
        if y.op == "ConcatV2" and len(y.node.inputs) == 3 and y.node.inputs[0] is x and y.node.inputs[2].array == 0
        and x.uses == y.uses == 1 and test.inputs[place] not in tested
    }  # fmt: skip
    lean = InferenceGraph(step.inputs, [rows.get(place, y) for place, y in enumerate(step.outputs)])
    shapes = [x.shape for x in step.inputs]
    return repeat_while(
        lambda xs: replay(test, xs, read)[0], lambda xs: replay(lean, shielded(xs), read), inputs, shapes, rows
    )


def _linear(node: OpNode, x: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor, *shape: tf.Tensor) -> tf.Tensor:
    attrs = dict(node.attrs)
    activation = attrs.pop("activation", None)
    # Only a product of two matrices is fused with its bias and activation.
    leading = dims(x)[:-1] if node.op == "Dense" and x.shape.rank != 2 else None
    if leading is not None:
        x = tf.reshape(x, [-1, kernel.shape[attrs.get("transpose_b", 0)]])
    y = PRODUCTS[node.op](x, kernel, *shape, **attrs)
    if y.op.type == "Conv2D" and y.op.inputs[1].shape[2] != x.shape[3]:
        y += bias[None, None, None]  # TensorFlow would fuse a BiasAdd into a kernel that has no groups
    elif activation or node.inputs[2].array.any():
        y = tf.nn.bias_add(y, bias)
    if activation:
        y = call_op(activation, [y], {})[0]
    if leading is not None:
        free = [axis for axis, size in enumerate(leading) if not isinstance(size, int)]
        y = tf.reshape(y, [*(-1 if free == [axis] else size for axis, size in enumerate(leading)), y.shape[1]])
    return y


def _convolve(
    x: tf.Tensor, kernel: tf.Tensor, strides: Sequence[int], dilations: Sequence[int], padding: str
) -> tf.Tensor:
    op = tf.raw_ops.Conv2D if len(strides) == 2 else tf.raw_ops.Conv3D
    return op(input=x, filter=kernel, strides=[1, *strides, 1], dilations=[1, *dilations, 1], padding=padding)


def _depthwise(
    x: tf.Tensor, kernel: tf.Tensor, strides: Sequence[int], dilations: Sequence[int], padding: str
) -> tf.Tensor:
    if max(dilations) == 1 and strides[0] == strides[1]:
        return tf.nn.depthwise_conv2d(x, kernel, [1, *strides, 1], padding)
    # The depthwise kernel has neither dilation nor unequal strides; the grouped one has both.
    if x.shape[1] == 1 and kernel.shape[0] == 1 and max(dilations) == 1:
        return tf.nn.depthwise_conv2d(x, kernel, [1, strides[1], strides[1], 1], padding)
    if max(strides) == 1 or padding == "VALID":
        return tf.nn.depthwise_conv2d(x, kernel, [1] * 4, padding, dilations=dilations)[:, :: strides[0], :: strides[1]]
    return _convolve(x, tf.reshape(kernel, [*kernel.shape[:2], 1, -1]), strides, dilations, padding)


def _convolve_transposed(
    x: tf.Tensor, kernel: tf.Tensor, shape: tf.Tensor, strides: Sequence[int], dilations: Sequence[int], padding: str
) -> tf.Tensor:
    op = tf.raw_ops.Conv2DBackpropInput if len(strides) == 2 else tf.raw_ops.Conv3DBackpropInputV2
    window = {"strides": [1, *strides, 1], "dilations": [1, *dilations, 1], "padding": padding}
    return op(input_sizes=shape, filter=kernel, out_backprop=x, **window)


def normalize(x: tf.Tensor, axes: Sequence[int], epsilon: float) -> tf.Tensor:
    centred = x - tf.reduce_mean(x, axes, keepdims=True)
    return centred * tf.math.rsqrt(tf.reduce_mean(tf.square(centred), axes, keepdims=True) + epsilon)


def _gelu(x: tf.Tensor, approximate: bool) -> tf.Tensor:
    return gelu_tanh(x) if approximate else x * (tf.math.erf(x * math.sqrt(0.5)) * 0.5 + 0.5)


PRODUCTS: dict[str, Callable[..., Any]] = {
    "Conv": _convolve,
    "Depthwise": _depthwise,
    "ConvTranspose": _convolve_transposed,
    "Dense": tf.matmul,
}
EXPANSIONS: dict[str, Callable[..., Any]] = {
    "Normalize": normalize,
    "Gelu": _gelu,
    "Require": require,
    "DynamicUpdateSlice": lambda stack, item, start: tf.tensor_scatter_nd_update(stack, [start[:1]], item),
    "HardSwish": lambda x: x * tf.nn.relu6(x + 3) * (1 / 6),
    "Prelu": lambda x, slope: tf.nn.relu(x) + tf.minimum(x, 0.0) * slope,
}

"""Reads a Keras model into the inference graph, one layer at a time."""

import functools
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

from transplant._support.keras_private import functional_of, inner_layers, is_masked, run_layers
from transplant._support.tensorflow_private import inner_operators
from transplant._support.trees import as_list
from transplant.export.ir import bodies, unpooling
from transplant.export.ir.graph import InferenceGraph, OpValue, constant
from transplant.export.ir.tracing import fused, stored, tensor_of, trace, tracer, value_of
from transplant.export.options import Options
from transplant.layers import Formula, If, MaxPool, MaxUnpool, While
from transplant.layers.kernels.accumulation import in_double
from transplant.layers.kernels.reduction import softmax
from transplant.layers.kernels.spatial import reshaped
from transplant.layers.kernels.table import dims

DROPPED_ASSERTIONS = "a layer's run-time assertions (tf.Assert) are left out: this file accepts inputs that they refuse"


def read_model(model: keras.Model, options: Options) -> InferenceGraph:
    def at_the_edge(dtype: str) -> str:
        return "int32" if options.int32 and dtype == "int64" else dtype

    def call(inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        results = _call(model, [tf.cast(x, port.dtype) for x, port in zip(inputs, model.inputs, strict=True)])
        outputs = [tf.cast(y, at_the_edge(y.dtype.name)) for y in keras.tree.flatten(results)]
        own = len(outputs) - len(kept)  # a variable cannot change its shape, so the run fails where it would
        return [
            *outputs[:own],
            *(tf.reshape(y, tf.constant(shape, "int32")) for y, shape in zip(outputs[own:], kept, strict=True)),
        ]

    kept = [start.shape for start in options.state or ()]
    shapes = [*(options.static_shapes or [x.shape for x in model.inputs])[: len(model.inputs) - len(kept)], *kept]
    inputs = [OpValue(at_the_edge(x.dtype), tuple(shape)) for x, shape in zip(model.inputs, shapes, strict=True)]
    outputs = list(tf.nest.flatten(trace(call, inputs)))
    return InferenceGraph(inputs, outputs, [DROPPED_ASSERTIONS] if _has_assertions() else [])


def _has_assertions() -> bool:
    """The graph loses those that no result waits for. No built-in mapping has one; a user's own layer may."""
    outer = {op.type for op in tracer().get_operations() if op not in tracer().kept_assertions}
    return "Assert" in outer | inner_operators(tracer())


def _call(layer: keras.Layer, *args: tf.Tensor, **kwargs: object) -> tf.Tensor:
    if isinstance(layer, keras.Model) and isinstance(functional_of(layer), keras.Function):
        return run_layers(layer, args[0], lambda inner: functools.partial(_call, inner))
    tracer().layer = layer.name
    lean = LEAN_FORMS.get(type(layer))
    is_plain = not is_masked(args[0]) and all(given is None or given is False for given in keras.tree.flatten(kwargs))
    is_known = lean and layer.weights and tf.is_tensor(args[0]) and value_of(args[0]).is_constant  # so it is folded
    if lean and is_plain and not is_known and (result := lean(layer, *args)):
        return tf.nest.map_structure(tensor_of, result if isinstance(result, OpValue) or result[1:] else result[0])
    starts = [x for x in keras.tree.flatten(kwargs.get("initial_state")) if x is not None]
    if starts and starts[0].shape[0] is not None and args[0].shape[0] is None:  # a state inside the file is fixed
        args = (reshaped(args[0], [starts[0].shape[0], *dims(args[0])[1:]]), *args[1:])
    # On a machine with a GPU, recurrent layers would choose a kernel that runs nowhere else.
    recurrent = [x for x in inner_layers(layer) if hasattr(x, "use_cudnn")]
    choices = [x.use_cudnn for x in recurrent]
    try:
        for x in recurrent:
            x.use_cudnn = False
        outputs = layer(*args, **kwargs)
    finally:
        for x, choice in zip(recurrent, choices, strict=True):
            x.use_cudnn = choice
    return keras.tree.map_structure(_folded, outputs)


def _read_body(model: keras.Model, inputs: list[OpValue]) -> list[OpValue]:
    return list(tf.nest.flatten(trace(functools.partial(_call, model), inputs)))


def _folded(tensor: tf.Tensor) -> tf.Tensor:
    """The tensor after constant folding, so that the next layer sees all that is known of it."""
    if not tf.is_tensor(tensor):
        return tensor
    value = value_of(tensor)
    return tensor if is_masked(tensor) else tensor_of(value)


def _weight(weight: keras.Variable | tf.Tensor) -> OpValue:
    """Without tracing its read. A kernel with a low-rank adapter is a tensor."""
    return stored(weight.handle) if isinstance(weight, keras.Variable) else value_of(weight)


def _convolution(layer: keras.Layer, x: tf.Tensor) -> OpValue | None:
    """Keras wraps a dilated convolution in SpaceToBatch, and compiles a grouped one with XLA."""
    if layer.data_format != "channels_last" or layer.padding == "causal":
        return None
    kernel, strides, dilations = _weight(layer.kernel).array, tuple(layer.strides), tuple(layer.dilation_rate)
    shape = tuple(layer.compute_output_shape(tuple(x.shape)))
    bias = _weight(layer.bias) if layer.use_bias else constant(np.zeros(shape[-1], kernel.dtype))
    if layer.rank == 1:
        x, kernel, strides, dilations = tf.expand_dims(x, 1), kernel[None], (1, *strides), (1, *dilations)
        shape = (shape[0], 1, *shape[1:])
    op = "Depthwise" if hasattr(layer, "depth_multiplier") else "Conv"
    attrs = {"strides": strides, "dilations": dilations, "padding": layer.padding.upper()}
    y = fused(op, [value_of(x), constant(kernel), bias], shape, **attrs)
    return trace(lambda y: layer.activation(tf.squeeze(y, [1]) if layer.rank == 1 else y), y)


def _dense(layer: keras.Layer, x: tf.Tensor) -> OpValue | None:
    """Keras flattens the leading axes first, which takes shape arithmetic."""
    if layer.quantization_mode or x.dtype != tf.float32:
        return None
    bias = _weight(layer.bias) if layer.use_bias else constant(np.zeros(layer.units, "float32"))
    y = fused("Dense", [value_of(x), _weight(layer.kernel), bias], (*x.shape[:-1], layer.units))
    return trace(layer.activation, y)


def _batch_norm(layer: keras.Layer, x: tf.Tensor) -> OpValue:
    def read(weight: tf.Tensor) -> np.ndarray:
        return np.asarray(_weight(weight).array.astype("float64").reshape(-1, *[1] * (x.shape.rank - 1 - axis)))

    axis = layer.axis % x.shape.rank
    scale = (read(layer.gamma) if layer.scale else 1) / np.sqrt(read(layer.moving_variance) + layer.epsilon)
    shift = (read(layer.beta) if layer.center else 0) - read(layer.moving_mean) * scale
    return trace(lambda x, a, b: x * a + b, x, constant(scale, x.dtype.name), constant(shift, x.dtype.name))


def _layer_norm(layer: keras.Layer, x: tf.Tensor) -> OpValue | None:
    if layer.rms_scaling:
        return None
    axes = sorted(axis % x.shape.rank for axis in layer.axis)
    shape = [size if axis in axes else 1 for axis, size in enumerate(x.shape)][axes[0] :]
    y = fused("Normalize", [value_of(x)], tuple(x.shape), axes=axes, epsilon=layer.epsilon)
    for weight, combine in ((layer.gamma, tf.multiply), (layer.beta, tf.add)):
        if weight is not None:
            y = trace(combine, y, constant(_weight(weight).array.reshape(shape)))
    return y


def _prelu(layer: keras.Layer, x: tf.Tensor) -> OpValue:
    slopes = _weight(layer.alpha)
    if x.dtype == tf.float32 and np.ptp(slopes.array) == 0:  # TensorFlow fuses this one into a convolution
        return trace(tf.nn.leaky_relu, x, float(slopes.array.flat[0]))
    return fused("Prelu", [value_of(x), slopes], tuple(x.shape))


def _upsampling(layer: keras.Layer, x: tf.Tensor) -> OpValue | None:
    """Keras repeats the rows and then the columns, in six operators."""
    form = (layer.interpolation, tuple(layer.size), layer.data_format, x.dtype)
    if form != ("nearest", (2, 2), "channels_last", tf.float32) or not x.shape[1:].is_fully_defined():
        return None
    return value_of(tf.raw_ops.ResizeNearestNeighbor(images=x, size=[2 * size for size in x.shape[1:3]]))


def _softmax(layer: keras.Layer, x: tf.Tensor, mask: tf.Tensor | None = None) -> OpValue | None:
    """Along another axis than the last, TensorFlow's would transpose."""
    axis, *others = as_list(layer.axis)
    return None if others or mask is not None or axis is None else value_of(softmax(x, axis % x.shape.rank))


def _global_average(layer: keras.Layer, x: tf.Tensor) -> OpValue | None:
    """A layer that averages float32 in float64 does so only for accuracy, which the passes keep in their own way."""
    if x.dtype != tf.float32 or layer.compute_dtype != "float64" or layer.data_format != "channels_last":
        return None
    return value_of(in_double(tf.reduce_mean(x, list(range(1, x.shape.rank - 1)), layer.keepdims)))


LEAN_FORMS: dict[type, Callable[..., OpValue | list[OpValue] | None]] = {
    If: functools.partial(bodies.branch, _read_body),
    While: functools.partial(bodies.loop, _read_body),
    MaxPool: unpooling.noting_windows,
    MaxUnpool: unpooling.by_gathers,
    Formula: unpooling.by_gathers,
    keras.layers.Conv1D: _convolution,
    keras.layers.Conv2D: _convolution,
    keras.layers.Conv3D: _convolution,
    keras.layers.DepthwiseConv1D: _convolution,
    keras.layers.DepthwiseConv2D: _convolution,
    keras.layers.Dense: _dense,
    keras.layers.BatchNormalization: _batch_norm,
    keras.layers.LayerNormalization: _layer_norm,
    keras.layers.GlobalAveragePooling1D: _global_average,
    keras.layers.GlobalAveragePooling2D: _global_average,
    keras.layers.GlobalAveragePooling3D: _global_average,
    keras.layers.PReLU: _prelu,
    keras.layers.Softmax: _softmax,
    keras.layers.UpSampling2D: _upsampling,
}

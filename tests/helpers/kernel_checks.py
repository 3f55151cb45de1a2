"""Runs a TensorFlow function of channels-last tensors in each way that it ships, and compares it with PyTorch."""

import numpy as np
import tensorflow as tf
import torch
from ai_edge_litert.interpreter import Interpreter
from hypothesis import settings

# Each example traces a graph, so these tests draw half as many as the profile asks for.
fewer_examples = settings(max_examples=settings().max_examples // 2)


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def channels_last(tensor):
    return tensor.detach().movedim(1, -1).contiguous().numpy()


def listed(outputs):
    return list(outputs) if isinstance(outputs, list | tuple) else [outputs]


def assert_same(got, expected, tolerance=1e-5):
    for ours, theirs in zip(listed(got), listed(expected), strict=True):
        ours = np.asarray(ours)
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if theirs.dtype.kind == "f":
            scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * scale)
        else:
            np.testing.assert_array_equal(ours, theirs)


def traced(function, arrays, dynamic):
    """With `dynamic`, only the last axis of each input is known."""
    shapes = [[None] * (array.ndim - 1) + [array.shape[-1]] if dynamic else array.shape for array in arrays]
    specs = [
        tf.TensorSpec(shape, array.dtype, f"x{i}") for i, (shape, array) in enumerate(zip(shapes, arrays, strict=True))
    ]
    return tf.function(lambda *inputs: listed(function(*inputs)), autograph=False).get_concrete_function(*specs)


def check(function, arrays, expected, tolerance=1e-5):
    """Eagerly and with dynamic lengths."""
    assert_same(function(*map(tf.constant, arrays)), expected, tolerance)
    assert_same(traced(function, arrays, dynamic=True)(*map(tf.constant, arrays)), expected, tolerance)


def check_against(function, reference, x, tolerance=1e-5):
    """`check` for one image, with the gradient of the first output. `reference` and `x` are PyTorch's."""
    x = x.clone().requires_grad_()
    expected = listed(reference(x))
    check(function, [channels_last(x)], [channels_last(output) for output in expected], tolerance)
    weights = noise(*expected[0].shape, seed=1).to(x.dtype)
    expected[0].backward(weights)
    assert_same(gradients(function, [channels_last(x)], channels_last(weights)), channels_last(x.grad), tolerance)


def gradients(function, arrays, weights):
    inputs = [tf.constant(array) for array in arrays]
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        output = listed(function(*inputs))[0]
    found = tape.gradient(output, inputs, tf.constant(weights), unconnected_gradients="zero")
    return [tf.convert_to_tensor(gradient) for gradient in found]


def lite_interpreter(concrete):
    """The converter allows builtin operators only, unless told otherwise."""
    return Interpreter(model_content=tf.lite.TFLiteConverter.from_concrete_functions([concrete], tf.Module()).convert())


def run_lite(interpreter, arrays):
    outputs = interpreter.get_signature_runner()(**{f"x{i}": array for i, array in enumerate(arrays)})
    return [outputs[f"output_{i}"] for i in range(len(outputs))]

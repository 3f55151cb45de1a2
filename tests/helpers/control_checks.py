"""Compares a conversion with PyTorch on inputs that take other paths than the example."""

import keras
import numpy as np
from ai_edge_litert.interpreter import Interpreter

import transplant
from helpers.conversion_checks import assert_same, from_own_spec, keras_outputs, torch_outputs


def lite_outputs(result, path, inputs):
    """Runs a saved .tflite on PyTorch's inputs, and returns its outputs in PyTorch's axes."""
    arrays = [np.array(x.numpy().transpose(axes), order="C") for x, axes in zip(inputs, result.input_axes, strict=True)]
    names = [x.name for x in result.model.inputs]
    outputs = Interpreter(str(path)).get_signature_runner()(**dict(zip(names, arrays, strict=True)))
    pairs = zip(result.model.output_names, result.output_axes, strict=True)
    return [outputs[name].transpose(np.argsort(axes)) for name, axes in pairs]


def follows(folder, model, *calls, shapes=None, **options):
    """Converts the model on the first call's inputs, and checks that the result follows PyTorch on every call.

    The Keras model, its .tflite, and the model that is rebuilt from its own spec must all match. A call is one tensor
    or a tuple of tensors. Returns the conversion's result.
    """
    calls = [call if isinstance(call, tuple) else (call,) for call in calls]
    result = transplant.convert(model.eval(), calls[0], shapes, **options)
    assert "first axis is fixed" not in str(result.report)
    result.save(folder / "model.tflite")
    again = from_own_spec(result, model, folder)
    for call in calls:
        expected = torch_outputs(model, call)
        assert_same(keras_outputs(result, call), expected)
        assert_same(keras_outputs(again, call), expected)
        assert_same(lite_outputs(result, folder / "model.tflite", call), expected)
    return result


def count_of(kind, model: keras.Model):
    """Counts the layers of one class in a model, also inside the bodies of its `If` and `While` layers."""
    return sum(
        isinstance(layer, kind) + sum(count_of(kind, body) for body in getattr(layer, "bodies", {}).values())
        for layer in model.layers
    )

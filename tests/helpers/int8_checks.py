"""Reads and runs the model.tflite in the current folder."""

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from transplant.export.lite.serialize.summary import operators


def lite_outputs(result, inputs, resolver=OpResolverType.AUTO):
    """Run the file on PyTorch's inputs, and return its outputs in PyTorch's order of axes."""
    runner = Interpreter("model.tflite", experimental_op_resolver_type=resolver).get_signature_runner()
    given = zip(result.model.inputs, inputs, result.input_axes, strict=True)
    outputs = runner(**{port.name: x.permute(axes).contiguous().numpy() for port, x, axes in given})
    pairs = zip(result.model.output_names, result.output_axes, strict=True)
    return [outputs[name].transpose(np.argsort(axes)) for name, axes in pairs]


def rms(expected, got):
    """Return the rms error, relative to the rms of what is expected."""
    return np.sqrt(np.mean((got - expected) ** 2) / np.mean(expected**2))


def kernels(dtype):
    """Return the names of the file's operators whose first output has this `schema.TensorType`."""
    with open("model.tflite", "rb") as file:
        return {name for name, op, graph in operators(file.read()) if graph.Tensors(op.Outputs(0)).Type() == dtype}

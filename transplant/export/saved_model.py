"""A SavedModel folder with one signature, `serving_default`."""

from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from transplant.export.graph import Value
from transplant.export.lean import lean_graph
from transplant.export.options import Options
from transplant.export.replay import replay
from transplant.export.runner import Runner, require_names

SIGNATURE = "serving_default"
LARGEST_INLINE = 4096  # elements; larger constants become variables, which lie outside the 2 GB protocol buffer


def write(model: Any, path: Path, options: Options) -> list[str]:
    with lean_graph(model, options.static_shapes) as graph:
        pass
    variables: dict[Value, Any] = {}

    def read(value: Value) -> Any:
        if value.array.size <= LARGEST_INLINE:
            return tf.constant(value.array)
        if value not in variables:
            with tf.init_scope():
                variables[value] = tf.Variable(value.array, trainable=False, name="weight")
        return tf.convert_to_tensor(variables[value])

    def serve(*inputs: Any) -> dict[str, Any]:
        return dict(zip(model.output_names, replay(graph, inputs, read), strict=True))

    specs = [tf.TensorSpec(v.shape, v.dtype, x.name) for v, x in zip(graph.inputs, model.inputs, strict=True)]
    module = tf.Module()
    signature = tf.function(serve, autograph=False).get_concrete_function(*specs)
    module.weights = list(variables.values())
    tf.saved_model.save(
        module, str(path), {SIGNATURE: signature}, tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    )
    return [f"signature {SIGNATURE}: {', '.join(x.name for x in model.inputs)} -> {', '.join(model.output_names)}"]


def load(path: Path, input_names: list[str], output_names: list[str]) -> Runner:
    module = tf.saved_model.load(str(path))
    specs = module.signatures[SIGNATURE].structured_input_signature[1]
    require_names("input", input_names, list(specs))
    require_names("output", output_names, list(module.signatures[SIGNATURE].structured_outputs))

    def run(arrays: list[np.ndarray]) -> list[Any]:
        outputs = module.signatures[SIGNATURE](**dict(zip(input_names, map(tf.constant, arrays), strict=True)))
        return [outputs[name] for name in output_names]

    return Runner(run, [tuple(specs[name].shape) for name in input_names])

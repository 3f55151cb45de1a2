"""Writes a Keras model in a format, loads the file and compares it with the model."""

import keras
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from transplant import export
from transplant.export import pipelines
from transplant.export.lite.serialize.summary import operators

GRAPH_FILES = ["model.tflite", "model.pb", "saved"]


class Function(keras.layers.Layer):
    """Any TensorFlow function as a layer."""

    def __init__(self, function, **kwargs):
        super().__init__(**kwargs)
        self.function = function

    def call(self, inputs):
        return self.function(*keras.tree.flatten(inputs))


def randomized(model):
    """Randomize each weight whose numbers are all equal. Fresh norms and biases are neutral, and hide a wrong fold."""
    rng = np.random.default_rng(0)
    for weight in model.weights:
        if "float" in weight.dtype and np.ptp(weight.numpy()) == 0:
            positive = weight.name in ("moving_variance", "gamma")
            weight.assign(rng.uniform(0.5, 1.5, weight.shape) if positive else rng.normal(0, 0.3, weight.shape))
    return model


def chain(shape, *layers, dtype="float32"):
    """Return a model that applies these layers in turn to one input, named "x", with randomized weights."""
    x = y = keras.Input(batch_shape=shape, dtype=dtype, name="x")
    for layer in layers:
        y = layer(y)
    return randomized(keras.Model(x, y))


def of_functions(functions, *inputs):
    """Return a model with one output for each named function. Each takes all inputs, which are (shape, dtype)."""
    xs = [keras.Input(batch_shape=shape, dtype=dtype, name=f"x{i}") for i, (shape, dtype) in enumerate(inputs)]
    return keras.Model(xs if len(xs) > 1 else xs[0], [Function(f, name=name)(xs) for name, f in functions.items()])


def draw(model, free):
    """Return random inputs for the model. A dynamic axis gets the length `free` plus its own index."""
    rng = np.random.default_rng(free)
    arrays = []
    for x in model.inputs:
        shape = [free + axis if size is None else size for axis, size in enumerate(x.shape)]
        noise = rng.normal(size=shape)
        arrays.append({"float32": noise, "bool": noise > 0}.get(x.dtype, np.abs(noise * 3) % 7).astype(x.dtype))
    return arrays


def written(model, path, **options):
    """Write the model and load the file. Return its runner, and the report's lines about it."""
    lines = export.write(model, path, export.Options(**options))
    return export.load(path, [x.name for x in model.inputs], model.output_names), lines


def assert_agrees(model, runner, arrays, tolerance=2e-5):
    """Assert that the runner gives the model's outputs. The tolerance is relative to each output's largest number."""
    wanted = [np.asarray(y) for y in keras.tree.flatten(model(arrays if len(arrays) > 1 else arrays[0]))]
    for name, want, got in zip(model.output_names, wanted, runner(arrays), strict=True):
        assert (name, got.dtype, got.shape) == (name, want.dtype, want.shape)
        if want.dtype.kind == "f":
            scale = np.abs(want[np.isfinite(want)]).max(initial=0)
            np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * scale, err_msg=name)
        else:
            np.testing.assert_array_equal(got, want, err_msg=name)


def check(model, path, sizes=(5, 8), **options):
    """Write the model, compare the file with it at each size of the dynamic axes, and return the report's lines."""
    runner, lines = written(model, path, **options)
    for free in sizes:
        assert_agrees(model, runner, draw(model, free))
    return lines


def optimized_nodes(model, op):
    """Return the nodes of one operator that are left after the passes which all formats share."""
    graph = pipelines.inference_graph(model, export.Options(), pipelines.COMMON_OPTIMIZATIONS)
    return [node for node in graph.nodes() if node.op == op]


def lite_operators(path):
    """Return the names of a .tflite file's operators, in order."""
    return [name for name, _, _ in operators(path.read_bytes())]


def declared_versions(content):
    """Return the highest version of each builtin in a file."""
    model, versions = schema.Model.GetRootAs(content), {}
    for name, operator, _ in operators(content):
        versions[name] = max(versions.get(name, 1), model.OperatorCodes(operator.OpcodeIndex()).Version())
    return versions


def execution_plan(path, arrays):
    """Return what really runs: DELEGATE for each part that XNNPACK takes, and the operators that it leaves."""
    interpreter = Interpreter(str(path))
    names = [detail["name"] for detail in interpreter.get_input_details()]
    interpreter.get_signature_runner()(**dict(zip(names, arrays, strict=True)))
    producers = {index: op for op in interpreter._get_ops_details() for index in op["outputs"]}  # delegates come last
    plan, wanted = {}, [detail["index"] for detail in interpreter.get_output_details()]
    while wanted:
        op = producers.get(wanted.pop())
        if op and op["index"] not in plan:
            plan[op["index"]] = op["op_name"]
            wanted += list(op["inputs"])
    return list(plan.values())[::-1]

"""A SavedModel folder. Where it has one signature, the loaded object can also be called like the model."""

import copy
import functools
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from transplant._support.tensorflow_private import SavedModel
from transplant.export import pipelines
from transplant.export.ir.graph import InferenceGraph, OpValue
from transplant.export.ir.replay import replay
from transplant.export.ir.weights import DistinctArrays
from transplant.export.options import RESET, Names, Signature
from transplant.export.runner import Runner, require_names

LARGEST_INLINE = 4096  # elements; larger constants become variables, which lie outside the 2 GB protocol buffer
MAX_KERNEL_BYTES = 2**29  # of convolution kernels that stay constants all the same

pipeline = pipelines.saved_model


class _Weights:
    """Each is stored once, for all signatures."""

    def __init__(self, graphs: Sequence[InferenceGraph]) -> None:
        self.distinct, self.variables = DistinctArrays(), dict[int, tf.Variable]()
        # With oneDNN on, an AVX2 CPU convolves hundreds of times more slowly where the kernel is a variable.
        kernels = [{node.inputs[1] for node in one.all_nodes() if node.op in ("Conv", "Depthwise")} for one in graphs]
        self.kernels = Counter(n for own in kernels for n in {self.distinct.add(x.array) for x in own if x.is_constant})
        if sum(array.nbytes for array in self.distinct.arrays) > MAX_KERNEL_BYTES:
            self.kernels.clear()
        self.constant = functools.cache(lambda number: tf.function(lambda: tf.constant(self.distinct.arrays[number])))

    def read(self, value: OpValue) -> tf.Tensor:
        if value.array.size <= LARGEST_INLINE or self.kernels[number := self.distinct.add(value.array)] == 1:
            return tf.constant(value.array)
        if not self.kernels[number] and number not in self.variables:
            with tf.init_scope(), tf.device("CPU"):
                self.variables[number] = tf.Variable(value.array, trainable=False, name="weight")
        # TensorFlow inlines a function, which makes a kernel that several signatures share a constant in each.
        tensor = self.constant(number)() if self.kernels[number] else self.variables[number].value()
        return tensor if tensor.shape == value.shape else tf.reshape(tensor, value.shape)


def write(path: Path, *signatures: Signature) -> list[list[str]]:
    may_pack = not signatures[1:] and 4 * signatures[0].model.count_params() <= MAX_KERNEL_BYTES
    graphs = [pipelines.inference_graph(one.model, one.options, pipeline(one.options, may_pack)) for one in signatures]
    module, weights, functions = tf.Module(), _Weights(graphs), {}
    starts, state = dict[str, np.ndarray](), dict[str, tf.Variable]()
    for signature, graph in zip(signatures, graphs, strict=True):
        inputs, outputs = signature.outer_names
        names = signature.names.inputs[len(inputs) :]
        for name, x, start in zip(names, graph.inputs[len(inputs) :], signature.options.state or (), strict=True):
            state.setdefault(name, tf.Variable(starts.setdefault(name, start.astype(x.dtype)), False, name="state"))
        specs = [
            tf.TensorSpec(x.shape, x.dtype, name) for name, x in zip(_stand_ins(inputs), graph.inputs, strict=False)
        ]
        whole = tf.function(_call(graph, weights, [state[name] for name in names]), specs, autograph=False)
        whole.get_concrete_function()
        functions[signature.key] = tf.function(_by_name(whole, outputs), specs, autograph=False)
        if not signatures[1:]:
            module.__call__ = whole

    def reset() -> dict[str, tf.Tensor]:
        with tf.control_dependencies([state[name].assign(start) for name, start in starts.items()]):
            return {"done": tf.constant(True)}  # a signature must give something

    functions |= {RESET: tf.function(reset, [], autograph=False)} if state else {}
    module.weights, module.state = list(weights.variables.values()), list(state.values())
    module.metadata = {name: tf.Variable(text, False) for name, text in signatures[0].options.metadata.items()}
    tf.saved_model.save(module, str(path), functions, tf.saved_model.SaveOptions(experimental_custom_gradients=False))
    _rename_inputs(path, {signature.key: signature.outer_names.inputs for signature in signatures})
    return [
        [f"signature {signature.key}: {' -> '.join(map(', '.join, signature.outer_names))}", *graph.notes]
        for signature, graph in zip(signatures, graphs, strict=True)
    ]


def _call(graph: InferenceGraph, weights: _Weights, state: list[tf.Variable]) -> Callable[..., object]:
    def call(*inputs: tf.Tensor) -> tf.Tensor | list[tf.Tensor]:
        results = replay(graph, [*inputs, *(variable.value() for variable in state)], weights.read)
        outputs = results[: len(results) - len(state)]
        for variable, following in zip(state, results[len(outputs) :], strict=True):
            variable.assign(following)
        return outputs if outputs[1:] else outputs[0]

    return call


def _by_name(whole: Callable[..., object], names: list[str]) -> Callable[..., dict[str, tf.Tensor]]:
    def serve(*inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        return dict(zip(names, tf.nest.flatten(whole(*inputs)), strict=True))

    return serve


def _stand_ins(names: list[str]) -> list[str]:
    """Plain names that sort as these do: a signature takes its inputs in that order."""
    return [f"input_{sorted(names).index(name):04}" for name in names]


def _rename_inputs(folder: Path, wanted: dict[str, list[str]]) -> None:
    """`tf.saved_model.save` would put them in lower case, and replace what is no letter."""

    def rename(fields: Any) -> None:
        old = {name: copy.deepcopy(field) for name, field in fields.items()}
        fields.clear()
        for name, field in old.items():
            fields[names[name]].CopyFrom(field)

    saved = SavedModel.FromString((folder / "saved_model.pb").read_bytes())
    objects = saved.meta_graphs[0].object_graph_def
    (table,) = (objects.nodes[child.node_id] for child in objects.nodes[0].children if child.local_name == "signatures")
    for child in (child for child in table.children if child.local_name in wanted):
        names = dict(zip(_stand_ins(wanted[child.local_name]), wanted[child.local_name], strict=True))
        rename(saved.meta_graphs[0].signature_def[child.local_name].inputs)
        function = objects.nodes[child.node_id].bare_concrete_function
        function.argument_keywords[:] = [names[name] for name in function.argument_keywords]
        function.ClearField("function_spec")
        arguments = objects.concrete_functions[function.concrete_function_name].canonicalized_input_signature
        rename(keywords := arguments.tuple_value.values[1].dict_value.fields)
        for name, field in keywords.items():
            field.tensor_spec_value.name = name
    (folder / "saved_model.pb").write_bytes(saved.SerializeToString())
    (folder / "fingerprint.pb").unlink(missing_ok=True)  # it was of the file before


def load(path: Path, names: Names, key: str) -> Runner:
    module = tf.saved_model.load(str(path))
    require_names("signature", [key], list(module.signatures))
    specs = module.signatures[key].structured_input_signature[1]
    require_names("input", names.inputs, list(specs))
    require_names("output", names.outputs, list(module.signatures[key].structured_outputs))

    def run(arrays: list[np.ndarray]) -> list[np.ndarray]:
        outputs = module.signatures[key](**dict(zip(names.inputs, map(tf.constant, arrays), strict=True)))
        return [outputs[name] for name in names.outputs]

    shapes, dtypes = zip(*((tuple(specs[name].shape), specs[name].dtype.name) for name in names.inputs), strict=True)
    return Runner(run, list(shapes), input_dtypes=dtypes, reset=lambda: module.signatures[RESET]())

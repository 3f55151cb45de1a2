"""Keras' private attributes, which any version may move. Nothing else reads them."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence

import keras
import numpy as np
import tensorflow as tf
from keras.src.ops.node import Node

from transplant._support.patches import patched
from transplant._support.tensorflow_private import numbers_of

_MIN_SPARED = 4096  # elements of a variable


def node_of(tensor: keras.KerasTensor) -> Node:
    """The call that made it."""
    history = tensor._keras_history
    return history.operation._inbound_nodes[history.node_index]


def run_layers(model: keras.Model, inputs: object, stand_in: Callable[[keras.Layer], object]) -> object:
    """Calls a Functional model, with what `stand_in` gives in place of each layer."""
    return functional_of(model)._run_through_graph(keras.tree.flatten(inputs), stand_in)


def inner_layers(layer: object) -> list[keras.Layer]:
    """Itself included."""
    return list(layer._flatten_layers()) if isinstance(layer, keras.Layer) else []


def is_masked(tensor: object) -> bool:
    return getattr(tensor, "_keras_mask", None) is not None


def calls_in(model: keras.Model) -> list[tuple[keras.Layer, list[keras.KerasTensor], list[keras.KerasTensor]]]:
    """Each layer with its inputs and outputs, after those that it reads. A subclassed model shows none."""
    by_depth = getattr(functional_of(model), "_nodes_by_depth", {})
    nodes = [node for depth in sorted(by_depth, reverse=True) for node in by_depth[depth] if not node.is_input]
    return [(node.operation, node.input_tensors, node.outputs) for node in nodes]


def functional_of(model: keras.Model) -> keras.Model:
    """A built `Sequential` holds one."""
    return getattr(model, "_functional", None) or model


def connect(
    layer: keras.Layer, args: Sequence[object], kwargs: dict[str, object], outputs: list[keras.KerasTensor]
) -> None:
    """Makes these tensors the results of a call, without tracing it. What reads them stays connected."""
    Node(layer, tuple(args), kwargs, outputs)


def forget_calls(layer: keras.Layer) -> None:
    """So that `layer.input` and `layer.output` are those of its next call."""
    layer._inbound_nodes.clear()


@contextlib.contextmanager
def filled_later(like: Sequence[keras.Variable] = ()) -> Iterator[None]:
    """A large variable that is made inside is initialized only if nothing has been assigned to it by the end.

    One that is assigned the very numbers of one in `like` shares their memory, until either is written.
    """
    initialize, assign = keras.Variable._initialize_with_initializer, keras.Variable._direct_assign
    waiting: dict[int, tuple[keras.Variable, Callable[..., tf.Tensor]]] = {}

    def is_spared(variable: keras.Variable) -> bool:
        is_large = variable.dtype == "float32" and math.prod(variable.shape) >= _MIN_SPARED
        return is_large and tf.executing_eagerly()

    def bits(tensor: tf.Tensor) -> np.ndarray:
        return numbers_of(tensor).view("uint32")

    def leave_empty(variable: keras.Variable, initializer: Callable[..., tf.Tensor]) -> None:
        if is_spared(variable):
            waiting[id(variable)] = variable, initializer
            variable._initialize(tf.raw_ops.Empty(shape=tuple(variable.shape), dtype=tf.float32))
        else:
            initialize(variable, initializer)

    def fill(variable: keras.Variable, value: tf.Tensor) -> None:
        if waiting.pop(id(variable), None):
            twin = twins.get(bits(value).flat[:64].tobytes())
            value = twin if twin is not None and np.array_equal(bits(twin), bits(value)) else value
        assign(variable, value)

    twins = {bits(x).flat[:64].tobytes(): x for x in (one.value.value() for one in like if is_spared(one))}
    with (
        patched(keras.Variable, "_initialize_with_initializer", leave_empty),
        patched(keras.Variable, "_direct_assign", fill),
    ):
        yield
    for variable, initializer in waiting.values():
        variable.assign(initializer(variable.shape, dtype=variable.dtype))

"""Wraps Keras' private attributes, which any release may change.

Only this module and `memory/deferred_variables.py` read them.
`tests/_support/test_keras_private.py` tests each one against the installed Keras.

The layers use this module on JAX too, so only the functions that need TensorFlow import it.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import keras
import numpy as np
from keras.src.ops.node import Node
from keras.src.ops.symbolic_arguments import SymbolicArguments

from transplant._support.patches import patched

if TYPE_CHECKING:
    import tensorflow as tf

_MIN_DEFERRED_SIZE = 4096  # `deferred_initialization` initializes variables with fewer elements at once.


def has_node(tensor: keras.KerasTensor) -> bool:
    """Return whether a layer call produced a symbolic tensor. One that only describes a shape has no such call."""
    return hasattr(tensor, "_keras_history")


def node_of(tensor: keras.KerasTensor) -> Node:
    """Return the node, Keras' record of one layer call, that produced a symbolic tensor."""
    history = tensor._keras_history
    return history.operation._inbound_nodes[history.node_index]


def run_layers(model: keras.Model, inputs: object, replacement_for: Callable[[keras.Layer], object]) -> object:
    """Run a Functional model, but call `replacement_for(layer)` in place of each layer."""
    return functional_of(model)._run_through_graph(keras.tree.flatten(inputs), replacement_for)


def inner_layers(layer: object) -> list[keras.Layer]:
    """Return a layer and all layers inside it, at any depth. Anything other than a layer gives an empty list."""
    return list(layer._flatten_layers()) if isinstance(layer, keras.Layer) else []


def is_masked(tensor: object) -> bool:
    """Return whether a tensor carries a Keras mask, as the output of `Embedding(mask_zero=True)` does."""
    return getattr(tensor, "_keras_mask", None) is not None


def calls_in(model: keras.Model) -> list[tuple[keras.Layer, list[keras.KerasTensor], list[keras.KerasTensor]]]:
    """Return the layer calls of a model in topological order, each as (layer, inputs, outputs).

    A subclassed model has no graph, and gives an empty list.
    """
    return [(node.operation, node.input_tensors, node.outputs) for node in _nodes_in_order(model)]


def _nodes_in_order(model: keras.Model) -> list[Node]:
    """Return the nodes of a model's layer calls, in the order in which Keras runs them."""
    by_depth = getattr(functional_of(model), "_nodes_by_depth", {})
    return [node for depth in sorted(by_depth, reverse=True) for node in by_depth[depth] if not node.is_input]


@contextlib.contextmanager
def activations_freed(model: keras.Model) -> Iterator[None]:
    """Inside the block, an eager call of the model frees each activation once its last reader has run.

    Keras keeps all of them in a dict until the call ends. It passes that dict to each node's `fill_in`.
    """
    last_readers = {id(tensor): node.arguments for node in _nodes_in_order(model) for tensor in node.input_tensors}
    for output in model.outputs:
        last_readers.pop(id(output), None)
    fill_in = SymbolicArguments.fill_in

    def fill_in_and_free(arguments: SymbolicArguments, computed: dict[int, object]) -> object:
        filled = fill_in(arguments, computed)
        for key in set(map(id, arguments.keras_tensors)):
            if last_readers.get(key) is arguments:
                del computed[key]
        return filled

    with patched(SymbolicArguments, "fill_in", fill_in_and_free):
        yield


def functional_of(model: keras.Model) -> keras.Model:
    """Return the Functional model inside a built `Sequential`, or any other model unchanged."""
    return getattr(model, "_functional", None) or model


def connect(
    layer: keras.Layer, args: Sequence[object], kwargs: dict[str, object], outputs: list[keras.KerasTensor]
) -> None:
    """Record that calling `layer` with these arguments produces the existing tensors `outputs`.

    The layer is not traced. Layers that already read the outputs stay connected, so this can replace a part of a
    graph.
    """
    Node(layer, tuple(args), kwargs, outputs)


def call_without_casts(layer: keras.Layer, args: Sequence[object], kwargs: dict[str, object]) -> object:
    """Call a layer on symbolic tensors, and leave it to the layer to cast them when the model runs.

    If an input has another float dtype than the layer, Keras 3.8 puts a `Cast` operation into the graph. An .h5 file
    cannot hold that. Keras 3.16 adds none.
    """
    result = layer(*args, **kwargs)
    given = {id(tensor) for tensor in keras.tree.flatten([args, kwargs])}
    if all(id(tensor) in given for tensor in layer._inbound_nodes[-1].input_tensors):
        return result
    layer._inbound_nodes.pop()
    result = keras.tree.map_structure(lambda y: keras.KerasTensor(y.shape, y.dtype), result)
    connect(layer, args, kwargs, keras.tree.flatten(result))
    return result


def forget_calls(layer: keras.Layer) -> None:
    """Erase a layer's recorded calls, so that `layer.input` and `layer.output` will be those of its next call."""
    layer._inbound_nodes.clear()


@contextlib.contextmanager
def deferred_initialization(like: Sequence[keras.Variable] = ()) -> Iterator[None]:
    """Defer the initializers of the large float32 variables that are created inside the block.

    Building or loading a model assigns nearly every variable right away, so its random initial value would be
    wasted work. A variable that has not been assigned by the end of the block is initialized then.

    Args:
        like: Existing variables. A new variable that is assigned exactly the numbers of one of these shares its
            memory, until either is written.
    """
    import tensorflow as tf

    initialize = keras.Variable._initialize_with_initializer
    assign = keras.Variable._direct_assign
    unassigned: dict[int, tuple[keras.Variable, Callable[..., tf.Tensor]]] = {}
    existing_values = [variable.value.value() for variable in like if _is_worth_deferring(variable)]
    existing_by_prefix = {_first_bytes(value): value for value in existing_values}

    def allocate_only(variable: keras.Variable, initializer: Callable[..., tf.Tensor]) -> None:
        if _is_worth_deferring(variable):
            unassigned[id(variable)] = variable, initializer
            variable._initialize(tf.raw_ops.Empty(shape=tuple(variable.shape), dtype=tf.float32))
        else:
            initialize(variable, initializer)

    def assign_shared(variable: keras.Variable, value: tf.Tensor) -> None:
        if unassigned.pop(id(variable), None):
            existing = existing_by_prefix.get(_first_bytes(value))
            if existing is not None and np.array_equal(_bits(existing), _bits(value)):
                value = existing
        assign(variable, value)

    with (
        patched(keras.Variable, "_initialize_with_initializer", allocate_only),
        patched(keras.Variable, "_direct_assign", assign_shared),
    ):
        yield
    for variable, initializer in unassigned.values():
        variable.assign(initializer(variable.shape, dtype=variable.dtype))


def _is_worth_deferring(variable: keras.Variable) -> bool:
    import tensorflow as tf

    is_large = variable.dtype == "float32" and math.prod(variable.shape) >= _MIN_DEFERRED_SIZE
    return is_large and tf.executing_eagerly()


def _bits(tensor: tf.Tensor) -> np.ndarray:
    """View float32 values as integers, so that NaN equals NaN and -0.0 differs from 0.0."""
    from transplant._support.tensorflow_private import numpy_view

    return numpy_view(tensor).view("uint32")


def _first_bytes(tensor: tf.Tensor) -> bytes:
    """Return a cheap key for finding tensors that may be equal."""
    return _bits(tensor).flat[:64].tobytes()

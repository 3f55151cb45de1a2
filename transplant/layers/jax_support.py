"""Finds the layers of a model that JAX cannot compile, because a shape in them depends on the data.

It works on either backend, and does not import JAX. A shape may depend only on *static* scalars, which are computed
from other shapes and from constants. So the search follows which scalars are static, from layer to layer.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras

from transplant._support.keras_private import calls_in, has_node, node_of, run_layers
from transplant.layers.ops import on_shapes
from transplant.layers.ops.on_shapes import AbstractTensor, PartialShape

_TRIAL_LENGTH = 60  # It stands in for unknown lengths. Most reshapes can divide it.


class JaxLimit(NamedTuple):
    """A layer that is right on JAX, but only without `jax.jit`. `reason` is a clause that follows the layer's name."""

    layer: str
    reason: str


class _Findings(NamedTuple):
    """For one call of a layer or a model: whether each output is static, and what cannot be compiled."""

    static: list[bool]
    limits: list[JaxLimit]


def jax_limits(model: keras.Model) -> list[JaxLimit]:
    """Return what keeps JAX from compiling a Functional model. Keras then runs it one operator at a time."""
    return list(dict.fromkeys(_examine_model(model, [False] * len(model.inputs)).limits))


def limits_of_call(layer: keras.Layer, inputs: Sequence[keras.KerasTensor]) -> list[JaxLimit]:
    """Return what keeps JAX from compiling a call of one of our layers, in a model that is still being built."""
    if not _examine(layer, inputs, [False] * len(inputs)).limits:
        return []
    found: dict[int, bool] = {}

    def is_static(tensor: keras.KerasTensor) -> bool:
        if id(tensor) not in found:
            node = node_of(tensor) if not tensor.shape and has_node(tensor) else None
            found[id(tensor)] = False
            if node and not node.is_input:
                static = _examine(node.operation, node.input_tensors, [is_static(x) for x in node.input_tensors]).static
                found.update(zip(map(id, node.outputs), static, strict=False))
        return found[id(tensor)]

    return _examine(layer, inputs, [is_static(x) for x in inputs]).limits


def infer_outputs(layer: keras.Layer, inputs: object, static: Sequence[bool] = ()) -> tuple[object, bool]:
    """Run a layer on abstract tensors. `static` tells which inputs are, and by default none is.

    Returns:
        The abstract outputs, and whether a shape depends on the data.
    """
    flags = iter(static)
    abstract = keras.tree.map_structure(lambda x: AbstractTensor(x.shape, x.dtype, next(flags, False)), inputs)
    with on_shapes.inferring() as inference:
        outputs = keras.tree.map_structure(on_shapes.convert_to_tensor, layer.call(abstract))
    return outputs, inference.has_data_dependent_shape


def keras_tensors(abstract: object) -> object:
    """Convert a structure of abstract tensors to Keras' symbolic ones."""
    return keras.tree.map_structure(lambda x: keras.KerasTensor(x.shape, x.dtype.name), abstract)


def _examine_model(model: keras.Model, static_inputs: Sequence[bool]) -> _Findings:
    static = {id(x) for x, is_static in zip(model.inputs, static_inputs, strict=True) if is_static}
    limits = []
    for layer, inputs, outputs in calls_in(model):
        findings = _examine(layer, inputs, [id(x) in static for x in inputs])
        static.update(id(y) for y, is_static in zip(outputs, findings.static, strict=False) if is_static)
        limits += findings.limits
    return _Findings([id(y) in static for y in model.outputs], limits)


def _examine(layer: keras.Layer, inputs: Sequence[keras.KerasTensor], static: list[bool]) -> _Findings:
    """Examine one call. Our layers are told by their attributes, because their modules import this one."""
    if hasattr(layer, "expression"):
        outputs, is_data_dependent = infer_outputs(layer, list(inputs), static)
        limits = [JaxLimit(layer.name, "computes a tensor whose shape depends on the data")]
        return _Findings(
            [y.is_static and not y.shape for y in keras.tree.flatten(outputs)], limits if is_data_dependent else []
        )
    if hasattr(layer, "otherwise"):
        return _examine_branch(layer, static)
    if hasattr(layer, "appended"):
        return _examine_loop(layer, inputs, static)
    if isinstance(layer, keras.Model) and calls_in(layer):
        return _examine_model(layer, static)
    return _Findings(static if isinstance(layer, keras.layers.Identity) else [], [])


def _examine_branch(layer: keras.Layer, static: list[bool]) -> _Findings:
    then_end = 1 + len(layer.then.inputs)
    then = _examine_model(layer.then, static[1:then_end])
    otherwise = _examine_model(layer.otherwise, static[then_end:])
    limits = then.limits + otherwise.limits
    if not static[0] and _differ(_trial_shapes(layer.then), _trial_shapes(layer.otherwise)):
        limits.append(
            JaxLimit(
                layer.name, "has branches that return different shapes, under a condition that depends on the data"
            )
        )
    return _Findings([static[0] and x and y for x, y in zip(then.static, otherwise.static, strict=True)], limits)


def _examine_loop(layer: keras.Layer, inputs: Sequence[keras.KerasTensor], static: list[bool]) -> _Findings:
    """The loop's state is the condition and then the carried tensors, just like the body's outputs."""
    state_count = len(layer.body.outputs)
    passed = [position for position in range(1, state_count) if position - 1 not in layer.appended]
    state = static[:state_count]
    while True:  # A scalar that starts out static may depend on the data after an iteration.
        body = _examine_model(layer.body, [*(state[position] for position in passed), *static[state_count:]])
        # If the count depends on the data, so does every counter.
        after = [state[0] and before and now for before, now in zip(state, body.static, strict=True)]
        if after == state:
            break
        state = after
    if not state[0]:
        after_body = _trial_shapes(layer.body)
        starts = [_trial_tensor(inputs[position]).shape for position in passed]
        if layer.appended or _differ(starts, [after_body[position] for position in passed]):
            body.limits.append(JaxLimit(layer.name, "changes a shape in a loop whose count depends on the data"))
    return _Findings(state[1:], body.limits)


def _trial_tensor(x: keras.KerasTensor) -> keras.KerasTensor:
    return keras.KerasTensor([_TRIAL_LENGTH if length is None else length for length in x.shape], x.dtype)


def _trial_shapes(body: keras.Model) -> list[PartialShape]:
    """Return the shapes of a body's results if each unknown length of its inputs were `_TRIAL_LENGTH`.

    That shows a result that grows along an axis of unknown length. If the body cannot take these inputs, its own
    shapes are returned. A difference that is missed here becomes an error when JAX traces the model.
    """

    def shape_function(layer: keras.Layer) -> Callable[..., object]:
        if hasattr(layer, "bodies"):
            return lambda *_, **__: layer.output
        if type(layer).__module__.startswith(f"{__package__}."):
            return lambda inputs, **_: keras_tensors(infer_outputs(layer, inputs)[0])
        if isinstance(layer, keras.Model):
            return lambda inputs, **_: run_layers(layer, inputs, shape_function)
        return lambda *args, **kwargs: layer.compute_output_spec(*args, **kwargs)

    try:
        outputs = run_layers(body, [_trial_tensor(x) for x in body.inputs], shape_function)
    except (ValueError, ZeroDivisionError):  # The trial length may hold none of the model's windows.
        outputs = body.outputs
    return [y.shape for y in keras.tree.flatten(outputs)]


def _differ(shapes: Sequence[PartialShape], others: Sequence[PartialShape]) -> bool:
    """Return whether two lists of shapes are known to differ."""
    lengths = (pair for shape, other in zip(shapes, others, strict=True) for pair in zip(shape, other, strict=True))
    return any(None not in pair and pair[0] != pair[1] for pair in lengths)

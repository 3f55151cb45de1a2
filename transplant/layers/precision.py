"""Applies a mixed-precision policy to a whole model, but leaves in float32 the layers that must be exact.

Half precision suits learned activations, but not positions, rotary angles and mask values. So each tensor is
classified by its origin, and the layers that compute or read such values keep float32.
"""

from enum import IntEnum

import keras

from transplant._support.keras_private import calls_in, inner_layers
from transplant.layers.control import ControlFlowLayer
from transplant.layers.formula import Formula


class _ValueOrigin(IntEnum):
    """What a tensor is computed from. A result has the highest origin among its inputs."""

    TABLE = 0  # It comes only from ids, sizes and constants, as positions, angles and masks do.
    INPUT = 1  # It also comes from a float input, such as a time step, but from no weights.
    LEARNED = 2  # It has passed through learned weights.


def apply_policy(model: keras.Model, policy: str) -> None:
    """Set the dtype policy of every float32 layer that is neither quantized nor among the `exact_layers`."""
    exact = exact_layers(model)
    for layer in inner_layers(model):
        if layer not in exact and layer.variable_dtype == "float32" and not layer.quantization_mode:
            layer.dtype_policy = policy


def exact_layers(model: keras.Model) -> set[keras.Layer]:
    """Return the layers, at any depth, that must keep their precision under a mixed-precision policy."""
    exact: set[keras.Layer] = set()
    _mark_exact_layers(
        model, [_ValueOrigin.INPUT if "float" in x.dtype else _ValueOrigin.TABLE for x in model.inputs], exact
    )
    return exact


def _mark_exact_layers(
    model: keras.Model, input_origins: list[_ValueOrigin], exact: set[keras.Layer]
) -> list[_ValueOrigin]:
    """Add a model's exact layers to `exact`, and return the origins of its outputs.

    A layer is exact if it computes a table, if it has no weights and would round a float table that it reads, or
    if it leads from a float input to a formula without passing any weights. Formulas, models, and all layers of
    branches and loops are always exact.
    """
    origins = dict(zip(map(id, model.inputs), input_origins, strict=True))
    calls = calls_in(model)
    exact.add(model)
    for layer, inputs, outputs in calls:
        incoming = [origins[id(x)] for x in inputs]
        if isinstance(layer, keras.Model) and calls_in(layer):
            origins.update(zip(map(id, outputs), _mark_exact_layers(layer, incoming, exact), strict=True))
            continue
        if isinstance(layer, ControlFlowLayer):
            exact.update(inner_layers(layer))
        origin = _origin_of_outputs(layer, incoming)
        origins.update(dict.fromkeys(map(id, outputs), origin))
        reads_float_table = any(
            source is _ValueOrigin.TABLE and "float" in x.dtype for source, x in zip(incoming, inputs, strict=True)
        )
        must_not_cast = reads_float_table or isinstance(layer, Formula | keras.layers.Identity)
        if origin is _ValueOrigin.TABLE or (must_not_cast and layer.autocast and not layer.weights):
            exact.add(layer)
    # Walk backwards from each formula, through the layers that have not yet met any weights.
    read_by_exact: set[int] = set()
    for layer, inputs, outputs in reversed(calls):
        is_from_input = origins[id(outputs[0])] is _ValueOrigin.INPUT
        if isinstance(layer, Formula) or (is_from_input and read_by_exact.intersection(map(id, outputs))):
            exact.add(layer)
            read_by_exact.update(map(id, inputs))
    return [origins[id(y)] for y in model.outputs]


def _origin_of_outputs(layer: keras.Layer, incoming: list[_ValueOrigin]) -> _ValueOrigin:
    """Return the origin of a layer's outputs, given those of its inputs."""
    if hasattr(layer, "learned"):  # This is a `Weight`, which does not read its input.
        return _ValueOrigin.LEARNED if layer.learned else _ValueOrigin.TABLE
    if isinstance(layer, Formula):
        read = layer.tree.variables_read_by_value()
        incoming = [origin for name, origin in zip(layer.arguments, incoming, strict=True) if name in read]
    return _ValueOrigin.LEARNED if layer.weights else max(incoming, default=_ValueOrigin.TABLE)

"""Finds the call that creates a layer in generated code, and which of its arguments can be left out."""

import copy
import inspect
from collections.abc import Collection
from dataclasses import dataclass

import keras

from transplant.export.python.formulas import FormulaClasses
from transplant.export.python.library import Library
from transplant.export.python.text import Code, literal
from transplant.registry.values import Arguments

_PER_AXIS = ("kernel_size", "strides", "dilation_rate", "pool_size")  # For these, one number can stand for all axes.


@dataclass(frozen=True)
class Constructor:
    """A call that creates a layer, an input or a block.

    Attributes:
        callee: The source of the class or function, such as `layers.Dense`.
        options: The source of every keyword argument, except the name.
        needed: The options that must be written, because they differ from the default.
    """

    callee: str
    options: dict[str, str]
    needed: frozenset[str]

    def keywords(self) -> list[str]:
        """Returns `key=value` for each needed option."""
        return [f"{key}={value}" for key, value in self.options.items() if key in self.needed]


def is_stock(kind: type) -> bool:
    """Returns whether the class is one of Keras's own layers."""
    return getattr(keras.layers, kind.__name__, None) is kind


class ConstructorFactory:
    """Makes the Constructor of each layer of one model.

    Args:
        library: Receives the source of each custom class and function that a constructor names.
        formulas: The classes that replace the model's Formula layers.
        exact: The layers that always state their dtype, so that a global mixed-precision policy does not affect them.
    """

    def __init__(self, library: Library, formulas: FormulaClasses, exact: Collection[keras.Layer]) -> None:
        self._library = library
        self._formulas = formulas
        self._exact = exact
        self._needed_cache: dict[tuple[type, str], set[str]] = {}  # by the layer's class and config

    def for_layer(self, layer: keras.Layer) -> Constructor:
        if id(layer) in self._formulas.constructors:
            callee, options = self._formulas.constructors[id(layer)]
            needed = set(options)
        else:
            kind = type(layer)
            config = _specific_config(layer)
            callee = f"layers.{kind.__name__}" if is_stock(kind) else self._library.copy(kind)
            key = kind, repr(config)
            if key not in self._needed_cache:
                self._needed_cache[key] = _needed_options(kind, config)
            needed = set(self._needed_cache[key])
            options = {name: self._option_source(name, value, is_stock(kind)) for name, value in config.items()}
        keeps_dtype = layer in self._exact and not isinstance(layer, keras.layers.Identity)
        if keeps_dtype or layer.dtype_policy.name != "float32":
            needed.add("dtype")
        if not layer.trainable:
            needed.add("trainable")
        common = {"dtype": literal(layer.dtype_policy.name), "trainable": literal(layer.trainable)}
        return Constructor(callee, {**options, **common}, frozenset(needed))

    def _option_source(self, name: str, value: object, is_stock: bool) -> str:
        """Returns the source of one config value. For a stock layer, `(3, 3)` is shortened to `3`."""
        if is_stock and name in _PER_AXIS and isinstance(value, list | tuple) and len(set(value)) == 1:
            return literal(value[0])
        return literal(self._objects_as_code(value))

    def _objects_as_code(self, value: object) -> object:
        """Replaces each serialized object in a config value, such as an inner layer or an initializer, by its code."""
        if isinstance(value, list):
            return [self._objects_as_code(item) for item in value]
        if not (isinstance(value, dict) and {"class_name", "config"} <= value.keys()):
            return value
        restored = keras.saving.deserialize_keras_object(value)
        if isinstance(restored, keras.layers.Layer):
            inner = self.for_layer(restored)
            arguments = ", ".join([*inner.keywords(), f"name={literal(restored.name)}"])
            return Code(f"{inner.callee}({arguments})")
        if str(value.get("module")).startswith("keras.") and isinstance(value["config"], dict):
            arguments = ", ".join(f"{key}={literal(setting)}" for key, setting in value["config"].items())
            return Code(f"{value['module']}.{value['class_name']}({arguments})")
        return Code(self._library.copy(restored) if inspect.isfunction(restored) else literal(restored))


def _specific_config(layer: keras.Layer) -> dict[str, object]:
    """Returns the layer's config without the entries that every layer has."""
    return {key: setting for key, setting in layer.get_config().items() if key not in ("name", "dtype", "trainable")}


def _needed_options(kind: type[keras.Layer], config: Arguments) -> set[str]:
    """Returns the config entries that must be passed to the class to get this config.

    The signature's defaults cannot tell, because a default may follow another argument, as a pooling's stride does. So
    trial layers are made, starting from the required arguments and adding those that come out differently. If a trial
    fails, all entries are needed.
    """
    parameters = inspect.signature(kind.__init__).parameters
    needed = {name for name in config if name in parameters and parameters[name].default is inspect.Parameter.empty}
    while True:
        try:
            arguments = {key: copy.deepcopy(config[key]) for key in needed}
            trial = _specific_config(kind.from_config({"name": "trial", **arguments}))
        except (TypeError, ValueError, KeyError):
            return set(config)
        differing = {name for name in config if _comparable(trial.get(name)) != _comparable(config[name])} - needed
        if not differing:
            return needed
        needed |= differing


def _comparable(value: object) -> object:
    """Returns a config value with lists for tuples, and without the ids that Keras gives to shared objects."""
    if isinstance(value, dict):
        return {key: _comparable(item) for key, item in value.items() if key != "shared_object_id"}
    return [_comparable(item) for item in value] if isinstance(value, list | tuple) else value

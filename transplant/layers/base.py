"""What the layers that wrap a kernel share."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf


def as_tuples(value: Any) -> Any:
    """Sequences as plain tuples, so that a config is the same before and after a trip through JSON."""
    return tuple(map(as_tuples, value)) if isinstance(value, list | tuple) else value


class KernelLayer(keras.layers.Layer):
    """A layer without weights. Its options become attributes and its config; its output shape is traced from `call`."""

    integer_inputs: tuple[int, ...] = ()

    def __init__(self, options: dict[str, Any], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._option_names = tuple(options)
        for name, value in options.items():
            setattr(self, name, as_tuples(value))
        self.built = True

    @property
    def options(self) -> dict[str, Any]:
        return {name: as_tuples(getattr(self, name)) for name in self._option_names}

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **self.options}

    def unpack(self, inputs: Any, *forms: Sequence[str]) -> list[Any]:
        """The inputs as a list, which must be as long as one of the `forms`."""
        tensors = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
        if len(tensors) not in map(len, forms):
            expected = " or ".join(f"[{', '.join(form)}]" for form in forms)
            raise ValueError(f"Call this {type(self).__name__} on {expected}. Received {len(tensors)} tensor(s).")
        return tensors

    def compute_output_spec(self, inputs: Any) -> Any:
        specs = keras.tree.map_structure(lambda tensor: tf.TensorSpec(tensor.shape, tensor.dtype), inputs)
        outputs = tf.function(self.call, autograph=False).get_concrete_function(specs).structured_outputs
        return keras.tree.map_structure(
            lambda tensor: keras.KerasTensor(tuple(tensor.shape), tensor.dtype.name), outputs
        )

    def compute_output_shape(self, input_shape: Any) -> Any:
        shapes = input_shape if isinstance(input_shape[0], list | tuple) else [input_shape]
        inputs = [
            keras.KerasTensor(shape, "int64" if position in self.integer_inputs else self.compute_dtype)
            for position, shape in enumerate(shapes)
        ]
        outputs = self.compute_output_spec(inputs)
        return [output.shape for output in outputs] if isinstance(outputs, list) else outputs.shape

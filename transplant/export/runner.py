"""A loaded file, behind one interface for all formats."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from transplant._support.backend import load_keras
from transplant._support.quiet import quiet
from transplant._support.types import Model
from transplant.errors import TransplantError, first_line
from transplant.export.options import Names

RunFunction = Callable[[list[np.ndarray]], list[np.ndarray]]


@dataclass(frozen=True)
class Runner:
    """Call it with one array an input, in the model's order; it returns one array an output."""

    run: Callable[[list[np.ndarray]], Sequence[Any]]
    input_shapes: list[tuple[int | None, ...]]
    model: Any = None  # the reloaded Keras model, where the file holds one
    close: Callable[[], None] = lambda: None
    input_dtypes: Sequence[str] = ()  # where a file has others than the Keras model
    reset: Callable[[], object] = lambda: None  # the state that a file keeps inside

    def __call__(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        shapes = [np.shape(array) for array in arrays]
        # Some runtimes resize a fixed axis without complaint, and then compute nonsense.
        if not fits(shapes, self.input_shapes):
            if not fits(merged := list(map(in_four_axes, shapes)), self.input_shapes):
                raise TransplantError(f"The saved file takes inputs of shapes {self.input_shapes}, not {shapes}.")
            arrays, shapes = list(map(np.reshape, arrays, merged)), merged
        narrow = {place: "int32" for place, dtype in enumerate(self.input_dtypes) if dtype == "int32"}
        given = [np.asarray(x, narrow.get(place), order="C") for place, x in enumerate(arrays)]
        try:
            with quiet():
                return [np.asarray(output) for output in self.run(given)]
        except TransplantError:
            raise
        except Exception as problem:
            raise TransplantError(f"The saved file fails on inputs of shapes {shapes}: {cause(problem)}") from problem


def names_of(model: Model) -> Names:
    """Outputs in a dict have its keys. One layer can give several others, which are then numbered."""
    from transplant._support.keras_private import functional_of

    graph = functional_of(model)
    keys = sorted(graph.output) if type(graph.output) is dict and len(graph.output) == len(model.outputs) else None
    names = list(map(str, keys or graph.output_names))
    numbered = [
        f"{name}_{names[:place].count(name)}" if names.count(name) > 1 else name for place, name in enumerate(names)
    ]
    return Names([x.name for x in model.inputs], numbered)


def keras_runner(
    model: Model, input_names: Sequence[str] = (), output_names: Sequence[str] = (), as_graph: bool = False
) -> Runner:
    """Without names, inputs and outputs are in the model's order."""
    keras = load_keras()
    import tensorflow as tf

    from transplant._support.keras_private import functional_of

    own_inputs, own_outputs = names_of(model)
    input_names, output_names = list(input_names or own_inputs), list(output_names or own_outputs)
    require_names("input", input_names, own_inputs)
    require_names("output", output_names, own_outputs)
    order = list(map(own_outputs.index, output_names))
    call = tf.function(model, autograph=False) if as_graph else model

    def run(arrays: list[np.ndarray]) -> list[np.ndarray]:
        inputs = [keras.ops.convert_to_tensor(arrays[input_names.index(name)]) for name in own_inputs]
        outputs = keras.tree.flatten(
            call(keras.tree.pack_sequence_as(functional_of(model).input, inputs), training=False)
        )
        return [outputs[index].numpy() for index in order]

    return Runner(run, [tuple(model.inputs[own_inputs.index(name)].shape) for name in input_names], model)


def in_four_axes(shape: Sequence[int]) -> tuple[int, ...]:
    """As a file for the GPU takes and gives such a tensor: with its first axes as one."""
    return (math.prod(shape[:-3]), *shape[-3:]) if len(shape) > 4 else tuple(shape)


def fits(shapes: Sequence[Sequence[int]], declared: Sequence[Sequence[int | None]]) -> bool:
    """Whether each shape is one that the declared shape, with None for a free axis, allows."""
    return len(shapes) == len(declared) and all(
        len(shape) == len(allowed) and all(wanted in (None, size) for size, wanted in zip(shape, allowed, strict=True))
        for shape, allowed in zip(shapes, declared, strict=True)
    )


def require_names(kind: str, wanted: Sequence[str], found: Sequence[str]) -> None:
    if missing := [name for name in wanted if name not in found]:
        raise TransplantError(f"The saved file has no {kind} named '{missing[0]}'. It has: {', '.join(found)}.")


def cause(problem: Exception) -> str:
    """One line of a library's error. TensorFlow and Keras put a preamble and a stack before the cause."""
    lines = [line.strip() for line in str(problem).replace("\x1b[1m", "").replace("\x1b[0m", "").splitlines()]
    lines = [line for line in lines if line]
    for before, line in itertools.pairwise(lines):
        if line.startswith("[[{{node") or line.startswith("Arguments received by"):
            return before[:400]
    return first_line(problem)

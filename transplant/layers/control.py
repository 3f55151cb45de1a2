"""A branch and a loop, each over models of their own."""

from collections.abc import Callable, Collection, Sequence
from typing import Self

import keras
import tensorflow as tf

from transplant.layers.base import Tensors
from transplant.layers.kernels.table import Tensor


class Control(keras.layers.Layer):
    """Its first input is one bool. `bodies` are the models that it holds, by the names of their arguments."""

    body_names: tuple[str, ...] = ()

    def __init__(self, **kwargs: object) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.supports_jit = False  # XLA needs every shape to be fixed
        self.built = True

    @property
    def bodies(self) -> dict[str, keras.Model]:
        return {name: getattr(self, name) for name in self.body_names}

    def get_config(self) -> dict[str, object]:
        bodies = {name: keras.saving.serialize_keras_object(body) for name, body in self.bodies.items()}
        return {**super().get_config(), **bodies}

    @classmethod
    def from_config(cls, config: dict[str, dict[str, object]]) -> Self:
        return cls(**{**config, **{name: keras.Model.from_config(config[name]["config"]) for name in cls.body_names}})


def shielded(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The inputs of a body, each behind an operator that does nothing and that TensorFlow's optimizer keeps.

    That optimizer turns `x + x + y` into an empty tensor where `x` comes straight from outside a branch or a loop.
    """
    return [_shaped(x, x.shape) if isinstance(x, tf.Tensor) else x for x in tensors]


def _run(body: keras.Model, tensors: Sequence[Tensor], training: bool | None) -> list[Tensor]:
    """Under any dtype policy, the results keep the dtypes that they had when the body was built."""
    given = shielded(tensors)
    results = keras.tree.flatten(body(given if len(given) > 1 else given[0], training=training))
    return [tf.cast(result, built.dtype) for result, built in zip(results, body.outputs, strict=True)]


@keras.saving.register_keras_serializable("transplant")
class If(Control):
    """Runs one of two models: `If(then, otherwise)([condition, *then_inputs, *otherwise_inputs])`.

    Args:
        then: The model for a true condition.
        otherwise: The one for a false one. Its outputs have the same dtypes and ranks.
    """

    body_names = ("then", "otherwise")

    def __init__(self, then: keras.Model, otherwise: keras.Model, **kwargs: object) -> None:
        super().__init__(**kwargs)
        self.then, self.otherwise = then, otherwise

    def call(self, inputs: Sequence[Tensor], training: bool | None = None) -> Tensors:
        cut = 1 + len(self.then.inputs)
        results = tf.cond(
            inputs[0],
            lambda: _run(self.then, inputs[1:cut], training),
            lambda: _run(self.otherwise, inputs[cut:], training),
        )
        return _one_or_list(keras.tree.flatten(results))

    def compute_output_spec(self, inputs: Sequence[Tensor], training: bool | None = None) -> Tensors:
        pairs = zip(self.then.outputs, self.otherwise.outputs, strict=True)
        return _one_or_list([keras.KerasTensor(_common(x.shape, y.shape), x.dtype) for x, y in pairs])


@keras.saving.register_keras_serializable("transplant")
class While(Control):
    """Repeats a model: `While(body)([condition, *carried, *others])` gives the last values of the carried tensors.

    Args:
        body: Takes the carried tensors and the others. Gives the next condition, and the next carried tensors.
        appended: Positions among the carried tensors that only grow along their first axis. The body does not take
            those, and gives just their new rows.
    """

    body_names = ("body",)

    def __init__(self, body: keras.Model, appended: Sequence[int] = (), **kwargs: object) -> None:
        super().__init__(**kwargs)
        self.body, self.appended = body, tuple(appended)

    def get_config(self) -> dict[str, object]:
        return {**super().get_config(), "appended": list(self.appended)}

    @property
    def carried_shapes(self) -> list[tuple[int | None, ...]]:
        taken = iter(self.body.inputs)
        return [
            (None, *rows.shape[1:]) if place in self.appended else next(taken).shape
            for place, rows in enumerate(self.body.outputs[1:])
        ]

    def call(self, inputs: Sequence[Tensor], training: bool | None = None) -> Tensors:
        count = len(self.body.outputs)

        def step(state: list[Tensor]) -> list[Tensor]:
            taken = [tensor for place, tensor in enumerate(state[1:]) if place not in self.appended]
            return _run(self.body, [*taken, *inputs[count:]], training)

        start = [tf.cast(x, built.dtype) for x, built in zip(inputs, self.body.outputs, strict=False)]
        shapes, appended = [(), *self.carried_shapes], [place + 1 for place in self.appended]
        return _one_or_list(repeat_while(lambda state: state[0], step, start, shapes, appended)[1:])

    def compute_output_spec(self, inputs: Sequence[Tensor], training: bool | None = None) -> Tensors:
        pairs = zip(self.carried_shapes, self.body.outputs[1:], strict=True)
        return _one_or_list([keras.KerasTensor(shape, built.dtype) for shape, built in pairs])


def repeat_while(
    test: Callable[[list[Tensor]], Tensor],
    step: Callable[[list[Tensor]], list[Tensor]],
    start: Sequence[Tensor],
    shapes: Sequence[Sequence[int | None] | None],
    appended: Collection[int],
) -> list[Tensor]:
    """The `appended` rows wait in a list until the end: joining them in each step would take quadratic time."""

    def advance(count: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        triples = enumerate(zip(state, step(state), shapes, strict=True))
        return count + 1, [
            old.write(count, new) if place in appended else _shaped(new, shape) for place, (old, new, shape) in triples
        ]

    first = [
        tf.TensorArray(x.dtype, 0, dynamic_size=True, infer_shape=False).write(0, x) if place in appended else x
        for place, x in enumerate(start)
    ]
    kept = [tf.TensorShape(None if place in appended else shape) for place, shape in enumerate(shapes)]
    first = [x if place in appended else _shaped(x, shapes[place]) for place, x in enumerate(first)]
    _, last = tf.while_loop(lambda _, state: test(state), advance, (1, first), (tf.TensorShape([]), kept))
    return [_shaped(x.concat(), shapes[place]) if place in appended else x for place, x in enumerate(last)]


def _shaped(x: Tensor, shape: Sequence[int | None] | None) -> Tensor:
    return x if x.dtype == tf.variant else tf.ensure_shape(x, shape)


def _common(one: Sequence[int | None], other: Sequence[int | None]) -> tuple[int | None, ...]:
    return tuple(mine if mine == theirs else None for mine, theirs in zip(one, other, strict=True))


def _one_or_list(tensors: list[Tensor]) -> Tensors:
    return tensors if len(tensors) > 1 else tensors[0]

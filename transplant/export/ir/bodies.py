"""Reads the `If` and `While` layers, so that the layers inside them keep their lean forms."""

from collections.abc import Callable, Sequence

import keras
import tensorflow as tf

from transplant.export.ir.graph import InferenceGraph, OpNode, OpValue
from transplant.export.ir.tracing import trace, tracer, unrolled, value_of

Reader = Callable[[keras.Model, list[OpValue]], list[OpValue]]


def branch(read: Reader, layer: keras.Layer, tensors: Sequence[tf.Tensor]) -> list[OpValue]:
    condition, *given = map(value_of, tensors)
    cut = len(layer.then.inputs)
    sides = [(layer.then, given[:cut]), (layer.otherwise, given[cut:])]
    if condition.is_constant:
        return read(*sides[0 if condition.array else 1])
    inner = [_stand_ins(given) for _ in sides]
    results = [read(model, [own[x] for x in inputs]) for (model, inputs), own in zip(sides, inner, strict=True)]
    taken = [x for x in inner[0] if any(_reads(ends, own[x]) for ends, own in zip(results, inner, strict=True))]
    bodies = [InferenceGraph([own[x] for x in taken], ends) for ends, own in zip(results, inner, strict=True)]
    outputs = [OpValue(x.dtype, _common(x, y)) for x, y in zip(*results, strict=True)]
    tracer().layer = layer.name
    return OpNode("If", [condition, *taken], {}, outputs, layer.name, bodies).outputs


def loop(read: Reader, layer: keras.Layer, tensors: Sequence[tf.Tensor]) -> list[OpValue]:
    given, count = list(map(value_of, tensors)), len(layer.body.outputs)

    def step(state: list[OpValue]) -> list[OpValue]:
        ends = read(
            layer.body, [*(x for place, x in enumerate(state[1:]) if place not in layer.appended), *given[count:]]
        )
        return _with_appended(layer, state, ends)

    if last := unrolled(given[:count], lambda state: state[0], step):
        return last[1:]
    shapes = [x.shape for x in given[:count]]
    while True:  # the shapes are as fixed as the body lets them stay
        state, others = (
            [OpValue(x.dtype, shape) for x, shape in zip(given, shapes, strict=False)],
            _stand_ins(given[count:]),
        )
        taken = [x for place, x in enumerate(state[1:]) if place not in layer.appended]
        ends = _with_appended(layer, state, read(layer.body, [*taken, *(others[x] for x in given[count:])]))
        widest = [
            tuple(own if fixed is None else fixed for own, fixed in zip(_common(x, y), declared, strict=True))
            for x, y, declared in zip(state, ends, [(), *layer.carried_shapes], strict=True)
        ]
        if widest == shapes:
            break
        shapes = widest
    passed = [x for x in others if _reads(ends, others[x])]
    inputs = [*state, *(others[x] for x in passed)]
    asked = [OpValue(x.dtype, x.shape) for x in inputs]
    bodies = [InferenceGraph(asked, asked[:1]), InferenceGraph(inputs, [*ends, *inputs[count:]])]
    outputs = [OpValue(x.dtype, x.shape) for x in inputs]
    return OpNode("While", [*given[:count], *passed], {}, outputs, layer.name, bodies).outputs[1:count]


def _with_appended(layer: keras.Layer, state: list[OpValue], ends: list[OpValue]) -> list[OpValue]:
    tracer().layer = layer.name
    for place in layer.appended:
        ends[place + 1] = trace(lambda *parts: tf.concat(parts, 0), state[place + 1], ends[place + 1])
    return ends


def _stand_ins(values: Sequence[OpValue]) -> dict[OpValue, OpValue]:
    """What a body reads in place of each. A constant is the same everywhere."""
    return {x: x if x.is_constant else OpValue(x.dtype, x.shape) for x in values}


def _reads(results: list[OpValue], x: OpValue) -> bool:
    return not x.is_constant and (x in results or any(x in node.inputs for node in InferenceGraph([], results).nodes()))


def _common(one: OpValue, other: OpValue) -> tuple[int | None, ...]:
    return tuple(mine if mine == theirs else None for mine, theirs in zip(one.shape, other.shape, strict=True))

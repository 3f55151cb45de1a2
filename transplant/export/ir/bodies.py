"""Reads transplant's `If` and `While` Keras layers into `If` and `While` nodes.

Calling such a layer would trace `tf.cond` or `tf.while_loop`, and the layers inside would be traced as plain
TensorFlow code. Here each inner model is read layer by layer instead, so that its layers keep their direct lowerings.
`from_keras.py` calls this module, and passes in its own function for reading a model.
"""

from collections.abc import Callable, Sequence

import keras
import tensorflow as tf

from transplant.export.ir.graph import InferenceGraph, OpNode, OpShape, OpValue
from transplant.export.ir.tracing import trace, tracer, try_to_unroll, value_of

BodyReader = Callable[[keras.Model, list[OpValue]], list[OpValue]]  # reads a model on these inputs; gives its outputs
_MAX_CONSTANT_STEPS = 2**16  # A loop that is written by hand may never end.


def read_if_layer(read_body: BodyReader, layer: keras.Layer, tensors: Sequence[tf.Tensor]) -> list[OpValue]:
    """Read an `If` layer, and return its outputs.

    The layer's inputs are the condition, the inputs of `layer.then`, and the inputs of `layer.otherwise`. If the
    condition is a constant, only the chosen branch is read, and no `If` node is made. Otherwise both bodies of the node
    take the same arguments: every non-constant input that at least one branch reads.
    """
    condition, *operands = map(value_of, tensors)
    then_count = len(layer.then.inputs)
    then_operands, else_operands = operands[:then_count], operands[then_count:]
    if condition.is_constant:
        return read_body(layer.then, then_operands) if condition.array else read_body(layer.otherwise, else_operands)

    then_arguments = _block_arguments(operands)
    else_arguments = _block_arguments(operands)
    then_results = read_body(layer.then, [then_arguments[x] for x in then_operands])
    else_results = read_body(layer.otherwise, [else_arguments[x] for x in else_operands])
    used = [
        x
        for x in then_arguments
        if _depend_on(then_results, then_arguments[x]) or _depend_on(else_results, else_arguments[x])
    ]
    bodies = [
        InferenceGraph([then_arguments[x] for x in used], then_results),
        InferenceGraph([else_arguments[x] for x in used], else_results),
    ]
    outputs = [OpValue(x.dtype, _common_shape(x, y)) for x, y in zip(then_results, else_results, strict=True)]
    tracer().layer = layer.name
    return OpNode("If", [condition, *used], {}, outputs, layer.name, bodies).outputs


def read_while_layer(read_body: BodyReader, layer: keras.Layer, tensors: Sequence[tf.Tensor]) -> list[OpValue]:
    """Read a `While` layer, and return the final values of the tensors that it carries.

    The layer's first inputs are the loop's state: a boolean that says whether to go on, and then the carried tensors.
    The remaining inputs are loop invariants. A loop of known length is unrolled, if the tracer allows that.

    Otherwise a `While` node is made. A carried tensor may change its shape from step to step, so the body is read
    repeatedly: each length that a step changes becomes dynamic, until the shapes stay the same.
    """
    operands = list(map(value_of, tensors))
    state_count = len(layer.body.outputs)
    initial, invariants = operands[:state_count], operands[state_count:]

    max_steps = tracer().max_unrolled_steps
    if tracer().unrolls_constant_loops and _has_constant_count(read_body, layer, initial, invariants):
        max_steps = _MAX_CONSTANT_STEPS
    final = try_to_unroll(
        initial, lambda state: state[0], lambda state: _read_step(read_body, layer, state, invariants), max_steps
    )
    if final:
        return final[1:]

    shapes = [x.shape for x in initial]
    while True:
        state = [OpValue(x.dtype, shape) for x, shape in zip(initial, shapes, strict=True)]
        arguments = _block_arguments(invariants)
        next_state = _read_step(read_body, layer, state, [arguments[x] for x in invariants])
        declared_shapes = [(), *layer.carried_shapes]
        widened = [_carried_shape(*row) for row in zip(state, next_state, declared_shapes, strict=True)]
        if widened == shapes:
            break
        shapes = widened

    # A While node has no invariants, so those that the step reads are carried unchanged.
    used = [x for x in arguments if _depend_on(next_state, arguments[x])]
    step_inputs = [*state, *(arguments[x] for x in used)]
    step = InferenceGraph(step_inputs, [*next_state, *step_inputs[state_count:]])
    condition_inputs = [OpValue(x.dtype, x.shape) for x in step_inputs]
    condition = InferenceGraph(condition_inputs, condition_inputs[:1])
    outputs = [OpValue(x.dtype, x.shape) for x in step_inputs]
    return OpNode("While", [*initial, *used], {}, outputs, layer.name, [condition, step]).outputs[1:state_count]


def _has_constant_count(
    read_body: BodyReader, layer: keras.Layer, initial: list[OpValue], invariants: list[OpValue]
) -> bool:
    """Return whether the condition of a `While` layer is computed from constants alone, in every step.

    The body is read at the shapes that the layer declares. So a loop over a dynamic axis does not count, even in a file
    that fixes that axis.
    """
    passed = [index for index in range(1, len(initial)) if index - 1 not in layer.appended]
    arguments = [OpValue(x.dtype, tuple(x.shape)) for x in layer.body.inputs]
    results = read_body(layer.body, arguments)
    given = dict(zip(arguments, [*(initial[index] for index in passed), *invariants], strict=True))
    next_values = {argument: results[index] for argument, index in zip(arguments, passed, strict=False)}
    needed: list[OpValue] = []
    while True:
        computed = [results[0], *(next_values[x] for x in needed if x in next_values)]
        read = [x for x in arguments if _depend_on(computed, x)]
        if read == needed:
            return initial[0].is_constant and all(given[x].is_constant for x in needed)
        needed = read


def _read_step(
    read_body: BodyReader, layer: keras.Layer, state: list[OpValue], invariants: list[OpValue]
) -> list[OpValue]:
    """Read one step of a `While` layer, and return the next state. `state[0]` is the boolean that continues the loop.

    The carried tensors whose indices are in `layer.appended` grow by some rows in each step. The layer's body does not
    take them, and gives only their new rows, which are concatenated here.
    """
    carried = [x for index, x in enumerate(state[1:]) if index not in layer.appended]
    next_state = read_body(layer.body, [*carried, *invariants])
    tracer().layer = layer.name
    for index in layer.appended:
        next_state[index + 1] = trace(lambda *parts: tf.concat(parts, 0), state[index + 1], next_state[index + 1])
    return next_state


def _block_arguments(values: Sequence[OpValue]) -> dict[OpValue, OpValue]:
    """Map each value of the outer graph to a new input for a body. A body can read a constant directly."""
    return {x: x if x.is_constant else OpValue(x.dtype, x.shape) for x in values}


def _depend_on(results: list[OpValue], argument: OpValue) -> bool:
    """Return whether a body with these results needs `argument` as an input. It never needs a constant as one."""
    if argument.is_constant:
        return False
    return argument in results or any(argument in node.inputs for node in InferenceGraph([], results).nodes())


def _common_shape(one: OpValue, other: OpValue) -> OpShape:
    """Return the shape that covers both values: an axis is dynamic unless both have the same length there."""
    return tuple(a if a == b else None for a, b in zip(one.shape, other.shape, strict=True))


def _carried_shape(before: OpValue, after: OpValue, declared: OpShape) -> OpShape:
    """Return a shape that covers a carried tensor before and after a step. A length that the layer declares wins."""
    common = _common_shape(before, after)
    return tuple(found if fixed is None else fixed for found, fixed in zip(common, declared, strict=True))

"""Turns calls of TensorFlow functions into nodes of the inference graph, and folds constants on the way.

Weights never enter a TensorFlow graph: copying them into protocol buffers is what makes converters slow.
"""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from transplant._support import tensorflow_private as private
from transplant.export.ir.graph import InferenceGraph, OpNode, OpValue, Shape, constant
from transplant.layers.kernels.accumulation import ACCUMULATOR
from transplant.layers.kernels.reduction import SHIFT
from transplant.registry.values import Arguments

SMALL = 64  # constants up to this many elements are visible to shape inference
PASS_THROUGH = ("Identity", "IdentityN", "StopGradient", "PreventGradient", "Snapshot", "EnsureShape")
# A kernel tells the passes why it uses an operator by giving it one of these names. The node then has that `role`.
_ROLES = re.compile(rf"(?:^|/)({ACCUMULATOR}|{SHIFT})(?:_\d+)?$")


class OperatorTracer(private.FuncGraph):
    """A scratch graph, which infers shapes. `trace` and the passes work inside `with Tracer().as_default()`."""

    def __init__(self, most_unrolled: int = 0, most_axes: int = 8) -> None:
        super().__init__("tracer")
        self.most_unrolled, self.most_axes = most_unrolled, most_axes  # steps of a loop; axes of a tensor
        self.layer = ""
        self.kept_assertions: set[tf.Operation] = set()
        self.known: dict[Any, OpValue] = {}
        self.windows: dict[OpValue, np.ndarray] = {}  # the places that a pooling's indices can name
        self.arrays: dict[int, OpValue] = {}  # by the identity of a variable's handle, so that tied weights stay one


def tracer() -> OperatorTracer:
    graph = tf.compat.v1.get_default_graph()
    assert isinstance(graph, OperatorTracer)
    return graph


def trace(function: Callable[..., object], *arguments: object) -> OpValue | Any:
    """Calls a function of tensors on values, and returns its result as values."""
    tensors = tf.nest.map_structure(lambda x: tensor_of(x) if isinstance(x, OpValue) else x, arguments)
    return tf.nest.map_structure(value_of, function(*tensors))


def tensor_of(value: OpValue) -> tf.Tensor:
    if value.stand_in is None or value.stand_in.graph is not tracer():
        if value.is_constant and value.array.size <= SMALL:
            value.stand_in = tf.constant(value.array, value.dtype)
        else:
            value.stand_in = tf.compat.v1.placeholder(value.dtype, value.shape)
        tracer().known[value.stand_in.ref()] = value
    return value.stand_in


def value_of(tensor: tf.Tensor) -> OpValue:
    return _read([tf.convert_to_tensor(tensor)], tracer().known)[0]


def fused(op: str, inputs: Sequence[OpValue], shape: Shape | None, **attrs: object) -> OpValue:
    return OpNode(op, list(inputs), attrs, [OpValue(inputs[0].dtype, shape)], tracer().layer).output


def activated(x: OpValue, activation: str | None) -> OpValue:
    """Applies what was a node's fused activation, where it had one."""
    return trace(lambda y: call_op(activation, [y], {})[0], x) if activation else x


def call_op(op: str, tensors: Sequence[tf.Tensor], attrs: Arguments) -> list[tf.Tensor]:
    """Adds a TensorFlow operator, given a flat list of inputs, to the default graph."""
    remaining, arguments, inferred = list(tensors), {}, set()
    for argument in _definition(op).input_arg:
        inferred |= {argument.type_attr, argument.number_attr, argument.type_list_attr}
        if argument.number_attr or argument.type_list_attr:
            count = attrs[argument.number_attr] if argument.number_attr else len(attrs[argument.type_list_attr])
            arguments[argument.name], remaining = remaining[:count], remaining[count:]
        else:
            arguments[argument.name] = remaining.pop(0)
    given = {attr.name: attrs[attr.name] for attr in _definition(op).attr if attr.name in attrs.keys() - inferred}
    return list(tf.nest.flatten(private.apply_op(op, **arguments, **given)))


_definition = functools.cache(private.definition_of)


def _shape(tensor: tf.Tensor) -> Shape | None:
    return None if tensor.shape.rank is None else tuple(tensor.shape)


def refine(value: OpValue, shape: Shape | None) -> None:
    if shape is None or value.is_static or value.shape == shape:
        return
    if value.shape is not None and len(value.shape) == len(shape):
        shape = tuple(other if size is None else size for size, other in zip(value.shape, shape, strict=True))
    if value.shape is None or len(value.shape) == len(shape):
        value.shape = shape
        if value.stand_in is not None:
            value.stand_in.set_shape(shape)


def _read(tensors: Sequence[tf.Tensor], known: dict[object, OpValue]) -> list[OpValue]:
    stack = list(tensors)
    while stack:
        if stack[-1].ref() in known:
            stack.pop()
            continue
        op = stack[-1].op
        assertions = [other for other in op.control_inputs if other.type == "Assert" and op.type == "Identity"]
        needed = [*op.inputs, *(tensor for assertion in assertions for tensor in assertion.inputs)]
        if waiting := [tensor for tensor in needed if tensor.ref() not in known]:
            stack.extend(waiting)
            continue
        results = _read_op(op, [known[x.ref()] for x in op.inputs])
        for assertion in assertions:
            tracer().kept_assertions.add(assertion)
            results = [_required(*results, *(known[x.ref()] for x in assertion.inputs))]
        for tensor, value in zip(op.outputs, results, strict=True):
            refine(value, _shape(tensor))
            known[tensor.ref()] = value
    return [known[tensor.ref()] for tensor in tensors]


def _required(x: OpValue, condition: OpValue, *data: OpValue) -> OpValue:
    if condition.is_constant and condition.array:
        return x
    texts = [value.array.item() for value in data if value.is_constant and value.dtype == "object" and not value.rank]
    return fused("Require", [x, condition], x.shape, message=b" ".join(texts).decode())


def _read_op(op: tf.Operation, inputs: list[OpValue]) -> list[OpValue]:
    if op.type in PASS_THROUGH:
        return inputs
    if op.type == "Const":
        return [constant(tf.make_ndarray(op.get_attr("value")))]
    if op.type == "Placeholder":
        return [_captured(op.outputs[0])]
    if op.type == "ReadVariableOp":
        return inputs
    if op.type == "ResourceGather":
        return [trace(functools.partial(tf.gather, batch_dims=op.get_attr("batch_dims")), *inputs)]
    if op.type in ("PartitionedCall", "StatefulPartitionedCall"):
        return _inline(private.function_of(op, "f", op.inputs), inputs)
    if op.type in ("If", "StatelessIf"):
        return _read_branches(op, inputs)
    if op.type in ("While", "StatelessWhile"):
        return _read_loop(op, inputs)
    attrs = {attr.name: op.get_attr(attr.name) for attr in _definition(op.type).attr}
    if (arrays := _evaluate(op, inputs, attrs)) is not None:
        return [constant(array) for array in arrays]
    if named := _ROLES.search(op.name):
        attrs["role"] = named[1]
    outputs = op.outputs
    if op.graph is not tracer() or not all(x.shape.is_fully_defined() for x in outputs):
        outputs = call_op(op.type, [tensor_of(x) for x in inputs], attrs)  # folded inputs can reveal more of a shape
    values = [OpValue(x.dtype.name, _shape(x), stand_in=x) for x in outputs]
    tracer().known.update((value.stand_in.ref(), value) for value in values)
    return OpNode(op.type, inputs, attrs, values, tracer().layer).outputs


def _captured(placeholder: tf.Tensor) -> OpValue:
    return stored(next(outer for outer, inner in tracer().captures if inner is placeholder))


def stored(outside: tf.Tensor) -> OpValue:
    """The constant for an eager tensor, or for a variable's handle."""
    if id(outside) not in tracer().arrays:
        tracer().arrays[id(outside)] = constant(private.numbers_of(outside))
    return tracer().arrays[id(outside)]


def _evaluate(op: tf.Operation, inputs: list[OpValue], attrs: dict[str, object]) -> list[np.ndarray] | None:
    """The outputs, where they are known before the model runs."""
    if op.type in ("Shape", "Size", "ZerosLike", "OnesLike") and inputs[0].is_static:
        shape, dtype = inputs[0].shape, op.outputs[0].dtype.name
        if op.type in ("Shape", "Size"):
            return [np.array(shape if op.type == "Shape" else np.prod(shape), dtype)]
        return [np.full(shape, op.type == "OnesLike", dtype)]
    if op.type == "Rank" and inputs[0].shape is not None:
        return [np.array(inputs[0].rank, "int32")]
    if _definition(op.type).is_stateful or any(x.dtype == tf.variant for x in op.outputs):
        return None
    arrays = [value.array for value in inputs]
    if (
        op.type == "GatherV2"
        and inputs[0].is_constant
        and arrays[2] == 0
        and np.array_equal(arrays[1], np.arange(len(arrays[0])))
    ):
        return arrays[:1]  # every row of a tied table, which stays one weight
    measured = inputs[0].node.inputs[0] if op.type in ("StridedSlice", "GatherV2") and inputs[0].op == "Shape" else None
    if measured is not None and measured.shape is not None:
        arrays[0] = np.array([-1 if size is None else size for size in measured.shape], inputs[0].dtype)
    if any(array is None for array in arrays):
        return None
    results = private.run_now(op.type, len(op.outputs), arrays, attrs)
    return None if measured is not None and np.any(results[0] < 0) else results


def _inline(function: private.FuncGraph, arguments: Sequence[OpValue]) -> list[OpValue]:
    return _read(function.outputs, {x.ref(): value for x, value in zip(function.inputs, arguments, strict=True)})


def _body(function: private.FuncGraph, outer: Sequence[OpValue], shapes: dict[int, Shape | None]) -> InferenceGraph:
    """The function as a graph of the arguments that `shapes` lists; the others are constants."""
    inner = [OpValue(value.dtype, shapes[i]) if i in shapes else value for i, value in enumerate(outer)]
    return InferenceGraph([inner[i] for i in shapes], _inline(function, inner))


def _read_branches(op: tf.Operation, inputs: list[OpValue]) -> list[OpValue]:
    condition, *arguments = inputs
    branches = [private.function_of(op, name, op.inputs[1:]) for name in ("then_branch", "else_branch")]
    if condition.is_constant:
        return _inline(branches[0 if condition.array else 1], arguments)
    shapes = {i: value.shape for i, value in enumerate(arguments) if not value.is_constant}
    bodies = [_body(branch, arguments, shapes) for branch in branches]
    outputs = [OpValue(x.dtype.name, _shape(x)) for x in op.outputs]
    return OpNode("If", [condition, *(arguments[i] for i in shapes)], {}, outputs, tracer().layer, bodies).outputs


def unrolled(
    state: list[OpValue], goes_on: Callable[[list[OpValue]], OpValue], step: Callable[[list[OpValue]], list[OpValue]]
) -> list[OpValue] | None:
    """A loop's last state, where its steps are few and their number is known."""
    for _ in range(tracer().most_unrolled):
        if not (answer := goes_on(state)).is_constant:
            break
        if not answer.array:
            return state
        state = step(state)
    return None


def _read_loop(op: tf.Operation, inputs: list[OpValue]) -> list[OpValue]:
    test, step = (private.function_of(op, name, op.outputs) for name in ("cond", "body"))
    if ends := unrolled(inputs, lambda state: _inline(test, state)[0], functools.partial(_inline, step)):
        return ends
    shapes = {}
    for i, (before, after) in enumerate(zip(step.inputs, step.outputs, strict=True)):
        while after.op.type == "Identity":
            after = after.op.inputs[0]
        if after is not before:
            shapes[i] = _shape(before)
        elif not inputs[i].is_constant:
            shapes[i] = inputs[i].shape
    bodies = [_body(test, inputs, shapes), _body(step, inputs, shapes)]
    bodies[1].outputs = [bodies[1].outputs[i] for i in shapes]
    outputs = {i: OpValue(inputs[i].dtype, shape) for i, shape in shapes.items()}
    OpNode("While", [inputs[i] for i in shapes], {}, list(outputs.values()), tracer().layer, bodies)
    return [outputs.get(i, value) for i, value in enumerate(inputs)]

"""Keeps TFLite from inferring the shapes inside a branch or a loop body that does not run.

TFLite infers the shapes in both arms of a branch before it runs either, and fails where one arm does not fit the
inputs. Its inference stops at the first tensor whose size is known only at run time. So each body is made to begin with
such a tensor.
"""

import tensorflow as tf

from transplant.export.ir.graph import InferenceGraph, OpValue
from transplant.export.ir.passes import Pass
from transplant.export.ir.tracing import make_op, trace, tracer


def _defer_shape_inference(graph: InferenceGraph) -> None:
    """Makes the shapes of each body's dynamic inputs depend on the value of the condition.

    Both arms of a branch get the condition as one more input. A loop's body already has it, if the first carried value
    is a computed bool.

    Example:
        If(c, x)  ->  If(c, x, c), whose arms read Reshape(x, Shape(x) + 0 * c) in place of x
    """
    for node in list(graph.all_nodes()):
        tracer().layer = node.layer
        if node.op == "If" and not all(x.is_static for x in node.inputs):
            node.inputs.append(node.inputs[0])
            for body in node.bodies:
                body.inputs.append(OpValue("bool", ()))
                _hide_shapes(body, body.inputs[-1])
        elif node.op == "While" and node.inputs[0].dtype == "bool" and not node.inputs[0].is_constant:
            _hide_shapes(node.bodies[1], node.bodies[1].inputs[0])


def _hide_shapes(body: InferenceGraph, condition: OpValue) -> None:
    """Makes the body read each input of dynamic shape through a Reshape whose target depends on `condition`."""
    nodes = body.nodes()
    zero = trace(lambda condition: tf.cast(condition, tf.int32) * 0, condition)
    hidden = {}
    for x in body.inputs:
        if not x.is_static:
            run_time_shape = trace(lambda x, zero: tf.shape(x) + zero, x, zero)
            hidden[x] = make_op("Reshape", [x, run_time_shape], x.shape)
    for node in nodes:
        node.inputs = [hidden.get(x, x) for x in node.inputs]


DEFERRED_SHAPES = Pass(
    "deferred-shapes", "If(c, x) -> If(c, x, c), whose arms read Reshape(x, Shape(x) + 0 * c)", _defer_shape_inference
)

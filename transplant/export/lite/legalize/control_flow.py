"""TFLite works out the shapes inside both sides of a branch before it runs either, and fails where one does not fit.

It stops at the first size that it cannot know yet. So each body begins with one.
"""

import tensorflow as tf

from transplant.export.ir.graph import InferenceGraph, OpValue
from transplant.export.ir.passes import Pass
from transplant.export.ir.tracing import fused, trace, tracer


def _defer(graph: InferenceGraph) -> None:
    for node in list(graph.all_nodes()):
        tracer().layer = node.layer
        if node.op == "If" and not all(x.is_static for x in node.inputs):
            node.inputs.append(node.inputs[0])
            for body in node.bodies:
                body.inputs.append(OpValue("bool", ()))
                _hide_shapes(body, body.inputs[-1])
        elif node.op == "While" and node.inputs[0].dtype == "bool" and not node.inputs[0].is_constant:
            _hide_shapes(node.bodies[1], node.bodies[1].inputs[0])


def _hide_shapes(body: InferenceGraph, truth: OpValue) -> None:
    zero, nodes = trace(lambda truth: tf.cast(truth, tf.int32) * 0, truth), body.nodes()
    hidden = {
        x: fused("Reshape", [x, trace(lambda x, zero: tf.shape(x) + zero, x, zero)], x.shape)
        for x in body.inputs
        if not x.is_static
    }
    for node in nodes:
        node.inputs = [hidden.get(x, x) for x in node.inputs]


LATE_SHAPES = Pass("late-shapes", "If(c, x) -> If(c, x, c), whose sides read Reshape(x, Shape(x) + 0 * c)", _defer)

"""Gives each output of a graph a tensor of its own. In a .tflite file, the tensor carries the output's name."""

from transplant.export.ir.graph import InferenceGraph, reshape_operand_for
from transplant.export.ir.passes import Pass
from transplant.export.ir.tracing import make_op, tracer


def separate_outputs(graph: InferenceGraph, is_loop_body: bool = False) -> None:
    """Copies, with a Reshape, each output that is an input, a constant or an earlier output. Bodies get the same.

    A loop's body may return an input in that input's own position, because the loop passes it on without a copy.

    Example:
        return y, y  ->  return y, Reshape(y)
    """
    for position, value in enumerate(graph.outputs):
        if is_loop_body and value is graph.inputs[position]:
            continue
        if value.node is None or value in graph.outputs[:position]:
            tracer().layer = value.node.layer if value.node else "output"
            shape = reshape_operand_for(value)
            if shape is None:
                shape = make_op("Shape", [value], (value.rank,))
                shape.dtype = "int32"
            graph.outputs[position] = make_op("Reshape", [value, shape], value.shape)
    for node in graph.nodes():
        for body in node.bodies:
            separate_outputs(body, is_loop_body=node.op == "While" and body is node.bodies[1])


DISTINCT_OUTPUTS = Pass("distinct-outputs", "return x, x -> return x, Reshape(x)", separate_outputs)

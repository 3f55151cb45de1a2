"""In a graph, TensorFlow multiplies by the reciprocal of a constant divisor. It leaves DivNoNan as it is."""

import numpy as np

from transplant.export.ir.graph import LINEAR, InferenceGraph, OpNode, OpValue
from transplant.export.ir.passes import Pass, Replacement

PLAIN_DIVISION = Pass("plain-division", "DivNoNan(x, 7) -> RealDiv(x, 7)")
_CHOICES = ("Floor", "Ceil", "Round", "Rint", "Less", "LessEqual", "Greater", "GreaterEqual", "Equal", "NotEqual")


def _divides_by_a_constant(node: OpNode) -> bool:
    return node.inputs[1].is_constant and bool(np.all(node.inputs[1].array))


@PLAIN_DIVISION.on("DivNoNan")
def no_divisor_is_zero(node: OpNode) -> Replacement:
    return node.becomes("RealDiv", node.inputs, **node.attrs) if _divides_by_a_constant(node) else None


def _protect(graph: InferenceGraph) -> None:
    deciding: set[OpValue] = set()
    for node in reversed(list(graph.all_nodes())):
        is_read = bool(deciding.intersection(node.outputs)) and node.op not in LINEAR
        if is_read or node.op in _CHOICES or (node.op == "Cast" and "int" in node.output.dtype):
            deciding.update(node.inputs)
        if is_read and node.op == "RealDiv" and node.output.dtype.startswith("float") and _divides_by_a_constant(node):
            node.op = "DivNoNan"


EXACT_DIVISION = Pass("exact-division", "Ceil(RealDiv(x, 7)) -> Ceil(DivNoNan(x, 7))", _protect)

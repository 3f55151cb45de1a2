"""Computes once what the graph computes several times."""

from collections.abc import Hashable

from transplant._support import tensorflow_private as private
from transplant.export.ir.graph import InferenceGraph, OpNode, OpValue
from transplant.export.ir.passes import Pass
from transplant.export.ir.tracing import SMALL, refine


def _merge(graph: InferenceGraph) -> None:
    """Inputs come before their readers, so one sweep merges whole chains."""
    seen: dict[Hashable, list[OpNode]] = {}
    replaced: dict[OpValue, OpValue] = {}
    for node in graph.nodes():
        node.inputs = [replaced.get(value, value) for value in node.inputs]
        for body in node.bodies:
            _merge(body)
        if not _can_be_shared(node):
            continue
        alike = seen.setdefault((node.op, *map(_identity, node.inputs)), [])
        first = next((other for other in alike if other.attrs == node.attrs), None)
        if first is None:
            alike.append(node)
            continue
        for old, new in zip(node.outputs, first.outputs, strict=True):
            refine(new, old.shape)  # the later one may know more of the shape
            replaced[old] = new
    graph.outputs = [replaced.get(value, value) for value in graph.outputs]


def _can_be_shared(node: OpNode) -> bool:
    definition = private.definition_of(node.op)  # None for a fused operator
    is_seeded_random = node.op.startswith("Stateless")
    if node.bodies or is_seeded_random or (definition and definition.is_stateful):
        return False
    # TensorFlow writes to a tensor list in place only while it has one reader.
    return all(value.dtype != "variant" for value in node.outputs)


def _identity(value: OpValue) -> Hashable:
    """A small constant counts by its bytes, which tell 0.0 from -0.0. Hashing a weight would copy it."""
    if value.is_constant and value.array.size <= SMALL:
        return value.dtype, value.shape, value.array.tobytes()
    return value


DUPLICATES = Pass("duplicates", "AddV2(Exp(x), Exp(x)) -> y = Exp(x), AddV2(y, y)", on_graph=_merge)

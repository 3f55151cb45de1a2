"""Common subexpression elimination: computes once what the graph computes several times.

It runs after the other passes that all formats share, because their rules leave a value with several readers alone.
"""

from collections.abc import Hashable

from transplant._support import tensorflow_private as private
from transplant.export.ir.graph import InferenceGraph, OpNode, OpValue
from transplant.export.ir.passes import Pass
from transplant.export.ir.tracing import MAX_SMALL_CONSTANT_SIZE, refine_shape


def _merge_duplicates(graph: InferenceGraph) -> None:
    """Replaces each node by the first one that has the same operator, inputs and attributes.

    The nodes are visited in topological order, so one sweep merges whole chains. The body of a loop or a branch is
    handled as a graph of its own.

    Example:
        AddV2(Exp(x), Exp(x))  ->  y = Exp(x); AddV2(y, y)
    """
    seen: dict[Hashable, list[OpNode]] = {}
    replaced: dict[OpValue, OpValue] = {}
    for node in graph.nodes():
        node.inputs = [replaced.get(value, value) for value in node.inputs]
        for body in node.bodies:
            _merge_duplicates(body)
        if not _can_be_shared(node):
            continue
        candidates = seen.setdefault((node.op, *map(_comparison_key, node.inputs)), [])
        original = next((other for other in candidates if other.attrs == node.attrs), None)
        if original is None:
            candidates.append(node)
            continue
        for old, new in zip(node.outputs, original.outputs, strict=True):
            refine_shape(new, old.shape)  # the later one may know more of the shape
            replaced[old] = new
    graph.outputs = [replaced.get(value, value) for value in graph.outputs]


def _can_be_shared(node: OpNode) -> bool:
    """Returns whether one node can replace an equal one.

    Control flow, random and stateful operators and lists cannot.
    """
    definition = private.definition_of(node.op)  # None for a fused operator
    is_seeded_random = node.op.startswith("Stateless")
    if node.bodies or is_seeded_random or (definition and definition.is_stateful):
        return False
    # TensorFlow writes to a tensor list in place only while it has one reader.
    return all(value.dtype != "variant" for value in node.outputs)


def _comparison_key(value: OpValue) -> Hashable:
    """Returns a key that is equal for inputs that are certain to hold the same numbers.

    A small constant is compared by its bytes, which tell 0.0 from -0.0. Any other value is compared by identity,
    because hashing a weight would copy it.
    """
    if value.is_constant and value.array.size <= MAX_SMALL_CONSTANT_SIZE:
        return value.dtype, value.shape, value.array.tobytes()
    return value


DUPLICATES = Pass("duplicates", "AddV2(Exp(x), Exp(x)) -> y = Exp(x), AddV2(y, y)", on_graph=_merge_duplicates)

"""Lists the fusion patterns, and applies them to a graph.

A pattern is a function that receives a `GraphEditor` and a node with one result, the *root*. If the root ends a group
of nodes that the pattern knows, it adds the replacement with `editor.add`, and returns the value that takes the place
of the root's result. Otherwise it returns None, and whatever it has added is discarded.
"""

from collections.abc import Callable, Collection, Iterable, Mapping

import sympy

from transplant.capture.passes.fusion import activations_and_norms, attention, dense, no_ops, rotary
from transplant.capture.passes.fusion.editor import GraphEditor
from transplant.ir import Graph, GraphValue, Node

FusionPattern = Callable[[GraphEditor, Node], GraphValue | None]

# These run first and in execution order, so that each node sees operands that are already simplified.
_SIMPLIFICATIONS: list[FusionPattern] = [
    no_ops.remove_neutral_operand,
    no_ops.remove_identity_indexing,
    no_ops.replace_table_prefix,
]
# These run from the last node to the first, so that the largest group wins: a norm is found with its weights before it
# could be found without them.
_FUSIONS: list[FusionPattern] = [
    attention.simplify_builtin_attention,
    attention.fuse_attention,
    dense.fuse_dense,
    activations_and_norms.fuse_norm,
    activations_and_norms.fuse_activation,
    rotary.fuse_rotary_embedding,
]


def fuse_patterns(graph: Graph, stored: Collection[GraphValue], axes: Mapping[sympy.Expr, str]) -> None:
    """Applies all fusion patterns, in place, to the graph and to the bodies of its branches and loops.

    Args:
        graph: A graph whose values have their symbolic shapes.
        stored: The values that are parameters or buffers.
        axes: The name of each dynamic input axis, by export's symbol.
    """
    for node in graph.nodes:
        for body in node.bodies:
            fuse_patterns(body, stored, axes)
    _apply_patterns(GraphEditor(graph, stored, axes), _SIMPLIFICATIONS, graph.nodes)
    _apply_patterns(GraphEditor(graph, stored, axes), _FUSIONS, reversed(graph.nodes))


def _apply_patterns(editor: GraphEditor, patterns: list[FusionPattern], roots: Iterable[Node]) -> None:
    """Tries the patterns on each root that is still in the graph, until one replaces it. New nodes are not visited."""
    for root in roots:
        for pattern in patterns:
            if not editor.contains(root) or len(root.outputs) != 1:
                break
            replacement = pattern(editor, root)
            if replacement is None:
                editor.discard_added_nodes()
            else:
                editor.replace(root, replacement)
    editor.finish()

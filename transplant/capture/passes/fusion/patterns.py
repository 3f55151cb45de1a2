"""The idioms, in the order in which they are looked for."""

from collections.abc import Callable, Collection, Mapping

import sympy

from transplant.capture.passes.fusion import functions, no_ops, products, rotary
from transplant.capture.passes.fusion.editor import Editor
from transplant.ir import Graph, GraphValue, Node

Idiom = Callable[[Editor, Node], GraphValue | None]  # gives what replaces the node's result

FROM_THE_START: list[Idiom] = [no_ops.neutral_operand, no_ops.lookup_of_everything, no_ops.start_of_a_table]
# From the end, so that a norm is found with its weights before it is without them.
FROM_THE_END: list[Idiom] = [
    products.own_attention,
    products.spelled_attention,
    products.dense,
    functions.norm,
    functions.activation,
    rotary.rotary,
]


def find_idioms(graph: Graph, stored: Collection[GraphValue], axes: Mapping[sympy.Expr, str]) -> None:
    for body in (body for node in graph.nodes for body in node.bodies):
        find_idioms(body, stored, axes)
    for idioms, direction in ((FROM_THE_START, 1), (FROM_THE_END, -1)):
        edit = Editor(graph, stored, axes)
        for node in graph.nodes[::direction]:
            for idiom in idioms:
                if node in edit.positions and len(node.outputs) == 1:
                    edit.settle(node, idiom(edit, node))
        edit.finish()

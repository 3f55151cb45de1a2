"""Drops what no output needs from branches and loops, and finds the branches that a select can do."""

import sympy

from transplant._support.trees import leaves
from transplant.ir import Expression, Graph, GraphValue, Node, body_of
from transplant.registry.control import IF

# Cheap, and neither they nor their gradients fail or overflow on the side that is not chosen.
_HARMLESS = {
    *("abs", "add", "clamp", "detach", "full", "mul", "neg", "relu", "rsub", "sigmoid", "sub", "tanh", "to", "where"),
    *("eq", "ge", "gt", "le", "lt", "ne", "bitwise_and", "bitwise_not", "bitwise_or", "logical_not", "tensor"),
}
_MAX_SELECTED = 6


def prune(graph: Graph) -> None:
    needed, live = set(graph.outputs.values()), []
    for node in reversed(graph.nodes):
        if needed.intersection(node.outputs):
            if node.bodies:
                kept = {place for place, value in enumerate(node.outputs) if value in needed}
                (_prune_branch if node.form is IF else _prune_loop)(node, kept)
            needed.update(node.reads())
            live.append(node)
    graph.nodes = live[::-1]


def _only(values: list[GraphValue], kept: set[int]) -> list[GraphValue]:
    return [value for place, value in enumerate(values) if place in kept]


def _prune_branch(node: Node, kept: set[int]) -> None:
    node.outputs = _only(node.outputs, kept)
    node.bodies = [body_of([], body.nodes, _only(list(body.outputs.values()), kept), body.name) for body in node.bodies]
    for body in node.bodies:
        prune(body)
    inner = [step for body in node.bodies for step in body.nodes]
    shapes = [[value.shape for value in side] for side in (node.outputs, *(b.outputs.values() for b in node.bodies))]
    if len(inner) <= _MAX_SELECTED and all(map(_is_harmless, inner)) and shapes[0] == shapes[1] == shapes[2]:
        node.arguments["select"] = True


def _is_harmless(node: Node) -> bool:
    divides_by_a_constant = node.type == "div" and isinstance(node.arguments["other"], int | float)
    steps = {
        type(step).__name__
        for size in leaves(node.arguments, Expression)
        for step in size.formula.atoms(sympy.Function)
    }
    may_divide_by_zero = bool(steps & {"/", "//", "%"})
    return (node.type in _HARMLESS or divides_by_a_constant) and not may_divide_by_zero


def _prune_loop(node: Node, kept: set[int]) -> None:
    (body,) = node.bodies
    entries, (again, *ends) = list(body.inputs.values()), body.outputs.values()
    while True:
        read = body_of([], body.nodes, [again, *_only(ends, kept)], body.name).outer_values()
        if not (more := {place for place, entry in enumerate(entries) if entry in read} - kept):
            break
        kept |= more
    node.outputs, node.arguments["carried"] = _only(node.outputs, kept), _only(node.arguments["carried"], kept)
    node.bodies = [body_of(_only(entries, kept), body.nodes, [again, *_only(ends, kept)], body.name)]
    prune(node.bodies[0])

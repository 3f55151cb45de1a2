"""Removes dead code, also inside branches and loops, and marks the branches that can run as a `where`.

The path explorer makes a result of every variable that a branch or loop changes, and many are never read. The graph has
no side effects, so whatever no output depends on can go. If only `a` is read afterwards:

    a, b = If(c, then: (relu(x), exp(x)), else: (x, x))    ->    a = If(c, select=True, then: relu(x), else: x)

`select=True` tells the builder to compute both arms and to choose with `where`, which needs no control flow.
"""

import sympy

from transplant._support.trees import leaves
from transplant.ir import Expression, Graph, GraphValue, Node, make_body, sizes
from transplant.registry.control import IF

# These are cheap, and neither they nor their gradients fail or overflow in the arm that is not chosen.
_SAFE_TO_SPECULATE = {
    *("abs", "add", "clamp", "detach", "full", "mul", "neg", "relu", "rsub", "sigmoid", "sub", "tanh", "to", "where"),
    *("eq", "ge", "gt", "le", "lt", "ne", "bitwise_and", "bitwise_not", "bitwise_or", "logical_not", "tensor"),
}
_MAX_SPECULATED_NODES = 6  # in both arms together


def remove_dead_code(graph: Graph) -> None:
    """Removes, in place, the nodes that no output depends on, and the unread results of branches and loops."""
    needed = set(graph.outputs.values())
    live = []
    for node in reversed(graph.nodes):
        if not needed.intersection(node.outputs):
            continue
        if node.bodies:
            read_results = {index for index, value in enumerate(node.outputs) if value in needed}
            if node.alias is IF:
                _prune_branch(node, read_results)
            else:
                _prune_loop(node, read_results)
        needed.update(node.reads())
        live.append(node)
    graph.nodes = live[::-1]


def _at_indices(values: list[GraphValue], indices: set[int]) -> list[GraphValue]:
    return [value for index, value in enumerate(values) if index in indices]


def _prune_branch(node: Node, kept: set[int]) -> None:
    """Reduces an `If` node to the results at the indices `kept`, and marks it as a select if what remains allows it."""
    node.outputs = _at_indices(node.outputs, kept)
    node.bodies = [
        make_body([], arm.nodes, _at_indices(list(arm.outputs.values()), kept), arm.name) for arm in node.bodies
    ]
    for arm in node.bodies:
        remove_dead_code(arm)
    if _can_run_as_select(node):
        node.arguments["select"] = True


def _can_run_as_select(branch: Node) -> bool:
    """Whether both arms are small and safe to compute on every input, and give results of the same shapes."""
    members = [node for arm in branch.bodies for node in arm.nodes]
    if len(members) > _MAX_SPECULATED_NODES or not all(map(_is_safe_to_speculate, members)):
        return False
    shapes = [value.shape for value in branch.outputs]
    return all([value.shape for value in arm.outputs.values()] == shapes for arm in branch.bodies)


def _is_safe_to_speculate(node: Node) -> bool:
    """Whether the node may run even if its arm is not chosen. The condition may be what prevents a division by zero."""
    divides_by_a_constant = node.type == "div" and isinstance(node.arguments["other"], int | float)
    if node.type not in _SAFE_TO_SPECULATE and not divides_by_a_constant:
        return False
    for operand in node.operands():
        lengths = zip(reversed(operand.shape), reversed(node.outputs[0].shape), strict=False)
        if any(length not in (1, result_length) for length, result_length in lengths):
            return False  # The operands' shapes may fit each other only where the condition holds.
    for size in leaves(node.arguments, Expression):
        if any(sizes.operation_name(call) in ("/", "//", "%") for call in size.formula.atoms(sympy.Function)):
            return False
    return True


def _prune_loop(node: Node, read_results: set[int]) -> None:
    """Reduces a `While` node to the carried values that it needs.

    It needs those at the indices `read_results`, those that the body reads to compute the condition, and, until nothing
    changes, those that the body reads to compute a needed one.
    """
    (body,) = node.bodies
    body_inputs = list(body.inputs.values())
    next_condition, *next_values = body.outputs.values()
    kept = set(read_results)
    while True:
        body_outputs = [next_condition, *_at_indices(next_values, kept)]
        # In a body that declares no inputs, the carried values that it reads show up as outer values.
        read = make_body([], body.nodes, body_outputs, body.name).outer_values()
        read_inputs = {index for index, value in enumerate(body_inputs) if value in read}
        if read_inputs <= kept:
            break
        kept |= read_inputs
    node.outputs = _at_indices(node.outputs, kept)
    node.arguments["carried"] = _at_indices(node.arguments["carried"], kept)
    node.bodies = [make_body(_at_indices(body_inputs, kept), body.nodes, body_outputs, body.name)]
    remove_dead_code(node.bodies[0])

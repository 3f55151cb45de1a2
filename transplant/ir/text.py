"""Prints a graph as text, for debug dumps.

forward(x: float32[n, 3]):
  v0: float32[n, 3] = relu(input=x)  # act (ReLU), model.py:12
  return y=v0
"""

import itertools
from collections import defaultdict

import numpy as np

from transplant.ir.graph import Expression, Graph, GraphValue
from transplant.ir.sizes import text_of


def to_text(graph: Graph) -> str:
    """Returns the graph as text. Inputs keep their names, and all other values are numbered: v0, v1, ..."""
    numbers = itertools.count()
    names: dict[GraphValue, str] = defaultdict(lambda: f"v{next(numbers)}")
    return "\n".join(_graph_lines(graph, names))


def _graph_lines(graph: Graph, names: dict[GraphValue, str]) -> list[str]:
    """Returns the lines of a graph, with each body indented under its node. `names` names a value on first use."""

    def declaration(value: GraphValue) -> str:
        return f"{names[value]}: {value.dtype}[{', '.join(map(str, value.shape or value.example))}]"

    # The inputs of a body are named by position, so they are numbered like any other value.
    names.update({value: name for name, value in graph.inputs.items() if not name.isdigit()})
    lines = [f"{graph.name}({', '.join(map(declaration, graph.inputs.values()))}):"]
    for node in graph.nodes:
        arguments = ", ".join(f"{name}={_argument_text(argument, names)}" for name, argument in node.arguments.items())
        results = ", ".join(map(declaration, node.outputs))
        modules = " > ".join(f"{scope.path} ({scope.kind})" for scope in node.scopes)
        lines.append(f"  {results} = {node.type}({arguments})  # {modules or node.label}, {node.where}")
        for body in node.bodies:
            lines += [f"    {line}" for line in _graph_lines(body, names)]
    lines += [f"  next {name} = {names[graph.outputs[output]]}" for name, output in graph.state.items()]
    returned = ", ".join(f"{name}={names[value]}" for name, value in graph.outputs.items())
    return [*lines, f"  return {returned}"]


def _argument_text(argument: object, names: dict[GraphValue, str]) -> str:
    if isinstance(argument, GraphValue):
        return names[argument]
    if isinstance(argument, Expression):
        return text_of(argument, names.__getitem__)
    if isinstance(argument, list):
        return f"[{', '.join(_argument_text(item, names) for item in argument)}]"
    if isinstance(argument, np.ndarray):
        return f"array{argument.shape}"
    return repr(argument)

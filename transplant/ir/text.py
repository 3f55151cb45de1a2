"""The graph as text, for dumps."""

import itertools
from collections import defaultdict

import numpy as np

from transplant.ir.graph import Expression, Graph, GraphValue
from transplant.ir.sizes import text_of


def to_text(graph: Graph) -> str:
    numbers = itertools.count()
    names: dict[GraphValue, str] = defaultdict(lambda: f"v{next(numbers)}")
    return _text(graph, names)


def _text(graph: Graph, names: dict[GraphValue, str]) -> str:
    def typed(value: GraphValue) -> str:
        return f"{names[value]}: {value.dtype}[{', '.join(map(str, value.shape or value.example))}]"

    def shown(thing: object) -> str:
        if isinstance(thing, Expression):
            return text_of(thing, names.__getitem__)
        if isinstance(thing, list):
            return f"[{', '.join(map(shown, thing))}]"
        return (
            names[thing]
            if isinstance(thing, GraphValue)
            else f"array{thing.shape}"
            if isinstance(thing, np.ndarray)
            else repr(thing)
        )

    names.update({x: name for name, x in graph.inputs.items() if not name.isdigit()})
    lines = [f"{graph.name}({', '.join(map(typed, graph.inputs.values()))}):"]
    for node in graph.nodes:
        call = f"{node.type}({', '.join(f'{name}={shown(given)}' for name, given in node.arguments.items())})"
        place = " > ".join(f"{scope.path} ({scope.kind})" for scope in node.scopes)
        lines.append(f"  {', '.join(map(typed, node.outputs))} = {call}  # {place or node.label}, {node.where}")
        lines += [f"    {line}" for body in node.bodies for line in _text(body, names).splitlines()]
    lines += [f"  next {name} = {names[graph.outputs[output]]}" for name, output in graph.state.items()]
    return "\n".join([*lines, f"  return {', '.join(f'{name}={names[y]}' for name, y in graph.outputs.items())}"])

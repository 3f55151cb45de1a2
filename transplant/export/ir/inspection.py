"""Prints the inference graph, and verifies what every pass must keep true of it."""

import itertools
from collections import defaultdict

from transplant.export.ir.graph import InferenceGraph, OpValue


def to_text(graph: InferenceGraph) -> str:
    numbers = itertools.count()
    names: dict[OpValue, str] = defaultdict(lambda: f"v{next(numbers)}")

    def read(value: OpValue) -> str:
        if not value.is_constant:
            return names[value]
        is_short = value.array.size <= (1 if value.array.dtype.kind == "f" else 8)
        return str(value.array.tolist()) if is_short else _type_of(value)

    def typed(values: list[OpValue]) -> str:
        return ", ".join(f"{names[value]}: {_type_of(value)}" for value in values)

    lines = [f"graph({typed(graph.inputs)}):"]
    for node in graph.nodes():
        attrs = [f"{name}={attr}" for name, attr in node.attrs.items() if _says_something(name, attr)]
        lines.append(
            f"  {typed(node.outputs)} = {node.op}({', '.join([*map(read, node.inputs), *attrs])})  # {node.layer}"
        )
        lines += [f"    {line}" for body in node.bodies for line in to_text(body).splitlines()]
    return "\n".join([*lines, f"  return {', '.join(map(read, graph.outputs))}"])


def _says_something(name: str, attr: object) -> bool:
    """Types and counts show in the values."""
    return bool(attr) and not name[0].isupper() and not name.endswith("type")


def _type_of(value: OpValue) -> str:
    sizes = ["..."] if value.shape is None else ["?" if size is None else str(size) for size in value.shape]
    return f"{value.dtype}[{', '.join(sizes)}]"


def verify(graph: InferenceGraph) -> None:
    nodes = graph.nodes()  # which refuses a cycle
    defined = {*graph.inputs, *(value for node in nodes for value in node.outputs)}
    for reader, values in [
        *((f"{node.op} in '{node.layer}'", node.inputs) for node in nodes),
        ("An output", graph.outputs),
    ]:
        for value in values:
            if value.is_constant and (value.array.shape, value.array.dtype.name) != (value.shape, value.dtype):
                raise ValueError(f"{reader} reads a constant that is no {_type_of(value)}.")
            if not value.is_constant and value not in defined:
                raise ValueError(f"{reader} reads a value that nothing in its graph computes.")
    for body in (body for node in nodes for body in node.bodies):
        verify(body)


def verify_replacement(replaced: dict[OpValue, OpValue]) -> None:
    for old, new in replaced.items():
        pairs = zip(old.shape or (), new.shape or (), strict=False)
        fits = None in (old.shape, new.shape) or (
            old.rank == new.rank and all(None in (a, b) or a == b for a, b in pairs)
        )
        if not fits or old.dtype != new.dtype:
            raise ValueError(f"It gives {_type_of(new)} in place of {_type_of(old)}.")

"""Keeps a model's state inside a .tflite file, in resource variables."""

from dataclasses import dataclass, field

import numpy as np

from transplant.export.ir.graph import Graph, Node, Value, constant
from transplant.export.lite.builtin_ops import Settings
from transplant.export.options import Signature


@dataclass(eq=False, repr=False)
class _InOrder(Graph):
    """Its nodes have effects, so they run as they are listed."""

    listed: list[Node] = field(default_factory=list)

    def nodes(self) -> list[Node]:
        return self.listed


def _builtin(op: str, inputs: list[Value], outputs: list[Value], settings: Settings | None = None) -> Node:
    return Node(op, inputs, {"settings": settings}, outputs, "state")


def _handle(name: str) -> Node:
    return _builtin("VAR_HANDLE", [], [Value("resource", ())], ("VarHandle", {"container": "", "sharedName": name}))


class KeptState:
    """Signatures share a state of one name. `reset` gives all their starting values."""

    def __init__(self) -> None:
        self.starts: dict[str, np.ndarray] = {}
        self._first_call, self.reset = _InOrder([], []), _InOrder([], [])

    def added_to(self, graph: Graph, signature: Signature) -> Graph:
        if not (starts := signature.options.state):
            return graph
        count, steps = len(starts), graph.nodes()
        before, after = [Node("CALL_ONCE", [], {"settings": None}, [], "state", [self._first_call])], []
        rows = zip(signature.names.inputs[-count:], graph.inputs[-count:], graph.outputs[-count:], starts, strict=True)
        for name, present, following, start in rows:
            if name not in self.starts:
                self.starts[name] = start.astype(present.dtype)
                for setting in (self._first_call, self.reset):
                    own = _handle(name)
                    setting.listed += [own, _builtin("ASSIGN_VARIABLE", [own.output, constant(self.starts[name])], [])]
            before += [handle := _handle(name), _builtin("READ_VARIABLE", [handle.output], [present])]
            after.append(_builtin("ASSIGN_VARIABLE", [handle.output, following], []))
        return _InOrder(graph.inputs[:-count], graph.outputs[:-count], graph.notes, [*before, *steps, *after])

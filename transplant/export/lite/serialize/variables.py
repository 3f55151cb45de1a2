"""Keeps a model's state inside a .tflite file, in resource variables."""

from dataclasses import dataclass, field

import numpy as np

from transplant.export.ir.graph import InferenceGraph, OpNode, OpValue, constant
from transplant.export.lite.builtin_ops import Settings
from transplant.export.options import Signature


@dataclass(eq=False, repr=False)
class _InOrder(InferenceGraph):
    """Its nodes have effects, so they run as they are listed."""

    listed: list[OpNode] = field(default_factory=list)

    def nodes(self) -> list[OpNode]:
        return self.listed


def _builtin(op: str, inputs: list[OpValue], outputs: list[OpValue], settings: Settings | None = None) -> OpNode:
    return OpNode(op, inputs, {"settings": settings}, outputs, "state")


def _handle(name: str) -> OpNode:
    return _builtin("VAR_HANDLE", [], [OpValue("resource", ())], ("VarHandle", {"container": "", "sharedName": name}))


class KeptState:
    """Signatures share a state of one name. `reset` gives all their starting values."""

    def __init__(self) -> None:
        self.starts: dict[str, np.ndarray] = {}
        self._first_call, self.reset = _InOrder([], []), _InOrder([], [])

    def added_to(self, graph: InferenceGraph, signature: Signature) -> InferenceGraph:
        if not (starts := signature.options.state):
            return graph
        count, steps = len(starts), graph.nodes()
        before, after = [OpNode("CALL_ONCE", [], {"settings": None}, [], "state", [self._first_call])], []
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

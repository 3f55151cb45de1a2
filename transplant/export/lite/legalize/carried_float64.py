"""Computes exactly with the float64 scalars that a loop, a branch or the state carries, such as `t` in `t += 0.1`.

    Less(AddV2(t, 0.1), 1.0)     ->     integer arithmetic on Bitcast(t, int64)

TFLite can hold a float64 tensor and pass it on, but has no arithmetic for it. So the bits are unpacked, each step is
done as in `doubles.py`, and a result that is carried on is packed again. This runs before the pass that would do these
steps in float32.
"""

import contextlib

from transplant.export.ir.graph import InferenceGraph, OpValue
from transplant.export.ir.passes import Pass
from transplant.export.ir.tracing import tracer, value_of
from transplant.export.lite.legalize import emulate_float64


def _compute_exactly(graph: InferenceGraph) -> None:
    nodes = graph.nodes()
    for body in (body for node in nodes for body in node.bodies):
        _compute_exactly(body)
    replaced: dict[OpValue, OpValue] = {}

    def handed_on(value: OpValue) -> OpValue:
        """A value that leaves the graph, or enters a loop or a branch."""
        value = replaced.get(value, value)
        if value.dtype != "float64" or value.shape != () or value.is_constant or emulate_float64.is_carried(value):
            return value
        if any(source.op == "Cast" and source.node.inputs[0].dtype == "float32" for source in _sources(value)):
            return value  # It is only as exact as the float32 tensor that it comes from.
        tracer().layer = value.node.layer
        with contextlib.suppress(emulate_float64.NotEmulated):
            return value_of(emulate_float64.packed(emulate_float64.read(value, {})))
        return value

    for node in nodes:
        node.inputs = [handed_on(value) if node.bodies else replaced.get(value, value) for value in node.inputs]
        if node.op not in (*emulate_float64.COMPARISONS, "Cast") or node.inputs[0].dtype != "float64":
            continue
        if not any(emulate_float64.is_carried(source) for value in node.inputs for source in _sources(value)):
            continue
        tracer().layer = node.layer
        with contextlib.suppress(emulate_float64.NotEmulated):
            if node.op != "Cast":
                replaced[node.output] = value_of(emulate_float64.truth_of(node.output, {}))
            elif not emulate_float64.is_carried(node.inputs[0]) and isinstance(
                exact := emulate_float64.size_in_integers(node), OpValue
            ):
                replaced[node.output] = exact
    graph.outputs = list(map(handed_on, graph.outputs))


def _sources(value: OpValue) -> list[OpValue]:
    """The value, and all float64 values that it is computed from."""
    found = [value]
    for own in found:  # The list grows.
        if own.node and not emulate_float64.is_carried(own):
            found += [source for source in own.node.inputs if source.dtype == "float64" and source not in found]
    return found


CARRIED_DOUBLES = Pass("carried doubles", "AddV2(t, 0.1) in float64 -> int64 arithmetic on its bits", _compute_exactly)

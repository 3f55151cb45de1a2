"""Dense layers that read one tensor, such as a transformer's Q, K and V, as one product."""

import itertools
from collections import defaultdict

import numpy as np

from transplant._support.trees import as_list
from transplant.export.ir.graph import InferenceGraph, OpNode, OpValue, constant
from transplant.export.ir.passes import Pass
from transplant.export.ir.tracing import fused, trace, tracer

_MAX_ELEMENTS = 2**20  # of a kernel; a larger product keeps the threads busy alone, and the copy takes memory


def _can_merge(node: OpNode) -> bool:
    if node.op != "Dense" or node.attrs or not all(x.is_constant for x in node.inputs[1:]):
        return False
    return node.inputs[1].uses == 1 and 0 < node.inputs[1].array.size <= _MAX_ELEMENTS and node.output.rank > 1


def _merge(graph: InferenceGraph) -> None:
    graph.count_uses()
    readers, replaced = defaultdict[OpValue, list[OpNode]](list), dict[OpValue, OpValue]()
    for node in filter(_can_merge, graph.nodes()):
        readers[node.inputs[0]].append(node)
    for x, nodes in ((x, nodes) for x, nodes in readers.items() if nodes[1:]):
        tracer().layer = nodes[0].layer
        weights = [constant(np.concatenate([node.inputs[place].array for node in nodes], -1)) for place in (1, 2)]
        ends = np.cumsum([0, *(node.output.shape[-1] for node in nodes)]).tolist()
        whole = fused("Dense", [x, *weights], (*x.shape[:-1], ends[-1]))
        parts = trace(lambda y, ends=ends: [y[..., start:stop] for start, stop in itertools.pairwise(ends)], whole)
        replaced |= {node.output: part for node, part in zip(nodes, as_list(parts), strict=True)}
    for node in InferenceGraph([], [*graph.outputs, *replaced.values()]).nodes():
        node.inputs = [replaced.get(x, x) for x in node.inputs]
    graph.outputs = [replaced.get(y, y) for y in graph.outputs]


MERGED_PRODUCTS = Pass("merged-products", "Dense(x, a), Dense(x, b) -> the halves of Dense(x, [a, b])", _merge)

"""Merges dense layers that read the same tensor, such as a transformer's Q, K and V, into one larger product."""

import itertools
from collections import defaultdict

import numpy as np

from transplant._support.trees import as_list
from transplant.export.ir.graph import InferenceGraph, OpNode, OpValue, constant
from transplant.export.ir.passes import Pass
from transplant.export.ir.tracing import make_op, trace, tracer

# A larger kernel keeps the threads busy on its own, and the merged copy would take too much memory.
_MAX_KERNEL_ELEMENTS = 2**20


def _can_merge(node: OpNode) -> bool:
    """Returns whether the node is a dense layer without an activation, with small, constant, untied weights."""
    if node.op != "Dense" or node.attrs or not all(x.is_constant for x in node.inputs[1:]):
        return False
    return node.inputs[1].uses == 1 and 0 < node.inputs[1].array.size <= _MAX_KERNEL_ELEMENTS and node.output.rank > 1


def _merge_dense_layers(graph: InferenceGraph) -> None:
    """Concatenates the weights of the dense layers that share an input, and slices each one's result from the product.

    Each output column depends only on its own column of the kernel, so the numbers are the same.

    Example:
        Dense(x, a), Dense(x, b)  ->  y[..., :n], y[..., n:], with y = Dense(x, Concat(a, b))
    """
    graph.count_uses()
    readers: dict[OpValue, list[OpNode]] = defaultdict(list)
    for node in filter(_can_merge, graph.nodes()):
        readers[node.inputs[0]].append(node)
    replaced: dict[OpValue, OpValue] = {}
    for x, nodes in readers.items():
        if len(nodes) > 1:
            replaced.update(zip((node.output for node in nodes), _merged_results(x, nodes), strict=True))
    # The new nodes are visited too, because one merged layer may read the result of another.
    for node in InferenceGraph([], [*graph.outputs, *replaced.values()]).nodes():
        node.inputs = [replaced.get(x, x) for x in node.inputs]
    graph.outputs = [replaced.get(y, y) for y in graph.outputs]


def _merged_results(x: OpValue, nodes: list[OpNode]) -> list[OpValue]:
    """Emits one dense layer on `x` for all these nodes, and returns the slice that replaces each."""
    tracer().layer = nodes[0].layer
    kernel = constant(np.concatenate([node.inputs[1].array for node in nodes], -1))
    bias = constant(np.concatenate([node.inputs[2].array for node in nodes], -1))
    offsets = np.cumsum([0, *(node.output.shape[-1] for node in nodes)]).tolist()
    merged = make_op("Dense", [x, kernel, bias], (*x.shape[:-1], offsets[-1]))
    return as_list(trace(lambda y: [y[..., start:stop] for start, stop in itertools.pairwise(offsets)], merged))


MERGE_MATMULS = Pass("merge-matmuls", "Dense(x, a), Dense(x, b) -> the halves of Dense(x, [a, b])", _merge_dense_layers)

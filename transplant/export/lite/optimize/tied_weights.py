"""A weight that one layer reads as it is, and another transposed, would be stored twice."""

from collections.abc import Sequence

from transplant.export.ir.graph import InferenceGraph, OpNode, OpValue, constant
from transplant.export.ir.weights import DistinctArrays

_SMALLEST = 2**12  # elements


def store_ties_once(graphs: Sequence[InferenceGraph]) -> None:
    """FULLY_CONNECTED(x, transposed weight, bias) -> ADD(BATCH_MATMUL(x, weight), bias), in place."""
    stored = DistinctArrays()
    for node in [node for graph in graphs for node in graph.all_nodes() if node.op in ("FULLY_CONNECTED", "GATHER")]:
        weight = node.inputs[node.op != "GATHER"]
        if not weight.is_constant or weight.dtype != "float32" or weight.array.size < _SMALLEST:
            continue
        if node.op == "GATHER" or stored.find(weight.array) is not None or stored.find(weight.array.T) is None:
            stored.add(weight.array)
            continue
        x, _, bias = node.inputs
        result, activation = OpValue("float32", node.output.shape), node.attrs["settings"][1]["fusedActivationFunction"]
        OpNode("BATCH_MATMUL", [x, constant(weight.array.T)], {"settings": ("BatchMatMul", {})}, [result], node.layer)
        node.op, node.inputs, node.attrs = (
            "ADD",
            [result, bias],
            {"settings": ("Add", {"fusedActivationFunction": activation})},
        )

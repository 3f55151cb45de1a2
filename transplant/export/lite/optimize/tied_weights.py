"""Stores a tied weight once, where one layer reads it as it is and another reads its transpose.

The writer stores equal arrays once, but a matrix and its transpose are different arrays. FULLY_CONNECTED takes its
kernel as [out, in]. BATCH_MATMUL computes the same product from [in, out], so it can read the array that is already
stored:

    FULLY_CONNECTED(x, w.T, bias, activation)  ->  ADD(BATCH_MATMUL(x, w), bias, activation)

The pass runs on builtins and after quantization, because only then is it known which arrays the file will hold.
"""

import functools

from transplant.export.ir.graph import InferenceGraph, OpValue, constant
from transplant.export.ir.passes import Pass
from transplant.export.ir.weights import DistinctArrays
from transplant.export.lite.builtin_node import BuiltinNode, BuiltinOptions, builtin_value

_MIN_SIZE = 2**12  # elements; a smaller weight is not worth a second operator
_MATMUL_RANKS = range(2, 6)  # BATCH_MATMUL takes only these, while FULLY_CONNECTED takes any
_WEIGHT_INPUT = {"FULLY_CONNECTED": 1, "GATHER": 0}


def tied_weights(stored: DistinctArrays) -> Pass:
    """Return the pass. It adds the weights that it meets to `stored`, which all signatures of a file must share."""
    example = "FULLY_CONNECTED(x, w.T, bias) -> ADD(BATCH_MATMUL(x, w), bias), where w is stored already"
    return Pass("tied-weights", example, functools.partial(_share_transposed_weights, stored=stored))


def _share_transposed_weights(graph: InferenceGraph, stored: DistinctArrays) -> None:
    """Rewrite each dense layer whose kernel is not stored yet, while the transpose of that kernel is."""
    for node in list(graph.all_nodes()):
        if not isinstance(node, BuiltinNode) or node.op not in _WEIGHT_INPUT:
            continue
        weight = node.inputs[_WEIGHT_INPUT[node.op]]
        if not weight.is_constant or weight.dtype != "float32" or weight.array.size < _MIN_SIZE:
            continue
        can_be_matmul = node.op == "FULLY_CONNECTED" and node.inputs[0].rank in _MATMUL_RANKS
        if can_be_matmul and _only_transpose_is_stored(weight, stored):
            _rewrite_as_matmul(node)
        else:
            stored.add(weight.array)


def _only_transpose_is_stored(weight: OpValue, stored: DistinctArrays) -> bool:
    return stored.find(weight.array) is None and stored.find(weight.array.T) is not None


def _rewrite_as_matmul(dense: BuiltinNode) -> None:
    """Turn a FULLY_CONNECTED node into the ADD of a new BATCH_MATMUL and the bias. Its output stays the same value."""
    x, kernel, bias = dense.inputs
    no_transposes = BuiltinOptions("BatchMatMul", {"adjX": False, "adjY": False})
    operands = [x, constant(kernel.array.T)]
    product = builtin_value("BATCH_MATMUL", operands, "float32", dense.output.shape, dense.layer, no_transposes)
    dense.options = BuiltinOptions("Add", {"fusedActivationFunction": dense.option("fusedActivationFunction")})
    dense.op = "ADD"
    dense.inputs = [product, bias]

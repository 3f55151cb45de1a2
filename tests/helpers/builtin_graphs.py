"""Builds small graphs of TFLite builtins by hand, for tests of the code that runs after selection."""

import numpy as np

from transplant.export.ir.graph import InferenceGraph, OpValue, constant
from transplant.export.lite.builtin_node import BuiltinOptions, builtin_value
from transplant.export.lite.runtime.signatures import run_content
from transplant.export.lite.serialize.flatbuffer import content_of
from transplant.export.options import SERVING

RELU = 1  # the schema's code for this fused activation


def floats(*shape):
    """Return a new float32 input."""
    return OpValue("float32", shape)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def unary(op, x, layer="layer"):
    return builtin_value(op, [x], x.dtype, x.shape, layer)


def dense(x, kernel, activation=0, layer="dense"):
    """Return the output of a FULLY_CONNECTED with this [out, in] kernel, and a bias of ones."""
    options = BuiltinOptions("FullyConnected", {"keepNumDims": x.rank != 2, "fusedActivationFunction": activation})
    inputs = [x, constant(kernel), constant(np.ones(len(kernel), "float32"))]
    return builtin_value("FULLY_CONNECTED", inputs, "float32", (*x.shape[:-1], len(kernel)), layer, options)


def lookup(table, ids, layer="table"):
    options = BuiltinOptions("Gather", {"axis": 0, "batchDims": 0})
    return builtin_value("GATHER", [constant(table), ids], "float32", (*ids.shape, table.shape[1]), layer, options)


def graph_of(x, *outputs):
    return InferenceGraph([x], list(outputs))


def ops_of(graph):
    return [node.op for node in graph.all_nodes()]


def run_graph(graph, array):
    """Run a graph of one input in LiteRT, in this process, and return its first output."""
    return run_content(content_of(graph), SERVING, {"0": array})["0"]

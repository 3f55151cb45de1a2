"""Selection makes builtin nodes, and each of those needs a version and a release."""

import numpy as np
import pytest
import tensorflow as tf
from helpers.builtin_graphs import RELU, dense, floats, graph_of, noise, unary

from transplant.export.ir.graph import OpValue, constant
from transplant.export.ir.passes import Rewriter
from transplant.export.ir.tracing import OperatorTracer, make_op, trace
from transplant.export.lite.builtin_node import BuiltinNode
from transplant.export.lite.builtin_ops import BUILTINS
from transplant.export.lite.selection import SELECTION
from transplant.export.lite.versions import must_support_older_than, oldest_release_for, operator_version

pytestmark = pytest.mark.unit


def selected(x, build):
    with OperatorTracer().as_default():
        graph = graph_of(x, build(x))
        Rewriter().run(graph, [[SELECTION]])
    return graph.outputs[0].node


def test_a_convolution_gets_its_options_and_the_layout_of_its_kernel():
    weights = [constant(noise(2, 3, 4, 5)), constant(noise(5))]
    attrs = {"strides": (2, 1), "dilations": (1, 1), "padding": "SAME", "activation": "Relu"}
    node = selected(floats(1, 8, 8, 4), lambda x: make_op("Conv", [x, *weights], (1, 4, 8, 5), **attrs))
    assert isinstance(node, BuiltinNode) and (node.op, node.inputs[1].shape) == ("CONV_2D", (5, 2, 3, 4))
    assert [node.option(name) for name in ("strideH", "strideW", "fusedActivationFunction")] == [2, 1, RELU]


@pytest.mark.parametrize(
    ("x", "function"),
    [
        (OpValue("float64", (2,)), tf.sin),
        (floats(1, 2, 1, 2, 1), lambda x: x < 0),
        (OpValue("complex64", (4,)), tf.signal.fft),  # its name, FFT, looks like a builtin's
    ],
)
def test_what_no_kernel_takes_stays_a_tensorflow_operator(x, function):
    assert not isinstance(selected(x, lambda x: trace(function, x)), BuiltinNode)


def test_selection_cannot_match_its_own_results():
    assert not BUILTINS.keys() & {builtin.name for builtin in BUILTINS.values()}


def test_copies_of_a_builtin_are_builtins_with_their_own_options():
    node = dense(floats(2, 3), noise(4, 3)).node
    changed = node.copy().with_options(fusedActivationFunction=RELU)
    assert isinstance(changed, BuiltinNode) and changed.output.node is changed and node.output.node is node
    assert node.printed_attributes() == ["FullyConnectedOptions(keepNumDims=False, fusedActivationFunction=0)"]
    assert changed.option("fusedActivationFunction") == RELU


def hybrid_dense(scale_count):
    node = dense(floats(2, 3), np.ones((4, 3), "int8")).node
    node.inputs[1].scales = np.ones(scale_count, "float32")
    return node


@pytest.mark.parametrize(
    ("node", "version", "release"),
    [
        (dense(floats(2, 3), noise(4, 3)).node, 1, "2.9.0"),
        (dense(floats(2, 5, 3), noise(4, 3)).node, 5, "2.9.0"),
        (hybrid_dense(1), 9, "2.9.0"),
        (hybrid_dense(4), 12, "2.17.0"),
        (unary("SIGN", floats(2)).node, 1, "2.11.0"),
        (unary("SIGN", OpValue("int32", (2,))).node, 2, "2.12.0"),
    ],
)
def test_versions_and_releases(node, version, release):
    assert (operator_version(node), oldest_release_for(node)) == (version, release)


@pytest.mark.parametrize(("asked", "expected"), [(None, False), ("2.9", True), ("2.17", False), ("2.17.1", False)])
def test_releases_compare_as_numbers(asked, expected):
    assert must_support_older_than("2.17.0", asked) is expected

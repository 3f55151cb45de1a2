"""Graph-in, graph-out tests for the export passes. They need no Keras model and write no file.

A case traces a TensorFlow function into an inference graph, runs passes on it, and looks at the operators that are
left. It also replays the graph before and after, and compares the numbers.

    becomes("Abs", lambda x: tf.abs(-x), (2, 3)).check(MAGNITUDES)

An input is a shape, for random float32 numbers; a `Random`, for another dtype; or an array with the numbers to use.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
import tensorflow as tf

from transplant.export.ir.graph import InferenceGraph, OpValue, constant
from transplant.export.ir.inspection import to_text, verify
from transplant.export.ir.passes import Rewriter
from transplant.export.ir.replay import replay
from transplant.export.ir.tracing import OperatorTracer, make_op, tensor_of, trace, value_of

DYNAMIC_SIZE = 5  # An axis that is None has this length when the graph runs.
# TensorFlow's optimizer is off, so that the graph runs as it is written.
_SESSION_CONFIG = tf.compat.v1.ConfigProto(inter_op_parallelism_threads=1, intra_op_parallelism_threads=1)
_SESSION_CONFIG.graph_options.rewrite_options.disable_meta_optimizer = True
_SESSION_CONFIG.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0


class Random(NamedTuple):
    """An input of random numbers. Integers are from 0 to 2, so that they can be indices."""

    shape: tuple
    dtype: str = "float32"

    def draw(self, rng):
        shape = [DYNAMIC_SIZE if size is None else size for size in self.shape]
        if self.dtype == "bool":
            return rng.random(shape) < 0.5
        return (rng.integers(0, 3, shape) if "int" in self.dtype else rng.normal(size=shape)).astype(self.dtype)


def weights(*shape):
    """Returns random float32 numbers, which are the same for the same shape."""
    return np.random.default_rng(shape).normal(size=shape).astype("float32")


def fused_op(op, *inputs, shape=None, **attrs):
    """Calls one of the inference graph's own operators in a traced function. By default it keeps the shape."""
    values = [constant(x) if isinstance(x, np.ndarray) else value_of(x) for x in inputs]
    return tensor_of(make_op(op, values, shape or values[0].shape, **attrs))


def operators(graph):
    return [node.op for node in graph.nodes()]


class Rewritten(NamedTuple):
    graph: InferenceGraph
    operators_before: list
    is_changed: bool


def rewrite(function, inputs, passes, prepare=(), max_rank=8, tolerance=1e-5, reference=None):
    """Traces the function and runs the passes on it. It fails unless the graph still computes the same numbers.

    Args:
        function: A function of tensors.
        inputs: Its inputs, as the module's docstring describes them.
        passes: The passes under test, which take turns as one step of a pipeline.
        prepare: The passes that run first, to make the graph that the others expect.
        max_rank: The most axes that the target takes.
        tolerance: The error allowed in a float output, relative to its largest number.
        reference: A function that gives the expected outputs, where TensorFlow cannot run the graph as it was traced.
    """
    rng = np.random.default_rng(0)
    inputs = [x if isinstance(x, Random | np.ndarray) else Random(x) for x in inputs]
    arrays = [x.draw(rng) if isinstance(x, Random) else x for x in inputs]
    values = [OpValue(np.dtype(x.dtype).name, x.shape) for x in inputs]
    runnable = tf.Graph()

    def replayed(graph):
        with runnable.as_default():
            tensors = [
                tf.compat.v1.placeholder_with_default(np.asarray(array, x.dtype), x.shape)
                for array, x in zip(arrays, graph.inputs, strict=True)
            ]
            return replay(graph, tensors, lambda value: tf.constant(value.array))

    tracer = OperatorTracer(0, max_rank)
    with tracer.as_default():
        graph = InferenceGraph(values, tf.nest.flatten(trace(function, *values)))
        if prepare:
            Rewriter().run(graph, [list(prepare)])
    operators_before, text_before = operators(graph), to_text(graph)
    if reference:
        with runnable.as_default():
            before = tf.nest.flatten(reference(*map(tf.constant, arrays)))
    else:
        before = replayed(graph)
    with tracer.as_default():
        Rewriter().run(graph, [list(passes)])
    verify(graph)
    is_changed = to_text(graph) != text_before
    if is_changed:
        after = replayed(graph)
        with tf.compat.v1.Session(graph=runnable, config=_SESSION_CONFIG) as session:
            for expected, found in zip(*session.run([before, after]), strict=True):
                _assert_close(np.asarray(found), np.asarray(expected), tolerance)
    return Rewritten(graph, operators_before, is_changed)


def _assert_close(found, expected, tolerance):
    assert found.shape == expected.shape
    if expected.dtype.kind == "f":
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * scale)
    else:
        np.testing.assert_array_equal(found, expected)


class Case(NamedTuple):
    """A function with its inputs, and an assertion about the rewritten graph."""

    function: Callable
    inputs: tuple
    verdict: Callable

    def check(self, *passes, **options):
        """Runs the case, and returns the graph. The options are those of `rewrite`."""
        result = rewrite(self.function, self.inputs, passes, **options)
        self.verdict(result)
        return result.graph


def becomes(names, function, *inputs):
    """The passes must change the graph, and leave exactly these operators, in this order."""

    def verdict(result):
        assert " ".join(operators(result.graph)) == names, to_text(result.graph)
        assert result.is_changed

    return Case(function, inputs, verdict)


def removes(name, function, *inputs):
    """The graph must have this operator before the passes, and not after them."""

    def verdict(result):
        assert name in result.operators_before
        assert name not in operators(result.graph)

    return Case(function, inputs, verdict)


def adds(name, function, *inputs):
    """The graph must have more operators of this name after the passes than before."""

    def verdict(result):
        assert operators(result.graph).count(name) > result.operators_before.count(name)

    return Case(function, inputs, verdict)


def unchanged(function, *inputs):
    """A near miss: the passes must leave the graph as it is."""

    def verdict(result):
        assert not result.is_changed, to_text(result.graph)

    return Case(function, inputs, verdict)


def cases(**named):
    """Parametrizes a test's argument `case` with these cases, under their names."""
    return pytest.mark.parametrize("case", named.values(), ids=named)

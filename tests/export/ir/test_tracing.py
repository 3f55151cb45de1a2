"""TensorFlow calls become nodes, passes rewrite those, and replaying gives TensorFlow operators again."""

import numpy as np
import pytest
import tensorflow as tf

from transplant.errors import InternalError
from transplant.export.ir.graph import InferenceGraph, OpValue, constant
from transplant.export.ir.passes import Pass, Rewriter
from transplant.export.ir.replay import replay
from transplant.export.ir.tracing import OperatorTracer, make_op, refine_shape, trace

pytestmark = pytest.mark.unit


def traced(function, shape=(None, 3), max_unrolled_steps=0):
    x = OpValue("float32", shape)
    with OperatorTracer(max_unrolled_steps).as_default():
        return InferenceGraph([x], [trace(function, x)])


def ops_of(graph):
    return [node.op for node in graph.all_nodes()]


def doubled_three_times(x):
    return tf.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, y * 2), (0, x))[1]


def test_constants_are_folded_and_identities_vanish():
    graph = traced(lambda x: tf.stop_gradient(x) * (tf.constant(2.0) + 1))
    assert ops_of(graph) == ["Mul"] and graph.outputs[0].node.inputs[1].array == 3


def test_a_static_length_is_folded_and_a_dynamic_one_is_not():
    assert traced(lambda x: tf.shape(x)[1]).outputs[0].array == 3
    assert ops_of(traced(lambda x: tf.shape(x)[0])) == ["Shape", "StridedSlice"]


def test_gathering_every_row_does_not_copy_a_table():
    table = constant(np.ones((40, 8), "float32"))
    with OperatorTracer().as_default():
        assert np.shares_memory(trace(lambda t: tf.gather(t, tf.range(40)), table).array, table.array)


def test_a_loop_is_unrolled_only_within_the_limit():
    assert ops_of(traced(doubled_three_times, max_unrolled_steps=4)) == ["Mul", "Mul", "Mul"]
    assert ops_of(traced(doubled_three_times, max_unrolled_steps=3))[0] == "While"


def test_an_assertion_that_a_result_waits_for_is_kept():
    def checked(x):
        with tf.control_dependencies([tf.raw_ops.Assert(condition=x[0, 0] > 0, data=["must be positive"])]):
            return tf.identity(x)

    node = traced(checked).outputs[0].node
    assert (node.op, node.attrs["message"]) == ("Require", "must be positive")


@pytest.mark.parametrize(
    ("known", "learned", "expected"),
    [((None, 3), (2, None), (2, 3)), (None, (2, None), (2, None)), ((None, 3), (2,), (None, 3))],
)
def test_refining_a_shape(known, learned, expected):
    value = OpValue("float32", known)
    refine_shape(value, learned)
    assert value.shape == expected


def rewritten(graph, *passes, limit=np.inf):
    rewriting = Rewriter(limit)
    with OperatorTracer().as_default():
        rewriting.run(graph, [list(passes)])
    return rewriting.log


def replacing(old, new):
    graph_pass = Pass(f"{old}-to-{new}", "")
    graph_pass.on(old)(lambda node: node.becomes(new, node.inputs))
    return graph_pass


def test_the_passes_of_a_step_take_turns_also_inside_bodies():
    graph = traced(lambda x: tf.cond(x[0, 0] > 0, lambda: tf.sin(x), lambda: x))
    log = rewritten(graph, replacing("Cos", "Tanh"), replacing("Sin", "Cos"))
    assert ops_of(graph)[-2:] == ["If", "Tanh"]
    assert ["Sin-to-Cos" in log[0], "Cos-to-Tanh" in log[1], len(log)] == [True, True, 2]


@pytest.mark.parametrize(("limit", "expected"), [(0, ["Sin", "Sin"]), (1, ["Cos", "Sin"]), (2, ["Cos", "Cos"])])
def test_rewriting_stops_at_its_limit(limit, expected):
    graph = traced(lambda x: tf.sin(tf.sin(x)))
    rewritten(graph, replacing("Sin", "Cos"), limit=limit)
    assert ops_of(graph) == expected


def test_passes_that_undo_each_other_are_stopped():
    with pytest.raises(InternalError, match="still change the graph"):
        rewritten(traced(tf.sin), replacing("Sin", "Cos"), replacing("Cos", "Sin"))


def test_a_dense_layer_is_replayed_on_the_table_that_it_is_tied_to():
    table, ids = np.ones((5, 3), "float32"), OpValue("int32", (2,))
    with OperatorTracer().as_default():
        rows = trace(tf.gather, constant(table), ids)
        scores = make_op("Dense", [rows, constant(table.T), constant(np.zeros(5, "float32"))], (2, 5))
    matrices = []

    def read(value):
        if value.rank == 2:
            matrices.append(value.shape)
        return tf.constant(value.array)

    with tf.Graph().as_default():
        (result,) = replay(InferenceGraph([ids], [scores]), [tf.constant([0, 1])], read)
    assert matrices == [(5, 3)] and result.shape == (2, 5)

"""Each private name of TensorFlow that `tensorflow_private` wraps still does what transplant needs of it."""

import numpy as np
import pytest
import tensorflow as tf

from transplant._support import tensorflow_private as private

pytestmark = pytest.mark.unit


@pytest.fixture(scope="module")
def graph():
    with private.FuncGraph("test").as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, [], "x")
        tf.cond(x > 0, lambda: tf.sin(x), lambda: tf.cos(x))
        tf.while_loop(lambda y: y < 9, lambda y: [tf.exp(y)], [x])
        tf.function(lambda y: tf.tanh(y), autograph=False)(x)
    return graph


def operator_of(graph, ending):
    (op,) = (op for op in graph.get_operations() if op.type.endswith(ending))
    return op


def types_in(function):
    return {op.type for op in function.get_operations()}


@pytest.mark.parametrize(
    ("ending", "attribute", "inner"),
    [("If", "then_branch", "Sin"), ("If", "else_branch", "Cos"), ("While", "cond", "Less"), ("While", "body", "Exp")],
)
def test_branches_and_loops_keep_their_traced_graphs(graph, ending, attribute, inner, monkeypatch):
    monkeypatch.setattr(private, "get_func_graph", None)  # It must not fall back to the serialized function.
    assert inner in types_in(private.function_of(operator_of(graph, ending), attribute, []))


def test_a_called_function_is_rebuilt(graph):
    call = operator_of(graph, "PartitionedCall")
    assert "Tanh" in types_in(private.function_of(call, "f", call.inputs))


def test_inner_operators(graph):
    inner = private.inner_operators(graph)
    assert {"Sin", "Cos", "Exp", "Tanh"} <= inner and "Greater" not in inner


def test_an_operator_runs_at_once_while_tracing():
    with private.FuncGraph("test").as_default() as graph:
        assert private.execute_eagerly("Neg", 1, [np.float32(2)], {"T": tf.float32}) == [-2]
    assert graph.get_operations() == []


def test_numbers_are_not_copied():
    tensor = tf.constant([1.5, 2.5])
    assert np.shares_memory(private.numpy_view(tensor), private.numpy_view(tensor))
    assert private.numpy_view(tf.Variable([7], dtype=tf.int64).handle).tolist() == [7]


def test_an_operator_is_added_by_name():
    with private.FuncGraph("test").as_default():
        result = private.apply_op("LeakyRelu", features=tf.constant(1.0), alpha=0.5)
    assert (result.op.type, result.op.get_attr("alpha")) == ("LeakyRelu", 0.5)


def test_definitions_and_attribute_values():
    definition = private.definition_of("LeakyRelu")
    assert [argument.name for argument in definition.input_arg] == ["features"]
    (alpha,) = (attribute for attribute in definition.attr if attribute.name == "alpha")
    assert private.value_to_attr_value(0.5, alpha.type, alpha.name).f == 0.5


def test_the_saved_model_message():
    message = private.SavedModel()
    message.meta_graphs.add().graph_def.node.add(op="Neg")
    assert private.SavedModel.FromString(message.SerializeToString()).meta_graphs[0].graph_def.node[0].op == "Neg"

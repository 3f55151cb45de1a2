"""What is computed twice is computed once, and what only looks the same stays apart."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers.export_checks import GRAPH_FILES, Function, chain, check, of_functions, optimized_nodes, randomized
from keras import layers as L

X = ((None, 5, 3), "float32")


def twice(function):
    return of_functions({"first": function, "second": function}, X)


@pytest.mark.parametrize("file", GRAPH_FILES)
def test_a_repeated_chain_is_computed_once(file, tmp_path):
    model = twice(lambda x: tf.sin(tf.cumsum(x * [1.5, -2.0, 3.0], axis=1)))
    check(model, tmp_path / file)
    assert [len(optimized_nodes(model, op)) for op in ("Mul", "Cumsum", "Sin")] == [1, 1, 1]


@pytest.mark.parametrize("file", GRAPH_FILES)
def test_each_result_of_a_merged_node_keeps_its_readers(file, tmp_path):
    model = chain(X[0], Function(lambda x: tf.split(x, 3, 2)[0] - tf.split(x, 3, 2)[2]))
    check(model, tmp_path / file)
    assert len(optimized_nodes(model, "Split")) == 1


def test_a_shared_layer_merges_and_one_with_other_weights_does_not(tmp_path):
    x, shared = keras.Input((11,), name="x"), L.Dense(13)
    model = randomized(keras.Model(x, L.Concatenate()([shared(x), L.Dense(13)(x), shared(x)])))
    check(model, tmp_path / "model.tflite")
    assert len(optimized_nodes(model, "Dense")) == 2


@pytest.mark.parametrize(
    ("op", "first", "second"),
    [
        ("Cumsum", lambda x: tf.cumsum(x, 1), lambda x: tf.cumsum(x, 1, reverse=True)),
        ("Cumsum", lambda x: tf.cumsum(x, 1), lambda x: tf.cumsum(x, 2)),
        ("Sub", lambda x: x - tf.sin(x), lambda x: tf.sin(x) - x),
        ("Mul", lambda x: x[:, :3] * [2.0, 3.0, 4.0], lambda x: x[:, :3] * [[2.0], [3.0], [4.0]]),
        ("RealDiv", lambda x: x / np.zeros(3, "float32"), lambda x: x / -np.zeros(3, "float32")),
    ],
    ids=["attribute", "constant", "order", "shape of a constant", "sign of zero"],
)
def test_lookalikes_stay_apart(op, first, second, tmp_path):
    model = of_functions({"first": first, "second": second}, X)
    check(model, tmp_path / "model.tflite")
    assert len(optimized_nodes(model, op)) == 2


@pytest.mark.parametrize(
    ("op", "noise"),
    [
        ("RandomUniform", tf.random.uniform),
        ("StatelessRandomUniformV2", lambda shape: tf.random.stateless_uniform(shape, [1, 2])),
    ],
)
def test_random_numbers_are_drawn_twice(op, noise):
    assert len(optimized_nodes(twice(lambda x: x + noise(tf.shape(x))), op)) == 2


def looped(step):
    return lambda x: tf.while_loop(lambda i, *_: i < 3, lambda i, a, b: (i + 1, step(a), step(a)), (0, x, x))[2]


@pytest.mark.parametrize("file", GRAPH_FILES)
def test_loops_stay_apart_and_merge_inside(file, tmp_path):
    model = of_functions({"sines": looped(tf.sin), "cosines": looped(tf.cos)}, X)
    check(model, tmp_path / file)
    bodies = [[node.op for node in loop.bodies[1].nodes()] for loop in optimized_nodes(model, "While")]
    assert [(ops.count("Sin"), ops.count("Cos")) for ops in bodies] == [(1, 0), (0, 1)]


@pytest.mark.parametrize("file", GRAPH_FILES)
def test_recurrent_layers_keep_their_own_lists(file, tmp_path):
    x = keras.Input((None, 3), name="x")
    model = randomized(keras.Model(x, L.Subtract()([L.GRU(5, return_sequences=True)(x) for _ in range(2)])))
    check(model, tmp_path / file)
    assert len(optimized_nodes(model, "TensorListReserve")) == 2

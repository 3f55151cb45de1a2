"""Each private name of Keras that `keras_private` wraps still does what transplant needs of it."""

import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf

from transplant._support import keras_private as private
from transplant._support.tensorflow_private import numpy_view

pytestmark = pytest.mark.unit

LARGE = (64, 64)


def test_a_layer_of_another_float_type_casts_its_input_itself():
    x, wide = keras.Input((None, 3)), keras.layers.GlobalAveragePooling1D(dtype="float64")
    model = keras.Model(x, private.call_without_casts(wide, [x], {}))
    assert model.operations[1:] == [wide]
    assert model(np.ones((1, 5, 3), "float32")).dtype == model.output.dtype == "float64"


def test_the_calls_of_a_model_are_in_order():
    x, first, second = keras.Input((3,)), keras.layers.ReLU(), keras.layers.Identity()
    hidden = first(x)
    y = second(hidden)
    assert isinstance(private.node_of(y), private.Node) and private.node_of(y).operation is second
    assert private.has_node(y) and not private.has_node(keras.KerasTensor((3,)))
    assert private.calls_in(keras.Model(x, y)) == [(first, [x], [hidden]), (second, [hidden], [y])]
    assert private.calls_in(keras.Model()) == []


def test_layers_are_replaced_in_a_sequential_model():
    model = keras.Sequential([keras.Input((1,)), keras.layers.ReLU(), keras.layers.ReLU()])
    assert isinstance(private.functional_of(model), keras.Function)
    assert private.run_layers(model, tf.constant(-5.0), lambda layer: lambda given: given + 1) == -3


def test_an_activation_is_freed_after_its_last_reader():
    results, alive = [], []

    class Doubling(keras.layers.Layer):
        def call(self, x):
            alive.append([result() is not None for result in results])
            results.append(weakref.ref(y := 2 * x))
            return y

    tensors = [keras.Input((3,))]
    for _ in range(5):
        tensors.append(Doubling()(tensors[-1]))
    model = keras.Model(tensors[0], [keras.layers.Add()([tensors[5], tensors[1], tensors[1]]), tensors[2]])
    results.clear()
    with private.activations_freed(model):
        total, second = model(tf.ones((1, 3)))
    assert (total[0, 0], second[0, 0]) == (36, 4)
    assert alive[-1] == [True, True, False, True]


def test_inner_layers():
    layer = keras.layers.LSTM(2)
    assert private.inner_layers(layer) == [layer, layer.cell]
    assert private.inner_layers(print) == []


def test_masks():
    x = keras.Input((3,), dtype="int32")
    assert private.is_masked(keras.layers.Embedding(4, 2, mask_zero=True)(x)) and not private.is_masked(x)


def test_a_connected_layer_replaces_the_one_that_made_a_tensor():
    x, replacement, reader = keras.Input((3,)), keras.layers.ReLU(), keras.layers.Identity()
    hidden = keras.layers.Identity()(x)
    y = reader(hidden)
    private.connect(replacement, [x], {}, [hidden])
    assert keras.Model(x, y).layers[1:] == [replacement, reader]


def test_forgotten_calls():
    layer, x = keras.layers.ReLU(), keras.Input((3,))
    layer(keras.Input((2,)))
    private.forget_calls(layer)
    y = layer(x)
    assert layer.input is x and layer.output is y


def test_only_small_and_unassigned_variables_are_initialized():
    initialized = []

    def initializer(shape, dtype):
        initialized.append(tuple(shape))
        return tf.fill(shape, 5.0)

    with private.deferred_initialization():
        keras.Variable(initializer, (2,), "float32")
        assigned = keras.Variable(initializer, LARGE, "float32")
        unassigned = keras.Variable(initializer, (64, 65), "float32")
        assigned.assign(np.ones(LARGE, "float32"))
        assert initialized == [(2,)]
    assert initialized == [(2,), (64, 65)]
    assert (assigned.numpy() == 1).all() and (unassigned.numpy() == 5).all()


def test_equal_variables_share_memory_until_one_is_written():
    values = np.arange(64 * 64, dtype="float32").reshape(LARGE)
    almost = np.where(values == values.max(), 0, values)
    old = keras.Variable(values)
    with private.deferred_initialization(like=[old]):
        equal, different = (keras.Variable("zeros", LARGE, "float32") for _ in range(2))
        equal.assign(values)
        different.assign(almost)
    assert np.shares_memory(numpy_view(equal.value.handle), numpy_view(old.value.handle))
    assert np.array_equal(different.numpy(), almost)
    equal.assign_add(np.ones(LARGE, "float32"))
    assert np.array_equal(old.numpy(), values)

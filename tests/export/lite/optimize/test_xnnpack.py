"""With a free batch, XNNPACK still takes the whole graph as one partition."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers.export_checks import Function, chain, check, draw, execution_plan, lite_operators, of_functions
from hypothesis import given
from hypothesis import strategies as st
from keras import layers as L

from transplant.layers.kernels.table import dim

TOKEN = np.random.default_rng(0).normal(size=(1, 1, 4)).astype("float32")
BORDER = [[0, 0], [1, 2], [3, 0], [0, 0]]


def attention(x):
    tokens = tf.concat([tf.tile(TOKEN, [dim(x, 0), 1, 1]), tf.reshape(x, [dim(x, 0), 72, 4])], 1)
    heads = tf.transpose(tf.reshape(tokens, [dim(x, 0), 73, 2, 2]), [0, 2, 1, 3])
    return tf.matmul(tf.nn.softmax(tf.matmul(heads, heads, transpose_b=True)), heads)[:, :, 0]


FUNCTIONS = {
    "attention": attention,
    "squeeze_excite": lambda x: x * tf.reshape(tf.sigmoid(tf.reduce_mean(x, [1, 2])), [dim(x, 0), 1, 1, 4]),
    "nearest": lambda x: tf.raw_ops.ResizeNearestNeighbor(images=x, size=(16, 18)),
    "nearest_centres": lambda x: tf.image.resize(x, (32, 36), "nearest"),
    "tile": lambda x: tf.tile(x, [2, 3, 1, 1]),
    "split": lambda x: tf.concat(tf.split(x, [1, -1], -1)[::-1], 3),
    "stack": lambda x: tf.stack(tf.unstack(x, axis=-3)[::-1], -1),
    "gather": lambda x: tf.gather(x, 2, axis=1),
    "reflect": lambda x: tf.pad(x, BORDER, "REFLECT"),
    "symmetric": lambda x: tf.pad(x, BORDER, "SYMMETRIC"),
    "max_pool": lambda x: tf.nn.max_pool2d(tf.pad(x, BORDER, constant_values=-np.inf), 4, 2, "VALID"),
    "cube": lambda x: x**3.0,
    "gelu_tanh": lambda x: tf.nn.gelu(x, approximate=True),
}


def assert_one_partition(model, path):
    check(model, path, sizes=(1, 3))
    assert execution_plan(path, draw(model, 2)) == ["DELEGATE"]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_stays_in_one_partition(name, tmp_path):
    layers = L.Conv2D(4, 1), Function(FUNCTIONS[name]), L.Dense(3), L.LayerNormalization()
    assert_one_partition(chain((None, 8, 9, 4), *layers), tmp_path / "model.tflite")


PAIRS = st.tuples(st.integers(1, 4), st.integers(1, 4))


@given(PAIRS, PAIRS, st.sampled_from(["valid", "same"]))
def test_transposed_convolution_stays_in_one_partition(tmp_path_factory, kernel, strides, padding):
    keras.utils.set_random_seed(0)
    model = chain((None, 4, 5, 2), L.Conv2DTranspose(3, kernel, strides, padding), L.BatchNormalization(), L.ReLU())
    assert_one_partition(model, tmp_path_factory.mktemp("files") / "model.tflite")
    check(model, tmp_path_factory.mktemp("files") / "saved", sizes=(2,))


@pytest.mark.parametrize(
    ("size", "options", "bands"),
    [
        (12, {"kernel_size": 7, "padding": "same"}, 3),
        (None, {"kernel_size": 7, "padding": "same"}, 3),
        (12, {"kernel_size": (6, 7), "strides": 2, "padding": "same"}, 2),
        (None, {"kernel_size": 7, "strides": 2}, 3),
        (None, {"kernel_size": 6, "dilation_rate": 2}, 2),
        (12, {"kernel_size": (2, 31), "padding": "same"}, 4),
    ],
)
def test_large_depthwise_kernel_runs_in_bands(size, options, bands, tmp_path):
    model = chain((None, size, size, 3), L.DepthwiseConv2D(**options), L.ReLU())
    check(model, tmp_path / "model.tflite", sizes=(11, 14))
    assert lite_operators(tmp_path / "model.tflite").count("DEPTHWISE_CONV_2D") == bands


def test_seven_by_seven_kernel_needs_no_copies(tmp_path):
    check(chain((None, None, None, 3), L.DepthwiseConv2D(7, padding="same")), tmp_path / "model.tflite", sizes=(1, 9))
    assert set(lite_operators(tmp_path / "model.tflite")) == {"DEPTHWISE_CONV_2D", "ADD"}


@pytest.mark.parametrize("size", [None, 5])
def test_slices_follow_pythons_rules(size, tmp_path):
    bounds = [None, -9, -2, 0, 2, 9]
    cuts = [slice(start, stop) for start in bounds for stop in bounds]
    slices = {f"cut_{i}": lambda x, cut=cut: tf.concat([x, tf.tanh(x)[:, cut]], 1) for i, cut in enumerate(cuts)}
    slices["nothing"] = lambda x: tf.concat([x, tf.slice(tf.tanh(x), [0, 1, 0], [-1, 0, -1])], 1)
    check(of_functions(slices, ((None, size, 3), "float32")), tmp_path / "model.tflite", sizes=(4, 11))

"""Rewrites must hold back where they would change the result."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers.export_checks import Function, chain, check, lite_operators, of_functions, randomized
from hypothesis import given
from hypothesis import strategies as st
from keras import layers as L
from tensorflow.core.protobuf import saved_model_pb2

from transplant.layers import Formula, Weight

SHAPE = (None, 4, 4, 4)
ROW = np.array([1, -2, 3, 0.5], "float32")
MARGINS = st.tuples(st.integers(0, 2), st.integers(0, 2))


@given(st.sampled_from([None, 7, 8]), st.integers(1, 4), st.integers(1, 3), MARGINS)
def test_padding_is_merged_only_where_same_is_equal(tmp_path_factory, size, kernel, stride, margins):
    padding = (margins, margins)
    layers = L.ZeroPadding2D(padding), L.Conv2D(3, kernel, stride), L.ZeroPadding2D(padding)
    model = chain((None, size, size, 2), *layers, L.MaxPooling2D(2, stride))
    check(model, tmp_path_factory.mktemp("files") / "model.tflite", sizes=(10, 11, 12))


NOT_FOLDABLE = {
    "scale_over_width": lambda: [Function(lambda x: x * ROW[:, None])],
    "scale_after_activation": lambda: [L.ReLU(), Function(lambda x: x * ROW - 1)],
    "norm_over_height": lambda: [L.BatchNormalization(axis=1)],
    "reversed_channels": lambda: [Function(lambda x: x[..., ::-1] * ROW)],
    "near_gelu": lambda: [Function(lambda x: 0.5 * x * (1 + tf.math.erf(x / 1.5)))],
    "hard_swish_of_two": lambda: [Function(lambda x: -x * tf.nn.relu6(x + 3) / 6)],
    "broadcast_by_one": lambda: [Function(lambda x: x[..., :1] * np.ones(4, "float32"))],
    "norm_over_two_axes": lambda: [L.LayerNormalization([1, 3]), L.Dense(3)],
    "norm_before_padding": lambda: [L.LayerNormalization(), L.Conv2D(3, 3, padding="same")],
    "norm_before_groups": lambda: [L.LayerNormalization(), L.Conv2D(4, 1, groups=2)],
    "shorter_batch": lambda: [Function(lambda x: x[1:, :, :4])],
}


@pytest.mark.parametrize("name", NOT_FOLDABLE)
def test_lookalike_keeps_its_meaning(name, tmp_path):
    check(chain(SHAPE, L.Conv2D(4, 1), *NOT_FOLDABLE[name]()), tmp_path / "model.tflite")


def test_layer_norm_folds_into_an_unpadded_convolution(tmp_path):
    check(chain(SHAPE, L.LayerNormalization(), L.Conv2D(3, 2, 2)), tmp_path / "model.tflite")
    assert lite_operators(tmp_path / "model.tflite")[-3:] == ["RSQRT", "MUL", "CONV_2D"]


def test_factors_of_activations_fold_in_a_saved_model(tmp_path):
    layers = L.Conv2D(4, 1, activation="gelu"), L.Dense(4, "hard_silu"), L.DepthwiseConv2D(3, padding="same")
    check(chain(SHAPE, *layers), tmp_path / "saved")
    saved = saved_model_pb2.SavedModel.FromString((tmp_path / "saved" / "saved_model.pb").read_bytes())
    functions = saved.meta_graphs[0].graph_def.library.function
    assert sum(node.op == "Mul" for function in functions for node in function.node_def) == 2


def test_tensor_with_two_readers_is_kept(tmp_path):
    x = keras.Input(SHAPE[1:], name="x")
    y = L.Conv2D(4, 1)(x)
    check(randomized(keras.Model(x, [L.ReLU()(L.BatchNormalization()(y)), y])), tmp_path / "model.tflite")
    assert lite_operators(tmp_path / "model.tflite") == ["CONV_2D", "MUL", "ADD"]


def test_arithmetic_on_weights_is_folded_and_follows_the_current_values(tmp_path):
    x = keras.Input((4,), name="x")
    weight, order = Weight((3, 4)), Weight((3,), "int64", learned=False)
    product = Function(lambda x, w, order: x @ tf.transpose(tf.tanh(tf.gather(w, order))))
    model = randomized(keras.Model(x, product([x, weight(x), order(x)])))
    for indices in ([2, 0, 1], [1, 1, 0]):
        order.value.assign(indices)
        check(model, tmp_path / "model.tflite")
        assert lite_operators(tmp_path / "model.tflite") == ["FULLY_CONNECTED"]


def test_tied_weight_is_stored_once(tmp_path):
    ids = keras.Input((None,), dtype="int64", name="ids")
    table = Weight((500, 64))(ids)
    head = Function(lambda ids, table: tf.matmul(tf.gather(table, ids), table, transpose_b=True))
    check(randomized(keras.Model(ids, head([ids, table]))), tmp_path / "model.tflite")
    assert (tmp_path / "model.tflite").stat().st_size < 1.1 * 500 * 64 * 4


def test_graph_deeper_than_the_recursion_limit(tmp_path):
    check(chain((None, 3), Formula("x = -x;" * 1501 + "x")), tmp_path / "model.tflite")


def test_slice_of_a_shape_is_folded_only_where_static(tmp_path):
    model = of_functions(
        {"y": lambda x: tf.zeros(tf.shape(x)[1:]) + tf.zeros(tf.shape(x)[:1])[:, None]}, ((None, 3), "float32")
    )
    check(model, tmp_path / "model.tflite")


@pytest.mark.parametrize("size", [None, 7])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_dilation_by_space_to_batch_is_undone(rank, size, tmp_path):
    kernel = np.random.default_rng(0).normal(size=(*[3] * rank, 2, 3)).astype("float32")
    layer = Function(lambda x: tf.nn.convolution(x, kernel, padding="SAME", dilations=[2, 3, 1][:rank]))
    check(chain((None, *[size] * rank, 2), layer), tmp_path / "model.tflite")
    assert "SPACE_TO_BATCH_ND" not in lite_operators(tmp_path / "model.tflite")

"""Rewrites that spare multiplications give the same numbers, and hold back from lookalikes."""

import keras
import pytest
import tensorflow as tf
from helpers.export_checks import GRAPH_FILES, Function, chain, check, optimized_nodes, randomized
from keras import layers as L


def decoder(before, after, **options):
    """A convolution of a doubled image, joined with skip connections of these widths."""
    small = keras.Input((3, 5, 16), name="small")
    skips = [keras.Input((6, 10, width), name=f"skip{width}") for width in (*before, *after)]
    parts = [*skips[: len(before)], L.UpSampling2D()(small), *skips[len(before) :]]
    y = L.Conv2D(**{"filters": 4, "kernel_size": 3, "padding": "same"} | options)(
        L.Concatenate()(parts) if skips else parts[0]
    )
    return randomized(keras.Model([small, *skips] if skips else small, L.ReLU()(L.BatchNormalization()(y))))


@pytest.mark.parametrize("file", GRAPH_FILES)
@pytest.mark.parametrize(("before", "after"), [((), ()), ((), (3,)), ((2,), (3, 4))])
def test_doubled_pixels_are_not_convolved(before, after, file, tmp_path):
    model = decoder(before, after)
    check(model, tmp_path / file, sizes=(1, 3))
    assert not optimized_nodes(model, "ResizeNearestNeighbor")


@pytest.mark.parametrize(
    "options", [{"strides": 2}, {"dilation_rate": 2}, {"padding": "valid"}, {"groups": 2}, {"kernel_size": (3, 1)}]
)
def test_other_convolutions_of_doubled_pixels_keep_their_meaning(options, tmp_path):
    check(decoder((), (2,), **options), tmp_path / "model.tflite", sizes=(2,))


def encoder(pick, norm_axis=-1):
    x = keras.Input((5, 4), name="x")
    y = L.Add()([x, L.Dense(4)(L.Dense(6, "gelu")(L.LayerNormalization()(x)))])
    return randomized(keras.Model(x, Function(pick)(L.LayerNormalization(norm_axis)(y))))


@pytest.mark.parametrize("file", GRAPH_FILES)
def test_only_the_picked_token_is_computed(file, tmp_path):
    model = encoder(lambda x: x[:, -2])
    check(model, tmp_path / file)
    assert [node.output.shape for node in optimized_nodes(model, "Dense")] == [(None, 6), (None, 4)]


@pytest.mark.parametrize(
    "make",
    [
        lambda: encoder(lambda x: x[:, 0], norm_axis=[1, 2]),
        lambda: encoder(lambda x: x[1:, 0]),
        lambda: encoder(lambda x: x[::2, 0]),
        lambda: encoder(lambda x: x[..., 0]),
        lambda: chain((None, 5, 4), Function(lambda x: (x * x[:, :1] + tf.range(5.0)[:, None])[:, 3])),
    ],
)
def test_other_picks_keep_their_meaning(make, tmp_path):
    check(make(), tmp_path / "model.tflite")

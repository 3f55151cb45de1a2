"""Operator versions, against those that TensorFlow's own converter declares for the same operators."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers.export_checks import assert_agrees, chain, declared_versions, draw, lite_operators, of_functions, written
from keras import layers as L
from tensorflow.compiler.mlir.lite.python import wrap_converter

IMAGE = (1, 8, 8, 32)
DEEP = (2, 3, 2, 3, 2)


def convolutions():
    layers = L.DepthwiseConv2D(3, dilation_rate=2), L.Conv2DTranspose(32, 2, (2, 1), activation="relu"), L.Conv2D(32, 3)
    return chain(IMAGE, *layers, L.UpSampling2D(interpolation="bilinear"), L.Dense(32))


def deep_tensors():
    functions = {
        "pad": lambda x: tf.pad(x, [[1, 0]] * 5),
        "slice": lambda x: tf.slice(x, [1] * 5, [1] * 5)[::-1],
        "turn": lambda x: tf.transpose(x) // 2,
        "broadcast": lambda x: tf.maximum(x / x[:1], x[:1] - x),
        "gather": lambda x: tf.gather(x, np.int32([[2, 0], [1, 1]]), batch_dims=1),
    }
    return of_functions(functions, (DEEP, "float32"))


def integers_and_masks():
    functions = {
        "int64": lambda x: x * x + x - tf.range(x[0, 0], x[0, 0] + 4),
        "int32": lambda x: tf.split(tf.abs(tf.sign(tf.cast(x, tf.int32))), 2, 1)[1],
        "masks": lambda x: tf.reverse(tf.transpose(tf.gather(x > 1, [1, 0]))[::2], [0]),
        "places": lambda x: tf.where(x),
        "bytes": lambda x: tf.cast(x, tf.int8),
    }
    return of_functions(functions, ((3, 4), "int64"))


@pytest.mark.parametrize(
    ("make", "quantize"),
    [
        (convolutions, None),
        (convolutions, "float16"),
        (convolutions, "dynamic"),
        (lambda: chain(IMAGE, L.Conv2D(8, 3, groups=2)), None),
        (lambda: chain((1,), L.Embedding(40, 32), L.Dense(40), dtype="int32"), "dynamic"),
        (deep_tensors, None),
        (integers_and_masks, None),
    ],
)
def test_versions_are_tensorflows(make, quantize, tmp_path):
    keras.utils.set_random_seed(0)
    written(make(), tmp_path / "model.tflite", quantize=quantize)
    content = (tmp_path / "model.tflite").read_bytes()
    rewritten = wrap_converter.wrapped_mlir_to_flat_buffer(wrap_converter.wrapped_flat_buffer_file_to_mlir(content))
    assert declared_versions(content) == declared_versions(rewritten)
    assert max(declared_versions(content).values()) > 1


def summed():
    return chain((2, 3, 64), L.Dense(32), L.Lambda(lambda x: tf.reduce_sum(x, 1)), L.Dense(32))


def five_axes():
    return of_functions({"y": lambda x: tf.nn.relu(x * x[:1, :, :1])}, (DEEP, "float32"))


@pytest.mark.parametrize(
    ("make", "options", "release"),
    [
        (lambda: chain((2, 64), L.Dense(32)), {"quantize": "int8"}, "2.10.0"),
        (lambda: chain((2, 3, 64), L.Dense(32)), {"quantize": "int16x8"}, "2.20.0"),
        (lambda: chain((2, 5), L.Embedding(40, 64), dtype="int32"), {"quantize": "int4"}, "2.20.0"),
        (lambda: chain((2, 64), L.Dense(32)), {"quantize": "int4"}, "2.21.0"),
        (lambda: chain(IMAGE, L.Conv2DTranspose(32, 2, (2, 1))), {"quantize": "dynamic"}, "2.17.0"),
        (summed, {"quantize": "int8"}, "2.13.0"),
        (summed, {"quantize": "int8", "min_runtime": "2.12"}, "2.10.0"),
        (five_axes, {}, "2.17.0"),
        (five_axes, {"min_runtime": "2.9"}, "2.9.0"),
    ],
)
def test_uses_that_have_no_version_of_their_own(make, options, release, tmp_path):
    """test_old_runtimes.py holds these claims against the real runtimes."""
    model = make()
    samples = [draw(model, 3)] if options.get("quantize") in ("int8", "int16x8") else ()
    run, lines = written(model, tmp_path / "model.tflite", calibration=samples, **options)
    assert f"needs a runtime of version {release} or later" in lines
    tolerance = {None: 1e-6, "int4": 0.2}.get(options.get("quantize"), 0.05)
    assert_agrees(model, run, draw(model, 3), tolerance)


def test_an_int4_dense_layer_has_no_fused_activation(tmp_path):
    written(chain((2, 64), L.Dense(64, "relu"), L.Dense(32, "relu6")), tmp_path / "model.tflite", quantize="int4")
    assert lite_operators(tmp_path / "model.tflite") == ["FULLY_CONNECTED", "RELU", "FULLY_CONNECTED", "RELU6"]

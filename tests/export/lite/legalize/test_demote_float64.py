"""A .tflite file computes float64 arithmetic in float32, unless more than rounding would change."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers.export_checks import of_functions, written

from transplant.errors import TransplantError, UnsupportedError
from transplant.export.lite.legalize.demote_float64 import NOTE


def wide(x):
    return tf.cast(x, tf.float64)


def test_arithmetic_and_choices_on_measured_numbers(tmp_path):
    def run(x):
        return tf.where(wide(x) * 0.3 > 0.1, tf.exp(wide(x)), wide(x) / 7)

    model, x = of_functions({"y": run}, ((5,), "float32")), np.float32([-2, -0.4, 0.2, 0.7, 3])
    lite, lines = written(model, tmp_path / "model.tflite")
    np.testing.assert_allclose(lite([x])[0], run(x).numpy(), rtol=1e-6, strict=True)
    assert NOTE in lines


@pytest.mark.parametrize(
    ("run", "dtype"),
    [
        (lambda x: tf.floor(wide(x) * 0.1), "float32"),
        (lambda n: wide(n) * 0.1 <= 0.3, "int32"),
        (lambda x: tf.math.log(wide(x) + 1e-300), "float32"),
    ],
    ids=["a rounding", "a choice on whole numbers", "a tiny constant"],
)
def test_what_needs_all_bits_is_refused(run, dtype, tmp_path):
    with pytest.raises(UnsupportedError, match="float64"):
        written(of_functions({"y": run}, ((5,), dtype)), tmp_path / "model.tflite")


def test_a_float64_input_is_not_narrowed(tmp_path):
    x = keras.Input((5,), dtype="float64")
    model = keras.Model(x, keras.layers.Rescaling(1, -1.7e9, dtype="float64")(x))
    with pytest.raises(UnsupportedError, match="float64"):
        written(model, tmp_path / "model.tflite")


def softmax(x):
    powers = tf.exp(x)
    return powers / tf.reduce_sum(powers)


# Each function with inputs that need only float32's range, and with inputs that need float64's.
RANGES = {
    "softmax": (softmax, [[-120, 3, -np.inf], [np.nan, 1, 2]], [[100, 99, 3], [88, 88, 88], [-110, -111, -112]]),
    "log of a sum": (lambda x: tf.math.log(tf.reduce_sum(tf.exp(x)))[None], [[80, -200, 1]], [[95, 0, 1], [-200] * 3]),
    "norm": (lambda x: x / tf.sqrt(tf.reduce_sum(x * x)), [[3, 0, -4], [0, 0, 0]], [[1e25, 0, 1], [1e-25, 0, 0]]),
    "sigmoid": (lambda x: x / (1 + tf.exp(-x)), [[-200, 0, 200]], []),
    "logarithm": (lambda x: tf.math.log(x * 3), [[0, -1, 2]], [[2e38, 1, 1]]),
}


@pytest.mark.parametrize("name", RANGES)
def test_a_file_fails_where_float32_has_too_little_range(name, tmp_path):
    function, fitting, beyond = RANGES[name]

    def run(x):
        return tf.cast(function(wide(x)), tf.float32)

    lite, _ = written(of_functions({"y": run}, ((3,), "float32")), tmp_path / "model.tflite")
    for x in map(np.float32, fitting):
        np.testing.assert_allclose(lite([x])[0], run(x), rtol=1e-5, atol=1e-30)
    for x in map(np.float32, beyond):
        with pytest.raises(TransplantError, match="out of bounds"):
            lite([x])

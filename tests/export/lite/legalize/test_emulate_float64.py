"""Sizes that Python computes in double precision come out the same in a .tflite file, to the last bit."""

import itertools
import math

import numpy as np
import pytest
import tensorflow as tf
from helpers.export_checks import of_functions, written

SIZES = {
    "windows": lambda n, m: int(n / (m / 7 / 7)),
    "shorter_side": lambda n, m: int(n * (224 / min(n, m))),
    "sum": lambda n, m: math.ceil(n * 0.1 + m * 0.2 - 3),
    "halves": lambda n, m: round(n / 2 - m * 1.5),
    "root": lambda n, m: int((n * m) ** 0.5),
}
IN_TENSORFLOW = {
    "windows": lambda n, m: n / (m / 7 / 7),
    "shorter_side": lambda n, m: n * (224 / tf.minimum(n, m)),
    "sum": lambda n, m: tf.math.ceil(n * 0.1 + m * 0.2 - 3),
    "halves": lambda n, m: tf.round(n / 2 - m * 1.5),
}


@pytest.mark.parametrize("name", SIZES)
def test_size_is_pythons(name, tmp_path):
    def size(n, m):
        if name == "root":
            return tf.cast(tf.floor(tf.cast(n * m, tf.float64) ** 0.5), tf.int32)
        return tf.cast(IN_TENSORFLOW[name](tf.cast(n, tf.float64), tf.cast(m, tf.float64)), tf.int32)

    run, _ = written(of_functions({"y": size}, ((), "int32"), ((), "int32")), tmp_path / "model.tflite")
    pairs = [*itertools.product(range(1, 120, 7), range(1, 60, 3)), *((n, n) for n in range(1, 200)), (40_000, 39_999)]
    assert [int(run([np.int32(n), np.int32(m)])[0]) for n, m in pairs] == [SIZES[name](n, m) for n, m in pairs]

"""Makes TensorFlow take the fixed numbers that PyTorch is fed, in what is run or traced meanwhile.

The replacements take all arguments of `tf.random.normal` and `tf.random.uniform`, because `export_model` also meets
layers that users have written.
"""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from transplant._support.backend import load_keras
from transplant._support.fed_numbers import COUNT, fed_numbers
from transplant._support.patches import patched

if TYPE_CHECKING:
    from tensorflow import DType, Tensor


@contextlib.contextmanager
def fed_draws() -> Iterator[None]:
    load_keras()
    import tensorflow as tf

    with patched(tf.random, "normal", _normal), patched(tf.random, "uniform", _uniform):
        yield


def _normal(
    shape: "Tensor",
    mean: "Tensor | float" = 0.0,
    stddev: "Tensor | float" = 1.0,
    dtype: "DType | str" = "float32",
    seed: int | None = None,
    name: str | None = None,
) -> "Tensor":
    import tensorflow as tf

    return tf.cast(_fed(shape, is_normal=True), dtype) * stddev + mean


def _uniform(
    shape: "Tensor",
    minval: "Tensor | float" = 0,
    maxval: "Tensor | float | None" = None,
    dtype: "DType | str" = "float32",
    seed: int | None = None,
    name: str | None = None,
) -> "Tensor":
    import tensorflow as tf

    low, high = tf.cast(minval, dtype), tf.cast(1 if maxval is None else maxval, dtype)
    return low + tf.cast(_fed(shape, is_normal=False) * tf.cast(high - low, "float32"), dtype)


def _fed(shape: "Tensor", is_normal: bool) -> "Tensor":
    import tensorflow as tf

    shape = tf.cast(shape, "int32")
    return tf.reshape(tf.gather(fed_numbers(is_normal), tf.range(tf.reduce_prod(shape)) % COUNT), shape)

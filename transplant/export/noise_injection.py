"""Injects fixed noise in place of TensorFlow's random numbers, so that a random model can be compared with PyTorch.

The validation gives PyTorch the same numbers, from `_support/injected_noise.py`. The replacements take all arguments of
`tf.random.normal` and `tf.random.uniform`, because `export_model` also meets layers that users have written.
"""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from transplant._support.backend import load_keras
from transplant._support.injected_noise import NOISE_PERIOD, fixed_noise
from transplant._support.patches import patched

if TYPE_CHECKING:
    from tensorflow import DType, Tensor


@contextlib.contextmanager
def injected_noise() -> Iterator[None]:
    """Replace `tf.random.normal` and `tf.random.uniform` in all that is run or traced inside this context."""
    load_keras()
    import tensorflow as tf

    with patched(tf.random, "normal", _injected_normal), patched(tf.random, "uniform", _injected_uniform):
        yield


def _injected_normal(
    shape: "Tensor",
    mean: "Tensor | float" = 0.0,
    stddev: "Tensor | float" = 1.0,
    dtype: "DType | str" = "float32",
    seed: int | None = None,
    name: str | None = None,
) -> "Tensor":
    """Replace `tf.random.normal`: scale and shift the fixed standard normal noise. The seed has no effect."""
    import tensorflow as tf

    return tf.cast(_fixed_noise(shape, is_normal=True), dtype) * stddev + mean


def _injected_uniform(
    shape: "Tensor",
    minval: "Tensor | float" = 0,
    maxval: "Tensor | float | None" = None,
    dtype: "DType | str" = "float32",
    seed: int | None = None,
    name: str | None = None,
) -> "Tensor":
    """Replace `tf.random.uniform`: map the fixed noise from [0, 1) to [minval, maxval). The seed has no effect."""
    import tensorflow as tf

    low = tf.cast(minval, dtype)
    high = tf.cast(1 if maxval is None else maxval, dtype)
    return low + tf.cast(_fixed_noise(shape, is_normal=False) * tf.cast(high - low, "float32"), dtype)


def _fixed_noise(shape: "Tensor", is_normal: bool) -> "Tensor":
    """Fill a tensor of this shape with the fixed normal or uniform numbers, from their start, repeated as needed."""
    import tensorflow as tf

    shape = tf.cast(shape, "int32")
    return tf.reshape(tf.gather(fixed_noise(is_normal), tf.range(tf.reduce_prod(shape)) % NOISE_PERIOD), shape)

"""Dropout that stock Keras has no exact layer for."""

import tensorflow as tf

from transplant.layers.kernels.table import Tensor, dims, kernel


@kernel
def drop_unscaled(x: Tensor, rate: float, axis: int | None, training: bool) -> Tensor:
    """While training, zeroes whole slices along `axis`, or the whole tensor, and leaves the rest as it is."""
    if not training:
        return x
    shape = [length if position == axis else 1 for position, length in enumerate(dims(x))]
    return x * tf.cast(tf.random.uniform(shape) >= rate, x.dtype)


@kernel
def in_training(training: bool, x: Tensor, otherwise: Tensor) -> Tensor:
    return x if training else otherwise

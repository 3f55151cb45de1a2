"""Kernels for the inverse and the determinant of square matrices, which lie in the last two axes."""

from collections.abc import Callable

import tensorflow as tf

from transplant.layers.kernels.table import Tensor, kernel


@kernel
def matrix_inverse(x: Tensor) -> Tensor:
    return _in_single_precision(tf.linalg.inv, x)


@kernel
def determinant(x: Tensor) -> Tensor:
    return _in_single_precision(tf.linalg.det, x)


@kernel
def sign_and_log_determinant(x: Tensor) -> list[Tensor]:
    return list(_in_single_precision(tf.linalg.slogdet, x))


def _in_single_precision(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply a function in at least float32. Mixed precision passes 16-bit floats, for which it has no kernel."""
    results = function(tf.cast(x, tf.float32) if x.dtype.size == 2 else x)
    return tf.nest.map_structure(lambda result: tf.cast(result, x.dtype), results)

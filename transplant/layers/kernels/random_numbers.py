"""Kernels that draw random numbers, which are new on each call."""

from collections.abc import Sequence

import tensorflow as tf

from transplant.layers.kernels.shaping import shape_vector, with_known_lengths
from transplant.layers.kernels.table import AxisLength, Tensor, kernel


@kernel
def random_uniform(shape: Sequence[AxisLength]) -> Tensor:
    return with_known_lengths(tf.random.uniform(shape_vector(shape)), shape)


@kernel
def random_normal(shape: Sequence[AxisLength]) -> Tensor:
    return with_known_lengths(tf.random.normal(shape_vector(shape)), shape)

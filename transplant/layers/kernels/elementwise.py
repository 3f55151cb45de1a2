"""Element-wise kernels. They broadcast, and expect operands of one dtype."""

from typing import Any

import tensorflow as tf

from transplant.layers.kernels.table import KERNELS, Tensor, kernel

KERNELS.update(
    abs=tf.abs,
    acos=tf.acos,
    acosh=tf.acosh,
    asin=tf.asin,
    asinh=tf.asinh,
    atan=tf.atan,
    atan2=tf.atan2,
    atanh=tf.atanh,
    ceil=tf.math.ceil,
    cos=tf.cos,
    cosh=tf.cosh,
    equal=tf.equal,
    erf=tf.math.erf,
    erfc=tf.math.erfc,
    exp=tf.exp,
    expm1=tf.math.expm1,
    floor=tf.floor,
    log=tf.math.log,
    log1p=tf.math.log1p,
    maximum=tf.maximum,
    minimum=tf.minimum,
    not_equal=tf.not_equal,
    ones_like=tf.ones_like,
    power=tf.pow,
    relu=tf.nn.relu,
    relu6=tf.nn.relu6,
    round=tf.round,
    rsqrt=tf.math.rsqrt,
    sigmoid=tf.sigmoid,
    sign=tf.sign,
    sin=tf.sin,
    sinh=tf.sinh,
    sqrt=tf.sqrt,
    square=tf.square,
    stop_gradient=tf.stop_gradient,
    tan=tf.tan,
    tanh=tf.tanh,
    where=tf.where,
    zeros_like=tf.zeros_like,
)


@kernel
def cast(x: Any, dtype: str) -> Tensor:
    if not tf.is_tensor(x):
        return tf.cast(tf.stack(x), dtype) if isinstance(x, list) else tf.constant(x, dtype)
    return tf.not_equal(x, tf.zeros([], x.dtype)) if dtype == "bool" and x.dtype != tf.bool else tf.cast(x, dtype)


@kernel
def cast_like(x: Any, like: Tensor) -> Tensor:
    """For sizes and masks that meet a tensor whose precision a dtype policy may change."""
    return cast(x, like.dtype.name)


@kernel
def trunc(x: Tensor) -> Tensor:
    return tf.where(x < 0, tf.math.ceil(x), tf.floor(x))


@kernel
def truncate_divide(x: Any, y: Any) -> Tensor:
    """Integer division that rounds towards zero."""
    quotient = x // y
    return tf.where((quotient < 0) & tf.not_equal(quotient * y, x), quotient + 1, quotient)


@kernel
def clip(x: Tensor, low: Any, high: Any) -> Tensor:
    x = x if low is None else tf.maximum(x, low)
    return x if high is None else tf.minimum(x, high)


@kernel
def softplus(x: Tensor) -> Tensor:
    """In a form that cannot overflow, which TFLite's log(1 + exp(x)) does."""
    negative = tf.where(x < 0, x, -x)
    return tf.where(x < 0, tf.zeros_like(x), x) + tf.math.log1p(tf.exp(negative))


@kernel
def gelu_tanh(x: Tensor) -> Tensor:
    return tf.nn.gelu(x, approximate=True)

"""Element-wise kernels. They broadcast, and expect operands of one dtype."""

import math
from collections.abc import Sequence

import tensorflow as tf

from transplant.layers.kernels.table import KERNELS, AxisLength, Tensor, TensorOrNumber, dims, kernel

# TensorFlow's own functions serve where they agree with PyTorch's.
KERNELS.update(
    abs=lambda x: x if getattr(x, "dtype", None) == tf.uint8 else tf.abs(x),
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
    left_shift=tf.bitwise.left_shift,
    log=tf.math.log,
    log1p=tf.math.log1p,
    maximum=tf.maximum,
    minimum=tf.minimum,
    not_equal=tf.not_equal,
    ones_like=tf.ones_like,
    power=tf.pow,
    relu=tf.nn.relu,
    relu6=tf.nn.relu6,
    right_shift=tf.bitwise.right_shift,
    round=tf.round,
    rsqrt=tf.math.rsqrt,
    sigmoid=tf.sigmoid,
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
def cast(x: Tensor, dtype: str) -> Tensor:
    """Convert a tensor, a number or a list of lengths to a dtype, by PyTorch's rules."""
    if not tf.is_tensor(x):
        return tf.cast(tf.stack(x), dtype) if isinstance(x, list) else tf.constant(x, dtype)
    if dtype == "bool" and x.dtype != tf.bool:
        return tf.not_equal(x, tf.zeros([], x.dtype))
    if x.dtype.is_floating and dtype in ("uint8", "int8", "int16"):
        x = tf.cast(x, tf.int32)  # A number that is out of range then wraps around, as in PyTorch.
    return tf.cast(x, dtype)


@kernel
def cast_like(x: TensorOrNumber, like: Tensor) -> Tensor:
    """Convert `x` to the dtype of `like`, which a dtype policy may have changed since the model was built."""
    return cast(x, like.dtype.name)


@kernel
def broadcast_leading(x: Tensor, lengths: Sequence[Sequence[AxisLength]]) -> Tensor:
    """Broadcast each leading axis of `x` against the lengths that `lengths[axis]` lists.

    It tiles, because `tf.tile` takes any number of axes. A dynamic axis is repeated only if it turns out to have
    length 1.
    """
    shape = dims(x)
    repeats = [1] * len(x.shape)
    for axis, others in enumerate(lengths):
        for other in others:
            if tf.is_tensor(shape[axis]):
                count = tf.where(tf.equal(shape[axis], 1), other, 1)
                shape[axis] = shape[axis] * count if tf.is_tensor(other) else other
                repeats[axis] *= count
            elif shape[axis] == 1:
                shape[axis] = repeats[axis] = other
    result = tf.tile(x, tf.stack(repeats))
    result.set_shape([None if tf.is_tensor(length) else length for length in shape])
    return result


@kernel
def shift_bits(x: Tensor, count: Tensor, left: bool) -> Tensor:
    """Shift left or right. A negative count, or one not below the width, shifts all bits out, as in PyTorch."""
    is_valid = (count >= 0) & (count < 8 * x.dtype.size)
    count = tf.where(is_valid, count, cast_like(8 * x.dtype.size - 1, count))
    if not left and not x.dtype.is_unsigned:  # The largest valid count leaves just the sign: 0 or -1.
        return tf.bitwise.right_shift(x, count)
    shift = tf.bitwise.left_shift if left else tf.bitwise.right_shift
    return shift(x, count) * tf.cast(is_valid, x.dtype)  # TensorFlow would only clamp the count.


@kernel
def trunc(x: Tensor) -> Tensor:
    """Round towards zero."""
    return tf.where(x < 0, tf.math.ceil(x), tf.floor(x))


@kernel
def truncate_divide(x: TensorOrNumber, y: TensorOrNumber) -> Tensor:
    """Divide integers, and round towards zero."""
    quotient = x // y
    return tf.where((quotient < 0) & tf.not_equal(quotient * y, x), quotient + 1, quotient)


@kernel
def exact_quotient(x: TensorOrNumber, divisor: TensorOrNumber) -> Tensor:
    """Divide by a nonzero divisor, with a true division.

    In a graph, TensorFlow would compute `x / 7` as `x * (1 / 7)`. That may differ in the last bit, which a
    following `ceil` would magnify.
    """
    return tf.math.divide_no_nan(*_as_tensors(x, divisor))


def _as_tensors(x: TensorOrNumber, y: TensorOrNumber) -> tuple[Tensor, Tensor]:
    """Convert two operands, of which at least one is a tensor, to tensors of that one's dtype."""
    like = x if tf.is_tensor(x) else y
    return cast_like(x, like), cast_like(y, like)


@kernel
def sign(x: Tensor) -> Tensor:
    """Return -1, 0 or 1. NaN gives 0, as in PyTorch."""
    return tf.cast(x > 0, x.dtype) - tf.cast(x < 0, x.dtype)


@kernel
def truncate_remainder(x: TensorOrNumber, y: TensorOrNumber) -> Tensor:
    """Return the remainder with the sign of `x`, as `torch.fmod` does."""
    x, y = _as_tensors(x, y)
    if x.dtype.is_unsigned:
        return x % y
    size = tf.abs(x) % tf.abs(y)
    return tf.where(x < 0, -size, size)


@kernel
def floor_divide(x: TensorOrNumber, y: TensorOrNumber) -> Tensor:
    """Divide and round down, from the exact remainder as Python does: 1 // 0.1 is 9, but floor(1 / 0.1) is 10."""
    x, y = _as_tensors(x, y)
    if not x.dtype.is_floating:
        return x // y
    rest = truncate_remainder(x, y)
    is_below = ((rest < 0) & (y > 0)) | ((rest > 0) & (y < 0))
    return tf.stop_gradient(tf.where(tf.equal(y, 0), x / y, tf.round((x - rest) / y) - tf.cast(is_below, x.dtype)))


@kernel
def integer_power(x: TensorOrNumber, y: TensorOrNumber) -> Tensor:
    """Raise integers to a power. A negative exponent gives 0 unless the base is 1 or -1; TensorFlow would fail."""
    x, y = _as_tensors(x, y)
    base, exponent = (tf.cast(operand, tf.int64 if x.dtype == tf.int64 else tf.int32) for operand in (x, y))
    result = tf.pow(base, tf.abs(exponent))
    return tf.cast(tf.where((exponent < 0) & tf.not_equal(tf.abs(base), 1), tf.zeros_like(result), result), x.dtype)


@kernel
def logarithm(x: Tensor, base: float) -> Tensor:
    """Return the logarithm to a base, which is exact for powers of that base.

    Models often round the result down to a level or a bucket, where falling just short would pick another.
    """
    rough = tf.math.log(x) * (1 / math.log(base))
    whole = tf.round(rough)
    is_power = tf.equal(tf.pow(cast_like(base, x), whole), x) & (tf.abs(rough) < math.inf)
    return rough + tf.stop_gradient(tf.where(is_power, whole - rough, tf.zeros_like(x)))


@kernel
def root_of_sum(x: Tensor) -> Tensor:
    """Return the square root of a non-negative sum, with a finite gradient at 0, as PyTorch's norms have."""
    return tf.where(x > 0, tf.sqrt(tf.where(x > 0, x, tf.ones_like(x))), x)


@kernel
def clip(x: Tensor, low: TensorOrNumber | None, high: TensorOrNumber | None) -> Tensor:
    """Limit `x` from below and then from above. None is no limit."""
    x = x if low is None else tf.maximum(x, low)
    return x if high is None else tf.minimum(x, high)


@kernel
def softplus(x: Tensor) -> Tensor:
    """Compute `log(1 + exp(x))` in a form that cannot overflow, as TFLite's direct form does."""
    negative = tf.where(x < 0, x, -x)
    return tf.where(x < 0, tf.zeros_like(x), x) + tf.math.log1p(tf.exp(negative))


@kernel
def gelu_tanh(x: Tensor) -> Tensor:
    """Compute GELU's tanh approximation through a sigmoid, because `1 + tanh(u)` cancels in the negative tail."""
    return x * tf.sigmoid(x * (x * x * (0.044715 * math.sqrt(8 / math.pi)) + math.sqrt(8 / math.pi)))


@kernel
def exact_log2(x: Tensor) -> Tensor:
    """Return log2, which is whole at powers of two, where a quotient of logarithms may fall just short."""
    rough = tf.math.log(x) / math.log(2)
    nearest = tf.round(rough)
    return tf.where(tf.equal(tf.pow(tf.cast(2, x.dtype), nearest), x), nearest, rough)


@kernel
def require(x: Tensor, condition: Tensor, message: str) -> Tensor:
    """Return `x`, or fail with the message at run time if the condition is false."""
    with tf.control_dependencies([tf.raw_ops.Assert(condition=condition, data=[message])]):
        return tf.identity(x)

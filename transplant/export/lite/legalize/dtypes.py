"""Brings operands to a dtype that the builtin kernel has, without changing any value."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from transplant.export.ir.graph import OpNode
from transplant.export.ir.passes import Pass, Replacement
from transplant.export.ir.tracing import call_op, trace
from transplant.export.lite.builtin_ops import BUILTINS

DTYPES = Pass("dtypes", "Abs(x in int64) -> Maximum(x, -x)")
FIT_IN_INT32 = ("bool", "int8", "uint8", "int16", "uint16")


@DTYPES.on(*BUILTINS)
def indices_as_int32(node: OpNode) -> Replacement:
    wide = {index % len(node.inputs) for index in BUILTINS[node.op].indices if node.inputs[index].dtype != "int32"}
    if not wide:
        return None

    def narrow(x: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.clip_by_value(x, tf.int32.min, tf.int32.max), tf.int32)  # slices end at "infinity"

    inputs = [trace(narrow, x) if index in wide else x for index, x in enumerate(node.inputs)]
    return node.copy(inputs).outputs


@DTYPES.on(*BUILTINS)
def small_integers_as_int32(node: OpNode) -> Replacement:
    builtin = BUILTINS[node.op]
    data = builtin.data(node)
    if not data or "int32" not in builtin.dtypes:
        return None
    if (dtype := node.inputs[data[0]].dtype) in builtin.dtypes or dtype not in FIT_IN_INT32:
        return None

    def widened(*inputs: tf.Tensor) -> list[tf.Tensor]:
        inputs = tuple(tf.cast(x, tf.int32) if index in data else x for index, x in enumerate(inputs))
        results = call_op(node.op, inputs, node.attrs)
        return [tf.cast(x, value.dtype) for x, value in zip(results, node.outputs, strict=True)]

    return trace(widened, *node.inputs)


def _floor_divide(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """Long division: float32 gives about 23 bits of the quotient in each round, and the remainder is exact."""
    quotient, rest = 0, x - tf.math.floormod(x, y)
    for _ in range(3):
        digits = tf.cast(tf.round(tf.cast(rest, tf.float32) / tf.cast(y, tf.float32)), tf.int64)
        quotient, rest = quotient + digits, rest - digits * y
    return quotient


def _first_best(best: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    def position(x: tf.Tensor, axis: tf.Tensor, output_type: tf.DType) -> tf.Tensor:
        return tf.argmax(tf.cast(tf.equal(x, best(x, axis, keepdims=True)), tf.int32), axis, output_type)

    return position


def _power(x: tf.Tensor, exponent: tf.Tensor) -> tf.Tensor:
    """By squaring. From an exponent of 64 on, only the bases 0, 1 and -1 stay in range."""
    result = tf.where(tf.equal(x, 0) & (exponent > 0), tf.constant(0, x.dtype), 1)
    for bit in range(6):
        result, x = tf.where(exponent % 2 ** (bit + 1) >= 2**bit, result * x, result), x * x
    return result


def _xor(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """On the two 32-bit halves of each number."""
    halves = [tf.bitcast(tf.broadcast_to(part, tf.shape(x + y)), tf.int32) for part in (x, y)]
    return tf.bitcast(tf.bitwise.bitwise_xor(*halves), tf.int64)


INTEGER_FORMULAS: dict[str, Callable[..., Any]] = {
    "BitwiseXor": _xor,
    "FloorDiv": _floor_divide,
    "Abs": lambda x: tf.maximum(x, -x),
    "Sign": lambda x: tf.maximum(tf.minimum(x, 1), -1),
    "Square": lambda x: x * x,
    "SquaredDifference": lambda x, y: (x - y) * (x - y),
    "Relu": lambda x: tf.maximum(x, 0),
    "Round": lambda x: x,
    "Pow": _power,
    "ArgMax": _first_best(tf.reduce_max),
    "ArgMin": _first_best(tf.reduce_min),
    "MatMul": lambda x, y, transpose_a, transpose_b: _product(x, y, transpose_a, transpose_b),
    "BatchMatMulV2": lambda x, y, adj_x, adj_y: _product(x, y, adj_x, adj_y),
    "Unpack": lambda x, num, axis: [tf.gather(x, index, axis=axis) for index in range(num)],
    "UnsortedSegmentSum": lambda x, ids, count: tf.scatter_nd(
        tf.maximum(ids, 0)[..., None],
        x
        * tf.cast(tf.reshape(ids >= 0, tf.concat([tf.shape(ids), [1] * (x.shape.rank - ids.shape.rank)], 0)), x.dtype),
        tf.concat([[count], tf.shape(x)[ids.shape.rank :]], 0),
    ),
}
ARGUMENTS = ("output_type", "transpose_a", "transpose_b", "adj_x", "adj_y", "num", "axis")


def _product(x: tf.Tensor, y: tf.Tensor, turn_x: bool, turn_y: bool) -> tf.Tensor:
    x, y = tf.linalg.matrix_transpose(x) if turn_x else x, tf.linalg.matrix_transpose(y) if turn_y else y
    return tf.reduce_sum(tf.expand_dims(x, -1) * tf.expand_dims(y, -3), -2)


@DTYPES.on(*INTEGER_FORMULAS)
def integers_by_formula(node: OpNode) -> Replacement:
    dtype = node.inputs[0].dtype
    if dtype not in ("int32", "int64") or dtype in BUILTINS[node.op].dtypes:
        return None
    arguments = {name: node.attrs[name] for name in ARGUMENTS if name in node.attrs}
    return trace(lambda *inputs: INTEGER_FORMULAS[node.op](*inputs, **arguments), *node.inputs)

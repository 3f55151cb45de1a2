"""Inverses and determinants of small matrices, by Gauss-Jordan elimination written out step by step."""

import numpy as np
import tensorflow as tf

from transplant.export.ir.graph import OpNode
from transplant.export.ir.passes import Pass, Replacement
from transplant.export.ir.tracing import trace
from transplant.layers.kernels.table import dims

LINEAR_ALGEBRA = Pass("linear-algebra", "MatrixInverse(x) -> elimination with pivoting, in Gather and arithmetic")
MAX_ROWS = 32  # each takes about twenty operators


@LINEAR_ALGEBRA.on("MatrixInverse", "MatrixDeterminant", "LogMatrixDeterminant")
def by_elimination(node: OpNode) -> Replacement:
    (x,) = node.inputs
    size = x.rank and x.shape[-1]
    if x.dtype != "float32" or not size or size > MAX_ROWS or node.attrs.get("adjoint"):
        return None

    def results(x: tf.Tensor) -> list[tf.Tensor]:
        rows = tf.reshape(x, [-1, size, size])
        if node.op == "MatrixInverse":
            unit = np.eye(size, 2 * size, size, dtype="float32")
            rows, _ = _eliminated(tf.pad(rows, [[0, 0], [0, 0], [0, size]]) + unit, may_be_singular=False)
            return [tf.reshape(rows[:, :, size:], dims(x))]
        pivots = tf.reshape(_eliminated(rows, may_be_singular=True)[1], dims(x)[:-1])
        if node.op == "MatrixDeterminant":
            return [tf.reduce_prod(pivots, -1)]
        return [tf.reduce_prod(tf.sign(pivots), -1), tf.reduce_sum(tf.math.log(tf.abs(pivots)), -1)]

    return trace(results, x)


def _eliminated(rows: tf.Tensor, may_be_singular: bool) -> tuple[tf.Tensor, tf.Tensor]:
    """The rows with a unit matrix at their left, and the pivots, each negated where its rows were swapped."""
    numbers, pivots = np.arange(rows.shape[1], dtype="int32")[:, None], []
    for step in range(rows.shape[1]):
        here = np.s_[step : step + 1]
        best = tf.argmax(tf.abs(rows[:, step:, here]), 1, tf.int32)[:, None] + step
        is_best = tf.equal(best, numbers)
        pivot_row = tf.reduce_sum(tf.where(is_best, rows, 0.0), 1, keepdims=True)
        rows, pivot = tf.where(is_best, rows[:, here], rows), pivot_row[:, :, here]
        pivots.append(tf.where(tf.equal(best, step), pivot, -pivot))
        scaled = pivot_row / (tf.where(tf.equal(pivot, 0.0), 1.0, pivot) if may_be_singular else pivot)
        rows = tf.where(numbers == step, scaled, rows - rows[:, :, here] * scaled)
    return rows, tf.concat(pivots, 2)

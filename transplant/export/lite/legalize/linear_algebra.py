"""Computes inverses and determinants of small matrices, which have no builtin, by Gauss-Jordan elimination."""

import numpy as np
import tensorflow as tf

from transplant.export.ir.graph import OpNode
from transplant.export.ir.passes import Pass, Replacement
from transplant.export.ir.tracing import trace
from transplant.layers.kernels.table import dims

LINEAR_ALGEBRA = Pass("linear-algebra", "MatrixInverse(x) -> elimination with pivoting, in Gather and arithmetic")
MAX_ROWS = 32  # Each row takes about twenty operators.


@LINEAR_ALGEBRA.on("MatrixInverse", "MatrixDeterminant", "LogMatrixDeterminant")
def lower_by_elimination(node: OpNode) -> Replacement:
    """Replaces an inverse or a determinant of float32 matrices of a small, fixed size by an unrolled elimination.

    Eliminating [x | I] leaves the inverse in the right half. The determinant is the product of the signed pivots.

    Example:
        MatrixInverse(x)      ->  the right half of eliminate([x | I])
        MatrixDeterminant(x)  ->  Prod(the pivots of eliminate(x))
    """
    (x,) = node.inputs
    size = x.shape[-1] if x.rank else None
    if x.dtype != "float32" or not size or size > MAX_ROWS or node.attrs.get("adjoint"):
        return None

    def compute(x: tf.Tensor) -> list[tf.Tensor]:
        rows = tf.reshape(x, [-1, size, size])
        if node.op == "MatrixInverse":
            identity_at_right = np.eye(size, 2 * size, size, dtype="float32")
            rows, _ = _eliminate(tf.pad(rows, [[0, 0], [0, 0], [0, size]]) + identity_at_right, may_be_singular=False)
            return [tf.reshape(rows[:, :, size:], dims(x))]
        pivots = tf.reshape(_eliminate(rows, may_be_singular=True)[1], dims(x)[:-1])
        if node.op == "MatrixDeterminant":
            return [tf.reduce_prod(pivots, -1)]
        return [tf.reduce_prod(tf.sign(pivots), -1), tf.reduce_sum(tf.math.log(tf.abs(pivots)), -1)]

    return trace(compute, x)


def _eliminate(rows: tf.Tensor, may_be_singular: bool) -> tuple[tf.Tensor, tf.Tensor]:
    """Emits a Gauss-Jordan elimination with partial pivoting, for a batch of matrices.

    Args:
        rows: The matrices, as (batch, n, columns), with at least n columns.
        may_be_singular: Whether to avoid dividing by a pivot of zero, so that the determinant is 0 and not NaN.

    Returns:
        The matrices with the identity in their first n columns, and the pivots as (batch, 1, n). A pivot is negated if
        its step swapped two rows, so the pivots' product is the determinant.
    """
    row_numbers = np.arange(rows.shape[1], dtype="int32")[:, None]
    pivots = []
    for step in range(rows.shape[1]):
        current = slice(step, step + 1)
        # The pivot is the largest entry of this column, from this row down. Its row is picked with a mask.
        best = tf.argmax(tf.abs(rows[:, step:, current]), 1, tf.int32)[:, None] + step
        is_best = tf.equal(best, row_numbers)
        pivot_row = tf.reduce_sum(tf.where(is_best, rows, 0.0), 1, keepdims=True)
        pivot = pivot_row[:, :, current]
        pivots.append(tf.where(tf.equal(best, step), pivot, -pivot))
        # Swap the two rows, scale the pivot's to 1, and clear the column in all others.
        rows = tf.where(is_best, rows[:, current], rows)
        divisor = tf.where(tf.equal(pivot, 0.0), 1.0, pivot) if may_be_singular else pivot
        scaled = pivot_row / divisor
        rows = tf.where(row_numbers == step, scaled, rows - rows[:, :, current] * scaled)
    return rows, tf.concat(pivots, 2)

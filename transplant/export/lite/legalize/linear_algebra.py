"""Computes inverses and determinants, which have no builtin, by Gauss-Jordan elimination."""

import functools

import tensorflow as tf

from transplant.export.ir.graph import OpNode
from transplant.export.ir.passes import Pass, Replacement
from transplant.export.ir.tracing import trace
from transplant.layers.kernels.factorizations import counted_loop, matrix_stack, nonzero_or_one
from transplant.layers.kernels.shaping import broadcast_to, reshape
from transplant.layers.kernels.table import AxisLength, dim, dims

LINEAR_ALGEBRA = Pass("linear-algebra", "MatrixInverse(x) -> elimination with pivoting, in Gather and arithmetic")
MAX_UNROLLED_ROWS = 32  # Each row takes about twenty operators. Larger and dynamic matrices get a loop.


@LINEAR_ALGEBRA.on("MatrixInverse", "MatrixDeterminant", "LogMatrixDeterminant")
def lower_by_elimination(node: OpNode) -> Replacement:
    """Replaces an inverse or a determinant by an elimination.

    Eliminating [x | I] leaves the inverse in the right half. The determinant is the product of the signed pivots.
    Complex matrices must be small enough to be unrolled, because the pass that splits complex numbers enters no loop.

    Example:
        MatrixInverse(x)      ->  the right half of eliminate([x | I])
        MatrixDeterminant(x)  ->  Prod(the pivots of eliminate(x))
    """
    (x,) = node.inputs
    if not x.rank or x.shape[-1] == 0 or node.attrs.get("adjoint"):
        return None
    if x.dtype != "float32" and not (x.dtype == "complex64" and _is_unrolled(x.shape[-1])):
        return None

    def compute(x: tf.Tensor) -> list[tf.Tensor]:
        size = dim(x, -1)
        rows = reshape(x, [-1, size, size]) if _is_unrolled(size) else matrix_stack(x)
        if node.op == "MatrixInverse":
            identity_at_right = tf.cast(tf.equal(tf.range(size)[:, None] + size, tf.range(2 * size)), x.dtype)
            augmented = tf.pad(rows, [[0, 0], [0, 0], [0, size]]) + identity_at_right
            rows, _ = _eliminate(augmented, size, may_be_singular=False)
            return [tf.reshape(rows[:, :, size:], dims(x))]
        pivots = tf.reshape(_eliminate(rows, size, may_be_singular=True)[1], dims(x)[:-1])
        if node.op == "MatrixDeterminant":
            return [_product(pivots)]
        magnitudes = tf.abs(pivots)
        signs = pivots / tf.cast(nonzero_or_one(magnitudes), x.dtype) if x.dtype.is_complex else tf.sign(pivots)
        return [_product(signs), tf.cast(tf.reduce_sum(tf.math.log(magnitudes), -1), x.dtype)]

    return trace(compute, x)


def _is_unrolled(size: AxisLength | None) -> bool:
    return isinstance(size, int) and size <= MAX_UNROLLED_ROWS


def _product(x: tf.Tensor) -> tf.Tensor:
    """Emits the product over the last axis. A complex one is written out, so that it can be split into parts."""
    return functools.reduce(tf.multiply, tf.unstack(x, axis=-1)) if x.dtype.is_complex else tf.reduce_prod(x, -1)


def _eliminate(rows: tf.Tensor, size: AxisLength, may_be_singular: bool) -> tuple[tf.Tensor, tf.Tensor]:
    """Emits a Gauss-Jordan elimination with partial pivoting, for a batch of matrices.

    Args:
        rows: The matrices, as (batch, size, columns), with at least `size` columns.
        may_be_singular: Whether to avoid dividing by a pivot of zero, so that the determinant is 0 and not NaN.

    Returns:
        The matrices with the identity in their first `size` columns, and the pivots as (batch, 1, size). A pivot is
        negated if its step swapped two rows, so the pivots' product is the determinant.
    """
    row_numbers = tf.range(size)[:, None]

    def clear_column(step: AxisLength, rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        current = slice(step, step + 1)
        # The pivot is the largest entry of this column, from this row down. Its row is picked with a mask.
        best = tf.argmax(tf.abs(rows[:, step:, current]), 1, tf.int32)[:, None] + step
        is_best = tf.equal(best, row_numbers)
        pivot_row = tf.reduce_sum(tf.where(is_best, rows, tf.zeros([], rows.dtype)), 1, keepdims=True)
        pivot = pivot_row[:, :, current]
        # Swap the two rows, scale the pivot's to 1, and clear the column in all others.
        rows = tf.where(is_best, rows[:, current], rows)
        scaled = pivot_row / (nonzero_or_one(pivot) if may_be_singular else pivot)
        rows = tf.where(tf.equal(row_numbers, step), scaled, rows - rows[:, :, current] * scaled)
        return rows, tf.where(tf.equal(best, step), pivot, -pivot)

    if _is_unrolled(size):
        pivots = []
        for step in range(size):
            rows, pivot = clear_column(step, rows)
            pivots.append(pivot)
        return rows, tf.concat(pivots, 2)

    def advance(step: tf.Tensor, rows: tf.Tensor, pivots: tf.Tensor) -> list[tf.Tensor]:
        rows, pivot = clear_column(step, rows)
        return [rows, tf.where(tf.equal(tf.range(size), step), pivot, pivots)]

    rows, all_pivots = counted_loop(size, advance, rows, broadcast_to(tf.constant(0.0), [dim(rows, 0), 1, size]))
    return rows, all_pivots

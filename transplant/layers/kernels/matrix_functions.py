"""Kernels for the matrix exponential, singular values and the pseudo-inverse, as iterations of operators in TFLite.

They work on stacks of matrices, as `factorizations` describes.
"""

import math

import tensorflow as tf

from transplant.layers.kernels.factorizations import (
    counted_loop,
    diagonal_length,
    matrix_stack,
    nonzero_or_one,
    unstacked,
)
from transplant.layers.kernels.indexing import gather_elements
from transplant.layers.kernels.shaping import broadcast_to, slice_axis, with_known_lengths
from transplant.layers.kernels.sorting import sorted_positions
from transplant.layers.kernels.table import AxisLength, Tensor, TensorOrNumber, dim, dims, kernel

MAX_JACOBI_SWEEPS = 30  # About ten are usually needed.


def _identity_matrix(size: AxisLength, dtype: tf.DType) -> Tensor:
    return tf.cast(tf.equal(tf.range(size)[:, None], tf.range(size)), dtype)


@kernel
def matrix_exponential(x: Tensor) -> Tensor:
    """Compute `exp(x)` of each matrix by scaling and squaring.

    The matrix is halved k times, until its norm is at most 1. Taylor's series converges quickly there, and its
    sum is then squared k times.
    """
    if 0 in x.shape.as_list():
        return x
    stack = matrix_stack(x)
    norm = tf.stop_gradient(tf.reduce_max(tf.reduce_sum(tf.abs(stack), 1, keepdims=True), 2, keepdims=True))
    norm = tf.where((norm > 1) & (norm < math.inf), norm, tf.ones([], norm.dtype))
    halvings = tf.math.ceil(tf.math.log(norm) / math.log(2))
    small = stack * tf.pow(tf.constant(0.5, norm.dtype), halvings)
    identity = _identity_matrix(dim(x, -1), norm.dtype)
    terms = 18 if norm.dtype == tf.float64 else 11
    total = identity + small / terms
    for term in range(terms - 1, 0, -1):
        total = identity + tf.matmul(small, total) / term
    counts = tf.cast(halvings, tf.int32)

    def square(step: Tensor, power: Tensor) -> list[Tensor]:
        return [tf.where(step < counts, tf.matmul(power, power), power)]

    return unstacked(counted_loop(tf.reduce_max(counts), square, total)[0], x)


def _orthogonalize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return `R @ x` with orthogonal rows, and the rotation R, for each matrix of a stack.

    This is the one-sided Jacobi method. A round rotates disjoint pairs of rows until the two are orthogonal: the
    first row with the last, the second with the last but one, and so on. Then all rows but the first move on by
    one place, as in a round-robin tournament, so that a sweep of rounds pairs each row with every other. It ends
    when a whole sweep has found nothing to rotate. An odd number of rows gains a row of zeros.
    """
    batch, count, width = dims(x)
    half = (count + 1) // 2
    # An identity matrix to the right of `x` undergoes the same rotations, and so becomes R.
    rows = tf.concat([x, broadcast_to(_identity_matrix(count, x.dtype), [batch, count, count])], 2)
    rows = with_known_lengths(tf.pad(rows, [[0, 0], [0, 2 * half - count], [0, 0]]), [batch, 2 * half, width + count])
    places = tf.range(2 * half)
    sweep = 2 * half - 1  # This is both the number of rounds in a sweep, and the last row's place.
    next_order = tf.where(places > 0, places % sweep + 1, 0)
    tolerance = 2.0 ** (-50 if x.dtype == tf.float64 else -21)

    def rotate(rounds: Tensor, idle_rounds: Tensor, before: Tensor) -> list[Tensor]:
        row = before[:, :, :width]
        partners = tf.gather(before, sweep - places, axis=1)
        partner = partners[:, :, :width]
        row_square = tf.reduce_sum(row * row, 2, keepdims=True)
        partner_square = tf.reduce_sum(partner * partner, 2, keepdims=True)
        product = tf.reduce_sum(row * partner, 2, keepdims=True)
        total = nonzero_or_one(row_square + partner_square)  # Dividing by this keeps the squares below from underflow.
        gap = (partner_square - row_square) / total
        twice = 2 * product / total
        tangent = twice / (tf.abs(gap) + tf.sqrt(nonzero_or_one(gap * gap + twice * twice)))
        # The two rows of a pair must turn in opposite directions, also if their norms are equal.
        tangent = tf.where((gap > 0) | (tf.equal(gap, 0) & (places < half)[:, None]), tangent, -tangent)
        after = tf.gather((before - tangent * partners) / tf.sqrt(1 + tangent * tangent), next_order, axis=1)
        was_needed = tf.reduce_any(tf.abs(product) > tolerance * tf.sqrt(row_square) * tf.sqrt(partner_square))
        return [rounds + 1, tf.where(was_needed, 0, idle_rounds + 1), with_known_lengths(after, rows.shape)]

    def is_unfinished(rounds: Tensor, idle_rounds: Tensor, _: Tensor) -> Tensor:
        return (idle_rounds < sweep) & (rounds < MAX_JACOBI_SWEEPS * sweep)

    result = tf.while_loop(is_unfinished, rotate, [tf.constant(0), tf.constant(0), rows])[2]
    return slice_axis(result, 2, None, width), slice_axis(result, 2, width, None)


def _unsorted_svd(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return U transposed, S as a column, and V transposed, for each matrix of a stack.

    The singular values are the norms of the orthogonalized rows, in no order. Where one is zero, its vectors may
    be zero.
    """
    is_tall = x.shape[1:].is_fully_defined() and x.shape[1] > x.shape[2]
    x = tf.transpose(x, [0, 2, 1]) if is_tall else x
    scale = nonzero_or_one(tf.stop_gradient(tf.reduce_max(tf.abs(x), [1, 2], keepdims=True)))
    rows, left = _orthogonalize_rows(x / scale)
    squares = tf.reduce_sum(rows * rows, 2, keepdims=True)
    norms = tf.sqrt(nonzero_or_one(squares))
    values = tf.where(tf.equal(squares, 0), squares, norms * scale)
    right = rows / norms
    return (right, values, left) if is_tall else (left, values, right)


@kernel
def singular_values(x: Tensor) -> Tensor:
    """Return the singular values of each matrix, the largest first."""
    if 0 in x.shape.as_list():
        return broadcast_to(tf.zeros([], x.dtype), [*dims(x)[:-2], diagonal_length(x)])
    values = _unsorted_svd(matrix_stack(x))[1][:, :, 0]
    return unstacked(gather_elements(values, sorted_positions(values, 1, True, diagonal_length(x)), 1), x)


@kernel
def pseudo_inverse(x: Tensor, atol: float, rtol: TensorOrNumber) -> Tensor:
    """Return the Moore-Penrose inverse. Singular values up to `atol`, or `rtol` times the largest, count as zero."""
    stack = matrix_stack(x)
    if 0 in x.shape.as_list():
        return unstacked(tf.transpose(stack, [0, 2, 1]), x)
    left, values, right = _unsorted_svd(stack)
    cutoff = tf.maximum(tf.reduce_max(values, 1, keepdims=True) * tf.cast(rtol, values.dtype), atol)
    if not x.shape[-2:].is_fully_defined():  # If there are more rows than columns, the surplus values are noise.
        ranks = sorted_positions(sorted_positions(values, 1, True), 1)
        cutoff = tf.where(tf.cast(ranks, tf.int32) < diagonal_length(x), cutoff, values)
    scaled = tf.where(values <= cutoff, tf.zeros([], values.dtype), left / nonzero_or_one(values))
    return unstacked(tf.matmul(right, scaled, transpose_a=True), x)

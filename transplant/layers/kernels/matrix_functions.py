"""Functions of matrices that are found by iteration, in operators that TFLite has."""

import math

import tensorflow as tf

from transplant.layers.kernels.factorizations import diagonal_length, in_steps, matrix_stack, nonzero_or_one, unstacked
from transplant.layers.kernels.indexing import gather_elements
from transplant.layers.kernels.shaping import broadcast_to, slice_axis, with_known_lengths
from transplant.layers.kernels.sorting import sorted_positions
from transplant.layers.kernels.table import Length, Operand, Tensor, dim, dims, kernel

MAX_JACOBI_SWEEPS = 30  # about ten are needed


def _unit_matrix(size: Length, dtype: tf.DType) -> Tensor:
    return tf.cast(tf.equal(tf.range(size)[:, None], tf.range(size)), dtype)


@kernel
def matrix_exponential(x: Tensor) -> Tensor:
    """Halves x until its norm is at most 1, sums Taylor's series, and squares that as often."""
    if 0 in x.shape.as_list():
        return x
    stack = matrix_stack(x)
    norm = tf.stop_gradient(tf.reduce_max(tf.reduce_sum(tf.abs(stack), 1, keepdims=True), 2, keepdims=True))
    norm = tf.where((norm > 1) & (norm < math.inf), norm, tf.ones([], norm.dtype))
    halvings = tf.math.ceil(tf.math.log(norm) / math.log(2))
    small, unit = stack * tf.pow(tf.constant(0.5, norm.dtype), halvings), _unit_matrix(dim(x, -1), norm.dtype)
    terms = 18 if norm.dtype == tf.float64 else 11
    total = unit + small / terms
    for term in range(terms - 1, 0, -1):
        total = unit + tf.matmul(small, total) / term
    counts = tf.cast(halvings, tf.int32)

    def square(step: Tensor, power: Tensor) -> list[Tensor]:
        return [tf.where(step < counts, tf.matmul(power, power), power)]

    return unstacked(in_steps(tf.reduce_max(counts), square, total)[0], x)


def _orthogonalized(x: Tensor) -> tuple[Tensor, Tensor]:
    """`R @ x` with orthogonal rows, and that rotation R, by Jacobi's method. An odd number of rows gains a zero one.

    A round rotates disjoint pairs of rows. Then all but the first change seats, so that a sweep pairs each with each.
    """
    batch, count, width = dims(x)
    half = (count + 1) // 2
    rows = tf.concat([x, broadcast_to(_unit_matrix(count, x.dtype), [batch, count, count])], 2)
    rows = with_known_lengths(tf.pad(rows, [[0, 0], [0, 2 * half - count], [0, 0]]), [batch, 2 * half, width + count])
    seats, sweep = tf.range(2 * half), 2 * half - 1
    moved = tf.where(seats > 0, seats % sweep + 1, 0)
    tolerance = 2.0 ** (-50 if x.dtype == tf.float64 else -21)

    def rotate(rounds: Tensor, calm: Tensor, before: Tensor) -> list[Tensor]:
        own, facing = before[:, :, :width], tf.gather(before, sweep - seats, axis=1)
        other = facing[:, :, :width]
        mine, theirs, shared = (
            tf.reduce_sum(one * two, 2, keepdims=True) for one, two in ((own, own), (other, other), (own, other))
        )
        total = nonzero_or_one(mine + theirs)  # so that the squares of small rows do not underflow
        gap, twice = (theirs - mine) / total, 2 * shared / total
        tangent = twice / (tf.abs(gap) + tf.sqrt(nonzero_or_one(gap * gap + twice * twice)))
        tangent = tf.where((gap > 0) | (tf.equal(gap, 0) & (seats < half)[:, None]), tangent, -tangent)
        after = tf.gather((before - tangent * facing) / tf.sqrt(1 + tangent * tangent), moved, axis=1)
        is_skew = tf.reduce_any(tf.abs(shared) > tolerance * tf.sqrt(mine) * tf.sqrt(theirs))
        return [rounds + 1, tf.where(is_skew, 0, calm + 1), with_known_lengths(after, rows.shape)]

    def goes_on(rounds: Tensor, calm: Tensor, _: Tensor) -> Tensor:
        return (calm < sweep) & (rounds < MAX_JACOBI_SWEEPS * sweep)

    result = tf.while_loop(goes_on, rotate, [tf.constant(0), tf.constant(0), rows])[2]
    return slice_axis(result, 2, None, width), slice_axis(result, 2, width, None)


def _singular_parts(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """U transposed, S as a column, and V transposed, of a stack. Unsorted; where S is zero, the vectors may be."""
    is_tall = x.shape[1:].is_fully_defined() and x.shape[1] > x.shape[2]
    x = tf.transpose(x, [0, 2, 1]) if is_tall else x
    scale = nonzero_or_one(tf.stop_gradient(tf.reduce_max(tf.abs(x), [1, 2], keepdims=True)))
    rows, left = _orthogonalized(x / scale)
    squares = tf.reduce_sum(rows * rows, 2, keepdims=True)
    norms = tf.sqrt(nonzero_or_one(squares))
    values, right = tf.where(tf.equal(squares, 0), squares, norms * scale), rows / norms
    return (right, values, left) if is_tall else (left, values, right)


@kernel
def singular_values(x: Tensor) -> Tensor:
    """The largest first."""
    if 0 in x.shape.as_list():
        return broadcast_to(tf.zeros([], x.dtype), [*dims(x)[:-2], diagonal_length(x)])
    values = _singular_parts(matrix_stack(x))[1][:, :, 0]
    return unstacked(gather_elements(values, sorted_positions(values, 1, True, diagonal_length(x)), 1), x)


@kernel
def pseudo_inverse(x: Tensor, atol: float, rtol: Operand) -> Tensor:
    """Singular values up to `atol`, or `rtol` times the largest, count as zero."""
    stack = matrix_stack(x)
    if 0 in x.shape.as_list():
        return unstacked(tf.transpose(stack, [0, 2, 1]), x)
    left, values, right = _singular_parts(stack)
    cut = tf.maximum(tf.reduce_max(values, 1, keepdims=True) * tf.cast(rtol, values.dtype), atol)
    if not x.shape[-2:].is_fully_defined():  # rows beyond the number of columns leave only rounding noise
        ranks = sorted_positions(sorted_positions(values, 1, True), 1)
        cut = tf.where(tf.cast(ranks, tf.int32) < diagonal_length(x), cut, values)
    scaled = tf.where(values <= cut, tf.zeros([], values.dtype), left / nonzero_or_one(values))
    return unstacked(tf.matmul(right, scaled, transpose_a=True), x)

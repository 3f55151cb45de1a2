"""Computes an einsum of one or two operands with transposes, sums and one matrix product.

`structure.py` holds the rule that uses this. A *term* is the string of one operand's axis letters, such as "bij".
"""

import math
import string
from collections.abc import Sequence

import tensorflow as tf

from transplant.layers.kernels.table import dims


def explicit_terms(equation: str, ranks: Sequence[int]) -> list[str]:
    """Splits an equation into its terms, the result's last, and writes each ellipsis out with unused letters.

    The letters are taken from the end of the unused ones, so ellipses of different lengths align as in broadcasting.

    Args:
        equation: An equation with an explicit result, such as "...ij,jk->...ik".
        ranks: The rank of each operand, and then the result's.
    """
    unused = "".join(letter for letter in string.ascii_letters if letter not in equation)
    terms = []
    for term, rank in zip(equation.replace("->", ",").split(","), ranks, strict=True):
        ellipsis_rank = rank - len(term.replace("...", ""))
        terms.append(term.replace("...", unused[len(unused) - ellipsis_rank :]))
    return terms


def contract(terms: list[str], result: str, *operands: tf.Tensor) -> tf.Tensor:
    """Emits the einsum of the operands. No term may have an ellipsis or repeat a letter.

    With two operands, each letter has one of four roles in a batched matrix product. It is a batch axis if both
    operands and the result have it, and an inner axis if only the operands do. It is a row or a column if the result
    has it from one operand. A letter that only one operand has is summed first.
    """
    if len(operands) == 1:
        return _arrange(operands[0], terms[0], list(result))
    left, right = terms
    batch = [letter for letter in result if letter in left and letter in right]
    inner = [letter for letter in left if letter in right and letter not in result]
    rows = [letter for letter in result if letter not in right]
    columns = [letter for letter in result if letter not in left]

    def as_matrices(x: tf.Tensor, term: str, first: list[str], second: list[str]) -> tf.Tensor:
        """Keeps the batch axes, and merges the axes of `first` and those of `second` into one axis each."""
        sizes = dict(zip(term, dims(x), strict=True))
        shape = [math.prod([sizes[letter] for letter in group]) for group in (*batch, first, second)]
        return tf.reshape(_arrange(x, term, batch + first + second), shape)

    y = tf.matmul(as_matrices(operands[0], left, rows, inner), as_matrices(operands[1], right, inner, columns))
    sizes = dict(zip(left + right, dims(operands[0]) + dims(operands[1]), strict=True))
    y = tf.reshape(y, dims(y)[:-2] + [sizes[letter] for letter in rows + columns])
    return _arrange(y, "".join(batch + rows + columns), list(result))


def _arrange(x: tf.Tensor, term: str, order: list[str]) -> tf.Tensor:
    """Sums over the axes whose letters `order` lacks, and transposes the others into that order."""
    summed = [axis for axis, letter in enumerate(term) if letter not in order]
    if summed:
        x = tf.reduce_sum(x, summed)
    kept = [letter for letter in term if letter in order]
    return tf.transpose(x, [kept.index(letter) for letter in order]) if kept != order else x

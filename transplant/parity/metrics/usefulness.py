"""Measures whether a lossy file is still useful: whether its outputs follow the inputs, and keep their top classes.

An rms error relative to the output's own rms misses both. A regressor of 290 ± 0.2 that always says 290 has an error
of 0.1%, and is useless. `comparison/lossy.py` applies these measures unless the user sets `max_error`.

The functions take one array for each sample, in the original's axes. A "decision" is one row of class scores, such as
one image's or one pixel's.
"""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from transplant._support.error_measures import are_probabilities, part_masks, rms

MAX_VARIATION_ERROR = 0.5
MIN_AGREEMENT = 0.7
MIN_OBSERVATIONS = 16  # A share of fewer varying numbers, or of fewer decisions, is mostly chance.
_MIN_VARIATION = 1e-5  # A part that varies by less than this share of its rms does not depend on the input.
_MAX_SEPARATE_COLUMNS = 16
_TIE_MARGIN = 0.05  # Classes that score within this share of the scores' interquartile range are equally right.
_MAX_SHARE_OF_ONE_ANSWER = 0.75
_MAX_NEIGHBOUR_CORRELATION = 0.8
_MIN_VOCABULARY = 1000
# An output with such a name holds features, whose largest entry means nothing.
_FEATURE_NAMES = re.compile("embed|hidden|feature|encoded|pool|latent", re.IGNORECASE)


class OutputDescription(NamedTuple):
    """Describes one output, in the original's axes.

    Attributes:
        free_axes: The axes whose size is dynamic.
        class_axis: The axis along which class scores would lie, if the output has any.
    """

    name: str
    free_axes: tuple[int, ...]
    class_axis: int | None


class TopClassAgreement(NamedTuple):
    """The share of decisions in which a file picks the original's top class, and how many decisions there were."""

    share: float
    decisions: int


def is_vocabulary(output: OutputDescription, array: np.ndarray) -> bool:
    """Returns whether these are logits of so many classes that a user only picks among the top ones."""
    if "logits" not in output.name or output.class_axis is None or array.dtype.kind != "f":
        return False
    return bool(array.shape[output.class_axis] >= _MIN_VOCABULARY)


def centre_vocabulary_logits(output: OutputDescription, array: np.ndarray) -> np.ndarray:
    """Subtracts each row's median from the logits of a vocabulary, and returns any other array as it is.

    The softmax ignores that offset, and it may be so large that it hides the errors that matter.
    """
    if not is_vocabulary(output, array):
        return array
    offsets = np.nan_to_num(np.median(array, output.class_axis, keepdims=True), posinf=0, neginf=0)
    return np.asarray(array - offsets)


def variation_error(
    output: OutputDescription, expected: Sequence[np.ndarray], actual: Sequence[np.ndarray], is_real: bool
) -> float | None:
    """Returns the rms error over the rms of the output's variation between inputs, in the part where that is largest.

    A file that ignores its input gets about 1. The result is None if too few numbers vary.

    Args:
        is_real: Whether the inputs are real data. A model varies much less between draws of noise than between real
            inputs. So for noise, a constant offset is forgiven, and only the part of the error that varies is counted.
    """
    if expected[0].dtype.kind != "f":
        return None
    axes = output.free_axes
    if len(expected) == 1 and expected[0].ndim and not axes:
        axes = (0,)  # A lone sample of a fixed shape can only vary along its batch.
    expected_rows = pool_samples(expected, axes).astype("float64")
    actual_rows = pool_samples(actual, axes).astype("float64")
    if expected_rows[1:].size < MIN_OBSERVATIONS:
        return None
    is_finite = np.isfinite(expected_rows).all(0) & np.isfinite(actual_rows).all(0)
    expected_rows = np.where(is_finite, expected_rows, 0)
    actual_rows = np.where(is_finite, actual_rows, 0)

    variation = expected_rows - expected_rows.mean(0)
    errors = actual_rows - expected_rows
    if not is_real:
        errors -= errors.mean(0)
    parts = part_masks(expected_rows, unsliced=(0,))
    if expected_rows[0].size <= _MAX_SEPARATE_COLUMNS and not are_probabilities(expected_rows):
        parts += part_masks(variation, unsliced=(0,))  # Each of a regressor's few outputs may have its own unit.
    varying_parts = [part for part in parts if rms(variation[part]) > _MIN_VARIATION * rms(expected_rows[part])]
    return max((rms(errors[part]) / rms(variation[part]) for part in varying_parts), default=None)


def agreement(
    output: OutputDescription, expected: Sequence[np.ndarray], actual: Sequence[np.ndarray], is_real: bool
) -> TopClassAgreement | None:
    """Measures how often the file picks the original's top class, or one that all but ties with it.

    The result is None if the output holds no class scores, or if the inputs gave too few different decisions.
    """
    axis = output.class_axis
    if axis is None or axis in output.free_axes or expected[0].dtype.kind != "f" or _FEATURE_NAMES.search(output.name):
        return None
    other_axes = tuple(other for other in range(expected[0].ndim) if other != axis)
    expected_scores = pool_samples(expected, other_axes)
    actual_scores = pool_samples(actual, other_axes)
    decisions, classes = expected_scores.shape
    is_finite = np.isfinite(expected_scores)
    if decisions < MIN_OBSERVATIONS or classes < 2 or not is_finite.any() or _is_a_signal(expected_scores):
        return None
    if not is_real and np.bincount(expected_scores.argmax(1)).max() > _MAX_SHARE_OF_ONE_ANSWER * decisions:
        return None  # A classifier sees all noise alike, so this is one decision made many times.
    return TopClassAgreement(float(np.mean(keeps_top_class(expected_scores, actual_scores))), decisions)


def keeps_top_class(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """Returns, for each row of class scores, whether the file picks the top class or one that all but ties with it."""
    lower_quartile, upper_quartile = np.quantile(expected[np.isfinite(expected)], [0.25, 0.75])
    margin = _TIE_MARGIN * (upper_quartile - lower_quartile)
    score_of_chosen = expected[np.arange(len(expected)), actual.argmax(1)]
    return np.asarray(~(score_of_chosen < expected.max(1) - margin))


def is_too_low(share: float, decisions: int) -> bool:
    """Returns whether an agreement is below the limit by more than its standard error."""
    standard_error = math.sqrt(MIN_AGREEMENT * (1 - MIN_AGREEMENT) / decisions)
    return share < MIN_AGREEMENT - standard_error


def pool_samples(arrays: Sequence[np.ndarray], axes: tuple[int, ...]) -> np.ndarray:
    """Merges the samples and these axes into one first axis. Samples unlike the first in other axes are left out.

    For example, arrays of shapes (2, 7, 10) and (3, 5, 10) give (29, 10) for the axes (0, 1).
    """
    count = len(axes)
    moved = [np.moveaxis(array, axes, range(count)) for array in arrays]
    row_shape = moved[0].shape[count:]
    matching = [array for array in moved if array.shape[count:] == row_shape]
    return np.concatenate([array.reshape(math.prod(array.shape[:count]), *row_shape) for array in matching])


def _is_a_signal(rows: np.ndarray) -> bool:
    """Returns whether neighbouring columns rise and fall together.

    Classes have no order, so such an axis is time, frequency or colour, and its largest entry is no decision.
    """
    finite = np.nan_to_num(rows.astype("float64"), nan=0, posinf=0, neginf=0)
    centred = finite - finite.mean(0)
    left, right = centred[:, :-1], centred[:, 1:]
    return bool(np.mean(left * right) > _MAX_NEIGHBOUR_CORRELATION * rms(left) * rms(right))

"""Measures of what a lossy file's user consumes: how an output follows the input, and which class wins.

An rms error over the output's own rms misses both. A regressor of 290 ± 0.2 that always says 290 has an error of 0.1%.
"""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from transplant._support.parts import are_probabilities, parts_of, rms

MAX_VARIATION_ERROR = 0.5
MIN_AGREEMENT = 0.7
MIN_OBSERVATIONS = 16  # numbers that vary, or decisions; a share of fewer is chance
_CONSTANT = 1e-5  # a part that varies by less than this share of its rms does not depend on the input
_MAX_SEPARATE_COLUMNS = 16
_TIE = 0.05  # of the scores' interquartile range; classes that score this close are equally right
_MAX_SHARE_OF_ONE_ANSWER = 0.75
_MAX_CORRELATION = 0.8  # of neighbouring scores
_MIN_VOCABULARY = 1000
_FEATURES = re.compile("embed|hidden|feature|encoded|pool|latent", re.IGNORECASE)


class Output(NamedTuple):
    """What is known about one output, in the original's axes."""

    name: str
    free_axes: tuple[int, ...]
    class_axis: int | None  # where class scores would lie


def is_vocabulary(output: Output, array: np.ndarray) -> bool:
    """Whether these are logits of so many classes that a user only picks among the top ones."""
    axis = output.class_axis
    return (
        "logits" in output.name
        and axis is not None
        and array.dtype.kind == "f"
        and array.shape[axis] >= _MIN_VOCABULARY
    )


def as_consumed(output: Output, array: np.ndarray) -> np.ndarray:
    """Removes each row's offset from the logits of a vocabulary: the softmax ignores it, and it may dwarf the rest."""
    if not is_vocabulary(output, array):
        return array
    return np.asarray(array - np.nan_to_num(np.median(array, output.class_axis, keepdims=True), posinf=0, neginf=0))


def variation_error(
    output: Output, expected: Sequence[np.ndarray], got: Sequence[np.ndarray], is_real: bool
) -> float | None:
    """Returns the rms error over the rms of the output's variation between inputs, in the part where that is largest.

    A model varies much less between draws of noise than between real inputs. So unless the inputs are real, only the
    share of the error that varies is counted. Returns None where too little varies.
    """
    if expected[0].dtype.kind != "f":
        return None
    axes = output.free_axes
    if len(expected) == 1 and expected[0].ndim and not axes:
        axes = (0,)  # a lone sample can only vary along its batch
    wanted, given = pooled(expected, axes).astype("float64"), pooled(got, axes).astype("float64")
    if wanted.size - wanted[:1].size < MIN_OBSERVATIONS:
        return None
    is_finite = np.isfinite(wanted).all(0) & np.isfinite(given).all(0)
    wanted, given = np.where(is_finite, wanted, 0), np.where(is_finite, given, 0)
    variation, errors = wanted - wanted.mean(0), given - wanted
    if not is_real:
        errors -= errors.mean(0)
    parts = parts_of(wanted, unsliced=(0,))
    if wanted[0].size <= _MAX_SEPARATE_COLUMNS and not are_probabilities(wanted):
        parts += parts_of(variation, unsliced=(0,))  # a regressor's few outputs may each have their own unit
    varying = [part for part in parts if rms(variation[part]) > _CONSTANT * rms(wanted[part])]
    return max((rms(errors[part]) / rms(variation[part]) for part in varying), default=None)


def agreement(
    output: Output, expected: Sequence[np.ndarray], got: Sequence[np.ndarray], is_real: bool
) -> tuple[float, int] | None:
    """Returns the share of decisions with the original's top class or one that ties with it, and their number.

    Returns None where the output holds no class scores, or where the inputs gave too few different decisions.
    """
    axis = output.class_axis
    if axis is None or axis in output.free_axes or expected[0].dtype.kind != "f" or _FEATURES.search(output.name):
        return None
    others = tuple(other for other in range(expected[0].ndim) if other != axis)
    wanted, given = pooled(expected, others), pooled(got, others)
    is_finite = np.isfinite(wanted)
    if len(wanted) < MIN_OBSERVATIONS or wanted.shape[1] < 2 or not is_finite.any() or _is_a_signal(wanted):
        return None
    if not is_real and np.bincount(wanted.argmax(1)).max() > _MAX_SHARE_OF_ONE_ANSWER * len(wanted):
        return None  # a classifier sees all noise alike, so this is one decision made many times
    low, high = np.quantile(wanted[is_finite], [0.25, 0.75])
    chosen = wanted[np.arange(len(wanted)), given.argmax(1)]
    return float(np.mean(~(chosen < wanted.max(1) - _TIE * (high - low)))), len(wanted)


def is_too_low(share: float, decisions: int) -> bool:
    """Whether an agreement is below the limit by more than its standard error."""
    return share < MIN_AGREEMENT - math.sqrt(MIN_AGREEMENT * (1 - MIN_AGREEMENT) / decisions)


def pooled(arrays: Sequence[np.ndarray], axes: tuple[int, ...]) -> np.ndarray:
    """Joins the samples and these axes into a first axis. Samples that differ in other axes are left out."""
    moved = [np.moveaxis(array, axes, range(len(axes))) for array in arrays]
    shape = moved[0].shape[len(axes) :]
    alike = [array for array in moved if array.shape[len(axes) :] == shape]
    return np.concatenate([x.reshape(math.prod(x.shape[: len(axes)]), *shape) for x in alike])


def _is_a_signal(rows: np.ndarray) -> bool:
    """Classes have no order. Where neighbours rise and fall together, the axis is time, frequency or colour."""
    finite = np.nan_to_num(rows.astype("float64"), nan=0, posinf=0, neginf=0)
    centred = finite - finite.mean(0)
    left, right = centred[:, :-1], centred[:, 1:]
    return bool(np.mean(left * right) > _MAX_CORRELATION * rms(left) * rms(right))

"""Error measures for tensors whose parts have very different scales.

A detector's output holds scores below 1 beside coordinates in the hundreds, and masked logits hold -1e9 beside
ordinary ones. Relative to the whole tensor's magnitude, the small part could be entirely wrong without a large
error. So validation and quantization find such parts, and measure each against its own scale.
"""

import math
from collections.abc import Container

import numpy as np

_PART_GAP = 8  # A part ends where the next larger magnitude is more than this many times as large.
_MIN_SLICE_SIZE = 8  # The magnitude of fewer numbers than this is a matter of chance.
_MAX_SORTED_COUNT = 2**16  # Larger tensors are sampled.


def local_scales(tensor: np.ndarray) -> np.ndarray:
    """Return, for each element, the typical magnitude of the part that it belongs to.

    An error is then measured relative to this scale. The scale is never less than the element's own magnitude,
    and never more than the tensor's largest finite one.
    """
    float_dtype = np.promote_types(tensor.real.dtype, "float32")
    magnitudes = np.nan_to_num(np.abs(tensor), nan=0, posinf=0).astype(float_dtype)
    distinct = _distinct_magnitudes(magnitudes)
    if not len(distinct):
        return np.full(magnitudes.shape, magnitudes.max(initial=0))
    # If n numbers spread evenly around zero, the k-th smallest magnitude is about k/n of their scale. That gives
    # an estimate of the scale below each gap, and one at the first eighth. The lowest one is that of the smallest
    # part.
    ranks = np.append(np.flatnonzero(distinct[1:] > _PART_GAP * distinct[:-1]), len(distinct) // 8)
    estimates = distinct[ranks] * (len(distinct) / (ranks + 1))
    typical = min(magnitudes.max(), estimates.min())
    scales = np.full(magnitudes.shape, typical, magnitudes.dtype)
    # A slice whose numbers are all small, such as one channel, has its own largest magnitude as its scale.
    for axis in _sliceable_axes(magnitudes):
        largest = magnitudes.max(_other_axes(magnitudes, axis), keepdims=True)
        np.minimum(scales, np.where(largest > 0, largest, typical), out=scales, where=magnitudes > 0)
    return np.asarray(np.maximum(scales, magnitudes))


def part_masks(tensor: np.ndarray, unsliced: Container[int] = ()) -> list[np.ndarray]:
    """Return a boolean mask for each part of the tensor's finite numbers. The masks may overlap.

    First, numbers that are far larger than the rest, such as the fill value of an attention mask, become a part,
    and the rest becomes another. The rest is then split further along each axis, into groups of slices with
    similar magnitudes. Probabilities stay one part, however small some of them are.

    Args:
        tensor: The expected values.
        unsliced: The axes along which no parts are looked for, such as the batch.
    """
    rest = np.isfinite(tensor)
    magnitudes = np.where(rest, np.abs(tensor), 0).astype("float64")
    parts = []
    threshold = _outlier_threshold(magnitudes)
    if threshold is not None:
        is_outlier = magnitudes > threshold
        parts.append(is_outlier)
        rest = rest & ~is_outlier
        magnitudes = np.where(is_outlier, 0, magnitudes)
    parts.append(rest)
    for axis in _sliceable_axes(magnitudes):
        if axis not in unsliced:
            parts += _parts_along(axis, tensor, magnitudes, rest)
    return parts


def _outlier_threshold(magnitudes: np.ndarray) -> float | None:
    """Return a value inside the lowest wide gap of the magnitudes, or None if there is no such gap.

    The numbers above the gap must exceed 1, and at least a quarter of the distinct magnitudes must lie below it.
    """
    distinct = _distinct_magnitudes(magnitudes)
    gaps = np.flatnonzero((distinct[1:] > 2 * _PART_GAP * distinct[:-1]) & (distinct[1:] > 1))
    gaps = gaps[gaps + 1 >= max(_MIN_SLICE_SIZE, len(distinct) / 4)]
    return float(distinct[gaps[0]] * _PART_GAP) if len(gaps) else None


def _parts_along(axis: int, tensor: np.ndarray, magnitudes: np.ndarray, mask: np.ndarray) -> list[np.ndarray]:
    """Split `mask` at each gap between the levels of the slices along `axis`, and return both sides of each split.

    A slice's level is the root mean square of its nonzero magnitudes.
    """
    others = _other_axes(magnitudes, axis)
    counts = np.maximum((magnitudes > 0).sum(others, keepdims=True), 1)
    levels = np.sqrt(np.square(magnitudes).sum(others, keepdims=True) / counts)
    ordered = np.sort(levels[levels > 0])
    parts = []
    for rank in np.flatnonzero(ordered[1:] > _PART_GAP * ordered[:-1])[::-1]:
        # A few small slices among many are dead channels, not a part.
        if rank + 1 >= levels.size / 32 and not are_probabilities(tensor[mask]):
            above = mask & (levels > ordered[rank])
            mask = mask & (levels <= ordered[rank])
            parts += [above, mask]
    return parts


def rms(numbers: np.ndarray) -> float:
    """Return the root mean square, or 0 for an empty array."""
    return math.sqrt(np.square(np.abs(numbers), dtype="float64").sum() / max(numbers.size, 1))


def rms_error(expected: np.ndarray, got: np.ndarray, parts: list[np.ndarray]) -> float:
    """Return the largest relative error, `rms(got - expected) / rms(expected)`, of any part. NaN counts as infinite."""
    with np.errstate(all="ignore"):
        errors = [rms(got[part] - expected[part]) / max(rms(expected[part]), 1e-30) for part in parts]
    return float(np.nan_to_num(errors, nan=math.inf, posinf=math.inf).max())


def lossy_error(expected: np.ndarray, got: np.ndarray, unsliced: Container[int] = ()) -> float:
    """Measure the error of a lossy result, such as a quantized model's.

    Returns:
        For floats, the relative rms error of the worst part (see `part_masks`). For integers and booleans, the
        share of elements that differ. It is infinite if the shapes differ, or if a NaN or an infinity is not
        reproduced.
    """
    if expected.shape != got.shape:
        return math.inf
    if expected.dtype.kind in "biu":
        return float(np.mean(expected != got)) if expected.size else 0.0
    is_non_finite = ~np.isfinite(expected)
    if not np.array_equal(expected[is_non_finite], got[is_non_finite], True):
        return math.inf
    return rms_error(expected, got, part_masks(expected, unsliced))


def _distinct_magnitudes(magnitudes: np.ndarray) -> np.ndarray:
    """Return the distinct nonzero magnitudes in rising order, so that a repeated fill value counts once."""
    flat = magnitudes.ravel()
    if len(flat) > _MAX_SORTED_COUNT:
        flat = flat[np.random.default_rng(0).integers(len(flat), size=_MAX_SORTED_COUNT)]
    return np.unique(flat[flat > 0]).astype("float64")


def _sliceable_axes(tensor: np.ndarray) -> list[int]:
    """Return the axes that have several slices, each large enough to have a meaningful magnitude."""
    return [axis for axis, length in enumerate(tensor.shape) if length > 1 and tensor.size >= _MIN_SLICE_SIZE * length]


def _other_axes(tensor: np.ndarray, axis: int) -> tuple[int, ...]:
    return tuple(other for other in range(tensor.ndim) if other != axis)


def are_probabilities(numbers: np.ndarray) -> bool:
    """Return whether all numbers are floats between 0 and 1."""
    return numbers.dtype.kind == "f" and bool(((numbers >= 0) & (numbers <= 1)).all())

"""The parts of a tensor that have scales of their own: scores beside boxes, or logits beside masked ones."""

import math
from collections.abc import Container

import numpy as np

_GAP = 8  # between neighbouring magnitudes, at which one part ends
_SHORTEST_SLICE = 8  # the magnitude of fewer numbers is chance
_MAX_SORTED = 2**16


def local_scales(tensor: np.ndarray) -> np.ndarray:
    """For each number, the magnitude that is usual in its part: never less than its own, or more than the largest."""
    sizes = np.nan_to_num(np.abs(tensor), nan=0, posinf=0).astype(np.promote_types(tensor.real.dtype, "float32"))
    distinct = _distinct(sizes)
    if not len(distinct):
        return np.full(sizes.shape, sizes.max(initial=0))
    # Where numbers spread evenly around zero, the smallest k of n reach about k/n of their scale. Less is another part.
    ranks = np.append(np.flatnonzero(distinct[1:] > _GAP * distinct[:-1]), len(distinct) // 8)
    usual = min(sizes.max(), (distinct[ranks] * (len(distinct) / (ranks + 1))).min())
    scales = np.full(sizes.shape, usual, sizes.dtype)
    for axis in _sliced_axes(sizes):
        largest = sizes.max(_others(sizes, axis), keepdims=True)
        np.minimum(scales, np.where(largest > 0, largest, usual), out=scales, where=sizes > 0)
    return np.asarray(np.maximum(scales, sizes))


def parts_of(tensor: np.ndarray, unsliced: Container[int] = ()) -> list[np.ndarray]:
    """Masks of the finite numbers, one for each part. Probabilities are one part, however small some of them are."""
    rest, found = np.isfinite(tensor), []
    sizes = np.where(rest, np.abs(tensor), 0).astype("float64")
    distinct = _distinct(sizes)
    ranks = np.flatnonzero((distinct[1:] > 2 * _GAP * distinct[:-1]) & (distinct[1:] > 1))
    for rank in ranks[ranks + 1 >= max(_SHORTEST_SLICE, len(distinct) / 4)][:1]:
        found.append(sizes > distinct[rank] * _GAP)
        rest, sizes = rest & ~found[0], np.where(found[0], 0, sizes)
    found.append(rest)
    for axis in (axis for axis in _sliced_axes(sizes) if axis not in unsliced):
        others = _others(sizes, axis)
        levels = np.sqrt(
            np.square(sizes).sum(others, keepdims=True) / np.maximum((sizes > 0).sum(others, keepdims=True), 1)
        )
        ordered, remaining = np.sort(levels[levels > 0]), rest
        for rank in np.flatnonzero(ordered[1:] > _GAP * ordered[:-1])[::-1]:
            if rank + 1 >= levels.size / 32 and not are_probabilities(tensor[remaining]):  # fewer are dead channels
                found += [remaining & (levels > ordered[rank]), remaining := remaining & (levels <= ordered[rank])]
    return found


def rms(numbers: np.ndarray) -> float:
    return math.sqrt(np.square(np.abs(numbers), dtype="float64").sum() / max(numbers.size, 1))


def rms_error(expected: np.ndarray, got: np.ndarray, parts: list[np.ndarray]) -> float:
    """The rms of the difference over the rms of what is expected, in the part where that is largest."""
    with np.errstate(all="ignore"):
        errors = [rms(got[part] - expected[part]) / max(rms(expected[part]), 1e-30) for part in parts]
    return float(np.nan_to_num(errors, nan=math.inf, posinf=math.inf).max())


def loss(expected: np.ndarray, got: np.ndarray, unsliced: Container[int] = ()) -> float:
    """For what is not meant to be exact: the rms error of the worst part; of labels, the share that differs."""
    if expected.shape != got.shape:
        return math.inf
    if expected.dtype.kind in "biu":
        return float(np.mean(expected != got)) if expected.size else 0.0
    odd = ~np.isfinite(expected)
    if not np.array_equal(expected[odd], got[odd], True):
        return math.inf
    return rms_error(expected, got, parts_of(expected, unsliced))


def _distinct(sizes: np.ndarray) -> np.ndarray:
    """The magnitudes above zero, in order. A mask's fill counts once, however often it stands."""
    flat = sizes.ravel()
    if len(flat) > _MAX_SORTED:
        flat = flat[np.random.default_rng(0).integers(len(flat), size=_MAX_SORTED)]
    return np.unique(flat[flat > 0]).astype("float64")


def _sliced_axes(tensor: np.ndarray) -> list[int]:
    return [axis for axis, length in enumerate(tensor.shape) if length > 1 and tensor.size >= _SHORTEST_SLICE * length]


def _others(tensor: np.ndarray, axis: int) -> tuple[int, ...]:
    return tuple(other for other in range(tensor.ndim) if other != axis)


def are_probabilities(numbers: np.ndarray) -> bool:
    return numbers.dtype.kind == "f" and bool(((numbers >= 0) & (numbers <= 1)).all())

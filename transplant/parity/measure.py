"""The measure of difference."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from numbers import Real
from typing import NamedTuple

import numpy as np

from transplant._support.parts import local_scales
from transplant.errors import TransplantError

TOLERANCE = 1e-4
NOISE_FACTOR = 10
LARGEST_NOISE = 1e-3  # PyTorch's own error past this is a flipped tie, which excuses nothing
SHAKE = 2.0**-21  # four times the spacing of float32, for the sums inside a layer
_MOST_DRAWS = 8
_TINY = np.finfo("float32").tiny  # TensorFlow rounds what is smaller to zero


def check_tolerance(tolerance: object) -> None:
    """Refuses a tolerance that no model could meet, or that any model would."""
    if tolerance is not None and not (isinstance(tolerance, Real) and 0 < float(tolerance) < 1):
        raise TransplantError(f"The tolerance is a number above 0 and below 1, such as 1e-3, not {tolerance!r}.")


def difference(expected: np.ndarray, got: np.ndarray, scales: np.ndarray | None = None) -> tuple[float, str]:
    """The largest difference over its scale, or infinity and the reason where what must match exactly does not.

    Without `scales`, each number's scale is the largest magnitude of all. With them it is never more than that.
    """
    if expected.shape != got.shape:
        return math.inf, f"the shape is {list(got.shape)}, not {list(expected.shape)}"
    if expected.dtype.kind not in "fc":
        count = np.count_nonzero(expected != got)
        return (math.inf, f"{count} of {expected.size} values differ") if count else (0.0, "")
    finite = np.isfinite(expected)
    if not np.array_equal(finite, np.isfinite(got)) or not np.array_equal(expected[~finite], got[~finite], True):
        return math.inf, "NaNs or infinities differ"
    with np.errstate(all="ignore"):
        largest = np.abs(expected).max(initial=0, where=finite)
        local = largest if scales is None else np.minimum(np.maximum(scales, _TINY / TOLERANCE), largest)
        scale = np.maximum(local, _TINY)
        return float((np.abs(expected - got) / scale).max(initial=0, where=finite)), ""


def error(expected: np.ndarray, got: np.ndarray) -> float:
    return difference(expected, got)[0]


def agree(expected: list[np.ndarray], got: list[np.ndarray]) -> bool:
    return len(expected) == len(got) and all(error(*pair) <= TOLERANCE for pair in zip(expected, got, strict=True))


def tolerance_for(noise: float) -> float:
    """`noise` is PyTorch's float32 result against its own in float64."""
    return max(TOLERANCE, NOISE_FACTOR * noise) if noise < LARGEST_NOISE else TOLERANCE


class Verdict(NamedTuple):
    error: float
    problem: str
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


class Shaking(ABC):
    """Runs a model again with every layer's result shaken in its last bits. `scales` grow with each draw."""

    def __init__(self) -> None:
        self.draws = 0
        self.scales: dict[int, np.ndarray] = {}  # by output: those at which the movement would be within tolerance

    @abstractmethod
    def usual_and_shaken(self) -> Iterable[tuple[np.ndarray, np.ndarray]]: ...

    def draw(self) -> None:
        self.draws += 1
        for index, (usual, moved) in enumerate(self.usual_and_shaken()):
            if usual.dtype.kind in "fc" and usual.shape == moved.shape:
                with np.errstate(all="ignore"):
                    scales = np.abs(moved - usual) * (NOISE_FACTOR / TOLERANCE)
                self.scales[index] = np.fmax(scales, self.scales.get(index, 0))


def verdicts(
    expected: list[np.ndarray],
    got: list[np.ndarray],
    widened: Callable[[], list[float]],
    rounding: Shaking,
    tolerance: float,
) -> list[Verdict]:
    """Each output's error, with each number on the scale of its part. What rounding can do is measured on need."""
    pairs = list(zip(expected, got, strict=True))
    local = [local_scales(want) if want.dtype.kind in "fc" else None for want in expected]
    tolerances = (
        [max(tolerance, limit) for limit in widened()]
        if any(error(*pair) > tolerance for pair in pairs)
        else [tolerance] * len(pairs)
    )
    is_close = all(error(*pair) <= limit for pair, limit in zip(pairs, tolerances, strict=True))
    while True:
        found = []
        for index, (pair, scales, limit) in enumerate(zip(pairs, local, tolerances, strict=True)):
            if scales is not None and index in rounding.scales and rounding.scales[index].shape == scales.shape:
                scales = np.maximum(scales, rounding.scales[index])
            found.append(Verdict(*difference(*pair, scales), limit))
        if all(verdict.passed for verdict in found) or not is_close or rounding.draws == _MOST_DRAWS:
            return found
        rounding.draw()

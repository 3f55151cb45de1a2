"""The measure of an exact conversion.

A number passes if it differs from the original's by at most the tolerance times its scale, or by at most
`NOISE_FACTOR` times its rounding noise. The noise takes reruns of the original, so it is measured only on need.
"""

import math
from numbers import Real
from typing import NamedTuple

import numpy as np

from transplant._support.parts import local_scales
from transplant.errors import TransplantError
from transplant.parity.noise import Noise, magnitudes

TOLERANCE = 1e-4
NOISE_FACTOR = 10
_MAX_RERUNS = 40
_MAX_IDLE_RERUNS = 8  # in a row that explain no further number
# An output is drowned in noise unless this share of its numbers is held to within this share of their scale.
_MIN_CLEAR_SHARE, MAX_CLEAR_ALLOWANCE = 0.5, 0.1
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
        return float((np.abs(expected - got) / _bounded(scales, expected)).max(initial=0, where=finite)), ""


def error(expected: np.ndarray, got: np.ndarray) -> float:
    return difference(expected, got)[0]


def agree(expected: list[np.ndarray], got: list[np.ndarray]) -> bool:
    return len(expected) == len(got) and all(error(*pair) <= TOLERANCE for pair in zip(expected, got, strict=True))


def _bounded(scales: np.ndarray | None, expected: np.ndarray) -> np.ndarray:
    """Returns the scales, limited to the largest expected magnitude and kept clear of subnormal numbers."""
    largest = np.abs(expected).max(initial=0, where=np.isfinite(expected))
    local = largest if scales is None else np.minimum(np.maximum(scales, _TINY / TOLERANCE), largest)
    return np.asarray(np.maximum(local, _TINY))


class Verdict(NamedTuple):
    """The outcome for one output. Its `tolerance` is above the one asked for where rounding noise explains more."""

    error: float
    problem: str
    tolerance: float
    is_drowned: bool = False  # it passes only because the noise is about as large as the output, which proves nothing

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


def verdicts(expected: list[np.ndarray], got: list[np.ndarray], noise: Noise, tolerance: float) -> list[Verdict]:
    """Judges each output. It adds reruns to `noise` for as long as they explain more of the differences."""
    outputs = [_Output(index, *pair, tolerance) for index, pair in enumerate(zip(expected, got, strict=True))]
    fewest, idle_reruns = math.inf, 0
    while unexplained := sum(output.count_unexplained(noise) for output in outputs):
        idle_reruns = 0 if unexplained < fewest else idle_reruns + 1
        fewest = min(fewest, unexplained)
        is_hopeless = any(output.is_hopeless(noise) for output in outputs)
        if is_hopeless or idle_reruns == _MAX_IDLE_RERUNS or noise.reruns >= _MAX_RERUNS:
            break
        noise.add_rerun()
    return [output.verdict for output in outputs]


class _Output:
    """One output under comparison. `verdict` is the best that the noise so far allows."""

    def __init__(self, index: int, expected: np.ndarray, got: np.ndarray, tolerance: float) -> None:
        self.index, self.expected, self.got, self.tolerance = index, expected, got, tolerance
        self.is_float = expected.dtype.kind in "fc"
        self.scales = local_scales(expected) if self.is_float else np.ones(expected.shape, "float32")
        self.verdict = Verdict(*difference(expected, got, self.scales), tolerance)

    def count_unexplained(self, noise: Noise) -> int:
        """Updates the verdict, and returns how many numbers still fail."""
        if self.verdict.passed:
            return 0
        if self.expected.shape != self.got.shape and noise.includes_flips and self.index in noise.reshaped:
            self.verdict = Verdict(0.0, "", self.tolerance, is_drowned=True)
            return 0
        spread = noise.spread.get(self.index)
        if spread is None or not spread.shape == self.expected.shape == self.got.shape:
            return self.expected.size + 1
        if self.is_float:
            return 1 if self.verdict.problem else self._count_floats(self._allowances(spread))
        count = np.count_nonzero((self.expected != self.got) & (spread == 0))
        if not count:
            self.verdict = Verdict(0.0, "", self.tolerance, is_drowned=bool(np.mean(spread == 0) < _MIN_CLEAR_SHARE))
        return int(count)

    def is_hopeless(self, noise: Noise) -> bool:
        """Whether the output fails in a way that more reruns cannot explain."""
        if self.verdict.passed or noise.includes_flips:
            return False
        if self.verdict.problem:
            return True
        if noise.reruns < 2 or self.index not in noise.spread:
            return False
        largest = max(NOISE_FACTOR * noise.spread[self.index].max(), TOLERANCE * magnitudes(self.expected).max())
        return bool(self._differences().max() > NOISE_FACTOR * largest)

    def _differences(self) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.where(np.isfinite(self.expected), np.abs(self.expected - self.got), 0)

    def _allowances(self, spread: np.ndarray) -> np.ndarray:
        """A number may stay in place by luck, so its noise counts as at least the median noise of the output."""
        moved = spread > 0
        if not moved.any():
            return spread
        scales = _bounded(self.scales, self.expected)
        with np.errstate(all="ignore"):
            # The lesser of the absolute and the relative median, so that no part lends its noise to another.
            usual = np.minimum(np.median(spread[moved]), np.median(spread[moved] / scales[moved]) * scales)
            return np.asarray(NOISE_FACTOR * np.maximum(spread, usual))

    def _count_floats(self, allowances: np.ndarray) -> int:
        differences = self._differences()
        with np.errstate(all="ignore"):
            # Noise widens a number's scale up to the output's largest magnitude, and beyond that its tolerance.
            widened = _bounded(np.maximum(self.scales, allowances / self.tolerance), self.expected)
            errors, limits = differences / widened, np.maximum(allowances / widened, self.tolerance)
        worst, count = errors.argmax(), int(np.count_nonzero(~(errors <= limits)))
        largest = float(errors.flat[worst])
        if count or largest <= self.tolerance:
            self.verdict = Verdict(largest, "", self.tolerance)
        else:
            self.verdict = Verdict(largest, "", float(limits.flat[worst]), self._is_drowned(allowances))
        return count

    def _is_drowned(self, allowances: np.ndarray) -> bool:
        is_clear = allowances <= MAX_CLEAR_ALLOWANCE * self.scales
        counted = is_clear[magnitudes(self.expected) > 0]
        return not counted.size or bool(counted.mean() < _MIN_CLEAR_SHARE)

"""The one measure of difference."""

import math

import numpy as np

TOLERANCE = 1e-4
NOISE_FACTOR = 10
LARGEST_NOISE = 1e-3  # PyTorch's own error past this is a flipped tie, which excuses nothing


def difference(expected: np.ndarray, got: np.ndarray) -> tuple[float, str]:
    """max|difference| / max|expected|, or infinity and the reason where what must match exactly does not."""
    if expected.shape != got.shape:
        return math.inf, f"the shape is {list(got.shape)}, not {list(expected.shape)}"
    if expected.dtype.kind not in "fc":
        count = np.count_nonzero(expected != got)
        return (math.inf, f"{count} of {expected.size} values differ") if count else (0.0, "")
    finite = np.isfinite(expected)
    if not np.array_equal(finite, np.isfinite(got)) or not np.array_equal(expected[~finite], got[~finite], True):
        return math.inf, "NaNs or infinities differ"
    if not finite.all():
        expected, got = expected[finite], got[finite]
    with np.errstate(over="ignore"):
        worst, scale = float(np.abs(expected - got).max(initial=0)), float(np.abs(expected).max(initial=0))
    return worst / max(scale, float(np.finfo("float32").tiny)), ""


def error(expected: np.ndarray, got: np.ndarray) -> float:
    return difference(expected, got)[0]


def agree(expected: list[np.ndarray], got: list[np.ndarray], tolerances: list[float] | None = None) -> bool:
    limits = tolerances or [TOLERANCE] * len(expected)
    return len(expected) == len(got) and all(
        error(*pair) <= it for *pair, it in zip(expected, got, limits, strict=True)
    )


def tolerance_for(noise: float) -> float:
    """`noise` is PyTorch's float32 result against its own in float64."""
    return max(TOLERANCE, NOISE_FACTOR * noise) if noise < LARGEST_NOISE else TOLERANCE

"""Estimates rounding noise: how far the original's own outputs move when it rounds differently.

The method is perturbation analysis. The original is run again with each layer's result changed in its last bits, as
another runtime's rounding would change it. A converted model cannot be expected to be closer than that. This module
holds what both references share; `references/` has the subclasses that do the runs.
"""

from abc import ABC, abstractmethod

import numpy as np

# The largest relative change of a perturbed number: two to four units in the last place of a float32.
PERTURBATION = 2.0**-22


class RoundingNoise(ABC):
    """Collects the noise of one sample's outputs, one rerun of the original at a time.

    Attributes:
        reruns: How many reruns have been made.
        spread: For each output's index, the largest change of each number so far. For integers it is 1 where they
            changed.
        reshaped: The indices of the outputs whose shape changed in some rerun.
        includes_flips: Whether a rerun may make another choice at a near-tie, such as another index in an argmax.
    """

    includes_flips = False

    def __init__(self) -> None:
        self.reruns = 0
        self.spread: dict[int, np.ndarray] = {}
        self.reshaped: set[int] = set()

    @abstractmethod
    def rerun(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Makes a new perturbed run. Returns a pair (unperturbed, perturbed) for each output, or [] if it fails."""

    def add_rerun(self) -> None:
        """Makes one more rerun, and widens `spread` wherever it moved an output further than the earlier ones."""
        self.reruns += 1
        for index, (unperturbed, perturbed) in enumerate(self.rerun()):
            if unperturbed.shape != perturbed.shape:
                self.reshaped.add(index)
                continue
            if unperturbed.dtype.kind in "fc":
                with np.errstate(all="ignore"):
                    change = np.abs(perturbed - unperturbed)
            else:
                change = (perturbed != unperturbed).astype("float32")
            self.spread[index] = np.maximum(np.nan_to_num(change, nan=0, posinf=0), self.spread.get(index, 0))


def perturb(array: np.ndarray, seed: int, floor: float = 0.0, size: float = PERTURBATION) -> np.ndarray:
    """Returns a float32 or complex64 array with each number moved by up to `size * (abs(number) + floor)`.

    The change imitates rounding, so it avoids what rounding would not do:

    - Equal numbers move alike, so an exact tie stays a tie.
    - An array of whole numbers, such as a mask or a count, is exact and does not move. Nor do arrays of other dtypes.
    - An array that lies within [0, inf), (-inf, 0] or [-1, 1] stays there, because a square root or an arc cosine may
      follow.
    """
    if array.dtype == "complex64":
        result = np.empty_like(array)
        result.real = perturb(array.real, seed, floor, size)
        result.imag = perturb(array.imag, seed, floor, size)
        return result
    if array.dtype != "float32" or np.array_equal(array, np.round(array)):
        return array
    with np.errstate(all="ignore"):
        scale = finite_magnitudes(array) + np.float32(floor)
        moved = array + _hash_to_unit_range(array, seed) * scale * np.float32(size)
    smallest = np.fmin.reduce(array, axis=None)
    largest = np.fmax.reduce(array, axis=None)
    # `not x < bound` differs from `x >= bound` for an array of NaNs, which must still find a bound.
    lower_bound = max(bound for bound in (-np.inf, -1, 0) if not smallest < bound)
    upper_bound = min(bound for bound in (np.inf, 1, 0) if not largest > bound)
    return np.asarray(np.clip(moved, lower_bound, upper_bound), "float32")


def finite_magnitudes(array: np.ndarray) -> np.ndarray:
    """Returns the absolute values, with 0 for NaN and infinity."""
    magnitudes = np.asarray(np.abs(array))
    magnitudes[~np.isfinite(magnitudes)] = 0
    return magnitudes


def _hash_to_unit_range(array: np.ndarray, seed: int) -> np.ndarray:
    """Returns a pseudo-random number in [-1, 1) for each float32, which depends only on its bits and the seed."""
    bits = array.view("uint32")
    for factor in np.random.default_rng(seed).integers(2**32, size=3, dtype="uint32"):
        bits = (bits ^ (bits >> 15)) * (factor | 1) + factor
    return np.asarray(np.asarray(bits).view("int32").astype("float32") * np.float32(2.0**-31))

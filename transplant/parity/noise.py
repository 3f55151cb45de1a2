"""Rounding noise: how far the original's own outputs move when it rounds differently. It needs no PyTorch."""

from abc import ABC, abstractmethod

import numpy as np

SHAKE = 2.0**-22  # the largest relative change of a shaken number: two to four units in float32's last place

Arrays = list[np.ndarray]


class Noise(ABC):
    """Collects the noise of one sample's outputs, one rerun of the original at a time.

    Attributes:
        spread: By output, the largest change of each number so far. For integers it is 1 where they changed.
        reshaped: The outputs whose shape changed in some rerun.
        includes_flips: Whether a rerun may make another choice at a near-tie.
    """

    includes_flips = False

    def __init__(self) -> None:
        self.reruns = 0
        self.spread: dict[int, np.ndarray] = {}
        self.reshaped: set[int] = set()

    @abstractmethod
    def usual_and_rerun(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Returns each output as it usually is, and from a new rerun; or nothing if that rerun fails."""

    def add_rerun(self) -> None:
        self.reruns += 1
        for index, (usual, moved) in enumerate(self.usual_and_rerun()):
            if usual.shape != moved.shape:
                self.reshaped.add(index)
                continue
            with np.errstate(all="ignore"):
                change = np.abs(moved - usual) if usual.dtype.kind in "fc" else (moved != usual).astype("float32")
            self.spread[index] = np.maximum(np.nan_to_num(change, nan=0, posinf=0), self.spread.get(index, 0))


def shaken(array: np.ndarray, seed: int, floor: float = 0.0, size: float = SHAKE) -> np.ndarray:
    """Returns a float32 array with each number moved by up to `size * (abs(number) + floor)`.

    Equal numbers move alike, so an exact tie stays a tie. An array of whole numbers, such as a mask or a count, is
    exact and does not move. Neither does an array leave [0, inf), (-inf, 0] or [-1, 1] if it lies within, because
    a square root or an arc cosine may follow.
    """
    if array.dtype == "complex64":
        result = np.empty_like(array)
        result.real, result.imag = shaken(array.real, seed, floor, size), shaken(array.imag, seed, floor, size)
        return result
    if array.dtype != "float32" or np.array_equal(array, np.round(array)):
        return array
    with np.errstate(all="ignore"):
        moved = array + _hashed(array, seed) * (magnitudes(array) + np.float32(floor)) * np.float32(size)
    least, most = np.fmin.reduce(array, axis=None), np.fmax.reduce(array, axis=None)
    lowest = max(bound for bound in (-np.inf, -1, 0) if not least < bound)
    highest = min(bound for bound in (np.inf, 1, 0) if not most > bound)
    return np.asarray(np.clip(moved, lowest, highest), "float32")


def magnitudes(array: np.ndarray) -> np.ndarray:
    """Returns the absolute values, with 0 for NaN and infinity."""
    sizes = np.asarray(np.abs(array))
    sizes[~np.isfinite(sizes)] = 0
    return sizes


def _hashed(array: np.ndarray, seed: int) -> np.ndarray:
    """Returns a pseudo-random number in [-1, 1) for each float32, which depends only on its bits and the seed."""
    bits = array.view("uint32")
    for factor in np.random.default_rng(seed).integers(2**32, size=3, dtype="uint32"):
        bits = (bits ^ (bits >> 15)) * (factor | 1) + factor
    return np.asarray(np.asarray(bits).view("int32").astype("float32") * np.float32(2.0**-31))

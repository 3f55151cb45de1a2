"""Measures a float file's tensors on samples, and what int8 does to them. It is called through `isolated`."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from transplant._support.parts import parts_of, rms, rms_error
from transplant.export.lite.runtime.interpreter import from_port, invoke, transparent

Sample = Sequence[np.ndarray]
_MAX_LOSS, _MAX_LOSS_OF_A_PART = 0.1, 0.04  # rms, by rounding one tensor
_MAX_LOSS_OF_VARIATION = 0.2
DTYPES = ("int8", "int16")
_HEADROOM, _MASK_FILL = 2, 1e30
_ENOUGH_NUMBERS = 2**16  # of one tensor, to tell that loss
_BITS_IN_A_BIN = 18  # a float's leading bits name its bin, which is then 3% wide at any size
_BINS = ((np.arange(2**32 >> _BITS_IN_A_BIN, dtype="uint32") * 2 + 1) << _BITS_IN_A_BIN - 1).view("float32")
_SHARES = np.geomspace(1, 0.2, 20)  # of a range, that are tried
_CLIPPING_COSTS = 4  # times what rounding does: its errors have one sign, and meet the numbers that matter most


class Grid(NamedTuple):
    """The numbers that an integer tensor can hold."""

    scale: float
    zero: int
    dtype: str = "int8"

    @staticmethod
    def spanning(low: float, high: float, dtype: str = "int8") -> "Grid":
        low, high = min(low, 0.0), max(high, 0.0)  # zero is exact, for padding
        if dtype == "int16":  # its kernels take no zero point, so the room is ample, and some is left for larger inputs
            return Grid(float(np.float32(max(-low, high, 1e-16) * _HEADROOM / 32767)), 0, dtype)
        scale = float(np.float32(max((high - low) / 255, 1e-20)))
        return Grid(scale, round(-128 - low / scale))

    def rounded(self, numbers: np.ndarray) -> np.ndarray:
        limits = np.iinfo(self.dtype)
        return np.asarray(np.clip(np.rint(numbers / self.scale) + self.zero, limits.min, limits.max)).astype(self.dtype)

    def restored(self, steps: np.ndarray) -> np.ndarray:
        return np.asarray((steps.astype("float32") - self.zero) * self.scale)


class Measured(NamedTuple):
    grid: Grid
    fits: bool  # the grid can hold it: it is finite, it varies, and rounding loses no part of it
    tight: Grid | None = None  # a finer one, which clips the rare numbers
    means: np.ndarray | None = None  # of each channel


def measure_tensors(
    content: bytes,
    samples: Sequence[Sample],
    indices: Collection[int],
    fixed: Mapping[int, Mapping[str, Grid]],
    mixed: Collection[int],
    averaged: Collection[int],
    consumed: Collection[int],
) -> dict[int, dict[str, Measured]]:
    """For each of `DTYPES`. `fixed` are the grids that a kernel dictates. The slices of the `mixed` tensors may have
    scales of their own. A grid holds one of the `consumed` outputs only if that keeps its variation between samples."""
    interpreter = transparent(content)
    extremes: dict[int, list[float]] = defaultdict(list)
    kept: dict[int, list[np.ndarray]] = defaultdict(list)
    counts: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(len(_BINS), "float32"))
    means: dict[int, list[np.ndarray]] = defaultdict(list)
    for sample in samples:
        invoke(interpreter, sample)
        for index in indices:
            if (tensor := _read(interpreter, index)).size:
                extremes[index] += [float(tensor.min()), float(tensor.max())]
                counts[index] += np.bincount(tensor.ravel().view("uint32") >> _BITS_IN_A_BIN, minlength=len(_BINS))
                if index in averaged:
                    means[index].append(tensor.reshape(-1, tensor.shape[-1]).mean(0))
                earlier = kept[index]
                is_wanted = len(earlier) * tensor.size < _ENOUGH_NUMBERS or (index in consumed and len(earlier) < 2)
                if not earlier or (earlier[0].shape == tensor.shape and is_wanted):
                    earlier.append(tensor)
    measured = {index: {dtype: Measured(Grid(1.0, 0, dtype), fits=False) for dtype in DTYPES} for index in indices}
    for index, numbers in extremes.items():
        if np.isfinite(numbers).all() and min(numbers) < max(numbers):
            seen, is_held = np.stack(kept.pop(index)), False
            for dtype in DTYPES:
                grid = fixed[index][dtype] if index in fixed else Grid.spanning(min(numbers), max(numbers), dtype)
                if not is_held and survives(seen, grid, index in mixed):
                    is_held = index not in consumed or _keeps_variation(seen, grid)
                is_free = dtype == "int8" and index not in fixed and index not in mixed
                tight = tightest(counts[index], min(numbers), max(numbers)) if is_free else None
                mean = np.mean(means[index], 0) if index in averaged else None
                measured[index][dtype] = Measured(grid, is_held, tight, mean)
    return measured


def tightest(counts: np.ndarray, low: float, high: float) -> Grid:
    """The grid on which rounding and clipping together lose least. `counts` says how many numbers each bin holds."""
    is_filled = (counts > 0) & (np.abs(_BINS) > 1e-30)  # zero is exact on every grid
    numbers, counts = np.clip(_BINS[is_filled].astype("float64"), low, high), counts[is_filled]
    lows, highs = (x.reshape(-1, 1) for x in np.meshgrid(min(low, 0) * _SHARES, max(high, 0) * _SHARES))
    clipped = _CLIPPING_COSTS * (numbers - np.clip(numbers, lows, highs)) ** 2
    best = ((clipped + ((highs - lows) / 255) ** 2 / 12) @ counts).argmin()
    return Grid.spanning(lows[best].item(), highs[best].item())


def largest_numbers(content: bytes, samples: Sequence[Sample], indices: Collection[int]) -> dict[int, float]:
    """Apart from a mask's fill, which may as well be infinite."""
    interpreter, largest = transparent(content), dict.fromkeys(indices, 0.0)
    for sample in samples:
        invoke(interpreter, sample)
        for index in indices:
            sizes = np.abs(_read(interpreter, index))
            largest[index] = float(sizes.max(initial=largest[index], where=sizes < _MASK_FILL))
    return largest


def outputs_on(content: bytes, samples: Sequence[Sample]) -> list[list[np.ndarray]]:
    interpreter, results = Interpreter(model_content=content), []
    for sample in samples:
        invoke(interpreter, sample)
        results.append(
            [from_port(interpreter.get_tensor(port["index"]), port) for port in interpreter.get_output_details()]
        )
    return results


def survives(tensor: np.ndarray, grid: Grid, by_slices: bool) -> bool:
    if not by_slices:
        tensor = tensor.ravel()[:: tensor.size // _ENOUGH_NUMBERS | 1]
    parts = parts_of(tensor, () if by_slices else range(tensor.ndim))
    loss = rms_error(tensor, grid.restored(grid.rounded(tensor)), parts)
    return loss <= (_MAX_LOSS if len(parts) == 1 else _MAX_LOSS_OF_A_PART)


def _keeps_variation(samples: np.ndarray, grid: Grid) -> bool:
    """An offset can take up the whole grid, as in a temperature of 290 ± 0.2 or in box centres beside their anchors."""
    variation = rms(samples - samples.mean(0, dtype="float64"))
    is_constant = bool((samples == samples[0]).all())
    return is_constant or rms(grid.restored(grid.rounded(samples)) - samples) <= _MAX_LOSS_OF_VARIATION * variation


def tensor_errors(
    exact: bytes, quantized: bytes, sample: Sample, twins: Mapping[int, tuple[int, Grid | None]]
) -> dict[int, float]:
    """For each tensor of the exact file, the rms error of its twin in the quantized one."""
    before, after = transparent(exact), transparent(quantized)
    invoke(before, sample)
    invoke(after, sample)
    errors = {}
    for index, (twin, grid) in twins.items():
        expected, got = _read(before, index), _read(after, twin)
        if expected.shape == got.shape:
            errors[index] = rms_error(expected, grid.restored(got) if grid else got, [np.isfinite(expected)])
    return errors


def _read(interpreter: Interpreter, index: int) -> np.ndarray:
    try:
        return np.asarray(interpreter.get_tensor(index))
    except ValueError:  # an empty tensor has no memory
        return np.zeros(0, "float32")

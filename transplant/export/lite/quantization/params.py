"""Defines the quantization parameters of a tensor: how its integers stand for real numbers."""

from typing import NamedTuple

import numpy as np

from transplant.export.ir.graph import OpValue, constant

_INT16_HEADROOM = 2  # An int16 tensor can hold this many times the largest number that was measured.


class QuantParams(NamedTuple):
    """One scale and zero point for a whole tensor. The integer q stands for `(q - zero_point) * scale`."""

    scale: float
    zero_point: int
    dtype: str = "int8"

    @staticmethod
    def for_range(low: float, high: float, dtype: str = "int8") -> "QuantParams":
        """Return the parameters that cover the numbers from `low` to `high`, in "int8" or "int16".

        The range is first widened to include zero, which must be exact for padding. int8 then spreads its 256 levels
        over that range. The int16 kernels take no zero point, so int16 is symmetric. It has levels to spare, and leaves
        some for inputs that are larger than the measured ones.
        """
        low, high = min(low, 0.0), max(high, 0.0)
        if dtype == "int16":
            return QuantParams(float(np.float32(max(-low, high, 1e-16) * _INT16_HEADROOM / 32767)), 0, dtype)
        scale = float(np.float32(max((high - low) / 255, 1e-20)))
        return QuantParams(scale, round(-128 - low / scale))

    @property
    def limits(self) -> tuple[float, float]:
        """The lowest and the highest number that the integers can stand for."""
        levels = np.iinfo(self.dtype)
        return (levels.min - self.zero_point) * self.scale, (levels.max - self.zero_point) * self.scale

    def symmetric(self) -> "QuantParams":
        """Return parameters that have the zero point 0, and cover the same numbers as these."""
        if self.zero_point == 0:
            return self
        low, high = self.limits
        levels = np.iinfo(self.dtype)
        return QuantParams(float(np.float32(max(low / levels.min, high / levels.max))), 0, self.dtype)

    def in_8_bits(self, dtype: str) -> "QuantParams":
        """Return these 8-bit parameters for "int8" or "uint8". uint8 has the levels of int8, shifted by 128."""
        shift = np.iinfo(dtype).min - np.iinfo(self.dtype).min
        return QuantParams(self.scale, self.zero_point + shift, dtype)

    def quantize(self, numbers: np.ndarray) -> np.ndarray:
        """Round each number to the nearest level. A number beyond the range is clipped."""
        limits = np.iinfo(self.dtype)
        levels = np.clip(np.rint(numbers / self.scale) + self.zero_point, limits.min, limits.max)
        return np.asarray(levels).astype(self.dtype)

    def dequantize(self, levels: np.ndarray) -> np.ndarray:
        """Return the float32 numbers that these integers stand for."""
        return np.asarray((levels.astype("float32") - self.zero_point) * self.scale)

    def round_trip(self, numbers: np.ndarray) -> np.ndarray:
        """Return what is left of these numbers after they have been quantized and dequantized."""
        return self.dequantize(self.quantize(numbers))


def params_of(value: OpValue) -> QuantParams | None:
    """Return the parameters of a value that has a single scale, or None for a value that is not quantized."""
    return None if value.scales is None else QuantParams(value.scales.item(), value.zero_point, value.dtype)


def quantized_like(value: OpValue, params: QuantParams) -> OpValue:
    """Return a new value of the same shape with these parameters. A constant's numbers are quantized.

    For any other value, the caller must make the node that computes the result.
    """
    result = constant(params.quantize(value.array)) if value.is_constant else OpValue(params.dtype, value.shape)
    result.scales = np.array([params.scale], "float32")
    result.zero_point = params.zero_point
    return result

"""Draws an image-like output for the HTML page: PyTorch's result, the converted model's, and their difference.

The PNG files are encoded here, so that a report needs no imaging library.
"""

import base64
import math
import struct
import zlib
from dataclasses import dataclass

import numpy as np

_MAX_SIDE = 480  # A larger image is shrunk by a whole factor, to at most this many pixels on a side.
# The difference is drawn in these RGB colours, from none to the largest.
_HEAT_COLOURS = np.array([[16, 14, 40], [110, 30, 120], [220, 70, 60], [250, 170, 40], [255, 250, 200]])


@dataclass(frozen=True)
class OutputImages:
    """The three images of one output. `expected`, `actual` and `difference` are data URIs of PNG files."""

    output: str
    caption: str
    expected: str
    actual: str
    difference: str
    largest_difference: float


def draw_output(output: str, caption: str, expected: np.ndarray, actual: np.ndarray) -> OutputImages:
    """Draws the item of the batch that differs most. Both arrays have the axes (batch, channel, height, width).

    Three channels are shown as RGB. Of any other number, the channel that differs most is shown in grey. Both results
    are drawn on the scale of the expected one.
    """
    differences = _absolute_differences(expected, actual)
    item, channel = np.unravel_index(differences.max(axis=(2, 3)).argmax(), differences.shape[:2])
    is_rgb = expected.shape[1] == 3
    channels = [0, 1, 2] if is_rgb else [int(channel)] * 3
    step = math.ceil(max(expected.shape[2:]) / _MAX_SIDE)

    def shrink(array: np.ndarray) -> np.ndarray:
        return array[item, :, ::step, ::step][channels].transpose(1, 2, 0).astype("float64")

    expected_pixels = shrink(expected)
    finite = expected_pixels[np.isfinite(expected_pixels)]
    low, high = (finite.min(), finite.max()) if finite.size else (0.0, 1.0)

    difference_map = differences[item].max(axis=0)
    for axis in (0, 1):  # It is shrunk by the maximum of each block, so that a lone wrong pixel stays visible.
        difference_map = np.maximum.reduceat(difference_map, np.arange(0, difference_map.shape[axis], step), axis)

    about_channels = "as RGB" if is_rgb else f"channel {channel} of {expected.shape[1]}"
    return OutputImages(
        output=output,
        caption=f"{caption}: item {item} of the batch, {about_channels}, from {low:.3g} (black) to {high:.3g} (white)",
        expected=_encode_png(255 * _normalize(expected_pixels, low, high)),
        actual=_encode_png(255 * _normalize(shrink(actual), low, high)),
        difference=_encode_png(_to_heat_colours(difference_map)),
        largest_difference=float(difference_map.max()),
    )


def _absolute_differences(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """Returns the differences, with 0 where both hold NaN or the same infinity, and inf where only one holds NaN."""
    with np.errstate(invalid="ignore", over="ignore"):
        differences: np.ndarray = np.abs(expected.astype("float32") - actual.astype("float32"))
    differences[(expected == actual) | (np.isnan(expected) & np.isnan(actual))] = 0
    differences[np.isnan(differences)] = np.inf
    return differences


def _to_heat_colours(differences: np.ndarray) -> np.ndarray:
    """Maps (height, width) differences to (height, width, RGB). The largest finite one gets the brightest colour."""
    largest = differences[np.isfinite(differences)].max(initial=0)
    positions = _normalize(differences, 0, largest) * (len(_HEAT_COLOURS) - 1)
    return np.stack([np.interp(positions, range(len(_HEAT_COLOURS)), ramp) for ramp in _HEAT_COLOURS.T], axis=-1)


def _normalize(values: np.ndarray, low: float, high: float) -> np.ndarray:
    """Maps [low, high] to [0, 1], and clips what lies outside. NaN becomes 0."""
    scaled = (values - low) / ((high - low) or 1)
    return np.asarray(np.nan_to_num(scaled, nan=0, posinf=1, neginf=0).clip(0, 1))


def _encode_png(pixels: np.ndarray) -> str:
    """Returns the data URI of a PNG file, for an array of (height, width, RGB) with values from 0 to 255."""

    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    height, width, _ = pixels.shape
    # Each row begins with a zero byte, which selects no filter.
    rows = np.pad(pixels.round().astype("uint8").reshape(height, -1), [(0, 0), (1, 0)])
    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)  # 8 bits a channel, and colour type 2, for RGB.
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows.tobytes(), 1)) + chunk(b"IEND", b"")
    return "data:image/png;base64," + base64.b64encode(b"\x89PNG\r\n\x1a\n" + chunks).decode()

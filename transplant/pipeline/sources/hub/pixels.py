"""Finds how a pretrained model's images are normalized, for a file's metadata and for calibration on image files."""

import numpy as np

from transplant.export.options import PixelNormalization
from transplant.pipeline.sources.hub.loading import Pretrained

# The first two colours give each channel's mean and deviation. The others show whether that is all that happens.
_COLOURS = np.array([(0, 0, 0), (255, 255, 255), (200, 90, 30), (10, 160, 240)], "uint8")
_SIDE = 224
_DIGITS = 6  # A processor computes in float32, so further digits are rounding.


def pixels_of(source: Pretrained) -> PixelNormalization | None:
    """Return the mean and the standard deviation that normalize pixels from 0 to 255.

    The result is None if the model's files do not say, or if `(pixel - mean) / std` does not describe what they do.
    """
    timm_config = getattr(source.model, "pretrained_cfg", None)
    if timm_config and not source.config:
        return PixelNormalization(
            *(tuple(255 * float(number) for number in timm_config[key]) for key in ("mean", "std"))
        )
    return _measure_processor(source) if source.image_processor else None


def _measure_processor(source: Pretrained) -> PixelNormalization | None:
    """Run the image processor on images of one colour each, because its settings do not tell all that it does.

    EfficientNet's divides by the deviation twice, and MobileViT's swaps red and blue.
    """
    images = [np.broadcast_to(colour, (_SIDE, _SIDE, 3)).copy() for colour in _COLOURS]
    try:
        processed = np.asarray(source.image_processor(images, return_tensors="pt")["pixel_values"], "float64")
    except (ValueError, TypeError, KeyError, ImportError):  # It takes or gives something other than one image.
        return None
    if processed.ndim != 4 or processed.shape[:2] != _COLOURS.shape:
        return None
    values = processed[:, :, processed.shape[2] // 2, processed.shape[3] // 2]  # A border may be padding.
    black, white = values[:2]
    if (black == white).any():
        return None
    std = 255 / (white - black)
    mean = -black * std
    if not np.allclose(values * std + mean, _COLOURS, atol=0.01):
        return None
    return PixelNormalization(_rounded(mean), _rounded(std))


def _rounded(numbers: np.ndarray) -> tuple[float, ...]:
    return tuple(float(f"{number:.{_DIGITS}g}") + 0.0 for number in numbers)  # Adding 0.0 turns -0.0 into 0.0.

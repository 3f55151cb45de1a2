"""Finds how a pretrained model's pictures are normalized, for a file's metadata and for calibration on pictures."""

import numpy as np

from transplant.export.options import Pixels
from transplant.pipeline.sources.hub.loading import Pretrained

# The first two colours give each channel's mean and deviation. The others show whether that is all that happens.
_COLOURS = np.array([(0, 0, 0), (255, 255, 255), (200, 90, 30), (10, 160, 240)], "uint8")
_SIDE = 224
_DIGITS = 6  # A processor computes in float32, so further digits are rounding.


def pixels_of(source: Pretrained) -> Pixels | None:
    """None where the model's files do not say, or where `(pixel - mean) / std` does not describe what they do."""
    own = getattr(source.model, "pretrained_cfg", None)
    if own and not source.config:
        return Pixels(*(tuple(255 * float(number) for number in own[key]) for key in ("mean", "std")))
    return _measured(source) if source.image_processor else None


def _measured(source: Pretrained) -> Pixels | None:
    """Runs the processor on pictures of one colour each, because its settings do not tell all that it does.

    EfficientNet's divides by the deviation twice, and MobileViT's swaps red and blue.
    """
    pictures = [np.broadcast_to(colour, (_SIDE, _SIDE, 3)).copy() for colour in _COLOURS]
    try:
        processed = np.asarray(source.image_processor(pictures, return_tensors="pt")["pixel_values"], "float64")
    except (ValueError, TypeError, KeyError, ImportError):  # It takes or gives something other than one picture.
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
    return Pixels(*(tuple(float(f"{number:.{_DIGITS}g}") + 0.0 for number in part) for part in (mean, std)))

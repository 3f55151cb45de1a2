"""What a user can ask of a file, beyond its format."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

QUANTIZATIONS = ("float16", "dynamic", "int8")


@dataclass(frozen=True)
class Options:
    """
    Args:
        allow_flex: Let a .tflite file hold TensorFlow operators that have no builtin form.
        static_shapes: One shape an input, in Keras layout, at which every axis is fixed.
        quantize: How a .tflite file stores its weights and, for "int8", its activations.
        calibration: Samples on which "int8" measures ranges. Each is a list of the model's inputs, in Keras layout.
    """

    allow_flex: bool = False
    static_shapes: Sequence[tuple[int, ...]] | None = None
    quantize: Literal["float16", "dynamic", "int8"] | None = None
    calibration: Sequence[Sequence[np.ndarray]] = ()

"""One set of inputs, with the outputs that are right for it."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np


class Origin(Enum):
    GIVEN = "the example, or inputs of the user's"
    RECORDED = "`expected` too comes from a file"
    STREAMED = "one call in a stream, with the state that the calls before it left"
    DRAWN = "so another may take its place"


@dataclass(eq=False)
class Sample:
    label: str
    inputs: list[Any]  # as the original takes them: PyTorch's tensors in its axes, or arrays for a Keras model
    expected: list[np.ndarray]
    origin: Origin = Origin.GIVEN


def outputs_without_numbers(samples: Sequence[Sample]) -> list[int]:
    """Returns the indices of the outputs that hold no finite number in any of the samples."""
    outputs = zip(*(sample.expected for sample in samples), strict=False)
    return [index for index, seen in enumerate(outputs) if not any(np.isfinite(array).any() for array in seen)]

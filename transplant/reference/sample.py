"""Defines a sample: one set of inputs, with the outputs that the original model gives for it."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np


class Origin(Enum):
    """Where a sample comes from."""

    GIVEN = "the example, or other inputs that the user has given"
    RECORDED = "a file that holds the expected outputs as well as the inputs"
    STREAMED = "one call in a stream, with the state that the earlier calls have left"
    DRAWN = "random inputs, which may be replaced by another draw"


@dataclass(eq=False)
class Sample:
    """One test case for a converted model.

    Attributes:
        label: The sample's name in the report.
        inputs: The inputs as the original takes them: tensors in PyTorch's axis order, or arrays for a Keras model.
        expected: The correct outputs.
    """

    label: str
    inputs: list[Any]
    expected: list[np.ndarray]
    origin: Origin = Origin.GIVEN


def outputs_without_numbers(samples: Sequence[Sample]) -> list[int]:
    """Returns the indices of the outputs that hold no finite number in any of the samples."""
    outputs = zip(*(sample.expected for sample in samples), strict=False)
    return [index for index, arrays in enumerate(outputs) if not any(np.isfinite(array).any() for array in arrays)]

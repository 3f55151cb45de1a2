"""What a check asks of the original, be that a PyTorch model or a Keras one."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from transplant._support.types import Model
from transplant.export.runner import names_of
from transplant.parity.measure import TOLERANCE
from transplant.parity.noise import Noise
from transplant.reference.sample import Origin, Sample

Axes = tuple[int, ...]


class Replay(NamedTuple):
    """The original's outputs with the Keras model's choices at near-ties."""

    expected: list[np.ndarray]
    noise: Noise
    near_ties: int


class Judge(ABC):
    """`model` is the Keras model that files are written from. The axes lead from the original's tensors to its."""

    model: Model
    input_axes: list[Axes]
    output_axes: list[Axes]
    output_dtypes: list[str]
    samples: list[Sample]  # the example comes first
    tolerance = TOLERANCE
    has_hidden_choices = False  # inside a branch or a loop, where a replay cannot follow them
    channel_axis = -1  # of the original's images
    may_select = True  # so that the inputs decide whether an output is empty
    draws = False  # random numbers
    state_count = 0  # of the last inputs, which the last outputs feed

    @functools.cached_property
    def output_names(self) -> list[str]:
        return names_of(self.model).outputs

    @property
    def stream(self) -> list[Sample]:
        """The first has the starting state."""
        return [sample for sample in self.samples if sample.origin is Origin.STREAMED]

    @property
    def start(self) -> list[np.ndarray]:
        return self.arrays(self.stream[0].inputs)[-self.state_count :] if self.state_count else []

    def arrays(self, inputs: Sequence[Any]) -> list[np.ndarray]:
        """As the Keras model takes them."""
        return [np.array(x.transpose(axes), order="C") for x, axes in zip(inputs, self.input_axes, strict=True)]

    def as_input(self, output: np.ndarray, like: Any) -> Any:
        """Turns an output into an input of the original, with the dtype of `like`."""
        return output.astype(like.dtype)

    def with_state(self, inputs: Sequence[Any], state: Sequence[np.ndarray]) -> list[Any]:
        """Returns the inputs, with the state that an earlier call gave in place of their own."""
        return [*inputs[: -len(state)], *map(self.as_input, state, inputs[-len(state) :])]

    @abstractmethod
    def sample(self, label: str, inputs: list[Any]) -> Sample: ...

    @abstractmethod
    def noise(self, sample: Sample, includes_flips: bool = False) -> Noise:
        """The original's rounding noise on that sample, which is measured on need."""

    @abstractmethod
    def shows_near_tie(self, sample: Sample) -> bool: ...

    @abstractmethod
    def stand_ins(self, tied: Sample, may_shrink: bool) -> Iterator[Sample]:
        """Fresh samples to try in place of one with a near-tie."""

    def replayed(self, sample: Sample) -> Replay | None:
        """Returns None where the model makes no choices, or where they cannot be followed."""
        return None

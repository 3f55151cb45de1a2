"""The interface through which validation uses the original model, whether that is a PyTorch or a Keras model.

Comparators and validators know only `ReferenceModel`, which is why `export_model` works without PyTorch.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from transplant._support.types import Model
from transplant.export.runner import io_names_of
from transplant.parity.metrics import measure, usefulness
from transplant.parity.metrics.noise import RoundingNoise
from transplant.reference.sample import Origin, Sample


class InputTensor(Protocol):
    """An input as the original takes it: a `torch.Tensor` in PyTorch's axes, or an array for a Keras model."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, index: slice | tuple[slice, ...], /) -> "InputTensor": ...


class NearTieReplay(NamedTuple):
    """The original's outputs when it takes over the Keras model's choices at near-ties.

    Attributes:
        noise: The rounding noise of those outputs.
        near_ties: How many choices were taken over.
    """

    expected: list[np.ndarray]
    noise: RoundingNoise
    near_ties: int


class ReferenceModel(ABC):
    """Gives the right outputs for a Keras model and for the files that are written from it.

    Attributes:
        keras_model: The Keras model that files are written from.
        input_axes, output_axes: For each tensor, `keras_tensor = original_tensor.transpose(axes)`.
        output_dtypes: The dtype that each output must have.
        samples: The inputs to validate on, with their right outputs. The example comes first.
        channel_axis: The channel axis of the original's images.
        has_hidden_choices: The model makes choices inside a branch or a loop, where a replay cannot follow them.
        may_select_items: The inputs' values may decide how many items an output has, and whether it is empty.
        draws_random_numbers: The model draws random numbers at inference.
        state_count: How many of the last inputs are state, which the same number of last outputs feed.
    """

    keras_model: Model
    input_axes: list[tuple[int, ...]]
    output_axes: list[tuple[int, ...]]
    output_dtypes: list[str]
    samples: list[Sample]
    tolerance = measure.TOLERANCE
    channel_axis = -1
    has_hidden_choices = False
    may_select_items = True
    draws_random_numbers = False
    state_count = 0

    @abstractmethod
    def to_keras_inputs(self, inputs: Sequence[InputTensor]) -> list[np.ndarray]:
        """Returns copies of the original's inputs, as arrays in the Keras model's axes."""

    @abstractmethod
    def output_to_input(self, output: np.ndarray, like: InputTensor) -> InputTensor:
        """Turns an output into an input of the original, with the dtype of `like`."""

    @abstractmethod
    def make_sample(self, label: str, inputs: Sequence[InputTensor]) -> Sample:
        """Runs the original on these inputs. Raises a `TransplantError` if it rejects them."""

    @abstractmethod
    def rounding_noise(self, sample: Sample, includes_flips: bool = False) -> RoundingNoise:
        """Returns the original's rounding noise on that sample. No rerun is made until one is asked for."""

    @abstractmethod
    def has_near_tie(self, sample: Sample) -> bool:
        """Returns whether a change as small as rounding can flip one of the original's choices on that sample."""

    @abstractmethod
    def resample(self, sample: Sample, may_shrink: bool) -> Iterator[Sample]:
        """Yields a few fresh samples like that one. With `may_shrink`, they may be smaller."""

    def replay_near_ties(self, sample: Sample) -> NearTieReplay | None:
        """Runs the original with the Keras model's choices. Returns None if it has none, or cannot follow them."""
        return None

    @property
    def example(self) -> Sample:
        return self.samples[0]

    @functools.cached_property
    def output_names(self) -> list[str]:
        return io_names_of(self.keras_model).outputs

    @property
    def stream(self) -> list[Sample]:
        """The samples that are consecutive calls of a stateful model. The first has the starting state."""
        return [sample for sample in self.samples if sample.origin is Origin.STREAMED]

    @property
    def starting_state(self) -> list[np.ndarray]:
        """The state inputs of the first call, in the Keras model's axes."""
        if not self.state_count:
            return []
        return self.to_keras_inputs(self.stream[0].inputs)[-self.state_count :]

    def with_state(self, inputs: Sequence[InputTensor], state: Sequence[np.ndarray]) -> list[InputTensor]:
        """Returns the inputs, with the state that an earlier call gave in place of their own."""
        count = len(state)
        return [*inputs[:-count], *map(self.output_to_input, state, inputs[-count:])]

    def describe_output(self, index: int) -> usefulness.OutputDescription:
        """Finds an output's dynamic axes, and the axis where its class scores would lie.

        That is the channel axis for an image, and the last axis for anything else of rank 2 or more.
        """
        axes = self.output_axes[index]
        keras_shape = self.keras_model.outputs[index].shape
        free_axes = tuple(sorted(axis for axis, size in zip(axes, keras_shape, strict=False) if size is None))
        rank = len(axes)
        class_axis = None
        if rank > 1:
            is_image = axes != tuple(range(rank)) or rank > 3
            class_axis = self.channel_axis % rank if is_image else rank - 1
        return usefulness.OutputDescription(self.output_names[index], free_axes, class_axis)

"""PyTorch as the reference for the Keras model that was built from it, and for that model's files."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
from torch import Tensor

from transplant.build.builder import BuiltModel
from transplant.errors import TransplantError
from transplant.parity.metrics import measure
from transplant.parity.references import lockstep
from transplant.parity.references.base import NearTieReplay, ReferenceModel
from transplant.parity.references.ground_truth import GroundTruth
from transplant.parity.references.torch_noise import TorchNoise
from transplant.reference.sample import Sample
from transplant.reference.torch_forms import from_numpy, to_numpy


def to_keras_inputs(build: BuiltModel, inputs: Sequence[Tensor]) -> list[np.ndarray]:
    """Returns copies of PyTorch's inputs, as contiguous arrays in the axes that the built Keras model takes."""
    return [np.array(to_numpy(x).transpose(axes), order="C") for x, axes in zip(inputs, build.input_axes, strict=True)]


class TorchReference(ReferenceModel):
    """Pairs the ground truth, which knows only PyTorch, with one built Keras model."""

    channel_axis = 1

    def __init__(self, ground_truth: GroundTruth, build: BuiltModel) -> None:
        program = ground_truth.program
        self._ground_truth = ground_truth
        self._program = program
        self._build = build
        self.keras_model = build.model
        self.input_axes = build.input_axes
        self.output_axes = build.output_axes
        self.samples = ground_truth.samples
        self.tolerance = ground_truth.tolerance
        self.draws_random_numbers = program.draws
        self.has_hidden_choices = any(node.bodies and node.is_discrete for node in program.nodes)
        self.may_select_items = any(node.selects for node in program.all_nodes)
        self.state_count = len(program.graph.state)
        outputs = zip(ground_truth.example.expected, build.model.outputs, strict=True)
        self.output_dtypes = [_required_dtype(expected, built.dtype) for expected, built in outputs]

    def to_keras_inputs(self, inputs: Sequence[Tensor]) -> list[np.ndarray]:
        return to_keras_inputs(self._build, inputs)

    def output_to_input(self, output: np.ndarray, like: Tensor) -> Tensor:
        return from_numpy(output).to(like.dtype)

    def make_sample(self, label: str, inputs: Sequence[Tensor]) -> Sample:
        return Sample(label, list(inputs), self._ground_truth.run(list(inputs)))

    def rounding_noise(self, sample: Sample, includes_flips: bool = False) -> TorchNoise:
        return self._ground_truth.rounding_noise(sample, includes_flips)

    def has_near_tie(self, sample: Sample) -> bool:
        if not self._program.has_choices:
            return False
        return bool(lockstep.has_near_tie(self._program, sample.inputs, self.rounding_noise(sample)))

    def resample(self, sample: Sample, may_shrink: bool) -> Iterator[Sample]:
        return self._ground_truth.resample(sample, may_shrink)

    def replay_near_ties(self, sample: Sample) -> NearTieReplay | None:
        if not self._program.has_choices or not self._graph_matches_original(sample):
            return None
        replay = lockstep.Lockstep(self._program, self._build, noise=self.rounding_noise(sample))
        try:
            expected = replay.run(sample.inputs)
        except Exception:  # A Keras layer fails, and the diagnosis will name it.
            return None
        if replay.adopted:
            noise = TorchNoise(self._program, sample.inputs, replay.adopted)
        else:
            noise = self.rounding_noise(sample)
        return NearTieReplay(expected, noise, replay.near_ties)

    def _graph_matches_original(self, sample: Sample) -> bool:
        """Returns whether the graph may take the original's place on this sample, as it does in a replay."""
        noise = self.rounding_noise(sample)
        with contextlib.suppress(TransplantError):
            measurements = measure.measure_outputs(sample.expected, noise.unperturbed_outputs, noise, self.tolerance)
            if all(measurement.passed for measurement in measurements):
                return True
        return self._ground_truth.spec_agrees(sample)


def _required_dtype(expected: np.ndarray, built_dtype: str) -> str:
    """Returns the dtype of PyTorch's output. NumPy has no bfloat16, so `expected` holds such an output as float32."""
    if expected.dtype.name == "float32" and built_dtype == "bfloat16":
        return "bfloat16"
    return expected.dtype.name

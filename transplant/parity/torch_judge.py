"""PyTorch as the judge of a build."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
from torch import Tensor

from transplant.build.builder import Build
from transplant.errors import TransplantError
from transplant.parity import measure
from transplant.parity.judge import Judge, Replay
from transplant.parity.lockstep import Lockstep, shows_near_tie
from transplant.parity.oracle import Oracle
from transplant.parity.rounding import Rounding
from transplant.reference.sample import Sample
from transplant.reference.torch_forms import from_numpy, to_numpy


def keras_inputs(build: Build, inputs: Sequence[Tensor]) -> list[np.ndarray]:
    return [np.array(to_numpy(x).transpose(axes), order="C") for x, axes in zip(inputs, build.input_axes, strict=True)]


def _required_dtype(expected: np.ndarray, built_dtype: str) -> str:
    """Returns the dtype of PyTorch's output. NumPy has no bfloat16, so such an output is held as float32."""
    return "bfloat16" if (expected.dtype.name, built_dtype) == ("float32", "bfloat16") else expected.dtype.name


class TorchJudge(Judge):
    channel_axis = 1

    def __init__(self, oracle: Oracle, build: Build) -> None:
        self.oracle, self.build, self.samples, self.draws = oracle, build, oracle.samples, oracle.program.draws
        self.model, self.input_axes, self.output_axes = build.model, build.input_axes, build.output_axes
        self.tolerance = oracle.tolerance
        self.has_hidden_choices = any(node.bodies and node.is_discrete for node in oracle.program.nodes)
        self.may_select = any(node.selects for node in oracle.program.all_nodes)
        self.state_count = len(oracle.program.graph.state)
        pairs = zip(oracle.samples[0].expected, build.model.outputs, strict=True)
        self.output_dtypes = [_required_dtype(expected, built.dtype) for expected, built in pairs]

    def arrays(self, inputs: Sequence[Tensor]) -> list[np.ndarray]:
        return keras_inputs(self.build, inputs)

    def as_input(self, output: np.ndarray, like: Tensor) -> Tensor:
        return from_numpy(output).to(like.dtype)

    def sample(self, label: str, inputs: list[Tensor]) -> Sample:
        return Sample(label, inputs, self.oracle.run(inputs))

    def noise(self, sample: Sample, includes_flips: bool = False) -> Rounding:
        return self.oracle.rounding(sample, includes_flips)

    def shows_near_tie(self, sample: Sample) -> bool:
        return self.oracle.program.has_choices and shows_near_tie(
            self.oracle.program, sample.inputs, self.noise(sample)
        )

    def stand_ins(self, tied: Sample, may_shrink: bool) -> Iterator[Sample]:
        return self.oracle.stand_ins(tied, may_shrink)

    def replayed(self, sample: Sample) -> Replay | None:
        program = self.oracle.program
        if not program.has_choices or not self._graph_is_the_original(sample):
            return None
        lockstep = Lockstep(program, self.build, rounding=self.noise(sample))
        try:
            expected = lockstep.run(sample.inputs)
        except Exception:  # a Keras layer fails, which the diagnosis will name
            return None
        noise = Rounding(program, sample.inputs, lockstep.adopted) if lockstep.adopted else self.noise(sample)
        return Replay(expected, noise, lockstep.near_ties)

    def _graph_is_the_original(self, sample: Sample) -> bool:
        """A replay runs the graph in the original's place, so the two must agree first."""
        rounding = self.noise(sample)
        with contextlib.suppress(TransplantError):
            if all(row.passed for row in measure.verdicts(sample.expected, rounding.usual, rounding, self.tolerance)):
                return True
        return bool(self.oracle.spec_agrees(sample))

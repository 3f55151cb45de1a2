"""PyTorch as the judge of a build."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
from torch import Tensor

from transplant.build.builder import Build
from transplant.parity.judge import Judge
from transplant.parity.lockstep import Lockstep, shows_near_tie
from transplant.parity.measure import Verdict
from transplant.parity.oracle import Oracle
from transplant.reference.sample import Sample
from transplant.reference.torch_forms import to_numpy


def keras_inputs(build: Build, inputs: Sequence[Tensor]) -> list[np.ndarray]:
    return [np.array(to_numpy(x).transpose(axes), order="C") for x, axes in zip(inputs, build.input_axes, strict=True)]


class TorchJudge(Judge):
    def __init__(self, oracle: Oracle, build: Build) -> None:
        self.oracle, self.build, self.samples, self.draws = oracle, build, oracle.samples, oracle.program.draws
        self.model, self.input_axes, self.output_axes = build.model, build.input_axes, build.output_axes
        self.tolerance = oracle.tolerance
        self.state_count = len(oracle.program.graph.state)
        self.output_dtypes = [y.dtype for y in build.model.outputs]

    def arrays(self, inputs: Sequence[Tensor]) -> list[np.ndarray]:
        return keras_inputs(self.build, inputs)

    def sample(self, label: str, inputs: list[Tensor]) -> Sample:
        return Sample(label, inputs, self.oracle.run(inputs))

    def verdicts(self, sample: Sample, expected: list[np.ndarray], got: list[np.ndarray]) -> list[Verdict]:
        return self.oracle.judge(sample, expected, got, self.tolerance)

    def shows_near_tie(self, sample: Sample) -> bool:
        return self.oracle.program.has_choices and shows_near_tie(self.oracle.program, sample.inputs)

    def stand_ins(self, tied: Sample, may_shrink: bool) -> Iterator[Sample]:
        return self.oracle.stand_ins(tied, may_shrink)

    def replayed(self, sample: Sample) -> tuple[list[np.ndarray], int] | None:
        if self.oracle.program.has_choices and self.oracle.spec_agrees(sample):
            lockstep = Lockstep(self.oracle.program, self.build)
            with contextlib.suppress(Exception):
                return lockstep.run(sample.inputs), lockstep.near_ties
        return None

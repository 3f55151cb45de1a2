"""Compares a model, or a file as its own runtime runs it, with PyTorch."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from transplant.backend import full_precision
from transplant.build.builder import Build
from transplant.errors import first_line
from transplant.parity import measure
from transplant.parity.lockstep import Lockstep, shows_near_tie
from transplant.parity.oracle import Oracle
from transplant.parity.report import Comparison
from transplant.parity.samples import Sample, Tensors
from transplant.torch_forms import to_numpy

Runner = Callable[[list[np.ndarray]], list[np.ndarray]]
Shown = tuple[Sample, list[np.ndarray]]  # with the subject's outputs, in PyTorch's axes


def keras_inputs(build: Build, inputs: Tensors) -> list[np.ndarray]:
    return [np.array(to_numpy(x).transpose(axes), order="C") for x, axes in zip(inputs, build.input_axes, strict=True)]


class Check:
    """One subject's comparisons. `failed` is the first sample on which it differs."""

    def __init__(self, subject: str, runner: Runner, oracle: Oracle, build: Build) -> None:
        self.subject, self.runner, self.oracle, self.build = subject, runner, oracle, build
        self.comparisons: list[Comparison] = []
        self.details: list[str] = []
        self.failed: Sample | None = None
        self.has_choices = oracle.program.has_choices
        self._first: tuple[Sample, Shown | None] | None = None
        self._latest: Shown | None = None

    @property
    def shown(self) -> Shown | None:
        """What the report draws: the sample that failed, or else the first."""
        return self._latest if self.failed or not self._first else self._first[1]

    def exact(self, samples: list[Sample], hides_choices: bool = False, may_shrink: bool = True) -> None:
        for sample in samples:
            comparisons = self._compare(sample)
            if hides_choices and self._lost_to_near_tie(sample, comparisons):
                # The file does not show which way it chose, so it is checked where no near-tie is in the way.
                for other in self.oracle.stand_ins([list(x.shape) for x in sample.inputs], may_shrink):
                    if not self._lost_to_near_tie(other, instead := self._compare(other)):
                        self.details.append(f"Not checked on {_described(sample)}: PyTorch shows a near-tie there.")
                        sample, comparisons = other, instead
                        break
            self.comparisons += comparisons
            if not all(it.passed for it in comparisons):
                self.failed = sample
                return

    def quantized(self, samples: list[Sample]) -> None:
        for sample in samples:
            got = self._run(sample)
            for index, comparison in enumerate(self._measured(sample, sample.expected, got, None)):
                if not isinstance(got, str) and got[index].shape == (expected := sample.expected[index]).shape:
                    is_image = self.build.output_axes[index] != tuple(range(expected.ndim))
                    agreement = _agreement(expected, got[index], 1 if is_image or expected.ndim > 3 else -1)
                    problem = comparison.problem if expected.dtype.kind in "fc" else ""
                    comparison = replace(comparison, agreement=agreement, problem=problem)
                self.comparisons.append(comparison)
                self.failed = self.failed or (None if comparison.passed else sample)

    def _lost_to_near_tie(self, sample: Sample, comparisons: list[Comparison]) -> bool:
        failed = not all(it.passed for it in comparisons)
        return failed and self.has_choices and shows_near_tie(self.oracle.program, sample.inputs)

    def _run(self, sample: Sample) -> list[np.ndarray] | str:
        """The outputs in PyTorch's axes, or why there are none."""
        try:
            with full_precision():
                outputs = self.runner(keras_inputs(self.build, sample.inputs))
            return [y.transpose(np.argsort(axes)) for y, axes in zip(outputs, self.build.output_axes, strict=True)]
        except Exception as problem:
            return f"it does not run: {first_line(problem)}"

    def _compare(self, sample: Sample) -> list[Comparison]:
        got = self._run(sample)
        comparisons = self._measured(sample, sample.expected, got, [measure.TOLERANCE] * len(sample.expected))
        if isinstance(got, str) or all(it.passed for it in comparisons):
            return comparisons
        tolerances = self.oracle.tolerances(sample)
        comparisons = self._measured(sample, sample.expected, got, tolerances)
        if all(it.passed for it in comparisons) or not self.has_choices or not self.oracle.spec_agrees(sample):
            return comparisons
        lockstep = Lockstep(self.oracle.program, self.build)
        try:
            replayed = lockstep.run(sample.inputs)
        except Exception:
            return comparisons
        return [replace(it, near_ties=lockstep.near_ties) for it in self._measured(sample, replayed, got, tolerances)]

    def _measured(
        self, sample: Sample, expected: list[np.ndarray], got: list[np.ndarray] | str, tolerances: list[float] | None
    ) -> list[Comparison]:
        self._latest = None if isinstance(got, str) else (replace(sample, expected=expected), got)
        if self._first is None or self._first[0] is sample:  # a replay of near-ties measures it again
            self._first = sample, self._latest
        comparisons = []
        for index, (name, tensor) in enumerate(
            zip(self.build.model.output_names, self.build.model.outputs, strict=True)
        ):
            if isinstance(got, str):
                error, problem = math.inf, got
            elif got[index].dtype.name != tensor.dtype:
                error, problem = math.inf, f"the dtype is {got[index].dtype.name}, not {tensor.dtype}"
            else:
                error, problem = measure.difference(expected[index], got[index])
            tolerance = tolerances[index] if tolerances else None
            comparisons.append(Comparison(self.subject, _described(sample), name, error, tolerance, 0, problem))
        return comparisons


def _described(sample: Sample) -> str:
    shapes = ", ".join("x".join(map(str, x.shape)) or "scalar" for x in sample.inputs)
    return f"{sample.label} ({shapes})"


def _agreement(expected: np.ndarray, got: np.ndarray, classes: int) -> float | None:
    if expected.dtype.kind in "biu":
        return float(np.mean(expected == got)) if expected.size else None
    if expected.ndim < 2 or expected.shape[classes] < 2 or not expected.size:
        return None
    return float(np.mean(expected.argmax(classes) == got.argmax(classes)))

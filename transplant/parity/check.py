"""Compares a model, or a file as its own runtime runs it, with the original."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from transplant._support.backend import full_precision
from transplant.errors import first_line
from transplant.export.runner import RunFunction, in_four_axes
from transplant.parity import measure
from transplant.parity.findings import Comparison
from transplant.parity.judge import Judge
from transplant.parity.measure import Verdict
from transplant.parity.noise import Noise
from transplant.reference.sample import Origin, Sample

_MAX_SHAPES = 6  # in a sample's description; a key-value cache has dozens

Shown = tuple[Sample, list[np.ndarray]]  # with the subject's outputs, in the original's axes


class Check:
    """One subject's comparisons. `failed` is the first sample on which it differs."""

    def __init__(self, subject: str, runner: RunFunction, judge: Judge, may_be_int32: bool = False) -> None:
        self.subject, self.runner, self.judge, self.names = subject, runner, judge, judge.output_names
        self.may_be_int32 = may_be_int32  # where the Keras model gives int64
        self.comparisons: list[Comparison] = []
        self.details: list[str] = []
        self.missed_target = ""  # completes a sentence about a file that could not be fully checked on its device
        self.failed: Sample | None = None
        self._first: tuple[Sample, Shown | None] | None = None
        self._latest: Shown | None = None
        self._seen_clearly: set[str] = set()

    @property
    def shown(self) -> Shown | None:
        """What the report draws: the sample that failed, or else the first."""
        return self._latest if self.failed or not self._first else self._first[1]

    def exact(self, samples: list[Sample], stand_ins: Callable[[Sample], Iterable[Sample]] | None = None) -> None:
        """A file that hides its choices comes with `stand_ins` for a sample that has a near-tie."""
        for sample in samples:
            comparisons = self._compare(sample)
            if (stand_ins or self.judge.has_hidden_choices) and self._lost_to_near_tie(sample, comparisons):
                sample, comparisons = self._past_near_ties(sample, comparisons, stand_ins(sample) if stand_ins else ())
            self._add(comparisons)
            if not all(row.passed for row in comparisons):
                self.failed = sample
                return

    def _past_near_ties(
        self, tied: Sample, comparisons: list[Comparison], stand_ins: Iterable[Sample]
    ) -> tuple[Sample, list[Comparison]]:
        """Compares on other inputs; or, if near-ties spoil those too, allows for what flipped choices can change."""
        for other in stand_ins:
            if not self._lost_to_near_tie(other, instead := self._compare(other)):
                self.details.append(f"Not checked on {described(tied)}: the original shows a near-tie there.")
                return other, instead
        allowing = self._measured(tied, tied.expected, self._run(tied), self.judge.noise(tied, includes_flips=True))
        if not all(row.passed for row in allowing):
            return tied, comparisons
        self.details.append(f"On {described(tied)}, it differs only where near-ties change the original's results too.")
        return tied, allowing

    def drowned_outputs(self) -> list[str]:
        """The outputs that rounding noise hides on every sample."""
        drowned = {row.output for row in self.comparisons if row.is_drowned}
        return [name for name in self.names if name in drowned and name not in self._seen_clearly]

    def _add(self, comparisons: list[Comparison]) -> None:
        """Of the calls in a stream, each output's worst stands for all."""
        for row in comparisons:
            if not row.is_drowned:
                self._seen_clearly.add(row.output)
            earlier = [other for other in self.comparisons if (other.sample, other.output) == (row.sample, row.output)]
            if earlier and row.sample.startswith("a stream"):
                self.comparisons.remove(earlier[0])
                row = max(row, earlier[0], key=lambda own: (not own.passed, own.error))
            self.comparisons.append(row)

    def of_shapes(self, samples: list[Sample]) -> None:
        """For a file that draws its own random numbers, and can only be seen to run."""
        self.details.append(
            "It draws its own random numbers, so as it is saved, only its outputs' dtypes and axes are compared."
        )
        for sample in samples:
            got = self._run(sample)
            for index, (name, expected) in enumerate(zip(self.names, sample.expected, strict=True)):
                problem = self._fault(got, index) or ("" if np.ndim(got[index]) == expected.ndim else "its axes differ")
                if problem:
                    self.comparisons.append(Comparison(self.subject, described(sample), name, math.inf, 0, 0, problem))
                    self.failed = sample

    def _lost_to_near_tie(self, sample: Sample, comparisons: list[Comparison]) -> bool:
        failed = not all(row.passed for row in comparisons)
        return failed and self.judge.shows_near_tie(sample)

    def _run(self, sample: Sample) -> list[np.ndarray] | str:
        """The outputs in PyTorch's axes, or why there are none."""
        try:
            with full_precision():
                outputs = self.runner(self.judge.arrays(sample.inputs))
            rows = zip(outputs, sample.expected, self.judge.output_axes, strict=True)
            return [_with_all_axes(y, wanted.transpose(axes)).transpose(np.argsort(axes)) for y, wanted, axes in rows]
        except Exception as problem:
            return f"it does not run: {first_line(problem)}"

    def _compare(self, sample: Sample) -> list[Comparison]:
        got = self._run(sample)
        comparisons = self._measured(sample, sample.expected, got, self.judge.noise(sample))
        if isinstance(got, str) or all(row.passed for row in comparisons):
            return comparisons
        if not (replay := self.judge.replayed(sample)):
            return comparisons
        replayed = self._measured(sample, replay.expected, got, replay.noise)
        return [replace(row, near_ties=replay.near_ties) for row in replayed]

    def _measured(
        self, sample: Sample, expected: list[np.ndarray], got: list[np.ndarray] | str, noise: Noise
    ) -> list[Comparison]:
        self._keep(sample, expected, got)
        tolerance = self.judge.tolerance
        if isinstance(got, str):
            verdicts = [Verdict(math.inf, got, tolerance)] * len(expected)
        else:
            verdicts = measure.verdicts(expected, got, noise, tolerance)
        comparisons = []
        for index, (name, verdict) in enumerate(zip(self.names, verdicts, strict=True)):
            if fault := self._fault(got, index):
                verdict = Verdict(math.inf, fault, tolerance)
            comparisons.append(Comparison(self.subject, described(sample), name, **verdict._asdict()))
        return comparisons

    def _fault(self, got: list[np.ndarray] | str, index: int) -> str:
        if isinstance(got, str):
            return got
        dtype = self.judge.output_dtypes[index]
        is_narrowed = self.may_be_int32 and (dtype, got[index].dtype.name) == ("int64", "int32")
        return (
            ""
            if is_narrowed or got[index].dtype.name == dtype
            else f"the dtype is {got[index].dtype.name}, not {dtype}"
        )

    def _keep(self, sample: Sample, expected: list[np.ndarray], got: list[np.ndarray] | str) -> None:
        self._latest = None if isinstance(got, str) else (replace(sample, expected=expected), got)
        if self._first is None or self._first[0] is sample:  # a replay of near-ties measures it again
            self._first = sample, self._latest


def _with_all_axes(got: np.ndarray, expected: np.ndarray) -> np.ndarray:
    return got.reshape(expected.shape) if expected.ndim > 4 and got.shape == in_four_axes(expected.shape) else got


def described(sample: Sample) -> str:
    if sample.origin is Origin.STREAMED:
        return sample.label
    shapes = ", ".join("x".join(map(str, x.shape)) or "scalar" for x in sample.inputs[:_MAX_SHAPES])
    if len(sample.inputs) > _MAX_SHAPES:
        shapes += f" and {len(sample.inputs) - _MAX_SHAPES} more"
    return f"{sample.label} ({shapes})"

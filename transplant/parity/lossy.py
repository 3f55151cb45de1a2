"""Compares a file that is not meant to be exact with the original: a quantized one, or one that runs on a GPU."""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from transplant._support.parts import loss
from transplant.export.options import Limits
from transplant.export.runner import RunFunction
from transplant.parity import usefulness
from transplant.parity.chaining import LaterCall
from transplant.parity.check import Check, described
from transplant.parity.findings import Comparison
from transplant.parity.judge import Judge
from transplant.parity.noise import Arrays
from transplant.reference.sample import Origin, Sample

_MAX_FOLLOWED = 4  # samples, whose state is followed into a later call
_MAX_WRONG_LABELS = 0.3  # as a share of an integer output
_RUINED = 0.9  # an output of zeros has an rms error of 1


class LossyCheck(Check):
    """Measures the rms error of each output and, under the default limits, what its user consumes.

    Under those limits, state is judged only by its effect. The model's own state is fed back through a stream of
    samples, and what a `later_calls` entry takes is fed to that call.
    """

    def __init__(
        self,
        subject: str,
        runner: RunFunction,
        judge: Judge,
        limits: Limits,
        may_be_int32: bool = False,
        later_calls: Sequence[LaterCall] = (),
        hides_state: bool = False,
    ) -> None:
        super().__init__(subject, runner, judge, may_be_int32)
        self.limits, self.later_calls = limits, later_calls if limits.judges_use else ()
        count = len(self.names) - (judge.state_count if limits.judges_use or hides_state else 0)
        carried = {index for call in self.later_calls for index in call.carried}
        self.judged = [index for index in range(count) if index not in carried]

    def measure(self, samples: list[Sample], is_real: bool = False) -> None:
        """Runs each sample once, in order. `is_real` says that the inputs are the user's, and not drawn noise."""
        runs = self._runs(samples)
        self._keep(samples[0], samples[0].expected, runs[0])
        self.comparisons = self._faults(samples, runs)
        if not self.comparisons:
            results = [run for run in runs if not isinstance(run, str)]
            for index in self.judged:
                got = [result[index] for result in results]
                self.comparisons += self._losses(self.judge, index, samples, got, is_real)
            for call in self.later_calls:
                self.comparisons += self._effects(call, samples, results)
        if not all(row.passed for row in self.comparisons):
            self.failed = samples[0]

    def rms_errors(self, sample: Sample) -> list[float]:
        """Returns the errors of the judged outputs on one more sample, and records nothing."""
        got = self._run(sample)
        if isinstance(got, str):
            return [math.inf]
        return [
            loss(sample.expected[index], got[index], _lengths(output_of(self.judge, index))) for index in self.judged
        ]

    def _runs(self, samples: list[Sample]) -> list[Arrays | str]:
        """In a stream, each call gets the state that the file itself gave, so that errors build up as in an app."""
        count, runs, state = self.judge.state_count, list[Arrays | str](), None
        for sample in samples:
            is_streamed = self.limits.judges_use and sample.origin is Origin.STREAMED
            if is_streamed and state is not None:
                sample = replace(sample, inputs=self.judge.with_state(sample.inputs, state))
            runs.append(run := self._run(sample))
            state = run[-count:] if is_streamed and not isinstance(run, str) else None
        return runs

    def _faults(self, samples: list[Sample], runs: list[Arrays | str]) -> list[Comparison]:
        """Returns a row for each output of the first run that fails, or that has a wrong dtype."""
        for sample, run in zip(samples, runs, strict=True):
            problems = {name: self._fault(run, index) for index, name in enumerate(self.names)}
            if any(problems.values()):
                row = functools.partial(Comparison, self.subject, described(sample), error=math.inf, tolerance=None)
                return [row(name, problem=text, limit=self.limits.rms) for name, text in problems.items() if text]
        return []

    def _effects(self, call: LaterCall, samples: list[Sample], results: list[Arrays]) -> list[Comparison]:
        """Compares the original's later call on the file's state with the same call on the original's own."""
        exact, spoiled, label = list[Sample](), list[Arrays](), f"a later call of '{call.key}'"
        for sample, result in zip(samples, results, strict=True):
            if len(exact) < _MAX_FOLLOWED and (later := call.after(sample, sample.expected, label)):
                if not (changed := call.after(sample, result, label)):
                    name, problem = self.names[min(call.carried)], "that call cannot take it"
                    return [Comparison(self.subject, label, name, math.inf, None, 0, problem, limit=self.limits.rms)]
                exact.append(later)
                spoiled.append(changed.expected)
        if not exact:  # no sample has the shapes of that call's example, so the state itself must do
            return [
                row
                for index in call.carried
                for row in self._losses(self.judge, index, samples, [result[index] for result in results], False)
            ]
        return [
            row
            for index in call.consumed
            for row in self._losses(call.judge, index, exact, [outputs[index] for outputs in spoiled], False)
        ]

    def _losses(self, judge: Judge, index: int, samples: list[Sample], got: Arrays, is_real: bool) -> list[Comparison]:
        """Returns the rows of one output. Under the default limits, one row stands for all the samples."""
        output, expected = output_of(judge, index), [sample.expected[index] for sample in samples]
        if not self.limits.judges_use:
            return self._by_shape(output, samples, expected, got, self.limits.rms)
        limit = min(self.limits.rms, _MAX_WRONG_LABELS) if expected[0].dtype.kind in "biu" else self.limits.rms
        if all(wanted.shape == given.shape for wanted, given in zip(expected, got, strict=True)):
            expected, got = ([usefulness.as_consumed(output, array) for array in side] for side in (expected, got))
        # A few samples may lose more by chance. Much more is a fault at that shape, which the others must not dilute.
        wider_limit = min(2 * limit, max(limit, _RUINED))
        rows = self._by_shape(output, samples, expected, got, wider_limit)
        if failed := [row for row in rows if not row.passed]:
            return failed
        error = loss(usefulness.pooled(expected, output.free_axes), usefulness.pooled(got, output.free_axes), (0,))
        shares = [(_top_1(a[None], b[None], output.class_axis), a.size) for a, b in zip(expected, got, strict=True)]
        known = [(share, size) for share, size in shares if share is not None]
        agreement = sum(share * size for share, size in known) / sum(size for _, size in known) if known else None
        label = rows[0].sample if len(rows) == 1 else f"{len(samples)} inputs, such as {rows[0].sample}"
        row = replace(rows[0], sample=label, error=error, agreement=agreement, limit=limit)
        agreed = usefulness.agreement(output, expected, got, is_real)
        if agreed and usefulness.is_vocabulary(output, expected[0]):
            row = replace(row, limit=wider_limit)  # most of the error lies in words that nobody picks
        else:
            row = replace(row, variation_error=usefulness.variation_error(output, expected, got, is_real))
        return [replace(row, problem=_problem(row.variation_error, agreed)) if row.passed else row]

    def _by_shape(
        self, output: usefulness.Output, samples: list[Sample], expected: Arrays, got: Arrays, limit: float
    ) -> list[Comparison]:
        """Samples of one label and shape share a row: a single one may hold too few numbers to have an rms."""
        groups: dict[tuple[str, tuple[int, ...]], list[tuple[np.ndarray, np.ndarray]]] = defaultdict(list)
        for sample, wanted, given in zip(samples, expected, got, strict=True):
            groups[described(sample), wanted.shape].append((wanted, given))
        rows = []
        for (label, shape), pairs in groups.items():
            error, agreement = math.inf, None
            if all(given.shape == shape for _, given in pairs):
                wanted, given = (np.stack(side) for side in zip(*pairs, strict=True))
                error = loss(wanted, given, [axis + 1 for axis in _lengths(output)])
                agreement = _top_1(wanted, given, output.class_axis)
            rows.append(Comparison(self.subject, label, output.name, error, None, agreement=agreement, limit=limit))
        return rows


def output_of(judge: Judge, index: int) -> usefulness.Output:
    axes, shape = judge.output_axes[index], judge.model.outputs[index].shape
    free_axes = tuple(sorted(axis for axis, size in zip(axes, shape, strict=False) if size is None))
    class_axis = None
    if len(axes) > 1:
        is_image = axes != tuple(range(len(axes))) or len(axes) > 3
        class_axis = judge.channel_axis % len(axes) if is_image else len(axes) - 1
    return usefulness.Output(judge.output_names[index], free_axes, class_axis)


def _lengths(output: usefulness.Output) -> list[int]:
    """The free axes after the batch. Their positions all hold the same kind of number."""
    return [axis for axis in output.free_axes if axis]


def _top_1(expected: np.ndarray, got: np.ndarray, class_axis: int | None) -> float | None:
    """The share of equal labels, or of equal top classes. The first axis counts the samples."""
    if not expected.size:
        return None
    if expected.dtype.kind in "biu":
        return float(np.mean(expected == got))
    if class_axis is None or expected.shape[class_axis + 1] < 2:
        return None
    return float(np.mean(expected.argmax(class_axis + 1) == got.argmax(class_axis + 1)))


def _problem(variation_error: float | None, agreed: tuple[float, int] | None) -> str:
    if variation_error is not None and variation_error > usefulness.MAX_VARIATION_ERROR:
        return (
            f"its error is {variation_error:.2g} of how much it varies between inputs, and the limit is "
            f"{usefulness.MAX_VARIATION_ERROR}"
        )
    if agreed and usefulness.is_too_low(*agreed):
        return (
            f"it has the original's top class in {agreed[0]:.0%} of {agreed[1]} decisions, and the limit is "
            f"{usefulness.MIN_AGREEMENT:.0%}"
        )
    return ""

"""Holds models and files against their original, and keeps the report. It needs no PyTorch."""

import contextlib
import functools
import itertools
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from transplant import export
from transplant._support.stages import fault
from transplant._support.types import Model
from transplant.errors import ParityError, TransplantError, UnsupportedError
from transplant.export.fed_draws import fed_draws
from transplant.export.options import Limits, Pixels, Signature
from transplant.export.runner import RunFunction, fits, in_four_axes, keras_runner, names_of
from transplant.parity import lossy_samples
from transplant.parity.chaining import Method, later_calls
from transplant.parity.check import Check, described
from transplant.parity.findings import Comparison
from transplant.parity.judge import Judge
from transplant.parity.lossy import LossyCheck
from transplant.parity.usefulness import MIN_OBSERVATIONS
from transplant.reference.sample import Origin, Sample, outputs_without_numbers
from transplant.report.report import Report

_log = logging.getLogger("transplant")
_MAX_MEASURED = 8  # calibration samples, on which a quantized file is compared with the original
_REAL_INPUTS = "Give a realistic example, a 'range' in the config, or your own inputs with --inputs."

Blame = Callable[[Callable[[RunFunction], bool]], str]  # given a judge, names the step that made a file wrong
Shapes = Sequence[Sequence[int | None]]
Inputs = list[Any]  # as the original takes them


class Lossy(NamedTuple):
    """How a file that is not exact is judged.

    Attributes:
        methods: All the file's signatures, of which `key` is the one to judge.
        complaint: What the error says after the file's name, if the file is beyond the limits.
        is_slow: Its runtime is, so it gets as few samples as will do.
    """

    limits: Limits
    calibration: Sequence[Inputs]
    methods: Mapping[str, Method]
    key: str
    complaint: str = (
        "loses more to quantization than the limit allows, so it is not kept. Choose a mode with more bits, use inputs "
        "like the real ones, or set your own limit with --max-error."
    )
    is_slow: bool = False


class Checker:
    """`own_names` are those that files get, where their format can hold them."""

    pixels: Mapping[int, Pixels] = {}  # by the place of each input that is known to be a picture
    is_large = False  # so that a Keras model is run as a graph, which frees each activation

    def __init__(self, judge: Judge, report: Report, own_names: export.Names) -> None:
        self.judge, self.report, self.own_names, self._names = judge, report, own_names, names_of(judge.model)
        report.tolerance = judge.tolerance

    def load(self, path: Path) -> export.Runner:
        """A file of the user's. One that `transplant export` wrote has the Keras model's names."""
        _log.info("Checking %s, loaded again", path)
        names = export.format_of(path).names(self.judge.model, self.own_names)
        if names != self._names:
            with contextlib.suppress(TransplantError):
                return export.load(path, *names)
        return export.load(path, *self._names)

    @contextlib.contextmanager
    def loaded(self, path: Path, shown: Path, signature: Signature) -> Iterator[export.Runner]:
        """A file that we have just written, so it is our fault if it does not load."""
        _log.info("Checking %s, loaded again", shown)
        from transplant._support.keras_private import filled_later

        try:
            with filled_later(like=signature.model.variables):
                runner = export.load(path, *signature.outer_names, signature.key)
        except UnsupportedError:
            raise
        except TransplantError as problem:
            raise fault(f"loading '{shown}' again", str(problem)) from problem
        with contextlib.closing(runner):
            yield runner

    def passed(
        self,
        runner: export.Runner,
        name: str,
        details: Sequence[str] = (),
        lossy: Lossy | None = None,
        blame: Blame | None = None,
        is_fed: bool = False,
        may_be_int32: bool = False,
    ) -> Check:
        """The check of one subject, not yet recorded. One of our own files has a `blame`.

        `is_fed` is for a file that was written with fixed numbers in place of its random ones.
        """
        usable = self._usable(runner.input_shapes)
        if not usable:
            raise TransplantError(
                f"{name} takes inputs of shape {list(runner.input_shapes)}, and the spec gives "
                f"{[tensor.shape for tensor in self.judge.model.inputs]}. "
                "Use the --layout and --size that it was converted with."
            )
        if self.judge.draws and runner.model is not None:
            runner = replace(runner, run=fed_draws()(runner.run))
        elif runner.model is not None and self.is_large:
            runner = keras_runner(runner.model, *self._names, as_graph=True)
        check = Check(name, runner, self.judge, may_be_int32)
        check.details += details
        self._require_numbers(check, usable)
        if self.judge.draws and runner.model is None and not is_fed:
            check.of_shapes(usable)
            if check.failed:
                raise self._failure(check, check.failed, None, None)
            return check
        if lossy:
            later = later_calls(lossy.methods, lossy.key)
            measured = LossyCheck(name, runner, self.judge, lossy.limits, may_be_int32, later)
            measured.details += details
            measured.measure(*self._lossy_samples(measured, lossy, runner.input_shapes))
            self._require_limits(measured, lossy)
            if lossy.calibration and (error := max(measured.rms_errors(usable[0]), default=0)) > lossy.limits.rms:
                measured.details.append(
                    f"The calibration data does not cover {described(usable[0])}: rms error {error:.2g}."
                )
            return measured
        stand_ins = functools.partial(self.judge.stand_ins, may_shrink=len(usable) == len(self.judge.samples))
        check.exact(usable, stand_ins if runner.model is None else None)
        if check.failed:
            raise self._failure(check, check.failed, runner.model, blame)
        self._require_clear_outputs(check)
        return check

    def passed_with_state_inside(
        self, runner: export.Runner, name: str, details: Sequence[str], lossy: Lossy | None, may_be_int32: bool
    ) -> Check:
        """Runs a stream of calls twice, with a reset between."""
        count, stream, is_real = self.judge.state_count, self.judge.stream, False
        if lossy and lossy.limits.judges_use:
            stream, is_real = lossy_samples.stream(self.judge, lossy.calibration)
        calls = itertools.cycle(stream)

        def run(arrays: list[np.ndarray]) -> list[np.ndarray]:
            expected = next(calls).expected  # its state shows only in the later calls' outputs
            return [*runner(arrays[:-count]), *map(np.transpose, expected[-count:], self.judge.output_axes[-count:])]

        check = Check(name, run, self.judge, may_be_int32)
        self._require_numbers(check, stream)
        for _ in range(2):
            if lossy:
                check = LossyCheck(name, run, self.judge, lossy.limits, may_be_int32, hides_state=True)
                check.measure(stream, is_real)
                self._require_limits(check, lossy)
            else:
                check.exact(stream)
                check.comparisons = [row for row in check.comparisons if row.output in check.names[:-count]]
                if check.failed:
                    raise Checker._failure(self, check, stream[0], None, None)
            runner.reset()
        self._require_clear_outputs(check)
        check.details += details
        return check

    def _require_numbers(self, check: Check, samples: list[Sample]) -> None:
        """Fails if an output holds only NaN and infinity on every sample, or if the model never selects anything."""
        count = len(check.names) - self.judge.state_count
        lacking = [index for index in outputs_without_numbers(samples) if index < count]
        if not_finite := [index for index in lacking if any(sample.expected[index].size for sample in samples)]:
            raise self._nothing_compared(
                check,
                [check.names[index] for index in not_finite],
                "holds only NaN or infinity",
                f"Check that the weights are finite, and that the inputs are valid. {_REAL_INPUTS} An output that "
                "you do not need can be left out, with --outputs.",
            )
        if lacking and len(lacking) == count and self.judge.may_select:
            advice = f"The model must find something, as a detector does in a photograph. {_REAL_INPUTS}"
            raise self._nothing_compared(check, check.names[:count], "is empty", advice)

    def _require_clear_outputs(self, check: Check) -> None:
        if drowned := check.drowned_outputs():
            advice = (
                f"The model magnifies rounding, as an untrained one often does: load trained weights. {_REAL_INPUTS}"
            )
            raise self._nothing_compared(check, drowned, "is drowned in its own rounding noise", advice)

    def _nothing_compared(self, check: Check, outputs: list[str], cause: str, advice: str) -> ParityError:
        for name in outputs:
            problem = f"the original's output {cause}"
            check.comparisons.append(
                Comparison(check.subject, "every input", name, math.inf, self.judge.tolerance, problem=problem)
            )
        return self.refusal(
            check,
            f"Nothing could be compared in '{outputs[0]}': on every input that was tried, the original's output "
            f"{cause}. {advice}",
        )

    def refusal(self, check: Check, explanation: str) -> ParityError:
        """The error for a failed check whose cause is known, so that no layer needs to be searched for."""
        report = replace(
            self.report, comparisons=[], details={}, gradients=[], diagnosis=f"Parity failed. {explanation}"
        )
        self.record(check, report)
        return ParityError(str(report), report)

    def measured_samples(self, calibration: Sequence[Inputs], shapes: Shapes) -> list[Sample]:
        """Real inputs where there are any: a file that was calibrated on them may clip the noise that we draw."""
        usable = self._usable(shapes)
        own = [sample for sample in usable[1:] if sample.origin in (Origin.GIVEN, Origin.RECORDED)]
        return list(itertools.islice(self._calibration_samples(calibration, shapes), _MAX_MEASURED)) or own or usable

    def _calibration_samples(self, calibration: Sequence[Inputs], shapes: Shapes) -> Iterator[Sample]:
        """The first ones are spread over all of the data."""
        fitting = [inputs for inputs in calibration if self._takes(shapes, inputs)]
        step = max(len(fitting) // _MAX_MEASURED, 1)
        for start in range(step):
            for inputs in fitting[start::step]:
                yield self.judge.sample("calibration data", inputs)

    def _lossy_samples(self, check: LossyCheck, lossy: Lossy, shapes: Shapes) -> tuple[list[Sample], bool]:
        """Returns the samples to judge a lossy file on, and whether they all are the user's."""
        if lossy.limits.judges_use and self.judge.state_count:
            stream, is_real = lossy_samples.stream(self.judge, lossy.calibration)
            return stream or self.judge.stream, is_real
        calibrated = self._calibration_samples(lossy.calibration, shapes)
        samples = list(itertools.islice(calibrated, _MAX_MEASURED))
        if not lossy.limits.judges_use:
            return samples or self.measured_samples((), shapes), False
        if samples:
            return lossy_samples.extended(self.judge, samples, calibrated, check.judged, lossy.is_slow), True
        samples = self.measured_samples((), shapes)
        is_real = all(sample.origin in (Origin.GIVEN, Origin.RECORDED) for sample in samples)
        if is_real and lossy_samples.decisions(self.judge, samples, check.judged) >= MIN_OBSERVATIONS:
            return samples, True
        drawn = lossy_samples.chained(lossy.methods, lossy.key)
        if (first := next(drawn, None)) and self._takes(shapes, first.inputs):
            samples = [samples[0], first]
        else:
            drawn = lossy_samples.drawn_like(self.judge, samples[0])
        return lossy_samples.extended(self.judge, samples, drawn, check.judged, lossy.is_slow), False

    def _require_limits(self, check: Check, lossy: Lossy) -> None:
        if check.failed:
            raise self.refusal(check, f"{check.subject} {lossy.complaint}")

    def _usable(self, shapes: Shapes) -> list[Sample]:
        return [sample for sample in self.judge.samples if self._takes(shapes, sample.inputs)]

    def record(self, check: Check, report: Report | None = None) -> None:
        report = report or self.report
        report.comparisons = [row for row in report.comparisons if row.subject != check.subject] + check.comparisons
        report.details[check.subject] = check.details
        report.missed_targets = {name: why for name, why in report.missed_targets.items() if name != check.subject}
        if check.missed_target:
            report.missed_targets[check.subject] = check.missed_target

    def _takes(self, declared: Shapes, inputs: Inputs) -> bool:
        shapes = [[x.shape[axis] for axis in axes] for x, axes in zip(inputs, self.judge.input_axes, strict=True)]
        return fits(shapes, declared) or fits(list(map(in_four_axes, shapes)), declared)

    @fed_draws()
    def _failure(self, check: Check, sample: Sample, checked_model: Model | None, blame: Blame | None) -> ParityError:
        explanation = self._fault_in_writing(check, sample, blame) if blame and checked_model is None else ""
        report = replace(self.report, comparisons=[], details={}, diagnosis=f"Parity failed. {explanation}".strip())
        self.record(check, report)
        return ParityError(str(report), report)

    def _is_right(self, run: RunFunction, sample: Sample) -> bool:
        (trial := Check("", run, self.judge)).exact([sample])
        return not trial.failed

    def _fault_in_writing(self, check: Check, sample: Sample, blame: Blame) -> str:
        return (
            f"The Keras model matches, and {check.subject} does not: a fault in transplant. It begins in "
            f"{blame(functools.partial(self._is_right, sample=sample))}. Please report it; another format may work "
            "meanwhile."
        )

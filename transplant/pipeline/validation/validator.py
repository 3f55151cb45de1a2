"""Validates a Keras model or a saved file against its reference, and raises a `ParityError` if it fails.

`export_model` uses `Validator` directly, with a Keras model as the reference, so this module needs no PyTorch. A
conversion uses the subclass in `torch_validator.py`.
"""

import contextlib
import functools
import itertools
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from transplant import export
from transplant._support.notes import Note, NoteKind
from transplant._support.types import Model
from transplant.errors import ParityError, TransplantError
from transplant.export.noise_injection import injected_noise
from transplant.export.runner import RunFunction, io_names_of, keras_runner
from transplant.parity.comparison.base import describe_sample
from transplant.parity.comparison.exact import ExactComparator
from transplant.parity.comparison.lossy import LossyComparator
from transplant.parity.findings import OutputComparison, Port, SubjectInterface, ValidationResult
from transplant.parity.inputs.chaining import find_later_calls
from transplant.parity.inputs.selection import LossyCriteria, SampleSelector, select_stream
from transplant.parity.references.base import ReferenceModel
from transplant.pipeline.validation.backends import KERAS_SUFFIXES, describe_support
from transplant.pipeline.validation.interfaces import file_ports, size_on_disk
from transplant.reference.sample import Sample, outputs_without_numbers
from transplant.report.report import Report

_log = logging.getLogger("transplant")
_ADVICE_ON_INPUTS = "Use realistic example inputs, set a 'range' in the config, or pass your own inputs with --inputs."

# Names the step of writing that made a file wrong. Its argument says whether a partly rewritten model is still right.
BlameFunction = Callable[[Callable[[RunFunction], bool]], str]


class Validator:
    """Decides whether one Keras model, or a file written from it, is good enough to keep.

    The `validate` methods return a result that has passed, which `record` then adds to the report. They are separate
    steps because several files are kept together or not at all. A failure raises a `ParityError` with a report of its
    own, and leaves this one unchanged.

    Attributes:
        report: Everything that has passed so far.
        original_names: The original's names for the inputs and outputs. A file gets them if its format can hold them.
    """

    def __init__(
        self, reference: ReferenceModel, report: Report, original_names: export.PortNames, runs_as_graph: bool = False
    ) -> None:
        """With `runs_as_graph`, a Keras model is run inside `tf.function`, where long loops are faster."""
        self.reference = reference
        self.report = report
        self.original_names = original_names
        self._keras_names = io_names_of(reference.keras_model)
        self._runs_as_graph = runs_as_graph
        report.tolerance = reference.tolerance

    def load(self, path: Path) -> export.Runner:
        """Loads a file that the user names, with its inputs and outputs in the Keras model's order.

        `convert` gives a file the original's names, and `transplant export` the Keras model's, so both are tried.
        """
        _log.info("Checking %s, loaded again", path)
        names = export.format_of(path).choose_names(self.reference.keras_model, self.original_names)
        if names != self._keras_names:
            with contextlib.suppress(TransplantError):
                return replace(export.load(path, *names), origin=(path, names))
        return replace(export.load(path, *self._keras_names), origin=(path, self._keras_names))

    def describe_file(
        self,
        result: ValidationResult,
        path: Path,
        names: export.PortNames,
        runner: export.Runner,
        io_dtype: str | None = None,
    ) -> None:
        """Adds to a file's result what its callers see: its size, and its inputs and outputs under these names."""
        ports = file_ports(self.report.ports, names, runner, result, io_dtype, self.reference.may_select_items)
        interface = self._describe_interface(ports, names)
        result.interface = replace(
            interface,
            is_keras=export.format_of(path).is_keras,
            size_bytes=size_on_disk(path),
            backends=describe_support(runner.model) if path.suffix in KERAS_SUFFIXES else (),
        )
        if path.suffix in KERAS_SUFFIXES and _has_our_layers(runner.model):
            result.notes.append(Note(NoteKind.FILE, "needs `import transplant.layers` before you load it"))

    def _describe_interface(self, ports: list[Port], names: export.PortNames) -> SubjectInterface:
        """Describes a Keras model in memory that has these ports and names. The names may lack the state."""
        pairs = [
            *zip(names.inputs, self.original_names.inputs, strict=False),
            *zip(names.outputs, self.original_names.outputs, strict=False),
        ]
        return SubjectInterface(
            ports,
            is_keras=True,
            output_names=dict(zip(self.reference.output_names, names.outputs, strict=False)),
            original_names={name: original for name, original in pairs if name != original},
        )

    def validate(
        self,
        runner: export.Runner,
        subject: str,
        *,
        notes: Sequence[Note] = (),
        lossy: LossyCriteria | None = None,
        blame: BlameFunction | None = None,
        has_injected_noise: bool = False,
        may_be_int32: bool = False,
    ) -> ValidationResult:
        """Validates a model or a file that takes all its inputs, including any state, from the caller.

        Args:
            subject: Its name in the report.
            notes: What is already known about it. They begin the result's notes.
            lossy: How to measure it, if it is not meant to be exact.
            blame: Is given for a file that transplant has just written, and explains a failure of the writing.
            has_injected_noise: The file was written with the reference's fixed numbers in place of random ones.
            may_be_int32: It may give int32 where the Keras model gives int64.
        """
        reference = self.reference
        selector = SampleSelector(reference, runner.input_shapes)
        samples = selector.fitting_samples()
        if not samples:
            raise TransplantError(
                f"{subject} takes inputs of shape {list(runner.input_shapes)}, but the converted model takes "
                f"{[tensor.shape for tensor in reference.keras_model.inputs]}. "
                "Use the --layout and --size that it was converted with."
            )
        is_keras_model = runner.model is not None
        if is_keras_model and reference.draws_random_numbers:
            runner = replace(runner, run=injected_noise()(runner.run))
        elif is_keras_model and self._runs_as_graph:
            runner = keras_runner(runner.model, *self._keras_names, as_graph=True)
        self._require_numbers(ValidationResult(subject, notes=list(notes)), samples)

        draws_own_numbers = reference.draws_random_numbers and not is_keras_model and not has_injected_noise
        if lossy and not draws_own_numbers:
            return self._validate_lossy(runner, subject, notes, lossy, may_be_int32)

        comparator = ExactComparator(subject, runner, reference, may_be_int32)
        result = comparator.result
        result.notes += notes
        if draws_own_numbers:
            comparator.compare_dtypes_and_ranks(samples)
            blame = None  # The search for the faulty step compares numbers.
        elif is_keras_model:
            comparator.compare(samples)
        else:
            # A file that takes only some of the samples has fixed sizes, so it cannot take smaller inputs.
            may_shrink = len(samples) == len(reference.samples)
            comparator.compare(samples, resample=functools.partial(reference.resample, may_shrink=may_shrink))
        if result.failed_sample:
            with injected_noise():
                raise self._diagnose(result, result.failed_sample, runner.model, blame)
        self._require_clear_outputs(comparator)
        return result

    def validate_stateful(
        self,
        runner: export.Runner,
        subject: str,
        *,
        notes: Sequence[Note] = (),
        lossy: LossyCriteria | None = None,
        may_be_int32: bool = False,
    ) -> ValidationResult:
        """Validates a file that keeps its state inside. The arguments are those of `validate`.

        It runs a stream of calls twice, with a reset between, which shows that the reset works too.
        """
        reference = self.reference
        state_count = reference.state_count
        stream, is_real = reference.stream, False
        if lossy and lossy.limits.checks_usefulness:
            stream, is_real = select_stream(reference, lossy.calibration)
        self._require_numbers(ValidationResult(subject), stream)
        calls = itertools.cycle(stream)

        def run(arrays: list[np.ndarray]) -> list[np.ndarray]:
            # The file neither takes nor gives its state, so the reference's state fills those outputs. A wrong state
            # shows in the outputs of the later calls.
            expected_state = next(calls).expected[-state_count:]
            state = map(np.transpose, expected_state, reference.output_axes[-state_count:])
            return [*runner(arrays[:-state_count]), *state]

        if lossy:
            for _ in range(2):
                measuring = LossyComparator(subject, run, reference, lossy.limits, may_be_int32, hides_state=True)
                measuring.compare(stream, is_real)
                result = measuring.result
                self.require_passed(result, lossy.complaint)
                runner.reset()
        else:
            comparator = ExactComparator(subject, run, reference, may_be_int32)
            result = comparator.result
            visible_outputs = reference.output_names[:-state_count]
            for _ in range(2):
                comparator.compare(stream)
                result.comparisons = [row for row in result.comparisons if row.output in visible_outputs]
                if result.failed_sample:
                    raise self._make_error(result, cause="")
                runner.reset()
            self._require_clear_outputs(comparator)
        result.notes += notes
        return result

    def record(self, result: ValidationResult, report: Report | None = None) -> None:
        """Adds a result to this validator's report, or to the given one."""
        (report or self.report).add_result(result)

    def require_passed(self, result: ValidationResult, complaint: str) -> None:
        """Raises a `ParityError` if a comparison in this result has failed. `complaint` follows the subject's name."""
        if not all(row.passed for row in result.comparisons):
            raise self._make_error(result, f"{result.subject} {complaint}")

    def _validate_lossy(
        self, runner: export.Runner, subject: str, notes: Sequence[Note], lossy: LossyCriteria, may_be_int32: bool
    ) -> ValidationResult:
        later_calls = find_later_calls(lossy.methods, lossy.key)
        comparator = LossyComparator(subject, runner, self.reference, lossy.limits, may_be_int32, later_calls)
        result = comparator.result
        result.notes += notes
        selector = SampleSelector(self.reference, runner.input_shapes)
        selected = selector.samples_for_lossy_file(lossy, comparator.measured_outputs)
        comparator.compare(selected.samples, selected.are_real)
        self.require_passed(result, lossy.complaint)
        if lossy.calibration:
            # The file has passed on the calibration data. The example may be only noise, so it fails nothing.
            example = selector.fitting_samples()[0]
            error = comparator.worst_rms_error(example)
            if error > lossy.limits.rms:
                text = f"The calibration data does not cover {describe_sample(example)}: rms error {error:.2g}."
                result.notes.append(Note(NoteKind.CALIBRATION, text))
        return result

    def _require_numbers(self, result: ValidationResult, samples: list[Sample]) -> None:
        """Fails if an output holds only NaN and infinity on every sample, or if the model never selects anything.

        Any converted model would match such outputs, so a pass would prove nothing.
        """
        names = self.reference.output_names
        output_count = len(names) - self.reference.state_count
        without_numbers = [index for index in outputs_without_numbers(samples) if index < output_count]
        not_finite = [
            names[index] for index in without_numbers if any(sample.expected[index].size for sample in samples)
        ]
        if not_finite:
            advice = (
                f"Check that the weights are finite, and that the inputs are valid. {_ADVICE_ON_INPUTS} If you do not "
                "need this output, leave it out with --outputs."
            )
            raise self._nothing_compared_error(result, not_finite, "contains only NaN or infinity", advice)
        if without_numbers and len(without_numbers) == output_count and self.reference.may_select_items:
            advice = (
                "The check needs inputs in which the model finds something, such as a photograph for a detector. "
                f"{_ADVICE_ON_INPUTS}"
            )
            raise self._nothing_compared_error(result, names[:output_count], "is empty", advice)

    def _require_clear_outputs(self, comparator: ExactComparator) -> None:
        """Fails if an output has passed only because the original's own rounding noise hides it on every sample."""
        drowned = comparator.drowned_outputs()
        if drowned:
            advice = (
                "The model amplifies rounding errors, which is common in an untrained model. Load trained weights. "
                f"{_ADVICE_ON_INPUTS}"
            )
            raise self._nothing_compared_error(
                comparator.result, drowned, "is hidden by its own rounding noise", advice
            )

    def _nothing_compared_error(
        self, result: ValidationResult, outputs: list[str], defect: str, advice: str
    ) -> ParityError:
        """Adds a failing row for each of these outputs, and returns the error. `defect` describes them."""
        problem = f"the original's output {defect}"
        for name in outputs:
            row = OutputComparison(
                result.subject, "every input", name, math.inf, self.reference.tolerance, problem=problem
            )
            result.comparisons.append(row)
        cause = f"Nothing could be compared in '{outputs[0]}': on every input that was tried, {problem}. {advice}"
        return self._make_error(result, cause)

    def _diagnose(
        self, result: ValidationResult, sample: Sample, checked_model: Model | None, blame: BlameFunction | None
    ) -> ParityError:
        """Searches for the reason why an exact comparison failed on this sample, and returns the error to raise.

        Args:
            checked_model: The Keras model that was run. It is None for a file that holds none.
        """
        cause = self._blame_writing(result, sample, blame) if blame and checked_model is None else ""
        return self._make_error(result, cause)

    def _blame_writing(self, result: ValidationResult, sample: Sample, blame: BlameFunction) -> str:
        """Explains a file that differs although its Keras model matches, by naming the step that broke it."""
        step = blame(functools.partial(self._matches_on, sample))
        return (
            f"The Keras model matches, but {result.subject} does not. This is a fault in transplant. It begins in "
            f"{step}. Please report it. Until it is fixed, another format may work."
        )

    def _matches_on(self, sample: Sample, run: RunFunction) -> bool:
        """Returns whether a model passes on one sample. Nothing is recorded."""
        comparator = ExactComparator("", run, self.reference)
        comparator.compare([sample])
        return comparator.result.failed_sample is None

    def _make_error(self, result: ValidationResult, cause: str, base: Report | None = None) -> ParityError:
        """Returns the error for a failed result. Its report is a copy of `base`, or of ours, with only that result."""
        report = replace(
            base or self.report,
            comparisons=[],
            subject_notes={},
            missed_targets={},
            interfaces={},
            gradients=[],
            failure_cause=cause,
        )
        self.record(result, report)
        return ParityError(str(report), report)


def _has_our_layers(model: Model) -> bool:
    """Returns whether the model has a layer that Keras knows only after `import transplant.layers`."""
    from transplant._support.keras_private import inner_layers

    return any(type(layer).__module__.startswith("transplant.") for layer in inner_layers(model))

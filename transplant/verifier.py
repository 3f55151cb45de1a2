"""Holds a built model against PyTorch: in memory, as saved, and in its gradients. It keeps the report."""

import functools
import linecache
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from transplant import export
from transplant.build.builder import Build
from transplant.errors import ParityError, TransplantError
from transplant.export.runner import fits, keras_runner
from transplant.graph import Node
from transplant.parity import diagnosis
from transplant.parity.check import Check
from transplant.parity.pictures import pictures
from transplant.parity.report import Culprit, Port, Report
from transplant.parity.samples import Sample, Tensors
from transplant.plan import Plan
from transplant.spec.model import axis_bounds

_log = logging.getLogger("transplant")
# Called eagerly, a Keras model keeps every activation. A graph frees them, and takes seconds to trace.
_MOST_EAGER_BYTES = 2**30


class Verifier:
    """Each `check_` method adds to `report`, or raises a `ParityError` that carries a report of its own."""

    def __init__(self, plan: Plan, build: Build) -> None:
        self.plan, self.build = plan, build
        self._names = [it.name for it in build.model.inputs], list(build.model.output_names)
        bounds = [f"'{axis}' must be {it}." for axis, it in axis_bounds(plan.spec.inputs).items() if str(it)]
        self.report = Report(
            plan.oracle.description,
            self._ports(),
            self._layer_errors(plan.oracle.samples[0]),
            notes=[*plan.notes, *bounds, *plan.oracle.notes],
            has_choices=plan.program.has_choices,
        )

    def check_model(self) -> None:
        _log.info("Checking the Keras model")
        self.check_runner(keras_runner(self.build.model, *self._names), "the Keras model")

    def check_runner(self, runner: export.Runner, name: str) -> None:
        self.record(self.passed(runner, name))

    def check_gradients(self, model: Any) -> None:
        from transplant.tuning.gradients import compare_gradients

        _log.info("Checking the gradients")
        report = replace(self.report, gradients=compare_gradients(self.plan, self.build, model))
        if failed := [it.weight for it in report.gradients if not it.passed]:
            report.diagnosis = (
                f"Parity failed. The outputs match, but the gradient of '{failed[-1]}' differs, the last such weight "
                "before the outputs. Look at its layer and the ones after it, before you fine-tune."
            )
            raise ParityError(str(report), report)
        self.report.gradients = report.gradients

    def load(self, path: Path, shown: Path) -> export.Runner:
        _log.info("Checking %s, loaded again", shown)
        return export.load(path, *self._names)

    def passed(
        self,
        runner: export.Runner,
        name: str,
        details: Sequence[str] = (),
        calibration: Sequence[Tensors] | None = None,
    ) -> Check:
        """The check of one subject, not yet recorded. A quantized file has a `calibration`, which may be empty."""
        oracle = self.plan.oracle
        usable = [sample for sample in oracle.samples if self._takes(runner, sample.inputs)]
        if not usable:
            raise TransplantError(
                f"{name} takes inputs of shape {list(runner.input_shapes)}, and the spec gives "
                f"{[it.shape for it in self.build.model.inputs]}. "
                "Use the --layout and --size that it was converted with."
            )
        if runner.model is not None and self.plan.activation_bytes > _MOST_EAGER_BYTES:
            runner = keras_runner(runner.model, *self._names, as_graph=True)
        check = Check(name, runner, oracle, self.build)
        check.details += details
        if calibration is None:
            check.exact(usable, runner.model is None, len(usable) == len(oracle.samples))
        else:
            own = [sample for sample in usable if not sample.is_drawn][1:]
            extra = [it for it in calibration[:4] if self._takes(runner, it)] if not own else []
            check.quantized(own or [Sample("calibration data", it, oracle.run(it)) for it in extra] or usable)
        if check.failed:
            raise self._failure(check, check.failed, runner.model)
        return check

    def record(self, check: Check, report: Report | None = None) -> None:
        report = report or self.report
        report.comparisons = [it for it in report.comparisons if it.subject != check.subject] + check.comparisons
        report.details[check.subject] = check.details
        if check.shown:
            report.draw_pictures = functools.partial(pictures, self.plan, self.build, check.subject, *check.shown)

    def _takes(self, runner: export.Runner, inputs: Tensors) -> bool:
        shapes = [[x.shape[axis] for axis in axes] for x, axes in zip(inputs, self.build.input_axes, strict=True)]
        return fits(shapes, runner.input_shapes)

    def _failure(self, check: Check, sample: Sample, checked_model: Any) -> ParityError:
        _log.info("Looking for the first layer that differs")
        model = self.build.model
        if checked_model not in (None, model) and _weight_shapes(checked_model) == _weight_shapes(model):
            model.set_weights(checked_model.get_weights())  # the layers in memory stand in for those of the file
        node, explanation = diagnosis.diagnose(self.plan.oracle, self.build, sample)
        report = replace(
            self.report,
            comparisons=[],
            details={},
            measure_layers=self._layer_errors(sample),
            culprit=_culprit(node) if node else None,
            gradients=[],
            diagnosis=f"Parity failed. {explanation}",
        )
        self.record(check, report)
        return ParityError(str(report), report)

    def _layer_errors(self, sample: Sample) -> Any:
        return functools.partial(diagnosis.layer_errors, self.plan.program, self.build, self.plan.traced, sample)

    def _ports(self) -> list[Port]:
        model, described = self.build.model, self.plan.spec.inputs.values()
        ports = [
            Port("input", tensor.name, tensor.dtype, tuple(it.shape[axis] for axis in axes), axes)
            for tensor, it, axes in zip(model.inputs, described, self.build.input_axes, strict=True)
        ]
        outputs = zip(model.output_names, model.outputs, self.build.output_axes, strict=True)
        return ports + [Port("output", name, tensor.dtype, tuple(tensor.shape), axes) for name, tensor, axes in outputs]


def _weight_shapes(model: Any) -> list[Any]:
    return [weight.shape for weight in model.weights]


def _culprit(node: Node) -> Culprit:
    file, _, number = node.where.rpartition(":")
    linecache.checkcache(file)
    line = linecache.getline(file, int(number)) if number.isdigit() else ""
    return Culprit(node.label, node.form.name, node.where, line.strip()[:1000])

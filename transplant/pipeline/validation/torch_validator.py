"""Holds a built model against PyTorch: in memory, as saved, and in its gradients. It keeps the report."""

import functools
import linecache
import logging
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from transplant import export
from transplant._support.types import Model
from transplant.build.builder import Build
from transplant.errors import ParityError
from transplant.export.fed_draws import fed_draws
from transplant.export.options import Pixels
from transplant.export.runner import keras_runner, names_of
from transplant.ir import Node
from transplant.parity import diagnosis
from transplant.parity.check import Check
from transplant.parity.findings import LayerError
from transplant.parity.plan import Plan
from transplant.parity.torch_judge import TorchJudge
from transplant.pipeline.validation.images import pictures
from transplant.pipeline.validation.validator import Blame, Checker
from transplant.reference.sample import Sample
from transplant.report.report import Culprit, Port, Report
from transplant.spec.model import Input, axis_bounds

_log = logging.getLogger("transplant")
# Called eagerly, a Keras model keeps every activation. A graph frees them, and takes seconds to trace.
_MAX_EAGER_BYTES = 2**30


class Verifier(Checker):
    """Each `check_` method adds to `report`, or raises a `ParityError` that carries a report of its own."""

    def __init__(self, plan: Plan, build: Build) -> None:
        self.plan, self.build = plan, build
        self.pixels = self._pictures()
        self.is_large = plan.activation_bytes > _MAX_EAGER_BYTES
        own_names = export.Names(list(plan.program.graph.inputs), list(plan.program.graph.outputs))
        bounds = [
            f"'{axis}' must be {limits}.{' Every file fails at other sizes.' * limits.enforce}"
            for axis, limits in axis_bounds(plan.spec.inputs).items()
            if str(limits)
        ]
        renamed = [line.replace(" here,", " in Keras,") for line in export.renamings(own_names, names_of(build.model))]
        report = Report(
            plan.oracle.description,
            self._ports(),
            self._layer_errors(plan.oracle.samples[0]),
            notes=[*plan.notes, *bounds, *renamed, *plan.oracle.notes, *build.notes],
            has_choices=plan.program.has_choices,
        )
        super().__init__(TorchJudge(plan.oracle, build), report, own_names)

    def check_model(self) -> None:
        _log.info("Checking the Keras model")
        self.check_runner(keras_runner(self.build.model), "the Keras model")

    def check_runner(self, runner: export.Runner, name: str) -> None:
        self.record(self.passed(runner, name, may_be_int32=runner.model is None))

    def _pictures(self) -> dict[int, Pixels]:
        """An input whose `preprocess` is in the model takes raw pixels, if that scales them from 255."""
        raw = {name: Pixels() for name, one in self.plan.spec.inputs.items() if _takes_pixels(one)}
        known = self.plan.pixels | raw
        return {place: known[name] for place, name in enumerate(self.plan.spec.inputs) if name in known}

    def check_gradients(self, model: Model) -> None:
        from transplant.tuning.gradients import compare_gradients

        _log.info("Checking the gradients")
        report = replace(self.report, gradients=compare_gradients(self.plan, self.build, model))
        if failed := [row.weight for row in report.gradients if not row.passed]:
            report.diagnosis = (
                f"Parity failed. The outputs match, but the gradient of '{failed[-1]}' differs, the last such weight "
                "before the outputs. Look at its layer and the ones after it, before you fine-tune."
            )
            raise ParityError(str(report), report)
        self.report.gradients = report.gradients

    def record(self, check: Check, report: Report | None = None) -> None:
        super().record(check, report)
        if check.shown:
            drawing = functools.partial(pictures, self.plan, self.build, check.subject, *check.shown)
            (report or self.report).draw_pictures = drawing

    @fed_draws()
    def _failure(self, check: Check, sample: Sample, checked_model: Model | None, blame: Blame | None) -> ParityError:
        _log.info("Looking for the first layer that differs")
        model = self.build.model
        if checked_model not in (None, model) and _weight_shapes(checked_model) == _weight_shapes(model):
            model.set_weights(checked_model.get_weights())  # the layers in memory stand in for those of the file
        node, explanation = diagnosis.diagnose(self.plan.oracle, self.build, sample, self.plan.is_captured)

        if blame and checked_model is None and self._is_right(keras_runner(model), sample):
            node, explanation = None, self._fault_in_writing(check, sample, blame)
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

    def _layer_errors(self, sample: Sample) -> Callable[[], list[LayerError]]:
        return functools.partial(diagnosis.layer_errors, self.plan.program, self.build, sample)

    def _ports(self) -> list[Port]:
        model, described = self.build.model, self.plan.spec.inputs.values()
        ports = [
            Port("input", tensor.name, tensor.dtype, tuple(given.shape[axis] for axis in axes), axes)
            for tensor, given, axes in zip(model.inputs, described, self.build.input_axes, strict=True)
        ]
        outputs = zip(model.output_names, model.outputs, self.build.output_axes, strict=True)
        return ports + [Port("output", name, tensor.dtype, tuple(tensor.shape), axes) for name, tensor, axes in outputs]


def _takes_pixels(described: Input) -> bool:
    steps = described.preprocess
    divisor = np.mean(steps.get("std", 1)) / np.mean(steps.get("scale", 1))
    return len(described.shape) == 4 and bool(steps) and (described.dtype == "uint8" or bool(divisor > 16))


def _weight_shapes(model: Model) -> list[tuple[int, ...]]:
    return [weight.shape for weight in model.weights]


def _culprit(node: Node) -> Culprit:
    file, _, number = node.where.rpartition(":")
    linecache.checkcache(file)
    line = linecache.getline(file, int(number)) if number.isdigit() else ""
    return Culprit(node.label, node.form.name, node.where, line.strip()[:1000])

"""A finished conversion: the Keras model, its report, and checked saving."""

import functools
import linecache
import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from transplant import export
from transplant.build.builder import Build
from transplant.errors import ParityError, TransplantError
from transplant.files import staging
from transplant.graph import Node
from transplant.nested import as_list
from transplant.outputs import check_outputs, files_of
from transplant.parity import diagnosis, samples
from transplant.parity.check import keras_inputs
from transplant.parity.recording import RecordedCheck, pictures
from transplant.parity.report import Culprit, Port, Report
from transplant.plan import Plan
from transplant.spec.model import Spec, axis_bounds
from transplant.torch_forms import from_numpy

PathLike = str | os.PathLike[str]
_log = logging.getLogger("transplant")


class Result:
    """What `convert` and `convert_checkpoint` return.

    Attributes:
        model: The Functional `keras.Model`.
        report: What was compared with what; `save` adds each file's check to it.
        spec: The architecture, which `to_yaml` writes.
        input_axes: One tuple an input: `keras_input = torch_input.transpose(axes)`.
        output_axes: One tuple an output: `keras_output = torch_output.transpose(axes)`.
    """

    def __init__(self, plan: Plan, build: Build) -> None:
        self._plan, self._build = plan, build
        self.model: Any = build.model
        self.spec: Spec = plan.spec
        self.input_axes, self.output_axes = build.input_axes, build.output_axes
        bounds = [f"'{axis}' must be {it}." for axis, it in axis_bounds(plan.spec.inputs).items() if str(it)]
        self.report = Report(
            plan.oracle.description,
            self._ports(),
            functools.partial(diagnosis.layer_errors, plan.program, build, plan.traced, plan.oracle.samples[0]),
            notes=[*plan.notes, *bounds, *plan.oracle.notes],
            has_choices=any(node.is_discrete for node in plan.program.nodes),
        )

    def save(
        self,
        *paths: PathLike,
        static: bool = False,
        allow_flex: bool = False,
        quantize: str | None = None,
        calibration: Sequence[Any] = (),
    ) -> None:
        """Writes each file, loads it with its own runtime and checks it. All are kept, or none.

        Args:
            paths: The suffix picks the format: .keras, .h5, .tflite, .pb or .py; none, a SavedModel folder.
            static: Fixes every axis at the example's size.
            allow_flex: Lets a .tflite file hold TensorFlow operators.
            quantize: float16, dynamic or int8, for .tflite.
            calibration: For int8: samples of the inputs in PyTorch's axes, each a tensor or a tuple of them.
        """
        if not paths:
            raise TransplantError("Name at least one file to save.")
        finals, oracle = [Path(path) for path in paths], self._plan.oracle
        given = [[it if hasattr(it, "detach") else from_numpy(it) for it in as_list(sample)] for sample in calibration]
        given = [samples.check_shapes("calibration", self.spec.inputs, sample) for sample in given]
        given = [oracle.typed("calibration", sample) for sample in given]
        if static:
            given = [part for sample in given for part in _in_batches(sample, oracle.samples[0].inputs)]
        example = keras_inputs(self._build, oracle.samples[0].inputs)
        options = export.Options(
            allow_flex=allow_flex,
            static_shapes=[x.shape for x in example] if static else None,
            quantize=quantize,  # type: ignore[arg-type]
            calibration=[keras_inputs(self._build, sample) for sample in given],
        )
        check_outputs(finals, self._plan.files, options, self._plan.weight_bytes)
        checks = []
        with staging() as stage:
            for path in finals:
                _log.info("Writing %s", path)
                staged, *_ = map(stage, files_of(path))
                details = export.write(self.model, staged, options)
                checks.append(self._check_file(self._load(staged, path), str(path), quantize is not None, given))
                checks[-1].details[:0] = details
                self._require(checks[-1])
        for check in checks:
            self._record(self.report, check)

    def check_gradients(self) -> None:
        """Compares the gradient of every trainable weight with PyTorch's, and adds the errors to the report.

        Call it before you train `model`.

        Raises:
            ParityError: A gradient differs. The error names the weight.
        """
        self._check_gradients(self.model)

    def _check_gradients(self, model: Any) -> None:
        from transplant.tuning.gradients import compare_gradients

        _log.info("Checking the gradients")
        report = replace(self.report, gradients=compare_gradients(self._plan, self._build, model))
        if failed := [it.weight for it in report.gradients if not it.passed]:
            report.diagnosis = (
                f"Parity failed. The outputs match, but the gradient of '{failed[-1]}' differs, the last such weight "
                "before the outputs. Look at its layer and the ones after it, before you fine-tune."
            )
            raise ParityError(str(report), report)
        self.report.gradients = report.gradients

    def _own_inputs(self) -> list[Any]:
        return [sample.inputs for sample in self._plan.oracle.samples[1:] if not sample.is_drawn]

    def _load(self, path: Path, shown: Path) -> export.Runner:
        _log.info("Checking %s, loaded again", shown)
        return export.load(path, [it.name for it in self.model.inputs], list(self.model.output_names))

    def _check_saved(self, path: Path, gradients: bool = False) -> None:
        runner = self._load(path, path)
        self._check_loaded(runner, str(path))
        if gradients:
            self._check_gradients(runner.model)

    def _check_loaded(self, runner: export.Runner, name: str) -> None:
        check = self._check_file(runner, name)
        self._require(check)
        self._record(self.report, check)

    def _check_file(
        self, runner: export.Runner, name: str, quantized: bool = False, calibration: Sequence[Any] = ()
    ) -> RecordedCheck:
        oracle = self._plan.oracle

        def fits(inputs: Any) -> bool:
            pairs = zip(runner.input_shapes, inputs, self.input_axes, strict=True)
            return all(
                len(shape) == len(axes)
                and all(it in (None, x.shape[axis]) for it, axis in zip(shape, axes, strict=True))
                for shape, x, axes in pairs
            )

        usable = [sample for sample in oracle.samples if fits(sample.inputs)]
        if not usable:
            raise TransplantError(
                f"{name} takes inputs of shape {list(runner.input_shapes)}, and the spec gives "
                f"{[it.shape for it in self.model.inputs]}. Use the --layout and --size that it was converted with."
            )
        check = RecordedCheck(name, runner, oracle, self._build)
        if quantized:
            own = [sample for sample in usable if not sample.is_drawn][1:]
            extra = [it for it in calibration[:4] if fits(it)] if not own else []
            check.quantized(own or [samples.Sample("calibration data", it, oracle.run(it)) for it in extra] or usable)
        else:
            check.exact(usable, runner.model is None, len(usable) == len(oracle.samples))
        if check.failed and runner.model is not None and [it.shape for it in runner.model.weights] == self._shapes():
            check.weights = runner.model.get_weights()
        return check

    def _check_model(self) -> None:
        def run(arrays: list[np.ndarray]) -> list[np.ndarray]:
            return [np.asarray(y.numpy()) for y in as_list(self.model(arrays if len(arrays) > 1 else arrays[0]))]

        _log.info("Checking the Keras model")
        check = RecordedCheck("the Keras model", run, self._plan.oracle, self._build)
        check.exact(self._plan.oracle.samples)
        self._require(check)
        self._record(self.report, check)

    def _require(self, check: RecordedCheck) -> None:
        if not check.failed:
            return
        _log.info("Looking for the first layer that differs")
        plan = self._plan
        if check.weights:  # the layers in memory stand in for those of the file
            self.model.set_weights(check.weights)
        node, explanation = diagnosis.diagnose(plan.oracle, self._build, check.failed)
        report = replace(
            self.report,
            comparisons=[],
            details={},
            measure_layers=functools.partial(
                diagnosis.layer_errors, plan.program, self._build, plan.traced, check.failed
            ),
            culprit=_culprit(node) if node else None,
            gradients=[],
            diagnosis=f"Parity failed. {explanation}",
        )
        self._record(report, check)
        raise ParityError(str(report), report)

    def _record(self, report: Report, check: RecordedCheck) -> None:
        report.comparisons = [it for it in report.comparisons if it.subject != check.subject] + check.comparisons
        report.details[check.subject] = check.details
        if check.shown:
            report.draw_pictures = functools.partial(pictures, self._plan, self._build, check.subject, *check.shown)

    def _shapes(self) -> list[Any]:
        return [weight.shape for weight in self.model.weights]

    def _ports(self) -> list[Port]:
        ports = [
            Port("input", tensor.name, tensor.dtype, tuple(it.shape[axis] for axis in axes), axes)
            for tensor, it, axes in zip(self.model.inputs, self.spec.inputs.values(), self.input_axes, strict=True)
        ]
        outputs = zip(self.model.output_names, self.model.outputs, self.output_axes, strict=True)
        return ports + [Port("output", name, tensor.dtype, tuple(tensor.shape), axes) for name, tensor, axes in outputs]


def _in_batches(sample: list[Any], example: list[Any]) -> list[list[Any]]:
    """A larger batch, cut into batches of the example's size: a static file takes no other."""
    pairs = list(zip(sample, example, strict=True))
    counts = {len(x) / len(like) if x.ndim and len(like) else 1.0 for x, like in pairs}
    if len(counts) > 1 or (count := counts.pop()) <= 1 or count % 1:
        return [sample]
    return [list(part) for part in zip(*(x.split(len(like)) for x, like in pairs), strict=True)]


def _culprit(node: Node) -> Culprit:
    file, _, number = node.where.rpartition(":")
    linecache.checkcache(file)
    line = linecache.getline(file, int(number)) if number.isdigit() else ""
    return Culprit(node.label, node.form.name, node.where, line.strip()[:1000])

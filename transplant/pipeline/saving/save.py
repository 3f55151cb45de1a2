"""Writes files, and keeps them only if each passes its check. It needs no PyTorch."""

import functools
import itertools
import logging
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from transplant import export
from transplant._support.files import staging
from transplant._support.types import Model
from transplant.errors import ParityError, TransplantError, UnsupportedError
from transplant.export.fed_draws import fed_draws
from transplant.export.generating.served import close_served
from transplant.export.options import CALIBRATED, DEVICES, SERVING, Signature, Target, Wishes
from transplant.parity.chaining import Method, links
from transplant.parity.check import Check
from transplant.pipeline.saving.calibration import without_outliers
from transplant.pipeline.saving.destinations import check_outputs, files_of
from transplant.pipeline.validation.devices import OnTarget
from transplant.pipeline.validation.validator import Checker, Inputs, Lossy

_log = logging.getLogger("transplant")


class Part(NamedTuple):
    """What one signature is written from."""

    checker: Checker
    calibration: list[Inputs]


class Saving:
    """Refuses at once what the formats cannot honour. `read` are files that no output may replace."""

    def __init__(
        self,
        parts: Mapping[str, Part],
        paths: Sequence[Path],
        wishes: Wishes,
        read: Sequence[Path],
        weight_bytes: int,
        metadata: Mapping[str, bytes] | None = None,
    ) -> None:
        if not paths:
            raise TransplantError("Name at least one file to save.")
        for path in paths if SERVING not in parts else ():
            export.check_signatures(path)
        if wishes.stateful and not any(checker.judge.state_count for checker, _ in parts.values()):
            raise TransplantError("--stateful keeps a model's state inside the file, and this model has none. Drop it.")
        self.parts, self.paths, self.options = dict[str, Part](), paths, dict[str, export.Options]()
        self.notes: dict[str, list[str]] = {}
        self.methods = {key: Method(checker.judge, checker.own_names) for key, (checker, _) in parts.items()}
        if wishes.is_static and SERVING not in parts:
            _check_that_calls_can_be_chained(self.methods)
        if wishes.target == Target.MICRO and len(parts) > 1:
            raise UnsupportedError("TFLite Micro runs only a file's first signature. Save each method on its own.")
        for key, (checker, calibration) in parts.items():
            judge, example = checker.judge, checker.judge.samples[0].inputs
            if wishes.is_static or wishes.stateful:
                _check_that_state_keeps_its_shape(checker)
            if wishes.is_static:
                calibration = [part for sample in calibration for part in _in_batches(sample, example)]
            calibration, self.notes[key] = without_outliers(calibration)
            shapes, arrays = [x.shape for x in judge.arrays(example)], list(map(judge.arrays, calibration))
            options = replace(
                wishes.options(shapes, arrays, checker.own_names, judge.start),
                metadata=metadata or {},
                pixels=checker.pixels,
                has_trained_scales=_has_fake_quantization(judge.model),
            )
            check_outputs(paths, read, options, weight_bytes, wishes.force)
            if options.target in DEVICES or options.max_error or (options.quantize in CALIBRATED and not calibration):
                tried = checker.measured_samples(
                    calibration, options.static_shapes or [x.shape for x in judge.model.inputs]
                )
                options = replace(options, trials=[judge.arrays(sample.inputs) for sample in tried])
            self.parts[key], self.options[key] = Part(checker, calibration), options

    def run(self, before_keeping: Callable[[], None] = lambda: None) -> None:
        checks = []
        with staging() as staged_for:
            for path in self.paths:
                _log.info("Writing %s", path)
                staged, *_ = map(staged_for, files_of(path))
                if not any(checker.judge.draws for checker, _ in self.parts.values()):
                    checks.append(self._exact_before_quick(path, staged))
                    continue
                # A file that draws can only be run. It is compared through a twin, which is fed the original's draws.
                with tempfile.TemporaryDirectory(dir=staged.parent) as folder, fed_draws():
                    checks.append(self._written_and_checked(path, Path(folder, staged.name), is_fed=True))
                for check, real in zip(checks[-1], self._written_and_checked(path, staged), strict=True):
                    check.details[:] = real.details
            before_keeping()
            close_served()
        for own in checks:
            for (checker, _), check in zip(self.parts.values(), own, strict=True):
                checker.record(check)

    def _exact_before_quick(self, path: Path, staged: Path) -> list[Check]:
        """Fast convolutions round more than direct ones, and a model may amplify that beyond the tolerance."""
        try:
            return self._written_and_checked(path, staged)
        except ParityError:
            if not all(options.target == Target.CPU and not options.quantize for options in self.options.values()):
                raise
        checks = self._written_and_checked(path, staged, is_direct=True)
        for check in checks:
            check.details.append("--target cpu is not applied: with fast convolutions, this model fails its check.")
        return checks

    def _written_and_checked(
        self, path: Path, staged: Path, is_fed: bool = False, is_direct: bool = False
    ) -> list[Check]:
        models = {
            key: (self.parts[key].checker.judge.model, replace(options, target=None) if is_direct else options)
            for key, options in self.options.items()
        }
        checks = []
        for key, details in export.write_signatures(models, staged).items():
            checker, (model, options) = self.parts[key].checker, models[key]
            name = str(path) if key == SERVING else f"{path} ({key})"
            signature = Signature(key, model, options, export.format_of(path).names(model, options.names))
            calibration = self.parts[key].calibration
            lossy = Lossy(options.limits, calibration, self.methods, key) if options.limits else None
            with checker.loaded(staged, path, signature) as runner:
                if not options.state:
                    blame = functools.partial(export.blame, model, path, options)
                    check = checker.passed(runner, name, details, lossy, blame, is_fed, options.int32)
                elif is_fed or not checker.judge.draws:
                    check = checker.passed_with_state_inside(runner, name, details, lossy, options.int32)
                else:
                    check = Check(name, runner, checker.judge)
                    check.details += details
            check.details += self.notes[key]
            if options.target in DEVICES:
                OnTarget(checker, signature, check, calibration, self.methods, is_fed).run(staged)
            checks.append(check)
        return checks


def _has_fake_quantization(model: Model) -> bool:
    from transplant._support.keras_private import inner_layers

    return any("fake_quantize(" in getattr(layer, "expression", "") for layer in inner_layers(model))


def _check_that_state_keeps_its_shape(checker: Checker) -> None:
    for place in range(-checker.judge.state_count, 0):
        if len({tuple(sample.inputs[place].shape) for sample in checker.judge.stream}) > 1:
            raise UnsupportedError(
                f"The state '{checker.own_names.inputs[place]}' changes its shape from call to call, so it can only be "
                "a dynamic input and output. Drop --stateful and --static."
            )


def _check_that_calls_can_be_chained(methods: Mapping[str, Method]) -> None:
    """In a static file, an output `NAME_next` must have the very shape of the input `NAME` that takes it."""
    for (earlier, giver), (later, taker) in itertools.product(methods.items(), repeat=2):
        for index, place in links(methods, earlier, later).items():
            output, name = giver.names.outputs[index], taker.names.inputs[place]
            given, taken = giver.judge.samples[0].expected[index].shape, taker.judge.samples[0].inputs[place].shape
            if output != name and tuple(given) != tuple(taken):
                raise UnsupportedError(
                    f"With every size fixed, the signatures could not be chained: '{earlier}' would give '{output}' as "
                    f"{list(given)}, and '{later}' take '{name}' as {list(taken)}. A cache that grows needs dynamic "
                    "sizes, so drop --static and --target."
                )


def _in_batches(sample: Inputs, example: Inputs) -> list[Inputs]:
    """A larger batch, cut into batches of the example's size: a static file takes no other."""
    pairs = list(zip(sample, example, strict=True))
    counts = {len(x) / len(like) if x.ndim and len(like) else 1.0 for x, like in pairs}
    if len(counts) > 1 or (count := counts.pop()) <= 1 or count % 1:
        return [sample]
    return [[x[part * len(like) : (part + 1) * len(like)] for x, like in pairs] for part in range(int(count))]

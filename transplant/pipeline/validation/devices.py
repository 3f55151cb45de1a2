"""Runs a file that was written for a device on that device's own runtime, and fails the save if it is wrong there."""

import contextlib
import functools
import importlib.util
import logging
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from transplant.errors import ParityError, TransplantError, UnsupportedError
from transplant.export import Runner
from transplant.export.formats import c_array
from transplant.export.isolation import isolated
from transplant.export.options import CALIBRATED, RESET, GpuPrecision, Signature, Target
from transplant.export.runner import in_four_axes
from transplant.parity.chaining import Method
from transplant.parity.check import Check
from transplant.parity.noise import Arrays
from transplant.pipeline.validation.validator import Checker, Inputs, Lossy

_log = logging.getLogger("transplant")
_FAULT_OF_MICRO = "LiteRT runs the file well, and Micro's kernels do not. Please report it."
_COMPLAINTS = {
    GpuPrecision.FLOAT32: "is wrong, although the file is right on the CPU, so it is not kept. The accelerator or its "
    "driver computes some operator differently. Save it without --target gpu, and please report it.",
    GpuPrecision.FLOAT16: "loses too much, so it is not kept. That is the accelerator's default precision. If your app "
    "will ask it for float32, pass --gpu-precision float32.",
}


@dataclass
class OnTarget:
    """One signature's runs on its device. They add their findings to `check`, which is the file's check on the CPU.

    `is_fed` is for a file that was written with fixed numbers in place of its random ones.
    """

    checker: Checker
    signature: Signature
    check: Check
    calibration: Sequence[Inputs]
    methods: Mapping[str, Method]
    is_fed: bool

    def run(self, staged: Path) -> None:
        with tempfile.TemporaryDirectory(dir=staged.parent) as folder:
            flatbuffer = staged.absolute()
            if staged.suffix == ".cc":
                (flatbuffer := Path(folder, "model.tflite").absolute()).write_bytes(c_array.content_of(staged))
            if self.signature.options.target == Target.MICRO:
                self._on_micro(flatbuffer.read_bytes())
            else:
                self._on_gpu(flatbuffer)

    def _on_micro(self, content: bytes) -> None:
        if not importlib.util.find_spec("tflite_micro"):
            self.check.details.append(
                "TFLite Micro: not run. For its check and the arena's size: pip install tflite-micro"
            )
            self.check.missed_target = "was checked on the CPU only: tflite-micro is not installed"
            return
        from transplant.export.lite.runtime import micro

        _log.info("Running it in TFLite Micro")
        limits, count = self.signature.options.limits, len(self.signature.outer_names.outputs)
        try:
            arena = _least_arena(content)
            isolated(micro.open_file, content, arena)
        except RuntimeError as problem:
            raise UnsupportedError(f"TFLite Micro cannot run {self.check.subject}: {problem}") from problem
        runner = Runner(
            lambda arrays: isolated(micro.run, arrays, count),
            list(self._shapes()),
            close=lambda: isolated(micro.close_file),
            reset=lambda: isolated(micro.open_file, content, arena),
        )
        try:
            error = self._worst_error(
                runner, "in TFLite Micro", limits and Lossy(limits, self.calibration, self.methods, self.signature.key)
            )
        except ParityError as failure:
            assert failure.report
            report = replace(failure.report, diagnosis=f"Parity failed. {_FAULT_OF_MICRO}")
            raise ParityError(str(report), report) from failure
        found = "it runs" if error is None else f"error {error:.1e}"
        self.check.details.append(f"TFLite Micro: {found}; its arena takes {arena} bytes on this 64-bit machine")

    def _on_gpu(self, path: Path) -> None:
        _log.info("Running it on the GPU accelerator")
        options, errors = self.signature.options, dict[GpuPrecision, float | None]()
        for precision in dict.fromkeys([GpuPrecision.FLOAT32, options.gpu_precision or GpuPrecision.FLOAT16]):
            if (runner := self._gpu_runner(path, precision)) is None:
                self.check.details.append("GPU accelerator: not run, as no driver was found")
                self.check.missed_target = "was checked on the CPU only: no Vulkan driver was found"
                return
            if precision == GpuPrecision.FLOAT16 and self._ignores_float16(runner):
                runner.close()
                self.check.missed_target = "was not checked in float16, which this Vulkan driver lacks"
                break
            limits = options.limits_on_gpu(precision, self.checker.judge.tolerance)
            lossy = Lossy(
                limits, self.calibration, self.methods, self.signature.key, _COMPLAINTS[precision], is_slow=True
            )
            errors[precision] = self._worst_error(runner, f"on the GPU accelerator in {precision}", lossy)
        single, half = errors[GpuPrecision.FLOAT32], errors.get(GpuPrecision.FLOAT16)
        line = "GPU accelerator: all taken"
        if single is not None and half is not None:
            line += f"; rms error {single:.1e} in float32, and {half:.1e} in its default float16"
        elif single is not None:
            line += f"; rms error {single:.1e} in float32"
        if options.gpu_precision == GpuPrecision.FLOAT32:
            line += ", which the app must ask for"
        self.check.details.append(line)

    def _ignores_float16(self, runner: Runner) -> bool:
        """A driver without float16 computes in float32 instead, so its results have more bits than float16 holds."""
        if self.signature.options.quantize in CALIBRATED:
            return False  # its outputs are scaled integers
        try:
            outputs = [y for y in self._run_example(runner) if y.dtype.kind == "f"]
        except TransplantError:
            return False  # the check will report it
        with np.errstate(over="ignore"):
            return bool(outputs) and not any(np.array_equal(y, y.astype("float16"), True) for y in outputs)

    def _run_example(self, runner: Runner) -> Arrays:
        judge = self.checker.judge
        return runner(judge.arrays(judge.samples[0].inputs)[: len(runner.input_shapes)])

    def _gpu_runner(self, path: Path, precision: GpuPrecision) -> Runner | None:
        """Returns None where there is no driver."""
        from transplant.export.lite.runtime import gpu

        subject, (inputs, outputs) = self.check.subject, self.signature.outer_names
        try:
            opened = isolated(gpu.open_file, path, precision == GpuPrecision.FLOAT16)
        except RuntimeError as problem:
            raise UnsupportedError(f"The GPU accelerator cannot load {subject} in {precision}: {problem}") from problem
        if not opened.has_driver and not self.signature.options.state:  # it is known to reject variables
            return None
        if opened.rejections or not opened.has_driver:
            advice = "Save it without --target gpu, or end the model before these operators with --outputs."
            if self.signature.options.state:
                advice = "It keeps no state inside a file: drop --stateful, and feed the state back in your app."
            reasons = [f"  {reason}" for reason in opened.rejections]
            raise UnsupportedError("\n".join([f"The GPU accelerator rejects {subject}:", *reasons, advice]))

        def run(arrays: Arrays) -> Arrays:
            results = isolated(gpu.run, self.signature.key, dict(zip(inputs, arrays, strict=True)))
            return [results[name] for name in outputs]

        shapes = [tuple[int | None, ...](in_four_axes(shape)) for shape in self._shapes()]
        reset = functools.partial(isolated, gpu.run, RESET, {})
        return Runner(run, shapes, close=lambda: isolated(gpu.close_file), reset=reset)

    def _shapes(self) -> list[tuple[int, ...]]:
        """Those of the inputs, without the state that the file keeps inside."""
        return list(self.signature.options.static_shapes or ())[: len(self.signature.outer_names.inputs)]

    def _worst_error(self, runner: Runner, place: str, lossy: Lossy | None) -> float | None:
        """Checks the file with that runner, and closes it. A file that draws its own random numbers is only run."""
        checker, subject = self.checker, f"{self.check.subject} {place}"
        with contextlib.closing(runner):
            if checker.judge.draws and not self.is_fed:
                try:
                    self._run_example(runner)
                except TransplantError as problem:
                    raise UnsupportedError(f"{subject}: {problem}") from problem
                return None
            if self.signature.options.state:
                check = checker.passed_with_state_inside(runner, subject, (), lossy, may_be_int32=True)
            else:
                check = checker.passed(
                    runner, subject, self.check.details, lossy, is_fed=self.is_fed, may_be_int32=True
                )
        return max((row.error for row in check.comparisons), default=0.0)


def _least_arena(content: bytes) -> int:
    from transplant.export.lite.runtime import micro

    arena = isolated(micro.arena_in_use, content)
    while True:
        arena += max(arena // 128, 64) * 16
        with contextlib.suppress(RuntimeError):
            isolated(micro.arena_in_use, content, arena)
            return arena

"""A finished conversion: the Keras model, its report, and checked saving."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from transplant._support.stages import entry_point
from transplant._support.trees import as_list
from transplant._support.types import PathLike
from transplant.errors import TransplantError
from transplant.export.options import DEVICES, SERVING, Wishes
from transplant.parity.stream import starting_state, streamed
from transplant.pipeline.saving.calibration import read_samples
from transplant.pipeline.saving.save import Part, Saving
from transplant.pipeline.validation.torch_validator import Verifier
from transplant.reference import samples
from transplant.reference.torch_forms import from_numpy
from transplant.report.report import Report, merged
from transplant.spec.model import Spec


class Result:
    """What `convert` and `convert_checkpoint` return.

    Attributes:
        model: The Functional `keras.Model`.
        report: What was compared with what; `save` adds each file's check to it.
        spec: The architecture, which `to_yaml` writes.
        input_axes: One tuple an input: `keras_input = torch_input.transpose(axes)`.
        output_axes: One tuple an output: `keras_output = torch_output.transpose(axes)`.
        state: The starting value of each state, in the model's axes. They are its last inputs, in this order.
    """

    def __init__(self, verifier: Verifier, before_keeping: Callable[[], None] = lambda: None) -> None:
        self._verifier, self._before_keeping = verifier, before_keeping
        self.model: Any = verifier.build.model
        self.report: Report = verifier.report
        self.spec: Spec = verifier.plan.spec
        self.input_axes, self.output_axes = verifier.build.input_axes, verifier.build.output_axes
        self.state = dict(zip(self.spec.state, verifier.judge.start, strict=True))

    @entry_point("saving the model")
    def save(
        self,
        *paths: PathLike,
        static: bool = False,
        allow_flex: bool = False,
        quantize: str | None = None,
        calibration: Sequence[object] | PathLike = (),
        max_error: float | None = None,
        force: bool = False,
        int32: bool = False,
        stateful: bool = False,
        target: str | None = None,
        io_dtype: str | None = None,
        keep_float: Sequence[str] = (),
        min_runtime: str | None = None,
        labels: Sequence[str] | PathLike | None = None,
        gpu_precision: str | None = None,
    ) -> None:
        """Writes each file, loads it with its own runtime and checks it. All are kept, or none.

        Args:
            paths: The suffix picks the format: .keras, .h5, .tflite, .cc, .pb or .py; none, a SavedModel folder.
            static: Fixes every axis at the example's size.
            allow_flex: Lets a .tflite file hold TensorFlow operators.
            quantize: float16, dynamic, int4, int8 or int16x8, for .tflite.
            calibration: For int8 and int16x8: samples of the inputs in PyTorch's axes, each a tensor or a tuple of
                them; or an .npz file with a stack of them, or a folder of pictures.
            max_error: For a quantized file: the most rms error, over the rms of PyTorch's output, in any part of an
                output; `inf` keeps any file. It is also a budget: the layers that lose most keep more bits, until the
                file meets it. Without it, default limits judge how outputs follow the inputs, and their top classes.
            force: Replaces a .py, .cc or .h file, or the .weights.h5 file beside a .py file, that is not transplant's
                unchanged output.
            int32: Makes a deployment file's int64 inputs and outputs int32.
            stateful: Keeps the state inside a .tflite file or a SavedModel, which then has the signature `reset`.
            target: "cpu": a larger file that does less arithmetic. "gpu" or "micro": a static .tflite file of what that
                runtime takes, which is then run there.
            io_dtype: "int8" or "uint8", in place of an int8 file's float inputs and outputs.
            keep_float: Layers, or paths of modules, that are not quantized.
            min_runtime: The oldest TensorFlow Lite that must open the file, such as "2.14".
            labels: The classes' names, or a text file of them, for the file's standard metadata.
            gpu_precision: "float32" if the app will ask the GPU for that, so that float16 need not be good enough.
        """
        wishes = Wishes(
            static,
            allow_flex,
            quantize,
            max_error,
            force,
            int32,
            stateful,
            target,
            io_dtype,
            keep_float,
            min_runtime,
            labels,
            gpu_precision,
        )
        plan = self._verifier.plan
        saving = Saving(
            {SERVING: self._part(calibration)}, list(map(Path, paths)), wishes, plan.files, plan.weight_bytes
        )
        self._check_before(wishes)
        saving.run(self._before_keeping)

    def _part(self, calibration: Sequence[object] | PathLike) -> Part:
        """Samples without the state are taken for a stream of calls."""
        plan = self._verifier.plan
        if isinstance(calibration, str | os.PathLike):
            own = {name: tuple(one.example) for name, one in plan.spec.inputs.items() if name not in plan.spec.state}
            calibration = read_samples(Path(calibration), own, self._verifier.pixels)
        given = [
            [x.detach().cpu() if hasattr(x, "detach") else from_numpy(x) for x in as_list(sample)]
            for sample in calibration
        ]
        start = starting_state(plan.spec, plan.weights)
        is_a_stream = bool(start) and all(len(sample) + len(start) == len(plan.spec.inputs) for sample in given)
        given = [
            samples.check_shapes("calibration", plan.spec.inputs, sample + start * is_a_stream) for sample in given
        ]
        given = [plan.oracle.typed("calibration", sample) for sample in given]
        if is_a_stream:
            given = [
                one.inputs for one in streamed(plan.oracle, start, [sample[: -len(start)] for sample in given], "")
            ]
        return Part(self._verifier, given)

    def _check_before(self, wishes: Wishes) -> None:
        """Where a file's check could hide a small error of ours, or could not find its layer."""
        if (wishes.quantize or wishes.stateful or wishes.target in DEVICES) and not self.report.comparisons:
            self._verifier.check_model()

    @entry_point("comparing the gradients")
    def check_gradients(self) -> None:
        """Compares the gradient of every trainable weight with PyTorch's, and adds the errors to the report.

        Call it before you train `model`.

        Raises:
            ParityError: A gradient differs. The error names the weight.
        """
        self._verifier.check_gradients(self.model)


class Bundle(Mapping[str, Result]):
    """What `convert_methods` returns: a result for each method. Their models share their variables."""

    def __init__(
        self,
        verifiers: Mapping[str, Verifier],
        metadata: Mapping[str, bytes] | None = None,
        before_keeping: Callable[[], None] = lambda: None,
    ) -> None:
        self._before_keeping = before_keeping
        self._results, self._metadata = {key: Result(verifier) for key, verifier in verifiers.items()}, metadata

    def __getitem__(self, method: str) -> Result:
        return self._results[method]

    def __iter__(self) -> Iterator[str]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)

    @property
    def report(self) -> Report:
        """The methods' reports as one."""
        return merged({key: result.report for key, result in self.items()})

    @entry_point("saving the model")
    def save(self, *paths: PathLike, calibration: Mapping[str, Sequence[object]] | None = None, **options: Any) -> None:
        """Writes .tflite files and SavedModels with a signature for each method, and the weights stored once.

        The options are those of `Result.save`. `calibration` holds the samples of each method, under its name.
        """
        if unknown := options.keys() - {field.name for field in fields(Wishes)}:
            raise TransplantError(f"save has no option '{min(unknown)}'.")
        wishes, given = Wishes(**options), calibration or {}
        if not isinstance(given, Mapping) or not given.keys() <= self.keys():
            raise TransplantError(f"'calibration' is a dict with a list of samples for each of: {', '.join(self)}.")
        plans = [result._verifier.plan for result in self.values()]
        parts = {key: result._part(given.get(key, ())) for key, result in self.items()}
        files, size = [file for plan in plans for file in plan.files], max(plan.weight_bytes for plan in plans)
        saving = Saving(parts, list(map(Path, paths)), wishes, files, size, self._metadata)
        for result in self.values():
            result._check_before(wishes)
        saving.run(self._before_keeping)

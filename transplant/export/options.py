"""What a user can ask of a file, beyond its format."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from transplant._support.files import text_of
from transplant._support.trees import as_list
from transplant._support.types import Model
from transplant.errors import TransplantError

SERVING, RESET = "serving_default", "reset"  # signatures


class Quantization(StrEnum):
    FLOAT16 = "float16"
    DYNAMIC = "dynamic"
    INT8 = "int8"
    INT16X8 = "int16x8"
    INT4 = "int4"


class Target(StrEnum):
    CPU = "cpu"
    GPU = "gpu"
    MICRO = "micro"


class GpuPrecision(StrEnum):
    FLOAT16 = "float16"  # the accelerator's default
    FLOAT32 = "float32"


DEVICES = (Target.GPU, Target.MICRO)  # whose runtimes take only static shapes, few operators and no int64
CALIBRATED = (Quantization.INT8, Quantization.INT16X8)  # they round the activations too

# For each mode, the rms error that only a ruined file exceeds.
_DEFAULT_LIMITS = dict.fromkeys(Quantization, 0.3) | {Quantization.FLOAT16: 0.05, Quantization.INT4: 0.6}
_GPU_FLOAT32_LIMIT = 0.01  # beyond it, the accelerator or its driver computes something else


class Limits(NamedTuple):
    """What a file that is not exact may lose."""

    rms: float  # the error over the rms of the original's output
    judges_use: bool = True  # by the variation between inputs and by top classes, and state only by its effect


class Pixels(NamedTuple):
    """An input that is a picture takes `(pixel - mean) / std`, of pixels from 0 to 255."""

    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)


class Names(NamedTuple):
    inputs: list[str]
    outputs: list[str]


@dataclass(frozen=True)
class Options:
    """
    Args:
        allow_flex: Let a .tflite file hold TensorFlow operators that have no builtin form.
        static_shapes: One shape an input, in Keras layout, at which every axis is fixed.
        quantize: How a .tflite file stores its weights and, for "int8" and "int16x8", its activations.
        calibration: Samples on which those two measure ranges. Each is a list of the model's inputs, in Keras layout.
        max_error: What a quantized file may lose, in place of its mode's default.
        names: For the inputs and outputs, where the format can hold them. Otherwise they have the Keras model's.
        int32: Inputs and outputs that are int64 in the Keras model are int32 in the file.
        state: The starting values of the last inputs, which the file then keeps inside and feeds from the last outputs.
        metadata: What the file stores beside the model, by name.
        target, io_dtype, keep_float, min_runtime, gpu_precision: As in `Result.save`.
        labels: The names of the classes.
        pixels: By the place of each input that is known to be a picture.
        trials: Inputs like the calibration's, on which a file's error and its largest numbers are measured.
        has_trained_scales: The model holds fake quantization, so "int8" needs no samples.
    """

    allow_flex: bool = False
    static_shapes: Sequence[tuple[int, ...]] | None = None
    quantize: Quantization | None = None
    calibration: Sequence[Sequence[np.ndarray]] = ()
    max_error: float | None = None
    names: Names | None = None
    int32: bool = False
    state: Sequence[np.ndarray] | None = None
    metadata: Mapping[str, bytes] = field(default_factory=dict)
    target: Target | None = None
    io_dtype: str | None = None
    keep_float: Sequence[str] = ()
    min_runtime: str | None = None
    labels: Sequence[str] | None = None
    pixels: Mapping[int, Pixels] = field(default_factory=dict)
    trials: Sequence[Sequence[np.ndarray]] = ()
    has_trained_scales: bool = False
    gpu_precision: GpuPrecision | None = None

    @property
    def unrolls(self) -> bool:
        """Whether loops of a fixed length are written out: a device cannot run them, and their insides stay float."""
        return self.target in DEVICES or (self.quantize in CALIBRATED and self.static_shapes is not None)

    @property
    def limits(self) -> Limits | None:
        """None for a file that must be exact."""
        if self.max_error is not None:
            return Limits(self.max_error, judges_use=False)
        return Limits(_DEFAULT_LIMITS[self.quantize]) if self.quantize else None

    def limits_on_gpu(self, precision: GpuPrecision, tolerance: float) -> Limits:
        if precision == GpuPrecision.FLOAT32 or self.max_error is not None:
            return self.limits or Limits(max(_GPU_FLOAT32_LIMIT, tolerance))
        return Limits(_DEFAULT_LIMITS[Quantization.INT8])


class Signature(NamedTuple):
    """One entry point of a file. Its `names` are those of all the model's inputs and outputs, the state's included."""

    key: str
    model: Model
    options: Options
    names: Names

    @property
    def outer_names(self) -> Names:
        """Without the state that the file keeps inside."""
        return Names(*(side[: len(side) - len(self.options.state or ())] for side in self.names))


@dataclass(frozen=True)
class Wishes:
    """The keywords of `Result.save`, which explains them. Each has a flag of its name."""

    static: bool = False
    allow_flex: bool = False
    quantize: str | None = None
    max_error: float | None = None
    force: bool = False
    int32: bool = False
    stateful: bool = False
    target: str | None = None
    io_dtype: str | None = None
    keep_float: Sequence[str] = ()
    min_runtime: str | None = None
    labels: Sequence[str] | str | os.PathLike[str] | None = None
    gpu_precision: str | None = None

    @property
    def is_static(self) -> bool:
        return self.static or self.target in DEVICES

    def options(
        self,
        shapes: Sequence[tuple[int, ...]],
        calibration: Sequence[Sequence[np.ndarray]],
        names: Names | None = None,
        start: Sequence[np.ndarray] = (),
    ) -> Options:
        """`shapes` are the example's."""
        quantize = cast(Quantization | None, self.quantize)  # `check_request` refuses any other text
        fixed = shapes if self.is_static else None
        return Options(
            self.allow_flex,
            fixed,
            quantize,
            calibration,
            self.max_error,
            names,
            self.int32 or self.target in DEVICES,
            start if self.stateful else None,
            target=cast(Target | None, self.target),
            io_dtype=self.io_dtype,
            keep_float=as_list(self.keep_float),
            min_runtime=self.min_runtime,
            gpu_precision=cast(GpuPrecision | None, self.gpu_precision),
            labels=None if self.labels is None else _labels(self.labels),
        )


def _labels(given: Sequence[str] | str | os.PathLike[str]) -> list[str]:
    if isinstance(given, str | os.PathLike):
        try:
            given = text_of(Path(given).read_bytes()).rstrip().splitlines()
        except (OSError, UnicodeError) as problem:
            raise TransplantError(f"Cannot read the labels in {given}, as UTF-8 text: {problem}") from problem
    if not all(isinstance(label, str) and label.splitlines()[1:] == [] and "\0" not in label for label in given):
        raise TransplantError("The labels are one line of UTF-8 text for each class.")
    return [label.strip() for label in given]

"""The data that validation produces, and that `report/` renders.

The fields of `Port`, `BackendSupport`, `OutputComparison`, `LayerError` and `GradientError` are keys of the JSON
report, so they must keep their names.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto
from typing import NamedTuple

import numpy as np

from transplant._support.notes import Note
from transplant.reference.sample import Sample


class RunFailure(NamedTuple):
    """Takes the place of a model's outputs when running it raised an exception."""

    reason: str


@dataclass(frozen=True)
class NpuPlacement:
    """What Arm's Vela compiler makes of a file. The fields are keys of the JSON report.

    Attributes:
        accelerator: The NPU that the file was compiled for, such as "ethos-u55-128".
        operators: How many operators the file has.
        operators_on_npu: How many of those the NPU runs.
        share_on_npu: The quotient of the two.
        cpu_layers: The operators that stay on the CPU, by the name of their layer.
        sram_bytes: Vela's estimate of the working memory.
        flash_bytes: Vela's estimate of the read-only memory, which holds the compressed weights.
        min_sram_bytes: The same estimate as `sram_bytes` with Vela's `--optimise Size`, which is slower on the NPU.
    """

    accelerator: str
    operators: int
    operators_on_npu: int
    share_on_npu: float
    cpu_layers: Mapping[str, list[str]]
    sram_bytes: int
    flash_bytes: int
    min_sram_bytes: int | None = None


@dataclass(frozen=True)
class Port:
    """An input or an output of the Keras model, or of a file.

    Attributes:
        role: "input" or "output".
        shape: The shape in Keras' axes. A dynamic axis has a name, a formula such as "height - 2", or None.
        axes: `keras_tensor = torch_tensor.transpose(axes)`. It is empty where the original is a Keras model.
    """

    role: str
    name: str
    dtype: str
    shape: tuple[int | str | None, ...]
    axes: tuple[int, ...]


class Backend(StrEnum):
    """A backend of Keras. The values are Keras' own names, and appear in the JSON report."""

    TENSORFLOW = "tensorflow"
    JAX = "jax"

    @property
    def label(self) -> str:
        return "JAX" if self is Backend.JAX else "TensorFlow"


class BackendStatus(StrEnum):
    """How much is known about a Keras model on one backend. The values appear in the JSON report."""

    CHECKED = "checked"  # It ran there, and its outputs matched.
    EXPECTED = "expected"  # It has not run there, but all its layers are known to.
    UNKNOWN = "unknown"  # It has layers that are neither Keras' nor ours.


@dataclass(frozen=True)
class BackendSupport:
    """Whether a Keras model runs on one backend.

    Attributes:
        limits: A clause for each layer that is not known to run there, or that keeps the model from being compiled.
    """

    backend: Backend
    status: BackendStatus
    limits: tuple[str, ...] = ()


@dataclass(frozen=True)
class SubjectInterface:
    """What a caller of one validated model or file sees.

    Attributes:
        ports: The inputs and outputs, with the names, dtypes and sizes that they have there.
        is_keras: It is a Keras model, which can be trained.
        size_bytes: The size of the file, with the files beside it. It is None for a model in memory.
        output_names: Its own name for each output, by the name that the comparisons use.
        original_names: The original's name for each input and output that has another here, by its name here.
        npu: What Vela has found, for a file with `target="ethos-u"`.
        backends: Where a Keras model in memory, or in a .keras or .h5 file, runs.
    """

    ports: list[Port]
    is_keras: bool = False
    size_bytes: int | None = None
    output_names: Mapping[str, str] = field(default_factory=dict)
    original_names: Mapping[str, str] = field(default_factory=dict)
    npu: NpuPlacement | None = None
    backends: tuple[BackendSupport, ...] = ()


class Outcome(Enum):
    """What one `OutputComparison` shows."""

    MATCHES = auto()
    DIFFERS = auto()
    LOSSY = auto()  # The file is not meant to be exact. The comparison's `passed` says whether it is within its limit.
    DROWNED = auto()  # The original's own rounding noise is too large there to show anything.


@dataclass(frozen=True)
class OutputComparison:
    """One output of one model or file, compared with the reference on one sample.

    Attributes:
        subject: What was validated: a file's path, or "the Keras model".
        sample: A description of the inputs.
        error: The largest relative error, or for a lossy file the relative rms error.
        tolerance: The largest error that passes. It is None for a lossy file, which is never called exact.
        near_ties: How many choices at near-ties the reference took over from Keras.
        problem: Why the output fails whatever its error, such as a wrong shape. It is empty otherwise.
        agreement: For a lossy file, the share of positions that have the original's top class.
        limit: For a lossy file, the largest error that passes.
        variation_error: For a lossy file, its rms error over the output's variation between inputs.
        is_drowned: The original's own rounding noise is about as large as the output, so the row proves nothing.
        kl_divergence: For a language model's lossy file, the mean KL divergence of its next-token distribution from
            the original's, in nats. `agreement` is then the share of equal next tokens.
        kl_limit: The largest divergence that passes. It is None if `max_error` replaces the default limits.
    """

    subject: str
    sample: str
    output: str
    error: float
    tolerance: float | None
    near_ties: int = 0
    problem: str = ""
    agreement: float | None = None
    limit: float | None = None
    variation_error: float | None = None
    is_drowned: bool = False
    kl_divergence: float | None = None
    kl_limit: float | None = None

    @property
    def is_lossy(self) -> bool:
        return self.tolerance is None

    @property
    def passed(self) -> bool:
        return not self.problem and self.error <= (self.tolerance or self.limit or 0)

    @property
    def outcome(self) -> Outcome:
        if self.is_drowned:
            return Outcome.DROWNED
        if self.is_lossy:
            return Outcome.LOSSY
        return Outcome.MATCHES if self.passed else Outcome.DIFFERS

    def describe_usefulness(self) -> str:
        """Returns the further measures of a lossy file, each after a comma, or "" if there are none."""
        if self.kl_divergence is not None:
            return f", {self._describe_next_tokens()}"
        text = ""
        if self.variation_error is not None:
            text += f", {self.variation_error:.2g} of the variation between inputs"
        if self.agreement is not None:
            text += f", top-1 agreement {self.agreement:.1%}"
        return text

    def _describe_next_tokens(self) -> str:
        assert self.kl_divergence is not None
        text = f"next-token agreement {self.agreement:.1%}, KL divergence {self.kl_divergence:.2g}"
        if self.kl_limit is None:
            return text
        return f"{text} {'<=' if self.kl_divergence <= self.kl_limit else '>'} {self.kl_limit:.2g}"

    def describe_result(self) -> str:
        """Returns the measured figures and their limits, as in "error 3.1e-07 <= 1.0e-04", or else the problem."""
        relation = "<=" if self.passed else ">"
        if self.is_drowned:
            result = "not compared, because the original's own rounding noise is too large there"
        elif self.kl_divergence is not None:
            result = self._describe_next_tokens() + (f": {self.problem}" if self.problem else "")
        elif self.problem:
            result = self.problem
        elif self.is_lossy:
            result = f"rms error {self.error:.2g} {relation} {self.limit:.2g}{self.describe_usefulness()}"
        else:
            digits = 3 if f"{self.error:.1e}" == f"{self.tolerance:.1e}" else 1  # The two must not look equal.
            result = f"error {self.error:.{digits}e} {relation} {self.tolerance:.1e}"
        if self.near_ties:
            noun = "near-tie" if self.near_ties == 1 else "near-ties"
            result += f", {self.near_ties} {noun} replayed"
        return result

    def __str__(self) -> str:
        return f"{self.output} on {self.sample}: {self.describe_result()}"


class SampleOutputs(NamedTuple):
    """A sample, with the outputs that the model under test gave for it, in the original's axes."""

    sample: Sample
    outputs: list[np.ndarray]


@dataclass
class ValidationResult:
    """Everything that was found about one model or file. A comparator fills it, and the report takes it over.

    Attributes:
        subject: What was validated: a file's path, or "the Keras model".
        failed_sample: The sample on which the subject differs, or None if it passed.
        illustration: What the report draws images of: the sample that failed, or else the first.
        missed_target: Completes a sentence about a file that could not be fully checked on its device.
        output_types: The dtype and the shape of each output in the subject's first run, in its own axes.
        interface: Its inputs, outputs and size. The report lists none for a subject without this.
    """

    subject: str
    comparisons: list[OutputComparison] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    failed_sample: Sample | None = None
    illustration: SampleOutputs | None = None
    missed_target: str = ""
    output_types: list[tuple[str, tuple[int, ...]]] = field(default_factory=list)
    interface: SubjectInterface | None = None


@dataclass(frozen=True)
class LayerError:
    """The error after one layer of the spec, which includes what the layers before it added.

    Attributes:
        where: The file and line that define the layer.
        keras_layers: The names and classes of the Keras layers that compute it.
        shape: The shape of its first output, in PyTorch's axes.
        axes: The order in which Keras stores those axes.
        weights: For each variable, its checkpoint keys and the weight rule that fills it.
        rearranged_weights: Those of `weights` whose rule does more than copy. The HTML page shows only these.
    """

    name: str
    type: str
    where: str
    keras_layers: tuple[str, ...]
    shape: tuple[int, ...]
    axes: tuple[int, ...]
    weights: tuple[str, ...]
    error: float
    rearranged_weights: tuple[str, ...] = ()


@dataclass(frozen=True)
class GradientError:
    """The comparison of one weight's gradient.

    Attributes:
        weight: The weight's key in the checkpoint.
        problem: Why the gradient fails whatever its error. It is empty otherwise.
        vanishes: PyTorch's gradient is zero up to rounding, so the error is relative to nearby weights' gradients.
        replayed: PyTorch differentiated at Keras' activations, and not at its own.
        backend: Where Keras differentiated.
    """

    weight: str
    sample: str
    error: float
    tolerance: float
    problem: str = ""
    vanishes: bool = False
    replayed: bool = False
    backend: Backend = Backend.TENSORFLOW

    @property
    def passed(self) -> bool:
        return not self.problem and self.error <= self.tolerance

    @property
    def share_of_tolerance(self) -> float:
        return self.error / self.tolerance

    def __str__(self) -> str:
        relation = "<=" if self.passed else ">"
        result = self.problem or f"error {self.error:.1e} {relation} {self.tolerance:.1e}"
        if self.vanishes:
            result += " (zero in PyTorch)"
        return f"{self.weight} on {self.sample}: {result}"

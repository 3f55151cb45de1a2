"""What a check finds: the rows of a report."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Comparison:
    """One output of one model or file, on one sample."""

    subject: str
    sample: str
    output: str
    error: float
    tolerance: float | None  # None for a quantized file, which is measured and never called exact
    near_ties: int = 0
    problem: str = ""
    agreement: float | None = None  # of a quantized file: the share of positions with PyTorch's top class
    limit: float | None = None  # of a quantized file's error, which is an rms
    variation_error: float | None = (
        None  # of a quantized file: its rms error over the output's variation between inputs
    )
    is_drowned: bool = False  # PyTorch's own rounding noise is about as large as the output, so the row proves nothing

    @property
    def passed(self) -> bool:
        return not self.problem and self.error <= (self.tolerance or self.limit or 0)

    def __str__(self) -> str:
        result = self.problem or f"error {self.error:.1e}"
        if self.tolerance is None:
            result = self.problem or f"rms error {self.error:.2g} {'<=' if self.passed else '>'} {self.limit:.2g}"
            if self.variation_error is not None and not self.problem:
                result += f", {self.variation_error:.2g} of the variation between inputs"
            if self.agreement is not None and not self.problem:
                result += f", top-1 agreement {self.agreement:.1%}"
        elif not self.problem:
            result += f" {'<=' if self.passed else '>'} {self.tolerance:.1e}"
        if self.is_drowned:
            result = "not compared, as the original's own rounding noise is too large there"
        ties = f", {self.near_ties} near-tie{'s' * (self.near_ties != 1)} replayed" if self.near_ties else ""
        return f"{self.output} on {self.sample}: {result}{ties}"


@dataclass(frozen=True)
class LayerError:
    """One layer of the spec. Its error includes what the layers before it added."""

    name: str
    type: str
    where: str
    keras_layers: tuple[str, ...]
    shape: tuple[int, ...]  # in PyTorch's order
    axes: tuple[int, ...]  # the order in which Keras stores them
    weights: tuple[str, ...]  # each checkpoint key with its rule
    error: float


@dataclass(frozen=True)
class GradientError:
    """The gradient of one weight, by its key in the checkpoint."""

    weight: str
    sample: str
    error: float
    tolerance: float
    problem: str = ""
    vanishes: bool = False  # PyTorch's is zero up to rounding, so the error is relative to its neighbours' gradients
    replayed: bool = False  # PyTorch differentiated at Keras' activations

    @property
    def passed(self) -> bool:
        return not self.problem and self.error <= self.tolerance

    @property
    def share_of_tolerance(self) -> float:
        return self.error / self.tolerance

    def __str__(self) -> str:
        result = f"error {self.error:.1e} {'<=' if self.passed else '>'} {self.tolerance:.1e}"
        return f"{self.weight} on {self.sample}: {self.problem or result}{' (zero in PyTorch)' * self.vanishes}"

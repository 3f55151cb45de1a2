"""What was compared with what, and how it came out."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from transplant._support.versions import newer_than_tested
from transplant.parity.findings import Comparison, GradientError, LayerError
from transplant.parity.measure import NOISE_FACTOR, TOLERANCE


@dataclass(frozen=True)
class Port:
    """An input or output: `keras_tensor = torch_tensor.transpose(axes)`."""

    role: str
    name: str
    dtype: str
    shape: tuple[int | str | None, ...]  # in Keras' order
    axes: tuple[int, ...]  # none, where the original is a Keras model

    def __str__(self) -> str:
        shape = ", ".join("?" if length is None else str(length) for length in self.shape)
        order = "PyTorch's axes" if list(self.axes) == sorted(self.axes) else f"channels-last, axes {self.axes}"
        return f"{self.role:6} {self.name}: {self.dtype} ({shape})" + f", {order}" * (len(self.axes) == len(self.shape))


@dataclass(frozen=True)
class Culprit:
    """The first layer that differs."""

    name: str
    type: str
    where: str  # file and line
    line: str  # its text, where the file can be read


@dataclass(frozen=True)
class Picture:
    """An image output. The three pictures are data URIs."""

    output: str
    caption: str
    expected: str
    got: str
    difference: str
    largest_difference: float


@dataclass
class Report:
    """`passed` is the verdict; `outputs`, `layers` and `gradients` hold the errors."""

    oracle: str
    ports: list[Port]
    measure_layers: Callable[[], list[LayerError]] = field(repr=False)
    comparisons: list[Comparison] = field(default_factory=list)
    details: dict[str, list[str]] = field(default_factory=dict)  # by subject
    notes: list[str] = field(default_factory=list)
    has_choices: bool = False  # the model has operators at which near-ties can occur
    culprit: Culprit | None = None
    diagnosis: str = ""
    gradients: list[GradientError] = field(default_factory=list)
    draw_pictures: Callable[[], list[Picture]] = field(default=list, repr=False)
    tolerance: float = TOLERANCE
    missed_targets: dict[str, str] = field(default_factory=dict)  # by subject: what its check on a device lacked

    @property
    def passed(self) -> bool:
        return bool(self.comparisons) and all(row.passed for rows in (self.comparisons, self.gradients) for row in rows)

    @property
    def verdict(self) -> str:
        if not self.passed:
            return "Parity failed"
        measured = ", ".join(dict.fromkeys(row.subject for row in self.comparisons if row.tolerance is None))
        verdict = f"Not exact, but within the limit for quantized files: {measured}" if measured else "Parity passed"
        if self.tolerance != TOLERANCE:
            verdict += f", at a tolerance of {self.tolerance:g} (the default is {TOLERANCE:g})"
        for subject, reason in self.missed_targets.items():
            verdict += f". {subject} {reason}"
        return verdict

    @property
    def first_differing(self) -> str | None:
        """The layer's name."""
        return self.culprit.name if self.culprit else None

    @property
    def outputs(self) -> dict[str, float]:
        """The worst error of each output, quantized files apart."""
        exact = [row for row in self.comparisons if row.tolerance is not None]
        names = [port.name for port in self.ports if port.role == "output"]
        return {name: max((row.error for row in exact if row.output == name), default=math.nan) for name in names}

    @property
    def near_ties(self) -> int:
        return sum({(row.subject, row.sample): row.near_ties for row in self.comparisons}.values())

    @functools.cached_property
    def layers(self) -> list[LayerError]:
        """Measured on first use."""
        return self.measure_layers()

    def to_html(self) -> str:
        """One self-contained page."""
        from transplant.report.page import to_html

        return to_html(self)

    def to_json(self) -> str:
        from transplant.report.facts import to_json

        return to_json(self)

    def _gradient_lines(self) -> list[str]:
        failed, count = [row for row in self.gradients if not row.passed], len(self.gradients)
        if failed:
            more = [f"  and {len(failed) - 10} more"] * (len(failed) > 10)
            return [f"Gradients: {len(failed)} of {count} DIFFER", *(f"  {row}" for row in failed[:10]), *more]
        worst = max(self.gradients, key=lambda row: row.share_of_tolerance)
        lines = [f"Gradients: all {count} match", f"  the worst is {worst}"]
        if vanishing := [row.weight for row in self.gradients if row.vanishes]:
            lines.append(f"  zero up to rounding on both sides: {len(vanishing)}, such as {vanishing[0]}")
        if any(row.replayed for row in self.gradients):
            lines.append("  rounding moved activations across kinks or ties, so PyTorch was replayed on Keras' own")
        return lines

    def __str__(self) -> str:
        lines = [*map(str, self.ports), f"Compared with {self.oracle}."]
        for subject in dict.fromkeys(row.subject for row in self.comparisons):
            own = [row for row in self.comparisons if row.subject == subject]
            verdict = "matches" if own[0].tolerance is not None else "quantized, so not exact"
            lines.append(f"{subject}: {verdict if all(row.passed for row in own) else 'DIFFERS'}")
            lines += [f"  {line}" for line in (*own, *self.details.get(subject, []))]
        if any(row.passed and (row.tolerance or 0) > self.tolerance for row in self.comparisons):
            lines.append(f"A limit above {self.tolerance:g} is {NOISE_FACTOR} times the original's own rounding noise.")
        if self.has_choices:
            lines.append(f"Near-ties replayed: {self.near_ties}.")
        lines += self._gradient_lines() if self.gradients else []
        lines += [f"Note: {note}" for note in (*self.notes, *newer_than_tested())]
        return "\n".join([*lines, self.diagnosis or f"{self.verdict}."])


def merged(reports: Mapping[str, Report]) -> Report:
    """Of several methods, whose names then come before those of their inputs and outputs."""
    first = next(iter(reports.values()))
    whole = Report(first.oracle, [], lambda: [layer for report in reports.values() for layer in report.layers])
    whole.tolerance = first.tolerance
    for key, report in reports.items():
        subjects = {
            subject: subject if subject.endswith(f"({key})") else f"{subject} ({key})" for subject in report.details
        }
        whole.ports += [replace(port, name=f"{key}.{port.name}") for port in report.ports]
        whole.comparisons += [
            replace(row, subject=subjects[row.subject], output=f"{key}.{row.output}") for row in report.comparisons
        ]
        whole.details |= {subjects[subject]: lines for subject, lines in report.details.items()}
        whole.missed_targets |= {subjects[subject]: why for subject, why in report.missed_targets.items()}
        whole.notes += [note for note in report.notes if note not in whole.notes]
        whole.has_choices |= report.has_choices
    return whole

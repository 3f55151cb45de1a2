"""The overall result of validation, which opens and ends the text report, and heads the HTML page."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from transplant._support.notes import Severity
from transplant.parity.metrics.measure import TOLERANCE


class VerdictKind(StrEnum):
    """The values appear in the JSON report."""

    PASSED = "passed"  # Everything that was validated is exact.
    WITHIN_LIMITS = "within_limits"  # Some file is lossy on purpose, and meets its limits.
    FAILED = "failed"

    @property
    def phrase(self) -> str:
        if self is VerdictKind.WITHIN_LIMITS:
            return "Not exact, but within the limit for quantized files"
        return f"Parity {self}"


@dataclass(frozen=True)
class Verdict:
    """The kind of result, with all that qualifies it.

    Attributes:
        lossy_subjects: The files that were only measured, because they are not meant to be exact.
        tolerance: The tolerance that the exact comparisons used.
        missed_targets: For each file that could not be fully checked on its device, the end of a sentence that says so.
    """

    kind: VerdictKind
    lossy_subjects: tuple[str, ...] = ()
    tolerance: float = TOLERANCE
    missed_targets: Mapping[str, str] = field(default_factory=dict)

    @property
    def severity(self) -> Severity:
        """A pass is a warning if it proves less than an exact match at the default tolerance, on the target device."""
        if self.kind is VerdictKind.FAILED:
            return Severity.ERROR
        if self.kind is VerdictKind.WITHIN_LIMITS or self.tolerance > TOLERANCE or self.missed_targets:
            return Severity.WARNING
        return Severity.INFO

    def __str__(self) -> str:
        """Returns the verdict as one or more sentences, without the last full stop."""
        text = self.kind.phrase
        if self.kind is VerdictKind.WITHIN_LIMITS:
            text += f": {', '.join(self.lossy_subjects)}"
        if self.tolerance != TOLERANCE:
            text += f", at a tolerance of {self.tolerance:g} (the default is {TOLERANCE:g})"
        for subject, reason in self.missed_targets.items():
            text += f". {subject} {reason}"
        return text

"""Renders the report as text. The command line prints it, and it is the message of a `ParityError`."""

from collections.abc import Sequence

from transplant.parity.findings import GradientError
from transplant.parity.metrics.measure import NOISE_FACTOR
from transplant.report.data import Port, ReportData

_MAX_LISTED_GRADIENTS = 10


def render_text(report: ReportData) -> str:
    """Returns the inputs and outputs, each subject's comparisons, the gradients, the notes and last the verdict."""
    lines = [_describe_port(port) for port in report.ports]
    lines.append(f"Compared with {report.oracle}.")
    for subject in dict.fromkeys(row.subject for row in report.comparisons):
        lines += _describe_subject(report, subject)
    if any(row.passed and (row.tolerance or 0) > report.tolerance for row in report.comparisons):
        lines.append(f"A limit above {report.tolerance:g} is {NOISE_FACTOR} times the original's own rounding noise.")
    if report.has_choices:
        lines.append(f"Near-ties replayed: {report.near_ties}.")
    if report.gradients:
        lines += _describe_gradients(report.gradients)
    lines += [f"Note: {note}" for note in report.general_notes]
    lines.append(report.diagnosis or f"{report.verdict}.")
    return "\n".join(lines)


def format_shape(shape: Sequence[int | str | None]) -> str:
    """Returns a text such as "(batch, ?, 3)", with a question mark for a dynamic axis that has no name."""
    return f"({', '.join('?' if size is None else str(size) for size in shape)})"


def _describe_port(port: Port) -> str:
    line = f"{port.role:6} {port.name}: {port.dtype} {format_shape(port.shape)}"
    if len(port.axes) != len(port.shape):
        return line  # The original is a Keras model, so there is no other order of axes to mention.
    if list(port.axes) == sorted(port.axes):
        return f"{line}, PyTorch's axes"
    return f"{line}, channels-last, axes {port.axes}"


def _describe_subject(report: ReportData, subject: str) -> list[str]:
    """Returns a heading for one model or file, and under it its comparisons and its notes."""
    rows = [row for row in report.comparisons if row.subject == subject]
    if not all(row.passed for row in rows):
        summary = "DIFFERS"
    elif rows[0].is_lossy:
        summary = "quantized, so not exact"
    else:
        summary = "matches"
    notes = report.subject_notes.get(subject, [])
    return [f"{subject}: {summary}", *(f"  {row}" for row in rows), *(f"  {note}" for note in notes)]


def _describe_gradients(gradients: Sequence[GradientError]) -> list[str]:
    """Lists the first gradients that differ or, if all match, the one that is closest to its tolerance."""
    failed = [row for row in gradients if not row.passed]
    if failed:
        lines = [f"Gradients: {len(failed)} of {len(gradients)} DIFFER"]
        lines += [f"  {row}" for row in failed[:_MAX_LISTED_GRADIENTS]]
        if len(failed) > _MAX_LISTED_GRADIENTS:
            lines.append(f"  and {len(failed) - _MAX_LISTED_GRADIENTS} more")
        return lines
    worst = max(gradients, key=lambda row: row.share_of_tolerance)
    lines = [f"Gradients: all {len(gradients)} match", f"  the worst is {worst}"]
    vanishing = [row.weight for row in gradients if row.vanishes]
    if vanishing:
        lines.append(f"  zero up to rounding on both sides: {len(vanishing)}, such as {vanishing[0]}")
    if any(row.replayed for row in gradients):
        lines.append("  rounding moved activations across kinks or ties, so PyTorch was replayed on Keras' own")
    return lines

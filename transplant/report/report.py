"""The report that users get from a conversion, an export or a `ParityError`."""

from collections.abc import Mapping
from dataclasses import replace

from transplant._support.notes import NoteKind
from transplant.report.data import ReportData
from transplant.report.html_view import render_html
from transplant.report.json_view import render_json
from transplant.report.summary_view import DEFAULT_WIDTH, render_summary
from transplant.report.text_view import render_full_text


class Report(ReportData):
    """What was compared with what, and how it came out.

    `passed` is the verdict, and `outputs`, `layers` and `gradients` hold the errors. `str(report)` is a summary.
    """

    def __str__(self) -> str:
        return self.to_text()

    def to_text(self, verbose: bool = False, width: int = DEFAULT_WIDTH) -> str:
        """Returns the summary, wrapped at `width` columns. With `verbose`, it returns every comparison and note."""
        return render_full_text(self) if verbose else render_summary(self, width)

    def to_html(self) -> str:
        """Returns the report as one self-contained page."""
        return render_html(self)

    def to_json(self) -> str:
        """Returns the report as strict JSON, with the keys that docs/reference/reports.md lists."""
        return render_json(self)


def name_with_method(subject: str, method: str) -> str:
    """Names one signature of a subject, as in "model.tflite (encode)". Applying it twice is harmless."""
    suffix = f" ({method})"
    return subject.removesuffix(suffix) + suffix


def merge_reports(reports: Mapping[str, Report]) -> Report:
    """Joins the reports of several methods, given by name. The input `x` of `encode` is then called `encode.x`."""
    first = next(iter(reports.values()))
    merged = Report(
        oracle=first.oracle,
        ports=[],
        measure_layers=lambda: [layer for report in reports.values() for layer in report.layers],
        tolerance=first.tolerance,
    )
    for method, report in reports.items():
        merged.ports += [replace(port, name=f"{method}.{port.name}") for port in report.ports]
        merged.comparisons += [
            replace(row, subject=name_with_method(row.subject, method), output=f"{method}.{row.output}")
            for row in report.comparisons
        ]
        for subject, notes in report.subject_notes.items():
            merged.subject_notes[name_with_method(subject, method)] = notes
        for subject, interface in report.interfaces.items():
            output_names = {f"{method}.{name}": own_name for name, own_name in interface.output_names.items()}
            merged.interfaces[name_with_method(subject, method)] = replace(interface, output_names=output_names)
        for subject, reason in report.missed_targets.items():
            merged.missed_targets[name_with_method(subject, method)] = reason
        for note in report.model_notes:
            # A note about precision has a figure that was measured on this method alone.
            if note.kind is NoteKind.PRECISION and any(note not in other.model_notes for other in reports.values()):
                note = replace(note, text=f"{method}: {note}")
            if note not in merged.model_notes:
                merged.model_notes.append(note)
    return merged

"""The report as one self-contained page."""

import base64
import hashlib
import math
from collections.abc import Iterator, Sequence

from transplant._support.versions import newer_than_tested
from transplant.parity.findings import Comparison, GradientError, LayerError
from transplant.registry.rules import COPY
from transplant.report.assets import SCRIPT, STYLE
from transplant.report.markup import Markup, error_cell, error_text, joined, number_cell, table, tag
from transplant.report.plot import error_plot
from transplant.report.report import Picture, Report

Parts = Iterator[Markup]


def to_html(report: Report) -> str:
    verdict = report.verdict
    digest = base64.b64encode(hashlib.sha256(SCRIPT.encode()).digest()).decode()
    policy = f"default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    head = [
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{verdict} - transplant"),
        tag("style", Markup(STYLE)),
    ]
    header = tag("header", tag("h1", verdict), _summary(report), class_=None if report.passed else "failed")
    sections = [_culprit(report), _compared(report), _depth(report), _pictures(report.draw_pictures())]
    sections += [_gradients(report.gradients), _layers(report)]
    page = tag("html", tag("head", head), tag("body", header, sections, tag("script", Markup(SCRIPT))), lang="en")
    return f"<!doctype html>\n{page}\n".encode("ascii", "xmlcharrefreplace").decode()


def _summary(report: Report) -> Parts:
    if report.diagnosis:
        yield tag("p", report.diagnosis.removeprefix("Parity failed. "))
    elif exact := [row.error for row in report.comparisons if row.tolerance is not None]:
        yield tag("p", f"The largest error of an output is {error_text(max(exact))}.")
    else:
        yield tag("p", "The file is quantized, so it is measured and not called exact.")
    yield tag("p", f"Compared with {report.oracle}.")


def _culprit(report: Report) -> Parts:
    if culprit := report.culprit:
        yield tag("h2", "First layer that differs")
        yield tag("p", tag("b", culprit.name), f" ({culprit.type}), at {culprit.where}", id="culprit")
        if culprit.line:
            yield tag("pre", culprit.line)


def _compared(report: Report) -> Parts:
    yield tag("h2", "What was compared")
    yield tag("p", "An error is the largest difference, over the scale of its part of the output.", class_="hint")
    headings = ["Model", "Inputs", "Output", "Error", "Tolerance", "Near-ties", "Result"]
    yield table("comparisons", headings, map(_comparison_row, report.comparisons))
    rows = (
        _row(port.role, port.name, port.dtype, _shape(port.shape), _transposition(port.axes)) for port in report.ports
    )
    yield table("ports", ["Role", "Name", "Dtype", "Keras shape", "Transposition"], rows)
    details = [f"{subject}: {line}" for subject, lines in report.details.items() for line in lines]
    if remarks := [*details, *report.notes, *newer_than_tested()]:
        yield tag("ul", (tag("li", remark) for remark in remarks))


def _comparison_row(row: Comparison) -> Markup:
    result = "quantized" if row.tolerance is None else "matches" if row.passed else "differs"
    if row.is_drowned:
        result = "drowned in rounding noise"
    if row.variation_error is not None:
        result += f", {row.variation_error:.2g} of the variation between inputs"
    result += "" if row.agreement is None else f", top-1 agreement {row.agreement:.1%}"
    tolerance = error_cell(row.tolerance or row.limit or math.inf)
    numbers = [error_cell(row.error), tolerance, number_cell(row.near_ties, row.near_ties)]
    return _row(row.subject, row.sample, row.output, *numbers, _result(row.problem or result), failed=not row.passed)


def _depth(report: Report) -> Parts:
    if report.layers:
        yield tag("h2", "Error against depth")
        yield tag("p", "Each Keras layer against PyTorch's, including what earlier layers added.", class_="hint")
        yield error_plot(report.layers, _culprit_index(report))


def _pictures(pictures: Sequence[Picture]) -> Parts:
    if pictures:
        yield tag("h2", "Image outputs")
    for picture in pictures:
        gap = f"Difference in any channel, up to {error_text(picture.largest_difference)} (bright)"
        shown = [(picture.expected, "PyTorch"), (picture.got, "Converted"), (picture.difference, gap)]
        figures = (tag("figure", tag("img", src=uri, alt=text), tag("figcaption", text)) for uri, text in shown)
        yield joined([tag("h3", picture.output), tag("p", picture.caption, class_="hint")])
        yield tag("div", figures, class_="pictures")


def _gradients(gradients: Sequence[GradientError]) -> Parts:
    def row(gradient: GradientError) -> Markup:
        result = gradient.problem or (
            "differs" if not gradient.passed else "zero up to rounding" if gradient.vanishes else "matches"
        )
        numbers = error_cell(gradient.error), error_cell(gradient.tolerance)
        return _row(gradient.weight, gradient.sample, *numbers, _result(result), failed=not gradient.passed)

    if gradients:
        yield tag("h2", "Gradients")
        ordered = sorted(gradients, key=lambda gradient: gradient.passed)
        yield table("gradients", ["Weight", "Inputs", "Error", "Tolerance", "Result"], map(row, ordered))


def _layers(report: Report) -> Parts:
    culprit = _culprit_index(report)

    def row(index: int, layer: LayerError) -> Markup:
        moved = [rule for rule in layer.weights if not rule.endswith(f": {COPY}")]
        return _row(
            number_cell(index, index + 1),
            [layer.name, tag("small", layer.type)],
            [tag("div", name) for name in layer.keras_layers] or "none needed",
            number_cell(math.prod(layer.shape), _shape(layer.shape)),
            number_cell(math.prod(layer.shape), _shape([layer.shape[axis] for axis in layer.axes])),
            [_transposition(layer.axes), (tag("small", rule.removeprefix(f"{layer.name}.")) for rule in moved)],
            error_cell(layer.error),
            failed=index == culprit,
            id=f"layer-{index + 1}",
        )

    if report.layers:
        yield tag("h2", "Layers")
        yield tag("p", "Click a heading to sort.", class_="hint")
        headings = ["#", "PyTorch name", "Keras layer", "PyTorch shape", "Keras shape", "Transposition", "Error"]
        yield table("layers", headings, (row(*pair) for pair in enumerate(report.layers)))


def _culprit_index(report: Report) -> int | None:
    place = report.culprit and (report.culprit.name, report.culprit.where)
    return next((index for index, layer in enumerate(report.layers) if (layer.name, layer.where) == place), None)


def _row(*cells: object, failed: bool = False, id: str | None = None) -> Markup:
    """What is not yet a cell becomes one."""
    made = (cell if isinstance(cell, Markup) else tag("td", cell) for cell in cells)
    return tag("tr", made, class_="failed" if failed else None, id=id)


def _result(text: str) -> Markup:
    return tag("td", text, class_="result")


def _shape(shape: Sequence[int | str | None]) -> str:
    return f"({', '.join('?' if length is None else str(length) for length in shape)})"


def _transposition(axes: Sequence[int]) -> str:
    return "none" if list(axes) == sorted(axes) else _shape(axes)

"""The summary, on reports that are filled directly."""

import random

import pytest

from transplant._support.notes import Detail, Note, NoteKind, Severity
from transplant.parity.findings import OutputComparison, Port, SubjectInterface, ValidationResult
from transplant.report.report import Report, merge_reports

pytestmark = pytest.mark.unit


def port(role, name, shape=("batch", 3)):
    return Port(role, name, "float32", shape, tuple(range(len(shape))))


def add_file(report, subject="m.tflite", errors=(), notes=(), is_keras=False, size_bytes=2000, **row_fields):
    """Adds a subject with the report's own ports, and a row for each output. `errors` has those that are not 1e-7."""
    names = [port.name for port in report.ports if port.role == "output"]
    row_fields = {"tolerance": 1e-4, **row_fields}
    rows = [
        OutputComparison(subject, "the example", name, dict(errors).get(name, 1e-7), **row_fields) for name in names
    ]
    interface = SubjectInterface(report.ports, is_keras, size_bytes, {name: name for name in names})
    report.add_result(ValidationResult(subject, rows, list(notes), interface=interface))
    return report


def make_report(outputs=("y",), **fields):
    return Report("PyTorch", [port("input", "x"), *(port("output", name) for name in outputs)], **fields)


def test_the_whole_summary():
    notes = [Note(NoteKind.WEIGHTS, "Stripped a prefix."), Note(NoteKind.WEAK_CHECK, "It proves little.")]
    report = make_report(["y", "scores"], model_notes=notes)
    add_file(report, "m.keras", {"scores": 3e-6}, is_keras=True)
    add_file(report, notes=[Note(NoteKind.FILE, Detail("2 operators")), Note(NoteKind.FILE, "needs 2.9")])
    assert str(report).splitlines() == [
        "Parity passed. Compared with PyTorch.",
        "",
        "m.keras: matches, 2.0 kB",
        "  input   x       float32  (batch, 3)",
        "  output  y       float32  (batch, 3)",
        "  output  scores  float32  (batch, 3)",
        "  worst error 3.0e-06 <= 1.0e-04, in scores on the example",
        "m.tflite: matches, 2.0 kB",
        "  inputs and outputs as in m.keras",
        "  worst error 1.0e-07 <= 1.0e-04, in y on the example",
        "  needs 2.9",
        "",
        "Warning: It proves little.",
        "",
        "Note: Stripped a prefix.",
        "",
        "Parity passed.",
    ]
    for text in (report.to_text(verbose=True), report.to_html(), report.to_json()):
        assert "2 operators" in text


def test_the_layers_of_a_cache_share_two_lines():
    cache = [f"cache.{layer}.{part}" for layer in range(30) for part in ("key", "value")]
    ports = [port("input", name) for name in ("ids", *cache)]
    ports += [port("output", name) for name in ("logits", *(f"{name}_next" for name in cache))]
    methods = {key: add_file(Report("PyTorch", ports), errors={"logits": 2e-5}) for key in ("prefill", "decode")}
    text = str(merge_reports(methods))
    assert "cache.0.key ... cache.29.key (30)" in text
    assert "cache.0.value_next ... cache.29.value_next (30)" in text
    assert "m.tflite (decode): matches" in text
    assert text.count("worst error 2.0e-05 <= 1.0e-04, in logits on") == 2
    assert len(text.splitlines()) < 20


def test_a_figure_that_differs_between_methods_names_its_method():
    def method(error):
        notes = [Note(NoteKind.PRECISION, f"It differs by {error}."), Note(NoteKind.WEIGHTS, "They are rounded.")]
        return make_report(model_notes=notes)

    different = merge_reports({"encode": method(1), "decode": method(2)})
    assert different.notes == ["encode: It differs by 1.", "They are rounded.", "decode: It differs by 2."]
    assert merge_reports({"encode": method(1), "decode": method(1)}).notes == ["It differs by 1.", "They are rounded."]


def test_tensors_of_other_shapes_are_not_folded():
    report = Report("PyTorch", [port("output", f"level{level}", ("batch", 2**level)) for level in range(20)])
    text = str(add_file(report))
    assert "level6  float32  (batch, 64)\n  and 13 more outputs" in text
    assert "level19" in report.to_text(verbose=True)


def test_training_notes_are_only_for_keras_models():
    report = make_report(model_notes=[Note(NoteKind.TRAINING, "In training, it differs.")])
    assert "In training" in str(add_file(report, "the Keras model", is_keras=True, size_bytes=None))
    assert "In training" not in str(add_file(report))
    assert "In training" in report.to_text(verbose=True)
    assert "In training" in str(add_file(report, "m.keras", is_keras=True))


def test_a_failure_begins_with_its_cause_and_ends_with_the_tolerance():
    names = [f"y{index}" for index in range(60)]
    report = add_file(make_report(names, tolerance=0.01), errors=dict.fromkeys(names[2:], 1.0), tolerance=0.01)
    assert str(report).startswith("Parity failed. m.tflite differs in y2 on the example: error 1.0e+00 > 1.0e-02.\n")
    assert "and 53 more that differ" in str(report)
    report.failure_cause = "The first layer that differs is " + "very " * 50 + "deep."
    for text in (str(report), report.to_text(verbose=True)):
        assert text.splitlines()[0] == f"Parity failed. {report.failure_cause}"
        assert text.splitlines()[-1] == "Parity failed, at a tolerance of 0.01 (the default is 0.0001)."


def test_the_next_tokens_win_over_the_errors_of_tensors():
    report = add_file(make_report(), tolerance=None, limit=0.3)
    figures = {"agreement": 0.914, "limit": float("inf"), "kl_divergence": 0.018, "kl_limit": 0.1}
    report.comparisons.append(OutputComparison("m.tflite", "English text", "logits", 0.5, None, **figures))
    report.add_result(ValidationResult("m.tflite (prefill)", notes=[Note(NoteKind.FILE, "needs 2.9")]))
    assert "\n  next-token agreement 91.4%, KL divergence 0.018 <= 0.1, on English text\n" in str(report)
    assert "rms" not in str(report)
    assert "m.tflite (prefill):\n  needs 2.9" in str(report)


def test_a_warning_about_many_outputs_takes_one_line():
    notes = [Note(NoteKind.WEAK_CHECK, f"The check's sample leaves 'y{index}' at zero.") for index in range(60)]
    (warning,) = (line for line in str(add_file(make_report(model_notes=notes))).splitlines() if "Warning" in line)
    assert warning.endswith("'y0' at zero. The same is true for 'y1', 'y2', 'y3', 'y4', 'y5' and 54 more.")


@pytest.mark.parametrize("seed", range(20))
def test_no_warning_or_limit_is_lost_at_any_width(seed):
    generator = random.Random(seed)

    def draw_notes():
        kinds = generator.choices(list(NoteKind), k=generator.randrange(60))
        return [Note(kind, "--some-flag " * generator.randrange(30) + f"{generator.random()}.") for kind in kinds]

    report = add_file(make_report(model_notes=draw_notes()), notes=draw_notes(), is_keras=True)
    width = generator.randrange(50, 160)
    text = report.to_text(width=width)
    assert max(map(len, text.splitlines())) <= width
    for note in report.model_notes + report.subject_notes["m.tflite"]:
        if note.severity is Severity.WARNING or note.kind in (NoteKind.SIZE_LIMIT, NoteKind.PRECISION):
            assert note.text in " ".join(text.split())
    assert text.rfind("Warning:") < text.find("Note:") or "Note:" not in text

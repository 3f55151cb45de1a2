"""The helpers for writing messages."""

import pytest

from transplant.errors import did_you_mean, first_line

pytestmark = pytest.mark.unit


@pytest.mark.parametrize(
    ("word", "suggestion"),
    [("Convv2d", " Did you mean 'Conv2d'?"), ("convv2d", " Did you mean 'conv2d'?"), ("xyz", "")],
)
def test_a_suggestion_prefers_the_same_case(word, suggestion):
    assert did_you_mean(word, ["Conv2d", "conv2d", "Linear"]) == suggestion


@pytest.mark.parametrize(
    ("message", "line"),
    [
        ("\n  the cause \nadvice", "the cause"),
        ("Exception encountered when calling Dense.\n\x1b[1m{{node x}} the cause\x1b[0m", "the cause"),
        ("frames\nError encountered:\nthe cause", "the cause"),
        ("x" * 500, "x" * 400),
        ("", "ValueError"),
    ],
    ids=range(5),
)
def test_the_first_line_skips_a_librarys_preamble(message, line):
    assert first_line(ValueError(message)) == line

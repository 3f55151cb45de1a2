"""The parsers of the flags' values."""

from argparse import ArgumentTypeError

import pytest

from transplant.cli import terminal, values

pytestmark = pytest.mark.unit


@pytest.mark.parametrize(
    ("text", "name", "shape", "dtype", "value_range"),
    [
        ("batch, 3,224", None, ["batch", 3, 224], "float32", None),
        ("ids=batch,16:int64:0..999", "ids", ["batch", 16], "int64", [0, 999]),
        ("x=4:-1.5..1", "x", [4], "float32", [-1.5, 1]),
        ("step=:int64", "step", [], "int64", None),
    ],
)
def test_an_input(text, name, shape, dtype, value_range):
    assert values.parse_input(text) == {"name": name, "shape": shape, "dtype": dtype, "range": value_range}


def test_the_bounds_of_an_axis():
    assert values.parse_axis_bounds("height:min=32, multiple_of=8") == ("height", {"min": 32, "multiple_of": 8})


@pytest.mark.parametrize(
    ("parse", "text"),
    [
        (values.parse_input, "1x3x224;"),
        (values.parse_assignment, "=3"),
        (values.parse_named_integers, "height=-1"),
        (values.parse_axis_bounds, "min=3"),
        (values.parse_seed, "9" * 19),
        (values.parse_tolerance, "nan"),
        (values.file_ending_in(".json", "-"), "model.keras"),
    ],
)
def test_a_bad_value_is_quoted(parse, text):
    with pytest.raises(ArgumentTypeError, match=f"not '{text}'"):
        parse(text)


def test_control_characters_are_printed_as_escapes():
    assert terminal.escape_control_characters("a\x1b[2J\r\tb\n") == "a\\x1b[2J\\r\tb\n"

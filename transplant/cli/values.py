"""Parses the values of command-line flags. Each function is an argparse `type`, and raises `ArgumentTypeError`."""

import contextlib
import re
from argparse import ArgumentTypeError
from collections.abc import Callable
from pathlib import Path

_WHOLE_NUMBER = re.compile(r"[0-9]{1,18}")  # With at most 18 digits it fits an int64.
_INPUT_DESCRIPTION = re.compile(
    r"""
    (?: (?P<name> [^=:,]+ ) = )?
    (?P<shape> [\w, ]* )
    (?: : (?P<dtype> [A-Za-z][\w.]* ) )?
    (?: : (?P<low> -?\d+(?:\.\d+)?(?:e-?\d+)? ) \.\. (?P<high> -?\d+(?:\.\d+)?(?:e-?\d+)? ) )?
    """,
    re.ASCII | re.VERBOSE,
)


def file_ending_in(*suffixes: str) -> Callable[[str], Path]:
    """Returns a parser for a path with one of these suffixes. It also takes a suffix alone, such as "-".

    The check keeps `--json model.keras` from taking the next argument for its file, and overwriting it.
    """

    def parse(text: str) -> Path:
        if text not in suffixes and Path(text).suffix.lower() not in suffixes:
            raise ArgumentTypeError(f"expected a file name that ends in {suffixes[0]}, not '{text}'")
        return Path(text)

    return parse


def parse_names(text: str) -> list[str]:
    """Parses "layer3, output_0"."""
    return [name.strip() for name in text.split(",")]


def parse_assignment(text: str) -> tuple[str, str]:
    """Parses "classes=3" into a name and the text of its value."""
    name, equals_sign, value = text.partition("=")
    if not equals_sign or not name:
        raise ArgumentTypeError(f"expected NAME=VALUE, not '{text}'")
    return name.strip(), value


def parse_constructor_argument(text: str) -> tuple[str, str]:
    """Parses an assignment, or "@options.json" alone, which gets an empty name."""
    return ("", text) if text.startswith("@") else parse_assignment(text)


def parse_named_integers(text: str) -> dict[str, int]:
    """Parses "height=360,width=480"."""
    assignments = [parse_assignment(part) for part in text.split(",")]
    if not all(_WHOLE_NUMBER.fullmatch(value.strip()) for _, value in assignments):
        raise ArgumentTypeError(f"expected whole numbers, as in height=360,width=480, not '{text}'")
    return {name: int(value) for name, value in assignments}


def parse_axis_bounds(text: str) -> tuple[str, dict[str, int]]:
    """Parses "height:min=32,multiple_of=8" into the axis and its bounds."""
    axis, colon, bounds = text.partition(":")
    if not colon:
        raise ArgumentTypeError(f"expected AXIS:LIMITS, as in height:min=32,multiple_of=8, not '{text}'")
    return axis, parse_named_integers(bounds)


def parse_input(text: str) -> dict[str, object]:
    """Parses "ids=batch,16:int64:0..999" into the input's name and the fields that a config would give it."""
    match = _INPUT_DESCRIPTION.fullmatch(text)
    if not match:
        raise ArgumentTypeError(f"expected [NAME=]SHAPE[:DTYPE][:LOW..HIGH], as in ids=batch,16:int64, not '{text}'")
    axes = [axis for axis in parse_names(match["shape"]) if axis]
    value_range = None
    if match["low"]:
        value_range = [int(end) if end.lstrip("-").isdigit() else float(end) for end in (match["low"], match["high"])]
    return {
        "name": match["name"],
        "shape": [int(axis) if axis.isdigit() else axis for axis in axes],
        "dtype": match["dtype"] or "float32",
        "range": value_range,
    }


def parse_seed(text: str) -> int:
    if not _WHOLE_NUMBER.fullmatch(text):
        raise ArgumentTypeError(f"expected a whole number, not '{text}'")
    return int(text)


def parse_tolerance(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < 1:
            return float(text)
    raise ArgumentTypeError(f"expected a number above 0 and below 1, such as 1e-3, not '{text}'")

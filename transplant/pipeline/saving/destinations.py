"""Checks the output paths that the user asks for, so that a bad one is refused before the slow work."""

from collections.abc import Sequence
from pathlib import Path

from transplant import export
from transplant._support import stamps
from transplant._support.files import check_destinations
from transplant.export import python

_SOURCE_SUFFIXES = (".py", ".cc", ".h")  # A user may have edited such a file by hand.


def files_written_for(path: Path) -> list[Path]:
    """Returns the path itself, and the file that its format puts beside it: a .py file's weights or a C header."""
    if path.suffix == ".py":
        return [path, python.weights_beside(path)]
    if path.suffix == ".cc":
        return [path, path.with_suffix(".h")]
    return [path]


def check_outputs(
    paths: Sequence[Path],
    options: export.Options,
    *,
    input_files: Sequence[Path],
    force: bool,
    weight_bytes: int = 0,
    report_files: Sequence[Path] = (),
) -> None:
    """Refuses a path whose format cannot honour the options, that cannot be written, or that would destroy something.

    Args:
        input_files: The files that are read, which no output may replace.
        force: Allows replacing a source file, or a weights file beside one, that is not transplant's unchanged output.
        weight_bytes: The size of the model's weights as float32, once that is known.
        report_files: Further outputs, which hold no model.
    """
    for path in paths:
        export.check_request(path, options, weight_bytes)

    def is_folder(path: Path) -> bool:
        return path in paths and export.format_of(path).is_folder

    files = [file for path in paths for file in files_written_for(path)]
    check_destinations([*files, *report_files], input_files, is_folder)
    for file in files:
        if file.suffix in _SOURCE_SUFFIXES:
            stamps.check_replaceable(file, force)
        elif file not in paths:
            stamps.check_default_output(
                file, force, "It would hold the weights of the .py file: give that another name"
            )

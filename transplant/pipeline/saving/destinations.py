"""Checks the outputs that the user asks for, before the slow work."""

from collections.abc import Sequence
from pathlib import Path

from transplant import export
from transplant._support import stamps
from transplant._support.files import check_destinations
from transplant.export import python


def files_of(path: Path) -> list[Path]:
    """A saved model's own path, and what lies beside it."""
    beside = {".py": python.weights_beside, ".cc": lambda path: path.with_suffix(".h")}.get(path.suffix)
    return [path, beside(path)] if beside else [path]


def check_outputs(
    paths: Sequence[Path],
    inputs: Sequence[Path],
    options: export.Options,
    weight_bytes: int,
    force: bool,
    reports: Sequence[Path] = (),
) -> None:
    for path in paths:
        export.check_request(path, options, weight_bytes)
    files = [file for path in paths for file in files_of(path)]
    check_destinations([*files, *reports], inputs, lambda path: path in paths and export.format_of(path).is_folder)
    for path in files:
        if path.suffix in (".py", ".cc", ".h"):
            stamps.check_replaceable(path, force)
        elif path not in paths:
            stamps.check_unnamed(path, force, "It would hold the weights of the .py file: give that another name")

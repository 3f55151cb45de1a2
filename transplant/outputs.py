"""Checks the outputs that the user asks for, before the slow work."""

from collections.abc import Sequence
from pathlib import Path

from transplant import export
from transplant.files import check_destinations


def check_outputs(paths: Sequence[Path], inputs: Sequence[Path], options: export.Options, weight_bytes: int) -> None:
    for path in paths:
        export.check_request(path, options, weight_bytes)
    check_destinations(paths, inputs, lambda path: export.format_of(path).is_folder)

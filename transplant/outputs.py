"""Checks the outputs that the user asks for, before the slow work."""

from collections.abc import Sequence
from pathlib import Path

from transplant import export, source
from transplant.errors import TransplantError
from transplant.files import check_destinations


def files_of(path: Path) -> list[Path]:
    """A saved model's own path, and what lies beside it."""
    return [path, source.weights_beside(path)] if path.suffix == ".py" else [path]


def check_outputs(
    paths: Sequence[Path],
    inputs: Sequence[Path],
    options: export.Options,
    weight_bytes: int,
    reports: Sequence[Path] = (),
) -> None:
    for path in paths:
        export.check_request(path, options, weight_bytes)
    files = [file for path in paths for file in files_of(path)]
    check_destinations([*files, *reports], inputs, lambda path: path in paths and export.format_of(path).is_folder)
    for path in paths:
        if path.suffix == ".py" and path.exists() and not source.is_generated(path):
            raise TransplantError(
                f"{path} is not a file that transplant wrote, so it is not replaced. "
                f"Choose another name, such as {path.with_stem(path.stem + '_keras')}."
            )

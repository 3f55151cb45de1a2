"""Imports optional dependencies, such as transformers, which only some commands need."""

import importlib
from types import ModuleType

from transplant.errors import TransplantError, first_line


def import_optional(module: str, purpose: str) -> ModuleType:
    """Import an optional module, or raise an error that says how to install it.

    Args:
        module: The name to import.
        purpose: The subject of the message "... needs PACKAGE", such as "A timm model".
    """
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as problem:
        package = (problem.name or module).partition(".")[0].replace("_", "-").replace("PIL", "pillow")
        raise TransplantError(f"{purpose} needs {package}. Install it with: pip install {package}") from problem
    except Exception as problem:
        raise TransplantError(
            f"{purpose} needs {module}, which is installed but cannot be imported. Its version probably does not fit "
            f"that of another package, so upgrade them together. The error is: {first_line(problem)}"
        ) from problem

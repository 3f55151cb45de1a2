"""Writes a Keras model as Python source (generated code) that needs neither PyTorch nor transplant.

`file.py` is the format's entry point, and `module.py` assembles the text. The steps are:

1. `calls.py` reads the model as a list of layer calls.
2. `constructors.py` finds the call that creates each layer. `library.py` copies the source of the custom layers and
   kernels, and `formulas.py` turns each Formula layer into a class.
3. `blocks.py` groups the calls into blocks by the layers' dotted names.
4. `functions.py` prints one function for each kind of block. `function_body.py` prints the statements.

`text.py` formats literals, names and long lines. This module imports no Keras, so checking a destination stays quick.
"""

from pathlib import Path

from transplant._support import stamps
from transplant.errors import TransplantError

WEIGHTS_SUFFIX = ".weights.h5"
FIRST_LINE = '"""A Keras model, written by transplant.'


def weights_beside(path: Path) -> Path:
    """Returns the path of the weights file that belongs to a generated module."""
    return path.with_suffix(WEIGHTS_SUFFIX)


def is_generated(path: Path) -> bool:
    """Returns whether the file begins as generated code does. Raises TransplantError if it cannot be read."""
    try:
        with path.open(encoding="utf-8", errors="replace") as file:
            return file.readline(200).startswith((stamps.PREFIX, FIRST_LINE))
    except OSError as problem:
        raise TransplantError(f"Cannot read {path}: {problem.strerror}.") from problem

"""Reads the arrays that a user supplies as test inputs, reference outputs or calibration data."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from transplant.errors import TransplantError, first_line


class ArrayFile:
    """The arrays of an .npz file, by name. The single array of an .npy file is named `input_0`.

    Attributes:
        left: The arrays that `take` has not yet removed.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            loaded = np.load(path, allow_pickle=False)
            self.left = {"input_0": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as problem:
            raise TransplantError(f"{path}: Cannot read this as NumPy arrays: {first_line(problem)}") from problem
        self._all_names = list(self.left)

    def take(self, name: str, positional: str) -> np.ndarray:
        """Remove one numeric array and return it in the machine's byte order.

        Args:
            name: The tensor's own name, such as `image`.
            positional: Its name by position, such as `input_0`. If the file has both, this one is used.
        """
        key = positional if positional in self.left else name
        if key not in self.left or getattr(self.left[key], "dtype", np.dtype("O")).kind not in "biufc":
            raise TransplantError(
                f"{self.path} has no numeric array named '{positional}' or '{name}'. It has: "
                f"{', '.join(self._all_names)}."
            )
        array = self.left.pop(key)
        return np.asarray(array.astype(array.dtype.newbyteorder("=")))

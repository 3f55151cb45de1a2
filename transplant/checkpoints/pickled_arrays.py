"""Rebuilds pickled NumPy arrays and scalars from their inert form (see `pickles`), without unpickling them."""

import re

import numpy as np
import torch

from transplant.checkpoints.pickles import InertObject


def as_array(node: object) -> torch.Tensor | None:
    """Return a real or an inert NumPy array of numbers as a tensor, and None for anything else."""
    match node:
        case np.ndarray():
            array = node
        # The names are matched by their ends, because NumPy 2 moved `numpy.core` to `numpy._core`.
        case InertObject(name=str(name), state=(_, shape, InertObject() as dtype, is_fortran, data)):
            if not name.endswith("y._reconstruct"):
                return None
            array = _from_bytes(data, dtype, shape, "F" if is_fortran else "C")
        case InertObject(name=str(name), args=(data, InertObject() as dtype, shape, order)):  # Protocol 5 writes this.
            if not name.endswith("numeric._frombuffer"):
                return None
            array = _from_bytes(data, dtype, shape, order)
        case _:
            return None
    is_plain = array.dtype.kind in "biufc" and array.dtype.name not in ("float128", "complex256")
    return torch.from_numpy(np.array(array, array.dtype.newbyteorder("="), order="C")) if is_plain else None


def as_scalar(node: InertObject) -> object:
    """Return the NumPy number that an inert object stands for, or None if it is something else."""
    match node:
        case InertObject(name=str(name), args=(InertObject() as dtype, data)) if name.endswith("multiarray.scalar"):
            return _from_bytes(data, dtype, (), "C")[()]
    return None


def _from_bytes(data: object, dtype: InertObject, shape: tuple[int, ...], order: object) -> np.ndarray:
    """Build an array from its pickled bytes and its inert dtype. A dtype that is not numeric gives `array(None)`."""
    code = str(dtype.args[0]) if dtype.args else ""
    if not re.fullmatch(r"[biufc]\d\d?", code):
        return np.array(None)
    # Protocol 2 has no type for bytes, and writes them as a call that encodes text.
    text = data.args[0] if isinstance(data, InertObject) and data.args else data
    content = text.encode("latin-1") if isinstance(text, str) else text
    if not isinstance(content, bytes | bytearray):
        raise ValueError("an array holds no bytes")
    numbers = np.frombuffer(content, np.dtype(code).newbyteorder(">" if dtype.state[1] == ">" else "<"))
    return numbers.reshape(shape, order="F" if order == "F" else "C")

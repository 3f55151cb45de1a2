"""Turns NumPy arrays, or the inert notes that stand for them, into tensors."""

import re

import numpy as np
import torch

from transplant.checkpoints.pickles import Inert


def as_array(node: object) -> torch.Tensor | None:
    """None for anything but an array of plain numbers."""
    match node:
        case np.ndarray():
            array = node
        case Inert(name=str(name), state=(_, shape, Inert() as dtype, is_fortran, data)) if name.endswith(
            "y._reconstruct"
        ):
            array = _from_bytes(data, dtype, shape, "F" if is_fortran else "C")
        case Inert(name=str(name), args=(data, Inert() as dtype, shape, order)) if name.endswith("numeric._frombuffer"):
            array = _from_bytes(data, dtype, shape, order)
        case _:
            return None
    is_plain = array.dtype.kind in "biufc" and array.dtype.name not in ("float128", "complex256")
    return torch.from_numpy(np.array(array, array.dtype.newbyteorder("="), order="C")) if is_plain else None


def as_scalar(node: Inert) -> object:
    """The NumPy number that `node` stands for, or else None."""
    match node:
        case Inert(name=str(name), args=(Inert() as dtype, data)) if name.endswith("multiarray.scalar"):
            return _from_bytes(data, dtype, (), "C")[()]
    return None


def _from_bytes(data: object, dtype: Inert, shape: tuple[int, ...], order: object) -> np.ndarray:
    code = str(dtype.args[0]) if dtype.args else ""
    if not re.fullmatch(r"[biufc]\d\d?", code):
        return np.array(None)
    text = data.args[0] if isinstance(data, Inert) and data.args else data  # protocol 2 has no bytes
    content = text.encode("latin-1") if isinstance(text, str) else text
    if not isinstance(content, bytes | bytearray):
        raise ValueError("an array holds no bytes")
    numbers = np.frombuffer(content, np.dtype(code).newbyteorder(">" if dtype.state[1] == ">" else "<"))
    return numbers.reshape(shape, order="F" if order == "F" else "C")

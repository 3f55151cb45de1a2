"""Computes NumPy's functions of dynamic sizes as symbolic numbers, where that is possible.

`np.ceil(x.size(1) / 8)` could become a tensor, but then the model could not use it as a length. As a symbolic number it
can, and it is also exact in TFLite, which has no float64 arithmetic.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from transplant.capture.numpy.conversion import SYMBOLIC_SIZES, map_arguments

PYTHON_OPERATORS: dict[str, Callable[..., Any]] = {  # by the name of the ufunc
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "power": operator.pow,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}


def _round_like_numpy(to_integer: Callable[..., object], number: object) -> object:
    """Rounds a number with one of Python's functions, but gives a float as NumPy does. A symbolic integer stays one."""
    return number if isinstance(number, torch.SymInt) else torch.sym_float(to_integer(number))


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **PYTHON_OPERATORS,
    "absolute": abs,
    "negative": operator.neg,
    "square": lambda size: size * size,
    "sqrt": torch.sym_sqrt,
    "maximum": torch.sym_max,
    "minimum": torch.sym_min,
    "ceil": functools.partial(_round_like_numpy, math.ceil),
    "floor": functools.partial(_round_like_numpy, math.floor),
    "trunc": functools.partial(_round_like_numpy, math.trunc),
    **dict.fromkeys(["rint", "round", "around"], functools.partial(_round_like_numpy, round)),
}
# Each of these reduces a list, such as a shape, by applying a binary function to its items.
_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "prod": operator.mul,
    "sum": operator.add,
    **dict.fromkeys(["max", "amax"], torch.sym_max),
    **dict.fromkeys(["min", "amin"], torch.sym_min),
}


def compute_on_sizes(name: str, args: Sequence[object]) -> object:
    """Computes NumPy's function `name` on Python numbers and dynamic sizes, or on one flat list of them.

    Returns None for any other function or arguments. The caller then computes the result as a tensor.
    """
    if not args:
        return None
    numbers = map_arguments(tuple(args), np.generic, lambda number: number.item())
    first, *others = numbers
    if name in _REDUCTIONS and not others and type(first) in (list, tuple) and _are_numbers(first):
        return functools.reduce(_REDUCTIONS[name], first)
    has_decimals = name in ("round", "around") and bool(others)
    if name in _ELEMENTWISE and _are_numbers(numbers) and not has_decimals:
        return _ELEMENTWISE[name](*numbers)
    return None


def _are_numbers(items: Sequence[object]) -> bool:
    return all(isinstance(item, (int, float, *SYMBOLIC_SIZES)) for item in items)

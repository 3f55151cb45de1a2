"""NumPy on dynamic sizes, where the result can be a size too. It may then give a shape, and is exact in TFLite."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from transplant.capture.numpy.functions import SIZES, mapped

OPERATORS: dict[str, Callable[..., Any]] = {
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


def _rounding(to_whole: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda size: size if isinstance(size, torch.SymInt) else torch.sym_float(to_whole(size))


_OF_NUMBERS: dict[str, Callable[..., Any]] = {
    **OPERATORS,
    "absolute": abs,
    "negative": operator.neg,
    "square": lambda size: size * size,
    "sqrt": torch.sym_sqrt,
    "maximum": torch.sym_max,
    "minimum": torch.sym_min,
    "ceil": _rounding(math.ceil),
    "floor": _rounding(math.floor),
    "trunc": _rounding(math.trunc),
    **dict.fromkeys(["rint", "round", "around"], _rounding(round)),
}
_OF_LISTS: dict[str, Callable[..., Any]] = {
    "prod": operator.mul,
    "sum": operator.add,
    **dict.fromkeys(["max", "amax"], torch.sym_max),
    **dict.fromkeys(["min", "amin"], torch.sym_min),
}


def size_result(name: str, args: Sequence[object]) -> Any:
    """None where the result must be an array."""
    first, *others = numbers = mapped(tuple(args), np.generic, lambda number: number.item()) or [None]
    if name in _OF_LISTS and not others and type(first) in (list, tuple) and _are_numbers(first):
        return functools.reduce(_OF_LISTS[name], first)
    has_decimals = name in ("round", "around") and others
    return _OF_NUMBERS[name](*numbers) if name in _OF_NUMBERS and _are_numbers(numbers) and not has_decimals else None


def _are_numbers(things: Sequence[object]) -> bool:
    return all(isinstance(thing, (int, float, *SIZES)) for thing in things)

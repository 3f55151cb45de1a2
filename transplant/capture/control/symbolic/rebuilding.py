"""Computes a sympy expression from traced numbers, so that the result is a node of the graph too."""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import sympy
import torch

_UNARY: dict[str, Callable[[Any], Any]] = {
    "Not": torch.sym_not,
    "ToFloat": torch.sym_float,
    "CeilToInt": math.ceil,
    "FloorToInt": math.floor,
    "TruncToInt": math.trunc,
    "RoundToInt": round,
    "Abs": abs,
}
_BINARY: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Pow": operator.pow,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), operator.truediv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    "Max": torch.sym_max,
    "Min": torch.sym_min,
    "And": operator.and_,
    "Or": operator.or_,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "StrictLessThan": operator.lt,
    "LessThan": operator.le,
    "StrictGreaterThan": operator.gt,
    "GreaterThan": operator.ge,
}


def can_rebuild(expression: sympy.Basic, numbers: Mapping[sympy.Symbol, object]) -> bool:
    if expression.is_Atom:
        return expression in numbers or not expression.is_Symbol
    is_known = type(expression).__name__ in _UNARY or type(expression).__name__ in _BINARY
    return is_known and all(can_rebuild(operand, numbers) for operand in expression.args)


def rebuilt(expression: sympy.Basic, numbers: Mapping[sympy.Symbol, object]) -> Any:
    """`numbers` holds the traced number that each symbol stands for."""
    if expression.is_Symbol:
        return numbers[expression]
    if expression.is_Atom:
        is_truth = expression in (sympy.true, sympy.false)
        return bool(expression) if is_truth else (int if expression.is_Integer else float)(expression)
    kind, operands = type(expression).__name__, [rebuilt(operand, numbers) for operand in expression.args]
    return _UNARY[kind](*operands) if kind in _UNARY else functools.reduce(_BINARY[kind], operands)

"""Turns a comparison of a float that is computed from one size into a comparison of that size.

    n ** -0.5 > 0.3     ->     n < 12

Python compares in double precision, which TFLite lacks. Where the float only rises or only falls with the size, the
comparison changes its answer once, and a binary search finds where.
"""

import bisect
from collections.abc import Callable
from typing import Any

import sympy

from transplant._support.torch_private import evaluated

_LARGEST_SIZE = 2**31 - 1
_ORDERS = (sympy.Lt, sympy.Le, sympy.Gt, sympy.Ge)
# Each is monotonic in one operand while the others are constants. Those of the second row need a positive operand.
_MONOTONIC = ("Add", "Mul", "Max", "Min", "ToFloat")
_MONOTONIC_IF_POSITIVE = ("FloatPow", "FloatTrueDiv", "IntTrueDiv", "OpaqueUnaryFn_sqrt", "OpaqueUnaryFn_log2")


def as_threshold(comparison: sympy.Basic, least_of: Callable[[sympy.Expr], float]) -> sympy.Basic | None:
    """The equivalent comparison of whole numbers, if there is one. `least_of` gives a whole number's lower bound."""
    steps, part = [], comparison
    while not getattr(part, "is_integer", False):
        variable = [operand for operand in part.args if operand.free_symbols]
        is_known = isinstance(part, _ORDERS) or type(part).__name__ in (*_MONOTONIC, *_MONOTONIC_IF_POSITIVE)
        if len(variable) != 1 or not is_known:
            return None
        steps.append((part, variable[0]))
        part = variable[0]
    size, low = sympy.Symbol("size", integer=True), least_of(part)
    if not 0 <= low < _LARGEST_SIZE:
        return None

    def at(expression: sympy.Basic, number: int) -> Any:
        return evaluated(expression.xreplace({part: size}), {size: number})

    try:
        operands = [operand for step, operand in steps if type(step).__name__ in _MONOTONIC_IF_POSITIVE]
        if any(at(operand, end) < 0 for operand in operands for end in (int(low), _LARGEST_SIZE)):
            return None
        first, sizes = at(comparison, int(low)), range(int(low), _LARGEST_SIZE + 1)
        change = sizes.start + bisect.bisect_left(sizes, True, key=lambda number: at(comparison, number) != first)
    except (ArithmeticError, ValueError):
        return None
    if change > _LARGEST_SIZE:
        return sympy.sympify(bool(first))
    return sympy.Lt(part, change) if first else sympy.Ge(part, change)

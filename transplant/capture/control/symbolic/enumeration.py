"""Proves statements about one dynamic size by evaluating them at every size that can matter.

Interval arithmetic cannot show that `(7 - n % 7) % 7 == 0` implies `n // 7 * 7 == n`. Such expressions are
quasi-linear: past some threshold they are a straight line plus a periodic part. What holds up to the threshold and for
two more periods therefore holds for every size.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import sympy

from transplant.capture.control.symbolic.path_conditions import UNBOUNDED, Facts, Reasoning, Span, symbols_of

_MAX_SIZES = 2**20  # Nothing is proved where more sizes would have to be evaluated.
_NONLINEAR_SIZES = 2**14  # They are evaluated where the path condition rules out all larger ones.
_DIVISIONS = ("FloorDiv", "CleanDiv")
_REMAINDERS = ("Mod", "PythonMod")
_ON_ARRAYS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Pow": operator.pow,
    **dict.fromkeys(_DIVISIONS, operator.floordiv),
    **dict.fromkeys(_REMAINDERS, operator.mod),
    "Max": np.maximum,
    "Min": np.minimum,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "StrictLessThan": operator.lt,
    "LessThan": operator.le,
    "StrictGreaterThan": operator.gt,
    "GreaterThan": operator.ge,
}


class _Growth(NamedTuple):
    """For n >= threshold, the expression is slope * n plus a term that has this period and is at most `offset`."""

    slope: Fraction = Fraction(0)
    offset: Fraction = Fraction(0)
    period: int = 1
    threshold: Fraction = Fraction(0)


def simplified(expression: sympy.Basic, facts: Facts, spans: Mapping[sympy.Symbol, Span]) -> sympy.Basic:
    """Replaces each part of the expression that has only one possible value under the path condition."""
    equal = {fact.lhs: fact.rhs for fact in facts if fact.is_Equality and fact.lhs.is_Symbol and fact.rhs.is_Atom}
    facts = tuple(fact.xreplace(equal) for fact in facts)

    def visit(part: sympy.Basic) -> sympy.Basic:
        symbols = symbols_of(part)
        if len(symbols) == 1:
            (symbol,) = symbols
            own_facts = tuple(fact for fact in facts if symbols_of(fact) == symbols)
            value = _only_value(part, symbol, own_facts, spans.get(symbol, UNBOUNDED))
            if value is not None:
                return value
        if part.is_Atom:
            return part
        operands = tuple(map(visit, part.args))
        quotient = _likely_quotient(*operands) if type(part).__name__ in _DIVISIONS else None
        if quotient and visit(sympy.Eq(operands[0], quotient * operands[1])) is sympy.true:
            return quotient
        return part if operands == part.args else part.func(*operands)

    try:
        return visit(expression.xreplace(equal))
    except (ArithmeticError, AssertionError):  # This is a division by zero, which the path never reaches.
        return expression


def _likely_quotient(dividend: sympy.Expr, divisor: sympy.Expr) -> sympy.Integer | None:
    """The constant that `n // (n // 4)` may be. Such a size comes from the -1 in a reshape."""
    if len(symbols_of(divisor)) != 1 or symbols_of(dividend) != symbols_of(divisor):
        return None
    above, below = (_growth(part) if _can_evaluate(part) else None for part in (dividend, divisor))
    if not above or not below or not below.slope or (above.slope / below.slope).denominator != 1:
        return None
    return sympy.Integer(int(above.slope / below.slope))


@functools.lru_cache(4096)
def _only_value(expression: sympy.Basic, symbol: sympy.Symbol, facts: Facts, span: Span) -> sympy.Basic | None:
    low, high = span
    if not symbol.is_integer or low in UNBOUNDED or not _can_evaluate(expression):
        return None
    facts = tuple(filter(_can_evaluate, facts))
    larger = Reasoning((), [(symbol, (max(low, 0) + _NONLINEAR_SIZES, sympy.oo))])
    if high - low < _NONLINEAR_SIZES or any(larger.truth(fact) is False for fact in facts):
        last = max(low, 0) + _NONLINEAR_SIZES
    else:
        facts = tuple(filter(_growth, facts))  # Leaving out a fact only makes the claim stronger.
        growths = [growth for part in (expression, *facts) if (growth := _growth(part))]
        if not _growth(expression):
            return None
        threshold = max(int(low), *(math.ceil(growth.threshold) for growth in growths))
        last = threshold + 2 * math.lcm(*(growth.period for growth in growths))
    if min(last, high) - low > _MAX_SIZES:
        return None
    sizes = np.arange(int(low), int(min(last, high)) + 1)
    for fact in facts:
        sizes = sizes[_evaluated(fact, sizes)]
    values = np.unique(_evaluated(expression, sizes))
    return sympy.sympify(values.item()) if values.size == 1 else None


@functools.lru_cache(4096)
def _can_evaluate(expression: sympy.Basic) -> bool:
    if expression.is_Atom:
        return bool(expression.is_integer)
    kind = type(expression).__name__
    if kind in (*_DIVISIONS, *_REMAINDERS, "Pow") and not (expression.args[1].is_Integer and expression.args[1] > 0):
        return False
    return (kind in _ON_ARRAYS or kind == "Not") and all(map(_can_evaluate, expression.args))


def _evaluated(expression: sympy.Basic, sizes: np.ndarray) -> Any:
    if expression.is_Atom:
        return sizes if expression.is_Symbol else int(expression)
    operands = [_evaluated(operand, sizes) for operand in expression.args]
    if isinstance(expression, sympy.Not):
        return ~operands[0]
    return functools.reduce(_ON_ARRAYS[type(expression).__name__], operands)


@functools.lru_cache(4096)
def _growth(expression: sympy.Basic) -> _Growth | None:
    """None for an expression that is not quasi-linear."""
    if expression.is_Atom:
        return _Growth(slope=Fraction(1)) if expression.is_Symbol else _Growth(offset=Fraction(abs(int(expression))))
    kind, parts = type(expression).__name__, [part for operand in expression.args if (part := _growth(operand))]
    if len(parts) < len(expression.args) or kind == "Pow":
        return None
    period, threshold = math.lcm(*(part.period for part in parts)), max(part.threshold for part in parts)
    offset = sum((part.offset for part in parts), Fraction(0))
    slopes = [part.slope for part in parts]
    if kind == "Add":
        return _Growth(sum(slopes, Fraction(0)), offset, period, threshold)
    if kind == "Mul":
        if len(parts) > 2 or not expression.args[0].is_Integer:
            return None
        factor = int(expression.args[0])
        return _Growth(factor * slopes[1], abs(factor) * parts[1].offset, period, threshold)
    if kind in (*_DIVISIONS, *_REMAINDERS):
        divisor = int(expression.args[1])
        period *= (slopes[0] * period / divisor).denominator
        if kind in _REMAINDERS:
            return _Growth(Fraction(0), Fraction(divisor), period, threshold)
        return _Growth(slopes[0] / divisor, parts[0].offset / divisor + 1, period, threshold)
    # A comparison, a maximum or a minimum settles once the difference of the slopes outweighs the offsets.
    gaps = [abs(one - other) for one in slopes for other in slopes if one != other]
    if gaps:
        threshold = max(threshold, offset / min(gaps) + 1)
    slope = {"Max": max(slopes), "Min": min(slopes)}.get(kind, Fraction(0))
    return _Growth(slope, offset, period, threshold)

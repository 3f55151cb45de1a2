"""What is known of the symbolic numbers on the path that is being traced, and what follows from it."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping

import sympy

from transplant._support.torch_private import ValueRanges, bound_sympy

Facts = tuple[sympy.Basic, ...]
Point = dict[sympy.Symbol, sympy.Expr]
Span = tuple[float, float]
UNBOUNDED: Span = (-sympy.oo, sympy.oo)
_ERRORS = (ArithmeticError, AssertionError, AttributeError, KeyError, NotImplementedError, TypeError, ValueError)


def parts_of(fact: sympy.Basic) -> Facts:
    if isinstance(fact, sympy.Not) and isinstance(fact.args[0], sympy.Or):
        fact = sympy.And(*map(sympy.Not, fact.args[0].args))
    return tuple(part for whole in fact.args for part in parts_of(whole)) if isinstance(fact, sympy.And) else (fact,)


def negation(condition: sympy.Basic) -> sympy.Basic:
    """sympy would turn `not v > 0` into `v <= 0`, which is false for NaN."""
    is_order = condition.is_Relational and not isinstance(condition, sympy.Eq | sympy.Ne)
    may_be_nan = is_order and not all(symbol.is_integer for symbol in condition.free_symbols)
    return sympy.Not(condition, evaluate=False) if may_be_nan else sympy.Not(condition)


@functools.lru_cache(16384)
def symbols_of(expression: sympy.Basic) -> frozenset[sympy.Symbol]:
    return frozenset(expression.free_symbols)


def is_linear(relation: sympy.Basic) -> bool:
    """Whether it compares sums of plain symbols."""
    terms = (term for side in relation.args for term in sympy.Add.make_args(side))
    return bool(relation.is_Relational) and all(term.as_coeff_Mul()[1].is_Atom for term in terms)


class Reasoning:
    """`spans` are the ranges that hold on every path."""

    def __init__(self, facts: Facts, spans: Iterable[tuple[sympy.Symbol, Span]]) -> None:
        self.facts, self.spans, self.truth = facts, dict(spans), functools.cache(self._truth)
        self.fixed: dict[sympy.Expr, sympy.Expr] = {}
        self.not_negative: list[sympy.Expr] = []
        for fact in self.facts:
            if fact.is_Relational and (difference := fact.lhs - fact.rhs).is_integer:
                self._learn(fact.rel_op, difference)
                if fact.is_Equality and fact.rhs.is_number:
                    self.fixed[fact.lhs] = fact.rhs
        self.fixed |= {symbol: sympy.Integer(low) for symbol, (low, high) in self.spans.items() if low == high}

    def _learn(self, sign: str, difference: sympy.Expr) -> None:
        if sign == "!=":
            low, high = self.span(difference)
            sign = ">" if low == 0 else "<" if high == 0 else sign
        terms = {">=": [difference], ">": [difference - 1], "<=": [-difference], "<": [-difference - 1]}
        for term in terms.get(sign, [difference, -difference] * (sign == "==")):
            offset, scaled = term.as_coeff_Add()
            factor, symbol = scaled.as_coeff_Mul()
            if not symbol.is_Symbol:
                self.not_negative.append(term)
                continue
            (low, high), limit = self.spans[symbol], -offset / factor
            low, high = (max(low, sympy.ceiling(limit)), high) if factor > 0 else (low, min(high, sympy.floor(limit)))
            self.spans[symbol] = (low, high) if low <= high else self.spans[symbol]

    def span(self, number: sympy.Expr) -> Span:
        """The least and the most that a whole number can be."""
        with contextlib.suppress(*_ERRORS):
            number = number.xreplace(self.fixed)
        low, high = self._plain_span(number)
        summands = _summands(number)
        for term in (term for term in self.not_negative if _summands(term) & summands):
            low, high = max(low, self._plain_span(number - term)[0]), min(high, self._plain_span(number + term)[1])
        return low, high

    def _plain_span(self, number: sympy.Expr) -> Span:
        return _span_of(number, tuple((symbol, self.spans[symbol]) for symbol in symbols_of(number)))

    def _truth(self, question: sympy.Basic) -> bool | None:
        if question in (sympy.true, sympy.false) or question in self.facts:
            return question is not sympy.false
        if sympy.Not(question) in self.facts or negation(question) in self.facts:
            return False
        if isinstance(question, sympy.Not):
            return None if (inner := self.truth(question.args[0])) is None else not inner
        if isinstance(question, sympy.And | sympy.Or):
            answers, decisive = set(map(self.truth, question.args)), isinstance(question, sympy.Or)
            return decisive if decisive in answers else None if None in answers else not decisive
        if not question.is_Relational or not (difference := question.lhs - question.rhs).is_integer:
            return None
        low, high = self.span(difference)
        signs = {sign for sign, is_possible in ((-1, low < 0), (0, low <= 0 <= high), (1, high > 0)) if is_possible}
        answers = {bool(type(question)(sign, 0)) for sign in signs}
        return answers.pop() if len(answers) == 1 else None


_cached_reasoning = functools.lru_cache(1024)(Reasoning)


def reasoning_about(expression: sympy.Basic, facts: Facts, spans: Mapping[sympy.Symbol, Span]) -> Reasoning:
    """Reasons from those facts that share a symbol with the expression."""
    symbols = symbols_of(expression)
    related = tuple(fact for fact in facts if symbols_of(fact) & symbols)
    own_spans = ((symbol, spans.get(symbol, UNBOUNDED)) for symbol in symbols.union(*map(symbols_of, related)))
    return _cached_reasoning(related, frozenset(own_spans))


@functools.lru_cache(16384)
def _span_of(number: sympy.Expr, spans: tuple[tuple[sympy.Symbol, Span], ...]) -> Span:
    if number.is_number:
        return number, number
    try:
        ranges = {
            symbol: ValueRanges.unknown_int() & ValueRanges(*_as_torch(span))
            if symbol.is_integer
            else ValueRanges.unknown()
            for symbol, span in spans
        }
        return value_range_from(bound_sympy(number, ranges))
    except _ERRORS:
        return UNBOUNDED


def _summands(number: sympy.Expr) -> set[sympy.Expr]:
    return {term.as_coeff_Mul()[1] for term in sympy.Add.make_args(number) if not term.is_Number}


def _as_torch(span: Span) -> Iterator[sympy.Expr]:
    whole = ValueRanges.unknown_int()
    for limit, endless in zip(span, (whole.lower, whole.upper), strict=True):
        yield endless if limit in UNBOUNDED else sympy.Integer(limit)


def value_range_from(ranges: ValueRanges) -> Span:
    low, high = (limit if limit.is_Integer and abs(limit) < 2**62 else None for limit in (ranges.lower, ranges.upper))
    return UNBOUNDED[0] if low is None else low, UNBOUNDED[1] if high is None else high


def value_at(expression: sympy.Basic, point: Point) -> sympy.Basic | None:
    try:
        return expression.xreplace(point)
    except _ERRORS:
        return None


def moved_to_hold(point: Point, fact: sympy.Basic, earlier: Facts, spans: Mapping[sympy.Symbol, Span]) -> Point:
    """A point nearby at which this fact holds too, if one is found. Numbers that come from values move first."""
    if value_at(fact, point) is not sympy.false:
        return point
    symbols = sorted((symbol for symbol in fact.free_symbols if symbol.is_integer), key=str, reverse=True)
    marks = [value_at(side, point) for side in (*fact.args, *fact.atoms(sympy.Integer))]
    near = {int(mark) + step for mark in marks if mark is not None and mark.is_Integer for step in (-1, 0, 1)}
    for group in [*([symbol] for symbol in symbols), symbols] if symbols else []:
        related = [fact, *(other for other in earlier if other.free_symbols.intersection(group))]
        start, (low, high) = int(point[group[0]]), spans.get(group[0], UNBOUNDED)
        wanted = near | {
            *range(start - 32, start + 65),
            *range(9),
            *(int(start * 2.0**power) for power in range(-12, 20)),
        }
        for number in sorted((number for number in wanted if low <= number <= high), key=lambda n: abs(n - start)):
            moved = point | dict.fromkeys(group, sympy.Integer(number))
            if all(value_at(other, moved) is not sympy.false for other in related):
                return moved
    return point

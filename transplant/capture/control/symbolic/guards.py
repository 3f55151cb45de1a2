"""Answers the questions that PyTorch's shape rules ask about symbolic sizes, in place of export.

Export answers by the example and remembers the answer for good. Neither will do on a side that the example does not
take, so there the answer is that of other sizes, for which the side's conditions hold.
"""

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from transplant._support.patches import patched
from transplant._support.torch_private import ShapeEnv, SymNode, is_from_values
from transplant.capture import locations
from transplant.capture.control.signals import Pinned, Refusal
from transplant.capture.control.symbolic.axes import TracedAxes
from transplant.capture.control.symbolic.enumeration import simplified
from transplant.capture.control.symbolic.numbers import SYMBOLIC
from transplant.capture.control.symbolic.path_conditions import (
    Facts,
    Point,
    Reasoning,
    Span,
    is_linear,
    moved_to_hold,
    parts_of,
    reasoning_about,
    symbols_of,
    value_at,
    value_range_from,
)

_LONGEST_EXPRESSION = 24
_PLAIN_SIZE = 5040  # for one that comes from values: large, unlike any fixed size, and with many divisors


@dataclass
class Stretch:
    """The operators after one marker."""

    facts: Facts
    is_conditional: bool
    where: str  # the file and line at which it begins


class GuardEvaluator:
    """It stays with its shape environment, so that it also answers when the graph is traced again."""

    def __init__(self, environment: ShapeEnv, axes: TracedAxes, note_assumption: Callable[[sympy.Basic], None]) -> None:
        self.environment, self.axes, self.note_assumption = environment, axes, note_assumption
        self.facts: Facts = ()
        self.is_conditional = False
        self.spans: dict[sympy.Symbol, Span] = {}
        self.example: Point = dict(axes.example)
        self._assumed: list[sympy.Basic] | None = None  # during a dry run
        self.names: dict[sympy.Expr, torch.SymInt] = {}  # of the sizes with long expressions
        self.chosen: set[sympy.Symbol] = set()  # the numbers that a branch picks among a few constants
        self.stretches: list[Stretch] = []
        self.is_tracing_again = False
        self._witness: tuple[Facts, Point] = (), {}
        self._exports_answer = environment.evaluate_expr
        environment.evaluate_expr, environment.judge = self._answer, self
        self.see_new_symbols()
        self.spans |= axes.spans

    def see_new_symbols(self) -> None:
        """Later, export may narrow a range for a reason that holds on one side only."""
        known = self.environment.var_to_range
        for symbol in itertools.islice(reversed(known), len(known) - len(self.spans)):
            self.spans.setdefault(symbol, value_range_from(known[symbol]))

    def shortened(self, size: torch.SymInt) -> torch.SymInt:
        """A symbol in place of a long expression. Each later size would hold that, and sympy takes minutes over it."""
        expression = size.node.expr
        parts = list(sympy.preorder_traversal(expression))
        if len(parts) <= _LONGEST_EXPRESSION and all(part.is_integer for part in parts):
            return size
        if expression not in self.names:
            self.names[expression] = name = torch.scalar_tensor(size, dtype=torch.int64).item()
            self.see_new_symbols()
            self.spans[name.node.expr] = self.reasoning(expression, () if self.is_conditional else None).span(
                expression
            )
            if (usual := value_at(expression, self.example)) is not None and usual.is_Integer:
                self.example[name.node.expr] = usual
                # Like an axis of an input, it is taken to be no special case in a shape rule.
                self.environment.constrain_symbol_range(name.node.expr, min(int(usual), 2), sys.maxsize - 1)
        return self.names[expression]

    def spelled_out(self, expression: sympy.Basic) -> sympy.Basic:
        for long, name in reversed(self.names.items()):
            expression = expression.xreplace({name.node.expr: long})
        return expression

    def assume(self, fact: sympy.Basic) -> None:
        self.facts += tuple(part for part in parts_of(fact) if part not in self.facts and part.free_symbols)

    def reasoning(self, about: sympy.Basic, facts: Facts | None = None) -> Reasoning:
        return reasoning_about(about, self.facts if facts is None else facts, self.spans)

    def truth(self, question: sympy.Basic, facts: Facts | None = None) -> bool | None:
        return self.reasoning(question, facts).truth(question)

    def decide(self, question: sympy.Basic) -> bool | None:
        """Like `truth`, but with more effort, since an open condition of the model's costs a branch."""
        answer = self.axes.decide(question, self.facts, self.spans)
        if answer is None and (long := self.spelled_out(question)) != question:
            return self.axes.decide(long, tuple(map(self.spelled_out, self.facts)), self.spans)
        return answer

    def least(self, number: sympy.Expr) -> float:
        """A lower bound of a whole number on this path, without the help of the declared bounds."""
        return reasoning_about(number, self.facts, self.axes.without_bounds(self.spans)).span(number)[0]

    def simplified(self, expression: sympy.Basic, facts: Facts) -> sympy.Basic:
        """Replaces the parts that these facts leave only one value, without the help of the declared bounds."""
        facts = tuple(map(self.spelled_out, facts))
        return simplified(self.spelled_out(expression), facts, self.axes.without_bounds(self.spans))

    @contextlib.contextmanager
    def supposing(self, facts: Sequence[sympy.Basic]) -> Iterator[list[sympy.Basic]]:
        """For a dry run of an operator under further facts. Gives the list of what its shape rule assumes."""
        before = self.facts, self.is_conditional
        self.is_conditional, self._assumed = True, []
        for fact in facts:
            self.assume(fact)
        try:
            yield self._assumed
        finally:
            (self.facts, self.is_conditional), self._assumed = before, None

    def note_guess(self, condition: sympy.Basic) -> None:
        """A shape rule goes on as if this condition held, although the path condition does not imply it."""
        if self._assumed is not None:
            self._assumed.append(condition)
            self.assume(condition)

    def resume(self, marker: int) -> None:
        if self.is_tracing_again:
            self.facts, self.is_conditional = self.stretches[marker].facts, self.stretches[marker].is_conditional

    @locations.relay
    def _answer(
        self,
        question: sympy.Basic,
        hint: object = None,
        fx_node: object = None,
        size_oblivious: bool = False,
        fallback_value: bool | None = None,
        **options: object,
    ) -> sympy.Basic:
        from_values = is_from_values(question)
        if not symbols_of(question) or not (from_values or self.is_conditional):
            return self._exports_answer(question, hint, fx_node, size_oblivious, fallback_value, **options)
        if not question.is_Boolean and not question.is_Relational:
            return self._number(question)
        known = self.truth(question)
        if known is None and self._assumed is None:
            known = self.environment._maybe_evaluate_static(question)
        if known is not None or (from_values and fallback_value is not None):
            return sympy.sympify(fallback_value if known is None else bool(known))
        if from_values and isinstance(question, sympy.Eq | sympy.Ne) and not question.rhs.is_number:
            self.note_guess(sympy.Eq(*question.args))
            return sympy.sympify(question.is_Equality)  # an operator checks that two sizes fit
        answer = value_at(question, self._plain_point(question))
        if answer not in (sympy.true, sympy.false) or not all(symbol.is_integer for symbol in symbols_of(question)):
            raise Refusal(f"calls an operator that must know whether {question}, and that depends on the inputs")
        self.note_guess(question if answer else sympy.Not(question))
        if not from_values and self._assumed is None:
            self.note_assumption(question if answer else sympy.Not(question))
        return answer

    def _number(self, number: sympy.Expr) -> sympy.Expr:
        low, high = self.reasoning(number).span(number)
        if number.is_integer and low == high:
            return low
        if undecided := [s for s in number.free_symbols & self.chosen if len(set(self.reasoning(s).span(s))) > 1]:
            raise Pinned(min(undecided, key=str))
        if (fixed := number.xreplace(self.reasoning(number).fixed)).is_number:
            return fixed
        if is_from_values(number):
            raise Refusal("needs a fixed number, and gets one that depends on a tensor's values")
        raise Refusal("needs a fixed number, and gets a dynamic size", "Give that axis a number.")

    def _plain_point(self, question: sympy.Basic) -> Point:
        def completed(point: Point, expression: sympy.Basic) -> Point:
            return point | {symbol: self._plain(symbol) for symbol in expression.free_symbols - point.keys()}

        done, point = self._witness if self.facts[: len(self._witness[0])] == self._witness[0] else ((), {})
        for place in range(len(done), len(self.facts)):
            fact = self.facts[place]
            point = moved_to_hold(completed(point, fact), fact, self.facts[:place], self.spans)
        self._witness = self.facts, point
        return completed(point, question)

    def _plain(self, symbol: sympy.Symbol) -> sympy.Expr:
        if symbol in self.example:
            return self.example[symbol]
        low, high = self.spans.get(symbol) or value_range_from(self.environment.var_to_range[symbol])
        return sympy.Integer(max(low, min(_PLAIN_SIZE, high - 1 if high > 2 else high)))


@contextlib.contextmanager
def checks_by_guard_evaluator() -> Iterator[None]:
    """An operator's demand on its sizes is taken as met. If it is not, the operator fails when it runs."""
    exports_check = SymNode.expect_true

    @locations.relay
    def expect_true(node: SymNode, *place: Any) -> bool:
        judge: GuardEvaluator | None = getattr(node.shape_env, "judge", None)
        if judge is None or not (judge.is_conditional or is_from_values(node.expr)) or not node.expr.free_symbols:
            return bool(exports_check(node, *place))
        known = judge.truth(node.expr)
        if known is None:
            judge.note_guess(node.expr)
        if known is None and (node.expr.is_Equality or is_linear(node.expr)):  # the others would only slow things
            judge.assume(node.expr)
        return known is not False

    with patched(SymNode, "expect_true", expect_true):
        yield


def expression_of(number: object) -> sympy.Basic:
    is_symbolic = isinstance(number, SYMBOLIC)
    return number.node.expr if is_symbolic else sympy.sympify(number)  # type: ignore[attr-defined]

"""Evaluates the guards of PyTorch's shape rules under the current path condition, in place of export.

A *guard* is a predicate on symbolic sizes that a shape rule needs an answer to, such as "is this axis 1, so that it
broadcasts?". Export answers with the example's sizes, and treats that answer as true from then on. Neither is right in
an arm that the example does not take. With an example of length 9:

    if n > 256:
        y = F.avg_pool1d(x, 128)        # The shape rule checks that the input is long enough.

    export:             9 is too short, so the trace fails.
    GuardEvaluator:     `n > 256` implies that it is long enough.

Where the path condition implies no answer, the guard is evaluated at a *witness*: sizes near the example's for which
the path condition holds. Outside all branches, export still answers the guards on the inputs' sizes.
"""

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import sympy
import torch

from transplant._support.patches import patched
from transplant._support.torch_private import ShapeEnv, SymNode, is_data_dependent, symbols_of
from transplant.capture import locations
from transplant.capture.control.signals import NeedsSpecialization, TraceRefusal
from transplant.capture.control.symbolic.axes import TracedAxes
from transplant.capture.control.symbolic.enumeration import simplify_by_enumeration
from transplant.capture.control.symbolic.numbers import expression_of
from transplant.capture.control.symbolic.path_conditions import (
    IntegerRange,
    PathCondition,
    RangeAnalysis,
    SymbolValues,
    analysis_for,
    conjuncts,
    integer_range_from,
    is_linear,
    satisfy_nearby,
    value_at,
)

_MAX_EXPRESSION_NODES = 24  # A size with a longer expression is abbreviated.
# The witness of a data-dependent size. It is large, unlike any usual fixed size, and has many divisors.
_GENERIC_SIZE = 5040


@dataclass
class TraceSegment:
    """Describes the operators between one marker in the graph and the next.

    Attributes:
        facts: The path condition under which the operators were traced.
        is_conditional: Whether they lie inside a branch or a loop.
        where: The file and line of the model at which the segment begins.
    """

    facts: PathCondition
    is_conditional: bool
    where: str


class GuardEvaluator:
    """Holds the path condition, and evaluates guards under it.

    It replaces `ShapeEnv.evaluate_expr`, and stays installed after the trace. So it also answers when the graph is
    traced again for `run_decompositions`. There, each marker operator restores the path condition of its segment.

    Args:
        environment: The shape environment of the running export.
        axes: The inputs' dynamic axes.
        note_assumption: Is called with each guard on the inputs' sizes that only the witness has answered.

    Attributes:
        facts: The current path condition.
        is_conditional: Whether the running code is inside a branch or a loop.
        ranges: The range that each symbol has on every path.
        example: The value that each input size and each abbreviation has in the example.
        choice_symbols: The integers that a branch picks among a few constants, as in `k = 3 if c else 5`.
        segments: The segments of the graph. A marker operator holds an index into this list.
        is_retracing: Whether the first trace has ended.
    """

    def __init__(self, environment: ShapeEnv, axes: TracedAxes, note_assumption: Callable[[sympy.Basic], None]) -> None:
        self.environment = environment
        self.axes = axes
        self.facts: PathCondition = ()
        self.is_conditional = False
        self.ranges: dict[sympy.Symbol, IntegerRange] = {}
        self.example: SymbolValues = dict(axes.example)
        self.choice_symbols: set[sympy.Symbol] = set()
        self.segments: list[TraceSegment] = []
        self.is_retracing = False
        self._note_assumption = note_assumption
        self._abbreviations: dict[sympy.Expr, torch.SymInt] = {}  # By the long expression that each one stands for.
        self._dry_run_guesses: list[sympy.Basic] | None = None  # It is a list only during a dry run.
        self._last_witness: tuple[PathCondition, SymbolValues] = (), {}

        self._evaluate_by_export = environment.evaluate_expr
        environment.evaluate_expr = self._evaluate
        environment.guard_evaluator = self
        self.record_new_symbols()
        self.ranges |= axes.ranges

    def record_new_symbols(self) -> None:
        """Copy the ranges of the symbols that export has created since the last call.

        They must be copied at once, because export may later narrow a range for a reason that holds in one arm only.
        """
        export_ranges = self.environment.var_to_range
        new_count = len(export_ranges) - len(self.ranges)
        for symbol in itertools.islice(reversed(export_ranges), new_count):
            self.ranges.setdefault(symbol, integer_range_from(export_ranges[symbol]))

    def abbreviate(self, size: torch.SymInt) -> torch.SymInt:
        """Return a new symbol in place of a size whose expression is long or contains floats, or else the size itself.

        Each later size would contain the long expression, and sympy takes minutes over the results.
        """
        expression = expression_of(size)
        nodes = list(sympy.preorder_traversal(expression))
        if len(nodes) <= _MAX_EXPRESSION_NODES and all(node.is_integer for node in nodes):
            return size
        if expression not in self._abbreviations:
            # A round trip through a tensor makes export create a symbol, and the graph compute its value.
            self._abbreviations[expression] = torch.scalar_tensor(size, dtype=torch.int64).item()
            symbol = expression_of(self._abbreviations[expression])
            self.record_new_symbols()
            # Other arms reuse the abbreviation, so its range must not rest on the facts of this arm.
            facts = () if self.is_conditional else self.facts
            self.ranges[symbol] = self.range_of(expression, facts)
            example_value = value_at(expression, self.example)
            if example_value is not None and example_value.is_Integer:
                self.example[symbol] = example_value
                # As for an input's axis, shape rules may then leave out their special cases for 0 and 1.
                self.environment.constrain_symbol_range(symbol, min(int(example_value), 2), sys.maxsize - 1)
        return self._abbreviations[expression]

    def expand_abbreviations(self, expression: sympy.Basic) -> sympy.Basic:
        """Undo `abbreviate`. The newest abbreviation goes first, since it may contain older ones."""
        for long_expression, abbreviation in reversed(self._abbreviations.items()):
            expression = expression.xreplace({expression_of(abbreviation): long_expression})
        return expression

    def assume(self, fact: sympy.Basic) -> None:
        """Add a fact to the path condition."""
        self.facts += tuple(part for part in conjuncts(fact) if part not in self.facts and part.free_symbols)

    def _analysis(self, expression: sympy.Basic, facts: PathCondition | None = None) -> RangeAnalysis:
        return analysis_for(expression, self.facts if facts is None else facts, self.ranges)

    def range_of(self, number: sympy.Expr, facts: PathCondition | None = None) -> IntegerRange:
        """Return the bounds of an integer expression under these facts, which default to the path condition."""
        return self._analysis(number, facts).range_of(number)

    def truth_value(self, predicate: sympy.Basic, facts: PathCondition | None = None) -> bool | None:
        """Decide a predicate by interval analysis, or return None. The facts default to the path condition."""
        return self._analysis(predicate, facts).truth_value(predicate)

    def decide(self, predicate: sympy.Basic) -> bool | None:
        """Decide one of the model's own predicates under the path condition, or return None.

        An open predicate costs a branch, so this tries harder than `truth_value`: it enumerates sizes, and looks inside
        abbreviations. It also records the declared bounds that the answer rests on.
        """
        answer = self.axes.decide(predicate, self.facts, self.ranges)
        if answer is not None:
            return answer
        expanded = self.expand_abbreviations(predicate)
        if expanded == predicate:
            return None
        return self.axes.decide(expanded, tuple(map(self.expand_abbreviations, self.facts)), self.ranges)

    def lower_bound(self, number: sympy.Expr) -> float:
        """Return a lower bound of an integer on this path, without the help of the declared bounds."""
        return analysis_for(number, self.facts, self.axes.without_bounds(self.ranges)).range_of(number)[0]

    def simplify(self, expression: sympy.Basic, facts: PathCondition) -> sympy.Basic:
        """Replace the parts that these facts leave only one value, without the help of the declared bounds."""
        facts = tuple(map(self.expand_abbreviations, facts))
        return simplify_by_enumeration(
            self.expand_abbreviations(expression), facts, self.axes.without_bounds(self.ranges)
        )

    @contextlib.contextmanager
    def dry_run(self, extra_facts: Sequence[sympy.Basic]) -> Iterator[list[sympy.Basic]]:
        """Let an operator's shape rule run under extra facts, and restore the path condition afterwards.

        Yields:
            A list that collects the conditions that the shape rule takes for true without proof.
        """
        facts_before = self.facts
        was_conditional = self.is_conditional
        self.is_conditional = True
        self._dry_run_guesses = []
        for fact in extra_facts:
            self.assume(fact)
        try:
            yield self._dry_run_guesses
        finally:
            self.facts = facts_before
            self.is_conditional = was_conditional
            self._dry_run_guesses = None

    @property
    def is_dry_run(self) -> bool:
        return self._dry_run_guesses is not None

    def note_guess(self, condition: sympy.Basic) -> None:
        """During a dry run, record and assume a condition that a shape rule takes for true without proof."""
        if self._dry_run_guesses is not None:
            self._dry_run_guesses.append(condition)
            self.assume(condition)

    def resume_segment(self, marker: int) -> None:
        """While the graph is traced again, restore the path condition of the segment that begins at this marker."""
        if self.is_retracing:
            segment = self.segments[marker]
            self.facts = segment.facts
            self.is_conditional = segment.is_conditional

    @locations.relay
    @locations.tracer_internal
    def _evaluate(
        self, expression: sympy.Basic, *arguments: object, fallback_value: bool | None = None, **options: object
    ) -> sympy.Basic:
        """Return the constant that a guard or a number has on this path. This replaces `ShapeEnv.evaluate_expr`.

        The other arguments differ between releases of PyTorch, and are only passed on.

        Raises:
            TraceRefusal: The guard cannot be evaluated, or the number has no single value.
            NeedsSpecialization: The number would have a single value after one more branch.
        """
        reads_values = is_data_dependent(expression)
        if not symbols_of(expression) or not (reads_values or self.is_conditional):
            return self._evaluate_by_export(expression, *arguments, fallback_value=fallback_value, **options)
        if not expression.is_Boolean and not expression.is_Relational:
            return self._constant_value(expression)

        proved = self.truth_value(expression)
        if proved is None and not self.is_dry_run:
            proved = self.environment._maybe_evaluate_static(expression)
        if proved is not None:
            return sympy.sympify(bool(proved))
        if reads_values and fallback_value is not None:  # The shape rule has an answer that is always safe.
            return sympy.sympify(fallback_value)
        if reads_values and isinstance(expression, sympy.Eq | sympy.Ne) and not expression.rhs.is_number:
            # An operator checks that two sizes fit. They are taken to be equal, and the operator fails otherwise.
            self.note_guess(sympy.Eq(*expression.args))
            return sympy.sympify(expression.is_Equality)

        answer = value_at(expression, self._witness(expression))
        if answer not in (sympy.true, sympy.false) or not all(symbol.is_integer for symbol in symbols_of(expression)):
            raise TraceRefusal(f"calls an operator that must know whether {expression}, which depends on the inputs")
        guess = expression if answer else sympy.Not(expression)
        self.note_guess(guess)
        if not reads_values and not self.is_dry_run:
            self._note_assumption(guess)
        return answer

    def _constant_value(self, number: sympy.Expr) -> sympy.Expr:
        """Return the only value that a number can have on this path, for an operator that takes no symbolic one."""
        low, high = self.range_of(number)
        if number.is_integer and low == high:
            return low
        for symbol in sorted(number.free_symbols & self.choice_symbols, key=str):
            low, high = self.range_of(symbol)
            if low != high:
                raise NeedsSpecialization(symbol)
        value = number.xreplace(self._analysis(number).constants)
        if value.is_number:
            return value
        if is_data_dependent(number):
            raise TraceRefusal("needs a fixed number, but gets one that depends on a tensor's values")
        raise TraceRefusal("needs a fixed number, but gets a dynamic size", "Give that axis a fixed size.")

    def _witness(self, guard: sympy.Basic) -> SymbolValues:
        """Return values for the symbols of the guard and of the path condition, which try to satisfy the latter.

        The search takes one fact at a time. So if the path condition has only grown, it goes on from its last result.
        """

        def with_defaults(values: SymbolValues, expression: sympy.Basic) -> SymbolValues:
            missing = expression.free_symbols - values.keys()
            return values | {symbol: self._default_value(symbol) for symbol in missing}

        satisfied, values = self._last_witness
        if self.facts[: len(satisfied)] != satisfied:
            satisfied = ()
            values = {}
        for index in range(len(satisfied), len(self.facts)):
            fact = self.facts[index]
            values = satisfy_nearby(with_defaults(values, fact), fact, self.facts[:index], self.ranges)
        self._last_witness = self.facts, values
        return with_defaults(values, guard)

    def _default_value(self, symbol: sympy.Symbol) -> sympy.Expr:
        """Return a symbol's value in the example, or else one in its range that is unlikely to be a special case."""
        if symbol in self.example:
            return self.example[symbol]
        low, high = self.ranges.get(symbol) or integer_range_from(self.environment.var_to_range[symbol])
        below_the_maximum = high - 1 if high > 2 else high
        return sympy.Integer(max(low, min(_GENERIC_SIZE, below_the_maximum)))


def evaluator_of(environment: ShapeEnv) -> GuardEvaluator | None:
    """Return the evaluator that is installed in a shape environment. A straight-line trace has none."""
    return getattr(environment, "guard_evaluator", None)


@contextlib.contextmanager
def checks_by_guard_evaluator() -> Iterator[None]:
    """Send the size checks of operators (`torch._check`) to the `GuardEvaluator`, while this context is open.

    Export would take a check inside one arm for a fact on every path. Here, a check that the path condition leaves open
    is taken as met on the current path only. If it is not met, the operator fails when it runs.
    """
    check_by_export = SymNode.expect_true

    @locations.relay
    def expect_true(node: SymNode, *file_and_line: object) -> bool:
        guards = evaluator_of(node.shape_env)
        if guards is None or not (guards.is_conditional or is_data_dependent(node.expr)) or not node.expr.free_symbols:
            return bool(check_by_export(node, *file_and_line))
        proved = guards.truth_value(node.expr)
        if proved is not None:
            return proved
        guards.note_guess(node.expr)
        if node.expr.is_Equality or is_linear(node.expr):  # Other facts would only slow the analysis down.
            guards.assume(node.expr)
        return True

    with patched(SymNode, "expect_true", expect_true):
        yield

"""Holds what is special about a loop that stays a loop although its count is constant.

Such a loop could be unrolled, and the code after it would then see plain numbers and fixed shapes. It must see the same
after the traced loop. So whatever changes by a fixed step in each iteration is worked out in closed form:

    steps, done = [], 0
    while done < 300:                       count:          100
        steps.append(f(done))       ->      len(steps):     0 + 100 * 1
        done += 3                           done:           0 + 100 * 3

A loop for which that is not enough is unrolled by a later attempt. `capture/long_loops.py` finds the candidates.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import sympy

from transplant.capture import locations
from transplant.capture.attempt import LONG_LOOP_ITERATIONS
from transplant.capture.control.symbolic.numbers import expression_of
from transplant.capture.locations import Location

_MIN_NESTED_ITERATIONS = 8  # A loop that is long only together with the loops around or inside it needs this many.
_ITERATION = sympy.Dummy("iteration", integer=True)  # It counts from 0.


@dataclass
class ConstantLoops:
    """Tells the interpreter which loops of constant count to keep, and records which of them are being traced.

    Attributes:
        candidates: The locations of the loops that the eager runs have found long.
        counters: The integers that the kept loops around the running code carry, such as their indices.
        is_in_dynamic_loop: Whether the running code is inside a loop whose count depends on the inputs.
        has_traced_any: Whether one of the candidates has become a loop of the graph.
    """

    candidates: frozenset[Location]
    counters: frozenset[sympy.Symbol] = field(default=frozenset(), init=False)
    is_in_dynamic_loop: bool = field(default=False, init=False)
    has_traced_any: bool = field(default=False, init=False)

    def is_long(self, count: int, location: Location | None = None) -> bool:
        """Return whether this many items are worth a loop at this location, which defaults to the running line.

        Inside a dynamic loop, the eager runs may have seen many repeats just because the example is long. So only the
        count itself is trusted there.
        """
        if not self.candidates or count < _MIN_NESTED_ITERATIONS:
            return False
        if count >= LONG_LOOP_ITERATIONS:
            return True
        if location is None:
            location = [frame for frame in locations.model_frames() if locations.is_user_file(frame[0])][-1]
        return location in self.candidates and not self.is_in_dynamic_loop

    def depend_on_a_counter(self, numbers: Iterable[object]) -> bool:
        """Return whether one of these plain or symbolic numbers is computed from one of the `counters`."""
        return bool(self.counters) and any(self.counters & expression_of(number).free_symbols for number in numbers)


class Progression(NamedTuple):
    """An integer or a length that a loop changes by the same `step` in each iteration."""

    start: sympy.Expr
    step: sympy.Expr

    def at(self, iteration: sympy.Expr | int) -> sympy.Expr:
        """Return its value at the start of this iteration."""
        return self.start + iteration * self.step


def values_in_last_iteration(
    has_next: sympy.Basic, progressions: dict[sympy.Symbol, Progression]
) -> dict[sympy.Symbol, sympy.Expr] | None:
    """Return the value that each symbol has at the start of a loop's last iteration, or None if that is not known.

    It is known if the loop's condition compares a linear function of the iteration's number with a constant. The truth
    of such a condition can change only at the function's root.

    Args:
        has_next: The condition for another iteration, as the body computes it from the symbols.
        progressions: How the symbols change. The loop runs at least once.
    """
    condition = has_next.xreplace({symbol: each.at(_ITERATION) for symbol, each in progressions.items()})
    if not condition.is_Relational or condition.free_symbols != {_ITERATION}:
        return None
    offset, multiple = sympy.expand(condition.lhs - condition.rhs).as_coeff_Add()
    slope = multiple / _ITERATION
    if not (slope.is_Integer and slope != 0 and offset.is_Integer):
        return None
    root = max(int(-offset // slope), 0)
    for last in (0, root, root + 1):
        if condition.xreplace({_ITERATION: sympy.Integer(last)}) is sympy.false:
            return {symbol: each.at(last) for symbol, each in progressions.items()}
    return None

"""Searches for axis sizes that violate a guard.

A guard is a condition on the dynamic sizes that held during the trace, such as `height > 64`. It comes either from the
user's code or from the shape rule of a PyTorch operator. Sizes that violate it are where the captured graph is most
likely to be wrong, so the model and the graph are compared there. The search tries likely sizes and solves nothing, so
it may miss a violation.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping

import sympy

from transplant._support.torch_private import evaluate_expression
from transplant.capture.trace.export import Exported, Guard
from transplant.reference.samples import Sizes
from transplant.spec.model import Bounds

_MAX_COMBINATIONS = 2000
_MAX_SCANNED_SIZE = 1024
# A network with strides may reject the nearest size, so the nearest multiples of these numbers are offered too.
_ROUND_STEPS = (1, 2, 8, 32)


def is_violated(trace: Exported, guard: Guard, sizes: Sizes) -> bool:
    """Returns whether the guard's condition is false at these sizes. One that cannot be evaluated counts as true."""
    try:
        return not evaluate_expression(guard.condition, {symbol: sizes[axis] for symbol, axis in trace.axes.items()})
    except (ArithmeticError, AssertionError, NameError, TypeError, ValueError):
        return False


def is_threshold(guard: Guard) -> bool:
    """Returns whether the guard is an inequality."""
    return isinstance(guard.condition, sympy.Lt | sympy.Le | sympy.Gt | sympy.Ge)


def find_violations(trace: Exported, guard: Guard, start: Sizes, bounds: Mapping[str, Bounds]) -> Iterator[Sizes]:
    """Yields sizes within the bounds that violate the guard, those nearest to `start` first.

    It first changes one axis at a time. For a guard of the user's code that may not be enough: the model reaches the
    guard only where its earlier guards still hold, as in `if h > w and h * w > 5000`. If no change of one axis reaches
    it, several axes are changed together.
    """
    earlier_guards = []
    if guard.is_from_user_code:
        earlier_guards = [other for other in trace.guards[: trace.guards.index(guard)] if other.is_from_user_code]

    def reaches_guard(sizes: Sizes) -> bool:
        return not any(is_violated(trace, other, sizes) for other in earlier_guards)

    has_reached_guard = False
    for axis in _axes_in(trace, [guard]):
        for sizes in _violations_along(axis, trace, guard, start, bounds):
            has_reached_guard = has_reached_guard or reaches_guard(sizes)
            yield sizes
    if has_reached_guard or not guard.is_from_user_code:
        return

    axes = _axes_in(trace, [guard, *earlier_guards])
    if not axes:
        return
    likely_sizes = [_candidate_sizes(axis, [guard, *earlier_guards], start, bounds, scan=False) for axis in axes]
    combinations = sorted(itertools.islice(itertools.product(*likely_sizes), _MAX_COMBINATIONS), key=math.prod)
    all_equal = [(size,) * len(axes) for size in _candidate_sizes(axes[0], [guard], start, bounds, scan=True)]

    def is_wanted(sizes: Sizes) -> bool:
        is_allowed = all(bounds[axis].allows(sizes[axis]) for axis in axes)
        return is_allowed and is_violated(trace, guard, sizes) and reaches_guard(sizes)

    for rows in (combinations, all_equal):
        candidates = ({**start, **dict(zip(axes, row, strict=True))} for row in rows)
        yield from itertools.islice(filter(is_wanted, candidates), 2)


def _violations_along(
    axis: str, trace: Exported, guard: Guard, start: Sizes, bounds: Mapping[str, Bounds]
) -> Iterator[Sizes]:
    """Changes one axis alone, and yields the nearest violation that is a multiple of each of `_ROUND_STEPS`."""

    def violates(size: int) -> bool:
        return is_violated(trace, guard, {**start, axis: size})

    sizes = _candidate_sizes(axis, [guard], start, bounds, scan=guard.is_from_user_code)
    if is_threshold(guard) and not guard.is_from_user_code:
        # Right at its threshold, a shape rule's two cases agree. So sizes whose neighbours violate it too come first.
        sizes.sort(key=lambda size: not (violates(size - 1) and violates(size + 1)))
    for step in _ROUND_STEPS:
        found = next((size for size in sizes if size % step == 0 and violates(size)), None)
        if found is not None:
            yield {**start, axis: found}
        elif step == 1:
            return  # No size at all violates the guard.


def _axes_in(trace: Exported, guards: Iterable[Guard]) -> list[str]:
    """Returns the names of the dynamic axes that these guards mention."""
    symbols = {symbol for guard in guards for symbol in guard.condition.free_symbols}
    return sorted({axis for symbol, axis in trace.axes.items() if symbol in symbols})


def _candidate_sizes(
    axis: str, guards: list[Guard], start: Sizes, bounds: Mapping[str, Bounds], scan: bool
) -> list[int]:
    """Returns the allowed sizes of one axis at which a guard is likely to change, nearest to its `start` first.

    They are the neighbours of the start, its half and its double, the other axes' sizes, and the neighbours of each
    number in the guards. With `scan`, all small sizes, further doublings and the axis' maximum are added.
    """
    size = start[axis]
    multiple = bounds[axis].multiple_of
    candidates = {size - multiple, size + multiple, size // 2, size * 2, *start.values()}
    constants = {abs(int(number)) for guard in guards for number in guard.condition.atoms(sympy.Integer)}
    for constant in constants:
        for near in (constant - 1, constant, constant + 1):
            candidates.add(near + -near % multiple)  # This rounds up to the next multiple.
    if scan:
        candidates.update(range(1, _MAX_SCANNED_SIZE + 1))
        candidates.update(size * 2**power for power in range(16))
        candidates.add(bounds[axis].max or size)
    return sorted(filter(bounds[axis].allows, candidates), key=lambda other: (abs(other - size), other))

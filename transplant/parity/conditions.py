"""Finds sizes at which a condition that export recorded does not hold."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping

import sympy

from transplant._support.torch_private import evaluated
from transplant.capture.trace.export import Exported, Guard
from transplant.reference.samples import Sizes
from transplant.spec.model import Bounds

_MAX_COMBINATIONS = 2000


def fails(exported: Exported, guard: Guard, sizes: Sizes) -> bool:
    try:
        return not evaluated(guard.condition, {symbol: sizes[axis] for symbol, axis in exported.axes.items()})
    except (ArithmeticError, AssertionError, NameError, TypeError, ValueError):
        return False


def is_threshold(guard: Guard) -> bool:
    return isinstance(guard.condition, sympy.Lt | sympy.Le | sympy.Gt | sympy.Ge)


def breaking(exported: Exported, guard: Guard, start: Sizes, bounds: Mapping[str, Bounds]) -> Iterator[Sizes]:
    """Sizes within the bounds, near `start`: with one axis moved, the nearest and then rounder ones; then several."""
    earlier = [other for other in exported.guards[: exported.guards.index(guard)] if other.is_users and guard.is_users]

    def is_reached(sizes: Sizes) -> bool:
        """The model asks this condition only where those before it hold."""
        return not any(fails(exported, other, sizes) for other in earlier)

    is_done = False
    for axis in _axes_of(exported, [guard]):
        moves = [{**start, axis: size} for size in _candidates(axis, [guard], start, bounds, scan=guard.is_users)]
        if is_threshold(guard) and not guard.is_users:  # At the threshold itself, a shape rule's two cases agree.
            moves.sort(
                key=lambda move: not all(fails(exported, guard, {**move, axis: move[axis] + by}) for by in (-1, 1))
            )
        for step in (1, 2, 8, 32):
            if sizes := next((move for move in moves if move[axis] % step == 0 and fails(exported, guard, move)), None):
                is_done = is_done or is_reached(sizes)
                yield sizes
            elif step == 1:
                break
    if is_done or not guard.is_users:
        return
    axes = _axes_of(exported, [guard, *earlier])
    near = [_candidates(axis, [guard, *earlier], start, bounds, scan=False) for axis in axes]
    combined = sorted(itertools.islice(itertools.product(*near), _MAX_COMBINATIONS), key=math.prod)
    alike = [[size] * len(axes) for axis in axes[:1] for size in _candidates(axis, [guard], start, bounds, scan=True)]
    for rows in (combined, alike):
        together = ({**start, **dict(zip(axes, row, strict=True))} for row in rows)
        allowed = (move for move in together if all(bounds[axis].allow(move[axis]) for axis in axes))
        yield from itertools.islice((move for move in allowed if fails(exported, guard, move) and is_reached(move)), 2)


def _axes_of(exported: Exported, guards: Iterable[Guard]) -> list[str]:
    symbols = {symbol for guard in guards for symbol in guard.condition.free_symbols}
    return sorted({axis for symbol, axis in exported.axes.items() if symbol in symbols})


def _candidates(axis: str, guards: list[Guard], start: Sizes, bounds: Mapping[str, Bounds], scan: bool) -> list[int]:
    size, unit = start[axis], bounds[axis].multiple_of
    numbers = {abs(int(number)) for guard in guards for number in guard.condition.atoms(sympy.Integer)}
    wanted = {size - unit, size + unit, size // 2, size * 2, *start.values()}
    wanted |= {near + -near % unit for number in numbers for near in (number - 1, number, number + 1)}
    if scan:
        wanted |= {*range(1, 1025), *(size * 2**power for power in range(16)), bounds[axis].max or size}
    return sorted(filter(bounds[axis].allow, wanted), key=lambda other: (abs(other - size), other))

"""The order in which ways of capturing a model are tried.

An `Attempt` is immutable, and says everything about one try. When it is refused, `_next_attempts` proposes others from
the refusal's type. A fault of ours is no refusal, and ends the search at once.
"""

import bisect
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

import sympy

from transplant._support.stages import debug
from transplant.capture.attempt import (
    Attempt,
    CaptureMode,
    MergedAxes,
    NeedsExactSlices,
    NeedsInterpreter,
    NeedsSeparatePaths,
    NoMapping,
    SizeDependent,
    UnlikeEdge,
)
from transplant.capture.control.floats import NeedsExactFloats
from transplant.capture.control.symbolic.axes import axis_symbol
from transplant.capture.control.symbolic.enumeration import simplified
from transplant.capture.state.lifted import MoreState
from transplant.errors import InternalError, UnsupportedError, first_line
from transplant.parity.branches import OtherPath
from transplant.parity.plan import Plan
from transplant.parity.training import UnlikeTraining
from transplant.reference import samples
from transplant.spec.model import Input, axis_sizes

_MAX_ATTEMPTS = 48  # Each of the 32 kinds of state that a model may have can cost one.
_MAX_OTHER_SIZES = 3
_MULTIPLES = (2, 3, 4, 7, 8, 14, 16, 32, 64, 128)


def first_plan(plan: Callable[[Attempt], Plan], inputs: dict[str, Input], has_caches: Callable[[], bool]) -> Plan:
    """Tries attempts, depth first, until one gives a plan. Raises the most telling refusal if none does."""
    waiting, outcomes = [Attempt()], dict[Attempt, UnsupportedError]()
    while waiting and len(outcomes) < _MAX_ATTEMPTS:
        attempt = waiting.pop(0)
        if attempt in outcomes:
            continue
        try:
            result = plan(attempt)
        except InternalError:
            raise
        except UnsupportedError as refusal:
            debug(f"Capturing {attempt}: {type(refusal).__name__}: {first_line(refusal)}")
            outcomes[attempt] = refusal
            if _is_a_discovery(refusal):
                waiting.clear()  # The alternatives were proposed without knowing this.
            waiting[:0] = _next_attempts(attempt, refusal, inputs, has_caches())
        else:
            debug(f"Capturing {attempt}: done")
            return result
    raise _most_telling(outcomes, inputs)


def _is_a_discovery(refusal: UnsupportedError) -> bool:
    return isinstance(refusal, MoreState | NeedsExactFloats | NeedsExactSlices | UnlikeTraining | NoMapping)


def _next_attempts(
    attempt: Attempt, refusal: UnsupportedError, inputs: dict[str, Input], has_caches: bool
) -> Iterator[Attempt]:
    """The attempts that may avoid this refusal, best first."""
    match refusal:
        case NoMapping():
            return
        case MoreState(request=request):
            yield replace(attempt, state=attempt.state | request, sizes=())
            return
        case NeedsExactFloats(state=names):
            yield replace(attempt, has_exact_floats=True, state=replace(attempt.state, exact=names))
            return
        case NeedsExactSlices():
            yield replace(attempt, has_exact_slices=True)
            return
        case UnlikeTraining():
            yield replace(attempt, keeps_training_noise=False)
            return
        case NeedsSeparatePaths(origin=origin):
            yield replace(attempt, kept_apart=attempt.kept_apart | {origin})
        case MergedAxes():
            unequal = (sizes for sizes in samples.other_sizes(inputs) if len({1, *sizes.values()}) > len(sizes))
            for sizes in [*itertools.islice(unequal, _MAX_OTHER_SIZES), axis_sizes(inputs)]:
                yield replace(attempt, sizes=tuple(sizes.items()))
            return
        case OtherPath(sizes=sizes) if (
            not attempt.sizes and not attempt.minima and sizes.keys() == axis_sizes(inputs).keys()
        ):
            # A shape rule had a special case for the example, such as a feature map of one pixel.
            if samples.is_small(inputs, sizes) and 1 not in sizes.values():
                yield replace(attempt, sizes=tuple(sizes.items()))
        case UnlikeEdge() if attempt.mode is CaptureMode.EVERY_PATH:
            yield replace(attempt, mode=CaptureMode.USUAL_PATHS)
    is_at_own_sizes = dict(attempt.sizes) in ({}, axis_sizes(inputs))
    if attempt.mode is CaptureMode.ONE_PATH and (is_at_own_sizes or isinstance(refusal, NeedsInterpreter)):
        yield replace(attempt, mode=CaptureMode.EVERY_PATH)
    if not is_at_own_sizes:
        return
    if isinstance(refusal, OtherPath) and refusal.may_be_a_slice:
        yield replace(attempt, has_exact_slices=True)
    if attempt.mode is not CaptureMode.ONE_PATH and has_caches and not attempt.minima:
        yield replace(attempt, is_warm=True)
    if not attempt.is_warm and (minima := _minima_avoiding(refusal, inputs)):
        yield replace(attempt, mode=CaptureMode.ONE_PATH, minima=tuple(sorted((dict(attempt.minima) | minima).items())))


def _minima_avoiding(refusal: UnsupportedError, inputs: dict[str, Input]) -> dict[str, int]:
    """Where the model is refused only for sizes below the example's, a minimum leaves those out."""
    sizes = axis_sizes(inputs)
    if isinstance(refusal, OtherPath):
        moved = {axis: refusal.sizes[axis] for axis in sizes if refusal.sizes[axis] != sizes[axis]}
        is_below = all(size < sizes[axis] for axis, size in moved.items())
        return {axis: size + 1 for axis, size in moved.items()} if is_below else {}
    axis, bounds = _bounds_deciding(refusal, inputs)
    return {axis: bounds["min"]} if bounds.keys() == {"min"} else {}


def _bounds_deciding(refusal: UnsupportedError, inputs: dict[str, Input]) -> tuple[str, dict[str, int]]:
    """An axis, and its widest bounds around the example within which the refused condition is always true."""
    condition = refusal.condition if isinstance(refusal, SizeDependent) else None
    if condition is None or len(condition.free_symbols) != 1:
        return "", {}
    axis = str(*condition.free_symbols)
    if axis not in axis_sizes(inputs):
        return "", {}
    symbol, size = axis_symbol(axis), axis_sizes(inputs)[axis]

    def holds(low: int, high: float = sympy.oo, *facts: sympy.Basic) -> bool:
        return simplified(condition, facts, {symbol: (low, high)}) is sympy.true

    if holds(size):
        return axis, {"min": _first(1, size, holds)}
    for unit in _MULTIPLES:
        if size % unit == 0 and holds(1, sympy.oo, sympy.Eq(sympy.Mod(symbol, unit), 0)):
            return axis, {"multiple_of": unit}
    low, high = (
        _first(1, size, lambda low: holds(low, size)),
        _first(size, 2**20, lambda high: not holds(size, high)) - 1,
    )
    bounds = {"min": low, "max": high} if low > 1 else {"max": high}
    return (axis, bounds) if high > low else ("", {})


def _first(low: int, high: int, is_reached: Callable[[int], bool]) -> int:
    return low + bisect.bisect_left(range(low, high), True, key=is_reached)


def _most_telling(outcomes: dict[Attempt, UnsupportedError], inputs: dict[str, Input]) -> UnsupportedError:
    """The last refusal of the model as the user gave it: at its own sizes, unwarmed and without a minimum of ours."""
    plain = [
        refusal
        for attempt, refusal in outcomes.items()
        if not attempt.minima and not attempt.is_warm and dict(attempt.sizes) in ({}, axis_sizes(inputs))
    ]
    last = list(outcomes.values())[-1]
    refusal = last if isinstance(last, NoMapping) else plain[-1]
    axis, bounds = _bounds_deciding(refusal, inputs)
    if bounds:
        limits = ", ".join(f"{name}: {number}" for name, number in bounds.items())
        refusal.args = (f"{refusal} This bound would avoid that branch: axes: {{{axis}: {{{limits}}}}}.",)
    return refusal

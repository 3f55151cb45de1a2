"""Decides in which order the ways of capturing a model are tried.

An `Attempt` is immutable, and holds all settings of one try. The first has the defaults, which are the cheapest. When
an attempt is refused, `next_attempts` proposes others from the type of the refusal:

    refusal               the next attempt
    NoMapping             none
    NeedsUnrolling        unrolls those long loops
    NeedsMoreState        lifts that state too
    NeedsExactFloats      carries Python floats in float64
    NeedsExactSlices      clamps the bounds of every slice
    TrainingModeMismatch  leaves out the random operators of training mode
    MergedAxes            traces at sizes at which the axes differ
    NeedsSeparatePaths    keeps the arms of that branch apart, and then the fallbacks
    PathMismatch          traces at the sizes at which the graph was wrong, and then the fallbacks
    UnmergeableEdgeCase   turns edge cases into run-time errors, and then the fallbacks
    any other             the fallbacks: the interpreter, exact slices, filled caches, a minimum for an axis

An `InternalError` is a bug in transplant and no refusal, so it ends the search at once. `--debug` prints the outcome of
each attempt.

A model with long loops is searched for twice, if need be. The first search keeps those loops, which only saves time and
layers. So whatever stops it, the second search unrolls them, and its outcome alone decides.
"""

import bisect
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import sympy

from transplant._support.notes import Note, NoteKind
from transplant._support.stages import debug
from transplant.build.builder import build
from transplant.capture import locations
from transplant.capture.attempt import (
    Attempt,
    CaptureMode,
    MergedAxes,
    NeedsExactSlices,
    NeedsInterpreter,
    NeedsSeparatePaths,
    NeedsUnrolling,
    NoMapping,
    SizeDependent,
    UnmergeableEdgeCase,
)
from transplant.capture.control.floats import NeedsExactFloats
from transplant.capture.control.symbolic.axes import axis_symbol
from transplant.capture.control.symbolic.enumeration import simplify_by_enumeration
from transplant.capture.locations import Location
from transplant.capture.state.lifted import NeedsMoreState
from transplant.errors import InternalError, UnsupportedError, first_line
from transplant.parity.capture_checks.size_guards import PathMismatch
from transplant.parity.capture_checks.training_mode import TrainingModeMismatch
from transplant.parity.plan import Plan
from transplant.reference import samples
from transplant.registry.layout import Layout
from transplant.spec.model import Input, axis_sizes

MAX_ATTEMPTS = 48  # Each of the 32 phases that a model's state may have can cost one.
_MAX_OTHER_SIZES = 3
_MAX_SUGGESTED_SIZE = 2**20
_COMMON_MULTIPLES = (2, 3, 4, 7, 8, 14, 16, 32, 64, 128)  # the values that are tried for a `multiple_of` bound
# These refusals tell a fact about the model that holds for every attempt.
_DISCOVERIES = (NeedsMoreState, NeedsExactFloats, NeedsExactSlices, NeedsUnrolling, TrainingModeMismatch, NoMapping)


class _SuggestedBounds(NamedTuple):
    """Bounds for one dynamic axis, under the keys that a config uses: "min", "max" and "multiple_of"."""

    axis: str
    limits: dict[str, int]


def first_plan(
    plan: Callable[[Attempt], Plan],
    inputs: dict[str, Input],
    has_caches: Callable[[], bool],
    long_loops: frozenset[Location] = frozenset(),
) -> Plan:
    """Return the plan of the first attempt that succeeds. Those that keep the long loops come first.

    Args:
        plan: Carries out one attempt, or raises a refusal.
        inputs: The descriptions of the model's inputs.
        has_caches: Tells whether a call leaves something in the model. The answer may change when more state is found.
        long_loops: The locations of the loops that should stay loops.

    Raises:
        UnsupportedError: No attempt succeeded. This is the refusal that helps the user most.
    """
    if not long_loops:
        return _search(Attempt(), plan, inputs, has_caches)
    try:
        return _checked(_search(Attempt(CaptureMode.EVERY_PATH, long_loops=long_loops), plan, inputs, has_caches))
    except Exception as problem:  # Even a bug must not stop a model that converts unrolled. The note names it.
        note = _note_on_unrolling(problem, long_loops)
    debug(note.text)
    unrolled = _search(Attempt(), plan, inputs, has_caches)
    unrolled.notes.append(note)
    return unrolled


def _note_on_unrolling(problem: Exception, long_loops: frozenset[Location]) -> Note:
    """Return the note that says which loops are unrolled, and what has stopped the search that kept them."""
    loops = problem.loops if isinstance(problem, NeedsUnrolling) else long_loops
    where = ", ".join(locations.describe([loop], with_code=False) for loop in sorted(loops))
    reason = re.split(r"(?<=\.) (?=[A-Z])", first_line(problem))[0]  # Any advice after it is meant for a refusal.
    return Note(NoteKind.GRAPH, f"The long loop at {where} is unrolled. {reason}")


def _checked(plan: Plan) -> Plan:
    """Return a plan with kept loops, or refuse it now if it would fail later, when it is too late to unroll them.

    An index that was a constant is now computed in the graph. There it may overflow, as in `2**i`, or reach a mapping
    that takes only constants.
    """
    if not plan.ground_truth.spec_agrees(plan.ground_truth.example):
        raise UnsupportedError("As a loop, it could not be shown to give the model's results.")
    build([plan.build_input], Layout.CHANNELS_LAST)
    return plan


def _search(
    first: Attempt, plan: Callable[[Attempt], Plan], inputs: dict[str, Input], has_caches: Callable[[], bool]
) -> Plan:
    """Try the attempts that follow from the first, depth first and each only once, until one gives a plan."""
    pending = [first]
    refusals: dict[Attempt, UnsupportedError] = {}
    while pending and len(refusals) < MAX_ATTEMPTS:
        attempt = pending.pop(0)
        if attempt in refusals:
            continue
        try:
            result = plan(attempt)
        except InternalError:
            raise
        except UnsupportedError as refusal:
            debug(f"Capturing {attempt}: {type(refusal).__name__}: {first_line(refusal)}")
            refusals[attempt] = refusal
            if isinstance(refusal, _DISCOVERIES):
                pending.clear()  # Those attempts were proposed without knowing this, so they would fail too.
            pending[:0] = next_attempts(attempt, refusal, inputs, has_caches())
        else:
            debug(f"Capturing {attempt}: done")
            return result
    raise _refusal_to_report(refusals, inputs)


def next_attempts(
    attempt: Attempt, refusal: UnsupportedError, inputs: dict[str, Input], has_caches: bool
) -> Iterator[Attempt]:
    """Yield the attempts that may avoid this refusal, the best one first. The module's docstring has the table."""
    match refusal:
        case NoMapping():
            return
        case NeedsUnrolling(loops=loops):
            if attempt.long_loops - loops:
                yield replace(attempt, long_loops=attempt.long_loops - loops)
            return
        case NeedsMoreState(request=request):
            # The new state may have axes of its own, so sizes that were chosen without it are dropped.
            yield replace(attempt, state=attempt.state | request, sizes=())
            return
        case NeedsExactFloats(state=names):
            yield replace(attempt, has_exact_floats=True, state=replace(attempt.state, float64_names=names))
            return
        case NeedsExactSlices():
            yield replace(attempt, has_exact_slices=True)
            return
        case TrainingModeMismatch():
            yield replace(attempt, keeps_training_noise=False)
            return
        case MergedAxes():
            # If the axes must really be equal, the other sizes fail. The last attempt then accepts that they are.
            distinct_sizes = filter(_are_distinct_and_above_one, samples.other_sizes(inputs))
            for sizes in [*itertools.islice(distinct_sizes, _MAX_OTHER_SIZES), axis_sizes(inputs)]:
                yield replace(attempt, sizes=tuple(sizes.items()))
            return
        case NeedsSeparatePaths(origin=origin):
            yield replace(attempt, unmerged_branches=attempt.unmerged_branches | {origin})
        case PathMismatch(sizes=sizes) if not attempt.sizes and not attempt.minima:
            # A shape rule may have had a special case for the example, such as a feature map of one pixel.
            has_same_axes = sizes.keys() == axis_sizes(inputs).keys()
            if has_same_axes and samples.is_small(inputs, sizes) and 1 not in sizes.values():
                yield replace(attempt, sizes=tuple(sizes.items()))
        case UnmergeableEdgeCase() if attempt.mode is CaptureMode.EVERY_PATH:
            yield replace(attempt, mode=CaptureMode.USUAL_PATHS)
    yield from _fallback_attempts(attempt, refusal, inputs, has_caches)


def _fallback_attempts(
    attempt: Attempt, refusal: UnsupportedError, inputs: dict[str, Input], has_caches: bool
) -> Iterator[Attempt]:
    """Yield the general remedies that apply, in order: the interpreter, exact slices, filled caches, and a minimum.

    An attempt at other sizes than the example's may have failed just because of those sizes. So it gets no remedy,
    except the interpreter if the refusal asks for that.
    """
    is_at_example_sizes = _is_at_example_sizes(attempt, inputs)
    if attempt.mode is CaptureMode.ONE_PATH and (is_at_example_sizes or isinstance(refusal, NeedsInterpreter)):
        yield replace(attempt, mode=CaptureMode.EVERY_PATH)
    if not is_at_example_sizes:
        return
    if isinstance(refusal, PathMismatch) and refusal.may_be_a_slice:
        yield replace(attempt, has_exact_slices=True)
    # Code that fills a cache may be untraceable, while the code that reads it is not.
    if attempt.mode is not CaptureMode.ONE_PATH and has_caches and not attempt.minima:
        yield replace(attempt, is_warm=True)
    if attempt.is_warm:
        return
    new_minima = _minima_avoiding(refusal, inputs)
    if new_minima:
        # The new bound may decide the model's only condition, so a single path is worth trying again.
        minima = dict(attempt.minima) | new_minima
        mode = CaptureMode.EVERY_PATH if attempt.long_loops else CaptureMode.ONE_PATH
        yield replace(attempt, mode=mode, minima=tuple(sorted(minima.items())))


def _are_distinct_and_above_one(sizes: dict[str, int]) -> bool:
    """Return whether no two axes have the same size, and none has size 1."""
    return len(set(sizes.values())) == len(sizes) and 1 not in sizes.values()


def _is_at_example_sizes(attempt: Attempt, inputs: dict[str, Input]) -> bool:
    """Return whether an attempt traces at the example's sizes, either by default or because it names those."""
    return not attempt.sizes or dict(attempt.sizes) == axis_sizes(inputs)


def _minima_avoiding(refusal: UnsupportedError, inputs: dict[str, Input]) -> dict[str, int]:
    """Return lower bounds that exclude the sizes which caused a refusal, by axis.

    The result is empty unless those sizes all lie below the example's. Other kinds of bound are never added without
    asking, but only suggested in the final error.
    """
    example_sizes = axis_sizes(inputs)
    if isinstance(refusal, PathMismatch):
        changed = {axis: refusal.sizes[axis] for axis, size in example_sizes.items() if refusal.sizes[axis] != size}
        if all(size < example_sizes[axis] for axis, size in changed.items()):
            return {axis: size + 1 for axis, size in changed.items()}
        return {}
    bounds = _bounds_avoiding(refusal, inputs)
    if bounds and bounds.limits.keys() == {"min"}:
        return {bounds.axis: bounds.limits["min"]}
    return {}


def _bounds_avoiding(refusal: UnsupportedError, inputs: dict[str, Input]) -> _SuggestedBounds | None:
    """Return the widest bounds around the example within which the condition behind a refusal is always true.

    A minimum alone is preferred, then a multiple, and then a range. For an example of 8, `n >= 6` gives a minimum of 6,
    `n % 4 == 0` gives a multiple of 4, and `n <= 20` gives a maximum of 20.

    Returns None unless the refusal has a condition on exactly one axis, which more sizes than the example's meet.
    """
    condition = refusal.condition if isinstance(refusal, SizeDependent) else None
    if condition is None or len(condition.free_symbols) != 1:
        return None
    axis = str(*condition.free_symbols)
    if axis not in axis_sizes(inputs):
        return None
    symbol = axis_symbol(axis)
    size = axis_sizes(inputs)[axis]

    def holds_between(low: int, high: float, *assumptions: sympy.Basic) -> bool:
        """Return whether the condition is provably true for every size from `low` to `high`, given the assumptions."""
        return simplify_by_enumeration(condition, assumptions, {symbol: (low, high)}) is sympy.true

    if holds_between(size, sympy.oo):
        return _SuggestedBounds(axis, {"min": _first_true(1, size, lambda low: holds_between(low, sympy.oo))})
    for multiple in _COMMON_MULTIPLES:
        if size % multiple == 0 and holds_between(1, sympy.oo, sympy.Eq(sympy.Mod(symbol, multiple), 0)):
            return _SuggestedBounds(axis, {"multiple_of": multiple})
    lowest = _first_true(1, size, lambda low: holds_between(low, size))
    highest = _first_true(size, _MAX_SUGGESTED_SIZE, lambda high: not holds_between(size, high)) - 1
    if highest <= lowest:
        return None
    return _SuggestedBounds(axis, {"min": lowest, "max": highest} if lowest > 1 else {"max": highest})


def _first_true(start: int, stop: int, predicate: Callable[[int], bool]) -> int:
    """Return the first number in `range(start, stop)` for which the predicate is true, or `stop` if there is none.

    This is a binary search, so the predicate must stay true once it has become true.
    """
    return start + bisect.bisect_left(range(start, stop), True, key=predicate)


def _refusal_to_report(refusals: dict[Attempt, UnsupportedError], inputs: dict[str, Input]) -> UnsupportedError:
    """Choose the refusal to show when all attempts have failed, and add a bound to its message if one would avoid it.

    A missing mapping is shown if that ended the search. Otherwise it is the last refusal of the model as the user gave
    it: at the example's sizes, with unfilled caches, and without a minimum of ours.
    """
    refusal = list(refusals.values())[-1]
    if not isinstance(refusal, NoMapping):
        as_given = [
            attempt
            for attempt in refusals
            if not attempt.minima and not attempt.is_warm and _is_at_example_sizes(attempt, inputs)
        ]
        refusal = refusals[as_given[-1]]
    bounds = _bounds_avoiding(refusal, inputs)
    if bounds:
        limits = ", ".join(f"{name}: {number}" for name, number in bounds.limits.items())
        refusal.args = (f"{refusal} This bound would avoid that branch: axes: {{{bounds.axis}: {{{limits}}}}}.",)
    return refusal

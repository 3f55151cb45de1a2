"""Which refusal leads to which next attempt at capture, and when the search ends."""

from dataclasses import replace

import pytest
import sympy

from transplant.capture.attempt import (
    Attempt,
    CaptureMode,
    MergedAxes,
    NeedsExactSlices,
    NeedsInterpreter,
    NeedsSeparatePaths,
    NoMapping,
    UnmergeableEdgeCase,
)
from transplant.capture.control.floats import NeedsExactFloats
from transplant.capture.control.symbolic.axes import axis_symbol
from transplant.capture.state.lifted import NeedsMoreState, StateRequest
from transplant.errors import InternalError, SpecError, UnsupportedError
from transplant.parity.capture_checks.size_guards import PathMismatch
from transplant.parity.capture_checks.training_mode import TrainingModeMismatch
from transplant.pipeline.sources.strategies import MAX_ATTEMPTS, first_plan, next_attempts
from transplant.spec.model import Input

pytestmark = pytest.mark.unit

INPUTS = {"x": Input([3, "h", "w"], [3, 8, 8])}
H = axis_symbol("h")
FIRST = Attempt()
INTERPRETED = Attempt(CaptureMode.EVERY_PATH)
RESIZED = Attempt(sizes=(("h", 9), ("w", 11)))
PEAK = StateRequest(frozenset(["peak"]))


def needs_interpreter(condition=None):
    return NeedsInterpreter("branches", "", condition)


def other_path(h, w, may_be_a_slice=False):
    return PathMismatch("differs", {"h": h, "w": w}, may_be_a_slice)


CASES = {
    "no mapping ends the search": (FIRST, NoMapping(), []),
    "more state drops chosen sizes": (RESIZED, NeedsMoreState(PEAK, "peak"), [Attempt(state=PEAK)]),
    "exact floats": (
        INTERPRETED,
        NeedsExactFloats(frozenset("t")),
        [replace(INTERPRETED, has_exact_floats=True, state=StateRequest(float64_names=frozenset("t")))],
    ),
    "exact slices": (INTERPRETED, NeedsExactSlices(), [replace(INTERPRETED, has_exact_slices=True)]),
    "training noise": (FIRST, TrainingModeMismatch(), [Attempt(keeps_training_noise=False)]),
    "separate paths": (
        replace(INTERPRETED, unmerged_branches=frozenset("a")),
        NeedsSeparatePaths("", "b"),
        [replace(INTERPRETED, unmerged_branches=frozenset("ab"))],
    ),
    "an edge case": (INTERPRETED, UnmergeableEdgeCase(), [Attempt(CaptureMode.USUAL_PATHS)]),
    "an edge case again": (Attempt(CaptureMode.USUAL_PATHS), UnmergeableEdgeCase(), []),
    "any refusal gets the interpreter": (FIRST, UnsupportedError(), [INTERPRETED]),
    "but only once": (INTERPRETED, UnsupportedError(), []),
    "and not at other sizes": (RESIZED, UnsupportedError(), []),
    "unless it asks for it": (RESIZED, needs_interpreter(H >= 6), [replace(RESIZED, mode=CaptureMode.EVERY_PATH)]),
    "a minimum comes last": (FIRST, needs_interpreter(H >= 6), [INTERPRETED, Attempt(minima=(("h", 6),))]),
    "a maximum is never added": (FIRST, needs_interpreter(H <= 20), [INTERPRETED]),
    "wrong at larger sizes": (FIRST, other_path(9, 11), [RESIZED, INTERPRETED]),
    "wrong at huge sizes": (FIRST, other_path(9, 10**7), [INTERPRETED]),
    "wrong at size one": (INTERPRETED, other_path(1, 8), [Attempt(minima=(("h", 2),))]),
    "wrong after a guessed slice": (
        FIRST,
        other_path(9, 11, may_be_a_slice=True),
        [RESIZED, INTERPRETED, Attempt(has_exact_slices=True)],
    ),
}


@pytest.mark.parametrize(("attempt", "refusal", "expected"), CASES.values(), ids=CASES)
def test_next_attempts(attempt, refusal, expected):
    assert list(next_attempts(attempt, refusal, INPUTS, has_caches=False)) == expected


def test_caches_are_filled_only_after_the_interpreter_has_failed():
    assert list(next_attempts(FIRST, UnsupportedError(), INPUTS, has_caches=True)) == [INTERPRETED]
    warm = replace(INTERPRETED, is_warm=True)
    assert list(next_attempts(INTERPRETED, UnsupportedError(), INPUTS, has_caches=True)) == [warm]


def test_merged_axes_are_traced_at_unequal_sizes_and_at_last_at_the_examples():
    *others, last = (dict(attempt.sizes) for attempt in next_attempts(FIRST, MergedAxes(), INPUTS, has_caches=False))
    assert len(others) == 3 and all(sizes["h"] != sizes["w"] for sizes in others)
    assert last == {"h": 8, "w": 8}


class Scripted:
    """Plays the planner: raises the given errors in turn, and then succeeds."""

    def __init__(self, *errors):
        self.errors, self.attempts = list(errors), []

    def plan(self, attempt):
        self.attempts.append(attempt)
        if self.errors:
            raise self.errors.pop(0)
        return "a plan"

    def search(self, has_caches=False):
        return first_plan(self.plan, INPUTS, lambda: has_caches)


@pytest.mark.parametrize("error", [InternalError("our bug"), KeyError("our bug"), SpecError("bad input")])
def test_only_a_refusal_is_retried(error):
    planner = Scripted(needs_interpreter(H >= 6), error)  # An attempt with a minimum is still pending then.
    with pytest.raises(type(error)) as caught:
        planner.search()
    assert caught.value is error
    assert planner.attempts == [FIRST, INTERPRETED]


def test_the_search_is_depth_first():
    planner = Scripted(needs_interpreter(H >= 6), UnmergeableEdgeCase(), UnsupportedError())
    assert planner.search() == "a plan"
    assert planner.attempts == [FIRST, INTERPRETED, Attempt(CaptureMode.USUAL_PATHS), Attempt(minima=(("h", 6),))]


def test_a_discovery_drops_the_attempts_that_were_proposed_without_it():
    planner = Scripted(needs_interpreter(H >= 6), NeedsMoreState(PEAK, "peak"), UnsupportedError("last"))
    with pytest.raises(UnsupportedError, match="last"):
        planner.search()
    assert planner.attempts == [FIRST, INTERPRETED, replace(INTERPRETED, state=PEAK)]


def test_no_attempt_is_made_twice():
    planner = Scripted(*[NeedsMoreState(PEAK, "peak")] * 3)
    with pytest.raises(NeedsMoreState):
        planner.search()
    assert planner.attempts == [FIRST, Attempt(state=PEAK)]


def test_the_number_of_attempts_is_limited():
    planner = Scripted(*(NeedsMoreState(StateRequest(frozenset([str(n)])), "x") for n in range(2 * MAX_ATTEMPTS)))
    with pytest.raises(NeedsMoreState):
        planner.search()
    assert len(planner.attempts) == MAX_ATTEMPTS


@pytest.mark.parametrize(("last", "reported"), [(UnsupportedError("warm"), "as given"), (NoMapping("svd"), "svd")])
def test_the_reported_refusal_is_of_the_model_as_given_or_a_missing_mapping(last, reported):
    with pytest.raises(UnsupportedError, match=reported):
        Scripted(UnsupportedError("one path"), UnsupportedError("as given"), last).search(has_caches=True)


@pytest.mark.parametrize(
    ("condition", "hint"),
    [
        (H <= 20, "{h: {max: 20}}"),
        (sympy.And(H >= 4, H <= 20), "{h: {min: 4, max: 20}}"),
        (sympy.Eq(sympy.Mod(H, 4), 0), "{h: {multiple_of: 4}}"),
        (sympy.Eq(H, 8), None),
        (axis_symbol("w") >= H, None),
    ],
)
def test_the_refusal_suggests_a_bound(condition, hint):
    with pytest.raises(UnsupportedError) as caught:
        Scripted(needs_interpreter(), needs_interpreter(condition)).search()
    advice = f" This bound would avoid that branch: axes: {hint}." if hint else ""
    assert str(caught.value) == f"The model's Python code branches.{advice}"


def test_an_attempt_prints_only_what_is_not_the_default():
    assert str(replace(INTERPRETED, is_warm=True)) == "EVERY_PATH, is_warm=True"

"""The search for sizes that violate a guard."""

from types import SimpleNamespace

import pytest
import sympy

from transplant.parity.capture_checks.guard_search import find_violations
from transplant.spec.model import Bounds

pytestmark = pytest.mark.unit
H, W = sympy.symbols("s0 s1", integer=True, positive=True)
START = {"h": 20, "w": 24}


def violations(*conditions, h=None):
    """Returns the sizes that violate the last of these conditions of the user's code."""
    guards = [SimpleNamespace(condition=condition, is_from_user_code=True) for condition in conditions]
    trace = SimpleNamespace(guards=guards, axes={H: "h", W: "w"})
    return list(find_violations(trace, guards[-1], START, {"h": h or Bounds(), "w": Bounds()}))


@pytest.mark.parametrize("threshold", [20, 64, 300])
def test_the_nearest_violation_comes_first(threshold):
    assert violations(threshold >= H)[0] == {"h": threshold + 1, "w": 24}


def test_round_sizes_follow():
    assert [sizes["h"] for sizes in violations(H <= 64)] == [65, 66, 72, 96]


def test_the_bounds_are_kept():
    assert violations(H <= 64, h=Bounds(max=64)) == []
    assert {sizes["h"] % 10 for sizes in violations(H <= 64, h=Bounds(multiple_of=10))} == {0}


def test_a_guard_behind_another_moves_several_axes():
    """In `if h <= w and h <= 64`, the second condition is asked only where the first holds."""
    assert any(64 < sizes["h"] <= sizes["w"] for sizes in violations(H <= W, H <= 64))

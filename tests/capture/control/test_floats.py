"""Which Python floats need float64 on their way through a branch or a loop."""

import types

import pytest
import sympy
import torch

from transplant.capture.control.floats import CarriedFloats, fits_float32

pytestmark = pytest.mark.unit

CARRIED, MEASURED = sympy.symbols("zuf0 zuf1", real=True)


def symbolic(expression):
    return torch.SymFloat(types.SimpleNamespace(expr=expression))


@pytest.mark.parametrize(
    ("number", "fits"),
    [
        (0.25, True),
        (float("inf"), True),
        (CARRIED + 1, True),
        (0.1, False),
        (CARRIED + 0.1, False),
        (CARRIED / 3, False),
    ],
)
def test_what_float32_holds_exactly(number, fits):
    assert bool(fits_float32(number)) is fits


@pytest.mark.parametrize(
    ("source", "compared", "needs_float64"),
    [(0.1, CARRIED, True), (0.5, CARRIED, False), (0.1, MEASURED, False), (symbolic(MEASURED), CARRIED, False)],
    ids=["rounded and compared", "not rounded", "not compared", "measured"],
)
def test_float64_is_needed_only_for_an_exact_float_that_is_rounded_and_compared(source, compared, needs_float64):
    floats = CarriedFloats(in_float64=False)
    floats.note_carried(symbolic(CARRIED), source)
    floats.note_decision(compared + 1)
    assert floats.need_float64 is needs_float64


def test_an_exact_float_keeps_its_bits_beside_a_measured_one():
    floats, measured = CarriedFloats(in_float64=True), symbolic(MEASURED)
    assert floats.dtype_for_choice(0.3, measured) == torch.float64
    assert floats.dtype_for_choice(0.5, measured) == floats.dtype_for(0.3, measured) == torch.float32
    assert CarriedFloats(in_float64=False).dtype_for_choice(0.3, measured) == torch.float32

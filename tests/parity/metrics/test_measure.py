"""The measure of an exact conversion, on plain arrays."""

import math

import numpy as np
import pytest
from helpers.fake_reference import FixedNoise, noise
from hypothesis import given
from hypothesis import strategies as st

from transplant.errors import TransplantError
from transplant.parity.metrics import measure

pytestmark = pytest.mark.unit


def measured(expected, actual, shift=0, includes_flips=False):
    rounding = FixedNoise([expected], [shift], includes_flips)
    (measurement,) = measure.measure_outputs([expected], [actual], rounding, measure.TOLERANCE)
    return measurement, rounding.reruns


@pytest.mark.parametrize(
    ("expected", "actual", "problem"),
    [
        ([1.0, 2.0], [[1.0, 2.0]], "the shape is [1, 2], not [2]"),
        ([1, 2, 3], [1, 2, 4], "1 of 3 values differ"),
        ([1.0, np.nan], [1.0, 1.0], "NaNs or infinities differ"),
        ([1.0, np.inf], [1.0, -np.inf], "NaNs or infinities differ"),
    ],
)
def test_what_must_match_exactly(expected, actual, problem):
    assert measure.measure_difference(np.array(expected), np.array(actual)) == (math.inf, problem)


@given(st.integers(0, 1000), st.integers(-20, 20), st.integers(0, 39))
def test_one_number_off_by_a_hundredth_fails_at_any_magnitude(seed, power, index):
    expected = noise(40, seed=seed) * np.float32(10.0**power)
    actual = expected.copy()
    actual[index] += 0.01 * np.abs(expected).max()
    assert measured(expected, expected)[0].passed
    assert not measured(expected, actual)[0].passed


def test_large_numbers_do_not_hide_an_error_in_small_ones():
    expected = noise(16, 2) * np.array([1000, 1], "float32")
    actual = expected + np.array([0, 0.01], "float32")
    assert measure.outputs_agree([expected], [actual])
    assert not measured(expected, actual)[0].passed


def test_a_match_costs_no_rerun():
    assert measured(noise(8), noise(8))[1] == 0


def test_noise_excuses_ten_times_itself_and_no_more():
    expected = np.linspace(1, 2, 32, dtype="float32")
    within, _ = measured(expected, expected + 0.009, shift=0.001)
    assert within.passed
    assert within.tolerance > measure.TOLERANCE
    assert not within.is_drowned
    assert not measured(expected, expected + 0.011, shift=0.001)[0].passed


def test_noise_as_large_as_the_output_drowns_it():
    expected = np.linspace(1, 2, 32, dtype="float32")
    measurement, _ = measured(expected, expected + 1, shift=0.5)
    assert measurement.passed
    assert measurement.is_drowned


def test_a_gross_error_ends_the_reruns_early():
    assert measured(noise(32), noise(32) + 1, shift=1e-7)[1] == 2


def test_an_integer_may_differ_only_where_it_flips_in_the_original():
    expected, flips = np.array([3, 1, 4, 1]), np.array([0, 1, 0, 0])
    assert measured(expected, np.array([3, 7, 4, 1]), flips, includes_flips=True)[0].passed
    assert not measured(expected, np.array([3, 1, 7, 1]), flips, includes_flips=True)[0].passed


@pytest.mark.parametrize("tolerance", [0, 1, -1e-3, math.nan, "1e-3"])
def test_a_useless_tolerance_is_refused(tolerance):
    with pytest.raises(TransplantError, match="above 0 and below 1"):
        measure.check_tolerance(tolerance)

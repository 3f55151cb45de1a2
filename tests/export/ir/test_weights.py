"""Arrays are stored once if, and only if, they hold the same bits."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from transplant.export.ir.weights import DistinctArrays

pytestmark = pytest.mark.unit


def test_copies_and_added_axes_are_equal_but_transposes_and_other_dtypes_are_not():
    array, arrays = np.arange(6.0).reshape(2, 3), DistinctArrays()
    variants = [array, array.copy(), array[:, None], array.T, array.astype("float32")]
    assert [arrays.add(variant) for variant in variants] == [0, 0, 0, 1, 2]


def test_zeros_differ_by_their_sign_and_nan_equals_itself():
    arrays = DistinctArrays()
    assert [arrays.add(np.float32([number])) for number in (0.0, -0.0, np.nan, np.nan)] == [0, 1, 2, 2]


@given(st.integers(0, 999))
def test_one_changed_element_is_noticed_wherever_it_is(index):
    arrays, changed = DistinctArrays(), np.zeros(1000, "float32")
    arrays.add(np.zeros(1000, "float32"))
    changed[index] = -0.0
    assert arrays.find(changed) is None

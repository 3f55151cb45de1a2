"""The interface through which every loaded file is called."""

import numpy as np
import pytest

from transplant.errors import TransplantError
from transplant.export.runner import Runner, error_cause, require_names, shapes_fit

pytestmark = pytest.mark.unit


@pytest.mark.parametrize(
    ("shapes", "expected"), [([(7, 3)], True), ([(7, 4)], False), ([(3,)], False), ([(7, 3), (7, 3)], False)]
)
def test_shapes_fit_where_every_fixed_length_agrees(shapes, expected):
    assert shapes_fit(shapes, [(None, 3)]) is expected


def test_a_fixed_axis_is_never_resized():
    with pytest.raises(TransplantError, match=r"takes inputs of shapes \[\(2, 3\)\], not \[\(4, 3\)\]"):
        Runner(list, [(2, 3)])([np.zeros((4, 3))])


def test_inputs_are_merged_to_four_axes_and_narrowed_as_the_file_needs():
    (y,) = Runner(list, [(6, 1, 4, 5)], input_dtypes=["int32"])([np.zeros((2, 3, 1, 4, 5), "int64")])
    assert (y.shape, y.dtype) == ((6, 1, 4, 5), "int32")


def test_a_failure_of_the_runtime_names_the_shapes():
    with pytest.raises(TransplantError, match=r"fails on inputs of shapes \[\(1,\)\]: division by zero"):
        Runner(lambda arrays: 1 / 0, [(1,)])([np.zeros(1)])


@pytest.mark.parametrize(
    "text",
    [
        "Graph execution error:\n\n  File x.py\nbad index\n\t [[{{node a}}]]",
        "Exception in call().\n\n\x1b[1mbad index\x1b[0m\n\nArguments received by Dense.call():",
        "bad index\nand more",
    ],
)
def test_the_cause_is_found_after_a_preamble(text):
    assert error_cause(ValueError(text)) == "bad index"


def test_a_missing_name_is_shown_with_the_others():
    with pytest.raises(TransplantError, match=r"no input named 'c'\. It has: a, b"):
        require_names("input", ["a", "c"], ["a", "b"])

"""What is assumed about a module's inputs when the user gives only an example."""

import pytest
import torch

from transplant.pipeline.sources.module import default_shapes, value_range_of

pytestmark = pytest.mark.unit


@pytest.mark.parametrize(
    ("shapes", "choices"),
    [
        ([(2, 3)], [[["batch", 3]], [None]]),
        ([(2, 3), (5,), (2,)], [[["batch", 3], None, ["batch"]], [["batch", 3], None, None], [None, None, None]]),
        ([(), (2,)], [[None, None]]),
        ([(0, 3)], [[None]]),
    ],
)
def test_the_first_axis_is_dynamic_in_fewer_and_fewer_inputs(shapes, choices):
    assert default_shapes([torch.zeros(shape) for shape in shapes]) == choices


@pytest.mark.parametrize(
    ("example", "expected"),
    [
        (torch.tensor([3, -1, 7]), [-1, 7]),
        (torch.tensor([0, 2**62]), None),
        (torch.linspace(0.1, 0.9, 17), [0, 1]),
        (torch.linspace(0.1, 0.9, 16), None),
        (torch.linspace(-0.1, 0.9, 17), None),
        (torch.tensor([True, False]), None),
        (torch.zeros(0, dtype=torch.int64), None),
    ],
)
def test_the_range_that_the_spec_records(example, expected):
    assert value_range_of(example) == expected

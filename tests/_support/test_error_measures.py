import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from transplant._support.error_measures import local_scales, lossy_error, part_masks

pytestmark = pytest.mark.unit


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape)


def test_wrong_scores_are_not_hidden_by_large_boxes():
    expected = noise(50, 5) * [300, 300, 300, 300, 1]
    assert lossy_error(expected, expected * [1, 1, 1, 1, 0]) == pytest.approx(1)
    assert local_scales(expected)[:, 4].max() < 10


def test_wrong_logits_are_not_hidden_by_a_masks_fill():
    logits = noise(200)
    is_masked = np.arange(200) % 2 == 0
    assert lossy_error(np.where(is_masked, -1e9, logits), np.where(is_masked, -1e9, 0)) == pytest.approx(1)


def test_uniform_noise_and_probabilities_are_one_part():
    assert len(part_masks(noise(40, 40))) == 1
    assert len(part_masks(np.abs(noise(50, 2)) / 4 * [1, 1e-4])) == 1


def test_an_unsliced_axis_is_not_split():
    rows = (3 + noise(2, 50)) * [[1], [10]]
    assert len(part_masks(rows, unsliced=(0,))) < len(part_masks(rows))


@pytest.mark.parametrize(
    ("expected", "got", "result"),
    [
        ([1, 2, 3, 4], [1, 2, 3, 5], 0.25),
        ([1.0], [1.0, 1.0], math.inf),
        ([1.0, math.nan], [1.0, 0.0], math.inf),
        ([1.0, 2.0], [1.0, math.nan], math.inf),
        ([1.0, math.nan, -math.inf], [1.0, math.nan, -math.inf], 0),
    ],
)
def test_labels_shapes_and_non_finite_values(expected, got, result):
    assert lossy_error(np.array(expected), np.array(got)) == result


@given(arrays("float32", array_shapes(max_dims=2, max_side=12), elements=st.floats(-1e6, 1e6, width=32)))
def test_scales_are_bounded_and_parts_cover_every_number(tensor):
    scales = local_scales(tensor)
    assert (np.abs(tensor) <= scales).all() and (scales <= np.abs(tensor).max()).all()
    assert np.logical_or.reduce(part_masks(tensor)).all()

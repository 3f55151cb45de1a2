"""The sizes at which a conversion is checked, and what the report says about them."""

import torch
from helpers.conversion_checks import function

import transplant

IMAGE = [("batch", 2, "height", "width")]


def blocky(x):
    """Runs only if the height and the width are multiples of 12."""
    return x + torch.nn.functional.avg_pool2d(x, 12).repeat_interleave(12, 2).repeat_interleave(12, 3)


def is_checked_on_an_oblong(result):
    sizes = [row.sample.rstrip(")").split("x")[-2:] for row in result.report.comparisons]
    return any(height != width for height, width in sizes)


def test_a_model_that_rejects_most_sizes_is_checked_on_an_oblong_and_gets_a_note():
    result = transplant.convert(function(blocky), torch.randn(1, 2, 24, 24), IMAGE)
    assert is_checked_on_an_oblong(result)
    assert "it fails at batch=2, height=27, width=25" in str(result.report)


def test_declared_multiples_are_the_only_sizes_tried():
    axes = {"height": {"multiple_of": 12}, "width": {"multiple_of": 12}}
    result = transplant.convert(function(blocky), torch.randn(1, 2, 24, 24), IMAGE, axes=axes)
    assert is_checked_on_an_oblong(result)
    assert "fails at" not in str(result.report)

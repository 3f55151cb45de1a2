"""Rounding may flip a choice between equal candidates. Nothing else may."""

import numpy as np
import pytest
import torch
from helpers.conversion_checks import function
from torch.nn import functional

import transplant
from transplant import registry
from transplant.parity.comparison.exact import ExactComparator
from transplant.parity.metrics import measure


def almost_flat(x):
    """1 up to rounding errors, which differ between the frameworks."""
    return x.sin().square() + x.cos().square() + x.tanh() * 1e-7


def unpooled(x):
    _, indices = functional.max_pool2d(almost_flat(x), 2, return_indices=True)
    return functional.max_unpool2d(functional.avg_pool2d(x, 2), indices, 2)


@pytest.mark.parametrize(
    "run",
    [
        unpooled,
        lambda x: almost_flat(x).argmax(1),
        lambda x: x * (almost_flat(x) > 1),
        lambda x: almost_flat(x).floor(),
    ],
)
def test_flipped_near_ties_are_replayed_and_counted(run, tmp_path):
    torch.manual_seed(0)
    result = transplant.convert(function(run), (torch.randn(2, 3, 8, 10),))
    result.save(tmp_path / "model.keras")
    assert result.report.near_ties > 0
    assert f"Near-ties replayed: {result.report.near_ties}." in str(result.report)
    assert {it.tolerance for it in result.report.comparisons} == {1e-4}


@pytest.mark.parametrize("prepare", [torch.tanh, torch.relu], ids=["clear winners", "exact ties"])
def test_a_wrong_choice_is_no_near_tie(prepare, monkeypatch):
    mapping = registry.find("argmax").mapping
    right = mapping.build

    def last_of_the_largest(ctx, input, dim, keepdim):
        flipped = ctx.call("flip", input, [dim]) if prepare is torch.relu else input
        return ctx.call("rsub", right(ctx, flipped, dim, keepdim), input.shape[dim] - 1)

    monkeypatch.setattr(mapping, "build", last_of_the_largest)
    with pytest.raises(transplant.ParityError, match="argmax"):
        transplant.convert(function(lambda x: prepare(x).argmax(1)), (torch.randn(4, 3, 50),))


@pytest.mark.parametrize(
    ("expected", "got", "error"),
    [
        ([2.0, -4.0], [2.0, -3.0], 0.25),
        ([np.nan, np.inf, 1.0], [np.nan, np.inf, 1.0], 0),
        ([np.inf, 1.0], [-np.inf, 1.0], np.inf),
        ([1.0, 1.0], [np.nan, 1.0], np.inf),
        ([10**9, 1], [10**9 + 1, 1], np.inf),
        ([1.0], [1.0, 1.0], np.inf),
    ],
)
def test_the_measure(expected, got, error):
    assert measure.relative_error(np.array(expected), np.array(got)) == error


def test_a_check_that_proves_nothing_says_so():
    assert "all zeros" in str(transplant.convert(function(lambda x: (-x.abs()).relu()), (torch.randn(2, 3),)).report)


@pytest.mark.parametrize("fault", [0.0, 0.01])
def test_a_file_that_hides_its_choices_is_checked_away_from_near_ties(fault):
    """The file takes the other of two all but equal candidates, as another runtime's rounding may."""
    torch.manual_seed(0)
    x = torch.randn(3, 6)
    x[0, :2] = torch.tensor([5.0, 5.000002])
    result = transplant.convert(function(lambda x: x * x.argmax(1, keepdim=True)), (x,))

    def file(arrays):
        return [arrays[0] * arrays[0].round(5).argmax(1, keepdims=True).astype("float32") + np.float32(fault)]

    reference = result._validator.reference
    comparator = ExactComparator("file", file, reference)
    comparator.compare(reference.samples, lambda tied: reference.resample(tied, may_shrink=True))
    assert "Not checked on the example" in comparator.result.notes[0].text
    assert bool(comparator.result.failed_sample) == bool(fault)

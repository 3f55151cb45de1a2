"""Sorting, searching and counting, with ties, NaNs and infinities."""

import pytest
import torch
from helpers.conversion_checks import assert_same, converted, function, keras_outputs

import transplant

NAN, INF = torch.nan, torch.inf
AWKWARD = torch.tensor(
    [[2, NAN, -0.0, 0, -INF, 2, INF], [1, 1, -3, 1, -3, 5, 5], [NAN, NAN, 4, -1, NAN, -1, 0], [NAN] * 7]
)


def orderings(x):
    return [
        x.sort(1),
        x.sort(dim=0, descending=True, stable=True),
        x.topk(3).values,
        x.topk(2, 0, largest=False).values,
        x.kthvalue(2).values,
        x.median(1),
        x.median(),
        x.cummax(1),
        x.cummin(0),
        x.max(1),
        x.argmin(0),
    ]


@pytest.mark.parametrize(
    "x", [AWKWARD, AWKWARD.double(), AWKWARD.nan_to_num(7, 2**40, -(2**40)).long()], ids=["float32", "float64", "int64"]
)
def test_ties_and_nans_are_ordered_as_in_pytorch(x):
    converted(function(lambda x: [orderings(x), x.nanmedian(1).values]), x, shapes=[None])


def test_at_dynamic_sizes_and_in_tflite(tmp_path):
    def run(x):
        searched = [torch.searchsorted(x.sort().values, x.cos(), right=True), torch.bucketize(x, x[0].sort().values)]
        return [orderings(x), searched, x.topk(x.shape[1] // 2), x.cumprod(1), x.logcumsumexp(1)]

    result = converted(function(run), torch.randn(4, 7), shapes=[("n", "t")], on=[torch.randn(5, 18)])
    result.save(tmp_path / "model.tflite")
    assert b"Flex" not in (tmp_path / "model.tflite").read_bytes()


def test_equal_candidates_of_topk_may_come_in_another_order():
    def run(x):
        scores = x.relu()
        return [x.gather(1, it.indices) for it in (scores.topk(40), scores.kthvalue(5, 1, True), scores.mode(1, True))]

    x = torch.randn(3, 50)
    result = transplant.convert(function(run), (x,))
    stable = x.gather(1, x.relu().sort(dim=1, descending=True, stable=True).indices[:, :40])
    assert_same(keras_outputs(result, [x])[:1], [stable.numpy()])


def test_search_on_the_edges_themselves():
    def run(x):
        return [torch.bucketize(x, torch.tensor([-3.0, 0, 0, 2, INF]), right=it) for it in (False, True)]

    converted(function(run), AWKWARD, shapes=[None])


def test_histogram_drops_what_lies_outside_its_edges():
    x, edges = torch.tensor([-5.0, -1, 0, 0.5, 2, 2, 9]), torch.tensor([-1.0, 0.5, 1, 2])
    converted(function(torch.histogram), x, edges, shapes=[None, None])


def test_distinct_values_and_counts_at_dynamic_sizes():
    def run(x):
        return [
            x.unique(return_counts=True),
            x.unique(dim=0, return_inverse=True, return_counts=True),
            x.unique_consecutive(return_inverse=True),
            x.mode(1),
            x.flatten().bincount(minlength=2),
            x.float().histc(4),
            torch.isin(x, x[0]),
        ]

    converted(function(run), torch.randint(3, (9, 3)), shapes=[("n", 3)], on=[torch.randint(4, (40, 3))])

"""Segments, histograms of points, and ATen's operators with further results."""

import pytest
import torch
from helpers.conversion_checks import converted, function
from torch.nn import functional

aten = torch.ops.aten


def segments(x):
    lengths, offsets = torch.tensor([[1, 0, 2], [0, 3, 0]]), torch.tensor([[1, 1, 3], [0, 2, 2]])
    return [
        torch.segment_reduce(x, reduce, axis=1, **given)
        for reduce in ("sum", "mean", "prod", "max", "min")
        for given in ({"lengths": lengths}, {"offsets": offsets, "initial": 0.5})
    ]


def histograms(x):
    points, weight = x.movedim(1, -1), x[:, 0].abs()
    edges = [torch.tensor([-1.0, 0, 0.5, 2])] * 3
    return (
        torch.histogramdd(points, [3, 2, 4]),
        torch.histogramdd(points, 2, range=[-1, 1, 0, 2, -3, 1], weight=weight, density=True),
        torch.histogramdd(points, edges, density=True).hist,
    )


def fractional(x):
    shifts = x[:, :, 0, :3].sigmoid()
    return (
        functional.fractional_max_pool2d(x, (2, 3), (4, 3), return_indices=True, _random_samples=shifts[..., :2]),
        functional.fractional_max_pool3d(x, 2, (1, 3, 4), return_indices=True, _random_samples=shifts[:1, :2]),
    )


def further_results(x):
    mask = x[0, 0, :, :5].masked_fill(torch.arange(7)[:, None] == 2, -torch.inf)
    return (
        aten._scaled_dot_product_flash_attention_for_cpu(x, x[:, :1, :5], -x[:, :1, 2:], attn_mask=mask, scale=0.2),
        torch.native_group_norm(x, x[0, :, 0, 0].clone(), None, 2, 3, 63, 3, 0.01),
        aten._upsample_bilinear2d_aa(x, (3, 5), False, 0.6, None),
        aten._upsample_bicubic2d_aa(x, (3, 5), False, 1.7, 0.9),
    )


@pytest.mark.parametrize("run", [segments, histograms, fractional, further_results])
def test_in_keras_and_with_tflites_builtins(run, tmp_path):
    torch.manual_seed(0)
    converted(function(run), torch.randn(2, 3, 7, 9), shapes=[None]).save(tmp_path / "model.tflite")


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8])
def test_a_number_before_an_integer_tensor(dtype):
    def run(x):
        pairs = (torch.minimum, torch.maximum, torch.fmin, torch.fmax, torch.eq, torch.ne)
        return *(pair(torch.as_tensor(3), x) for pair in pairs), torch.where(x > 2, 3, x)

    converted(function(run), torch.arange(15).reshape(3, 5).to(dtype))

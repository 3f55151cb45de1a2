"""Grids, patches and torchvision's operators, against PyTorch."""

import torch
import torch.nn.functional as F
from helpers.conversion_checks import Net, converted, count_transposes, function
from torch import nn
from torchvision import ops


def test_spatial_transformer_at_any_size():
    def warp(x, theta):
        return [F.grid_sample(x, F.affine_grid(theta, x.shape, it), align_corners=it) for it in (False, True)]

    inputs, other = (torch.randn(2, 3, 5, 7), torch.randn(2, 2, 3)), (torch.randn(3, 3, 1, 4), torch.randn(3, 2, 3))
    result = converted(function(warp), *inputs, on=other, shapes=[("n", 3, "h", "w"), ("n", 2, 3)])
    assert count_transposes(result.model) == 0


def test_volume():
    def warp(x, theta):
        return F.grid_sample(x, F.affine_grid(theta, [2, 3, 2, 5, 3], False), "nearest", "border", False)

    converted(function(warp), torch.randn(2, 3, 4, 5, 7), torch.randn(2, 3, 4))


def test_patches_at_any_size_and_unbatched():
    def there_and_back(x):
        window = {"kernel_size": (3, 2), "padding": 1, "stride": 2}
        return [F.fold(F.unfold(it, **window).tanh(), x.shape[2:], **window) for it in (x, x[0])]

    model = function(there_and_back)
    converted(model, torch.randn(2, 3, 7, 9), on=[torch.randn(3, 3, 10, 5)], shapes=[("n", 3, "h", "w")])


def test_regions_of_the_boxes_that_survive():
    def pooled(x, corners, scores):
        boxes = torch.cat([corners.abs(), corners.abs() + 3.3], 1)
        kept = boxes[ops.nms(boxes, scores, 0.5)]
        return ops.roi_align(x, [kept], (2, 3), 1.5, 2, aligned=True)

    inputs = torch.randn(1, 3, 9, 11), torch.randn(8, 2), torch.randn(8)
    other = inputs[0], torch.randn(13, 2), torch.randn(13)
    converted(function(pooled), *inputs, on=other, shapes=[None, ("boxes", 2), ("boxes",)])


def test_grouped_deformable_convolution_without_bias():
    parts = {"offsets": nn.Conv2d(4, 36, 3), "conv": ops.DeformConv2d(4, 6, 3, groups=2, bias=False)}
    model = Net(lambda m, x: m.conv(x, m.offsets(x)), **parts).eval()
    assert count_transposes(converted(model, torch.randn(2, 4, 5, 7)).model) == 0

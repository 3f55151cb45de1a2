"""The parts of two-stage detectors, small enough to run quickly. Whole ones are in tests/models."""

import torch
from helpers.control_checks import follows
from helpers.conversion_checks import Net
from torch import nn
from torchvision.models.detection.roi_heads import paste_masks_in_image


def test_convolutions_of_nothing(tmp_path):
    head = nn.Sequential(nn.Conv2d(3, 5, 3), nn.ReLU(), nn.Conv2d(5, 10, 2, groups=5, bias=False))
    model = Net(lambda m, x: m.head(x[x.mean((1, 2, 3)) > 0]), head=head)
    x = torch.randn(6, 3, 7, 9)
    follows(tmp_path, model, x, -x.abs(), x[:3].abs())


def test_learned_masks_pasted_at_boxes(tmp_path):
    def run(m, masks, boxes):
        return paste_masks_in_image(m.head(masks), boxes, (11, 13))

    boxes = torch.tensor([[2.0, 3, 7, 8], [0, 0, 13, 11], [0, 4, 5, 11]])
    model, masks = Net(run, head=nn.Conv2d(2, 1, 1)), torch.randn(3, 2, 6, 6)
    follows(tmp_path, model, (masks, boxes), (masks[:2], boxes[1:] / 2), shapes=[("n", 2, 6, 6), ("n", 4)])
    assert model.head.weight.requires_grad

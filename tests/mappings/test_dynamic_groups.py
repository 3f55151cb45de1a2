"""Convolutions that give each item of a dynamic batch its own filters, as StyleGAN2 does with `groups=batch`."""

import pytest
import torch
from helpers.conversion_checks import Net, assert_same, converted, in_tflite, torch_outputs
from torch import nn
from torch.nn import functional


def check(convolve, filters, lengths, other_lengths, folder):
    """`convolve` gets one image with the channels of all items, their filters, and their number."""

    def run(m, x, style):
        batch = x.shape[0]
        weight = (m.filters * style.view(batch, -1, *[1] * (len(filters) - 1))).flatten(0, 1)
        y = convolve(x.reshape(1, -1, *x.shape[2:]), weight, batch)
        return y.view(batch, -1, *y.shape[2:])

    def draw(batch, lengths):
        return [torch.randn(batch, 4, *lengths), torch.randn(batch, filters[0])]

    model = Net(run, filters=nn.Parameter(torch.randn(filters)))
    shapes = [("batch", 4, *"xyz"[: len(lengths)]), ("batch", filters[0])]
    result = converted(model, *draw(2, lengths), shapes=shapes, on=draw(3, other_lengths))
    lite = in_tflite(result, folder)
    for inputs in (draw(1, lengths), draw(5, other_lengths)):
        assert_same(lite(inputs), torch_outputs(model, inputs))


def test_with_every_option(tmp_path):
    def convolve(x, weight, batch):
        return functional.conv2d(x, weight, weight.sum((1, 2, 3)), (2, 3), (1, 2), (2, 1), batch)

    check(convolve, (5, 4, 3, 2), (9, 8), (12, 7), tmp_path)


def test_transposed(tmp_path):
    def convolve(x, weight, batch):
        return functional.conv_transpose2d(x, weight, None, 2, (0, 1), (1, 0), batch)

    check(convolve, (4, 5, 3, 3), (5, 6), (7, 3), tmp_path)


OTHERS = {
    "same": (lambda x, w, n: functional.conv1d(x, w, padding="same", dilation=3, groups=n), (5, 4, 4)),
    "depthwise": (lambda x, w, n: functional.conv2d(x, w, padding=1, groups=4 * n), (8, 1, 3, 5)),
    "pointwise": (lambda x, w, n: functional.conv2d(x, w, groups=n), (3, 4, 1, 1)),
    "volume": (lambda x, w, n: functional.conv3d(x, w, stride=(2, 1, 2), groups=2 * n), (6, 2, 2, 3, 2)),
    "transposed": (lambda x, w, n: functional.conv_transpose1d(x, w, w[:, 0, 0], 3, 2, 1, 2 * n, 2), (4, 2, 3)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHERS)
def test_other_forms(name, tmp_path):
    convolve, filters = OTHERS[name]
    rank = len(filters) - 2
    check(convolve, filters, (9, 8, 7)[:rank], (6, 11, 5)[:rank], tmp_path)

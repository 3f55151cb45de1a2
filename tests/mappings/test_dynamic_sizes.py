"""Functions that PyTorch traces only at fixed sizes, and results whose size the data decides."""

import pytest
import torch
from helpers.conversion_checks import Net, converted, function
from torch import nn
from torch.nn import functional


def windows(x):
    n = x.shape[3]
    plain = [make(n) for make in (torch.hann_window, torch.hamming_window, torch.kaiser_window)]
    symmetric = [make(n + 1, periodic=False) for make in (torch.bartlett_window, torch.blackman_window)]
    return plain, symmetric, torch.hamming_window(n, False, 0.6, 0.3), torch.kaiser_window(n, False, 30.0)


def tables(x):
    h, w = x.shape[2:]
    rows, columns = torch.triu_indices(h, w, 1)
    indices = torch.tril_indices(h, w, offset=-2), torch.tril_indices(h, 3, 4, dtype=torch.int32)
    return indices, x[..., rows, columns].mean(-1), torch.eye(h), torch.eye(h, w), torch.logspace(-1, 2, w, base=3)


def products_and_slopes(x):
    coordinates = x[0, 0, 0].sigmoid().cumsum(0)
    return (
        torch.kron(x[0, 0], x[1, :, :2]),
        torch.gradient(x, dim=(2, 3), spacing=[0.5, 2.0]),
        torch.gradient(x, dim=2, edge_order=2),
        [torch.gradient(x, dim=(3,), spacing=(coordinates,), edge_order=order) for order in (1, 2)],
        torch.cov(x[0, 0], aweights=coordinates),
        torch.corrcoef(x[0, 0]),
    )


def resized(x):
    h, w = x.shape[2:]
    modes = ("nearest", "nearest-exact", "bilinear", "bicubic", "area")
    return (
        [functional.interpolate(x, scale_factor=w / h, mode=mode) for mode in modes],
        functional.interpolate(x, scale_factor=(9 / h, 1.5), mode="bilinear", antialias=True),
        functional.interpolate(x, scale_factor=h // 4),
        functional.interpolate(x, size=(w, h + 2), mode="bilinear"),
        functional.interpolate(x[0], size=h, mode="area"),
    )


def best(x):
    w = x.shape[3]
    return x.topk(w // 2), x.topk(min(w, 12)), x.topk(int(w * 0.4)), x.topk(max(1, w // 3), largest=False)


@pytest.mark.parametrize("run", [windows, tables, products_and_slopes, resized, best])
def test_sizes_stay_free(run, tmp_path):
    torch.manual_seed(0)
    shapes = [(2, 3, "height", "width")]
    result = converted(function(run), torch.randn(2, 3, 11, 14), shapes=shapes, on=[torch.randn(2, 3, 17, 9)])
    result.save(tmp_path / "model.tflite")


@pytest.mark.parametrize("axis", [0, 1, 2, -1])
def test_repeats_from_a_tensor_before_a_convolution(axis, tmp_path):
    def run(m, x, repeats):
        return m.conv(x.repeat_interleave(repeats, axis, output_size=5 if axis == 1 else None))

    def inputs(*shape):
        return torch.randn(shape), torch.tensor([2, 0, 3, 1, 0, 4, 1, 2, 0])[: shape[axis]]

    shape = ("batch", 3, "height", "width")
    model, shapes = Net(run, conv=nn.Conv2d(5 if axis == 1 else 3, 2, 3, padding=1)), [shape, (shape[axis],)]
    converted(model, *inputs(4, 3, 5, 7), shapes=shapes, on=inputs(3, 3, 9, 6)).save(tmp_path / "model.tflite")

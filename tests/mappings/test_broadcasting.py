"""Operands that broadcast over more axes than TensorFlow's kernels take, or that Keras mistakes for a bias."""

import pytest
import torch
from helpers.conversion_checks import Net, converted, function
from torch import nn

OPERATORS = (torch.add, torch.div, torch.maximum, torch.copysign)


def every_operator(x, y):
    return [*(operator(x, y) for operator in OPERATORS), torch.where(x > 0, y, x), (x > 0) & (x < y)]


def signed(*shapes):
    torch.manual_seed(0)
    return [torch.randn(shape) for shape in shapes]


@pytest.mark.parametrize(
    "shapes",
    [
        [(2, 1, 3, 1, 2, 1), (1, 2, 1, 3, 1, 5)],
        [(2, 1, 3, 1, 2, 1, 3, 1), (3, 1, 2, 1, 3, 1, 2)],
    ],
)
def test_many_axes(shapes, tmp_path):
    converted(function(every_operator), *signed(*shapes)).save(tmp_path / "saved", tmp_path / "model.tflite")


def test_three_operands_and_a_weight(tmp_path):
    x, y, weight = signed((2, 1, 1, 3, 1, 1, 2), (1, 3, 1, 1, 2, 1, 1), (2, 1, 1, 3, 1))
    model = Net(lambda m, x, y: [torch.where(x > 0, y, m.w), torch.addcmul(x, y, m.w)], w=nn.Parameter(weight))
    converted(model, x, y).save(tmp_path / "model.keras", tmp_path / "model.py", tmp_path / "model.tflite")


def test_many_dynamic_axes(tmp_path):
    def crossed(x, y):
        x, y = x[:, :, None, :, None, :, None], y[:, None, :, None, :, None, :]
        return [x - y, x < y, torch.where(x > 0, x, y)]

    example, other = signed((2, 3, 2, 5), (2, 2, 3, 4)), signed((3, 1, 3, 2), (3, 5, 1, 3))
    result = converted(
        function(crossed), *example, on=other, shapes=[("batch", "a", "b", "c"), ("batch", "d", "e", "f")]
    )
    result.save(tmp_path / "saved", tmp_path / "model.tflite")


@pytest.mark.parametrize("shape", [(1, 3, 4), (1, 3, 2, 1, 2, 3)])
def test_operand_that_varies_along_one_axis(shape, tmp_path):
    def sums(m, x, mask):
        return [m.linear(x) + mask.reshape(1, 3, *[1] * (x.ndim - 2)), x[:, :1] + mask.sum().reshape([1] * x.ndim)]

    model = Net(sums, linear=nn.Linear(5, shape[-1]))
    converted(model, *signed((*shape[:-1], 5), (1, 3))).save(tmp_path / "model.tflite", static=True)


def test_expand_over_alternating_axes(tmp_path):
    model, shapes = function(lambda x: x.expand(x.shape[0], 2, 3, 2, 2, 3) * 2), [("batch", 1, 3, 1, 2, 1)]
    result = converted(model, torch.randn(2, 1, 3, 1, 2, 1), shapes=shapes, on=[torch.randn(3, 1, 3, 1, 2, 1)])
    result.save(tmp_path / "model.tflite", tmp_path / "saved")

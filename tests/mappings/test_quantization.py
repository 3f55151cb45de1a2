"""Fake quantization, against PyTorch."""

import numpy as np
import pytest
import tensorflow as tf
import torch
from helpers.conversion_checks import converted, function
from torch import nn
from torch.ao import quantization

import transplant
from transplant.errors import UnsupportedError


def test_gradient_passes_straight_through():
    def rounded(x):
        scales, shifts = torch.tensor([0.1, 0.3, 0.25]), torch.tensor([0.5, 2.25, 3.0])
        per_channel = torch.fake_quantize_per_channel_affine(x, scales, shifts, 0, 0, 7)
        return per_channel + 2 * torch.fake_quantize_per_tensor_affine(x, 0.3, 2, 0, 7)

    x = torch.cat([torch.randn(3, 20), torch.arange(-8, 8).repeat(3, 1) * 0.15], 1)  # the last lie between levels
    result, given = converted(function(rounded), x), tf.constant(x.numpy())
    rounded(x.requires_grad_()).sum().backward()
    with tf.GradientTape() as tape:
        tape.watch(given)
        y = result.model(given)
    np.testing.assert_array_equal(tape.gradient(y, given), x.grad)


def observed(version):
    config = quantization.get_default_qat_qconfig("fbgemm", version=version)
    model = nn.Sequential(config.activation(), torch.ao.nn.qat.Conv2d(3, 4, 3, qconfig=config), config.activation())
    model(torch.randn(2, 3, 5, 7))
    return model.eval()


@pytest.mark.parametrize("version", [0, 1], ids=["plain", "fused"])
def test_quantization_aware_model(version):
    model = observed(version).apply(quantization.disable_observer)
    result = converted(model, torch.randn(2, 3, 5, 7))
    assert [x.shape[0] for x in result.model.inputs] == [None]


def test_running_observers_are_refused():
    with pytest.raises(UnsupportedError, match="writes"):
        transplant.convert(observed(0), (torch.randn(2, 3, 5, 7),))

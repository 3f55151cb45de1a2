"""Each rule for a backward operator gives what PyTorch's own kernel gives."""

import random

import pytest
import torch
import torch.nn.functional as F

from transplant._support.torch_private import OperatorInterceptor
from transplant.capture.gradients.backward_rules import _RULES, rule_for

pytestmark = pytest.mark.unit


class WithRules(OperatorInterceptor):
    def __init__(self):
        super().__init__()
        self.used = set()

    def on_call(self, operator, args, kwargs):
        self.used.add(operator.__name__.partition(".")[0])
        return (rule_for(operator) or operator)(*args, **kwargs)


def assert_same_gradients(function, *inputs):
    inputs = [x.double().requires_grad_() for x in inputs]
    output = function(*inputs)
    weights = torch.randn_like(output)
    expected = torch.autograd.grad(output, inputs, weights, retain_graph=True)
    with WithRules() as mode:
        torch.testing.assert_close(torch.autograd.grad(output, inputs, weights), expected, atol=1e-5, rtol=1e-5)
    assert mode.used & _RULES.keys()


@pytest.mark.parametrize("seed", range(12))
def test_random_options(seed):
    draw = random.Random(seed)
    rank = 1 + seed % 3

    def per_axis(low, high):
        return [draw.randint(low, high) for _ in range(rank)]

    def at_rank(name):
        return getattr(F, f"{name}{rank}d")

    x = torch.randn(2, 4, *per_axis(7, 10))
    kernel, stride, padding, dilation = per_axis(2, 3), per_axis(1, 3), per_axis(0, 1), per_axis(1, 2)
    extra = [draw.randrange(max(pair)) for pair in zip(stride, dilation, strict=True)]
    groups, ceil_mode, flag, size = draw.choice([1, 2]), draw.random() < 0.5, draw.random() < 0.5, per_axis(2, 13)
    weight = torch.randn(4, 4 // groups, *kernel)
    assert_same_gradients(lambda *a: at_rank("conv")(*a, stride, padding, dilation, groups), x, weight, torch.randn(4))
    assert_same_gradients(
        lambda *a: at_rank("conv_transpose")(*a, None, stride, padding, extra, groups, dilation), x, weight
    )
    assert_same_gradients(lambda x: at_rank("max_pool")(x, kernel, stride, padding, dilation, ceil_mode), x)
    assert_same_gradients(lambda x: at_rank("avg_pool")(x, kernel, stride, padding, ceil_mode, flag), x)
    assert_same_gradients(lambda x: at_rank("adaptive_avg_pool")(x, size), x)
    assert_same_gradients(lambda x: at_rank("adaptive_max_pool")(x, size), x)
    linear = ["linear", "bilinear", "trilinear"][rank - 1]
    assert_same_gradients(lambda x: F.interpolate(x, size, mode=linear, align_corners=flag), x)
    assert_same_gradients(lambda x: F.interpolate(x, scale_factor=1.7, mode=linear), x)
    assert_same_gradients(lambda x: F.interpolate(x, size, mode="nearest-exact" if flag else "nearest"), x)
    if rank == 2:
        assert_same_gradients(lambda x: F.interpolate(x, size, mode="bicubic", antialias=flag), x)
    p = [0.5, 1, 2, 3, float("inf"), 0][seed % 6]
    assert_same_gradients(
        lambda x, y: torch.cdist(x, torch.cat([x, y], 1), p), torch.randn(2, 3, 5), torch.randn(2, 4, 5)
    )

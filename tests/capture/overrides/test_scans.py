"""`associative_scan` at fixed and at dynamic lengths."""

import pytest
import torch
from helpers.control_checks import count_of, follows
from helpers.conversion_checks import Net, converted, function
from torch import nn
from torch._higher_order_ops import scan
from torch._higher_order_ops.associative_scan import associative_scan

from transplant.layers import While

pytestmark = pytest.mark.filterwarnings("ignore")


def recurrence(earlier, later):
    return {"keep": earlier["keep"] * later["keep"], "sum": earlier["sum"] * later["keep"] + later["sum"]}


def test_a_dynamic_length_becomes_one_loop(tmp_path):
    def run(m, x):
        return associative_scan(recurrence, {"keep": m.gate(x).sigmoid(), "sum": x}, 1, combine_mode="generic")["sum"]

    calls = [torch.randn(batch, length, 3) for batch, length in [(2, 7), (3, 1), (1, 16), (2, 33)]]
    result = follows(tmp_path, Net(run, gate=nn.Linear(3, 3)), *calls, shapes=[("n", "t", 3)])
    assert count_of(While, result.model) == 1


@pytest.mark.slow
def test_a_reversed_product_of_matrices(tmp_path):
    model = function(lambda x: associative_scan(torch.matmul, x, -3, reverse=True, combine_mode="generic"))
    follows(tmp_path, model, torch.randn(5, 3, 3), torch.randn(8, 3, 3), shapes=[("t", 3, 3)])


def test_a_pointwise_scan_of_fixed_length_needs_no_loop():
    def run(x):
        return associative_scan(recurrence, {"keep": x.cos(), "sum": x}, dim=-1, reverse=True)["sum"]

    result = converted(function(run), torch.randn(2, 3, 5), on=(torch.randn(3, 3, 5),))
    assert count_of(While, result.model) == 0


def test_a_sequential_scan_keeps_the_nesting_of_its_results():
    def run(x):
        start = {"state": x[..., 0].clone()}
        last, steps = scan(
            lambda h, frame: ({"state": (h["state"] + frame).tanh()}, frame * h["state"]), start, x, dim=-1
        )
        return scan(lambda h, _: (h.sin(), h * 2), last["state"], None, length=3)[1].sum(0), steps.cos()

    converted(function(run), torch.randn(2, 5), on=(torch.randn(3, 8),), shapes=[("n", "t")])

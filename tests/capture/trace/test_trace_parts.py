"""The parts that act while export runs, each tested without an export."""

import os

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import prune

import transplant
from transplant.capture import locations
from transplant.capture.trace import leaf_modules
from transplant.capture.trace.constant_folding import fold_constant
from transplant.capture.trace.constant_propagation import ConstantPropagation, ConstantTensor
from transplant.capture.trace.export import guards_recorded
from transplant.capture.trace.stock_modules import shape_rule_for

pytestmark = pytest.mark.unit


def function_of_ours(source):
    """Return a lambda whose code seems to be in a file of transplant's that has no special name."""
    return eval(compile(source, os.path.join(transplant.__path__[0], "anywhere", "renamed.py"), "eval"))


def test_a_guard_is_the_users_if_only_marked_functions_lie_between():
    shape_rule = function_of_ours("lambda size: bool(size > 3)")
    wrapper = locations.relay(function_of_ours("lambda size: bool(size > 4)"))
    guards = []

    def forward(x):
        with guards_recorded(x.fake_mode.shape_env, guards.append):
            shape_rule(x.shape[0])
            wrapper(x.shape[0])
            bool(x.shape[0] > 5)
        return x

    entry = locations.model_entry(lambda x: forward(x))
    make_fx(entry, tracing_mode="symbolic")(torch.ones(9))
    assert [(guard.condition.rhs, guard.is_from_user_code) for guard in guards] == [(3, False), (4, True), (5, True)]
    assert guards[2].location.endswith("`bool(x.shape[0] > 5)`")


def overwritten_through_a_view(x):
    flags = torch.zeros(2)
    flags[:1].copy_(x[:1])
    return flags


@pytest.mark.parametrize(
    ("compute", "numbers"),
    [
        (lambda x: torch.arange(3) * 2, [0, 2, 4]),
        (lambda x: x * 0, None),
        (lambda x: torch.rand(2), None),
        (lambda x: torch.empty(2), None),
        (overwritten_through_a_view, None),
    ],
)
def test_only_a_tensor_that_is_the_same_on_every_call_is_folded(compute, numbers):
    found = []
    make_fx(lambda x: found.append(fold_constant(compute(x))), tracing_mode="fake")(torch.ones(2))
    assert (found[0] and found[0].numbers) == numbers


def test_known_values_spread_only_through_calls_on_constants():
    grid, x = torch.tensor([2, 3]).as_subclass(ConstantTensor), torch.ones(2)
    with ConstantPropagation():
        results = [torch.arange(2), grid * 2, torch.arange(2), grid * x]
    assert [type(result) is ConstantTensor for result in results] == [False, True, True, False]


def shapes_in(result):
    if isinstance(result, tuple):
        return [shapes_in(part) for part in result]
    return None if result is None else result.shape


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("shape", [(5, 4), (3, 5, 4)])
@pytest.mark.parametrize(
    ("module", "input_count", "options"),
    [
        (nn.LSTM(4, 6, 2, bidirectional=True, proj_size=2), 1, {}),
        (nn.GRU(4, 6, batch_first=True), 1, {}),
        (nn.MultiheadAttention(4, 2, add_bias_kv=True, add_zero_attn=True), 3, {"average_attn_weights": False}),
        (nn.MultiheadAttention(4, 2, batch_first=True), 3, {}),
        (nn.MultiheadAttention(4, 2), 3, {"need_weights": False}),
    ],
)
def test_a_shape_rule_agrees_with_its_module(module, input_count, options, shape):
    inputs = [torch.ones(shape)] * input_count
    assert shapes_in(shape_rule_for(module)(module, *inputs, **options)) == shapes_in(module(*inputs, **options))


class Doubling(nn.GRU):
    def forward(self, x):
        return super().forward(x * 2)


def test_only_an_unaltered_module_is_a_leaf_and_only_inside_the_block():
    pruned = prune.identity(nn.GRU(2, 3), "weight_hh_l0")
    model = nn.ModuleDict({"plain": nn.GRU(2, 3), "subclass": Doubling(2, 3), "pruned": pruned})
    x = torch.ones(4, 2)
    with torch.no_grad(), leaf_modules.leaf_modules_replaced(model):
        results = [module(x) for module in model.values()]
        (call,) = leaf_modules.CALLS.values()
        assert call.path == "plain"
        assert leaf_modules.layer_arguments(call, ["x"])["hidden_size"] == 3
    assert not leaf_modules.CALLS and "forward" not in vars(model["plain"])
    torch.testing.assert_close(results[0], model["plain"](x))

"""Caches whose keys are made of dynamic sizes, as flow models keep their sampling grids."""

import itertools
import random

import pytest
import torch
from helpers.conversion_checks import assert_same, keras_outputs, torch_outputs
from torch import nn

import transplant
from transplant._support.torch_private import ShapeEnv
from transplant.capture.control.symbolic.numbers import expression_of
from transplant.capture.control.symbolic.text import SymbolicTexts

GRIDS = {}
FREE = [("n", "h", "w")]
# At the last two sizes, some keys are equal that differ for the example.
INPUTS = [torch.randn(size, generator=torch.Generator().manual_seed(0)) for size in ((2, 7, 5), (3, 4, 4), (1, 1, 1))]


def grid_like(x):
    height, width = x.shape[1:]
    return torch.linspace(-1, 1, height)[:, None] + torch.arange(width).type_as(x) / (width + 1)


def in_a_global(model, x):
    key = (str(x.device), str(x.size()))
    if key not in GRIDS:
        GRIDS[key] = grid_like(x)
    return x * GRIDS[key]


def by_get(model, x):
    key = f"{x.shape[1]}x{x.shape[2]}"
    grid = model.grids.get(key)
    if grid is None:
        grid = model.grids[key] = grid_like(x)
    return x * grid


def by_exception(model, x):
    try:
        grid = model.shared[x.shape]
    except KeyError:
        grid = model.shared[x.shape] = grid_like(x)
    return x * grid


def by_setdefault(model, x):
    return x * model.grids.setdefault((x.shape[1], x.shape[2]), grid_like(x))


class Pyramid(nn.Module):
    shared = {}  # noqa: RUF012

    def __init__(self, warp):
        super().__init__()
        self.warp = warp
        self.grids = {}
        GRIDS.clear()
        self.shared.clear()

    def forward(self, x):
        return self.warp(self, x), self.warp(self, x[:, ::2, ::2]), self.warp(self, x.mT), self.warp(self, -x)


def convert_and_compare(warp, is_warm=False):
    model = Pyramid(warp).eval()
    if is_warm:
        model(INPUTS[0])
    result = transplant.convert(model, (INPUTS[0],), FREE)
    assert len(result.model.inputs) == 1
    for x in INPUTS:
        assert_same(keras_outputs(result, (x,)), torch_outputs(Pyramid(warp), (x,)))
    return result


@pytest.mark.parametrize(
    "warp", [in_a_global, *(pytest.param(warp, marks=pytest.mark.slow) for warp in (by_get, by_exception))]
)
def test_a_cache_keyed_by_sizes_leaves_no_branch(warp):
    assert "type: If" not in convert_and_compare(warp).spec.to_yaml()


@pytest.mark.slow
@pytest.mark.parametrize("warp", [in_a_global, by_get])
def test_a_cache_that_earlier_calls_have_filled_leaves_no_branch(warp):
    assert "type: If" not in convert_and_compare(warp, is_warm=True).spec.to_yaml()


@pytest.mark.slow
def test_an_arm_whose_shapes_fit_only_on_a_hit_is_not_computed_on_a_miss():
    convert_and_compare(by_setdefault)


@pytest.mark.unit
def test_two_texts_are_equal_exactly_where_their_digits_would_be():
    generator = random.Random(0)
    environment = ShapeEnv()
    numbers = [environment.create_unbacked_symint() for _ in range(2)]
    texts = SymbolicTexts()
    placeholders = list(map(texts.placeholder, numbers))
    pieces = ["{0}", "{1}", "{0}", "{1}", "x", "-", ", ", "3", "03"]
    compared = 0
    for _ in range(400):
        separator = generator.choice(pieces[4:7])
        forms = [generator.choice(pieces) + separator + generator.choice(pieces) for _ in range(2)]
        predicate = texts._compare_numerals(*(form.format(*placeholders) for form in forms))
        if predicate is None:
            continue
        compared += 1
        for values in itertools.product((-3, 0, 3), repeat=2):
            answer = expression_of(predicate).subs(zip(map(expression_of, numbers), values, strict=True))
            assert bool(answer) == (forms[0].format(*values) == forms[1].format(*values)), (forms, values)
    assert compared > 100


def test_a_global_that_only_the_code_of_forward_leads_to():
    class Direct(nn.Module):
        def forward(self, x):
            return in_a_global(self, x), in_a_global(self, x.mT)

    GRIDS.clear()
    assert "type: If" not in transplant.convert(Direct().eval(), (INPUTS[0],), FREE).spec.to_yaml()


def test_a_value_that_the_key_does_not_decide_keeps_its_branch():
    class TwoScales(Pyramid):
        def look_up(self, x, scale):
            key = str(x.shape)
            if key not in self.grids:
                self.grids[key] = grid_like(x) * scale
            return self.grids[key]

        def forward(self, x):
            return x * self.look_up(x, 2.0) + self.look_up(x.mT, 3.0).mT

    result = transplant.convert(TwoScales(None).eval(), (INPUTS[0],), FREE)
    for x in INPUTS:
        assert_same(keras_outputs(result, (x,)), torch_outputs(TwoScales(None), (x,)))

"""The caller's own module is what runs, with its hooks and closures, and it is left as it was."""

import functools
import types

import pytest
import torch
from helpers.conversion_checks import Net, assert_same, converted, keras_outputs, torch_outputs
from torch import nn

import transplant

X, OTHER = torch.randn(2, 2, 5, generator=torch.Generator().manual_seed(0))
FEATURES = {}


def body():
    return nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 3))


def into_an_outer_dict():
    seen, model = {}, Net(lambda m, x: (m.body(x), m.seen["hidden"] * 2), body=body())
    model.body[1].register_forward_hook(lambda module, inputs, output: seen.update(hidden=output))
    model.seen = seen
    return model


def into_a_global():
    model = Net(lambda m, x: (m.body(x), FEATURES["hidden"] * 2), body=body())
    model.body[1].register_forward_hook(lambda module, inputs, output: FEATURES.update(hidden=output))
    return model


def onto_self():
    model = Net(lambda m, x: (m.body(x), m.tap * 2), body=body())
    model.body[0].register_forward_hook(lambda module, inputs, output: setattr(model, "tap", output))
    return model


def onto_a_list():
    taps, model = [], Net(lambda m, x: (m.body(x), taps[-1] * 2, taps[-2] + 1), body=body())
    for layer in model.body[:2]:
        layer.register_forward_hook(lambda module, inputs, output: taps.append(output))
    return model


def into_an_object():
    def keep(box, module, inputs, output):
        box.output = output

    model = Net(lambda m, x: (m.body(x), m.box.output * 2), body=body())
    model.box = types.SimpleNamespace()
    model.body[1].register_forward_hook(functools.partial(keep, model.box))
    return model


@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize("make", [into_an_outer_dict, into_a_global, onto_self, onto_a_list, into_an_object])
def test_hooks_convert_exactly(make, has_run):
    model = make()
    if has_run:
        model(X * 3)
    converted(model, X, on=[OTHER])


def test_the_module_is_left_as_it_was(tmp_path):
    model = into_an_outer_dict().half()
    model(X.half())
    seen, hidden, weight = model.seen, model.seen["hidden"], model.body[0].weight
    before = dict(vars(model))
    result = transplant.convert(model, (X.half(),))
    result.save(tmp_path / "model.keras")
    result.check_gradients()
    assert model.seen is seen and seen["hidden"] is hidden and vars(model) == before
    assert model.body[0].weight is weight and weight.dtype == torch.half and model.body[0].training


class Merging(nn.Linear):
    """An adapter that adds itself to the weight in eval mode."""

    def train(self, mode=True):
        if self.training and not mode:
            self.weight.data += 1
        return super().train(mode)


def test_weights_that_eval_mode_writes_are_not_the_callers():
    model = Merging(5, 3)
    before = model.weight.clone()
    result = transplant.convert(model, (X,))
    assert model.training and torch.equal(model.weight, before)
    assert_same(keras_outputs(result, [OTHER]), torch_outputs(model.eval(), [OTHER]))


def with_attributes(run, **attributes):
    model = Net(run)
    for name, start in attributes.items():
        setattr(model, name, start)
    return model


def cached_grid(m, x):
    if m.kept is None or m.kept.shape[-1] != x.shape[-1]:
        m.kept = torch.arange(x.shape[-1]).type_as(x)
    return x + m.kept


def growing_table(m, x):
    if m.kept is None or x.shape[-1] > len(m.kept):
        m.kept = torch.arange(x.shape[-1], dtype=x.dtype).sin()
    return x + m.kept[: x.shape[-1]]


def tally(m, x):
    m.kept = (m.kept or 0) + 1 if m.kept is None else m.kept + 1
    return x.sin()


def logged_mean(m, x):
    m.kept = x.mean() if m.kept is None else 0.9 * m.kept + 0.1 * x.mean()
    return x.sin()


def scratch(m, x):
    m.kept = x.sin()
    return m.kept * x


@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize("run", [cached_grid, growing_table, tally, logged_mean, scratch])
def test_what_is_no_state(run, has_run):
    model = with_attributes(run, kept=None)
    if has_run:
        model(X)
    converted(model, X, shapes=[("batch", "length")], on=[torch.randn(3, 9)])

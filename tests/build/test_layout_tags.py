"""Random graphs that mix everything which moves axes. They test the layout tags, in both layouts."""

import math
import os
import random

import pytest
import torch
from helpers.conversion_checks import Net, converted, count_transposes, custom_layers, randomized
from torch import nn
from torch.nn import functional


def random_step(chance, x, earlier, parts):
    """A function of (model, x, earlier tensors). Axis 0 is the batch, and stays first between steps."""
    shape, name = list(x.shape[1:]), f"part{len(parts)}"
    axis, axes = chance.randrange(1, x.ndim), list(range(1, x.ndim))
    chance.shuffle(axes)

    def with_part(part, use=lambda part, x: part(x)):
        parts[name] = part
        return lambda m, x, _: use(getattr(m, name), x)

    def regrouped():
        count, lengths = math.prod(shape), []
        for _ in range(chance.randint(1, 3)):
            lengths.append(chance.choice([it for it in range(1, count + 1) if count % it == 0]))
            count //= lengths[-1]
        return lambda m, x, _: x.reshape(x.shape[0], *lengths, count)

    def joined():
        other = chance.choice([index for index, it in enumerate(earlier) if it.shape == x.shape])
        join = chance.choice([torch.mul, torch.sub, lambda *pair: torch.cat(pair, axis)])
        return lambda m, x, earlier: join(x, earlier[other])

    makers = [
        lambda: lambda m, x, _: x.permute(0, *axes),
        lambda: lambda m, x, _: x.transpose(0, axis).tanh().transpose(0, axis),
        lambda: lambda m, x, _: x.narrow(axis, shape[axis - 1] // 3, shape[axis - 1] - shape[axis - 1] // 3),
        lambda: lambda m, x, _: x - x.mean(axes[:2], keepdim=True) / 2,
        lambda: lambda m, x, _: x.softmax(axis),
        lambda: lambda m, x, _: x.flip(axis).cumsum(axes[0]),
        lambda: lambda m, x, _: x * x.amax(axis).unsqueeze(axis),
        lambda: lambda m, x, _: functional.pad(x, (1, 0, 0, 1) if x.ndim > 2 else (1, 0)),
        lambda: with_part(nn.Parameter(torch.randn([chance.choice([1, it]) for it in shape[axis - 1 :]])), torch.add),
        lambda: with_part(nn.Linear(shape[-1], chance.choice([3, 4]))),
        regrouped,
        regrouped,
        joined,
    ]
    if x.ndim < 5:
        makers += [lambda: lambda m, x, _: x.unsqueeze(axis), lambda: lambda m, x, _: torch.stack([x, -x], axis)]
    if x.ndim > 2:
        kind = getattr(nn, f"Conv{x.ndim - 2}d")
        makers += [lambda: with_part(kind(shape[0], chance.choice([1, 4, 6]), 3, padding=1))] * 5
        makers += [
            lambda: lambda m, x, _: x.sum(axis),
            lambda: lambda m, x, _: x.select(axis, -1),
            lambda: lambda m, x, _: x.flatten(min(axis, x.ndim - 2), min(axis + 1, x.ndim - 1)),
            lambda: lambda m, x, _: x.flatten(0, 1).sin().unflatten(0, (-1, shape[0])),
            lambda: with_part(getattr(nn, f"BatchNorm{x.ndim - 2}d")(shape[0])),
        ]
    return chance.choice(makers)()


def random_model(seed):
    chance, steps = random.Random(seed), []
    torch.manual_seed(seed)

    def run(m, x):
        tensors = [x]
        for step in steps:
            tensors.append(step(m, tensors[-1], tensors))
        return tensors[-1], tensors[len(tensors) // 2]

    model, parts = Net(run), {}
    tensors = [torch.randn(2, 4, *chance.choice([(4, 4), (3, 6), (6,), (2, 3, 4)]))]
    while len(steps) < 10:
        steps.append(random_step(chance, tensors[-1], tensors, parts))
        for name, part in parts.items():
            setattr(model, name, part)
        tensors.append(steps[-1](model.eval(), tensors[-1], tensors))
    return randomized(model), tensors[0]


@pytest.mark.parametrize("layout", ["channels_last", "torch"])
@pytest.mark.parametrize("seed", range(int(os.environ.get("GRAPHS", 15))))
def test_random_graph(seed, layout):
    model, x = random_model(seed)
    converted(model, x, layout=layout, shapes=[("batch", *x.shape[1:])], on=[torch.randn(5, *x.shape[1:])])


def tokens_and_back(m, x):
    y = m.a(x)
    return m.b(m.fc(m.norm(y.flatten(2).transpose(1, 2))).transpose(1, 2).reshape(y.shape))


def squeeze_and_excite(m, x):
    y = m.a(x)
    return m.b(y * m.fc(functional.adaptive_avg_pool2d(y, 1).flatten(1)).sigmoid()[:, :, None, None])


@pytest.mark.parametrize("run", [tokens_and_back, squeeze_and_excite])
def test_common_patterns_need_no_transpose(run):
    model = Net(run, a=nn.Conv2d(3, 6, 3), b=nn.Conv2d(6, 2, 1), norm=nn.LayerNorm(6), fc=nn.Linear(6, 6))
    free = [("batch", 3, "height", "width")]
    result = converted(randomized(model), torch.randn(2, 3, 8, 8), shapes=free, on=[torch.randn(1, 3, 9, 6)])
    assert count_transposes(result.model) == 0


def test_an_ordinary_network_is_all_stock_layers():
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.LayerNorm(60), nn.Linear(60, 2)
    model = converted(randomized(nn.Sequential(*layers)), torch.randn(2, 3, 7, 5)).model
    assert custom_layers(model) == []
    assert type(model.get_layer("1")).__name__ == "BatchNormalization"

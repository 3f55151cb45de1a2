"""What models spell out becomes one layer, and what only looks alike does not."""

import math
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from helpers.conversion_checks import (
    Net,
    assert_same,
    converted,
    from_own_spec,
    function,
    keras_outputs,
    randomized,
    torch_outputs,
)
from torch import nn

R = torch.randn


def kinds(result):
    return Counter(type(layer).__name__ for layer in result.model.layers) - Counter(InputLayer=9, Identity=9)


def weight(*shape):
    return nn.Parameter(R(shape))


ACTIVATIONS = {
    "erf": (lambda x: x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0))), "Activation"),
    "erf with a tensor": (lambda x: 0.5 * x * (1 + torch.erf(x / torch.sqrt(torch.tensor(2.0)))), "Activation"),
    "tanh": (lambda x: 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))), "TanhGELU"),
    "fast": (lambda x: 0.5 * x * (1.0 + torch.tanh(x * 0.7978845608 * (1.0 + 0.044715 * x * x))), "TanhGELU"),
    "swish": (lambda x: x / (1 + torch.exp(-x)), "Activation"),
    "mish": (lambda x: x * torch.tanh(F.softplus(x)), "Activation"),
    "another constant": (lambda x: 0.5 * x * (1 + torch.erf(x / 1.41)), "Formula"),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(name):
    spelling, kind = ACTIVATIONS[name]
    assert kinds(converted(function(spelling), R(2, 5, 7) * 3)) == {kind: 1}


def channels_first(m, x):
    u = x.mean(1, keepdim=True)
    x = (x - u) / torch.sqrt((x - u).pow(2).mean(1, keepdim=True) + 1e-3)
    return m.w[:, None, None] * x + m.b[:, None, None]


NORMS = {
    "rms": (lambda m, x: m.w * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-3)), "RMSNorm"),
    "rms by a sum": (lambda m, x: x / ((x * x).sum(-1, keepdim=True) / 6 + 1e-3).sqrt() * m.w, "RMSNorm"),
    "variance": (
        lambda m, x: m.w * (x - x.mean(-1, keepdim=True)) / (x.var(-1, False, True) + 1e-3).sqrt() + m.b,
        "LayerNormalization",
    ),
    "channels first": (channels_first, "LayerNormalization"),
    "unbiased": (lambda m, x: (x - x.mean(-1, keepdim=True)) / (x.var(-1, keepdim=True) + 1e-3).sqrt(), "Formula"),
    "epsilon outside": (lambda m, x: x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 1e-3), "Formula"),
}


@pytest.mark.parametrize("name", NORMS)
def test_norms(name, tmp_path):
    spelling, kind = NORMS[name]
    model, x = Net(lambda m, x: m.norm(x), norm=Net(spelling, w=weight(6), b=weight(6))), R(2, 6, 5, 6) * 0.1
    result = converted(model, x)
    assert type(result.model.get_layer("norm")).__name__ == kind
    assert set(kinds(result)) <= {kind, "Permute"}
    assert_same(keras_outputs(from_own_spec(result, model, tmp_path), [x]), torch_outputs(model, [x]))
    if kind != "Formula":
        result.check_gradients()


def halves(x, cos, sin):
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


ROTATIONS = {
    "halves": (lambda x, cos, sin: x * cos + torch.cat([-x[..., 4:], x[..., :4]], -1) * sin, 8),
    "pairs": (lambda x, cos, sin: cos * x + sin * torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2), 8),
    "half tables": (halves, 4),
}


@pytest.mark.parametrize("name", ROTATIONS)
def test_rotary_embeddings(name):
    turn, width = ROTATIONS[name]
    model = function(lambda x, cos, sin: turn(x.unflatten(-1, (3, 8)).transpose(1, 2), cos, sin))
    shapes = [("n", "t", 24), ("t", width), ("t", width)]
    others = [R(3, 7, 24), R(7, width), R(7, width)]
    result = converted(model, R(2, 5, 24), R(5, width), R(5, width), shapes=shapes, on=others)
    assert kinds(result) == {"RotaryEmbedding": 1, "Permute": 1}


def test_a_rotation_the_other_way_is_none():
    model = function(lambda x, cos, sin: x * cos + torch.cat([x[..., 4:], -x[..., :4]], -1) * sin)
    assert "RotaryEmbedding" not in kinds(converted(model, R(2, 5, 8), R(5, 8), R(5, 8)))


def repeated(x):
    n, heads, t, width = x.shape
    return x[:, :, None].expand(n, heads, 2, t, width).reshape(n, 2 * heads, t, width)


ATTENTIONS = {
    "plain": lambda m, q, k, v, keep: m.drop((q @ k.transpose(-1, -2) / math.sqrt(3)).softmax(-1)) @ v,
    "scaled first": lambda m, q, k, v, keep: ((q * 0.3) @ k.transpose(-2, -1)).softmax(dim=3) @ v,
    "filled": lambda m, q, k, v, keep: (q @ k.mT).masked_fill(keep == 0, -1e9).softmax(-1) @ v,
    "added": lambda m, q, k, v, keep: (q @ k.mT * 0.5 + (keep - 1) * 1e4).softmax(-1) @ v,
    "einsum": lambda m, q, k, v, keep: torch.einsum(
        "bhij,bhjd->bhid", (torch.einsum("bhid,bhjd->bhij", q, k) * 0.2).softmax(-1), v
    ),
    "groups": lambda m, q, k, v, keep: F.scaled_dot_product_attention(
        q, repeated(k[:, :2]), repeated(v[:, :2]), keep > 0
    ),
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention(name):
    def run(m, x, keep):
        q, k, v = (part.view(*x.shape[:2], 4, 3).transpose(1, 2) for part in m.qkv(x).chunk(3, -1))
        return ATTENTIONS[name](m, q, k, v, keep[:, None, None]).transpose(1, 2).flatten(2)

    def inputs(n, t):  # the first row sees nothing
        return R(n, t, 5), (torch.arange(t) < 2 * torch.arange(n)[:, None]).float()

    model = Net(run, qkv=nn.Linear(5, 36), drop=nn.Dropout(0.25)).eval()
    example, other = (inputs(*sizes) for sizes in ((2, 5), (3, 7)))
    if name == "added":  # where all is hidden, adding 1e4 leaves only rounding
        example[1][:, 0] = other[1][:, 0] = 1
    result = converted(model, *example, shapes=[("n", "t", 5), ("n", "t")], on=other)
    (layer,) = (layer for layer in result.model.layers if type(layer).__name__ == "Attention")
    assert (layer.dropout, layer.num_kv_heads) == (0.25 * (name == "plain"), 2 if name == "groups" else 4)
    assert name == "groups" or not {"Permute", "Softmax"} & set(kinds(result))
    assert name == "groups" or kinds(result)["Reshape"] <= 1  # of the mask


def test_attention_with_the_default_dropout():
    model = Net(lambda m, q, k, v: m.drop((q @ k.mT).softmax(-1)) @ v, drop=nn.Dropout()).eval()
    result = converted(model, R(2, 4, 5, 3), R(2, 4, 7, 3), R(2, 4, 7, 3))
    (layer,) = (layer for layer in result.model.layers if type(layer).__name__ == "Attention")
    assert layer.dropout == 0.5


def test_attention_weights_that_are_returned_are_computed_once():
    model = function(lambda q, v: ((weights := (q @ q.mT).softmax(-1)) @ v, weights))
    assert "Attention" not in kinds(converted(model, R(2, 5, 3), R(2, 5, 4)))


class Conv1D(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = weight(5, 7), weight(7)

    def forward(self, x):
        return torch.addmm(self.bias, x.view(-1, 5), self.weight).view(*x.shape[:-1], 7)


def test_a_product_with_a_weight_is_a_dense_layer_under_its_path():
    model = Net(
        lambda m, x: m.second(m.first(x)),
        first=Conv1D(),
        second=Net(lambda m, x: x @ m.w + m.b, w=weight(7, 3), b=weight(3)),
    )
    result = converted(model, R(2, 4, 5), shapes=[("n", "t", 5)], on=[R(3, 6, 5)])
    assert [layer.name for layer in result.model.layers[1:-1]] == ["first", "second"]
    assert kinds(result) == {"Dense": 2}


def test_what_does_nothing_disappears():
    model = function(lambda x, keep: ((x + 0) * 1.0 / 1, torch.ones((), dtype=torch.bool) & keep))
    assert not kinds(converted(model, R(2, 3), R(2, 3) > 0))
    assert kinds(converted(function(lambda ids: ids * 1.0), torch.arange(6).view(2, 3))) == {"Formula": 1}


def test_scales_and_offsets_hold_their_weights():
    scale = Net(lambda m, x: x * m.gamma, gamma=weight(6))
    model = randomized(Net(lambda m, x: m.scale(x + m.positions) * 2 + 1, scale=scale, positions=weight(1, 5, 6)))
    result = converted(model, R(2, 5, 6))
    found = [(layer.name, type(layer).__name__) for layer in result.model.layers[1:-1]]
    assert found == [("positions", "Offset"), ("scale", "Scale"), ("add", "Rescaling")]
    result.check_gradients()

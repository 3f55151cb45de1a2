"""Indices in a config whose slices have sizes as bounds."""

import re
from pathlib import Path

import pytest
import torch
from helpers.command_runs import blocks
from helpers.conversion_checks import assert_same, from_yaml, keras_outputs, randomized, torch_outputs
from torch import nn
from torch.nn import functional as F

import transplant
from transplant.spec.expand import expand
from transplant.spec.parse import parse_spec

CONFIG = """
version: 1
inputs:
  x: {{shape: [batch, length]}}
layers:
  - {{name: table, type: Parameter}}
  - {{name: half, type: neg, inputs: ["x[:, ::2]"]}}
  - {{type: tanh, inputs: ["{index}"]}}
"""


@pytest.mark.parametrize(
    ("index", "in_pytorch"),
    [
        ("table[:, :length]", lambda table, x: table[:, : x.size(1)]),
        ("table[1, -length:]", lambda table, x: table[1, -x.size(1) :]),
        (
            "table[..., x.shape[1] // 3 : half.size(1) + 40]",
            lambda table, x: table[..., x.size(1) // 3 : 40 + x[:, ::2].size(1)],
        ),
        ("table[0, :previous.size(1)]", lambda table, x: table[0, : x[:, ::2].size(1)]),
    ],
)
def test_a_bound_may_be_a_size(index, in_pytorch, tmp_path):
    table = torch.randn(3, 150)
    result = from_yaml(CONFIG.format(index=index), {"table": table}, tmp_path)
    for x in (torch.randn(2, 7), torch.randn(1, 30)):
        assert_same(keras_outputs(result, [x]), [in_pytorch(table, x).tanh().numpy()])


@pytest.mark.unit
@pytest.mark.parametrize(
    ("index", "words"),
    [
        ("table[:, :size(1)]", "such as length or x.size(1)"),
        ("table[:, :1.5]", "valid index"),
        ("table[:, length]", "a layer of the type slice, select"),
        ("table[:, :y.size(1)]", "Unknown tensor 'y'"),
    ],
)
def test_other_indices_are_refused(index, words):
    with pytest.raises(transplant.SpecError, match=re.escape(words)):
        expand(parse_spec(CONFIG.format(index=index)))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(12, 12) for _ in range(4))
        self.norm = nn.LayerNorm(12)

    def forward(self, x, mask):
        q, k, v = (part(x).unflatten(2, (4, -1)).transpose(1, 2) for part in (self.query, self.key, self.value))
        attended = F.scaled_dot_product_attention(q, k, v, attn_mask=mask[:, None, None, :])
        return self.norm(self.out(attended.transpose(1, 2).flatten(2)) + x)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.position = nn.Parameter(torch.randn(1, 128, 12))
        self.embedding = nn.Embedding(1000, 12)
        self.layers = nn.ModuleList([Layer(), Layer()])

    def forward(self, ids, mask):
        x = self.embedding(ids) + self.position[:, : ids.size(1)]
        for layer in self.layers:
            x = layer(x, mask)
        return x


def test_the_manuals_example_with_attention(tmp_path):
    page = Path(__file__).parents[2] / "docs/reference/config.md"
    (config,) = (text for text in blocks(page, "yaml") if "attention" in text)
    model = randomized(Encoder())
    inputs = [torch.randint(1000, (3, 7)), torch.arange(7) < torch.tensor([[7], [2], [5]])]
    assert_same(keras_outputs(from_yaml(config, model, tmp_path), inputs), torch_outputs(model, inputs))

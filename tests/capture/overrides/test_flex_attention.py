"""`flex_attention`, with its score functions and block masks."""

import pytest
import torch
from helpers.control_checks import follows
from helpers.conversion_checks import Net, assert_same, function, keras_outputs, torch_outputs
from torch import nn
from torch.nn.attention.flex_attention import BlockMask, and_masks, create_block_mask, flex_attention

import transplant
from transplant.errors import UnsupportedError

pytestmark = pytest.mark.filterwarnings("ignore")
HEADS = torch.randn(2, 2, 7, 4)


def causal(batch, head, query, key):
    return query >= key


def test_a_mask_made_in_forward_becomes_an_attention_layer_of_free_length(tmp_path):
    def run(m, x):
        q, k, v = m.qkv(x).unflatten(2, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        length = x.shape[1]
        mask = create_block_mask(lambda b, h, i, j: (i > j) & (i - j < 3), None, None, length, length, device="cpu")
        return flex_attention(q, k, v, block_mask=mask, scale=0.7).transpose(1, 2).flatten(2)  # Row 0 is all masked.

    calls = torch.randn(2, 7, 5), torch.randn(3, 1, 5), torch.randn(1, 131, 5)
    result = follows(tmp_path, Net(run, qkv=nn.Linear(5, 24)), *calls, shapes=[("n", "t", 5)])
    assert any(isinstance(layer, transplant.layers.Attention) for layer in result.model.layers)


def test_a_score_function_with_captured_tensors_and_grouped_heads(tmp_path):
    def run(m, q, kv, documents):
        def score_mod(score, b, h, i, j):
            return 3 * torch.tanh(score / 3) + m.slopes[h] * (j - i) / q.shape[2] + m.table[h, (i - j).clamp(-2, 2)]

        mask_mod = and_masks(lambda b, h, i, j: documents[b][i] == documents[b, j], lambda b, h, i, j: i > j)
        mask = create_block_mask(mask_mod, q.shape[0], None, q.shape[2], kv.shape[2], device="cpu")
        return flex_attention(q, kv, -kv, score_mod, mask, enable_gqa=True, return_lse=True)

    def call(batch, length):
        return torch.randn(batch, 4, length, 3), torch.randn(batch, 2, length, 3), torch.randint(2, (batch, length))

    model = Net(run, slopes=torch.randn(4), table=nn.Parameter(torch.randn(4, 5)))
    shapes = [("n", 4, "t", 3), ("n", 2, "t", 3), ("n", "t")]
    follows(tmp_path, model, call(2, 7), call(3, 11), call(1, 1), shapes=shapes)


def test_a_stored_mask_and_a_compiled_function():
    model = Net(lambda m, x: m.attend(x, x.sin(), x.cos(), block_mask=m.mask))
    model.mask = create_block_mask(causal, None, None, 7, 7, device="cpu", BLOCK_SIZE=2)
    model.attend = torch.compile(flex_attention, backend="eager")
    result, other = transplant.convert(model, (HEADS,)), (torch.randn(3, 2, 7, 4),)
    assert_same(keras_outputs(result, other), torch_outputs(model, other))
    assert "require" not in result.spec.to_yaml()


def test_blocks_that_the_mask_function_does_not_describe_are_refused():
    diagonal = torch.ones(1, 1, 2, dtype=torch.int32), torch.tensor([[[[0, 1], [1, 0]]]], dtype=torch.int32)
    mask = BlockMask.from_kv_blocks(*diagonal, BLOCK_SIZE=4, seq_lengths=(7, 7))
    with pytest.raises(UnsupportedError, match="Put the whole mask in mask_mod"):
        transplant.convert(function(lambda x: flex_attention(x, x, x, block_mask=mask)), (HEADS,), [None])

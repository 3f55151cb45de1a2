"""Attention and transformer layers, against PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers.conversion_checks import (
    Net,
    assert_same,
    converted,
    from_yaml,
    function,
    keras_outputs,
    randomized,
    torch_outputs,
)
from torch import nn

import transplant
from transplant.errors import UnsupportedError


def padding(*lengths):
    return torch.arange(max(lengths)) >= torch.tensor(lengths)[:, None]


def test_masks_at_any_size(tmp_path):
    def attend(q, k, bias):
        hidden = bias.masked_fill(bias < 0.5, -torch.inf)  # some rows see nothing
        options = [{}, {"attn_mask": hidden}, {"attn_mask": bias > 0.5}, {"is_causal": True, "scale": 1.0}]
        return [F.scaled_dot_product_attention(q, k, k * 2, enable_gqa=True, **it) for it in options]

    def inputs(batch, rows, columns):
        return torch.randn(batch, 4, rows, 6), torch.randn(batch, 2, columns, 6), torch.randn(rows, columns)

    shapes = [("batch", 4, "rows", 6), ("batch", 2, "columns", 6), ("rows", "columns")]
    result = converted(function(attend), *inputs(2, 5, 3), on=inputs(3, 9, 2), shapes=shapes)
    result.save(tmp_path / "model.tflite")
    assert b"Flex" not in (tmp_path / "model.tflite").read_bytes()


def test_softmax_of_more_axes_than_onednn_takes(tmp_path):
    model = function(lambda x: (x.softmax(-1), F.softmin(x, -1), F.scaled_dot_product_attention(x, x, x * 2)))
    result = converted(model, torch.randn(2, 3, 1, 2, 5, 3))
    result.save(tmp_path / "model.tflite")


def test_dropout_in_eval_mode_is_refused():
    model = function(lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5))
    with pytest.raises(UnsupportedError, match="random"):
        transplant.convert(model, (torch.randn(2, 3, 5, 4),))


def test_multihead_options():
    def attend(m, x, memory, bias):
        causal = nn.Transformer.generate_square_subsequent_mask(5)
        return [
            m.own(x, x, x, attn_mask=causal, is_causal=True, need_weights=False)[0],
            m.own(x[0], x[0], x[0], key_padding_mask=x[1, :, 0], average_attn_weights=False),
            m.cross(x, memory, memory, key_padding_mask=bias, attn_mask=causal[:, :3], need_weights=False)[0],
        ]

    own = nn.MultiheadAttention(6, 3, batch_first=True, add_zero_attn=True, bias=False)
    model = randomized(Net(attend, own=own, cross=nn.MultiheadAttention(6, 2, batch_first=True)))
    converted(model, torch.randn(2, 5, 6), torch.randn(2, 3, 6), torch.randn(2, 3))


def test_multihead_keeps_its_name_and_dropout():
    model = Net(lambda m, x: m.attn(x, x, x, need_weights=False)[0], attn=nn.MultiheadAttention(6, 3, dropout=0.5))
    x = torch.randn(5, 2, 6)
    result = converted(randomized(model), x, on=[torch.randn(3, 7, 6)], shapes=[("time", "batch", 6)])
    assert [layer.type for layer in result.spec.layers] == ["MultiheadAttention"]
    assert result.model.get_layer("attn.out_proj").count_params() == 42
    assert not np.allclose(result.model(x.numpy(), training=True), result.model(x.numpy()))


def test_encoder_with_padding_matches_nested_tensors():
    layer = nn.TransformerEncoderLayer(8, 2, 5, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 1, nn.LayerNorm(8))
    model = randomized(Net(lambda m, x, mask: m.encoder(x, src_key_padding_mask=mask), encoder=encoder))
    shapes = [("batch", "time", 8), ("batch", "time")]
    result = converted(model, torch.randn(2, 9, 8), padding(9, 7), shapes=shapes)
    for mask in (padding(2, 6, 4), padding(2, 6, 4).flip(1)):  # only padding at the end is skipped
        inputs = [torch.randn(3, 6, 8), mask]
        assert_same(keras_outputs(result, inputs), torch_outputs(model, inputs))


def test_transformer_with_causal_masks_at_any_length():
    def translate(m, source, target):
        masks = [nn.Transformer.generate_square_subsequent_mask(it.shape[0]) for it in (source, target)]
        return m.net(source, target, *masks)

    with pytest.warns(UserWarning, match="nested"):
        model = randomized(Net(translate, net=nn.Transformer(6, 3, 1, 1, 5)))
    inputs, other = (torch.randn(5, 2, 6), torch.randn(4, 2, 6)), (torch.randn(3, 1, 6), torch.randn(7, 1, 6))
    converted(model, *inputs, on=other, shapes=[("source", "batch", 6), ("target", "batch", 6)])


def test_handwritten_encoder_layer(tmp_path):
    layer = nn.TransformerEncoderLayer(6, 3, 5, batch_first=True, norm_first=True, bias=False)
    model = randomized(Net(lambda m, x, mask: m.block(x, src_key_padding_mask=mask), block=layer))
    text = """
inputs:
  x: {shape: [batch, 7, 6]}
  mask: {shape: [batch, 7], dtype: bool}
layers:
  - {name: block, type: TransformerEncoderLayer, inputs: [x], src_key_padding_mask: mask, nhead: 3,
     batch_first: true, norm_first: true}
"""
    result, inputs = from_yaml(text, model, tmp_path), [torch.randn(2, 7, 6), padding(7, 3)]
    assert_same(keras_outputs(result, inputs), torch_outputs(model, inputs))
    assert result.model.get_layer("block.linear1").units == 5

"""Packed sequences, against PyTorch."""

import numpy as np
import pytest
import tensorflow as tf
import torch
from helpers.conversion_checks import (
    Net,
    assert_same,
    converted,
    from_own_spec,
    from_yaml,
    in_tflite,
    keras_outputs,
    torch_outputs,
)
from torch import nn
from torch.nn.utils import prune
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pack_sequence, pad_packed_sequence

import transplant
from transplant.errors import TransplantError, UnsupportedError

FREE = [("n", "t", 4), ("n",)]
EXAMPLE = torch.randn(2, 7, 4), torch.tensor([4, 7])
OTHER = torch.randn(3, 9, 4), torch.tensor([2, 8, 4])


def pack(x, lengths):
    return pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)


def encode(m, x, lengths):
    outputs, (hidden, _) = m.rnn(pack(x, lengths.cpu()))
    return pad_packed_sequence(outputs, batch_first=True)[0], hidden


def test_two_layers_in_both_directions(tmp_path):
    model = Net(encode, rnn=nn.LSTM(4, 5, 2, batch_first=True, bidirectional=True)).eval()
    result, expected = converted(model, *EXAMPLE, on=OTHER, shapes=FREE), torch_outputs(model, OTHER)
    assert not {"sort", "nonzero"} & {layer.type for layer in result.spec.layers}
    assert_same(in_tflite(result, tmp_path)(OTHER), expected)
    assert_same(keras_outputs(from_own_spec(result, model, tmp_path), OTHER), expected)
    assert pack_padded_sequence.__code__.co_name == "pack_padded_sequence"


def test_first_states_a_projection_and_a_total_length():
    def run(m, x, lengths, h, c):
        outputs, last = m.rnn(pack_padded_sequence(x, lengths, enforce_sorted=False), hx=(h, c))
        return pad_packed_sequence(outputs, padding_value=-2.5, total_length=11), last

    model = Net(run, rnn=nn.LSTM(4, 5, proj_size=3, bidirectional=True, batch_first=True)).eval()
    example = torch.randn(7, 2, 4), torch.tensor([4, 6]).int(), torch.randn(2, 2, 3), torch.randn(2, 2, 5)
    other = torch.randn(13, 3, 4), torch.tensor([1, 9, 4]).int(), torch.randn(2, 3, 3), torch.randn(2, 3, 5)
    converted(model, *example, on=other, shapes=[("t", "n", 4), ("n",), (2, "n", 3), (2, "n", 5)])


def test_invalid_lengths_fail(tmp_path):
    model = Net(lambda m, x, n: m.rnn(pack_padded_sequence(x, n, True))[1], rnn=nn.GRU(4, 3)).eval()
    x = OTHER[0]
    result = converted(model, EXAMPLE[0], torch.tensor([6, 4]), on=(x, torch.tensor([9, 4, 4])), shapes=FREE)
    lite = in_tflite(result, tmp_path)
    for lengths in map(torch.tensor, ([5, 2, 0], [10, 4, 2], [4, 5, 2])):
        with pytest.raises(tf.errors.InvalidArgumentError, match="Each length"):
            keras_outputs(result, (x, lengths))
        with pytest.raises((TransplantError, RuntimeError), match=r"(?i)gather|index"):
            lite((x, lengths))


def test_the_fields_can_be_used(tmp_path):
    def run(m, x, lengths):
        packed = pack(x, lengths)
        packed.data.relu_()
        outputs, _ = m.rnn(packed)
        rebuilt = PackedSequence(m.head(m.drop(outputs.data)), *outputs[1:])
        in_sorted_order = PackedSequence(rebuilt.data, rebuilt.batch_sizes)
        return m.head2(pad_packed_sequence(rebuilt, True)[0]), pad_packed_sequence(in_sorted_order), *rebuilt

    model = Net(run, rnn=nn.RNN(4, 5), drop=nn.Dropout(0.3), head=nn.Linear(5, 3), head2=nn.Linear(3, 2)).eval()
    tied = torch.randn(5, 9, 4), torch.tensor([2, 8, 4, 8, 2])
    result = converted(model, *EXAMPLE, on=tied, shapes=FREE)
    assert_same(in_tflite(result, tmp_path)(tied), torch_outputs(model, tied))


@pytest.mark.parametrize(
    ("lengths", "shapes"),
    [
        (lambda n: [3, 6], [(2, "t", 4), (2,)]),
        (lambda n: [n[0], n[1] - 1], [(2, "t", 4), (2,)]),
        (lambda n: n.tolist(), [(2, "t", 4), (2,)]),
        (lambda n: n.tolist(), FREE),
        (lambda n: n.cpu().numpy(), FREE),
    ],
)
def test_other_forms_of_lengths(lengths, shapes):
    model = Net(lambda m, x, n: pad_packed_sequence(pack(x, lengths(n)), padding_value=1.5))
    converted(model, *EXAMPLE, on=OTHER if shapes is FREE else (OTHER[0][:2], OTHER[1][:2]), shapes=shapes)


def test_a_list_of_sequences():
    def run(m, a, b):
        outputs, last = m.rnn(pack_sequence([a, b], enforce_sorted=False))
        return pad_packed_sequence(outputs), last

    model, other = Net(run, rnn=nn.GRU(4, 3)).eval(), (torch.randn(8, 4), torch.randn(1, 4))
    converted(model, torch.randn(3, 4), torch.randn(5, 4), on=other, shapes=[("a", 4), ("b", 4)])


def test_attention_over_the_padded_output():
    def run(m, x, lengths):
        outputs = pad_packed_sequence(m.rnn(pack(x, lengths))[0], batch_first=True)[0]
        is_padding = torch.arange(outputs.size(1))[None] >= lengths[:, None]
        scores = m.score(outputs.view(-1, 3)).view(x.size(0), -1).masked_fill(is_padding, -1e9)
        return torch.bmm(scores.softmax(1).unsqueeze(1), outputs), outputs[:, -1], outputs.max(1).values

    converted(Net(run, rnn=nn.GRU(4, 3), score=nn.Linear(3, 1)).eval(), *EXAMPLE, on=OTHER, shapes=FREE)


def test_gradients_ignore_the_padding():
    model = Net(encode, rnn=nn.LSTM(4, 3, bidirectional=True)).eval()
    result, x, lengths = converted(model, *EXAMPLE, shapes=FREE), OTHER[0].clone(), OTHER[1]
    x[0, 2:] = torch.nan
    sum(y.square().sum() for y in model(x, lengths)).backward()
    with tf.GradientTape() as tape:
        loss = sum(tf.reduce_sum(y**2) for y in tf.nest.flatten(result.model([x.numpy(), lengths.numpy()])))
    got = np.concatenate([np.ravel(it) for it in tape.gradient(loss, result.model.trainable_variables)])
    assert_same([np.sort(got)], [np.sort(np.concatenate([it.grad.ravel() for it in model.parameters()]))])


def test_lengths_in_a_spec(tmp_path):
    model = Net(lambda m, x, n: m.rnn(pack(x, n))[1], rnn=nn.GRU(4, 3, bidirectional=True)).eval()
    text = """
inputs:
  x: {shape: [batch, time, 4], example: [3, 6, 4]}
  counts: {shape: [batch], example: [3], dtype: int64, range: [1, 6]}
layers: [{name: rnn, type: GRU, input: x, lengths: counts, batch_first: true, bidirectional: true, outputs: [y, h]}]
outputs: [h]
"""
    assert_same(keras_outputs(from_yaml(text, model, tmp_path), OTHER), torch_outputs(model, OTHER))


def test_other_batch_sizes_are_refused():
    model = Net(lambda m, x: m.rnn(PackedSequence(x, torch.tensor([2, 2, 1])))[1], rnn=nn.GRU(4, 3))
    with pytest.raises(UnsupportedError, match=r"test_packed_sequences.py:\d+.*batch_sizes"):
        transplant.convert(model, (torch.randn(5, 4),), shapes=[None])


def test_a_layer_that_is_taken_apart_is_refused():
    layer = prune.random_unstructured(nn.GRU(4, 3), "weight_hh_l0", 0.5)
    with pytest.raises(UnsupportedError, match=r"packed sequence at .*test_packed_sequences.py:\d+"):
        transplant.convert(Net(lambda m, x, n: m.rnn(pack(x, n))[1], rnn=layer), EXAMPLE)

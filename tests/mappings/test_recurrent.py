"""Recurrent layers and cells, against PyTorch."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from helpers.conversion_checks import Net, assert_same, converted, from_yaml, keras_outputs, torch_outputs
from torch import nn
from torch.nn.utils import prune

FREE = [("batch", "time", 6)]


def with_states(layer):
    return Net(lambda m, x, *hx: m.rnn(x, hx if len(hx) > 1 else hx[0]), rnn=layer).eval()


@pytest.mark.parametrize("suffix", [".keras", ".h5", ".tflite"])
def test_states_in_and_out_at_any_size(suffix, tmp_path):
    model = with_states(nn.LSTM(6, 3, bidirectional=True, batch_first=True))
    inputs = torch.randn(2, 5, 6), torch.randn(2, 2, 3), torch.randn(2, 2, 3)
    other = torch.randn(3, 8, 6), torch.randn(2, 3, 3), torch.randn(2, 3, 3)
    result = converted(model, *inputs, on=other, shapes=[*FREE, (2, "batch", 3), (2, "batch", 3)])
    assert isinstance(result.model.get_layer("rnn"), keras.layers.Bidirectional)
    result.save(tmp_path / f"model{suffix}")  # checks the file as it loads again
    assert b"Flex" not in (tmp_path / f"model{suffix}").read_bytes()


@pytest.mark.parametrize("layer", [nn.GRU(6, 3, bias=False), nn.LSTM(6, 4, proj_size=3)], ids=str)
def test_unbatched(layer):
    states = [torch.randn(1, 3), torch.randn(1, 4)][: 1 + isinstance(layer, nn.LSTM)]
    converted(with_states(layer), torch.randn(5, 6), *states, shapes=[("time", 6), *[None] * len(states)])


def test_projection_runs_in_tflite(tmp_path):
    model = nn.LSTM(6, 4, proj_size=3, bidirectional=True, batch_first=True).eval()
    converted(model, torch.randn(2, 5, 6), on=[torch.randn(3, 1, 6)], shapes=FREE).save(tmp_path / "model.tflite")
    assert b"Flex" not in (tmp_path / "model.tflite").read_bytes()


@pytest.mark.parametrize("frozen", [False, True], ids=["stock", "partly frozen"])
def test_gradients(frozen):
    model, x = nn.GRU(6, 3, batch_first=True).eval(), torch.randn(2, 5, 6)
    model.bias_ih_l0.requires_grad_(not frozen)
    result = converted(model, x)
    model(x)[0].square().sum().backward()
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(result.model(x.numpy())[0] ** 2)
    got = np.concatenate([np.ravel(it) for it in tape.gradient(loss, result.model.trainable_variables)])
    expected = np.concatenate([it.grad.ravel() for it in model.parameters() if it.requires_grad])
    assert_same([np.sort(got)], [np.sort(expected)])


def test_spec_takes_sizes_from_the_checkpoint_and_keeps_dropout(tmp_path):
    model, x = Net(lambda m, x: m.rnn(x)[0], rnn=nn.GRU(6, 3, 2, dropout=0.5)).eval(), torch.randn(5, 2, 6)
    text = """
inputs: {x: {shape: [time, batch, 6], example: [4, 3, 6]}}
layers: [{name: rnn, type: GRU, dropout: 0.5, outputs: [y]}]
"""
    result = from_yaml(text, model, tmp_path)
    assert_same(keras_outputs(result, [x]), torch_outputs(model, [x]))
    assert not np.allclose(result.model(x.numpy(), training=True), result.model(x.numpy()))


def test_cell_in_a_loop_has_its_weights_once():
    def unrolled(m, x):
        state = None
        for step in x.unbind(1):
            state = m.cell(step, state)
        return state

    model = Net(unrolled, cell=nn.LSTMCell(6, 3)).eval()
    result = converted(model, torch.randn(2, 3, 6), on=[torch.randn(5, 3, 6)])
    assert result.model.count_params() == sum(it.numel() for it in model.parameters())


def test_frozen_layer_stays_frozen():
    model = nn.RNN(6, 3, bidirectional=True).requires_grad_(False).eval()
    assert not converted(model, torch.randn(5, 2, 6)).model.trainable_variables


def test_pruned_layer_is_taken_apart():
    layer = prune.random_unstructured(nn.GRUCell(6, 3), "weight_hh", 0.5)
    converted(layer.eval(), torch.randn(2, 6))

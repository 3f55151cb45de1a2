"""Attention over a fixed cache stops after the last visible position, and still gives PyTorch's results."""

import numpy as np
import pytest
import torch
from ai_edge_litert.interpreter import Interpreter
from helpers.export_checks import lite_operators
from helpers.tiny_models import tiny
from torch import nn

import transplant
from transplant.export.generating.forcing import forced_logits
from transplant.export.lite.optimize.filled_cache import LENGTH_STEP
from transplant.pipeline.sources.hub.fixed_cache.state import _UPDATE_SLICE

POSITIONS = 2 * LENGTH_STEP + 23
LOWEST = torch.finfo(torch.float32).min


class CappedAttention(nn.Module):
    """Written out, with a cap on the scores, and with a bias for each position before the mask."""

    def __init__(self):
        super().__init__()
        self.bias = nn.Parameter(torch.randn(2, 1, POSITIONS))

    def forward(self, x, keys, values, mask, start):
        keys = _UPDATE_SLICE(keys, x, start[0], -2)
        values = _UPDATE_SLICE(values, -x, start[0], -2)
        scores = (x @ keys.mT / 3).tanh() * 3 + self.bias
        return (scores + mask).softmax(-1) @ values


def attention_inputs(last_visible, hidden=LOWEST):
    x, keys, values = (torch.randn(1, 2, length, 5) for length in (3, POSITIONS, POSITIONS))
    is_visible = torch.arange(POSITIONS) <= torch.tensor(last_visible)[:, None]
    mask = torch.where(is_visible, torch.randn(1, 1, 3, POSITIONS), hidden)
    return {"x": x, "keys": keys, "values": values, "mask": mask, "start": torch.tensor([1])}


@pytest.fixture(scope="module")
def converted():
    torch.manual_seed(0)
    model = CappedAttention()
    example = attention_inputs([5, 6, 70])
    shapes = [tuple(x.shape) for x in example.values()]
    return model, transplant.convert(model, tuple(example.values()), shapes, layout="torch")


@pytest.fixture(scope="module")
def attention(converted, tmp_path_factory):
    model, conversion = converted
    conversion.save(path := tmp_path_factory.mktemp("attention") / "m.tflite")
    runner = Interpreter(str(path)).get_signature_runner()

    def compare(inputs, file_inputs):
        (result,) = runner(**{name: x.numpy() for name, x in file_inputs.items()}).values()
        np.testing.assert_allclose(result, model(**inputs).detach(), atol=1e-5)

    return compare


@pytest.mark.parametrize("hidden", [LOWEST, -torch.inf])
@pytest.mark.parametrize("last", [POSITIONS - 1, 0, LENGTH_STEP, LENGTH_STEP - 1, 2 * LENGTH_STEP])
def test_nothing_after_the_last_visible_step_is_read(attention, last, hidden):
    inputs = attention_inputs([0, last, last // 2], hidden)
    spoiled = {name: inputs[name].clone() for name in ("keys", "values")}
    for cache in spoiled.values():
        cache[:, :, (last // LENGTH_STEP + 1) * LENGTH_STEP :] = torch.nan
    attention(inputs, inputs | spoiled)


@pytest.mark.parametrize(("last_visible", "hidden"), [([4, -1, 9], LOWEST), ([4, -1, 9], -torch.inf), ([4, 5, 6], -3)])
def test_a_row_that_is_all_masked_and_a_mild_mask_keep_their_weights(attention, last_visible, hidden):
    inputs = attention_inputs(last_visible, hidden)
    attention(inputs, inputs)


def test_a_static_file_has_no_length_that_varies(converted, tmp_path):
    converted[1].save(path := tmp_path / "m.tflite", static=True)
    assert all(-1 not in tensor["shape_signature"] for tensor in Interpreter(str(path)).get_tensor_details())


def test_a_language_model_follows_pytorch_as_its_text_grows_and_after_a_longer_one(tmp_path):
    model = tiny("mistral", "AutoModelForCausalLM", num_hidden_layers=1, num_key_value_heads=2, sliding_window=70)
    model.save_pretrained(tmp_path / "model")
    path = tmp_path / "m.tflite"
    transplant.convert_pretrained(tmp_path / "model", generate=True, context=POSITIONS).save(path)
    assert "RANGE" in lite_operators(path)
    for prompt_length, length in ((LENGTH_STEP - 3, POSITIONS), (2, 9), (POSITIONS - 4, POSITIONS)):
        ids = torch.randint(3, 90, (1, length + 1))
        logits = forced_logits(path, {"input_ids": ids[:, :prompt_length].numpy()}, ids[0, prompt_length:].numpy())
        np.testing.assert_allclose(logits, model(ids).logits[0, prompt_length - 1 : -1].detach(), atol=2e-4)

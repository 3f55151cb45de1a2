"""The model as a Keras user meets it: its layers' names, its blocks, and its outputs."""

import keras
import numpy as np
import pytest
import torch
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
from helpers.tiny_models import TOKEN_SHAPES, tiny, tokens
from torch import nn

import transplant

R = torch.randn


def formulas(model):
    return [layer for layer in model.layers if hasattr(layer, "expression")]


def test_a_chain_is_one_formula_and_a_module_keeps_its_own():
    model = Net(lambda m, x, y: (m.act((x.exp() - y).abs().sqrt()) / 3).cos(), act=nn.Softsign())
    result = converted(model, R(2, 3, 5), R(2, 3, 5))
    assert [layer.name for layer in formulas(result.model)] == ["sqrt", "act", "cos"]
    tap = keras.Model(result.model.inputs, result.model.get_layer("act").output)
    assert len(formulas(tap)) == 2


def test_slices_that_make_up_a_tensor_are_one_split():
    def run(m, x):
        y, z = m.conv(x), m.fc(x).unflatten(-1, (2, 3))
        return m.a(y[:, -2:]), m.b(y[:, :3]), m.c(z[..., 1, :]), m.c(z[..., 0, :])

    parts = {"conv": nn.Conv2d(3, 5, 1), "a": nn.Conv2d(2, 1, 1), "b": nn.Conv2d(3, 1, 1)}
    result = converted(Net(run, fc=nn.Linear(7, 6), c=nn.Linear(3, 2), **parts), torch.randn(2, 3, 5, 7))
    assert [type(layer).__name__ for layer in result.model.layers].count("Split") == 2


def test_tokens_move_into_the_batch_by_a_named_layer(tmp_path):
    model = Net(lambda m, x: m.bn(m.fc(x).flatten(0, 1)).reshape(-1, 5, 4), fc=nn.Linear(3, 4), bn=nn.BatchNorm1d(4))
    result = converted(model.eval(), torch.randn(2, 5, 3), on=[torch.randn(3, 5, 3)])
    assert [type(layer).__name__ for layer in result.model.layers].count("BatchReshape") == 2
    result.save(tmp_path / "m.keras", tmp_path / "m.py", tmp_path / "m.tflite")


def test_formulas_that_share_a_step_or_differ_in_precision():
    model = function(lambda x: ((y := x.exp() + 1).sin(), y.log(), (x.double().exp() * 3).float().sin()))
    assert converted(model, R(2, 5)).report.passed


@pytest.fixture(scope="module")
def gpt2():
    model = tiny("gpt2", "AutoModelForCausalLM", use_cache=False, vocab_size=900)
    return model, transplant.convert(model, tokens(), shapes=TOKEN_SHAPES)


def test_every_module_with_a_weight_has_a_layer(gpt2):
    model, result = gpt2
    containers = [path for path, module in model.named_modules() if list(module.parameters(recurse=False))]
    assert {type(result.model.get_layer(path)).__name__ for path in containers} == {
        *("Dense", "Embedding", "LayerNormalization", "TiedDense")
    }
    assert len(formulas(result.model)) <= 4
    assert result.model.count_params() == sum(weight.numel() for weight in model.parameters())
    assert "token_type_ids" in "".join(result.report.notes)
    result.check_gradients()


@pytest.mark.parametrize("file", ["m.keras", "m.h5", "m.tflite", "m.pb", "saved", "half.tflite"])
def test_a_tied_table_is_stored_once(file, tmp_path):
    table, head = nn.Embedding(9000, 16), nn.Linear(16, 9000, bias=False)
    head.weight = table.weight
    model = randomized(nn.Sequential(table, nn.LayerNorm(16), head))
    is_half = file == "half.tflite"
    transplant.convert(model, (torch.randint(9000, (2, 3)),)).save(
        tmp_path / file, quantize="float16" if is_half else None
    )
    size = sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file())
    assert size < 1.3 * table.weight.numel() * (2 if is_half else 4)


def test_keras_own_quantization_and_lora_reach_a_tied_table(gpt2, tmp_path):
    model, result = gpt2
    result.save(tmp_path / "m.keras")
    given = tokens(3, 5)
    expected = model(**given).logits.detach().numpy()
    small, adapted = (keras.saving.load_model(tmp_path / "m.keras") for _ in range(2))
    small.quantize("int8")
    assert small.get_layer("transformer.wte").quantization_mode == "int8"
    got = np.asarray(small([x.numpy() for x in given.values()]))
    assert 0 < np.linalg.norm(got - expected) < 0.1 * np.linalg.norm(expected)
    (table := adapted.get_layer("transformer.wte")).enable_lora(2)
    table.lora_embeddings_b.assign(np.random.default_rng(0).normal(size=(2, 32)))
    torch.nn.init.zeros_((twin := tiny("gpt2", "AutoModelForCausalLM", vocab_size=900)).lm_head.weight)
    twin.lm_head.weight.data += torch.tensor(np.asarray(table.embeddings))
    assert_same([np.asarray(adapted([x.numpy() for x in given.values()]))], [twin(**given).logits.detach().numpy()])


def unit(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def backbone():
    return randomized(
        Net(
            lambda m, x: (m.head(y := m.body(x)), y.mean((2, 3))),
            body=nn.Sequential(unit(3, 4), unit(4, 5)),
            head=nn.Conv2d(5, 2, 1),
        )
    )


def test_blocks_are_models_that_run_alone_and_freeze(tmp_path):
    model, x = backbone(), R(2, 3, 9, 11)
    result = converted(model, x, shapes=[("n", 3, "h", "w")], nested=True)
    result.save(*(tmp_path / name for name in ("m.keras", "m.h5", "m.py", "m.tflite")))
    result.check_gradients()
    for twin in (
        keras.saving.load_model(tmp_path / "m.keras"),
        from_own_spec(result, model, tmp_path, nested=True).model,
    ):
        block, inner = twin.get_layer("body").get_layer("body.1"), R(2, 4, 7, 6)
        got = np.asarray(block(inner.numpy().transpose(0, 2, 3, 1))).transpose(0, 3, 1, 2)
        assert_same([got], torch_outputs(model.body[1], [inner]))
        assert isinstance(twin.get_layer("head"), keras.layers.Conv2D)
        twin.get_layer("body").trainable = False
        assert len(twin.trainable_weights) == 2


def test_a_block_that_is_called_twice_is_one_model(tmp_path):
    model = randomized(Net(lambda m, a, b: m.tower(a).mean((2, 3)) - m.tower(b).mean((2, 3)), tower=unit(3, 4)))
    result = converted(model, R(2, 3, 9, 8), R(2, 3, 5, 7), nested=True)
    assert [layer.name for layer in result.model.layers if isinstance(layer, keras.Model)] == ["tower"]
    result.save(tmp_path / "m.keras", tmp_path / "m.h5", tmp_path / "m.tflite")
    assert keras.saving.load_model(tmp_path / "m.keras").count_params() == result.model.count_params()


def test_a_transformer_block_takes_what_its_forward_does(tmp_path):
    result = transplant.convert(tiny("llama", use_cache=False), tokens(), shapes=TOKEN_SHAPES, nested=True)
    block = result.model.get_layer("layers").get_layer("layers.1")
    assert [(x.dtype, x.ndim) for x in block.inputs] == [("float32", 3)] * 3 + [("bool", 4)]
    assert len(block.outputs) == 1
    result.save(tmp_path / "m.keras", tmp_path / "m.py")


def test_chosen_outputs(tmp_path):
    model, x = backbone(), R(2, 3, 9, 11)
    result = transplant.convert(model, (x,), outputs=["output_1", "body.0.1"])
    expected = [torch_outputs(model, [x])[1], *torch_outputs(model.body[0][:2], [x])]  # before the ReLU overwrites it
    assert_same(keras_outputs(result, [x]), expected)
    assert result.model.output_names == ["output_1", "body.0.1"]
    assert "head" not in [layer.name for layer in result.model.layers]
    cut = from_own_spec(transplant.convert(model, (x,)), model, tmp_path, outputs=["body.0"])
    assert_same(keras_outputs(cut, [x]), torch_outputs(model.body[0], [x]))
    assert cut.model.count_params() == 4 * 27 + 4 + 16


@pytest.mark.parametrize(
    ("outputs", "words"), [(["bodi"], "Did you mean 'body'"), ([], "list of names"), ([0], "list")]
)
def test_outputs_that_are_not_there(outputs, words):
    with pytest.raises(transplant.SpecError, match=words):
        transplant.convert(backbone(), (R(2, 3, 9, 11),), outputs=outputs)

import copy
from pathlib import Path

import keras
import numpy as np
import pytest
import torch
from helpers.command_runs import (
    files_here,
    own_folder_and_seed,  # noqa: F401
    run,
    write_project,
)
from helpers.config_weights import weights_for
from helpers.conversion_checks import Net, assert_same, keras_outputs, randomized, torch_outputs
from safetensors.torch import load_file
from torch import nn

import transplant
from transplant.layers import Formula, Weight
from transplant.pipeline.restore import restore

RESTORE = "restore tuned.keras config.yaml --like model.pth -o tuned.pth"


def cnn():
    parts = [nn.Conv2d(3, 4, (3, 2)), nn.BatchNorm2d(4), nn.PReLU(4), nn.Conv2d(4, 8, 3, groups=4)]
    return randomized(nn.Sequential(*parts, nn.ConvTranspose2d(8, 2, 3, 2)))


def tune(result, variables=None):
    for variable in result.model.trainable_weights if variables is None else variables:
        variable.assign_add(0.1 * torch.rand(tuple(variable.shape)).numpy())
    result.model.save("tuned.keras")


def assert_restored(result, model, *inputs):
    tuned = copy.deepcopy(model)
    tuned.load_state_dict(torch.load("tuned.pth"), strict=True)
    assert_same(keras_outputs(result, inputs), torch_outputs(tuned, inputs))
    assert not np.allclose(torch_outputs(tuned, inputs)[0], torch_outputs(model, inputs)[0], atol=1e-3)


def changed_keys(before, after):
    def bits(tensor):
        return tensor.shape, tensor.dtype, tensor.flatten().view(torch.uint8).tolist()

    assert list(before) == list(after)
    return [key for key in before if bits(before[key]) != bits(after[key])]


def test_untrained_tensors_return_bit_for_bit():
    model = cnn()
    dtypes = [torch.float64, torch.float16, torch.bfloat16, torch.float32] * 4
    state = {
        f"module.{key}": (it.double() / 3).to(dtype) if it.is_floating_point() else it + 7
        for (key, it), dtype in zip(model.state_dict().items(), dtypes, strict=False)
    }
    write_project(model, torch.randn(1, 3, 9, 7), state={"epoch": 3, "state_dict": state})
    run("convert model.pth config.yaml -o tuned.keras")
    assert "0 of 12 tensors changed" in run(RESTORE).out
    assert changed_keys(state, torch.load("tuned.pth")) == []


def test_tuned_weights_and_statistics():
    model, x = cnn(), torch.randn(2, 3, 9, 7)
    result = write_project(model, x)
    tune(result, result.model.weights)
    report = " ".join(run(RESTORE).out.split())
    assert "not with your model" in report and "PyTorch used the weights of tuned.pth" in report
    assert_restored(result, model, x)
    run(RESTORE.replace("tuned.pth", "tuned.safetensors"))
    torch.testing.assert_close(load_file("tuned.safetensors"), torch.load("tuned.pth"), rtol=0, atol=0)


@pytest.mark.parametrize("layout", ["channels_last", "torch"])
def test_the_layout_is_found_where_shapes_cannot_tell(layout):
    model = Net(lambda m, x: m.conv(x * m.gain), gain=nn.Parameter(torch.randn(1, 3, 3, 3)), conv=nn.Conv2d(3, 3, 1))
    x = torch.randn(2, 3, 3, 3)
    result = write_project(model, x, layout=layout)
    tune(result)
    run(RESTORE)
    assert_restored(result, model, x)


def test_tied_weights_stay_tied_and_a_source_is_used():
    Path("net.py").write_text(
        "from torch import nn\n"
        "def net():\n"
        "    model = nn.Sequential(nn.Embedding(11, 6), nn.Linear(6, 11))\n"
        "    model[1].weight = model[0].weight\n"
        "    return model\n"
    )
    Path("config.yaml").write_text(
        "version: 1\nsource: {model: net.py:net}\ninputs: {ids: {shape: [batch, 5], dtype: int64, range: [0, 10]}}\n"
    )
    model = nn.Sequential(nn.Embedding(11, 6), nn.Linear(6, 11))
    model[1].weight = model[0].weight
    torch.save({key: it.clone() for key, it in model.state_dict().items()}, "model.pth")
    result = transplant.convert_checkpoint("model.pth", "config.yaml")
    tune(result)
    run(RESTORE)
    assert_restored(result, model, torch.randint(11, (2, 5)))
    state = torch.load("tuned.pth")
    assert torch.equal(state["0.weight"], state["1.weight"])


@pytest.mark.parametrize(("kind", "unchanged"), [(nn.LSTM, {"rnn.bias_hh_l0"}), (nn.GRU, set())])
def test_a_summed_bias_takes_its_change_in_one_part(kind, unchanged):
    model, x = Net(lambda m, x: m.rnn(x)[0], rnn=kind(3, 5, batch_first=True)), torch.randn(2, 7, 3)
    result = write_project(model, x)
    tune(result)
    run(RESTORE)
    assert_restored(result, model, x)
    assert set(model.state_dict()) - set(changed_keys(model.state_dict(), torch.load("tuned.pth"))) == unchanged


def test_one_projection_from_several_variables():
    model = Net(lambda m, x: m.attend(x, x, x)[0], attend=nn.MultiheadAttention(6, 2, batch_first=True))
    result = write_project(randomized(model), x := torch.randn(2, 5, 6))
    tune(result)
    run(RESTORE)
    assert_restored(result, model, x)


def test_half_precision_is_kept_and_its_cost_told():
    model, x = cnn().half().float(), torch.randn(2, 3, 9, 7)
    result = write_project(model, x, state=copy.deepcopy(model).half().state_dict())
    result.model.get_layer("0").dtype_policy = "mixed_bfloat16"
    tune(result)
    assert "rounded to float16" in run(RESTORE).out
    tuned = torch.load("tuned.pth")["0.weight"]
    assert torch.equal(tuned, torch.tensor(result.model.get_layer("0").kernel.numpy()).permute(3, 2, 0, 1).half())


def test_the_chosen_set_among_prefixes():
    model, x = nn.Sequential(nn.Linear(3, 5)), torch.randn(2, 3)
    state = {f"{owner}.{key}": it.clone() for owner in ("student", "teacher") for key, it in model.state_dict().items()}
    tune(write_project(model, x, state=state))
    run(f"{RESTORE} --key teacher")
    assert changed_keys(state, torch.load("tuned.pth")) == ["teacher.0.weight", "teacher.0.bias"]


def test_a_folded_weight_is_refused_only_once_changed():
    model, x = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(3, 5))), torch.randn(2, 3)
    result = write_project(model, x)
    tune(result, [result.model.get_layer("0").bias])
    run(RESTORE)
    assert changed_keys(model.state_dict(), torch.load("tuned.pth")) == ["0.bias"]
    earlier = Path("tuned.pth").read_bytes()
    tune(result)
    assert "'0.weight' has changed, but it is computed from" in run(RESTORE, status=2).err
    assert Path("tuned.pth").read_bytes() == earlier


def test_a_changed_constant_is_refused():
    model = Net(lambda m, x: m.linear(x) * torch.tensor([1.0, 2.0, 3.0]), linear=nn.Linear(5, 3))
    result = write_project(model, torch.randn(2, 5))
    tune(result, result.model.non_trainable_weights)
    assert "constant, which the checkpoint does not store" in run(RESTORE, status=2).err


def test_diverged_foreign_and_altered_models_leave_no_file(monkeypatch):
    result = write_project(nn.Sequential(nn.Linear(3, 5), nn.LeakyReLU(0.2)), torch.randn(2, 3))
    wider = transplant.convert(nn.Sequential(nn.Linear(3, 6), nn.LeakyReLU(0.2)), (torch.randn(2, 3),))
    tune(wider)
    assert "'kernel' of the layer '0', the model has [3, 6], but the config has [3, 5]" in run(RESTORE, status=2).err
    tune(transplant.convert(nn.Sequential(nn.Linear(3, 5), nn.LeakyReLU(0.4)), (torch.randn(2, 3),)))
    assert "DIFFERS" in run(RESTORE, status=1).err
    tune(result)
    with monkeypatch.context() as patch:
        patch.setattr(restore, "changed_tensors", lambda *_: {})
        assert "DIFFERS" in run(RESTORE, status=1).err
    result.model.get_layer("0").bias.assign(np.full(5, np.nan))
    tune(result)
    assert "'0.bias' now contains NaNs" in run(RESTORE, status=2).err
    assert "is the input" in run(RESTORE.replace("tuned.pth", "model.pth"), status=2).err
    assert "must end in" in run(RESTORE.replace("tuned.pth", "other.keras"), status=2).err
    assert files_here() == ["config.yaml", "model.pth", "tuned.keras"]


@pytest.mark.slow
def test_enet_learns_and_returns():
    state, config = weights_for("enet"), Path(__file__).parents[3] / "configs" / "enet.yaml"
    torch.save(state, "model.pth")
    common = f"{config} --size height=48,width=64"
    run(f"convert model.pth {common} -o model.keras")
    run(f"restore model.keras {common} --like model.pth -o same.pth")
    assert changed_keys(state, torch.load("same.pth")) == []
    keras.utils.set_random_seed(0)
    model, x = keras.saving.load_model("model.keras"), torch.rand(4, 48, 64, 3).numpy()
    model.compile(keras.optimizers.Adam(1e-3), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    losses = model.fit(x, x.argmax(-1), epochs=15, verbose=0).history["loss"]
    assert losses[-1] < 0.9 * losses[0]
    model.save("tuned.keras")
    assert "tuned.keras: matches" in run(f"restore tuned.keras {common} --like model.pth").out
    assert len(changed_keys(state, torch.load("tuned.pth"))) == len(state)


def test_lora_is_merged():
    model, ids = nn.Sequential(nn.Embedding(9, 6), nn.Linear(6, 5)), torch.randint(9, (2, 4))
    result = transplant.convert(model, (ids,))
    result.spec.save("config.yaml")
    torch.save(model.state_dict(), "model.pth")
    for name in "01":
        result.model.get_layer(name).enable_lora(2)
    tune(result)
    run(RESTORE)
    assert_restored(result, model, ids)


def test_a_model_whose_weights_an_earlier_release_held_in_other_layers():
    model, x = (
        Net(lambda m, x: m.norm(x) * m.gain, norm=nn.RMSNorm(6), gain=nn.Parameter(torch.randn(6))),
        torch.randn(2, 6),
    )
    result = transplant.convert(randomized(model), (x,))
    result.spec.save("config.yaml")
    torch.save(model.state_dict(), "model.pth")
    given = keras.Input((6,), name=result.model.input.name)
    weights = [Weight((6,), name=key)(given) for key in ("norm.weight", "gain")]
    formula = Formula(
        "x * rsqrt(reduce_mean(square(x), [1], keepdims=True) + 1.2e-07) * w * g", ["x", "w", "g"], name="norm"
    )
    result.model = keras.Model(given, keras.layers.Identity(name="output_0")(formula([given, *weights])))
    tune(result)
    run(RESTORE)
    assert_restored(result, model, x)

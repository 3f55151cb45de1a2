"""`init` records the class, and `convert` loads the checkpoint into it as its owner would."""

import argparse
import importlib.util
import re
import sys
from collections import OrderedDict
from pathlib import Path

import keras
import numpy as np
import pytest
import torch
import yaml
from helpers.command_runs import own_folder_and_seed, run  # noqa: F401
from helpers.conversion_checks import assert_same, keras_outputs
from safetensors.torch import save_file

import transplant
from transplant import checkpoints
from transplant.spec.digest import architecture_digest
from transplant.spec.parse import read_spec

CLASSES = """
import torch
from torch import nn

class Plain(nn.Module):
    def __init__(self, width=3):
        super().__init__()
        self.fc, self.norm, self.spare = nn.Linear(5, width), nn.BatchNorm1d(width), nn.Linear(2, 2)
        self.grid = torch.linspace(-1, 1, 40)
    def forward(self, x):
        y = self.norm(self.fc(x)).relu()
        return y, y.sum(1, keepdim=True) * self.grid

class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.table, self.gain = nn.Linear(5, 5), nn.Parameter(torch.zeros(5)), 1.0
    def forward(self, x):
        return self.fc(x) * self.gain

class CachesInEval(Base):
    def train(self, mode=True):
        self.gain = 1 + self.table.detach().flip(0)
        return super().train(mode)

class HasThresholdInEval(Base):
    def train(self, mode=True):
        self.gain = 3.0 if self.table.abs().max() > 0.5 else 1.0
        return super().train(mode)

class KeepsAView(Base):
    def __init__(self):
        super().__init__()
        self.gain = self.table.data[1:2]
    def forward(self, x):
        return self.fc(x) + self.gain

class HasASwitch(Base):
    def __init__(self):
        super().__init__()
        self.register_buffer("is_ready", torch.tensor(0))
    def forward(self, x):
        return self.fc(x - self.table if self.is_ready else x)

class HasExtraState(Base):
    def get_extra_state(self):
        return {"gain": torch.tensor(2.5), "offsets": (1, 2)}
    def set_extra_state(self, state):
        self.gain = state["gain"].item() + sum(state["offsets"])

class HasAHook(Base):
    def __init__(self):
        super().__init__()
        self.register_load_state_dict_post_hook(lambda module, _: setattr(module, "gain", module.table.exp()))

class OverridesLoading(Base):
    def load_state_dict(self, state):
        super().load_state_dict({**state, "fc.weight": state["fc.weight"].T})

class ConvertsOldKeys(Base):
    def _load_from_state_dict(self, state, *rest):
        for key in [key for key in state if key.startswith("old.")]:
            state[key.removeprefix("old.")] = 2 * state.pop(key)
        super()._load_from_state_dict(state, *rest)

class ReadsItsVersion(Base):
    _version = 2
    def _load_from_state_dict(self, state, prefix, versions, *rest):
        self.gain = versions["version"] + 1.0
        super()._load_from_state_dict(state, prefix, versions, *rest)

class LoadsOnlyAPart(Base):
    def load_state_dict(self, state):
        self.table.data.copy_(state["table"])

class Streams(CachesInEval):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2, 5), persistent=False)
    def forward(self, x):
        self.total = self.total + super().forward(x)
        return self.total.tanh() if x.sum() > 0 else -self.total

def normalized():
    return nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(5, 3)))

def wrapped():
    return nn.DataParallel(nn.Sequential(nn.DataParallel(nn.Linear(5, 3))))
"""


@pytest.fixture
def net(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("net.py").write_text(CLASSES)
    found = importlib.util.spec_from_file_location("net", "net.py")
    found.loader.exec_module(module := importlib.util.module_from_spec(found))
    return module


def trained(kind):
    """Writes model.pth, and returns the model as its owner would load it."""
    state = kind().state_dict()
    for tensor in filter(torch.is_tensor, state.values()):
        tensor += 0.6 + torch.rand(tensor.shape) if tensor.is_floating_point() else 1
    torch.save(state, "model.pth")
    (model := kind()).load_state_dict(state)
    return model.eval()


@torch.no_grad()
def assert_converts(model, config="config.yaml", checkpoint="model.pth", **options):
    result, x = transplant.convert_checkpoint(checkpoint, config, **options), torch.randn(3, 5)
    expected = model(x)
    expected = expected if isinstance(expected, tuple) else [expected]
    assert_same(keras_outputs(result, [x]), [y.numpy() for y in expected])
    return result


def with_source(name):
    Path("config.yaml").write_text(f"source: net.py:{name}\ninputs:\n  x: {{shape: [batch, 5]}}\n")


def edit(old, new):
    text = Path("config.yaml").read_text()
    assert re.search(old, text), text
    Path("config.yaml").write_text(re.sub(old, new, text))


DERIVING = "CachesInEval HasThresholdInEval KeepsAView HasASwitch HasExtraState HasAHook OverridesLoading"


@pytest.mark.parametrize("name", DERIVING.split())
def test_a_class_that_derives_values_from_its_weights_is_used_and_needed(net, name):
    model = trained(getattr(net, name))
    assert "converts only where" in run(f"init net.py:{name} --input batch,5").out
    assert_converts(model)
    Path("net.py").unlink()
    assert f"needs net.py:{name}" in run("convert model.pth config.yaml", status=2).err


def test_a_plain_class_is_used_where_it_is_found(net):
    model = trained(lambda: net.Plain(4))
    Path("out").mkdir()
    run("init net.py:Plain --arg width=4 --input batch,5 -o out/config.yaml")
    assert "the original PyTorch model" in str(assert_converts(model, "out/config.yaml").report)
    torch.save({key: x for key, x in model.state_dict().items() if "spare" not in key}, "model.pth")
    assert_converts(model, "out/config.yaml")
    torch.save(net.Plain(6).state_dict(), "wider.pth")
    assert "--arg" in run("convert wider.pth out/config.yaml", status=2).err
    Path("net.py").unlink()
    assert "without ../net.py:Plain" in str(assert_converts(model, "out/config.yaml").report)


def test_edited_layers_are_built_as_written_and_checked_against_the_class(net):
    model = trained(net.Plain)
    run("init net.py:Plain --input batch,5")
    edit("type: relu", "type: tanh")
    assert "remove 'captured_from'" in run("convert model.pth config.yaml", status=1).err
    edit("type: tanh", "type: ReLU")
    edit(r"outputs: \{output_0: \w+, ", "outputs: {")
    assert_converts(lambda x: model(x)[1])


def test_names_and_preprocessing_apply_to_layers_that_are_captured_again(net):
    model = trained(net.CachesInEval)
    run("init net.py:CachesInEval --input batch,5")
    edit("output_0", "scores")
    edit(r"shape: \[batch, 5\]", "preprocess: {scale: 0.5}, \\g<0>")
    edit("\nlayers:", "\nfrozen: [fc.bias]\nlayers:")
    result = assert_converts(lambda x: model(x / 2), outputs=["scores"])
    assert result.model.output_names == ["scores"]
    assert len(result.model.trainable_weights) == 1
    assert assert_converts(lambda x: model(x / 2)).model.output_names == ["scores"]


def test_state_and_branches_are_captured_again(net):
    model, x = trained(net.Streams), torch.rand(2, 5)
    run("init net.py:Streams --input 2,5")
    edit("output_0", "scores")
    result = transplant.convert_checkpoint("model.pth", "config.yaml")
    assert result.model.output_names == ["scores", "total_next"]
    assert_same(keras_outputs(result, [x, model.total])[:1], [model(x).detach().numpy()])


def test_the_digest_ignores_formatting_and_sees_constants(net):
    run("init net.py:Plain --input batch,5")
    written = read_spec(Path("config.yaml")).captured_from.digest
    content = yaml.safe_load(Path("config.yaml").read_text())
    Path("config.yaml").write_text(yaml.safe_dump(content))
    assert architecture_digest(read_spec(Path("config.yaml"))) == written
    np.savez("config.constants.npz", **{key: -x for key, x in np.load("config.constants.npz").items()})
    assert architecture_digest(read_spec(Path("config.yaml"))) != written


def test_extra_state_in_a_bundle_behind_a_prefix_and_through_restore(net):
    model = trained(net.HasExtraState)
    with_source("HasExtraState")
    torch.save({"epoch": 3, "model": torch.nn.DataParallel(model).state_dict()}, "model.pth")
    assert_converts(model).save("model.keras")
    run("restore model.keras config.yaml --like model.pth -o tuned.pth")
    torch.nn.DataParallel(net.HasExtraState()).load_state_dict(torch.load("tuned.pth"))
    torch.save({**model.state_dict(), "_extra_state": argparse.Namespace()}, "model.pth")
    assert "--trust-pickle" in run("convert model.pth config.yaml -o m.keras", status=2).err
    with_source("Base")
    assert "extra state '_extra_state'" in run("convert model.pth config.yaml -o m.keras", status=2).err


def test_extra_state_is_accounted_for_without_a_class(net):
    trained(net.HasExtraState)
    text = "inputs:\n  x: {shape: [batch, 5]}\nlayers:\n  - {name: fc, type: Linear}\n"
    Path("config.yaml").write_text(text + "ignore: [table]\n")
    assert "extra state '_extra_state'" in run("convert model.pth config.yaml", status=2).err
    Path("config.yaml").write_text(text + "ignore: [table, _extra_state]\n")
    assert "No unused tensor" not in run("convert model.pth config.yaml").out


def test_a_class_that_converts_old_keys_gets_the_files_own(net):
    state = {f"old.{key}": x for key, x in trained(net.Base).state_dict().items()}
    torch.save(state, "model.pth")
    (model := net.ConvertsOldKeys()).load_state_dict(state)
    with_source("ConvertsOldKeys")
    assert_converts(model)


def test_a_class_gets_the_versions_in_the_file_or_else_its_own(net):
    state = torch.nn.ModuleDict({"net": net.Base()}).state_dict()
    torch.save(state, "model.pth")
    save_file(state, "model.safetensors")
    with_source("ReadsItsVersion")
    (model := torch.nn.ModuleDict({"net": net.ReadsItsVersion()})).load_state_dict(state)
    assert_converts(model.net)
    model.load_state_dict(model.state_dict())
    assert_converts(model.net, checkpoint="model.safetensors")


def test_weights_that_the_class_does_not_load_are_an_error(net):
    trained(net.Base)
    with_source("LoadsOnlyAPart")
    assert "leaves 'fc.weight', 'fc.bias' at the initial" in run("convert model.pth config.yaml", status=2).err


@pytest.mark.parametrize("name", ["normalized", "wrapped"])
def test_a_checkpoint_that_was_saved_without_the_wrappers_of_the_class(net, name):
    model = trained(lambda: torch.nn.Sequential(torch.nn.Linear(5, 3)))
    with_source(name)
    run("convert model.pth config.yaml")
    x = torch.randn(3, 5)
    assert_same([keras.saving.load_model("model.keras")(x.numpy()).numpy()], [model(x).detach().numpy()])


@pytest.mark.parametrize("protocol", [2, 4])
def test_plain_values_are_rebuilt_without_running_code(protocol):
    extra = OrderedDict(a=[1, 2.5, None, "é", b"\xff"], b=(np.float32(1.5), torch.Size([2]), torch.half), c={3: True})
    state = {"weight": torch.ones(2), "_extra_state": extra, "a._extra_state": np.arange(3)}
    torch.save(state, "model.pth", pickle_protocol=protocol)
    checkpoint = checkpoints.read(Path("model.pth"))
    entries = checkpoint.other_entries(checkpoint.select(["weight"]))
    assert entries["_extra_state"] == extra
    assert entries["a._extra_state"].tolist() == [0, 1, 2]

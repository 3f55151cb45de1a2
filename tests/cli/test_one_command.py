"""`transplant convert model.pth net.py:Net` converts ordinary research code, with no wrapper and no config."""

import argparse
import json
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import torch
from helpers.command_runs import files_here, own_folder_and_seed, run  # noqa: F401
from helpers.conversion_checks import assert_same

import transplant
from transplant.cli.model_flags import constructor_arguments
from transplant.pipeline.sources import user_code
from transplant.spec.model import Source

CLASSES = """
import argparse
import collections
import dataclasses

import torch
import yaml
from torch import nn

ARGUMENTS = argparse.ArgumentParser().parse_args()

class Plain(nn.Module):
    def __init__(self, width=3, has_head=False):
        super().__init__()
        self.fc = nn.Linear(5, width)
        if has_head:
            self.head = nn.Conv1d(2, 7, 1)
    def forward(self, x):
        return self.fc(x)
    def half_of(self, x, scale=1.0):
        return self.fc(x)[:, :2] * scale

class Research(nn.Module):
    def __init__(self, options):
        super().__init__()
        self.options = options
        if "extra" not in options:
            options.extra = 1
        self.fc = nn.Linear(5, vars(options)["width"] + options.extra)
    def forward(self, data, frames, iters, flip=False):
        y = self.fc(data["image"]) + frames[0] - 2 * frames[1]
        for _ in range(iters):
            y = y.tanh() * self.options.head.gain
        return -y if flip and data["mode"] == "fast" else y

@dataclasses.dataclass
class Settings:
    width: int
    gain: float = 3.0

class Typed(Plain):
    def __init__(self, settings: Settings):
        super().__init__(settings.width)
        self.gain = settings.gain

class Masked(Plain):
    def forward(self, x, mask=None, bias=None):
        return self.fc(x)

class Keyed(Plain):
    def forward(self, data):
        return self.fc(data["image"]) + data["shift"]

class Dumping(Plain):
    def __init__(self, settings):
        yaml.safe_dump(settings)
        super().__init__(settings["width"])

class Choosing(Plain):
    def __init__(self, options):
        super().__init__({"small": 3}[getattr(options, "size", "small")])

class Nameless(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.activation = nn.Linear(5, 3), torch.relu

Step = collections.namedtuple("Step", "memory y")

@dataclasses.dataclass
class Record:
    memory: torch.Tensor
    y: torch.Tensor

class Named(Plain):
    def forward(self, x, memory=None, as_record=False):
        y = self.fc(x) + (0 if memory is None else memory)
        return (Record if as_record else Step)(y.tanh(), y)

class Matting(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(2, 3, 8, stride=8)
    def forward(self, x, memory=None):
        y = self.conv(x)
        y = y + (torch.zeros_like(y) if memory is None else memory.tanh())
        return {"memory": y, "mask": y.sum(1)}

class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.hidden = nn.LSTM(5, 3, batch_first=True), nn.Linear(3, 3)
    def forward(self, x, hidden=None, last=None):
        y, hidden = self.lstm(x, hidden)
        now = self.hidden(y[:, -1])
        return now + 1 if last is None else now - last, hidden, now
"""
RESEARCH = (
    "net.py:Research --input data.image=batch,5 --input frames.0=batch,4 --input frames.1=batch,4 --constant iters=2 "
    "--constant flip=true --constant data.mode=fast"
)


@pytest.fixture(autouse=True)
def imports_undone(monkeypatch, own_folder_and_seed):  # noqa: F811
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("net.py").write_text(CLASSES)
    yield
    here = str(Path.cwd().resolve())
    for name, module in list(sys.modules.items()):
        locations = [vars(module).get("__file__") or "", *vars(module).get("__path__", ())] if module else []
        if any(str(location).startswith(here) for location in locations):
            del sys.modules[name]


def trained(name, **arguments):
    model = user_code.instantiate(Source(f"net.py:{name}", arguments), Path()).eval()
    for weight in model.parameters():
        weight.requires_grad_(False).normal_()
    torch.save(model.state_dict(), "model.pth")
    return model


def assert_gives(path, expected, *inputs):
    got = keras.saving.load_model(path).predict_on_batch([x.numpy() for x in inputs])
    assert_same([got], [expected.numpy()])


def test_options_constants_and_containers_survive_in_the_saved_config():
    model = trained("Research", options={"width": 3, "head": {"gain": 2.5}})
    Path("options.json").write_text(json.dumps({"width": 3, "head": {"gain": 9}}))
    options = "--arg options.head.gain=2.5 --arg options=@options.json"
    run(f"convert model.pth {RESEARCH} {options} -o a.keras --save-config config.yaml")
    Path("options.json").unlink()
    run("convert model.pth config.yaml -o b.keras")
    Path("net.py").unlink()
    run("convert model.pth config.yaml -o c.keras")
    x, first, second = torch.randn(3, 5), torch.randn(3, 4), torch.randn(3, 4)
    expected = model({"image": x, "mode": "fast"}, [first, second], 2, True)
    for path in ("a.keras", "b.keras", "c.keras"):
        assert_gives(path, expected, x, first, second)


def test_recurrent_arguments_become_state():
    model = trained("Recurrent")
    run(
        "convert model.pth net.py:Recurrent --input batch,2,5 --recurrent hidden,last --layout torch "
        "--stateful -o m.tflite --save-config c.yaml"
    )

    result = transplant.convert_checkpoint("model.pth", "c.yaml", layout="torch")
    assert list(result.state) == ["hidden_state_0", "hidden_state_1", "last", "phase"]
    state, remembered = list(result.state.values()), []
    for x in torch.randn(3, 2, 2, 5):
        expected, *remembered = model(x, *remembered)
        got, *state = result.model.predict_on_batch([x.numpy(), *state])
        assert_same([expected.numpy()], [got])


def test_a_state_whose_size_follows_from_the_input_is_checked_at_a_second_size():
    model = trained("Matting")
    report = run("convert model.pth net.py:Matting --input 1,2,length --recurrent memory --layout torch").out
    assert "is checked at" not in report
    x, memory = torch.randn(1, 2, 45), torch.randn(1, 3, 5)
    got = keras.saving.load_model("model.keras").predict_on_batch([x.numpy(), memory.numpy(), np.array(1)])
    assert_same(list(got[:2]), [model(x, memory)[key].numpy() for key in ("mask", "memory")])


@pytest.mark.parametrize("call", ["half_of --constant scale=2", "fc"])
def test_a_method_or_a_submodule(call):
    model = trained("Plain")
    run(f"convert model.pth net.py:Plain --input batch,5:-1e2..255 --method {call}")
    x = torch.randn(3, 5)
    assert_gives("model.keras", model.fc(x) if call == "fc" else model.half_of(x, 2), x)


def test_the_checkpoint_may_lack_only_what_no_output_reads():
    model = trained("Plain")
    run("convert model.pth net.py:Plain --arg has_head=true --input batch,5")
    x = torch.randn(3, 5)
    assert_gives("model.keras", model(x), x)
    torch.save({"fc.weight": model.fc.weight}, "model.pth")
    assert "fc.bias" in run("convert model.pth net.py:Plain --arg has_head=true --input batch,5", 2).err


def test_unused_tensors_must_be_named():
    trained("Plain", has_head=True)
    assert "--ignore 'head.*'" in run("convert model.pth net.py:Plain --input batch,5", 2).err
    run("convert model.pth net.py:Plain --input batch,5 --ignore 'head.*' --save-config c.yaml")
    run("check model.pth c.yaml model.keras")
    run("restore model.keras net.py:Plain --input batch,5 --ignore 'head.*' --like model.pth")


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("net.py --input 2,5", "net.py:Net"),
        ("net.py:Plain", "with --input"),
        ("net.py:Plan --input 2,5", "Did you mean 'Plain'"),
        ("net.py:Plain --input 2,5 --arg widht=3", "Did you mean 'width'"),
        ("net.py:Plain --input 2,5 --arg width=4", "Check that --arg"),
        ("net.py:Plain --input batch,length", "--size batch=2,length=64"),
        ("net.py:Plain --input 2,5 --input 2,5", "cannot take the inputs"),
        ("net.py:Plain --input 2,5 --constant iter=1", "has no argument 'iter'"),
        ("net.py:Plain --input x=2,5 --constant x=1", "given twice"),
        ("net.py:Plain --input 2,5 --method half_off", "Did you mean 'half_of'"),
        ("net.py:Masked --input 2,5 --recurrent mask", "returns a single Tensor"),
        ("net.py:Masked --input image=2,5 --input bias=2,5", "would be passed as 'mask'"),
        ("net.py:Keyed --input 2,5", "--input data.image=SHAPE --input data.shift=SHAPE"),
        ("net.py:Keyed --input data.image=2,5", "--input data.shift=SHAPE"),
        ("net.py:Research --input 2,5", "--arg options.FIELD=VALUE"),
        ("net.py:Research --arg options.width=2 --input 2,5 --input 2,3", "--constant iters=VALUE"),
        (
            "net.py:Research --arg options.width=2 --input data.image=2,5 --input 2,3 --constant iters=1",
            "options.head=",
        ),
        ("net.py:Research --input 2,5 --arg options.bias=no", "Write false"),
        ("net.py:Plain --input 2,5 --arg @absent.json", "absent.json"),
        ("net.py:Plain --input 2,5 --arg width=@keys.yaml --save-config c.yaml", "keys that are not text"),
        ("net.py:Masked --input x=2,5 --input bais=2,5", "passed as 'mask'. Did you mean 'bias'"),
        ("net.py:Plain --input 2,5 --arg has_head=no", "Write false"),
        ("net.py:Named --input 2,5 --constant as_record=off", "Write false"),
        ("net.py:Choosing --input 2,5 --arg options.size=smal", "net.py:"),
        ("net.py:Nameless --input 2,5", "with --method"),
        ("net.py:Nameless --input 2,5 --method activation", "built-in function"),
        ("Plain --input 2,5 --arg width=3", "To name a class, include its file"),
        ("resnet18 --save-config c.yaml", "a model that has no config"),
        ("net.py:Plain --input 2,5 --inputs c.constants.npz --save-config c.yaml --force", "is the input"),
        ("resnet18 --arg width=1", "--arg is for a class"),
        ("resnet18 --constant iters=1", "need --input"),
    ],
)
def test_an_error_names_the_flag_that_helps(words, advice):
    trained("Plain")
    Path("keys.yaml").write_text("{0: cat}")
    assert advice in run(f"convert model.pth {words}", 2).err
    assert not {"model.keras", "c.yaml"} & set(files_here())


def test_the_checkpoint_comes_before_the_class():
    trained("Plain")
    assert "checkpoint comes first" in run("convert net.py:Plain model.pth --input 2,5", 2).err


@pytest.mark.parametrize("as_record", [False, True])
def test_a_recurrent_argument_takes_the_field_of_its_name(as_record):
    model = trained("Named")
    run(f"convert model.pth net.py:Named --input 2,5 --recurrent memory --constant as_record={as_record}")
    x, memory = torch.randn(2, 5), torch.randn(2, 3)
    got = keras.saving.load_model("model.keras").predict_on_batch([x.numpy(), memory.numpy(), torch.tensor(1).numpy()])
    expected = model(x, memory)
    assert_same(got[:2], [expected.y.numpy(), expected.memory.numpy()])


def test_a_config_may_give_a_plain_dict_and_name_an_input_with_a_dot():
    model = trained("Plain", width=2)
    Path("c.yaml").write_text(
        "source: {model: 'net.py:Dumping', args: {settings: {width: 2}}}\ninputs: {x.1: {shape: [batch, 5]}}"
    )
    run("convert model.pth c.yaml")
    x = torch.randn(3, 5)
    assert_gives("model.keras", model(x), x)


def test_code_that_changes_the_folder_does_not_move_the_outputs():
    trained("Plain")
    Path("project").mkdir()
    Path("project/moving.py").write_text(f"import os\nos.chdir(os.path.dirname(__file__))\n{CLASSES}")
    Path("project/m.keras").write_text("mine")
    here = Path.cwd()
    run("convert model.pth project/moving.py:Plain --input 2,5 -o m.keras")
    assert (here / "m.keras").is_file()
    assert (here / "project/m.keras").read_text() == "mine"


def test_a_failed_import_names_its_line():
    Path("broken.py").write_text("import math\nmath.sqrt(-1)")
    assert "broken.py:2" in run("init broken.py:Net --input 2,5", 2).err


def test_json_that_begins_like_a_safetensors_file_is_read():
    Path("o.json").write_text('{"net": {"width": 3}}')
    assert constructor_arguments(argparse.Namespace(arg=[("", "@o.json")])) == {"net": {"width": 3}}


def test_a_config_that_was_edited_is_not_replaced():
    Path("c.yaml").write_text("# mine")
    assert "--force" in run("convert model.pth net.py:Plain --input 2,5 --save-config c.yaml", 2).err


def test_a_declared_dataclass_keeps_its_defaults():
    assert trained("Typed", settings={"width": 2}).gain == 3


def test_an_options_file_is_read_as_pyyaml_reads_it():

    Path("o.yaml").write_text("bias: no\nrate: 1e-5\nnames: {0: cat}\nsize: !!python/tuple [3, 4]")
    arguments = constructor_arguments(argparse.Namespace(arg=[("rate", "2"), ("", "@o.yaml"), ("b", "@o.yaml")]))
    expected = {"bias": False, "rate": 1e-5, "names": {0: "cat"}, "size": [3, 4]}
    assert arguments == {**expected, "rate": 2, "b": expected}


def test_a_project_is_imported_as_its_own_scripts_would():
    Path("project/nets").mkdir(parents=True)
    Path("project/nets/parts.py").write_text("WIDTH = 3")
    Path("project/tabnanny.py").write_text("DEPTH = 4")  # The standard library has a module of this name.
    Path("project/nets/big.py").write_text("from .parts import WIDTH\nfrom tabnanny import DEPTH")
    module = user_code.import_user_module("project/nets/big.py", Path())
    assert (module.WIDTH, module.DEPTH) == (3, 4)
    assert sys.path[0] != str(Path("project").resolve())

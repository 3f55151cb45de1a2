"""The commands, as typed."""

import functools
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import keras
import numpy as np
import pytest
import torch
from helpers.conversion_checks import assert_same, randomized, torch_outputs
from helpers.platforms import needs_posix
from torch import nn

from transplant import demo
from transplant.cli import commands, main

COMMAND = [sys.executable, "-m", "transplant"]
SOURCE = Path(demo.__file__).with_name("model.py")
CONFIG = SOURCE.with_name("config.yaml")


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    model = randomized(demo.Segmenter())
    torch.save(model.state_dict(), "model.pth")
    return model


@pytest.fixture
def run(capsys):
    def run(*words, status=0):
        got, said = main(list(map(str, words))), "".join(capsys.readouterr())
        assert got == status, said
        return said

    return run


def assert_converted(model, path="model.keras", shape=(3, 3, 18, 23)):
    x = torch.randn(shape)
    got = keras.saving.load_model(path)(x.permute(0, 2, 3, 1).numpy())
    assert_same([np.moveaxis(got, -1, 1)], torch_outputs(model, [x]))


def test_the_demo_is_quiet_whatever_backend_is_set(tmp_path):
    environment = {**os.environ, "KERAS_BACKEND": "jax"}
    environment.pop("TF_CPP_MIN_LOG_LEVEL")
    done = subprocess.run([*COMMAND, "demo"], cwd=tmp_path, env=environment, capture_output=True, text=True, check=True)
    assert "Parity passed." in done.stdout
    assert all(line.endswith(" ...") for line in done.stderr.splitlines()), done.stderr
    assert {"model.py", "model.pth", "config.yaml", "model.keras"} <= {it.name for it in (tmp_path / "demo").iterdir()}


def test_the_demo_overwrites_nobodys_files(model, run):
    assert "would overwrite" in run("demo", ".", status=2)


def test_a_second_demo_replaces_only_its_own_files(model, run, monkeypatch):
    monkeypatch.setattr(demo, "train", lambda: (model, 1.0))
    monkeypatch.setattr(commands, "convert", lambda options: "")
    run("demo")
    run("demo")
    assert torch.load("demo/model.pth", mmap=True).keys() == model.state_dict().keys()
    for name in ("model.pth", "model.keras", "model.py", "config.yaml"):
        Path("demo", name).write_text("mine")
        assert name in run("demo", status=2)
        assert Path("demo", name).read_text() == "mine"
        run("demo", "--force")
        Path("demo/model.keras").unlink(missing_ok=True)


@pytest.mark.parametrize(
    "words", [["--help"], ["--version"], ["layers"], ["layers", "Conv2d"], ["explain", "refusals"]]
)
def test_quick_commands_load_no_framework(words):
    code = (
        "import sys; sys.modules.update(torch=None, tensorflow=None, keras=None); from transplant.cli import run; run()"
    )
    assert subprocess.run([sys.executable, "-c", code, *words], capture_output=True, check=True).stdout


def test_the_version_needs_no_command(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert f"keras {keras.__version__}," in capsys.readouterr().out


def test_only_convert_takes_the_name_of_a_pretrained_model(model, run):
    assert "Save the model's state_dict" in run("check", "timm:resnet18", "config.yaml", "--gradients", status=2)


def test_layers(run):
    assert "MaxUnpool2d" in run("layers")
    assert "padding_mode" in run("layers", "nn.Conv2d")
    assert "Did you mean 'Conv2d'" in run("layers", "Convv2d", status=2)


def test_init_then_convert_then_check(model, run):
    run("init", f"{SOURCE}:Segmenter", "--arg", "classes=3", "--input", "batch,3,height,width", "--axis", "width:min=8")
    assert "optional: true" in Path("config.yaml").read_text()
    assert "image     float32  (batch, height, width, 3)" in run("convert", "model.pth", "config.yaml")
    assert_converted(model)
    run("check", "model.pth", "config.yaml", "model.keras", "--seed", "3", "--size", "height=21")
    model.head.bias.data += 1
    torch.save(model.state_dict(), "other.pth")
    assert "head (Conv2d)" in run("check", "other.pth", "config.yaml", "model.keras", status=1)


def test_a_source_makes_a_config_of_four_lines(model, run):
    Path("mon dossier é").mkdir()
    Path("mon dossier é/net.py").write_text(SOURCE.read_text())
    text = "version: 1\nsource: {model: net.py:Segmenter}\ninputs:\n  image: {shape: [batch, 3, height, width]}\n"
    Path("mon dossier é/config.yaml").write_text(text)
    assert "the original PyTorch model" in run("convert", "model.pth", "mon dossier é/config.yaml")
    assert_converted(model)


def test_an_exported_program_needs_no_config(model, run):
    dynamic = [{0: torch.export.Dim("n")}]
    torch.export.save(torch.export.export(model, (torch.randn(2, 3, 18, 23),), dynamic_shapes=dynamic), "model.pt2")
    run("convert", "model.pt2")
    assert_converted(model)


def test_a_whole_pickled_model_needs_trust_and_its_input(model, run):
    torch.save(model, "whole.pth")
    assert "--trust-pickle" in run("convert", "whole.pth", "--input", "batch,3,18,23", status=2)
    assert "--input" in run("convert", "whole.pth", "--trust-pickle", status=2)
    run("convert", "whole.pth", "--trust-pickle", "--input", "batch,3,18,23")
    assert_converted(model)


def test_two_sets_of_weights(model, run):
    torch.save({"model": demo.Segmenter().state_dict(), "ema": model.state_dict()}, "model.pth")
    assert "ema" in run("inspect", "model.pth")
    assert "--key" in run("convert", "model.pth", CONFIG, status=2)
    run("convert", "model.pth", CONFIG, "--key", "ema")
    assert_converted(model)


class Spectrum(nn.Module):
    def forward(self, x):
        return torch.linalg.eigvalsh(x)


def test_an_unmapped_operator_exits_with_3(model, run):
    assert "linalg_eigvalsh" in run("init", f"{__file__}:Spectrum", "--input", "4,4", status=3)
    assert not Path("config.yaml").exists()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([CONFIG, "model.pth"], "swapped"),
        (["missing.pth", CONFIG], "missing.pth"),
        (["model.pth", "missing.yaml"], "missing.yaml"),
        (["model.pth", "resnet18"], "does not fit"),
        (["model.pth", CONFIG, "--size", "hieght=8"], "Did you mean 'height'"),
        (["model.pth", CONFIG, "--size", "height=1"], "cannot run"),
        (["model.pth", CONFIG, "--inputs", "model.pth"], "model.pth"),
        (["model.pth", CONFIG, "--plugin", "nowhere.py"], "nowhere.py"),
        (["model.pth", CONFIG, "--static"], "--static"),
        (["model.pth", CONFIG, "-o", "model.onnx"], ".tflite"),
        (["model.pth", CONFIG, "-o", "no/such/model.keras"], "no/such"),
    ],
)
def test_bad_input_exits_with_2_and_loses_nothing(model, run, words, cause):
    Path("model.keras").write_text("earlier work")
    said = run("convert", *words, "--force", status=2)
    assert cause in said
    assert Path("model.keras").read_text() == "earlier work"
    assert sorted(os.listdir()) == ["model.keras", "model.pth"]


@needs_posix
@pytest.mark.parametrize("name", ["SIGHUP", pytest.param("SIGTERM", marks=pytest.mark.slow)])
def test_an_interrupt_while_writing_loses_nothing(model, name):
    Path("model.keras").write_text("earlier work")
    words = [*COMMAND, "convert", "model.pth", CONFIG, "-o", "model.keras", "-o", "model.tflite"]
    as_without_nohup = functools.partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True, preexec_fn=as_without_nohup) as process:
        next(line for line in process.stderr if line.startswith("Checking"))
        time.sleep(0.05)
        process.send_signal(signal.Signals[name])
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 130
    assert Path("model.keras").read_text() == "earlier work"
    assert sorted(os.listdir()) == ["model.keras", "model.pth"]

"""Nothing of the user's is lost: files, and the names of outputs."""

import errno
import os
import shutil
import tempfile
import zipfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers.command_runs import files_here, own_folder_and_seed, run, write_project  # noqa: F401
from helpers.conversion_checks import function
from torch import nn

import transplant
from transplant import export
from transplant.pipeline.validation import torch_validator

INIT = "init torch.nn:Linear --arg in_features=5 --arg out_features=4 --input batch,5"


@pytest.fixture
def result():
    return write_project(nn.Linear(5, 4), torch.randn(2, 5))


@pytest.mark.parametrize(("command", "name"), [(INIT, "own.yaml"), ("convert model.pth config.yaml", "own.py")])
def test_only_our_unedited_text_is_replaced(result, command, name):
    path, command = Path(name), f"{command} -o {name}"
    run(command)
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))  # as git does on Windows
    run(command)
    for text in (path.read_text() + "# mine\n", "mine = 1\n"):
        path.write_text(text)
        assert "--force" in run(command, status=2).err
        assert path.read_text() == text
        run(f"{command} --force")
        assert "mine" not in path.read_text()


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("convert model.pth config.yaml", "model.keras"),
        ("convert model.pth config.yaml -o own.py", "own.weights.h5"),
        ("export first.keras --labels labels.txt", "model.tflite"),
        ("restore first.keras config.yaml --like model.pth", "tuned.pth"),
    ],
)
def test_an_unnamed_file_is_replaced_only_if_it_is_our_unchanged_output(result, command, name):
    result.save("first.keras")
    Path("labels.txt").write_text("a\nb\nc\nd\n")
    run(command)
    run(command)
    changed = bytearray(Path(name).read_bytes())
    changed[len(changed) // 2] ^= 1
    for content in (changed, b"mine"):
        Path(name).write_bytes(content)
        assert f"{name} " in run(command, status=2).err
        assert Path(name).read_bytes() == content
    run(f"{command} --force")
    assert Path(name).read_bytes() != b"mine"


def test_the_constants_of_a_config_replace_nobodys_file():
    spec = transplant.convert(function(lambda x: x + torch.tensor([*range(40)])), (torch.randn(2, 40),)).spec
    spec.save("config.yaml")
    spec.save("config.yaml")
    np.savez("config.constants.npz", mine=1)
    with pytest.raises(transplant.TransplantError, match=r"config\.constants\.npz is not marked"):
        spec.save("config.yaml")
    assert list(np.load("config.constants.npz")) == ["mine"]


@pytest.mark.parametrize(
    ("owner", "name"), [(shutil, "copyfile"), (tempfile, "TemporaryDirectory"), (zipfile.ZipFile, "extractall")]
)
def test_a_full_temporary_folder_is_named_as_the_cause(result, monkeypatch, owner, name):
    result.save("model.keras")
    monkeypatch.setattr(owner, name, mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left on device")))
    said = run("check model.pth config.yaml model.keras", status=2).err
    assert "The temporary folder" in said
    assert "TMPDIR" in said


@pytest.mark.parametrize("name", ["model.pth", "weights"])
def test_a_checkpoint_is_never_replaced(result, name):
    Path(name).write_bytes(before := Path("model.pth").read_bytes())
    assert "never replaced" in run(f"{INIT} -o {name} --force", status=2).err
    assert Path(name).read_bytes() == before


def test_a_folder_keeps_what_the_saved_model_does_not_own(result):
    result.save("saved")
    own = ["labels.txt", "assets.extra/warmup", "assets/words.txt", "variables/notes.txt"]
    for name in [*own, "fingerprint.pb", "variables/variables.index"]:
        Path("saved", name).parent.mkdir(exist_ok=True)
        Path("saved", name).write_text("earlier")
    result.save("saved")
    left = [path for path in Path("saved").rglob("*") if path.is_file() and path.read_bytes() == b"earlier"]
    assert sorted(left) == sorted(Path("saved", name) for name in own)
    assert not list(Path().rglob(".transplant-*"))
    run("check model.pth config.yaml saved")


def test_links_are_written_through(result):
    Path("store").mkdir()
    Path("store/old.keras").touch()
    result.save("store/saved")
    links = {"a.keras": "store/old.keras", "b.tflite": "store/not_yet.tflite", "latest": "store/saved"}
    for name, target in links.items():
        Path(name).symlink_to(target)
    result.save(*links)
    for name, target in links.items():
        assert Path(name).is_symlink()
        run(f"check model.pth config.yaml {target}")


@pytest.mark.parametrize("name", ["model.pth", "model.safetensors"])
def test_a_checkpoint_that_is_rewritten_meanwhile(name, monkeypatch):
    write_project(model := nn.Linear(300, 200), torch.randn(2, 300))
    safetensors.torch.save_file(model.state_dict(), "model.safetensors")
    start = torch_validator.TorchValidator.__init__
    monkeypatch.setattr(
        torch_validator.TorchValidator, "__init__", lambda *given: os.truncate(name, 0) or start(*given)
    )
    assert f"{name} changed during the conversion" in run(f"convert {name} config.yaml", status=2).err
    assert "model.keras" not in files_here()


KEYS = ["a/b", "a_b", "größe", "类别", "inputs_0", "two words"]


@pytest.mark.parametrize(
    ("file", "names"),
    [
        ("model.keras", ["a_b_1", "a_b", "gr__e", "layer", "inputs_0_1", "two_words"]),
        ("model.pb", ["a/b", "a_b", "gr__e", "layer", "inputs_0_1", "two_words"]),
        ("model.tflite", KEYS),
        ("saved", KEYS),
    ],
)
def test_outputs_keep_their_names_wherever_the_format_can(file, names):
    model, x = function(lambda x: {key: x + place for place, key in enumerate(KEYS)}), np.zeros((2, 5), "float32")
    result = write_project(model, torch.randn(2, 5))
    result.save(file)
    assert [y.max() for y in export.load(file, ["inputs_0"], names)([x])] == list(range(len(KEYS)))
    changes = [line for line in result.report.details[file] if "is named" in line]
    assert len(changes) == sum(map(str.__ne__, KEYS, names))
    assert "The output 'größe' is named 'gr__e' in Keras" in result.report.to_text(verbose=True)
    run(f"check model.pth config.yaml {file}")


class Sized(nn.Module):
    def forward(self, größe):
        return {"a": {"b": größe + 1}, "a_b": größe + 2}


def test_a_joined_name_gives_way_and_inputs_keep_theirs():
    result = transplant.convert(Sized(), (torch.randn(2, 5),))
    result.save("model.tflite", "saved")
    for file in ("model.tflite", "saved"):
        assert export.load(file, ["größe"], ["a_b"])([np.zeros((2, 5), "float32")])[0].max() == 2
    assert "Output 0 is named 'a_b_0'" in str(result.report)


def test_the_code_that_a_config_names_is_never_replaced(result):
    Path("mine.py").write_text("mine = 1\n")
    assert "is the input" in run("convert model.pth config.yaml --plugin mine.py -o mine.py --force", status=2).err
    Path("config.yaml").write_text(Path("config.yaml").read_text() + "plugins: [mine.py]\n")
    assert "is the input" in run("convert model.pth config.yaml -o mine.py --force", status=2).err
    assert Path("mine.py").read_text() == "mine = 1\n"

"""Models by name, from a mock hub on loopback. Only a file that the repository does not hold may count as absent."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import huggingface_hub
import pytest
import torch
from helpers.command_runs import run
from helpers.tiny_models import tiny, tokens

from transplant.errors import CheckpointError
from transplant.pipeline.sources.hub.loading import load
from transplant.pipeline.sources.hub.repository import Repository


class Hub(BaseHTTPRequestHandler):
    """Serves the folders under `server.root`. `server.failures` holds a status for a file's name, or for "listing"."""

    def do_GET(self):
        parts = urlsplit(self.path).path.strip("/").split("/")
        if parts[0] == "api":
            folder = self.server.root.joinpath(*parts[2:4])
            files = [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()]
            name = "listing"
            content = json.dumps([{"type": "file", "path": file, "size": 1, "oid": "0"} for file in files]).encode()
        else:
            name = "/".join(parts[4:])
            file = self.server.root.joinpath(*parts[:2], name)
            content = file.read_bytes() if file.is_file() else None
        status = self.server.failures.get(name, 404 if content is None else 200)
        content = content if status == 200 else b""
        self.send_response(status)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", f'"{hashlib.sha1(content).hexdigest()}"')
        self.send_header("Content-Length", str(len(content)))
        if status == 404:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture(params=["with a listing", "without a listing"])
def hub(request, tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.root, server.failures = tmp_path / "served", {} if request.param == "with a listing" else {"listing": 403}
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    address, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", address)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # The client waits between its retries.
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def sentence_model(hub):
    folder = hub.root / "me/model"
    (model := tiny("bert")).save_pretrained(folder, max_shard_size="60KB")
    steps = [("Transformer", ""), ("Pooling", "1_Pooling")]
    modules = [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in steps]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
    for name in ("sentence_bert_config.json", "generation_config.json", "tokenizer_config.json"):
        (folder / name).write_text("{}")
    return model


@torch.no_grad()
def assert_loads(model):
    given = tokens()
    got = load(Repository(Path("hf:me/model"))).model(**given)["sentence_embedding"]
    torch.testing.assert_close(got, model(**given).last_hidden_state[:, 0])


def test_a_name_means_the_hub_and_works_again_offline(sentence_model, monkeypatch):
    tiny("bert", hidden_size=16).save_pretrained("me/model")
    assert_loads(sentence_model)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert_loads(sentence_model)


def test_no_failed_download_becomes_a_default(hub, sentence_model):
    folder = hub.root / "me/model"
    names = sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())
    for name, status in zip(names, [429, 503, 403] * len(names), strict=False):
        shutil.rmtree("cache", ignore_errors=True)
        hub.failures[name] = status
        assert f"Cannot download {name} of hf:me/model" in run("convert hf:me/model", 2).err
        del hub.failures[name]
    assert_loads(sentence_model)


@pytest.mark.parametrize("name", ["config.json", "modules.json", "1_Pooling/config.json"])
def test_a_file_that_the_model_needs_is_named(hub, sentence_model, name):
    (hub.root / "me/model" / name).unlink()
    assert f"lacks {name}" in run("convert hf:me/model", 2).err


@torch.no_grad()
def test_an_adapter_is_applied_to_the_base_that_it_names(hub):
    peft = pytest.importorskip("peft")
    (base := tiny("bert")).save_pretrained(hub.root / "me/base")
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["value"], init_lora_weights=False)).eval()
    model.peft_config["default"].base_model_name_or_path = "me/base"
    model.save_pretrained(hub.root / "me/model", save_embedding_layers=False)
    given = tokens()
    expected = model(**given).last_hidden_state
    model.merge_and_unload().save_pretrained(hub.root / "me/model")
    torch.testing.assert_close(load(Repository(Path("hf:me/model"))).model(**given).last_hidden_state, expected)


def test_a_name_without_weights(hub):
    tiny("bert").config.save_pretrained(hub.root / "me/model")
    with pytest.raises(CheckpointError, match="holds no weights"):
        load(Repository(Path("hf:me/model")))

"""Pretrained models by their names, from the command line, against their own libraries."""

import subprocess
import sys

import numpy as np
import pytest
import timm
import torch
import transformers
from ai_edge_litert.interpreter import Interpreter
from helpers.conversion_checks import assert_same

import transplant

pytestmark = pytest.mark.slow
SENTENCES = ["A quiet, moving film that stays with you for days.", "Dull.", "Nobody asked for this sequel"]
LONG = (
    "translate English to German: The ferry left the harbour at dawn, and by noon the passengers could see the first "
    "of the three islands, where the fishermen were mending their nets, the children were playing on the beach, and "
    "an old woman was selling bread, cheese and apples to the travellers who had come from the cities of the north."
)


def convert(name, folder, *flags):
    command = [sys.executable, "-m", "transplant", "convert", name, "-o", "m.tflite", *flags]
    subprocess.run(command, cwd=folder, check=True)


def assert_converts(name, folder, given, expected):
    convert(name, folder)
    (got,) = Interpreter(str(folder / "m.tflite")).get_signature_runner()(**given).values()
    assert_same([got], [np.asarray(expected)])


def tokenized(name, *more, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer([*SENTENCES, *more], padding=True, return_tensors="pt")


def arrays(tensors):
    return {name: x.numpy() for name, x in tensors.items()}


def test_sentence_embeddings(tmp_path):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    expected = pytest.importorskip("sentence_transformers").SentenceTransformer(name).encode(SENTENCES)
    assert_converts(f"hf:{name}", tmp_path, arrays(tokenized(name)), expected)


@torch.no_grad()
def test_sentiment(tmp_path):
    given = tokenized(name := "distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    given.pop("token_type_ids", None)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    assert_converts(f"hf:{name}", tmp_path, arrays(given), model(**given).logits)


@torch.no_grad()
@pytest.mark.parametrize("name", ["timm:resnet18.a1_in1k", "hf:timm/resnet18.a1_in1k"])
def test_timm(name, tmp_path):
    x, model = torch.randn(3, 3, 201, 163), timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    assert_converts(name, tmp_path, {"x": x.permute(0, 2, 3, 1).numpy()}, model(x))


@torch.no_grad()
def test_vision_transformer(tmp_path):
    x, name = torch.randn(3, 3, 224, 224), "google/vit-base-patch16-224"
    expected = transformers.AutoModelForImageClassification.from_pretrained(name)(x).logits
    assert_converts(f"hf:{name}", tmp_path, {"pixel_values": x.permute(0, 2, 3, 1).numpy()}, expected)


@torch.no_grad()
def test_speech_to_letters(tmp_path):
    x, name = torch.randn(1, 9001), "facebook/wav2vec2-base-960h"
    expected = transformers.AutoModelForCTC.from_pretrained(name)(x).logits
    assert_converts(f"hf:{name}", tmp_path, {"input_values": x.numpy()}, expected)


@pytest.mark.parametrize(
    ("name", "auto", "side"),
    [
        ("distilbert/distilgpt2", "AutoModelForCausalLM", "left"),
        ("google-t5/t5-small", "AutoModelForSeq2SeqLM", "right"),
    ],
)
def test_text_generation(name, auto, side, tmp_path):
    given, model = tokenized(name, LONG, padding_side=side), getattr(transformers, auto).from_pretrained(name)
    convert(f"hf:{name}", tmp_path, "--generate", "-o", "saved")
    expected = model.generate(**given, max_new_tokens=64)
    assert expected.shape[1] > 64
    for path in ("m.tflite", "saved"):
        assert transplant.generate(tmp_path / path, 64, **arrays(given)).tolist() == expected.tolist()


def test_speech_to_text(tmp_path):
    name, time = "openai/whisper-tiny", np.arange(80000) / 16000
    sounds = [np.sin(2 * np.pi * 300 * time * (1 + np.sin(pace * time) / 9)) * np.sin(7 * time) for pace in (1, 5)]
    features = transformers.AutoFeatureExtractor.from_pretrained(name)(sounds, sampling_rate=16000, return_tensors="pt")
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name)
    expected = model.generate(**features, max_new_tokens=64, return_dict_in_generate=True).sequences
    convert(f"hf:{name}", tmp_path, "--generate", "-o", "saved")
    for path in ("m.tflite", "saved"):
        assert transplant.generate(tmp_path / path, 64, **arrays(features)).tolist() == expected.tolist()

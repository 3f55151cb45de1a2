"""Real weights from Hugging Face, compared with their own library on realistic input."""

import numpy as np
import pytest
import timm
import torch
import transformers
from helpers.conversion_checks import assert_same, custom_layers, keras_outputs, torch_outputs
from huggingface_hub import hf_hub_download
from torch.nn import functional

import transplant

pytestmark = pytest.mark.slow
SENTENCES = ["The weights were copied in the right layout, and nobody had to retrain.", "It rains.", "Keras loads it."]


def photos(count, height=224, width=224):
    """Normalised pictures with the falling spectrum and the sharp edges of photographs."""
    generator = torch.Generator().manual_seed(count)
    layers = [torch.randn(count, 3, side, side, generator=generator) / side**0.5 for side in (2, 4, 8, 16, 32, 64)]
    smooth = sum(functional.interpolate(it, (height, width), mode="bicubic") for it in layers)
    return (smooth + (smooth[:, :1] > 0.3) * 0.8).clamp(-2, 2.5)


def speech(seconds):
    """A gliding voice with syllables, at 16 kHz."""
    time = np.arange(int(seconds * 16000)) / 16000
    phase = 2 * np.pi * np.cumsum(130 + 30 * np.sin(2 * time)) / 16000
    voice = sum(np.sin(order * phase) / order * (1.2 + np.sin(order * time * 3)) for order in range(1, 25))
    return (voice * np.sin(4 * np.pi * time) ** 2 / 10 + np.random.default_rng(0).normal(0, 0.003, len(time))).astype(
        "float32"
    )


def check(model, example, other, shapes, tmp_path):
    """Converts on one dict of inputs, and compares the saved file with the library on another."""
    import keras

    result = transplant.convert(model.eval(), dict(example), shapes=shapes)
    result.save(tmp_path / "model.keras")
    with torch.no_grad():
        outputs = model(**other)
    expected = (
        [outputs[name].numpy() for name in result.model.output_names]
        if isinstance(outputs, dict)
        else [outputs.numpy()]
    )
    got = keras_outputs(result, list(other.values()), keras.saving.load_model(tmp_path / "model.keras"))
    print(*(f"{np.abs(a - b).max() / np.abs(b).max():.1e}" for a, b in zip(got, expected, strict=True)))
    assert_same(got, expected)


def test_resnet18_through_its_config(tmp_path):
    name, x = "timm/resnet18.a1_in1k", photos(2, 200, 264)
    result = transplant.convert_checkpoint(hf_hub_download(name, "model.safetensors"), "resnet18")
    assert_same(
        keras_outputs(result, [x]), torch_outputs(timm.create_model(f"hf-hub:{name}", pretrained=True).eval(), [x])
    )
    assert not custom_layers(result.model)


def test_resnet50(tmp_path):
    model = timm.create_model("hf-hub:timm/resnet50.a1_in1k", pretrained=True)
    check(model, {"x": photos(1)}, {"x": photos(2, 200, 264)}, [("batch", 3, "height", "width")], tmp_path)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("google/vit-base-patch16-224", "AutoModelForImageClassification"),
        ("facebook/dinov2-small", "AutoModel"),
        ("facebook/detr-resnet-50", "AutoModelForObjectDetection"),
    ],
)
def test_vision(name, kind, tmp_path):
    model = getattr(transformers, kind).from_pretrained(name)
    check(model, {"pixel_values": photos(1)}, {"pixel_values": photos(2)}, [("batch", 3, 224, 224)], tmp_path)


@pytest.mark.parametrize(
    ("name", "kind"),
    [("sentence-transformers/all-MiniLM-L6-v2", "AutoModel"), ("distilbert/distilgpt2", "AutoModelForCausalLM")],
)
def test_text(name, kind, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    example, other = (dict(tokenizer(it, padding=True, return_tensors="pt")) for it in (SENTENCES[1:], SENTENCES))
    check(
        getattr(transformers, kind).from_pretrained(name),
        example,
        other,
        [("batch", "length")] * len(example),
        tmp_path,
    )


def test_whisper(tmp_path):
    name = "openai/whisper-tiny"
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    prompt = torch.tensor([[50258, 50259, 50359, 50363, 440, 1778, 307]])

    def inputs(seconds, tokens):
        features = extractor(speech(seconds), sampling_rate=16000, return_tensors="pt").input_features
        return {"input_features": features, "decoder_input_ids": prompt[:, :tokens]}

    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    check(model, inputs(3, 4), inputs(5, 7), [None, (1, "length")], tmp_path)


def test_wav2vec2(tmp_path):
    name = "facebook/wav2vec2-base-960h"
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    example, other = (
        {"input_values": extractor(speech(it), sampling_rate=16000, return_tensors="pt").input_values}
        for it in (1, 1.7)
    )
    check(transformers.AutoModelForCTC.from_pretrained(name), example, other, [("batch", "samples")], tmp_path)

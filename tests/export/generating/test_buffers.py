"""A saved file with a fixed cache gives transformers' tokens in each runtime that `generate` uses."""

import numpy as np
import pytest
from helpers.tiny_models import tiny, tokens
from helpers.torch_generation import answer_about, llava, picture, speech_model, voice, word_tokenizer

import transplant
from transplant.export.generating.audio import audio_inputs
from transplant.export.generating.served import open_served

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("kind", "auto", "options", "files"),
    [
        ("llama", "AutoModelForCausalLM", {}, ["m.tflite", "m.litertlm", "saved"]),
        (
            "t5",
            "AutoModelForSeq2SeqLM",
            {"d_kv": 8, "num_decoder_layers": 2, "decoder_start_token_id": 0},
            ["m.tflite"],
        ),
    ],
)
def test_batches_and_beams_of_several_lengths(kind, auto, options, files, tmp_path):
    model = tiny(kind, auto, **options)
    model.save_pretrained(tmp_path / "hub")
    word_tokenizer().save_pretrained(tmp_path / "hub")
    transplant.convert_pretrained(tmp_path / "hub", generate=True, context=24).save(*(tmp_path / it for it in files))
    for file in files:
        for length, beams in ((9, 1), (4, 3), (13, 2)):
            given = {name: x if kind == "t5" else x.flip(1) for name, x in tokens(2, length).items()}
            got = transplant.generate(tmp_path / file, 10, num_beams=beams, **{k: x.numpy() for k, x in given.items()})
            assert got.tolist() == model.generate(**given, max_new_tokens=10, num_beams=beams).tolist()
        for token in (90, -1, 2**32 + 5):
            with pytest.raises(transplant.TransplantError, match="vocabulary"):
                transplant.generate(tmp_path / file, 2, input_ids=[[5, token, 6]])


def test_a_picture_across_chunks(tmp_path):
    model, processor = llava()
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    transplant.convert_pretrained(tmp_path, generate=True, context=48).save(tmp_path / "m.tflite")
    for images in ([picture(16, 16)], [picture(16, 20), picture(30, 16)], []):
        got = transplant.generate_text(tmp_path / "m.tflite", "w7 w8", image=images)
        assert got == answer_about(model, processor, images)


def test_a_recording_whose_spectrogram_is_never_quantized(tmp_path):
    (model, extractor), tokenizer = speech_model(), word_tokenizer()
    for part in (model, extractor, tokenizer):
        part.save_pretrained(tmp_path)
    bundle = transplant.convert_pretrained(tmp_path, generate=True, context=24)
    bundle.save(tmp_path / "m.tflite")
    features = extractor(voice(0.7), sampling_rate=16000, return_tensors="pt")["input_features"]
    ids = model.generate(features, max_new_tokens=9)[0]
    got = transplant.generate_text(tmp_path / "m.tflite", audio=voice(0.7), max_new_tokens=9)
    assert got == tokenizer.decode(ids[ids < 70], skip_special_tokens=True)

    bundle.save(tmp_path / "small.tflite", quantize="dynamic", max_error=float("inf"))
    got = audio_inputs(open_served(tmp_path / "small.tflite"), voice(0.7))["input_features"]
    np.testing.assert_allclose(got, features, atol=1e-3)

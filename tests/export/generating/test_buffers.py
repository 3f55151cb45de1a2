"""A saved file with a fixed cache gives transformers' tokens in each runtime that `generate` uses."""

import pytest
from helpers.tiny_models import tiny, tokens
from helpers.torch_generation import word_tokenizer

import transplant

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

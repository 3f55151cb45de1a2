"""A quantized generation bundle is calibrated on text, and judged by its next tokens."""

from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import transformers
from ai_edge_litert.interpreter import Interpreter
from helpers import tiny_language_models as models
from helpers.command_runs import run

import transplant
from transplant.export.generating.forcing import forced_logits
from transplant.parity.metrics.next_tokens import KL_LIMITS
from transplant.pipeline.language.model import text_inputs

TEXT = " ".join(f"Sentence {number} is about {number * 37 % 101} things." for number in range(80))


def converted(model, folder, **options):
    model.save_pretrained(folder)
    models.letters().save_pretrained(folder)
    return transplant.convert_pretrained(folder, generate=True, **options)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    model = models.llama_with_outliers()
    return model, converted(model, tmp_path_factory.mktemp("llama"))


def saved(bundle, name, **options):
    """Saves a file, and returns the report's row on its next tokens."""
    bundle.save(name, **options)
    (row,) = (row for row in bundle.report.comparisons if row.kl_divergence is not None and name in row.subject)
    return row


def own_divergence(model, name):
    ids = torch.randint(4, 100, (60,))
    actual = torch.tensor(forced_logits(Path(name), text_inputs(ids[:5].numpy()), ids[5:].numpy())).log_softmax(1)
    expected = model(ids[None]).logits[0, 4:-1].log_softmax(1)
    return torch.nn.functional.kl_div(actual, expected, log_target=True, reduction="batchmean").item()


def stored_dtypes(name, shape):
    return {tensor["dtype"] for tensor in Interpreter(name).get_tensor_details() if tensor["shape"].tolist() == shape}


def test_dynamic_survives_outliers_and_stores_a_tied_table_once(llama):
    model, bundle = llama
    row = saved(bundle, "dynamic.tflite", quantize="dynamic")
    assert row.kl_divergence < 0.01 and row.agreement > 0.85 and row.sample.endswith("English text")
    assert 0.3 < own_divergence(model, "dynamic.tflite") / row.kl_divergence < 3
    assert "next-token agreement" in str(bundle.report)
    lite = Interpreter("dynamic.tflite")
    tables = [lite.get_tensor(x["index"]) for x in lite.get_tensor_details() if x["shape"].tolist() == [104, 64]]
    assert len(tables) == 2 and Path("dynamic.tflite").read_bytes().count(tables[0].tobytes()) == 1
    np.testing.assert_array_equal(*tables)


def test_a_file_with_other_next_tokens_is_not_kept(llama, monkeypatch):
    monkeypatch.setitem(KL_LIMITS, "dynamic", 1e-4)
    with pytest.raises(transplant.ParityError, match=r"KL divergence [\d.]+ > 0\.0001"):
        llama[1].save("m.tflite", quantize="dynamic")
    assert not Path("m.tflite").exists()


def test_int4_on_the_users_text_keeps_the_table_in_8_bits(llama):
    model, bundle = llama
    Path("text.txt").write_text(TEXT)
    row = saved(bundle, "int4.tflite", quantize="int4", calibration="text.txt")
    assert row.sample.endswith("tokens of your data") and row.kl_divergence < 0.1
    assert own_divergence(model, "int4.tflite") < 0.2
    assert stored_dtypes("int4.tflite", [104, 64]) == {np.int8}
    assert "weights have 4 bits" in bundle.report.to_text(verbose=True)


def test_max_error_still_limits_every_output(llama):
    _, bundle = llama
    row = saved(bundle, "budget.tflite", quantize="int4", max_error=0.1)
    rows = [other for other in bundle.report.comparisons if "budget.tflite" in other.subject and other != row]
    assert row.kl_limit is None and "decode.key_0_next" in {other.output for other in rows}
    assert all(other.error <= other.limit == 0.1 for other in rows)
    assert "moved to int8 for --max-error" in bundle.report.to_text(verbose=True)


def test_text_without_quantization_is_refused(llama):
    with pytest.raises(transplant.TransplantError, match="only by --quantize"):
        llama[1].save("m.tflite", calibration=[TEXT])


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["float16", "dynamic", "int4"])
def test_a_fixed_cache_in_litert_lm(mode):
    models.llama_with_outliers().save_pretrained("hub")
    models.letters().save_pretrained("hub")
    Path("text.txt").write_text(TEXT)
    done = run(f"convert hub --generate --context 64 --quantize {mode} --calibration text.txt -o m.litertlm --verbose")
    assert "tokens of your data: next-token agreement" in done.out and "LiteRT-LM" in done.out


@pytest.mark.slow
@pytest.mark.parametrize("context", [None, 48])
def test_an_encoder_decoder(context):
    row = saved(converted(models.t5(), "hub", context=context), "m.tflite", quantize="dynamic")
    assert row.sample.endswith("its answers to English text") and row.kl_divergence < 0.02


@pytest.mark.slow
def test_a_speech_model_with_and_without_recordings():
    transformers.WhisperFeatureExtractor(16, chunk_length=1).save_pretrained("hub")
    bundle = converted(models.whisper(), "hub")
    assert saved(bundle, "noise.tflite", quantize="int4").sample.endswith("made-up inputs")
    assert "Give recordings" in str(bundle.report)
    recordings = [Path(f"{number}.wav") for number in range(6)]
    for number, path in enumerate(recordings):
        soundfile.write(path, np.sin(np.arange(12000) * (number + 1) / 9), 16000)
    assert saved(bundle, "real.tflite", quantize="int4", calibration=recordings).sample.endswith("your data")
    assert Path("real.tflite").stat().st_size < Path("noise.tflite").stat().st_size

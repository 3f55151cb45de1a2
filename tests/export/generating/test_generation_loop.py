"""The generation loop, on a fake file whose model always predicts the token after the last one."""

import json
from pathlib import Path

import numpy as np
import pytest

from transplant.errors import TransplantError
from transplant.export.generating import generator
from transplant.export.generating.sampling import Sampling
from transplant.export.generating.served import ServedFile, ServedSignature
from transplant.export.generating.settings import SETTINGS_ENTRY

pytestmark = pytest.mark.unit

TOKENS = (None, None), "int64"


@pytest.fixture
def generate(monkeypatch):
    """Gives a function that returns the final texts. Its attribute `prefills` lists each prefill's length."""

    def predict(input_ids, attention_mask):
        return {"logits": np.eye(20)[input_ids[:, -1] + 1], "attention_mask_next": attention_mask}

    def prefill(input_ids, attention_mask):
        run.prefills.append(input_ids.shape[1])
        return predict(input_ids, attention_mask)

    def run(inputs, count, **settings):
        declared = {"input_ids": TOKENS, "attention_mask": TOKENS}
        signatures = {"prefill": ServedSignature(declared, prefill), "decode": ServedSignature(declared, predict)}
        file = ServedFile(signatures, {SETTINGS_ENTRY: json.dumps(settings)})
        monkeypatch.setattr(generator, "open_served", lambda path: file)
        *_, texts = generator.Generator(Path("fake")).texts(inputs, count, Sampling(), None)
        return texts.tolist()

    run.prefills = []
    return run


def test_an_ended_row_is_padded_until_all_have_ended(generate):
    texts = generate({"input_ids": [[4], [2]]}, 9, eos_token_id=[5], pad_token_id=0)
    assert texts == [[4, 5, 0, 0], [2, 3, 4, 5]]


def test_the_end_token_is_forced_at_the_limit(generate):
    assert generate({"input_ids": [[1]]}, 3, forced_eos_token_id=[9]) == [[1, 2, 3, 9]]


def test_the_cache_is_rebuilt_once_when_the_text_outgrows_the_short_context(generate):
    assert generate({"input_ids": [[1, 2]]}, 5, short_context=3) == [[1, 2, 3, 4, 5, 6, 7]]
    assert generate.prefills == [2, 4]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"input_id": [[1]]}, "not 'input_id'"),
        ({}, "needs 'input_ids'"),
        ({"input_ids": [[1.5]]}, "is float64"),
        ({"input_ids": [[1, 2]], "attention_mask": [[1]]}, "do not agree"),
        ({"input_ids": [[1, 0]]}, "on the left"),
        ({"input_ids": [[99]]}, "fails in 'prefill'"),
    ],
)
def test_bad_inputs_are_refused(generate, inputs, message):
    with pytest.raises(TransplantError, match=message):
        generate(inputs, 1, pad_token_id=0)

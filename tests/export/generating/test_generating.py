"""The scores of the next token are treated as transformers treats them."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from transplant.export.generating.sampling import Sampling
from transplant.export.generating.settings import GenerationSettings

pytestmark = pytest.mark.unit

SCORES = np.random.default_rng(0).normal(size=23).astype("float32") * 2


@given(st.floats(0.1, 3), st.integers(1, 30), st.floats(0.01, 0.99))
def test_probabilities(temperature, top_k, top_p):
    steps = [transformers.TemperatureLogitsWarper(temperature), transformers.TopKLogitsWarper(top_k)]
    steps = transformers.LogitsProcessorList([*steps, transformers.TopPLogitsWarper(top_p)])
    expected = steps(torch.zeros(1, 1), torch.tensor(SCORES[None])).softmax(1)[0]
    np.testing.assert_allclose(Sampling(temperature, top_k, top_p).probabilities(SCORES), expected, atol=1e-6)


@given(st.lists(st.integers(0, 3), min_size=1, max_size=9), st.integers(1, 3), st.floats(0.5, 2))
def test_penalties_and_bans(text, size, penalty):
    words = [[1, 9], [2], [20], [3, 0, 11]]
    steps = [
        transformers.RepetitionPenaltyLogitsProcessor(penalty),
        transformers.NoRepeatNGramLogitsProcessor(size),
        transformers.NoBadWordsLogitsProcessor(words, [20]),
        transformers.MinLengthLogitsProcessor(4, [20]),
        transformers.ForcedBOSTokenLogitsProcessor(5),
    ]
    expected = transformers.LogitsProcessorList(steps)(torch.tensor([text]), torch.tensor(SCORES[None]))[0]
    settings = GenerationSettings(
        eos_token_id=[20],
        forced_bos_token_id=5,
        bad_words_ids=words,
        repetition_penalty=penalty,
        no_repeat_ngram_size=size,
        min_length=4,
    )
    np.testing.assert_allclose(settings.adjust_scores(SCORES, text, 0, 0, False), expected, rtol=1e-6)


@given(st.lists(st.integers(0, 3), min_size=3, max_size=9), st.lists(st.integers(0, 5), min_size=1), st.integers(1, 3))
def test_biases_and_the_encoders_tokens(text, encoded, size):
    biases, ids = [[[7], 1.5], [[1, 8], -2.0], [[2, 0, 7], 0.25]], torch.tensor([encoded])
    steps = [
        transformers.SequenceBiasLogitsProcessor(biases),
        transformers.EncoderRepetitionPenaltyLogitsProcessor(1.7, ids),
        transformers.EncoderNoRepeatNGramLogitsProcessor(size, ids),
        transformers.ExponentialDecayLengthPenalty((2, 1.4), [20, 21], 3),
    ]
    expected = transformers.LogitsProcessorList(steps)(torch.tensor([text]), torch.tensor(SCORES[None]))[0]
    settings = GenerationSettings(
        eos_token_id=[20, 21],
        sequence_bias=biases,
        encoder_repetition_penalty=1.7,
        encoder_no_repeat_ngram_size=size,
        exponential_decay_length_penalty=(2, 1.4),
    )
    np.testing.assert_allclose(
        settings.adjust_scores(SCORES, text, 0, len(text) - 3, False, encoded), expected, rtol=1e-5
    )

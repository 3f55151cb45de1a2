"""The scores of the next token are treated as transformers treats them."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from transplant.export.generating.sampling import candidates, draw
from transplant.export.generating.scores import ScoreRules
from transplant.export.generating.settings import GenerationSettings

pytestmark = pytest.mark.unit

SCORES = np.random.default_rng(0).normal(size=23).astype("float32") * 2


def processed(steps, text):
    return transformers.LogitsProcessorList(steps)(torch.tensor([text]), torch.tensor(SCORES[None]))[0]


@pytest.mark.parametrize("seed", range(60))
def test_the_candidates_for_sampling(seed):
    rng = np.random.default_rng(seed)
    least = int(rng.integers(1, 4))
    warpers = {
        "top_k": (transformers.TopKLogitsWarper, int(rng.integers(1, 30))),
        "top_p": (transformers.TopPLogitsWarper, rng.uniform(0.3, 0.99)),
        "min_p": (transformers.MinPLogitsWarper, rng.uniform(0, 0.3)),
        "typical_p": (transformers.TypicalLogitsWarper, rng.uniform(0.3, 0.99)),
        "epsilon_cutoff": (transformers.EpsilonLogitsWarper, rng.uniform(0.001, 0.1)),
        "eta_cutoff": (transformers.EtaLogitsWarper, rng.uniform(0.001, 0.1)),
    }
    chosen = {name: warper for name, warper in warpers.items() if rng.random() < 0.4}
    temperature = rng.uniform(0.4, 3)
    steps = [kind(value, min_tokens_to_keep=least) for kind, value in chosen.values()]
    expected = processed([transformers.TemperatureLogitsWarper(temperature), *steps], [0])
    settings = GenerationSettings(temperature=temperature, **{name: value for name, (_, value) in chosen.items()})
    tokens, scores = candidates(SCORES, settings, least)
    assert tokens.tolist() == expected.isfinite().nonzero()[:, 0].tolist()
    np.testing.assert_allclose(scores, expected[tokens], rtol=1e-5)


def test_draws_follow_the_softmax():
    rng = np.random.default_rng(0)
    counts = np.bincount([draw(SCORES[:5], 1, rng)[0] for _ in range(4000)], minlength=5)
    np.testing.assert_allclose(counts / 4000, torch.tensor(SCORES[:5]).softmax(0), atol=0.02)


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
    settings = GenerationSettings(
        eos_token_id=[20],
        forced_bos_token_id=5,
        bad_words_ids=words,
        repetition_penalty=penalty,
        no_repeat_ngram_size=size,
        min_length=4,
    )
    np.testing.assert_allclose(ScoreRules(settings, 1, 99).apply(SCORES, text), processed(steps, text), rtol=1e-6)


@given(st.lists(st.integers(0, 3), min_size=3, max_size=9), st.lists(st.integers(0, 5), min_size=1), st.integers(1, 3))
def test_biases_and_the_encoders_tokens(text, encoded, size):
    biases, ids = [[[7], 1.5], [[1, 8], -2.0], [[2, 0, 7], 0.25]], torch.tensor([encoded])
    steps = [
        transformers.SequenceBiasLogitsProcessor(biases),
        transformers.EncoderRepetitionPenaltyLogitsProcessor(1.7, ids),
        transformers.EncoderNoRepeatNGramLogitsProcessor(size, ids),
        transformers.ExponentialDecayLengthPenalty((2, 1.4), [20, 21], 3),
    ]
    settings = GenerationSettings(
        eos_token_id=[20, 21],
        sequence_bias=biases,
        encoder_repetition_penalty=1.7,
        encoder_no_repeat_ngram_size=size,
        exponential_decay_length_penalty=(2, 1.4),
    )
    got = ScoreRules(settings, 3, 99, input_ids=encoded).apply(SCORES, text)
    np.testing.assert_allclose(got, processed(steps, text), rtol=1e-5)


@given(st.lists(st.sampled_from([1, 4, 16, 18, 22]), max_size=5), st.sampled_from([None, 2]))
def test_whispers_timestamps(generated, latest_start):
    named = {"no_timestamps_token_id": 14, "max_initial_timestamp_index": latest_start}
    step = transformers.WhisperTimeStampLogitsProcessor(transformers.GenerationConfig(eos_token_id=10, **named), 2)
    rules = ScoreRules(GenerationSettings(eos_token_id=[10], return_timestamps=True, **named), 2, 99)
    text = [11, 12, *generated]
    np.testing.assert_array_equal(rules.apply(SCORES, text), processed([step], text))

"""The comparison of two language models' next-token distributions."""

import math

import numpy as np
import pytest
import torch

from transplant.parity.metrics.next_tokens import NextTokenScores

pytestmark = pytest.mark.unit


def scores_of(*pairs):
    scores = NextTokenScores()
    for expected, actual in pairs:
        scores.add(np.array(expected, "float32"), np.array(actual, "float32"))
    return scores


def test_the_measures_are_pytorchs_over_passages_of_any_length():
    rng = np.random.default_rng(0)
    expected = 3 * rng.normal(size=(37, 53))
    expected[:, 7] = -np.inf
    actual = expected + 0.5 * rng.normal(size=expected.shape) + 100 * rng.normal(size=(37, 1))
    scores = scores_of((expected[:5], actual[:5]), (expected[5:], actual[5:]))
    first, second = (torch.distributions.Categorical(logits=torch.tensor(x)) for x in (expected, actual))
    divergence = torch.distributions.kl_divergence(first, second).mean().item()
    assert scores.kl_divergence == pytest.approx(divergence, rel=1e-3)
    assert scores.agreement == np.mean(expected.argmax(1) == actual.argmax(1)) < 1
    assert scores.rms_error == pytest.approx(0.5 / 3, rel=0.1)


@pytest.mark.parametrize("fault", [np.nan, np.inf, -np.inf])
def test_a_logit_that_is_not_finite_fails(fault):
    scores = scores_of(([[1, 2, 3]], [[fault, 2, 3]]))
    assert scores.kl_divergence == math.inf and scores.explain_failure(0.3)


def test_other_tokens_fail_even_where_all_are_about_as_likely():
    expected, other = 0.01 * np.random.default_rng(0).normal(size=(2, 200, 50))
    scores = scores_of((expected, other))
    assert scores.kl_divergence < 1e-3 and "picks the original's token" in scores.explain_failure(0.1)
    assert not scores_of((expected, expected + 0.01 * other)).explain_failure(0.1)

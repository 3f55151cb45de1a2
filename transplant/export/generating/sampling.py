"""Picks the next token from its scores, greedily or by sampling."""

from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np

from transplant.errors import TransplantError


@dataclass(frozen=True)
class Sampling:
    """The options for picking a token. The choice is greedy if none is given, or if the temperature is 0.

    Attributes:
        temperature: The scores are divided by this before the softmax.
        top_k: Only this many of the best tokens, and those that tie with the last of them, can be picked.
        top_p: Only the smallest set of best tokens whose probabilities add up to this can be picked.
    """

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None

    def __post_init__(self) -> None:
        if self.temperature is not None and not (isinstance(self.temperature, Real) and 0 <= self.temperature < np.inf):
            raise TransplantError(f"The temperature is a number from 0 up, not {self.temperature!r}.")
        if self.top_k is not None and not (isinstance(self.top_k, Integral) and self.top_k > 0):
            raise TransplantError(f"top_k is a whole number from 1 up, not {self.top_k!r}.")
        if self.top_p is not None and not (isinstance(self.top_p, Real) and 0 < self.top_p <= 1):
            raise TransplantError(f"top_p is a share above 0 and up to 1, not {self.top_p!r}.")

    def probabilities(self, scores: np.ndarray) -> np.ndarray:
        """Returns the probability of each token. The temperature applies first, then `top_k`, and then `top_p`."""
        weights = np.exp((scores.astype("float64") - scores.max()) / (self.temperature or 1))
        if self.top_k and self.top_k < len(scores):
            lowest_kept_score = np.partition(scores, -self.top_k)[-self.top_k]
            weights[scores < lowest_kept_score] = 0
        if self.top_p:
            order = np.argsort(-weights, kind="stable")
            # A token is dropped if the better ones already reach `top_p`. The best one is always kept.
            weight_of_better = weights[order].cumsum()[:-1]
            weights[order[1:][weight_of_better >= self.top_p * weights.sum()]] = 0
        return np.asarray(weights / weights.sum())

    def pick(self, scores: np.ndarray, rng: np.random.Generator) -> int:
        """Returns the id of the next token, given one score for each token of the vocabulary."""
        is_greedy = self == Sampling() or self.temperature == 0
        if is_greedy:
            return int(scores.argmax())
        return int(rng.choice(len(scores), p=self.probabilities(scores)))

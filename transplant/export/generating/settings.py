"""What a file keeps of a model's generation config, and what that does to the scores of the next token."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

SETTINGS, TOKENIZER = "generation.json", "tokenizer.json"  # in the file's metadata


@dataclass(frozen=True)
class Settings:
    """All but two are under transformers' names.

    Attributes:
        prompt: The candidates for each of the first tokens of an encoder-decoder's text.
        short_context: When a text grows past this length, the cache is stale and is computed again.
    """

    prompt: list[list[int]] = field(default_factory=list)
    eos_token_id: list[int] = field(default_factory=list)
    pad_token_id: int | None = None
    forced_bos_token_id: int | None = None
    forced_eos_token_id: list[int] = field(default_factory=list)
    suppress_tokens: list[int] = field(default_factory=list)
    begin_suppress_tokens: list[int] = field(default_factory=list)
    bad_words_ids: list[list[int]] = field(default_factory=list)
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    min_length: int = 0
    min_new_tokens: int | None = None
    short_context: int | None = None
    sequence_bias: list[tuple[list[int], float]] = field(default_factory=list)
    encoder_repetition_penalty: float = 1.0
    encoder_no_repeat_ngram_size: int = 0
    exponential_decay_length_penalty: tuple[int, float] | None = None

    def applied(
        self, scores: np.ndarray, text: list[int], padding: int, new: int, is_last: bool, given: Sequence[int] = ()
    ) -> np.ndarray:
        """For one row, whose `text` has `padding` tokens before its prompt and `new` ones after it.

        `given` holds the row's `input_ids`, which for an encoder-decoder are the encoder's.
        """
        scores = scores.copy()
        for (*lead, last), bias in self.sequence_bias:
            if _ends_with(text, lead):
                scores[last] += bias
        _penalize(scores, given, 1 / self.encoder_repetition_penalty)
        _penalize(scores, text[padding:], self.repetition_penalty)
        phrases = _ngrams(text, self.no_repeat_ngram_size) + _ngrams(given, self.encoder_no_repeat_ngram_size)
        phrases += [words for words in self.bad_words_ids if words[1:] or words[0] not in self.eos_token_id]
        _ban(scores, [last for *lead, last in phrases if _ends_with(text, lead)])
        is_short = len(text) < self.min_length if self.min_new_tokens is None else new < self.min_new_tokens
        if is_short:
            _ban(scores, self.eos_token_id)
        if forced := self._forced(text, is_last):
            scores[:], scores[forced] = -np.inf, 0
        if self.exponential_decay_length_penalty:
            start, factor = self.exponential_decay_length_penalty
            ends = [token for token in self.eos_token_id if np.isfinite(scores[token])]
            scores[ends] += np.abs(scores[ends]) * (factor ** max(new - start, 0) - 1)
        _ban(scores, self.suppress_tokens)
        follows_forced_token = self.forced_bos_token_id is not None and len(text) - new == 1
        if new == int(follows_forced_token):
            _ban(scores, self.begin_suppress_tokens)
        return scores

    def _forced(self, text: list[int], is_last: bool) -> list[int]:
        if is_last and self.forced_eos_token_id:
            return self.forced_eos_token_id
        return [self.forced_bos_token_id] if len(text) == 1 and self.forced_bos_token_id is not None else []


def _ends_with(text: list[int], ending: list[int]) -> bool:
    return len(ending) <= len(text) and text[len(text) - len(ending) :] == ending


def _ngrams(tokens: Sequence[int], size: int) -> list[list[int]]:
    return [list(tokens[start : start + size]) for start in range(len(tokens) - size + 1)] if size else []


def _penalize(scores: np.ndarray, tokens: Sequence[int], penalty: float) -> None:
    if penalty != 1:
        seen, factor = [token for token in set(tokens) if token < len(scores)], np.float32(penalty)
        scores[seen] = np.where(scores[seen] < 0, scores[seen] * factor, scores[seen] / factor)


def _ban(scores: np.ndarray, tokens: list[int]) -> None:
    scores[[token for token in tokens if token < len(scores)]] = -np.inf

"""The part of a model's generation config that a file stores, and its effect on the scores of the next token."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

# These are the names of two entries in the file's metadata.
SETTINGS_ENTRY = "generation.json"
TOKENIZER_ENTRY = "tokenizer.json"


@dataclass(frozen=True)
class GenerationSettings:
    """The generation config of a file. The names of the fields are stored in the file.

    All fields but two have the names and meanings that they have in transformers' `GenerationConfig`.

    Attributes:
        prompt: For each of the first tokens of an encoder-decoder's text, the candidates for that token.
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

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, bytes]) -> "GenerationSettings":
        return cls(**json.loads(metadata[SETTINGS_ENTRY]))

    def adjust_scores(
        self,
        scores: np.ndarray,
        text: list[int],
        padding: int,
        generated: int,
        is_last: bool,
        input_ids: Sequence[int] = (),
    ) -> np.ndarray:
        """Returns a copy of one row's scores with the biases, penalties, bans and forced tokens applied.

        A token that is banned gets the score -inf.

        Args:
            scores: The model's score for each token of the vocabulary.
            text: The row's tokens so far: padding, the prompt, and the generated ones.
            padding: The number of padding tokens in front of the prompt.
            generated: The number of tokens that have been generated.
            is_last: Whether the next token is the last one that may be generated.
            input_ids: The row's `input_ids`, which for an encoder-decoder are the encoder's.
        """
        scores = scores.copy()
        for (*lead, last), bias in self.sequence_bias:
            if _ends_with(text, lead):
                scores[last] += bias
        _penalize(scores, input_ids, 1 / self.encoder_repetition_penalty)
        _penalize(scores, text[padding:], self.repetition_penalty)
        _ban(scores, [last for *lead, last in self._banned_phrases(text, input_ids) if _ends_with(text, lead)])

        is_too_short = len(text) < self.min_length if self.min_new_tokens is None else generated < self.min_new_tokens
        if is_too_short:
            _ban(scores, self.eos_token_id)
        forced = self._forced_tokens(text, is_last)
        if forced:
            scores[:] = -np.inf
            scores[forced] = 0
        if self.exponential_decay_length_penalty:
            start, factor = self.exponential_decay_length_penalty
            ends = [token for token in self.eos_token_id if np.isfinite(scores[token])]
            scores[ends] += np.abs(scores[ends]) * (factor ** max(generated - start, 0) - 1)

        _ban(scores, self.suppress_tokens)
        # `begin_suppress_tokens` applies to the first token that the model is free to choose.
        first_is_forced = self.forced_bos_token_id is not None and len(text) - generated == 1
        if generated == (1 if first_is_forced else 0):
            _ban(scores, self.begin_suppress_tokens)
        return scores

    def _banned_phrases(self, text: list[int], input_ids: Sequence[int]) -> list[list[int]]:
        """Returns the token sequences that the next token must not complete. An end token alone is never a bad word."""
        repeats = _ngrams(text, self.no_repeat_ngram_size) + _ngrams(input_ids, self.encoder_no_repeat_ngram_size)
        return repeats + [words for words in self.bad_words_ids if len(words) > 1 or words[0] not in self.eos_token_id]

    def _forced_tokens(self, text: list[int], is_last: bool) -> list[int]:
        """Returns the only tokens that may come next, or an empty list if none is forced."""
        if is_last and self.forced_eos_token_id:
            return self.forced_eos_token_id
        if len(text) == 1 and self.forced_bos_token_id is not None:
            return [self.forced_bos_token_id]
        return []


def _ends_with(text: list[int], ending: list[int]) -> bool:
    return len(ending) <= len(text) and text[len(text) - len(ending) :] == ending


def _ngrams(tokens: Sequence[int], size: int) -> list[list[int]]:
    """Returns every run of `size` consecutive tokens. A size of 0 turns the option off, and gives none."""
    return [list(tokens[start : start + size]) for start in range(len(tokens) - size + 1)] if size else []


def _penalize(scores: np.ndarray, tokens: Sequence[int], penalty: float) -> None:
    """Lowers these tokens' scores in place: a positive one is divided by the penalty, and a negative one multiplied."""
    if penalty != 1:
        seen = [token for token in set(tokens) if token < len(scores)]
        factor = np.float32(penalty)
        scores[seen] = np.where(scores[seen] < 0, scores[seen] * factor, scores[seen] / factor)


def _ban(scores: np.ndarray, tokens: list[int]) -> None:
    """Sets these tokens' scores to -inf, in place. Ids beyond the vocabulary are ignored."""
    scores[[token for token in tokens if token < len(scores)]] = -np.inf

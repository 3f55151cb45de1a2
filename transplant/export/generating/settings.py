"""What a file keeps of a model's generation config, and what that does to the scores of the next token."""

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

    def applied(self, scores: np.ndarray, text: list[int], padding: int, new: int, is_last: bool) -> np.ndarray:
        """For one row, whose `text` has `padding` tokens before its prompt and `new` ones after it."""
        scores, penalty = scores.copy(), np.float32(self.repetition_penalty)
        if penalty != 1:
            seen = np.intersect1d(text[padding:], np.arange(len(scores)))
            scores[seen] = np.where(scores[seen] < 0, scores[seen] * penalty, scores[seen] / penalty)
        size = self.no_repeat_ngram_size
        phrases = [text[start : start + size] for start in range(len(text) - size + 1)] if size else []
        phrases += [words for words in self.bad_words_ids if words[1:] or words[0] not in self.eos_token_id]
        banned = [last for *lead, last in phrases if text[len(text) - len(lead) :] == lead]
        is_short = len(text) < self.min_length if self.min_new_tokens is None else new < self.min_new_tokens
        _ban(scores, banned + self.eos_token_id * is_short)
        first = [self.forced_bos_token_id] if len(text) == 1 and self.forced_bos_token_id is not None else []
        if forced := self.forced_eos_token_id * is_last or first:
            scores[:], scores[forced] = -np.inf, 0
        start = int(self.forced_bos_token_id is not None and len(text) - new == 1)
        _ban(scores, self.suppress_tokens + self.begin_suppress_tokens * (new == start))
        return scores


def _ban(scores: np.ndarray, tokens: list[int]) -> None:
    scores[[token for token in tokens if token < len(scores)]] = -np.inf

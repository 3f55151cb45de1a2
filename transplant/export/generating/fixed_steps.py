"""Runs the decoder of a file with a fixed cache, which `export/fixed_cache.py` describes.

Such a file takes one text at a time. So each row of a batch, and each beam, has a cache of its own.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import numpy as np

from transplant.errors import TransplantError
from transplant.export.fixed_cache import CROSS_CACHE, DECODE, CacheLayout, step_inputs
from transplant.export.generating.buffers import BufferedState
from transplant.export.generating.served import ServedFile, running

_TOKEN_INPUTS = ("image_embeddings", "image_mask")  # These have a position for each token, on axis 1.


class _CacheState(Protocol):
    """The cache and the recurrent state of one text."""

    def run(self, key: str, inputs: Mapping[str, np.ndarray]) -> np.ndarray | None:
        """Runs a signature on the state and on its other inputs. Updates the state, and returns the logits if any."""

    def copy_from(self, other: Any) -> None:
        """Takes the values of another state of the same class."""


class _ArrayState:
    """The `_CacheState` of a SavedModel, whose signatures return new arrays."""

    def __init__(self, file: ServedFile, zeros: Mapping[str, np.ndarray]) -> None:
        self._file = file
        self._arrays = zeros

    def run(self, key: str, inputs: Mapping[str, np.ndarray]) -> np.ndarray | None:
        outputs = self._file.run(key, {**inputs, **self._arrays})
        self._arrays = {name: outputs[f"{name}_next"] for name in self._arrays}
        return outputs.get("logits")

    def copy_from(self, other: Self) -> None:
        self._arrays = other._arrays


@dataclass
class _CachedText:
    """One row of the batch.

    Attributes:
        constants: The inputs that are the same in every call, such as an encoder's output.
        state: What the model remembers of the text.
        length: The number of tokens that have been read.
    """

    constants: dict[str, np.ndarray]
    state: _CacheState
    length: int = 0


class FixedSteps:
    """The `DecoderSteps` of a file with a fixed cache.

    Args:
        file: The open file.
        layout: Its cache.
        inputs: What the decoder needs beside the prompts: a mask, an encoder's output, or a picture's embeddings.
    """

    def __init__(self, file: ServedFile, layout: CacheLayout, inputs: Mapping[str, np.ndarray]) -> None:
        self._file = file
        self._layout = layout
        self._inputs = inputs
        self._declared = file.signatures[DECODE].inputs
        self._texts: list[_CachedText] = []
        self._spare_states: list[_CacheState] = []
        self._no_image = self._zeros([name for name in _TOKEN_INPUTS if name in self._declared])

    def start(self, prompts: np.ndarray, max_new_tokens: int) -> np.ndarray:
        self._spare_states += [text.state for text in self._texts]
        self._texts = []
        logits = []
        for row, prompt in enumerate(prompts):
            inputs = {name: array[row : row + 1] for name, array in self._inputs.items()}
            is_token = np.ones(len(prompt), bool) if "encoded" in inputs else inputs["attention_mask"][0].astype(bool)
            per_token = {name: inputs[name][:, is_token] for name in self._no_image}
            self._texts.append(_CachedText(self._constants(inputs), self._new_state()))
            logits.append(self._read(self._texts[-1], prompt[is_token].tolist(), per_token))
        self._logits = np.stack(logits)
        return self._logits

    def advance(self, tokens: Sequence[int], has_ended: Sequence[bool]) -> np.ndarray:
        rows = zip(self._texts, tokens, has_ended, strict=True)
        return np.stack(
            [self._logits[0] if ended else self._read(text, [token], self._no_image) for text, token, ended in rows]
        )

    def select(self, rows: Sequence[int]) -> None:
        """The first use of a row takes over its cache, and each further one gets a copy."""
        self._spare_states += [text.state for row, text in enumerate(self._texts) if row not in rows]
        self._texts = [
            self._copy(self._texts[row]) if row in rows[:position] else self._texts[row]
            for position, row in enumerate(rows)
        ]

    def _constants(self, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Returns what the signatures take of one row's inputs and of its cross-attention cache."""
        if CROSS_CACHE in self._file.signatures:
            inputs = inputs | self._file.run(CROSS_CACHE, inputs)
        return {
            name: np.ascontiguousarray(inputs[name], dtype)
            for name, (_, dtype) in self._declared.items()
            if name in inputs and name not in _TOKEN_INPUTS
        }

    def _zeros(self, names: Iterable[str]) -> dict[str, np.ndarray]:
        ports = {name: self._declared[name] for name in names}
        return {name: np.zeros([size or 1 for size in shape], dtype) for name, (shape, dtype) in ports.items()}

    def _new_state(self) -> _CacheState:
        """Returns a state for a new text. A used one needs no clearing, because the model ignores what is stale."""
        if self._spare_states:
            return self._spare_states.pop()
        zeros = self._zeros(self._layout.sequence_axes)
        if self._file.buffered is None:
            return _ArrayState(self._file, zeros)
        with running(DECODE):
            return BufferedState(self._file.buffered(), zeros)

    def _copy(self, text: _CachedText) -> _CachedText:
        copy = replace(text, state=self._new_state())
        copy.state.copy_from(text.state)
        return copy

    def _read(self, text: _CachedText, tokens: list[int], per_token: Mapping[str, np.ndarray]) -> np.ndarray:
        """Appends the tokens to a text, and returns the logits of the next one. Only `decode` gives logits."""
        start, end = text.length, text.length + len(tokens)
        self._check_fits(end, is_prompt=start == 0)
        last_call = DECODE, step_inputs(tokens[-1:], end - 1, 1)
        for key, inputs in [*self._layout.calls(tokens[:-1], start), last_call]:
            positions = np.maximum(inputs["input_pos"] - start, 0)  # What a padded position gets does not matter.
            logits = self._run(key, inputs | {name: array[:, positions] for name, array in per_token.items()}, text)
        text.length = end
        assert logits is not None
        return logits.reshape(-1)

    def _check_fits(self, length: int, is_prompt: bool) -> None:
        limit = self._layout.max_tokens
        if limit is None or length <= limit:
            return
        problem = f"The prompt has {length} tokens, more than" if is_prompt else "The text has outgrown"
        advice = "Shorten the prompt" if is_prompt else "Ask for fewer tokens with max_new_tokens, shorten the prompt"
        raise TransplantError(
            f"{problem} the file's context of {limit} tokens. {advice}, or convert the model with a larger --context."
        )

    def _run(self, key: str, inputs: dict[str, np.ndarray], text: _CachedText) -> np.ndarray | None:
        declared = self._file.signatures[key].inputs
        given = inputs | text.constants
        inputs = {name: given[name].astype(declared[name][1], copy=False) for name in given if name in declared}
        with running(key):
            return text.state.run(key, inputs)

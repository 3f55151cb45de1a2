"""The generation loop over a file's signatures.

`prefill` reads the whole prompt, and `decode` one more token. Both return `logits` and the attention cache. An
encoder-decoder also has `encode`, which runs once before them. An output called `x_next` is the next call's input `x`.
"""

import contextlib
import json
from collections.abc import Iterator, Mapping
from numbers import Integral
from pathlib import Path

import numpy as np

from transplant._support.quiet import quiet
from transplant.errors import TransplantError, did_you_mean
from transplant.export.generating.sampling import Sampling
from transplant.export.generating.served import open_served
from transplant.export.generating.settings import SETTINGS_ENTRY, GenerationSettings
from transplant.export.runner import error_cause, shapes_fit

GenerationState = dict[str, np.ndarray]  # the arrays that the signatures read and write, by name
_RESERVED_STEPS = 64  # The runtime's memory is grown for this many tokens at a time.


class Generator:
    """Generates tokens with one .tflite file or SavedModel.

    Attributes:
        signatures: The file's entry points.
        metadata: The file's metadata entries, which may hold a tokenizer.
        settings: The stored generation config.
        has_encoder: Whether the model is an encoder-decoder.
        inputs: The shape and dtype of each input of the signature that runs first.
    """

    def __init__(self, path: Path) -> None:
        self.signatures, self.metadata = open_served(path)
        if SETTINGS_ENTRY not in self.metadata:
            raise TransplantError(f"{path} was not converted for generation. Convert the model with --generate.")
        self.settings = GenerationSettings(**json.loads(self.metadata[SETTINGS_ENTRY]))
        self.has_encoder = "encode" in self.signatures
        self.inputs = self.signatures["encode" if self.has_encoder else "prefill"].inputs
        self._ids_name = "decoder_input_ids" if self.has_encoder else "input_ids"  # the input that takes the text

    def texts(
        self, inputs: Mapping[str, object], max_new_tokens: int, sampling: Sampling, seed: int | None
    ) -> Iterator[np.ndarray]:
        """Yields the token ids of the whole batch: first the prompts, and then the texts after each new token.

        A row that has ended is continued with padding. Generation stops early when all rows have ended.

        Args:
            inputs: The model's inputs by name, such as `input_ids` and `attention_mask`.
            max_new_tokens: The most tokens to add.
            sampling: How each token is picked.
            seed: The seed for sampling.
        """
        if not isinstance(max_new_tokens, Integral) or max_new_tokens < 1:
            raise TransplantError(f"max_new_tokens is a whole number from 1 up, not {max_new_tokens!r}.")
        state = self._initial_state(inputs)
        rng = np.random.default_rng(seed)
        if self.has_encoder:
            self._run("encode", state)
            state[self._ids_name] = self._decoder_prompt(state)
        texts = state[self._ids_name].astype("int64")
        yield texts

        settings = self.settings
        has_ended = np.zeros(len(texts), bool)
        input_ids = state["input_ids"].tolist() if "input_ids" in state else [[]] * len(texts)
        paddings = [0] * len(texts) if self.has_encoder else state["attention_mask"].astype(bool).argmax(1)
        pad_token = next(token for token in (settings.pad_token_id, *settings.eos_token_id, 0) if token is not None)
        for generated in range(max_new_tokens):
            remaining = max_new_tokens - generated
            if generated % _RESERVED_STEPS == 1 and remaining > 2:
                self._reserve_memory(state, min(_RESERVED_STEPS, remaining) - 1)
            logits = self._next_logits(state, texts, generated)
            picked = []
            for scores, text, padding, ids in zip(logits, texts.tolist(), paddings, input_ids, strict=True):
                adjusted = settings.adjust_scores(scores, text, padding, generated, remaining == 1, ids)
                picked.append(sampling.pick(adjusted, rng))
            state[self._ids_name] = np.where(has_ended, pad_token, picked)[:, None]
            texts = np.hstack([texts, state[self._ids_name]])
            yield texts
            has_ended |= np.isin(picked, settings.eos_token_id)
            if has_ended.all():
                return

    def _next_logits(self, state: GenerationState, texts: np.ndarray, generated: int) -> np.ndarray:
        """Returns each row's scores for its next token, and updates the cache in `state`.

        `prefill` runs for the first token, and again on the whole text when that outgrows `settings.short_context`.
        """
        if generated == 0:
            return self._logits("prefill", state)
        is_cache_stale = texts.shape[1] - 1 == self.settings.short_context
        if not is_cache_stale:
            return self._logits("decode", state)
        state[self._ids_name] = texts
        state["attention_mask"] = np.pad(state["attention_mask"], [(0, 0), (0, 1)], constant_values=1)
        return self._logits("prefill", state)

    def _initial_state(self, inputs: Mapping[str, object]) -> GenerationState:
        """Returns the caller's inputs as arrays, with a default attention mask. Raises TransplantError for bad ones."""
        state = {name: np.asarray(x) for name, x in inputs.items() if x is not None}
        accepted = {**self.inputs, self._ids_name: self.signatures["prefill"].inputs[self._ids_name]}
        for name in state:
            if name not in accepted:
                hint = did_you_mean(name, accepted)
                raise TransplantError(f"The model takes {', '.join(accepted)}, not '{name}'.{hint}")
        if "attention_mask" in accepted and "input_ids" in state:
            # As in transformers, the padding token is masked, unless it is also an end token.
            pad_token = self.settings.pad_token_id
            masked_token = -1 if pad_token in self.settings.eos_token_id else pad_token
            state.setdefault("attention_mask", state["input_ids"] != masked_token)
        missing = [f"'{name}'" for name in self.inputs if name not in state]
        if missing:
            raise TransplantError(f"The model needs {' and '.join(missing)}.")
        for name, array in state.items():
            shape, dtype = accepted[name]
            if (
                not array.size
                or not shapes_fit([array.shape], [shape])
                or not np.can_cast(array.dtype, dtype, "same_kind")
            ):
                raise TransplantError(
                    f"'{name}' is {array.dtype} {array.shape}, but the model takes {dtype} {shape}, not empty."
                )
        self._check_batch(state)
        return state

    def _check_batch(self, state: GenerationState) -> None:
        """Raises TransplantError if the inputs' shapes disagree, or a decoder-only batch is padded on the right."""
        mask = state.get("attention_mask")
        batch_sizes = {len(array) for array in state.values()}
        mask_differs = mask is not None and "input_ids" in state and state["input_ids"].shape != mask.shape
        if len(batch_sizes) > 1 or mask_differs:
            shapes = {name: array.shape for name, array in state.items()}
            raise TransplantError(f"The inputs' shapes do not agree: {shapes}.")
        if not self.has_encoder and mask is not None and not mask[:, -1].all():
            raise TransplantError("A row of 'attention_mask' ends in 0. Pad a decoder-only model's batch on the left.")

    def _decoder_prompt(self, state: GenerationState) -> np.ndarray:
        """Returns the tokens with which an encoder-decoder's text begins.

        If the caller gave a prompt, that is used, with the start token in front unless it holds one. Otherwise the
        stored prompt is used. Where that has several candidates, such as Whisper's languages, the model picks the best.
        """
        (start_token,), *later_positions = self.settings.prompt
        prompt = np.full((len(state["encoded"]), 1), start_token)
        if self._ids_name in state:
            given = state[self._ids_name]
            return given if (given == start_token).any() else np.hstack([prompt, given])
        for candidates in map(np.array, later_positions):
            if len(candidates) > 1:
                best = self._logits("prefill", state | {self._ids_name: prompt})[:, candidates].argmax(1)
            else:
                best = np.zeros(len(prompt), int)
            prompt = np.hstack([prompt, candidates[best, None]])
        return prompt

    def _reserve_memory(self, state: GenerationState, steps: int) -> None:
        """Runs `decode` once on a cache that is `steps` tokens longer, and discards the result.

        XNNPACK allocates its memory anew whenever its work grows, which takes longer than a token. After this call, the
        next tokens fit into what it has.
        """
        time_axes = {name: 2 for name in state if name.startswith(("key_", "value_"))}
        if not self.has_encoder:
            time_axes["attention_mask"] = 1
        longer = {}
        for name, time_axis in time_axes.items():
            amounts = [(0, 0)] * np.ndim(state[name])
            amounts[time_axis] = (steps, 0)
            longer[name] = np.pad(state[name], amounts)
        # The longer cache may exceed the model's positions, although the real text ends before that.
        with contextlib.suppress(TransplantError):
            self._run("decode", state | longer)

    def _logits(self, key: str, state: GenerationState) -> np.ndarray:
        """Runs a signature, and takes its logits out of `state`."""
        self._run(key, state)
        return np.asarray(state.pop("logits"))

    def _run(self, key: str, state: GenerationState) -> None:
        """Runs the signature `key` on the arrays in `state`, and writes its outputs there."""
        declared, run = self.signatures[key]
        inputs = {name: np.ascontiguousarray(state[name], dtype) for name, (_, dtype) in declared.items()}
        try:
            with quiet():
                outputs = run(**inputs)
        except Exception as problem:
            raise TransplantError(
                f"The model fails in '{key}': {error_cause(problem)}\nIs a token outside its vocabulary, or the "
                "text longer than it has positions for?"
            ) from problem
        state.update((name.removesuffix("_next"), output) for name, output in outputs.items())

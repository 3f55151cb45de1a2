"""The loop over a file's `prefill` and `decode`."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from numbers import Integral
from pathlib import Path

import numpy as np

from transplant._support.quiet import quiet
from transplant.errors import TransplantError, did_you_mean
from transplant.export.generating.sampling import Sampling
from transplant.export.generating.served import served
from transplant.export.generating.settings import SETTINGS, Settings
from transplant.export.runner import cause, fits

Memory = dict[str, np.ndarray]
_RESERVED_STEPS = 64


class Generator:
    def __init__(self, path: Path) -> None:
        self.steps, self.metadata = served(path)
        if SETTINGS not in self.metadata:
            raise TransplantError(f"{path} was not converted for generation. Convert the model with --generate.")
        self.settings = Settings(**json.loads(self.metadata[SETTINGS]))
        self.has_encoder = "encode" in self.steps
        self.inputs = self.steps["encode" if self.has_encoder else "prefill"].inputs
        self._ids = "decoder_input_ids" if self.has_encoder else "input_ids"

    def texts(
        self, given: Mapping[str, object], count: int, sampling: Sampling, seed: int | None
    ) -> Iterator[np.ndarray]:
        """The prompts, and then the texts after each new token. A row that has ended is padded."""
        if not isinstance(count, Integral) or count < 1:
            raise TransplantError(f"max_new_tokens is a whole number from 1 up, not {count!r}.")
        memory, settings, generator = self._checked(given), self.settings, np.random.default_rng(seed)
        if self.has_encoder:
            self._run("encode", memory)
            memory[self._ids] = self._decoder_prompt(memory)
        yield (texts := memory[self._ids].astype("int64"))
        ended = np.zeros(len(texts), bool)
        own_ids = memory["input_ids"].tolist() if "input_ids" in memory else [[]] * len(texts)
        padding = [0] * len(texts) if self.has_encoder else memory["attention_mask"].astype(bool).argmax(1)
        pad = next(token for token in (settings.pad_token_id, *settings.eos_token_id, 0) if token is not None)
        for new in range(count):
            if new % _RESERVED_STEPS == 1 and count - new > 2:
                self._reserve(memory, min(_RESERVED_STEPS, count - new) - 1)
            is_stale = new > 0 and texts.shape[1] - 1 == settings.short_context
            if is_stale:
                mask = np.pad(memory["attention_mask"], [(0, 0), (0, 1)], constant_values=1)
                memory |= {self._ids: texts, "attention_mask": mask}
            rows = zip(
                self._scores("decode" if new and not is_stale else "prefill", memory),
                texts.tolist(),
                padding,
                strict=True,
            )
            scores = [
                settings.applied(*row, new, new == count - 1, ids) for row, ids in zip(rows, own_ids, strict=True)
            ]
            picked = [sampling.pick(row, generator) for row in scores]
            memory[self._ids] = np.where(ended, pad, picked)[:, None]
            yield (texts := np.hstack([texts, memory[self._ids]]))
            if (ended := ended | np.isin(picked, settings.eos_token_id)).all():
                return

    def _checked(self, given: Mapping[str, object]) -> Memory:
        memory = {name: np.asarray(x) for name, x in given.items() if x is not None}
        known = {**self.inputs, self._ids: self.steps["prefill"].inputs[self._ids]}
        for name in (name for name in memory if name not in known):
            raise TransplantError(f"The model takes {', '.join(known)}, not '{name}'.{did_you_mean(name, known)}")
        if "attention_mask" in known and "input_ids" in memory:  # as transformers does
            pad = self.settings.pad_token_id
            memory.setdefault(
                "attention_mask", memory["input_ids"] != (-1 if pad in self.settings.eos_token_id else pad)
            )
        if missing := [f"'{name}'" for name in self.inputs if name not in memory]:
            raise TransplantError(f"The model needs {' and '.join(missing)}.")
        for name, array in memory.items():
            shape, dtype = known[name]
            if not array.size or not fits([array.shape], [shape]) or not np.can_cast(array.dtype, dtype, "same_kind"):
                raise TransplantError(
                    f"'{name}' is {array.dtype} {array.shape}, but the model takes {dtype} {shape}, not empty."
                )
        if len({len(array) for array in memory.values()}) > 1 or (
            "attention_mask" in memory and memory.get("input_ids", mask := memory["attention_mask"]).shape != mask.shape
        ):
            raise TransplantError(
                f"The inputs' shapes do not agree: { {name: x.shape for name, x in memory.items()} }."
            )
        if not self.has_encoder and "attention_mask" in memory and not memory["attention_mask"][:, -1].all():
            raise TransplantError("A row of 'attention_mask' ends in 0. Pad a decoder-only model's batch on the left.")
        return memory

    def _decoder_prompt(self, memory: Memory) -> np.ndarray:
        (start,), *others = self.settings.prompt
        prompt = np.full((len(memory["encoded"]), 1), start)
        if (own := memory.get(self._ids)) is not None:
            return own if (own == start).any() else np.hstack([prompt, own])
        for candidates in map(np.array, others):
            scores = self._scores("prefill", memory | {self._ids: prompt}) if candidates[1:].size else None
            best = np.zeros(len(prompt), int) if scores is None else scores[:, candidates].argmax(1)
            prompt = np.hstack([prompt, candidates[best, None]])
        return prompt

    def _reserve(self, memory: Memory, steps: int) -> None:
        """One step over a longer cache. XNNPACK allocates anew whenever its work grows, which outlasts a token."""
        axes = {name: 2 for name in memory if name.startswith(("key_", "value_"))}
        axes |= {} if self.has_encoder else {"attention_mask": 1}
        longer = {
            name: np.pad(memory[name], [(steps * (own == axis), 0) for own in range(np.ndim(memory[name]))])
            for name, axis in axes.items()
        }
        with contextlib.suppress(TransplantError):  # the text may end before it runs out of positions
            self._run("decode", memory | longer)

    def _scores(self, key: str, memory: Memory) -> np.ndarray:
        self._run(key, memory)
        return np.asarray(memory.pop("logits"))

    def _run(self, key: str, memory: Memory) -> None:
        inputs, run = self.steps[key]
        given = {name: np.ascontiguousarray(memory[name], dtype) for name, (_, dtype) in inputs.items()}
        try:
            with quiet():
                memory |= {name.removesuffix("_next"): result for name, result in run(**given).items()}
        except Exception as problem:
            raise TransplantError(
                f"The model fails in '{key}': {cause(problem)}\nIs a token outside its vocabulary, or the text longer "
                "than it has positions for?"
            ) from problem

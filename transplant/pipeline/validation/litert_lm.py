"""Generates text from a .litertlm file in LiteRT-LM, and fails the save unless that is transformers' text.

The model inside has passed the usual validation by then. This check is for all that the runtime adds: its tokenizer,
its chat template engine, its chunks of the prompt, and the buffers in which it carries the state.
"""

import contextlib
import importlib.util
import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from transplant._support.notes import Note, NoteKind
from transplant.errors import ParityError, TransplantError, UnsupportedError
from transplant.export.fixed_cache import CacheLayout
from transplant.export.generating.settings import GenerationSettings
from transplant.export.generating.tokenization import INCOMPLETE_CHARACTER, TextCodec
from transplant.export.isolation import isolated
from transplant.export.litert_lm import container, tokenizer
from transplant.export.litert_lm.chat_template import QUESTION
from transplant.export.options import GpuPrecision, Options, Target
from transplant.parity.findings import ValidationResult

if TYPE_CHECKING:
    from transplant.export.litert_lm.runtime import Conversation, RuntimeReply, RuntimeRequest

# Takes a prompt and a number of tokens, and returns the logits of each token that transformers generates greedily.
GreedyLogits = Callable[[list[int], int], np.ndarray]

_log = logging.getLogger("transplant")
_STEPS = 16
_STORY = (
    "The ferry left at dawn, and by noon we could see the first of the three islands. A fisherman told us that the "
    "old lighthouse had been dark for years, so we walked up the hill to find out why. "
)
_CONVERSATIONS: "list[Conversation]" = [
    [{"role": "user", "content": QUESTION}],
    [{"role": "system", "content": "Answer briefly."}, {"role": "user", "content": QUESTION}],
    [
        {"role": "user", "content": QUESTION},
        {"role": "assistant", "content": "It is Paris."},
        {"role": "user", "content": "And of Peru?"},
    ],
]
_NEAR_TIE = 1e-3  # In an exact file, rounding can swap two logits that differ by this share of the largest.
_LOSSY_MARGIN = math.log(100)  # A lossy file may pick a token that transformers finds this much less likely.


class ChatTemplateDiffers(UnsupportedError):
    """LiteRT-LM's template engine fails on the file's chat template, or gives another prompt than transformers."""


class LiteRtLmValidator:
    """Validates one .litertlm file in its runtime.

    Args:
        options: Those with which the file was written.
        greedy_logits: Runs transformers.
        result: The result of the file's `decode`. The findings are added to it.
        name: What messages call the file.
    """

    def __init__(self, options: Options, greedy_logits: GreedyLogits, result: ValidationResult, name: str) -> None:
        self._options = options
        self._greedy_logits = greedy_logits
        self._result = result
        self._name = name
        layout = CacheLayout.from_metadata(options.metadata)
        assert layout is not None
        self._layout = layout
        self._codec = TextCodec(options.metadata)
        self._stop_tokens = GenerationSettings.from_metadata(options.metadata).eos_token_id
        self._start = container.start_tokens(self._codec)
        self._tokenizer = tokenizer.for_litert_lm(options.metadata)

    def validate(self, path: Path) -> None:
        """Runs the file on the CPU, and on the GPU if it was written for one and this machine has a driver.

        Raises:
            UnsupportedError: The runtime rejects the file, or reads a text in another way than transformers.
            ParityError: It generates another text.
        """
        if not importlib.util.find_spec("litert_lm"):
            text = "LiteRT-LM: not run. For its check: pip install litert-lm-api"
            self._result.notes.append(Note(NoteKind.WEAK_CHECK, text))
            self._result.missed_target = "was not run in LiteRT-LM, which is not installed"
            return
        from transplant.export.litert_lm import runtime

        precisions: list[GpuPrecision | None] = [None]
        if self._options.target == Target.GPU and not self._result.missed_target:
            precisions.append(self._options.gpu_precision or GpuPrecision.FLOAT16)
        request = self._make_request()
        for precision in precisions:
            where = f"on the GPU in {precision}" if precision else "on the CPU"
            _log.info("Generating with it in LiteRT-LM, %s", where)
            try:
                reply = isolated(runtime.run, path.absolute(), request, precision)
            except RuntimeError as problem:
                raise UnsupportedError(
                    f"LiteRT-LM cannot run {self._name} {where}: {problem}\nUse .tflite."
                ) from problem
            self._check_prompts(request, reply)
            is_lossy = bool(self._options.quantize) or precision == GpuPrecision.FLOAT16
            prompt = self._start + reply.prompt_tokens
            findings = [f"a continuation {self._compare(prompt, request.prompt_steps, reply.continuation, is_lossy)}"]
            if request.answer_steps:
                finding = self._compare(
                    self._tokens_of(_CONVERSATIONS[0]), request.answer_steps, reply.answer, is_lossy
                )
                findings.append(f"an answer {finding}")
            self._result.notes.append(Note(NoteKind.DEVICE, f"LiteRT-LM {where}: {'; '.join(findings)}"))
        if request.conversations and not request.answer_steps:
            text = "LiteRT-LM answered no question, because a short one already fills the cache. Raise --context."
            self._result.notes.append(Note(NoteKind.WEAK_CHECK, text))

    def _make_request(self) -> "RuntimeRequest":
        from transplant.export.litert_lm.runtime import RuntimeRequest

        prompt = self._make_prompt()
        prompt_steps = self._steps_after(len(self._start + self._codec.encode(prompt, adds_special_tokens=False)))
        if self._codec.format.chat_template is None:
            return RuntimeRequest(prompt, prompt_steps, [], 0)
        conversations = []
        for conversation in _CONVERSATIONS:
            with contextlib.suppress(TransplantError):  # Some templates take no system message.
                self._codec.format.render(conversation)
                conversations.append(conversation)
        return RuntimeRequest(
            prompt, prompt_steps, conversations, self._steps_after(len(self._tokens_of(_CONVERSATIONS[0])))
        )

    def _make_prompt(self) -> str:
        """Returns a text that is a little longer than a chunk: a story, or any tokens if it has unknown words."""
        length = self._layout.chunk + min(self._layout.context // 8, 9)
        tokens = self._codec.encode(_STORY * 4, adds_special_tokens=False)
        if self._codec.decode(tokens).split() != (_STORY * 4).split():
            size = self._tokenizer.get_vocab_size()
            tokens = np.random.default_rng(0).integers(size // 4, size - size // 4, length).tolist()
        return self._codec.decode(tokens[:length])

    def _tokens_of(self, conversation: "Conversation") -> list[int]:
        return self._codec.encode_chat(self._codec.format.render(conversation))

    def _steps_after(self, prompt_length: int) -> int:
        """Returns how many tokens to generate after a prompt. It is 0 if the prompt's chunks do not fit the cache."""
        context, chunk = self._layout.context, self._layout.chunk
        fits = math.ceil(prompt_length / chunk) * chunk <= context
        return max(min(_STEPS, context - prompt_length - 1), 0) if fits else 0

    def _check_prompts(self, request: "RuntimeRequest", reply: "RuntimeReply") -> None:
        """Refuses a file whose tokenizer or chat template gives the runtime other tokens than transformers has."""
        start = tokenizer.spelled(self._tokenizer, self._start)
        for conversation, rendered in zip(request.conversations, reply.rendered, strict=True):
            wanted = self._codec.format.render(conversation).removeprefix(start)
            if rendered != wanted:
                raise ChatTemplateDiffers(
                    f"In LiteRT-LM the model's chat template gives {rendered!r}, and in transformers {wanted!r}. So "
                    f"{self._name} is not kept. Simplify the template in a copy of the model's folder, or use .tflite."
                )
        found = [reply.prompt_tokens, *(self._start + tokens for tokens in reply.rendered_tokens)]
        prompt = self._codec.encode(request.prompt, adds_special_tokens=False)
        if found != [prompt, *map(self._tokens_of, request.conversations)]:
            raise UnsupportedError(
                f"LiteRT-LM splits a text into other tokens than transformers. So {self._name} is not kept: "
                "use .tflite."
            )

    def _compare(self, prompt: list[int], steps: int, text: str, is_lossy: bool) -> str:
        """Compares the runtime's text with transformers', and returns the end of a sentence about it.

        Two greedy texts have nothing in common after their first difference. So that difference is judged: the runtime
        must have picked a token that was nearly as likely.
        """
        all_logits = self._greedy_logits(prompt, steps)
        tokens = all_logits.argmax(1).tolist()
        end = next((index for index, token in enumerate(tokens) if token in self._stop_tokens), len(tokens))
        text = _normalized(text)
        if text == self._decode(tokens[:end]):
            return f"has transformers' {end} tokens"
        # Tokens cannot be told from the text alone, as one may be the start of another. So each position is tried.
        for position in reversed(range(min(end + 1, steps))):
            before, logits = tokens[:position], all_logits[position]
            if not text.startswith(self._decode(before)):
                continue
            margin = self._lossy_margin() if is_lossy else _NEAR_TIE * np.abs(logits).max()
            for token in np.flatnonzero(logits >= logits.max() - margin).tolist():
                if token != tokens[position] and self._continues_with(text, before, token):
                    return f"has transformers' first {position} tokens, and then another likely one"
        raise ParityError(
            f"LiteRT-LM generates {text!r} from {self._name}, and transformers {self._decode(tokens[:end])!r}. "
            "The model in the file has passed its check. So it is not kept. Use .tflite, and please report it."
        )

    def _lossy_margin(self) -> float:
        """Returns how far below the best logit a lossy file's choice may lie. `max_error` replaces this limit."""
        return _LOSSY_MARGIN if self._options.max_error is None else math.inf

    def _continues_with(self, text: str, before: list[int], token: int) -> bool:
        if token in self._stop_tokens:
            return text == self._decode(before)
        return text.startswith(self._decode([*before, token]))

    def _decode(self, tokens: list[int]) -> str:
        return _normalized(self._tokenizer.decode(tokens, skip_special_tokens=False))


def _normalized(text: str) -> str:
    """Drops what the runtime treats differently at the ends of a text: spaces, and parts of a character."""
    return text.replace(INCOMPLETE_CHARACTER, "").strip()

"""Collects what a generation file stores beside its graphs: the generation settings and the tokenizer."""

import dataclasses
import json
from unittest import mock

import torch
import transformers

from transplant._support.trees import as_list
from transplant.errors import CheckpointError, UnsupportedError, first_line
from transplant.export.generating.settings import SETTINGS_ENTRY, TOKENIZER_ENTRY, GenerationSettings
from transplant.export.generating.tokenization import TEXT_ENTRY, TextFormat
from transplant.pipeline.sources.hub.loading import Pretrained, quietly

# These settings change which tokens transformers picks, but transplant's `generate` does not follow them.
_NOT_FOLLOWED = ("do_sample", "num_beams", "guidance_scale", "watermarking_config", "stop_strings", "return_timestamps")


def settings_of(source: Pretrained) -> GenerationSettings:
    """Return the part of the model's generation config that transplant's `generate` follows."""
    config = source.model.generation_config
    given = {field.name: getattr(config, field.name, None) for field in dataclasses.fields(GenerationSettings)}
    given |= {name: as_list(given[name]) for name in ("eos_token_id", "forced_eos_token_id") if given[name] is not None}
    given["prompt"] = _decoder_prompt(source) if source.config.is_encoder_decoder else None
    given["short_context"] = _short_context(source)
    return GenerationSettings(**{name: value for name, value in given.items() if value is not None})


def _decoder_prompt(source: Pretrained) -> list[list[int]]:
    """Return the tokens that an encoder-decoder's text begins with, as a list of candidates for each position."""
    start = start_token(source)
    return _whisper_prompt(source.model) if hasattr(source.model, "detect_language") else [[start]]


def start_token(source: Pretrained) -> int:
    """Return the token with which an encoder-decoder's text starts."""
    config = source.model.generation_config
    start = config.bos_token_id if config.decoderstart_token_id is None else config.decoderstart_token_id
    if start is None:
        raise UnsupportedError("The model's generation config names no token for its decoder to start with.")
    return int(start)


class _PromptIsKnown(Exception):
    """Stops `generate` before its first token. The argument is the prompt."""


def _whisper_prompt(model: torch.nn.Module) -> list[list[int]]:
    """Return Whisper's prompt, by running its own `generate` on silence and stopping before the first token.

    The language, the task and `forced_decoder_ids` override each other in ways that are not repeated here. If
    Whisper detects the language, every language's token is a candidate for that position.
    """

    def stop(prompt: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        raise _PromptIsKnown(prompt[0].tolist())

    silence = torch.zeros(1, model.config.num_mel_bins, 2 * model.config.max_source_positions, dtype=model.dtype)
    options = {"max_new_tokens": 1, "num_beams": 1, "return_timestamps": False}
    with quietly(transformers), mock.patch.object(model, "detect_language", wraps=model.detect_language) as detection:
        try:
            model.generate(silence, logits_processor=transformers.LogitsProcessorList([stop]), **options)
        except _PromptIsKnown as known:
            prompt = [[token] for token in known.args[0]]
        except (ValueError, KeyError, TypeError, AttributeError) as problem:
            raise CheckpointError(f"transformers rejects this generation config: {first_line(problem)}") from problem
    if detection.called:
        prompt[1] = sorted(model.generation_config.lang_to_id.values())
    return prompt


def _short_context(source: Pretrained) -> int | None:
    """Return the length past which a model such as Phi-3 changes its rotary frequencies and drops its cache."""
    prepare = type(source.model).prepare_inputs_for_generation
    if source.config.is_encoder_decoder or prepare is transformers.GenerationMixin.prepare_inputs_for_generation:
        return None
    return getattr(source.config, "original_max_position_embeddings", None)


def metadata(source: Pretrained) -> dict[str, bytes]:
    """Return the settings and the tokenizer that the converted file stores, by their names in its metadata.

    It also adds a note to `source` for each setting of the generation config that `generate` does not follow.
    """
    config = source.model.generation_config
    for name in _NOT_FOLLOWED:
        value = getattr(config, name, None)
        if value and (value is True or value != 1):  # One beam and a scale of 1 change nothing.
            source.notes.append(f"The generation config has {name}={value}, which `generate` does not follow.")
    settings = json.dumps(dataclasses.asdict(settings_of(source)))
    return {SETTINGS_ENTRY: settings.encode(), **text_metadata(source)}


def text_metadata(source: Pretrained) -> dict[str, bytes]:
    """Return tokenizer.json and the `TextFormat` by their names in the metadata, if the model has a tokenizer."""
    backend = getattr(source.tokenizer, "backend_tokenizer", None)
    if not backend:
        return {}
    described = json.dumps(dataclasses.asdict(text_format(source)))
    return {TOKENIZER_ENTRY: backend.to_str().encode(), TEXT_ENTRY: described.encode()}


def text_format(source: Pretrained) -> TextFormat:
    """Return the chat template of a model that has a tokenizer.json, and what else transformers does to its texts."""
    tokenizer = source.tokenizer
    template = tokenizer.chat_template
    if isinstance(template, dict):  # The others are for tools or documents.
        template = template.get("default")
    # Whether transformers cleans up spaces depends on its version and on the kind of tokenizer, so it is measured.
    ids = tokenizer.backend_tokenizer.encode("Well , it is n't far . Is it ?", add_special_tokens=False).ids
    return TextFormat(
        chat_template=template,
        special_tokens={name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)},
        escapes_special_tokens=bool(getattr(tokenizer, "sanitize_control_tokens", False)),
        cleans_up_spaces=tokenizer.decode(ids, skip_special_tokens=True) != tokenizer.backend_tokenizer.decode(ids),
    )

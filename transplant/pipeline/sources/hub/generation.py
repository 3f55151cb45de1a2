"""The methods and the settings of a file that generates."""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock

import torch
import transformers

from transplant._support.trees import as_list
from transplant.capture.module.prepared import PreparedModule
from transplant.errors import CheckpointError, UnsupportedError, first_line
from transplant.export.generating.settings import SETTINGS, TOKENIZER, Settings
from transplant.parity import measure
from transplant.parity.plan import ValidationInputs
from transplant.pipeline.sources import module
from transplant.pipeline.sources.hub import example, modalities
from transplant.pipeline.sources.hub.inputs import Given, Inputs, decoder_text, text
from transplant.pipeline.sources.hub.loading import Pretrained, quietly
from transplant.pipeline.sources.hub.steps import DecoderOnly, EncoderDecoder
from transplant.reference.torch_forms import to_numpy
from transplant.spec.model import Cut, next_of

_COMPARED_STEPS = 3
# They change which tokens transformers picks.
_NOT_FOLLOWED = "do_sample num_beams guidance_scale watermarking_config stop_strings return_timestamps"


def methods(source: Pretrained, evidence: ValidationInputs) -> dict[str, Iterator[example.Attempt]]:
    if not source.config or not source.model.can_generate():
        raise UnsupportedError(f"--generate is for language models, and a {type(source.model).__name__} is none.")
    example.prepare(source)
    prepared = PreparedModule((EncoderDecoder if source.config.is_encoder_decoder else DecoderOnly)(source.model))
    with prepared.applied(), prepared.rolled_back(), torch.no_grad():
        examples = _examples(source, prepared.model)
    dtype = source.model.dtype
    return {
        name: example.accounted(
            source,
            module.attempts(
                prepared,
                (),
                {key: x.to(dtype) if x.is_floating_point() else x for key, (x, _) in inputs.items()},
                example.shapes_of(inputs),
                {},
                evidence,
                Cut(),
                name,
            ),
            "model.",
        )
        for name, inputs in examples.items()
    }


def _examples(source: Pretrained, steps: Any) -> dict[str, Inputs]:
    """Each step's inputs, once the steps have given the logits that transformers' own `generate` does."""
    examples, ids = dict[str, Inputs](), "decoder_input_ids" if source.config.is_encoder_decoder else "input_ids"
    if source.config.is_encoder_decoder:
        examples["encode"] = prompt = example.found_example(source, steps.encode, without=ids)
        modalities.check_nothing_is_dropped(source, prompt, "its files do not tell such inputs.")
        is_free = any(given.axes for given in prompt.values())
        axes = next(iter(prompt.values())).axes if "input_ids" in prompt else {1: "encoded_length"} if is_free else {}
        first = next(decoder_text(source))
        first[ids].tensor[:, 0] = _start_token(source)
        prompt, first = (
            prompt | first,
            first | {"encoded": Given(steps.encode(**example.tensors_of(prompt))["encoded"], axes)},
        )
        first |= {"attention_mask": prompt["attention_mask"]} if "attention_mask" in prompt else {}
    else:
        modalities.check_nothing_is_dropped(source, [ids], "with --generate, a decoder-only model gets only tokens.")
        padded = next(text(source))
        lengths = padded["attention_mask"].tensor.sum(1).tolist()
        first = prompt = {  # padded on the left
            name: Given(torch.stack(list(map(torch.roll, padded[name].tensor, [-n for n in lengths]))), {1: "sequence"})
            for name in (ids, "attention_mask")
        }
    try:
        later = _followed(source.model, steps, ids, example.tensors_of(prompt), example.tensors_of(first))
    except Exception as problem:
        raise UnsupportedError(
            f"A {type(source.model).__name__} cannot generate from a cache of keys and values alone: "
            f"{first_line(problem)}\nConvert it without --generate, and run it on the whole text for each token."
        ) from problem

    def axes_of(name: str) -> Mapping[int, str]:
        if name.startswith("cross_"):
            return {2: free[1]} if (free := first["encoded"].axes) else {}
        if name in first:
            return {} if name == ids else first[name].axes if examples else {1: "past"}
        return {2: "past"}

    return examples | {"prefill": first, "decode": {name: Given(x, axes_of(name)) for name, x in later.items()}}


def _followed(
    model: Any, steps: Any, ids: str, prompt: dict[str, torch.Tensor], first: dict[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """The inputs of `decode`, after a few steps."""
    plain = transformers.GenerationConfig(
        max_new_tokens=_COMPARED_STEPS,
        min_new_tokens=_COMPARED_STEPS,
        do_sample=False,
        num_beams=1,
        output_logits=True,
        return_dict_in_generate=True,
    )
    own = transformers.GenerationMixin.generate(model, **prompt, generation_config=plain)
    memory, step = dict(first), steps.prefill
    for wanted, tokens in zip(own.logits, own.sequences[:, -_COMPARED_STEPS:].T, strict=True):
        results = step(**memory)
        if not measure.agree([to_numpy(wanted)], [to_numpy(results.pop("logits"))]):
            raise ValueError("transformers' own `generate` gives other logits.")
        memory |= {name.removesuffix(next_of("")): x for name, x in results.items()} | {ids: tokens[:, None].clone()}
        step = steps.decode
    return memory


def settings_of(source: Pretrained) -> Settings:
    config = source.model.generation_config
    given = {field.name: getattr(config, field.name, None) for field in dataclasses.fields(Settings)}
    given |= {name: as_list(given[name]) for name in ("eos_token_id", "forced_eos_token_id") if given[name] is not None}
    given["prompt"] = _prompt(source) if source.config.is_encoder_decoder else None
    given["short_context"] = _short_context(source)
    return Settings(**{name: value for name, value in given.items() if value is not None})


def _prompt(source: Pretrained) -> list[list[int]]:
    """The candidates for each of the tokens that an encoder-decoder's text begins with."""
    start = _start_token(source)
    return _whisper_prompt(source.model) if hasattr(source.model, "detect_language") else [[start]]


def _start_token(source: Pretrained) -> int:
    config = source.model.generation_config
    start = config.bos_token_id if config.decoder_start_token_id is None else config.decoder_start_token_id
    if start is None:
        raise UnsupportedError("The model's generation config names no token for its decoder to start with.")
    return int(start)


class _PromptIsKnown(Exception):
    """Stops `generate` before its first token. The argument is the prompt."""


def _whisper_prompt(model: Any) -> list[list[int]]:
    """Asks Whisper's own `generate`, where the language, the task and `forced_decoder_ids` override each other."""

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
    """The length beyond which the model changes its rotary frequencies and discards its cache, as Phi-3 does."""
    prepare = type(source.model).prepare_inputs_for_generation
    if source.config.is_encoder_decoder or prepare is transformers.GenerationMixin.prepare_inputs_for_generation:
        return None
    return getattr(source.config, "original_max_position_embeddings", None)


def metadata(source: Pretrained) -> dict[str, bytes]:
    """Also notes what of the generation config `generate` does not follow."""
    config = source.model.generation_config
    for name in _NOT_FOLLOWED.split():
        if (value := getattr(config, name, None)) and (value is True or value != 1):
            source.notes.append(f"The generation config has {name}={value}, which `generate` does not follow.")
    stored = {SETTINGS: json.dumps(dataclasses.asdict(settings_of(source)))}
    if backend := getattr(source.tokenizer, "backend_tokenizer", None):
        stored[TOKENIZER] = backend.to_str()
    return {name: content.encode() for name, content in stored.items()}

"""Prepares a language model for `--generate`: the attempts for each step, and the settings that the file stores.

The steps are the methods in `generation_steps`. Before they are converted, they are compared with transformers'
own `generate`, which shows whether a cache of keys and values is all the state that the model has.
"""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from unittest import mock

import torch
import transformers

from transplant._support.trees import as_list
from transplant.capture.module.prepared import PreparedModule
from transplant.errors import CheckpointError, UnsupportedError, first_line
from transplant.export.generating.settings import SETTINGS_ENTRY, TOKENIZER_ENTRY, GenerationSettings
from transplant.parity.metrics import measure
from transplant.parity.plan import ValidationInputs
from transplant.pipeline.sources import module
from transplant.pipeline.sources.hub import example, modalities
from transplant.pipeline.sources.hub.generation_steps import DecoderOnly, EncoderDecoder
from transplant.pipeline.sources.hub.inputs import ExampleInput, ExampleInputs, decoder_text, text
from transplant.pipeline.sources.hub.loading import Pretrained, quietly
from transplant.reference.torch_forms import to_numpy
from transplant.spec.model import Cut, next_of

_COMPARED_STEPS = 3
# These settings change which tokens transformers picks, but transplant's `generate` does not follow them.
_NOT_FOLLOWED = ("do_sample", "num_beams", "guidance_scale", "watermarking_config", "stop_strings", "return_timestamps")


def methods(source: Pretrained, validation_inputs: ValidationInputs) -> dict[str, Iterator[example.LazyPlan]]:
    """Return the attempts to convert each step: `encode` if the model has an encoder, `prefill` and `decode`."""
    if not source.config or not source.model.can_generate():
        raise UnsupportedError(f"--generate is for language models, and a {type(source.model).__name__} is none.")
    example.prepare(source)
    steps_class = EncoderDecoder if source.config.is_encoder_decoder else DecoderOnly
    prepared = PreparedModule(steps_class(source.model))
    with prepared.applied(), prepared.rolled_back(), torch.no_grad():
        examples = _step_examples(source, prepared.model)
    dtype = source.model.dtype
    attempts_by_step = {}
    for name, inputs in examples.items():
        keywords = {key: x.to(dtype) if x.is_floating_point() else x for key, (x, _) in inputs.items()}
        shapes = example.shapes_of(inputs)
        attempts = module.plan_attempts(prepared, (), keywords, shapes, {}, validation_inputs, Cut(), name)
        attempts_by_step[name] = example.with_weight_checks(source, attempts, prefix="model.")
    return attempts_by_step


def _step_examples(source: Pretrained, steps: torch.nn.Module) -> dict[str, ExampleInputs]:
    """Return example inputs for each step, after comparing the steps with transformers' `generate`."""
    examples: dict[str, ExampleInputs] = {}
    if source.config.is_encoder_decoder:
        ids_name = "decoder_input_ids"
        examples["encode"] = example.find_example(source, steps.encode, without=ids_name)
        modalities.check_nothing_is_dropped(source, examples["encode"], "its files do not tell such inputs.")
        prefill = _decoder_prefill_example(source, steps, examples["encode"])
        prompt = examples["encode"] | {ids_name: prefill[ids_name]}
    else:
        ids_name = "input_ids"
        why = "with --generate, a decoder-only model gets only tokens."
        modalities.check_nothing_is_dropped(source, [ids_name], why)
        prompt = prefill = _left_padded_text(source)
    try:
        decode = _compare_with_generate(
            source.model, steps, ids_name, example.tensors_of(prompt), example.tensors_of(prefill)
        )
    except Exception as problem:
        raise UnsupportedError(
            f"A {type(source.model).__name__} cannot generate from a cache of keys and values alone: "
            f"{first_line(problem)}\nConvert it without --generate, and run it on the whole text for each token."
        ) from problem

    def dynamic_axes(name: str) -> Mapping[int, str]:
        """Return the dynamic axes of an input of `decode`. A cache is (batch, heads, positions, width)."""
        if name.startswith("cross_"):
            encoded_axes = prefill["encoded"].axes
            return {2: encoded_axes[1]} if encoded_axes else {}
        if name not in prefill:
            return {2: "past"}
        if name == ids_name:
            return {}  # `decode` takes one token.
        # The encoder's output and mask stay as they are. A decoder-only model's mask grows with the cache.
        return prefill[name].axes if source.config.is_encoder_decoder else {1: "past"}

    examples["prefill"] = prefill
    examples["decode"] = {name: ExampleInput(x, dynamic_axes(name)) for name, x in decode.items()}
    return examples


def _decoder_prefill_example(source: Pretrained, steps: torch.nn.Module, encode: ExampleInputs) -> ExampleInputs:
    """Return the inputs of an encoder-decoder's `prefill`, given those of its `encode`."""
    if "input_ids" in encode:
        encoded_axes = next(iter(encode.values())).axes
    elif any(given.axes for given in encode.values()):
        encoded_axes = {1: "encoded_length"}  # An audio encoder's output is shorter than its input.
    else:
        encoded_axes = {}
    prefill = next(decoder_text(source))
    prefill["decoder_input_ids"].tensor[:, 0] = _start_token(source)
    prefill["encoded"] = ExampleInput(steps.encode(**example.tensors_of(encode))["encoded"], encoded_axes)
    if "attention_mask" in encode:
        prefill["attention_mask"] = encode["attention_mask"]
    return prefill


def _left_padded_text(source: Pretrained) -> ExampleInputs:
    """Return a batch of texts with the padding on the left, so that every row ends in a real token."""
    right_padded = next(text(source))
    lengths = right_padded["attention_mask"].tensor.sum(1).tolist()
    inputs = {}
    for name in ("input_ids", "attention_mask"):
        rows = [torch.roll(row, -length) for row, length in zip(right_padded[name].tensor, lengths, strict=True)]
        inputs[name] = ExampleInput(torch.stack(rows), {1: "sequence"})
    return inputs


def _compare_with_generate(
    model: torch.nn.Module,
    steps: torch.nn.Module,
    ids_name: str,
    prompt: dict[str, torch.Tensor],
    prefill: dict[str, torch.Tensor],
) -> dict[str, torch.Tensor]:
    """Generate a few tokens with transformers, and check that the steps give the same logits for each.

    Args:
        model: The transformers model.
        steps: The same model, wrapped in `DecoderOnly` or `EncoderDecoder`.
        ids_name: The argument through which the steps take tokens.
        prompt: The inputs of transformers' `generate`.
        prefill: The inputs of `steps.prefill`.

    Returns:
        The inputs of the next `decode`.
    """
    greedy = transformers.GenerationConfig(
        max_new_tokens=_COMPARED_STEPS,
        min_new_tokens=_COMPARED_STEPS,
        do_sample=False,
        num_beams=1,
        output_logits=True,
        return_dict_in_generate=True,
    )
    reference = transformers.GenerationMixin.generate(model, **prompt, generation_config=greedy)
    inputs = dict(prefill)
    step = steps.prefill
    for expected, tokens in zip(reference.logits, reference.sequences[:, -_COMPARED_STEPS:].T, strict=True):
        results = step(**inputs)
        if not measure.outputs_agree([to_numpy(expected)], [to_numpy(results.pop("logits"))]):
            raise ValueError("transformers' own `generate` gives other logits.")
        inputs |= {name.removesuffix(next_of("")): x for name, x in results.items()}
        inputs[ids_name] = tokens[:, None].clone()
        step = steps.decode
    return inputs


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
    start = _start_token(source)
    return _whisper_prompt(source.model) if hasattr(source.model, "detect_language") else [[start]]


def _start_token(source: Pretrained) -> int:
    """Return the token with which an encoder-decoder's text starts."""
    config = source.model.generation_config
    start = config.bos_token_id if config.decoder_start_token_id is None else config.decoder_start_token_id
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
    stored = {SETTINGS_ENTRY: json.dumps(dataclasses.asdict(settings_of(source)))}
    backend = getattr(source.tokenizer, "backend_tokenizer", None)
    if backend:
        stored[TOKENIZER_ENTRY] = backend.to_str()
    return {name: content.encode() for name, content in stored.items()}

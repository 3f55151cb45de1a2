"""A tiny random model of each architecture in `AutoModelForCausalLM` generates from a .tflite file and in LiteRT-LM.

Each architecture has two cases, `tflite/NAME` and `litertlm/NAME`, which share one conversion. Both are judged here,
apart from transplant's own checks: the tokens must be those of transformers' `generate`, up to the end of the cache.
"""

import contextlib
import functools
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import litert_lm
import tokenizers
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import transplant
from benchmarks.coverage.judging import awakened_parameters
from benchmarks.coverage.runner import LeftOut, NotRun
from benchmarks.coverage.transformers import DEPTH, MAX_PARAMETERS, SIZES, UNTIED, WIDE_HEADS, shrunken
from transplant.pipeline.result import Bundle

FORMATS = ("tflite", "litertlm")
CONTEXT = 48
PROMPT_LENGTH = 17  # This is a chunk and a part of another.
NEW_TOKENS = CONTEXT - PROMPT_LENGTH - 1
# Windows are made shorter than the text, so that a wrong one shows.
WINDOWS = {r"sliding_window(_size)?|window_size|attention_(window|chunk)_size|index_topk": 8}
# An indexer sums ReLUs over its heads. With few heads, many keys tie at a score of zero.
INDEXER_HEADS = {r"index(er)?_(n|num)_heads": 32}
# With their defaults, or with the shrunken sizes alone, transformers cannot generate from these.
SETTINGS = {
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 300},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 48},
    },
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1},
    "gemma3n_text": {"num_hidden_layers": 6, "num_kv_shared_layers": 1},
    "granitemoehybrid": {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"]},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]},
    "mamba2": {"head_dim": 32},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 128, "attention_head_dim": 32, "attn_layer_period": 2, "attn_layer_offset": 1},
}
MIN_MARGIN = 1e-3  # A prompt is used only if the two best logits of each step differ by this share of the largest.
litert_lm.set_min_log_severity(litert_lm.LogSeverity.ERROR)


class Case(NamedTuple):
    """A model, and the tokens with which transformers continues a prompt.

    Attributes:
        has_ties: Some choice on the way was a tie, or nearly one. PyTorch leaves its outcome open.
    """

    model: transformers.PreTrainedModel
    prompt: list[int]
    continuation: list[int]
    has_ties: bool


class _TieDetector(torch.overrides.TorchFunctionMode):
    """Notices a `topk` that must choose between equal scores, such as of experts or of keys. Masked ones may tie."""

    has_seen_tie = False

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if getattr(function, "__name__", "") == "topk" and args[0].shape[:-1] == result[0].shape[:-1]:
            lowest = result[0].amin(-1, keepdim=True)
            is_tie = (args[0] >= lowest).sum(-1, keepdim=True) > result[0].shape[-1]
            self.has_seen_tie |= bool((is_tie & (lowest > -1e30)).any())
        return result


def names() -> list[str]:
    return [f"{suffix}/{name}" for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES for suffix in FORMATS]


def _outline(name: str, rules: dict[str, int]) -> transformers.PreTrainedModel | None:
    """Builds the model without weights, or returns None if these sizes do not fit each other."""
    with contextlib.suppress(Exception), torch.device("meta"):
        config = shrunken(transformers.AutoConfig.for_model(name), rules, **SETTINGS.get(name, {}))
        if hasattr(config, "is_decoder"):  # An encoder such as BERT is causal only with this.
            config.is_decoder = True
        outline = transformers.AutoModelForCausalLM.from_config(config)
        for part in (part for part in outline.modules() if {"mrope_section", "inv_freq"} <= set(dir(part))):
            others = len(part.mrope_section or range(4)) - 1  # The sections must add up to the shrunken head.
            part.config.rope_parameters["mrope_section"] = [part.inv_freq.shape[-1] - others, *[1] * others]
        return outline
    return None


def _outlines(name: str) -> Iterator[transformers.PreTrainedModel]:
    """Yields small forms of the model. The shallowest comes first that has every kind of layer of the full depth."""

    def kinds(outline: transformers.PreTrainedModel) -> set[object]:
        layer_types = getattr(outline.config.get_text_config(), "layer_types", None) or ()
        return {*map(type, outline.modules()), *layer_types}

    for sizes in (SIZES, WIDE_HEADS | SIZES, UNTIED):
        outlines = [_outline(name, {DEPTH: depth} | WINDOWS | INDEXER_HEADS | sizes) for depth in (2, 4, 6, 8, 0)]
        small = [outline for outline in outlines if outline and outline.num_parameters() <= MAX_PARAMETERS]
        yield from sorted(small, key=lambda outline: -len(kinds(outline)))


@torch.no_grad()
def _with_lively_weights(config: transformers.PreTrainedConfig) -> transformers.PreTrainedModel:
    """With weights of their usual scale, an untrained model repeats one token whatever its cache holds."""
    torch.manual_seed(0)
    model = awakened_parameters(transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32))
    tables = {id(layer.weight) for layer in model.modules() if isinstance(layer, torch.nn.Embedding)}
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and weight.is_floating_point() and "A_log" not in name:
            weight.normal_(std=(0.3 if id(weight) in tables else 1.5) / weight.shape[-1] ** 0.5)
    model.generation_config = transformers.GenerationConfig(do_sample=False)  # No token ends the text early.
    return model.eval()


def _vocabulary_size(model: transformers.PreTrainedModel) -> int:
    return int(model.config.get_text_config(decoder=True).vocab_size)


def _generate(model: transformers.PreTrainedModel) -> Case:
    """Returns the first of a few prompts whose continuation has no near-tie, or else the last."""
    for seed in range(8):
        prompt = torch.randint(3, 200, (1, PROMPT_LENGTH), generator=torch.Generator().manual_seed(seed))
        options = {"max_new_tokens": NEW_TOKENS, "output_logits": True, "return_dict_in_generate": True}
        with _TieDetector() as detector:
            mask = torch.ones_like(prompt)
            result = transformers.GenerationMixin.generate(model, prompt, attention_mask=mask, **options)
        best, second = torch.cat(result.logits).topk(2).values.T
        assert best.isfinite().all()
        has_ties = detector.has_seen_tie or bool((best - second <= MIN_MARGIN * best.abs()).any())
        if not has_ties:
            break
    return Case(model, prompt[0].tolist(), result.sequences[0, PROMPT_LENGTH:].tolist(), has_ties)


def tiny_case(name: str) -> Case:
    """Returns the first small form of the architecture with which transformers can generate."""
    for outline in _outlines(name):
        with contextlib.suppress(Exception):
            return _generate(_with_lively_weights(outline.config))
    raise LeftOut


def _tokenizer(size: int) -> transformers.PreTrainedTokenizerFast:
    """Returns a tokenizer in which the token 7 is the word "w7"."""
    vocabulary = {f"▁w{token}": token for token in range(size + 1)}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "▁w0"))
    inner.pre_tokenizer, inner.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner)


class Converted(NamedTuple):
    """A case after its conversion. It has either a bundle, or the error with which it was refused."""

    case: Case
    folder: tempfile.TemporaryDirectory[str]
    bundle: Bundle | None
    refusal: transplant.TransplantError | None


def _convert(folder: str, **options: int) -> Bundle:
    return transplant.convert_pretrained(folder, generate=True, text_only=True, **options)


@functools.lru_cache(maxsize=1)
def _with_fixed_cache(name: str) -> Converted:
    case = tiny_case(name)
    folder = tempfile.TemporaryDirectory()
    case.model.save_pretrained(folder.name)
    _tokenizer(_vocabulary_size(case.model)).save_pretrained(folder.name)
    try:
        return Converted(case, folder, _convert(folder.name, context=CONTEXT), None)
    except transplant.UnsupportedError as refusal:
        return Converted(case, folder, None, refusal)


def _in_litert_lm(path: Path, prompt: list[int]) -> list[int]:
    greedy = {"sampler_config": litert_lm.SamplerConfig(top_k=1), "max_output_tokens": NEW_TOKENS}
    with (
        litert_lm.Engine(str(path), cache_dir=":nocache") as engine,
        engine.create_session(apply_prompt_template=False, **greedy) as session,
    ):
        text = " ".join(f"w{token}" for token in prompt)
        if engine.tokenize(text) != prompt:
            raise NotRun("transformers loads a tokenizer of its own for this architecture")
        session.run_prefill([text])
        return list(map(int, re.findall(r"w(\d+)", session.run_decode().texts[0])))


def check(name: str) -> str:
    """Returns the signatures. A model that is refused with a fixed cache may still give a .tflite file without one."""
    suffix, architecture = name.split("/")
    case, folder, bundle, refusal = _with_fixed_cache(architecture)
    if bundle is None and suffix == "litertlm":
        raise refusal
    bundle = bundle or _convert(folder.name)
    path = Path(folder.name, f"model.{suffix}")
    bundle.save(path)
    if suffix == "litertlm":
        tokens = _in_litert_lm(path, case.prompt)
    else:
        tokens = transplant.generate(path, NEW_TOKENS, input_ids=[case.prompt])[0, PROMPT_LENGTH:].tolist()
    if case.has_ties and tokens != case.continuation:
        raise NotRun("the tokens differ, but transformers meets a tie with every prompt that was tried")
    assert tokens == case.continuation, f"the tokens are {tokens}, and transformers' {case.continuation}"
    return ", ".join(bundle)

"""Runs transformers' own `generate`, which is what the steps over a fixed cache must reproduce."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

from transplant._support.patches import warnings_ignored
from transplant.pipeline.sources.hub.fixed_cache.state import FilledCache
from transplant.pipeline.sources.hub.fixed_cache.steps import CACHE_ARGUMENTS, cache_argument
from transplant.pipeline.sources.hub.loading import quietly


class Continuation(NamedTuple):
    """What `generate` has made of a prompt.

    Attributes:
        tokens: The prompt, followed by the new tokens.
        logits: The model's own scores for each new token, before any setting of the generation config has acted.
        cache: transformers' cache object, which has read all tokens but the last.
    """

    tokens: list[int]
    logits: list[Tensor]
    cache: Any

    def filled_cache(self, is_encoder_decoder: bool) -> FilledCache:
        """Returns the cache of the decoder's own tokens."""
        return FilledCache(self.cache.self_attention_cache if is_encoder_decoder else self.cache, len(self.tokens) - 1)


def continue_greedily(
    model: nn.Module,
    prompt: list[int],
    count: int,
    encoder_inputs: Mapping[str, Tensor] | None = None,
    cache: object = None,
) -> Continuation:
    """Generates exactly `count` tokens. A `cache` that has read the start of the prompt is updated in place."""
    ids = torch.tensor([prompt])
    if encoder_inputs:
        inputs: dict[str, object] = {
            **encoder_inputs,
            "decoder_input_ids": ids,
            "decoder_attention_mask": torch.ones_like(ids),
        }
    else:
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if cache is not None:
        inputs[cache_argument(model)] = cache
    greedy = transformers.GenerationConfig(
        max_new_tokens=count, do_sample=False, use_cache=True, output_logits=True, return_dict_in_generate=True
    )
    with quietly(transformers), warnings_ignored(), _with_plain_generation(model):
        result = transformers.GenerationMixin.generate(model, **inputs, generation_config=greedy)
    filled = next((result[name] for name in CACHE_ARGUMENTS if name in result), None)
    return Continuation(result.sequences[0].tolist(), list(result.logits), filled)


@contextlib.contextmanager
def _with_plain_generation(model: nn.Module) -> Iterator[None]:
    """Hides the model's generation config, and lets its experts loop over their tokens.

    `generate` fills each option that is not given from that config, so it could stop early or choose another cache.
    The experts that capture uses copy their weights for each token, which a long prompt has no memory for.
    """
    own_config = model.generation_config
    start_tokens = {name: getattr(own_config, name) for name in ("bos_token_id", "decoder_start_token_id")}
    model.generation_config = transformers.GenerationConfig(**start_tokens)
    experts = getattr(model.config, "_experts_implementation", None)
    try:
        if experts:
            model.set_experts_implementation("eager")
        yield
    finally:
        model.generation_config = own_config
        if experts:
            model.set_experts_implementation(experts)

"""Runs transformers' `generate` as the reference for the steps of a model."""

import transformers
from torch import Tensor, nn

from transplant._support.patches import warnings_ignored
from transplant.pipeline.sources.hub.loading import quietly


def generate_greedily(model: nn.Module, count: int, **inputs: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Return the texts with exactly `count` new tokens in each row, and the raw logits of each step.

    The model's own generation config is hidden, because it could end a text early or choose another kind of search.
    """
    own_config = model.generation_config
    start_tokens = {name: getattr(own_config, name) for name in ("bos_token_id", "decoder_start_token_id")}
    model.generation_config = transformers.GenerationConfig(
        max_new_tokens=count, output_logits=True, return_dict_in_generate=True, **start_tokens
    )
    try:
        with quietly(transformers), warnings_ignored():
            result = transformers.GenerationMixin.generate(model, **inputs)
    finally:
        model.generation_config = own_config
    return result.sequences, result.logits

"""A transformers model as the steps of generation, with its key-value cache as tensors in and out.

What a step gives as `NAME` or `NAME_next` is what the later steps take as `NAME`.
"""

import inspect
import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from transplant.spec.model import next_of

Tensors = dict[str, Tensor]


def _cache(past: Mapping[str, Tensor], prefix: str = "") -> DynamicCache:
    """It keeps every position: a sliding window is in the mask."""
    layers = itertools.takewhile(lambda layer: f"{prefix}key_{layer}" in past, itertools.count())
    return DynamicCache([(past[f"{prefix}key_{layer}"], past[f"{prefix}value_{layer}"]) for layer in layers] or None)


def _tensors(cache: DynamicCache, prefix: str = "") -> Tensors:
    return {
        f"{prefix}{name}_{number}": tensor
        for number, layer in enumerate(cache.layers)
        for name, tensor in (("key", layer.keys), ("value", layer.values))
    }


def _following(state: Tensors) -> Tensors:
    return {next_of(name): tensor for name, tensor in state.items()}


class _Steps(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.takes = model, set(inspect.signature(model.forward).parameters)

    def _last_logits(self, **given: object) -> Tensor:
        given |= {"past_key_values": given["cache"], "logits_to_keep": 1}  # `cache` is the newer name
        given = {name: one for name, one in given.items() if name in self.takes}
        return self.model(**given, use_cache=True, return_dict=True).logits[:, -1].float()


class DecoderOnly(_Steps):
    def prefill(self, input_ids: Tensor, attention_mask: Tensor) -> Tensors:
        return self._step(input_ids, attention_mask, _cache({}))

    def decode(self, input_ids: Tensor, attention_mask: Tensor, **past: Tensor) -> Tensors:
        return self._step(input_ids, torch.cat([attention_mask, torch.ones_like(input_ids)], 1), _cache(past))

    def _step(self, ids: Tensor, mask: Tensor, cache: DynamicCache) -> Tensors:
        positions = ((mask.cumsum(1) - 1) * mask)[:, -ids.shape[1] :]
        logits = self._last_logits(input_ids=ids, attention_mask=mask, position_ids=positions, cache=cache)
        return {"logits": logits, **_following({"attention_mask": mask, **_tensors(cache)})}


class EncoderDecoder(_Steps):
    def encode(self, **given: Tensor) -> Tensors:
        return {"encoded": self.model.get_encoder()(**given, return_dict=True).last_hidden_state}

    def prefill(self, decoder_input_ids: Tensor, encoded: Tensor, **mask: Tensor) -> Tensors:
        own, cross = _cache({}), _cache({})
        return self._step(decoder_input_ids, encoded, mask, own, cross) | _tensors(cross, "cross_")

    def decode(self, decoder_input_ids: Tensor, encoded: Tensor, **past: Tensor) -> Tensors:
        return self._step(decoder_input_ids, encoded, past, _cache(past), _cache(past, "cross_"))

    def _step(self, ids: Tensor, encoded: Tensor, given: Tensors, own: DynamicCache, cross: DynamicCache) -> Tensors:
        logits = self._last_logits(
            decoder_input_ids=ids,
            encoder_outputs=BaseModelOutput(encoded),
            attention_mask=given.get("attention_mask"),
            cache=EncoderDecoderCache(own, cross),
        )
        return {"logits": logits, **_following(_tensors(own))}

"""The PyTorch side of the spec's functions that PyTorch has no one operator for, as models write them."""

import math

import torch
from torch import Tensor
from torch.nn import functional


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    grouped: bool = False,
    dropout: float = 0.0,
    mask_value: float | None = None,
    safe: bool = True,
) -> Tensor:
    if safe and mask_value is None:
        return functional.scaled_dot_product_attention(
            query, key, value, mask, 0, causal, scale=scale, enable_gqa=grouped
        )
    if grouped:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if mask is not None and mask.dtype == torch.bool:
        scores = scores.masked_fill(~mask, -math.inf if mask_value is None else mask_value)
    elif mask is not None:
        scores = scores + mask
    if causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
    return scores.softmax(-1) @ value


def rotary_embedding(input: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    pairs, axis = ((-1, 2), -1) if interleaved else ((2, -1), -2)
    first, second = input.unflatten(-1, pairs).unbind(axis)
    if cos.shape[-1] != input.shape[-1]:
        cos, sin = (torch.stack([table, table], axis).flatten(-2) for table in (cos, sin))
    return input * cos + torch.stack([-second, first], axis).flatten(-2) * sin


def in_training(input: Tensor, otherwise: Tensor) -> Tensor:
    """The graph runs in eval mode."""
    return otherwise

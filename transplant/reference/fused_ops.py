"""Reference implementations of the spec's functions for which PyTorch has no single operator.

Capture creates these nodes when it fuses a pattern or merges the training mode. Each function here is written the way
that models write it. The mappings in `layer_maps` name these functions by their dotted paths.
"""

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
    """Computes `softmax(query @ key.mT * scale + mask) @ value`.

    Args:
        query: A tensor of shape `[..., queries, width]`.
        key: A tensor of shape `[..., keys, width]`.
        value: A tensor of shape `[..., keys, value_width]`.
        mask: Booleans that are true where a query may see a key, or floats that are added to the scores.
        causal: Whether query `i` sees only the keys up to `i`.
        scale: The factor of the scores. The default is `width ** -0.5`.
        grouped: Whether `key` and `value` have fewer heads than `query`, and each is shared by a group of its heads.
        dropout: The dropout rate in training. It is ignored here, because the reference runs in eval mode.
        mask_value: The score of a key that a boolean mask hides. The default is minus infinity.
        safe: Whether a query that sees no key gives zeros, as in PyTorch's own attention. A plain softmax gives NaN.
    """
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
    """Rotates pairs of features by the angles whose cosines and sines are given.

    A pair is two neighbouring features if `interleaved`, and otherwise feature `i` of each half of the last axis. The
    tables hold one number for each feature, or one for each pair.
    """
    if interleaved:
        pairs_shape, axis = (-1, 2), -1
    else:
        pairs_shape, axis = (2, -1), -2
    first, second = input.unflatten(-1, pairs_shape).unbind(axis)
    if cos.shape[-1] != input.shape[-1]:
        cos, sin = (torch.stack([table, table], axis).flatten(-2) for table in (cos, sin))
    return input * cos + torch.stack([-second, first], axis).flatten(-2) * sin


def in_training(input: Tensor, otherwise: Tensor) -> Tensor:
    """Selects `input` in training mode, and `otherwise` in eval mode. The reference runs in eval mode."""
    return otherwise

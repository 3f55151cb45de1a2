"""What capture must know about PyTorch's own modules, where tracing their `forward` would fail or mislead."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def _recurrent_results(
    module: nn.Module, input: Tensor, hx: object = None, lengths: Tensor | None = None
) -> tuple[Tensor, object]:
    directions, width = 1 + module.bidirectional, module.proj_size or module.hidden_size
    batch = [] if input.dim() == 2 else [input.shape[0 if module.batch_first else 1]]
    h, c = (input.new_empty(directions * module.num_layers, *batch, size) for size in (width, module.hidden_size))
    return input.new_empty(*input.shape[:-1], directions * width), (h, c) if module.mode == "LSTM" else h


def _attention_results(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    along = 1 if module.batch_first and query.dim() == 3 else 0
    batch = [] if query.dim() == 2 else [query.shape[1 - along]]
    heads = [] if average_attn_weights else [module.num_heads]
    keys = key.shape[along] + int(module.bias_k is not None) + int(module.add_zero_attn)
    weights = query.new_empty(*batch, *heads, query.shape[along], keys) if need_weights else None
    return query.new_empty(query.shape), weights


def shape_rule(module: nn.Module) -> Callable[..., object] | None:
    """A function of the module and its arguments that gives empty results, and leaves dynamic sizes free."""
    if isinstance(module, nn.RNNBase):
        return _recurrent_results
    return _attention_results if isinstance(module, nn.MultiheadAttention) else None


def _encoder_forward(module: nn.Module) -> Callable[..., Tensor]:
    def forward(
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        def run() -> Tensor:  # a causal mask is applied like any other, so its values need not be looked at
            return nn.TransformerEncoder.forward(module, src, mask, src_key_padding_mask, bool(is_causal))

        nests = getattr(module, "use_nested_tensor", False) and torch.backends.mha.get_fastpath_enabled()
        if not nests or mask is not None or src_key_padding_mask is None or src.dim() != 3:
            return run()
        # In inference PyTorch skips padding that lies at the end of every sequence, and leaves zeros in its place.
        padded = src_key_padding_mask != 0
        skipped = (padded & ((padded.cumsum(1) > 0) == padded).all()).unsqueeze(2)
        src = src.masked_fill(skipped, 0.0)  # PyTorch never reads these, so a NaN there must not spread.
        with module.layers[-1].register_forward_hook(lambda layer, args, output: output.masked_fill(skipped, 0.0)):
            return run()

    return forward


def _decoder_forward(module: nn.Module) -> Callable[..., Tensor]:
    def forward(*args: object, **kwargs: object) -> Tensor:
        call = inspect.signature(nn.TransformerDecoder.forward).bind(module, *args, **kwargs).arguments
        return nn.TransformerDecoder.forward(**{**call, "tgt_is_causal": bool(call.get("tgt_is_causal"))})

    return forward


def _fake_quantize_forward(module: nn.Module) -> Callable[..., Tensor] | None:
    """Its switches are buffers, which export cannot branch on."""
    if module.observer_enabled[0]:
        return None
    is_on, observer = bool(module.fake_quant_enabled[0]), module.activation_post_process

    def forward(X: Tensor) -> Tensor:
        if not is_on:
            return X
        levels = observer.quant_min, observer.quant_max
        if module.is_per_channel:
            return torch.fake_quantize_per_channel_affine(X, module.scale, module.zero_point, module.ch_axis, *levels)
        return torch.fake_quantize_per_tensor_affine(X, module.scale, module.zero_point, *levels)

    return forward


# By the path of the class: what gives a module a `forward` that computes the same, and that export can trace.
TRACEABLE_FORWARDS: dict[str, Callable[[Any], Callable[..., Any] | None]] = {
    "torch.nn.modules.transformer.TransformerEncoder": _encoder_forward,
    "torch.nn.modules.transformer.TransformerDecoder": _decoder_forward,
    "torch.ao.quantization.fake_quantize.FakeQuantize": _fake_quantize_forward,
    "torch.ao.quantization.fake_quantize.FusedMovingAvgObsFakeQuantize": _fake_quantize_forward,
}

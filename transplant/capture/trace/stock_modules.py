"""Holds what capture must know about those of PyTorch's own modules whose `forward` export cannot trace correctly.

`leaf_modules.py` uses two things from here. The *shape rules* give the results of recurrent layers and of attention
without running them, so that their dynamic sizes stay symbolic. The *traceable forwards* replace the `forward` of a
module that branches on a tensor's values by one that computes the same without the branch.
"""

import inspect
from collections.abc import Callable

import torch
from torch import Tensor, nn

from transplant._support import torch_private


def shape_rule_for(module: nn.Module) -> Callable[..., object] | None:
    """Return the shape rule for a module, or None if there is none.

    A rule takes the module and the arguments of its `forward`, and returns empty tensors of the results' shapes.
    """
    if isinstance(module, nn.RNNBase):
        return _recurrent_shape_rule
    if isinstance(module, nn.MultiheadAttention):
        return _attention_shape_rule
    return None


def _recurrent_shape_rule(
    module: nn.Module, input: Tensor, hx: object = None, lengths: Tensor | None = None
) -> tuple[Tensor, object]:
    """Return empty tensors shaped like the results of an RNN, a GRU or an LSTM: `output, h` or `output, (h, c)`."""
    directions = 2 if module.bidirectional else 1
    output_size = module.proj_size or module.hidden_size
    batch_axis = 0 if module.batch_first else 1
    batch = [] if input.dim() == 2 else [input.shape[batch_axis]]
    h = input.new_empty(directions * module.num_layers, *batch, output_size)
    c = input.new_empty(directions * module.num_layers, *batch, module.hidden_size)
    output = input.new_empty(*input.shape[:-1], directions * output_size)
    return output, (h, c) if module.mode == "LSTM" else h


def _attention_shape_rule(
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
    """Return empty tensors shaped like the results of `nn.MultiheadAttention`: the output, and the weights or None."""
    time_axis = 1 if module.batch_first and query.dim() == 3 else 0
    batch = [] if query.dim() == 2 else [query.shape[1 - time_axis]]
    heads = [] if average_attn_weights else [module.num_heads]
    # Each of the options `add_bias_kv` and `add_zero_attn` appends one key.
    key_count = key.shape[time_axis] + int(module.bias_k is not None) + int(module.add_zero_attn)
    weights = query.new_empty(*batch, *heads, query.shape[time_axis], key_count) if need_weights else None
    return query.new_empty(query.shape), weights


def _traceable_encoder_forward(module: nn.Module) -> Callable[..., Tensor]:
    """Return a `forward` for `nn.TransformerEncoder` that never branches on the values of a mask.

    PyTorch's own does so twice. It tests whether the attention mask is causal, which is only an optimization. And in
    inference it takes a fast path if the padding lies at the end of every sequence. That path skips the padding and
    leaves zeros in its place, so it changes the result, and is reproduced here with tensor operators.
    """

    def forward(
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        """Run PyTorch's `forward`, and zero the padded positions for those inputs for which its fast path would."""

        def run_layers(src: Tensor) -> Tensor:
            # With False in place of None, PyTorch does not inspect the mask. A causal mask is applied like any other.
            return nn.TransformerEncoder.forward(module, src, mask, src_key_padding_mask, bool(is_causal))

        has_fast_path = getattr(module, "use_nested_tensor", False) and torch.backends.mha.get_fastpath_enabled()
        if torch_private.is_traced_below_autograd() and torch.is_grad_enabled():  # The model differentiates.
            has_fast_path = has_fast_path and not any(x.requires_grad for x in (src, *module.layers[0].parameters()))
        if not has_fast_path or mask is not None or src_key_padding_mask is None or src.dim() != 3:
            return run_layers(src)
        padded = src_key_padding_mask != 0
        is_padding_at_the_ends = ((padded.cumsum(1) > 0) == padded).all()
        skipped = (padded & is_padding_at_the_ends).unsqueeze(2)
        src = src.masked_fill(skipped, 0.0)  # PyTorch never reads these, so a NaN there must not spread.
        # The zeros come after the last layer, but before the encoder's final norm.
        with module.layers[-1].register_forward_hook(lambda layer, args, output: output.masked_fill(skipped, 0.0)):
            return run_layers(src)

    return forward


def _traceable_decoder_forward(module: nn.Module) -> Callable[..., Tensor]:
    """Return a `forward` for `nn.TransformerDecoder` that does not inspect the target's mask to see if it is causal.

    PyTorch does that when `tgt_is_causal` is None. False gives the same result, since the mask is applied either way.
    """

    def forward(*args: object, **kwargs: object) -> Tensor:
        arguments = inspect.signature(nn.TransformerDecoder.forward).bind(module, *args, **kwargs).arguments
        return nn.TransformerDecoder.forward(**{**arguments, "tgt_is_causal": bool(arguments.get("tgt_is_causal"))})

    return forward


def _traceable_fake_quantize_forward(module: nn.Module) -> Callable[..., Tensor] | None:
    """Return a `forward` for a `FakeQuantize` module whose on/off switches are read now, before the trace.

    The switches are buffers, which export cannot branch on. Returns None if the observer is still on. The module then
    updates its range on each call, so it is traced as it is, and the range becomes state.
    """
    if module.observer_enabled[0]:
        return None
    is_enabled = bool(module.fake_quant_enabled[0])
    observer = module.activation_post_process

    def forward(X: Tensor) -> Tensor:
        """Round to the module's present scale and zero point. The parameter has the name that PyTorch gives it."""
        if not is_enabled:
            return X
        limits = observer.quant_min, observer.quant_max
        if module.is_per_channel:
            return torch.fake_quantize_per_channel_affine(X, module.scale, module.zero_point, module.ch_axis, *limits)
        return torch.fake_quantize_per_tensor_affine(X, module.scale, module.zero_point, *limits)

    return forward


# By the dotted path of a class: a function that makes the traceable `forward` for one module of that class.
TRACEABLE_FORWARDS: dict[str, Callable[[nn.Module], Callable[..., Tensor] | None]] = {
    "torch.nn.modules.transformer.TransformerEncoder": _traceable_encoder_forward,
    "torch.nn.modules.transformer.TransformerDecoder": _traceable_decoder_forward,
    "torch.ao.quantization.fake_quantize.FakeQuantize": _traceable_fake_quantize_forward,
    "torch.ao.quantization.fake_quantize.FusedMovingAvgObsFakeQuantize": _traceable_fake_quantize_forward,
}

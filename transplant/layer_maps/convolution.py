"""Mappings of convolutions: plain, grouped, depthwise and transposed, in one to three dimensions.

A convolution becomes a stock Keras layer where that is exact and can hold the weights, with a padding or cropping layer
beside it if needed. Otherwise it becomes a formula that calls the `convolve` kernel. There the number of groups may
be dynamic, as in StyleGAN2, which gives each item of the batch its own filters.
"""

from collections.abc import Callable
from typing import Literal

from transplant.layer_maps.padding import is_same_padding, pad_spatial
from transplant.mappings import (
    Arguments,
    Call,
    Context,
    Ints,
    Length,
    Lengths,
    Rewritten,
    Rule,
    Traced,
    Value,
    aten_form,
    channels_last,
    has,
    is_static,
    length_of,
    mapping,
    per_axis,
)
from transplant.registry import Shapes

KERNEL = Rule("outputs inputs ... -> ... inputs outputs")
DEPTHWISE_KERNEL = Rule("(inputs multiplier) 1 ... -> ... inputs multiplier")
TRANSPOSED_KERNEL = Rule("inputs outputs ... -> ... outputs inputs")


def _infer_grouped_channels(shapes: Shapes, given: Arguments) -> int:
    """Infers the channels on the weight's axis 1, which holds only those of one group."""
    return int(shapes["weight"][1] * given.get("groups", 1))


def _inferred_arguments(first_axis: str, second_axis: str) -> Arguments:
    """Returns the `told` of a convolution, whose weight has the two named channel counts on its first axes."""
    window = length_of("weight", slice(2, None))
    return {
        first_axis: length_of("weight", 0),
        second_axis: _infer_grouped_channels,
        "kernel_size": window,
        "bias": has("bias"),
    }


@mapping(
    modules="Conv{n}d",
    functions="conv{n}d",
    layout=channels_last,
    weights="weight bias?",
    told=_inferred_arguments("out_channels", "in_channels"),
    sample=lambda t: {"weight": t.noise(5, 4, *[3] * t.rank), "bias": t.noise(5), "stride": 2, "padding": 1},
)
def conv(
    ctx: Context,
    input: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Ints = 1,
    padding: Ints | Literal["same", "valid"] = 0,
    dilation: Ints = 1,
    groups: Length = 1,
    padding_mode: Literal["zeros", "reflect", "replicate", "circular"] = "zeros",
) -> Value:
    """If a module in a config has neither `groups` nor `in_channels`, both are inferred from its input."""
    rank = weight.rank - 2
    filters, group_channels, *window = weight.shape
    strides = per_axis(stride, rank)
    dilations = [1 if size == 1 else step for size, step in zip(window, per_axis(dilation, rank), strict=True)]
    spans = _dilated_window(window, dilations)
    if padding == "same":
        amounts = [((span - 1) // 2, span // 2) for span in spans]
    else:
        amounts = [(amount, amount) for amount in per_axis(0 if padding == "valid" else padding, rank)]
    x = ctx.with_length(input, rank + 1, group_channels * groups) if is_static(group_channels, groups) else input
    x, restore_batch = _guard_against_empty_batch(ctx, x)
    mode = "constant" if padding_mode == "zeros" else padding_mode
    is_depthwise = groups != 1 and group_channels == 1
    # Keras refuses a stride together with a dilation. Its depthwise kernel needs equal strides, and has no 3-D form.
    is_strided_and_dilated = max(strides) > 1 and max(dilations) > 1
    lacks_depthwise_kernel = is_depthwise and (rank == 3 or len(set(strides)) > 1)
    if is_strided_and_dilated or lacks_depthwise_kernel or not is_static(groups) or not ctx.owns(weight, bias):
        kernel = weight.permute([*range(2, rank + 2), 1, 0])
        x = pad_spatial(ctx, x, amounts, mode)
        return restore_batch(_convolve_by_formula(ctx, x, kernel, bias, strides, dilations, groups))
    uses_same_padding = mode == "constant" and any(map(any, amounts)) and is_same_padding(x, amounts, spans, strides)
    if not uses_same_padding:
        x = pad_spatial(ctx, x, amounts, mode)
    config: Arguments = {
        "kernel_size": tuple(window),
        "strides": tuple(strides),
        "dilation_rate": tuple(dilations),
        "padding": "same" if uses_same_padding else "valid",
        "use_bias": bias is not None,
    }
    if is_depthwise:
        multiplier = filters // groups
        weights = {"kernel": DEPTHWISE_KERNEL(weight, multiplier=multiplier), "bias": bias}
        kind = getattr(ctx.layers, f"DepthwiseConv{rank}D")
        return restore_batch(ctx.layer(kind, x, depth_multiplier=multiplier, weights=weights, **config))
    weights = {"kernel": KERNEL(weight), "bias": bias}
    kind = getattr(ctx.layers, f"Conv{rank}D")
    return restore_batch(ctx.layer(kind, x, filters=filters, groups=groups, weights=weights, **config))


def _dilated_window(window: list[int], dilations: list[int]) -> list[int]:
    """Returns how many pixels a window spans along each axis, from its first tap to its last."""
    return [(size - 1) * step + 1 for size, step in zip(window, dilations, strict=True)]


def _guard_against_empty_batch(ctx: Context, x: Value) -> tuple[Value, Callable[[Value], Value]]:
    """Pads an empty batch to one item, if a selection may have left it empty.

    With oneDNN, TensorFlow would return an empty batch unconvolved, and so in the wrong shape.

    Returns:
        The tensor to convolve, and a function that cuts the added item off the result.
    """
    count = x.shape[0]
    if is_static(count) or not ctx.follows_a_selection:
        return x, lambda y: y
    one_if_empty = 1 // (count + 1)
    amounts = [[0, one_if_empty], *[[0, 0]] * (x.rank - 1)]
    padded = ctx.formula("pad(x, amounts)", "fill", x=x, amounts=amounts)
    return padded, lambda y: ctx.formula("slice_axis(y, 0, 0, count)", "cut", y=y, count=count)


def _convolve_by_formula(
    ctx: Context, x: Value, kernel: Value, bias: Value | None, strides: list[int], dilations: list[int], groups: Length
) -> Value:
    """Emits a convolution without padding. The kernel must be in Keras' order, (..., inputs, outputs)."""
    template = "convolve(x, kernel, strides, dilations, groups)" + ("" if bias is None else " + bias")
    return ctx.formula(template, x=x, kernel=kernel, bias=bias, strides=strides, dilations=dilations, groups=groups)


@mapping(
    modules="ConvTranspose{n}d",
    functions="conv_transpose{n}d",
    layout=channels_last,
    weights="weight bias?",
    told=_inferred_arguments("in_channels", "out_channels"),
    sample=lambda t: {"weight": t.noise(4, 5, *[3] * t.rank), "bias": t.noise(5), "stride": 2, "padding": 1},
)
def conv_transpose(
    ctx: Context,
    input: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Lengths = 0,
    groups: Length = 1,
    dilation: Ints = 1,
    output_size: Lengths | None = None,
) -> Value:
    rank = weight.rank - 2
    channels, group_filters, *window = weight.shape
    strides = per_axis(stride, rank)
    dilations = per_axis(dilation, rank)
    crops = per_axis(padding, rank)  # Here, `padding` removes pixels from both ends of the output.
    extras = per_axis(output_padding, rank)  # These pixels are added at its far end.
    spans = _dilated_window(window, dilations)
    x = ctx.with_length(input, rank + 1, channels) if is_static(channels) else input
    if output_size is not None:
        sizes = zip(per_axis(output_size, rank)[-rank:], x.shape[1:-1], strides, crops, spans, strict=True)
        extras = [size - ((length - 1) * step - 2 * crop + span) for size, length, step, crop, span in sizes]
    if groups == 1 and max(dilations) == 1 and ctx.owns(weight, bias):
        return _stock_conv_transpose(ctx, x, weight, bias, strides, crops, extras)
    # A transposed convolution is a plain one, with a mirrored kernel, over the input spread out by the stride.
    amounts = [
        (span - 1 - crop, span - 1 - crop + extra) for span, crop, extra in zip(spans, crops, extras, strict=True)
    ]
    x = pad_spatial(ctx, ctx.formula("spread(x, 1, strides)", role="spread", x=x, strides=strides), amounts)
    # The weight goes from (inputs, outputs of a group, ...) to (..., inputs of a group, outputs), and is mirrored.
    kernel = ctx.formula(
        "reverse(reshape(transpose(reshape(weight, split), order), merged), window)",
        role="kernel",
        weight=weight,
        split=[groups, channels // groups, group_filters, *window],
        order=[*range(3, rank + 3), 1, 0, 2],
        merged=[*window, channels // groups, groups * group_filters],
        window=list(range(rank)),
    )
    return _convolve_by_formula(ctx, x, kernel, bias, [1] * rank, dilations, groups)


def _stock_conv_transpose(
    ctx: Context,
    x: Value,
    weight: Value,
    bias: Value | None,
    strides: list[int],
    crops: list[int],
    extras: list[Length],
) -> Value:
    """Emits Keras' transposed convolution, for one group and no dilation.

    With padding="same", Keras' output has `stride` times the input's length. That is used where PyTorch's arguments
    say just that. Otherwise the layer runs with padding="valid", and its output is cropped to PyTorch's.

    Args:
        crops: PyTorch's `padding` for each axis.
        extras: PyTorch's `output_padding` for each axis.
    """
    window = weight.shape[2:]
    axes = list(zip(window, strides, crops, extras, strict=True))
    is_same = all(
        size >= step and crop == (size - step) // 2 and extra == step + 2 * crop - size
        for size, step, crop, extra in axes
    )
    input_padding, output_cropping = [], []
    for size, step, crop, extra in axes:
        spare = max(step - size, 0) + crop  # Keras' output has this many pixels past the end of PyTorch's.
        largest_extra = extra if is_static(extra) else step - 1
        # Padding the output would leave the extra pixels without the bias. So the input gets one more pixel instead.
        added = 1 if largest_extra > spare else 0
        input_padding.append((0, added))
        output_cropping.append((-crop, extra - spare - added * step))
    result = ctx.layer(
        getattr(ctx.layers, f"Conv{len(window)}DTranspose"),
        x if is_same else pad_spatial(ctx, x, input_padding),
        filters=weight.shape[1],
        kernel_size=window,
        strides=tuple(strides),
        padding="same" if is_same else "valid",
        use_bias=bias is not None,
        weights={"kernel": TRANSPOSED_KERNEL(weight), "bias": bias},
    )
    return result if is_same else pad_spatial(ctx, result, output_cropping, role="crop")


@aten_form("convolution _convolution")
def _convolution(op: Call, input: Traced, weight: Traced, *_: object) -> Rewritten:
    """Translates ATen's general convolution into the function for its rank, plain or transposed."""
    function = "conv"
    names = ["input", "weight", "bias", "stride", "padding", "dilation", "groups"]
    if op.arguments["transposed"]:
        function = "conv_transpose"
        names.append("output_padding")
    return f"{function}{len(weight.shape) - 2}d", {name: op.arguments[name] for name in names}

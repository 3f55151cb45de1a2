"""Pooling and unpooling."""

import math
from dataclasses import replace
from typing import Any

from layer_maps.padding import Pairs, is_same_padding, pad_spatial
from transplant.build.context import Results
from transplant.mappings import (
    Arguments,
    Call,
    Context,
    Ints,
    Length,
    Lengths,
    Rewritten,
    Sampler,
    Traced,
    Value,
    aten_form,
    channels_last,
    channels_last_with,
    is_static,
    mapping,
    per_axis,
)

OutputSize = Length | list[Length | None]
WINDOW = {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True}
_MAX_FLOAT32_PIXELS = 2**14  # TensorFlow adds them one after the other, and is then 2e-5 off


def _has_indices(arguments: Arguments) -> bool:
    return bool(arguments.get("return_indices"))


def _window(x: Value, kernel_size: Lengths, stride: Lengths | None, padding: Ints) -> list[list[Any]]:
    return [
        per_axis(argument, x.rank - 2)
        for argument in (kernel_size, kernel_size if stride in (None, []) else stride, padding)
    ]


def _covers_all(x: Value, window: list[Length], pads: list[int]) -> bool:
    return tuple(window) == x.shape[1:-1] and not any(pads)


def _amounts(x: Value, window: list[Length], strides: list[Length], pads: list[int], ceil_mode: bool) -> Pairs | None:
    """The padding that lays PyTorch's windows without `ceil_mode`, or None where that depends on the size."""
    if not is_static(window, strides, x.shape[1:-1] if ceil_mode else ()):
        return None
    amounts = []
    for length, size, stride, pad in zip(x.shape[1:-1], window, strides, pads, strict=True):
        extra = -(length + 2 * pad - size) % stride if ceil_mode else 0
        starts_outside = extra and length + 2 * pad + extra - size >= length + pad
        amounts.append((pad, pad if starts_outside else pad + extra))
    return amounts


def _stock(
    ctx: Context, kind: str, x: Value, window: list[int], strides: list[int], padding: str = "valid", role: str = ""
) -> Value:
    layer = getattr(ctx.layers, f"{kind}Pooling{x.rank - 2}D")
    return ctx.layer(layer, x, role=role, pool_size=tuple(window), strides=tuple(strides), padding=padding)


def _stock_max(
    ctx: Context, x: Value, window: list[int], strides: list[int], padding: str = "valid", amounts: Pairs | None = None
) -> Value:
    """Keras' max pooling, with stock layers around it that keep NaN and -inf as PyTorch does.

    The kernel may skip a NaN. An average of non-negative numbers is NaN just where the window holds one, so that
    average is clipped to zero and added. The kernel also starts from the lowest finite number. No half is that low,
    so pooling halves and doubling the result overflows just for -inf.
    """
    if x.nonnegative:
        nonnegative = pad_spatial(ctx, x, amounts) if amounts else x
        terms = [_stock(ctx, "Max", nonnegative, window, strides, padding)]
    else:
        halves = ctx.layer(ctx.layers.Rescaling, x, role="halve", scale=0.5)
        terms = [_stock(ctx, "Max", halves, window, strides, padding)] * 2
        nonnegative = ctx.layer(ctx.layers.ReLU, x, role="nonnegative")
    averages = _stock(ctx, "Average", nonnegative, window, strides, padding, role="find_nan")
    nan_or_zero = ctx.layer(ctx.layers.ReLU, averages, role="nan_or_zero", max_value=0.0)
    return ctx.layer(ctx.layers.Add, [*terms, nan_or_zero], role="keep_nan")


def _has_stock_average(x: Value) -> bool:
    """TensorFlow's 3-D kernel takes NaN and the lowest finite number for padding, and leaves them out."""
    return x.rank < 5


def global_average(ctx: Context, x: Value, keepdims: bool) -> Value:
    """Keras' stock layer. It averages in float64 where the image may be too large for a float32 sum."""
    layer, pixels = getattr(ctx.layers, f"GlobalAveragePooling{x.rank - 2}D"), math.prod(x.shape[1:-1])
    if x.dtype != "float32" or (is_static(pixels) and pixels <= _MAX_FLOAT32_PIXELS):
        return ctx.layer(layer, x, keepdims=keepdims)
    average = ctx.layer(layer, x, role="float64", keepdims=keepdims, dtype="float64")
    return ctx.layer(ctx.layers.Identity, average, dtype="float32")


def _global(ctx: Context, kind: str, x: Value) -> Value:
    if kind == "Average":
        return global_average(ctx, x, keepdims=True)
    return ctx.layer(getattr(ctx.layers, f"GlobalMaxPooling{x.rank - 2}D"), x, keepdims=True)


def _custom(ctx: Context, layer: str, kernel: str, x: Value, **config: Any) -> Results:
    """One of transplant's layers, or its kernel where an argument is a dynamic size."""
    if is_static(list(config.values())):
        return ctx.layer(getattr(ctx.custom, layer), x, **config)
    return ctx.formula(f"{kernel}(x, {', '.join(f'{name}={name}' for name in config)})", x=x, **config)


@mapping(modules="MaxPool{n}d", functions="max_pool{n}d", layout=channels_last, discrete=_has_indices, sample=WINDOW)
def max_pool(
    ctx: Context,
    input: Value,
    kernel_size: Lengths,
    stride: Lengths | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Value | list[Value]:
    window, strides, pads = _window(input, kernel_size, stride, padding)
    config: Arguments = {
        "kernel_size": window,
        "stride": strides,
        "padding": pads,
        "dilation": dilation,
        "ceil_mode": ceil_mode,
    }
    if return_indices:
        return ctx.layer(ctx.custom.MaxPool, input, return_indices=True, **config)
    plain = set(per_axis(dilation, 1)) == {1} and input.dtype == "float32"
    amounts = _amounts(input, window, strides, pads, ceil_mode) if plain and _has_stock_average(input) else None
    if plain and _covers_all(input, window, pads):
        result = _global(ctx, "Max", input)
    elif amounts and any(map(any, amounts)) and is_same_padding(input, amounts, window, strides):
        result = _stock_max(ctx, input, window, strides, "same")
    elif amounts and (input.nonnegative or not any(map(any, amounts))):  # PyTorch pads with minus infinity
        result = _stock_max(ctx, input, window, strides, amounts=amounts)
    else:
        result = _custom(ctx, "MaxPool", "max_pool", input, **config)
    return replace(result, nonnegative=input.nonnegative)


@aten_form("max_pool{n}d_with_indices")
def _max_pool_with_indices(op: Call, *_: object) -> Rewritten:
    return op.name.removesuffix("_with_indices"), {**op.arguments, "return_indices": op.uses(1)}


def _unpool_sample(t: Sampler) -> Arguments:
    values, indices = getattr(t.functional, f"max_pool{t.rank}d")(t.x, 3, 2, 1, return_indices=True)
    return {
        "input": values * 2,
        "indices": indices,
        "kernel_size": 3,
        "stride": 2,
        "padding": 1,
        "output_size": list(t.x.shape[2:]),
    }


@mapping(
    modules="MaxUnpool{n}d",
    functions="max_unpool{n}d",
    aten="",
    layout=channels_last_with("indices"),
    sample=_unpool_sample,
)
def max_unpool(
    ctx: Context,
    input: Value,
    indices: Value,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    output_size: Lengths | None = None,
) -> Value:
    size = None if output_size is None else per_axis(output_size, 1)[2 - input.rank :]
    config: Arguments = {"kernel_size": kernel_size, "stride": stride, "padding": padding, "output_size": size}
    if is_static(size):
        return ctx.layer(ctx.custom.MaxUnpool, [input, indices], **config)
    return ctx.formula(
        "max_unpool(x, indices, kernel_size, stride, padding, output_size)", x=input, indices=indices, **config
    )


def _sized_sample(t: Sampler) -> Arguments:
    given = _unpool_sample(t)
    strides = {"stride": [2] * 3, "padding": [1] * 3} if t.rank == 3 else {}
    return {name: given[name] for name in ("input", "indices", "output_size")} | strides


@mapping(
    functions="unpool2d=torch.ops.aten.max_unpool2d",
    aten="max_unpool2d",
    layout=channels_last_with("indices"),
    sample=_sized_sample,
)
def unpool2d(ctx: Context, input: Value, indices: Value, output_size: list[Length]) -> Value:
    """Unpooling as capture sees it: PyTorch has already turned the window into a size."""
    return max_unpool(ctx, input, indices, 1, output_size=output_size)


@mapping(
    functions="unpool3d=torch.ops.aten.max_unpool3d",
    aten="max_unpool3d",
    layout=channels_last_with("indices"),
    sample=_sized_sample,
)
def unpool3d(
    ctx: Context, input: Value, indices: Value, output_size: list[Length], stride: list[int], padding: list[int]
) -> Value:
    return max_unpool(ctx, input, indices, 1, stride, padding, output_size)


@mapping(modules="AvgPool{n}d", functions="avg_pool{n}d", layout=channels_last, sample=WINDOW)
def avg_pool(
    ctx: Context,
    input: Value,
    kernel_size: Lengths,
    stride: Lengths | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    window, strides, pads = _window(input, kernel_size, stride, padding)
    plain = divisor_override is None and input.dtype == "float32"
    amounts = _amounts(input, window, strides, pads, ceil_mode) if plain and _has_stock_average(input) else None
    if plain and _covers_all(input, window, pads):
        return _global(ctx, "Average", input)
    counts_padding = count_include_pad and any(pads)
    if amounts and all(before == after for before, after in amounts) and (counts_padding or not any(pads)):
        return _stock(ctx, "Average", pad_spatial(ctx, input, amounts), window, strides)
    if amounts and not counts_padding and is_same_padding(input, amounts, window, strides):
        return _stock(ctx, "Average", input, window, strides, "same")
    config = {"ceil_mode": ceil_mode, "count_include_pad": count_include_pad, "divisor_override": divisor_override}
    return _custom(ctx, "AvgPool", "avg_pool", input, kernel_size=window, stride=strides, padding=pads, **config)


@aten_form("transplant::pool")
def _pool_with_dynamic_window(op: Call, input: Traced, type: str, window: Length, stride: object) -> Rewritten:
    return type, {"input": input, "kernel_size": window, "stride": None if stride == window else stride}


def _adaptive(ctx: Context, kind: str, x: Value, output_size: OutputSize) -> Value | None:
    """A stock layer, where the windows are all alike."""
    lengths = x.shape[1:-1]
    sizes = [
        own if size is None else size for own, size in zip(lengths, per_axis(output_size, len(lengths)), strict=True)
    ]
    if tuple(sizes) == lengths:
        return x
    if all(size == 1 for size in sizes):
        return _global(ctx, kind, x)
    if is_static(lengths, sizes) and all(
        size and length % size == 0 for length, size in zip(lengths, sizes, strict=True)
    ):
        window = [length // size for length, size in zip(lengths, sizes, strict=True)]
        if _has_stock_average(x):
            return _stock_max(ctx, x, window, window) if kind == "Max" else _stock(ctx, kind, x, window, window)
    return None


@mapping(
    modules="AdaptiveAvgPool{n}d",
    functions="adaptive_avg_pool{n}d",
    layout=channels_last,
    sample={"output_size": 3},
)
def adaptive_avg_pool(ctx: Context, input: Value, output_size: OutputSize) -> Value:
    stock = _adaptive(ctx, "Average", input, output_size)
    return stock or _custom(ctx, "AdaptiveAvgPool", "adaptive_avg_pool", input, output_size=output_size)


@mapping(
    modules="AdaptiveMaxPool{n}d",
    functions="adaptive_max_pool{n}d",
    discrete=_has_indices,
    aten="",
    layout=channels_last,
    sample={"output_size": 3},
)
def adaptive_max_pool(
    ctx: Context, input: Value, output_size: OutputSize, return_indices: bool = False
) -> Value | list[Value]:
    stock = None if return_indices else _adaptive(ctx, "Max", input, output_size)
    config = {"output_size": output_size, "return_indices": return_indices}
    return stock or _custom(ctx, "AdaptiveMaxPool", "adaptive_max_pool", input, **config)


@aten_form("adaptive_max_pool{n}d _adaptive_avg_pool2d _adaptive_avg_pool3d")
def _adaptive_pool(op: Call, *_: object) -> Rewritten:
    return op.name.lstrip("_"), {**op.arguments, **({"return_indices": True} if op.uses(1) else {})}

"""Reductions and scans."""

import math
from typing import Literal

from layer_maps.pooling import global_average
from transplant.mappings import (
    Call,
    Context,
    DType,
    Ints,
    Rewritten,
    Traced,
    Value,
    along,
    aten_form,
    kind_of,
    mapping,
    per_axis,
)

REDUCING = along("dim", whole=True)
SOME_AXES = {"dim": [1, -1]}


def axes_of(input: Value, dim: Ints | None) -> list[int]:
    return list(range(input.rank)) if dim in (None, []) else sorted(per_axis(dim, 1))


def reduce(ctx: Context, kernel: str, x: Value, dim: Ints | None, keepdim: bool) -> Value:
    return ctx.formula(f"{kernel}(x, axes, keepdims=keep)", x=x, axes=axes_of(x, dim), keep=keepdim)


def accumulator(ctx: Context, input: Value, dtype: str | None) -> Value:
    """PyTorch sums integers and booleans as int64."""
    return ctx.cast(input, dtype or ("int64" if kind_of(input.dtype) in ("int", "bool") else input.dtype))


@mapping(functions="sum", aten="", layout=REDUCING, sample=SOME_AXES)
def sum_(
    ctx: Context, input: Value, dim: Ints | None = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Value:
    return reduce(ctx, "reduce_sum", accumulator(ctx, input, dtype), dim, keepdim)


@mapping(functions="prod", layout=REDUCING, sample={"dim": 1})
def prod(
    ctx: Context, input: Value, dim: int | None = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Value:
    return reduce(ctx, "reduce_prod", accumulator(ctx, input, dtype), dim, keepdim)


@mapping(functions="mean", aten="", layout=REDUCING, sample=SOME_AXES)
def mean(
    ctx: Context, input: Value, dim: Ints | None = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Value:
    x = ctx.cast(input, dtype or input.dtype)
    if 3 <= x.rank <= 5 and axes_of(x, dim) == list(range(1, x.rank - 1)) and x.dtype == "float32":
        return global_average(ctx, x, keepdim)
    return reduce(ctx, "reduce_mean", x, dim, keepdim)


@aten_form("sum mean")
def _sum(op: Call, input: Traced, *_: object) -> Rewritten:
    given = op.arguments
    if given.get("keepdim") and not given["dim"]:  # Python's functions take `keepdim` only beside `dim`
        given = {**given, "dim": list(range(len(input.shape))) or 0}
    return op.name, given


def _truth(name: str) -> None:
    @mapping(functions=name, layout=REDUCING, sample=lambda t: {"input": t.mask(), "dim": 1})
    def truth(ctx: Context, input: Value, dim: Ints | None = None, keepdim: bool = False) -> Value:
        x = ctx.cast(input, "bool")
        result = x if dim == [] else reduce(ctx, f"reduce_{name}", x, dim, keepdim)
        return ctx.cast(result, "uint8") if input.dtype == "uint8" else result


def _extreme(name: str, truth: str, sign: str) -> None:
    @mapping(functions=f"a{name}", layout=REDUCING, sample=SOME_AXES)
    def extreme(ctx: Context, input: Value, dim: Ints | None = None, keepdim: bool = False) -> Value:
        return reduce(ctx, f"reduce_{truth if input.dtype == 'bool' else name}", input, dim, keepdim)

    @mapping(functions=f"arg{name}", layout=along("dim"), discrete=True, sample={"dim": 1})
    def index(ctx: Context, input: Value, dim: int | None = None, keepdim: bool = False) -> Value:
        x = ctx.call("flatten", input) if dim is None else input
        order = "~" if sign and kind_of(x.dtype) != "float" else sign  # unlike minus, ~ cannot overflow
        result = ctx.formula(f"first_largest({order}x, axis)", role="indices", x=x, axis=dim or 0)
        return result if not keepdim else result.with_rank(input.rank) if dim is None else result.unsqueeze(dim)

    @mapping(functions=name, aten="", layout=REDUCING, discrete=True, sample={"dim": 1})
    def with_index(ctx: Context, input: Value, dim: int | None = None, keepdim: bool = False) -> Value | list[Value]:
        values = extreme(ctx, input, dim, keepdim)
        return values if dim is None else [values, index(ctx, input, dim, keepdim)]

    @aten_form(name)
    def rewrite(op: Call, *_: object) -> Rewritten:
        return f"{name}imum" if "other" in op.arguments else name if op.uses(1) else f"a{name}", op.arguments


_truth("all")
_truth("any")
_extreme("max", "any", "")
_extreme("min", "all", "-")


@aten_form("_is_all_true _is_any_true")
def _is_true(op: Call, input: Traced) -> Rewritten:
    return op.name.split("_")[2], {"input": input}


def _spread(name: str, template: str) -> None:
    @mapping(functions=name, aten="", layout=REDUCING, sample=SOME_AXES)
    def spread(
        ctx: Context, input: Value, dim: Ints | None = None, *, correction: float = 1, keepdim: bool = False
    ) -> Value:
        variance = (
            "squares = square(x - reduce_mean(x, axes, keepdims=True));"
            "degrees = relu(cast_like(count_along(x, axes), x) - correction);"
            "variance = reduce_sum(squares, axes, keepdims=keep) / degrees;"
        )
        return ctx.formula(variance + template, x=input, axes=axes_of(input, dim), keep=keepdim, correction=correction)

    @aten_form(name)
    def rewrite(op: Call, *_: object) -> Rewritten:
        given = dict(op.arguments)
        correction = given.pop("unbiased", given.get("correction"))
        return name, {**given, "correction": 1 if correction is None else correction + 0}


_spread("var", "variance")
_spread("std", "root_of_sum(variance)")
_spread("var_mean", "[variance, reduce_mean(x, axes, keepdims=keep)]")
_spread("std_mean", "[root_of_sum(variance), reduce_mean(x, axes, keepdims=keep)]")


@mapping(functions="logsumexp", layout=REDUCING, sample=SOME_AXES)
def logsumexp(ctx: Context, input: Value, dim: Ints, keepdim: bool = False) -> Value:
    return reduce(ctx, "log_sum_exp", ctx.promote(input, to_float=True)[0], dim, keepdim)


@mapping(
    functions="torch.linalg.vector_norm", aten="linalg_vector_norm", layout=REDUCING, sample={"ord": 3, **SOME_AXES}
)
def vector_norm(
    ctx: Context,
    x: Value,
    ord: float = 2,
    dim: Ints | None = None,
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Value:
    templates = {
        0: "reduce_sum(cast_like(not_equal(abs(x), 0), abs(x)), axes, keep)",
        1: "reduce_sum(abs(x), axes, keep)",
        2: "root_of_sum(reduce_sum(square(abs(x)), axes, keep))",
        math.inf: "reduce_max(abs(x), axes, keep)",
        -math.inf: "reduce_min(abs(x), axes, keep)",
    }
    template = templates.get(ord, "power(reduce_sum(power(abs(x), ord), axes, keep), 1 / ord)")
    return ctx.formula(template, x=ctx.cast(x, dtype or x.dtype), ord=ord, axes=axes_of(x, dim), keep=keepdim)


@mapping(functions="cumsum", layout=along("dim"), sample={"dim": 1})
def cumsum(ctx: Context, input: Value, dim: int, *, dtype: DType | None = None) -> Value:
    return ctx.formula("cumsum(x, axis)", x=accumulator(ctx, input, dtype), axis=dim)


@mapping(functions="cumprod", layout=along("dim"), sample={"dim": 1})
def cumprod(ctx: Context, input: Value, dim: int, *, dtype: DType | None = None) -> Value:
    return ctx.formula("cumprod(x, axis)", x=accumulator(ctx, input, dtype), axis=dim)


@mapping(functions="logcumsumexp", aten="logcumsumexp _logcumsumexp", layout=along("dim"), sample={"dim": 2})
def logcumsumexp(ctx: Context, input: Value, dim: int) -> Value:
    return ctx.formula("running_log_sum_exp(x, axis)", x=input, axis=dim)


@mapping(
    functions="segment_reduce",
    sample=lambda t: {"data": t.noise(8, 3), "reduce": "max", "lengths": t.integers(1, 4) + 2, "initial": -1},
)
def segment_reduce(
    ctx: Context,
    data: Value,
    reduce: Literal["sum", "mean", "prod", "max", "min"],
    *,
    lengths: Value | None = None,
    offsets: Value | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: float | None = None,
) -> Value:
    """`unsafe` only turns PyTorch's checks off."""
    bounds = "cumsum(lengths, last) - lengths, lengths"
    if offsets is not None:
        bounds = "offsets[..., :-1], offsets[..., 1:] - offsets[..., :-1]"
    template = f"reduce_segments(x, {bounds}, reduce, initial)"
    last = axis % data.rank
    return ctx.formula(template, x=data, lengths=lengths, offsets=offsets, last=last, reduce=reduce, initial=initial)

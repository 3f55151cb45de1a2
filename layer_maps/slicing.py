"""Cutting tensors along an axis, and joining them."""

import itertools
from typing import Any

from transplant._support.trees import as_list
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
    UnsupportedError,
    Value,
    along,
    aten_form,
    is_static,
    mapping,
    own_tags,
    per_axis,
)
from transplant.registry.dtypes import result_type

_ENDLESS = 2**31 - 1  # PyTorch writes an open end as the largest int64


def _two_tensors(t: Sampler) -> Arguments:
    return {"tensors": [t.x, t.noise(*t.x.shape)], "dim": 1}


@mapping(functions="cat concat concatenate", aten="", layout=along("dim"), sample=_two_tensors)
def cat(ctx: Context, tensors: list[Value], dim: int = 0) -> Value:
    dtype = result_type(*tensors)
    parts = [
        ctx.cast(tensor, dtype) for tensor in tensors if tensor.shape != (0,) and tensor.shape[dim] != 0
    ] or tensors[:1]
    if len(parts) == 1:
        return parts[0]
    others = {
        tuple(length if is_static(length) else None for length in part.shape[:dim] + part.shape[dim + 1 :])
        for part in parts
    }
    if dim > 0 and len(others) == 1 and dtype == "float32":
        return ctx.layer(ctx.layers.Concatenate, parts, axis=-1 if dim == parts[0].rank - 1 else dim)
    return ctx.formula("concat(x, axis)", x=parts, axis=dim)


@aten_form("cat concat concatenate")
def _cat(op: Call, tensors: list[Traced], dim: int) -> Rewritten:
    parts = [tensor for tensor in tensors if tensor.shape != [0] or tensor.dtype != op.result.dtype] or tensors[:1]
    return parts[0] if len(parts) == 1 else ("cat", {"tensors": parts, "dim": dim})


@mapping(functions="stack", layout=own_tags, sample=_two_tensors)
def stack(ctx: Context, tensors: list[Value], dim: int = 0) -> Value:
    return ctx.call("cat", [tensor.unsqueeze(dim) for tensor in tensors], dim)


def _bound(index: Length | None, open_end: bool) -> Length | None:
    if index is None or not is_static(index):
        return index
    return None if (index >= _ENDLESS if open_end else index == 0) else max(-_ENDLESS, min(index, _ENDLESS))


@mapping(
    functions="slice", aten="", layout=along("dim"), view=True, sample={"dim": 2, "start": 1, "end": -1, "step": 2}
)
def slice_(
    ctx: Context, input: Value, dim: int = 0, start: Length | None = None, end: Length | None = None, step: Length = 1
) -> Value:
    if not is_static(step):
        part = slice_(ctx, input, dim, start, end)
        places = ctx.call("arange", 0, (part.shape[dim] + step - 1) // step)
        return ctx.call("index_select", part, dim, ctx.call("mul", places, step))
    start, end = _bound(start, False), _bound(end, True)
    if start is None and end in (None, input.shape[dim]) and step == 1:
        return input
    if step == 1 and is_static(start, end) and (cropped := _cropped(ctx, input, dim, slice(start, end))):
        return cropped
    return ctx.formula("slice_axis(x, axis, start, end, step)", x=input, axis=dim, start=start, end=end, step=step)


def _cropped(ctx: Context, x: Value, axis: int, kept: slice) -> Value | None:
    """By a stock layer, where there is one for that axis."""
    if x.is_stored or x.dtype != "float32" or not 0 < axis < x.rank - 1 <= 4 or not is_static(x.shape[1:]):
        return None
    if 0 in x.shape or not (span := range(x.shape[axis])[kept]):
        return None
    cuts = [(span.start, x.shape[axis] - span.stop) if own == axis else (0, 0) for own in range(1, x.rank - 1)]
    return ctx.layer(getattr(ctx.layers, f"Cropping{len(cuts)}D"), x, cropping=tuple(cuts) if cuts[1:] else cuts[0])


@aten_form("slice slice_copy")
def _slice(op: Call, input: Traced, dim: int, start: object, end: object, step: int) -> Rewritten:
    start, end = (
        _bound(bound, last) if isinstance(bound, int) else bound for bound, last in ((start, False), (end, True))
    )
    if start is None and end is None and step == 1:
        return input
    return "slice", {"input": input, "dim": dim, "start": start, "end": end, "step": step}


@mapping(functions="narrow", layout=along("dim"), view=True, sample={"dim": 2, "start": -4, "length": 3})
def narrow(ctx: Context, input: Value, dim: int, start: Length, length: Length) -> Value:
    if not isinstance(start, int):  # its sign is not known
        return slice_(ctx, slice_(ctx, input, dim, start), dim, None, length)
    first = start + input.shape[dim] if start < 0 else start
    return slice_(ctx, input, dim, first, first + length)


@mapping(functions="select", aten="select select_copy", layout=along("dim"), view=True, sample={"dim": 2, "index": -2})
def select(ctx: Context, input: Value, dim: int, index: Length) -> Value:
    if input.shape[dim] == 1:
        return input.squeeze(dim)
    is_a_token = input.rank == 3 and isinstance(index, int)
    if is_a_token and (cropped := _cropped(ctx, input, dim, slice(index, index + 1 or None))):
        return ctx.layer(ctx.layers.Flatten, cropped, role="flatten")
    return ctx.formula("select_axis(x, axis, index)", x=input, axis=dim, index=index)


def _fixed_length(length: Length) -> int:
    if not isinstance(length, int):
        raise UnsupportedError("The number of results would depend on a dynamic size. List the sizes, or use 'chunk'.")
    return length


def _pieces(ctx: Context, input: Value, dim: int, borders: list[Length]) -> list[Value]:
    if is_static(borders, input.shape[dim]) and None not in borders and len(borders) > 2:
        sizes = [stop - start for start, stop in itertools.pairwise(borders)]
        return as_list(ctx.layer(ctx.custom.Split, input, sizes=sizes, axis=-1 if dim == input.rank - 1 else dim))
    pieces = ", ".join(f"slice_axis(x, axis, border{i}, border{i + 1})" for i in range(len(borders) - 1))
    return as_list(
        ctx.formula(f"[{pieces}]", x=input, axis=dim, **{f"border{i}": border for i, border in enumerate(borders)})
    )


@mapping(
    functions="split",
    aten="",
    layout=along("dim"),
    view=True,
    sample={"split_size_or_sections": [1, 3], "dim": 1},
)
def split(ctx: Context, input: Value, split_size_or_sections: Lengths, dim: int = 0) -> list[Value]:
    if isinstance(split_size_or_sections, list):
        return _pieces(ctx, input, dim, [0, *itertools.accumulate(split_size_or_sections)])
    length, size = _fixed_length(input.shape[dim]), _fixed_length(split_size_or_sections)
    return _pieces(ctx, input, dim, [*range(0, max(length, 1), size or 1), length])


@aten_form("split split_with_sizes unsafe_split split_copy split_with_sizes_copy")
def _split(op: Call, input: Traced, sizes: Any, dim: int) -> Rewritten:
    if not isinstance(sizes, list) and not (isinstance(sizes, int) and isinstance(input.shape[dim], int)):
        return None  # the decomposition lists the sizes
    return "split", {"input": input, "split_size_or_sections": sizes, "dim": dim}


@mapping(functions="chunk", aten="chunk unsafe_chunk", layout=along("dim"), view=True, sample={"chunks": 3, "dim": 2})
def chunk(ctx: Context, input: Value, chunks: int, dim: int = 0) -> list[Value]:
    size = (input.shape[dim] + chunks - 1) // chunks
    if is_static(size) and size:
        return split(ctx, input, size, dim)
    return _pieces(ctx, input, dim, [size * index if index else 0 for index in range(chunks)] + [None])


@mapping(functions="unbind", aten="unbind unbind_copy", layout=along("dim"), view=True, sample={"dim": 1})
def unbind(ctx: Context, input: Value, dim: int = 0) -> list[Value]:
    _fixed_length(input.shape[dim])
    return as_list(ctx.layer(ctx.custom.Split, input, axis=dim))


@mapping(functions="flip", layout=along("dims"), sample={"dims": [1, -1]})
def flip(ctx: Context, input: Value, dims: list[int]) -> Value:
    return ctx.formula("reverse(x, axes)", x=input, axes=dims) if dims else input


@mapping(functions="roll", layout=along("dims"), sample={"shifts": [2, -3], "dims": [2, 3]})
def roll(ctx: Context, input: Value, shifts: Lengths, dims: Ints | None = None) -> Value:
    if dims in (None, []):
        return ctx.call("reshape", roll(ctx, ctx.call("flatten", input), shifts, 0), list(input.shape))
    for shift, axis in zip(per_axis(shifts, 1), per_axis(dims, 1), strict=True):
        if input.shape[axis] != 0 and (cut := -shift % input.shape[axis]) != 0:
            template = "concat([slice_axis(x, axis, cut, None), slice_axis(x, axis, None, cut)], axis)"
            input = ctx.formula(template, x=input, axis=axis, cut=cut)
    return input


@mapping(
    functions="slice_scatter",
    layout=along("dim"),
    sample=lambda t: {"src": t.x[:, :, 1::2] * 2, "dim": 2, "start": 1, "step": 2},
)
def slice_scatter(
    ctx: Context,
    input: Value,
    src: Value,
    dim: int = 0,
    start: Length | None = None,
    end: Length | None = None,
    step: int = 1,
) -> Value:
    """`input` after `input[start:end:step] = src` along one axis."""
    src, start = ctx.cast(src, input.dtype), _bound(start, False)
    if start is None and _bound(end, True) is None and step == 1:
        return src
    start = 0 if start is None else start
    return ctx.formula("write_slice(x, src, axis, start, step)", x=input, src=src, axis=dim, start=start, step=step)


@mapping(functions="select_scatter", layout=own_tags, sample=lambda t: {"src": t.x[:, 0] * 2, "dim": 1, "index": -2})
def select_scatter(ctx: Context, input: Value, src: Value, dim: int, index: Length) -> Value:
    dim %= input.rank
    return ctx.call("slice_scatter", input, src.unsqueeze(dim), dim, index, None if index == -1 else index + 1)

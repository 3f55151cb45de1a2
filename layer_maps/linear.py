"""Linear layers and tensor contractions."""

import math
import string
from collections.abc import Sequence

from transplant.mappings import (
    Arguments,
    Call,
    Context,
    Rewritten,
    Rule,
    Sampler,
    Traced,
    Value,
    aten_form,
    has,
    is_static,
    last_axis_last,
    length_of,
    mapping,
    own_tags,
)
from transplant.registry.sizes import Size
from transplant.registry.values import channels_last_order

KERNEL = Rule("outputs inputs -> inputs outputs")
PIXEL_KERNEL = Rule("outputs inputs -> 1 1 inputs outputs")
MAX_PLAIN_PRODUCT = 2**13  # terms of a matrix product that are added in float32


@mapping(
    modules="Linear",
    functions="linear",
    layout=last_axis_last,
    weights="weight bias?",
    told={"out_features": length_of("weight", 0), "in_features": length_of("weight", 1), "bias": has("bias")},
    sample=lambda t: {"input": t.noise(2, 3, 7), "weight": t.noise(5, 7), "bias": t.noise(5)},
)
def linear(ctx: Context, input: Value, weight: Value, bias: Value | None = None) -> Value:
    if weight.rank == 1:
        return linear(ctx, input, weight.unsqueeze(0), bias).squeeze(-1)
    if input.rank == 1:
        return linear(ctx, input.unsqueeze(0), weight, bias).squeeze(0)
    units, features = weight.shape
    if ctx.owns(weight, bias) and (bias is None or bias.shape == (units,)) and 0 not in weight.shape:
        x, use_bias = ctx.with_length(input, input.rank - 1, features), bias is not None
        if input.image and input.rank == 4:  # over pixels, Dense would wrap its product in a transpose and reshapes
            weights = {"kernel": PIXEL_KERNEL(weight), "bias": bias}
            return ctx.layer(ctx.layers.Conv2D, x, filters=units, kernel_size=1, weights=weights, use_bias=use_bias)
        return ctx.layer(
            ctx.layers.Dense, x, units=units, weights={"kernel": KERNEL(weight), "bias": bias}, use_bias=use_bias
        )
    if ctx.is_tied(weight) and ctx.owns(bias) and (bias is None or bias.shape == (units,)):
        return ctx.layer(ctx.custom.TiedDense, [input, weight], use_bias=bias is not None, weights={"bias": bias})
    template = "matmul(x, weight, transpose_b=True)" + ("" if bias is None else " + bias")
    return ctx.formula(template, x=input, weight=weight, bias=bias)


def _is_long_product(operands: Sequence[Value], summed: Sequence[int | Size], kept: Sequence[int | Size]) -> bool:
    """Whether a product may sum over all pixels or samples into a result of a fixed size, as a Gram matrix does.

    `summed` holds the lengths of the contracted axes, and `kept` those of the result's rows and columns.
    """
    if any(operand.dtype != "float32" or operand.is_stored or operand.is_constant for operand in operands):
        return False
    fixed = [length for length in summed if isinstance(length, int)]
    return is_static(list(kept)) and (len(fixed) < len(summed) or math.prod(fixed) > MAX_PLAIN_PRODUCT)


def _product_sample(t: Sampler) -> Arguments:
    batch = [2] * (t.name != "mm")
    return {"input": t.noise(*batch, 3, 7), "other": t.noise(*batch, 7, 5)}


@mapping(functions="matmul mm bmm", aten="matmul mm bmm mv dot", layout=own_tags, sample=_product_sample)
def matmul(ctx: Context, input: Value, other: Value) -> Value:
    if other.rank == 1:
        return matmul(ctx, input, other.unsqueeze(1)).squeeze(-1)
    if input.rank == 1:
        return matmul(ctx, input.unsqueeze(0), other).squeeze(-2)
    if other.rank == 2 and other.is_stored:
        return ctx.call("linear", input, other.permute([1, 0]))
    operands, flags = [], ""
    for operand, flag in ((input, "transpose_a"), (other, "transpose_b")):
        last = operand.rank - 1
        swapped = operand.order[-1] == last - 1 and 1 not in operand.shape[-2:]  # the kernel reads either order
        operands.append(operand.permute([*range(last - 1), last, last - 1]) if swapped else operand)
        flags += f", {flag}=True" * swapped
    inner = input.shape[-1] if is_static(input.shape[-1]) else other.shape[-2]
    is_long = _is_long_product([input, other], [inner], [input.shape[-2], other.shape[-1]])
    kernel = "long_matmul" if is_long else "matmul"
    return ctx.formula(f"{kernel}(x, y{flags})", x=operands[0], y=operands[1])


@mapping(
    functions="addmm baddbmm",
    layout=own_tags,
    sample=lambda t: {
        "input": t.noise(5),
        "mat1": t.noise(*[2] * (t.name == "baddbmm"), 3, 7),
        "mat2": t.noise(*[2] * (t.name == "baddbmm"), 7, 5),
        "beta": 0.5,
    },
)
def addmm(ctx: Context, input: Value, mat1: Value, mat2: Value, *, beta: float = 1, alpha: float = 1) -> Value:
    if beta == alpha == 1 and mat2.rank == 2 and input.rank == 1:
        return ctx.call("linear", mat1, mat2.permute([1, 0]), input)
    product = matmul(ctx, mat1, mat2)
    product = product if alpha == 1 else ctx.call("mul", product, ctx.cast(alpha, product.dtype))
    return ctx.call("add", product, input, alpha=ctx.cast(beta, product.dtype)) if beta else product


@mapping(
    functions="einsum",
    aten="",
    layout=own_tags,
    sample=lambda t: {"equation": "nkct,kt...->nc...", "operands": [t.noise(2, 3, 4, 5), t.noise(3, 5, 6)]},
)
def einsum(ctx: Context, equation: str, operands: list[Value]) -> Value:
    terms, result = _spelled_out(equation, operands)
    wide = {
        letter
        for term, operand in zip(terms, operands, strict=True)
        for letter, n in zip(term, operand.shape, strict=True)
        if n != 1
    }
    stored_terms, stored = [], []
    for term, operand in zip(terms, operands, strict=True):
        # TensorFlow's einsum would add these up in float32, however long they are.
        own = [axis for axis, letter in enumerate(term) if "".join([*terms, result]).count(letter) == 1]
        if own and operand.dtype == "float32":
            operand = ctx.call("sum", operand, own)
            term = "".join(letter for axis, letter in enumerate(term) if axis not in own)
        # TensorFlow does not broadcast a named axis, and the order of the letters is free.
        order = [axis for axis in operand.order if operand.shape[axis] != 1 or term[axis] not in wide]
        stored_terms.append("".join(term[axis] for axis in order))
        stored.append(operand.permute(order))
    is_image = any(operand.image for operand in operands)
    order = list(channels_last_order(len(result)) if is_image else range(len(result)))
    text = f"{','.join(stored_terms)}->{''.join(result[axis] for axis in order)}"
    names: Arguments = {f"x{index}": operand for index, operand in enumerate(stored)}
    kernel = "long_einsum" if _is_long_einsum(stored_terms, result, stored) else "einsum"
    return ctx.formula(f"{kernel}(text, {', '.join(names)})", text=text, **names).unpermute(order)


def _is_long_einsum(terms: list[str], result: str, operands: list[Value]) -> bool:
    if len(operands) != 2:
        return False
    lengths = dict(zip("".join(terms), [*operands[0].shape, *operands[1].shape], strict=True))
    summed = [length for letter, length in lengths.items() if letter not in result]
    kept = [lengths[letter] for letter in set(terms[0]) ^ set(terms[1]) if letter in result]
    return _is_long_product(operands, summed, kept)


def _spelled_out(equation: str, operands: list[Value]) -> tuple[list[str], str]:
    """The operands' letters and the result's, with no ellipsis and nothing implicit."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    counts = [operand.rank - len(term.replace("...", "")) for term, operand in zip(terms, operands, strict=True)]
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)[: max(counts)]
    if not arrow:
        result = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    spelled = [term.replace("...", spare[len(spare) - count :]) for term, count in zip(terms, counts, strict=True)]
    return spelled, result.replace("...", spare)


@aten_form("einsum")
def _einsum(op: Call, equation: str, tensors: list[Traced]) -> Rewritten:
    return "einsum", {"equation": equation, "operands": tensors}  # the path only orders the contractions

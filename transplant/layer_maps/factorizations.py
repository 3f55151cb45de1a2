"""Mappings of the Cholesky, LU and QR factorizations, and of the linear systems that they solve."""

from typing import Literal

from transplant._support.trees import as_list
from transplant.layer_maps.complex_matrices import matrix_function, real_form
from transplant.layer_maps.complex_numbers import is_complex
from transplant.mappings import (
    Arguments,
    Call,
    Context,
    Rewritten,
    Sampler,
    Traced,
    UnsupportedError,
    Value,
    aten_form,
    mapping,
)
from transplant.registry.sizes import smallest


def require_real(x: Value) -> Value:
    """Returns `x`, or raises UnsupportedError if it is complex."""
    if is_complex(x):
        raise UnsupportedError(
            "Only real matrices are supported here. Write A + iB as the real matrix [[A, -B], [B, A]]."
        )
    return x


def _transposed(x: Value, condition: bool = True) -> Value:
    """Swaps the last two axes if the condition holds. No data is moved."""
    return x.permute([*range(x.rank - 2), -1, -2]) if condition else x


def _identity(ctx: Context, rows: object, columns: object, like: Value) -> Value:
    """Emits an identity matrix in the dtype of `like`. It is square if `columns` is None."""
    return ctx.call("eye", rows, columns, dtype=like.dtype)


def _positive_definite_sample(t: Sampler) -> Arguments:
    x = t.noise(2, 3, 9)
    return {"input": x @ x.mT}


def _system_sample(t: Sampler, matrices: str, sides: str) -> Arguments:
    """Draws a linear system. `matrices` and `sides` are the names of the two arguments."""
    return {matrices: _positive_definite_sample(t)["input"], sides: t.noise(2, 3, 5)}


@mapping(
    functions="torch.linalg.solve_triangular",
    aten="linalg_solve_triangular",
    sample=lambda t: {**_system_sample(t, "input", "B"), "upper": True},
)
def solve_triangular(
    ctx: Context, input: Value, B: Value, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Value:
    # X A = B is solved as A^T X^T = B^T, and transposing turns an upper triangle into a lower one.
    a, b = (_transposed(x, not left) for x in (input, B))
    upper = upper == left
    if is_complex(a):
        # The real form is triangular only if the diagonal is real. So each equation is divided by its diagonal entry.
        off_diagonal = ctx.call("triu", a, 1) if upper else ctx.call("tril", a, -1)
        if not unitriangular:
            diagonal = ctx.call("diagonal", a, 0, -2, -1).unsqueeze(-1)
            off_diagonal, b = (ctx.call("div", x, diagonal) for x in (off_diagonal, b))
        a, unitriangular = real_form(ctx, off_diagonal), True
    solution = matrix_function(ctx, "solve_triangular(a, x, upper, unit)", b, a=a, upper=upper, unit=unitriangular)
    return _transposed(solution, not left)


@mapping(functions="triangular_solve", sample=lambda t: {**_system_sample(t, "A", "input"), "transpose": True})
def triangular_solve(
    ctx: Context, input: Value, A: Value, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> list[Value]:
    x = solve_triangular(ctx, _transposed(A, transpose), input, upper=upper != transpose, unitriangular=unitriangular)
    return [x, ctx.call("expand", A, [*x.shape[:-2], -1, -1])]


# The sample is 1 x 1 and in (0, 1), so that it stays positive definite when it is drawn anew.
@mapping(
    functions="torch.linalg.cholesky", aten="linalg_cholesky", sample=lambda t: {"input": t.noise(19, 1, 1).sigmoid()}
)
def cholesky(ctx: Context, input: Value, *, upper: bool = False) -> Value:
    """For a matrix that is not positive definite, it returns NaN, where PyTorch raises an error."""
    x = _transposed(input, upper)
    if not is_complex(x):
        return _transposed(ctx.formula("cholesky_factor(x)", x=x), upper)
    # Only the real part of the diagonal counts.
    imaginary = ctx.call("tril", ctx.call("imag", x), -1)
    factor = matrix_function(ctx, "cholesky_factor(x)", ctx.call("complex", ctx.call("real", x), imaginary))
    return _transposed(factor, upper)


@mapping(functions="cholesky_solve", sample=lambda t: _system_sample(t, "input2", "input"))
def cholesky_solve(ctx: Context, input: Value, input2: Value, upper: bool = False) -> Value:
    adjoint = ctx.call("conj", _transposed(input2))
    first, second = (adjoint, input2) if upper else (input2, adjoint)
    return solve_triangular(ctx, second, solve_triangular(ctx, first, input, upper=False), upper=True)


@mapping(functions="cholesky_inverse", sample=_positive_definite_sample)
def cholesky_inverse(ctx: Context, input: Value, upper: bool = False) -> Value:
    return cholesky_solve(ctx, _identity(ctx, input.shape[-1], None, input), input, upper)


@mapping(functions="torch.linalg.lu_factor_ex", aten="", discrete=True, sample=lambda t: {"A": t.noise(2, 3, 5)})
def lu_factor_ex(ctx: Context, A: Value) -> list[Value]:
    return as_list(ctx.formula("lu_factors(x)", x=require_real(A)))


@aten_form("_lu_with_info linalg_lu_factor linalg_lu_factor_ex")
def _lu(op: Call, input: Traced, *_: object) -> Rewritten:
    """Drops two flags. On the CPU PyTorch always pivots, and `check_errors` only raises for a singular matrix."""
    return "lu_factor_ex", {"A": input}


def _lu_sample(t: Sampler) -> Arguments:
    return {"LU_data": _positive_definite_sample(t)["input"] / 9, "LU_pivots": t.integers(3, 2, 3).int() + 1}


@mapping(functions="lu_unpack", sample=_lu_sample)
def lu_unpack(
    ctx: Context, LU_data: Value, LU_pivots: Value, unpack_data: bool = True, unpack_pivots: bool = True
) -> list[Value]:
    rows = LU_data.shape[-2]
    count = smallest(*LU_data.shape[-2:])
    permutation = lower = upper = ctx.call("zeros", [0], dtype=LU_data.dtype)
    if unpack_pivots:
        unit = _identity(ctx, rows, None, require_real(LU_data))
        permutation = _transposed(ctx.formula("swap_rows(x, pivots)", x=unit, pivots=LU_pivots))
    if unpack_data:
        below = ctx.call("tril", ctx.call("slice", LU_data, -1, None, count), -1)
        lower = ctx.call("add", below, _identity(ctx, rows, count, LU_data))
        upper = ctx.call("triu", ctx.call("slice", LU_data, -2, None, count))
    return [permutation, lower, upper]


@mapping(functions="lu_solve", sample=lambda t: {"input": t.noise(2, 3, 5), **_lu_sample(t)})
def lu_solve(ctx: Context, input: Value, LU_data: Value, LU_pivots: Value) -> Value:
    template = "solve_triangular(lu, solve_triangular(lu, swap_rows(b, pivots), False, True), True, False)"
    return ctx.formula(template, b=input, lu=require_real(LU_data), pivots=LU_pivots)


def _tall_sample(t: Sampler) -> Arguments:
    return {"input": t.noise(2, 5, 3)}


@mapping(functions="geqrf", aten="geqrf transplant::geqrf", discrete=True, sample=_tall_sample)
def geqrf(ctx: Context, input: Value) -> list[Value]:
    return as_list(ctx.formula("householder_factors(x)", x=require_real(input)))


@mapping(functions="ormqr", sample=lambda t: {**_tall_sample(t), "input2": t.noise(2, 3), "input3": t.noise(2, 5, 7)})
def ormqr(
    ctx: Context, input: Value, input2: Value, input3: Value, left: bool = True, transpose: bool = False
) -> Value:
    # The kernel multiplies from the left, so X Q is computed as (Q^T X^T)^T.
    given: Arguments = {"packed": require_real(input), "taus": input2, "x": _transposed(input3, not left)}
    product = ctx.formula("apply_reflections(packed, taus, x, transpose)", transpose=transpose == left, **given)
    return _transposed(product, not left)


@mapping(
    functions="torch.linalg.householder_product",
    aten="linalg_householder_product",
    sample=lambda t: {**_tall_sample(t), "tau": t.noise(2, 3)},
)
def householder_product(ctx: Context, input: Value, tau: Value) -> Value:
    return ormqr(ctx, input, tau, _identity(ctx, input.shape[-2], input.shape[-1], input))


@mapping(functions="torch.linalg.qr", aten="linalg_qr", discrete=True, sample=lambda t: {"A": t.noise(2, 5, 3)})
def qr(ctx: Context, A: Value, mode: Literal["reduced", "complete", "r"] = "reduced") -> list[Value]:
    packed, taus = geqrf(ctx, A)
    count = A.shape[-2] if mode == "complete" else smallest(*A.shape[-2:])
    r = ctx.call("triu", ctx.call("slice", packed, -2, None, count))
    if mode == "r":
        return [ctx.call("zeros", [0], dtype=A.dtype), r]
    return [ormqr(ctx, packed, taus, _identity(ctx, A.shape[-2], count, A)), r]

"""Factorizations and functions of matrices, in Keras and with TFLite's builtins."""

import pytest
import torch
from helpers.conversion_checks import Net, converted, function
from torch import linalg, nn

import transplant


def triangular(x):
    a, b = x @ x.mT + torch.eye(x.shape[1]), x[:1, :, :2]
    lower = linalg.cholesky(a)
    return (
        linalg.cholesky(a.triu(), upper=True),
        torch.cholesky_solve(b, lower),
        torch.cholesky_inverse(lower.mT, upper=True),
        *torch.triangular_solve(x, a[0], transpose=True),
        linalg.solve_triangular(a, b.mT, upper=False, left=False, unitriangular=True),
    )


def pivoted(x):
    square = linalg.lu_factor(x[..., :3])
    unpacked = [torch.lu_unpack(*linalg.lu_factor(matrices)) for matrices in (x, x.mT)]
    return unpacked, torch.lu_solve(x[:1], *square), linalg.lu_factor_ex(x * torch.tensor([1, 0, 1, 1, 1]))


def reflected(x):
    packed = torch.geqrf(x.mT)
    products = torch.ormqr(*packed, x.mT), torch.ormqr(*packed, x, left=False), linalg.householder_product(*packed)
    return packed, products, torch.geqrf(x.triu()), linalg.qr(x), linalg.qr(x.mT, "complete")


def iterated(x):
    exponentials = [(x[..., :3] * scale).matrix_exp() for scale in (0.01, 5)]
    repeated = torch.cat([x, x], 1)
    return exponentials, linalg.svdvals(x), x.mT.pinverse(), linalg.pinv(repeated, rtol=1e-4), x.norm("nuc", (1, 2))


@pytest.mark.parametrize("run", [triangular, pivoted, reflected, iterated])
def test_with_a_dynamic_batch(run, tmp_path):
    torch.manual_seed(0)
    result = converted(function(run), torch.randn(2, 3, 5), shapes=[("batch", 3, 5)], on=[torch.randn(7, 3, 5)])
    result.save(tmp_path / "model.tflite")


def test_with_dynamic_matrices(tmp_path):
    torch.manual_seed(0)
    model = function(lambda x: (linalg.pinv(x), linalg.svdvals(x), linalg.cholesky(x @ x.mT + torch.eye(x.shape[0]))))
    result = converted(model, torch.randn(3, 9), shapes=[("rows", 9)], on=[torch.randn(14, 9)])
    result.save(tmp_path / "model.tflite")


def test_gradients():
    def run(m, x):
        w = m.weight
        parts = w.matrix_exp(), w.pinverse(), linalg.cholesky(w @ w.T), linalg.qr(w)[0], linalg.lu_factor(w)[0]
        return x @ sum(parts) * linalg.svdvals(w)

    torch.manual_seed(0)
    converted(Net(run, weight=nn.Parameter(torch.randn(3, 3) + torch.eye(3))), torch.randn(2, 3)).check_gradients()


def test_complex_qr_is_refused():
    with pytest.raises(transplant.UnsupportedError, match="Only real matrices"):
        transplant.convert(function(lambda x: linalg.qr(torch.complex(x, x))), (torch.randn(2, 3, 3),))

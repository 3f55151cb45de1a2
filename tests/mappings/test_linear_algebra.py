"""Inverses, determinants and linear systems."""

import pytest
import torch
from helpers.conversion_checks import Net, converted, function
from torch import nn

import transplant


def matrices(count, size):
    """Well conditioned, with a zero where elimination would begin, so that rows must be swapped."""
    torch.manual_seed(count)
    x = torch.randn(count, size, size) / 4 + 2 * torch.eye(size).roll(1, 0)
    x[:, 0, 0] = size == 1
    return x


def everything(a):
    vectors = a.sum(1)
    solved = [torch.linalg.solve(a, it) for it in (vectors, vectors[0], a.mT[..., :2], a[:1] * 3)]
    return a.inverse(), a.det(), *a.slogdet(), a.logdet(), *solved, torch.linalg.solve(a, a[:, :2] + 1, left=False)


@pytest.mark.parametrize("size", [1, 3, 4])
def test_in_keras_and_with_tflites_builtins(size, tmp_path):
    result = converted(function(everything), matrices(2, size), shapes=[("batch", size, size)], on=[matrices(5, size)])
    result.save(tmp_path / "model.tflite")


def test_the_determinant_of_a_singular_matrix(tmp_path):
    x = torch.tensor([[[0.0, 1, 2], [0, 3, 4], [0, 5, 7]], [[1, 2, 0], [4, -1, 2], [3, 1, 5]]])
    converted(function(lambda a: (a.det(), *a.slogdet())), x).save(tmp_path / "model.tflite")


def test_an_invertible_convolution_trains():
    def run(m, x):
        return nn.functional.conv2d(x, m.weight.inverse()[..., None, None]) + m.weight.slogdet()[1]

    converted(Net(run, weight=nn.Parameter(matrices(1, 3)[0])), torch.randn(2, 3, 5, 7)).check_gradients()


def test_a_size_that_decides_between_vectors_and_matrices_is_refused():
    with pytest.raises(transplant.UnsupportedError, match="size"):
        transplant.convert(function(torch.linalg.solve), (matrices(2, 3), matrices(1, 3)[0]), [("batch", 3, 3), None])

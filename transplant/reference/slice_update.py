"""The PyTorch side of the spec's function `update_slice`, with which a fixed cache is updated."""

import torch
from torch import Tensor


def update_slice(input: Tensor, values: Tensor, start: Tensor, dim: int) -> Tensor:
    """Returns `input` with `values` written along `dim`, from the position in the scalar `start` on. They must fit."""
    return input.index_copy(dim, start + torch.arange(values.shape[dim]), values)

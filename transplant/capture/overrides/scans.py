"""Computes `associative_scan` in rounds that keep every shape, so that a dynamic length becomes one loop.

Each round combines every element with the one at some distance before it, and the next round doubles that distance:

    start         a    b     c      d
    distance 1    a    ab    bc     cd
    distance 2    a    ab    abc    abcd

A length of n takes log2(n) rounds. The loop itself is `associative_scan` in `control/python/plain_python.py`.
"""

from collections.abc import Callable
from typing import TypeVar, cast

import torch
from torch import Tensor

from transplant._support.torch_private import pytree
from transplant.capture.overrides.vectorized import vmap_traced
from transplant.capture.trace.custom_ops import SymbolicLength

Tree = TypeVar("Tree")  # a tensor, or nested lists, tuples and dicts of tensors


def scanned_length(xs: object, dim: int) -> SymbolicLength:
    """Return the length of the axis that is scanned."""
    return pytree.tree_leaves(xs)[0].shape[dim]


def combine_at_distance(
    combine_fn: Callable[[Tree, Tree], Tree], xs: Tree, dim: int, reverse: bool, distance: SymbolicLength
) -> Tree:
    """Run one round of the scan. The elements that have none at that distance before them stay as they are."""
    inputs, structure = pytree.tree_flatten(xs)
    dim %= inputs[0].ndim  # As in PyTorch, a negative axis refers to the first tensor's rank.
    positions = torch.arange(inputs[0].shape[dim])
    partners = positions + distance if reverse else positions - distance
    has_partner = partners < positions.shape[0] if reverse else partners >= 0
    partners = torch.where(has_partner, partners, positions)
    earlier = pytree.tree_unflatten([x.index_select(dim, partners) for x in inputs], structure)
    with vmap_traced():
        combined = pytree.tree_leaves(torch.vmap(combine_fn, in_dims=dim, out_dims=dim)(earlier, xs))

    def updated(old: Tensor, new: Tensor) -> Tensor:
        return torch.where(has_partner.reshape(-1, *[1] * (old.ndim - dim - 1)), new, old)

    results = [updated(old, new) for old, new in zip(inputs, combined, strict=True)]
    return cast(Tree, pytree.tree_unflatten(results, structure))

"""Runs a few nodes on small float64 tensors, so that a pattern can recognize a function by its values.

Models write the same norm or activation in many ways. Comparing values covers all of them, where matching the structure
would need a rule for each.
"""

import math
from collections.abc import Mapping, Sequence

import torch

from transplant._support.trees import leaves
from transplant.ir import GraphValue, Node
from transplant.reference import torch_forms


def evaluate_nodes(nodes: Sequence[Node], inputs: Mapping[GraphValue, torch.Tensor]) -> torch.Tensor:
    """Runs nodes that are listed in reverse execution order, and returns the result of the first in the list.

    The inputs may have other lengths than the graph says. If PyTorch rejects them, the result is a scalar NaN, which
    equals nothing.
    """
    tensors = dict(inputs)
    try:
        for node in reversed(nodes):
            if node.type == "reshape":
                result: object = _reshape_last_axes(node, tensors[node.arguments["input"]])
            else:
                result = torch_forms.call_function(node.alias, node.resolve(tensors.__getitem__))
            tensors.update(zip(node.outputs, leaves(result, torch.Tensor), strict=False))
    except (RuntimeError, IndexError, TypeError):
        return torch.tensor(math.nan)
    return tensors[nodes[0].outputs[0]]


def _reshape_last_axes(node: Node, tensor: torch.Tensor) -> torch.Tensor:
    """Applies a reshape to a probe, whose leading axes do not have the lengths that the node's `shape` names.

    The patterns include only reshapes that split the last axis in two or merge the last axes, so the probe keeps its
    leading axes.
    """
    new_shape = node.outputs[0].shape
    is_split = len(new_shape) > len(node.arguments["input"].shape)
    leading = len(new_shape) - (2 if is_split else 1)
    return tensor.reshape(*tensor.shape[:leading], *new_shape[leading:])


def random_probe(value: GraphValue, full_axis: int, seed: int) -> torch.Tensor:
    """Returns a small tensor of random numbers that can take the place of `value`.

    `full_axis` and the axes of length 1 keep their lengths. Every other axis gets a length that depends only on its
    distance from the end: 2 for the last axis, 3 for the one before it, and so on. Probes therefore broadcast as the
    real tensors do, and a mix-up of two axes changes the shape.
    """
    rank = len(value.shape)
    shape = [
        length if length == 1 or axis == full_axis % rank else 1 + rank - axis
        for axis, length in enumerate(value.shape)
    ]
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def are_close(first: torch.Tensor, second: torch.Tensor, tolerance: float | torch.Tensor = 1e-9) -> bool:
    """Whether two tensors have the same shape, and differ nowhere by more than the absolute tolerance."""
    return first.shape == second.shape and bool(((first - second).abs() <= tolerance).all())

"""Gives each sparse tensor of a module two dense parts, which export can trace and a converted model can store.

    self.links, a sparse buffer   ->   self.links, a plain attribute that is still sparse
                                       self.links_sparse_indices and self.links_sparse_values, two buffers

The model's code is unchanged, and eager runs still use PyTorch's sparse kernels. In a trace, `overrides/sparse.py`
meets the attribute, and reads the parts in its place.
"""

from collections.abc import Mapping

import torch
from torch import nn

from transplant.checkpoints.sparse import (
    INDICES_SUFFIX,
    VALUES_SUFFIX,
    is_sparse,
    sparse_indices,
    sparse_values,
    with_values,
)


def split_sparse_tensors(model: nn.Module) -> set[torch.dtype]:
    """Split every sparse parameter, buffer and attribute, and return the float dtypes that they had.

    The model is changed in place, but its sparse tensors are not: it gets copies, with floats in float32. The values
    of a parameter are a parameter, and a tensor with several names gets the same parts under each.
    """
    dtypes = set()
    replacements: dict[int, tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = {}
    found = [
        (module, members, name, tensor)
        for module in model.modules()
        for members in (module._parameters, module._buffers, vars(module))
        for name, tensor in members.items()
        if isinstance(tensor, torch.Tensor) and is_sparse(tensor)
    ]
    for module, members, name, tensor in found:
        if id(tensor) not in replacements:
            values = sparse_values(tensor)
            if values.is_floating_point():
                dtypes.add(values.dtype)
            values = values.to("cpu", torch.float32 if values.is_floating_point() else None, copy=True)
            copy = with_values(tensor, values)
            copy.parts_owner = module, name
            if isinstance(tensor, nn.Parameter):
                values = nn.Parameter(values, tensor.requires_grad)
            replacements[id(tensor)] = copy, sparse_indices(copy), values
        copy, indices, values = replacements[id(tensor)]
        is_persistent = members is not vars(module) and name not in module._non_persistent_buffers_set
        del members[name]
        vars(module)[name] = copy
        module.register_buffer(name + INDICES_SUFFIX, indices, is_persistent)
        if members is module._parameters:
            module.register_parameter(name + VALUES_SUFFIX, values)
        else:
            module.register_buffer(
                name + VALUES_SUFFIX, values.detach() if values.requires_grad else values, is_persistent
            )
    return dtypes


def rebuilt_sparse_tensors(model: nn.Module, replaced: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return, by path, a new sparse tensor for each one whose values are among `replaced`. Gradients flow to those."""
    rebuilt = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        for name, member in vars(module).items():
            path = f"{prefix}.{name}".lstrip(".")
            if path + VALUES_SUFFIX in replaced and isinstance(member, torch.Tensor) and is_sparse(member):
                rebuilt[path] = with_values(member, replaced[path + VALUES_SUFFIX])
    return rebuilt


def registered_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Return the indices and values that a module now holds for this tensor, or None if it has not been split.

    During a trace, they are the traced tensors.
    """
    if not hasattr(tensor, "parts_owner"):
        return None
    module, name = tensor.parts_owner
    return getattr(module, name + INDICES_SUFFIX), getattr(module, name + VALUES_SUFFIX)

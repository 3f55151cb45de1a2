"""Defines operators in the namespace `transplant`, for computations that PyTorch would trace only at fixed sizes.

Export records a call of such an operator as a single node, and gets the result's shape from a rule that we write. That
rule can leave the sizes symbolic. The mapping with the operator's name then converts the node.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch

SymbolicLength: TypeAlias = int | torch.SymInt
_library = torch.library.Library("transplant", "FRAGMENT")
REAL_FUNCTIONS: dict[object, Callable[..., object]] = {}  # the `compute` of each operator


def define(
    name: str,
    compute: Callable[..., object],
    shape_rule: Callable[..., object],
    results: str = "Tensor",
    **overloads: str,
) -> Callable[..., Any]:
    """Register the operator `transplant::name` with PyTorch, and return it.

    Args:
        name: The operator's name.
        compute: Computes the results from real tensors on the CPU.
        shape_rule: Takes the same arguments during a trace, and returns empty tensors that are like the results.
        results: The return type, in PyTorch's schema syntax.
        **overloads: The parameters of each overload in that syntax, such as `default="Tensor input, SymInt size"`.
    """
    for overload, parameters in overloads.items():
        full_name = f"{name}.{overload}".removesuffix(".default")
        _library.define(f"{full_name}({parameters}) -> {results}")
        _library.impl(full_name, compute, "CPU")
        torch.library.register_fake(f"transplant::{full_name}", shape_rule, lib=_library)
    operator: Callable[..., Any] = getattr(torch.ops.transplant, name)
    REAL_FUNCTIONS[operator] = compute
    return operator

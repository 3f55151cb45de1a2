"""Operators of our own, which stand in an exported program for what PyTorch would trace only at fixed sizes."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch

SymbolicLength: TypeAlias = int | torch.SymInt
_library = torch.library.Library("transplant", "FRAGMENT")


def define(
    name: str,
    compute: Callable[..., object],
    shape_rule: Callable[..., object],
    results: str = "Tensor",
    **overloads: str,
) -> Callable[..., Any]:
    """Defines `transplant::name`, with each overload's arguments. A mapping of that name takes it up."""
    for overload, arguments in overloads.items():
        full = f"{name}.{overload}".removesuffix(".default")
        _library.define(f"{full}({arguments}) -> {results}")
        _library.impl(full, compute, "CPU")
        torch.library.register_fake(f"transplant::{full}", shape_rule, lib=_library)
    operator: Callable[..., Any] = getattr(torch.ops.transplant, name)
    return operator

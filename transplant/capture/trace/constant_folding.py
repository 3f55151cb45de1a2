"""Computes a tensor that no input, trained weight or dynamic size reaches, so that a condition on it has one side.

torchvision's `Normalize` asks such a condition, and so does a model that keeps a switch in a buffer.
"""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from transplant._support.torch_private import get_proxy_mode, get_proxy_slot, is_fake, outside_export, schema_of

Untrained = Sequence[tuple[torch.Tensor, torch.Tensor]]


class Fixed(NamedTuple):
    numbers: Any  # as `tolist` gives them
    is_stored: bool  # they come from the checkpoint


def fixed_value(tensor: torch.Tensor, stored: Untrained = ()) -> Fixed | None:
    """That of a tensor that export is tracing, where it is the same on every call.

    `stored` pairs each traced tensor that no training changes with the real one.
    """
    mode = get_proxy_mode()
    slot = mode and get_proxy_slot(tensor, mode.tracer, None)
    if not slot and not is_fake(tensor):
        with outside_export():
            return Fixed(tensor.tolist(), is_stored=False)
    if not slot:
        return None
    values = {found.proxy.node: real for traced, real in stored if (found := get_proxy_slot(traced, mode.tracer, None))}
    last, sources, waiting = slot.proxy.node, set(), [slot.proxy.node]
    while waiting:
        node = waiting.pop()
        if node not in values and not _is_fixed_step(node):
            return None
        sources.add(node)
        waiting += [source for source in node.all_input_nodes if source not in sources]
    # The graph is not functional yet, so another reader may have written to one of them through a view.
    if any(_may_write(user) for node in sources for user in node.users if user not in sources):
        return None
    is_stored = bool(sources & values.keys())
    with outside_export():
        for node in sorted(sources - values.keys()):
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), values.get)
            is_constant = node.op == "get_attr"
            values[node] = (
                operator.attrgetter(node.target)(mode.tracer.root) if is_constant else node.target(*args, **kwargs)
            )
        return None if is_fake(values[last]) else Fixed(values[last].tolist(), is_stored)


def _is_fixed_step(node: fx.Node) -> bool:
    if node.op == "get_attr":
        return True
    if getattr(node.target, "namespace", "") != "aten" or torch.Tag.nondeterministic_seeded in node.target.tags:
        return False
    name = schema_of(node.target).name
    return "empty" not in name and (name == "aten::detach_" or not schema_of(node.target).is_mutable)


def _may_write(node: fx.Node) -> bool:
    schema = schema_of(node.target)
    if schema is None or schema.is_mutable:
        return schema is None or schema.name != "aten::detach_"
    return any(argument.alias_info for argument in schema.arguments) and any(map(_may_write, node.users))

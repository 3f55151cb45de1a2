"""Wraps the private names through which PyTorch saves and loads a state_dict. It does not import torch itself.

A state_dict carries the version of each module in a hidden attribute. Old checkpoints load correctly only with
it, because a module's `_load_from_state_dict` uses it to upgrade them.
"""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from torch import nn

StateValue = TypeVar("StateValue")
# Maps the path of a module to what its `_load_from_state_dict` gets as `local_metadata`, such as {"version": 2}.
Versions = Mapping[str, object]
VERSIONS_ATTRIBUTE = "_metadata"


def load_hooks_of(module: "nn.Module") -> list[Callable[..., object]]:
    """Return the hooks that run before and after one module's tensors are loaded."""
    before = [getattr(wrapper, "hook", wrapper) for wrapper in module._load_state_dict_pre_hooks.values()]
    return [*before, *module._load_state_dict_post_hooks.values()]


def versions_of(state: object) -> Versions | None:
    """Return the module versions that a state_dict carries, or None if it has none."""
    return getattr(state, VERSIONS_ATTRIBUTE, None)


def with_versions(state: OrderedDict[str, StateValue], versions: Versions | None) -> OrderedDict[str, StateValue]:
    """Attach module versions to a state_dict in place, unless they are None, and return the state_dict."""
    if versions is not None:
        setattr(state, VERSIONS_ATTRIBUTE, versions)
    return state

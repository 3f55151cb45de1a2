"""The private names through which PyTorch saves and loads a state_dict."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

Entry = TypeVar("Entry")
Versions = Mapping[str, object]  # By the path of a module: what its `_load_from_state_dict` gets as `local_metadata`.
VERSIONS_ATTRIBUTE = "_metadata"


def load_hooks_of(module: Any) -> list[Callable[..., object]]:
    """The hooks that run before and after one module's tensors are loaded."""
    before = [getattr(wrapper, "hook", wrapper) for wrapper in module._load_state_dict_pre_hooks.values()]
    return [*before, *module._load_state_dict_post_hooks.values()]


def versions_of(state: object) -> Versions | None:
    return getattr(state, VERSIONS_ATTRIBUTE, None)


def with_versions(state: OrderedDict[str, Entry], versions: Versions | None) -> OrderedDict[str, Entry]:
    if versions is not None:
        setattr(state, VERSIONS_ATTRIBUTE, versions)
    return state

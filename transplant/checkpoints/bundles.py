"""Finds the sets of weights in whatever was saved: a state_dict, a training bundle or a whole model."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from types import ModuleType
from typing import Any, NamedTuple

import torch

from transplant._support.state_dict_private import VERSIONS_ATTRIBUTE, versions_of
from transplant.checkpoints.pickled_arrays import as_array
from transplant.checkpoints.pickled_tensors import as_tensor
from transplant.checkpoints.pickles import Inert, entries
from transplant.checkpoints.storage import Unreadable, stand_in

Tensors = dict[str, torch.Tensor]

_MAX_BUNDLE_DEPTH = 16
# Shared parts are listed under each of their names, so a small file could spell out endless names.
_MAX_NAME_CHARACTERS = 30_000_000
_SCALARS = (str, bytes, int, float, type(None), type, ModuleType)


class Others(NamedTuple):
    """What a state_dict holds beside tensors, as it was pickled. `plain_value` rebuilds each part."""

    entries: Mapping[str, object] = {}
    versions: object = None


class Contents:
    """The `sets` of weights under `root` by their dotted keys and, where it was really unpickled, its `modules`.

    `others` holds what each set has beside its tensors.
    """

    def __init__(self, root: object) -> None:
        self.sets: dict[str, Tensors] = {}
        self.others: dict[str, Others] = {}
        self.modules: dict[str, torch.nn.Module] = {}
        self._characters = 0
        entered: dict[int, Any] = {}
        waiting = deque([("", root, 0)])
        while waiting:
            name, node, depth = waiting.popleft()
            attributes = _attributes(node)
            if isinstance(node, torch.nn.Module):
                self.modules[name] = node
                state = node.state_dict()
                self._add(name, state.items(), versions_of(state))
            elif "_modules" in attributes and "_parameters" in attributes:
                self._add(name, self._module_state(node))
            elif not ("param_groups" in attributes and "state" in attributes):  # an optimizer
                self._add(name, attributes.items(), _versions(node))
                if id(node) not in entered and depth < _MAX_BUNDLE_DEPTH:
                    entered[id(node)] = node
                    children = [*attributes.items(), *enumerate(_elements(node))]
                    children = [(key, part) for key, part in children if not is_extra_state(str(key))]
                    waiting.extend(
                        (self._join(name, key), part, depth + 1) for key, part in children if _may_hold(part)
                    )

    def _join(self, name: str, key: object) -> str:
        joined = f"{name}.{key if isinstance(key, str | int) else '?'}".removeprefix("." * (not name))
        self._characters += len(joined) + 20
        if self._characters > _MAX_NAME_CHARACTERS:
            raise ValueError("its parts hold one another without end, or are millions")
        return joined

    def _add(self, name: str, values: Iterable[tuple[object, object]], versions: object = None) -> None:
        tensors, arrays, named = {}, {}, {key: value for key, value in values if isinstance(key, str)}
        for key, value in named.items():
            if not isinstance(value, _SCALARS):
                self._join(name, key)  # which counts
                try:
                    tensor = as_tensor(value)
                except Unreadable as problem:
                    tensor = stand_in(problem.kind)
                if tensor is not None:
                    tensors[key] = tensor
                elif not is_extra_state(key) and (array := as_array(value)) is not None:
                    arrays[key] = array
        # Beside tensors, an array under a plain name is a log or a statistic.
        tensors |= {key: array for key, array in arrays.items() if "." in key or not tensors}
        if tensors:
            while name in self.sets:  # {"a.b": ...} beside {"a": {"b": ...}}
                name = self._join(name, "again")
            self.sets[name] = tensors
            self.others[name] = Others({key: value for key, value in named.items() if key not in tensors}, versions)

    def _module_state(self, root: object) -> Iterator[tuple[str, object]]:
        """What state_dict() would list, for a module whose class was never loaded."""
        waiting = [("", root)]
        while waiting:
            prefix, module = waiting.pop()
            attributes = entries(module)
            transient = {
                key for key in _elements(attributes.get("_non_persistent_buffers_set")) if isinstance(key, str)
            }
            for key, value in (entries(attributes.get("_parameters")) | entries(attributes.get("_buffers"))).items():
                if key not in transient:
                    yield self._join(prefix, key), value
            children = entries(attributes.get("_modules")).items()
            waiting.extend((self._join(prefix, key), child) for key, child in reversed(children))


def is_extra_state(key: str) -> bool:
    """Whether the key holds what a module's `get_extra_state` returned."""
    return key.rpartition(".")[2] == "_extra_state"


def _versions(node: object) -> object:
    return entries(node.state).get(VERSIONS_ATTRIBUTE) if isinstance(node, Inert) else versions_of(node)


def _attributes(node: object) -> Mapping[object, object]:
    if isinstance(node, Inert):
        return entries(node)
    return node if isinstance(node, Mapping) else getattr(node, "__dict__", {})


def _elements(node: object) -> Iterable[object]:
    if not isinstance(node, Inert):
        return node if isinstance(node, list | tuple) else ()
    if node.args and node.name.endswith(".set"):
        return _elements(node.args[0])
    return node.elements or (() if entries(node) else node.args or ())  # a named tuple's fields are arguments


def _may_hold(node: object) -> bool:
    if isinstance(node, Inert):
        return not node.name.startswith(("torch._utils.", "torch._tensor.", "numpy."))
    if isinstance(node, list | tuple | dict):  # logs of numbers can be long
        return not all(isinstance(part, _SCALARS) for part in (node.values() if isinstance(node, dict) else node))
    return not isinstance(node, (*_SCALARS, torch.Tensor))

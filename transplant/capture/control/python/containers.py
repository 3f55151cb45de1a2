"""Looks things up in Python's containers by a dynamic number or text, and in lists that a loop has filled.

A dynamic number has no hash that could agree with the hash of its value. So a lookup compares it with each key in turn,
and each comparison is a branch.
"""

from collections import deque
from collections.abc import Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any

import torch
from torch import Tensor, nn

from transplant.capture.control.path_explorer import PathExplorer
from transplant.capture.control.python.builtins import is_dynamic
from transplant.capture.control.python.sequences import FIX_THE_LENGTH, counted
from transplant.capture.control.python.tensor_lists import has_run
from transplant.capture.control.python.text import ComparedText
from transplant.capture.control.signals import Refusal
from transplant.capture.control.symbolic.guards import expression_of

_MAPPINGS = (Mapping, nn.ModuleDict, nn.ParameterDict)
_HASHED = (*_MAPPINGS, set, frozenset, KeysView)
CONTAINERS = (*_HASHED, list, tuple, deque, range, ValuesView, nn.ModuleList, nn.Sequential, nn.ParameterList)
HARMLESS_ON_A_RUN = ("append", "extend", "copy", "clear")
_ABSENT = object()


class Container:
    def __init__(self, explorer: PathExplorer, held: Any) -> None:
        self.explorer, self.held = explorer, held

    def __contains__(self, key: Any) -> bool:
        if has_run(self.held):
            raise Refusal("searches a list of dynamic length", FIX_THE_LENGTH)
        key = key.thing if isinstance(key, ComparedText) else key
        if isinstance(self.held, range) and isinstance(key, torch.SymInt) and self.held:
            ends = self.held[0], self.held[-1]
            return bool((key >= min(ends)) & (key <= max(ends)) & ((key - ends[0]) % abs(self.held.step) == 0))
        return self._equal_key(key) is not _ABSENT if self.needs_comparisons(key) else key in self.held

    def needs_comparisons(self, key: object) -> bool:
        keys = [key, list(self.held)] if isinstance(self.held, _HASHED) or self.explorer.texts else [key]
        return is_dynamic(keys) or self.explorer.texts.are_in(keys)

    def _equal_key(self, key: object) -> object:
        return next((own for own in self.held if self.explorer.texts.equal(key, own)), _ABSENT)

    def stored_key(self, key: object) -> object:
        """The mapping's own key that equals this one, or else this one."""
        found = self._equal_key(key) if self.needs_comparisons(key) else _ABSENT
        return key if found is _ABSENT else found

    def __setitem__(self, key: object, item: object) -> None:
        self.held[self.stored_key(key) if isinstance(self.held, _MAPPINGS) else key] = item

    def __getitem__(self, key: Any) -> object:
        held = self.held
        if isinstance(held, _MAPPINGS):
            return held[self.stored_key(key)]
        key = key.item() if isinstance(key, Tensor) else key
        if has_run(held):
            return counted(held)[key]  # type: ignore[index]
        if not isinstance(key, torch.SymInt):
            return held[key]
        is_table = _are_alike(held) or all(type(item) is int for item in held)
        is_caught = any(handler.catches(IndexError()) for handler in self.explorer.handlers)
        if is_table and not is_caught and not isinstance(held[0], Tensor):
            return torch.tensor(held)[key].item()
        if is_table and not is_caught:
            chosen = self.explorer.selected(list(held), lambda: torch.stack(list(held))[key])
            if chosen is not None:
                return chosen
        may_be_negative = not self.explorer.known(key >= 0)
        for index, item in enumerate(held):
            if (key == index) | (may_be_negative and key == index - len(held)):
                return item
        raise IndexError("list index out of range")


class DistinctItems:
    """What `set` gives for dynamic numbers. It can be counted, searched and walked through."""

    def __init__(self, items: Iterable[object]) -> None:
        self.items: list[object] = []
        for item in items:
            if item not in self.items:
                self.items.append(item)

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[object]:
        return iter(self.items)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, set | frozenset | DistinctItems)
            and len(other) == len(self)
            and all(x in self.items for x in other)
        )

    __hash__ = None  # type: ignore[assignment]


def _are_alike(items: Iterable[object]) -> bool:
    kinds = {(x.dtype, *map(expression_of, x.shape)) if isinstance(x, Tensor) else None for x in items}
    return len(kinds) == 1 and None not in kinds

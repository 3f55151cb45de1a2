"""The Python objects that a piece of the model's code can change: how to put them back, and where two runs differ."""

import collections
import copy
import types
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from transplant.capture.control.python.tensor_lists import TensorList, has_run
from transplant.capture.control.signals import Unmergeable
from transplant.capture.control.symbolic.guards import expression_of
from transplant.capture.control.symbolic.numbers import NUMBERS, dtype_of
from transplant.capture.module.reachability import (
    ArrayContainer,
    Contents,
    MutableContainer,
    Reachable,
    SequenceContainer,
    Snapshot,
    are_identical,
)

Path = tuple[Any, ...]  # a holder's key, and then the keys within
_OPAQUE = (nn.Module, Tensor, type, types.ModuleType, types.FunctionType, types.MethodType, *NUMBERS)
_ATTRIBUTES = object()  # the key of an object's attributes, among its items
VALUE = ("value",)  # the key of what the code gives


def key_of(owner: object, keys: object = None) -> tuple[int, str]:
    return id(owner), str(keys)


class Heap(Snapshot):
    """`names` are the variables of the running function."""

    def __init__(self, names: dict[str, object], *others: object) -> None:
        self.names = names
        reach = Reachable(*(thing for name, thing in names.items() if name != "__builtins__"), *others)
        containers = [*reach.containers, *ArrayContainer.of(reach), MutableContainer(names, "")]
        self.containers = {key_of(holder.owner, holder.keys): holder for holder in containers}
        self.iterators = reach.iterators
        self.tensors = reach.tensors
        super().__init__(self.containers.values())

    def holds(self, thing: object) -> bool:
        """Whether the object was there when the heap was read."""
        return key_of(thing) in self.containers or key_of(getattr(thing, "__dict__", None)) in self.containers

    def state(self, value: object = None) -> "State":
        return State({**{key: holder.read() for key, holder in self.containers.items()}, VALUE: {0: value}}, self)

    def write(self, state: "State") -> None:
        for key, holder in self.containers.items():
            if not are_identical(holder.read(), state.contents[key]):
                holder.write(state.contents[key])


@dataclass(frozen=True)
class State:
    """What the heap held at one time. Objects that were made since are not changed again, so they need no copy."""

    contents: dict[object, Contents]
    heap: Heap
    copies: tuple[object, ...] = ()  # made by `put`
    copied: dict[tuple[int, str], Contents] = field(default_factory=dict)

    @property
    def value(self) -> Any:
        return self.contents[VALUE][0]

    def tensors(self) -> list[Tensor]:
        changed = [held for key, held in self.contents.items() if key == VALUE or not self._is_as_before(key)]
        new = (thing for held in changed for name, thing in held.items() if name != "__builtins__")
        return list({id(tensor): tensor for tensor in (*self.heap.tensors, *Reachable(*new).tensors)}.values())

    def _is_as_before(self, key: Any) -> bool:
        return are_identical(self.contents[key], self.heap.contents[self.heap.containers[key]])

    def parts(self, thing: Any) -> Contents | None:
        """None for what cannot be taken apart."""
        if isinstance(thing, _OPAQUE):
            return None
        own = self.contents.get(key_of(thing), self.copied.get(key_of(thing)))
        if own is None and isinstance(thing, list | tuple | collections.deque):
            own = dict(enumerate(thing))
        elif own is None and isinstance(thing, slice):
            own = dict(enumerate((thing.start, thing.stop, thing.step)))
        elif own is None and isinstance(thing, dict):
            own = MutableContainer(thing, "").read()
        attributes = getattr(thing, "__dict__", None)
        return {**(own or {}), _ATTRIBUTES: attributes} if attributes else own

    def get(self, path: Path) -> Any:
        thing = self.contents[path[0]][path[1]]
        for key in path[2:]:
            thing = (self.parts(thing) or {})[key]
        return thing

    def put(self, path: Path, new: Any) -> "State":
        """A path of one key stands for all items of a list."""
        copies: list[object] = []

        def within(thing: object, keys: Path) -> object:
            if not keys:
                return new
            parts = self.parts(thing) or {}
            copies.append(_rebuilt(thing, parts | {keys[0]: within(parts.get(keys[0]), keys[1:])}))
            return copies[-1]

        held = self.contents[path[0]]
        held = held | {path[1]: within(held.get(path[1]), path[2:])} if path[1:] else dict(enumerate(new))
        return replace(self, contents=self.contents | {path[0]: held}, copies=(*self.copies, *copies))

    def with_copies_read(self) -> "State":
        """For a state that goes into the heap, where the model may change the copies."""
        held = [part for made in self.copies for part in (made, getattr(made, "__dict__", None))]
        read = {
            key_of(part): dict(part if isinstance(part, dict) else enumerate(part))
            for part in held
            if isinstance(part, dict | list)
        }
        return replace(self, copied=read)

    def items(self, path: Path) -> list[object]:
        return list((self.parts(self.get(path)) or {} if path[1:] else self.contents[path[0]]).values())

    def with_items(self, path: Path, items: list[object]) -> "State":
        return self.put(path, tuple(items) if path[1:] and isinstance(self.get(path), tuple) else items)

    def without(self, names: Collection[str]) -> "State":
        key = key_of(self.heap.names)
        kept = {name: thing for name, thing in self.contents[key].items() if name not in names}
        return replace(self, contents=self.contents | {key: kept})

    def names_unlike(self, other: "State") -> set[str]:
        mine, theirs = (state.contents[key_of(self.heap.names)] for state in (self, other))
        return {name for name in mine.keys() | theirs.keys() if mine.get(name, ...) is not theirs.get(name, ...)}


def _rebuilt(thing: Any, parts: Contents) -> object:
    attributes: Any = parts.pop(_ATTRIBUTES, None)
    if isinstance(thing, slice):
        return slice(*parts.values())
    if isinstance(thing, tuple):
        return tuple.__new__(type(thing), parts.values()) if hasattr(thing, "_make") else type(thing)(parts.values())
    twin = copy.copy(thing)
    if isinstance(thing, dict | list | collections.deque):
        (MutableContainer if isinstance(thing, dict) else SequenceContainer)(twin, "").write(parts)
    if attributes:
        vars(twin).update(attributes)
    return twin


class Difference(NamedTuple):
    """Two tensors or numbers. Or, before those of its columns, two lists that are each made one `TensorList`."""

    path: Path
    one: Any
    other: Any


class Comparison:
    """Iterating gives the differences, or raises `Unmergeable`. `once` keeps its verdicts for later runs."""

    def __init__(self, one: State, other: State, once: Callable[[Callable[[], bool]], bool]) -> None:
        self.states, self.once = (one, other), once
        self.seen: set[tuple[int, int]] = set()
        self.mutable: list[tuple[Path, object, object]] = []  # the pairs of different objects that were taken apart

    def __iter__(self) -> Iterator[Difference]:
        first, second = self.states
        for key, one in first.contents.items():
            other = second.contents[key]
            if not are_identical(one, other) or any(thing is made for made in first.copies for thing in one.values()):
                is_list = isinstance(first.heap.containers.get(key), SequenceContainer)  # type: ignore[call-overload]
                yield from self._of_parts((key,), one, other, is_list)

    def _of_parts(self, path: Path, one: Contents, other: Contents, is_list: bool) -> Iterator[Difference]:
        lists = list(one.values()), list(other.values())
        if is_list and any(map(has_run, lists)) and all(lists):
            runs = TensorList.of(lists[0]).aligned_with(TensorList.of(lists[1]))
            yield Difference(path, *runs)
            yield from self._of((*path, 0), *runs)
            return
        if is_list and len(one) != len(other):
            raise self._unlike(path, "lists of different lengths", max(lists, key=len))
        for key in [*one, *(key for key in other if key not in one)]:
            if key not in one or key not in other:
                raise self._unlike((*path, key), "something in one case, and nothing in the other", other.get(key))
            yield from self._of((*path, key), one[key], other[key])

    def _of(self, path: Path, one: Any, other: Any) -> Iterator[Difference]:
        if one is other and not any(one is made for made in self.states[0].copies):
            return
        if isinstance(one, Tensor) and isinstance(other, Tensor):
            if (one.ndim, one.dtype) != (other.ndim, other.dtype):
                raise self._unlike(path, f"{_described(one)} and {_described(other)}")
            yield Difference(path, one, other)
        elif isinstance(one, NUMBERS) and isinstance(other, NUMBERS):
            if (dtype_of(one) == torch.bool) != (dtype_of(other) == torch.bool):
                raise self._unlike(path, "a bool and a number")
            if not self.once(lambda: dtype_of(one) == dtype_of(other) and expression_of(one) == expression_of(other)):
                yield Difference(path, one, other)
        elif type(one) is not type(other):
            raise self._unlike(path, f"{_described(one)} and {_described(other)}")
        elif None in (parts := [state.parts(thing) for state, thing in zip(self.states, (one, other), strict=True)]):
            if not (np.array_equal(one, other) if isinstance(one, np.ndarray) else one == other):
                raise self._unlike(path, f"two different {type(one).__name__} objects")
        elif (pair := (id(one), id(other))) not in self.seen:  # an object may hold itself
            self.seen.add(pair)
            if not isinstance(one, tuple | slice):
                self.mutable.append((path, one, other))
            yield from self._of_parts(path, parts[0] or {}, parts[1] or {}, isinstance(one, list | tuple))
            self.seen.remove(pair)

    def _unlike(self, path: Path, kinds: str, sample: object = None) -> Unmergeable:
        holder = self.states[0].heap.containers.get(path[0])
        name = "the result" if holder is None else f"'{holder.path_of(path[1]) if path[1:] else holder.path}'"
        return Unmergeable(f"{name if name != repr('') else 'a list'} is {kinds}", path, sample)


def _described(thing: object) -> str:
    if isinstance(thing, Tensor):
        return f"a tensor of {thing.ndim} axes in {str(thing.dtype).removeprefix('torch.')}"
    return "None" if thing is None else "a number" if isinstance(thing, NUMBERS) else f"a {type(thing).__name__}"

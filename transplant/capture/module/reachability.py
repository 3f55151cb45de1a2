"""Finds everything that a module's `forward` can change, so that a change can be seen and undone.

That is what the module holds, and what its hooks and methods reach through closures and globals.
"""

import collections
import functools
import io
import sys
import types
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import nn
from torch.nn.utils import parametrize

from transplant._support import torch_private
from transplant.capture import locations
from transplant.capture.state.sentinels import Sentinel

Contents = dict[Any, object]
TensorOrArray: TypeAlias = torch.Tensor | np.ndarray
_ATOMS = (int, float, complex, str, bytes, type(None), torch.dtype, torch.device)
_TRANSPARENT = ("_modules", "_parameters", "_buffers")


@dataclass(eq=False)
class MutableContainer:
    """A dict, or some of its keys. Its subclasses hold things in other ways."""

    owner: Any
    path: str
    keys: Iterable[str] | None = None

    def read(self) -> Contents:
        if not dict.__len__(self.owner):
            return {}
        items = dict(self._base.items(self.owner))
        return items if self.keys is None else {key: items[key] for key in self.keys if key in items}

    def write(self, contents: Contents) -> None:
        for key in self.read():
            self._base.__delitem__(self.owner, key)
        for key, thing in contents.items():
            self._base.__setitem__(self.owner, key, thing)

    def path_of(self, key: object) -> str:
        return self.path if key in _TRANSPARENT else f"{self.path}.{key}".lstrip(".")

    @property
    def _base(self) -> Any:
        """A subclass's own methods may compute or forbid things."""
        return collections.OrderedDict if isinstance(self.owner, collections.OrderedDict) else dict


class SequenceContainer(MutableContainer):
    """A list, a deque or a set."""

    def read(self) -> Contents:
        return dict(enumerate(self.owner))

    def write(self, contents: Contents) -> None:
        self.owner.clear()
        (self.owner.update if isinstance(self.owner, set) else self.owner.extend)(contents.values())

    def path_of(self, key: object) -> str:
        return f"{self.path}[{key}]"


class AttributeContainer(MutableContainer):
    """Those that no writable dict holds: of a class, of a closure's cell, or in slots."""

    def read(self) -> Contents:
        if isinstance(self.owner, type):
            return {key: thing for key, thing in vars(self.owner).items() if not key.startswith("_abc_")}
        try:
            return {key: getattr(self.owner, key) for key in self.keys or () if hasattr(self.owner, key)}
        except ValueError:  # an empty cell
            return {}

    def write(self, contents: Contents) -> None:
        now = self.read()
        for key in now.keys() - contents.keys():
            delattr(self.owner, key)
        for key in (key for key, thing in contents.items() if now.get(key, self) is not thing):
            setattr(self.owner, key, contents[key])

    def path_of(self, key: object) -> str:
        return self.path if key == "cell_contents" else super().path_of(key)


class ArrayContainer(MutableContainer):
    """The numbers in a NumPy array. `read` gives the same copy of them for as long as they do not change."""

    def __init__(self, owner: np.ndarray, path: str) -> None:
        super().__init__(owner, path, ["numbers"])
        self._copies: list[np.ndarray] = []

    @staticmethod
    def of(reach: "Reachable") -> list["ArrayContainer"]:
        arrays = {path: memory for path, memory in reach.memory.items() if isinstance(memory, np.ndarray)}
        return [ArrayContainer(array, path) for path, array in arrays.items() if is_plain(array)]

    def read(self) -> Contents:
        known = next((copy for copy in self._copies if same_numbers(copy, self.owner)), None)
        if known is None:
            self._copies.append(known := self.owner.copy())
        return {"numbers": known}

    def write(self, contents: Contents) -> None:
        self.owner[...] = contents["numbers"]

    def path_of(self, key: object) -> str:
        return self.path


class Reachable:
    """The `containers` and the tensors and arrays, by their paths, that running a module can reach."""

    def __init__(self, *roots: object) -> None:
        self.containers: list[MutableContainer] = []
        self.memory: dict[str, TensorOrArray] = {}
        self._seen: dict[int, object] = {}
        self._waiting = collections.deque[tuple[str, object]](("", root) for root in roots)
        self._names = {
            "forward",
            "__call__",
            "__enter__",
            "__exit__",
        }  # that some reachable code spells; other methods never run
        self._methods: dict[str, list[object]] = collections.defaultdict(list)
        while self._waiting:
            path, thing = self._waiting.popleft()
            if isinstance(thing, (Sentinel, *_ATOMS)) or id(thing) in self._seen:
                continue
            self._seen[id(thing)] = thing
            if type(thing) in (dict, collections.OrderedDict) and not thing:  # A module has a dozen empty hook dicts.
                self.containers.append(MutableContainer(thing, path))
            else:
                self._waiting.extend(self._inside(path, thing))

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [thing for thing in self._seen.values() if isinstance(thing, torch.Tensor)]

    @property
    def iterators(self) -> set[int]:
        found = {key: thing for key, thing in self._seen.items() if hasattr(type(thing), "__next__")}
        return {key for key, thing in found.items() if not isinstance(thing, io.IOBase)}

    def instances(self, kinds: tuple[type, ...]) -> list[object]:
        return [thing for thing in self._seen.values() if isinstance(thing, kinds)]

    def _held(self, holder: MutableContainer) -> Iterator[tuple[str, object]]:
        self.containers.append(holder)
        return ((holder.path_of(key), thing) for key, thing in holder.read().items() if not isinstance(thing, _ATOMS))

    def _inside(self, path: str, thing: object) -> Iterator[tuple[str, object]]:
        if thing is sys.modules:  # Putting it back would undo imports, and many modules cannot be imported twice.
            return
        match thing:
            case torch.Tensor() | np.ndarray():
                self.memory[path + "'" * (path in self.memory)] = thing
            case dict():
                yield from self._held(MutableContainer(thing, path))
            case list() | set() | collections.deque():
                yield from self._held(SequenceContainer(thing, path))
            case tuple():
                yield from ((f"{path}[{place}]", item) for place, item in enumerate(thing))
            case types.MethodType() | types.BuiltinMethodType() | staticmethod() | classmethod():
                yield from ((path, getattr(thing, part, None)) for part in ("__self__", "__func__"))
            case property():
                yield from ((path, accessor) for accessor in (thing.fget, thing.fset))
            case functools.partial():
                yield from ((path, part) for part in (thing.func, thing.args, thing.keywords))
            case types.FunctionType():
                yield from self._of_function(thing)
            case type() if _is_users(thing):
                yield from self._of_class(thing)
        if isinstance(thing, nn.Module | types.SimpleNamespace) or (_is_users(type(thing)) and _is_instance(thing)):
            slots = [
                key
                for kind in type(thing).__mro__
                if "__slots__" in vars(kind)
                for key, slot in vars(kind).items()
                if isinstance(slot, types.MemberDescriptorType)
            ]
            slots += ["__class__"] * (isinstance(thing, nn.Module) and parametrize.is_parametrized(thing))
            yield from self._held(AttributeContainer(thing, path, slots)) if slots else ()
            yield from [(path, getattr(thing, "__dict__", None)), *((path, kind) for kind in type(thing).__mro__)]

    def _of_class(self, kind: type) -> Iterator[tuple[str, object]]:
        self.containers.append(holder := AttributeContainer(kind, kind.__name__))
        for name, thing in holder.read().items():
            if name in self._names:
                yield holder.path_of(name), thing
            else:
                self._methods[name].append(thing)

    def _of_function(self, function: types.FunctionType) -> Iterator[tuple[str, object]]:
        code = function.__code__
        if not locations.is_users(code.co_filename):
            yield code.co_name, getattr(function, "__wrapped__", None)
            return
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            yield from self._held(AttributeContainer(cell, name, ["cell_contents"]))
        yield from ((code.co_name, part) for part in (function.__defaults__, function.__kwdefaults__, vars(function)))
        names = sorted(_names_in(code))
        modules = [found for name in names if type(found := function.__globals__.get(name)) is types.ModuleType]
        for namespace in (function.__globals__, *(vars(module) for module in modules if _is_users(module))):
            yield from self._held(GlobalsContainer(namespace, "", names))
        self._names.update(names)
        yield from ((name, method) for name in names for method in self._methods.pop(name, ()))


class GlobalsContainer(MutableContainer):
    def read(self) -> Contents:
        return {key: self.owner[key] for key in self.keys or () if key in self.owner}


def _names_in(code: types.CodeType) -> set[str]:
    """Without those that are no identifiers: pytest adds some to `assert` statements, and they lead into all of it."""
    return set(filter(str.isidentifier, code.co_names)).union(
        *(_names_in(inner) for inner in code.co_consts if isinstance(inner, types.CodeType))
    )


def _is_instance(thing: object) -> bool:
    return not isinstance(thing, type | types.ModuleType | torch.Tensor)


def _is_users(thing: type | types.ModuleType) -> bool:
    module = thing if isinstance(thing, types.ModuleType) else sys.modules.get(str(thing.__module__))
    if module is None or module.__name__ == "__main__":
        return True
    return module.__name__ != "numpy" and locations.is_users(vars(module).get("__file__") or "<built in>")


class Snapshot:
    """Which object each holder holds now."""

    def __init__(self, containers: Iterable[MutableContainer]) -> None:
        self.contents = {holder: holder.read() for holder in containers}

    def changed(self) -> list[MutableContainer]:
        return [holder for holder, then in self.contents.items() if not are_identical(then, holder.read())]

    def restore(self) -> None:
        for holder in self.changed():
            holder.write(self.contents[holder])


def are_identical(one: Contents, other: Contents) -> bool:
    return len(one) == len(other) and all(key in other and other[key] is thing for key, thing in one.items())


def same_numbers(one: TensorOrArray, other: TensorOrArray) -> bool:
    if one.shape != other.shape or one.dtype != other.dtype:
        return False
    if isinstance(one, torch.Tensor) and torch.equal(one, other):  # This is the usual case, and much quicker.
        return True
    return bool(((one == other) | ((one != one) & (other != other))).all())


def copy_of(memory: TensorOrArray) -> TensorOrArray:
    return memory.detach().clone() if isinstance(memory, torch.Tensor) else memory.copy()


def is_plain(memory: TensorOrArray) -> bool:
    """Whether it holds ordinary numbers, which can be compared and put back."""
    if isinstance(memory, np.ndarray):
        return type(memory) is np.ndarray and memory.flags.writeable and memory.dtype.kind in "biufc"
    is_odd = nn.parameter.is_lazy(memory) or memory.is_meta or memory.is_nested or memory.is_quantized
    return not is_odd and memory.layout == torch.strided and not torch_private.is_fake(memory)

"""Reads and writes any mutable object as a dict, so that a change to it can be detected and rolled back.

A `MutableContainer` wraps a dict, a list, a closure cell or the like. A `Snapshot` records the contents of several
containers, and can restore them. `reachability.py` finds the containers that a model can change.

`prepared.py` uses these to protect the caller's module, `state/` to find what a call writes, and `control/` to undo one
arm of a branch before it runs the other.
"""

import collections
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import nn

from transplant._support import torch_private

ContainerContents = dict[Any, object]  # what a container holds, by key, index or attribute name
TensorOrArray: TypeAlias = torch.Tensor | np.ndarray
# A module keeps these dicts in its attributes. Paths skip them, so that they match the keys of the `state_dict`.
_MODULE_DICTS = ("_modules", "_parameters", "_buffers")


@dataclass(eq=False)
class MutableContainer:
    """Reads and writes the contents of one mutable object. This class handles a dict, and its subclasses the others.

    Attributes:
        owner: The mutable object itself.
        path: Its name in messages, such as "encoder.cache".
        keys: The only keys that this container covers, or None for all of them.
    """

    owner: Any
    path: str
    keys: Iterable[str] | None = None

    def read(self) -> ContainerContents:
        """Return a shallow copy of what the object holds now."""
        if not dict.__len__(self.owner):
            return {}
        items = dict(self._dict_class.items(self.owner))
        return items if self.keys is None else {key: items[key] for key in self.keys if key in items}

    def write(self, contents: ContainerContents) -> None:
        """Change the object in place, so that it holds exactly these contents."""
        for key in self.read():
            self._dict_class.__delitem__(self.owner, key)
        for key, value in contents.items():
            self._dict_class.__setitem__(self.owner, key, value)

    def path_of(self, key: object) -> str:
        """Return the path of the item with this key, such as "encoder.weight"."""
        return self.path if key in _MODULE_DICTS else f"{self.path}.{key}".lstrip(".")

    @property
    def _dict_class(self) -> type[ContainerContents]:
        """The built-in class whose methods access the owner. A subclass's own methods may compute or forbid things."""
        return collections.OrderedDict if isinstance(self.owner, collections.OrderedDict) else dict


class SequenceContainer(MutableContainer):
    """The items of a list, a deque or a set. Their keys are their positions."""

    def read(self) -> ContainerContents:
        return dict(enumerate(self.owner))

    def write(self, contents: ContainerContents) -> None:
        """Replace all items in place by the values of `contents`, in their order."""
        self.owner.clear()
        if isinstance(self.owner, set):
            self.owner.update(contents.values())
        else:
            self.owner.extend(contents.values())

    def path_of(self, key: object) -> str:
        return f"{self.path}[{key}]"


class AttributeContainer(MutableContainer):
    """Attributes that no writable dict holds: those of a class, those in `__slots__`, or a closure cell's contents."""

    def read(self) -> ContainerContents:
        """Return all attributes of a class, or those attributes in `keys` that any other object has now."""
        if isinstance(self.owner, type):  # The names that start with "_abc_" are caches of `isinstance`.
            return {key: value for key, value in vars(self.owner).items() if not key.startswith("_abc_")}
        try:
            return {key: getattr(self.owner, key) for key in self.keys or () if hasattr(self.owner, key)}
        except ValueError:  # A closure cell whose variable is not assigned yet raises this.
            return {}

    def write(self, contents: ContainerContents) -> None:
        """Delete the attributes that `contents` lacks, and set those that differ. The others may be read-only."""
        current = self.read()
        for key in current.keys() - contents.keys():
            delattr(self.owner, key)
        for key, value in contents.items():
            if key not in current or current[key] is not value:
                setattr(self.owner, key, value)

    def path_of(self, key: object) -> str:
        """Return the path of an attribute. A closure cell's contents have the cell's own path: the variable's name."""
        return self.path if key == "cell_contents" else super().path_of(key)


class GlobalsContainer(MutableContainer):
    """Those globals of a Python module whose names one function mentions."""

    keys: Iterable[str]

    def read(self) -> ContainerContents:
        """Look up only these names. That is quicker than the base class, which copies the whole dict first."""
        return {key: self.owner[key] for key in self.keys if key in self.owner}


class ArrayContainer(MutableContainer):
    """The values in a NumPy array. They count as a single item, with the key "numbers"."""

    def __init__(self, owner: np.ndarray, path: str) -> None:
        super().__init__(owner, path, ["numbers"])
        self._copies: list[np.ndarray] = []

    @staticmethod
    def of(arrays: Mapping[str, TensorOrArray]) -> list["ArrayContainer"]:
        """Return a container for each writable numeric array among these, such as `Reachable.arrays`."""
        return [
            ArrayContainer(array, path)
            for path, array in arrays.items()
            if isinstance(array, np.ndarray) and has_ordinary_values(array)
        ]

    def read(self) -> ContainerContents:
        """Return a copy of the array. Equal values give the same copy again, because snapshots compare by identity."""
        for copy in self._copies:
            if have_same_values(copy, self.owner):
                return {"numbers": copy}
        self._copies.append(self.owner.copy())
        return {"numbers": self._copies[-1]}

    def write(self, contents: ContainerContents) -> None:
        self.owner[...] = contents["numbers"]

    def path_of(self, key: object) -> str:
        return self.path


class HookContainer(MutableContainer):
    """A list of modules' dicts of hooks, as one container. A key is a dict's position and a key in that dict.

    Every module has a dozen of these dicts. They are nearly always empty, and make up most of a model's containers.
    """

    def read(self) -> ContainerContents:
        if not any(self.owner):
            return {}
        return {(index, key): hook for index, hooks in enumerate(self.owner) for key, hook in hooks.items()}

    def write(self, contents: ContainerContents) -> None:
        for hooks in self.owner:
            hooks.clear()
        for (index, key), hook in contents.items():
            self.owner[index][key] = hook

    def path_of(self, key: object) -> str:
        return self.path


class Snapshot:
    """Records which objects some containers hold now. It is shallow: the values inside a tensor are not copied."""

    def __init__(self, containers: Iterable[MutableContainer]) -> None:
        self.contents = {container: container.read() for container in containers}

    def changed(self) -> list[MutableContainer]:
        """Return the containers that no longer hold the very objects that were recorded."""
        return [
            container for container, recorded in self.contents.items() if not are_identical(recorded, container.read())
        ]

    def restore(self) -> None:
        """Put the recorded objects back into each container that has changed."""
        for container in self.changed():
            container.write(self.contents[container])


def are_identical(one: ContainerContents, other: ContainerContents) -> bool:
    """Return whether both have the same keys, and the same object under each key. Equal objects are not enough."""
    if len(one) != len(other):
        return False
    for key, value in one.items():  # noqa: SIM110, since a generator takes twice as long for the many empty containers
        if key not in other or other[key] is not value:
            return False
    return True


def have_same_values(one: TensorOrArray, other: TensorOrArray) -> bool:
    """Return whether two tensors, or two arrays, have the same shape, dtype and values. NaN counts as equal to NaN."""
    if one.shape != other.shape or one.dtype != other.dtype:
        return False
    # `torch.equal` settles the usual case much faster, but it does not take complex32.
    if isinstance(one, torch.Tensor) and one.dtype != torch.complex32 and torch.equal(one, other):
        return True
    return bool(((one == other) | ((one != one) & (other != other))).all())


def copy_values(array: TensorOrArray) -> TensorOrArray:
    """Return a copy of a tensor or a NumPy array, in memory of its own and outside autograd."""
    return array.detach().clone() if isinstance(array, torch.Tensor) else array.copy()


def has_ordinary_values(array: TensorOrArray) -> bool:
    """Return whether a tensor or a NumPy array holds dense, real data that can be compared, copied and written back."""
    if isinstance(array, np.ndarray):
        return type(array) is np.ndarray and array.flags.writeable and array.dtype.kind in "biufc"
    is_special = nn.parameter.is_lazy(array) or array.is_meta or array.is_nested or array.is_quantized
    return not is_special and array.layout == torch.strided and not torch_private.is_fake(array)

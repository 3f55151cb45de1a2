"""Proxy objects that detect when a call reads a Python value which an earlier call has left in the model.

Taint tracking follows only tensors. For a number, a flag, a string, a NumPy array or a growing list, `detect.py` puts a
sentinel in the value's place and calls the model again. If the model looks at it, the sentinel raises `SentinelRead`,
which shows that the value is state.
"""

from collections.abc import Callable
from typing import Any, NoReturn, cast

from transplant._support.trees import leaves

# The special methods, without their underscores, by which code can learn something about a value.
_READING_METHODS = ("getattr", "bool", "hash", "index", "int", "float", "len", "getitem", "iter")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_ADDING_METHODS = ("append", "appendleft", "extend", "insert", "add", "update")


class SentinelRead(BaseException):
    """The model has read a value that an earlier call wrote. The exception's arguments are the paths of such values.

    It derives from `BaseException`, so that an `except Exception` in the model cannot swallow it.
    """


class Sentinel:
    """Replaces a number, a flag, a string or an array, and raises `SentinelRead` when the model uses its value.

    Arithmetic does not count as a use, and returns the sentinel again. So `self.calls += 1` is harmless as long as no
    condition and no tensor depends on `self.calls`. Formatting does not count either, so the value may be logged.
    """

    def __init__(self, path: str, value: object) -> None:
        self._path = path
        self._value = value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Pretend to be of the replaced value's class, so that the model's `isinstance` tests are not affected."""
        return type(self._value)

    def _report_read(self, *_: object, **__: object) -> NoReturn:
        """Raise `SentinelRead`. This implements every special method that would reveal something about the value."""
        raise SentinelRead(self._path)

    def _propagate(self, other: object) -> "Sentinel":
        """Implement the arithmetic operators: their result depends on the old value too, so it is this sentinel."""
        return self

    def __format__(self, format_spec: str) -> str:
        return format(self._value, format_spec)

    @classmethod
    def __torch_function__(cls, func: object, types: object, args: object = (), kwargs: object = None) -> NoReturn:
        """Report a read when a sentinel is passed to any PyTorch function, as in `x * self.calls`."""
        raise SentinelRead(next(leaves([args, kwargs], Sentinel))._path)


for _name in (*_READING_METHODS, *_COMPARISONS):
    setattr(Sentinel, f"__{_name}__", Sentinel._report_read)
for _name in _ARITHMETIC:
    setattr(Sentinel, f"__{_name}__", Sentinel._propagate)
    setattr(Sentinel, f"__r{_name}__", Sentinel._propagate)


class GrowingContainer(Sentinel):
    """Replaces a list, deque, set or dict that gets longer with every call.

    Adding an item is allowed, and goes to the real container. So is indexing, if it finds only items that this call has
    added. For example, a hook may append features that `forward` then reads as `features[-1]`. Any other use, such as
    `len` or iteration, depends on earlier calls and raises `SentinelRead`.
    """

    _value: Any

    def __init__(self, path: str, container: Any) -> None:
        super().__init__(path, container)
        items = container.values() if isinstance(container, dict) else container
        self._earlier_items = {id(item): item for item in items}

    def __getattr__(self, name: str) -> Callable[..., object]:
        """Return the real container's method if it only adds items, and otherwise report a read."""
        if name not in _ADDING_METHODS:
            self._report_read()
        return cast(Callable[..., object], getattr(self._value, name))

    def __bool__(self) -> bool:
        """A container that has grown is not empty."""
        return True

    def __setitem__(self, key: object, item: object) -> None:
        self._value[key] = item

    def __iadd__(self, items: object) -> "GrowingContainer":
        self._value += items
        return self

    def __getitem__(self, key: object) -> object:
        """Return an item or a slice that this call has added, and report a read for any other."""
        try:
            found = self._value[key]
        except LookupError:  # A later call may find the item, once the container has grown enough.
            self._report_read()
        items = found if isinstance(key, slice) else [found]
        if any(id(item) in self._earlier_items for item in items):
            self._report_read()
        return found

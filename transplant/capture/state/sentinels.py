"""Stand in for what an earlier call wrote, and notice when it is read."""

import operator
from collections.abc import Callable
from typing import Any, NoReturn, cast

from transplant._support.trees import leaves


class SentinelRead(BaseException):
    """No `except Exception` of the model's may swallow it."""


class Sentinel:
    """A number, flag, text or array. Arithmetic only passes it on, so a tally that nothing looks at is harmless."""

    def __init__(self, name: str, thing: object) -> None:
        self._name, self._thing = name, thing

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._thing)

    def _trip(self, *_: object, **__: object) -> NoReturn:
        raise SentinelRead(self._name)

    def _passed_on(self, other: object) -> "Sentinel":
        return self

    def __format__(self, form: str) -> str:
        return format(self._thing, form)

    @classmethod
    def __torch_function__(cls, func: object, types: object, args: object = (), kwargs: object = None) -> NoReturn:
        raise SentinelRead(next(leaves([args, kwargs], Sentinel))._name)


for _use in (
    "getattr",
    "bool",
    "hash",
    "index",
    "int",
    "float",
    "len",
    "getitem",
    "iter",
    "eq",
    "ne",
    "lt",
    "le",
    "gt",
    "ge",
):
    setattr(Sentinel, f"__{_use}__", Sentinel._trip)
for _sign in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    for _side in ("", "r"):
        setattr(Sentinel, f"__{_side}{_sign}__", Sentinel._passed_on)


class GrowingContainer(Sentinel):
    """Writes go to the real list, deque or dict. Reading is harmless as long as it finds only this call's items."""

    _thing: Any

    def __init__(self, name: str, thing: Any) -> None:
        super().__init__(name, thing)
        self._earlier = {id(item): item for item in (thing.values() if isinstance(thing, dict) else thing)}

    def __getattr__(self, method: str) -> Callable[..., object]:
        if method not in ("append", "appendleft", "extend", "insert", "add", "update"):
            self._trip()
        return cast(Callable[..., object], operator.attrgetter(method)(self._thing))

    def __bool__(self) -> bool:
        return True

    def __setitem__(self, key: object, item: object) -> None:
        self._thing[key] = item

    def __iadd__(self, items: object) -> "GrowingContainer":
        self._thing += items
        return self

    def __getitem__(self, key: object) -> object:
        try:
            found = self._thing[key]
        except LookupError:  # a later call may find it
            self._trip()
        if any(id(item) in self._earlier for item in (found if isinstance(key, slice) else [found])):
            self._trip()
        return found

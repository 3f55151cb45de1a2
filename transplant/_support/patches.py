"""The one place that changes other libraries' global names, and puts them back.

Every patch acts only on the thread that installed it. Other threads keep seeing the original, so a program may go on
using PyTorch or NumPy while a conversion runs.
"""

import builtins
import contextlib
import inspect
import io
import logging
import random
import sys
import threading
import types
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

Patch = tuple[object, str, Any]  # an owner, the name of its attribute, and the replacement
_MISSING: Any = object()


class _Switch:
    """Chooses the replacement on one thread, and the original on all others."""

    def __init__(self, original: Any, replacement: Any) -> None:
        self._original, self._replacement = original, replacement
        self._thread: int | None = threading.get_ident()

    def _retire(self) -> None:
        """A module that was imported meanwhile may have copied the switch. From now on it gets the original."""
        self._thread = None

    def _chosen(self) -> Any:
        return self._replacement if threading.get_ident() == self._thread else self._original


class _ObjectSwitch(_Switch):
    """Takes the place of a function or a stream that a module or an instance holds."""

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self._chosen()(*args, **kwargs)

    def __getattr__(self, name: str) -> object:
        chosen = self._chosen()
        return getattr(chosen if hasattr(chosen, name) else self._original, name)

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, self._original)


class _MethodSwitch(_Switch):
    """Takes the place of a class's attribute, and binds the chosen one as Python would."""

    def __get__(self, instance: object, kind: type | None = None) -> object:
        chosen = self._chosen()
        if chosen is _MISSING:
            raise AttributeError
        return chosen.__get__(instance, kind) if hasattr(type(chosen), "__get__") else chosen


def _forward(*args: object, _to: Any, **kwargs: object) -> object:
    return _to(*args, **kwargs)


# The frames that stand between a patched function's caller and its replacement.
DISPATCH_CODES = (_ObjectSwitch.__call__.__code__, _forward.__code__)


@contextlib.contextmanager
def patched(owner: object, name: str, replacement: Any) -> Iterator[None]:
    """Replaces an attribute of a class, a module or an instance, or an entry of a dict of globals."""
    if isinstance(owner, type):
        switch: _Switch = _MethodSwitch(inspect.getattr_static(owner, name, _MISSING), replacement)
    else:
        namespace = owner if isinstance(owner, dict) else vars(owner)
        # An instance inherits from its class, and a module's globals from the builtins.
        inherited = getattr(owner, name, None) or getattr(builtins, name, None)
        switch = _ObjectSwitch(namespace.get(name, inherited), replacement)
    try:
        with _assigned(owner, name, switch):
            yield
    finally:
        switch._retire()


@contextlib.contextmanager
def patched_all(patches: Iterable[Patch]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patched(*patch))
        yield


@contextlib.contextmanager
def _assigned(owner: object, name: str, value: object) -> Iterator[None]:
    namespace: Any = owner if isinstance(owner, dict) else vars(owner)
    before = namespace.get(name, _MISSING)

    def assign(new: object) -> None:
        if isinstance(owner, type) and new is _MISSING:
            delattr(owner, name)
        elif isinstance(owner, type):
            setattr(owner, name, new)
        elif new is _MISSING:
            namespace.pop(name, None)
        else:
            namespace[name] = new

    assign(value)
    try:
        yield
    finally:
        assign(before)


@contextlib.contextmanager
def redirected(function: Any, replacement: Callable[..., object]) -> Iterator[None]:
    """Changes a Python function object itself, which also reaches the code that has imported it by name."""
    code, keyword_defaults = function.__code__, function.__kwdefaults__
    original = types.FunctionType(code, function.__globals__, function.__name__, function.__defaults__)
    original.__kwdefaults__ = keyword_defaults
    # Another thread may call the function at any moment, so each intermediate state must work.
    function.__kwdefaults__ = {**(keyword_defaults or {}), "_to": _ObjectSwitch(original, replacement)}
    function.__code__ = _forward.__code__
    try:
        yield
    finally:
        function.__code__ = code
        function.__kwdefaults__ = keyword_defaults


def reads_reported(kind: type, name: str, on_read: Callable[[Any], None]) -> contextlib.AbstractContextManager[None]:
    """Calls `on_read` with each instance of the class whose attribute this thread reads."""
    thread = threading.get_ident()

    def read(instance: object) -> object:
        if threading.get_ident() == thread:
            on_read(instance)
        if name not in vars(instance):
            raise AttributeError(name)
        return vars(instance)[name]

    return _assigned(kind, name, property(read, lambda instance, value: vars(instance).update({name: value})))


class _ThisThread:
    """Takes the place of a warning filter's pattern, and matches every warning of one thread."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()

    def match(self, message: str) -> bool:
        return threading.get_ident() == self.thread


@contextlib.contextmanager
def warnings_ignored() -> Iterator[None]:
    """Like `warnings.catch_warnings(action="ignore")`, which would silence the other threads too."""
    entry = ("ignore", _ThisThread(), Warning, None, 0)
    filters: Any = warnings.filters
    filters.insert(0, entry)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # The code inside may have reset the filters.
            filters.remove(entry)


@contextlib.contextmanager
def messages_dropped() -> Iterator[None]:
    """Drops this thread's warnings, log records and writes to `sys.stderr`."""
    with (
        warnings_ignored(),
        patched(logging.Logger, "isEnabledFor", lambda logger, level: False),
        patched(sys, "stderr", io.StringIO()),
    ):
        yield


@contextlib.contextmanager
def caller_undisturbed() -> Iterator[None]:
    """Keeps libraries from advancing Python's global random generator, and from configuring the root logger.

    Keras draws its seeds from that generator, and TensorFlow's first log message adds a handler to the root logger.
    """
    private = random.Random()
    private.setstate(random.getstate())
    names = [name for name in random.__all__ if hasattr(private, name)]
    patches: list[Patch] = [(random, name, getattr(private, name)) for name in names]
    with patched_all([*patches, (logging, "basicConfig", lambda **options: None)]):
        yield

"""Chooses what the model's interpreted code really calls, each time it calls a function.

`interception` rewrites each `f(x)` to `resolve(f)(x)`. The result of `resolve` depends on the function:

    a function of the model's, with source      runs in the interpreter, so that its statements can fork and loop
    a builtin with an override, such as `len`   runs that override (see `builtins`)
    a method, a `partial`, a class              is unwrapped, and the function inside it is resolved
    anything else                               runs as it is

PyTorch itself calls the `forward` methods, from `nn.Module.__call__`. So those are patched to enter the interpreter.
"""

import contextlib
import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any, TypeGuard, cast

import torch
from torch import Tensor, nn

from transplant._support.patches import Patch, patched
from transplant.capture import locations
from transplant.capture.control.path_explorer import PathExplorer
from transplant.capture.control.python import native_code, plain_python
from transplant.capture.control.python.builtins import BuiltinOverrides, is_instance
from transplant.capture.control.python.containers import ContainerProxy
from transplant.capture.control.python.failures import CaughtFailures
from transplant.capture.control.python.hooks import ExpressionHooks, specialize_bool
from transplant.capture.control.python.sequences import FIX_THE_LENGTH, has_dynamic_length
from transplant.capture.control.python.source import source_of
from transplant.capture.control.signals import TraceRefusal
from transplant.capture.control.symbolic.numbers import contains_symbolic
from transplant.capture.control.symbolic.text import ComparedText, text_refusal
from transplant.capture.control.tensor_lists import holds_tensor_list
from transplant.capture.script.decompile import decompile_graph

_NEVER_INTERPRETED_PACKAGES = ("numpy", "sympy", "scipy", "typing_extensions")
# These overridden functions may get a text with a placeholder. The others would look at its characters.
_ACCEPTING_PLACEHOLDERS = (isinstance, type, getattr, hasattr, torch._assert)
_DICT_LOOKUPS = ("get", "setdefault", "pop")
_LIST_SEARCHES = ("index", "count", "remove")
# These methods of a list are also right if one of its items is a `TensorList`, which stands for many.
_LIST_METHODS_FOR_ANY_LENGTH = ("append", "extend", "copy", "clear")


class CallInterceptor:
    """Resolves the calls of one trace.

    Attributes:
        builtins: The overrides of builtin functions.
        replaced_code: Restores the functions whose tests `native_code` has replaced. The tracer closes it.
    """

    def __init__(self, explorer: PathExplorer, failures: CaughtFailures) -> None:
        self._explorer = explorer
        self._failures = failures
        self.replaced_code = contextlib.ExitStack()
        self._model_module_ids = set(map(id, explorer.model.modules()))
        self._hooks = ExpressionHooks(explorer, self.resolve)
        self.builtins = BuiltinOverrides(explorer, self.resolve)
        # The model may call an object that cannot be hashed.
        self._overrides_by_id = {id(function): override for function, override in self.builtins.table.items()}

    def forward_patches(self) -> list[Patch]:
        """Return a patch for each `forward` of the user's on the model's modules and on all their classes."""
        modules = list(self._explorer.model.modules())
        classes = dict.fromkeys(base for module in modules for base in type(module).__mro__)
        patches: list[Patch] = []
        for owner in [*classes, *modules]:
            forward = vars(owner).get("forward")
            if _is_model_function(forward):
                patches.append((owner, "forward", self._entering_the_interpreter(forward)))
        return patches

    def _entering_the_interpreter(self, function: types.FunctionType) -> Callable[..., object]:
        """Wrap a `forward` in a plain function, which binds as a method does, and resolves it at each call."""

        @functools.wraps(function)
        def forward(*args: object, **kwargs: object) -> object:
            return self.resolve(function)(*args, **kwargs)

        return forward

    def resolve(self, function: object) -> Callable[..., object]:
        """Return what the model calls in place of this function. This is the interpreter's hook for calls.

        A function that runs as it is could look at a text that holds a placeholder. So its arguments are checked first.
        """
        target = self._find_target(function)
        texts = self._explorer.texts
        if target is not function or isinstance(function, nn.Module) or not texts.has_placeholders:
            return target

        @locations.relay
        def call_with_texts_checked(*args: object, **kwargs: object) -> object:
            texts.check_call(target, args, kwargs)
            return target(*args, **kwargs)

        return call_with_texts_checked

    def _find_target(self, function: object) -> Callable[..., object]:
        """Return the replacement for a callable, or the callable itself if it needs none. The first match wins."""
        unchanged = cast(Callable[..., object], function)
        if self._explorer.replay.is_suspended:
            return unchanged

        # Methods of tensors, dicts and lists.
        owner = getattr(function, "__self__", None)
        if isinstance(function, types.BuiltinMethodType | types.MethodType) and isinstance(owner, Tensor):
            unbound = getattr(Tensor, str(getattr(function, "__name__", None)), None)
            if id(unbound) in self._overrides_by_id:
                return functools.partial(self.resolve(unbound), owner)
            return unchanged
        if isinstance(function, types.BuiltinMethodType):
            if isinstance(owner, dict) and function.__name__ in _DICT_LOOKUPS:
                return functools.partial(self._call_dict_lookup, owner, function)
            if isinstance(owner, dict) and function.__name__ == "clear":
                self._explorer.memo_ids.discard(id(owner))
            if isinstance(owner, list):
                return functools.partial(self._call_list_method, owner, function)

        if id(function) in self._overrides_by_id:
            return self._with_override(unchanged, self._overrides_by_id[id(function)])

        # Wrappers around another function.
        if isinstance(function, types.MethodType):
            return functools.partial(self.resolve(function.__func__), owner)
        if type(function) is functools.partial:
            return functools.partial(self.resolve(function.func), *function.args, **function.keywords)
        if isinstance(function, torch.jit.ScriptFunction):
            return self.resolve(decompile_graph(function.inlined_graph, function.schema))
        if hasattr(function, "cache_info") and hasattr(function, "__wrapped__"):
            return self.resolve(function.__wrapped__)  # An `lru_cache` would keep a traced tensor.

        if _is_model_function(function):
            source = source_of(function)
            if source:
                return functools.partial(self._hooks.interpret, function, source)
            # The function may be new, or out of sight of the search for the model's functions.
            self.replaced_code.enter_context(native_code.tests_replaced([function]))
            native_code.refuse_remaining_tests(function)
        if isinstance(function, types.BuiltinFunctionType) and str(function.__module__).startswith("torch"):
            return _with_plain_bools(function)

        # Objects that can be called.
        if isinstance(function, nn.Module) and id(function) not in self._model_module_ids:
            return functools.partial(self._call_outside_module, function)
        if isinstance(function, type):
            return functools.partial(self._instantiate, function)
        call_method = inspect.getattr_static(type(function), "__call__", None)
        if _is_model_function(call_method):
            return functools.partial(self.resolve(call_method), function)
        return unchanged

    def _with_override(self, function: Callable[..., object], override: Callable[..., object]) -> Callable[..., object]:
        """Return a function that tries the override, and calls the real function if that gives NotImplemented."""

        @locations.relay
        def call(*args: object, **kwargs: object) -> object:
            text_arguments = [argument for argument in args if type(argument) is str]
            if function not in _ACCEPTING_PLACEHOLDERS and self._explorer.texts.occur_in(text_arguments):
                raise text_refusal()
            self._failures.before_python_call(function, args)
            result = override(*args, **kwargs)
            return function(*args, **kwargs) if result is NotImplemented else result

        return call

    def _call_dict_lookup(self, owner: object, method: Callable[..., object], key: object, *default: object) -> object:
        """Call `get`, `setdefault` or `pop` of a dict, with a key that may be symbolic."""
        for_removal = method.__name__ == "pop"
        return method(ContainerProxy(self._explorer, owner).resolve_key(key, for_removal), *default)

    def _call_list_method(
        self, items: list[object], method: types.BuiltinMethodType, /, *args: object, **kwargs: object
    ) -> object:
        """Call a method of a list, where the list or the argument may hold placeholders or have a dynamic length.

        A list of dynamic length can grow at either end, and be copied, cleared or reversed. Other methods are refused.
        """
        name = method.__name__
        texts = self._explorer.texts
        if name in _LIST_SEARCHES and texts.occur_in(items, args):
            args = (ComparedText(texts, args[0]), *args[1:])
        if name == "extend" and not holds_tensor_list(args[0]) and has_dynamic_length(args[0]):
            args = (self.builtins.list_items(args[0]),)
        if not holds_tensor_list(items) or name in _LIST_METHODS_FOR_ANY_LENGTH or (name == "insert" and args[0] == 0):
            return method(*args, **kwargs)
        if name != "reverse":
            raise TraceRefusal(f"calls `{name}` on a list of dynamic length", FIX_THE_LENGTH)
        items[:] = self.builtins.list_items(self.builtins.table[reversed](items))
        return None

    def _call_outside_module(self, module: nn.Module, /, *args: object, **kwargs: object) -> object:
        """Call a module that is no part of the model, such as a global one or one that `forward` makes.

        `forward_patches` has not covered it, so its `forward` methods are patched for this one call.
        """
        with contextlib.ExitStack() as stack:
            for submodule in module.modules():
                if id(submodule) not in self._model_module_ids and "forward" not in vars(submodule):
                    stack.enter_context(patched(submodule, "forward", self.resolve(submodule.forward)))
            return module(*args, **kwargs)

    @locations.relay
    def _instantiate(self, cls: Any, /, *args: object, **kwargs: object) -> object:
        """Create an instance of a class. If it is a plain class of the model's, its `__init__` is interpreted."""
        if issubclass(cls, nn.Module) and cls.__module__.startswith("torch.") and contains_symbolic(args, kwargs):
            # PyTorch's constructors test `isinstance(size, int)`, which must be true of a symbolic size.
            with patched(sys.modules[cls.__module__], "isinstance", is_instance):
                return cls(*args, **kwargs)
        is_plain_class = type(cls) is type and cls.__new__ is object.__new__
        if not (is_plain_class and _is_model_function(cls.__init__)):
            self._explorer.texts.check_call(cls, args, kwargs)
            return cls(*args, **kwargs)
        instance: object = object.__new__(cls)
        self.resolve(cls.__init__)(instance, *args, **kwargs)
        return instance


def _is_model_function(function: object) -> TypeGuard[types.FunctionType]:
    """Return whether this is a Python function to interpret: one of the user's, or one of `plain_python`.

    A decorator's wrapper around such a function counts too, such as that of `torch.no_grad`.
    """
    if not isinstance(function, types.FunctionType):
        return False
    inner = inspect.unwrap(function)
    if not isinstance(inner, types.FunctionType):
        return False
    if str(inner.__module__).partition(".")[0] in _NEVER_INTERPRETED_PACKAGES:
        return False
    file = inner.__code__.co_filename
    return locations.is_user_file(file) or file == plain_python.__file__


def _with_plain_bools(function: Callable[..., object]) -> Callable[..., object]:
    """Wrap a function of PyTorch's so that it forks on each symbolic bool among its arguments.

    No operator takes a symbolic flag, such as `is_causal=length > 1`.
    """

    @locations.relay
    def call(*args: object, **kwargs: object) -> object:
        plain_args = [specialize_bool(argument) for argument in args]
        return function(*plain_args, **{name: specialize_bool(argument) for name, argument in kwargs.items()})

    return call

"""Implements the hooks that `interception` inserts into the model's expressions.

Most hooks return their operand unchanged unless it is symbolic, so that ordinary code behaves as it does in Python.
The hook for calls is large, and lives in `calls`, which also creates the `ExpressionHooks`.
"""

import types
from collections.abc import Callable
from typing import cast

import torch

from transplant.capture.control.path_explorer import PathExplorer
from transplant.capture.control.python import interception
from transplant.capture.control.python.builtins import plain_type
from transplant.capture.control.python.containers import CONTAINER_TYPES, ContainerProxy
from transplant.capture.control.python.interpreter import InterpreterFrame
from transplant.capture.control.python.sequences import as_symbolic_sequence, has_dynamic_length
from transplant.capture.control.python.source import FunctionSource
from transplant.capture.control.signals import TraceRefusal
from transplant.capture.control.symbolic.numbers import SYMBOLIC
from transplant.capture.control.symbolic.text import ComparedText, text_refusal
from transplant.capture.numpy.ndarray import TracedArray
from transplant.capture.state.sentinels import Sentinel


class ExpressionHooks:
    """Holds the hooks of one trace, and runs functions with them.

    Args:
        explorer: Forks on predicates.
        resolve_call: The hook for calls.

    Attributes:
        table: Each hook, by the name under which the rewritten code calls it.
    """

    def __init__(self, explorer: PathExplorer, resolve_call: Callable[[object], Callable[..., object]]) -> None:
        self._explorer = explorer
        self.table: dict[str, object] = {
            interception.CALL_HOOK: resolve_call,
            interception.CONTAINER_HOOK: self._wrap_container,
            interception.OPERAND_HOOK: self._wrap_operand,
            interception.IS_HOOK: _are_identical,
            interception.SUBJECT_HOOK: self._wrap_match_subject,
            interception.COMPREHENSION_HOOK: self._run_comprehension,
            interception.UNPACK_HOOK: self._unpack,
        }

    def interpret(
        self, function: types.FunctionType, source: FunctionSource, /, *args: object, **kwargs: object
    ) -> object:
        """Run one call of a function in the interpreter. The real function gives its globals, closure and defaults."""
        return InterpreterFrame(self._explorer, function, source, self.table).call(args, kwargs)

    def _wrap_container(self, value: object) -> object:
        """Prepare the `a` of `a[key]` or `key in a`, so that the key may be symbolic."""
        if isinstance(value, CONTAINER_TYPES) and not isinstance(value, Sentinel):  # A sentinel must see its reads.
            return ContainerProxy(self._explorer, value)
        return self._wrap_operand(value) if isinstance(value, str) else value

    def _wrap_operand(self, value: object) -> object:
        """Prepare an operand of a comparison. One that holds the text of a symbolic number gets a proxy."""
        texts = self._explorer.texts
        return ComparedText(texts, value) if texts.occur_in(value) else value

    def _wrap_match_subject(self, value: object, has_container_pattern: bool, has_class_pattern: bool) -> object:
        """Prepare the subject of a `match` that Python runs, or refuse one that Python would take for something else.

        A symbolic bool forks first, since `case True` compares by identity.
        """
        value = specialize_bool(value)
        if not (has_container_pattern or has_class_pattern):
            return self._wrap_operand(value)
        if self._explorer.texts.occur_in(value):
            raise text_refusal()
        if isinstance(value, torch.Tensor):
            return value
        if has_dynamic_length(value) and not isinstance(value, TracedArray):
            raise TraceRefusal("matches a pattern against a sequence of dynamic length", "Match its `len` instead.")
        if has_class_pattern and plain_type(value) is not type(value):
            raise TraceRefusal(
                "matches a class pattern with arguments against a value that depends on the inputs",
                "Write `case int() as n` for `case int(n)`, and read attributes in a guard.",
            )
        return value

    def _run_comprehension(
        self, native_form: types.FunctionType, items: object, loop_index: int, is_nested: bool
    ) -> object:
        """Evaluate a comprehension over `items`: by the interpreter if it may need a traced loop, or else by Python.

        Args:
            native_form: The comprehension as a function of its first iterable.
            items: That iterable.
            loop_index: The index of its form with `for` statements, in `interception.COMPREHENSION_LOOPS`.
            is_nested: Whether it is a list comprehension with further `for` clauses, whose iterables are not known yet.
        """
        code = native_form.__code__
        may_be_long = (code.co_filename, code.co_firstlineno) in self._explorer.constant_loops.candidates
        if self._explorer.replay.is_suspended or not (is_nested or may_be_long or has_dynamic_length(items)):
            return native_form(items)
        return self.interpret(native_form, cast(FunctionSource, interception.COMPREHENSION_LOOPS[loop_index]()), items)

    def _unpack(self, value: object, count: int) -> object:
        """Prepare the value of `a, b = value`. A sequence of dynamic length forks on whether it has `count` items."""
        sequence = None if self._explorer.replay.is_suspended else as_symbolic_sequence(value)
        if sequence is None:
            return value
        if not sequence.has(count - 1) or sequence.has(count):
            raise ValueError(f"not {count} values to unpack")
        return [sequence.item(index) for index in range(count)]


def _are_identical(one: object, other: object) -> bool:
    """Apply Python's `is`, where a symbolic bool or integer is identical to any equal value of the same type.

    A real bool is True or False itself, and a small real integer is a shared object too.
    """
    if not isinstance(one, SYMBOLIC) and not isinstance(other, SYMBOLIC):
        return one is other
    plain_types = {plain_type(one), plain_type(other)}
    if plain_types == {bool}:
        return bool(one) == bool(other)
    return one is other or (plain_types == {int} and bool(one == other))


def specialize_bool(value: object) -> object:
    """Fork on a symbolic bool, and return its plain value on this path. Any other value is returned as it is."""
    return bool(value) if isinstance(value, torch.SymBool) else value

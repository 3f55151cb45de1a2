"""Makes symbolic numbers behave like Python's own while the interpreter traces.

Each use of a number that Python code could observe is followed or refused: its truth, its plain value, its hash, its
text, and the errors of its arithmetic.
"""

import operator
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from transplant._support import torch_private
from transplant._support.patches import Patch
from transplant.capture import locations
from transplant.capture.control.handlers import CaughtFailures
from transplant.capture.control.path_explorer import PathExplorer
from transplant.capture.control.python import bytecode, text
from transplant.capture.control.python.builtins import plain_type
from transplant.capture.control.python.interpreter import Variables, is_interpreters
from transplant.capture.control.signals import Refusal
from transplant.capture.control.symbolic.guards import expression_of
from transplant.capture.control.symbolic.numbers import NUMBERS, SYMBOLIC, as_tensor
from transplant.capture.control.symbolic.rebuilding import can_rebuild, rebuilt
from transplant.capture.control.symbolic.thresholds import as_threshold

Method = Callable[..., Any]
DIVISIONS = ("__truediv__", "__floordiv__", "__mod__")
REFLECTED_DIVISIONS = ("__rtruediv__", "__rfloordiv__", "__rmod__")
_DECISIONS = (
    "__lt__",
    "__le__",
    "__gt__",
    "__ge__",
    "__eq__",
    "__ne__",
    "__trunc__",
    "__floor__",
    "__ceil__",
    "__round__",
)


class SymbolicNumbers:
    def __init__(self, explorer: PathExplorer, failures: CaughtFailures) -> None:
        self.explorer, self.journal, self.failures = explorer, explorer.journal, failures

    def patches(self) -> list[Patch]:
        """The replacements of the methods of `SymInt`, `SymFloat` and `SymBool`."""
        integer, real, truth = torch.SymInt, torch.SymFloat, torch.SymBool
        found: list[Patch] = [
            (truth, "__bool__", self._asking(truth.__bool__, self.explorer.ask)),
            (real, "__bool__", locations.relay(lambda number: bool(number != 0))),
            (truth, "__eq__", self._comparing_truths(truth.__eq__, operator.eq)),
            (truth, "__ne__", self._comparing_truths(truth.__ne__, operator.ne)),
            (integer, "__int__", self._asking(integer.__int__, self.explorer.number)),
            (integer, "__index__", self._asking(integer.__index__, self.explorer.number)),
            (truth, "__int__", locations.relay(lambda number: int(bool(number)))),
            (real, "__float__", self._asking(real.__float__, lambda number: None)),
            (integer, "__hash__", self._hashing(integer.__hash__)),
        ]
        found += [(real, name, self._deciding(name, getattr(real, name))) for name in _DECISIONS]
        for kind in SYMBOLIC:
            found += [(kind, name, self._formatting(kind.__repr__)) for name in ("__repr__", "__format__")]
        for kind in (integer, real):
            for name in filter(vars(kind).__contains__, (*DIVISIONS, *REFLECTED_DIVISIONS)):
                found.append((kind, name, self._dividing(getattr(kind, name), name in REFLECTED_DIVISIONS)))
        return found

    def _asking(self, exports_way: Method, ours: Method) -> Method:
        """What PyTorch's own modules and operators ask about the inputs' sizes is no branch of the model's."""

        @locations.relay
        def ask(number: object) -> object:
            if self.journal.is_busy:
                return exports_way(number)
            frame = locations.caller()
            if _is_users(frame) and bytecode.formats_a_message(frame):
                return plain_type(number)(text.UNKNOWN_NUMBER)
            is_the_models = _is_users(frame) or is_interpreters(frame)
            answer = ours(number) if is_the_models or torch_private.is_from_values(expression_of(number)) else None
            return exports_way(number) if answer is None else answer

        return ask

    def _comparing_truths(self, exports_way: Method, compare: Method) -> Method:
        """sympy has no equation between a condition and True."""

        @locations.relay
        def method(truth: object, other: object) -> object:
            is_the_models = not self.journal.is_busy and _is_users(locations.caller())
            return compare(bool(truth), other) if is_the_models else exports_way(truth, other)

        return method

    def _deciding(self, name: str, decide: Method) -> Method:
        """The last bit of a float can decide a comparison or a rounding."""

        @locations.relay
        def method(number: torch.SymFloat, *others: object) -> object:
            if self.journal.is_busy:
                return decide(number, *others)
            expressions = [own.node.expr for own in (number, *others) if isinstance(own, torch.SymFloat)]
            for expression in expressions:
                self.explorer.floats.note_decision(expression)
            if name in ("__eq__", "__ne__") and expressions[1:] == expressions[:1]:
                is_nan = as_tensor(number).isnan()  # `v != v` tests for NaN, and sympy would take it for false.
                return (is_nan if name == "__ne__" else ~is_nan).item()
            return self._in_whole_numbers(decide(number, *others))

        return method

    def _in_whole_numbers(self, result: object) -> object:
        if not isinstance(result, torch.SymBool):
            return result
        judge, comparison = self.explorer.judge, result.node.expr
        threshold = self.journal.once(lambda: as_threshold(comparison, judge.least))
        if threshold is None or not can_rebuild(threshold, self.journal.numbers):
            return result
        return rebuilt(threshold, self.journal.numbers)

    def _hashing(self, exports_way: Method) -> Method:
        @locations.relay
        def method(number: torch.SymInt) -> object:
            frame = locations.caller()
            if locations.package_of(frame) in ("transplant", "torch"):
                return hash(number.node.expr)  # A `Container` compares the number with every key before it stores it.
            if self.journal.is_busy or not _is_users(frame):
                return exports_way(number)  # That fails, and so no library's cache keeps the number.
            value = self.explorer.number(number)
            if value is None:
                advice = "Compare it with `==` or `in`, or give the axis a number."
                raise Refusal("takes the hash of a number that depends on the inputs", advice)
            return hash(value)

        return method

    def _formatting(self, exports_way: Method) -> Method:
        @locations.relay
        def method(number: object, form: str = "") -> object:
            frame = locations.caller()
            if self.journal.is_busy or not _is_users(frame):
                return exports_way(number)
            return self.text_of(number, form, frame)

        return method

    def text_of(self, thing: object, form: str, frame: FrameType) -> str:
        """What the model's `frame` gets when it formats a dynamic number or a tensor."""
        if isinstance(frame.f_globals, Variables):
            return self.explorer.texts.placeholder(thing, form)
        if bytecode.builds_a_message(frame.f_code, frame.f_lasti):
            return text.UNKNOWN
        raise Refusal("turns a number that depends on the inputs into text, in a function without readable source")

    def format_tensor(self, tensor: Tensor, form: str = "") -> str:
        frame = locations.calling_user_frame()
        if frame is None or bytecode.builds_a_message(frame.f_code, frame.f_lasti):
            return text.UNKNOWN
        number = tensor.item() if tensor.ndim == 0 else None
        return (
            self.text_of(number, form, frame) if isinstance(number, (*SYMBOLIC, type(None))) else format(number, form)
        )

    def describe_tensor(self, tensor: Tensor, **_: object) -> str:
        frame = locations.calling_user_frame()
        return text.UNKNOWN if frame is None else self.text_of(None, "", frame)

    def _dividing(self, divide: Method, is_reflected: bool) -> Method:
        @locations.relay
        def method(number: object, other: object) -> object:
            divisor = number if is_reflected else other
            is_the_models = not self.journal.is_busy and isinstance(other, NUMBERS) and _is_users(locations.caller())
            if is_the_models and self.failures.is_caught(ZeroDivisionError()) and self.explorer.ask(divisor == 0):
                raise ZeroDivisionError("division by zero")
            return divide(number, other)

        return method


def _is_users(frame: FrameType) -> bool:
    return locations.is_users(frame.f_code.co_filename)

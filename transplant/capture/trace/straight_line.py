"""Traces a model in one pass, as torch.export does, and stops as soon as its Python code could take another path.

Most models never look at a dynamic size or at a tensor's values from Python. For them, the one path that export
records is the whole model, and no interpreter is needed. This module makes sure of that, instead of assuming it.
"""

import builtins
import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import sympy
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from transplant._support.patches import Patch, patched_all
from transplant._support.torch_private import is_from_values
from transplant._support.trees import leaves
from transplant.capture import locations
from transplant.capture.attempt import NeedsInterpreter, Outputs, Tracer
from transplant.capture.control import handlers
from transplant.capture.control.python import bytecode, text
from transplant.capture.control.symbolic.axes import TracedAxes
from transplant.capture.control.symbolic.guards import expression_of
from transplant.capture.control.symbolic.number_overrides import DIVISIONS, REFLECTED_DIVISIONS
from transplant.capture.control.symbolic.numbers import SYMBOLIC
from transplant.capture.control.symbolic.path_conditions import value_range_from
from transplant.capture.module.flatten import FlatModule
from transplant.registry.values import Arguments

Method = Callable[..., Any]
_COMPARISONS = ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__")
_CONVERSIONS = ("__int__", "__index__", "__float__", "__hash__")


class _Stop(BaseException):
    """Unwinds the model. No `except Exception` of the model's may swallow it."""


class StraightLine(Tracer, TorchFunctionMode):
    def __init__(self, flat: FlatModule, axes: TracedAxes, environment: Any) -> None:
        super().__init__()
        self.flat, self.axes, self.environment = flat, axes, environment
        self.stopped: NeedsInterpreter | None = None

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Raises `NeedsInterpreter` if the model's code could take another path."""
        if self.flat.prepared.iterators:
            raise NeedsInterpreter("holds an iterator", "")
        try:
            with contextlib.suppress(_Stop), patched_all(self._patches()), self:
                yield
        finally:
            if self.stopped:  # Native code may have swallowed the signal, or replaced it with another error.
                raise self.stopped from None

    def run(self, call: Callable[[], Outputs]) -> Outputs:
        return call()

    def _stop(self, reason: str, condition: sympy.Basic | None = None) -> NoReturn:
        self.stopped = self.stopped or NeedsInterpreter(reason, locations.here(), condition)
        raise _Stop

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Sequence[Any] = (), kwargs: Arguments | None = None
    ) -> object:
        frames = [frame for frame in locations.running_frames() if locations.is_users(frame.f_code.co_filename)]
        if frames and bytecode.tests_identity_of_numbers(frames[0].f_code):
            self._stop("tests the identity or the type of a number")
        if getattr(func, "__name__", "") != "__get__" and any(map(bytecode.swallows_input_errors, frames)):
            self._stop("catches the errors of an operator")
        if func in (Tensor.item, Tensor.tolist) and args[0].dtype == torch.bool and locations.calling_user_frame():
            self._stop("takes a truth value from a tensor")
        if func in (Tensor.__format__, Tensor.__repr__):
            frame = locations.calling_user_frame()
            if frame and not bytecode.builds_a_message(frame.f_code, frame.f_lasti):
                self._stop("turns a tensor into text")
            return text.UNKNOWN
        return func(*args, **kwargs or {})

    def _patches(self) -> list[Patch]:
        generator_context = type(contextlib.contextmanager(lambda: iter(()))())
        found: list[Patch] = [
            (contextlib.suppress, "__enter__", self._entering(contextlib.suppress.__enter__, lambda context: True)),
            (generator_context, "__enter__", self._entering(generator_context.__enter__, handlers.may_suppress)),
            (builtins, "max", self._choosing(builtins.max)),
            (builtins, "min", self._choosing(builtins.min)),
        ]
        for kind in (holder.owner for holder in self.flat.prepared.containers if isinstance(holder.owner, type)):
            if hasattr(kind, "__enter__") and handlers.exit_may_suppress(vars(kind).get("__exit__")):
                found.append((kind, "__enter__", self._entering(kind.__enter__, lambda context: True)))
        found += [(kind, "__bool__", self._converting(kind.__bool__)) for kind in (torch.SymBool, torch.SymFloat)]
        wrappers = {
            _COMPARISONS: self._comparing,
            _CONVERSIONS: self._converting,
            ("__repr__", "__format__"): self._formatting,
            (*DIVISIONS, *REFLECTED_DIVISIONS): self._dividing,
        }
        for kind in SYMBOLIC:
            for names, wrap in wrappers.items():
                methods = {name: inspect.getattr_static(kind, name, None) for name in names}
                found += [(kind, name, wrap(method)) for name, method in methods.items() if method]
        return found

    def _comparing(self, compare: Method) -> Method:
        @locations.relay
        def method(number: object, other: object) -> object:
            result = compare(number, other)
            if result is NotImplemented or not locations.is_called_by_user():
                return result
            if isinstance(number, torch.SymFloat) and is_from_values(number.node.expr):
                self._stop("compares a value of a tensor")  # It may be NaN, which sympy's reasoning ignores.
            condition, ranges = expression_of(result), self.environment.var_to_range
            spans = {
                symbol: value_range_from(ranges[symbol]) for symbol in condition.free_symbols if is_from_values(symbol)
            }
            answer = self.axes.decide(condition, (), spans | self.axes.spans)
            if answer is None:
                self._stop("has a condition that depends on the inputs", self.axes.named(condition))
            return answer

        return method

    def _converting(self, convert: Method) -> Method:
        @locations.relay
        def method(number: object) -> object:
            if expression_of(number).free_symbols and locations.is_called_by_user():
                self._stop("needs a plain number, and gets one that depends on the inputs")
            return convert(number)

        return method

    def _formatting(self, format_number: Method) -> Method:
        @locations.relay
        def method(number: object, *form: str) -> object:
            frame = locations.caller()
            if not locations.is_users(frame.f_code.co_filename):
                return format_number(number, *form)
            if not bytecode.builds_a_message(frame.f_code, frame.f_lasti):
                self._stop("turns a number that depends on the inputs into text")
            return text.UNKNOWN

        return method

    def _dividing(self, divide: Method) -> Method:
        @locations.relay
        def method(number: object, other: object) -> object:
            if locations.is_called_by_user() and handlers.is_inside_a_native_handler():
                self._stop("catches the errors of a division")
            return divide(number, other)

        return method

    def _choosing(self, extreme: Method) -> Method:
        """Export's own `max` and `min` treat NaN otherwise than Python's."""

        @locations.relay
        def choose(*args: Any, **kwargs: object) -> object:
            if locations.is_called_by_user():
                if len(args) == 1 and isinstance(args[0], Iterator):
                    args = (list(args[0]),)
                floats = (number for number in leaves(args, torch.SymFloat) if is_from_values(number.node.expr))
                if any(True for _ in floats) or any(x.is_floating_point() for x in leaves(args, Tensor)):
                    self._stop("takes the maximum or the minimum of a tensor's values")
            return extreme(*args, **kwargs)

        return choose

    def _entering(self, enter: Method, may_suppress: Callable[[object], bool]) -> Method:
        @locations.relay
        def method(context: object) -> object:
            if locations.is_called_by_user() and may_suppress(context):
                self._stop("suppresses errors")
            return enter(context)

        return method

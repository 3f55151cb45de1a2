"""Turns an operator's failure into a branch, where the model catches that failure.

    try:                                      if x[x > 0].numel() == 0:
        y = x[x > 0].max()             ->         y = x.new_zeros(())
    except RuntimeError:                      else:
        y = x.new_zeros(())                       y = x[x > 0].max()

Before each call into PyTorch inside such a `try`, the conditions under which the call fails are asked like any other
condition. On the failing side the error is raised, and Python's own handler takes it.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor

from transplant._support import torch_private
from transplant._support.trees import leaves
from transplant.capture import locations
from transplant.capture.control.path_explorer import PathExplorer
from transplant.capture.control.python import bytecode
from transplant.capture.control.signals import Pinned, Refusal
from transplant.capture.control.symbolic.guards import expression_of
from transplant.capture.control.symbolic.numbers import SYMBOLIC, as_tensor
from transplant.capture.control.symbolic.rebuilding import can_rebuild, rebuilt
from transplant.capture.trace.custom_ops import define
from transplant.errors import TransplantError
from transplant.registry.values import Arguments

Requirement = tuple[Tensor, type[Exception]]  # What must hold everywhere, and the error that PyTorch raises otherwise.
_POSITIVE_DEFINITE = define(
    "is_positive_definite",
    lambda input, upper: torch.linalg.cholesky_ex(input, upper=upper).info == 0,
    lambda input, upper: input.new_empty(input.shape[:-2], dtype=torch.bool),
    default="Tensor input, bool upper",
)
_NEVER_FAILING = ("__get__", "size", "dim", "numel")


def _positive_definite(input: Tensor, upper: bool = False) -> Requirement:
    return _POSITIVE_DEFINITE(input, upper), torch.linalg.LinAlgError


def _invertible(A: Tensor, *_: object, **__: object) -> Requirement:
    return torch.linalg.lu_factor_ex(A).LU.diagonal(0, -2, -1) != 0, torch.linalg.LinAlgError


def _index_in_range(input: Tensor, index: object, *_: object) -> Requirement | None:
    if not _holds_integers(index):
        return None
    return (index >= -input.shape[0]) & (index < input.shape[0]), IndexError  # type: ignore[operator]


def _rows_in_range(input: Tensor, weight: Tensor, *_: object, **__: object) -> Requirement:
    return (input >= 0) & (input < weight.shape[0]), IndexError


def _gathered_in_range(input: Tensor, dim: int, index: Tensor, **_: object) -> Requirement:
    return (index >= 0) & (index < input.shape[dim]), RuntimeError


def _probabilities(input: Tensor, *_: object, **__: object) -> Requirement:
    return (input >= 0) & (input <= 1), RuntimeError


def _weights_to_draw_by(input: Tensor, *_: object, **__: object) -> Requirement:
    return input.isfinite() & (input >= 0) & (input.sum(-1, keepdim=True) > 0), RuntimeError


def _holds_integers(thing: object) -> bool:
    return isinstance(thing, Tensor) and thing.dtype in (torch.int32, torch.int64)


# By the function's name. Each takes its arguments, and gives None for a call that it does not cover.
_VALUE_REQUIREMENTS: dict[str, Callable[..., Requirement | None]] = {
    **dict.fromkeys(("cholesky", "linalg_cholesky"), _positive_definite),
    **dict.fromkeys(("inverse", "linalg_inv", "linalg_solve"), _invertible),
    "__getitem__": _index_in_range,
    "embedding": _rows_in_range,
    "gather": _gathered_in_range,
    **dict.fromkeys(("binary_cross_entropy", "bernoulli"), _probabilities),
    "multinomial": _weights_to_draw_by,
}
_Domain = list[tuple[Callable[[Tensor], Tensor], type[Exception]]]
_TO_WHOLE_NUMBERS: _Domain = [(torch.isnan, ValueError), (torch.isinf, OverflowError)]
# For Python's functions of one number: the numbers that each rejects, with its error.
_DOMAINS: dict[object, _Domain] = {
    **dict.fromkeys((math.log, math.log2, math.log10), [(lambda x: x <= 0, ValueError)]),  # noqa: RUF024
    math.sqrt: [(lambda x: x < 0, ValueError)],
    **dict.fromkeys((int, math.floor, math.ceil), _TO_WHOLE_NUMBERS),
}
# These check their integer arguments, and so do the converted files.
_CHECKING_INTEGERS = ("__getitem__", "__setitem__", "index", "scatter", "take", "one_hot", "embedding", "bincount")


def may_suppress(context: object) -> bool:
    """Whether a context manager, other than `contextlib.suppress`, may swallow an exception."""
    generator = getattr(context, "gen", None)  # `contextlib.contextmanager` keeps it there.
    if generator is not None:
        return locations.is_users(generator.gi_code.co_filename) and bytecode.swallows_at_a_yield(generator.gi_code)
    return exit_may_suppress(getattr(type(context), "__exit__", None))


def exit_may_suppress(method: object) -> bool:
    code = getattr(method, "__code__", None)
    return code is not None and locations.is_users(code.co_filename) and bytecode.may_return_something(code)


def is_inside_a_native_handler() -> bool:
    """Whether a frame that Python itself runs, and not the interpreter, would catch an operator's error."""
    frames = (frame for frame in locations.running_frames() if locations.is_users(frame.f_code.co_filename))
    return any(map(bytecode.swallows_input_errors, frames))


class CaughtFailures:
    """Branches on the failure of each operator that the model calls inside a handler."""

    def __init__(self, explorer: PathExplorer) -> None:
        self.explorer, self.journal, self.judge = explorer, explorer.journal, explorer.judge

    def is_caught(self, error: Exception) -> bool:
        handlers = self.explorer.handlers
        is_swallowed = any(handler.swallows for handler in handlers)
        return (is_swallowed and any(handler.catches(error) for handler in handlers)) or is_inside_a_native_handler()

    def before_call(self, func: Callable[..., object], args: Sequence[object], kwargs: Arguments) -> None:
        """Raises the call's error on the side where the call fails."""
        name = getattr(func, "__name__", "")
        if name in _NEVER_FAILING or not any(self.is_caught(kind()) for kind in bytecode.INPUT_ERRORS):
            return
        while (condition := self.journal.once(lambda: self._size_condition(func, args, kwargs))) is not None:
            self.explorer.ask(rebuilt(condition, self.journal.numbers))  # On its failing side, the call raises.
        for length in (length for tensor in leaves([args, kwargs], Tensor) for length in tensor.shape):
            if isinstance(length, torch.SymInt) and self.explorer.known(length == 0) is not False:
                error = self.journal.once(lambda length=length: self._error_when_empty(func, args, kwargs, length))  # type: ignore[misc]
                if error and self.is_caught(error) and self.explorer.ask(length == 0):
                    raise error
        self._check_values(name, args, kwargs)

    def before_python_call(self, function: object, args: Sequence[object]) -> None:
        """Raises the error of a function such as `math.log` on the side where its argument is out of its domain."""
        if not args or not isinstance(args[0], Tensor | torch.SymInt | torch.SymFloat):
            return
        for is_rejected, kind in _DOMAINS.get(function, ()):
            error = kind("math domain error")
            if self.is_caught(error) and is_rejected(as_tensor(args[0])):
                raise error

    def _check_values(self, name: str, args: Sequence[object], kwargs: Arguments) -> None:
        requirement = _VALUE_REQUIREMENTS[name](*args, **kwargs) if name in _VALUE_REQUIREMENTS else None
        place = locations.without_folder(locations.here())
        if requirement is not None:
            holds, kind = requirement
            error = kind(f"`{name}` fails for these values")
            if self.is_caught(error) and not holds.all():
                raise error
        elif name.startswith("linalg_") and not name.endswith(("norm", "_ex", "det")):
            self.explorer.require(
                next(leaves([args, kwargs], Tensor)).isfinite().all(), f"PyTorch may take the handler around {place}"
            )
        elif name.startswith(_CHECKING_INTEGERS) and any(map(_holds_integers, leaves([args[1:], kwargs], Tensor))):
            self.explorer.notes[
                f"Every file fails where an index is out of range at {place}, though PyTorch catches that."
            ] = None

    def _size_condition(
        self, func: Callable[..., object], args: Sequence[object], kwargs: Arguments
    ) -> sympy.Basic | None:
        """An open condition on sizes whose one side makes the call fail with an error that is caught."""
        assumed, error = self._dry_run(func, args, kwargs, ())
        for count, condition in enumerate(assumed):
            if not can_rebuild(condition, self.journal.numbers):
                continue
            if self.judge.decide(condition) is not None:
                continue
            _, other_error = self._dry_run(func, args, kwargs, (*assumed[:count], sympy.Not(condition)))
            if (error is None) != (other_error is None) and self.is_caught(error or other_error):  # type: ignore[arg-type]
                return condition
        return None

    def _dry_run(
        self, func: Callable[..., object], args: Sequence[object], kwargs: Arguments, facts: Sequence[sympy.Basic]
    ) -> tuple[list[sympy.Basic], Exception | None]:
        """Runs the call for its shapes alone. Returns what it assumed about sizes, and its error."""
        with self.judge.supposing(facts) as assumed, torch_private.untraced(self.judge.environment):
            try:
                func(*args, **kwargs)
            except (TransplantError, torch_private.GuardOnDataDependentSymNode, Pinned, Refusal):
                return [], None
            except Exception as error:
                return assumed, error
        return assumed, None

    def _error_when_empty(
        self, func: Callable[..., object], args: Sequence[object], kwargs: Arguments, length: torch.SymInt
    ) -> Exception | None:
        """Shape rules do not check for empty inputs, so the call runs on small real tensors."""

        def error_at(size: int) -> Exception | None:
            def plain(number: Any) -> Any:
                expression = expression_of(number).xreplace({length.node.expr: sympy.Integer(size)})
                point = {symbol: self.judge.example.get(symbol, sympy.Integer(2)) for symbol in expression.free_symbols}
                return (float if isinstance(number, torch.SymFloat) else int)(expression.xreplace(point))

            def real(thing: Any) -> object:
                if not isinstance(thing, Tensor):
                    return plain(thing)
                return torch.zeros([plain(n) for n in thing.shape], dtype=thing.dtype)

            try:
                with torch_private.outside_export():
                    real_args, real_kwargs = torch_private.pytree.tree_map_only(
                        (Tensor, *SYMBOLIC), real, (args, kwargs)
                    )
                    func(*real_args, **real_kwargs)
            except Exception as error:
                return error.with_traceback(None)
            return None

        return error_at(0) if error_at(2) is None else None

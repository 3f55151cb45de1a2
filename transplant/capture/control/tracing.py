"""Traces a model with its branches and loops: hooks the interpreter into its calls, and Python's truth tests."""

import contextlib
import copy
import functools
import inspect
import itertools
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeGuard, cast
from unittest import mock

import sympy
import torch
from torch import Tensor, nn
from torch.nn import functional

from transplant._support import torch_private
from transplant._support.patches import Patch, patched, patched_all
from transplant._support.torch_private import memory_of
from transplant._support.trees import as_list, leaves, per_axis
from transplant.capture import locations
from transplant.capture.attempt import (
    Attempt,
    CaptureMode,
    NeedsExactSlices,
    NeedsSeparatePaths,
    Outputs,
    SizeDependent,
    Tracer,
    UnlikeEdge,
)
from transplant.capture.control.aliases import AliasedWrite
from transplant.capture.control.floats import CarriedFloats, NeedsExactFloats, StateFloats
from transplant.capture.control.fork_merge import Exit, ForkMerge, Piece, Result, checked
from transplant.capture.control.handlers import CaughtFailures
from transplant.capture.control.path_explorer import PathExplorer
from transplant.capture.control.python import plain_python, rewriting, text
from transplant.capture.control.python.builtins import Builtins, StandIn, is_dynamic, is_instance, plain_type
from transplant.capture.control.python.containers import CONTAINERS, HARMLESS_ON_A_RUN, Container, DistinctItems
from transplant.capture.control.python.interpreter import Frame, Variables, is_interpreters, truth_of
from transplant.capture.control.python.sequences import FIX_THE_LENGTH, Counted, as_numbers, counted
from transplant.capture.control.python.source import Source, source_of
from transplant.capture.control.python.tensor_lists import TensorList, has_run
from transplant.capture.control.python.text import ComparedText
from transplant.capture.control.replay import ReplayLog
from transplant.capture.control.signals import Escape, Refusal, Unmergeable
from transplant.capture.control.symbolic.axes import TracedAxes
from transplant.capture.control.symbolic.guards import GuardEvaluator
from transplant.capture.control.symbolic.number_overrides import SymbolicNumbers
from transplant.capture.control.symbolic.numbers import SYMBOLIC
from transplant.capture.module.flatten import FlatModule
from transplant.capture.overrides.slices import Slices, axes_indexed_by
from transplant.capture.script.decompile import python_function
from transplant.capture.state.sentinels import Sentinel
from transplant.capture.state.writes import WriteLog
from transplant.capture.trace.constant_folding import Fixed, Untrained, fixed_value

_NOT_THE_MODELS = ("numpy", "sympy", "scipy", "typing_extensions")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_TAKING_ANY_TEXT = (isinstance, type, getattr, hasattr, torch._assert)
_RECURSION_LIMIT = 20_000  # each of the model's frames takes a dozen of ours


class Interpreter(Tracer):
    """Traces every path of the model's Python code.

    Args:
        stored: Each traced tensor that no training changes, with the real one.
        note: Hears each condition on sizes that holds for the example, and whether the model itself asks it.
        notes: Gets the notes for the report.
    """

    def __init__(
        self,
        flat: FlatModule,
        tensors: Sequence[Tensor],
        axes: TracedAxes,
        attempt: Attempt,
        stored: Untrained,
        note: Callable[[sympy.Basic, bool], None],
        notes: list[str],
        slices: Slices,
    ) -> None:
        self.flat, self.stored, self.notes = flat, stored, notes
        self.judge = judge = GuardEvaluator(
            tensors[0].fake_mode.shape_env, axes, lambda assumption: note(assumption, False)
        )

        def note_question(question: sympy.Basic) -> None:
            note(question if question.xreplace(judge.example) is sympy.true else sympy.Not(question), True)

        def make_slices_exact() -> None:
            if slices.has_guessed and not slices.are_all_exact:
                raise Escape(NeedsExactSlices("The length of a slice depends on which of two sizes is larger."))
            slices.are_all_exact = True

        floats = CarriedFloats(in_float64=attempt.has_exact_floats)
        leaves_out_edges = attempt.mode is CaptureMode.USUAL_PATHS
        self.explorer = PathExplorer(
            flat.model,
            judge,
            ReplayLog(judge),
            note_question,
            leaves_out_edges,
            attempt.kept_apart,
            floats,
            make_slices_exact,
        )
        self.explorer.journal.numbers |= {length.node.expr: length for length in axes.lengths.values()}
        self.state_floats = StateFloats(floats)

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        # These are the tracer's own. Autograd would take each written view again, with sizes that nothing names.
        for weight in self.flat.model.parameters():
            weight.requires_grad = False
        with contextlib.ExitStack() as stack:
            if self.flat.lifted_state:
                stack.enter_context(
                    mock.patch.multiple(self.flat.lifted_state, traced_phase=None, on_numbers=self.state_floats.see)
                )
            stack.enter_context(_Hooks(self.explorer, self.stored).installed())
            stack.enter_context(self.explorer.journal)
            yield
        for stretch in self.judge.stretches:
            if not stretch.is_conditional:
                stretch.facts = self.judge.facts
        self.judge.is_tracing_again = True
        self.notes += self.explorer.notes

    def run(self, call: Callable[[], Outputs]) -> Outputs:
        def returning() -> Result:
            outputs = call()
            self.explorer.journal.aliases.note_reads(map(memory_of, outputs.values()), self.explorer.journal.cursor)
            return Exit.RETURN, outputs

        try:
            return cast(Outputs, ForkMerge(self.explorer, Piece(returning, is_last_resort=True)).run()[1])
        except AliasedWrite as refusal:
            raise NeedsSeparatePaths(str(refusal), refusal.origin) from None
        except Unmergeable as problem:
            advice = "Make both sides give tensors of the same kind, or give the axis that decides a number."
            message = str(Refusal(f"has two sides after which {problem.reason}", advice, problem.place))
            error = UnlikeEdge(message) if self.explorer.has_edges else SizeDependent(message)
            error.condition = problem.condition
            raise error from None
        except Refusal as refusal:
            error = SizeDependent(str(refusal))
            error.condition = refusal.condition
            raise error from refusal.__cause__

    def open_conditions(self) -> list[Tensor]:
        units = [taker for taker in self.explorer.running if isinstance(taker, ForkMerge)]
        return [fork.condition for unit in units for fork in unit.forks]

    def possibly_written(self) -> set[int]:
        return set(self.explorer.journal.aliases.stale)

    def finished(self, outputs: Outputs) -> tuple[Tensor, ...]:
        exact = self.state_floats.finish()
        if self.explorer.floats.need_float64:
            raise NeedsExactFloats(exact)
        first, *others = outputs.values()
        return checked(first, self.explorer.checks), *others


def traced_outputs(flat: FlatModule, tensors: Sequence[Tensor], log: WriteLog) -> Outputs:
    results = flat.traced_results(tensors, log)
    if any(isinstance(thing, TensorList | Counted) for _, thing in results):
        raise Refusal("returns a list of dynamic length", "Stack its items, or give the axis a number.")
    return {path: thing for path, thing in results if isinstance(thing, Tensor)}


class _Hooks:
    def __init__(self, explorer: PathExplorer, stored: Untrained) -> None:
        self.explorer, self.journal, self.stored = explorer, explorer.journal, stored
        self.own_modules = set(map(id, explorer.model.modules()))
        self.failures = CaughtFailures(explorer)
        self.numbers = SymbolicNumbers(explorer, self.failures)
        self.builtins: dict[object, StandIn] = {
            **Builtins(self.call, explorer).table,
            **dict.fromkeys((set, frozenset), self.distinct),
            **{function: functools.partial(self.attribute, function) for function in (getattr, hasattr)},
            next: self.next_item,
        }
        self.builtins_by_id = {id(function): stand_in for function, stand_in in self.builtins.items()}
        self.hooks = {
            rewriting.CALL: self.call,
            rewriting.PART: self.container,
            rewriting.OPERAND: self.operand,
            rewriting.IS: _is,
            rewriting.SUBJECT: lambda thing: self.operand(_plain_flag(thing)),
            rewriting.EACH: self.each,
            rewriting.UNPACKED: self.unpacked,
        }
        self.journal.settle, self.journal.before_call = explorer.settle, self.before_call
        self.journal.stand_ins = {
            Tensor.__bool__: lambda tensor: explorer.ask(truth_of(tensor)),
            torch.is_nonzero: lambda tensor: explorer.ask(truth_of(tensor)),
            Tensor.item: self.item,
            Tensor.tolist: self.as_list,
            Tensor.__index__: lambda tensor: tensor.item().__index__(),
            Tensor.__int__: lambda tensor: int(tensor.item()),
            Tensor.__float__: lambda tensor: float(tensor.item()),
            Tensor.__contains__: lambda tensor, thing: bool((tensor == thing).any()),
            Tensor.__format__: self.numbers.format_tensor,
            Tensor.__repr__: self.numbers.describe_tensor,
            **dict.fromkeys((torch.equal, Tensor.equal), lambda a, b: a.shape == b.shape and bool((a == b).all())),
            **dict.fromkeys((torch.allclose, Tensor.allclose), lambda *a, **k: bool(torch.isclose(*a, **k).all())),
            **{method: functools.partial(self.indexed, method) for method in (Tensor.__getitem__, Tensor.__setitem__)},
            functional.interpolate: self.resized,
            **dict.fromkeys((torch.squeeze, Tensor.squeeze), self.squeezed),
            **{operator: functools.partial(self.higher_order, operator) for operator in torch_private.control_flow()},
        }

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        modules = list(self.explorer.model.modules())
        owners = [*dict.fromkeys(kind for module in modules for kind in type(module).__mro__), *modules]
        patches: list[Patch] = self.numbers.patches()
        for owner in owners:
            if _is_the_models(own := vars(owner).get("forward")):
                patches.append((owner, "forward", self.forward(own)))
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(max(limit, _RECURSION_LIMIT))
        try:
            with patched_all(patches), torch_private.divisions_by_a_zero_hint():
                yield
        finally:
            sys.setrecursionlimit(limit)

    def before_call(self, func: StandIn, args: Sequence[object], kwargs: dict[str, object]) -> None:
        """Only the model's own calls can fail in a way that it catches, and not those that merge its branches."""
        if getattr(func, "__name__", "").strip("_") in _COMPARISONS:
            for number in leaves(args, torch.SymFloat):
                self.explorer.floats.note_decision(number.node.expr)
        # The first two frames are this one and the journal's.
        for frame in itertools.islice(locations.running_frames(), 2, None):
            if locations.is_users(frame.f_code.co_filename):
                self.failures.before_call(func, args, kwargs)
                return
            if is_interpreters(frame) and not locations.is_relay(frame.f_code):
                return

    def container(self, thing: object) -> object:
        if isinstance(thing, CONTAINERS) and not isinstance(thing, Sentinel):
            return Container(self.explorer, thing)
        return self.operand(thing) if isinstance(thing, str) else thing

    def operand(self, thing: object) -> object:
        return ComparedText(self.explorer.texts, thing) if self.explorer.texts.are_in(thing) else thing

    def next_item(self, iterator: object, *default: object) -> object:
        self.explorer.check_consumable(iterator)
        return NotImplemented

    def distinct(self, items: Any = ()) -> object:
        is_dynamic_list = isinstance(items, list | tuple) and is_dynamic(items)
        return DistinctItems(items) if is_dynamic_list else NotImplemented

    def attribute(self, look_up: StandIn, owner: object, name: str, *default: object) -> object:
        texts = self.explorer.texts
        if not texts.are_in(name):
            return NotImplemented
        return look_up(owner, next((own for own in dir(owner) if texts.equal(name, own)), name), *default)

    def forward(self, function: types.FunctionType) -> StandIn:
        @functools.wraps(function)
        def forward(*args: object, **kwargs: object) -> object:
            return self.call(function)(*args, **kwargs)

        return forward

    def call(self, function: Any) -> StandIn:
        """What the model calls in place of a function."""
        target = self.target_of(function)
        if target is not function or isinstance(function, nn.Module) or not self.explorer.texts:
            return target

        @locations.relay
        def with_text_checked(*args: object, **kwargs: object) -> object:
            self.explorer.texts.check_call(function, args, kwargs)
            return target(*args, **kwargs)

        return with_text_checked

    def target_of(self, function: Any) -> StandIn:
        if self.journal.is_busy:
            return function  # type: ignore[no-any-return]
        owner, name = getattr(function, "__self__", None), getattr(function, "__name__", None)
        if isinstance(function, types.BuiltinMethodType | types.MethodType) and isinstance(owner, Tensor):
            unbound = getattr(Tensor, str(name), None)
            return functools.partial(self.call(unbound), owner) if id(unbound) in self.builtins_by_id else function
        if (
            isinstance(function, types.BuiltinMethodType)
            and isinstance(owner, dict)
            and name in ("get", "setdefault", "pop")
        ):
            return lambda key, *default: function(Container(self.explorer, owner).stored_key(key), *default)
        if isinstance(function, types.BuiltinMethodType) and isinstance(owner, list):
            return self.list_method(owner, function)
        if stand_in := self.builtins_by_id.get(id(function)):
            return self.overridden(function, stand_in)
        if isinstance(function, types.MethodType):
            return functools.partial(self.call(function.__func__), owner)
        if type(function) is functools.partial:
            return functools.partial(self.call(function.func), *function.args, **function.keywords)
        if isinstance(function, torch.jit.ScriptFunction):
            return self.call(python_function(function.inlined_graph, function.schema))
        if hasattr(function, "cache_info") and hasattr(function, "__wrapped__"):  # it would keep a traced tensor
            return self.call(function.__wrapped__)
        if _is_the_models(function) and (source := source_of(function)):
            return functools.partial(self.interpreted, function, source)
        if isinstance(function, types.BuiltinFunctionType) and str(function.__module__).startswith("torch"):
            return _with_plain_flags(function)
        if isinstance(function, nn.Module) and id(function) not in self.own_modules:
            return functools.partial(self.call_of_a_stranger, function)
        if isinstance(function, type):
            return functools.partial(self.constructed, function)
        if _is_the_models(own := inspect.getattr_static(type(function), "__call__", None)):
            return functools.partial(self.call(own), function)
        return function  # type: ignore[no-any-return]

    def overridden(self, function: StandIn, override: StandIn) -> StandIn:
        @locations.relay
        def call(*args: object, **kwargs: object) -> object:
            if function not in _TAKING_ANY_TEXT and self.explorer.texts.are_in(
                [arg for arg in args if type(arg) is str]
            ):
                raise text.refusal()
            self.failures.before_python_call(function, args)
            result = override(*args, **kwargs)
            return function(*args, **kwargs) if result is NotImplemented else result

        return call

    def call_of_a_stranger(self, module: nn.Module, /, *args: object, **kwargs: object) -> object:
        """A module that is no part of the model: a global one, or one that `forward` makes."""
        with contextlib.ExitStack() as stack:
            for part in module.modules():
                if id(part) not in self.own_modules and "forward" not in vars(part):
                    stack.enter_context(patched(part, "forward", self.call(part.forward)))
            return module(*args, **kwargs)

    def interpreted(self, function: types.FunctionType, source: Source, /, *args: object, **kwargs: object) -> object:
        binder = types.FunctionType(source.binder, {"locals": locals}, function.__name__, function.__defaults__)
        binder.__kwdefaults__ = function.__kwdefaults__
        variables = Variables(function, source.local_names, self.hooks)
        variables.update(binder(*args, **kwargs))
        return Frame(self.explorer, source, variables).result()

    @locations.relay
    def constructed(self, kind: Any, /, *args: object, **kwargs: object) -> object:
        if issubclass(kind, nn.Module) and kind.__module__.startswith("torch.") and is_dynamic(args, kwargs):
            with patched(sys.modules[kind.__module__], "isinstance", is_instance):
                return kind(*args, **kwargs)
        start, is_plain = kind.__init__, type(kind) is type and kind.__new__ is object.__new__
        if not (is_plain and _is_the_models(start)):
            self.explorer.texts.check_call(kind, args, kwargs)
            return kind(*args, **kwargs)
        thing: object = object.__new__(kind)
        self.call(start)(thing, *args, **kwargs)
        return thing

    def list_method(self, items: list[object], method: types.BuiltinMethodType) -> StandIn:
        def call(*args: Any, **kwargs: object) -> object:
            if method.__name__ in ("index", "count", "remove") and self.explorer.texts.are_in(items, args):
                args = (ComparedText(self.explorer.texts, args[0]), *args[1:])
            if method.__name__ == "extend" and not has_run(args[0]) and counted(args[0]) is not None:
                args = (self.builtins[list](args[0]),)
            if (
                not has_run(items)
                or method.__name__ in HARMLESS_ON_A_RUN
                or (method.__name__, *args[:1]) == ("insert", 0)
            ):
                return method(*args, **kwargs)
            if method.__name__ != "reverse":
                raise Refusal(f"calls `{method.__name__}` on a list of dynamic length", FIX_THE_LENGTH)
            items[:] = self.builtins[list](self.builtins[reversed](items))
            return None

        return call

    def each(self, native: types.FunctionType, items: object, number: int, is_nested: bool) -> object:
        if self.journal.is_busy or not (is_nested or counted(items) is not None):
            return native(items)
        return self.interpreted(native, rewriting.LOOP_FORMS[number](), items)

    def unpacked(self, thing: object, count: int) -> object:
        if self.journal.is_busy or (items := counted(thing)) is None:
            return thing
        if not items.has(count - 1) or items.has(count):
            raise ValueError(f"not {count} values to unpack")
        return list(map(items.item, range(count)))

    def fixed(self, tensor: Tensor) -> Fixed | None:
        """Its numbers, where no input and no trained weight reaches it. With other buffers, the model then fails."""
        found = self.journal.once(lambda: fixed_value(tensor, self.stored))
        if found and found.is_stored:
            where = locations.without_folder(locations.describe(locations.model_frames(), with_code=False))
            message = f"The model was converted for other numbers in the buffer that {where} reads."
            self.explorer.require((tensor == torch.tensor(found.numbers, dtype=tensor.dtype)).all(), message)
        return found

    def item(self, tensor: Tensor) -> object:
        if not (found := self.fixed(tensor)):
            number = self.journal.natively(Tensor.item)(tensor)
            frame = locations.calling_user_frame() if isinstance(number, torch.SymBool) else None
            is_native = frame is not None and not isinstance(frame.f_globals, Variables)
            return self.explorer.ask(number) if is_native else number  # Such code may test it with `is`.
        return next(leaves(found.numbers, (int, float, complex)))

    def as_list(self, tensor: Tensor) -> object:
        if found := self.fixed(tensor):
            return copy.deepcopy(found.numbers)
        if counted(tensor) is not None:
            return as_numbers(tensor)
        return [row.tolist() for row in tensor] if tensor.ndim else tensor.item()

    def higher_order(self, operator: object, *args: object, mutated_arg_indices: str = "") -> object:
        """Which arguments it writes is seen as they are written."""
        return self.builtins[operator](*args)

    def indexed(self, method: StandIn, tensor: Tensor, where: object, *value: object) -> object:
        """PyTorch would ask a tensor in a slice for a plain number, and takes no dynamic one among several indices."""
        parts, axis = [], 0
        given = list(where) if isinstance(where, tuple) else [where]
        for place, part in enumerate(given):
            if isinstance(part, slice):
                part = slice(*(x.item() if isinstance(x, Tensor) else x for x in (part.start, part.stop, part.step)))
            if isinstance(part, torch.SymInt):
                tensor = tensor.select(axis, part)
                continue
            parts.append(part)
            axis += (
                tensor.ndim - axis - sum(map(axes_indexed_by, given[place + 1 :]))
                if part is ...
                else axes_indexed_by(part)
            )
        return self.journal.natively(method)(
            tensor, tuple(parts) if isinstance(where, tuple) or not parts else parts[0], *value
        )

    def resized(self, input: Tensor, size: object = None, scale_factor: object = None, **options: object) -> Tensor:
        """A dynamic factor that only sets the size is applied here, so that the size can be shortened."""
        if options.get("recompute_scale_factor") and size is None and is_dynamic(scale_factor):
            factors = per_axis(scale_factor, input.ndim - 2)
            long = [torch.sym_int(length * factor) for length, factor in zip(input.shape[2:], factors, strict=True)]
            size = self.journal.once(lambda: [self.explorer.judge.shortened(n) if is_dynamic(n) else n for n in long])
            for length in leaves(size, (int, torch.SymInt)):
                self.explorer.assume(length >= 1)  # or the operator fails
            scale_factor = options["recompute_scale_factor"] = None
        return self.journal.natively(functional.interpolate)(input, size, scale_factor, **options)

    def squeezed(self, input: Tensor, dim: Any = None, *more: int, axis: Any = None) -> Tensor:
        """Whether a dynamic axis goes is a question like any other."""
        dim = axis if dim is None else dim
        named = range(input.ndim) if dim is None else [*as_list(dim), *more]
        if not input.ndim or not any(isinstance(input.shape[place], torch.SymInt) for place in named):
            return self.journal.natively(Tensor.squeeze)(input, list(named))
        for place in sorted((place % input.ndim for place in named), reverse=True):
            if not self.explorer.usually(input.shape[place] != 1, "`squeeze` meets an axis of length 1"):
                input = input.select(place, 0)
        return input


def _is_the_models(function: object) -> TypeGuard[types.FunctionType]:
    """Also a decorator's wrapper around one, such as that of `no_grad`."""
    if not isinstance(function, types.FunctionType):
        return False
    inner = inspect.unwrap(function)
    if not isinstance(inner, types.FunctionType) or str(inner.__module__).partition(".")[0] in _NOT_THE_MODELS:
        return False
    return locations.is_users(inner.__code__.co_filename) or inner.__code__.co_filename == plain_python.__file__


def _is(one: object, other: object) -> bool:
    """Python's `is`. A bool is True or False itself, and so, in effect, is a small whole number."""
    if not isinstance(one, SYMBOLIC) and not isinstance(other, SYMBOLIC):
        return one is other
    kinds = {plain_type(one), plain_type(other)}
    if kinds == {bool}:
        return bool(one) == bool(other)
    return one is other or (kinds == {int} and bool(one == other))


def _with_plain_flags(function: StandIn) -> StandIn:
    @locations.relay
    def call(*args: object, **kwargs: object) -> object:
        return function(*map(_plain_flag, args), **{name: _plain_flag(given) for name, given in kwargs.items()})

    return call


def _plain_flag(argument: object) -> object:
    """No operator takes a dynamic flag, such as `is_causal=length > 1`."""
    return bool(argument) if isinstance(argument, torch.SymBool) else argument

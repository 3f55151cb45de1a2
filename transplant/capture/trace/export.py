"""Calls `torch.export` with a tracer inside, and turns its failures into refusals that name the model's line."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import Tensor

from transplant._support.patches import messages_dropped
from transplant._support.torch_private import (
    ShapeEnv,
    ShapeGuard,
    logarithms_allowed,
    quick_batch_norms,
    without_tensor_meta,
)
from transplant.capture import locations
from transplant.capture.attempt import Attempt, CaptureMode, MergedAxes, NeedsInterpreter, Outputs, Tracer
from transplant.capture.control.signals import Escape
from transplant.capture.control.symbolic.axes import TracedAxes
from transplant.capture.control.tracing import Interpreter, traced_outputs
from transplant.capture.module.flatten import FlatModule
from transplant.capture.module.precision import modules_in_place
from transplant.capture.numpy.hooks import traced_arrays
from transplant.capture.overrides.functions import FunctionOverrides
from transplant.capture.overrides.packed_sequences import packed_sequences
from transplant.capture.overrides.slices import Slices
from transplant.capture.state.writes import WriteLog
from transplant.capture.trace.eager_view import as_if_eager
from transplant.capture.trace.known_values import KnownValues
from transplant.capture.trace.straight_line import StraightLine
from transplant.errors import TransplantError, UnsupportedError, first_line
from transplant.reference import samples
from transplant.spec.model import Input, axis_bounds, axis_sizes


@dataclass(frozen=True)
class Guard:
    """A condition on sizes that holds where the model was traced."""

    condition: Any  # a sympy expression
    place: str
    is_users: bool  # the model's code asks it, and not an operator's shape rule


@dataclass
class Exported:
    """A traced model.

    Attributes:
        axes: The names of the dynamic axes, by their symbols.
        sizes: The sizes at which it was traced.
        needed_bounds: The axes whose declared bounds have decided a condition of the model's.
        written: The paths of the places in the model that some path writes, apart from the state that is carried.
    """

    guards: list[Guard]
    sizes: dict[str, int]
    program: Any = None
    axes: dict[Any, str] = field(default_factory=dict)
    needed_bounds: set[str] = field(default_factory=set)
    written: set[str] = field(default_factory=set)
    has_guessed_slices: bool = False
    notes: list[str] = field(default_factory=list)


@dataclass
class Trace:
    """What code that runs inside export works with."""

    flat: FlatModule
    inputs: Sequence[Tensor]
    tracer: Tracer
    log: WriteLog

    def call(self, tensors: Sequence[Tensor] | None = None) -> Outputs:
        """Runs the model down one path. Give it to `tracer.run` to trace all of them."""
        return traced_outputs(self.flat, self.inputs if tensors is None else tensors, self.log)


class _Answered(BaseException):
    """Ends an export whose graph is not needed."""


@contextlib.contextmanager
def export_adjusted() -> Iterator[None]:
    """The context for every call into export, which would otherwise print whole graphs and sympy tracebacks."""
    with messages_dropped(), without_tensor_meta(), logarithms_allowed():
        yield


class _Entry(torch.nn.Module):
    def __init__(self, flat: FlatModule, call: Callable[[Sequence[Tensor]], tuple[Tensor, ...]]) -> None:
        super().__init__()
        self.model, self.call = flat.model, call

    @packed_sequences()
    @traced_arrays()
    @modules_in_place()
    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        with FunctionOverrides(), KnownValues():
            return self.call(tensors)


class _GuardList(list[Any]):
    """PyTorch notes a guard's place only as an abbreviated path, so the full one is noted as it is added."""

    found: list[Guard]
    pins: list[str]  # the places at which the model's own code has turned a dynamic number into a plain one

    @locations.relay
    def append(self, guard: ShapeGuard) -> None:
        super().append(guard)
        self.found.append(Guard(guard.expr, locations.here(), locations.is_called_by_user()))
        if self.found[-1].is_users:
            self.pins.append(self.found[-1].place)


@contextlib.contextmanager
def _recorded(environment: ShapeEnv, guards: list[Guard], pins: list[str]) -> Iterator[None]:
    environment.guards = watching = _GuardList(environment.guards)
    watching.found, watching.pins = guards, pins
    environment.trace_asserts = False  # it would take a condition that looks like an `assert` for true, unchecked
    try:
        yield
    finally:
        environment.guards = list(watching)


def export(flat: FlatModule, example: Sequence[Tensor], inputs: dict[str, Input], attempt: Attempt) -> Exported:
    """Traces one call of the model."""

    def script(trace: Trace) -> tuple[Tensor, ...]:
        return trace.tracer.finished(trace.tracer.run(trace.call))

    pins: list[str] = []
    exported, fixed = _exported(flat, example, inputs, attempt, script, pins)
    equalities = [guard for guard in exported.guards if guard.condition.is_Equality and not guard.is_users]
    # Each further attempt has sizes of its own, so only the first can ask for them.
    if not attempt.sizes and not (fixed and pins) and any(_names_in(guard, exported) > 1 for guard in equalities):
        raise MergedAxes(*(_fixed_axis(*fixed[0], exported.guards).args if fixed else ["Two axes must be equal."]))
    if fixed:
        raise _fixed_axis(*fixed[0], exported.guards)
    if pins:
        raise NeedsInterpreter("needs a plain number, and gets one that depends on a dynamic size", pins[0])
    return exported


def answer_of(
    question: Callable[[Trace], Any],
    flat: FlatModule,
    example: Sequence[Tensor],
    inputs: dict[str, Input],
    attempt: Attempt,
) -> Any:
    """Runs a function inside export, for its result alone."""

    def script(trace: Trace) -> tuple[Tensor, ...]:
        raise _Answered(question(trace))

    try:
        _exported(flat, example, inputs, attempt, script, [])
    except _Answered as answered:
        return answered.args[0]


def _names_in(guard: Guard, exported: Exported) -> int:
    return len({exported.axes.get(symbol) for symbol in guard.condition.free_symbols})


def _untrained(model: torch.nn.Module) -> dict[str, Tensor]:
    return {key: x for key, x in (*model.named_parameters(), *model.named_buffers()) if not x.requires_grad}


def _exported(
    flat: FlatModule,
    example: Sequence[Tensor],
    inputs: dict[str, Input],
    attempt: Attempt,
    script: Callable[[Trace], tuple[Tensor, ...]],
    pins: list[str],
) -> tuple[Exported, list[tuple[str, str, int]]]:
    """Also returns the input, the axis and the size of each dynamic axis that the model has pinned."""
    bounds, wanted = axis_bounds(inputs), axis_sizes(inputs) | dict(attempt.sizes)
    # Export takes a size of 1 for a fixed one.
    sizes = {axis: size + (size == 1 and bounds[axis].allow(2)) for axis, size in wanted.items()}
    tensors = tuple(map(samples.tiled, example, samples.shapes_at(inputs, sizes)))
    free = [[isinstance(axis, str) and sizes[axis] > 1 for axis in described.shape] for described in inputs.values()]
    dynamic = tuple(
        {index: torch.export.Dim.AUTO for index, is_free in enumerate(row) if is_free} or None for row in free
    )
    exported = Exported([], sizes)
    entry = _Entry(flat, functools.partial(_run, script, flat, inputs, attempt, _untrained(flat.model), exported, pins))
    try:
        # Export leaves copies in place of the module's lists and dicts, which its hooks would not see.
        with export_adjusted(), quick_batch_norms(), torch.enable_grad(), flat.prepared.rolled_back():
            exported.program = torch.export.export(entry, tensors, dynamic_shapes=(dynamic,), strict=False)
    except TransplantError:
        raise
    except Escape as signal:
        raise signal.args[0] from signal.__cause__
    except Exception as problem:
        if locations.is_own_fault(problem):
            raise
        raise _refusal(problem, [axis for axis, size in wanted.items() if size != sizes[axis]]) from problem
    placeholders = [node for node in exported.program.graph.nodes if node.op == "placeholder"][-len(tensors) :]
    fixed = []
    for (name, given), row, node in zip(inputs.items(), free, placeholders, strict=True):
        for axis, is_free, length in zip(given.shape, row, node.meta["val"].shape, strict=True):
            if is_free and (not isinstance(length, torch.SymInt) or length.node.expr.is_number):
                fixed.append((name, str(axis), int(length)))
            if is_free and isinstance(length, torch.SymInt):
                exported.axes[length.node._expr] = str(axis)
    return exported, fixed


def _run(
    script: Callable[[Trace], tuple[Tensor, ...]],
    flat: FlatModule,
    inputs: dict[str, Input],
    attempt: Attempt,
    untrained: dict[str, Tensor],
    exported: Exported,
    pins: list[str],
    tensors: Sequence[Tensor],
) -> tuple[Tensor, ...]:
    """Runs inside export, where the model holds fake tensors in place of the `untrained` ones."""
    environment, axes = tensors[0].fake_mode.shape_env, TracedAxes(inputs, tensors)

    def note(condition: sympy.Basic, is_users: bool) -> None:
        if all(guard.condition != condition for guard in exported.guards):
            exported.guards.append(Guard(condition, locations.here(), is_users))

    slices = Slices(attempt.has_exact_slices, lambda: len(exported.guards))
    tracer: Tracer
    if attempt.mode is CaptureMode.ONE_PATH:
        tracer = StraightLine(flat, axes, environment)
    else:
        traced = _untrained(flat.model)
        stored = [(traced[key], real) for key, real in untrained.items()]
        tracer = Interpreter(flat, tensors, axes, attempt, stored, note, exported.notes, slices)
    log = WriteLog(tracer.open_conditions, tracer.possibly_written)
    with (
        _recorded(environment, exported.guards, pins),
        as_if_eager(flat.prepared.model_globals()),
        log.watch,
        slices,
        tracer.tracing(),
    ):
        results = script(Trace(flat, tensors, tracer, log))
    exported.needed_bounds, exported.written = axes.needed, {write.path for write in log.writes}
    exported.has_guessed_slices = slices.has_guessed
    return results


def _fixed_axis(name: str, axis: str, size: int, guards: list[Guard]) -> UnsupportedError:
    equalities = [guard for guard in guards if guard.condition.is_Equality and guard.place]
    exact = [guard for guard in equalities if guard.condition.lhs.is_Symbol and guard.condition.rhs == size]
    place = next((guard.place for guard in exact + equalities[::-1]), "")
    return UnsupportedError(
        f"The model fixes the axis '{axis}' of '{name}' at {size}{place and f', at {place}'}. "
        "Give that axis a number, or change the model so that it works at any size."
    )


def _refusal(problem: Exception, enlarged: list[str]) -> UnsupportedError:
    place = locations.of_error(problem)
    at = place and f" at {place}"
    hint = f" It was run with '{enlarged[0]}' at 2: if the model fixes that axis, give it a number." if enlarged else ""
    return UnsupportedError(f"torch.export cannot capture the model{at}: {first_line(problem)}{hint}")

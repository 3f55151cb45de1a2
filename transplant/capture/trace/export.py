"""Calls `torch.export` with one of our tracers inside, and turns its failures into refusals that name the model's line.

`capture.py` calls `export` to get a model's graph, and `evaluate_in_export` to run an analysis that needs a trace.

Two of PyTorch's terms matter here. A *guard* is a condition on the dynamic sizes that export has assumed, because it is
true for the example. Export *specializes* a dynamic size when it replaces it by the example's number, which makes the
graph wrong for other sizes. Every axis is exported as `Dim.AUTO`, so export does both silently. This module records the
guards for the parity check to test, and refuses a trace in which a size was specialized.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn, TypeVar, cast

import sympy
import torch
from torch import Tensor
from torch.export import ExportedProgram

from transplant._support.patches import messages_dropped, redirected
from transplant._support.torch_private import (
    ShapeEnv,
    ShapeGuard,
    associative_scan,
    logarithms_allowed,
    stack_traces_from,
    symbolic_results_cached,
    without_tensor_meta,
)
from transplant.capture import locations
from transplant.capture.attempt import Attempt, CaptureMode, MergedAxes, NeedsInterpreter, TracedOutputs, Tracer
from transplant.capture.control.python import native_code, plain_python
from transplant.capture.control.signals import Escape
from transplant.capture.control.symbolic.axes import TracedAxes
from transplant.capture.control.tracing import AllPathsTracer, traced_outputs
from transplant.capture.gradients.tracing import RepeatedPassRefusal, backward_passes_traced
from transplant.capture.jagged.hooks import jagged_tensors_traced
from transplant.capture.module.flatten import FlatModule
from transplant.capture.module.precision import redundant_module_moves_skipped
from transplant.capture.numpy.hooks import traced_arrays
from transplant.capture.overrides.flex_attention import flex_attention_traced
from transplant.capture.overrides.functions import FunctionOverrides
from transplant.capture.overrides.packed_sequences import packed_sequences
from transplant.capture.overrides.scans import scanned_length
from transplant.capture.overrides.slices import SliceClamping
from transplant.capture.state.writes import WriteLog
from transplant.capture.trace.constant_propagation import ConstantPropagation
from transplant.capture.trace.eager_view import as_if_eager
from transplant.capture.trace.shape_rules import direct_shape_rules
from transplant.capture.trace.straight_line import SinglePathTracer
from transplant.errors import TransplantError, UnsupportedError, first_line
from transplant.reference import samples
from transplant.spec.model import Input, axis_bounds, axis_sizes

AnalysisResult = TypeVar("AnalysisResult")


@dataclass(frozen=True)
class Guard:
    """A condition on sizes that is true at the sizes at which the model was traced.

    Attributes:
        condition: A sympy expression over export's symbols.
        location: The source location of the model's line that led to it.
        is_from_user_code: Whether the model's own code tested it. If not, an operator's shape rule did.
    """

    condition: sympy.Basic
    location: str
    is_from_user_code: bool


@dataclass
class Exported:
    """A traced model, with what the trace has assumed and found. The fields are filled in as the trace goes on.

    Attributes:
        guards: The conditions on sizes that the trace has met.
        sizes: The size of each dynamic axis at which the model was traced.
        program: What torch.export has returned. It is None until then.
        axes: The names of the dynamic axes, by export's symbols.
        needed_bounds: The axes whose declared bounds have decided one of the model's conditions.
        written: The paths in the model that some path of its code writes, apart from the state that is lifted.
        has_guessed_slices: Whether export has assumed the length of a slice from the example.
        notes: Sentences for the report.
    """

    guards: list[Guard]
    sizes: dict[str, int]
    program: ExportedProgram = None
    axes: dict[sympy.Expr, str] = field(default_factory=dict)
    needed_bounds: set[str] = field(default_factory=set)
    written: set[str] = field(default_factory=set)
    has_guessed_slices: bool = False
    notes: list[str] = field(default_factory=list)


@dataclass
class TraceContext:
    """Gives code that runs inside export the model, its traced inputs, the tracer, and the log of its writes."""

    flat: FlatModule
    inputs: Sequence[Tensor]
    tracer: Tracer
    log: WriteLog

    def call(self, tensors: Sequence[Tensor] | None = None) -> TracedOutputs:
        """Run one path of the model, on `inputs` by default. Pass this method to `tracer.run` to trace all paths."""
        return traced_outputs(self.flat, self.inputs if tensors is None else tensors, self.log)


class _SpecializedAxis(NamedTuple):
    """An axis of an input that should be dynamic, and that export has fixed at one size."""

    input_name: str
    axis: str
    size: int


class _AnalysisFinished(BaseException):
    """Ends an export whose graph is not needed. Its argument is the result of the analysis."""


def export(flat: FlatModule, example: Sequence[Tensor], inputs: dict[str, Input], attempt: Attempt) -> Exported:
    """Trace one call of the model, and check that every dynamic axis has stayed dynamic.

    Raises:
        MergedAxes: A shape rule has made two axes equal. That may not happen at sizes where they differ.
        NeedsInterpreter: The model's Python code depends on a dynamic size, and the attempt traces only one path.
        UnsupportedError: The model works only at one size of an axis, or export cannot trace it.
    """

    def trace_one_call(trace: TraceContext) -> tuple[Tensor, ...]:
        return trace.tracer.finish_outputs(trace.tracer.run(trace.call))

    run = _ExportRun(flat, inputs, attempt, trace_one_call)
    exported = run.export(example)
    specialized = run.name_dynamic_axes()
    fixed_axis_error = _fixed_axis_error(specialized[0], exported.guards) if specialized else None
    # Other sizes do not help if the model's own code has fixed an axis. And each attempt that `MergedAxes` leads to has
    # sizes of its own, so only an attempt without any may ask for them.
    may_try_other_sizes = not attempt.sizes and not (specialized and run.user_guard_locations)
    if may_try_other_sizes and any(_equates_two_axes(guard, exported) for guard in exported.guards):
        raise MergedAxes(str(fixed_axis_error or "Two axes must be equal."))
    if fixed_axis_error:
        raise fixed_axis_error
    if run.user_guard_locations:
        reason = "needs a plain number, but gets one that depends on a dynamic size"
        raise NeedsInterpreter(reason, run.user_guard_locations[0])
    return exported


def evaluate_in_export(
    analysis: Callable[[TraceContext], AnalysisResult],
    flat: FlatModule,
    example: Sequence[Tensor],
    inputs: dict[str, Input],
    attempt: Attempt,
) -> AnalysisResult:
    """Run a function inside export, and return its result. The export is then abandoned, so no graph is finished."""

    def run_analysis(trace: TraceContext) -> NoReturn:
        raise _AnalysisFinished(analysis(trace))

    try:
        _ExportRun(flat, inputs, attempt, run_analysis).export(example)
    except _AnalysisFinished as finished:
        return cast(AnalysisResult, finished.args[0])
    raise AssertionError("Export has finished without running the analysis.")


@contextlib.contextmanager
def export_adjusted() -> Iterator[None]:
    """Adjust export for our use. Every call of `torch.export.export` or `run_decompositions` needs this context.

    It drops export's messages, which hold entire graphs and sympy tracebacks. It skips the tensor metadata and the
    frames of stack traces that nothing reads, caches symbolic arithmetic, and lets export's verifier accept the
    logarithm of a size.
    """
    with (
        messages_dropped(),
        without_tensor_meta(),
        stack_traces_from(locations.user_stack),
        symbolic_results_cached(),
        logarithms_allowed(),
    ):
        yield


class _ExportRun:
    """One call of `torch.export.export`, which runs `body` with the attempt's tracer installed.

    Attributes:
        exported: The results so far.
        user_guard_locations: The lines at which the model's own code has made export add a guard, by turning a dynamic
            number into a plain one. Our tracers answer the model's conditions themselves, so this should stay empty.
    """

    def __init__(
        self,
        flat: FlatModule,
        inputs: dict[str, Input],
        attempt: Attempt,
        body: Callable[[TraceContext], tuple[Tensor, ...]],
    ) -> None:
        """Choose the sizes to trace at: the attempt's or the example's, with 2 in place of 1 where the bounds allow.

        Export would specialize a size of 1 at once.
        """
        self.flat = flat
        self.inputs = inputs
        self.attempt = attempt
        self.body = body
        self.user_guard_locations: list[str] = []
        self._real_frozen_tensors = _frozen_tensors(flat.model)
        bounds = axis_bounds(inputs)
        sizes = axis_sizes(inputs) | dict(attempt.sizes)
        self._enlarged_axes = [axis for axis, size in sizes.items() if size == 1 and bounds[axis].allows(2)]
        self.exported = Exported([], sizes | dict.fromkeys(self._enlarged_axes, 2))

    def export(self, example: Sequence[Tensor]) -> Exported:
        """Run torch.export on the example, repeated or cut to the chosen sizes, and return the results.

        Raises:
            UnsupportedError: Export or the model has failed. An exception from a bug of ours is passed on unchanged.
        """
        tensors = tuple(map(samples.tiled, example, samples.shapes_at(self.inputs, self.exported.sizes)))
        dynamic_shapes = tuple(
            dict.fromkeys(self._dynamic_axes_of(described), torch.export.Dim.AUTO) or None
            for described in self.inputs.values()
        )
        root = _RootModule(self.flat.model, self._run_inside_export, self.flat.differentiates)
        try:
            # Export leaves copies in place of the module's lists and dicts, which its hooks would not see. The rollback
            # puts the originals back.
            with export_adjusted(), direct_shape_rules(), torch.enable_grad(), self.flat.prepared.rolled_back():
                program = torch.export.export(root, tensors, dynamic_shapes=(dynamic_shapes,), strict=False)
        except TransplantError:
            raise
        except Escape as signal:
            raise signal.args[0] from signal.__cause__
        except Exception as problem:
            if locations.is_internal_error(problem):
                raise
            raise _export_failure(problem, self._enlarged_axes) from problem
        self.exported.program = program
        return self.exported

    def name_dynamic_axes(self) -> list[_SpecializedAxis]:
        """Fill in `exported.axes` from the program's inputs, and return the axes that export has specialized."""
        placeholders = [node for node in self.exported.program.graph.nodes if node.op == "placeholder"]
        input_nodes = placeholders[-len(self.inputs) :]  # The weights come first.
        specialized = []
        for (name, described), node in zip(self.inputs.items(), input_nodes, strict=True):
            for index, axis in self._dynamic_axes_of(described).items():
                length = node.meta["val"].shape[index]
                if not isinstance(length, torch.SymInt) or length.node.expr.is_number:
                    specialized.append(_SpecializedAxis(name, axis, int(length)))
                if isinstance(length, torch.SymInt):
                    # `_expr` is the axis's own symbol, even if export has since found it equal to another.
                    self.exported.axes[length.node._expr] = axis
        return specialized

    def _dynamic_axes_of(self, described: Input) -> dict[int, str]:
        """Return the names of an input's axes that are traced as dynamic, by index. One traced at size 1 is not."""
        return {
            index: axis
            for index, axis in enumerate(described.shape)
            if isinstance(axis, str) and self.exported.sizes[axis] > 1
        }

    def _run_inside_export(self, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Set up the tracer and its watchers, and run `body`. Export calls this with fake tensors as the inputs."""
        exported = self.exported
        shape_env = tensors[0].fake_mode.shape_env
        axes = TracedAxes(self.inputs, tensors)
        slices = SliceClamping(self.attempt.has_exact_slices, lambda: len(exported.guards))
        tracer: Tracer
        if self.attempt.mode is CaptureMode.ONE_PATH:
            tracer = SinglePathTracer(self.flat, axes, shape_env)
        else:
            # A cached shape may hold on one path only: where `n == 1`, broadcasting can give 1 in place of `n`.
            tensors[0].fake_mode.cache_enabled = False
            fake_tensors = _frozen_tensors(self.flat.model)  # By now, export has put fake tensors into the model.
            frozen = [(fake_tensors[key], real) for key, real in self._real_frozen_tensors.items()]
            tracer = AllPathsTracer(
                self.flat, tensors, axes, self.attempt, frozen, self._add_guard_once, exported.notes, slices
            )
        differentiated_weights = [
            x for x in self.flat.model.parameters() if self.flat.differentiates and x.requires_grad
        ]
        log = WriteLog(tracer.open_conditions, tracer.possibly_written)
        with (
            guards_recorded(shape_env, self._add_exports_guard),
            as_if_eager(self.flat.prepared.model_globals(), self.flat.differentiates),
            native_code.tests_replaced(self.flat.prepared.functions),
            log.in_place_mode,
            slices,
            tracer.tracing(),
            RepeatedPassRefusal(self.flat.model) if self.flat.differentiates else contextlib.nullcontext(),
            jagged_tensors_traced(),
        ):
            for weight in differentiated_weights:  # The interpreter has frozen them, so no activation has a gradient.
                weight.requires_grad = True
            results = self.body(TraceContext(self.flat, tensors, tracer, log))
        exported.needed_bounds = axes.needed_bounds
        exported.written = {write.path for write in log.writes}
        exported.has_guessed_slices = slices.has_guessed
        return results

    def _add_guard_once(self, condition: sympy.Basic, is_from_user_code: bool) -> None:
        """Record a condition that the interpreter has met, unless it is recorded already."""
        if all(guard.condition != condition for guard in self.exported.guards):
            self.exported.guards.append(Guard(condition, locations.here(), is_from_user_code))

    def _add_exports_guard(self, guard: Guard) -> None:
        """Record a guard that export itself has added, and remember the line if the model's own code caused it."""
        self.exported.guards.append(guard)
        if guard.is_from_user_code:
            self.user_guard_locations.append(guard.location)


def _scan_of_fixed_length(
    combine_fn: Callable[..., object], xs: object, dim: int, reverse: bool = False, combine_mode: str = "pointwise"
) -> object:
    """Override an `associative_scan` that Python itself runs. Only the interpreter can trace a dynamic length."""
    if isinstance(scanned_length(xs, dim), torch.SymInt):
        raise NeedsInterpreter("scans a dynamic axis, which needs the source of the calling function", locations.here())
    return plain_python.associative_scan(combine_fn, xs, dim, reverse, combine_mode)


class _RootModule(torch.nn.Module):
    """The module that torch.export is given. It holds the model, so that export finds the model's weights."""

    def __init__(
        self, model: torch.nn.Module, run: Callable[[Sequence[Tensor]], tuple[Tensor, ...]], differentiates: bool
    ) -> None:
        super().__init__()
        self.model = model
        self.run = run
        self.differentiates = differentiates

    @packed_sequences()
    @flex_attention_traced()
    @redirected(associative_scan, _scan_of_fixed_length)
    @traced_arrays()
    @redundant_module_moves_skipped()
    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Call `run` with the replacements of PyTorch's and NumPy's functions that every capture mode needs."""
        autograd = backward_passes_traced() if self.differentiates else contextlib.nullcontext()
        with autograd, FunctionOverrides(self.differentiates), ConstantPropagation():
            return self.run(tensors)


class _ObservedGuardList(list[ShapeGuard]):
    """Replaces the list of guards in export's shape environment, and reports each guard as it is added.

    PyTorch stores only an abbreviated path with a guard. The full location, and who has caused the guard, can only be
    read from the stack at that moment.
    """

    def __init__(self, guards: Iterable[ShapeGuard], on_guard: Callable[[Guard], None]) -> None:
        super().__init__(guards)
        self._on_guard = on_guard

    @locations.relay
    def append(self, guard: ShapeGuard) -> None:
        """Add PyTorch's guard to the list, and report it with the model's line and with who has caused it."""
        super().append(guard)
        self._on_guard(Guard(guard.expr, locations.here(), locations.is_called_by_user()))


@contextlib.contextmanager
def guards_recorded(shape_env: ShapeEnv, on_guard: Callable[[Guard], None]) -> Iterator[None]:
    """Call `on_guard` for each guard that is added to the shape environment inside the block."""
    observed = _ObservedGuardList(shape_env.guards, on_guard)
    shape_env.guards = observed
    # Export would otherwise take a condition that it cannot decide for true, if its bytecode looks like an `assert`.
    shape_env.trace_asserts = False
    try:
        yield
    finally:
        shape_env.guards = list(observed)


def _frozen_tensors(model: torch.nn.Module) -> dict[str, Tensor]:
    """Return the buffers and parameters that do not require gradients, by key. Training does not change those."""
    return {key: x for key, x in (*model.named_parameters(), *model.named_buffers()) if not x.requires_grad}


def _equates_two_axes(guard: Guard, exported: Exported) -> bool:
    """Return whether a guard is an equation that a shape rule has made between two different dynamic axes."""
    if guard.is_from_user_code or not guard.condition.is_Equality:
        return False
    return len({exported.axes.get(symbol) for symbol in guard.condition.free_symbols}) > 1


def _fixed_axis_error(specialized: _SpecializedAxis, guards: list[Guard]) -> UnsupportedError:
    """Build the refusal for a specialized axis, with the line that most likely fixed it.

    That is the line of the first guard of the form `symbol == size`, or else that of the last equation.
    """
    name, axis, size = specialized
    equations = [guard for guard in guards if guard.condition.is_Equality and guard.location]
    exact = [guard for guard in equations if guard.condition.lhs.is_Symbol and guard.condition.rhs == size]
    suspects = exact or equations[-1:]
    at_location = f", at {suspects[0].location}" if suspects else ""
    return UnsupportedError(
        f"The model fixes the axis '{axis}' of '{name}' at {size}{at_location}. Give that axis a fixed size, or change "
        "the model so that it works at any size."
    )


def _export_failure(problem: Exception, enlarged_axes: list[str]) -> UnsupportedError:
    """Build the refusal for an exception from export. It adds a hint if we traced an axis at 2 instead of 1."""
    location = locations.of_error(problem)
    hint = ""
    if enlarged_axes:
        hint = (
            f" transplant traced the model with '{enlarged_axes[0]}' set to 2, not 1. If the model needs the size 1 "
            "there, give that axis a fixed size."
        )
    return UnsupportedError(
        f"torch.export cannot capture the model{locations.at(location)}: {first_line(problem)}{hint}"
    )

"""The entry point for a live `nn.Module`: captures it, checks the captured spec against it, and returns a plan.

`plan_attempts` describes the example's inputs, and offers one way to make a plan for each choice of dynamic axes. Each
of those calls `plan_flat_module`, which is also where a config or a checkpoint arrives once its model class is loaded.
`plan_flat_module` runs the module eagerly, and then lets `strategies.py` choose attempts at capture until one succeeds.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import torch

from transplant._support.error_measures import lossy_error
from transplant._support.notes import FailureCause, NoteKind, notes_of_kind
from transplant._support.stages import internal_error
from transplant.capture.attempt import Attempt, NeedsUnrolling, NoMapping
from transplant.capture.capture import capture
from transplant.capture.gradients.detection import repeated_if_differentiating
from transplant.capture.long_loops import LongLoopFinder
from transplant.capture.module import flatten as flattening
from transplant.capture.module import normalize
from transplant.capture.module.parameter_guard import ParameterGuard
from transplant.capture.module.prepared import PreparedModule
from transplant.capture.state.discover import discover_state
from transplant.capture.state.lifted import CannotLiftState, StateRequest
from transplant.capture.trace.training import observe_training, training_hints_recorded
from transplant.checkpoints import Weights
from transplant.errors import InternalError, InvalidInputs, SpecError, UnsupportedError
from transplant.ir import Graph, walk_nodes
from transplant.parity.capture_checks.cuda_results import check_cuda_results
from transplant.parity.capture_checks.float_types import check_original_precision, run_in_original_precision
from transplant.parity.capture_checks.size_guards import check_samples_pass_runtime_checks, check_size_guards
from transplant.parity.capture_checks.training_mode import TrainingModeMismatch, matches_in_training_mode
from transplant.parity.inputs.branch_coverage import BranchCoverage
from transplant.parity.plan import Plan, ValidationInputs, make_plan
from transplant.parity.references.ground_truth import GroundTruth
from transplant.pipeline.sources.strategies import first_plan
from transplant.reference import samples
from transplant.reference.samples import InputTensors
from transplant.reference.torch_forms import dtype_name, to_numpy
from transplant.registry.values import Arguments
from transplant.spec.inputs import described_inputs
from transplant.spec.model import PIXEL_RANGE, Cut, Input, axis_bounds

# The user's `shapes`: for each input, a number or a dynamic axis's name for each axis, or None for the example's shape.
InputShapes = Sequence[Sequence[int | str] | None]

_MAX_LAYOUT_ERROR = 0.01  # A larger difference between a strided and a contiguous input is not caused by rounding.


def plan_attempts(
    module: torch.nn.Module | PreparedModule,
    args: Sequence[object],
    kwargs: Mapping[str, object],
    shapes: InputShapes | None,
    axes: Mapping[str, object],
    validation_inputs: ValidationInputs,
    cut: Cut,
    method: str = "forward",
    *,
    pixel_preprocessing: Mapping[str, Arguments] | None = None,
    default_axes: Collection[str] = (),
) -> Iterator[Callable[[], Plan]]:
    """Yield functions that each make a plan for the module, to be tried in order.

    With `shapes` there is only one. Without, the first axis is dynamic in fewer and fewer of the inputs.

    Args:
        module: The user's model.
        args: The positional arguments of an example call.
        kwargs: Its keyword arguments.
        shapes: The shape of each tensor in the example, with names for the dynamic axes.
        axes: The bounds of the dynamic axes, by name.
        validation_inputs: What the user has given to check the conversion with.
        cut: The outputs that the user has chosen, and whether to build sub-models.
        method: The method to convert.
        pixel_preprocessing: A config's `preprocess` for some inputs, by name. The example holds their raw pixels.
        default_axes: The dynamic axes whose size in the example is transplant's choice, and not the user's.

    Raises:
        SpecError: `shapes` or `axes` does not fit the example.
    """
    prepared = module if isinstance(module, PreparedModule) else PreparedModule(module)
    flat, tensors = flattening.from_examples(prepared, args, kwargs, method)
    flat.cut = cut
    original_example = [normalize.require_dense(name, x).detach().cpu().clone() for name, x in tensors.items()]
    if any(not x.is_contiguous() or x.storage_offset() for x in tensors.values()):
        _refuse_dependence_on_strides(flat, [x.detach().cpu() for x in tensors.values()])
    has_other_float_weights = any(
        weight.is_floating_point() and weight.dtype != torch.float32 for weight in flat.model.parameters()
    )
    example = list(map(normalize.as_float32, original_example)) if has_other_float_weights else original_example
    _check_shapes_and_axes(shapes, axes, list(tensors))
    choices = default_shapes(example) if shapes is None else [shapes]
    for chosen in choices:
        descriptions = {
            name: _describe_input(x, shape, axes) for name, x, shape in zip(tensors, example, chosen, strict=True)
        }
        for name, preprocess in (pixel_preprocessing or {}).items():
            descriptions[name] |= {"preprocess": preprocess, "range": PIXEL_RANGE}
        inputs = described_inputs(descriptions, "shapes")
        for described in inputs.values():
            described.default_axes = frozenset(axis for axis in default_axes if axis in described.shape)
        as_given = [
            samples.preprocess(described, x).to(x.dtype)
            for described, x in zip(inputs.values(), original_example, strict=True)
        ]
        yield functools.partial(plan_flat_module, flat, example, inputs, validation_inputs, as_given)


def _check_shapes_and_axes(shapes: InputShapes | None, axes: Mapping[str, object], input_names: list[str]) -> None:
    """Raise `SpecError` unless `shapes` has one entry for each input, and names every axis that `axes` bounds."""
    if shapes is not None:
        are_all_shapes = len(shapes) == len(input_names) and all(isinstance(s, list | tuple | None) for s in shapes)
        if not are_all_shapes:
            raise SpecError(
                f"'shapes' needs a tuple for each input ({', '.join(input_names)}), as in [('batch', 3, 224, 224)]."
            )
    named_axes = {axis for shape in shapes for axis in shape or ()} if shapes else {"batch"}
    unknown = set(axes) - named_axes
    if unknown:
        raise SpecError(f"'axes' has bounds for '{unknown.pop()}', but 'shapes' does not name that axis.")


def _refuse_dependence_on_strides(flat: flattening.FlatModule, views: InputTensors) -> None:
    """Refuse a model that gives other results for these views than for contiguous copies of them.

    `as_strided` can see how an input lies in memory, and what lies around it. A converted model gets only its values.
    If the model fails here, nothing is raised, since the first eager run reports that with the model's line.
    """
    contiguous = [x.clone(memory_format=torch.contiguous_format) for x in views]
    with contextlib.suppress(RuntimeError), torch.no_grad(), ParameterGuard(flat.model):
        # Unlike `clone`, a deep copy keeps the strides and all of the storage.
        pairs = zip(flat(*copy.deepcopy(views)), flat(*contiguous), strict=True)
        if not all(lossy_error(to_numpy(a), to_numpy(b)) < _MAX_LAYOUT_ERROR for a, b in pairs):
            raise UnsupportedError(
                "The model's results depend on the memory layout of the example inputs, as with `as_strided` on a "
                "slice. Pass a contiguous clone of each input."
            )


def default_shapes(example: list[torch.Tensor]) -> list[InputShapes]:
    """Return the choices of dynamic axes to try when the user gives no `shapes`, the most general one first.

    The first axis is named "batch" in every input whose first axis is as long as the first input's. Next it is dynamic
    only in the first input, and at last nowhere. Choices that are equal are listed once.
    """
    batch = example[0].shape[:1]  # This is empty if the first input is a scalar.
    has_batch = bool(batch) and batch[0] > 0
    matching = tuple(index for index, x in enumerate(example) if has_batch and x.shape[:1] == batch)
    choices: list[InputShapes] = []
    for dynamic in dict.fromkeys([matching, matching[:1], ()]):
        choices.append([["batch", *x.shape[1:]] if index in dynamic else None for index, x in enumerate(example)])
    return choices


def _describe_input(example: torch.Tensor, shape: Sequence[int | str] | None, axes: Mapping[str, object]) -> Arguments:
    """Describe one input as the `inputs` section of a config would, so that the same parser can validate it."""
    return {
        "shape": list(example.shape if shape is None else shape),
        "example": list(example.shape),
        "dtype": dtype_name(example.dtype),
        "range": value_range_of(example),
        "axes": {axis: bounds for axis, bounds in axes.items() if axis in (shape or ())},
    }


def value_range_of(example: torch.Tensor) -> list[float] | None:
    """Return the range in which a later conversion from the spec alone must draw this input, or None for any values.

    Integers may be indices, so they keep the example's range. Floats get [0, 1] if the example has enough values to
    suggest that they all lie there, as pixels and probabilities do.
    """
    if not example.numel() or example.is_complex() or example.dtype == torch.bool:
        return None
    low, high = example.min().item(), example.max().item()
    if example.is_floating_point():
        return [0, 1] if example.numel() > 16 and 0 <= low < high <= 1 else None
    return [low, high] if max(-low, high) < 2**62 else None  # Drawing from a wider range would overflow.


@repeated_if_differentiating
def plan_flat_module(
    flat: flattening.FlatModule,
    example: list[torch.Tensor],
    inputs: dict[str, Input],
    validation_inputs: ValidationInputs,
    original_example: InputTensors | None = None,
) -> Plan:
    """Capture a model with one choice of dynamic axes, and check the spec against it at other sizes too.

    Args:
        flat: The model.
        example: A tensor for each input.
        inputs: The description of each input.
        validation_inputs: What the user has given to check the conversion with.
        original_example: The example in the user's own dtypes, if `example` may have been cast to float32.

    Raises:
        UnsupportedError: No attempt at capture succeeded.
    """
    flat.lifted_state = None
    if flat.prepared.precision.weight_dtypes:
        # A run in the model's own dtypes records what it asks of `torch.finfo`, for the runs in float32 to repeat.
        with ParameterGuard(flat.model):
            run_in_original_precision(flat, original_example or list(map(samples.preprocess, inputs.values(), example)))
    with flat.prepared.applied():
        planner = _ModulePlanner(flat, example, inputs, validation_inputs, original_example)
        try:
            return first_plan(planner.plan, planner.discovery.inputs, lambda: flat.has_caches, planner.long_loops)
        except UnsupportedError as problem:
            if not flat.lifted_state or isinstance(problem, InternalError | NoMapping | CannotLiftState):
                raise
            # The user may not know that the model has state, and may be able to switch it off.
            raise UnsupportedError(
                f"forward writes '{flat.lifted_state.slots[0].path}', and a later call reads it, so transplant treats "
                "it as state. If the value should stay constant, like the range of a quantization observer, switch "
                f"off the code that writes it. With that state, the model is refused: {problem}"
            ) from problem


class _ModulePlanner:
    """Carries out the attempts that `strategies.py` chooses. Those that ask for the same state share the eager runs.

    Attributes:
        request: What the latest attempt knew about the state.
        discovery: The model's inputs, example and results once that state is lifted.
        preprocessed_example: That example as the model takes it.
        training: How the model behaves in training mode.
        long_loops: The locations of the loops that should stay loops.
    """

    def __init__(
        self,
        flat: flattening.FlatModule,
        example: InputTensors,
        inputs: dict[str, Input],
        validation_inputs: ValidationInputs,
        original_example: InputTensors | None,
    ) -> None:
        """Keep the arguments of `plan_flat_module`, and make the first eager runs."""
        self.flat = flat
        self.example = example
        self.inputs = inputs
        self.validation_inputs = validation_inputs
        self.original_example = original_example
        self.request = StateRequest()
        self._run_eagerly()

    def _run_eagerly(self, known_state: StateRequest | None = None) -> None:
        """Run the model to find and lift its state, starting from `known_state`, and to see how it trains."""
        with training_hints_recorded() as hints, LongLoopFinder() as finder:
            self.discovery = discover_state(
                self.flat, self.inputs, self.example, self.validation_inputs.seed, known_state
            )
        self.preprocessed_example = list(
            map(samples.preprocess, self.discovery.inputs.values(), self.discovery.example)
        )
        self.training = observe_training(self.flat, self.preprocessed_example, hints)
        self.long_loops = finder.loops()

    def plan(self, attempt: Attempt) -> Plan:
        """Capture the model with the settings of one attempt, and check the captured graph against it in PyTorch.

        Raises:
            UnsupportedError: The attempt is refused. The subclass tells `strategies.py` what to try next.
        """
        flat = self.flat
        if attempt.state != self.request:
            self.request = attempt.state
            known_state = self.discovery.request | attempt.state
            self._run_eagerly(replace(known_state, float64_names=attempt.state.float64_names))
        inputs = _with_minima(self.discovery.inputs, dict(attempt.minima))
        about_outputs: list[str] = []
        output_names = flattening.output_names(self.discovery.results, about_outputs)
        notes = notes_of_kind(NoteKind.GRAPH, [*about_outputs, *flattening.notes_on_omitted_inputs(flat)])

        def check_capture(ground_truth: GroundTruth, coverage: BranchCoverage) -> None:
            """Compare the graph with the model in its own dtypes, at sizes where a guard fails, and in training."""
            state_example = self.discovery.example[len(self.example) :]
            original_example = self.original_example and [*self.original_example, *state_example]
            notes.extend(notes_of_kind(NoteKind.PRECISION, check_original_precision(ground_truth, original_example)))
            notes.extend(check_cuda_results(ground_truth))
            assert captured
            check_size_guards(captured, ground_truth, coverage.offer)
            check_samples_pass_runtime_checks(ground_truth)
            if not matches_in_training_mode(ground_truth):
                raise TrainingModeMismatch("The captured graph differs from the model in training mode.")

        captured = None
        try:
            with flat.prepared.rolled_back(), torch.no_grad():
                if attempt.is_warm:
                    flat.call_model([x.clone() for x in self.preprocessed_example])
                captured = capture(flat, self.preprocessed_example, inputs, output_names, attempt, self.training)
                notes += [*notes_of_kind(NoteKind.TRAINING, self.training.notes), *captured.notes]
            if attempt.long_loops and any(note.kind is NoteKind.TRAINING for note in captured.notes):
                raise NeedsUnrolling(
                    "As a loop, it would lose the random operators of training mode.", attempt.long_loops
                )
            # The trace may have found a random operator on a path that the eager runs have not taken.
            operators = (node for node in walk_nodes(captured.graph.nodes) if not node.bodies)
            flat.may_draw_random |= any(node.alias.mapping.random for node in operators)
            weights = Weights(flat.prepared.weights())
            example = self.discovery.example
            plan = make_plan(
                captured.spec, captured.graph, weights, example, flat, self.validation_inputs, check_capture
            )
        except InvalidInputs as problem:  # An arm that failed only while it was traced has become a run-time check.
            raise UnsupportedError(f"The model cannot be traced for the example: {problem}") from problem
        except SpecError as problem:  # We wrote this spec, so a mistake in it is our bug.
            # Unless such an arm is the example's: the other arm's layers then run on it before the run-time check.
            if captured and (lost_arm := _first_failing_arm(captured.graph)):
                raise UnsupportedError(
                    f"transplant cannot trace the path that the example takes. While it is traced, {lost_arm}"
                ) from problem
            raise internal_error("running the captured graph in PyTorch", str(problem)) from problem
        plan.notes[:0] = notes
        plan.is_captured = True
        return plan


def _first_failing_arm(graph: Graph) -> str | None:
    """Return the message of the first run-time check that stands for an arm which raised an error in the trace."""
    messages = (str(node.arguments["message"]) for node in walk_nodes(graph.nodes) if node.type == "require")
    return next((text for text in messages if FailureCause.of_message(text) is FailureCause.MODEL_RAISES), None)


def _with_minima(inputs: dict[str, Input], minima: dict[str, int]) -> dict[str, Input]:
    """Return a deep copy of the inputs in which these axes have lower bounds that every saved file enforces."""
    bounds = axis_bounds(inputs)
    inputs = copy.deepcopy(inputs)
    for described in inputs.values():
        for axis in minima.keys() & set(described.shape):
            described.axes[axis] = replace(bounds[axis], min=minima[axis], enforce=True)
    return inputs

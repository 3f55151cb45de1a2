"""The road from a live module to a plan."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import torch

from transplant._support.parts import loss
from transplant._support.stages import fault
from transplant.capture.attempt import Attempt, NoMapping
from transplant.capture.capture import capture
from transplant.capture.module import flatten as flattening
from transplant.capture.module import normalize
from transplant.capture.module.prepared import ParameterGuard, PreparedModule
from transplant.capture.state.discover import watched
from transplant.capture.state.lifted import CannotLiftState, StateRequest
from transplant.capture.trace.training import observe_training, signs_of_training
from transplant.checkpoints import Weights
from transplant.errors import InternalError, InvalidInputs, SpecError, UnsupportedError
from transplant.ir import with_inner
from transplant.parity.as_given import check_as_given, run_as_given
from transplant.parity.branches import check_branches, check_samples
from transplant.parity.oracle import Oracle
from transplant.parity.plan import Plan, ValidationInputs, make_plan
from transplant.parity.sides import Sides
from transplant.parity.training import UnlikeTraining, trains_alike
from transplant.pipeline.sources.strategies import first_plan
from transplant.reference import samples
from transplant.reference.samples import Tensors
from transplant.reference.torch_forms import dtype_name, to_numpy
from transplant.registry.values import Arguments
from transplant.spec.inputs import described_inputs
from transplant.spec.model import Cut, Input, axis_bounds

Shapes = Sequence[Sequence[int | str] | None]


def plan_flat(
    flat: flattening.FlatModule,
    example: list[torch.Tensor],
    inputs: dict[str, Input],
    evidence: ValidationInputs,
    as_given: Tensors | None = None,
) -> Plan:
    """Captures a model, and makes sure that the spec is the model at every size that it is free to take."""
    flat.lifted_state = None
    if flat.prepared.precision.weight_dtypes:
        with ParameterGuard(flat.model):  # the run shows what it asks of `finfo`
            run_as_given(flat, as_given or list(map(samples.preprocess, inputs.values(), example)))
    with flat.prepared.applied():
        planner = _Planner(flat, example, inputs, evidence, as_given)
        try:
            return first_plan(planner.plan, planner.seen.inputs, lambda: flat.has_caches)
        except UnsupportedError as problem:
            if not flat.lifted_state or isinstance(problem, InternalError | NoMapping | CannotLiftState):
                raise
            raise UnsupportedError(
                f"forward writes '{flat.lifted_state.slots[0].path}', and a later call reads it. If it should stay "
                f"as it is now, as an observer's range should, switch that off. With it as state: {problem}"
            ) from problem


class _Planner:
    """Carries out attempts. The real runs are shared by all attempts that ask for the same state."""

    def __init__(
        self,
        flat: flattening.FlatModule,
        example: Tensors,
        inputs: dict[str, Input],
        evidence: ValidationInputs,
        as_given: Tensors | None,
    ) -> None:
        self.flat, self.example, self.inputs, self.evidence, self.as_given = flat, example, inputs, evidence, as_given
        self.request = StateRequest()
        self._run_for_real()

    def _run_for_real(self, found: StateRequest | None = None) -> None:
        with signs_of_training() as signs:
            self.seen = watched(self.flat, self.inputs, self.example, self.evidence.seed, found)
        self.given = list(map(samples.preprocess, self.seen.inputs.values(), self.seen.example))
        self.training = observe_training(self.flat, self.given, signs)

    def plan(self, attempt: Attempt) -> Plan:
        flat = self.flat
        if attempt.state != self.request:
            self.request = attempt.state
            self._run_for_real(replace(self.seen.request | attempt.state, exact=attempt.state.exact))
        notes, inputs = list[str](), _with_minima(self.seen.inputs, dict(attempt.minima))
        names = flattening.output_names(self.seen.results, notes)
        notes += flattening.left_out_tensors(flat)

        def vet(oracle: Oracle, sides: Sides) -> None:
            state = self.seen.example[len(self.example) :]
            notes.extend(check_as_given(oracle, self.as_given and [*self.as_given, *state]))
            check_branches(captured, oracle, sides.offer)
            check_samples(oracle)
            if not trains_alike(oracle):
                raise UnlikeTraining("The captured graph is not the model in training mode.")

        try:
            with flat.prepared.rolled_back(), torch.no_grad():
                if attempt.is_warm:
                    flat.results([x.clone() for x in self.given])
                captured = capture(flat, self.given, inputs, names, attempt, self.training)
                notes += [*self.training.notes, *captured.notes]
            # A draw on a path that the real runs have not taken must be fed too.
            flat.draws |= any(node.form.mapping.random for node in with_inner(captured.graph.nodes) if not node.bodies)
            weights = Weights(flat.prepared.weights())
            plan = make_plan(captured.spec, captured.graph, weights, self.seen.example, flat, self.evidence, vet)
        except InvalidInputs as problem:  # a side that fails only while it is traced
            raise UnsupportedError(f"The model cannot be traced for the example: {problem}") from problem
        except SpecError as problem:
            raise fault("running the captured graph in PyTorch", str(problem)) from problem
        plan.notes[:0], plan.is_captured = notes, True
        return plan


def _with_minima(inputs: dict[str, Input], minima: dict[str, int]) -> dict[str, Input]:
    """A copy in which these axes have lower bounds that every file enforces."""
    bounds, inputs = axis_bounds(inputs), copy.deepcopy(inputs)
    for described in inputs.values():
        for axis in minima.keys() & set(described.shape):
            described.axes[axis] = replace(bounds[axis], min=minima[axis], enforce=True)
    return inputs


def attempts(
    module: torch.nn.Module | PreparedModule,
    args: Sequence[object],
    kwargs: Mapping[str, object],
    shapes: Shapes | None,
    axes: Mapping[str, object],
    evidence: ValidationInputs,
    cut: Cut,
    method: str = "forward",
) -> Iterator[Callable[[], Plan]]:
    """Ways to make a plan, to try in turn: without `shapes`, ever fewer first axes are dynamic."""
    flat, tensors = flattening.from_examples(
        module if isinstance(module, PreparedModule) else PreparedModule(module), args, kwargs, method
    )
    flat.cut = cut
    as_given = [normalize.dense(name, x).detach().cpu().clone() for name, x in tensors.items()]
    if not all(x.is_contiguous() and not x.storage_offset() for x in tensors.values()):
        _refuse_reads_of_memory(flat, [x.detach().cpu() for x in tensors.values()])
    has_other_weights = any(
        weight.is_floating_point() and weight.dtype != torch.float32 for weight in flat.model.parameters()
    )
    example = list(map(normalize.as_float32, as_given)) if has_other_weights else as_given
    if shapes is not None and (
        len(shapes) != len(example) or not all(isinstance(shape, list | tuple | None) for shape in shapes)
    ):
        raise SpecError(
            f"'shapes' needs a tuple for each input ({', '.join(tensors)}), as in [('batch', 3, 224, 224)]."
        )
    if unknown := set(axes) - {axis for shape in shapes or [["batch"]] for axis in shape or ()}:
        raise SpecError(f"'axes' bounds '{unknown.pop()}', which 'shapes' does not name.")
    for chosen in [shapes] if shapes is not None else _default_shapes(example):
        described = {name: _described(x, shape, axes) for name, x, shape in zip(tensors, example, chosen, strict=True)}
        yield functools.partial(plan_flat, flat, example, described_inputs(described, "shapes"), evidence, as_given)


def _refuse_reads_of_memory(flat: flattening.FlatModule, views: Tensors) -> None:
    """`as_strided` sees how an input lies in memory, and what is around it. A converted model gets only its values."""
    plain = [x.clone(memory_format=torch.contiguous_format) for x in views]
    with contextlib.suppress(RuntimeError), torch.no_grad(), ParameterGuard(flat.model):
        own = flat(*copy.deepcopy(views))
        if not all(loss(to_numpy(a), to_numpy(b)) < 0.01 for a, b in zip(own, flat(*plain), strict=True)):
            raise UnsupportedError(
                "The model's results depend on how the example lies in memory, as with `as_strided` on a slice. "
                "Pass a contiguous clone of it."
            )


def _described(example: torch.Tensor, shape: Sequence[int | str] | None, axes: Mapping[str, object]) -> Arguments:
    return {
        "shape": list(example.shape if shape is None else shape),
        "example": list(example.shape),
        "dtype": dtype_name(example.dtype),
        "range": _range(example),
        "axes": {axis: bounds for axis, bounds in axes.items() if axis in (shape or ())},
    }


def _default_shapes(example: list[torch.Tensor]) -> list[Shapes]:
    batch = example[0].shape[:1]
    matching = [index for index, x in enumerate(example) if batch and batch[0] and x.shape[:1] == batch]
    choices = dict.fromkeys([tuple(matching), tuple(matching[:1]), ()])
    return [[["batch", *x.shape[1:]] if index in free else None for index, x in enumerate(example)] for free in choices]


def _range(example: torch.Tensor) -> list[float] | None:
    """What a later conversion from the spec alone must know to draw valid inputs."""
    if not example.numel() or example.is_complex() or example.dtype == torch.bool:
        return None
    low, high = example.min().item(), example.max().item()
    if example.is_floating_point():
        return [0, 1] if example.numel() > 16 and 0 <= low < high <= 1 else None
    return [low, high] if max(-low, high) < 2**62 else None

"""Watches a module over a stream of calls, to learn how its state can be carried."""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from unittest import mock

import torch
from torch import Tensor

from transplant._support.patches import warnings_ignored
from transplant.capture.module.flatten import FlatModule
from transplant.capture.module.prepared import ParameterGuard
from transplant.capture.module.reachability import MutableContainer, Reachable, SequenceContainer, same_numbers
from transplant.capture.state.lifted import (
    LiftedState,
    Phase,
    Slot,
    StateLeaf,
    StateRequest,
    cannot_lift_state,
    held_in,
)
from transplant.errors import TransplantError, first_line
from transplant.reference import samples
from transplant.reference.draws import FedDraws
from transplant.reference.samples import Sizes, Tensors
from transplant.reference.torch_forms import dtype_name
from transplant.spec.model import Input, State, axis_sizes

MAX_PHASES = 32
_SETTLED_CALLS = 3  # in known phases, after which the stream has shown all

Held = tuple[Phase, dict[StateLeaf, Tensor]]
Draw = Callable[[Sizes], Tensors]


@dataclass
class Carried:
    lifted_state: LiftedState
    inputs: dict[str, Input]  # those of the state
    example: Tensors


@contextlib.contextmanager
def streaming(flat: FlatModule) -> Iterator[Callable[[Tensors], Tensors]]:
    """Gives a function that calls the module as its owner would: it remembers, until the end of the block."""

    def call(inputs: Tensors) -> Tensors:
        return [y.clone() for _, y in flat.results([x.clone() for x in inputs]) if isinstance(y, Tensor)]

    with (
        warnings_ignored(),
        torch.no_grad(),
        mock.patch.object(flat, "lifted_state", None),
        flat.prepared.rolled_back(),
        ParameterGuard(flat.model),
        FedDraws(),
    ):
        yield call


def carried(flat: FlatModule, request: StateRequest, inputs: dict[str, Input], example: Tensors, draw: Draw) -> Carried:
    """Finds the tensors that carry the places in the request, and their starting values."""
    sizes, slots = axis_sizes(inputs), _slots(flat, request.paths, example)
    frames = [example, *(draw(sizes) for _ in range(MAX_PHASES + _SETTLED_CALLS))]
    snapshot = functools.partial(_snapshot, slots, request.exact)
    history, outputs = _watched(flat, snapshot, slots, frames)
    others = [(other, draw(other)) for other in itertools.islice(samples.other_sizes(inputs), 1)]
    resized = [(other, _briefly(flat, snapshot, [frame] * (len(history) - 1))) for other, frame in others]
    # Where a stream may change its sizes, the state that one size has left meets inputs of another.
    may_resize = any(_briefly(flat, snapshot, [*frames[: len(history) - 1], frame]) for _, frame in others)
    usual, start = history[-1][0], history[0][1]
    rare = [found for found in request.phases if found.phase not in _phases_of(history)]
    phases = [*(phase for phase in _phases_of(history) if phase != usual), *(found.phase for found in rare), usual]
    if len(phases) > MAX_PHASES:
        raise cannot_lift_state(slots[0].path, f"it is filled in more than {MAX_PHASES} ways")
    rare_shapes = {leaf: shape for found in rare for leaf, shape in found.shapes}
    latest = {leaf: tensor for _, tensors in history for leaf, tensor in tensors.items()}
    rare_shapes = {leaf: shape for leaf, shape in rare_shapes.items() if leaf not in latest}
    latest |= {
        leaf: torch.zeros([2 if n is None else n for n in shape], dtype=leaf.dtype)
        for leaf, shape in rare_shapes.items()
    }
    lifted_state, described = LiftedState(slots, phases, list(latest), exact=request.exact), {}
    has_a_real_start = history[0][0].structure == usual.structure and len(start) == len(history[-1][1])
    may_start_as_usual = not rare and (has_a_real_start or request.may_start_from_zeros)
    if may_start_as_usual and (usual_start := _usual_start(flat, lifted_state, history, frames[0], outputs[0])):
        phases, latest, start = [usual], history[-1][1], usual_start
        history[0] = usual, start
        zeros = () if has_a_real_start else list(start.values())
        lifted_state = LiftedState(slots, phases, list(latest), exact=request.exact, zero_start=zeros)
    taken, stored = set(inputs), flat.model.state_dict()

    def add(wanted: str, shape: list[int | str], tensor: Tensor, state: State) -> None:
        name = next(name for n in itertools.count(1) if (name := wanted if n == 1 else f"{wanted}_{n}") not in taken)
        taken.add(name)
        lifted_state.state[name], described[name] = state, Input(shape, list(tensor.shape), dtype_name(tensor.dtype))

    for leaf, tensor in latest.items():
        first = start.get(leaf, torch.zeros_like(tensor))
        is_uniform = not first.numel() or bool((first == first.flatten()[0]).all())
        numbers = (first.flatten()[:1].tolist() or [0])[0] if is_uniform else first.tolist()
        state = State(
            leaf.name if leaf.name in stored else numbers, None if first.shape == tensor.shape else [*first.shape]
        )
        if leaf in rare_shapes:
            axes = [_own_axis(leaf, axis) if n is None else n for axis, n in enumerate(rare_shapes[leaf])]
        else:
            axes = _axes(leaf, history, {} if may_resize else sizes, resized)
        add(leaf.name, axes, tensor, state)
    state_example = list(latest.values())
    if phases[1:]:
        state_example.append(torch.tensor(len(phases) - 1))
        add("phase", [], state_example[-1], State(phases.index(history[0][0])))
        described[list(described)[-1]].range = [0, len(phases) - 1]
    return Carried(lifted_state, described, state_example)


def _slots(flat: FlatModule, paths: Collection[str], example: Tensors) -> list[Slot]:
    """For each path, the innermost place on it whose owner is there before the first call."""
    owners = {id(holder.owner) for holder in Reachable(flat.model).containers}
    with streaming(flat) as call:
        call(example)
        containers = [holder for holder in Reachable(flat.model).containers if id(holder.owner) in owners]
        keys = [
            (holder, key) for holder in containers if not isinstance(holder, SequenceContainer) for key in holder.read()
        ]
    places = {holder.path_of(key): Slot(holder, key) for holder, key in keys if holder.path_of(key) != holder.path}
    for path in set(paths) - places.keys():  # It may be an attribute that only some calls create.
        parent, _, name = path.rpartition(".")
        owners_dicts = [
            own for own in containers if type(own) is MutableContainer and own.path == parent and own.keys is None
        ]
        if owners_dicts and name.isidentifier():
            places[path] = Slot(owners_dicts[0], name)
    found = set()
    for path in paths:
        ends = [match.start() for match in re.finditer(r"[.\[']|$", path)]
        if not (known := [path[:end] for end in ends if path[:end] in places]):
            raise cannot_lift_state(path, "it is no attribute of the module")
        found.add(known[-1])
    outermost = {path for path in found if not any(path.startswith(f"{other}.") for other in found)}
    return [slot for path, slot in places.items() if path in outermost]


def _snapshot(slots: list[Slot], exact: Collection[str]) -> Held:
    phase, tensors = held_in(slots, exact)
    return phase, {leaf: tensor.detach().clone() for leaf, tensor in tensors.items()}


def _watched(
    flat: FlatModule, snapshot: Callable[[], Held], slots: list[Slot], frames: list[Tensors]
) -> tuple[list[Held], list[Tensors]]:
    """What the slots hold before each call and after the last, and the calls' outputs."""
    with streaming(flat) as call:
        history, outputs = [snapshot()], []
        for frame in frames:
            try:
                outputs.append(call(frame))
            except (RuntimeError, ValueError, LookupError, AssertionError) as problem:
                raise TransplantError(
                    f"The model fails on call {len(history)} of a stream: {first_line(problem)}"
                ) from problem
            history.append(snapshot())
            if len(history) - len(_phases_of(history)) == _SETTLED_CALLS:
                return history, outputs
    longest = max(slots, key=lambda slot: sum(leaf.name.startswith(slot.path) for leaf in history[-1][1]))
    raise cannot_lift_state(longest.path, f"it still grows after {MAX_PHASES} calls")


def _phases_of(history: list[Held]) -> list[Phase]:
    phases = [phase for phase, _ in history]
    return [phase for place, phase in enumerate(phases) if phase not in phases[:place]]


def _briefly(flat: FlatModule, snapshot: Callable[[], Held], frames: list[Tensors]) -> dict[StateLeaf, Tensor]:
    """What the slots hold after these calls; nothing, where the model rejects them."""
    with contextlib.suppress(Exception), streaming(flat) as call:
        for frame in frames:
            call(frame)
        return snapshot()[1]
    return {}


def _usual_start(
    flat: FlatModule, lifted_state: LiftedState, history: list[Held], frame: Tensors, expected: Tensors
) -> dict[StateLeaf, Tensor] | None:
    """Tensors of the usual kind that do just what the real start does, as zeros do for an LSTM's None."""
    (_, start), (usual, second), (_, last) = history[0], history[1], history[-1]
    if any(phase != usual for phase, _ in history[1:]):
        return None
    given = {leaf.name: tensor for leaf, tensor in start.items()}
    with (
        contextlib.suppress(Exception),
        mock.patch.object(
            flat, "lifted_state", LiftedState(lifted_state.slots, [usual], list(second), exact=lifted_state.exact)
        ),
    ):
        tried = {}
        for leaf, tensor in second.items():
            shape = [
                length if length == later else 0 for length, later in zip(tensor.shape, last[leaf].shape, strict=True)
            ]
            tried[leaf] = given.get(leaf.name, torch.zeros(())).to(leaf.dtype).expand(shape).clone()
        assert flat.lifted_state
        flat.lifted_state.state = dict.fromkeys(map(str, range(len(tried))), State())
        with torch.no_grad():
            got = flat(*(x.clone() for x in frame), *tried.values())
        if all(itertools.starmap(same_numbers, zip(got, [*expected, *second.values()], strict=True))):
            return tried
    return None


def _axes(
    leaf: StateLeaf, history: list[Held], sizes: Sizes, resized: list[tuple[Sizes, dict[StateLeaf, Tensor]]]
) -> list[int | str]:
    """An axis is a number, an axis of the inputs, or else one of its own."""
    shapes = [tensors[leaf].shape for _, tensors in history if leaf in tensors]
    others = [(other, tensors[leaf].shape) for other, tensors in resized if leaf in tensors]
    axes: list[int | str] = []
    for axis, lengths in enumerate(zip(*shapes, strict=True)):
        pairs = [*((sizes, length) for length in lengths), *((other, shape[axis]) for other, shape in others)]
        same = (name for name in sizes if all(own[name] == length for own, length in pairs))
        axes.append(lengths[0] if len({length for _, length in pairs}) == 1 else next(same, _own_axis(leaf, axis)))
    return axes


def _own_axis(leaf: StateLeaf, axis: int) -> str:
    return re.sub(r"\W|^\d", "_", f"{leaf.name}_{axis}", flags=re.ASCII)

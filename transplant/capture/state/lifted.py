"""Carries what a module remembers in tensors: they are put into it before a call, and read from it afterwards."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from transplant._support.torch_private import is_exporting, pytree
from transplant.capture.module.mutated_weights import through_data
from transplant.capture.module.reachability import MutableContainer
from transplant.errors import UnsupportedError
from transplant.spec.model import State

MISSING = "<no such attribute>"
_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float32}
_SYMBOLIC = {torch.SymBool: bool, torch.SymInt: int, torch.SymFloat: float}


@dataclass(frozen=True)
class Slot:
    """An attribute, a buffer or an item that `forward` writes and a later call reads."""

    holder: MutableContainer
    key: object

    @property
    def path(self) -> str:
        return self.holder.path_of(self.key)

    def read(self) -> object:
        return self.holder.read().get(self.key, MISSING)

    def write(self, thing: object) -> None:
        contents = {**self.holder.read(), self.key: thing}
        self.holder.write({key: held for key, held in contents.items() if held is not MISSING})


class StateLeaf(NamedTuple):
    """One tensor or Python number in a slot."""

    name: str
    dtype: torch.dtype
    rank: int | None  # None for a Python number


class Phase(NamedTuple):
    """How the slots are filled: a list that has three items now, an attribute that is still None."""

    structure: Any
    leaves: tuple[StateLeaf | str | None, ...]  # the others are constants


class RarePhase(NamedTuple):
    """A phase that no real stream of calls has reached. `shapes` has None for each length that is dynamic."""

    phase: Phase
    shapes: tuple[tuple[StateLeaf, tuple[int | None, ...]], ...]


@dataclass(frozen=True)
class StateRequest:
    """What traces have shown about a model's state, beyond what real runs show.

    Attributes:
        paths: The places that are state.
        exact: The names of the Python floats that are carried in float64.
    """

    paths: frozenset[str] = frozenset()
    phases: tuple[RarePhase, ...] = ()
    exact: frozenset[str] = frozenset()
    may_start_from_zeros: bool = True

    def __or__(self, other: "StateRequest") -> "StateRequest":
        paths = self.paths | other.paths
        # A phase describes all places together, so it is of no use once there are more of them.
        phases = self.phases + other.phases if paths == self.paths else ()
        return StateRequest(paths, phases, self.exact, self.may_start_from_zeros and other.may_start_from_zeros)

    def __str__(self) -> str:
        return f"{sorted(self.paths)} with {len(self.phases)} rare phases"


class CannotLiftState(UnsupportedError):
    """The model has state that tensors cannot carry."""


class MoreState(CannotLiftState):
    """The state as it is carried now is not all of it. If the `request` is met already, this is a refusal."""

    def __init__(self, request: StateRequest, path: str) -> None:
        super().__init__(*cannot_lift_state(path, "for some inputs it holds other things than for the example").args)
        self.request = request


def held_in(slots: Sequence[Slot], exact: Collection[str]) -> tuple[Phase, dict[StateLeaf, Tensor]]:
    """What the slots hold now. The Python floats with these names become float64 tensors."""
    things, structure = pytree.tree_flatten_with_path([slot.read() for slot in slots])
    leaves, tensors = list[StateLeaf | str | None](), {}
    for (first, *keys), thing in things:
        name = "_".join([slots[first.idx].path, *(str(key).strip("[].'") for key in keys)])
        kind = _SYMBOLIC.get(type(thing), type(thing))
        if isinstance(thing, Tensor):
            tensors[leaf := StateLeaf(name, thing.dtype, thing.ndim)] = thing
        elif kind in _NUMBERS:
            dtype = torch.float64 if kind is float and name in exact else _NUMBERS[kind]
            tensors[leaf := StateLeaf(name, dtype, None)] = torch.scalar_tensor(thing, dtype=dtype)
        elif thing is not None and not isinstance(thing, str):
            raise cannot_lift_state(slots[first.idx].path, f"it holds a {type(thing).__name__}")
        leaves.append(leaf if isinstance(thing, Tensor) or kind in _NUMBERS else thing)
    return Phase(structure, tuple(leaves)), tensors


def cannot_lift_state(path: str, why: str) -> CannotLiftState:
    return CannotLiftState(
        f"forward writes '{path}', and a later call reads it. That state cannot be carried: {why}. Keep it in tensors "
        "or numbers, or in a list or dict of a bounded number of them; or write it only while training."
    )


@dataclass
class LiftedState:
    """The state is a tensor for each leaf. With several phases, one more holds the number of the present one."""

    slots: list[Slot]
    phases: list[Phase]  # the last is the usual one
    leaves: list[StateLeaf]
    state: dict[str, State] = field(default_factory=dict)
    exact: frozenset[str] = frozenset()
    zero_start: Sequence[Tensor] = ()  # the state that is taken in place of a start such as None, if there is one
    traced_phase: int | None = -1  # the one that a straight-line trace sees. With None, the trace branches on it.
    on_numbers: Callable[[dict[StateLeaf, object], bool], None] = lambda numbers, is_next: (
        None
    )  # hears the Python numbers
    _is_left_alone: bool = False

    @contextlib.contextmanager
    def left_alone(self) -> Iterator[None]:
        """Inside, a call starts from what the module itself holds, and not from the state that it is given."""
        self._is_left_alone = True
        try:
            yield
        finally:
            self._is_left_alone = False

    @contextlib.contextmanager
    def holding(self, state: Sequence[Tensor]) -> Iterator[None]:
        phase, before = self._phase_of(state), [slot.read() for slot in self.slots]
        given: dict[object, object] = {
            leaf: tensor.item() if leaf.rank is None else tensor.clone()
            for leaf, tensor in zip(self.leaves, state, strict=False)
            if leaf in phase.leaves
        }
        self.on_numbers({leaf: given[leaf] for leaf in self.leaves if leaf in given and leaf.rank is None}, False)
        things = pytree.tree_unflatten([given.get(leaf, leaf) for leaf in phase.leaves], phase.structure)
        try:
            for slot, thing in zip(self.slots, before if self._is_left_alone else things, strict=True):
                slot.write(thing)
            with through_data([tensor for tensor in given.values() if isinstance(tensor, Tensor)]):
                yield
        finally:
            for slot, thing in zip(self.slots, before, strict=True):
                slot.write(thing)

    def _phase_of(self, state: Sequence[Tensor]) -> Phase:
        if len(self.phases) == 1:
            return self.phases[0]
        if is_exporting() and self.traced_phase is not None:
            return self.phases[self.traced_phase]
        number = state[-1].item()
        return next((phase for index, phase in enumerate(self.phases[:-1]) if number == index), self.phases[-1])

    def next_state(self, state: Sequence[Tensor]) -> list[Tensor]:
        phase, tensors = held_in(self.slots, self.exact)
        if phase not in self.phases:
            shapes = {leaf: tuple(n if isinstance(n, int) else None for n in x.shape) for leaf, x in tensors.items()}
            raise MoreState(StateRequest(phases=(RarePhase(phase, tuple(shapes.items())),)), self.slots[0].path)
        things = zip(phase.leaves, pytree.tree_leaves([slot.read() for slot in self.slots]), strict=True)
        self.on_numbers(
            {leaf: thing for leaf, thing in things if isinstance(leaf, StateLeaf) and leaf.rank is None}, True
        )
        kept = [tensors.get(leaf, old) for leaf, old in zip(self.leaves, state, strict=False)]
        return [*kept, torch.full_like(state[-1], self.phases.index(phase))] if self.phases[1:] else kept

"""Holds the tracer's state on the current path, with the primitive operations that branches and loops share.

`forking`, `fork_merge` and `loops` build on this. `PathExplorer` extends it with the decision of where to fork.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import sympy
import torch
from torch import Tensor, nn

from transplant._support.torch_private import storage_id
from transplant.capture import locations
from transplant.capture.control.constant_loops import ConstantLoops
from transplant.capture.control.floats import CarriedFloats
from transplant.capture.control.markers import OPERATORS
from transplant.capture.control.replay import ReplayLog, WriteScope
from transplant.capture.control.symbolic.guards import GuardEvaluator, TraceSegment
from transplant.capture.control.symbolic.numbers import expression_of
from transplant.capture.control.symbolic.path_conditions import PathCondition
from transplant.capture.control.tensor_lists import TensorList, tensors_in


class RuntimeCheck(NamedTuple):
    """An assertion in the converted model: it fails with `message` unless the boolean tensor `holds` is true."""

    holds: Tensor
    message: str


def attach_checks(tensor: Tensor, checks: Sequence[RuntimeCheck]) -> Tensor:
    """Return a tensor of the same value that depends on the checks, so that dead-code removal keeps them."""
    for holds, message in checks:
        tensor = OPERATORS.require(tensor, holds, message)
    return tensor


class PathPosition(NamedTuple):
    """The part of a `PathState` that each arm changes, and that is restored when the arm ends."""

    facts: PathCondition
    checks: tuple[RuntimeCheck, ...]
    scopes: tuple[WriteScope, ...]


class ExceptionHandler(NamedTuple):
    """A `try` or a `with` statement of the model's, around the running code."""

    catches: Callable[[Exception], bool]
    swallows: bool  # Whether the model can go on after it, without raising another error.


class IntegerChoice(NamedTuple):
    """A merged integer that has one of a few constant values, such as `k` after `k = 3 if c else 5`."""

    number: torch.SymInt
    values: list[int]


class PredicateOwner:
    """The base class of the running pieces of code. An open predicate belongs to the innermost one."""


@dataclass
class PathState:
    """The state of one trace.

    Attributes:
        model: The model that is traced. Every snapshot includes the objects that it can reach.
        guards: Holds the path condition, and evaluates predicates under it.
        replay: The log of the calls into PyTorch.
        floats: Chooses the dtype that carries a Python float.
        constant_loops: Chooses the loops that stay loops although their count is constant.
        memo_ids: The `id` of each container that outlives the call, and that the model has not cleared. See `memos`.
        unmerged_branches: The lines of the branches and loops where an earlier attempt has met an `AliasedWrite`.
        before_control_flow: Is called before a branch or a loop is added to the graph.
        checks: The run-time checks since the innermost arm or loop body began.
        owners: The running pieces of code, from the outside in.
        handlers: The model's exception handlers around the running code, from the outside in.
        choices: The merged integers that have a few constant values, by their symbols.
        key_comparisons: For each predicate that two keys of a cache are equal, the tensors under the stored key.
    """

    model: nn.Module
    guards: GuardEvaluator
    replay: ReplayLog
    floats: CarriedFloats
    constant_loops: ConstantLoops
    memo_ids: set[int]
    unmerged_branches: frozenset[str]
    before_control_flow: Callable[[], None]
    checks: tuple[RuntimeCheck, ...] = field(default=(), init=False)
    owners: list[PredicateOwner] = field(default_factory=list, init=False)
    handlers: list[ExceptionHandler] = field(default_factory=list, init=False)
    choices: dict[sympy.Symbol, IntegerChoice] = field(default_factory=dict, init=False)
    key_comparisons: dict[sympy.Basic, list[Tensor]] = field(default_factory=lambda: defaultdict(list), init=False)

    @property
    def position(self) -> PathPosition:
        """The path condition, the pending checks and the open scopes. Assigning to it restores all three."""
        return PathPosition(self.guards.facts, self.checks, self.replay.scopes)

    @position.setter
    def position(self, position: PathPosition) -> None:
        self.guards.facts = position.facts
        self.checks = position.checks
        self.replay.scopes = position.scopes
        self.guards.is_conditional = bool(position.scopes)

    @contextlib.contextmanager
    def owned_by(self, owner: PredicateOwner) -> Iterator[None]:
        """Make `owner` the innermost running piece of code, while this context is open."""
        self.owners.append(owner)
        try:
            yield
        finally:
            self.owners.pop()

    def decide(self, predicate: object) -> bool | None:
        """Return a predicate's value if it is plain or the path condition implies it, or else None. It never forks."""
        if not isinstance(predicate, torch.SymBool):
            return bool(predicate)
        return self.replay.once(lambda: self.guards.decide(predicate.node.expr))

    def assume(self, predicate: object) -> None:
        """Add a plain or symbolic predicate to the path condition. Nothing checks it when the model runs."""
        self.replay.once(lambda: self.guards.assume(expression_of(predicate)))

    def require(self, holds: Tensor, message: str) -> None:
        """Make the converted model fail with this message if it takes the current path and `holds` is false."""
        self.checks += (RuntimeCheck(holds, message),)

    def is_caught(self, error: Exception) -> bool:
        """Return whether one of the interpreted `try` or `with` statements around the running code catches this."""
        return any(handler.catches(error) for handler in self.handlers)

    def begin_segment(self) -> int:
        """Begin a `TraceSegment` with the current path condition, and return its number for a marker operator."""

        def append_segment() -> int:
            location = locations.here(with_code=False)
            self.guards.segments.append(TraceSegment(self.guards.facts, self.guards.is_conditional, location))
            return len(self.guards.segments) - 1

        return self.replay.once(append_segment)

    def emit_mark(self, any_tensor: Tensor) -> None:
        """Begin a segment with a `mark` operator, after an arm or a loop body that no `merge` or `leave` ends.

        Without it, a second trace of the graph would evaluate the following operators under that arm's facts.
        """
        OPERATORS.mark(any_tensor, self.begin_segment())

    def existing_symbols_test(self) -> Callable[[sympy.Basic], bool]:
        """Return a function that tells whether an expression uses only the symbols that exist now.

        A symbol that is created inside an arm or a loop body has no value outside of it.
        """
        existing = self.replay.once(lambda: frozenset(self.guards.ranges))
        return lambda expression: bool(expression.free_symbols <= existing)

    def note_joined(self, joined: TensorList, items: Sequence[object], origin: str) -> None:
        """Tell the alias check that a tensor list holds copies, where the real list holds the `items` themselves.

        `origin` is the model's line with the branch or the loop that has joined them.
        """
        item_storages = list(map(storage_id, tensors_in(items)))
        for column in joined.columns:
            for storage in item_storages:
                self.replay.aliases.note_alias(storage_id(column.rows), storage, origin)

    def open_scope(self, scope: WriteScope) -> None:
        """Begin an arm or a loop body, which starts without pending checks."""
        self.position = PathPosition(self.guards.facts, (), (*self.replay.scopes, scope))

    def close_scope(self, scope: WriteScope, outer_position: PathPosition) -> dict[int, Tensor]:
        """End an arm or a loop body: go back to the position outside it, and undo its writes to older tensors.

        Returns:
            For each storage that it has written, a copy of the contents that it had left there.
        """
        written = {storage: self.replay.owner_of(storage).clone() for storage in scope.saved}
        self.position = outer_position
        self.overwrite(scope.saved)
        return written

    def overwrite(self, contents: dict[int, Tensor]) -> None:
        """Set the contents of existing tensors, to undo an arm's writes in place or to apply the merged ones.

        `contents` gives the new values by `storage_id`. These writes are the tracer's and not the model's, so the
        alias check's record of stale storages is put aside meanwhile: they neither fail that check nor add to it.
        """
        stale = dict(self.replay.aliases.stale)
        self.replay.aliases.stale = {}
        for storage, tensor in contents.items():
            self.replay.owner_of(storage).copy_(tensor)
        self.replay.aliases.stale = stale

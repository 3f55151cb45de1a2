"""Lets the model's code ask a question that only the inputs can answer, by running it with both answers.

A question belongs to the innermost step that is running, which is usually one statement. Where the two answers leave
things behind that cannot be merged, a wider step takes it.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, nn

from transplant._support.torch_private import is_from_values, memory_of
from transplant.capture import locations
from transplant.capture.control.floats import CarriedFloats
from transplant.capture.control.fork_merge import Check, ForkMerge, Piece, Place, Result
from transplant.capture.control.python.text import DynamicTexts
from transplant.capture.control.replay import Region, ReplayLog
from transplant.capture.control.signals import Pinned, Refusal, Rewind, Unmergeable
from transplant.capture.control.symbolic.guards import GuardEvaluator, Stretch, expression_of
from transplant.capture.control.symbolic.numbers import as_tensor

_UNARMED = -1
_MAX_CHOICES = 16  # of a dynamic number that Python needs as a plain one


@dataclass
class _Step:
    """`level` is the piece that takes its questions. Until it has asked one, a step runs without a snapshot."""

    key: Hashable
    level: int


class Handler(NamedTuple):
    """A `try` or a `with` statement around the running code."""

    catches: Callable[[Exception], bool]
    swallows: bool  # It can go on without raising another error.


@dataclass
class PathExplorer:
    model: nn.Module
    judge: GuardEvaluator
    journal: ReplayLog
    note_question: Callable[[sympy.Basic], None]
    leaves_out_edges: bool  # the model is made to fail on them
    kept_apart: frozenset[str]
    floats: CarriedFloats
    on_control: Callable[[], None]  # It is called before a branch or a loop is added to the graph.
    has_edges: bool = False
    texts: DynamicTexts = field(default_factory=DynamicTexts)
    notes: dict[str, None] = field(default_factory=dict)
    checks: tuple[Check, ...] = ()  # since the innermost region began
    running: list["_Step | ForkMerge"] = field(default_factory=list)
    handlers: list[Handler] = field(default_factory=list)
    levels: dict[Hashable, int] = field(default_factory=dict)
    choices: dict[sympy.Symbol, tuple[torch.SymInt, list[int]]] = field(default_factory=dict)

    @property
    def place(self) -> Place:
        return Place(self.judge.facts, self.checks, self.journal.regions)

    @place.setter
    def place(self, place: Place) -> None:
        self.judge.facts, self.checks, self.journal.regions = place
        self.judge.is_conditional = bool(place.regions)

    def step(self, key: Hashable, *pieces: Piece) -> tuple[int, Result]:
        """Runs the first piece, or a later one in its place. Returns which, and its result."""
        step = self.journal.once(lambda: _Step(key, self.levels.get(key, _UNARMED)))
        while 0 <= step.level < len(pieces):
            unit = ForkMerge(self, pieces[step.level])
            try:
                return step.level, unit.run()
            except Unmergeable:
                unit.take_back()
                step.level += 1
                self.levels[key] = max(step.level, self.levels.get(key, 0))
        with self.inside(step) if step.level == _UNARMED else contextlib.nullcontext():
            return 0, pieces[0].run()

    @contextlib.contextmanager
    def inside(self, taker: "_Step | ForkMerge") -> Iterator[None]:
        self.running.append(taker)
        try:
            yield
        finally:
            self.running.pop()

    def known(self, truth: object) -> bool | None:
        if not isinstance(truth, torch.SymBool):
            return bool(truth)
        return self.journal.once(lambda: self.judge.decide(truth.node.expr))

    def ask(self, truth: object) -> bool:
        if (known := self.known(truth)) is not None:
            return known
        taker = self.running[-1]
        if isinstance(taker, _Step):
            taker.level = self.levels.setdefault(taker.key, 0)
            self.journal.is_busy = True
            raise Rewind
        if not is_from_values(question := self.judge.spelled_out(expression_of(truth))):
            self.note_question(question)
        return taker.answer(truth)

    def usually(self, truth: object, otherwise: str) -> bool:
        """Asks a question that is false only in an edge case, after which PyTorch's results may be of another kind."""
        if (known := self.known(truth)) is not None:
            return known
        is_edge = is_from_values(expression_of(truth))  # an input's axis gets a minimum instead
        self.has_edges |= is_edge
        if not (is_edge and self.leaves_out_edges):
            return self.ask(truth)
        where = locations.without_folder(locations.describe(locations.model_frames()))
        self.require(as_tensor(truth), f"PyTorch gives results of another kind, since {otherwise} at {where}")
        self.assume(truth)
        return True

    def number(self, number: Any) -> int | None:
        """The plain value of a dynamic whole number, by asking for each. None if it has too many."""
        expression = expression_of(number)
        for symbol in sorted(expression.free_symbols & self.choices.keys(), key=str):
            self.settle(Pinned(symbol))
        low, high = self.journal.once(lambda: self.judge.reasoning(expression).span(expression))
        if high - low >= _MAX_CHOICES:
            return None
        return next(value for value in range(int(low), int(high) + 1) if value == high or self.ask(number == value))

    def settle(self, pinned: Pinned) -> None:
        number, values = self.choices[pinned.args[0]]
        if not any(self.ask(number == value) for value in values[:-1]):
            self.assume(number == values[-1])

    def selected(self, items: Sequence[Tensor], select: Callable[[], Tensor]) -> Tensor | None:
        """One of the items, picked by an operator and not by a branch. None where a later write rules that out."""
        origin = locations.here()
        if origin in self.kept_apart:
            return None
        chosen = select()
        for item in items:  # In PyTorch it is one of these, and no copy.
            self.journal.aliases.note_pair(memory_of(chosen), memory_of(item), origin)
        return chosen

    def check_consumable(self, iterator: object) -> None:
        """Each side of a branch must start from the same objects, and an iterator cannot be put back."""
        units = [taker for taker in self.running if isinstance(taker, ForkMerge)]
        if any(id(iterator) in unit.heap.iterators for unit in units):
            raise Refusal(
                "takes an item from an iterator that is older than this call or this branch", "Use a list and an index."
            )

    def assume(self, truth: object) -> None:
        self.journal.once(lambda: self.judge.assume(expression_of(truth)))

    def marker(self) -> int:
        """The number of a new stretch, which begins here."""

        def numbered() -> int:
            where = locations.describe(locations.model_frames(), with_code=False)
            self.judge.stretches.append(Stretch(self.judge.facts, self.judge.is_conditional, where))
            return len(self.judge.stretches) - 1

        return self.journal.once(numbered)

    def symbols(self) -> Callable[[sympy.Basic], bool]:
        """Tells whether an expression holds only numbers that exist by now."""
        existing = self.journal.once(lambda: frozenset(self.judge.spans))
        return lambda expression: bool(expression.free_symbols <= existing)

    def open(self, region: Region) -> None:
        self.place = Place(self.judge.facts, (), (*self.journal.regions, region))

    def close(self, region: Region, before: Place) -> dict[int, Tensor]:
        """Undoes the region's writes, and returns what they had left."""
        written = {memory: self.journal.owner(memory).clone() for memory in region.saved}
        self.place = before
        self.write(region.saved)
        return written

    def write(self, contents: dict[int, Tensor]) -> None:
        stale = dict(self.journal.aliases.stale)  # These writes are ours, and not the model's.
        self.journal.aliases.stale = {}
        for memory, tensor in contents.items():
            self.journal.owner(memory).copy_(tensor)
        self.journal.aliases.stale = stale

    def require(self, holds: Tensor, message: str) -> None:
        self.checks += (Check(holds, message),)

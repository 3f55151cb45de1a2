"""Runs one piece of the model's code down every path, and merges what the paths leave behind."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import TYPE_CHECKING, Any, NamedTuple

import sympy
import torch
from torch import Tensor

from transplant._support.torch_private import (
    GuardOnDataDependentSymNode,
    is_from_values,
    memory_of,
    module_calls,
    node_of,
    traced_graph,
)
from transplant.capture import locations
from transplant.capture.control.markers import FREE, OPERATORS
from transplant.capture.control.python import text
from transplant.capture.control.python.tensor_lists import TensorList, has_run
from transplant.capture.control.replay import Region
from transplant.capture.control.side_effects import Comparison, Difference, Heap, State
from transplant.capture.control.signals import Refusal, Rewind, Unmergeable, escape_if_ours
from transplant.capture.control.symbolic.equivalence import Equivalence
from transplant.capture.control.symbolic.guards import expression_of
from transplant.capture.control.symbolic.numbers import as_tensor, dtype_of, shape_of
from transplant.capture.control.symbolic.path_conditions import Facts, negation
from transplant.errors import TransplantError, first_line

if TYPE_CHECKING:
    from transplant.capture.control.path_explorer import PathExplorer

MAX_PATHS = 32  # through code that cannot be merged before its end
Exit = Enum("Exit", "NEXT BREAK CONTINUE RETURN")
Result = tuple[Exit, Any]
_CANNOT_TRACE = (TransplantError, GuardOnDataDependentSymNode, TypeError, AttributeError, NotImplementedError)


class Check(NamedTuple):
    holds: Tensor
    message: str


class Place(NamedTuple):
    """Where a run stands, apart from the Python objects."""

    facts: Facts
    checks: tuple[Check, ...]
    regions: tuple[Region, ...]


def checked(tensor: Tensor, checks: Sequence[Check]) -> Tensor:
    """The same tensor, which can only be had where the checks pass."""
    for holds, message in checks:
        tensor = OPERATORS.require(tensor, holds, message)
    return tensor


@dataclass(frozen=True)
class Piece:
    """`live` gives the variables that are read after each way out. Without it, nothing but the result counts."""

    run: Callable[[], Result]
    names: dict[str, object] = field(default_factory=dict)
    live: Callable[[Exit], Collection[str]] | None = None
    roots: tuple[object, ...] = ()
    is_last_resort: bool = False  # no wider piece can take its questions


class _Ending(NamedTuple):
    exit: Exit
    state: State


@dataclass
class _Side:
    ending: _Ending | Exception
    place: Place
    written: dict[int, Tensor]
    frozen: dict[int, Tensor]  # by id: copies of the tensors that undoing the writes has changed
    stale: dict[int, str]


@dataclass
class _Fork:
    question: Any
    where: str
    asked_at: int  # in the journal
    before: Place
    is_older: Callable[[sympy.Basic], bool]
    condition: Tensor
    stale: dict[int, str]  # the memory that had missed a write before the branch
    marks: list[Tensor] = field(default_factory=list)
    markers: list[int] = field(default_factory=list)
    regions: list[Region] = field(default_factory=list)
    first: _Side | None = None
    resumes_at: tuple[int, Place] | None = None


class ForkMerge:
    def __init__(self, explorer: "PathExplorer", piece: Piece) -> None:
        self.explorer, self.journal, self.judge, self.piece = explorer, explorer.journal, explorer.judge, piece
        self.heap = Heap(piece.names, explorer.model, *piece.roots)
        self.start, self.place, self.restore_calls = self.journal.cursor, explorer.place, module_calls()
        self.forks: list[_Fork] = []
        self.asked, self.paths = 0, 1

    @locations.machinery
    def run(self) -> Result:
        try:
            return self._all_paths()
        except (Refusal, Unmergeable) as problem:
            for fork in reversed(self.forks):
                if problem.condition is None:
                    problem.condition = self.judge.axes.named(self.judge.spelled_out(expression_of(fork.question)))
            raise

    def _all_paths(self) -> Result:
        ending = self._one_path()
        while self.forks:
            fork = self.forks[-1]
            side = self._closed(fork, ending)
            if fork.first is None:
                fork.first = side
                self._begin_side(fork)
                self._go_back()
                ending = self._one_path()
            else:
                self.restore_calls()
                ending = self._joined(fork, fork.first, side)
                self.forks.pop()
        if isinstance(ending, Exception):
            raise ending
        self.heap.write(ending.state)
        return ending.exit, ending.state.value

    def answer(self, question: Any) -> bool:
        if self.asked == len(self.forks):
            self.paths += 1
            where = locations.describe(locations.model_frames())
            if self.paths > MAX_PATHS:
                raise Refusal(f"opens one of more than {MAX_PATHS} paths that never come together again", place=where)
            asked_at, before = self.journal.cursor, self.explorer.place
            self.forks.append(
                _Fork(
                    question,
                    where,
                    asked_at,
                    before,
                    self.explorer.symbols(),
                    as_tensor(question),
                    dict(self.journal.aliases.stale),
                )
            )
            self._begin_side(self.forks[-1])
        fork = self.forks[self.asked]
        assert fork.resumes_at
        self.asked += 1
        self.journal.cursor, self.explorer.place = fork.resumes_at
        return fork.first is None

    def take_back(self) -> None:
        """After a merge has failed: as if the piece had only just reached its first question."""
        for fork in self.forks[-2::-1]:
            self.explorer.close(fork.regions[-1], fork.before)
        self.explorer.place = self.forks[0].before
        OPERATORS.mark(self.forks[0].condition, self.explorer.marker())
        del self.journal.entries[self.forks[0].asked_at :]
        self._go_back()

    def _go_back(self) -> None:
        self.heap.restore()
        self.restore_calls()
        self.journal.aliases.go_back(self.start)
        self.journal.cursor, self.explorer.place, self.asked = self.start, self.place, 0

    def _one_path(self) -> _Ending | Exception:
        while True:
            try:
                with self.explorer.inside(self):
                    exit, value = self.piece.run()
                self.journal.aliases.check_copies()
                return _Ending(exit, self.heap.state(value))
            except Rewind:
                self.journal.is_busy = False
                self._go_back()
            except Exception as problem:
                escape_if_ours(problem)
                if self.forks and isinstance(problem, _CANNOT_TRACE) and not _is_the_models(problem):
                    place = locations.of_error(problem)
                    complaint = f"cannot be traced on one side of {self.forks[-1].where}: {first_line(problem)}"
                    raise Refusal(complaint.rstrip("."), place=place) from problem
                return problem

    def _begin_side(self, fork: _Fork) -> None:
        fork.regions.append(Region(self.journal.cursor))
        self.explorer.open(fork.regions[-1])
        question = expression_of(fork.question)
        self.journal.once(lambda: self.judge.assume(question if fork.first is None else negation(question)))
        fork.markers.append(self.explorer.marker())
        fork.marks.append(OPERATORS.mark(fork.condition, fork.markers[-1]))
        fork.resumes_at = self.journal.cursor, self.explorer.place

    def _closed(self, fork: _Fork, ending: _Ending | Exception) -> _Side:
        region, place = fork.regions[-1], self.explorer.place
        self.judge.stretches[fork.markers[-1]].facts = place.facts
        at_risk = ending.state.tensors() if region.saved and isinstance(ending, _Ending) else []
        frozen = {id(tensor): tensor.clone() for tensor in at_risk if memory_of(tensor) in region.saved}
        aliases, first_start = self.journal.aliases, fork.regions[0].start
        # A write on the second side does not reach what the first side has made.
        stale = {
            memory: origin
            for memory, origin in aliases.stale.items()
            if self.journal.is_older(memory, first_start) or not self.journal.is_older(memory, region.start)
        }
        written = self.explorer.close(region, fork.before)
        aliases.stale = dict(fork.stale) if fork.first is None else fork.first.stale | stale
        return _Side(ending, place, written, frozen, stale)

    def _joined(self, fork: _Fork, *sides: _Side) -> _Ending | Exception:
        errors = [side.ending for side in sides if isinstance(side.ending, Exception)]
        if any(handler.catches(error) for error in errors for handler in self.explorer.handlers):
            raise Unmergeable("one side raises an error that the model catches")
        if not errors:
            return self._merged(fork, *sides)
        kept = sides[isinstance(sides[0].ending, Exception)]
        if len(errors) == 1:
            self.explorer.place = fork.before._replace(facts=kept.place.facts)
            self.explorer.require(fork.condition if kept is sides[0] else ~fork.condition, _message(errors[0], fork))
            self.explorer.checks += kept.place.checks
            self.explorer.write(kept.written)
        OPERATORS.mark(fork.condition, self.explorer.marker())
        return kept.ending

    def _merged(self, fork: _Fork, first: _Side, second: _Side) -> _Ending:
        assert isinstance(first.ending, _Ending) and isinstance(second.ending, _Ending)
        try:
            states = self._live_states(fork, first.ending, second.ending)
            comparison = Comparison(states[0], states[1], self.journal.once)
            found = list(comparison)
            if general := self._general_side(fork, first, second, found):
                self._keep_only(fork, general, found)
                return _Ending(first.ending.exit, states[general is second])
            state, differences = self._without_tensors(fork, states[0], found)
        except Unmergeable as problem:
            problem.place = fork.where
            raise
        state = self._with_merged(fork, first, second, state, differences)
        self._note_copies(fork, state, comparison)
        return _Ending(first.ending.exit, State(state.contents, self.heap))

    def _live_states(self, fork: _Fork, first: _Ending, second: _Ending) -> list[State]:
        """The two states, without what no later code reads."""
        if first.exit is not second.exit:
            raise Unmergeable("only one side leaves the function or the loop")
        if fork.where in self.explorer.kept_apart and not self.piece.is_last_resort:
            raise Unmergeable("a later write has another effect on each side")
        states = [first.state, second.state]
        if self.piece.live is None:
            self.heap.restore()
            return [self.heap.state(state.value) for state in states]
        dead = states[0].names_unlike(states[1]).difference(self.piece.live(first.exit))
        return [state.without(dead) for state in states]

    def _general_side(self, fork: _Fork, first: _Side, second: _Side, found: list[Difference]) -> _Side | None:
        """A side that provably gives the other side's results too, where a size or a whole number chooses."""
        has_effects = any(region.saved for region in fork.regions)
        has_checks = bool(first.place.checks or second.place.checks)
        is_about_integers = all(symbol.is_integer for symbol in expression_of(fork.question).free_symbols)
        if (
            has_effects
            or has_checks
            or not is_about_integers
            or any(isinstance(one, TensorList) for _, one, _ in found)
        ):
            return None

        def prove() -> int | None:
            opening = node_of(fork.marks[0])
            inner = set(itertools.takewhile(lambda node: node is not opening, reversed(traced_graph().nodes)))
            pairs = [(one, other) for _, one, other in found]
            for index, special in enumerate((second, first)):
                proof = Equivalence(inner, functools.partial(self.judge.simplified, facts=special.place.facts))
                ordered = [(pair[index], pair[1 - index]) for pair in pairs]
                if all(self._may_replace(fork, *pair) and proof.holds(*pair) for pair in ordered):
                    return index
            return None

        index = self.journal.once(prove)
        return None if index is None else (first, second)[index]

    def _may_replace(self, fork: _Fork, general: object, special: object) -> bool:
        """A view of an older tensor cannot stand for a copy of it, since a later write would reach that tensor."""
        if not isinstance(general, Tensor):
            return True
        memory = memory_of(general)
        return memory == memory_of(special) or not self.journal.is_older(memory, fork.regions[0].start)

    def _keep_only(self, fork: _Fork, general: _Side, found: list[Difference]) -> None:
        pairs = [(one, other) for _, one, other in found if isinstance(one, Tensor)]
        sides = [[pair[side] for pair in pairs] for side in (0, 1)]
        kept, dropped = sides if general is fork.first else sides[::-1]
        self.journal.note_merged(kept, [dropped], fork.regions[0].start, fork.where)
        OPERATORS.mark(fork.condition, self.explorer.marker())

    def _without_tensors(self, fork: _Fork, state: State, found: list[Difference]) -> tuple[State, list[Difference]]:
        """The first state, with all that needs no tensor merged into it, and the differences that are left."""
        differences = []
        for difference in found:
            path, one, other = difference
            if isinstance(one, TensorList):
                state = state.with_items(path, [one])
            elif (truth := self._combined_truth(fork, one, other)) is not None:
                state = state.put(path, truth)
            elif not isinstance(one, Tensor) and not self.piece.is_last_resort and not _fits_a_tensor(one, other):
                raise Unmergeable("float32 would round a number")
            else:
                differences.append(difference)
        return state, differences

    def _with_merged(
        self, fork: _Fork, first: _Side, second: _Side, state: State, differences: list[Difference]
    ) -> State:
        """Emits the merge, and puts its results in the places of the differences."""
        # Two variables that hold the same tensor on both sides also hold the same one afterwards.
        distinct = {(id(one), id(other)): (one, other) for _, one, other in differences if isinstance(one, Tensor)}
        numbers = [difference for difference in differences if not isinstance(difference.one, Tensor)]
        pairs = [(first.frozen.get(id(a), a), second.frozen.get(id(b), b)) for a, b in distinct.values()]
        pairs += [(one, other) for _, one, other in numbers]
        saved = fork.regions[0].saved | fork.regions[1].saved
        pairs += [(first.written.get(memory, old), second.written.get(memory, old)) for memory, old in saved.items()]
        if has_checks := bool(first.place.checks or second.place.checks):
            pairs.append((checked(as_tensor(True), first.place.checks), checked(as_tensor(True), second.place.checks)))
        results = iter(self._chosen(fork, pairs, first.place.facts, second.place.facts))
        tensors = dict(zip(distinct, results, strict=False))
        sides = [[pair[side] for pair in distinct.values()] for side in (0, 1)]
        self.journal.note_merged(list(tensors.values()), sides, fork.regions[0].start, fork.where)
        for path, one, other in differences:
            if isinstance(one, Tensor):
                state = state.put(path, tensors[id(one), id(other)])
            else:
                number = self._number(next(results), (one, first.place.facts), (other, second.place.facts))
                state = state.put(path, number)
        self.explorer.write(dict(zip(saved, results, strict=False)))
        if has_checks:
            self.explorer.require(next(results), "A check inside a branch has failed.")
        return state

    def _note_copies(self, fork: _Fork, state: State, comparison: Comparison) -> None:
        """One list, dict or object now stands for two. That matters where the model can reach one in another way."""
        counts = Counter(id(thing) for _, *pair in comparison.mutable for thing in pair)
        for path, *pair in comparison.mutable:
            shared = [thing for thing in pair if self.heap.holds(thing) or counts[id(thing)] > 1]
            if shared and not any(has_run(thing) for thing in pair) and self.piece.live is not None:
                self.journal.aliases.note_copy([state.get(path), *shared], fork.where, self.journal.cursor)

    def _combined_truth(self, fork: _Fork, one: Any, other: Any) -> object:
        """As an expression, so that `a and b` later still tells that both hold. A float may be NaN, and defy that."""
        if isinstance(one, Tensor) or dtype_of(one) != torch.bool:
            return None
        parts = [expression_of(truth) for truth in (fork.question, one, other)]
        symbols = sympy.Tuple(*parts)
        if not self.journal.once(lambda: fork.is_older(symbols) and all(s.is_integer for s in symbols.free_symbols)):
            return None
        yes, no = fork.question, torch.sym_not(fork.question)
        if isinstance(other, bool):
            return (no if other else yes) if isinstance(one, bool) else (no | one if other else yes & one)
        return (yes | other if one else no & other) if isinstance(one, bool) else (yes & one) | (no & other)

    def _chosen(self, fork: _Fork, pairs: list[tuple[Any, Any]], *facts: Facts) -> list[Tensor]:
        def length(*lengths: Any) -> Any:
            both = list(map(expression_of, lengths))
            for own, expression in zip(lengths, both, strict=True):
                fits = (self.judge.truth(sympy.Eq(expression, x), known) for x, known in zip(both, facts, strict=True))
                if fork.is_older(expression) and all(fits):
                    return own
            return FREE

        if not pairs:
            OPERATORS.mark(fork.condition, self.explorer.marker())
            return []
        sizes = self.journal.once(
            lambda: [length(*both) for pair in pairs for both in zip(*map(shape_of, pair), strict=True)]
        )
        then, other = (
            [as_tensor(pair[side], self.explorer.floats.dtype_for(*pair)) for pair in pairs] for side in (0, 1)
        )
        self.explorer.on_control()
        markers = [*fork.markers, self.explorer.marker()]
        return list(OPERATORS.merge(fork.condition, fork.marks, then, other, sizes, markers))

    def _number(self, merged: Tensor, *sides: tuple[Any, Facts]) -> object:
        number = self.journal.natively(Tensor.item)(merged)
        if isinstance(number, torch.SymFloat):
            self.explorer.floats.note_carried(number, *(own for own, _ in sides))
        if isinstance(number, torch.SymInt):
            symbol, choices = number.node.expr, self.explorer.choices
            parts = [(expression_of(own), facts) for own, facts in sides]
            lows, highs = zip(*(self.judge.reasoning(own, facts).span(own) for own, facts in parts), strict=True)
            self.judge.spans[symbol] = min(lows), max(highs)
            if all(own.is_number or own in choices for own, _ in parts):
                values = {value for own, _ in parts for value in ([int(own)] if own.is_number else choices[own][1])}
                choices[symbol] = number, sorted(values)
                self.judge.chosen.add(symbol)
        return number


def _fits_a_tensor(*numbers: object) -> bool:
    """A float that scales a size needs all its bits. One that comes from a tensor has no more than float32's."""
    if dtype_of(*numbers) != torch.float32:
        return True
    parts = list(map(expression_of, numbers))
    return any(map(is_from_values, parts)) or all(part.is_number and float(part * 1024) % 1 == 0 for part in parts)


def _is_the_models(problem: Exception) -> bool:
    """Whether PyTorch would raise it too: the model raises it itself, or takes a plain number for a tensor."""
    if isinstance(problem, AttributeError) and problem.name and type(problem.obj) in (int, float, type(None)):
        return True
    code = locations.raising_code(problem)
    return code is not None and locations.is_users(code.co_filename)


def _message(problem: Exception, fork: _Fork) -> str:
    where = locations.without_folder(fork.where)
    reason = text.readable(first_line(problem))[:200]
    told = "" if reason == type(problem).__name__ else f": {reason}"
    return f"PyTorch raises {type(problem).__name__} for these inputs{where and f', at {where}'}{told}"

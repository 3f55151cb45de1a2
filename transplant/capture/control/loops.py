"""Traces a loop's body once, for all iterations. Each try shows more of what changes from one to the next."""

import itertools
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any

import sympy
import torch
from torch import Tensor

from transplant._support.torch_private import memory_of, module_calls, pytree
from transplant._support.trees import leaves
from transplant.capture import locations
from transplant.capture.control.aliases import AliasedWrite
from transplant.capture.control.fork_merge import Exit, ForkMerge, Piece, checked
from transplant.capture.control.markers import FREE, OPERATORS
from transplant.capture.control.path_explorer import PathExplorer
from transplant.capture.control.python.tensor_lists import TensorList
from transplant.capture.control.replay import Region
from transplant.capture.control.side_effects import Comparison, Heap, Path, State, key_of
from transplant.capture.control.signals import Refusal, Unmergeable, escape_if_ours
from transplant.capture.control.symbolic.guards import expression_of
from transplant.capture.control.symbolic.numbers import NUMBERS, as_tensor, dtype_of, shape_of

_MAX_TRIES = 12
_ZEROS = {torch.bool: False, torch.int64: 0, torch.float32: 0.0}


@dataclass
class _Carried:
    dtype: torch.dtype
    free_axes: set[int] = field(default_factory=set)
    least: int | None = None  # of a whole number that has never been seen to fall
    is_measured: bool = field(default=False, repr=False)  # of a float that a tensor's values reach


class _Learned(BaseException):
    """The body was traced under assumptions that it does not keep."""


class Loop:
    """`body` gives whether to go on. `assume` is called at its start, and `read_first` are the variables it needs."""

    def __init__(
        self,
        explorer: PathExplorer,
        body: Piece,
        counter: dict[str, Any],
        assume: Callable[[], None],
        read_first: Collection[str],
    ) -> None:
        self.explorer, self.journal, self.assume, self.read_first = explorer, explorer.journal, assume, read_first
        self.body = replace(body, is_last_resort=True)
        self.heap, self.is_older = Heap(body.names, explorer.model, *body.roots), explorer.symbols()
        self.carried = {(key_of(counter), name): self._carried(number) for name, number in counter.items()}
        self.growing: dict[Path, TensorList] = {}
        self.seeds: dict[Path, object] = {}  # for variables that the first iteration binds before anything reads them
        self.last: dict[Path, object] = {}  # what an iteration leaves in the carried places
        self.memory: list[int] = []  # that the body writes in place

    @locations.machinery
    def run(self, goes_on: object) -> None:
        """Where it raises, all is as it was."""
        self.explorer.on_control()
        self.origin = locations.here()
        self.surely_runs = self.explorer.known(goes_on)
        for _ in range(_MAX_TRIES):
            before, restore_calls = self.explorer.place, module_calls()
            region, stale = Region(self.journal.cursor), dict(self.journal.aliases.stale)
            try:
                return self._try(as_tensor(goes_on), region)
            except (Exception, _Learned, Unmergeable, Refusal) as problem:
                escape_if_ours(problem)
                restore_calls()
                self.heap.restore()
                self.journal.aliases.stale = stale
                self.journal.aliases.go_back(region.start)
                self.explorer.close(region, before)
                OPERATORS.mark(as_tensor(True), self.explorer.marker())
                if not isinstance(problem, _Learned) and not self._learn_from(problem):
                    raise
        raise Refusal("holds a loop whose variables do not settle on one form")

    def _learn_from(self, problem: BaseException) -> bool:
        if (
            not isinstance(problem, Unmergeable)
            or problem.sample is None
            or problem.path[0] not in self.heap.containers
        ):
            return False
        path, sample = problem.path, problem.sample
        try:
            self.heap.state().items(path)
        except KeyError:
            is_variable = path[0] == key_of(self.body.names) and len(path) == 2
            if not (is_variable and self.surely_runs) or path[1] in self.read_first or path in self.seeds:
                return False
            self.seeds[path] = sample
            return True
        if path in self.growing:
            return False
        self.growing[path] = TensorList.of(sample)  # type: ignore[arg-type]
        return True

    def _first_state(self) -> State:
        state = self.heap.state()
        for path, sample in self.seeds.items():
            state = state.put(path, pytree.tree_map_only((Tensor, *NUMBERS), self._seed, sample))
        for path, like in self.growing.items():
            state = state.with_items(path, [TensorList.of([like.emptied(self.is_older), *state.items(path)])])
        return state

    def _seed(self, like: Any) -> object:
        if not isinstance(like, Tensor):
            return _ZEROS[dtype_of(like)]
        return torch.zeros([n if self.is_older(expression_of(n)) else 0 for n in like.shape], dtype=like.dtype)

    def _try(self, condition: Tensor, region: Region) -> None:
        explorer, first = self.explorer, self._first_state()
        starts = [as_tensor(first.get(path), slot.dtype) for path, slot in self.carried.items()]
        starts += [*(self.journal.owner(memory).clone() for memory in self.memory), as_tensor(True)]
        free = [slot.free_axes for slot in self.carried.values()] + [set()] * (len(self.memory) + 1)
        sizes = [
            FREE if axis in axes else n for x, axes in zip(starts, free, strict=True) for axis, n in enumerate(x.shape)
        ]
        before, region.start = explorer.place, self.journal.cursor
        explorer.open(region)
        marker = explorer.marker()
        entered = OPERATORS.enter(starts, sizes, marker)
        own = [tensor.clone() for tensor in entered]  # The body may write to these, but not to the loop's inputs.
        entry = self._filled(first, own)
        self._note_aliases(own, [{path: first.get(path) for path in self.carried}], region.start)
        body_start = self.journal.cursor
        self.assume()
        exit, goes_on = ForkMerge(explorer, self.body).run()
        if exit is not Exit.NEXT:
            raise Refusal("returns from inside a `with` or `try`, in a loop of dynamic length")
        changed = self._ends(entry, region)
        self._check_writes(own, region, body_start)
        has_checks, passed = bool(explorer.checks), checked(entered[-1], explorer.checks)
        ends = [
            as_tensor(goes_on),
            *(changed.get(path, same) for path, same in zip(self.carried, own, strict=False)),
        ]
        explorer.judge.stretches[marker].facts = explorer.judge.facts
        is_filled = [[explorer.known(length >= 1) for length in end.shape] for end in ends[1:]]
        written = explorer.close(region, before)
        ends += [*(written[memory] for memory in self.memory), passed]
        results = OPERATORS.leave(condition, starts, entered, ends, sizes, [marker, explorer.marker()])
        for result, filled in zip(results, is_filled if self.surely_runs else [], strict=False):
            for length in itertools.compress(result.shape, filled):
                explorer.assume(length >= 1)
        final, starting = self._filled(first, results), {path: first.get(path) for path in self.carried}
        self._note_aliases(results, [self.last] if self.surely_runs else [starting, self.last], region.start)
        for path, end in self.last.items():
            if isinstance(number := final.get(path), torch.SymFloat):
                explorer.floats.note_carried(number, starting[path], end)
        if has_checks:
            explorer.require(results[-1], "A check inside a loop has failed.")

    def _note_aliases(self, tensors: list[Tensor], sides: list[dict[Path, Any]], start: int) -> None:
        """The loop's `tensors` are new, where in PyTorch each is the very tensor of one of the `sides`."""
        by_path = dict(zip(self.carried, tensors, strict=False))
        for side in sides:
            own = {path: thing for path, thing in side.items() if isinstance(thing, Tensor)}
            self.journal.note_merged([by_path[path] for path in own], [list(own.values())], start, self.origin)

    def _check_writes(self, entered: list[Tensor], region: Region, body_start: int) -> None:
        """Refuses a write in place that would also reach a tensor that an earlier iteration has left elsewhere."""
        journal, aliases = self.journal, self.journal.aliases
        ends = {path: memory_of(end) for path, end in self.last.items() if isinstance(end, Tensor)}
        state = self.heap.state()
        appended = [memory_of(x) for path in self.growing for x in leaves(state.items(path), Tensor)]

        def reaches_others() -> bool:
            aliases.check_next_iteration(
                body_start, [old for old in aliases.stale if journal.is_older(old, region.start)]
            )
            for path, tensor in zip(self.carried, entered, strict=False):
                if path in ends and aliases.last_written.get(memory_of(tensor), -1) >= body_start:
                    same = [ends[path], *aliases.partners(ends[path])]
                    is_shared = list(ends.values()).count(ends[path]) > 1 or not set(same).isdisjoint(appended)
                    if is_shared or journal.is_older(ends[path], region.start):
                        return True
            return any(memory in region.saved for memory in appended)

        if journal.once(reaches_others):
            raise AliasedWrite(self.origin)

    def _filled(self, first: State, tensors: list[Tensor]) -> State:
        """Puts these in the places of the carried things."""
        state = first
        for (path, slot), tensor in zip(self.carried.items(), tensors, strict=False):
            thing = tensor if isinstance(first.get(path), Tensor) else self.journal.natively(Tensor.item)(tensor)
            if isinstance(thing, torch.SymFloat) and not slot.is_measured:
                self.explorer.floats.unmeasured.add(thing.node.expr)
            if slot.least is not None:
                self.explorer.judge.spans[thing.node.expr] = slot.least, sympy.oo
            state = state.put(path, thing)
        self.heap.write(state)
        self.explorer.write(dict(zip(self.memory, tensors[len(self.carried) :], strict=False)))
        return state.with_copies_read()

    def _carried(self, start: Any) -> _Carried:
        floats = self.explorer.floats
        if isinstance(start, Tensor):
            return _Carried(start.dtype)
        if dtype_of(start) != torch.int64:
            return _Carried(floats.dtype_for(start), is_measured=not floats.are_unmeasured(start))
        expression = expression_of(start)
        least = self.journal.once(lambda: self.explorer.judge.reasoning(expression).span(expression)[0])
        return _Carried(torch.int64, least=min(int(least), 1) if least >= 0 else None)

    def _ends(self, entry: State, region: Region) -> dict[Path, Tensor]:
        """The next value of each carried thing that has changed. Raises `_Learned` if more must be carried."""
        assert self.body.live
        last, known = self.heap.state(), repr((self.carried, self.memory))
        dead = entry.names_unlike(last).difference(self.body.live(Exit.NEXT))
        self.memory += [memory for memory in region.saved if memory not in self.memory]
        carried_before = set(self.carried)
        ends, self.last = {}, {}
        for path, start, end in Comparison(entry.without(dead), last.without(dead), self.journal.once):
            if isinstance(start, TensorList):
                if start is not entry.items(path)[0] or len(entry.items(path)) > 1:
                    self.growing[path] = end
                    self.carried = {key: slot for key, slot in self.carried.items() if key[: len(path)] != path}
                    raise _Learned
                continue
            slot = self.carried[path] = self.carried.get(path) or self._carried(start)
            pairs = [tuple(map(expression_of, both)) for both in zip(shape_of(start), shape_of(end), strict=True)]
            slot.free_axes |= self.journal.once(lambda pairs=pairs: self._unequal(pairs))  # type: ignore[misc]
            slot.dtype, self.last[path] = self.explorer.floats.dtype_for(start, end), end
            slot.is_measured = not isinstance(end, Tensor) and not self.explorer.floats.are_unmeasured(start, end)
            while slot.least is not None and (slot.dtype != torch.int64 or not self.explorer.known(end >= slot.least)):
                slot.least = 0 if slot.least else None
            ends[path] = as_tensor(end, slot.dtype)
        if self.carried.keys() - carried_before:  # A write may have gone to a variable that is carried from now on.
            self.memory.clear()
        if repr((self.carried, self.memory)) != known:
            raise _Learned
        return ends

    def _unequal(self, lengths: list[tuple[Any, ...]]) -> set[int]:
        judge = self.explorer.judge
        return {
            axis for axis, (one, other) in enumerate(lengths) if one != other and not judge.truth(sympy.Eq(one, other))
        }

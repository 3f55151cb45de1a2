"""Records every call into PyTorch, so that the model's Python code can be run again without tracing anything twice."""

import copy
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import sympy
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from transplant._support.torch_private import memory_of, set_grad_enabled
from transplant._support.trees import leaves
from transplant.capture.control.aliases import Aliases
from transplant.capture.control.markers import OPERATORS
from transplant.capture.control.signals import Pinned, Refusal
from transplant.capture.control.symbolic.guards import GuardEvaluator
from transplant.capture.control.symbolic.path_conditions import Facts
from transplant.capture.state.writes import written_by_call
from transplant.registry.values import Arguments

Result = TypeVar("Result")


@dataclass
class _Entry:
    kind: object
    result: Any = None
    error: BaseException | None = None
    facts: Facts = ()
    saved: dict[int, Tensor] = field(default_factory=dict)


@dataclass(eq=False)
class Region:
    """One side of a branch, or a loop's body. `saved` is what older memory held before it was written in here."""

    start: int
    saved: dict[int, Tensor] = field(default_factory=dict)


class ReplayLog(TorchFunctionMode):
    """While `cursor` lies inside the entries, calls are answered from them."""

    def __init__(self, judge: GuardEvaluator) -> None:
        super().__init__()
        self.judge, self.cursor = judge, 0
        self.entries: list[_Entry] = []
        self.regions: tuple[Region, ...] = ()
        self.stand_ins: dict[object, Callable[..., object]] = {}
        self.settle: Callable[[Pinned], None] = lambda pinned: None
        self.is_busy = False  # inside a call, or on the way back to a snapshot
        self._owners: dict[int, tuple[Tensor, int]] = {}  # of each memory: the first tensor, and its entry
        self.aliases = Aliases()
        self.numbers: dict[sympy.Symbol, object] = {}  # the traced number that each symbol stands for
        self.before_call: Callable[[Callable[..., object], Sequence[object], Arguments], None] = lambda *call: None

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Sequence[object] = (), kwargs: Arguments | None = None
    ) -> object:
        if func is set_grad_enabled or self.is_busy:
            return func(*args, **kwargs or {})
        with self:
            self.before_call(func, args, kwargs or {})
            return self.stand_ins.get(func, self.natively(func))(*args, **kwargs or {})

    def natively(self, func: Callable[..., Result]) -> Callable[..., Result]:
        def call(*args: object, **kwargs: object) -> Result:
            while True:
                try:
                    result = self._entry(func, lambda entry: self._traced(entry, func, args, kwargs))
                    return cast(Result, copy.copy(result) if type(result) is list else result)
                except Pinned as pinned:
                    self.settle(pinned)

        return call

    def once(self, compute: Callable[[], Result]) -> Result:
        """For what a later run must find the same."""
        return cast(Result, self._entry(None, lambda entry: compute()))

    def _entry(self, kind: object, run: Callable[[_Entry], object]) -> Any:
        if self.cursor == len(self.entries):
            entry, self.is_busy = _Entry(kind), True
            try:
                entry.result = run(entry)
            except (Exception, Pinned, Refusal) as problem:
                entry.error = problem
            self.is_busy, entry.facts = False, self.judge.facts
            self.judge.see_new_symbols()
            self.entries.append(entry)
        entry = self.entries[self.cursor]
        if entry.kind != kind:
            raise Refusal("takes another path each time it runs, as an iterator or a random choice makes it do")
        self.cursor += 1
        self.judge.facts = entry.facts
        for memory, before in entry.saved.items():
            for region in self._younger_than(memory):
                region.saved.setdefault(memory, before)
        if entry.error:
            raise entry.error
        return entry.result

    def _traced(self, entry: _Entry, func: Callable[..., object], args: Sequence[object], kwargs: Arguments) -> object:
        name = getattr(func, "__name__", "").partition(".")[0]
        if name == "__get__":
            return func(*args, **kwargs)
        read = self._note([args, kwargs], -1)
        if name not in ("size", "dim", "numel", "leave"):
            self.aliases.note_reads(read, self.cursor)
        for memory in map(memory_of, written_by_call(func, args, kwargs)):
            self.aliases.note_write(memory, self.cursor)
            if any(memory not in region.saved for region in self._younger_than(memory)):
                entry.saved[memory] = self.owner(memory).clone()
        if func is not torch.scalar_tensor:
            args, kwargs = _with_sizes(self.judge.shortened, (args, kwargs))
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and "conv" in name:  # each one wraps the expressions of the one before
            sizes = _with_sizes(self.judge.shortened, list(shape := result.shape))
            result = result if all(map(operator.is_, sizes, shape)) else OPERATORS.renamed(result, sizes)
        self._note(result, self.cursor)
        return result

    def _note(self, things: object, place: int) -> list[int]:
        found = {memory_of(tensor): tensor for tensor in reversed(list(leaves(things, Tensor)))}
        for memory, tensor in found.items():
            self._owners.setdefault(memory, (tensor, place))
        for number in leaves([things, [list(tensor.shape) for tensor in found.values()]], torch.SymInt):
            if number.node.expr.is_Symbol:
                self.numbers.setdefault(number.node.expr, number)
        return list(found)

    def _younger_than(self, memory: int) -> Iterator[Region]:
        return (region for region in self.regions if region.start > self._owners[memory][1])

    def owner(self, memory: int) -> Tensor:
        return self._owners[memory][0]

    def is_older(self, memory: int, time: int) -> bool:
        """Whether the memory was there before this position in the journal."""
        return memory not in self._owners or self._owners[memory][1] < time

    def note_merged(
        self, results: Sequence[Tensor], sides: Sequence[Sequence[Tensor]], start: int, origin: str
    ) -> None:
        """Each result stands for one tensor of each side, which may share memory with an older one or with another."""
        for side in sides:
            first_with: dict[int, int] = {}
            for merged, original in zip(map(memory_of, results), map(memory_of, side), strict=True):
                if self.is_older(original, start) or self.aliases.partners(original):
                    self.aliases.note_pair(merged, original, origin)
                if first_with.setdefault(original, merged) != merged:
                    self.aliases.note_pair(merged, first_with[original], origin)


def _with_sizes(change: Callable[[torch.SymInt], object], tree: Any) -> Any:
    if isinstance(tree, slice):
        return slice(*_with_sizes(change, (tree.start, tree.stop, tree.step)))
    if type(tree) in (list, tuple, torch.Size):
        return type(tree)([_with_sizes(change, part) for part in tree])
    if type(tree) is dict:
        return {key: _with_sizes(change, part) for key, part in tree.items()}
    return change(tree) if isinstance(tree, torch.SymInt) else tree

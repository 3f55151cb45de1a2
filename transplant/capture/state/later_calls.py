"""Decides which of the places that a call writes are state, by tracing the next call too.

Each written place gets a marked value of the kind that was written, and the model is traced again. A place is state if
that second call computes its outputs from the marked value, or computes them in another way than the first call does.

A *cache* is the exception: what it holds depends only on sizes and weights, and it only replaces a tensor that the
first call has computed from those.
"""

import collections
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from transplant._support.torch_private import pytree
from transplant.capture.attempt import NeedsInterpreter, NeedsSeparatePaths, Outputs, Tracer
from transplant.capture.control.signals import escape_if_ours
from transplant.capture.control.symbolic.numbers import NUMBERS, as_tensor
from transplant.capture.module.flatten import FlatModule
from transplant.capture.module.reachability import ArrayContainer, SequenceContainer
from transplant.capture.state.dataflow import INPUT, LEFT_BY_AN_EARLIER_CALL, SIZE, Dataflow, Provenance, Role, Taint
from transplant.capture.state.lifted import cannot_lift_state
from transplant.capture.state.sentinels import GrowingContainer, SentinelRead
from transplant.capture.state.writes import Write, WriteLog
from transplant.errors import UnsupportedError

Call = Callable[[Sequence[Tensor]], Outputs]
_MAX_LATER_CALLS = 6  # Each may reach a write that only the one before has made possible.


@dataclass
class _Place:
    """All that the traced calls write to one place."""

    writes: list[Write] = field(default_factory=list)
    taints: set[Taint] = field(default_factory=set)

    @property
    def sample(self) -> Write:
        """The write that holds most, since a call can read more from that one."""
        return max(self.writes, key=lambda write: len(_values_in(write.after)))

    @property
    def is_a_container(self) -> bool:
        return self.sample.key is None

    @property
    def is_keyed_by_a_size(self) -> bool:
        return any(isinstance(part, torch.SymInt) for part in pytree.tree_leaves(self.sample.key))

    @property
    def samples(self) -> list[Write]:
        """One write of each kind, beginning with `sample`."""
        writes = [self.sample, *self.writes]
        kinds = [_kind(write.after) for write in writes]
        return [write for index, write in enumerate(writes) if kinds[index] not in kinds[:index]]

    @property
    def changes_its_kind(self) -> bool:
        kinds = [_kind(thing) for write in self.writes for thing in (write.before, write.after)]
        return any(kind != kinds[0] for kind in kinds)


class LaterCalls:
    """Runs inside torch.export. `call` traces one call of the model, which notes its writes in the log."""

    def __init__(self, flat: FlatModule, tracer: Tracer, log: WriteLog, inputs: Sequence[Tensor]) -> None:
        self.flat, self.tracer, self.log, self.inputs = flat, tracer, log, inputs
        self.dataflow = Dataflow(inputs)
        self.places: dict[str, _Place] = collections.defaultdict(_Place)
        self.growing: set[str] = set()  # the containers that every call makes longer

    def state(self, call: Call) -> set[str]:
        """The paths of the places that are state."""
        first = self._traced(call)
        for count in range(_MAX_LATER_CALLS):
            known = len(self.places), len(self.growing)
            try:
                with self.flat.prepared.rolled_back():
                    self._leave_marked_values(count)
                    later = self._traced(call, is_later=True)
            except SentinelRead as read:
                return set(read.args)
            except (NeedsInterpreter, NeedsSeparatePaths):
                raise
            except (UnsupportedError, RuntimeError, TypeError, ValueError, LookupError, AttributeError) as problem:
                escape_if_ours(problem)
                # Nothing shows that a later call leaves these unread.
                return self._all_but_plain_caches()
            if found := self._read_by(first, later):
                return found
            has_seen_all = all(
                len(place.samples) <= count + 1 or place.is_a_container for place in self.places.values()
            )
            if has_seen_all and known == (len(self.places), len(self.growing)):
                return set()
        return self._all_but_plain_caches()

    def _traced(self, call: Call, is_later: bool = False) -> Provenance:
        self.log.writes.clear()
        self.log.watch.memories.clear()
        outputs = self.dataflow.of(list(self.tracer.run(lambda: call(_copies(self.inputs))).values()))
        seen = set(self.places)
        for write in self.log.writes:
            place = self.places[write.path]
            place.writes.append(write)
            place.taints |= self.dataflow.of(_values_in(write.after)).taints
            place.taints |= self.dataflow.of(write.conditions).taints_as(Role.CONTROL)
            if is_later and write.path in seen and isinstance(write.holder, SequenceContainer) and write.key is None:
                self.growing.add(write.path)
        return outputs

    def _leave_marked_values(self, count: int) -> None:
        """Each later call finds another of the kinds of value that a place can hold."""
        marked: dict[int, object] = {}  # A tensor may be held in several places.
        for path, place in self.places.items():

            def mark(thing: object, path: str = path) -> object:
                if isinstance(thing, Tensor):
                    return marked.setdefault(id(thing), LEFT_BY_AN_EARLIER_CALL(thing, path))
                return LEFT_BY_AN_EARLIER_CALL(as_tensor(thing), path).item()

            write = place.sample if place.is_a_container else place.samples[count % len(place.samples)]
            if isinstance(write.holder, ArrayContainer):
                contents: Any = write.after
            elif write.key is None:
                contents = _map_values(mark, write.after)
            else:
                contents = write.holder.read() | {write.key: _map_values(mark, write.after)}
            write.holder.write(contents)
        for path in self.growing:
            container = self.places[path].sample.holder.owner
            for holder in self.flat.prepared.containers:
                held = holder.read()
                if keys := [key for key, thing in held.items() if thing is container]:
                    holder.write(held | dict.fromkeys(keys, GrowingContainer(path, container)))

    def _not_caches(self) -> set[str]:
        """The places that the inputs' values reach, or that accumulate from call to call."""
        found = {path for path, place in self.places.items() if self._accumulates(path, place)}
        while True:
            sources = {INPUT, *found}
            reached = {path for path, place in self.places.items() if any(t.source in sources for t in place.taints)}
            if reached <= found:
                return found
            found |= reached

    def _accumulates(self, path: str, place: _Place) -> bool:
        """`weight *= mask` does not: every call does the same, and the second real call has changed nothing."""
        if path in self.flat.drifting:
            return True
        is_conditional = any(taint.role is Role.CONTROL or taint.source == SIZE for taint in place.taints)
        may_read_itself = Taint(path, Role.DATA) in place.taints or isinstance(place.sample.holder, ArrayContainer)
        return is_conditional and may_read_itself

    def _read_by(self, first: Provenance, later: Provenance) -> set[str]:
        read = {path for path in self.places if path in later.sources}
        if state := read & self._not_caches():
            if keyed := [path for path in state if self.places[path].is_keyed_by_a_size]:
                raise cannot_lift_state(self.places[keyed[0]].sample.holder.path, "it gains an entry for each size")
            return state
        if read and all(self.places[path].is_keyed_by_a_size for path in read) and not self._without_tensors(read):
            return set()  # Only a call of the same size finds the entry, and that call would compute the same table.
        reads_a_cache = bool(read - self._without_tensors(read))
        if first.fingerprint == later.fingerprint or (reads_a_cache and first.outline == later.outline):
            return set()
        # The later call takes other steps. A flag or a test such as `is None` has chosen them.
        changing = {path for path, place in self.places.items() if place.changes_its_kind}
        return read if self._without_tensors(read) else changing or set(self.places)

    def _all_but_plain_caches(self) -> set[str]:
        """For a later call that cannot be traced. A flag can be part of a cache only together with a tensor."""
        has_only_flags = self._without_tensors(self.places) == self.places.keys()
        return set(self.places) if has_only_flags or self._not_caches() else set()

    def _without_tensors(self, paths: Iterable[str]) -> set[str]:
        return {path for path in paths if not any(map(torch.is_tensor, _values_in(self.places[path].sample.after)))}


def starts_like_zeros(flat: FlatModule, tracer: Tracer, inputs: Sequence[Tensor], call: Call) -> bool:
    """Whether the first call computes the same from the carrier's zeros as from what the module really starts with."""
    assert flat.lifted_state and flat.lifted_state.zero_start
    own = list(inputs[: len(inputs) - len(flat.lifted_state.state)])
    zeros = [
        torch.zeros(
            [length if size else 0 for length, size in zip(like.shape, start.shape, strict=True)], dtype=like.dtype
        )
        for like, start in zip(inputs[len(own) :], flat.lifted_state.zero_start, strict=True)
    ]
    dataflow = Dataflow(own)
    carried = dataflow.of(list(tracer.run(lambda: call(_copies([*own, *zeros]))).values()))
    with flat.lifted_state.left_alone():
        real = dataflow.of(list(tracer.run(lambda: call(_copies([*own, *zeros]))).values()))
    return carried.fingerprint == real.fingerprint


def _copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    """A call may write to its inputs, and the next call must get the same ones."""
    return [tensor.clone() for tensor in tensors]


def _values_in(thing: object) -> list[object]:
    return [leaf for leaf in pytree.tree_leaves(thing) if isinstance(leaf, (Tensor, *NUMBERS))]


def _map_values(change: Callable[[object], object], thing: object) -> object:
    return pytree.tree_map_only((Tensor, *NUMBERS), change, thing)


def _kind(thing: object) -> object:
    """What Python can tell about a value without reading a tensor or a number."""

    def kind_of_leaf(leaf: object) -> object:
        if isinstance(leaf, (Tensor, *NUMBERS)):
            return isinstance(leaf, Tensor)
        return leaf if isinstance(leaf, str) else type(leaf)

    things, structure = pytree.tree_flatten(thing)
    return structure, list(map(kind_of_leaf, things))

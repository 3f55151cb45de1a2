"""Runs the model for real, and finds its state: what `forward` writes, and a later call reads.

What depends only on sizes is a cache. What is read only by the call that wrote it, or never, is no state either.
"""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import nn

from transplant._support.patches import warnings_ignored
from transplant._support.trees import leaves
from transplant.capture import locations
from transplant.capture.module.flatten import FlatModule, ResultPath
from transplant.capture.module.prepared import ParameterGuard
from transplant.capture.module.reachability import (
    Contents,
    MutableContainer,
    Reachable,
    SequenceContainer,
    Snapshot,
    TensorOrArray,
    copy_of,
    is_plain,
    same_numbers,
)
from transplant.capture.overrides.random_numbers import seeds_noted
from transplant.capture.state.lifted import CannotLiftState, cannot_lift_state
from transplant.capture.state.sentinels import GrowingContainer, Sentinel, SentinelRead
from transplant.capture.state.taint import Flow
from transplant.errors import TransplantError, UnsupportedError, first_line
from transplant.reference.draws import FedDraws
from transplant.reference.torch_forms import Preconditions

Results = list[tuple[ResultPath, Any]]
Tensors = Sequence[torch.Tensor]
_INPUT, _UNNAMED = "<the inputs>", "a place outside the module"
_VALUES = (bool, int, float, complex, str, np.generic)


@torch.no_grad()
def run_watched(flat: FlatModule, example: Tensors, alike: Tensors, resized: Tensors | None) -> Results:
    """The results for the example. `alike` are other inputs of its size, and `resized` some of another."""
    with warnings_ignored(), torch.random.fork_rng([]), Preconditions(), FedDraws() as draws:
        flat.draws, seeds = True, list[str]()
        with flat.prepared.rolled_back(), ParameterGuard(flat.model) as guard, seeds_noted(seeds):
            calls = _Calls(flat)
            try:
                first = calls.run_first(example)
                if written := list(calls.written):
                    try:
                        calls.run(alike)
                    except Exception:  # the model may reject inputs that we drew
                        calls.run_again(example)
                    calls.lay_tripwires()
                again = calls.run_again(example)
            except SentinelRead as read:
                raise HasState(read.args) from read
        if flat.prepared.note_rewritten(guard.written):  # so their numbers must be compared too
            return cast(Results, run_watched(flat, example, alike, resized))
        _compare(first, again, calls.written)
        if seeds and draws.count:
            raise UnsupportedError(
                f"The model sets a seed at {seeds[0]}, and draws from it. Draw those numbers once, into a buffer."
            )
        flat.draws, flat.has_caches = bool(draws.count), bool(written)
        flat.drifting = set(calls.censuses[2].unlike(calls.censuses[1]))
        if written and resized:  # a cache may keep what it made for the first size
            with (
                flat.prepared.rolled_back(),
                contextlib.suppress(RuntimeError, ValueError, AssertionError, LookupError),
            ):
                flat.results([x.clone() for x in resized])
                _compare(first, flat.results([x.clone() for x in example]), written)
    return first


def _compare(first: Results, later: Results, written: list[str]) -> None:
    one, other = (list(leaves(results, torch.Tensor)) for results in (first, later))
    if len(one) == len(other) and all(map(same_numbers, one, other)):
        return
    if written and len(one) == len(other) and all(map(_are_close, one, other)):
        return
    if written:
        raise HasState(written)
    raise UnsupportedError(
        "In eval mode the model gives other results on a second call with the same inputs: it keeps state outside "
        "the module, or draws random numbers in a way that is not reproduced (docs/real-code.md). Make the noise or "
        "the state an input of the model."
    )


def _are_close(one: torch.Tensor, other: torch.Tensor) -> bool:
    """A cached table may be computed by other steps than the first."""
    return same_numbers(one, other) or (
        one.shape == other.shape
        and one.is_floating_point()
        and bool((one - other).abs().max() <= 1e-5 * one.abs().max())
    )


class HasState(CannotLiftState):
    """`paths` name what `forward` writes and a later call reads."""

    def __init__(self, paths: Iterable[str], place: str = "") -> None:
        self.paths = sorted(paths)
        names = "', '".join(list(dict.fromkeys(path.partition("[")[0] for path in self.paths))[:5])
        super().__init__(*cannot_lift_state(names, f"it is reached in another way too{place and f', at {place}'}").args)


class _Census:
    """All that the model holds between two calls, by path."""

    def __init__(self, flat: FlatModule) -> None:
        self.reach = Reachable(flat.model)
        self.snapshot = Snapshot(self.reach.containers)
        self.values: dict[str, object] = {
            holder.path_of(key): thing
            for holder, contents in self.snapshot.contents.items()
            for key, thing in contents.items()
            if isinstance(thing, _VALUES)
        }
        self.lengths = {
            holder.path: len(contents) for holder, contents in self.snapshot.contents.items() if holder.keys is None
        }
        self.memory = {path: memory for path, memory in self.reach.memory.items() if is_plain(memory)}
        self.numbers = {
            path: memory.data
            if isinstance(memory, nn.Parameter) and path not in flat.prepared.rewritten
            else copy_of(memory)
            for path, memory in self.memory.items()
        }

    def unlike(self, earlier: "_Census") -> list[str]:
        """The values, tensors and arrays that are new or have changed."""
        values = [path for path, value in self.values.items() if repr(earlier.values.get(path)) != repr(value)]
        return values + [path for path, now in self.numbers.items() if not _is_same(earlier.numbers.get(path), now)]


def _is_same(then: TensorOrArray | None, now: TensorOrArray) -> bool:
    if isinstance(now, torch.Tensor) and isinstance(then, torch.Tensor) and now.is_set_to(then):
        return True
    return type(then) is type(now) and same_numbers(then, now)


class _Calls:
    """Calls of the model in a row. Between them, what one leaves behind is marked with its name."""

    def __init__(self, flat: FlatModule) -> None:
        self.flat, self.flow = flat, Flow()
        self.censuses = [_Census(flat)]
        self.written: list[str] = []
        self.fed_by_itself: set[str] = set()

    def run(self, inputs: Tensors) -> Results:
        given = [x.clone() for x in inputs]
        for x in given:
            self.flow.mark(x, [_INPUT])
        with self.flow:
            results = self.flat.results(given)
        if read := (self.flow.of(results) | self.flow.in_python) - {_INPUT}:
            raise SentinelRead(*read)
        results = [(path, thing.clone() if isinstance(thing, torch.Tensor) else thing) for path, thing in results]
        self._mark_what_is_left()
        return results

    def run_first(self, example: Tensors) -> Results:
        try:
            return self.run(example)
        except (TransplantError, MemoryError):
            raise
        except Exception as problem:
            place = locations.of_error(problem)
            if self.flat.lifted_state:  # The model has run on the example without it.
                why = f"the model then fails{place and f' at {place}'}: {first_line(problem).rstrip('.')}"
                raise cannot_lift_state(self.flat.lifted_state.slots[0].path, why) from problem
            raise TransplantError(
                f"The PyTorch model fails on the example inputs{place and f' at {place}'}: {first_line(problem)}"
            ) from problem

    def run_again(self, inputs: Tensors) -> Results:
        """On inputs that the model has accepted, so an error comes from what it remembers."""
        try:
            return self.run(inputs)
        except TransplantError:
            raise
        except Exception as problem:
            raise HasState(self.written or [_UNNAMED], locations.of_error(problem)) from problem

    def _mark_what_is_left(self) -> None:
        if len(self.censuses) == 3:
            return
        before, now = self.censuses[-1], _Census(self.flat)
        self.censuses.append(now)
        changed, is_first = now.unlike(before), len(self.censuses) == 2
        grown = [holder.path for holder in before.snapshot.changed() if isinstance(holder, SequenceContainer)]
        self.written += changed + grown
        kept = {path: self.flow.of(memory) for path, memory in now.memory.items() if isinstance(memory, torch.Tensor)}
        self.fed_by_itself |= {path for path, marks in kept.items() if path in marks}
        for memory, marks in list(self.flow.marks.items()):
            self.flow.marks[memory] = frozenset([_UNNAMED] if marks else [])
        for path, marks in kept.items():
            # A cache is written by the first call, and the same after the second.
            is_live = marks or (path in changed and not is_first)
            self.flow.mark(now.memory[path], [path] if is_live else [])

    def lay_tripwires(self) -> None:
        """On what is no tensor and differs from one call to the next."""
        _, first, second = self.censuses
        live = set(second.unlike(first))
        for path in live & self.fed_by_itself:  # no tripwire sees its length being read
            if second.numbers[path].shape != first.numbers[path].shape:
                raise SentinelRead(path)
        growing = {
            id(holder.owner): GrowingContainer(holder.path, holder.owner)
            for holder in second.reach.containers
            if holder.keys is None and second.lengths[holder.path] > first.lengths.get(holder.path, np.inf)
        }
        for holder, contents in second.snapshot.contents.items():
            if (wired := _wired(holder, contents, live, growing)) is not None:
                holder.write(wired)


def _wired(
    holder: MutableContainer, contents: Contents, live: set[str], growing: dict[int, GrowingContainer]
) -> Contents | None:
    wires: Contents = {key: growing[id(thing)] for key, thing in contents.items() if id(thing) in growing}
    for key, thing in contents.items():
        if isinstance(thing, (*_VALUES, np.ndarray)) and holder.path_of(key) in live:
            wires[key] = Sentinel(holder.path_of(key), thing)
    return contents | wires if wires and not isinstance(holder.owner, set) else None

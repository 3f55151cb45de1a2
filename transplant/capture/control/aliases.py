"""Watches for writes that a merge would send to the wrong object.

After `z = y if c else y.sin()`, the traced `z` is a new tensor, but in PyTorch it may be `y` itself. That is harmless
until one of them is written in place and the other is read. The model is then traced again with that branch *kept
apart*: the code after it is traced once for each side. Lists, dicts and other objects are treated likewise.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from transplant.capture.control.signals import Refusal
from transplant.capture.module.reachability import Reachable, Snapshot


class AliasedWrite(Refusal):
    """`origin` is the place of the branch or the loop."""

    def __init__(self, origin: str) -> None:
        super().__init__(
            f"writes to something that only one side of {origin} shares with another variable",
            "Clone it in that branch or loop, or do not write in place.",
        )
        self.origin = origin


class _CopiedObject(NamedTuple):
    time: int  # the position in the journal
    origin: str
    contents: Snapshot  # of the copy and of the objects that it stands for


class Aliases:
    def __init__(self) -> None:
        self._possible: dict[int, dict[int, str]] = defaultdict(dict)  # pairs of memory that may be one, and why
        self.stale: dict[int, str] = {}  # memory that has missed a write
        self._last_read: dict[int, int] = {}
        self.last_written: dict[int, int] = {}
        self._objects: list[_CopiedObject] = []

    def note_pair(self, merged: int, original: int, origin: str) -> None:
        if merged == original:
            return
        for other in [original, *self._possible[original]]:
            if other != merged:
                self._possible[merged][other] = self._possible[other][merged] = origin

    def partners(self, memory: int) -> list[int]:
        """The memory that this one may be the same as."""
        return list(self._possible.get(memory, ()))

    def note_reads(self, memories: Iterable[int], time: int) -> None:
        for memory in memories:
            if memory in self.stale:
                raise AliasedWrite(self.stale[memory])
            self._last_read[memory] = time

    def note_write(self, memory: int, time: int) -> None:
        self.last_written[memory] = time
        self.stale |= self._possible.get(memory, {})

    def check_next_iteration(self, body_start: int, older: Iterable[int]) -> None:
        """The next iteration repeats each read of the `older` memory, and does so after this iteration's writes."""
        self.note_reads([memory for memory in older if self._last_read.get(memory, -1) >= body_start], body_start)

    def note_copy(self, objects: Iterable[object], origin: str, time: int) -> None:
        """A merge has made one of these objects to stand for the others, which the model can still reach."""
        owners = {id(part) for thing in objects for part in (thing, getattr(thing, "__dict__", thing))}
        containers = [holder for holder in Reachable(*objects).containers if id(holder.owner) in owners]
        self._objects.append(_CopiedObject(time, origin, Snapshot(containers)))

    def check_copies(self) -> None:
        for copied in self._objects:
            if copied.contents.changed():
                raise AliasedWrite(copied.origin)

    def go_back(self, time: int) -> None:
        self._objects = [copied for copied in self._objects if copied.time <= time]

"""What the generator knows while it writes a program: the module's parts, and the variables at one place."""

import random
import textwrap
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import TypeVar

T = TypeVar("T")
CHANNELS = 5


class Kind(Enum):
    """The type of a variable. The value lists the names that such variables get."""

    SEQUENCE = ("h", "z", "skip", "feats")  # A tensor of (batch, time, CHANNELS).
    VECTOR = ("pooled", "summary", "acc", "v")  # A tensor of (batch, CHANNELS).
    SCALAR = ("score", "energy", "level")  # A float tensor without axes.
    INTEGER = ("n", "count", "k")  # A Python int that is not negative.
    FLOAT = ("scale", "gain", "alpha")
    FLAG = ("flag", "active", "done")


@dataclass
class Draft:
    """The parts of a program outside the body of `forward`."""

    random: random.Random
    shapes: dict[str, tuple[int | str, ...]]
    attributes: list[str] = field(default_factory=list)  # These are the statements of `__init__`.
    methods: list[str] = field(default_factory=list)
    functions: list[str] = field(default_factory=list)
    has_fixed_batch: bool = False
    names: set[str] = field(default_factory=lambda: {"x"})
    assigned: set[str] = field(default_factory=set)  # The result must depend on these variables.


@dataclass
class Scope:
    """One block of a function. Variables that a block creates are not used after it."""

    draft: Draft
    variables: dict[str, Kind]
    result: Callable[["Scope"], str]  # It writes an expression of the type that the function returns.
    parent: "Scope | None" = None
    depth: int = 0
    loops: int = 0
    in_time_loop: bool = False
    has_self: bool = True
    has_inputs: bool = True  # Only `forward` itself can name further inputs.
    counters: frozenset[str] = frozenset()  # Only their own loops may assign these variables.

    def pick(self, *options: T) -> T:
        return self.draft.random.choice(options)

    def chance(self, probability: float) -> bool:
        return self.draft.random.random() < probability

    def one_of(self, *writers: Callable[[], str]) -> str:
        """Calls only the chosen writer, because writing an expression can add attributes and inputs."""
        return self.pick(*writers)()

    def name(self, *stems: str) -> str:
        """Returns a name that the program does not use yet."""
        stem = name = self.pick(*stems)
        number = 1
        while name in self.draft.names:
            number += 1
            name = f"{stem}{number}"
        self.draft.names.add(name)
        return name

    def declare(self, kind: Kind, name: str | None = None) -> str:
        name = name or self.name(*kind.value)
        self.variables[name] = kind
        self.draft.assigned.add(name)
        return name

    def all_of(self, kind: Kind) -> list[str]:
        return [name for name, own in self.variables.items() if own is kind]

    def read(self, kind: Kind) -> str:
        return self.pick(*self.all_of(kind))

    def target(self, *kinds: Kind) -> str:
        """Picks a variable to assign."""
        name = self.pick(*(name for kind in kinds for name in self.all_of(kind) if name not in self.counters))
        self.draft.assigned.add(name)
        return name

    def attribute(self, stem: str, value: str) -> str:
        name = self.name(stem)
        self.draft.attributes.append(f"self.{name} = {value}")
        return f"self.{name}"

    def buffer(self, stem: str, value: str) -> str:
        name = self.name(stem)
        self.draft.attributes.append(f'self.register_buffer("{name}", {value})')
        return f"self.{name}"

    def input(self, name: str, *shape: int | str) -> str:
        self.draft.shapes[name] = shape
        return name

    def inner(self) -> "Scope":
        return replace(self, variables=dict(self.variables), parent=self, depth=self.depth + 1)

    def loop(self, counter: str | None = None, over_time: bool = False) -> "Scope":
        body = replace(self.inner(), loops=self.loops + 1, in_time_loop=self.in_time_loop or over_time)
        if counter:
            body.declare(Kind.INTEGER, counter)
            body.counters |= {counter}
        return body

    def resized(self, name: str) -> None:
        """Forgets the other sequences, here and in the enclosing blocks, because their length is no longer `name`'s."""
        for other in self.all_of(Kind.SEQUENCE):
            if other != name:
                del self.variables[other]
        if self.parent:
            self.parent.resized(name)


def lines(*parts: str) -> str:
    return "\n".join(part for part in parts if part)


def suite(header: str, *body: str) -> str:
    """Writes one clause of a compound statement."""
    return f"{header}:\n{textwrap.indent(lines(*body), '    ')}"

"""A captured model between the exported graph and the spec: a flat list of calls of mappings."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from transplant.nested import leaves


@dataclass(eq=False)
class Handle:
    """A tensor. Its shape holds ints, and sympy expressions for dynamic sizes."""

    shape: list[Any]
    dtype: str
    keys: tuple[str, ...] = ()  # its names in the state_dict
    is_parameter: bool = False


@dataclass(frozen=True)
class SizeText:
    """A size expression with a `{}` for each tensor that it reads."""

    template: str
    handles: tuple[Handle, ...] = ()


@dataclass(eq=False)
class Data:
    """A constant's nested list, wrapped so that nothing walks it."""

    numbers: Any


@dataclass(frozen=True)
class Scope:
    """One call of a module."""

    call: str
    path: str
    kind: str


@dataclass(eq=False)
class Record:
    type: str
    arguments: dict[str, Any]
    outputs: list[Handle | None]
    scopes: tuple[Scope, ...] = ()
    origin: str = ""
    name: str | None = None  # a module's full path
    reads_weights: bool = False  # so the name cannot be dropped
    keys: list[str] = field(default_factory=list)  # of the tensors that it reads through its name
    block_inputs: list[Handle] | None = None  # where it is a call of a block

    def reads(self) -> Iterator[Handle]:
        yield from self.block_inputs or ()
        yield from leaves(self.arguments, Handle)
        for size in leaves(self.arguments, SizeText):
            yield from size.handles

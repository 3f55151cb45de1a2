"""Describes a piece of the model's code that can run more than once, and the ways in which it can end.

The interpreter builds these descriptions from statements. `forking` and `loops` run them, and know nothing of syntax.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple


class ExitKind(Enum):
    """How control leaves a statement: by going on to the next one, or by one of Python's three jumps."""

    NEXT = auto()
    BREAK = auto()
    CONTINUE = auto()
    RETURN = auto()


class RegionResult(NamedTuple):
    """How a code region has ended, and the value that it gives.

    After `RETURN`, the value is the function's result. After `NEXT`, the test of an `if` gives its predicate, a loop's
    iteration gives whether another one follows, and a statement gives None.
    """

    exit: ExitKind
    value: object = None


@dataclass(frozen=True)
class CodeRegion:
    """A piece of the model's code, with all that is needed to snapshot it and to merge its results.

    Attributes:
        run: Runs the code down one path.
        variables: The local variables of the function that holds the code.
        live_after: Returns the variables that may be read after each way out. Only those are merged. If it is None,
            the region is the model's whole call, and only its result is merged.
        roots: Further objects that the code can reach and change, beside the variables and the model.
        is_last_resort: Whether no wider region can fork in its place. It then merges what it otherwise would pass on.
    """

    run: Callable[[], RegionResult]
    variables: dict[str, object] = field(default_factory=dict)
    live_after: Callable[[ExitKind], Collection[str]] | None = None
    roots: tuple[object, ...] = ()
    is_last_resort: bool = False

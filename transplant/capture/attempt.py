"""What one attempt at capturing a model is, and the failures that suggest another attempt.

`pipeline/sources/strategies.py` holds the loop that tries them.
"""

import abc
import contextlib
from collections.abc import Callable
from dataclasses import dataclass, fields
from enum import Enum

import sympy
from torch import Tensor

from transplant.capture.state.lifted import StateRequest
from transplant.errors import UnsupportedError

Outputs = dict[object, Tensor]


class CaptureMode(Enum):
    ONE_PATH = "in one pass, which stops at the first condition that depends on the inputs"
    EVERY_PATH = "with Python's branches and loops"
    USUAL_PATHS = "the same, but the model fails in edge cases that give results of another kind"


@dataclass(frozen=True)
class Attempt:
    """Everything that differs between two attempts at one model with one choice of dynamic axes."""

    mode: CaptureMode = CaptureMode.ONE_PATH
    sizes: tuple[tuple[str, int], ...] = ()  # The axes that are traced at another size than the example's.
    minima: tuple[tuple[str, int], ...] = ()  # The lower bounds that every file enforces.
    is_warm: bool = False  # The model is traced as its first call leaves it.
    keeps_training_noise: bool = True
    kept_apart: frozenset[str] = frozenset()  # The places of the branches whose sides are not merged at once.
    has_exact_floats: bool = False
    has_exact_slices: bool = False
    state: StateRequest = StateRequest()  # noqa: RUF009, since it is immutable

    def __str__(self) -> str:
        changed = [field.name for field in fields(self)[1:] if getattr(self, field.name) != field.default]
        return ", ".join([self.mode.name, *(f"{name}={getattr(self, name)}" for name in changed)])


class Tracer(abc.ABC):
    """Runs the model's Python code inside torch.export, in one of the `CaptureMode`s."""

    @abc.abstractmethod
    def tracing(self) -> contextlib.AbstractContextManager[None]:
        """The model is run inside this context."""

    @abc.abstractmethod
    def run(self, call: Callable[[], Outputs]) -> Outputs:
        """Traces one call of the model, down all its paths."""

    def open_conditions(self) -> list[Tensor]:
        """The conditions of the branches that the running path is still inside."""
        return []

    def possibly_written(self) -> set[int]:
        """The memory that a write to another tensor reaches on some paths."""
        return set()

    def finished(self, outputs: Outputs) -> tuple[Tensor, ...]:
        """The graph's outputs, which depend on the checks that the model makes."""
        return tuple(outputs.values())


class SizeDependent(UnsupportedError):
    """A failure that a bound on an axis may avoid.

    Attributes:
        condition: The model's condition on sizes that led to the failure, as it holds for the example.
    """

    condition: sympy.Basic | None = None


class NeedsInterpreter(SizeDependent):
    """The model's Python code could take more than one path."""

    def __init__(self, reason: str, place: str, condition: sympy.Basic | None = None) -> None:
        super().__init__(f"The model's Python code{place and f' at {place}'} {reason}.")
        self.condition = condition


class UnlikeEdge(SizeDependent):
    """Two sides cannot be merged, and one may be an edge case: a loop that never runs, or a `squeeze` of one item."""


class NeedsSeparatePaths(UnsupportedError):
    """A write after the branch at `origin` has another effect on each side."""

    def __init__(self, message: str, origin: str) -> None:
        super().__init__(message)
        self.origin = origin


class NeedsExactSlices(UnsupportedError):
    """The model has a branch or a loop, which could hide a wrong guess about the length of a slice."""


class MergedAxes(UnsupportedError):
    """A shape rule took two axes for one, as a square example can make it do."""


class NoMapping(UnsupportedError):
    """An operator has no mapping. No other attempt would help."""

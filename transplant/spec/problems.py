"""Collects the mistakes in a config, so that one run reports all that do not follow from each other."""

import contextlib
from collections.abc import Iterator

from transplant.errors import SpecError

_MAX_PROBLEMS = 20


class SeveralProblems(SpecError):
    """More than one mistake. The message has a line for each.

    Attributes:
        errors: The error that each mistake would raise alone.
    """

    def __init__(self, errors: list[SpecError], is_complete: bool = True) -> None:
        count = f"{len(errors)}" if is_complete else f"at least {len(errors)}"
        super().__init__("\n".join([f"The config has {count} mistakes:", *map(str, errors)]))
        self.errors = errors


class TooManyProblems(SeveralProblems):
    """Ends the search for mistakes. No collector catches it."""


def each_error(problem: SpecError) -> list[SpecError]:
    """Return the single errors that an error stands for."""
    return problem.errors if isinstance(problem, SeveralProblems) else [problem]


class Problems:
    """The mistakes that have been found so far, in that order."""

    def __init__(self) -> None:
        self._errors: dict[str, SpecError] = {}

    def __bool__(self) -> bool:
        return bool(self._errors)

    def add(self, problem: SpecError, identity: str | None = None) -> None:
        """Record an error, unless one with the same `identity` is there. By default that is its message."""
        for error in each_error(problem):
            self._errors.setdefault(identity or str(error), error)
        if len(self._errors) >= _MAX_PROBLEMS:
            raise TooManyProblems(list(self._errors.values())[:_MAX_PROBLEMS], is_complete=False)

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """Record a `SpecError` that ends the block, and go on after the block."""
        try:
            yield
        except TooManyProblems:
            raise
        except SpecError as problem:
            self.add(problem)

    def raise_if_any(self) -> None:
        errors = list(self._errors.values())
        if errors:
            raise errors[0] if len(errors) == 1 else SeveralProblems(errors)

"""What unwinds the model's code. No `except Exception` of the model's may swallow these."""

import sympy

from transplant._support.stages import fault
from transplant.capture import locations
from transplant.capture.state.lifted import MoreState
from transplant.errors import InternalError, first_line


class Rewind(BaseException):
    """A statement that was run without a snapshot has asked a question, so the run goes back to the last snapshot."""


class Unmergeable(BaseException):
    """Two runs left something that no tensor can choose between. `path` leads to it, and `sample` is one of them."""

    def __init__(self, reason: str, path: tuple[object, ...] = (), sample: object = None) -> None:
        super().__init__(reason)
        self.reason, self.path, self.sample, self.place = reason, path, sample, ""
        self.condition: sympy.Basic | None = None  # that of the branch, if it depends on sizes alone


class Refusal(BaseException):
    """Becomes an `UnsupportedError`."""

    condition: sympy.Basic | None = None  # of the innermost branch around it that depends on sizes alone

    def __init__(self, complaint: str, advice: str = "", place: str | None = None) -> None:
        place = locations.describe(locations.model_frames()) if place is None else place
        advice = advice or "Convert the parts before and after it, or give that module a mapping (docs/mappings.md)."
        super().__init__(f"The model's Python code{place and f' at {place}'} {complaint}. {advice}")


class Pinned(BaseException):
    """An operator needs a plain number, and gets one that an earlier branch has chosen."""


class Escape(BaseException):
    """Carries an error that is none of the model's out of its code."""


def escape_if_ours(problem: BaseException) -> None:
    """Keeps a mistake or a finding of the tracer's from passing for an error of the model's, or for a refusal."""
    if isinstance(problem, InternalError | MoreState):
        raise Escape(problem) from problem
    if isinstance(problem, Exception) and locations.is_own_fault(problem):
        raise Escape(fault("tracing the model", f"{type(problem).__name__}: {first_line(problem)}")) from problem

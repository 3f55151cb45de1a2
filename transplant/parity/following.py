"""Follows a run through the user's code, to see which way it goes."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from transplant.capture.locations import Location, describe, is_users


def first_fork(one: Callable[[], object], other: Callable[[], object]) -> str:
    """The last line of the user's code that two runs share before they part, or nothing."""
    paths = _lines_run(one), _lines_run(other)
    for index, (mine, theirs) in enumerate(zip(*paths, strict=False)):
        if mine != theirs:
            return describe(paths[0][index - 1 : index])
    return describe(min(paths, key=len)[-1:]) if len(paths[0]) != len(paths[1]) else ""


def _lines_run(run: Callable[[], object]) -> list[Location]:
    lines: list[Location] = []

    def follow(frame: FrameType, event: str, _: object) -> object:
        if event == "line":
            lines.append((frame.f_code.co_filename, frame.f_lineno))
        return follow if is_users(frame.f_code.co_filename) else None

    with _traced_by(follow):
        run()
    return lines


@contextlib.contextmanager
def _traced_by(follow: Any) -> Iterator[None]:
    before = sys.gettrace()
    sys.settrace(follow)
    try:
        yield
    finally:
        sys.settrace(before)

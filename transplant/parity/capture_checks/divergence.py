"""Finds the line of the user's code at which two runs of a model take different paths.

When the model and its captured graph differ at some size, this tells the user which `if` or loop is the cause.
"""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from transplant.capture.locations import Location, describe, is_user_file


def find_divergence(first_run: Callable[[], object], second_run: Callable[[], object]) -> str:
    """Makes both runs, and describes the last line of the user's code that they share before they part.

    Returns:
        That line as "file:number `code`", or "" if both runs execute the same lines.
    """
    first_lines = _record_lines(first_run)
    second_lines = _record_lines(second_run)
    if first_lines == second_lines:
        return ""
    shared_lines = []
    for first, second in zip(first_lines, second_lines, strict=False):
        if first != second:
            break
        shared_lines.append(first)
    return describe(shared_lines[-1:])


def _record_lines(run: Callable[[], object]) -> list[Location]:
    """Calls `run` under `sys.settrace`, and returns the lines of the user's code that it executes, in order."""
    lines: list[Location] = []

    def trace(frame: FrameType, event: str, _: object) -> Any:
        if event == "line":
            lines.append((frame.f_code.co_filename, frame.f_lineno))
        return trace if is_user_file(frame.f_code.co_filename) else None  # None turns off line events in this frame.

    earlier_trace = sys.gettrace()
    sys.settrace(trace)
    try:
        run()
    finally:
        sys.settrace(earlier_trace)
    return lines

"""Writes to the terminal: the progress of long steps, and plain text that is safe to print."""

import contextlib
import errno
import logging
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import TextIO

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # These are all but the tab and the line feed.
_TERMINALS_WITHOUT_CURSOR = ("dumb", "unknown")  # These cannot draw a line again.


class _ProgressHandler(logging.Handler):
    """Passes the message of each log record to a function that displays it. A step that repeats is shown once."""

    def __init__(self, display: Callable[[str], object]) -> None:
        super().__init__()
        self.display = display
        self._last_message = ""

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if message != self._last_message:
            self.display(escape_control_characters(message))
        self._last_message = message


def escape_control_characters(text: str) -> str:
    """Writes control characters as escapes. Names come from other people's files, and must not steer the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)


def show(text: str, stream: TextIO, end: str = "\n") -> None:
    """Prints the text, with escapes for what the stream cannot encode. A stream that nobody reads is no error."""
    encoding = stream.encoding or "utf-8"
    printable = escape_control_characters(text).encode(encoding, "backslashreplace").decode(encoding)
    try:
        print(printable, end=end, file=stream, flush=True)
    except OSError as problem:
        # The reader is gone: after `| head`, for which Windows says EINVAL, or when the terminal has closed.
        if problem.errno not in (errno.EPIPE, errno.EINVAL, errno.EIO):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())  # Python's last flush would fail otherwise.


def columns() -> int | None:
    """Returns the width of the terminal, or None if standard output goes elsewhere or the terminal tells none."""
    try:
        return os.get_terminal_size(1).columns or None  # The progress bar replaces `sys.stdout` while it is shown.
    except OSError:
        return None


@contextlib.contextmanager
def showing_progress(has_bar: bool = True) -> Iterator[None]:
    """Shows each step that the logger "transplant" announces, and hides other libraries' warnings.

    On a terminal, one line shows the step, a bar and the time so far. Elsewhere each step is a line on standard error.
    """
    logger = logging.getLogger("transplant")
    with contextlib.ExitStack() as stack:
        if has_bar and sys.stderr.isatty() and os.environ.get("TERM") not in _TERMINALS_WITHOUT_CURSOR:
            from transplant.cli.progress import progress_line  # This imports rich, which other runs need not wait for.

            handler = _ProgressHandler(stack.enter_context(progress_line(sys.stderr)).start_step)
        else:
            handler = _ProgressHandler(lambda text: show(f"{text} ...", sys.stderr))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.callback(logger.setLevel, logger.level)
        stack.callback(setattr, logger, "propagate", logger.propagate)
        stack.callback(logger.removeHandler, handler)
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False
        yield

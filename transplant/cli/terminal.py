"""Progress and plain output."""

import contextlib
import errno
import logging
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import TextIO


class _Progress(logging.Handler):
    def __init__(self, display: Callable[[str], object]) -> None:
        super().__init__()
        self.display = display

    def emit(self, record: logging.LogRecord) -> None:
        self.display(printable(record.getMessage()))


def printable(text: str) -> str:
    """Names come from other people's files, and must not steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


def show(text: str, stream: TextIO, end: str = "\n") -> None:
    encoding = stream.encoding or "utf-8"
    try:
        print(printable(text).encode(encoding, "backslashreplace").decode(encoding), end=end, file=stream, flush=True)
    except OSError as problem:
        # The reader is gone: after `| head`, for which Windows says EINVAL, or when the terminal has closed.
        if problem.errno not in (errno.EPIPE, errno.EINVAL, errno.EIO):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


@contextlib.contextmanager
def session(has_spinner: bool = True) -> Iterator[None]:
    """Shows each long step: beside a spinner on a terminal, as a line elsewhere. Libraries' warnings stay out."""
    logger = logging.getLogger("transplant")
    with contextlib.ExitStack() as stack:
        if has_spinner and sys.stderr.isatty():
            from rich.console import Console
            from rich.text import Text

            # A descriptor of its own, because TensorFlow's noise is silenced at descriptor 2.
            screen = stack.enter_context(os.fdopen(os.dup(2), "w", encoding=sys.stderr.encoding, errors="replace"))
            status = stack.enter_context(Console(file=screen).status("Starting"))
            handler = _Progress(lambda text: status.update(Text(text)))
        else:
            handler = _Progress(lambda text: show(f"{text} ...", sys.stderr))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.callback(logger.setLevel, logger.level)
        stack.callback(setattr, logger, "propagate", logger.propagate)
        stack.callback(logger.removeHandler, handler)
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False
        yield

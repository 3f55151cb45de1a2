"""Captures what native code prints, for runtimes that report their errors in no other way."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def native_log() -> Iterator[Callable[[], str]]:
    """Redirect the file descriptor of standard error to a temporary file.

    Yields:
        A function that returns the text that has been written so far.
    """

    def read_log() -> str:
        log.seek(0)
        return log.read().decode(errors="replace")

    with tempfile.TemporaryFile() as log:
        original_stderr = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            yield read_log
        finally:
            os.dup2(original_stderr, 2)
            os.close(original_stderr)

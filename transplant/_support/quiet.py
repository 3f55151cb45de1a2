"""Silences native libraries, which write to the file descriptors and not to `sys.stdout`."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from transplant._support.patches import warnings_ignored


@contextmanager
def quiet() -> Iterator[None]:
    """Discard Python's warnings, and all output to the file descriptors of standard output and standard error.

    The descriptors belong to the process, so the output of other threads is discarded too.
    """

    def flush() -> None:
        for stream in (sys.stdout, sys.stderr):
            if stream is not None:
                stream.flush()

    flush()
    originals = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    try:
        with open(os.devnull, "wb") as nowhere, warnings_ignored():
            for descriptor in originals:
                os.dup2(nowhere.fileno(), descriptor)
            yield
    finally:
        flush()
        for descriptor, original in originals.items():
            os.dup2(original, descriptor)
            os.close(original)

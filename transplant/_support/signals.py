"""Turns SIGTERM and SIGHUP into an exception, so that temporary files are removed before the process ends."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_ENDING_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


@contextmanager
def interruptible() -> Iterator[list[int]]:
    """Make SIGTERM and SIGHUP raise KeyboardInterrupt, and yield the list of the signals that have arrived.

    Only the first one raises, so that a second one cannot cut the cleanup short. A signal that the program handles
    or ignores, as under `nohup`, is left alone. So is any thread but the main one, where Python cannot handle
    signals.
    """
    received: list[int] = []

    def interrupt(number: int, frame: FrameType | None) -> None:
        received.append(number)
        if len(received) == 1:
            raise KeyboardInterrupt

    is_main_thread = threading.current_thread() is threading.main_thread()
    handled = [number for number in _ENDING_SIGNALS if is_main_thread and signal.getsignal(number) is signal.SIG_DFL]
    try:
        for number in handled:
            signal.signal(number, interrupt)
        yield received
    finally:
        for number in handled:
            signal.signal(number, signal.SIG_DFL)


@contextmanager
def unwinding_before_exit() -> Iterator[None]:
    """Delay the end of the process by SIGTERM or SIGHUP until the block's `finally` clauses have run."""
    received: list[int] = []
    try:
        with interruptible() as received:
            yield
    finally:
        if received:
            signal.raise_signal(received[0])

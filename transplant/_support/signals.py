"""Lets temporary files be removed when the process is told to end, or when its terminal closes."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_ENDING_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


@contextmanager
def interruptible() -> Iterator[list[int]]:
    """Makes SIGTERM and SIGHUP raise KeyboardInterrupt, and yields the list of those that have arrived.

    Only the first one raises, so that a second one cannot cut the cleanup short. A signal that the program handles
    or ignores, as under `nohup`, is left alone. So is any thread but the main one, where Python cannot handle signals.
    """
    received: list[int] = []

    def interrupt(number: int, frame: FrameType | None) -> None:
        received.append(number)
        if len(received) == 1:
            raise KeyboardInterrupt

    is_main_thread = threading.current_thread() is threading.main_thread()
    taken = [number for number in _ENDING_SIGNALS if is_main_thread and signal.getsignal(number) is signal.SIG_DFL]
    try:
        for number in taken:
            signal.signal(number, interrupt)
        yield received
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)


@contextmanager
def unwinding_before_exit() -> Iterator[None]:
    """SIGTERM and SIGHUP still end the process, but only after the `finally` clauses inside this block have run."""
    received: list[int] = []
    try:
        with interruptible() as received:
            yield
    finally:
        if received:
            signal.raise_signal(received[0])

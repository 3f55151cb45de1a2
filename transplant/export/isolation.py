"""Calls functions in a worker process, so that a crash in a native runtime raises an error instead of ending Python.

Every use of a TFLite runtime goes through `isolated`. The worker stays alive between calls, so a file that one call
opens is still open for the next. Requests and answers are pickled through the worker's standard input and output.
"""

import atexit
import contextlib
import functools
import importlib
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar, cast

from transplant.errors import TransplantError

P = ParamSpec("P")
R = TypeVar("R")
# The worker first reads the parent's `sys.path`, so that it imports the same modules.
_WORKER_PROGRAM = (
    f"import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); import {__name__} as this; this.serve()"
)
_PRELOADED_MODULE = "transplant.export.lite.runtime.signatures"


class NativeCrash(RuntimeError):
    """The worker process died during a call."""


def isolated(function: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
    """Call a function in the worker process, and return its result.

    The worker imports the function by its name, so the function's module should be quick to import.

    Raises:
        NativeCrash: If the worker dies. The next call starts a new one.
        TransplantError, MemoryError: If the function raises one of these.
        RuntimeError: If the function raises anything else. It has the same message.
    """
    worker = _worker_of(os.getpid())
    assert worker.stdin and worker.stdout
    try:
        pickle.dump((function, args, kwargs), worker.stdin, pickle.HIGHEST_PROTOCOL)
        worker.stdin.flush()
        result, problem = pickle.load(worker.stdout)
    except BaseException as interruption:
        # The worker is stopped after Ctrl-C too, because its next answer would belong to this unfinished request.
        _worker_of.cache_clear()
        status = _stop_worker(worker)
        if not isinstance(interruption, EOFError | OSError | pickle.UnpicklingError):
            raise
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        raise NativeCrash(f"LiteRT crashed ({how}), in a process of its own") from interruption
    if problem:
        raise problem
    return cast(R, result)


def start_early() -> None:
    """Start the worker now, so that it imports LiteRT while this process is still writing the file."""
    _worker_of(os.getpid())


@functools.cache
def _worker_of(owner_pid: int) -> "subprocess.Popen[bytes]":
    """Return the worker of the process with this id, and start it if needed. So a fork never shares its parent's."""
    worker = subprocess.Popen(
        [sys.executable, "-P", "-c", _WORKER_PROGRAM],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    )
    assert worker.stdin
    pickle.dump([os.path.abspath(entry) for entry in sys.path], worker.stdin)
    worker.stdin.flush()

    @atexit.register
    def stop_with_owner() -> None:
        if os.getpid() == owner_pid:  # a fork inherits this handler
            _stop_worker(worker)

    return worker


def _stop_worker(worker: "subprocess.Popen[bytes]") -> int:
    """Kill the worker, close its pipes, and return its exit status. One that is already dying keeps its own status."""
    worker.kill()
    with contextlib.suppress(OSError), worker:  # leaving a Popen's context closes its pipes
        pass
    return worker.wait()


def serve() -> None:
    """Run the worker's main loop: read a request, call the function, and write the pair (result, exception).

    The loop ends when the parent closes the pipe, which makes the read fail.
    """
    # Native code prints to standard output, which would corrupt the answers. So they get a descriptor of their own.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    importlib.import_module(_PRELOADED_MODULE)
    while True:
        function, args, kwargs = pickle.load(sys.stdin.buffer)
        answer: tuple[object, Exception | None]
        try:
            answer = function(*args, **kwargs), None
        except (TransplantError, MemoryError) as problem:
            answer = None, problem
        except Exception as problem:
            answer = None, RuntimeError(str(problem))  # a library's own exception may not survive pickling
        pickle.dump(answer, answers, pickle.HIGHEST_PROTOCOL)
        answers.flush()
        del answer, args, kwargs  # they can hold a whole model, and the next request may be far off

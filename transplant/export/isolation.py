"""Calls a function in a second process, so that a crash in a native runtime is an error and not our end."""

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

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_START = f"import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); import {__name__} as this; this.serve()"


class NativeCrash(RuntimeError):
    """The second process died."""


def isolated(function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
    """The function is imported there by its name, so its module should be a light one."""
    worker = _worker(os.getpid())
    assert worker.stdin and worker.stdout
    try:
        pickle.dump((function, args, kwargs), worker.stdin, pickle.HIGHEST_PROTOCOL)
        worker.stdin.flush()
        result, problem = pickle.load(worker.stdout)
    except BaseException as interruption:  # also after Ctrl-C, its next answer would be to an earlier question
        _worker.cache_clear()
        status = _stop(worker)
        if not isinstance(interruption, EOFError | OSError | pickle.UnpicklingError):
            raise
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        raise NativeCrash(f"LiteRT crashed ({how}), in a process of its own") from interruption
    if problem:
        raise problem
    return cast(Result, result)


def start_early() -> None:
    _worker(os.getpid())


@functools.cache
def _worker(owner: int) -> "subprocess.Popen[bytes]":
    """One for each process, so that a fork does not share its parent's."""
    pipe = subprocess.PIPE
    worker = subprocess.Popen([sys.executable, "-P", "-c", _START], stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
    assert worker.stdin
    pickle.dump([os.path.abspath(entry) for entry in sys.path], worker.stdin)
    worker.stdin.flush()
    atexit.register(lambda: os.getpid() == owner and _stop(worker))
    return worker


def _stop(worker: "subprocess.Popen[bytes]") -> int:
    worker.kill()  # one that is already dying keeps its own status
    with contextlib.suppress(OSError), worker:
        pass
    return worker.wait()


def serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # native code prints
    importlib.import_module("transplant.export.lite.runtime.interpreter")  # while the parent is still writing its file
    while True:  # until the end of the input ends the process
        function, args, kwargs = pickle.load(sys.stdin.buffer)
        answer: tuple[object, Exception | None]
        try:
            answer = function(*args, **kwargs), None
        except (TransplantError, MemoryError) as problem:
            answer = None, problem
        except Exception as problem:
            answer = None, RuntimeError(str(problem))
        pickle.dump(answer, answers, pickle.HIGHEST_PROTOCOL)
        answers.flush()
        del answer, args, kwargs

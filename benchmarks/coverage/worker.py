"""A process that keeps the frameworks imported from case to case, and is replaced when it grows, hangs or dies."""

import contextlib
import gc
import importlib
import multiprocessing
import os
import time
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

import psutil

_GROWTH_BEFORE_RESTART = 0.4  # This is a share of the memory cap. TensorFlow grows in a long process.


class OverTheCap(Exception):
    """The call took too much processor time or memory."""


class WorkerDied(Exception):
    """The process ended during the call."""


def _serve(module_name: str, pipe: Connection) -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    warnings.simplefilter("ignore")
    module = importlib.import_module(module_name)
    gc.freeze()  # Otherwise each collection walks all that the libraries hold.
    pipe.send("ready")
    while True:
        function, arguments = pipe.recv()
        pipe.send(function(module, *arguments) if callable(function) else getattr(module, function)(*arguments))


class Worker:
    """Calls the functions of one module, which only the worker's process imports."""

    def __init__(self, module_name: str, seconds: int, gigabytes: float) -> None:
        self._module_name, self._seconds, self._gigabytes = module_name, seconds, gigabytes
        self._process: BaseProcess | None = None

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(self._module_name, theirs), daemon=True)
        self._process.start()
        theirs.close()
        self._usage = psutil.Process(self._process.pid)
        self._pipe.recv()

    def _memory(self) -> float:
        return float(self._usage.memory_info().rss / 2**30)

    def _clock(self) -> float:
        """Processor time, so that a busy machine changes no verdict. It still ticks, slowly, in a case that hangs."""
        processes = (self._usage, *self._usage.children())
        return float(sum(sum(one.cpu_times()[:4]) for one in processes)) + time.monotonic() / 20

    def stop(self) -> None:
        if self._process is None:
            return
        with contextlib.suppress(psutil.Error):
            for child in self._usage.children():
                child.kill()
        self._process.kill()
        self._process = None

    def call(self, function: str | Callable[..., object], *arguments: object) -> Any:
        """Calls the module's function of that name, or a function that takes the module as its first argument."""
        if self._process is None:
            self._start()
        try:
            deadline = self._clock() + self._seconds
            self._pipe.send((function, arguments))
            while not self._pipe.poll(1):
                if self._clock() > deadline or self._memory() > self._gigabytes:
                    self.stop()
                    raise OverTheCap(f"more than {self._seconds} s or {self._gigabytes:g} GiB")
            answer = self._pipe.recv()
            if self._memory() > self._gigabytes * _GROWTH_BEFORE_RESTART:
                self.stop()
        except (EOFError, ConnectionError, psutil.Error) as problem:
            self.stop()
            raise WorkerDied("the process died") from problem
        return answer

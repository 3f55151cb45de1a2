"""The stages of a conversion: one runs at a time, and what goes wrong in one without a reason is a fault of ours."""

import functools
import gc
import inspect
import os
import platform
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from pathlib import Path
from typing import ParamSpec, TypeVar

from transplant._support.patches import caller_undisturbed
from transplant._support.versions import installed
from transplant.errors import InternalError, TransplantError, first_line

P = ParamSpec("P")
R = TypeVar("R")
DEBUG_VARIABLE, DUMP_VARIABLE = "TRANSPLANT_DEBUG", "TRANSPLANT_DUMP"
_ONLY_THE_CONVERTERS = ("torch", "einops", "safetensors", "layer_maps", "transplant.configs")
# torch.export, Keras' names and the silencing of native logs all keep their state in the process.
_ONE_AT_A_TIME = threading.RLock()
_running = ContextVar("is a stage running", default=False)
_NEW_OBJECTS = 100_000  # between collections; at 700, walking all that the libraries hold takes 6% of a conversion


def is_debugging() -> bool:
    return os.environ.get(DEBUG_VARIABLE, "") not in ("", "0")


def debug(line: str) -> None:
    """Prints a line to standard error, under `--debug`."""
    if is_debugging():
        print(line, file=sys.stderr)


def dump(name: str, text: Callable[[], str]) -> None:
    """Where a folder for dumps is named, adds the next numbered file to it."""
    if folder := os.environ.get(DUMP_VARIABLE):
        content = text()
        try:
            os.makedirs(folder, exist_ok=True)
            with open(Path(folder, f"{len(os.listdir(folder)):02}-{name}.txt"), "x", encoding="utf-8") as file:
                print(content, file=file)
        except OSError as problem:
            raise TransplantError(
                f"Cannot write a dump into {folder}: {problem.strerror}. Name a new folder."
            ) from problem


@contextmanager
def stage(doing: str) -> Iterator[None]:
    """Also a decorator. `doing` ends the sentence "transplant failed while ..."."""
    is_outermost = not _running.get()
    with _ONE_AT_A_TIME, caller_undisturbed() if is_outermost else nullcontext():
        token = _running.set(True)
        thresholds = gc.get_threshold()
        gc.set_threshold(_NEW_OBJECTS)
        try:
            yield
        except (TransplantError, MemoryError):
            raise
        except Exception as problem:
            if isinstance(problem, ModuleNotFoundError) and problem.name in _ONLY_THE_CONVERTERS:
                raise TransplantError(
                    f"This needs {problem.name}, which comes with the whole converter. Install torch-transplant: "
                    "`pip install .` in a clone."
                ) from problem
            raise fault(doing, f"{type(problem).__name__}: {first_line(problem)}") from problem
        finally:
            gc.set_threshold(*thresholds)
            _running.reset(token)


def entry_point(doing: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """A stage that users call. A call that does not fit the signature stays their own TypeError."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            inspect.signature(function).bind(*args, **kwargs)
            with stage(doing):
                return function(*args, **kwargs)

        return call

    return decorate


def fault(doing: str, cause: str) -> InternalError:
    versions = ", ".join(f"{name} {version}" for name, version in installed().items())
    return InternalError(
        f"transplant failed while {doing}: {cause}\n"
        "This is a fault in transplant, not in your model or your files. Please report it in the project's issue "
        f"tracker, with what `--debug` (or {DEBUG_VARIABLE}=1) prints.\n"
        f"Versions: {versions}, Python {platform.python_version()} on {platform.system()} {platform.machine()}."
    )

"""Marks the stages of a conversion, reports unexpected exceptions as internal errors, and writes debug output.

The public functions of the API and the commands run inside `stage`. A `TransplantError` passes through it. Any
other exception is a bug in transplant, and becomes an `InternalError` that names the stage.

A long step announces itself with an INFO message to the logger "transplant". If it can count its work, it also loops
over `tracked(...)`. The command line shows both.
"""

import functools
import gc
import inspect
import os
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple, ParamSpec, TypeVar, cast

from transplant._support.backend import tensorflow_backend
from transplant._support.patches import caller_undisturbed
from transplant._support.versions import describe_installation
from transplant.errors import InternalError, TransplantError, first_line

P = ParamSpec("P")
R = TypeVar("R")
Item = TypeVar("Item")
DEBUG_VARIABLE = "TRANSPLANT_DEBUG"
DUMP_VARIABLE = "TRANSPLANT_DUMP"
# The serving distribution, which only loads and exports Keras models, lacks these modules.
_CONVERTER_ONLY_MODULES = ("torch", "einops", "safetensors", "transplant.layer_maps", "transplant.configs")
# torch.export, Keras' names and the silencing of native logs all keep their state in the process.
_STAGE_LOCK = threading.RLock()
_is_in_stage = ContextVar("is a stage running", default=False)
# The number of new objects between garbage collections. At Python's default of 700, walking all the objects that
# the libraries hold takes 6% of a conversion.
_GC_THRESHOLD = 100_000


class WorkCount(NamedTuple):
    """How far the current step is, as in "12 of 340 layers"."""

    done: int
    total: int
    unit: str


CountListener = Callable[[WorkCount | None], None]  # It gets None when the counted work has ended.
_count_listener: ContextVar[CountListener] = ContextVar("who is told of progress", default=lambda count: None)


def tracked(items: Collection[Item], unit: str) -> Iterator[Item]:
    """Yield the items, and tell the listener how many of them the caller has finished. `unit` is a plural noun."""
    listener = _count_listener.get()
    try:
        for done, item in enumerate(items):
            listener(WorkCount(done, len(items), unit))
            yield item
    finally:
        listener(None)


@contextmanager
def listening_to_counts(listener: CountListener) -> Iterator[None]:
    """Make this function the listener of each `tracked` loop inside the block."""
    token = _count_listener.set(listener)
    try:
        yield
    finally:
        _count_listener.reset(token)


def is_debugging() -> bool:
    return os.environ.get(DEBUG_VARIABLE, "") not in ("", "0")


def debug(line: str) -> None:
    """Print a line to standard error if `--debug` is on."""
    if is_debugging():
        print(line, file=sys.stderr)


def dump(name: str, text: Callable[[], str]) -> None:
    """Write `text()` to the next numbered file, `NN-name.txt`, in the folder that TRANSPLANT_DUMP names.

    If the variable is not set, `text` is not called.
    """
    folder = os.environ.get(DUMP_VARIABLE)
    if not folder:
        return
    content = text()
    try:
        os.makedirs(folder, exist_ok=True)
        with open(Path(folder, f"{len(os.listdir(folder)):02}-{name}.txt"), "x", encoding="utf-8") as file:
            print(content, file=file)
    except OSError as problem:
        raise TransplantError(f"Cannot write a dump into {folder}: {problem.strerror}. Name a new folder.") from problem


@contextmanager
def stage(doing: str) -> Iterator[None]:
    """Run a block, or a decorated function, as one stage of a conversion.

    Stages may nest, but only one thread at a time is inside them. They collect garbage less often, and leave the
    caller's random generator and logging as they were. A plug-in that imports Keras inside one gets TensorFlow.

    Args:
        doing: The end of the sentence "transplant failed while ...", such as "capturing the model".

    Raises:
        InternalError: The block has raised something other than a `TransplantError` or a `MemoryError`.
    """
    is_outermost = not _is_in_stage.get()
    with (
        _STAGE_LOCK,
        tensorflow_backend(),
        caller_undisturbed() if is_outermost else nullcontext(),
        _new_tensors_on_cpu(),
    ):
        token = _is_in_stage.set(True)
        thresholds = gc.get_threshold()
        gc.set_threshold(_GC_THRESHOLD)
        try:
            yield
        except (TransplantError, MemoryError):
            raise
        except Exception as problem:
            if isinstance(problem, ModuleNotFoundError) and problem.name in _CONVERTER_ONLY_MODULES:
                raise TransplantError(
                    f"This needs {problem.name}, which comes with the whole converter. Install torch-transplant: run "
                    "`pip install .` in a clone of its repository."
                ) from problem
            raise internal_error(doing, f"{type(problem).__name__}: {first_line(problem)}") from problem
        finally:
            gc.set_threshold(*thresholds)
            _is_in_stage.reset(token)


def _new_tensors_on_cpu() -> AbstractContextManager[object]:
    """Return a context in which the caller's `torch.set_default_device` does not apply. It does not import PyTorch."""
    torch = sys.modules.get("torch")
    # In PyTorch 2.8, `get_default_device` fails after `set_default_device(None)`.
    if torch is None or torch.empty(0).is_cpu:
        return nullcontext()
    return cast(AbstractContextManager[object], torch.device("cpu"))


def entry_point(doing: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Decorate a public function so that it runs as a `stage`.

    The arguments are bound first, so that a wrong call raises an ordinary TypeError and not an internal error.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            inspect.signature(function).bind(*args, **kwargs)
            with stage(doing):
                return function(*args, **kwargs)

        return call

    return decorate


def internal_error(doing: str, cause: str) -> InternalError:
    """Return the error for a bug in transplant, with the versions that a bug report needs. `doing` is as in `stage`."""
    return InternalError(
        f"transplant failed while {doing}: {cause}\n"
        "This is a fault in transplant, not in your model or your files. Please report it in the project's issue "
        f"tracker, with what `--debug` (or {DEBUG_VARIABLE}=1) prints.\n"
        f"Versions: {describe_installation()}."
    )

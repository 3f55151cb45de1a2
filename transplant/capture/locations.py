"""Tells the user's code from library code, and finds the line of the model behind an error or an operator.

Capture needs this for two things. A refusal names the line of the model that caused it. And the tracers treat a test
such as `size > 1` as a branch if the user's code makes it, but as part of a shape rule if PyTorch makes it.

Nothing here depends on the name or the depth of one of transplant's files. Our own code is whatever lies under the
root folder of the package. Functions with a special role are marked by a decorator, which records their code objects:
see `model_entry`, `relay` and `tracer_internal`.
"""

import dis
import functools
import linecache
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType
from typing import TypeVar

import einops
import sympy
import torch
from torch import fx

from transplant._support import patches, torch_private

Location = tuple[str, int]  # a file name and a line number
Function = TypeVar("Function", bound=Callable[..., object])

# Each folder ends in a separator, so that "torch/" does not match "torchvision/".
_PACKAGE_ROOT = os.path.join(sys.modules["transplant"].__path__[0], "")
# What these packages decide about sizes is an operator's shape rule, and no branch of the model.
_LIBRARY_FOLDERS = (_PACKAGE_ROOT, *(os.path.join(package.__path__[0], "") for package in (torch, einops, sympy)))
_STANDARD_LIBRARY_FOLDER = os.path.join(os.path.dirname(os.__file__), "")
# torch.fx gives the first name to generated code. Export abbreviates the paths of PyTorch's files to the second.
_PYTORCH_FILE_PREFIXES = ("<eval_with_key>", "torch" + os.sep)
# A call of a PyTorch function passes through functions of these names on its way to a `TorchFunctionMode`.
_DISPATCH_FUNCTIONS = ("__torch_function__", "handle_torch_function", "__format__", "__repr__")

# These hold code objects by their ids, because hashing a code object hashes all its constants each time.
_MODEL_ENTRY_CODES: dict[int, CodeType] = {}
_TRACER_CODES: dict[int, CodeType] = {}
_RELAY_CODES = {id(code): code for code in patches.DISPATCH_CODES}


@functools.cache
def _is_standard_library(file: str) -> bool:
    """Return whether a file is part of Python's standard library, and not a package installed below its folder."""
    is_installed = "site-packages" in file or "dist-packages" in file
    return file.startswith("<frozen ") or (file.startswith(_STANDARD_LIBRARY_FOLDER) and not is_installed)


@functools.cache
def is_user_file(file: str) -> bool:
    """Return whether a file holds the user's code, which is any code that may be part of a model.

    That is every file except those of transplant, PyTorch, einops, sympy and the standard library. So it includes model
    libraries such as torchvision, and code that was typed into IPython or `python -c`.
    """
    return not file.startswith((*_LIBRARY_FOLDERS, *_PYTORCH_FILE_PREFIXES)) and not _is_standard_library(file)


def model_entry(function: Function) -> Function:
    """Mark the function that calls the model. `running_frames` stops at it, so only the frames inside it count."""
    _MODEL_ENTRY_CODES[id(function.__code__)] = function.__code__
    return function


def relay(function: Function) -> Function:
    """Mark a function that only passes on its caller's request, such as a wrapper. `caller` skips its frames."""
    _RELAY_CODES[id(function.__code__)] = function.__code__
    return function


def tracer_internal(function: Function) -> Function:
    """Mark a function that does the tracer's own work, and carries out none of the model's operations.

    An unexpected exception inside it is a bug in transplant, even if the model's code is further up the stack.
    """
    _TRACER_CODES[id(function.__code__)] = function.__code__
    return function


def is_internal_error(problem: BaseException) -> bool:
    """Return whether an exception comes from a bug in transplant, and not from something that the model asked for.

    A bug is an accident, so it is never the work of a `raise` statement. For an accident, we go outwards from the
    innermost frame, and the first of these decides:

    - A `tracer_internal` function means a bug. That includes a wrong call of a library by such a function.
    - The user's code means that we were only carrying out an operation for the model, such as an index out of range.
    - The end of the traceback means a bug if the innermost frame is transplant's.
    """
    if raising_code(problem):
        return False
    innermost_first = [frame.f_code for frame, _ in traceback.walk_tb(problem.__traceback__)][::-1]
    for code in innermost_first:
        if id(code) in _TRACER_CODES:
            return True
        if is_user_file(code.co_filename):
            return False
    return innermost_first[0].co_filename.startswith(_PACKAGE_ROOT)


def raising_code(problem: BaseException) -> CodeType | None:
    """Return the code object whose `raise` statement raised the exception.

    Returns None if there was no such statement, because the interpreter or a C function raised it, as `{}[0]` does.
    """
    innermost = problem.__traceback__
    while innermost and innermost.tb_next:
        innermost = innermost.tb_next
    assert innermost
    code = innermost.tb_frame.f_code
    return code if code.co_code[innermost.tb_lasti] == dis.opmap["RAISE_VARARGS"] else None


def is_relay(code: CodeType) -> bool:
    """Return whether the code belongs to a function that is marked with `relay`, or to the dispatch of a patch."""
    return id(code) in _RELAY_CODES


def package_of(frame: FrameType) -> str:
    """Return the top-level package of a frame's code, such as "torch", or "" if its globals have no `__name__`."""
    try:
        # Indexing, unlike `get`, also works on the globals that our interpreter gives to the model's code.
        return str(frame.f_globals["__name__"]).partition(".")[0]
    except KeyError:
        return ""


def caller() -> FrameType:
    """Return the frame that asked for the running operation.

    The search starts at the function that calls this one, so that function must be marked with `relay`. It skips all
    relays, the standard library, and PyTorch's implementation of symbolic numbers.
    """
    frame = sys._getframe(1)
    while frame.f_back and _only_passes_requests_on(frame.f_code):
        frame = frame.f_back
    return frame


def _only_passes_requests_on(code: CodeType) -> bool:
    """Return whether `caller` should skip a frame that runs this code."""
    file = code.co_filename
    return id(code) in _RELAY_CODES or file in torch_private.SYMBOLIC_NUMBER_FILES or _is_standard_library(file)


@relay
def is_called_by_user() -> bool:
    """Return whether the user's code asked for the running operation. Call this from a function marked with `relay`."""
    return is_user_file(caller().f_code.co_filename)


def describe(stack: Iterable[Location], with_code: bool = True) -> str:
    """Format the innermost location in the user's code for a message, as in "net.py:12 `return x + 1`".

    Args:
        stack: The locations of a call stack, outermost first.
        with_code: Whether to quote the source line.

    Returns:
        The text, or "" if none of the locations is in the user's code.
    """
    in_user_code = [(file, line) for file, line in stack if is_user_file(file)]
    if not in_user_code:
        return ""
    file, line = in_user_code[-1]
    code = linecache.getline(file, line).strip() if with_code else ""
    return f"{file}:{line} `{code}`" if code else f"{file}:{line}"


def here(with_code: bool = True) -> str:
    """Describe the line of the model that is running now. The result is "" while no model runs."""
    return describe(model_frames(), with_code)


def at(location: str) -> str:
    """Return " at <location>" to insert into a sentence, or "" if the location is unknown."""
    return f" at {location}" if location else ""


def without_folder(location: str) -> str:
    """Shorten "/home/ann/net.py:12" to "net.py:12", for a message that is stored in a saved model."""
    file, separator, rest = location.partition(".py:")
    return os.path.basename(file) + separator + rest if separator else location


def of_error(problem: BaseException) -> str:
    """Describe the line of the user's code behind an exception, or return "" if there is none.

    The chain of causes is followed too, because PyTorch often wraps the error that the model's line raised. The line of
    the earliest cause is preferred.
    """
    chain: list[BaseException] = []
    while problem not in chain:
        chain.append(problem)
        problem = problem.__cause__ or problem.__context__ or problem
    frames = [frame for link in chain for frame in traceback.extract_tb(link.__traceback__)]
    return describe((frame.filename, frame.lineno or 0) for frame in frames)


def of_node(node: fx.Node, with_code: bool = True) -> str:
    """Describe the line of the user's code that made a graph node, from the stack trace that export stored in it."""
    stack = re.findall(r'File "(.+?)", line (\d+)', node.meta.get("stack_trace") or "")
    return describe(((file, int(line)) for file, line in stack), with_code)


def user_stack() -> list[traceback.FrameSummary]:
    """Return the running frames of the user's code, outermost first. They are all that `of_node` needs of a stack."""
    stack = []
    frame: FrameType | None = sys._getframe(1)
    while frame:
        code = frame.f_code
        if is_user_file(code.co_filename):
            stack.append(traceback.FrameSummary(code.co_filename, frame.f_lineno, code.co_name, lookup_line=False))
        frame = frame.f_back
    return stack[::-1]


def running_frames() -> Iterator[FrameType]:
    """Return the frames from this function's caller outwards to the model's `forward`, innermost first.

    There are none if no function that is marked with `model_entry` is on the stack, that is, while no model runs.
    """
    frames = []
    frame: FrameType | None = sys._getframe(1)
    while frame and id(frame.f_code) not in _MODEL_ENTRY_CODES:
        frames.append(frame)
        frame = frame.f_back
    return iter(frames if frame else [])


def calling_user_frame() -> FrameType | None:
    """Return the user's frame that directly called the PyTorch function which a `TorchFunctionMode` is handling now.

    Returns None if PyTorch or another library made the call. Frames of transplant, of the standard library and of
    PyTorch's dispatch to the mode do not count as callers.
    """
    for frame in running_frames():
        code = frame.f_code
        file = code.co_filename
        if not (code.co_name in _DISPATCH_FUNCTIONS or file.startswith(_PACKAGE_ROOT) or _is_standard_library(file)):
            return frame if is_user_file(file) else None
    return None


def model_frames() -> list[Location]:
    """Return the locations of the running frames, from the model's `forward` inwards, as `describe` takes them."""
    return [(frame.f_code.co_filename, frame.f_lineno) for frame in running_frames()][::-1]

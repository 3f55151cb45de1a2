"""Tells the user's code from the libraries', and finds the line of the model behind an error or an operator."""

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

from transplant import errors
from transplant._support import patches, torch_private

Location = tuple[str, int]
Function = TypeVar("Function", bound=Callable[..., object])

_OWN_FOLDER = os.path.join(os.path.dirname(errors.__file__), "")  # That module lies at the root of the package.
# What these packages decide about sizes is an operator's shape rule, and no branch of the model.
_LIBRARY_FOLDERS = (_OWN_FOLDER, *(os.path.join(package.__path__[0], "") for package in (torch, einops, sympy)))
_STANDARD_FOLDER = os.path.join(os.path.dirname(os.__file__), "")
# The file names that torch.fx gives to generated code, and that export abbreviates.
_GENERATED = ("<eval_with_key>", "torch" + os.sep)

_ENTRY_CODES: set[CodeType] = set()
_MACHINERY_CODES: set[CodeType] = set()
_RELAY_CODES: set[CodeType] = set(patches.DISPATCH_CODES)


@functools.cache
def _is_standard(file: str) -> bool:
    is_installed = "site-packages" in file or "dist-packages" in file
    return file.startswith("<frozen ") or (file.startswith(_STANDARD_FOLDER) and not is_installed)


@functools.cache
def is_users(file: str) -> bool:
    """Whether a file holds model code. That includes model libraries, and code typed into IPython or `python -c`."""
    return not file.startswith((*_LIBRARY_FOLDERS, *_GENERATED)) and not _is_standard(file)


def model_entry(function: Function) -> Function:
    """Marks the function that calls the model. The frames inside it are the model's."""
    _ENTRY_CODES.add(function.__code__)
    return function


def relay(function: Function) -> Function:
    """Marks a function that only passes its caller's request on, so that `caller` looks past it."""
    _RELAY_CODES.add(function.__code__)
    return function


def machinery(function: Function) -> Function:
    """Marks a function that does the tracer's own work, and carries out none of the model's operations."""
    _MACHINERY_CODES.add(function.__code__)
    return function


def is_own_fault(problem: BaseException) -> bool:
    """Whether an exception comes from a mistake in the tracer, and not from something that the model has asked for."""
    frames = [frame for frame, _ in traceback.walk_tb(problem.__traceback__)][::-1]
    if not frames[0].f_code.co_filename.startswith(_OWN_FOLDER) or raising_code(problem):
        return False
    codes = (frame.f_code for frame in frames)
    decisive = next((code for code in codes if code in _MACHINERY_CODES or is_users(code.co_filename)), None)
    return decisive is None or decisive in _MACHINERY_CODES


def raising_code(problem: BaseException) -> CodeType | None:
    """The code whose `raise` statement has raised the exception, if one has."""
    last = problem.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    assert last
    code = last.tb_frame.f_code
    return code if code.co_code[last.tb_lasti] == dis.opmap["RAISE_VARARGS"] else None


def is_relay(code: CodeType) -> bool:
    return code in _RELAY_CODES


def package_of(frame: FrameType) -> str:
    """The top-level package of the frame's code, also where the interpreter runs that code."""
    try:
        return str(frame.f_globals["__name__"]).partition(".")[0]
    except KeyError:
        return ""


def caller() -> FrameType:
    """The frame that asked for the running operation, past the relays, the standard library and symbolic numbers."""
    frame = sys._getframe(1)
    while frame.f_back and _only_relays(frame.f_code):
        frame = frame.f_back
    return frame


def _only_relays(code: CodeType) -> bool:
    file = code.co_filename
    return code in _RELAY_CODES or file in torch_private.SYMBOLIC_NUMBER_FILES or _is_standard(file)


@relay
def is_called_by_user() -> bool:
    """Call it from a function that is marked as a `relay`."""
    return is_users(caller().f_code.co_filename)


def describe(places: Iterable[Location], with_code: bool = True) -> str:
    """The innermost of these places that is in the user's code, or nothing."""
    own = [place for place in places if is_users(place[0])]
    if not own:
        return ""
    file, line = own[-1]
    code = linecache.getline(file, line).strip() if with_code else ""
    return f"{file}:{line}" + (f" `{code}`" if code else "")


def here(with_code: bool = True) -> str:
    """The line of the model that is running now."""
    return describe(model_frames(), with_code)


def without_folder(place: str) -> str:
    """For a message that goes into saved files."""
    file, found, rest = place.partition(".py:")
    return os.path.basename(file) + found + rest if found else place


def of_error(problem: BaseException) -> str:
    chain: list[BaseException] = []
    while problem not in chain:
        chain.append(problem)
        problem = problem.__cause__ or problem.__context__ or problem
    frames = [frame for link in chain for frame in traceback.extract_tb(link.__traceback__)]
    return describe((frame.filename, frame.lineno or 0) for frame in frames)


def of_node(node: fx.Node, with_code: bool = True) -> str:
    found = re.findall(r'File "(.+?)", line (\d+)', node.meta.get("stack_trace") or "")
    return describe(((file, int(line)) for file, line in found), with_code)


def running_frames() -> Iterator[FrameType]:
    """The frames inside the model, innermost first. There are none while no model runs."""
    frames = []
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code not in _ENTRY_CODES:
        frames.append(frame)
        frame = frame.f_back
    return iter(frames if frame else [])


def calling_user_frame() -> FrameType | None:
    """The frame that has called the running function of PyTorch's, if that frame is the user's."""
    for frame in running_frames():
        code = frame.f_code
        is_dispatch = code.co_name in ("__torch_function__", "handle_torch_function", "__format__", "__repr__")
        if not (is_dispatch or code.co_filename.startswith(_OWN_FOLDER) or _is_standard(code.co_filename)):
            return frame if is_users(code.co_filename) else None
    return None


def model_frames() -> list[Location]:
    """The places of the calling frames, from the model's `forward` inwards."""
    return [(frame.f_code.co_filename, frame.f_lineno) for frame in running_frames()][::-1]

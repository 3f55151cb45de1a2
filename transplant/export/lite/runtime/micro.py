"""Runs a .tflite file in TFLite Micro's own interpreter. These functions are called through `isolated`.

One file is open at a time, and keeps its state from call to call. The validation uses them for `--target micro`. The
*arena* is the one block of memory in which that interpreter places all tensors and its own records.
"""

import re
from typing import Any

import numpy as np
from tflite_micro.python.tflite_micro.runtime import Interpreter

from transplant._support.native_log import native_log
from transplant.export.lite.runtime.interpreter import PortDetails, from_port, to_port

_MAX_ARENA = 2**28  # bytes
_open_files: list[Interpreter] = []  # at most one


def arena_in_use(content: bytes, arena: int = _MAX_ARENA) -> int:
    """Load a file into an arena of this many bytes, and return how many of them the interpreter says that it uses.

    The interpreter needs more than that while it plans the memory, and may crash in an arena that lacks it.

    Raises:
        RuntimeError: If the interpreter refuses the file. The message is the interpreter's log.
    """
    with native_log() as log:
        try:
            Interpreter.from_bytes(content, arena_size=arena).print_allocations()
        except RuntimeError as problem:
            raise RuntimeError(" ".join(log().split()) or str(problem)) from problem
        (used,) = re.findall(r"Arena allocation total (\d+) bytes", log())
    return int(used)


def open_file(content: bytes, arena: int) -> None:
    """Open a file in an arena of this many bytes, in place of the open one."""
    _open_files[:] = [Interpreter.from_bytes(content, arena_size=arena)]


def close_file() -> None:
    _open_files.clear()


def run(arrays: list[np.ndarray], count: int) -> list[np.ndarray]:
    """Run the open file on one array for each input, and return its first `count` outputs."""
    (model,) = _open_files
    for index, array in enumerate(arrays):
        model.set_input(to_port(array, _as_litert_port(model.get_input_details(index))), index)
    model.invoke()
    ports = [_as_litert_port(model.get_output_details(index)) for index in range(count)]
    return [from_port(np.array(model.get_output(index)), port) for index, port in enumerate(ports)]


def _as_litert_port(details: dict[str, Any]) -> PortDetails:
    """Translate this interpreter's description of an input or output into LiteRT's."""
    scales = details["quantization_parameters"]["scales"]
    zero_points = details["quantization_parameters"]["zero_points"]
    quantization = (float(scales[0]), int(zero_points[0])) if len(scales) else (0.0, 0)
    return {"dtype": details["dtype"], "quantization": quantization}

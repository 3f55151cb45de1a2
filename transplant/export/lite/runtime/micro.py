"""Runs a file in TFLite Micro's own interpreter. It is called through `isolated`."""

import re
from typing import Any

import numpy as np
from tflite_micro.python.tflite_micro.runtime import Interpreter

from transplant._support.native_log import native_log
from transplant.export.lite.runtime.interpreter import from_port, to_port

_MAX_ARENA = 2**28
_OPEN: list[Interpreter] = []  # the latest file, which keeps its state from call to call


def _port(details: dict[str, Any]) -> dict[str, Any]:
    scales, zeros = (details["quantization_parameters"][name] for name in ("scales", "zero_points"))
    return {"dtype": details["dtype"], "quantization": (float(scales[0]), int(zeros[0])) if len(scales) else (0, 0)}


def arena_in_use(content: bytes, arena: int = _MAX_ARENA) -> int:
    """By the interpreter's own record. It needs more while it plans, and may crash where it lacks that."""
    with native_log() as log:
        try:
            Interpreter.from_bytes(content, arena_size=arena).print_allocations()
        except RuntimeError as problem:
            raise RuntimeError(" ".join(log().split()) or str(problem)) from problem
        (used,) = re.findall(r"Arena allocation total (\d+) bytes", log())
    return int(used)


def open_file(content: bytes, arena: int) -> None:
    _OPEN[:] = [Interpreter.from_bytes(content, arena_size=arena)]


def close_file() -> None:
    _OPEN.clear()


def run(arrays: list[np.ndarray], count: int) -> list[np.ndarray]:
    """Runs the open file, and returns that many outputs."""
    (model,) = _OPEN
    for place, array in enumerate(arrays):
        model.set_input(to_port(array, _port(model.get_input_details(place))), place)
    model.invoke()
    return [
        from_port(np.array(model.get_output(place)), _port(model.get_output_details(place))) for place in range(count)
    ]

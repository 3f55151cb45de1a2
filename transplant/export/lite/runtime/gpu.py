"""Runs a file on LiteRT's GPU accelerator. These functions are called through `isolated`."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ai_edge_litert.compiled_model import CompiledModel
from ai_edge_litert.hardware_accelerator import HardwareAccelerator
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from ai_edge_litert.options import GpuOptions, Options

from transplant._support.native_log import native_log
from transplant.export.lite.runtime.interpreter import from_port, to_port

Arrays = dict[str, np.ndarray]


class Opened(NamedTuple):
    has_driver: bool
    rejections: list[str]  # the accelerator's reasons, if it did not take all of the file


_OPEN: list[tuple[CompiledModel, Interpreter]] = []  # the latest file, with an interpreter that describes its ports


def open_file(path: Path, is_half: bool) -> Opened:
    close_file()
    # The GPU alone: beside the CPU, what XNNPACK takes also counts as accelerated.
    options = Options(hardware_accelerators=HardwareAccelerator.GPU, gpu_options=GpuOptions(enforce_f32=not is_half))
    with native_log() as log:
        try:
            model = CompiledModel.from_file(str(path), options=options)
        except RuntimeError:
            has_driver = "Selected adapter" in log()
            return Opened(has_driver, _reasons(log()) if has_driver else [])
    plain = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    _OPEN.append((model, Interpreter(str(path), experimental_op_resolver_type=plain)))
    return Opened(True, [])


def run(key: str, arrays: Arrays) -> Arrays:
    """Runs one signature of the open file."""
    ((model, interpreter),) = _OPEN
    ports = interpreter.get_signature_runner(key)
    taken, given = ports.get_input_details(), ports.get_output_details()
    inputs = {name: model.create_input_buffer_by_name(key, name) for name in taken}
    outputs = {name: model.create_output_buffer_by_name(key, name) for name in given}
    for name, port in taken.items():
        inputs[name].write(to_port(arrays[name], port))
    model.run_by_name(key, inputs, outputs)
    read = {name: outputs[name].read(int(np.prod(port["shape"])), port["dtype"]) for name, port in given.items()}
    return {name: from_port(read[name].reshape(port["shape"]), port) for name, port in given.items()}


def close_file() -> None:
    _OPEN.clear()


def _reasons(log: str) -> list[str]:
    operators = re.findall(r"^(?!INFO|WARNING|ERROR|VERBOSE)[A-Z_0-9]+: .*", log, re.MULTILINE)
    errors = re.findall(r"^(?:ERROR: |E\d{4} )(.*)", log, re.MULTILINE)
    return list(dict.fromkeys(operators)) or errors[:2] or ["It gives no reason."]

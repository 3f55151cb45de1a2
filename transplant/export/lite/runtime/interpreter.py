"""Runs .tflite files. LiteRT can abort its process, so these functions are called through `isolated`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType, SignatureRunner

from transplant.export.ir.graph import Shape
from transplant.export.lite.serialize.summary import operators

Ports = tuple[dict[str, tuple[Shape, str]], list[str]]  # each input's shape and dtype, and the outputs' names
# The signatures of the latest file, which stays as an app would keep it.
_OPEN: dict[Path, dict[str, Callable[..., dict[str, np.ndarray]]]] = {}


def open_file(path: Path) -> dict[str, Ports]:
    close_file()
    interpreter = Interpreter(str(path))
    signatures = {key: interpreter.get_signature_runner(key) for key in interpreter.get_signature_list()}
    _OPEN[path] = dict(signatures)
    if any(name.startswith("Flex") for name, _, _ in operators(np.memmap(path, mode="r"))):
        from transplant.export.lite.runtime.flex import flex_signature

        _OPEN[path] = {key: flex_signature(path.read_bytes(), key) for key in signatures}
    return {key: (inputs_of(one), list(one.get_output_details())) for key, one in signatures.items()}


def inputs_of(signature: SignatureRunner) -> dict[str, tuple[Shape, str]]:
    return {
        name: (tuple(None if size < 0 else int(size) for size in detail["shape_signature"]), detail["dtype"].__name__)
        for name, detail in signature.get_input_details().items()
    }


def run_file(path: Path, key: str, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    if path not in _OPEN:
        open_file(path)
    run = _OPEN[path][key]
    if not isinstance(run, SignatureRunner):
        return run(**inputs)
    taken, given = run.get_input_details(), run.get_output_details()
    results = run(**{name: to_port(x, taken[name]) for name, x in inputs.items()})
    return {name: from_port(y, given[name]) for name, y in results.items()}


def to_port(array: np.ndarray, port: dict[str, Any]) -> np.ndarray:
    """As an app must round it, where the input is quantized."""
    scale, zero = port["quantization"]
    if scale:
        array = np.clip(np.rint(array / scale) + zero, np.iinfo(port["dtype"]).min, np.iinfo(port["dtype"]).max)
    return np.asarray(array, port["dtype"], order="C")


def from_port(array: np.ndarray, port: dict[str, Any]) -> np.ndarray:
    scale, zero = port["quantization"]
    return (array.astype("float32") - zero) * np.float32(scale) if scale else array


def close_file() -> None:
    _OPEN.clear()


def transparent(content: bytes) -> Interpreter:
    """An interpreter in which no tensor's memory is used again, so that all can be read after a run."""
    return Interpreter(
        model_content=content,
        experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
        experimental_preserve_all_tensors=True,
    )


def invoke(interpreter: Interpreter, arrays: Sequence[np.ndarray]) -> None:
    """Runs an interpreter on inputs given by position."""
    indices = [detail["index"] for detail in interpreter.get_input_details()]
    for index, array in zip(indices, arrays, strict=True):
        interpreter.resize_tensor_input(index, np.array(array.shape, "int32"))
    interpreter.allocate_tensors()
    for port, array in zip(interpreter.get_input_details(), arrays, strict=True):
        interpreter.set_tensor(port["index"], to_port(array, port))
    interpreter.invoke()

"""Runs the signatures of a fixed cache in LiteRT's `CompiledModel`, which updates that cache in place.

The interpreter's Python API copies every input and output, so each token would copy the whole cache three times. Here
one buffer is bound to both the input `x` and the output `x_next`, and a token writes only its own position.
"""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ai_edge_litert.compiled_model import CompiledModel
from ai_edge_litert.options import CpuOptions, Options
from ai_edge_litert.tensor_buffer import TensorBuffer

_ALIGNMENT = 64  # LiteRT takes a caller's memory only at such an address. XNNPACK may read this far past its end.


class SharedArray(NamedTuple):
    """The same memory, as NumPy and as LiteRT see it."""

    array: np.ndarray
    buffer: TensorBuffer


def shared_zeros(shape: tuple[int, ...], dtype: str) -> SharedArray:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + 2 * _ALIGNMENT, "uint8")
    start = -memory.ctypes.data % _ALIGNMENT
    array = memory[start : start + size].view(dtype).reshape(shape)
    return SharedArray(array, TensorBuffer.create_from_host_memory(array))


class _BoundInput(NamedTuple):
    """The buffer of an input, and the array that was last written to it."""

    buffer: TensorBuffer
    array: np.ndarray


class BufferedModel:
    """A .tflite file, or its content, in LiteRT's `CompiledModel`, on the CPU."""

    def __init__(self, file: Path | bytes, threads: int) -> None:
        options = Options(cpu_options=CpuOptions(num_threads=threads))
        if isinstance(file, bytes):
            self._model = CompiledModel.from_buffer(file, options=options)
        else:
            self._model = CompiledModel.from_file(str(file), options=options)
        self._output_names = {key: ports["outputs"] for key, ports in self._model.get_signature_list().items()}
        self._inputs: dict[tuple[str, str], _BoundInput] = {}  # by the signature's key and the input's name
        self._logits: dict[str, SharedArray] = {}  # by the signature's key

    def run(self, key: str, inputs: Mapping[str, np.ndarray], state: Mapping[str, SharedArray]) -> np.ndarray | None:
        """Runs a signature, which updates `state`, and returns its logits if it has any.

        An input is written to the runtime only if it is another array than in the last call. So an encoder's output is
        written once, and the caller must not change an array in place.
        """
        buffers = {name: self._buffer_with(key, name, array) for name, array in inputs.items()}
        buffers |= {name: shared.buffer for name, shared in state.items()}
        outputs = {
            name: (self._logits_of(key) if name == "logits" else state[name.removesuffix("_next")]).buffer
            for name in self._output_names[key]
        }
        self._model.run_by_name(key, buffers, outputs)
        return self._logits_of(key).array.copy() if "logits" in outputs else None

    def _buffer_with(self, key: str, name: str, array: np.ndarray) -> TensorBuffer:
        bound = self._inputs.get((key, name))
        if bound is not None and bound.array is array:
            return bound.buffer
        if bound is not None and bound.array.shape == array.shape:
            buffer = bound.buffer
        else:
            self._model.resize_input_tensor_by_name(key, name, array.shape, strict=False)
            buffer = self._model.create_input_buffer_by_name(key, name)
        buffer.write(array)
        self._inputs[key, name] = _BoundInput(buffer, array)
        return buffer

    def _logits_of(self, key: str) -> SharedArray:
        if key not in self._logits:
            shape = self._model.get_output_tensor_details(key)["logits"]["shape"]
            self._logits[key] = shared_zeros(tuple(shape), "float32")
        return self._logits[key]

"""Opens a .tflite file or a SavedModel in this process, as an app would, and gives its signatures and metadata."""

import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from transplant._support.quiet import quiet
from transplant.errors import TransplantError
from transplant.export.runner import error_cause

_MAX_THREADS = 8  # More threads do not help, because a token then waits for memory.


class ServedSignature(NamedTuple):
    """One entry point of a file, such as `decode`. `run` takes the inputs by name, and returns the outputs by name."""

    inputs: dict[str, tuple[tuple[int | None, ...], str]]  # the shape and dtype of each
    run: Callable[..., Mapping[str, np.ndarray]]


class ServedFile(NamedTuple):
    """An open file: its signatures and its metadata entries, both by name."""

    signatures: dict[str, ServedSignature]
    metadata: dict[str, bytes]


def open_served(path: Path) -> ServedFile:
    """Opens a .tflite file or a SavedModel folder. The file that was opened last is reused until it changes.

    Raises:
        TransplantError: There is no such file, or it cannot be loaded.
    """
    file = path / "saved_model.pb" if os.path.isdir(path) else path
    if not os.path.isfile(file):
        raise TransplantError(f"There is no .tflite file or SavedModel folder {path}.")
    try:
        with quiet():
            return _open_cached(path.resolve(), file.stat().st_mtime_ns, file.stat().st_ino)
    except (ValueError, OSError, RuntimeError) as problem:
        raise TransplantError(f"Cannot load '{path.name}': {error_cause(problem)}") from problem


def close_served() -> None:
    """Closes the file that is kept open. Saving calls this first, because Windows cannot replace an open file."""
    _open_cached.cache_clear()


@functools.lru_cache(maxsize=1)
def _open_cached(path: Path, *version: int) -> ServedFile:
    """Opens the file. `version` holds its modification time and inode, and serves only as part of the cache's key."""
    return _open_saved_model(path) if path.is_dir() else _open_tflite(path)


def _open_tflite(path: Path) -> ServedFile:
    from ai_edge_litert import schema_py_generated as schema
    from ai_edge_litert.interpreter import Interpreter

    from transplant.export.lite.runtime.interpreter import inputs_of

    interpreter = Interpreter(str(path), num_threads=min(os.cpu_count() or 1, _MAX_THREADS))
    runners = {key: interpreter.get_signature_runner(key) for key in interpreter.get_signature_list()}
    model = schema.Model.GetRootAs(np.memmap(path, mode="r"))
    entries = map(model.Metadata, range(model.MetadataLength()))
    return ServedFile(
        {key: ServedSignature(inputs_of(runner), runner) for key, runner in runners.items()},
        {entry.Name().decode(): bytes(model.Buffers(entry.Buffer()).DataAsNumpy()) for entry in entries},
    )


def _open_saved_model(path: Path) -> ServedFile:
    import tensorflow as tf

    def wrap_signature(key: str) -> ServedSignature:
        def run(**inputs: np.ndarray) -> Mapping[str, tf.Tensor]:
            return dict(module.signatures[key](**{name: tf.convert_to_tensor(x) for name, x in inputs.items()}))

        specs = module.signatures[key].structured_input_signature[1]
        return ServedSignature({name: (tuple(spec.shape), spec.dtype.name) for name, spec in specs.items()}, run)

    module = tf.saved_model.load(str(path))
    metadata = {name: variable.numpy() for name, variable in getattr(module, "metadata", {}).items()}
    return ServedFile({key: wrap_signature(key) for key in module.signatures}, metadata)

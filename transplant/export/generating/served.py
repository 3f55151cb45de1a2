"""A file's signatures and metadata, opened in this process as an app would."""

import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from transplant._support.quiet import quiet
from transplant.errors import TransplantError
from transplant.export.runner import cause

_MAX_THREADS = 8  # beyond that, a token waits for memory
Arrays = Mapping[str, np.ndarray]


class Step(NamedTuple):
    inputs: dict[str, tuple[tuple[int | None, ...], str]]  # shapes and dtypes
    run: Callable[..., Arrays]


class Served(NamedTuple):
    steps: dict[str, Step]
    metadata: dict[str, bytes]


def served(path: Path) -> Served:
    """The latest file stays open, until it changes."""
    file = path / "saved_model.pb" if os.path.isdir(path) else path
    if not os.path.isfile(file):
        raise TransplantError(f"There is no .tflite file or SavedModel folder {path}.")
    try:
        with quiet():
            return _opened(path.resolve(), file.stat().st_mtime_ns, file.stat().st_ino)
    except (ValueError, OSError, RuntimeError) as problem:
        raise TransplantError(f"Cannot load '{path.name}': {cause(problem)}") from problem


def close_served() -> None:
    """Windows replaces no file that is open."""
    _opened.cache_clear()


@functools.lru_cache(maxsize=1)
def _opened(path: Path, *version: int) -> Served:
    return _saved_model(path) if path.is_dir() else _tflite(path)


def _tflite(path: Path) -> Served:
    from ai_edge_litert import schema_py_generated as schema
    from ai_edge_litert.interpreter import Interpreter

    from transplant.export.lite.runtime.interpreter import inputs_of

    interpreter = Interpreter(str(path), num_threads=min(os.cpu_count() or 1, _MAX_THREADS))
    runners = {key: interpreter.get_signature_runner(key) for key in interpreter.get_signature_list()}
    model = schema.Model.GetRootAs(np.memmap(path, mode="r"))
    entries = map(model.Metadata, range(model.MetadataLength()))
    return Served(
        {key: Step(inputs_of(runner), runner) for key, runner in runners.items()},
        {entry.Name().decode(): bytes(model.Buffers(entry.Buffer()).DataAsNumpy()) for entry in entries},
    )


def _saved_model(path: Path) -> Served:
    import tensorflow as tf

    def step(key: str) -> Step:
        def run(**given: np.ndarray) -> Any:
            return module.signatures[key](**{name: tf.convert_to_tensor(x) for name, x in given.items()})

        specs = module.signatures[key].structured_input_signature[1]
        return Step({name: (tuple(spec.shape), spec.dtype.name) for name, spec in specs.items()}, run)

    module = tf.saved_model.load(str(path))
    metadata = {name: variable.numpy() for name, variable in getattr(module, "metadata", {}).items()}
    return Served({key: step(key) for key in module.signatures}, metadata)

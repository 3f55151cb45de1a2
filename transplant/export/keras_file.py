""".keras and .h5: the trainable model as it is."""

import tempfile
import zipfile
from pathlib import Path
from typing import Any

import keras
import numpy as np

import transplant.layers  # noqa: F401 (registers the custom layers)
from transplant.export.options import Options
from transplant.export.runner import Runner, require_names


def write(model: Any, path: Path, options: Options) -> list[str]:
    model.save(path)
    return []


def load(path: Path, input_names: list[str], output_names: list[str]) -> Runner:
    with tempfile.TemporaryDirectory() as folder:
        if path.suffix == ".keras" and _is_uncompressed_archive(path):
            # From an archive, Keras first reads all weights into memory; from a folder, one at a time.
            with zipfile.ZipFile(path) as archive:
                archive.extractall(folder)
            path = Path(folder)
        return runner_of(keras.saving.load_model(path, compile=False), input_names, output_names)


def _is_uncompressed_archive(path: Path) -> bool:
    """As Keras writes it, so that unpacking takes no more room than the file."""
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        fits = sum(member.file_size for member in archive.infolist()) <= path.stat().st_size
        return fits and "config.json" in archive.namelist()


def runner_of(model: Any, input_names: list[str], output_names: list[str]) -> Runner:
    own_inputs, own_outputs = [x.name for x in model.inputs], list(model.output_names)
    require_names("input", input_names, own_inputs)
    require_names("output", output_names, own_outputs)
    # One layer can give several outputs, which then share its name.
    order = range(len(own_outputs)) if output_names == own_outputs else list(map(own_outputs.index, output_names))

    def run(arrays: list[np.ndarray]) -> list[Any]:
        inputs = [keras.ops.convert_to_tensor(arrays[input_names.index(name)]) for name in own_inputs]
        outputs = keras.tree.flatten(model(keras.tree.pack_sequence_as(model.input, inputs), training=False))
        return [outputs[index].numpy() for index in order]

    return Runner(run, [tuple(model.inputs[own_inputs.index(name)].shape) for name in input_names], model)

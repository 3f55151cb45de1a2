""".keras and .h5: the trainable model as it is."""

import json
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import h5py
import keras

import transplant.layers  # noqa: F401 (registers the custom layers)
from transplant._support.files import temporary_folder
from transplant._support.stamps import stamp_binary
from transplant.export.options import Names, Signature
from transplant.export.runner import Runner, keras_runner

# Arguments that Keras 3.8 rejects, at the values that change nothing.
_NEWER_DEFAULTS = [
    *((name, None) for name in ("input_axes", "output_axes", "quantization_config", "lora_alpha", "output_padding")),
    *{"renorm": False, "renorm_clipping": None, "renorm_momentum": 0.99, "optional": False}.items(),
    *{"ragged": False, "use_gate": False, "sliding_window": None, "antialias": False}.items(),
]


def write(path: Path, signature: Signature) -> list[list[str]]:
    if path.suffix != ".keras":
        signature.model.save(path)
        with h5py.File(path, "r+") as file:
            file.attrs["model_config"] = _for_older_keras(file.attrs["model_config"])
        return [[]]
    # For an archive, Keras would first copy all weights in memory.
    with tempfile.TemporaryDirectory(dir=path.parent) as folder, zipfile.ZipFile(path, "w") as archive:
        signature.model.save(folder, zipped=False)
        config = Path(folder, "config.json")
        config.write_text(_for_older_keras(config.read_text(encoding="utf-8")), encoding="utf-8")
        for file in sorted(filter(Path.is_file, Path(folder).rglob("*"))):
            archive.write(file, file.relative_to(folder))
    stamp_binary(path)
    return [[]]


def _for_older_keras(config: str) -> str:
    def without_newer(thing: dict[str, Any]) -> dict[str, Any]:
        name = str(thing.get("class_name"))
        if isinstance(thing.get("config"), dict) and (hasattr(keras.layers, name) or hasattr(keras.initializers, name)):
            thing["config"] = {key: one for key, one in thing["config"].items() if (key, one) not in _NEWER_DEFAULTS}
        return thing

    return json.dumps(json.loads(config, object_hook=without_newer))


def load(path: Path, names: Names, key: str) -> Runner:
    with temporary_folder(f"an unpacked copy of {path.name}") as folder:
        if path.suffix == ".keras" and _is_uncompressed_archive(path):
            # From an archive, Keras first reads all weights into memory; from a folder, one at a time.
            with zipfile.ZipFile(path) as archive:
                archive.extractall(folder)
            path = folder
        return keras_runner(keras.saving.load_model(path, compile=False), *names)


def _is_uncompressed_archive(path: Path) -> bool:
    """As Keras writes it, so that unpacking takes no more room than the file."""
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        fits = sum(member.file_size for member in archive.infolist()) <= path.stat().st_size
        return fits and "config.json" in archive.namelist()

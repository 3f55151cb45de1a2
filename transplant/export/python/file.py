""".py: the module and the weights beside it."""

import types
from pathlib import Path
from types import ModuleType

import keras

from transplant._support.stamps import stamp_binary, stamped
from transplant.errors import TransplantError
from transplant.export.options import Names, Signature
from transplant.export.python import is_generated, weights_beside
from transplant.export.python.module import module_text
from transplant.export.runner import Runner, keras_runner


def write(path: Path, signature: Signature) -> list[list[str]]:
    model = signature.model
    path.write_text(stamped(module_text(model)), encoding="utf-8")
    # Keras files weights under the layers' classes and order, so the module's own model must save them.
    twin = _executed(path).build_model()
    _copy_weights(model, twin)
    twin.save_weights(weights_beside(path))
    stamp_binary(weights_beside(path))
    return [[f"Its weights are in {weights_beside(path).name}."]]


def load(path: Path, names: Names, key: str) -> Runner:
    if not is_generated(path):
        raise TransplantError(f"{path} does not begin as the source that transplant writes does, so it is not run.")
    if not weights_beside(path).is_file():
        raise TransplantError(f"{path} needs its weights, {weights_beside(path).name}, beside it.")
    return keras_runner(_executed(path).load_model(), *names)


def _executed(path: Path) -> ModuleType:
    """An import would leave a __pycache__ folder behind."""
    module = types.ModuleType("generated_model")
    module.__file__ = str(path)
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def _copy_weights(model: keras.Model, twin: keras.Model) -> None:
    twins = {layer.name: layer for layer in twin.layers}
    for layer in model.layers:
        if isinstance(layer, keras.Model):
            _copy_weights(layer, twins[layer.name])
        elif hasattr(layer, "bodies"):
            for key, body in layer.bodies.items():
                _copy_weights(body, twins[layer.name].bodies[key])
        elif layer.weights:
            twins[layer.name].set_weights(layer.get_weights())

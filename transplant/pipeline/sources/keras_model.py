"""The road from any Keras model to checked files. It needs no PyTorch."""

import contextlib
import itertools
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import keras
import numpy as np

from transplant._support.array_files import ArrayFile
from transplant._support.keras_private import calls_in, inner_layers
from transplant._support.trees import as_list
from transplant.errors import TransplantError
from transplant.export.options import SERVING, Names, Wishes
from transplant.export.runner import fits, names_of
from transplant.parity.keras_judge import KerasJudge
from transplant.parity.noise import Arrays
from transplant.pipeline.saving.calibration import read_samples
from transplant.pipeline.saving.save import Part, Saving
from transplant.pipeline.validation.validator import Checker
from transplant.report.report import Port, Report


def export_keras(
    model: keras.Model,
    paths: Sequence[Path],
    wishes: Wishes,
    examples: Sequence[tuple[str, object]],
    calibration: Sequence[object] | str | os.PathLike[str],
    read: Sequence[Path] = (),
    seed: int = 0,
    tolerance: float | None = None,
) -> Report:
    """`examples` are labelled inputs to check on."""
    if not isinstance(model, keras.Model):
        raise TransplantError(
            f"Expected a keras.Model, not {type(model).__name__}. For a PyTorch module, use `convert`."
        )
    if not calls_in(model):
        raise TransplantError(
            "The model does not declare its inputs. Wrap it: x = keras.Input(...); keras.Model(x, model(x))."
        )
    given = [(label, _arrays(model, label, example)) for label, example in examples]
    if isinstance(calibration, str | os.PathLike):
        shapes = {x.name: tuple(size or 1 for size in x.shape) for x in model.inputs}
        calibration = read_samples(Path(calibration), shapes, {})
    samples = [_arrays(model, "calibration", sample) for sample in calibration]
    if samples and not given:
        free = [x[:1] if port.shape[:1] == (None,) else x for x, port in zip(samples[0], model.inputs, strict=True)]
        given = [("the example", free)]
    if wishes.is_static and not given and any(None in x.shape[1:] for x in model.inputs):
        raise TransplantError(
            "--static needs the sizes of the free axes. Give an example: `example_inputs`, or --inputs."
        )
    with in_full_precision(model) as was_mixed:
        judge, names = KerasJudge(model, given, seed, tolerance), names_of(model)
        if wishes.stateful and given and (count := _state_count(names)):
            judge.follow_state(count)
        elif wishes.stateful:
            raise TransplantError(
                "--stateful needs a model whose last inputs each have an output NAME_next, in the same order, and an "
                "example that holds their starting values: `example_inputs`, or --inputs."
            )
        ports = [
            Port(role, name, x.dtype, tuple(x.shape), ())
            for role, tensors, own in zip(("input", "output"), (model.inputs, model.outputs), names, strict=True)
            for x, name in zip(tensors, own, strict=True)
        ]
        notes = ["The model is in mixed precision. It is exported, and compared, in float32."] * was_mixed
        checker = Checker(judge, Report("the Keras model", ports, list, notes=notes), names)
        weight_bytes = 4 * sum(math.prod(weight.shape) for weight in model.weights)
        Saving({SERVING: Part(checker, samples)}, paths, wishes, read, weight_bytes).run()
    return checker.report


def _state_count(names: Names) -> int:
    pairs = zip(names.inputs[:0:-1], names.outputs[:0:-1], strict=False)
    return len(list(itertools.takewhile(lambda pair: pair[1] == f"{pair[0]}_next", pairs)))


def read_inputs(path: Path, model: keras.Model) -> Arrays:
    arrays = ArrayFile(path)
    return [arrays.take(x.name, f"input_{place}") for place, x in enumerate(model.inputs)]


@contextlib.contextmanager
def in_full_precision(model: keras.Model) -> Iterator[bool]:
    """Says whether that changes anything."""
    mixed = {layer: layer.dtype_policy for layer in inner_layers(model) if layer.dtype_policy.name.startswith("mixed_")}
    try:
        for layer in mixed:
            layer.dtype_policy = layer.variable_dtype
        yield bool(mixed)
    finally:
        for layer, policy in mixed.items():
            layer.dtype_policy = policy


def _arrays(model: keras.Model, origin: str, sample: object) -> Arrays:
    ports = model.inputs
    if isinstance(sample, Mapping) and set(sample) != {x.name for x in ports}:
        raise TransplantError(f"{origin}: The model takes {[x.name for x in ports]}, not {list(sample)}.")
    arrays = list(map(np.asarray, [sample[x.name] for x in ports] if isinstance(sample, Mapping) else as_list(sample)))
    if not fits(shapes := [x.shape for x in arrays], declared := [x.shape for x in ports]):
        raise TransplantError(f"{origin}: The model takes inputs of shapes {declared}, not {shapes}. Use Keras' axes.")
    typed = [x.astype(port.dtype) for x, port in zip(arrays, ports, strict=True)]
    for x, own, port in zip(arrays, typed, ports, strict=True):
        if own.dtype.kind in "biu" and not np.array_equal(x, own):
            raise TransplantError(f"{origin}: '{port.name}' is {x.dtype}, but the model takes {port.dtype}.")
    return typed

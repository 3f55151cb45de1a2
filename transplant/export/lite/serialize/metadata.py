"""The standard metadata that MediaPipe and Android Studio read: how a picture is prepared, and the classes' names."""

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

import flatbuffers
import numpy as np

from transplant.errors import TransplantError
from transplant.export.ir.graph import InferenceGraph, OpValue
from transplant.export.options import Pixels, Signature

Table: TypeAlias = dict[int, "Field"]  # by each field's place in metadata_schema.fbs
Field: TypeAlias = "int | str | np.ndarray | Table | list[Table]"
_LABELS = "labels.txt"
_FEATURES, _IMAGE, _NORMALIZATION, _AXIS_LABELS = 1, 2, 1, 2  # of the schema's unions and enums


def task_metadata(graph: InferenceGraph, signature: Signature) -> tuple[dict[str, bytes], list[str]]:
    """With lines for the report."""
    options, (inputs, outputs) = signature.options, signature.outer_names
    if options.labels is None and not options.pixels:
        return {}, []
    taken = [
        _input(name, x, options.pixels.get(place))
        for place, (name, x) in enumerate(zip(inputs, graph.inputs, strict=False))
    ]
    given: list[Table] = [{0: name, 3: {0: _FEATURES, 1: {}}} for name in outputs]
    lines = [
        f"The metadata does not say how to prepare '{name}': a config's `preprocess` would."
        for name, x, table in zip(inputs, graph.inputs, taken, strict=False)
        if x.rank == 4 and 4 not in table
    ]
    if options.labels is not None and any(len({*one.mean}) + len({*one.std}) > 2 for one in options.pixels.values()):
        lines.append("MediaPipe does not normalize each channel apart. A config's `preprocess` puts that in the model.")
    if options.labels is not None:
        _of_classes(given, graph.outputs, options.labels)[6] = [{0: _LABELS, 2: _AXIS_LABELS}]
    builder = flatbuffers.Builder()
    builder.Finish(_packed(builder, {0: signature.model.name, 3: [{2: taken, 3: given}], 7: "1.0.0"}), b"M001")
    return {"TFLITE_METADATA": bytes(builder.Output())}, lines


def append_labels(path: Path, labels: Sequence[str]) -> None:
    """The standard puts them in a zip archive at the file's end."""
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(zipfile.ZipInfo(_LABELS), "".join(f"{label}\n" for label in labels))


def _input(name: str, x: OpValue, pixels: Pixels | None) -> Table:
    # An app hands an integer input its pixels as they are.
    if pixels is None or x.rank != 4 or x.shape[-1] not in (1, 3) or (x.dtype != "float32" and pixels != Pixels()):
        return {0: name, 3: {0: _FEATURES, 1: {}}}
    numbers: Table = {0: np.array(pixels.mean, "float32"), 1: np.array(pixels.std, "float32")}
    return {0: name, 3: {0: _IMAGE, 1: {0: 1 if x.shape[-1] == 3 else 2}}, 4: [{0: _NORMALIZATION, 1: numbers}]}


def _of_classes(tables: list[Table], outputs: list[OpValue], labels: Sequence[str]) -> Table:
    for table, y in zip(tables, outputs, strict=False):
        if y.rank and y.shape[-1] == len(labels):
            return table
    raise TransplantError(
        f"There are {len(labels)} labels, but no output ends in an axis of that length: {[y.shape for y in outputs]}."
    )


def _packed(builder: flatbuffers.Builder, field: Field) -> int:
    if isinstance(field, str):
        return int(builder.CreateString(field))
    if isinstance(field, np.ndarray):
        return int(builder.CreateNumpyVector(field))
    if isinstance(field, list):
        places = [_packed(builder, item) for item in field]
        builder.StartVector(4, len(places), 4)
        for place in reversed(places):
            builder.PrependUOffsetTRelative(place)
        return int(builder.EndVector())
    assert isinstance(field, dict)
    inner = {slot: _packed(builder, item) for slot, item in field.items() if not isinstance(item, int)}
    builder.StartObject(max(field, default=-1) + 1)
    for slot, item in field.items():
        (builder.PrependUOffsetTRelativeSlot if slot in inner else builder.PrependUint8Slot)(
            slot, inner.get(slot, item), 0
        )
    return int(builder.EndObject())

"""Writes a spec as YAML: one line a layer, defaults left out."""

import dataclasses
import json
import math
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from transplant._support import stamps
from transplant._support.files import check_destinations, seen_from, staging
from transplant.registry.values import Arguments
from transplant.spec.constants import is_large_constant
from transplant.spec.document import Plain, literal
from transplant.spec.model import VERSION, Block, Bounds, Input, Layer, Spec, next_of

_SAFE_UNQUOTED = re.compile(r"[\w$(][\w$./*+%() -]*(?<! )", re.ASCII)


class _Name(str):
    """Text in a place where the parser reads even `0` as text."""


def to_yaml(spec: Spec, arguments_of: Callable[[Layer], Arguments] = lambda layer: layer.arguments) -> str:
    def layer_fields(layer: Layer) -> Arguments:
        fields = {"name": layer.name and _Name(layer.name), "type": layer.type, "inputs": _names(layer.inputs)}
        ending = {"outputs": _names(layer.outputs), "repeat": layer.repeat}
        ending["layers"] = None if layer.layers is None else [layer_fields(inner) for inner in layer.layers]
        when = {} if layer.when is True else {"when": layer.when}
        bodies = {
            key: _given({"inputs": _names(body.inputs or None), "outputs": _names(body.outputs)})
            | {"layers": [layer_fields(inner) for inner in body.layers]}
            for key, body in layer.bodies.items()
        }
        return {**_given(fields), **arguments_of(layer), **when, **_given(ending), **bodies}

    def layer_lines(layers: list[Layer], indent: str) -> list[str]:
        lines = [f"{indent}layers:" + ("" if layers else " []")]
        for layer in layers:
            if not layer.bodies:
                lines.append(f"{indent}  - {_flow(layer_fields(layer))}")
                continue
            for place, (key, given) in enumerate(layer_fields(replace(layer, bodies={})).items()):
                lines.append(f"{indent}  {' ' if place else '-'} {key}: {_flow(given)}")
            for key, body in layer.bodies.items():
                lines += block_lines(key, body, indent + "    ", has_inputs=bool(body.inputs))
        return lines

    def block_lines(name: str, block: Block, indent: str = "  ", has_inputs: bool = True) -> list[str]:
        lines = [f"{indent}{_flow(_Name(name))}:", *[f"{indent}  inputs: {_flow(_names(block.inputs))}"] * has_inputs]
        if block.params:
            params = {key: "required" if default is ... else default for key, default in block.params.items()}
            lines.append(f"{indent}  params: {_flow(params)}")
        lines += layer_lines(block.layers, indent + "  ")
        return lines + ([f"{indent}  outputs: {_flow(_names(block.outputs))}"] if block.outputs else [])

    lines = [f"version: {VERSION}"]
    for key, source in (("source", spec.source), ("captured_from", spec.captured_from)):
        if source:
            lines.append(f"{key}: {_flow({name: value for name, value in vars(source).items() if value})}")
    if spec.plugins:
        lines.append(f"plugins: {_flow(spec.plugins)}")
    described = {name: _input_fields(given) | _state_fields(spec, name) for name, given in spec.inputs.items()}
    for section, names in (("inputs", [name for name in described if name not in spec.state]), ("state", spec.state)):
        lines += [f"{section}:", *(f"  {_flow(_Name(name))}: {_flow(described[name])}" for name in names)] * bool(names)
    if spec.blocks:
        lines += ["blocks:", *(line for name, block in spec.blocks.items() for line in block_lines(name, block))]
    if spec.layers or spec.outputs:
        lines += layer_lines(spec.layers, "")
    if spec.outputs:
        lines.append(f"outputs: {_flow(_outputs(spec))}")
    for key, patterns in (("ignore", spec.ignore), ("frozen", spec.frozen)):
        if patterns:
            lines.append(f"{key}: {_flow(patterns)}")
    if spec.tied:
        lines += ["tied:", *(f"  {_flow(key)}: {_flow(twin)}" for key, twin in spec.tied.items())]
    return "\n".join(lines) + "\n"


def save(spec: Spec, path: Path, force: bool) -> None:
    import numpy as np

    constants_path = path.with_suffix(".constants.npz")
    constants: dict[str, Any] = {}

    def arguments_of(layer: Layer) -> Arguments:
        given = layer.arguments
        if not is_large_constant(layer):
            return given
        key = f"constant_{len(constants)}"
        constants[key] = np.array(given["data"], given["dtype"])
        return {"file": constants_path.name, "key": key}

    text = to_yaml(_moved_to(spec, path.parent), arguments_of)
    check_destinations([path, constants_path], [], lambda _: False)
    stamps.check_replaceable(path, force)
    if constants:
        stamps.check_unnamed(constants_path, force, f"It would hold the constants of {path}: give that another name")
    with staging() as stage:
        stage(path).write_text(stamps.stamped(text), encoding="utf-8")
        if constants:
            np.savez_compressed(staged := stage(constants_path), **constants)
            stamps.stamp_binary(staged)


def _moved_to(spec: Spec, folder: Path) -> Spec:
    """The spec with the Python files that it names as paths from `folder`."""

    def moved(name: str) -> str:
        return seen_from(folder, str(spec.folder / name)) if name.endswith(".py") else name

    sources = {
        key: replace(source, model=moved(source.location) + source.model.removeprefix(source.location))
        for key in ("source", "captured_from")
        if (source := getattr(spec, key))
    }
    return replace(spec, plugins=list(map(moved, spec.plugins)), **sources)


def _given(fields: Arguments) -> Arguments:
    return {key: value for key, value in fields.items() if value is not None}


def _names(names: list[str] | None) -> list[str] | None:
    return None if names is None else [_Name(name) for name in names]


def _input_fields(described: Input) -> Arguments:
    def changed(thing: Input | Bounds, plain: object) -> Arguments:
        names = [field.name for field in dataclasses.fields(thing)]
        return {name: getattr(thing, name) for name in names if getattr(thing, name) != getattr(plain, name)}

    fields = {"shape": described.shape, **changed(described, Input(described.shape, list(described.shape)))}  # type: ignore[arg-type]
    if described.axes:
        fields["axes"] = {axis: changed(bounds, Bounds()) for axis, bounds in described.axes.items()}
    return fields


def _state_fields(spec: Spec, name: str) -> Arguments:
    if not (state := spec.state.get(name)):
        return {}
    return _given({"next": _Name(spec.outputs[next_of(name)].value), "start": state.start, "start_shape": state.shape})


def _outputs(spec: Spec) -> object:
    own = dict(list(spec.outputs.items())[: len(spec.outputs) - len(spec.state)])
    if all(name == output.value and not output.layout for name, output in own.items()):
        return _names(list(own))
    return {
        name: {"from": _Name(output.value), "layout": output.layout} if output.layout else _Name(output.value)
        for name, output in own.items()
    }


def _flow(thing: object) -> str:
    if isinstance(thing, dict):
        return "{" + ", ".join(f"{_flow(_Name(key))}: {_flow(value)}" for key, value in thing.items()) + "}"
    if isinstance(thing, list | tuple):
        return "[" + ", ".join(map(_flow, thing)) + "]"
    if isinstance(thing, str):
        read = literal(Plain(thing))
        stays_text = read == thing or (isinstance(thing, _Name) and read is not None)
        if stays_text and _SAFE_UNQUOTED.fullmatch(thing):
            return str(thing)
        return re.sub(r"[^ -~]", lambda found: f"\\U{ord(found[0]):08x}", json.dumps(thing, ensure_ascii=False))
    if isinstance(thing, float) and not math.isfinite(thing):
        return repr(thing).replace("inf", ".inf").replace("nan", ".nan")
    return json.dumps(thing)

"""The JSON Schema of a spec, derived from the registry, so that editors complete types and arguments."""

import inspect
from typing import Any, Literal, get_args, get_origin

from transplant import registry
from transplant.registry import Form
from transplant.registry.control import BODY_KEYS
from transplant.registry.dtypes import DTYPE_ALIASES, DTYPES
from transplant.registry.layout import Layout
from transplant.spec.arguments import choices, describe
from transplant.spec.calls import spec_arguments
from transplant.spec.model import VERSION
from transplant.spec.parse import LAYER_KEYS

_TYPES = {int: "integer", float: "number", bool: "boolean", type(None): "null"}
_NAME = {"type": ["string", "number"]}
_NAMES = {"anyOf": [_NAME, {"type": "array", "items": _NAME}]}
_SIZE = {"type": "integer", "minimum": 0}
_LAYERS = {"type": "array", "items": {"$ref": "#/definitions/layer"}}


def _object(required: tuple[str, ...] = (), **properties: object) -> dict[str, object]:
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}


def _source(**more: object) -> dict[str, object]:
    return {
        "anyOf": [{"type": "string"}, _object(("model",), model={"type": "string"}, args={"type": "object"}, **more)]
    }


def _by_name(value: object) -> dict[str, object]:
    return {"type": "object", "additionalProperties": value}


def _argument(annotation: object) -> dict[str, object]:
    if annotation is Any:
        return {}
    options = choices(annotation)
    words = [word for option in options if get_origin(option) is Literal for word in get_args(option)]
    # Text is always possible: a tensor, a size expression, a $parameter, or a spelling such as None or 1e-5.
    types = [
        "string",
        *(_TYPES[option] for option in options if option in _TYPES),
        *("array" for option in options if get_origin(option) is list),
    ]
    return {"type": types, "description": describe(annotation), **({"examples": words} if words else {})}


def _rule(forms: list[Form]) -> dict[str, object]:
    arguments = {name: _argument(annotation) for name, annotation in spec_arguments(forms[0]).items()}
    for name, parameter in forms[0].mapping.signature.parameters.items():
        if name in arguments and parameter.default is not inspect.Parameter.empty:
            arguments[name]["default"] = parameter.default
    extra = ("inplace", "file", "key") if forms[0].name == "tensor" else ("inplace",)
    common = f"^({'|'.join((*LAYER_KEYS, *extra))})$"
    return {
        "if": {"properties": {"type": {"enum": [form.name for form in forms]}}, "required": ["type"]},
        "then": {"properties": arguments, "patternProperties": {common: True}, "additionalProperties": False},
    }


def json_schema() -> dict[str, object]:
    alike: dict[Any, list[Form]] = {}
    for form in registry.forms().values():
        alike.setdefault((form.mapping, form.is_module), []).append(form)
    body = {"properties": {"inputs": _NAMES, "layers": _LAYERS, "outputs": _NAMES}}
    layer = {
        "type": "object",
        "required": ["type"],
        "properties": {
            "name": _NAME,
            "type": {"anyOf": [{"enum": sorted([*registry.forms(), "Sequential", *BODY_KEYS])}, {"type": "string"}]},
            "inputs": _NAMES,
            "outputs": _NAMES,
            "repeat": {"type": ["integer", "string", "object"]},
            "when": {"type": ["boolean", "string"]},
            "layers": _LAYERS,
            **{key: body for keys in BODY_KEYS.values() for key in keys},
        },
        "allOf": [_rule(forms) for forms in alike.values()],
    }
    numbers = {"type": ["number", "array", "string"]}
    described = dict[str, Any](
        shape={"type": "array", "items": {"anyOf": [_SIZE, {"type": "string"}]}},
        example={"type": "array", "items": _SIZE},
        dtype={"enum": [name for name in (*DTYPES, *DTYPE_ALIASES) if name != "bfloat16"]},
        range={"type": "array", "minItems": 2, "maxItems": 2},
        axes=_by_name(_object(min=_SIZE, max=_SIZE, multiple_of=_SIZE, enforce={"type": "boolean"})),
        layout={"enum": list(Layout)},
    )
    output = {"anyOf": [_NAME, _object(**{"from": _NAME, "layout": {"enum": list(Layout)}})]}  # type: ignore[arg-type]
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "transplant spec",
        **_object(
            ("inputs",),
            version={"const": VERSION},
            source=_source(),
            captured_from=_source(digest=_NAME, optional={"type": "boolean"}),
            plugins=_NAMES,
            inputs=_by_name(
                _object(("shape",), **described, preprocess=_object(scale=numbers, mean=numbers, std=numbers))
            ),
            state=_by_name(
                _object(("shape", "next"), **described, next=_NAME, start={}, start_shape=described["example"])
            ),
            blocks=_by_name(
                _object(
                    ("layers",), inputs=_NAMES, params={"type": ["object", "array"]}, layers=_LAYERS, outputs=_NAMES
                )
            ),
            layers=_LAYERS,
            outputs={"anyOf": [_NAMES, _by_name(output)]},
            ignore=_NAMES,
            frozen=_NAMES,
            tied=_by_name(_NAME),
        ),
        "definitions": {"layer": layer},
    }

"""Checks a layer's arguments against the annotations of its build function."""

import re
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Union, get_args, get_origin

from transplant import ir
from transplant.errors import SpecError, did_you_mean
from transplant.ir import Expression
from transplant.registry.dtypes import DType
from transplant.registry.sizes import Size
from transplant.registry.values import Value
from transplant.spec.document import Plain, literal
from transplant.spec.fields import shown
from transplant.spec.inputs import dtype_named

_TRUTH = {"yes": True, "on": True, "true": True, "no": False, "off": False, "false": False}
_WORDS: dict[object, str] = {
    Value: "a tensor's name",
    Size: "a size expression",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    types.NoneType: "null",
}


@dataclass(frozen=True)
class Namespace:
    """What text in an argument can refer to."""

    has_tensor: Callable[[str], bool]
    tensor: Callable[[str], ir.GraphValue]
    expression: Callable[[str], Expression]


def choices(annotation: object) -> list[object]:
    """The members of a union, or the annotation alone."""
    return list(get_args(annotation)) if get_origin(annotation) in (Union, types.UnionType) else [annotation]


def describe(annotation: object) -> str:
    def one(choice: object) -> str:
        if choice == DType:
            return "a dtype"
        if get_origin(choice) is Literal:
            return " or ".join(repr(word) for word in get_args(choice))
        if get_origin(choice) is list:
            return "a list"
        return _WORDS.get(choice, "anything")

    return " or ".join(dict.fromkeys(map(one, choices(annotation))))


def coerce(name: str, given: object, annotation: object, scope: Namespace) -> object:
    """The argument as the build function takes it, with names and expressions resolved."""
    options = choices(annotation)
    items = next((get_args(option)[0] for option in options if get_origin(option) is list), None)
    words = [word for option in options if get_origin(option) is Literal for word in get_args(option)]
    if Any in options or (type(given) in options and type(given) is not str):
        return given
    if isinstance(given, list) and items is not None:
        return [coerce(name, item, items, scope) for item in given]
    if type(given) is int and float in options:
        return float(given)
    if type(given) is float and int in options and given.is_integer():
        return int(given)
    if type(given) is int and bool in options and given in (0, 1):
        return bool(given)
    if given is None and "none" in words:
        return "none"
    if isinstance(given, str):
        lower = given.lower()
        if words and (word := (DType in options and dtype_named(given)) or lower) in words:
            return word
        if str in options:
            return given
        if items is not None and re.fullmatch(r"[(\[][-\d., ]*[)\]]", given) and "," in given:  # a tuple in quotes
            return coerce(name, [literal(Plain(digits)) for digits in re.findall(r"[-\d.]+", given)], annotation, scope)
        if Value in options and (Size not in options or scope.has_tensor(given) or given.isidentifier()):
            if Size not in options or scope.has_tensor(given):
                return scope.tensor(given)
            try:
                return scope.expression(given)
            except SpecError:
                return scope.tensor(given)
        if lower == "none" and types.NoneType in options:
            return None
        if lower in _TRUTH and bool in options:
            return _TRUTH[lower]
        if (Size in options or Size in choices(items)) and not (words and given.isalpha()):
            return scope.expression(given)
        if (number := _quoted_number(given)) is not None:
            return coerce(name, number, annotation, scope)
    hint = did_you_mean(given, map(str, words)) if isinstance(given, str) else ""
    raise SpecError(f"'{name}' must be {describe(annotation)}, not {shown(given)}.{hint}")


def _quoted_number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None

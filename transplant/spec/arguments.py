"""Converts one argument of a layer to the type that its mapping's build function is annotated with.

`calls.bind` uses it for each argument. `schema` and the `layers` command use the same annotations to describe them.
"""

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
from transplant.spec.document import PlainScalar, literal
from transplant.spec.fields import format_value
from transplant.spec.inputs import canonical_dtype

_BOOLEAN_WORDS = {"yes": True, "on": True, "true": True, "no": False, "off": False, "false": False}
_TYPE_DESCRIPTIONS: dict[object, str] = {
    Value: "a tensor's name",
    Size: "a size expression",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    types.NoneType: "null",
}


@dataclass(frozen=True)
class NameResolver:
    """Resolves the text in a layer's arguments, in the scope of that layer.

    Attributes:
        has_tensor: Returns whether a name is a tensor's. The name may have an index, as in `mask[:, None]`.
        tensor: Returns the tensor with such a name, or raises a SpecError.
        expression: Parses a size expression, or raises a SpecError.
    """

    has_tensor: Callable[[str], bool]
    tensor: Callable[[str], ir.GraphValue]
    expression: Callable[[str], Expression]


def union_members(annotation: object) -> list[object]:
    """Return the members of a union type, or a list of just the annotation if it is not a union."""
    return list(get_args(annotation)) if get_origin(annotation) in (Union, types.UnionType) else [annotation]


def describe(annotation: object) -> str:
    """Describe an annotation for users: `int | None` becomes "a whole number or null"."""

    def describe_member(choice: object) -> str:
        if choice == DType:
            return "a dtype"
        if get_origin(choice) is Literal:
            return " or ".join(repr(word) for word in get_args(choice))
        if get_origin(choice) is list:
            return "a list"
        return _TYPE_DESCRIPTIONS.get(choice, "anything")

    members = union_members(annotation)
    if float in members:  # "A number" covers the other two.
        members = [member for member in members if member not in (int, bool)]
    return " or ".join(dict.fromkeys(map(describe_member, members)))


def coerce(name: str, given: object, annotation: object, scope: NameResolver) -> object:
    """Convert an argument's value to a type that its annotation allows, with names and expressions resolved.

    Numbers are converted only where nothing is lost: 2 to 2.0, 2.0 to 2, and 0 or 1 to a boolean.

    Raises:
        SpecError: No allowed type fits. The message names the argument as `name`.
    """
    options = union_members(annotation)
    item_type = _item_type(options)
    if Any in options or (type(given) in options and type(given) is not str):
        return given
    if isinstance(given, list) and item_type is not None:
        return [coerce(name, item, item_type, scope) for item in given]
    if type(given) is int and float in options:
        return float(given)
    if type(given) is float and int in options and given.is_integer():
        return int(given)
    if type(given) is int and bool in options and given in (0, 1):
        return bool(given)
    if given is None and "none" in literal_words(options):
        return "none"
    if isinstance(given, str):
        return _coerce_text(name, given, annotation, scope)
    raise SpecError(f"'{name}' must be {describe(annotation)}, not {format_value(given)}.")


def _coerce_text(name: str, text: str, annotation: object, scope: NameResolver) -> object:
    """Convert text to the first type that the annotation allows and the text can mean.

    The order is: a literal word, a string, a quoted tuple, a tensor, None, a boolean, a size expression, a number.
    """
    options = union_members(annotation)
    item_type = _item_type(options)
    words = literal_words(options)
    lower = text.lower()
    word = (canonical_dtype(text) or lower) if DType in options else lower
    if word in words:
        return word
    if str in options:
        return text
    if item_type is not None and re.fullmatch(r"[(\[][-\d., ]*[)\]]", text) and "," in text:
        numbers = [literal(PlainScalar(digits)) for digits in re.findall(r"[-\d.]+", text)]
        return coerce(name, numbers, annotation, scope)
    if Value in options and (Size not in options or scope.has_tensor(text)):
        return scope.tensor(text)
    if Value in options and text.isidentifier():
        try:
            return scope.expression(text)  # It may name a dynamic axis.
        except SpecError:
            return scope.tensor(text)  # This raises the more helpful error, about an unknown tensor.
    if lower == "none" and types.NoneType in options:
        return None
    if lower in _BOOLEAN_WORDS and bool in options:
        return _BOOLEAN_WORDS[lower]
    is_misspelled_word = bool(words) and text.isalpha()
    if (Size in options or Size in union_members(item_type)) and not is_misspelled_word:
        return scope.expression(text)
    number = _quoted_number(text)
    if number is not None:
        return coerce(name, number, annotation, scope)
    hint = did_you_mean(text, map(str, words))
    raise SpecError(f"'{name}' must be {describe(annotation)}, not {format_value(text)}.{hint}")


def literal_words(options: list[object]) -> list[object]:
    """Return the values that the `Literal` types among the members of a union allow."""
    return [word for option in options if get_origin(option) is Literal for word in get_args(option)]


def _item_type(options: list[object]) -> object:
    """Return the item type of the first list type among the members of a union, or None if there is no list."""
    return next((get_args(option)[0] for option in options if get_origin(option) is list), None)


def _quoted_number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None

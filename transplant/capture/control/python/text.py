"""Follows a dynamic number that the model turns into text, as in `self.heads[f"task{k}"]`.

The text holds a placeholder where the number's digits would be. Comparing it with other text becomes a condition on the
number: `f"task{k}" == "task3"` is `k == 3`. Messages may hold placeholders. Any other use is refused.
"""

import re
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from transplant._support.trees import leaves
from transplant.capture.control.signals import Refusal
from transplant.capture.control.symbolic.guards import expression_of
from transplant.capture.control.symbolic.numbers import SYMBOLIC

UNKNOWN = "?"  # What a message shows in place of a dynamic number.
UNKNOWN_NUMBER = -1  # What it shows where its format needs a number.
_PLACEHOLDER = re.compile("\ue000(.)")  # These are characters for private use, which no real text holds.
_FIRST_INDEX = 0xF0000
_HARMLESS_METHODS = (
    "format",
    "join",
    "strip",
    "lstrip",
    "rstrip",
    "replace",
    "ljust",
    "rjust",
    "append",
    "extend",
    "add",
    "write",
)
_HARMLESS_MODULES = ("logging", "warnings", "torch.autograd.profiler")


def refusal() -> Refusal:
    return Refusal(
        "turns a number that depends on the inputs into text, and then looks at that text",
        "Compare the number itself, or give the axis a number.",
    )


def readable(text: str) -> str:
    return _PLACEHOLDER.sub(UNKNOWN, text)


class DynamicTexts:
    """The placeholders of one trace."""

    def __init__(self) -> None:
        self._numbers: list[tuple[object, str]] = []  # Each with its format. None stands for a whole tensor.
        self._indices: dict[object, int] = {}

    def __bool__(self) -> bool:
        return bool(self._numbers)

    def placeholder(self, number: object, form: str = "") -> str:
        key = (expression_of(number), form) if isinstance(number, SYMBOLIC) else None
        if key not in self._indices:
            self._indices[key] = len(self._numbers)
            self._numbers.append((number, form))
        return f"\ue000{chr(_FIRST_INDEX + self._indices[key])}"

    def are_in(self, *things: object) -> bool:
        return bool(self) and any(map(_PLACEHOLDER.search, leaves(things, str)))

    def equal(self, one: object, other: object) -> bool:
        """Python's `==`, which branches where it depends on a dynamic number."""
        if not self.are_in(one, other):
            return bool(one == other)
        if isinstance(one, list | tuple) and type(one) is type(other):
            assert isinstance(other, list | tuple)
            return len(one) == len(other) and all(map(self.equal, one, other))
        if not (isinstance(one, str) and isinstance(other, str)):
            return False
        if one == other:
            return True
        if self.are_in(one) and self.are_in(other):
            raise refusal()
        return self._matches(one, other) if self.are_in(one) else self._matches(other, one)

    def _matches(self, dynamic: str, plain: str) -> bool:
        pieces = _PLACEHOLDER.split(dynamic)
        literals, numbers = pieces[::2], [self._numbers[ord(index) - _FIRST_INDEX] for index in pieces[1::2]]
        match = re.fullmatch("(.+?)".join(map(re.escape, literals)), plain, re.DOTALL)
        if not match:
            return False
        is_ambiguous = any(not literal or re.search(r"[\d-]", literal) for literal in literals[1:-1])
        if is_ambiguous or not all(isinstance(number, torch.SymInt | torch.SymBool) for number, _ in numbers):
            raise refusal()
        return all(_spells(digits, *number) for digits, number in zip(match.groups(), numbers, strict=True))

    def check_call(self, function: Callable[..., object], *arguments: object) -> None:
        """Refuses a call that the interpreter cannot follow, if it gets a placeholder and may look at it."""
        owner = getattr(function, "__self__", None)
        if not self.are_in(arguments, owner if isinstance(owner, str) else None):
            return
        is_error = isinstance(function, type) and issubclass(function, BaseException)
        is_method = owner is not None and getattr(function, "__name__", "") in _HARMLESS_METHODS
        is_message = str(getattr(function, "__module__", "")).startswith(_HARMLESS_MODULES)
        if not (is_error or is_method or is_message or function in (print, str, repr, format, dict, list, tuple)):
            raise refusal()


def _spells(digits: str, number: Any, form: str) -> bool:
    if isinstance(number, torch.SymBool):
        return format(bool(number), form) == digits
    if not re.fullmatch(r"[\d<>+ ]*d?", form):
        raise refusal()
    if not re.fullmatch(r"\s*[+-]?\d+\s*", digits):
        return False
    return format(int(digits), form) == digits and bool(number == int(digits))


class ComparedText:
    """Takes the place of an operand that holds a placeholder, for the length of one comparison."""

    def __init__(self, texts: DynamicTexts, thing: object) -> None:
        self.texts, self.thing = texts, thing

    def __eq__(self, other: object) -> bool:
        return self.texts.equal(self.thing, other.thing if isinstance(other, ComparedText) else other)

    def _refuse(self, *_: object) -> NoReturn:
        raise refusal()

    __lt__ = __le__ = __gt__ = __ge__ = __hash__ = __contains__ = __getitem__ = _refuse

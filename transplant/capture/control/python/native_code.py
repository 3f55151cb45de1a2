"""Gives the right answers to tests of identity, type and length in the user's code that Python itself runs.

That is all code in the first trace. Later it is each function that the interpreter cannot run, such as a generator, and
whatever such a function calls. These tests call no method of a traced value, so no override sees them. Their
instructions are therefore replaced for the length of a trace, by others of the same size:

    flag is True, case True     ->      flag in _IdenticalTo(True), which forks on a symbolic bool
    type(n)                     ->      _type(n), which gives `int` for a symbolic integer
    case [a, b]                 ->      subject in _OfLength("==", 2), which refuses a dynamic length

No offset moves, so jumps, handlers and line numbers stay valid. For plain values the new instructions do what the old
ones did, so other threads notice nothing. A function without such a test is left alone. A class pattern leaves no room
for a replacement, and needs the patches of `class_pattern_patches`.
"""

import contextlib
import dis
import functools
import itertools
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

from transplant._support.patches import Patch, code_replaced
from transplant.capture import locations
from transplant.capture.control.python import bytecode
from transplant.capture.control.python.builtins import plain_type
from transplant.capture.control.python.sequences import SymbolicSequence, has_dynamic_length
from transplant.capture.control.signals import TraceRefusal
from transplant.capture.control.symbolic.numbers import SYMBOLIC

_MAX_ARGUMENT = 255  # An instruction with a larger argument takes more room.
_CONTAINS_CACHE = [("CACHE", 0)] if sys.version_info >= (3, 13) else []  # This must follow a `CONTAINS_OP`.
_Instructions = list[tuple[str, int]]  # Each has a name and an argument, and takes two bytes.
_originals: weakref.WeakKeyDictionary[CodeType, CodeType] = weakref.WeakKeyDictionary()  # By their replacements.


@dataclass(frozen=True, eq=False)
class _IdenticalTo:
    """Contains the values for which `value is constant` holds when the model really runs."""

    constant: int

    @locations.relay
    def __contains__(self, value: object) -> bool:
        if not isinstance(value, SYMBOLIC) or plain_type(value) is not type(self.constant):
            return value is self.constant
        return bool(value) is self.constant if isinstance(self.constant, bool) else bool(value == self.constant)


@dataclass(frozen=True, eq=False)
class _OfLength:
    """Contains the subjects whose length fits a pattern. `comparison` is "==", or ">=" if more items are allowed."""

    comparison: str
    length: int

    def __contains__(self, subject: Sized) -> bool:
        if has_dynamic_length(subject):
            advice = "Pass the length as a number, such as `x.shape[1]`, and match that."
            raise TraceRefusal("matches a pattern against a sequence of dynamic length", advice)
        return len(subject) == self.length if self.comparison == "==" else len(subject) >= self.length


def _type(*args: Any, **options: Any) -> type:
    """Replace a call of `type`. A class that it creates belongs to the caller's module, as with the builtin."""
    if len(args) == 3:
        name, bases, members = args
        return type(name, bases, {"__module__": sys._getframe(1).f_globals.get("__name__"), **members}, **options)
    return plain_type(*args, **options)


@dataclass(frozen=True)
class _Test:
    """A test to replace: its offsets from `start` up to `end`, its line, and the object that answers in its place."""

    start: int
    end: int
    line: int
    answerer: object
    is_negated: bool = False  # This is true for `is not`.

    def replacement(self, constant_index: int) -> bytes | None:
        """Return the new instructions, which load `answerer` from this index, or None if they do not fit."""
        load = ("LOAD_CONST", constant_index)
        new: _Instructions
        match self.answerer:
            case _IdenticalTo():
                new = [load, ("CONTAINS_OP", self.is_negated), *_CONTAINS_CACHE]
            case _OfLength():
                new = [("COPY", 1), load, ("CONTAINS_OP", 0), *_CONTAINS_CACHE]
            case _:
                new = [load, ("PUSH_NULL", 0)] if sys.version_info >= (3, 13) else [("PUSH_NULL", 0), load]
        spare = (self.end - self.start) // 2 - len(new)
        if spare < 0 or constant_index > _MAX_ARGUMENT:
            return None
        return bytes(byte for name, argument in new + [("NOP", 0)] * spare for byte in (dis.opmap[name], argument))


@functools.lru_cache(4096)
def _tests_in(code: CodeType) -> list[_Test]:
    """Find the tests in this code, without those of its inner functions."""
    opcodes = code.co_code[::2]
    if not ("type" in code.co_names or dis.opmap["IS_OP"] in opcodes or dis.opmap["GET_LEN"] in opcodes):
        return []
    everything = list(dis.get_instructions(code))
    # An instruction starts at its `EXTENDED_ARG` prefixes, that is, where the one before it ends.
    ends = [later.offset for earlier, later in itertools.pairwise(everything) if earlier.opname != "EXTENDED_ARG"]
    bounds = [0, *ends, len(code.co_code)]
    instructions = [instruction for instruction in everything if instruction.opname != "EXTENDED_ARG"]
    tests = []
    for index, (first, second) in enumerate(itertools.pairwise(instructions)):
        line = (first.positions and first.positions.lineno) or code.co_firstlineno
        start = bounds[index]
        if first.opname == "LOAD_CONST" and isinstance(first.argval, int) and second.opname == "IS_OP":
            if not second.is_jump_target:
                tests.append(_Test(start, bounds[index + 2], line, _IdenticalTo(first.argval), second.arg == 1))
        elif first.opname == "GET_LEN" and second.opname == "LOAD_CONST":
            if (third := instructions[index + 2]).opname == "COMPARE_OP":
                tests.append(_Test(start, bounds[index + 3], line, _OfLength(third.argval, second.argval)))
        elif first.opname == "LOAD_GLOBAL" and first.argval == "type":
            begins_a_call = (first.arg or 0) & 1
            if begins_a_call and second.opname != "LOAD_ATTR":
                tests.append(_Test(start, bounds[index + 1], line, _type))
    return tests


def _replaceable_tests(code: CodeType, is_type_shadowed: bool) -> list[_Test]:
    """Return the tests of `_tests_in`, without the calls of `type` if the user has a global of that name."""
    return [test for test in _tests_in(code) if not (is_type_shadowed and test.answerer is _type)]


def _rewritten(code: CodeType, is_type_shadowed: bool) -> CodeType:
    """Return the code with its tests and those of its inner functions replaced, or the code itself if it has none."""
    constants = [_rewritten(item, is_type_shadowed) if isinstance(item, CodeType) else item for item in code.co_consts]
    instructions = bytearray(code.co_code)
    for test in _replaceable_tests(code, is_type_shadowed):
        if replacement := test.replacement(len(constants)):
            instructions[test.start : test.end] = replacement
            constants.append(test.answerer)
    if all(new is old for new, old in itertools.zip_longest(constants, code.co_consts)):
        return code
    result = code.replace(co_code=bytes(instructions), co_consts=tuple(constants))
    _originals[result] = code
    return result


def original_code(code: CodeType) -> CodeType:
    """Return the code as Python compiled it, before any test was replaced."""
    return _originals.get(code, code)


@contextlib.contextmanager
def tests_replaced(functions: Iterable[FunctionType]) -> Iterator[None]:
    """Replace the tests in these functions inside the block."""
    with contextlib.ExitStack() as stack:
        for function in functions:
            code = _rewritten(function.__code__, "type" in function.__globals__)
            if code is not function.__code__:
                stack.enter_context(code_replaced(function, code))
        yield


def refuse_remaining_tests(function: FunctionType) -> None:
    """Refuse a function that holds a test for whose replacement there was no room."""
    code = function.__code__
    for test in _replaceable_tests(code, "type" in function.__globals__):
        raise TraceRefusal(
            "tests a value's identity, type or length in a function that transplant cannot follow",
            "Use `==` or `isinstance`, or move the test to a plain function that `forward` calls.",
            locations.describe([(code.co_filename, test.line)]),
        )


def class_pattern_patches(functions: Iterable[FunctionType], class_of: Callable[[object], type]) -> list[Patch]:
    """Return the patches that make the user's class patterns, such as `case int()`, ask `class_of` for a value's class.

    Python reads `__class__` before it lets a class pattern fail, and only `__getattribute__` can see that. It slows
    down every use of a symbolic number, so there are no patches unless one of the functions holds such a pattern.
    """
    if not any(bytecode.has_class_pattern(function.__code__) for function in functions):
        return []

    @locations.relay
    def get_attribute(value: object, name: str) -> object:
        if name == "__class__" and locations.is_called_by_user() and bytecode.matches_a_class(locations.caller()):
            return class_of(value)
        return object.__getattribute__(value, name)

    return [(cls, "__getattribute__", get_attribute) for cls in (*SYMBOLIC, SymbolicSequence)]

"""Reads what a running function is about to do from its bytecode, which exists even where its source does not."""

import builtins
import dis
import functools
import itertools
from collections.abc import Iterator
from types import CodeType, FrameType

import torch

# What an operator raises for some inputs and not for others.
INPUT_ERRORS = (
    RuntimeError,
    torch.linalg.LinAlgError,
    IndexError,
    ValueError,
    AssertionError,
    ZeroDivisionError,
    OverflowError,
)
_MESSAGE_FUNCTIONS = {
    *("print", "warn", "write", "record_function", "_assert", "_check"),
    *("debug", "info", "warning", "warning_once", "error", "exception", "critical", "log"),
}
_BUILDING_TEXT = (
    "FORMAT_",
    "CONVERT_VALUE",
    "BUILD_STRING",
    "BUILD_TUPLE",
    "BINARY_OP",
    "PRECALL",
    "KW_NAMES",
    "LOAD_",
)
_UNCONDITIONAL_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")


@functools.lru_cache(4096)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


def _index_at(code: CodeType, offset: int) -> int:
    return max(index for index, instruction in enumerate(_instructions(code)) if instruction.offset <= offset)


@functools.lru_cache(4096)
def _handler_at(code: CodeType, offset: int) -> int | None:
    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    return next((entry.target for entry in entries if entry.start <= offset < entry.end), None)


def swallows_input_errors(frame: FrameType) -> bool:
    """Whether the frame is inside a `try` whose `except` would catch an operator's error, and go on without raising."""
    clauses = _swallowing_clauses(frame.f_code, frame.f_lasti)
    return any(not names or any(_may_catch_input_errors(name, frame) for name in names) for names in clauses)


def swallows_at_a_yield(code: CodeType) -> bool:
    """Whether a generator, used as a context manager, may suppress an exception."""
    yields = (instruction.offset for instruction in _instructions(code) if instruction.opname == "YIELD_VALUE")
    return any(_swallowing_clauses(code, offset) for offset in yields)


def may_return_something(code: CodeType) -> bool:
    """Whether a function may return anything but None and False. An `__exit__` that does suppresses the exception."""
    instructions = _instructions(code)
    for before, instruction in itertools.pairwise(instructions):
        if instruction.opname == "RETURN_VALUE" and not (before.opname == "LOAD_CONST" and not before.argval):
            return True
        if instruction.opname == "RETURN_CONST" and instruction.argval:
            return True
    return False


def _may_catch_input_errors(name: tuple[str, ...], frame: FrameType) -> bool:
    first, *attributes = name
    caught = frame.f_globals.get(first, getattr(builtins, first, None))
    for attribute in attributes:
        caught = getattr(caught, attribute, None)
    return not isinstance(caught, type) or any(issubclass(error, caught) for error in INPUT_ERRORS)


@functools.lru_cache(4096)
def _swallowing_clauses(code: CodeType, offset: int) -> frozenset[tuple[tuple[str, ...], ...]]:
    """The dotted names in each `except` clause around this offset that can end without raising. None for a bare one."""
    handler = _handler_at(code, offset)
    if handler is None:
        return frozenset()
    instructions, found, seen = _instructions(code), set(), set()
    waiting: list[tuple[int | None, tuple[tuple[str, ...], ...]]] = [(handler, ())]
    while waiting:
        state = target, names = waiting.pop()
        if target is None or state in seen:
            continue
        seen.add(state)
        index = _index_at(code, target)
        instruction, following = instructions[index], instructions[index + 1 : index + 3]
        if instruction.opname in ("RERAISE", "RAISE_VARARGS", "WITH_EXCEPT_START"):
            waiting.append((_handler_at(code, target), ()))
        elif instruction.opname == "POP_EXCEPT" and following[0].opname != "RERAISE":
            found.add(names)
        elif instruction.opname == "CHECK_EXC_MATCH":
            jump = next(later for later in instructions[index:] if later.opname.startswith("POP_JUMP"))
            matched = instructions[instructions.index(jump) + 1].offset
            waiting += [(jump.argval, ()), (matched, tuple(_names_before(instructions, index)))]
        else:
            if instruction.opcode in dis.hasjrel:
                waiting.append((instruction.argval, names))
            if following and instruction.opname not in _UNCONDITIONAL_JUMPS:
                waiting.append((following[0].offset, names))
    return frozenset(found)


def _names_before(instructions: list[dis.Instruction], index: int) -> Iterator[tuple[str, ...]]:
    """The dotted names that the instructions just before this one load."""
    attributes: list[str] = []
    for instruction in reversed(instructions[:index]):
        if instruction.opname == "LOAD_ATTR":
            attributes.insert(0, instruction.argval)
        elif instruction.opname.startswith("LOAD_"):
            yield str(instruction.argval), *attributes
            attributes = []
        elif instruction.opname not in ("BUILD_TUPLE", "EXTENDED_ARG"):
            return


@functools.lru_cache(4096)
def builds_a_message(code: CodeType, offset: int) -> bool:
    """Whether the instruction's text goes straight into a `raise`, or into a call that prints, logs or asserts."""
    instructions, index = _instructions(code), _index_at(code, offset)
    start, end = _span(instructions[index])
    for outer in instructions[index:]:
        outer_start, outer_end = _span(outer)
        if not (outer_start <= start and end <= outer_end) or outer.opname.startswith(_BUILDING_TEXT):
            continue
        if not outer.opname.startswith("CALL"):
            return outer.opname == "RAISE_VARARGS"
        loads = (load for load in instructions if load.offset < outer.offset and load.opcode in dis.hasname)
        names = [load.argval for load in loads if _span(load)[0] == outer_start] or ["AssertionError"]
        if names[-1] in _MESSAGE_FUNCTIONS:
            return True
        if not names[-1].endswith(("str", "repr", "format", "Error", "Exception")):
            return False
    return False


def formats_a_message(frame: FrameType) -> bool:
    """Whether the frame is evaluating `"%d" % n` for a message."""
    instruction = _instructions(frame.f_code)[_index_at(frame.f_code, frame.f_lasti)]
    is_formatting = instruction.opname == "BINARY_OP" and instruction.argrepr == "%"
    return is_formatting and builds_a_message(frame.f_code, frame.f_lasti)


def _span(instruction: dis.Instruction) -> tuple[tuple[int, int], tuple[int, int]]:
    line, end_line, column, end_column = (number or 0 for number in instruction.positions or (0, 0, 0, 0))
    return (line, column), (end_line, end_column)


@functools.lru_cache(4096)
def tests_identity_of_numbers(code: CodeType) -> bool:
    """Whether the code has `n is 1` or `type(n) is int`, which a traced value answers otherwise than a real one."""
    instructions = _instructions(code)
    for before, instruction in itertools.pairwise(instructions):
        if instruction.opname == "IS_OP" and before.opname == "LOAD_CONST" and type(before.argval) is int:
            return True
    loads_type = any(step.opname == "LOAD_GLOBAL" and step.argval == "type" for step in instructions)
    return loads_type and any(
        before.opcode in dis.hasname
        and before.argval in ("int", "float", "bool", "Tensor")
        and instruction.opname in ("IS_OP", "COMPARE_OP", "BUILD_TUPLE", "BUILD_LIST")
        for before, instruction in itertools.pairwise(instructions)
    )

"""Reads what a running function is about to do from its bytecode, which exists even where its source does not.

Both tracers ask three questions about the model's frames that Python itself runs:

- Would an error of the running operator be caught, so that the model goes on? (`swallows_input_errors`)
- Does the text that is being formatted go only into a message, so that its content is harmless? (`builds_a_message`)
- Does the function test a number's identity or exact type? (`tests_identity_of_numbers`, `matches_a_class`)

An *offset* is the position of an instruction in its code, as `frame.f_lasti` gives it.
"""

import builtins
import dis
import functools
import itertools
from collections.abc import Iterator
from types import CodeType, FrameType

import torch

# An operator raises these for some inputs and not for others.
INPUT_ERRORS = (
    RuntimeError,
    torch.linalg.LinAlgError,
    IndexError,
    ValueError,
    AssertionError,
    ZeroDivisionError,
    OverflowError,
)
# A text that is given to a function with one of these names is only shown.
_MESSAGE_FUNCTIONS = {
    *("print", "warn", "write", "record_function", "_assert", "_check"),
    *("debug", "info", "warning", "warning_once", "error", "exception", "critical", "log"),
}
# A call of a name with one of these endings passes its text on, inside a longer text or an exception.
_TEXT_WRAPPERS = ("str", "repr", "format", "Error", "Exception")
# The instructions whose names begin like this assemble a text or prepare a call, and do not use the text.
_ASSEMBLING_INSTRUCTIONS = (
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

_DottedName = tuple[str, ...]  # `torch.linalg.LinAlgError` is ("torch", "linalg", "LinAlgError").
_ExceptClause = tuple[_DottedName, ...]  # The names of the classes that it catches. A bare `except:` has none.
_LineAndColumn = tuple[int, int]


@functools.lru_cache(4096)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


def _index_at(code: CodeType, offset: int) -> int:
    """Return the index, in `_instructions(code)`, of the instruction that covers this offset."""
    return max(index for index, instruction in enumerate(_instructions(code)) if instruction.offset <= offset)


@functools.lru_cache(4096)
def _handler_at(code: CodeType, offset: int) -> int | None:
    """Return the offset that Python jumps to if the instruction at `offset` raises, or None if the error leaves."""
    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    return next((entry.target for entry in entries if entry.start <= offset < entry.end), None)


def swallows_input_errors(frame: FrameType) -> bool:
    """Return whether the frame is inside a `try` that would catch an operator's error, and go on without raising."""
    for clause in _swallowing_clauses(frame.f_code, frame.f_lasti):
        is_bare = not clause
        if is_bare or any(_may_catch_input_errors(name, frame) for name in clause):
            return True
    return False


def swallows_at_a_yield(code: CodeType) -> bool:
    """Return whether a generator, used as a context manager, may suppress an exception."""
    yields = (instruction.offset for instruction in _instructions(code) if instruction.opname == "YIELD_VALUE")
    return any(_swallowing_clauses(code, offset) for offset in yields)


def may_return_true(code: CodeType) -> bool:
    """Return whether a function may return a true value. An `__exit__` that does so suppresses the exception.

    Only the return of a false constant counts as false. In `return flag or None`, a jump reaches the return from
    elsewhere, so the constant before it proves nothing.
    """
    for previous, instruction in itertools.pairwise(_instructions(code)):
        follows_a_false_constant = previous.opname == "LOAD_CONST" and not previous.argval
        if instruction.opname == "RETURN_VALUE" and (instruction.is_jump_target or not follows_a_false_constant):
            return True
        if instruction.opname == "RETURN_CONST" and instruction.argval:  # Python 3.12 joins the two instructions.
            return True
    return False


def _may_catch_input_errors(name: _DottedName, frame: FrameType) -> bool:
    """Return whether `except <name>:` may catch one of `INPUT_ERRORS`. A name that is no known class counts as such."""
    first, *attributes = name
    caught = frame.f_globals.get(first, getattr(builtins, first, None))
    for attribute in attributes:
        caught = getattr(caught, attribute, None)
    return not isinstance(caught, type) or any(issubclass(error, caught) for error in INPUT_ERRORS)


@functools.lru_cache(4096)
def _swallowing_clauses(code: CodeType, offset: int) -> frozenset[_ExceptClause]:
    """Return the `except` clauses around this offset that can end without raising.

    The search follows every route that an exception can take from the handler on. Along each route it remembers the
    clause that has matched. A route that reaches the normal end of a clause shows that it can swallow the error.
    """
    handler = _handler_at(code, offset)
    if handler is None:
        return frozenset()
    instructions = _instructions(code)
    swallowing = set()
    visited = set()
    routes: list[tuple[int | None, _ExceptClause]] = [(handler, ())]
    while routes:
        target, clause = routes.pop()
        if target is None or (target, clause) in visited:
            continue
        visited.add((target, clause))
        index = _index_at(code, target)
        instruction = instructions[index]
        following = instructions[index + 1] if index + 1 < len(instructions) else None

        if instruction.opname in ("RERAISE", "RAISE_VARARGS", "WITH_EXCEPT_START"):
            routes.append((_handler_at(code, target), ()))  # The error goes on to the next handler outside.
        elif instruction.opname == "POP_EXCEPT" and following and following.opname != "RERAISE":
            swallowing.add(clause)
        elif instruction.opname == "CHECK_EXC_MATCH":
            # The next jump goes to the next clause. Without the jump, this clause has matched.
            jump = next(later for later in instructions[index:] if later.opname.startswith("POP_JUMP"))
            clause_body = instructions[instructions.index(jump) + 1].offset
            routes.append((jump.argval, ()))
            routes.append((clause_body, tuple(_names_loaded_before(instructions, index))))
        else:
            if instruction.opcode in dis.hasjrel:
                routes.append((instruction.argval, clause))
            if following and instruction.opname not in _UNCONDITIONAL_JUMPS:
                routes.append((following.offset, clause))
    return frozenset(swallowing)


def _names_loaded_before(instructions: list[dis.Instruction], index: int) -> Iterator[_DottedName]:
    """Yield the dotted names that the instructions just before this index load, from the last to the first."""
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
    """Return whether the text that this instruction makes goes straight into a `raise`, a `print`, a log or an assert.

    That is so for `print(f"{n} items")`, and not for `key = f"task{n}"`. The expressions around the instruction are
    found by their positions in the source: each is a later instruction whose range contains this one's.
    """
    instructions = _instructions(code)
    index = _index_at(code, offset)
    start, end = _source_range(instructions[index])
    for outer in instructions[index:]:
        outer_start, outer_end = _source_range(outer)
        if not (outer_start <= start and end <= outer_end) or outer.opname.startswith(_ASSEMBLING_INSTRUCTIONS):
            continue
        if not outer.opname.startswith("CALL"):
            return outer.opname == "RAISE_VARARGS"
        name = _called_name(instructions, outer)
        if name in _MESSAGE_FUNCTIONS:
            return True
        if not name.endswith(_TEXT_WRAPPERS):
            return False
    return False


def _called_name(instructions: list[dis.Instruction], call: dis.Instruction) -> str:
    """Return the last part of the name that a call instruction calls, such as "info" for `logger.info(...)`."""
    call_start = _source_range(call)[0]
    name = "AssertionError"  # An `assert` statement calls that class without loading it by name.
    for instruction in instructions:
        loads_a_name = instruction.offset < call.offset and instruction.opcode in dis.hasname
        if loads_a_name and _source_range(instruction)[0] == call_start:
            name = instruction.argval
    return name


def formats_a_message(frame: FrameType) -> bool:
    """Return whether the frame is evaluating `"%d" % n` for a message."""
    instruction = _instructions(frame.f_code)[_index_at(frame.f_code, frame.f_lasti)]
    is_formatting = instruction.opname == "BINARY_OP" and instruction.argrepr == "%"
    return is_formatting and builds_a_message(frame.f_code, frame.f_lasti)


def has_class_pattern(code: CodeType) -> bool:
    """Return whether the code, or that of an inner function, holds a class pattern such as `case int()`."""
    inner_codes = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return dis.opmap["MATCH_CLASS"] in code.co_code[::2] or any(map(has_class_pattern, inner_codes))


def matches_a_class(frame: FrameType) -> bool:
    """Return whether the frame is trying a class pattern of a `match`, such as `case int()`."""
    return _instructions(frame.f_code)[_index_at(frame.f_code, frame.f_lasti)].opname == "MATCH_CLASS"


def _source_range(instruction: dis.Instruction) -> tuple[_LineAndColumn, _LineAndColumn]:
    """Return where the expression of an instruction starts and ends in the source, with 0 for what is unknown."""
    line, end_line, column, end_column = (number or 0 for number in instruction.positions or (0, 0, 0, 0))
    return (line, column), (end_line, end_column)


@functools.lru_cache(4096)
def tests_identity_of_numbers(code: CodeType) -> bool:
    """Return whether the code has `n is 1` or `type(n) is int`, which a traced value answers unlike a real one.

    `native_code` replaces these tests where it can, and they then no longer show here. This finds the rest: those in a
    function that the search for the model's functions has missed, and those whose replacement has no room.
    """
    instructions = _instructions(code)
    uses_type = any(
        instruction.opname == "LOAD_GLOBAL" and instruction.argval == "type" for instruction in instructions
    )
    for previous, instruction in itertools.pairwise(instructions):
        if instruction.opname == "IS_OP" and previous.opname == "LOAD_CONST" and type(previous.argval) is int:
            return True
        follows_a_type = previous.opcode in dis.hasname and previous.argval in ("int", "float", "bool", "Tensor")
        if uses_type and follows_a_type and instruction.opname in ("IS_OP", "COMPARE_OP", "BUILD_TUPLE", "BUILD_LIST"):
            return True
    return False

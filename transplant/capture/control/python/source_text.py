"""Finds the text that a function was compiled from, for `source` to parse.

The interpreter runs the text and not the function, so a file that was edited after its import must not be used. Each
candidate text is therefore compiled again, and must give the same names, constants and operators at the same positions.
"""

import contextlib
import dis
import functools
import linecache
import sys
from collections.abc import Iterator
from types import CodeType

from transplant._support.patches import warnings_ignored

SourceLines = tuple[str, ...]
_OPCODES_WITH_A_NAME = {*dis.hasname, *dis.haslocal, *dis.hasfree}
_OPERATORS = ("BINARY_OP", "COMPARE_OP", "IS_OP", "CONTAINS_OP", "UNARY_NEGATIVE", "UNARY_INVERT")


def lines_compiled_to(code: CodeType) -> SourceLines | None:
    """Return the lines of the file, the notebook cell or the `python -c` command that this code was compiled from.

    The result is None if that text no longer exists.
    """
    ignored_lines = _lines_rewritten_by_pytest(code)
    fingerprint = _fingerprint(code, ignored_lines)
    for lines in _candidate_texts(code.co_filename):
        for candidate in _compile_all(lines):
            is_same_function = (candidate.co_name, candidate.co_firstlineno) == (code.co_name, code.co_firstlineno)
            if is_same_function and _fingerprint(candidate, ignored_lines) == fingerprint:
                return lines
    return None


def _candidate_texts(file: str) -> Iterator[SourceLines]:
    """Yield the texts that the code of this file name may have been compiled from."""
    yield tuple(linecache.getlines(file))
    linecache.checkcache(file)  # The module may have been edited, and then imported again.
    yield tuple(linecache.getlines(file))
    if file == "<string>" and "-c" in sys.orig_argv[:-1]:
        command = sys.orig_argv[sys.orig_argv.index("-c") + 1]
        yield tuple(command.splitlines(keepends=True))


@functools.lru_cache(64)
def _compile_all(lines: SourceLines) -> list[CodeType]:
    """Compile a text without running it, and return the code of the module and of all its functions."""
    with contextlib.suppress(SyntaxError, ValueError), warnings_ignored():
        return list(_walk_code(compile("".join(lines), "<source>", "exec", dont_inherit=True)))
    return []


def _walk_code(code: CodeType) -> Iterator[CodeType]:
    """Yield a code object, and those of all functions that are defined inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _walk_code(constant)


def _positioned_instructions(code: CodeType) -> Iterator[tuple[dis.Instruction, dis.Positions]]:
    """Yield the instructions of a function and of its inner functions, each with its position in the text."""
    for inner_code in _walk_code(code):
        for instruction in dis.get_instructions(inner_code):
            if instruction.positions:
                yield instruction, instruction.positions


def _lines_rewritten_by_pytest(code: CodeType) -> set[int]:
    """Return the lines of the `assert` statements that pytest has rewritten. It uses variables named `@py...`."""
    lines: set[int] = set()
    for instruction, position in _positioned_instructions(code):
        if str(instruction.argval).startswith("@py") and position.lineno and position.end_lineno:
            lines.update(range(position.lineno, position.end_lineno + 1))
    return lines


def _fingerprint(code: CodeType, ignored_lines: set[int]) -> set[tuple[object, ...]]:
    """Return each name, constant and operator of the code, with its line and column.

    The jumps are left out, since the positions imply them.
    """
    fingerprint: set[tuple[object, ...]] = set()
    for instruction, position in _positioned_instructions(code):
        if position.lineno in ignored_lines or not position.col_offset:
            continue
        argument = instruction.argval
        is_constant = instruction.opcode in dis.hasconst and argument is not None and not isinstance(argument, CodeType)
        if is_constant or instruction.opcode in _OPCODES_WITH_A_NAME or instruction.opname in _OPERATORS:
            # `repr` tells 1 from 1.0 and True. But two equal sets may list their items in different orders.
            operand = argument if isinstance(argument, frozenset) else repr(argument)
            fingerprint.add((position.lineno, position.col_offset, operand))
    return fingerprint

"""Finds the text that a function was compiled from.

The interpreter runs the text and not the function, so a file that was edited after its import must not be used.
"""

import contextlib
import dis
import functools
import linecache
import sys
from collections.abc import Iterator
from types import CodeType

from transplant._support.patches import warnings_ignored

Lines = tuple[str, ...]
_NAMING = {*dis.hasname, *dis.haslocal, *dis.hasfree}
_OPERATORS = ("BINARY_OP", "COMPARE_OP", "IS_OP", "CONTAINS_OP", "UNARY_NEGATIVE", "UNARY_INVERT")


def lines_compiled_to(code: CodeType) -> Lines | None:
    """The lines of the file, the notebook cell or the `python -c` command that this code came from, if they exist."""
    for lines in _candidates(code.co_filename):
        compiled = (
            own for own in _codes_in(lines) if (own.co_name, own.co_firstlineno) == (code.co_name, code.co_firstlineno)
        )
        skipped = _rewritten_lines(code)
        if any(_steps(own, skipped) == _steps(code, skipped) for own in compiled):
            return lines
    return None


def _candidates(file: str) -> Iterator[Lines]:
    yield tuple(linecache.getlines(file))
    linecache.checkcache(file)  # The module may have been edited, and then imported again.
    yield tuple(linecache.getlines(file))
    if file == "<string>" and "-c" in sys.orig_argv[:-1]:
        yield tuple(sys.orig_argv[sys.orig_argv.index("-c") + 1].splitlines(keepends=True))


@functools.lru_cache(64)
def _codes_in(lines: Lines) -> list[CodeType]:
    with contextlib.suppress(SyntaxError, ValueError), warnings_ignored():
        return list(_with_inner(compile("".join(lines), "<source>", "exec", dont_inherit=True)))
    return []


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)


def _instructions(code: CodeType) -> Iterator[tuple[dis.Instruction, dis.Positions]]:
    for inner in _with_inner(code):
        yield from ((step, step.positions) for step in dis.get_instructions(inner) if step.positions)


def _rewritten_lines(code: CodeType) -> set[int | None]:
    """The lines of the `assert` statements that pytest has rewritten."""
    spans = [
        at for step, at in _instructions(code) if str(step.argval).startswith("@py") and at.lineno and at.end_lineno
    ]
    return {line for at in spans for line in range(at.lineno or 0, (at.end_lineno or 0) + 1)}


def _steps(code: CodeType, skipped: set[int | None]) -> set[tuple[object, ...]]:
    """Each name, constant and operator, with its position. The positions also imply the jumps."""
    found: set[tuple[object, ...]] = set()
    for step, at in _instructions(code):
        is_constant = step.opcode in dis.hasconst and step.argval is not None and not isinstance(step.argval, CodeType)
        if (
            at.lineno not in skipped
            and at.col_offset
            and (is_constant or step.opcode in _NAMING or step.opname in _OPERATORS)
        ):
            operand = step.argval if isinstance(step.argval, frozenset) else repr(step.argval)
            found.add((at.lineno, at.col_offset, operand))
    return found

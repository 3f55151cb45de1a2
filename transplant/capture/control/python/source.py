"""Finds a function's source, and brings it into the form that the interpreter runs."""

import __future__

import ast
import contextlib
import copy
import functools
import types
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from transplant.capture.control.python.liveness import Liveness
from transplant.capture.control.python.rewriting import Desugaring, Interception, own_nodes
from transplant.capture.control.python.source_text import lines_compiled_to

_NEEDS_A_FRAME = {"locals", "vars", "eval", "exec"}
_NOT_INTERPRETED = (ast.Yield, ast.YieldFrom, ast.Await, ast.Global)
_checked_lines: dict[str, tuple[str, ...]] = {}  # by file
Definition = ast.FunctionDef | ast.Lambda


@dataclass(eq=False)
class Source:
    file: str
    name: str
    body: list[ast.stmt]
    liveness: Liveness
    local_names: set[str]
    parameters: ast.arguments
    flags: int = 0
    _compiled: dict[ast.AST, types.CodeType] = field(default_factory=dict)

    def code(self, node: ast.stmt | ast.expr) -> types.CodeType:
        """With the model's own file and lines, so that errors and operators name them."""
        if node not in self._compiled:
            tree: Any = ast.Expression(node) if isinstance(node, ast.expr) else ast.Module([node], [])
            mode = "eval" if isinstance(node, ast.expr) else "exec"
            code = compile(ast.fix_missing_locations(tree), self.file, mode, self.flags, dont_inherit=True)
            self._compiled[node] = code.replace(co_name=self.name)
        return self._compiled[node]

    @functools.cached_property
    def binder(self) -> types.CodeType:
        """Of a function with the same parameters, which returns them by name."""
        bare = copy.deepcopy(self.parameters)
        bare.defaults, bare.kw_defaults = [], [None] * len(bare.kwonlyargs)
        for parameter in (node for node in ast.walk(bare) if isinstance(node, ast.arg)):
            parameter.annotation = None
        code: types.CodeType = eval(f"lambda {ast.unparse(bare)}: locals()").__code__
        return code


def prepared(file: str, name: str, parameters: ast.arguments, body: list[ast.stmt], flags: int = 0) -> Source:
    body = Desugaring().function_body(body)
    stored = {
        node.id
        for part in body
        for node in own_nodes(part)
        if isinstance(node, ast.Name) and type(node.ctx) is ast.Store
    }
    liveness, first = Liveness(body), next(iter([*parameters.posonlyargs, *parameters.args]), None)
    interception = Interception(first.arg if first else None, functools.partial(prepared, file, name, flags=flags))
    return Source(file, name, list(map(interception.visit, body)), liveness, stored, parameters, flags)


def source_of(function: types.FunctionType) -> Source | None:
    """None where there is none to be found, or the function needs a real frame."""
    is_interpreted = type(function.__globals__) is not dict  # So the interpreter has defined it, from checked text.
    return _source_of(function.__code__, function.__code__.co_filename, is_interpreted)


@functools.lru_cache(1024)
def _source_of(code: types.CodeType, file: str, is_interpreted: bool) -> Source | None:
    lines = _checked_lines.get(file) if is_interpreted else lines_compiled_to(code)
    if lines:
        _checked_lines[file] = lines
    found = [pair for pair in _definitions(lines or ()).get(code.co_firstlineno, []) if _is_of(code, pair[0])]
    if not found:
        return None
    definition, owner = copy.deepcopy(found[-1])
    body = (
        definition.body
        if isinstance(definition.body, list)
        else [ast.copy_location(ast.Return(definition.body), definition.body)]
    )
    own = [node for statement in body for node in own_nodes(statement)]
    leaves_a_match = any(
        isinstance(inner, ast.Return | ast.Break | ast.Continue)
        for node in own
        if isinstance(node, ast.Match)
        for inner in own_nodes(node)
    )
    if (
        leaves_a_match
        or any(isinstance(node, ast.Name) and node.id in _NEEDS_A_FRAME for node in own)
        or any(isinstance(node, _NOT_INTERPRETED) for node in own)
        or not _share_variables(definition, own, code.co_cellvars)
    ):
        return None
    _mangle(definition, owner)
    return prepared(file, code.co_name, definition.args, [*body], code.co_flags & __future__.annotations.compiler_flag)


def _share_variables(definition: Definition, own: list[ast.AST], cells: Collection[str]) -> bool:
    """Turns `nonlocal` into `global` in the inner functions, whose globals are the interpreter's variables.

    Returns False if some `nonlocal` names a variable of another function than this one.
    """
    for inner in (node for node in own if isinstance(node, ast.FunctionDef)):
        for index, statement in enumerate(inner.body):
            if isinstance(statement, ast.Nonlocal) and set(statement.names) <= set(cells):
                inner.body[index] = ast.copy_location(ast.Global(statement.names), statement)
    return not any(isinstance(node, ast.Nonlocal) for node in ast.walk(definition))


def _is_of(code: types.CodeType, definition: Definition) -> bool:
    if isinstance(definition, ast.FunctionDef):
        return definition.name == code.co_name
    body = definition.body  # several lambdas may share a line
    starts = [(line, column) for line, _, column, end in code.co_positions() if line and (column or end)]
    span = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
    return code.co_name == "<lambda>" and all(span[0] <= start <= span[1] for start in starts)  # type: ignore[operator]


@functools.lru_cache(64)
def _definitions(lines: tuple[str, ...]) -> dict[int, list[tuple[Definition, str]]]:
    """By their first lines, outer ones first, each with the name of the class around it."""

    def within(node: ast.AST, owner: str) -> Iterator[tuple[Definition, str]]:
        for child in ast.iter_child_nodes(node):
            if isinstance(child, Definition):
                yield child, owner
            yield from within(child, child.name if isinstance(child, ast.ClassDef) else owner)

    found: dict[int, list[tuple[Definition, str]]] = {}
    with contextlib.suppress(SyntaxError, ValueError):
        for definition, owner in within(ast.parse("".join(lines)), ""):
            first = min(part.lineno for part in [definition, *getattr(definition, "decorator_list", [])])
            found.setdefault(first, []).append((definition, owner))
    return found


def _mangle(definition: Definition, owner: str) -> None:
    """Private names, as Python spells them inside a class."""
    for node in ast.walk(definition) if owner.strip("_") else ():
        for key in ("id", "attr") if not isinstance(node, ast.arg) else ("arg",):
            if (name := getattr(node, key, "")).startswith("__") and not name.endswith("__"):
                setattr(node, key, f"_{owner.lstrip('_')}{name}")

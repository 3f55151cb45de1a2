"""Finds the syntax tree of a function, and brings it into the form that the interpreter runs.

    text (`source_text`)  ->  syntax tree  ->  `desugaring`  ->  `liveness`  ->  `interception`  ->  `FunctionSource`

`CallInterceptor` asks for the source of each function of the model's that is called. A function without a usable source
is run by Python itself. Its branches still convert, since they fork the calling statement, but its loops do not.
"""

import __future__

import ast
import contextlib
import copy
import functools
import types
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from transplant.capture.control.python.desugaring import Desugarer
from transplant.capture.control.python.interception import HookInserter
from transplant.capture.control.python.liveness import Liveness
from transplant.capture.control.python.native_code import original_code
from transplant.capture.control.python.source_text import SourceLines, lines_compiled_to
from transplant.capture.control.python.syntax import JUMPS, walk_scope

_NEEDING_A_REAL_FRAME = {"locals", "vars", "eval", "exec"}
_NOT_INTERPRETED = (ast.Yield, ast.YieldFrom, ast.Await, ast.Global)
_verified_lines: dict[str, SourceLines] = {}  # For each file, the text that its latest function was compiled from.


class _FunctionDefinition(NamedTuple):
    """A `def` or a `lambda` in a file, with the name of the innermost class around it, or an empty name."""

    node: ast.FunctionDef | ast.Lambda
    class_name: str


@dataclass(eq=False)
class FunctionSource:
    """A function of the model's, ready for the interpreter.

    Attributes:
        file: The file that defines it.
        name: Its name.
        body: Its statements, desugared and with the hooks inserted.
        liveness: The live variables around each of those.
        local_names: The variables that the body binds.
        parameters: Its parameters.
        compiler_flags: The flag of `from __future__ import annotations`, if its file has that.
    """

    file: str
    name: str
    body: list[ast.stmt]
    liveness: Liveness
    local_names: set[str]
    parameters: ast.arguments
    compiler_flags: int = 0
    _compiled: dict[ast.AST, types.CodeType] = field(default_factory=dict)

    def compile(self, node: ast.stmt | ast.expr) -> types.CodeType:
        """Compile one statement or expression, with the model's own file and lines, which errors and operators name."""
        if node not in self._compiled:
            tree = ast.Expression(node) if isinstance(node, ast.expr) else ast.Module([node], [])
            mode = "eval" if isinstance(node, ast.expr) else "exec"
            ast.fix_missing_locations(tree)
            code = compile(tree, self.file, mode, self.compiler_flags, dont_inherit=True)
            self._compiled[node] = code.replace(co_name=self.name)
        return self._compiled[node]

    def bind_arguments(
        self, function: types.FunctionType, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> dict[str, object]:
        """Return the arguments of a call by their parameters' names, with the default values of the real function.

        Python does the matching, so a wrong call raises the usual `TypeError`.
        """
        binder = types.FunctionType(self._binder_code, {"locals": locals}, function.__name__, function.__defaults__)
        binder.__kwdefaults__ = function.__kwdefaults__
        arguments: dict[str, object] = binder(*args, **kwargs)
        return arguments

    @functools.cached_property
    def _binder_code(self) -> types.CodeType:
        """The code of `lambda <parameters>: locals()`, without annotations and default values."""
        parameters = copy.deepcopy(self.parameters)
        parameters.defaults = []
        parameters.kw_defaults = [None for _ in parameters.kwonlyargs]
        for node in ast.walk(parameters):
            if isinstance(node, ast.arg):
                node.annotation = None
        code: types.CodeType = eval(f"lambda {ast.unparse(parameters)}: locals()").__code__
        return code


def prepare_function(
    file: str, name: str, parameters: ast.arguments, body: list[ast.stmt], compiler_flags: int = 0
) -> FunctionSource:
    """Desugar a function's statements, analyze their liveness, and insert the hooks. This changes the given nodes."""
    body = Desugarer().function_body(body)
    nodes = (node for statement in body for node in walk_scope(statement))
    local_names = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    liveness = Liveness(body)  # It comes before the hooks, whose lambdas would make their variables live everywhere.
    positional = [*parameters.posonlyargs, *parameters.args]
    inserter = HookInserter(
        self_name=positional[0].arg if positional else None,
        prepare=functools.partial(prepare_function, file, name, compiler_flags=compiler_flags),
    )
    body = [inserter.visit(statement) for statement in body]
    return FunctionSource(file, name, body, liveness, local_names, parameters, compiler_flags)


def source_of(function: types.FunctionType) -> FunctionSource | None:
    """Return a function's prepared source. It is None if the text is gone, or the interpreter cannot run it."""
    # The globals of an inner function that the interpreter has defined are the interpreter's own subclass of dict.
    is_defined_by_interpreter = type(function.__globals__) is not dict
    return _source_of(original_code(function.__code__), function.__code__.co_filename, is_defined_by_interpreter)


@functools.lru_cache(1024)
def _source_of(code: types.CodeType, file: str, is_defined_by_interpreter: bool) -> FunctionSource | None:
    """Do the work of `source_of`. The file is part of the cache's key, since code from two files can compare equal."""
    # Code that the interpreter has compiled holds hooks, and so matches no text. Its outer function was verified.
    lines = _verified_lines.get(file) if is_defined_by_interpreter else lines_compiled_to(code)
    if not lines:
        return None
    _verified_lines[file] = lines
    candidates = _definitions_by_line(lines).get(code.co_firstlineno, [])
    matches = [definition for definition in candidates if _is_compiled_from(code, definition.node)]
    if not matches:
        return None

    node, class_name = copy.deepcopy(matches[-1])
    body = _statements_of(node)
    own_nodes = [inner for statement in body for inner in walk_scope(statement)]
    _share_nonlocals(own_nodes, code.co_cellvars)
    if not _can_interpret(node, own_nodes):
        return None
    _mangle_private_names(node, class_name)
    compiler_flags = code.co_flags & __future__.annotations.compiler_flag
    return prepare_function(file, code.co_name, node.args, body, compiler_flags)


def _statements_of(definition: ast.FunctionDef | ast.Lambda) -> list[ast.stmt]:
    """Return the body of a function. That of a lambda becomes one `return` statement."""
    if isinstance(definition, ast.Lambda):
        return [ast.copy_location(ast.Return(definition.body), definition.body)]
    return definition.body


def _can_interpret(definition: ast.AST, own_nodes: list[ast.AST]) -> bool:
    """Return whether the interpreter can run a function. `own_nodes` are the nodes in its own scope.

    It cannot run a generator, a function that needs a real frame or binds variables outside itself, or an `except*`
    that holds a jump. Python runs that as a simple statement, from which no `return` or `break` can leave.
    """
    for node in own_nodes:
        if isinstance(node, _NOT_INTERPRETED):
            return False
        if isinstance(node, ast.Name) and node.id in _NEEDING_A_REAL_FRAME:
            return False
        if isinstance(node, ast.TryStar) and any(isinstance(inner, JUMPS) for inner in walk_scope(node)):
            return False
    return not any(isinstance(node, ast.Nonlocal) for node in ast.walk(definition))


def _share_nonlocals(own_nodes: list[ast.AST], cell_variables: Collection[str]) -> None:
    """Turn `nonlocal` into `global` in a function's inner functions, where it names that function's `cell_variables`.

    The interpreter keeps a function's variables in a dict, which its inner functions see as their globals.
    """
    for node in own_nodes:
        if not isinstance(node, ast.FunctionDef):
            continue
        for index, statement in enumerate(node.body):
            if isinstance(statement, ast.Nonlocal) and set(statement.names) <= set(cell_variables):
                node.body[index] = ast.copy_location(ast.Global(statement.names), statement)


def _is_compiled_from(code: types.CodeType, definition: ast.FunctionDef | ast.Lambda) -> bool:
    """Return whether the code belongs to this definition, which begins on the same line."""
    if isinstance(definition, ast.FunctionDef):
        return definition.name == code.co_name
    if code.co_name != "<lambda>":
        return False
    # Several lambdas may share a line, so each instruction must lie inside this one's body.
    body = definition.body
    body_start = body.lineno, body.col_offset
    body_end = body.end_lineno or 0, body.end_col_offset or 0
    for line, _, column, end_column in code.co_positions():
        has_position = column or end_column
        if line and has_position and not body_start <= (line, column or 0) <= body_end:
            return False
    return True


@functools.lru_cache(64)
def _definitions_by_line(lines: SourceLines) -> dict[int, list[_FunctionDefinition]]:
    """Parse a text, and index its functions by their first lines, decorators included. Outer functions come first."""

    def definitions_inside(node: ast.AST, class_name: str) -> Iterator[_FunctionDefinition]:
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.FunctionDef | ast.Lambda):
                yield _FunctionDefinition(child, class_name)
            yield from definitions_inside(child, child.name if isinstance(child, ast.ClassDef) else class_name)

    by_line: dict[int, list[_FunctionDefinition]] = {}
    with contextlib.suppress(SyntaxError, ValueError):
        for definition in definitions_inside(ast.parse("".join(lines)), ""):
            decorators = getattr(definition.node, "decorator_list", [])
            first_line = min(node.lineno for node in [definition.node, *decorators])
            by_line.setdefault(first_line, []).append(definition)
    return by_line


def _mangle_private_names(definition: ast.AST, class_name: str) -> None:
    """Rename `__gate` to `_Model__gate`, as Python does when it compiles a method inside its class."""
    prefix = class_name.lstrip("_")
    if not prefix:
        return
    for node in ast.walk(definition):
        if isinstance(node, ast.Name):
            node.id = _mangled(node.id, prefix)
        elif isinstance(node, ast.Attribute):
            node.attr = _mangled(node.attr, prefix)
        elif isinstance(node, ast.arg):
            node.arg = _mangled(node.arg, prefix)
        elif isinstance(node, ast.MatchAs | ast.MatchStar) and node.name:
            node.name = _mangled(node.name, prefix)
        elif isinstance(node, ast.MatchMapping) and node.rest:
            node.rest = _mangled(node.rest, prefix)


def _mangled(name: str, class_name: str) -> str:
    is_private = name.startswith("__") and not name.endswith("__")
    return f"_{class_name}{name}" if is_private else name

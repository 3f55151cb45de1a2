"""Provides the helpers on syntax trees that `desugaring`, `interception`, `liveness` and the interpreter share."""

import ast
from collections.abc import Iterator

SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
JUMPS = (ast.Return, ast.Break, ast.Continue)


def walk_scope(node: ast.AST, stops: tuple[type, ...] = (*SCOPES, *COMPREHENSIONS)) -> Iterator[ast.AST]:
    """Yield a node and its descendants, like `ast.walk`, but without going inside the nodes of the types in `stops`.

    By default, this visits only what belongs to the enclosing function's own scope.
    """
    yield node
    if not isinstance(node, stops):
        for child in ast.iter_child_nodes(node):
            yield from walk_scope(child, stops)


def child_blocks(statement: ast.stmt) -> list[list[ast.stmt]]:
    """Return the lists of statements that an `if`, a loop, a `with`, a `try` or a `match` holds, not copies."""
    match statement:
        case ast.If() | ast.For() | ast.While():
            return [statement.body, statement.orelse]
        case ast.With():
            return [statement.body]
        case ast.Match():
            return [case.body for case in statement.cases]
        case ast.Try():
            handler_bodies = [handler.body for handler in statement.handlers]
            return [statement.body, statement.orelse, statement.finalbody, *handler_bodies]
    return []


def parse_statement(text: str, location: ast.AST) -> ast.stmt:
    """Parse one statement, and give all its nodes the line and column of `location`, which messages then name."""
    statement = ast.parse(text).body[0]
    for node in ast.walk(statement):
        ast.copy_location(node, location)
    return statement


def make_if(test: str, body: list[ast.stmt], orelse: list[ast.stmt], location: ast.AST) -> ast.If:
    """Build an `if` statement from the text of its test, at the line and column of `location`."""
    statement = parse_statement(f"if {test}: pass", location)
    assert isinstance(statement, ast.If)
    statement.body = body
    statement.orelse = orelse
    return statement

"""Reduces a program, one edit of its syntax tree at a time, for as long as it keeps its fault."""

import ast
from collections import Counter
from collections.abc import Callable, Iterator

_BLOCKS = ("body", "orelse", "finalbody")
Edit = tuple[str, int]  # It holds the text that is replaced, and the number of the replacement.


def _functions(tree: ast.Module) -> list[ast.FunctionDef]:
    """Returns the functions and methods other than `__init__`, which loses its statements when nothing uses them."""
    members = [node for top in tree.body for node in (top.body if isinstance(top, ast.ClassDef) else [top])]
    return [node for node in members if isinstance(node, ast.FunctionDef) and node.name != "__init__"]


def _nodes(tree: ast.Module) -> list[ast.AST]:
    return [node for function in _functions(tree) for node in ast.walk(function)]


def _statement_edits(tree: ast.Module) -> Iterator[Edit]:
    """Makes each edit, yields it, and undoes it: a statement is deleted, or replaced by one of its own blocks."""
    for node in _nodes(tree):
        for field in _BLOCKS:
            block = getattr(node, field, None)
            if not isinstance(block, list):
                continue
            for index, statement in enumerate(block):
                inner = [getattr(statement, name) for name in _BLOCKS if getattr(statement, name, None)]
                for number, replacement in enumerate(([], *inner)):
                    edited = block[:index] + replacement + block[index + 1 :]
                    setattr(node, field, edited or ([] if field == "orelse" else [ast.Pass()]))
                    yield ast.unparse(statement), number
                    setattr(node, field, block)


def _operands(node: object) -> list[ast.expr]:
    """Returns the parts of an expression that can stand in its place."""
    match node:
        case ast.BinOp(left=left, right=right):
            return [left, right]
        case ast.BoolOp(values=parts) | ast.Tuple(elts=parts):
            return parts
        case ast.IfExp(body=body, orelse=orelse):
            return [body, orelse]
        case ast.UnaryOp(operand=operand):
            return [operand]
        case ast.Call(func=ast.Attribute(value=receiver), args=arguments):
            return [receiver, *arguments]
        case ast.Call(args=arguments):
            return arguments
    return []


def _expression_edits(tree: ast.Module) -> Iterator[Edit]:
    """Like `_statement_edits`, but replaces a statement's value or condition by one of its operands."""
    for node in _nodes(tree):
        for field in ("value", "test", "left", "right"):
            expression = getattr(node, field, None)
            for number, operand in enumerate(_operands(expression)):
                setattr(node, field, operand)
                yield ast.unparse(expression), number
                setattr(node, field, expression)


def _defined_name(statement: ast.stmt) -> str | None:
    match statement:
        case ast.FunctionDef(name=name) if name not in ("forward", "__init__"):
            return name
        case ast.Assign(targets=[ast.Attribute(attr=name)]):
            return name
        case ast.Expr(ast.Call(func=ast.Attribute(attr="register_buffer"), args=[ast.Constant(value=name), *_])):
            return name
    return None


def _without_unused(tree: ast.Module) -> str:
    """Returns the source without the helpers and attributes that no function mentions."""
    tree = ast.parse(ast.unparse(tree))
    used = Counter(getattr(node, "id", None) or getattr(node, "attr", None) for node in _nodes(tree))
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef) or getattr(node, "name", None) == "__init__":
            node.body = [it for it in node.body if _defined_name(it) is None or used[_defined_name(it)]]
    return ast.unparse(tree) + "\n"


def _candidates(source: str, edits: Callable[[ast.Module], Iterator[Edit]]) -> list[tuple[str, Edit]]:
    """Returns the valid programs that one edit gives, the shortest first."""
    tree, found = ast.parse(source), []
    for edit in edits(tree):
        try:
            candidate = _without_unused(tree)
            compile(candidate, "<candidate>", "exec")
        except SyntaxError:  # For instance, a `break` has lost its loop.
            continue
        if len(candidate) < len(source):
            found.append((candidate, edit))
    return sorted(found, key=lambda it: len(it[0]))


def shrink(source: str, has_fault: Callable[[str], bool]) -> str:
    """Returns a program that has the fault, and that loses it with any one further edit."""
    source, failed = ast.unparse(ast.parse(source)) + "\n", set()
    while True:
        candidates = _candidates(source, _statement_edits) + _candidates(source, _expression_edits)
        # Each try costs a conversion, and an edit that has lost the fault once will probably lose it again.
        for candidate, edit in sorted(candidates, key=lambda it: it[1] in failed):
            if has_fault(candidate):
                source = candidate
                break
            failed.add(edit)
        else:
            return source

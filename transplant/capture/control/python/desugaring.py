"""Rewrites a function's statements into fewer kinds, which are easier to fork and merge. `source` applies it first.

    assert c, "text"        ->      if not c: raise AssertionError("text")
    x: int = f()            ->      x = f()
    print(x.shape)          ->      (nothing)
    match v: case 0: ...    ->      if v == 0: ...          (see `patterns`)

A loop also loses its `else` clause and its `return` statements, and a long chain of early returns is flattened. Both
rewrites record the way out in a new integer variable, because two arms can be merged if they differ in a number, but
not if only one of them returns.
"""

import ast
import itertools

from transplant.capture.control.python.patterns import MatchRewriter
from transplant.capture.control.python.syntax import SCOPES, child_blocks, make_if, parse_statement, walk_scope

_MAX_NESTED_RETURNS = 5
_LOOPS_AND_SCOPES = (ast.For, ast.While, *SCOPES)  # A `break` inside one of these does not leave the loop around it.


class Desugarer:
    """Rewrites the body of one function. It changes the nodes that it is given."""

    def __init__(self) -> None:
        self._variable_numbers = itertools.count()

    def function_body(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        """Return the desugared form of a whole function's statements."""
        return self._flatten_early_returns(self.block(statements))

    def block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        """Return the desugared form of a list of statements."""
        return [part for statement in statements for part in self.statement(statement)]

    def statement(self, node: ast.stmt) -> list[ast.stmt]:
        """Return the statements that replace this one. The blocks inside it are desugared first."""
        for block in child_blocks(node):
            block[:] = self.block(block)
        match node:
            case ast.For() | ast.While():
                return self._loop(node)
            case ast.Match():
                return MatchRewriter(self._new_match_variable).rewrite(node)
            case ast.AnnAssign(target=target, value=value):
                return [ast.copy_location(ast.Assign([target], value), node)] if value else []
            case ast.Assert(test=test, msg=message):
                # A computed message may hold symbolic numbers, so the text of the test takes its place.
                text = message.value if isinstance(message, ast.Constant) else ast.unparse(test)
                failure = parse_statement(f"raise AssertionError({text!r})", node)
                return [ast.copy_location(ast.If(test, [], [failure]), node)]
            case ast.Expr(value=ast.Constant()):
                return []
            case ast.Expr(value=ast.Call(func=ast.Name(id="print"))) if not _may_have_effects(node):
                return []
        return [node]

    def _new_match_variable(self) -> str:
        return f"_transplant_match{next(self._variable_numbers)}_"

    def _new_exit_variable(self) -> str:
        return f"_transplant_exit{next(self._variable_numbers)}_"

    def _flatten_early_returns(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        """Flatten a long chain of early returns, whose branches would otherwise be nested in one another.

        Nothing runs between an early return's test and the final search, so the returned expression keeps its value.

            if a: return x                  exit = 0
            f()                             if exit == 0:
            if b: return y         ->           if a: exit = 1
            return z                        if exit == 0:
                                                f()
                                                if b: exit = 2
                                            return z, x or y, by a binary search for `exit`
        """
        early_returns = [node for node in statements if isinstance(node, ast.If) and _is_early_return(node)]
        if len(early_returns) <= _MAX_NESTED_RETURNS:
            return statements
        variable = self._new_exit_variable()
        flattened = [parse_statement(f"{variable} = 0", early_returns[0])]
        endings: list[list[ast.stmt]] = []  # The statements that end the function, for each value of the variable.
        pending: list[ast.stmt] = []  # The statements since the last early return.
        for node in statements:
            pending.append(node)
            if isinstance(node, ast.If) and node in early_returns:
                endings.append([node.body[-1]])
                node.body[-1] = parse_statement(f"{variable} = {len(endings)}", node.body[-1])
                flattened.append(make_if(f"{variable} == 0", pending, [], node))
                pending = []
        endings.insert(0, pending)

        def search(low: int, high: int) -> list[ast.stmt]:
            if high - low == 1:
                return endings[low]
            middle = (low + high) // 2
            location = early_returns[middle - 1]
            return [make_if(f"{variable} < {middle}", search(low, middle), search(middle, high), location)]

        return flattened + search(0, len(endings))

    def _loop(self, loop: ast.For | ast.While) -> list[ast.stmt]:
        """Move a loop's `return` statements and its `else` clause behind it, so that only `break` leaves it early.

        A `return` inside a `with` or a `try` stays where it is, since it must be evaluated in there.

            for t in ts:                    exit = 0
                if a: return x              for t in ts:
                if b: break        ->           if a: exit = 1; break
            else:                               if b: exit = -1; break
                f()                         if exit == 1: return x
                                            if exit == 0: f()
        """
        variable = self._new_exit_variable()
        is_endless = isinstance(loop, ast.While) and isinstance(loop.test, ast.Constant) and bool(loop.test.value)
        own_nodes = (node for statement in loop.body for node in walk_scope(statement, _LOOPS_AND_SCOPES))
        ends_only_by_returning = is_endless and not any(isinstance(node, ast.Break) for node in own_nodes)

        if loop.orelse:
            _mark_breaks(loop.body, variable)
        returns: list[ast.stmt] = []
        loop.body = _replace_returns(loop.body, variable, returns)

        after: list[ast.stmt] = []
        for number, statement in enumerate(returns, start=1):
            is_certain = ends_only_by_returning and number == len(returns)  # No other way out is left.
            after.append(statement if is_certain else make_if(f"{variable} == {number}", [statement], [], statement))
        if loop.orelse:
            after.append(make_if(f"{variable} == 0", loop.orelse, [], loop))
            loop.orelse = []
        return [parse_statement(f"{variable} = 0", loop), loop, *after] if after else [loop]


def _mark_breaks(block: list[ast.stmt], variable: str) -> None:
    """Insert `variable = -1` before each `break` of the loop around this block, so that its `else` is skipped."""
    marked = []
    for statement in block:
        if isinstance(statement, ast.Break):
            marked.append(parse_statement(f"{variable} = -1", statement))
        elif not isinstance(statement, _LOOPS_AND_SCOPES):
            for inner_block in child_blocks(statement):
                _mark_breaks(inner_block, variable)
        marked.append(statement)
    block[:] = marked


def _replace_returns(block: list[ast.stmt], variable: str, returns: list[ast.stmt]) -> list[ast.stmt]:
    """Replace each `return` in a block and its `if` statements by `variable = <number>; break`.

    The replaced statements are appended to `returns`. The number of each is its position there, counted from 1.
    """
    replaced = []
    for statement in block:
        if isinstance(statement, ast.If):
            statement.body = _replace_returns(statement.body, variable, returns)
            statement.orelse = _replace_returns(statement.orelse, variable, returns)
        if isinstance(statement, ast.Return):
            returns.append(statement)
            replaced.append(parse_statement(f"{variable} = {len(returns)}", statement))
            replaced.append(parse_statement("break", statement))
        else:
            replaced.append(statement)
    return replaced


def _may_have_effects(statement: ast.stmt) -> bool:
    """Return whether the arguments of a `print` may change something, so that the statement must be kept.

    They may if they bind a name, take an item out of a container, write in place, or call a method of `self`.
    """
    for node in ast.walk(statement):
        match node:
            case ast.NamedExpr() | ast.Call(func=ast.Attribute(value=ast.Name(id="self"))):
                return True
            case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)):
                is_in_place = name.endswith("_") and not name.endswith("__")
                if is_in_place or name == "next" or name.startswith("pop"):
                    return True
    return False


def _is_early_return(node: ast.If) -> bool:
    """Return whether an `if` statement ends in a `return`, and has no `else`."""
    return bool(node.body) and isinstance(node.body[-1], ast.Return) and not node.orelse

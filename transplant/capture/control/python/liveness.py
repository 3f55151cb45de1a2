"""Which variables of a function may still be read after each statement. The others need not be merged."""

import ast
from typing import NamedTuple

from transplant.capture.control.python.rewriting import COMPREHENSIONS, SCOPES, own_nodes

Names = frozenset[str]


class _Around(NamedTuple):
    after_break: Names
    after_continue: Names
    always: Names


class Liveness:
    def __init__(self, body: list[ast.stmt]) -> None:
        self.after: dict[ast.stmt, Names] = {}
        self.before: dict[ast.stmt, Names] = {}
        self.after_a_jump: dict[ast.stmt, Names] = {}  # by break or continue, out of that statement
        self.between_iterations: dict[ast.stmt, Names] = {}
        self.read_first: dict[ast.stmt, Names] = {}  # by an iteration, before it binds them
        closures = [node for statement in body for node in ast.walk(statement) if isinstance(node, SCOPES)]
        self.always = frozenset[str]().union(*map(_read_by, closures))
        self._block(body, self.always, _Around(self.always, self.always, self.always))

    def _block(self, statements: list[ast.stmt], live: Names, around: _Around) -> Names:
        for statement in reversed(statements):
            self.after[statement] = live | around.always
            self.after_a_jump[statement] = around.after_break | around.after_continue | around.always
            self.before[statement] = live = self._statement(statement, live, around) | around.always
        return live

    def _statement(self, node: ast.stmt, live: Names, around: _Around) -> Names:
        match node:
            case ast.Return() | ast.Raise():
                return _read_by(node)
            case ast.Break():
                return around.after_break
            case ast.Continue():
                return around.after_continue
            case ast.If(test=test, body=body, orelse=orelse):
                return _read_by(test) | self._block(body, live, around) | self._block(orelse, live, around)
            case ast.For() | ast.While():
                return self._loop(node, live, around)
            case ast.With(items=items, body=body):
                return self._block(body, live, around).union(*map(_read_by, items))
            case ast.Try(body=body, handlers=handlers, orelse=orelse, finalbody=last):
                inside = around._replace(always=around.always | live | _read_by(node))
                self.always |= frozenset[str]().union(*map(_read_by, last))
                for block in (body, orelse, last, *(handler.body for handler in handlers)):
                    self._block(block, live, inside)
                return inside.always
        return live - _bound_by(*getattr(node, "targets", ())) | _read_by(node)

    def _loop(self, node: ast.For | ast.While, live: Names, around: _Around) -> Names:
        bound = _bound_by(node.target) if isinstance(node, ast.For) else frozenset()
        tested = _read_by(node.test if isinstance(node, ast.While) else node.target)
        nothing = frozenset[str]()
        self.read_first[node] = (
            self._block(node.body, nothing, _Around(nothing, nothing, around.always)) - bound | tested
        )
        self.between_iterations[node] = between = live | self.read_first[node]
        self._block(node.body, between, _Around(live, between, around.always))
        return between | (_read_by(node.iter) if isinstance(node, ast.For) else nothing)


def _bound_by(*targets: ast.expr) -> Names:
    nodes = (node for target in targets for node in own_nodes(target))
    return frozenset(node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))


def _read_by(node: ast.AST) -> Names:
    if isinstance(node, ast.Name):
        return frozenset([] if isinstance(node.ctx, ast.Store) else [node.id])
    read = frozenset[str]().union(*map(_read_by, ast.iter_child_nodes(node)))
    if isinstance(node, COMPREHENSIONS):
        return read - _bound_by(*(clause.target for clause in node.generators)) | _read_by(node.generators[0].iter)
    if isinstance(node, ast.FunctionDef | ast.Lambda):
        return read - {inner.arg for inner in ast.walk(node.args) if isinstance(inner, ast.arg)} | _read_by(node.args)
    return read | _bound_by(node.target) if isinstance(node, ast.AugAssign) else read

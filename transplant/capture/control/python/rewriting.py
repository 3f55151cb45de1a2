"""Rewrites a function's syntax tree: into fewer kinds of statement, and with the interpreter's hooks in it."""

import ast
import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

CALL, PART, EACH, UNPACKED, HELD = (f"_transplant_{hook}_" for hook in ("call", "part", "each", "unpacked", "held"))
OPERAND, SUBJECT, IS = "_transplant_operand_", "_transplant_subject_", "_transplant_is_"
SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_MAX_NESTED_RETURNS = 5
LOOP_FORMS: list[Any] = []  # each comprehension as a function with a `for` statement, made on need


def own_nodes(node: ast.AST, stops: tuple[type, ...] = (*SCOPES, *COMPREHENSIONS)) -> Iterator[ast.AST]:
    """The node and what it holds, but not the inside of the `stops`."""
    yield node
    for child in () if isinstance(node, stops) else ast.iter_child_nodes(node):
        yield from own_nodes(child, stops)


def _parsed(text: str, like: ast.AST) -> Any:
    statement = ast.parse(text).body[0]
    for node in ast.walk(statement):
        ast.copy_location(node, like)
    return statement


class Desugaring:
    """Afterwards a loop has no `else`, and is left only by `break`; an `assert` is an `if`."""

    def __init__(self) -> None:
        self.numbers = itertools.count()

    def block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        return [part for statement in statements for part in self.statement(statement)]

    def function_body(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        """Also flattens a long chain of early returns, whose branches would otherwise be nested in one another.

        if a: return x                  exit = 0
        f()                             if a: exit = 1
        if b: return y         ->       if exit == 0:
        return z                            f()
                                            if b: exit = 2
                                        return z, x or y, by a binary search for `exit`
        """
        statements = self.block(statements)
        exits = [node for node in statements if isinstance(node, ast.If) and _only_returns_early(node)]
        if len(exits) <= _MAX_NESTED_RETURNS:
            return statements
        name = f"_transplant_exit{next(self.numbers)}_"
        flat: list[ast.stmt] = [_parsed(f"{name} = 0", exits[0])]
        endings: list[list[ast.stmt]] = []
        waiting: list[ast.stmt] = []
        for node in statements:
            waiting.append(node)
            if isinstance(node, ast.If) and node in exits:
                endings.append([node.body[-1]])
                node.body[-1] = _parsed(f"{name} = {len(endings)}", node.body[-1])
                flat.append(_parsed(f"if {name} == 0: pass", node))
                flat[-1].body, waiting = waiting, []  # type: ignore[attr-defined]
        endings.insert(0, waiting)

        def search(low: int, high: int) -> list[ast.stmt]:
            if high - low == 1:
                return endings[low]
            middle = (low + high) // 2
            branch = _parsed(f"if {name} < {middle}: pass", exits[middle - 1])
            branch.body, branch.orelse = search(low, middle), search(middle, high)
            return [branch]

        return flat + search(0, len(endings))

    def statement(self, node: Any) -> list[ast.stmt]:
        if not isinstance(node, SCOPES):
            for holder in (node, *getattr(node, "handlers", ())):
                for key in ("body", "orelse", "finalbody"):
                    if hasattr(holder, key):
                        setattr(holder, key, self.block(getattr(holder, key)))
        match node:
            case ast.For() | ast.While():
                return self.loop(node)
            case ast.AnnAssign(target=target, value=value):
                return [ast.copy_location(ast.Assign([target], value), node)] if value else []
            case ast.Assert(test=test, msg=message):
                text = message.value if isinstance(message, ast.Constant) else ast.unparse(test)
                failure = _parsed(f"raise AssertionError({text!r})", node)
                return [ast.copy_location(ast.If(test, [], [failure]), node)]
            case ast.Expr(value=ast.Call(func=ast.Name(id="print")) | ast.Constant()) if not _may_change_something(
                node
            ):
                return []
        return [node]

    def loop(self, node: ast.For | ast.While) -> list[ast.stmt]:
        way_out, after = f"_transplant_exit{next(self.numbers)}_", list[ast.stmt]()

        def leaving(statements: list[ast.stmt]) -> Iterator[ast.stmt]:
            for statement in statements:
                if isinstance(statement, ast.If):
                    statement.body, statement.orelse = list(leaving(statement.body)), list(leaving(statement.orelse))
                if isinstance(statement, ast.Return):
                    after.append(_parsed(f"if {way_out} == {len(after) + 1}: pass", statement))
                    after[-1].body = [statement]  # type: ignore[attr-defined]
                    yield from (_parsed(text, statement) for text in (f"{way_out} = {len(after)}", "break"))
                else:
                    yield statement

        if node.orelse:
            for holder in (
                inner for part in node.body for inner in list(own_nodes(part, (*SCOPES, ast.For, ast.While)))
            ):
                self.mark_breaks(holder, way_out)
            self.mark_breaks(node, way_out)
        inner = (found for part in node.body for found in own_nodes(part, (*SCOPES, ast.For, ast.While)))
        is_endless = isinstance(node, ast.While) and isinstance(node.test, ast.Constant) and bool(node.test.value)
        only_returns = is_endless and not any(isinstance(found, ast.Break) for found in inner)
        node.body = list(leaving(node.body))
        if only_returns and after:
            after[-1:] = after[-1].body  # type: ignore[attr-defined]
        if node.orelse:
            after.append(_parsed(f"if {way_out} == 0: pass", node))
            after[-1].body, node.orelse = node.orelse, []  # type: ignore[attr-defined]
        return [_parsed(f"{way_out} = 0", node), node, *after] if after else [node]

    def mark_breaks(self, holder: ast.AST, way_out: str) -> None:
        is_inner_loop = isinstance(holder, ast.For | ast.While) and not holder.orelse
        for key in () if is_inner_loop else ("body", "orelse")[: 1 if isinstance(holder, ast.For | ast.While) else 2]:
            statements = getattr(holder, key, None)
            if isinstance(statements, list) and statements and isinstance(statements[-1], ast.Break):
                statements.insert(-1, _parsed(f"{way_out} = -1", statements[-1]))


def _may_change_something(node: ast.AST) -> bool:
    """Whether the arguments of a `print` bind a name, or take an item out of a container."""
    called = [
        getattr(call.func, "attr", getattr(call.func, "id", ""))
        for call in ast.walk(node)
        if isinstance(call, ast.Call)
    ]
    binds = any(isinstance(inner, ast.NamedExpr) for inner in ast.walk(node))
    return binds or any(name == "next" or name.startswith("pop") for name in called)


def _only_returns_early(node: ast.If) -> bool:
    return bool(node.body) and isinstance(node.body[-1], ast.Return) and not node.orelse


def _hook(name: str, like: ast.AST, *arguments: ast.expr) -> ast.expr:
    return ast.copy_location(ast.Call(ast.copy_location(ast.Name(name, ast.Load()), like), list(arguments), []), like)


class Interception(ast.NodeTransformer):
    """`f(x)` becomes `call(f)(x)`, and `a[i]` `part(a)[i]`, so that the work is still done in the model's own frame."""

    def __init__(self, self_name: str | None, prepare: Callable[[ast.arguments, list[ast.stmt]], object]) -> None:
        self.self_name, self.prepare = self_name, prepare

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if isinstance(node.func, ast.Name) and node.func.id == "super" and not node.args and self.self_name:
            node.args = [ast.Name(name, ast.Load()) for name in ("__class__", self.self_name)]
        self.generic_visit(node)
        node.func = _hook(CALL, node.func, node.func)
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        self.generic_visit(node)
        node.value = _hook(PART, node.value, node.value) if not isinstance(node.ctx, ast.Del) else node.value
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        match node:
            case ast.Compare(comparators=[ast.Constant(value=None)]):
                return node
            case ast.Compare(ops=[ast.Is() | ast.IsNot() as sign], comparators=[other]):
                same = _hook(IS, node, node.left, other)
                return same if isinstance(sign, ast.Is) else ast.copy_location(ast.UnaryOp(ast.Not(), same), node)
        is_membership = isinstance(node.ops[-1], ast.In | ast.NotIn)
        *others, last = node.comparators
        node.left = _hook(OPERAND, node, node.left)
        node.comparators = [_hook(OPERAND, node, other) for other in others]
        node.comparators.append(_hook(PART if is_membership else OPERAND, node, last))
        return node

    def visit_Match(self, node: ast.Match) -> ast.AST:
        self.generic_visit(node)
        node.subject = _hook(SUBJECT, node.subject, node.subject)
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        self.generic_visit(node)
        match node.targets:
            case [ast.Tuple(elts=items) | ast.List(elts=items)] if not any(type(x) is ast.Starred for x in items):
                node.value = _hook(UNPACKED, node.value, node.value, ast.Constant(len(items)))
        return node

    def visit_ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> ast.AST:
        if any(isinstance(inner, ast.NamedExpr) for inner in ast.walk(node)):
            return self.generic_visit(node)
        items, node.generators[0].iter = node.generators[0].iter, ast.Name(HELD + "items", ast.Load())
        native = _parsed(f"lambda {HELD}items: 0", node).value
        LOOP_FORMS.append(functools.cache(functools.partial(self.loop_form, native.args, copy.deepcopy(node))))
        number, is_nested = len(LOOP_FORMS) - 1, len(node.generators) > 1 and isinstance(node, ast.ListComp)
        native.body = self.generic_visit(node)
        return _hook(EACH, node, native, self.visit(items), ast.Constant(number), ast.Constant(is_nested))

    visit_GeneratorExp = visit_ListComp  # type: ignore[assignment]

    def loop_form(self, parameters: ast.arguments, node: ast.ListComp | ast.GeneratorExp) -> object:
        inner: ast.stmt = _parsed(f"{HELD}list.append(0)", node)
        inner.value.args = [node.elt]  # type: ignore[attr-defined]
        for clause in reversed(node.generators):
            for test in reversed(clause.ifs):
                inner = ast.copy_location(ast.If(test, [inner], []), node)
            inner = ast.copy_location(ast.For(clause.target, clause.iter, [inner], []), node)
        return self.prepare(parameters, [_parsed(f"{HELD}list = []", node), inner, _parsed(f"return {HELD}list", node)])

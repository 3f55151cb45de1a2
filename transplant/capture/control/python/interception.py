"""Inserts calls of the interpreter's hooks into a function's expressions. `source` applies it after `desugaring`.

Python evaluates the expressions itself, but would need plain values for a lookup, an unpacking or a call of `len`. So
each such operand first passes through a hook, which returns it unchanged or returns a proxy:

    f(x)                    ->      call(f)(x)
    a[i]                    ->      container(a)[i]
    k in a                  ->      operand(k) in container(a)
    a == b                  ->      operand(a) == operand(b)
    a is b                  ->      is(a, b)
    a, b = v                ->      a, b = unpack(v, 2)
    match v: ...            ->      match subject(v, <the kinds of its patterns>): ...
    [f(v) for v in vs]      ->      comprehension(lambda items: [f(v) for v in items], vs, ...)

Wherever it can, a hook only prepares an operand. The operation then still happens in the model's own frame, so that
errors and operators name the model's line. `hooks` implements the hooks.
"""

import ast
import copy
import functools
from collections.abc import Callable

from transplant.capture.control.python.syntax import parse_statement

# The names under which the rewritten code finds the hooks among its variables.
CALL_HOOK = "_transplant_call_"
CONTAINER_HOOK = "_transplant_container_"
OPERAND_HOOK = "_transplant_operand_"
IS_HOOK = "_transplant_is_"
UNPACK_HOOK = "_transplant_unpack_"
SUBJECT_HOOK = "_transplant_subject_"
COMPREHENSION_HOOK = "_transplant_comprehension_"

# The variables of a rewritten comprehension.
_ITEMS = "_transplant_held_items"
_RESULTS = "_transplant_held_list"

# For each comprehension, a function that builds its `FunctionSource` with `for` statements on the first call. Compiled
# code can hold only constants, so it refers to its entry by the index.
COMPREHENSION_LOOPS: list[Callable[[], object]] = []


def _call_hook(name: str, location: ast.AST, *arguments: ast.expr) -> ast.expr:
    """Build a call of the hook with this name, at the line and column of `location`."""
    hook = ast.copy_location(ast.Name(name, ast.Load()), location)
    return ast.copy_location(ast.Call(hook, list(arguments), []), location)


class HookInserter(ast.NodeTransformer):
    """Applies the rewrites that the module's docstring lists to the statements of one function.

    Args:
        self_name: The name of the function's first parameter, if it has one.
        prepare: Builds a `FunctionSource` from parameters and statements. It is needed for comprehensions.
    """

    def __init__(self, self_name: str | None, prepare: Callable[[ast.arguments, list[ast.stmt]], object]) -> None:
        self._self_name = self_name
        self._prepare = prepare

    def visit_Call(self, node: ast.Call) -> ast.AST:
        """Wrap the called function. A bare `super()` also gets its arguments, which it cannot find without a frame."""
        if isinstance(node.func, ast.Name) and node.func.id == "super" and not node.args and self._self_name:
            node.args = [ast.Name(name, ast.Load()) for name in ("__class__", self._self_name)]
        self.generic_visit(node)
        node.func = _call_hook(CALL_HOOK, node.func, node.func)
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        """Wrap the `a` of `a[i]`."""
        self.generic_visit(node)
        node.value = _call_hook(CONTAINER_HOOK, node.value, node.value)
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        """Replace `is` by its hook, and wrap the operands of other comparisons. A comparison with None stays."""
        self.generic_visit(node)
        match node:
            case ast.Compare(comparators=[ast.Constant(value=None)]):
                return node
            case ast.Compare(ops=[ast.Is()], comparators=[other]):
                return _call_hook(IS_HOOK, node, node.left, other)
            case ast.Compare(ops=[ast.IsNot()], comparators=[other]):
                return ast.copy_location(ast.UnaryOp(ast.Not(), _call_hook(IS_HOOK, node, node.left, other)), node)
        is_membership = isinstance(node.ops[-1], ast.In | ast.NotIn)
        *others, last = node.comparators
        node.left = _call_hook(OPERAND_HOOK, node, node.left)
        node.comparators = [_call_hook(OPERAND_HOOK, node, other) for other in others]
        node.comparators.append(_call_hook(CONTAINER_HOOK if is_membership else OPERAND_HOOK, node, last))
        return node

    def visit_Match(self, node: ast.Match) -> ast.AST:
        """Wrap the subject of a `match` that Python runs: one that `patterns` has left, or one in an inner function."""
        self.generic_visit(node)
        patterns = [inner for case in node.cases for inner in ast.walk(case.pattern)]
        flags = [
            ast.Constant(any(isinstance(pattern, kind) for pattern in patterns))
            for kind in (ast.MatchSequence | ast.MatchMapping, ast.MatchClass)
        ]
        node.subject = _call_hook(SUBJECT_HOOK, node.subject, node.subject, *flags)
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        """Wrap the value of an assignment that unpacks it into a fixed number of targets."""
        self.generic_visit(node)
        match node.targets:
            case [ast.Tuple(elts=targets) | ast.List(elts=targets)]:
                if not any(isinstance(target, ast.Starred) for target in targets):
                    node.value = _call_hook(UNPACK_HOOK, node.value, node.value, ast.Constant(len(targets)))
        return node

    def visit_ListComp(self, node: ast.ListComp) -> ast.AST:
        return self._wrap_comprehension(node)

    def visit_GeneratorExp(self, node: ast.GeneratorExp) -> ast.AST:
        return self._wrap_comprehension(node)

    def _wrap_comprehension(self, node: ast.ListComp | ast.GeneratorExp) -> ast.AST:
        """Offer a comprehension to its hook in two forms: as it is, and as `for` statements for the interpreter.

        Only the hook can see whether the iterable has a dynamic length. Both forms are functions of that iterable.
        """
        if any(isinstance(inner, ast.NamedExpr) for inner in ast.walk(node)):
            return self.generic_visit(node)  # Inside a new function, `:=` would bind a variable of that function.
        iterable = node.generators[0].iter
        node.generators[0].iter = ast.Name(_ITEMS, ast.Load())
        statement = parse_statement(f"lambda {_ITEMS}: 0", node)
        assert isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Lambda)
        native_form = statement.value

        loop_index = len(COMPREHENSION_LOOPS)
        build_loop_form = functools.partial(self._as_loop, native_form.args, copy.deepcopy(node))
        COMPREHENSION_LOOPS.append(functools.cache(build_loop_form))
        is_nested = len(node.generators) > 1 and isinstance(node, ast.ListComp)
        self.generic_visit(node)
        native_form.body = node
        arguments = native_form, self.visit(iterable), ast.Constant(loop_index), ast.Constant(is_nested)
        return _call_hook(COMPREHENSION_HOOK, node, *arguments)

    def _as_loop(self, parameters: ast.arguments, node: ast.ListComp | ast.GeneratorExp) -> object:
        """Build the `FunctionSource` of a function that computes a comprehension with statements.

        Its clauses become nested statements, in their order:

            [f(v) for v in items if c]     ->     results = []
                                                  for v in items:
                                                      if c:
                                                          results.append(f(v))
                                                  return results
        """
        body = parse_statement(f"{_RESULTS}.append(0)", node)
        assert isinstance(body, ast.Expr) and isinstance(body.value, ast.Call)
        body.value.args = [node.elt]
        for clause in reversed(node.generators):
            for test in reversed(clause.ifs):
                body = ast.copy_location(ast.If(test, [body], []), node)
            body = ast.copy_location(ast.For(clause.target, clause.iter, [body], []), node)
        statements = [parse_statement(f"{_RESULTS} = []", node), body, parse_statement(f"return {_RESULTS}", node)]
        return self._prepare(parameters, statements)

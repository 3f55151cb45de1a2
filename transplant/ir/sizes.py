"""Sizes as sympy expressions: how they are made, computed and written.

Sums and products of whole numbers are sympy's own. Every other operation is a named function that sympy leaves alone,
because Python rounds each step of a float expression, and another order would give another size.
"""

import ast
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import sympy

from transplant.errors import SpecError
from transplant.ir.graph import Expression, GraphValue
from transplant.registry import values
from transplant.registry.sizes import SIZE_FUNCTIONS, Number, compared, largest, smallest

NOTHING = sympy.Symbol("None")  # a slice's open end
SIGNS = {"+": ast.Add, "-": ast.Sub, "*": ast.Mult, "/": ast.Div, "//": ast.FloorDiv, "%": ast.Mod, "**": ast.Pow}
COMPARISONS = {"<": ast.Lt, "<=": ast.LtE, ">": ast.Gt, ">=": ast.GtE, "==": ast.Eq, "!=": ast.NotEq}
JOINS = {"and": ast.And, "or": ast.Or}  # of comparisons
_ARITHMETIC: dict[str, Callable[..., Number]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": lambda base, power: float(base) ** power if type(base) is type(power) is int and power > 64 else base**power,
    **SIZE_FUNCTIONS,
    **{sign: functools.partial(compared, sign) for sign in COMPARISONS},
    "and": smallest,
    "or": largest,
}
_READINGS: dict[str, Callable[..., object]] = {
    "shape": lambda tensor: list(tensor.shape),
    "size": lambda tensor, axis: tensor.shape[axis],
    "numel": lambda tensor: math.prod(tensor.shape),
    "item": lambda tensor: values.item_of(tensor) if isinstance(tensor, values.Value) else tensor.item(),
    "index": operator.getitem,
    "slice": slice,
}


class TensorSymbol(sympy.Dummy):
    """Stands for a value of the graph; with `axis`, for the length of a named axis of an input."""

    value: GraphValue
    axis: int | None


def symbol_of(value: GraphValue, name: str = "", axis: int | None = None) -> sympy.Expr:
    symbol = TensorSymbol(name, integer=axis is not None)
    symbol.value, symbol.axis = value, axis
    return symbol


def apply(name: str, *operands: sympy.Expr | float) -> sympy.Expr:
    """`name` is a sign, one of `SIZE_FUNCTIONS`, or a reading of a tensor such as "size"."""
    parts = [sympy.Integer(part) if isinstance(part, int) else sympy.sympify(part) for part in operands]
    are_whole = all(part.is_integer for part in parts)
    if are_whole and name in ("+", "-", "*"):
        return _ARITHMETIC[name](*parts)
    is_whole = name in ("size", "numel", "int", "floor", "ceil", "round", *COMPARISONS, *JOINS)
    return sympy.Function(name, integer=is_whole or (are_whole and name in ("//", "%", "min", "max", "abs")) or None)(
        *parts
    )


def expression(formula: sympy.Expr) -> Expression:
    symbols = sorted(formula.atoms(TensorSymbol), key=operator.attrgetter("dummy_index"))
    named = tuple(symbol.value for symbol in symbols if symbol.axis is None)
    return Expression(formula, named, functools.partial(_computed, formula))


def _computed(formula: sympy.Expr, look_up: Callable[[GraphValue], Any]) -> Any:
    if isinstance(formula, TensorSymbol):
        return look_up(formula.value) if formula.axis is None else look_up(formula.value).shape[formula.axis]
    if formula.is_Atom:
        return None if formula == NOTHING else int(formula) if formula.is_Integer else float(formula)
    name, *operands = _outermost(formula)
    parts = [_computed(operand, look_up) for operand in operands]
    if name in _READINGS:
        return _READINGS[name](*parts)
    if any(isinstance(part, list) for part in parts):
        raise SpecError("Arithmetic needs single sizes, such as x.size(2), not a whole shape.")
    if any(type(part) is int and abs(part) > 2**63 for part in parts):
        raise SpecError("This size is too large.")
    return _ARITHMETIC[name](*parts)


def _outermost(formula: sympy.Expr, key: Callable[[sympy.Expr], str] = lambda part: "") -> tuple[Any, ...]:
    """The last operation and its operands. Of a sum or product, numbers and what is subtracted come last."""
    if formula.is_Pow:
        return "*", formula / formula.base, formula.base
    if not (formula.is_Add or formula.is_Mul):
        return type(formula).__name__, *formula.args
    *rest, last = sorted(formula.args, key=lambda part: (part.could_extract_minus_sign(), part.is_Number, key(part)))
    if formula.is_Mul:
        return ("-", sympy.Integer(0), -formula) if last == -1 else ("*", sympy.Mul(*rest, evaluate=False), last)
    return ("-", sympy.Add(*rest), -last) if last.could_extract_minus_sign() else ("+", sympy.Add(*rest), last)


def text_of(size: Expression, name_of: Callable[[GraphValue], str], own: GraphValue | None = None) -> str:
    """As a spec writes it. The layer's `own` input needs no name, as in `size(0)`."""

    def tree(formula: sympy.Expr) -> ast.expr:
        if isinstance(formula, TensorSymbol):
            return ast.Name(name_of(formula.value) if formula.axis is None else formula.name)
        if formula.is_Atom:
            number = _computed(formula, name_of)
            return ast.UnaryOp(ast.USub(), ast.Constant(-number)) if number and number < 0 else ast.Constant(number)
        name, *operands = _outermost(formula, lambda part: ast.unparse(tree(part)))
        if name == "size" and operands[0].value is own:
            return ast.Call(ast.Name(name), [tree(operands[1])], [])
        first, *others = map(tree, operands)
        if name in SIGNS:
            return (
                ast.UnaryOp(ast.USub(), *others)
                if name == "-" and operands[0] == 0
                else ast.BinOp(first, SIGNS[name](), *others)
            )
        if name in COMPARISONS:
            return ast.Compare(first, [COMPARISONS[name]()], others)
        if name in JOINS:
            return ast.BoolOp(JOINS[name](), [first, *others])
        if name in ("shape", "size", "numel", "item"):
            method = ast.Name(f"{ast.unparse(first)}.{name}")
            return method if name == "shape" else ast.Call(method, others, [])
        if name == "slice":
            return ast.Slice(*(None if operand == NOTHING else tree(operand) for operand in operands))
        return ast.Subscript(first, others[0]) if name == "index" else ast.Call(ast.Name(name), [first, *others], [])

    return ast.unparse(tree(size.formula))

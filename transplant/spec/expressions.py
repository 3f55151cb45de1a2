"""Parses size expressions such as `skip.shape[2:]` and `size(0) * 2` into the sympy form of `ir/sizes.py`.

The text has Python's syntax, but it is never evaluated as Python.
"""

import ast
import functools
import re
from collections.abc import Callable

import sympy

from transplant.errors import SpecError, did_you_mean
from transplant.ir import Expression, GraphValue, sizes
from transplant.registry.sizes import SIZE_FUNCTIONS
from transplant.spec import limits
from transplant.spec.indexing import TENSOR_NAME

_OPERATOR_NAMES = {
    kind: sign for sign, kind in (sizes.ARITHMETIC_OPERATORS | sizes.COMPARISONS | sizes.BOOLEAN_OPERATORS).items()
}


def parse_expression(
    text: str, find: Callable[[str], GraphValue], own_input: GraphValue | None, axes: dict[str, tuple[GraphValue, int]]
) -> Expression:
    """Parse a size expression.

    Args:
        text: The expression.
        find: Returns the tensor with a given name.
        own_input: The layer's first input, which a bare `size(0)` or `shape` refers to.
        axes: For each named dynamic axis, an input that has it and the axis' position there.
    """
    if len(text) > limits.MAX_EXPRESSION_CHARACTERS:
        raise SpecError(f"This expression is longer than the limit of {limits.MAX_EXPRESSION_CHARACTERS} characters.")
    aliases: dict[str, GraphValue] = {}
    symbol_of = functools.cache(sizes.symbol_of)

    def replace_name(found: re.Match[str]) -> str:
        """Replace a tensor's name by an identifier, because a name such as `layer1.0.conv` is not valid Python."""
        alias = f"_{len(aliases)}"
        aliases[alias] = find(found[1])
        return f"{alias}."

    def query(owner: GraphValue | None, method: str, args: list[ast.expr]) -> sympy.Expr:
        """Build a query of a tensor: "shape", "size", "numel" or "item". `size()` means the whole shape."""
        if owner is None:
            raise SpecError(f"This layer has no input, so '{text}' must name a tensor, as in x.size(0).")
        return sizes.apply("shape" if method == "size" and not args else method, symbol_of(owner), *map(convert, args))

    def convert(node: ast.expr | None) -> sympy.Expr:
        """Convert one syntax node. Anything that a size expression cannot hold raises ValueError."""
        match node:
            case None:  # This is the open end of a slice.
                return sizes.OPEN_END
            case ast.Constant(value=int() | float() as number):
                return sympy.Integer(number) if isinstance(number, int) else sympy.Float(number)
            case ast.Name(id=name) if name in axes:
                return symbol_of(axes[name][0], name, axes[name][1])
            case ast.Name(id="shape"):
                return query(own_input, "shape", [])
            case ast.Call(func=ast.Name(id="size"), args=[] | [_] as args, keywords=[]):
                return query(own_input, "size", args)
            case ast.Attribute(value=ast.Name(id=name), attr="shape") if name in aliases:
                return query(aliases[name], "shape", [])
            case ast.Call(func=ast.Attribute(value=ast.Name(id=name), attr=method), args=args, keywords=[]):
                max_arguments = 1 if method == "size" else 0
                if name in aliases and method in ("size", "numel", "item") and len(args) <= max_arguments:
                    return query(aliases[name], method, args)
            case ast.Subscript(value=value, slice=index):
                return sizes.apply("index", convert(value), convert(index))
            case ast.Slice(lower=start, upper=stop, step=step):
                return sizes.apply("slice", convert(start), convert(stop), convert(step))
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                part = convert(operand)
                return -part if part.is_Number else sizes.apply("-", 0, part)
            case ast.BinOp(left=left, op=sign, right=right) if type(sign) in _OPERATOR_NAMES:
                return sizes.apply(_OPERATOR_NAMES[type(sign)], convert(left), convert(right))
            case ast.Compare(left=left, ops=[sign], comparators=[right]) if type(sign) in _OPERATOR_NAMES:
                return sizes.apply(_OPERATOR_NAMES[type(sign)], convert(left), convert(right))
            case ast.BoolOp(op=sign, values=tests) if all(isinstance(x, ast.Compare | ast.BoolOp) for x in tests):
                return sizes.apply(_OPERATOR_NAMES[type(sign)], *map(convert, tests))
            case ast.Call(func=ast.Name(id=name), args=[_, *_] as args, keywords=[]) if name in SIZE_FUNCTIONS:
                return sizes.apply(name, *map(convert, args))
            case ast.Name(id=name):
                raise SpecError(f"'{name}' is not an axis of any input.{did_you_mean(name, axes)}")
        raise ValueError(text)

    try:
        tree = ast.parse(TENSOR_NAME.sub(replace_name, text).strip(), mode="eval")
        return sizes.expression(convert(tree.body))
    except (SyntaxError, ValueError, RecursionError, MemoryError) as problem:
        raise SpecError(
            f"'{text}' is not a valid size expression. You can use numbers, axis names, x.size(1), x.shape[2:], + - * "
            f"/ // % **, comparisons, and {', '.join(SIZE_FUNCTIONS)}."
        ) from problem

"""Size expressions such as `skip.shape[2:]` and `size(0) * 2`. They are parsed, never evaluated as Python."""

import ast
import functools
import re
from collections.abc import Callable

import sympy

from transplant.errors import SpecError, did_you_mean
from transplant.ir import Expression, GraphValue, sizes
from transplant.registry.sizes import SIZE_FUNCTIONS
from transplant.spec import limits

_TENSOR = re.compile(r"(?<![\w.])([\w.]+?)\.(?=(?:shape|size|numel|item)\b(?!\.))")
_SIGNS = {kind: sign for sign, kind in (sizes.SIGNS | sizes.COMPARISONS | sizes.JOINS).items()}


def parse_expression(
    text: str, find: Callable[[str], GraphValue], own_input: GraphValue | None, axes: dict[str, tuple[GraphValue, int]]
) -> Expression:
    """`find` looks up a tensor by name, a bare `size(0)` reads `own_input`, and `axes` are the inputs' named axes."""
    if len(text) > limits.EXPRESSION_CHARACTERS:
        raise SpecError(f"This expression is longer than the limit of {limits.EXPRESSION_CHARACTERS} characters.")
    named: dict[str, GraphValue] = {}
    symbol_of = functools.cache(sizes.symbol_of)

    def renamed(found: re.Match[str]) -> str:  # a layer's name, such as layer1.0.conv, is no Python name
        named[alias := f"_{len(named)}"] = find(found[1])
        return f"{alias}."

    def reading(owner: GraphValue | None, method: str, args: list[ast.expr]) -> sympy.Expr:
        if owner is None:
            raise SpecError(f"This layer has no input, so '{text}' must name a tensor, as in x.size(0).")
        return sizes.apply("shape" if method == "size" and not args else method, symbol_of(owner), *map(read, args))

    def read(node: ast.expr | None) -> sympy.Expr:
        match node:
            case None:
                return sizes.NOTHING
            case ast.Constant(value=int() | float() as number):
                return sympy.Integer(number) if isinstance(number, int) else sympy.Float(number)
            case ast.Name(id=name) if name in axes:
                return symbol_of(axes[name][0], name, axes[name][1])
            case ast.Name(id="shape"):
                return reading(own_input, "shape", [])
            case ast.Call(func=ast.Name(id="size"), args=[] | [_] as args, keywords=[]):
                return reading(own_input, "size", args)
            case ast.Attribute(value=ast.Name(id=name), attr="shape") if name in named:
                return reading(named[name], "shape", [])
            case ast.Call(func=ast.Attribute(value=ast.Name(id=name), attr=method), args=args, keywords=[]):
                if name in named and method in ("size", "numel", "item") and len(args) <= (method == "size"):
                    return reading(named[name], method, args)
            case ast.Subscript(value=value, slice=index):
                return sizes.apply("index", read(value), read(index))
            case ast.Slice(lower=start, upper=stop, step=step):
                return sizes.apply("slice", read(start), read(stop), read(step))
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return -part if (part := read(operand)).is_Number else sizes.apply("-", 0, part)
            case ast.BinOp(left=left, op=sign, right=right) if type(sign) in _SIGNS:
                return sizes.apply(_SIGNS[type(sign)], read(left), read(right))
            case ast.Compare(left=left, ops=[sign], comparators=[right]) if type(sign) in _SIGNS:
                return sizes.apply(_SIGNS[type(sign)], read(left), read(right))
            case ast.BoolOp(op=sign, values=tests) if all(isinstance(x, ast.Compare | ast.BoolOp) for x in tests):
                return sizes.apply(_SIGNS[type(sign)], *map(read, tests))
            case ast.Call(func=ast.Name(id=name), args=[_, *_] as args, keywords=[]) if name in SIZE_FUNCTIONS:
                return sizes.apply(name, *map(read, args))
            case ast.Name(id=name):
                raise SpecError(f"'{name}' is no axis of an input.{did_you_mean(name, axes)}")
        raise ValueError(text)

    try:
        return sizes.expression(read(ast.parse(_TENSOR.sub(renamed, text).strip(), mode="eval").body))
    except (SyntaxError, ValueError, RecursionError, MemoryError) as problem:
        raise SpecError(
            f"'{text}' is no size expression. One holds numbers, axis names, x.size(1), x.shape[2:], "
            f"+ - * / // % **, comparisons, and {', '.join(SIZE_FUNCTIONS)}."
        ) from problem

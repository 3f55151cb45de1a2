"""One layer for every simple operation."""

import ast
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import keras

from transplant.layers.kernels.table import KERNELS

FORMULA_CONSTANTS = {"inf": math.inf, "nan": math.nan, "pi": math.pi}
FORMULA_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.Invert: operator.invert,
    ast.USub: operator.neg,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


@keras.saving.register_keras_serializable("transplant")
class Formula(keras.layers.Layer):
    """Computes an expression of its inputs: `Formula("x * sigmoid(y)", ["x", "y"])([a, b])`.

    The text is parsed, never run as Python. It holds numbers, strings, lists, indexing, arithmetic and calls of
    the kernels, after any number of steps such as `t = exp(x);`. So, unlike a Lambda, it loads in safe mode.

    Args:
        expression: What to compute. A list gives several outputs.
        arguments: The names of the inputs, in order. The name `training` holds the mode of the call.
    """

    def __init__(self, expression: str, arguments: Sequence[str] = ("x",), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.expression, self.arguments = expression, list(arguments)
        self._tree = ast.parse(expression)
        self.built = True

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        tensors = inputs if isinstance(inputs, list | tuple) else [inputs]
        names = {**FORMULA_CONSTANTS, "training": bool(training), **dict(zip(self.arguments, tensors, strict=True))}
        for statement in self._tree.body:
            match statement:
                case ast.Assign(targets=[ast.Name(id=name)], value=value):
                    names[name] = evaluate_formula(value, names)
                case ast.Expr(value=value):
                    return evaluate_formula(value, names)
                case _:
                    break
        raise ValueError(f"A formula is some assignments and then one expression. Received: {self.expression!r}")

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "expression": self.expression, "arguments": list(self.arguments)}


def evaluate_formula(node: ast.expr, names: dict[str, Any]) -> Any:
    def evaluate(part: ast.expr | None) -> Any:
        return None if part is None else evaluate_formula(part, names)

    match node:
        case ast.Constant(value=value):
            return value
        case ast.Name(id=name) if name in names:
            return names[name]
        case ast.List(elts=items):
            return [evaluate(item) for item in items]
        case ast.Tuple(elts=items):
            return tuple(evaluate(item) for item in items)
        case ast.Slice(lower=start, upper=stop, step=step):
            return slice(evaluate(start), evaluate(stop), evaluate(step))
        case ast.Subscript(value=value, slice=where):
            return evaluate(value)[evaluate(where)]
        case ast.UnaryOp(op=sign, operand=operand) if type(sign) in FORMULA_OPERATORS:
            return FORMULA_OPERATORS[type(sign)](evaluate(operand))
        case ast.BinOp(left=left, op=sign, right=right) if type(sign) in FORMULA_OPERATORS:
            return FORMULA_OPERATORS[type(sign)](evaluate(left), evaluate(right))
        case ast.Compare(left=left, ops=[test], comparators=[right]) if type(test) in FORMULA_OPERATORS:
            return FORMULA_OPERATORS[type(test)](evaluate(left), evaluate(right))
        case ast.Call(func=ast.Name(id=name), args=args, keywords=keywords) if name in KERNELS:
            return KERNELS[name](*map(evaluate, args), **{str(word.arg): evaluate(word.value) for word in keywords})
    raise ValueError(f"A formula cannot hold {ast.unparse(node)!r}. If a newer transplant wrote it, upgrade.")

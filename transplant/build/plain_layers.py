"""Converts between formulas and layers with ordinary arguments, for `fusion.py`.

A simple stock layer can be written as a formula, so that it can be fused with the formulas around it. And a very simple
formula can be replaced by a layer that is easier to read, and that may load without transplant.
"""

import functools
from collections.abc import Callable

from transplant._support.backend import load_keras
from transplant._support.formula_tree import (
    Const,
    FormulaTree,
    Op,
    Term,
    Var,
    call_with_constants,
    kernel_call,
    list_of,
    literal,
)
from transplant._support.types import KerasTensor, Layer


def stock_layer_as_term(layer: Layer, operands: list[Term]) -> Term | None:
    """Returns the term that computes what a stock Keras layer does on these operands, or None if none is known."""
    layers = load_keras().layers
    kind = type(layer)
    symbol = {layers.Add: "+", layers.Subtract: "-", layers.Multiply: "*"}.get(kind)
    if symbol:
        return functools.reduce(lambda left, right: Op(symbol, (left, right)), operands)
    if kind is layers.Concatenate:
        return kernel_call("concat", list_of(operands), literal(layer.axis))
    if kind is layers.Permute:
        return kernel_call("transpose", operands[0], literal([0, *layer.dims]))
    if kind is layers.Reshape:
        batch = kernel_call("dim", operands[0], Const(0))
        return kernel_call("reshape", operands[0], list_of([batch, *map(literal, layer.target_shape)]))
    return None


def plain_layer_for(tree: FormulaTree, inputs: list[KerasTensor]) -> Callable[..., Layer] | None:
    """Matches a formula that a layer with ordinary arguments can compute.

        reshape(x, [-1, 4])   ->   BatchReshape([-1, 4])
        x * 2.0 + 0.5         ->   Rescaling(2.0, 0.5), for one float32 input

    Returns:
        A function that makes that layer from the keywords `name` and `dtype`, or None.
    """
    from transplant.layers import BatchReshape

    match call_with_constants(tree):
        case "reshape", [list(shape)] if shape and all(type(length) is int for length in shape):
            return functools.partial(BatchReshape, shape)
    if len(inputs) > 1 or inputs[0].dtype != "float32" or tree.assignments:
        return None
    scaled, offset = _split_off_constant(tree.result, "+", neutral=0.0)
    operand, scale = _split_off_constant(scaled, "*", neutral=1.0)
    if isinstance(operand, Var) and operand is not tree.result:
        return functools.partial(load_keras().layers.Rescaling, scale, offset)
    return None


def _split_off_constant(term: Term, symbol: str, neutral: float) -> tuple[Term, float]:
    """Matches `rest <symbol> c` or `c <symbol> rest`, where `c` is a float without a minus sign.

    Returns:
        `rest` and `c`. For any other term, the term itself and the operator's neutral element.
    """
    match term:
        case Op(found, (rest, Const(float(number))) | (Const(float(number)), rest)) if found == symbol:
            return rest, number
    return term, neutral

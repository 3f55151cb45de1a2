"""Fills a mapping's formula template with tensors, sizes and numbers. `Context.formula` calls this.

    template:   "reshape(x * scale, shape)"
    bindings:   x=<a tensor>, scale=0.5, shape=[<the length of its axis 0>, -1]
    result:     "reshape(x * 0.5, [dim(x, 0), -1])", with the one input x

Tensors become the layer's inputs, and everything else is written into the formula.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from transplant._support.formula_tree import (
    FORMULA_CONSTANTS,
    Const,
    FormulaTree,
    Op,
    TensorRef,
    Term,
    Var,
    kernel_call,
    list_of,
    literal,
    parse,
    rewrite,
    substitute,
    walk,
)
from transplant._support.trees import leaves
from transplant._support.types import KerasTensor
from transplant.registry.sizes import Size, is_static
from transplant.registry.values import Value

# A Keras layer needs an input to be part of a model. A formula that reads no tensor gets an unused one of this name.
ANCHOR_NAME = "anchor"


class BoundFormula(NamedTuple):
    """A formula, and the tensor that each of its input variables stands for."""

    tree: FormulaTree
    inputs: dict[str, KerasTensor]


class _Binder:
    """Turns bound values into terms, and collects the tensors that those read.

    Args:
        tensor_of: Returns the Keras tensor that holds a value in the order of its tag.
        keeps_float32: Whether float32 tensors must be cast back, because the layer will compute in float64.
    """

    def __init__(self, tensor_of: Callable[[Value], KerasTensor], keeps_float32: bool) -> None:
        self._tensor_of = tensor_of
        self._keeps_float32 = keeps_float32
        self.inputs: dict[str, KerasTensor] = {}

    def term_for(self, bound: object, name: str) -> Term:
        """Returns the term that replaces the template's variable `name`, to which `bound` is bound."""
        if isinstance(bound, Value):
            variable = self._input_for(bound, name)
            if self._keeps_float32 and bound.dtype == "float32":
                return kernel_call("cast", variable, Const("float32"))
            return variable
        if isinstance(bound, Size):
            tree = bound.as_dtype("float32").tree if bound.is_double else bound.tree_in("float32")
            return rewrite(tree, self._name_tensor_ref)
        if isinstance(bound, list | tuple):
            return list_of(self.term_for(item, name) for item in bound)
        return literal(bound)

    def _name_tensor_ref(self, term: Term) -> Term:
        return self._input_for(Value.of(term.tensor), "like") if isinstance(term, TensorRef) else term

    def _input_for(self, value: Value, wanted_name: str) -> Var:
        """Returns the input variable that holds the value. If there is none yet, it adds one."""
        tensor = self._tensor_of(value)
        for name, known in self.inputs.items():
            if known is tensor:
                return Var(name)
        name = wanted_name
        number = len(self.inputs)
        while name in self.inputs:
            name = f"{wanted_name}{number}"
            number += 1
        self.inputs[name] = tensor
        return Var(name)


def fill_template(
    template: str, bindings: Mapping[str, object], tensor_of: Callable[[Value], KerasTensor], feeds_a_choice: bool
) -> BoundFormula:
    """Replaces each variable of the template by what is bound to it. Bindings that it does not read are ignored.

    Args:
        template: The formula's text.
        bindings: A `Value`, a `Size`, a Python constant, or a list of these, for each variable.
        tensor_of: Returns the Keras tensor that holds a value in the order of its tag.
        feeds_a_choice: Whether a discrete operation, such as `floor` or `argmax`, may see the result's last bit.
    """
    tree = parse(template)
    # Keras casts all float inputs to the layer's dtype, which is the first float input's. If a size reads a float64
    # tensor, that one must keep its bits. So it goes first, and the float32 inputs are cast back inside the formula.
    reads_float64 = any(x.dtype == "float64" for size in leaves(bindings, Size) for x in size.tensors())
    binder = _Binder(tensor_of, keeps_float32=reads_float64)
    read = set(tree.variable_reads())
    # Tensors are bound first, so that a size of one of them reads it under its own name.
    names = sorted((name for name in bindings if name in read), key=lambda name: not isinstance(bindings[name], Value))
    replacements = {name: binder.term_for(bindings[name], name) for name in names}
    needs_exact_division = feeds_a_choice or not is_static(*bindings.values())

    def fill(term: Term) -> Term:
        filled = substitute(term, replacements)
        return rewrite(filled, _divide_exactly) if needs_exact_division else filled

    assignments = []
    for name, value in tree.assignments:
        # The template may assign to the name of an input, which another binding may still read.
        local_name = name
        while local_name in binder.inputs or (local_name != name and local_name in read):
            local_name += "_"
        assignments.append((local_name, fill(value)))
        replacements[name] = Var(local_name)
    inputs = binder.inputs
    if reads_float64:
        inputs = dict(sorted(inputs.items(), key=lambda item: item[1].dtype != "float64"))
    return BoundFormula(FormulaTree(tuple(assignments), fill(tree.result)), inputs)


def _divide_exactly(term: Term) -> Term:
    """Rewrites `x / 7` as `exact_quotient(x, 7)`, and returns any other term as it is.

    In a graph, TensorFlow computes `x / 7` as `x * (1 / 7)`. That can differ in the last bit, which a later `ceil` or
    comparison turns into a difference of 1. Two cases are exact already, and stay: a divisor that is a power of two,
    and a quotient of two constants, which Python computes.
    """
    match term:
        case Op("/", (dividend, (Const(number) | Op("negate", (Const(number),))) as divisor)):
            if isinstance(number, int | float) and _has_inexact_reciprocal(number) and not _is_constant(dividend):
                return kernel_call("exact_quotient", dividend, divisor)
    return term


def _has_inexact_reciprocal(number: float) -> bool:
    """Returns whether a non-negative number is finite, and neither zero nor a power of two."""
    mantissa, _ = math.frexp(number)
    return math.isfinite(number) and mantissa not in (0, 0.5)


def _is_constant(term: Term) -> bool:
    """Returns whether the term is arithmetic on constants alone."""
    return all(
        isinstance(part, Const | Op) or (isinstance(part, Var) and part.name in FORMULA_CONSTANTS)
        for part in walk(term)
    )

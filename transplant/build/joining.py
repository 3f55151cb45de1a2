"""Joins several formulas into one. `fusion.py` decides which, and calls this.

    parts:    a = "exp(x)" of (p)      b = "x - y" of (a, q)      c = "x * sigmoid(x)" of (b)
    joined:   "sub = exp(x) - y; sub * sigmoid(sub)" of (p, q), if the layer of b is called "sub"

A result that is read once is written where it is read. One that is read more often, or is long, gets a variable.
"""

import keyword
import re
from collections import Counter
from typing import NamedTuple

from transplant._support.formula_tree import (
    FORMULA_CONSTANTS,
    Const,
    FormulaTree,
    Op,
    Term,
    Var,
    list_of,
    substitute,
    text_of,
    unused_identifier,
)
from transplant._support.types import KerasTensor
from transplant.build.templates import ANCHOR_NAME, BoundFormula

_MAX_INLINED_CHARACTERS = 60


class FormulaPart(NamedTuple):
    """One of the formulas to join.

    Attributes:
        inputs: The tensor that each input variable stands for.
        outputs: The tensors that the formula gives. Later parts may have them among their inputs.
        name: What to call the result, if it needs a variable.
    """

    tree: FormulaTree
    inputs: dict[str, KerasTensor]
    outputs: list[KerasTensor]
    name: str


def join_formulas(parts: list[FormulaPart], outputs: list[KerasTensor]) -> BoundFormula:
    """Returns one formula that computes `outputs`. Each part must come after the parts whose results it reads."""
    joiner = _Joiner(parts, outputs)
    for part in parts:
        joiner.add(part)
    results = [joiner.terms[id(output)] for output in outputs]
    tree = FormulaTree(tuple(joiner.assignments), list_of(results) if len(results) > 1 else results[0])
    anchor = next(iter(parts[0].inputs.values()))
    return BoundFormula(tree, joiner.inputs or {ANCHOR_NAME: anchor})


class _Joiner:
    """The joined formula while it grows.

    Attributes:
        inputs: Its input tensors, by variable name.
        assignments: Its intermediate results, in order.
        terms: The term that stands for each tensor, by the tensor's id.
    """

    def __init__(self, parts: list[FormulaPart], outputs: list[KerasTensor]) -> None:
        self.inputs: dict[str, KerasTensor] = {}
        self.assignments: list[tuple[str, Term]] = []
        self.terms: dict[int, Term] = {}
        self._taken_names = {"training", ANCHOR_NAME, *FORMULA_CONSTANTS, *keyword.kwlist}
        self._output_ids = set(map(id, outputs))
        self._read_counts = Counter(map(id, outputs))
        for part in parts:
            variables = part.tree.variable_reads()
            self._read_counts.update(id(part.inputs[name]) for name in variables if name in part.inputs)

    def add(self, part: FormulaPart) -> None:
        """Appends a part, with its variables renamed so that they clash with no other part's."""
        scope: dict[str, Term] = {}
        for name, tensor in part.inputs.items():
            if id(tensor) not in self.terms and self._read_counts[id(tensor)]:
                self._add_input(name, tensor)
            if id(tensor) in self.terms:
                scope[name] = self.terms[id(tensor)]
        for name, value in part.tree.assignments:
            scope[name] = self._assign(name, substitute(value, scope))
        results = self._split_results(part, substitute(part.tree.result, scope))
        for tensor, term in zip(part.outputs, results, strict=True):
            self.terms[id(tensor)] = self._assign(part.name, term) if self._needs_variable(tensor, term) else term

    def _add_input(self, name_in_part: str, tensor: KerasTensor) -> None:
        """Adds an input. It is named after the tensor, unless Keras made that name up."""
        is_unnamed = tensor.name.startswith("keras_tensor")
        name = self._new_name(name_in_part.rstrip("0123456789") if is_unnamed else tensor.name)
        self.inputs[name] = tensor
        self.terms[id(tensor)] = Var(name)

    def _split_results(self, part: FormulaPart, result: Term) -> list[Term]:
        """Returns one term for each output of the part. A kernel that gives several is called once, and indexed."""
        if isinstance(result, Op) and result.symbol == "list":
            return list(result.operands)
        if len(part.outputs) == 1:
            return [result]
        results = self._assign(part.name, result)
        return [Op("index", (results, Const(index))) for index in range(len(part.outputs))]

    def _needs_variable(self, tensor: KerasTensor, term: Term) -> bool:
        """Returns whether inlining the tensor's term would compute it twice, or make a statement hard to read."""
        read_count = self._read_counts[id(tensor)]
        if isinstance(term, Var) or read_count == 0:
            return False
        if read_count > 1:
            return True
        return id(tensor) not in self._output_ids and len(text_of(term)) > _MAX_INLINED_CHARACTERS

    def _assign(self, wanted_name: str, value: Term) -> Var:
        name = self._new_name(wanted_name)
        self.assignments.append((name, value))
        return Var(name)

    def _new_name(self, wanted: str) -> str:
        """Returns an unused identifier that is like `wanted`: `x`, then `x2`, `x3` and so on."""
        name = unused_identifier(re.sub(r"\W|^\d", "_", wanted, flags=re.ASCII), self._taken_names)
        self._taken_names.add(name)
        return name

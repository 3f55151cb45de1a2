"""Writes the text of formulas: a mapping's template filled in, and several formulas as one."""

import ast
import itertools
import keyword
import math
import re
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from transplant._support.trees import leaves
from transplant._support.types import KerasTensor
from transplant.registry.sizes import FLOAT, Size, is_static
from transplant.registry.values import Value


class _Substitution(ast.NodeTransformer):
    def __init__(self, replace: Callable[[str], str | None]) -> None:
        self.replace = replace

    def visit_Call(self, node: ast.Call) -> ast.AST:
        function = node.func  # a kernel keeps its name, even where an argument has the same
        node.func = ast.Constant(None)
        self.generic_visit(node)
        node.func = function
        return node

    def visit_Name(self, node: ast.Name) -> ast.AST:
        text = self.replace(node.id)
        return node if text is None else ast.parse(text, mode="eval").body


class _ExactDivision(ast.NodeTransformer):
    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        match node:
            case ast.BinOp(op=ast.Div(), right=ast.Constant(value=number) | ast.UnaryOp(operand=ast.Constant(number))):
                if math.isfinite(number) and math.frexp(number)[0] not in (0, 0.5):  # type: ignore[arg-type]
                    return ast.Call(ast.Name("exact_quotient"), [node.left, node.right], [])
        return node


def fill(
    template: str, bindings: dict[str, object], tensor_of: Callable[[Value], KerasTensor], is_rounded: bool
) -> tuple[str, dict[str, KerasTensor]]:
    """The expression for a `Formula`, and its input tensors by name. `is_rounded`: a later choice may read it."""
    tensors: dict[str, Any] = {}
    # Keras casts all float inputs to the first one's dtype. A float64 number must keep its bits, so it goes first.
    has_double = any(x.dtype == "float64" for size in leaves(bindings, Size) for x in size.tensors.values())

    def name_of(tensor: KerasTensor, hint: str) -> str:
        name = next((name for name, known in tensors.items() if known is tensor), None)
        if name is None:
            name = hint if hint not in tensors else f"{hint}{len(tensors)}"
            tensors[name] = tensor
        return name

    def text_of(thing: object, hint: str) -> str:
        if isinstance(thing, Value):
            name = name_of(tensor_of(thing), hint)
            return f"cast({name}, 'float32')" if has_double and thing.dtype == "float32" else name
        if isinstance(thing, Size):
            text = thing.as_dtype("float32").text if thing.is_double else thing.text.replace(FLOAT, "float32")
            for placeholder, tensor in thing.tensors.items():
                text = text.replace(placeholder, name_of(tensor_of(Value.of(tensor)), "like"))
            return text
        if isinstance(thing, list | tuple):
            return "[" + ", ".join(text_of(item, hint) for item in thing) + "]"
        return repr(thing)

    tree = ast.parse(template)
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    # Tensors first, so that a size of one of them reads it under its own name.
    ordered = sorted(
        (name for name in bindings if name in used), key=lambda name: not isinstance(bindings[name], Value)
    )
    texts = {name: text_of(bindings[name], name) for name in ordered}
    statements = _Substitution(texts.get).visit(tree).body
    if is_rounded or any(not is_static(thing) for thing in bindings.values()):
        statements = list(map(_ExactDivision().visit, statements))
    if has_double:
        tensors = dict(sorted(tensors.items(), key=lambda item: item[1].dtype != "float64"))
    return "; ".join(ast.unparse(statement) for statement in statements), tensors


class Piece(NamedTuple):
    """One formula of several."""

    expression: str
    inputs: dict[str, KerasTensor]
    outputs: list[KerasTensor]
    name: str


_LONGEST_INLINED = 60  # characters


def joined(pieces: list[Piece], outputs: list[KerasTensor]) -> tuple[str, dict[str, KerasTensor]]:
    """One expression for `outputs`, and its input tensors by name."""
    taken = {"training", "inf", "nan", "pi", "anchor", *keyword.kwlist}
    texts: dict[int, str] = {}  # what stands for each tensor
    inputs: dict[str, KerasTensor] = {}
    statements: list[str] = []
    trees = [ast.parse(piece.expression) for piece in pieces]
    reads = Counter(map(id, outputs))
    for piece, tree in zip(pieces, trees, strict=True):
        names = (node.id for node in ast.walk(tree) if isinstance(node, ast.Name))
        reads.update(id(piece.inputs[name]) for name in names if name in piece.inputs)

    def fresh(hint: str) -> str:
        stem = re.sub(r"\W|^\d", "_", hint, flags=re.ASCII)
        name = next(name for n in itertools.count(1) if (name := stem if n == 1 else f"{stem}{n}") not in taken)
        taken.add(name)
        return name

    def assigned(hint: str, text: str) -> str:
        statements.append(f"{(name := fresh(hint))} = {text}")
        return name

    for piece, tree in zip(pieces, trees, strict=True):
        for name, tensor in piece.inputs.items():
            if id(tensor) not in texts and reads[id(tensor)]:
                texts[id(tensor)] = fresh(
                    name.rstrip("0123456789") if tensor.name.startswith("keras_tensor") else tensor.name
                )
                inputs[texts[id(tensor)]] = tensor
        scope = {name: texts[id(tensor)] for name, tensor in piece.inputs.items() if id(tensor) in texts}
        *steps, last = tree.body
        for step in steps:
            assert isinstance(step, ast.Assign)
            own = ast.unparse(step.targets[0])
            scope[own] = assigned(own, ast.unparse(_Substitution(scope.get).visit(step.value)))
        assert isinstance(last, ast.Expr)
        result = _Substitution(scope.get).visit(last.value)
        if isinstance(result, ast.List):
            parts = list(map(ast.unparse, result.elts))
        elif len(piece.outputs) > 1:
            whole = assigned(piece.name, ast.unparse(result))
            parts = [f"{whole}[{index}]" for index in range(len(piece.outputs))]
        else:
            parts = [ast.unparse(result)]
        for tensor, text in zip(piece.outputs, parts, strict=True):
            is_short = len(text) <= _LONGEST_INLINED or any(tensor is y for y in outputs)
            stays = text.isidentifier() or not reads[id(tensor)] or (reads[id(tensor)] == 1 and is_short)
            texts[id(tensor)] = text if stays else assigned(piece.name, text)
    results = ", ".join(texts[id(y)] for y in outputs)
    anchor = next(iter(pieces[0].inputs.values()))
    return "; ".join([*statements, f"[{results}]" if outputs[1:] else results]), inputs or {"anchor": anchor}

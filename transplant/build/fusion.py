"""Makes one `Formula` of each chain of small, unnamed operations."""

import ast
import functools
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from transplant._support.backend import load_keras
from transplant._support.types import KerasTensor, Layer
from transplant.build.formulas import Piece, joined
from transplant.build.tape import Names, Place, Step, of_weights_alone, one_or_list
from transplant.registry.dtypes import kind_of

_MAX_STEPS = 32  # in one formula, which someone may have to read
_SIGNS = {"Add": "+", "Subtract": "-", "Multiply": "*"}


@dataclass(eq=False)
class _Chain:
    steps: list[Step]  # the last comes first
    path: str


def fused(steps: list[Step], outputs: list[KerasTensor], names: Names) -> list[Step]:
    """The steps that then compute the same tensors."""
    readers: dict[int, list[Step | None]] = defaultdict(list, {id(y): [None] for y in outputs})
    for step in steps:
        for x in step.inputs:
            readers[id(x)].append(step)
    chains = _chains(steps, readers)
    order, result = {id(step): position for position, step in enumerate(steps)}, []
    for step in steps:
        chain = chains.get(id(step))
        if chain is None:
            result.append(step)
        elif step is chain.steps[0]:
            result.append(_as_one(sorted(chain.steps, key=lambda own: order[id(own)]), chain.path, readers, names))
    return result


def _chains(steps: list[Step], readers: dict[int, list[Step | None]]) -> dict[int, _Chain]:
    """By the id of each step that is in one."""
    makers, chains = {id(y): step for step in steps for y in step.outputs}, dict[int, _Chain]()

    fixed = of_weights_alone(steps)

    def is_loose_formula(step: Step) -> bool:
        return hasattr(step.layer, "expression") and not step.is_named and _piece(step) is not None

    for step in reversed(steps):
        if _piece(step) is None:
            continue
        after = [reader for y in step.outputs for reader in readers[id(y)]]
        own, path = list(dict.fromkeys(chains.get(id(reader)) for reader in after)), step.place.path
        before = [maker for x in step.inputs if (maker := makers.get(id(x))) and is_loose_formula(maker)]
        is_its_end = step.is_shared and any(
            all(one is step for y in m.outputs for one in readers[id(y)]) for m in before
        )
        path = before[0].place.path if is_its_end else path
        may_end = is_its_end or len(before) > 1
        if not hasattr(step.layer, "expression") and (step.is_named or not before or (None in own and not may_end)):
            continue  # a stock layer stays, unless it lies between formulas
        is_free = not step.is_named and None not in own
        goes_anywhere = step.is_shared or id(step.outputs[0]) in fixed
        joinable = [chain for chain in own if is_free and chain and (chain.path == path or goes_anywhere)]
        fits = len(joinable) == len(own) and sum(len(chain.steps) for chain in joinable) < _MAX_STEPS
        if fits and (len(own) == 1 or all(_follows_only(chain, step) for chain in joinable)):
            # Where several chains become one, it stands where the first of them did: they read nothing else.
            chain = (
                joinable[0] if len(own) == 1 else _Chain([step, *(own for one in joinable for own in one.steps)], path)
            )
            chain.steps += [step] * (len(own) == 1)
        elif hasattr(step.layer, "expression") or may_end:
            chain = _Chain([step], path)
        else:
            continue
        chains.update(dict.fromkeys(map(id, chain.steps), chain))
    return chains


def _follows_only(chain: _Chain, step: Step) -> bool:
    known = {id(y) for own in (step, *chain.steps) for y in own.outputs}
    return all(known.issuperset(map(id, own.inputs)) for own in chain.steps)


def _piece(step: Step) -> Piece | None:
    """None where no formula says it, or where Keras' casting of float inputs would change it."""
    layer, kind = step.layer, type(step.layer).__name__
    if any(kind_of(x.dtype) == "float" and x.dtype != "float32" for x in (*step.inputs, *step.outputs)):
        return None
    arguments = ["x", *(f"x{number + 1}" for number in range(1, len(step.inputs)))]
    if hasattr(layer, "expression"):
        text, arguments = layer.expression, layer.arguments
    elif getattr(load_keras().layers, kind, None) is not type(layer):
        return None
    elif kind in _SIGNS:
        text = f" {_SIGNS[kind]} ".join(arguments)
    elif kind == "Concatenate":
        text = f"concat([{', '.join(arguments)}], {layer.axis})"
    elif kind == "Permute":
        text = f"transpose(x, {[0, *layer.dims]})"
    elif kind == "Reshape":
        text = f"reshape(x, [dim(x, 0), {', '.join(map(str, layer.target_shape))}])"
    else:
        return None
    return Piece(text, dict(zip(arguments, step.inputs, strict=True)), step.outputs, _own_name(layer.name))


def _own_name(name: str) -> str:
    return re.sub(r"(_\d+)+$", "", name.rpartition(".")[2])


def _as_one(steps: list[Step], path: str, readers: dict[int, list[Step | None]], names: Names) -> Step:
    from transplant._support.keras_private import connect
    from transplant.layers import Formula

    last, inside = steps[-1], set(map(id, steps))
    if len(steps) == 1 and not (hasattr(last.layer, "expression") and _plain_layer(last.layer.expression, last.inputs)):
        return last
    outputs = [y for step in steps for y in step.outputs if not inside.issuperset(map(id, readers[id(y)]))]
    expression, tensors = joined([piece for step in steps if (piece := _piece(step))], outputs)
    inputs = list(tensors.values())
    named = next((step for step in steps if step.is_named), None)
    name = named.layer.name if named else _name_by_use(path, outputs, readers, names) or last.layer.name
    layer: Layer
    if len(outputs) == 1 and (make := _plain_layer(expression, inputs)):
        layer = make(name=name, dtype="float32")
    else:
        layer = Formula(expression, list(tensors), name=name, dtype="float32")
    connect(layer, args := [one_or_list(inputs)], {}, outputs)
    return Step(layer, args, {}, inputs, outputs, Place(path, last.place.node, (named or last).place.name))


def _name_by_use(path: str, outputs: list[KerasTensor], readers: dict[int, list[Step | None]], names: Names) -> str:
    uses = {
        (type(reader.layer).__name__, [id(x) for x in reader.inputs].index(id(y)))
        for y in outputs
        for reader in readers[id(y)]
        if reader
    }
    for name, wanted in (("mask", {("Attention", 3)}), ("rotary", {("RotaryEmbedding", 1), ("RotaryEmbedding", 2)})):
        if uses and uses <= wanted:
            return names.take(f"{path}.{name}".lstrip("."))
    if uses == {("Embedding", 0)} and (table := readers[id(outputs[0])][0]):
        return names.take(f"{table.layer.name}_ids")
    return ""


def _plain_layer(expression: str, inputs: list[KerasTensor]) -> Callable[..., Layer] | None:
    """One with ordinary arguments that does the same."""
    from transplant.layers import BatchReshape

    if found := re.fullmatch(r"reshape\(\w+, (\[[-\d, ]+\])\)", expression):
        return functools.partial(BatchReshape, ast.literal_eval(found[1]))
    numbers = _rescaling(expression, inputs)
    return numbers and functools.partial(load_keras().layers.Rescaling, *numbers)


def _rescaling(expression: str, inputs: list[KerasTensor]) -> tuple[float, float] | None:
    """The scale and offset of `x * a + b`."""

    def peeled(term: ast.expr, sign: type, neutral: float) -> tuple[ast.expr, float]:
        match term:
            case ast.BinOp(left=rest, op=op, right=ast.Constant(float(number))) if isinstance(op, sign):
                return rest, number
            case ast.BinOp(left=ast.Constant(float(number)), op=op, right=rest) if isinstance(op, sign):
                return rest, number
        return term, neutral

    first = ast.parse(expression).body[0]
    if len(inputs) > 1 or inputs[0].dtype != "float32" or not isinstance(first, ast.Expr):
        return None
    term, offset = peeled(first.value, ast.Add, 0.0)
    term, scale = peeled(term, ast.Mult, 1.0)
    return (scale, offset) if isinstance(term, ast.Name) and term is not first.value else None

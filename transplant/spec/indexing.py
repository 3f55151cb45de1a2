"""Expands indexing in a tensor's name, such as `lstm[:, -1]`, into `slice`, `select` and `unsqueeze` layers."""

import ast
import re

from transplant.errors import SpecError
from transplant.spec.model import Layer

# Matches a tensor's name, which may hold dots, before `.shape`, `.size`, `.numel` or `.item`.
TENSOR_NAME = re.compile(r"(?<![\w.])([\w.]+?)\.(?=(?:shape|size|numel|item)\b(?!\.))")
_QUERIES_OF_OWN_INPUT = {"size", "shape", "numel", "item"}


def indexing_layers(text: str) -> list[Layer]:
    """Return the chain of layers that applies the index in `text`, one layer for each item between the brackets.

    The tensor's rank is not known yet. So the items before `...` count their axes from the start, and those after
    it count from the end:

        x[:, 0, ..., None]  ->  slice(dim=0), select(dim=1, index=0), unsqueeze(dim=-1)
    """
    items = _parse_index(text)
    if ... not in items:
        return _layers_for(items, first_dim=0, direction=1)
    dots = items.index(...)
    before, after = items[:dots], items[dots + 1 :]
    return _layers_for(before, first_dim=0, direction=1) + _layers_for(after[::-1], first_dim=-1, direction=-1)


def _layers_for(items: list[object], first_dim: int, direction: int) -> list[Layer]:
    """Return a layer for each item of an index. They apply to neighbouring axes, from `first_dim` in `direction`."""
    layers = []
    dim = first_dim
    for item in items:
        if item is None:
            layers.append(Layer("unsqueeze", arguments={"dim": dim}))
            dim += direction
        elif isinstance(item, slice):
            bounds = {"start": item.start, "end": item.stop, "step": 1 if item.step is None else item.step}
            layers.append(Layer("slice", arguments={"dim": dim, **bounds}))
            dim += direction
        else:  # An integer removes its axis, so the next axis takes that position.
            layers.append(Layer("select", arguments={"dim": dim, "index": item}))
    return layers


def _parse_index(text: str) -> list[object]:
    """Return the items between the brackets: integers, slices, None and at most one `...`."""
    try:
        match ast.parse("x" + text[text.index("[") :], mode="eval").body:
            case ast.Subscript(value=ast.Name(), slice=index):
                nodes = index.elts if isinstance(index, ast.Tuple) else [index]
                items = [_parse_item(node) for node in nodes]
                if items.count(...) <= 1:
                    return items
        raise ValueError(text)
    except (TypeError, SyntaxError, ValueError, RecursionError, MemoryError) as problem:
        raise SpecError(
            f"'{text}' is not a tensor or a valid index into one. Between the brackets, you can use whole numbers, "
            "slices, None and '...'. A slice's bounds may also be sizes, such as length or x.size(1). For anything "
            "else, write a layer of the type slice, select or index_select."
        ) from problem


def _parse_bound(node: ast.expr | None) -> object:
    """Return one part of a slice: None, an integer, or the text of a size expression."""
    if node is None:
        return None
    names = {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}
    if names & _QUERIES_OF_OWN_INPUT:
        raise ValueError(node)  # It would be unclear whether this means the indexed tensor or the layer's input.
    return ast.unparse(node) if names else _parse_item(node)


def _parse_item(node: ast.expr) -> object:
    """Return the value of one item of an index. Other values raise ValueError."""
    if isinstance(node, ast.Slice):
        return slice(*map(_parse_bound, (node.lower, node.upper, node.step)))
    item = ast.literal_eval(node)
    if not (item is None or item is ... or type(item) is int):
        raise ValueError(item)
    return item

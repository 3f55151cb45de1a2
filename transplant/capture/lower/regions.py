"""Finds, from the markers in a flat graph, the branch or loop that each operator belongs to."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Iterator

import sympy
import torch
from torch import fx

from transplant._support import torch_private
from transplant._support.trees import leaves
from transplant.capture import locations
from transplant.capture.control.symbolic.numbers import SYMBOLIC
from transplant.errors import UnsupportedError

Region = tuple[tuple[fx.Node, int], ...]  # from the outside in: each `merge` or `leave`, and which of its bodies
MERGE, ENTER, LEAVE = (f"transplant::{name}" for name in ("merge", "enter", "leave"))


def by_region(graph: fx.Graph, outputs: list[fx.Node]) -> dict[Region, list[fx.Node]]:
    """The nodes that the outputs need, in order.

    Each stays where it was traced, unless its readers lie elsewhere: a table that one side has cached moves out.
    """
    nodes = list(graph.nodes)
    openers = {node.args[-1]: place for place, node in enumerate(nodes) if _name(node) in ("transplant::mark", ENTER)}
    makers: dict[sympy.Symbol, fx.Node] = {}
    for node in nodes:
        for symbol in _symbols(node.meta.get("val")):
            makers.setdefault(symbol, node)
    readers: dict[fx.Node, list[Region]] = defaultdict(list, {node: [()] for node in outputs})
    found: dict[Region, list[fx.Node]] = defaultdict(list)
    spans: list[tuple[int, Region]] = [(-1, ())]
    for place, node in reversed(list(enumerate(nodes))):
        while place < spans[-1][0]:
            spans.pop()
        if node not in readers or node.op != "call_function":
            continue
        common, traced_in = _common(readers[node]), spans[-1][1]
        region = traced_in if common[: len(traced_in)] == traced_in else common
        if _name(node) == ENTER and not (region and region[-1][0].args[-1][0] == node.args[-1]):
            raise UnsupportedError(
                f"Something that the loop at {locations.of_node(node)} computes is kept where it cannot be followed, "
                "and read after the loop. Keep it in a variable, a list or an attribute."
            )
        found[region].append(node)
        if _name(node) in (MERGE, LEAVE):
            spans += [(openers[marker], (*region, (node, side))) for side, marker in enumerate(node.args[-1][:-1])]
        for source, side in _sources(node):
            reader = region if side is None else (*region, (node, side))
            is_number = isinstance(source.meta.get("val"), SYMBOLIC) and node.target is not operator.getitem
            for needed in map(makers.__getitem__, _symbols(source.meta["val"])) if is_number else [source]:
                readers[needed].append(reader)
    return defaultdict(list, {region: members[::-1] for region, members in found.items()})


def _name(node: fx.Node) -> str:
    return torch_private.name_of(node.target)


def _symbols(example: object) -> Iterator[sympy.Symbol]:
    shapes = [list(tensor.shape) for tensor in leaves(example, torch.Tensor)]
    for number in leaves([example, shapes], SYMBOLIC):
        yield from number.node.expr.free_symbols


def _sources(node: fx.Node) -> list[tuple[fx.Node, int | None]]:
    """What it reads, each with the body that must give it."""
    if _name(node) == MERGE:
        condition, _, then, other, *_ = node.args
        return [(condition, None), *((source, side) for side, given in enumerate((then, other)) for source in given)]
    if _name(node) == LEAVE:
        condition, starts, entered, ends, *_ = node.args
        return [*((source, None) for source in (condition, *starts)), *((source, 0) for source in (*entered, *ends))]
    if is_whole_copy(node):
        return [(node.args[1], None)]
    return [] if _name(node) == ENTER else [(source, None) for source in node.all_input_nodes]


def is_whole_copy(node: fx.Node) -> bool:
    """Whether it overwrites all of a tensor with one of the same shape and dtype, so that only that one counts."""
    if _name(node) not in ("aten::copy", "aten::copy_") or not isinstance(node.args[1], fx.Node):
        return False
    pair = [source.meta.get("val") for source in node.args[:2]]
    return all(map(torch.is_tensor, pair)) and len({(x.dtype, str(x.shape)) for x in pair}) == 1


def _common(regions: list[Region]) -> Region:
    shared = itertools.takewhile(lambda levels: len(set(levels)) == 1, zip(*regions, strict=False))
    return tuple(levels[0] for levels in shared)

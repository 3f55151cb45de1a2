"""Rotary embeddings. They only move, multiply and add, so one that is equal on random numbers is equal."""

import itertools

from transplant.capture.passes.fusion.editor import Editor, are_equal, computed, has_sizes, noise_like
from transplant.ir import GraphValue, Node
from transplant.reference.fused_ops import rotary_embedding

_SUMS = ("add", "sub", "neg", "cat", "stack", "flatten", "reshape")
_CUTS = ("slice", "select", "chunk", "split", "unbind", "unflatten")


def rotary(edit: Editor, root: Node) -> GraphValue | None:
    """x * cos + cat([-x[..., half:], x[..., :half]], -1) * sin -> rotary_embedding(x, cos, sin)"""
    result = root.outputs[0]
    if root.type not in _SUMS or result.dtype != "float32" or not result.shape or not isinstance(result.shape[-1], int):
        return None
    shape, width = edit.shape(result), result.shape[-1]

    def admits(node: Node) -> bool:
        """What works within each feature vector."""
        ends = [*(x for x in node.operands() if x not in tables), *node.outputs]
        keeps_rows = all(edit.shape(x)[: len(shape) - 1] == shape[:-1] for x in ends)
        is_fixed = all(isinstance(length, int) for x in ends for length in x.shape[len(shape) - 1 :])
        is_plain = node.type == "reshape" or not has_sizes(node)
        return (
            node.type in (*_SUMS, *_CUTS, "mul") and keeps_rows and is_fixed and is_plain and _at_the_end(node, shape)
        )

    tables = _tables(edit, root, shape[:-1])
    if len(tables) != 2 or width % 2 or {table.shape[-1] for table in tables} not in ({width}, {width // 2}):
        return None
    for x, nodes, _ in edit.cones(root, admits, tables.__contains__) if admits(root) else ():
        if edit.shape(x) == shape and x.dtype == "float32" and edit.is_private(nodes):
            given = {value: noise_like(value, -1, seed) for seed, value in enumerate([x, *tables])}
            got = computed(nodes, given)
            for (cos, sin), interleaved in itertools.product(itertools.permutations(tables), (False, True)):
                if are_equal(got, rotary_embedding(given[x], given[cos], given[sin], interleaved)):
                    return edit.add(
                        "rotary_embedding", result, input=x, cos=cos, sin=sin, interleaved=interleaved or None
                    )
    return None


def _at_the_end(node: Node, shape: list[object]) -> bool:
    """A cut of another axis may keep all of the example, and not all of a longer input."""
    rank = len(next(node.operands()).shape) + (node.type == "stack")
    return node.type not in _CUTS or node.arguments.get("dim", 0) % rank >= len(shape) - 1


def _tables(edit: Editor, root: Node, rows: list[object]) -> list[GraphValue]:
    """Of each product that the root sums, the factor that is no part of the turned tensor."""
    found, waiting = dict[GraphValue, None](), [root]
    for node in waiting:
        if len(waiting) > 12:
            return []
        if node.type != "mul":
            waiting += filter(None, (edit.made_by(x, *_SUMS, "mul") for x in node.operands()))
        elif len(factors := list(node.operands())) == 2:
            factors.sort(key=lambda x: (edit.shape(x)[:-1] == rows, bool(edit.made_by(x, *_SUMS, *_CUTS))))
            found[factors[0]] = None
    return [table for table in found if table.shape and table.dtype == "float32"]

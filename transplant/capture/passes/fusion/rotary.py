"""Fuses rotary position embeddings.

Models write the rotation with slices, chunks, stacks or reshapes in many ways, so this pattern compares values. It
includes only operators that move, multiply and add elements. Each element of the result is then a polynomial of the
inputs, and two polynomials that agree on random numbers are, almost surely, the same.
"""

import functools
import itertools

from transplant.capture.passes.fusion.editor import GraphEditor, has_size_expressions
from transplant.capture.passes.fusion.probing import are_close, evaluate_nodes, random_probe
from transplant.ir import GraphValue, Node
from transplant.reference.fused_ops import rotary_embedding

_COMBINING = ("add", "sub", "neg", "cat", "stack", "flatten", "reshape")  # These put the rotated features together.
_SPLITTING = ("slice", "select", "chunk", "split", "unbind", "unflatten")  # These take the features apart.
_MAX_SEARCHED_NODES = 12


def fuse_rotary_embedding(editor: GraphEditor, root: Node) -> GraphValue | None:
    """Replaces a rotation of feature pairs, by two tables of cosines and sines, with `rotary_embedding`.

        x * cos + cat([-x[..., half:], x[..., :half]], -1) * sin    ->    rotary_embedding(x, cos, sin)

    It matches nodes that work only within the last axis, read only `x` and the two tables, and share no intermediate
    result. It tries both assignments of the tables, and both ways to pair features: by halves, and interleaved.
    """
    (result,) = root.outputs
    if root.type not in _COMBINING or result.dtype != "float32" or not result.shape:
        return None
    width = result.shape[-1]
    if not isinstance(width, int) or width % 2:
        return None
    shape = editor.shape(result)
    tables = _find_tables(editor, root, shape[:-1])
    if len(tables) != 2 or {table.shape[-1] for table in tables} not in ({width}, {width // 2}):
        return None
    may_include = functools.partial(_works_within_features, editor, shape[:-1], tables)
    for x, nodes, _ in editor.single_input_subgraphs(root, may_include, tables.__contains__):
        if editor.shape(x) != shape or x.dtype != "float32" or not editor.is_self_contained(nodes):
            continue
        probes = {value: random_probe(value, -1, seed) for seed, value in enumerate([x, *tables])}
        actual = evaluate_nodes(nodes, probes)
        for (cos, sin), interleaved in itertools.product(itertools.permutations(tables), (False, True)):
            if are_close(actual, rotary_embedding(probes[x], probes[cos], probes[sin], interleaved)):
                return editor.add(
                    "rotary_embedding", result, input=x, cos=cos, sin=sin, interleaved=interleaved or None
                )
    return None


def _works_within_features(
    editor: GraphEditor, leading_shape: list[object], tables: list[GraphValue], node: Node
) -> bool:
    """Whether the node may be part of a rotation: it leaves the leading axes alone, and its other axes are fixed.

    The probes have short leading axes, so they could not reveal what a node does along those.
    """
    if node.type not in (*_COMBINING, *_SPLITTING, "mul"):
        return False
    if node.type != "reshape" and has_size_expressions(node):  # A reshape's shape names the leading axes.
        return False
    leading_rank = len(leading_shape)
    for value in [*(operand for operand in node.operands() if operand not in tables), *node.outputs]:
        if editor.shape(value)[:leading_rank] != leading_shape:
            return False
        if not all(isinstance(length, int) for length in value.shape[leading_rank:]):
            return False
    if node.type in _SPLITTING:
        # A slice of a leading axis may keep all of the example, and still cut a longer input.
        axis: int = node.arguments.get("dim", 0) % len(next(node.operands()).shape)
        return axis >= leading_rank
    return True


def _find_tables(editor: GraphEditor, root: Node, leading_shape: list[object]) -> list[GraphValue]:
    """Guesses the cosine and sine tables: one factor of each product that `root` combines. The probes check the guess.

    Of two factors, the table is the one that broadcasts over the leading axes. If that does not decide it, the table is
    the one that no splitting or combining operator has made. The result is empty if the search grows too large.
    """

    def resembles_features(factor: GraphValue) -> tuple[bool, bool]:
        return editor.shape(factor)[:-1] == leading_shape, bool(editor.producer(factor, *_COMBINING, *_SPLITTING))

    tables = []
    queue = [root]
    for node in queue:  # The queue grows during the loop, which makes this a breadth-first search.
        if len(queue) > _MAX_SEARCHED_NODES:
            return []
        operands = list(node.operands())
        if node.type != "mul":
            producers = (editor.producer(operand, *_COMBINING, "mul") for operand in operands)
            queue.extend(producer for producer in producers if producer)
        elif len(operands) == 2:
            tables.append(min(operands, key=resembles_features))
    return [table for table in dict.fromkeys(tables) if table.shape and table.dtype == "float32"]

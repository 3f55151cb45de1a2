"""What an idiom asks of the graph, and how it changes it."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import sympy
import torch

from transplant import registry
from transplant._support.trees import leaves, map_leaves
from transplant.capture.lower.symbols import by_axis_names
from transplant.ir import Expression, Graph, GraphValue, Node
from transplant.reference import torch_forms

VIEWS = ("unsqueeze", "reshape")  # which a weight or a count may pass through on its way to a broadcast
_MAX_IN_A_CONE = 18


class Editor:
    """`stored` are the parameters and buffers. `axes` names the dynamic sizes, so that those of one name are equal."""

    def __init__(self, graph: Graph, stored: Collection[GraphValue], axes: Mapping[sympy.Expr, str]) -> None:
        self.graph, self.stored = graph, stored
        self._named = by_axis_names(axes)
        self.makers: dict[GraphValue, Node] = {}
        self.readers: dict[GraphValue, set[Node | None]] = defaultdict(set, {y: {None} for y in graph.outputs.values()})
        self.positions: dict[Node, tuple[int, ...]] = {}
        self._added: list[Node] = []
        for position, node in enumerate(graph.nodes):
            self._enter(node, (position,))

    def shape(self, value: GraphValue) -> list[int | sympy.Expr]:
        return list(map(self._named, value.shape))

    def made_by(self, value: object, *types: str) -> Node | None:
        node = self.makers.get(value) if isinstance(value, GraphValue) else None
        return node if node and node.type in types else None

    def only_made_for(self, reader: Node, value: object, *types: str) -> Node | None:
        node = self.made_by(value, *types)
        return node if node and self.is_private([reader, node]) else None

    def before(self, value: GraphValue, *types: str) -> GraphValue:
        """What the value was before any number of these operators."""
        while node := self.made_by(value, *types):
            value = node.arguments["input"]
        return value

    def is_private(self, nodes: Sequence[Node]) -> bool:
        """Whether only the first gives results to other nodes."""
        return all(self.readers[y] <= set(nodes) for node in nodes[1:] for y in node.outputs)

    def cones(
        self, root: Node, admits: Callable[[Node], bool], is_aside: Callable[[GraphValue], bool]
    ) -> Iterator[tuple[GraphValue, list[Node], list[GraphValue]]]:
        """Ever larger sets of nodes that compute `root` from one tensor and from values aside; `root` comes first."""
        nodes, edge = [root], dict.fromkeys(root.operands())
        while main := [value for value in edge if not is_aside(value)]:
            if len(main) == 1:
                yield main[0], list(nodes), [value for value in edge if value is not main[0]]
            makers = [self.makers[value] for value in main if value in self.makers]
            latest = max(makers, key=self.positions.__getitem__, default=None)
            if latest is None or not admits(latest) or len(nodes) == _MAX_IN_A_CONE:
                return
            nodes.append(latest)
            edge = {value: None for value in (*edge, *latest.operands()) if value not in latest.outputs}

    def number(self, thing: object) -> float | None:
        """Where it is one fixed number, bare or as a tensor."""
        if isinstance(thing, int | float):
            return thing
        node = self.makers.get(thing) if isinstance(thing, GraphValue) and not thing.shape else None
        if node is None or node.type not in ("tensor", "ones", "sqrt", "div", "mul", "reciprocal", "detach"):
            return None
        given = {value: self.number(value) for value in node.operands()}
        if None in given.values() or has_sizes(node):
            return None
        if node.type == "tensor":
            return float(node.arguments["data"])
        return float(computed([node], {x: torch.tensor(known, dtype=torch.float64) for x, known in given.items()}))

    def add(
        self, type: str, like: GraphValue, shape: Sequence[int | sympy.Expr] | None = None, /, **arguments: object
    ) -> GraphValue:
        """A node for the next `settle`. Its result has the dtype of `like`, and by default its shape."""
        result = GraphValue(like.dtype, list(like.shape if shape is None else shape))
        given = {name: argument for name, argument in arguments.items() if argument is not None}
        self._added.append(Node(registry.find(type), given, [result]))
        return result

    def settle(self, root: Node, result: GraphValue | None) -> None:
        """The last added node takes the place of `root`; with none added, `result` does. None drops the added ones."""
        if result is None:
            self._added = []
            return
        if not self._added:
            for reader in [reader for reader in self.readers[root.outputs[0]] if reader and not reader.bodies]:
                self._leave(reader, may_free=False)
                reader.arguments = map_leaves(
                    reader.arguments, GraphValue, lambda x: result if x in root.outputs else x
                )
                self._enter(reader, self.positions[reader])
            self.add("clone", result, input=result)  # for the outputs, bodies and sizes that still name it
        added, self._added, position = self._added, [], self.positions[root]
        added[-1].outputs = root.outputs
        for index, node in enumerate(added):
            node.scopes, node.where = root.scopes, root.where
            self._enter(node, (*position, index))
        self._leave(root)
        del self.positions[root]
        self._free(added[-1])

    def finish(self) -> None:
        self.graph.nodes = sorted(self.positions, key=self.positions.__getitem__)

    def _enter(self, node: Node, position: tuple[int, ...]) -> None:
        self.positions[node] = position
        self.makers.update(dict.fromkeys(node.outputs, node))
        for value in node.reads():
            self.readers[value].add(node)

    def _leave(self, node: Node, may_free: bool = True) -> None:
        for value in list(node.reads()):
            self.readers[value].discard(node)
            if may_free and value in self.makers:
                self._free(self.makers[value])

    def _free(self, node: Node) -> None:
        if node in self.positions and not any(self.readers[y] for y in node.outputs):
            del self.positions[node]
            self._leave(node)


def has_sizes(node: Node) -> bool:
    return any(leaves(node.arguments, Expression))


def computed(nodes: Sequence[Node], given: Mapping[GraphValue, torch.Tensor]) -> torch.Tensor:
    """The result of a cone, by PyTorch. It is NaN where PyTorch rejects these shapes."""
    tensors = dict(given)
    try:
        for node in reversed(nodes):
            if node.type == "reshape":  # an idiom admits only those that regroup the last axes
                kept = len(node.outputs[0].shape) - (
                    2 if len(node.outputs[0].shape) > len(node.arguments["input"].shape) else 1
                )
                x = tensors[node.arguments["input"]]
                result: object = x.reshape(*x.shape[:kept], *node.outputs[0].shape[kept:])
            else:
                result = torch_forms.call_function(node.form, node.resolve(tensors.__getitem__))
            tensors.update(zip(node.outputs, leaves(result, torch.Tensor), strict=False))
    except (RuntimeError, IndexError, TypeError):
        return torch.tensor(math.nan)
    return tensors[nodes[0].outputs[0]]


def noise_like(value: GraphValue, whole_axis: int, seed: int) -> torch.Tensor:
    """Small, with a length of its own for each axis, counted from the end. Only `whole_axis` has its real length."""
    rank = len(value.shape)
    shape = [n if n == 1 or axis == whole_axis % rank else 1 + rank - axis for axis, n in enumerate(value.shape)]
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def are_equal(one: torch.Tensor, other: torch.Tensor, tolerance: float | torch.Tensor = 1e-9) -> bool:
    return one.shape == other.shape and bool(((one - other).abs() <= tolerance).all())

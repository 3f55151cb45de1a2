"""Gives the fusion patterns a view of the graph with use-def chains, and applies their replacements."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import sympy
import torch

from transplant import registry
from transplant._support.trees import leaves, map_leaves
from transplant.capture.lower.symbols import make_axis_renamer
from transplant.capture.passes.fusion.probing import evaluate_nodes
from transplant.ir import Expression, Graph, GraphValue, Node

_MAX_SUBGRAPH_NODES = 18
_CONSTANT_OPERATIONS = ("tensor", "ones", "sqrt", "div", "mul", "reciprocal", "detach")


class Subgraph(NamedTuple):
    """A group of nodes that computes one result from one main input and some side inputs."""

    input: GraphValue
    nodes: list[Node]  # in reverse execution order, so the node that gives the result comes first
    side_inputs: list[GraphValue]  # such as constants and weights


class GraphEditor:
    """Answers the patterns' questions about one graph, and replaces nodes in it.

    The answers follow each replacement at once, but `graph.nodes` changes only when `finish` is called.

    Args:
        graph: The graph to edit. The bodies of its branches and loops need editors of their own.
        stored: The values that are parameters or buffers.
        axes: The name of each dynamic input axis, by export's symbol.
    """

    def __init__(self, graph: Graph, stored: Collection[GraphValue], axes: Mapping[sympy.Expr, str]) -> None:
        self.stored = stored
        self._graph = graph
        self._in_axis_names = make_axis_renamer(axes)
        self._producers: dict[GraphValue, Node] = {}
        # Among the readers of a value, None means that the graph returns it.
        self._readers: dict[GraphValue, set[Node | None]] = defaultdict(set)
        # The sort key of each node that is in the graph. The nodes that replace node (7,) are (7, 0), (7, 1) and so on.
        self._positions: dict[Node, tuple[int, ...]] = {}
        self._added: list[Node] = []
        for value in graph.outputs.values():
            self._readers[value].add(None)
        for position, node in enumerate(graph.nodes):
            self._register(node, (position,))

    def contains(self, node: Node) -> bool:
        """Whether the node is still in the graph."""
        return node in self._positions

    def shape(self, value: GraphValue) -> list[int | sympy.Expr]:
        """Returns a value's shape in terms of the inputs' axis names, so that axes of the same name compare equal."""
        return list(map(self._in_axis_names, value.shape))

    def producer(self, value: object, *types: str) -> Node | None:
        """Returns the node that defines `value`, if it has one of these types. `value` may be any node argument."""
        node = self._producers.get(value) if isinstance(value, GraphValue) else None
        return node if node and node.type in types else None

    def exclusive_producer(self, reader: Node, value: object, *types: str) -> Node | None:
        """Works like `producer`, but returns the node only if nothing but `reader` uses its results."""
        node = self.producer(value, *types)
        return node if node and self.is_self_contained([reader, node]) else None

    def skip(self, value: GraphValue, *types: str) -> GraphValue:
        """Follows `value` back through any number of operators of these types, and returns the input of the first."""
        while node := self.producer(value, *types):
            value = node.arguments["input"]
        return value

    def is_self_contained(self, nodes: Sequence[Node]) -> bool:
        """Whether only the first node's results are used outside these nodes, so that replacing it removes them all."""
        return all(self._readers[value] <= set(nodes) for node in nodes[1:] for value in node.outputs)

    def single_input_subgraphs(
        self, root: Node, may_include: Callable[[Node], bool], is_side_input: Callable[[GraphValue], bool]
    ) -> Iterator[Subgraph]:
        """Yields the subgraphs that end in `root` and have exactly one main input, from the smallest to the largest.

        The subgraph grows backwards. Each step adds the latest node that defines one of its main inputs. The search
        ends at a node that `may_include` rejects, at the graph's inputs, or at a limit on the number of nodes.

        For `mul(x, sigmoid(x))`, the root alone has two main inputs. With `sigmoid`, only `x` is left, so that subgraph
        is yielded.
        """
        if not may_include(root):
            return
        nodes = [root]
        inputs = list(dict.fromkeys(root.operands()))
        while main_inputs := [value for value in inputs if not is_side_input(value)]:
            if len(main_inputs) == 1:
                yield Subgraph(main_inputs[0], list(nodes), [value for value in inputs if value is not main_inputs[0]])
            producers = [self._producers[value] for value in main_inputs if value in self._producers]
            latest = max(producers, key=self._positions.__getitem__, default=None)
            if latest is None or not may_include(latest) or len(nodes) == _MAX_SUBGRAPH_NODES:
                return
            nodes.append(latest)
            inputs = [value for value in dict.fromkeys([*inputs, *latest.operands()]) if value not in latest.outputs]

    def constant_number(self, argument: object) -> float | None:
        """Returns the value of an argument that is a constant number, and None for any other.

        That is a Python number, or a scalar tensor that is computed from constants alone, such as `sqrt(tensor(2.0))`.
        """
        if isinstance(argument, int | float):
            return argument
        if not isinstance(argument, GraphValue) or argument.shape:
            return None
        node = self.producer(argument, *_CONSTANT_OPERATIONS)
        if node is None or has_size_expressions(node):
            return None
        if node.type == "tensor":
            return float(node.arguments["data"])
        operands = {value: self.constant_number(value) for value in node.operands()}
        if None in operands.values():
            return None
        tensors = {value: torch.tensor(number, dtype=torch.float64) for value, number in operands.items()}
        return float(evaluate_nodes([node], tensors))

    def add(
        self, type: str, like: GraphValue, shape: Sequence[int | sympy.Expr] | None = None, /, **arguments: object
    ) -> GraphValue:
        """Prepares a new node, which the next `replace` inserts, and returns its result.

        The result has the dtype of `like`, and also its shape unless `shape` is given. Arguments that are None are left
        out.
        """
        result = GraphValue(like.dtype, list(like.shape if shape is None else shape))
        given = {name: argument for name, argument in arguments.items() if argument is not None}
        self._added.append(Node(registry.find(type), given, [result]))
        return result

    def discard_added_nodes(self) -> None:
        """Forgets the nodes that a pattern has prepared before it found that it does not match."""
        self._added = []

    def replace(self, root: Node, result: GraphValue) -> None:
        """Replaces `root` by the added nodes, and removes the nodes that are then unused.

        `result` is the result of the last added node, which takes over the root's output value. If no node was added,
        `result` is an existing value, and the root's readers read that instead.
        """
        if not self._added:
            self._redirect_readers(root.outputs[0], result)
            # The graph's outputs, bodies and size expressions still name the root's value, so a copy defines it. If
            # none of them does, the copy is removed below.
            self.add("clone", result, input=result)
        added = self._added
        self._added = []
        added[-1].outputs = root.outputs
        for index, node in enumerate(added):
            node.scopes = root.scopes
            node.where = root.where
            self._register(node, (*self._positions[root], index))
        self._remove(root)
        self._remove_if_unused(added[-1])

    def finish(self) -> None:
        """Writes the edited list of nodes back into the graph."""
        self._graph.nodes = sorted(self._positions, key=self._positions.__getitem__)

    def _redirect_readers(self, old: GraphValue, new: GraphValue) -> None:
        """Replaces `old` by `new` among the tensor arguments of its readers, apart from branches and loops."""
        for reader in list(self._readers[old]):
            if reader is None or reader.bodies:
                continue
            for value in reader.reads():
                self._readers[value].discard(reader)
            reader.arguments = map_leaves(reader.arguments, GraphValue, lambda value: new if value is old else value)
            self._register(reader, self._positions[reader])

    def _register(self, node: Node, position: tuple[int, ...]) -> None:
        """Enters a node at this position, as the producer of its outputs and a reader of its inputs."""
        self._positions[node] = position
        self._producers.update(dict.fromkeys(node.outputs, node))
        for value in node.reads():
            self._readers[value].add(node)

    def _remove(self, node: Node) -> None:
        """Removes a node, and recursively the nodes that only it has used."""
        del self._positions[node]
        for value in list(node.reads()):
            self._readers[value].discard(node)
            if value in self._producers:
                self._remove_if_unused(self._producers[value])

    def _remove_if_unused(self, node: Node) -> None:
        if self.contains(node) and not any(self._readers[value] for value in node.outputs):
            self._remove(node)


def has_size_expressions(node: Node) -> bool:
    """Whether an argument of the node is computed from dynamic sizes."""
    return any(leaves(node.arguments, Expression))

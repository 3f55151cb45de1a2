"""Merges the graph of another mode into the usual one: training, or a first call. What they share is computed once."""

import difflib
from collections.abc import Callable

import numpy as np

from transplant import registry
from transplant._support.trees import leaves, map_leaves
from transplant.capture.lower.translate import Translation
from transplant.errors import UnsupportedError
from transplant.ir import Expression, GraphValue, Node, sizes
from transplant.registry.values import Arguments

Switch = Callable[[GraphValue, GraphValue], tuple[str, Arguments]]  # picks the other mode's value or the usual one


def merge_training(plain: Translation, noisy: Translation) -> None:
    _merge(plain, noisy, [], lambda other, usual: ("in_training", {"input": other, "otherwise": usual}))


def merge_phase(plain: Translation, first: Translation, number: int) -> None:
    """The last input says which phase it is."""
    test = Node(registry.find("eq"), {"input": plain.inputs[-1], "other": number}, [GraphValue("bool")])
    _merge(
        plain,
        first,
        [test],
        lambda other, usual: ("where", {"condition": test.outputs[0], "input": other, "other": usual}),
    )


def _merge(plain: Translation, noisy: Translation, first: list[Node], switch: Switch) -> None:
    """Changes `plain`, unless it raises."""
    if len(plain.outputs) != len(noisy.outputs):
        raise UnsupportedError("it then has other outputs")
    if any(node.bodies for node in (*plain.nodes, *noisy.nodes)):
        raise UnsupportedError("it has branches or loops")
    by_keys = {stored.keys: value for value, stored in plain.stored.items()}
    merge = _Merge(dict(zip(noisy.inputs, plain.inputs, strict=True)), first, switch)
    merge.twins |= {value: by_keys[stored.keys] for value, stored in noisy.stored.items()}
    steps = difflib.SequenceMatcher(None, list(map(_step, plain.nodes)), list(map(_step, noisy.nodes)), autojunk=False)
    for kind, start, stop, noisy_start, noisy_stop in steps.get_opcodes():
        usual, others = plain.nodes[start:stop], noisy.nodes[noisy_start:noisy_stop]
        if kind == "equal":
            for pair in zip(usual, others, strict=True):
                merge.add_common(*pair)
        else:
            merge.nodes += usual
            merge.add_noisy(others)
    plain.outputs, plain.nodes = list(map(merge.chosen, plain.outputs, noisy.outputs)), merge.nodes


def _step(node: Node) -> str:
    """Equal for the same operation in the same place, on any tensors."""

    def shown(thing: GraphValue | Expression | np.ndarray) -> object:
        if isinstance(thing, Expression):
            return sizes.text_of(thing, lambda value: "x")
        return thing.tobytes() if isinstance(thing, np.ndarray) else [thing.dtype, thing.shape]

    given = map_leaves([node.arguments, node.outputs], (GraphValue, Expression, np.ndarray), shown)
    return repr([node.type, [scope.path for scope in node.scopes], node.name, given])


class _Merge:
    def __init__(self, twins: dict[GraphValue, GraphValue], nodes: list[Node], switch: Switch) -> None:
        self.twins = twins  # what stands in the merged graph for each value of the other mode
        self.nodes, self.switch = nodes, switch
        self.makers: dict[GraphValue, Node] = {}  # of what only the other mode computes
        self.switches: dict[tuple[GraphValue, GraphValue], GraphValue] = {}

    def add_common(self, usual: Node, noisy: Node) -> None:
        others = leaves(noisy.arguments, GraphValue)
        arguments = map_leaves(usual.arguments, GraphValue, lambda value: self.chosen(value, next(others)))
        self.nodes.append(Node(**{**vars(usual), "arguments": arguments}))
        self.twins.update(zip(noisy.outputs, usual.outputs, strict=True))

    def add_noisy(self, nodes: list[Node]) -> None:
        def rebound(size: Expression) -> Expression:
            for symbol in size.formula.atoms(sizes.TensorSymbol):
                symbol.value = self.twins.get(symbol.value, symbol.value)
            return sizes.expression(size.formula)

        for node in nodes:
            node.arguments = map_leaves(
                map_leaves(node.arguments, Expression, rebound), GraphValue, self.twins.__getitem__
            )
            self.twins.update({value: value for value in node.outputs})
            self.makers.update(dict.fromkeys(node.outputs, node))
            self.nodes.append(node)

    def chosen(self, usual: GraphValue, other: GraphValue) -> GraphValue:
        noisy = self.twins[other]
        maker = self.makers.get(noisy)
        if noisy is usual or (maker and "Dropout" in maker.type and maker.arguments["input"] is usual):
            return noisy
        if (noisy.dtype, noisy.shape) != (usual.dtype, usual.shape):
            raise UnsupportedError("its tensors then have other shapes")
        if (usual, noisy) not in self.switches:
            self.switches[usual, noisy] = result = GraphValue(usual.dtype, usual.shape)
            beside, (type, arguments) = maker or self.nodes[-1], self.switch(noisy, usual)
            self.nodes.append(Node(registry.find(type), arguments, [result], beside.scopes, beside.where))
        return self.switches[usual, noisy]

"""A model as a flat list of calls of mappings, in PyTorch's terms."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from transplant._support.trees import leaves, map_leaves
from transplant.registry import Form
from transplant.registry.values import Arguments

if TYPE_CHECKING:
    import sympy  # it takes a third of a second, which a spec without size expressions need not pay


@dataclass(eq=False)
class GraphValue:
    """A tensor. Capture gives it a `shape`; a spec's gets `dtype` and `example` when PyTorch first runs the graph."""

    dtype: str = ""
    shape: list["int | sympy.Expr"] = field(default_factory=list)  # with a sympy expression for each dynamic size
    example: tuple[int, ...] = ()  # the shape, for the example inputs


@dataclass(frozen=True)
class Expression:
    """An argument that is computed from tensors' sizes: a number, or a list of numbers. See `sizes`."""

    formula: "sympy.Expr"
    values: tuple[GraphValue, ...]  # those that it names
    evaluate: Callable[[Callable[[GraphValue], Any]], Any]  # given what stands for each value: anything with a `shape`


@dataclass(frozen=True)
class Scope:
    """One call of a module, or of a spec's block."""

    path: str
    kind: str  # its class
    call: str  # tells two calls of one module apart


@dataclass(eq=False)
class Node:
    form: Form
    arguments: Arguments  # for the build function: constants, `GraphValue`s and `Expression`s, also in lists
    outputs: list[GraphValue]
    scopes: tuple[Scope, ...] = ()  # outermost first
    where: str = ""  # file and line
    name: str | None = None  # the prefix of its tensors in the checkpoint
    label: str = ""  # the name, or one made up from the type
    keys: list[str] = field(default_factory=list)  # of the tensors that a captured node reads through its name
    module_arguments: Arguments = field(default_factory=dict)  # for the PyTorch constructor alone
    bodies: list["Graph"] = field(default_factory=list)  # of a branch or a loop; they may read the values around them

    @property
    def type(self) -> str:
        return self.form.name

    @property
    def title(self) -> str:
        return f"{self.where}: {self.label} ({self.type})"

    @property
    def is_discrete(self) -> bool:
        rule = self.form.mapping.discrete
        inner = (node for body in self.bodies for node in body.nodes)
        return bool(rule(self.arguments) if callable(rule) else rule) or any(node.is_discrete for node in inner)

    @property
    def selects(self) -> bool:
        """Whether the numbers in its inputs decide how many items it gives."""
        by_a_mask = self.type == "index" and any(value.dtype == "bool" for value in self.operands())
        return by_a_mask or self.type in ("argwhere", "masked_select", "nms", "nonzero")

    @property
    def tests_for_nan(self) -> bool:
        """Whether it is `isnan` or a relative of it, such as `x != x`, to which `nan_to_num` and `nansum` decompose."""
        operands = list(leaves(self.arguments, GraphValue))
        compares_with_itself = self.type in ("eq", "ne") and len(operands) == 2 and operands[0] is operands[1]
        return compares_with_itself or self.type in ("isfinite", "isnan", "nanmedian")

    def operands(self) -> Iterator[GraphValue]:
        """What it computes with: its arguments, and what its bodies take from around them."""
        yield from leaves(self.arguments, GraphValue)
        for body in self.bodies:
            yield from body.outer_values()

    def reads(self) -> Iterator[GraphValue]:
        yield from self.operands()
        for expression in leaves(self.arguments, Expression):
            yield from expression.values

    def resolve(self, look_up: Callable[[GraphValue], object]) -> Arguments:
        """The arguments, with tensors looked up and expressions computed."""

        def computed(thing: object) -> object:
            if isinstance(thing, Expression):
                return thing.evaluate(look_up)
            if not isinstance(thing, list):
                return thing
            # x.shape[2:] inside a list stands for its items.
            items = [(computed(item), isinstance(item, Expression)) for item in thing]
            return [part for item, spread in items for part in (item if spread and type(item) is list else [item])]

        return {name: map_leaves(computed(given), GraphValue, look_up) for name, given in self.arguments.items()}


@dataclass
class Graph:
    """One entry point of a model. Weights are named by their keys, so several graphs can share them."""

    inputs: dict[str, GraphValue]
    nodes: list[Node]
    outputs: dict[str, GraphValue]
    name: str = "forward"
    state: dict[str, str] = field(default_factory=dict)  # each input that the call before fills, with that one's output

    def live_nodes(self) -> list[Node]:
        """The nodes that some output depends on."""
        return list(self._live_reads())

    def outer_values(self) -> list[GraphValue]:
        """Those that a body reads and does not define."""
        reads = self._live_reads()
        own = {*self.inputs.values(), *(value for node in reads for value in node.outputs)}
        read = [*(value for values in reads.values() for value in values), *self.outputs.values()]
        return [value for value in dict.fromkeys(read) if value not in own]

    def _live_reads(self) -> dict[Node, list[GraphValue]]:
        """Asks each node once, since asking twice would double the time with each level of nested branches."""
        needed, reads = set(self.outputs.values()), {}
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs):
                reads[node] = list(node.reads())
                needed.update(reads[node])
        return dict(reversed(reads.items()))

    def before_choices(self) -> set[Node]:
        """The nodes that choose, and those whose last bit reaches one through no layer with weights."""
        read, found = set[GraphValue](), set()
        for node in reversed(list(with_inner(self.nodes))):
            is_read = bool(read.intersection(node.outputs))
            if node.bodies and is_read:
                read.update(value for body in node.bodies for value in body.outputs.values())
            elif not node.bodies and (node.is_discrete or (is_read and not node.form.mapping.weights)):
                read.update(node.reads())
                found.add(node)
        return found

    def before_nan_tests(self) -> set[Node]:
        """The nodes whose results reach a test for NaN."""
        read, found = set[GraphValue](), set[Node]()
        for node in reversed(self.nodes):
            inner = list(with_inner([node]))
            if read.intersection(node.outputs) or any(step.tests_for_nan for step in inner):
                found.update(inner)
                read.update(node.operands())
        return found

    def after_selections(self) -> set[Node]:
        """The nodes that read what is left after a mask, a threshold or NMS. That may be nothing."""
        left, found = set[GraphValue](), set[Node]()
        for node in self.nodes:
            inner = list(with_inner([node]))
            if any(step.selects or left.intersection(step.reads()) for step in inner):
                found.update(inner)
                left.update(node.outputs)
        return found


def with_inner(nodes: Iterable[Node]) -> Iterator[Node]:
    """Each branch or loop comes after the nodes inside it."""
    for node in nodes:
        for body in node.bodies:
            yield from with_inner(body.nodes)
        yield node


def body_of(inputs: Iterable[GraphValue], nodes: list[Node], outputs: Iterable[GraphValue], name: str) -> Graph:
    """A body's inputs and outputs count by position."""
    taken, given = ({str(place): value for place, value in enumerate(side)} for side in (inputs, outputs))
    return Graph(taken, nodes, given, name)

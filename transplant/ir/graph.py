"""Defines the graph: a model as a list of nodes in execution order, each of which calls one mapping of the registry.

The graph is in SSA form, so exactly one node or input defines each value. Values and nodes compare by identity. A
branch (`If`) or a loop (`While`) is a node with nested graphs, its *bodies*. A body may read the values of the
enclosing graphs directly.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from transplant._support.trees import leaves, map_leaves
from transplant.registry import Alias
from transplant.registry.values import Arguments

if TYPE_CHECKING:
    import sympy  # Importing it takes a third of a second, which a spec without size expressions need not pay.


@dataclass(eq=False)
class GraphValue:
    """A tensor in the graph.

    Attributes:
        dtype: The name of the dtype, such as "float32". In a graph that comes from a spec, it is empty until PyTorch
            has run the graph.
        shape: The symbolic shape, with a sympy expression for each dynamic size. Only capture fills it in.
        example: The shape for the example inputs. It is filled in when PyTorch first runs the graph.
    """

    dtype: str = ""
    shape: list["int | sympy.Expr"] = field(default_factory=list)
    example: tuple[int, ...] = ()


@dataclass(frozen=True)
class Expression:
    """A node's argument that is computed from tensors' sizes at run time, such as `x.size(1) // 2` or `x.shape[2:]`.

    Create one with the functions of `ir.sizes`.

    Attributes:
        formula: The computation, as a sympy expression.
        values: The tensors that the formula names. An input that appears only through the name of an axis is not
            among them.
        evaluate: Computes the result, a number or a list of numbers. It takes a function that returns the tensor for a
            graph value, where a tensor is any object with a `shape`.
    """

    formula: "sympy.Expr"
    values: tuple[GraphValue, ...]
    evaluate: Callable[[Callable[[GraphValue], Any]], Any]


@dataclass(frozen=True)
class Scope:
    """One call of a module, or of a spec's block.

    Attributes:
        path: The module's path in the model, such as "layer1.0.conv1".
        kind: The name of the module's class.
        call: An identifier that distinguishes two calls of the same module.
    """

    path: str
    kind: str
    call: str


@dataclass(eq=False)
class Node:
    """One call of a mapping, or one branch or loop.

    Attributes:
        alias: The registry's entry, under the name by which this node calls it.
        arguments: The arguments of the mapping's build function: constants, `GraphValue`s and `Expression`s, which may
            also be nested in lists.
        outputs: The values that the node defines.
        scopes: The module calls that contain the node, outermost first.
        where: The source location, as "file:line".
        name: The prefix of the node's tensors in the checkpoint.
        label: The name that messages and Keras layers use. It is `name`, or else is derived from the type.
        keys: The checkpoint keys of the tensors that a captured node reads through its `name`.
        module_arguments: Arguments that only the constructor of the PyTorch module takes.
        bodies: The two arms of a branch, or the body of a loop.
    """

    alias: Alias
    arguments: Arguments
    outputs: list[GraphValue]
    scopes: tuple[Scope, ...] = ()
    where: str = ""
    name: str | None = None
    label: str = ""
    keys: list[str] = field(default_factory=list)
    module_arguments: Arguments = field(default_factory=dict)
    bodies: list["Graph"] = field(default_factory=list)

    @property
    def type(self) -> str:
        """The layer type as a spec writes it, such as "Conv2d" or "add"."""
        return self.alias.name

    @property
    def title(self) -> str:
        """The node's location, label and type, for the start of a message."""
        return f"{self.where}: {self.label} ({self.type})"

    @property
    def is_discrete(self) -> bool:
        """Whether a result can jump when an input changes slightly, as for `argmax` or a comparison.

        A branch or loop is discrete if a node inside it is.
        """
        rule = self.alias.mapping.discrete
        if rule(self.arguments) if callable(rule) else rule:
            return True
        return any(node.is_discrete for body in self.bodies for node in body.nodes)

    @property
    def selects(self) -> bool:
        """Whether the number of items in the result depends on the values of the inputs, as for `nonzero`."""
        if self.type == "index":
            return any(value.dtype == "bool" for value in self.operands())
        return self.type in ("argwhere", "masked_select", "nms", "nonzero")

    @property
    def tests_for_nan(self) -> bool:
        """Whether the node tests for NaN. That includes `x != x`, to which `nan_to_num` and `nansum` decompose."""
        operands = list(leaves(self.arguments, GraphValue))
        compares_with_itself = self.type in ("eq", "ne") and len(operands) == 2 and operands[0] is operands[1]
        return compares_with_itself or self.type in ("isfinite", "isnan", "nanmedian")

    def operands(self) -> Iterator[GraphValue]:
        """Yields the node's tensor arguments, and then the outer values that its bodies read."""
        yield from leaves(self.arguments, GraphValue)
        for body in self.bodies:
            yield from body.outer_values()

    def reads(self) -> Iterator[GraphValue]:
        """Yields every value that the node depends on: its operands, and the tensors that its size expressions name."""
        yield from self.operands()
        for expression in leaves(self.arguments, Expression):
            yield from expression.values

    def resolve(self, look_up: Callable[[GraphValue], object]) -> Arguments:
        """Returns the arguments with each value replaced by `look_up(value)`, and each size expression evaluated."""
        return {
            name: map_leaves(_evaluate_expressions(argument, look_up), GraphValue, look_up)
            for name, argument in self.arguments.items()
        }


def _evaluate_expressions(argument: object, look_up: Callable[[GraphValue], object]) -> object:
    """Evaluates the size expressions in one argument of a node.

    Inside a list, an expression that gives a list is spliced in: `[1, x.shape[2:]]` becomes `[1, height, width]`.
    """
    if isinstance(argument, Expression):
        return argument.evaluate(look_up)
    if not isinstance(argument, list):
        return argument
    items: list[object] = []
    for item in argument:
        result = _evaluate_expressions(item, look_up)
        if isinstance(item, Expression) and type(result) is list:
            items.extend(result)
        else:
            items.append(result)
    return items


@dataclass
class Graph:
    """One entry point of a model, or one body of a branch or loop.

    The graph holds no weights. Nodes refer to them by checkpoint key, so several graphs can share them.

    Attributes:
        state: Maps each input that carries state to the output that fills it for the next call.
    """

    inputs: dict[str, GraphValue]
    nodes: list[Node]
    outputs: dict[str, GraphValue]
    name: str = "forward"
    state: dict[str, str] = field(default_factory=dict)

    def live_nodes(self) -> list[Node]:
        """Returns the nodes that some output depends on, in execution order."""
        return list(self._reads_of_live_nodes())

    def outer_values(self) -> list[GraphValue]:
        """Returns the free variables of a body: the values that it reads or returns, but does not define."""
        reads = self._reads_of_live_nodes()
        defined = set(self.inputs.values())
        defined.update(value for node in reads for value in node.outputs)
        used = [value for values in reads.values() for value in values]
        used.extend(self.outputs.values())
        return [value for value in dict.fromkeys(used) if value not in defined]

    def _reads_of_live_nodes(self) -> dict[Node, list[GraphValue]]:
        """Maps each live node, in execution order, to the values that it reads.

        `Node.reads` recurses into the node's bodies. Returning its results lets callers avoid a second call, which
        would double the time with each level of nested branches.
        """
        needed = set(self.outputs.values())
        reads: dict[Node, list[GraphValue]] = {}
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs):
                reads[node] = list(node.reads())
                needed.update(reads[node])
        return dict(reversed(reads.items()))

    def before_choices(self) -> set[Node]:
        """Returns the discrete nodes, and the nodes whose results reach one without passing a layer with weights.

        The last bit of such a result can decide a comparison or an `argmax`. In `gt(div(linear(relu(x)), 3), 0)`, the
        result holds `gt` and `div`. The search enters branches and loops, but those nodes are not in the result.
        """
        reaching: set[GraphValue] = set()  # the values that reach a discrete node
        found: set[Node] = set()
        for node in reversed(list(walk_nodes(self.nodes))):
            reaches_a_choice = bool(reaching.intersection(node.outputs))
            if node.bodies:
                if reaches_a_choice:
                    reaching.update(value for body in node.bodies for value in body.outputs.values())
            elif node.is_discrete or (reaches_a_choice and not node.alias.mapping.weights):
                reaching.update(node.reads())
                found.add(node)
        return found

    def before_nan_tests(self) -> set[Node]:
        """Returns the tests for NaN, and the nodes whose results reach one.

        These nodes must give NaN exactly where PyTorch does. A branch or loop counts as a whole, with all nodes in it.
        """
        tested: set[GraphValue] = set()  # the values that reach a test
        found: set[Node] = set()
        for node in reversed(self.nodes):
            members = list(walk_nodes([node]))
            if tested.intersection(node.outputs) or any(member.tests_for_nan for member in members):
                found.update(members)
                tested.update(node.operands())
        return found

    def inside_loops(self) -> set[Node]:
        """Returns the nodes in the bodies of loops, at any depth."""
        loops = (node for node in walk_nodes(self.nodes) if node.type == "While")
        return {node for loop in loops for node in walk_nodes(loop.bodies[0].nodes)}

    def after_selections(self) -> set[Node]:
        """Returns the nodes that select items by their values, as a mask or NMS does, and the nodes that depend on one.

        A selection may keep nothing, so these nodes must work on empty tensors. A branch or loop counts as a whole,
        with all nodes in it.
        """
        maybe_empty: set[GraphValue] = set()
        found: set[Node] = set()
        for node in self.nodes:
            members = list(walk_nodes([node]))
            if any(member.selects or maybe_empty.intersection(member.reads()) for member in members):
                found.update(members)
                maybe_empty.update(node.outputs)
        return found


def walk_nodes(nodes: Iterable[Node]) -> Iterator[Node]:
    """Yields the nodes and all nodes nested in their bodies. Each branch or loop comes after the nodes inside it."""
    for node in nodes:
        for body in node.bodies:
            yield from walk_nodes(body.nodes)
        yield node


def make_body(inputs: Iterable[GraphValue], nodes: list[Node], outputs: Iterable[GraphValue], name: str) -> Graph:
    """Creates the body of a branch or loop. Its inputs and outputs are positional, so they are named "0", "1", ..."""
    return Graph(_named_by_position(inputs), nodes, _named_by_position(outputs), name)


def _named_by_position(values: Iterable[GraphValue]) -> dict[str, GraphValue]:
    return {str(position): value for position, value in enumerate(values)}

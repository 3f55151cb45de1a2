"""Folds a captured graph into a spec's layers, with blocks for repeated submodules and `repeat` for runs of layers.

It only shortens the config: `expand` turns the result back into an equivalent graph. Module calls are folded if
their layers are the same except for constant arguments. Those that differ become the block's parameters:

    body.0.conv (stride 2), relu, body.1.conv (stride 1), relu, body.2.conv (stride 1), relu, ...

becomes

    blocks:
      Unit: {params: {stride: 1}, layers: [{name: conv, type: Conv2d, stride: $stride}, {type: relu}]}
    layers:
      - {name: body.0, type: Unit, stride: 2}
      - {name: body.$i, type: Unit, repeat: {i: 1..4}}
"""

import inspect
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from transplant import registry
from transplant._support.trees import leaves
from transplant.ir import Expression, Graph, GraphValue, Node, Scope
from transplant.registry.control import BODY_KEYS
from transplant.registry.values import Arguments
from transplant.spec.model import Block, Layer
from transplant.spec.parse import LAYER_KEYS
from transplant.spec.wiring import BlockCall, LayerWriter, NodeOrBlockCall, relative_path, with_inner_steps


@dataclass(eq=False)
class _CallTree:
    """One call of a module, with the nodes and the further calls inside it.

    Attributes:
        children: Those nodes and calls, in the order in which they ran.
        end: The position of its last node in the graph.
        height: How many levels of calls lie inside it.
        steps: What represents it in its parent: its children's steps, or one `BlockCall` once it is folded.
    """

    scope: Scope
    children: list["_CallTree | NodeOrBlockCall"] = field(default_factory=list)
    end: int = 0
    height: int = 0
    steps: list[NodeOrBlockCall] = field(default_factory=list)

    def steps_of_children(self) -> list[NodeOrBlockCall]:
        steps = []
        for child in self.children:
            steps += child.steps if isinstance(child, _CallTree) else [child]
        return steps


@dataclass
class _BlockCandidate:
    """A module call, written as if it were a block.

    Attributes:
        inputs: The values that it reads from outside.
        results: Its values that are read outside.
        writer: Holds its layers.
        literals: The constant arguments, which may become parameters, by the layer's index and the argument's name.
    """

    call: _CallTree
    inputs: list[GraphValue]
    results: list[GraphValue]
    writer: LayerWriter
    literals: dict[tuple[int, str], object]


class Folding:
    """Converts a graph to the `blocks`, `layers` and `outputs` of a spec. The constructor does the work.

    Attributes:
        outputs: The name of the tensor behind each of the graph's outputs.
        axes: The names of the dynamic axes, which no tensor may have.
        inner_steps: For each If and While node, the folded steps of each of its bodies.
    """

    def __init__(self, graph: Graph, axes: set[str]) -> None:
        self.blocks: dict[str, Block] = {}
        self.axes = axes
        self.inner_steps: dict[Node, list[list[NodeOrBlockCall]]] = {}
        steps = self.fold_graph(graph, ())
        input_names = {value: name for name, value in graph.inputs.items()}
        writer = LayerWriter(steps, "", input_names, list(graph.outputs.values()), axes, self.inner_steps)
        self.layers = _join_repeats(writer.layers)
        self.outputs = writer.outputs or []

    def fold_graph(self, graph: Graph, enclosing: tuple[Scope, ...]) -> list[NodeOrBlockCall]:
        """Return the graph's nodes with repeated module calls replaced by block calls, from the innermost outwards.

        For a body of an If or a While, `enclosing` are the module calls around it. Only calls within those are
        folded.
        """
        for node in graph.nodes:
            if node.bodies:
                self.inner_steps[node] = [self.fold_graph(body, node.scopes) for body in node.bodies]
        last_read = {value: index for index, node in enumerate(graph.nodes) for value in node.reads()}
        last_read.update(dict.fromkeys(graph.outputs.values(), len(graph.nodes)))
        root, calls = _build_call_tree(graph.nodes, enclosing)
        calls.sort(key=lambda call: call.height)
        for _, level in itertools.groupby(calls, lambda call: call.height):
            groups = defaultdict(list)
            for call in level:
                call.steps = call.steps_of_children()
                candidate = self.make_candidate(call, last_read)
                if candidate:
                    groups[_structure_key(candidate)].append(candidate)
            for group in groups.values():
                count = len(group)
                length = len(group[0].writer.layers)
                if count * length > count + length + 2:  # The calls and the block take fewer lines than the layers.
                    self.fold_group(group)
        return root.steps_of_children()

    def make_candidate(self, call: _CallTree, last_read: dict[GraphValue, int]) -> _BlockCandidate | None:
        """Write a module call as a block, or return None if it cannot be one.

        `last_read` holds the position of the last node that reads each value.
        """
        steps = call.steps
        path = call.scope.path
        if len(steps) < 2:
            return None
        for step in with_inner_steps(steps, self.inner_steps):
            needs_its_name = step.keys or isinstance(step, BlockCall)
            if needs_its_name and relative_path(step.name or "", path) is None:
                return None  # It reads weights from outside the module, which a block cannot name.
        if any(step.name == path for step in steps) and any(step.keys for step in steps):
            return None  # A layer has the module's own name, which it would lose inside a block.
        produced = [value for step in steps for value in step.outputs]
        inside = set(produced)
        inputs = list(dict.fromkeys(value for step in steps for value in step.reads() if value not in inside))
        results = [value for value in produced if last_read.get(value, -1) > call.end]
        if not results:
            return None
        names = dict(zip(inputs, _numbered_names("x"), strict=False))
        writer = LayerWriter(steps, path, names, results, self.axes, self.inner_steps)
        literals = {}
        for index, (step, layer) in enumerate(zip(steps, writer.layers, strict=True)):
            for key, default in self.variable_arguments(step).items():
                if not any(leaves(step.arguments.get(key), (GraphValue, Expression))):
                    literals[index, key] = layer.arguments.get(key, default)
        return _BlockCandidate(call, inputs, results, writer, literals)

    def variable_arguments(self, step: NodeOrBlockCall) -> Arguments:
        """Return the arguments of a step in which two calls of one block may differ, each with its default.

        A constant's data never becomes a parameter, and neither does what the weights' shapes determine.
        """
        if isinstance(step, BlockCall):
            return self.blocks[step.type].params
        if step.type == "tensor":
            return {}
        mapping = step.alias.mapping
        defaults = {}
        for name, parameter in mapping.signature.parameters.items():
            has_default = parameter.default is not inspect.Parameter.empty and parameter.default is not None
            if name not in mapping.told and (name in step.arguments or has_default):
                defaults[name] = parameter.default
        return defaults

    def fold_group(self, group: list[_BlockCandidate]) -> None:
        """Define one block for calls of the same structure, and replace each call's steps by a call of that block."""
        first = group[0]
        layers = [replace(layer, arguments=dict(layer.arguments)) for layer in first.writer.layers]
        # Each parameter has a column, which holds its value in each call. Values are compared by `repr`, so that
        # 1, 1.0 and True differ.
        columns: dict[str, list[object]] = {}
        for index, key in first.literals:
            column = [candidate.literals[index, key] for candidate in group]
            if len(set(map(repr, column))) > 1:
                name = _parameter_name(key, column, columns)
                columns[name] = column
                layers[index].arguments[key] = f"${name}"
        defaults = {name: _commonest(column) for name, column in columns.items()}
        block_name = self.new_block_name(first.call.scope.kind)
        inputs = [first.writer.names[value] for value in first.inputs]
        self.blocks[block_name] = Block(inputs, defaults, _join_repeats(layers), first.writer.outputs)
        for index, member in enumerate(group):
            arguments = {
                name: column[index] for name, column in columns.items() if repr(column[index]) != repr(defaults[name])
            }
            call = member.call
            keys = [key for step in with_inner_steps(call.steps, self.inner_steps) for key in step.keys]
            call.steps = [BlockCall(block_name, arguments, member.inputs, member.results, call.scope.path, keys)]

    def new_block_name(self, class_name: str) -> str:
        """Name a block after its module's class. The name must differ from every layer type, whatever the case."""
        stem = re.sub(r"\W", "", class_name) or "Block"
        taken = {word.lower() for word in (*registry.all_aliases(), *self.blocks, "Sequential", *BODY_KEYS)}
        return next(name for name in _numbered_names(stem, "_") if name.lower() not in taken)


def _numbered_names(stem: str, separator: str = "") -> Iterator[str]:
    """Yield `stem`, `stem2`, `stem3` and so on."""
    yield stem
    for number in itertools.count(2):
        yield f"{stem}{separator}{number}"


def _parameter_name(argument: str, column: list[object], columns: dict[str, list[object]]) -> str:
    """Name a parameter after its argument. Two arguments of one name share a parameter if they agree in every call."""
    return next(
        name
        for name in _numbered_names(argument)
        if repr(columns.get(name, column)) == repr(column) and name not in LAYER_KEYS
    )


def _commonest(column: list[object]) -> object:
    """Return the value that occurs most often. The values may be lists, so they are counted by their `repr`."""
    text = Counter(map(repr, column)).most_common(1)[0][0]
    return next(value for value in column if repr(value) == text)


def _structure_key(candidate: _BlockCandidate) -> str:
    """Return all that describes a call except the values of its literals. Calls with equal keys can share a block."""
    layers = []
    for index, layer in enumerate(candidate.writer.layers):
        fixed = [(key, value) for key, value in layer.arguments.items() if (index, key) not in candidate.literals]
        layers.append((layer.type, layer.name, layer.inputs, layer.outputs, layer.bodies, fixed))
    module_class = candidate.call.scope.kind
    return repr((module_class, len(candidate.inputs), layers, sorted(candidate.literals), candidate.writer.outputs))


def _build_call_tree(nodes: list[Node], enclosing: tuple[Scope, ...]) -> tuple[_CallTree, list[_CallTree]]:
    """Group nodes by the module calls that they ran in. Return the tree's root, and a list of all other calls.

    The calls in `enclosing` are left out of the tree. A node that lies outside them becomes a child of the root.
    """
    root = _CallTree(Scope("", "", ""))
    stack = [root]
    calls = []
    for position, node in enumerate(nodes):
        scopes = node.scopes[len(enclosing) :] if node.scopes[: len(enclosing)] == enclosing else ()
        # Leave the calls that have ended, and enter those that begin with this node.
        still_open = 0
        for call, scope in zip(stack[1:], scopes, strict=False):
            if call.scope != scope:
                break
            still_open += 1
        del stack[still_open + 1 :]
        for scope in scopes[still_open:]:
            call = _CallTree(scope)
            calls.append(call)
            stack[-1].children.append(call)
            stack.append(call)
        stack[-1].children.append(node)
        for height, call in enumerate(reversed(stack)):
            call.end = position
            call.height = max(call.height, height)
    return root, calls


def _join_repeats(layers: list[Layer]) -> list[Layer]:
    """Replace each run of equal layers with consecutive names, such as `body.0` and `body.1`, by one `repeat`."""
    runs: list[list[Layer]] = []
    for written in layers:
        bodies = {key: replace(body, layers=_join_repeats(body.layers)) for key, body in written.bodies.items()}
        layer = replace(written, bodies=bodies)
        if runs and _is_next_repetition(runs[-1][-1], layer):
            runs[-1].append(layer)
        else:
            runs.append([layer])
    return [_as_one_layer(run) for run in runs]


def _is_next_repetition(earlier: Layer, layer: Layer) -> bool:
    """Return whether `layer` equals `earlier`, except that the number that ends its name is one higher."""
    stem, number = _split_number(layer)
    is_next_name = stem is not None and _split_number(earlier) == (stem, number - 1)
    return is_next_name and replace(earlier, name=layer.name) == layer


def _as_one_layer(run: list[Layer]) -> Layer:
    """Return the layer that repeats as this run: with a count if the names start at 0, and otherwise with a range."""
    if len(run) == 1:
        return run[0]
    stem, first = _split_number(run[0])
    repeat = {"i": f"{first}..{first + len(run) - 1}"} if first else len(run)
    return replace(run[0], name=f"{stem}$i", repeat=repeat)


def _split_number(layer: Layer) -> tuple[str | None, int]:
    """Split a layer's name into a stem and its final number. The stem is None if the layer cannot be repeated.

    That is so if its name ends in no number, or if it has `outputs`, whose names could not be defined twice.
    """
    found = re.fullmatch(r"(|.*\D)(0|[1-9]\d*)", layer.name or "")
    return (found[1], int(found[2])) if found and not layer.outputs else (None, 0)

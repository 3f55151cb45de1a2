"""Expands a spec into a flat graph, and checks every type, argument and tensor name on the way.

Blocks are inlined and repetitions are unrolled. Each node gets the full path under which the checkpoint holds its
tensors. For a block `Unit` of a layer `conv` and a ReLU:

    {name: body.$i, type: Unit, repeat: 2}  ->  body.0.conv, body.0.relu, body.1.conv, body.1.relu

Shapes are not known here. `reference/` finds them when it runs the graph in PyTorch.
"""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from transplant import registry
from transplant._support.trees import as_list, leaves
from transplant.errors import SpecError, did_you_mean
from transplant.ir import Expression, Graph, GraphValue, Node, Scope, make_body
from transplant.registry.control import BODY_KEYS, IF, WHILE
from transplant.registry.values import Arguments
from transplant.spec import calls, limits
from transplant.spec.arguments import NameResolver
from transplant.spec.constants import load_constant
from transplant.spec.fields import key_hint
from transplant.spec.indexing import TENSOR_NAME, indexing_layers
from transplant.spec.model import PREVIOUS, SKIPPED, UNREADABLE, Block, Input, Layer, Output, Spec, next_of
from transplant.spec.problems import Problems, TooManyProblems, each_error
from transplant.spec.templates import instantiate, substitute

_TOO_MANY_LAYERS = (
    f"With its blocks and repetitions expanded, the config exceeds the limit of {limits.MAX_LAYERS:,} layers."
)


# A faulty layer is taken to have this many results, which is enough for whatever reads them next.
_PLACEHOLDER_COUNT = 32


class _LimitPassed(SpecError):
    """The expansion is too large to go on with. The message begins with a file and a line."""


@dataclass
class _BlockFrame:
    """The names that are visible in one call of a block, in a body of an If or a While, or at the top level.

    Attributes:
        prefix: What precedes a layer's name in its full path, such as "body.0.".
        params: The values of the `$parameters`.
        scopes: The block calls that enclose the frame, outermost first.
        names: The tensors that the frame has defined so far.
        previous: The results of the last layer.
        enclosing: The tensors that a body can read from the layers above it. A block sees none.
        may_lack_names: Whether a faulty layer may have failed to define its names. Any name is then accepted.
    """

    prefix: str
    params: Arguments
    scopes: tuple[Scope, ...]
    names: dict[str, GraphValue] = field(default_factory=dict)
    previous: list[GraphValue] = field(default_factory=list)
    enclosing: dict[str, GraphValue] = field(default_factory=dict)
    may_lack_names: bool = False

    def has(self, name: str) -> bool:
        return name in self.names or name in self.enclosing or (name == PREVIOUS and bool(self.previous))

    def find(self, name: str) -> GraphValue:
        """Return the tensor with this name, or raise a SpecError."""
        if not self.has(name):
            if self.may_lack_names:
                return GraphValue()
            hint = (
                did_you_mean(name, self.enclosing | self.names)
                or " A layer can read only the inputs, and the layers above it in the same block."
            )
            raise SpecError(f"Unknown tensor '{name}'.{hint}")
        return self.names.get(name) or self.enclosing.get(name) or self.previous[0]

    def define(self, names: list[str], values: list[GraphValue]) -> None:
        """Name the first of the values. A name can be defined only once."""
        if len(names) > len(values):
            raise SpecError(f"'outputs' has {len(names)} names, but there are only {len(values)} results.")
        for name, value in zip(names, values, strict=False):
            if name in self.names:
                raise SpecError(
                    f"The name '{name}' is already taken. To apply a layer's weights again, "
                    "keep its name and add 'outputs: [another_name]'."
                )
            if name != SKIPPED:
                self.names[name] = value


def expand(spec: Spec, problems: Problems | None = None) -> Graph:
    """Return the flat graph of a spec. `problems` holds the mistakes that parsing has found, if any.

    Raises:
        SpecError: Types, arguments or names are wrong. Each mistake has a line that begins with its file and line.
    """
    problems = Problems() if problems is None else problems
    with problems.collecting():
        graph = _Expansion(spec, problems).graph()
    problems.raise_if_any()
    return graph


class _Expansion:
    """Walks a spec's layers in order and appends their nodes to one graph.

    Attributes:
        count: How many layers and repetitions have been visited. It enforces the limit, and numbers the block
            calls.
        nodes: The nodes so far, of the graph or of the body that is being expanded.
        axes: For each named dynamic axis, the first input that has it and the axis' position there.
        aliases: For each value that shares its memory in PyTorch, all the values that share it.
        overwritten: For each value whose memory an in-place layer has overwritten, that layer's node.
        problems: The mistakes so far. After one, the walk goes on with placeholders for that layer's results.
        faulty: The written layers that have a mistake. Their further repetitions are not checked.
    """

    def __init__(self, spec: Spec, problems: Problems) -> None:
        self.spec = spec
        self.problems = problems
        self.faulty: set[tuple[int, str, str]] = set()
        self.file = str(spec.path or "spec")
        self.count = 0
        self.nodes: list[Node] = []
        self.inputs = {name: GraphValue() for name in spec.inputs}
        self.axes: dict[str, tuple[GraphValue, int]] = {}
        for name, described in reversed(spec.inputs.items()):
            for position, axis in enumerate(described.shape):
                if isinstance(axis, str):
                    self.axes[axis] = self.inputs[name], position
        self.aliases: dict[GraphValue, list[GraphValue]] = {}
        self.overwritten: dict[GraphValue, Node] = {}

    def graph(self) -> Graph:
        """Expand the preprocessing, the layers and the outputs, and return the graph."""
        names = {name: self.add_preprocessing(name, described) for name, described in self.spec.inputs.items()}
        frame = _BlockFrame("", {}, (), names, list(names.values())[:1])
        counts: dict[str, int] = {}
        for layer in self.spec.layers:
            if self.min_layer_count(layer, counts) > limits.MAX_LAYERS:
                raise SpecError(f"{self.file}:{layer.line}: {_TOO_MANY_LAYERS}")
        self.add_layers(self.spec.layers, frame)
        outputs = {}
        for name, output in (self.spec.outputs or {"output_0": Output(PREVIOUS)}).items():
            try:
                outputs[name] = self.read(output.value, frame)
                self.check_not_overwritten([outputs[name]])
            except SpecError as problem:
                self.problems.add(SpecError(f"{self.file}:{output.line}: {problem}"))
        return Graph(self.inputs, self.nodes, outputs, state={name: next_of(name) for name in self.spec.state})

    def min_layer_count(self, layer: Layer, counts: dict[str, int], depth: int = 0) -> int:
        """Return a lower bound on how many layers this one expands to, so that far too many are refused at once.

        `counts` caches the result for each block. `add_layers` does the exact count.
        """
        if layer.when is not True or depth > limits.MAX_BLOCK_DEPTH:
            return 0

        def total(layers: list[Layer]) -> int:
            return sum(self.min_layer_count(inner, counts, depth + 1) for inner in layers)

        if layer.type in self.spec.blocks and layer.type not in counts:
            counts[layer.type] = 0  # This ends the recursion for a block that holds itself, which gets its own error.
            counts[layer.type] = total(self.spec.blocks[layer.type].layers)
        per_repetition = counts.get(layer.type, 1) + total(layer.layers or [])
        return per_repetition * (layer.repeat if type(layer.repeat) is int else 1)

    def add_preprocessing(self, name: str, described: Input) -> GraphValue:
        """Add the nodes for an input's `preprocess`, if it has one, and return what layers read as it."""
        if not described.preprocess:
            return self.inputs[name]
        layers = [Layer("to", arguments={"dtype": "float32"})]
        if described.preprocess.get("reverse_channels"):
            layers.append(Layer("flip", arguments={"dims": [1]}))
        for step, operation in (("scale", "mul"), ("mean", "sub"), ("std", "div")):
            if step in described.preprocess:
                data = _per_channel(as_list(described.preprocess[step]), len(described.shape))
                layers.append(Layer("tensor", step, {"data": data, "dtype": "float32"}))
                layers.append(Layer(operation, inputs=[PREVIOUS, step]))
        frame = _BlockFrame(f"{name}.", {}, (), previous=[self.inputs[name]])
        self.add_layers(layers, frame)
        return frame.previous[0]

    def add_layers(self, layers: list[Layer], frame: _BlockFrame) -> None:
        """Add every repetition of each layer, and record their mistakes."""
        for written in layers:
            self.count_one(written)
            is_instantiated = False
            with self.recording_mistakes(written, frame):
                for layer, params in instantiate(written, frame.params):
                    if written.repeat is not None:
                        self.count_one(written)
                    self.add_or_skip_layer(written, layer, frame, params)
                is_instantiated = True
            if not is_instantiated or written.type == UNREADABLE:
                frame.may_lack_names = True
                frame.previous = [GraphValue() for _ in range(_PLACEHOLDER_COUNT)]

    def count_one(self, written: Layer) -> None:
        """Count a layer or a repetition, and end the expansion if there are too many."""
        self.count += 1
        if self.count > 2 * limits.MAX_LAYERS or len(self.nodes) >= limits.MAX_LAYERS:
            raise _LimitPassed(f"{self.file}:{written.line}: {_TOO_MANY_LAYERS}")

    def add_or_skip_layer(self, written: Layer, layer: Layer, frame: _BlockFrame, params: Arguments) -> None:
        """Add one repetition of a layer. If it is faulty, later layers get placeholders for its results."""
        is_known_faulty = written.type == UNREADABLE or (self.faulty and _identity(written) in self.faulty)
        if not is_known_faulty:
            with self.recording_mistakes(written, frame):
                for name in layer.inputs or []:
                    if "[" not in name and not frame.has(name):  # This does not keep the arguments from being checked.
                        with self.recording_mistakes(written, frame):
                            frame.find(name)
                        frame.enclosing[name] = GraphValue()
                self.add_layer(layer, frame, params)
                return
        frame.previous = [GraphValue() for _ in range(_PLACEHOLDER_COUNT)]
        for name in layer.outputs or [layer.name or SKIPPED]:
            frame.names.setdefault(name, GraphValue())
        frame.may_lack_names |= any(did_you_mean(key, ("name", "outputs")) for key in layer.arguments)

    @contextlib.contextmanager
    def recording_mistakes(self, written: Layer, frame: _BlockFrame) -> Iterator[None]:
        """Record the errors of the block, each with the file and the line of the layer or of its argument."""
        try:
            yield
        except (_LimitPassed, TooManyProblems):
            raise
        except SpecError as problem:
            self.faulty.add(_identity(written))
            for error in each_error(problem):
                key = error.key if isinstance(error, calls.ArgumentError) else ""
                message = f"{self.file}:{written.lines.get(key, written.line)}: {error}"
                inside = f" (in '{frame.prefix[:-1]}')" if frame.prefix else ""
                self.problems.add(SpecError(message + inside), identity=message)

    def read(self, name: str, frame: _BlockFrame) -> GraphValue:
        """Return the tensor with this name. An index, as in `lstm[:, -1]`, adds the nodes that apply it."""
        stem, bracket, _ = name.partition("[")
        if frame.has(name) or not bracket:
            return frame.find(name)
        # The bounds of a slice may name tensors. `previous` must mean there what it means for the layer.
        visible = {tensor: frame.find(tensor) for tensor in TENSOR_NAME.findall(name)}
        inner = _BlockFrame(frame.prefix, {}, frame.scopes, previous=[frame.find(stem)], enclosing=visible)
        for layer in indexing_layers(name):
            self.add_layer(layer, inner, {})
        return inner.previous[0]

    def add_layer(self, layer: Layer, frame: _BlockFrame, params: Arguments) -> None:
        """Add the nodes of one layer whose parameters are filled in, and name its results in the frame."""
        inputs = None if layer.inputs is None else [self.read(name, frame) for name in layer.inputs]
        reads = frame.previous[:1] if inputs is None else inputs
        is_sequential = layer.type.lower().rsplit(".", 1)[-1] == "sequential" and layer.type not in self.spec.blocks
        if is_sequential != (layer.layers is not None):
            raise SpecError(
                f"A Sequential needs 'layers', and no other type can have that key. This layer is a '{layer.type}'."
            )
        is_source = False  # A layer without tensor inputs, such as a constant, does not become `previous`.
        if not layer.when:
            results = reads
        elif layer.layers is not None:
            numbered = [replace(inner, name=inner.name or str(index)) for index, inner in enumerate(layer.layers)]
            results = self.call_block(layer, Block(["x"], {}, numbered), reads, frame, params)
        elif layer.type in self.spec.blocks:
            block = self.spec.blocks[layer.type]
            reads = frame.previous[: len(block.inputs)] if inputs is None else inputs
            results = self.call_block(layer, block, reads, frame, {})
        elif layer.type in BODY_KEYS:
            results = self.add_control(layer, reads, frame, params).outputs
        else:
            node = self.add_node(layer, inputs, frame)
            results = node.outputs
            is_source = not node.alias.mapping.tensor_parameters
        if layer.outputs:
            frame.define(layer.outputs, results)
        elif layer.name and results:
            frame.define([layer.name], results)
        if not is_source:
            frame.previous = results

    def call_block(
        self, layer: Layer, block: Block, inputs: list[GraphValue], caller: _BlockFrame, inherited: Arguments
    ) -> list[GraphValue]:
        """Inline one call of a block or a Sequential in a new frame, and return its results.

        Args:
            layer: The calling layer, which gives the name and the arguments.
            block: The layers to inline.
            inputs: The tensors for the block's inputs.
            caller: The frame of the calling layer.
            inherited: The caller's parameters that stay visible. A Sequential inherits all, and a block none.
        """
        callers = [scope.kind for scope in caller.scopes]
        if layer.layers is None and layer.type in callers:
            raise SpecError(f"The block '{layer.type}' contains itself: {' > '.join([*callers, layer.type])}.")
        if len(callers) >= limits.MAX_BLOCK_DEPTH:
            raise SpecError(f"Blocks nest deeper than the limit of {limits.MAX_BLOCK_DEPTH}.")
        for key in layer.arguments:
            if key not in block.params:
                raise calls.ArgumentError(key, f"'{layer.type}' has no parameter '{key}'.{key_hint(key, block.params)}")
        params = {**inherited, **block.params, **layer.arguments}
        missing = [key for key, value in params.items() if value is ...]
        if missing:
            raise SpecError(f"'{layer.type}' needs the parameter '{missing[0]}'.")
        if len(inputs) != len(block.inputs):
            raise SpecError(f"'{layer.type}' takes the inputs [{', '.join(block.inputs)}], but gets {len(inputs)}.")
        prefix = f"{caller.prefix}{layer.name}." if layer.name else caller.prefix
        scope = Scope(prefix[:-1], layer.type, str(self.count))
        frame = _BlockFrame(prefix, params, (*caller.scopes, scope), previous=inputs[:1])
        frame.define(block.inputs, inputs)
        self.add_layers(block.layers, frame)
        try:
            return [self.read(name, frame) for name in block.outputs] if block.outputs else frame.previous
        except SpecError as problem:
            self.problems.add(SpecError(f"{self.file}:{block.line}: In the outputs of '{layer.type}': {problem}"))
            return [GraphValue() for _ in block.outputs or []]

    def add_control(self, layer: Layer, inputs: list[GraphValue], frame: _BlockFrame, params: Arguments) -> Node:
        """Add the node of an If or a While, with each of its bodies as a graph of its own."""
        missing = [key for key in BODY_KEYS[layer.type] if key not in layer.bodies]
        if missing:
            raise SpecError(f"{layer.type} needs '{missing[0]}', as in {missing[0]}: {{layers: [...], outputs: [y]}}.")
        alias = IF if layer.type == IF.name else WHILE
        arguments, _ = calls.bind(alias, inputs, layer.arguments, functools.partial(self.resolver, frame))
        carried = arguments.get("carried", [])
        bodies = [self.expand_body(key, block, len(carried), frame, params) for key, block in layer.bodies.items()]
        counts = [len(body.outputs) for body in bodies]
        if alias is WHILE and counts != [len(carried) + 1]:
            raise SpecError(
                f"The body's outputs must be the next condition, followed by the {len(carried)} carried tensor(s)."
            )
        if len(set(counts)) > 1:
            raise SpecError(
                f"'then' returns {counts[0]} tensor(s), but 'else' returns {counts[1]}. Both must return the same "
                "number."
            )
        outputs = [GraphValue() for _ in range(len(carried) or counts[0])]
        where = f"{self.file}:{layer.line}"
        label = frame.prefix + (layer.name or alias.name.lower())
        self.nodes.append(Node(alias, arguments, outputs, frame.scopes, where, None, label, bodies=bodies))
        return self.nodes[-1]

    def expand_body(self, key: str, block: Block, carried_count: int, caller: _BlockFrame, params: Arguments) -> Graph:
        """Return the graph of the body under `key`. It may read every tensor that the caller can."""
        if len(block.inputs) != carried_count:
            raise calls.ArgumentError(key, f"'inputs' of the {key} must name the {carried_count} carried tensor(s).")
        inputs = [GraphValue() for _ in block.inputs]
        visible = caller.enclosing | caller.names
        frame = _BlockFrame(caller.prefix, params, caller.scopes, previous=inputs[:1], enclosing=visible)
        frame.may_lack_names = caller.may_lack_names
        frame.define(block.inputs, inputs)
        outer_nodes = self.nodes
        self.nodes = []
        self.add_layers(block.layers, frame)
        outputs = [self.read(str(name), frame) for name in substitute(block.outputs or [PREVIOUS], params)]
        body = make_body(inputs, self.nodes, outputs, key)
        self.nodes = outer_nodes
        return body

    def resolver(self, frame: _BlockFrame, own_input: GraphValue | None) -> NameResolver:
        """Return the resolver for the arguments of a layer in this frame, whose first input is `own_input`."""

        def parse(text: str) -> Expression:
            # This imports sympy, which takes a third of a second that a spec without expressions need not pay.
            from transplant.spec.expressions import parse_expression

            return parse_expression(text, frame.find, own_input, self.axes)

        def names_a_tensor(text: str) -> bool:
            stem = text.partition("[")[0]
            return frame.has(text) or (frame.has(stem) and stem != "shape")  # `shape[0]` is a size.

        return NameResolver(names_a_tensor, lambda name: self.read(name, frame), parse)

    def add_node(self, layer: Layer, inputs: list[GraphValue] | None, frame: _BlockFrame) -> Node:
        """Add the node of a module or a function. `inputs` is None if the layer does not list any."""
        given = dict(layer.arguments)
        alias = calls.choose_alias(registry.find(layer.type, self.spec.blocks), given, len(inputs or []))
        in_place = given.pop("inplace", False)
        if type(in_place) is not bool:
            raise calls.ArgumentError("inplace", "'inplace' must be true or false.")
        if alias.name == "tensor":
            given = load_constant(given, self.spec.folder)
        if inputs is None:
            inputs = frame.previous[:1] if calls.needs_input(alias, given) else []
        arguments, module_arguments = calls.bind(alias, inputs, given, functools.partial(self.resolver, frame))
        # A layer without a name reads its weights under the path of the enclosing block.
        name = frame.prefix + layer.name if layer.name else frame.prefix[:-1]
        label = name if layer.name else frame.prefix + alias.name.lower()
        outputs = [GraphValue() for _ in layer.outputs or [SKIPPED]]
        node = Node(
            alias, arguments, outputs, frame.scopes, f"{self.file}:{layer.line}", name, label, [], module_arguments
        )
        self.track_memory(node, in_place)
        self.nodes.append(node)
        return node

    def track_memory(self, node: Node, in_place: bool) -> None:
        """Record which values share memory in PyTorch, and which of them an `inplace: true` layer overwrites.

        The graph has no in-place writes. That gives PyTorch's results only if no overwritten value is read again.
        """
        tensors = list(leaves(node.arguments, GraphValue))
        self.check_not_overwritten(tensors)
        is_view = node.alias.mapping.view
        if tensors and (in_place or is_view):
            sharing = self.aliases.setdefault(tensors[0], [tensors[0]])
            if not is_view:
                self.overwritten |= dict.fromkeys(sharing, node)
                sharing.clear()
            sharing += node.outputs
            self.aliases |= dict.fromkeys(node.outputs, sharing)

    def check_not_overwritten(self, values: list[GraphValue]) -> None:
        """Refuse to read a value whose memory an in-place layer has overwritten."""
        writers = [self.overwritten[value] for value in values if value in self.overwritten]
        if writers:
            writer = writers[0]
            raise SpecError(
                f"This reads a tensor that {writer.label} ({writer.where}) has overwritten with 'inplace: true', so "
                "PyTorch would read that layer's result here. To get that result, name the layer and use it as the "
                "input. To get the earlier values, remove 'inplace'."
            )


def _identity(written: Layer) -> tuple[int, str, str]:
    """Return what tells a written layer from the others. Several may share a line, inside a Sequential."""
    return written.line, written.type, repr(written.arguments)


def _per_channel(numbers: list[object], rank: int) -> object:
    """Nest numbers so that they broadcast along axis 1 of a tensor: [a, b] becomes [[[a]], [[b]]] for rank 4."""
    if len(numbers) == 1:
        return numbers[0]
    for _ in range(rank - 2):
        numbers = [[number] for number in numbers]
    return numbers

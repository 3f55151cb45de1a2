"""Expands a spec's blocks into a flat graph, and checks every type, argument and name on the way."""

import functools
from dataclasses import dataclass, field, replace
from typing import Any

from transplant import registry
from transplant._support.trees import as_list, leaves
from transplant.errors import SpecError, did_you_mean
from transplant.ir import Expression, Graph, GraphValue, Node, Scope, body_of
from transplant.registry.control import BODY_KEYS, IF, WHILE
from transplant.registry.values import Arguments
from transplant.spec import calls, limits
from transplant.spec.arguments import Namespace
from transplant.spec.constants import load_constant
from transplant.spec.fields import key_hint
from transplant.spec.indexing import indexing_layers
from transplant.spec.model import PREVIOUS, SKIPPED, Block, Input, Layer, Output, Spec, next_of
from transplant.spec.templates import instances, substitute


class _LocatedError(SpecError):
    """Already names its file and line."""


@dataclass
class _Frame:
    """The inside of one call of a block."""

    prefix: str
    params: dict[str, Any]
    scopes: tuple[Scope, ...]
    names: dict[str, GraphValue] = field(default_factory=dict)
    previous: list[GraphValue] = field(default_factory=list)
    around: dict[str, GraphValue] = field(default_factory=dict)  # what a body sees of the layers above it

    def has(self, name: str) -> bool:
        return name in self.names or name in self.around or (name == PREVIOUS and bool(self.previous))

    def find(self, name: str) -> GraphValue:
        if not self.has(name):
            hint = (
                did_you_mean(name, self.around | self.names)
                or " A layer reads inputs, and layers above it in the same block."
            )
            raise SpecError(f"Unknown tensor '{name}'.{hint}")
        return self.names.get(name) or self.around.get(name) or self.previous[0]

    def define(self, names: list[str], refs: list[GraphValue]) -> None:
        if len(names) > len(refs):
            raise SpecError(f"'outputs' has {len(names)} names, but there are only {len(refs)} results.")
        for name, ref in zip(names, refs, strict=False):
            if name in self.names:
                raise SpecError(
                    f"The name '{name}' is already taken. To apply a layer's weights again, "
                    "keep its name and add 'outputs: [another_name]'."
                )
            if name != SKIPPED:
                self.names[name] = ref


def expand(spec: Spec) -> Graph:
    return _Expansion(spec).graph()


class _Expansion:
    def __init__(self, spec: Spec) -> None:
        self.spec, self.file = spec, str(spec.path or "spec")
        self.count = 0
        self.nodes: list[Node] = []
        self.inputs = {name: GraphValue() for name in spec.inputs}
        pairs = (
            (name, pair) for name, described in reversed(spec.inputs.items()) for pair in enumerate(described.shape)
        )
        self.axes = {axis: (self.inputs[name], index) for name, (index, axis) in pairs if isinstance(axis, str)}
        self.memory: dict[GraphValue, list[GraphValue]] = {}  # all that shares a value's memory
        self.overwritten: dict[GraphValue, Node] = {}  # each value whose memory a later node has written

    def graph(self) -> Graph:
        names = {name: self.preprocessed(name, described) for name, described in self.spec.inputs.items()}
        frame = _Frame("", {}, (), names, list(names.values())[:1])
        counts: dict[str, int] = {}
        for layer in self.spec.layers:
            if self.least_count(layer, counts) > limits.LAYERS:
                raise SpecError(f"{self.file}:{layer.line}: {_TOO_MANY}")
        self.run(self.spec.layers, frame)
        outputs = {}
        for name, output in (self.spec.outputs or {"output_0": Output(PREVIOUS)}).items():
            try:
                outputs[name] = self.read(output.value, frame)
                self.check_not_overwritten([outputs[name]])
            except SpecError as problem:
                raise SpecError(f"{self.file}:{output.line}: {problem}") from problem
        return Graph(self.inputs, self.nodes, outputs, state={name: next_of(name) for name in self.spec.state})

    def least_count(self, layer: Layer, counts: dict[str, int], depth: int = 0) -> int:
        """How many layers this surely stands for, so that far too many are refused at once. `run` counts exactly."""
        if layer.when is not True or depth > limits.BLOCK_DEPTH:
            return 0
        if layer.type in self.spec.blocks and layer.type not in counts:
            counts[layer.type] = 0  # a block that holds itself gets its own error
            counts[layer.type] = sum(
                self.least_count(inner, counts, depth + 1) for inner in self.spec.blocks[layer.type].layers
            )
        inner = counts.get(layer.type, 1) + sum(
            self.least_count(inner, counts, depth + 1) for inner in layer.layers or []
        )
        return inner * (layer.repeat if type(layer.repeat) is int else 1)

    def preprocessed(self, name: str, described: Input) -> GraphValue:
        if not described.preprocess:
            return self.inputs[name]
        layers = [Layer("to", arguments={"dtype": "float32"})]
        for step, operation in (("scale", "mul"), ("mean", "sub"), ("std", "div")):
            if step in described.preprocess:
                numbers = as_list(described.preprocess[step])
                for _ in described.shape[2:]:
                    numbers = [[number] for number in numbers]
                data = numbers if len(numbers) > 1 else as_list(described.preprocess[step])[0]
                layers.append(Layer("tensor", step, {"data": data, "dtype": "float32"}))
                layers.append(Layer(operation, inputs=[PREVIOUS, step]))
        frame = _Frame(f"{name}.", {}, (), {}, [self.inputs[name]])
        self.run(layers, frame)
        return frame.previous[0]

    def run(self, layers: list[Layer], frame: _Frame) -> None:
        for written in layers:
            try:
                self.count += 1
                for layer, params in instances(written, frame.params):
                    self.count += written.repeat is not None
                    if self.count > 2 * limits.LAYERS or len(self.nodes) >= limits.LAYERS:
                        raise SpecError(_TOO_MANY)
                    self.apply(layer, frame, params)
            except _LocatedError:
                raise
            except SpecError as problem:
                line = written.lines.get(getattr(problem, "key", ""), written.line)
                inside = f" (in '{frame.prefix[:-1]}')" if frame.prefix else ""
                raise _LocatedError(f"{self.file}:{line}: {problem}{inside}") from problem

    def read(self, name: str, frame: _Frame) -> GraphValue:
        """A tensor by its name, or a part of one, as in `lstm[:, -1]`."""
        stem, bracket, _ = name.partition("[")
        if frame.has(name) or not bracket:
            return frame.find(name)
        inner = _Frame(frame.prefix, {}, frame.scopes, previous=[frame.find(stem)])
        for layer in indexing_layers(name):
            self.apply(layer, inner, {})
        return inner.previous[0]

    def apply(self, layer: Layer, frame: _Frame, params: Arguments) -> None:
        inputs = None if layer.inputs is None else [self.read(name, frame) for name in layer.inputs]
        reads = frame.previous[:1] if inputs is None else inputs
        is_sequential = layer.type.lower().rsplit(".", 1)[-1] == "sequential" and layer.type not in self.spec.blocks
        if is_sequential != (layer.layers is not None):
            raise SpecError(f"A Sequential has 'layers', and no other type does. This is a '{layer.type}'.")
        is_source = False
        if not layer.when:
            results = reads
        elif layer.layers is not None:
            numbered = [replace(inner, name=inner.name or str(index)) for index, inner in enumerate(layer.layers)]
            results = self.call_block(layer, Block(["x"], {}, numbered), reads, frame, params)
        elif block := self.spec.blocks.get(layer.type):
            reads = frame.previous[: len(block.inputs)] if inputs is None else inputs
            results = self.call_block(layer, block, reads, frame, {})
        elif layer.type in BODY_KEYS:
            results = self.add_control(layer, reads, frame, params).outputs
        else:
            node = self.add_node(layer, inputs, frame)
            results, is_source = node.outputs, not node.form.mapping.tensor_parameters
        frame.define(layer.outputs or ([layer.name] if layer.name and results else []), results)
        if not is_source:
            frame.previous = results

    def call_block(
        self, layer: Layer, block: Block, inputs: list[GraphValue], caller: _Frame, outer: Arguments
    ) -> list[GraphValue]:
        callers = [scope.kind for scope in caller.scopes]
        if layer.layers is None and layer.type in callers:
            raise SpecError(f"The block '{layer.type}' holds itself: {' > '.join([*callers, layer.type])}.")
        if len(callers) >= limits.BLOCK_DEPTH:
            raise SpecError(f"Blocks nest deeper than the limit of {limits.BLOCK_DEPTH}.")
        for key in layer.arguments:
            if key not in block.params:
                raise calls.ArgumentError(key, f"'{layer.type}' has no parameter '{key}'.{key_hint(key, block.params)}")
        params = {**outer, **block.params, **layer.arguments}
        if missing := [key for key, value in params.items() if value is ...]:
            raise SpecError(f"'{layer.type}' needs the parameter '{missing[0]}'.")
        if len(inputs) != len(block.inputs):
            raise SpecError(f"'{layer.type}' takes the inputs [{', '.join(block.inputs)}], but gets {len(inputs)}.")
        prefix = f"{caller.prefix}{layer.name}." if layer.name else caller.prefix
        frame = _Frame(
            prefix, params, (*caller.scopes, Scope(prefix[:-1], layer.type, str(self.count))), previous=inputs[:1]
        )
        frame.define(block.inputs, inputs)
        self.run(block.layers, frame)
        try:
            return [self.read(name, frame) for name in block.outputs] if block.outputs else frame.previous
        except SpecError as problem:
            raise _LocatedError(f"{self.file}:{block.line}: In the outputs of '{layer.type}': {problem}") from problem

    def add_control(self, layer: Layer, inputs: list[GraphValue], frame: _Frame, params: Arguments) -> Node:
        if missing := [key for key in BODY_KEYS[layer.type] if key not in layer.bodies]:
            raise SpecError(f"{layer.type} needs '{missing[0]}', as in {missing[0]}: {{layers: [...], outputs: [y]}}.")
        form = IF if layer.type == IF.name else WHILE
        arguments, _ = calls.bind(form, inputs, layer.arguments, functools.partial(self.namespace, frame))
        carried = arguments.get("carried", [])
        bodies = [self.body(key, block, len(carried), frame, params) for key, block in layer.bodies.items()]
        counts = [len(body.outputs) for body in bodies]
        if form is WHILE and counts != [len(carried) + 1]:
            raise SpecError(f"The body must give the next condition, and then its {len(carried)} carried tensor(s).")
        if len(set(counts)) > 1:
            raise SpecError(f"'then' gives {counts[0]} tensor(s), and 'else' {counts[1]}. They must give as many.")
        outputs = [GraphValue() for _ in range(len(carried) or counts[0])]
        where, label = f"{self.file}:{layer.line}", frame.prefix + (layer.name or form.name.lower())
        self.nodes.append(Node(form, arguments, outputs, frame.scopes, where, None, label, bodies=bodies))
        return self.nodes[-1]

    def body(self, key: str, block: Block, count: int, caller: _Frame, params: Arguments) -> Graph:
        if len(block.inputs) != count:
            raise calls.ArgumentError(key, f"'inputs' of the {key} must name the {count} carried tensor(s).")
        inputs = [GraphValue() for _ in block.inputs]
        frame = _Frame(caller.prefix, params, caller.scopes, {}, inputs[:1], caller.around | caller.names)
        frame.define(block.inputs, inputs)
        outer, self.nodes = self.nodes, []
        self.run(block.layers, frame)
        outputs = [self.read(str(name), frame) for name in substitute(block.outputs or [PREVIOUS], params)]
        inner, self.nodes = self.nodes, outer
        return body_of(inputs, inner, outputs, key)

    def namespace(self, frame: _Frame, own_input: GraphValue | None) -> Namespace:
        def parsed(text: str) -> Expression:
            from transplant.spec.expressions import parse_expression  # with sympy

            return parse_expression(text, frame.find, own_input, self.axes)

        return Namespace(frame.has, frame.find, parsed)

    def add_node(self, layer: Layer, inputs: list[GraphValue] | None, frame: _Frame) -> Node:
        given = dict(layer.arguments)
        form = calls.choose_form(registry.find(layer.type, self.spec.blocks), given, len(inputs or []))
        in_place = given.pop("inplace", False)
        if type(in_place) is not bool:
            raise calls.ArgumentError("inplace", "'inplace' must be true or false.")
        if form.name == "tensor":
            given = load_constant(given, self.spec.folder)
        if inputs is None:
            inputs = frame.previous[:1] if calls.needs_input(form, given) else []
        arguments, module_arguments = calls.bind(form, inputs, given, functools.partial(self.namespace, frame))
        name = frame.prefix + layer.name if layer.name else frame.prefix[:-1]
        label = name if layer.name else frame.prefix + form.name.lower()
        outputs = [GraphValue() for _ in layer.outputs or [SKIPPED]]
        node = Node(
            form, arguments, outputs, frame.scopes, f"{self.file}:{layer.line}", name, label, [], module_arguments
        )
        self.track_memory(node, in_place)
        self.nodes.append(node)
        return node

    def track_memory(self, node: Node, in_place: bool) -> None:
        tensors = list(leaves(node.arguments, GraphValue))
        self.check_not_overwritten(tensors)
        if tensors and (in_place or node.form.mapping.view):
            sharing = self.memory.setdefault(tensors[0], [tensors[0]])
            if not node.form.mapping.view:
                self.overwritten |= dict.fromkeys(sharing, node)
                sharing.clear()
            sharing += node.outputs
            self.memory |= dict.fromkeys(node.outputs, sharing)

    def check_not_overwritten(self, values: list[GraphValue]) -> None:
        if writer := next(filter(None, map(self.overwritten.get, values)), None):
            raise SpecError(
                f"This reads a tensor that {writer.label} ({writer.where}) has overwritten with 'inplace: true'. "
                "In PyTorch it would see that layer's result: name that layer and read it here. "
                "To read the earlier values, remove 'inplace'."
            )


_TOO_MANY = f"With its blocks and repetitions expanded, the spec passes the limit of {limits.LAYERS:,} layers."

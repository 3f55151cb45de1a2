"""Writes a sequence of graph nodes as a spec's layers, with only the names and `inputs` that they need.

`folding` uses it for the top level and for each block. It is the inverse of `expand`, so it must follow that
module's rules: a layer reads the previous result by default, and its name also names its first result.

    a = fc(x); b = relu(a); c = add(b, x)

becomes

    {name: fc, type: Linear}, {type: relu}, {type: add, inputs: [previous, x]}
"""

import functools
import itertools
import keyword
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from transplant._support.trees import as_list, map_leaves
from transplant.ir import Expression, Graph, GraphValue, Node, sizes
from transplant.registry import takes_list
from transplant.registry.values import Arguments
from transplant.spec import calls
from transplant.spec.model import PREVIOUS, SKIPPED, Block, Layer


@dataclass(eq=False)
class BlockCall:
    """A call of a block, which replaces the nodes that were folded into it. It has the attributes of a `Node`.

    Attributes:
        type: The block's name.
        arguments: The parameters in which this call differs from the block's defaults.
        name: The path of the module that was called.
        keys: The checkpoint keys that the folded nodes read.
    """

    type: str
    arguments: Arguments
    inputs: list[GraphValue]
    outputs: list[GraphValue]
    name: str
    keys: list[str]

    def reads(self) -> Iterator[GraphValue]:
        return iter(self.inputs)


NodeOrBlockCall = Node | BlockCall
# A config would read these words as a tensor, a constant or a Python keyword, not as the name of an axis.
_UNSAFE_AXIS_NAME = re.compile(
    r"x\d*|_\d*|previous|inf|nan|none|null|true|false|yes|no|on|off|" + "|".join(keyword.kwlist), re.I
)


def is_safe_axis(axis: str, inputs: Collection[str]) -> bool:
    """Return whether a size expression can refer to an axis by this name. If not, it is written as `x.size(n)`."""
    return axis not in inputs and not _UNSAFE_AXIS_NAME.fullmatch(axis)


def escape_dollars(text: str) -> str:
    """Protect text from being read as a `$parameter`."""
    return text.replace("$", "$$")


def relative_path(path: str, prefix: str) -> str | None:
    """Return `path` relative to the module at `prefix`: "" for that module itself, and None for one outside it."""
    if not prefix or path == prefix:
        return path[len(prefix) :]
    return path[len(prefix) + 1 :] if path.startswith(prefix + ".") else None


def _is_source(step: NodeOrBlockCall) -> bool:
    """Return whether the step reads no tensor, as a constant or a Parameter. Such a layer is never `previous`."""
    return isinstance(step, Node) and not step.alias.mapping.tensor_parameters


def with_inner_steps(
    steps: list[NodeOrBlockCall], inner_steps: Mapping[Node, list[list[NodeOrBlockCall]]]
) -> Iterator[NodeOrBlockCall]:
    """Yield each step, followed by the steps in its bodies if it is an If or a While."""
    for step in steps:
        yield step
        if isinstance(step, Node):
            for inner in inner_steps.get(step, []):
                yield from with_inner_steps(inner, inner_steps)


class LayerWriter:
    """Converts steps, which are nodes and block calls, to layers. The constructor does the work.

    Attributes:
        layers: A layer for each step.
        outputs: The names of the results. It is None if a block returns just its last layer's result.
        names: The name of each tensor that has one.
        taken: The names that a new tensor cannot have.
        module_names: The steps' own names, which generated names must avoid even before they are used.
        used: The values that a step reads or that are results.
        previous: The value that `previous` means at the current step.
    """

    def __init__(
        self,
        steps: list[NodeOrBlockCall],
        prefix: str,
        inputs: dict[GraphValue, str],
        results: list[GraphValue],
        reserved: set[str],
        inner_steps: Mapping[Node, list[list[NodeOrBlockCall]]],
    ) -> None:
        """Write the steps.

        Args:
            steps: The steps, in the order in which they run.
            prefix: The path of the module that the layers' names are relative to, or "" at the top level.
            inputs: The values that come from outside, with their names.
            results: The values that are read outside.
            reserved: Names that no tensor may have, such as those of dynamic axes.
            inner_steps: For each If and While node, the steps of each of its bodies.
        """
        self.prefix = prefix
        self.inner_steps = inner_steps
        self.names = dict(inputs)
        self.taken = {PREVIOUS, SKIPPED, *reserved, *inputs.values()}
        self.last_suffix: dict[str, int] = defaultdict(int)
        self.module_names = {
            relative_path(step.name, prefix) for step in with_inner_steps(steps, inner_steps) if step.name
        }
        self.used: set[GraphValue] = set()
        self.previous: GraphValue | None = next(iter(inputs), None)
        self.layers, self.outputs = self.write_steps(steps, results, may_return_last=bool(prefix))

    def write_steps(
        self, steps: list[NodeOrBlockCall], results: list[GraphValue], may_return_last: bool = False
    ) -> tuple[list[Layer], list[str] | None]:
        """Return the layers for the steps, and the names of the results.

        With `may_return_last`, the names are None if the only result is the last layer's, which is a block's
        default.
        """
        readers: dict[GraphValue, set[NodeOrBlockCall]] = defaultdict(set)
        for step in steps:
            for value in step.reads():
                readers[value].add(step)
        self.used |= {*readers, *results}
        chain = [step for step in steps if not _is_source(step)]
        # The step after each one can read it as `previous`, unless that is an If or a While, whose bodies need a name.
        next_step = {step: after for step, after in itertools.pairwise(chain) if after not in self.inner_steps}
        returns_last = may_return_last and bool(chain) and chain[-1].outputs == results and len(results) == 1
        layers = []
        for step in steps:
            first = step.outputs[0]
            only_next_reads = readers[first] <= {next_step.get(step)} and (returns_last or first not in results)
            is_chained = len(step.outputs) == 1 and not _is_source(step) and only_next_reads
            layer = self.write_layer(step, is_chained)
            layers.append(layer)
            if isinstance(step, Node) and step.bodies:
                bodies = zip(step.bodies, self.inner_steps[step], strict=True)
                layer.bodies = {body.name: self.write_body(body, inner) for body, inner in bodies}
                self.previous = first
            elif not _is_source(step):
                self.previous = first
        return layers, None if returns_last else [self.names[value] for value in results]

    def write_body(self, body: Graph, steps: list[NodeOrBlockCall]) -> Block:
        """Return one body of an If or a While. Its first layer always names its inputs."""
        inputs = [self.assign_name(value, self.unique_name("carried")) for value in body.inputs.values()]
        self.previous = None
        layers, outputs = self.write_steps(steps, list(body.outputs.values()))
        return Block(inputs, {}, layers, [escape_dollars(name) for name in outputs or []])

    def write_layer(self, step: NodeOrBlockCall, is_chained: bool) -> Layer:
        """Return the layer for one step. If it `is_chained`, only the next layer reads its result, as `previous`."""
        inputs, arguments = self.split_inputs(step)
        to_text = functools.partial(self.write_argument, inputs[0] if inputs else None)
        written = map_leaves(arguments, (GraphValue, Expression, np.ndarray, str), to_text)
        layer = Layer(escape_dollars(step.type), arguments=written)
        is_block_call = isinstance(step, BlockCall)
        if inputs != [self.previous] and (inputs or is_block_call):
            layer.inputs = [self.reference(value, prefer_previous=is_block_call) for value in inputs]
        elif inputs and isinstance(step, Node) and not calls.needs_input(step.alias, arguments):
            layer.inputs = [PREVIOUS]  # An optional input does not default to the previous result.
        self.name_layer(layer, step, is_chained)
        return layer

    def name_layer(self, layer: Layer, step: NodeOrBlockCall, is_chained: bool) -> None:
        """Set the layer's `name` and `outputs`, so that later layers can refer to the results that they read.

        A step with weights must keep its module's name, which is their key in the checkpoint. That name also
        names the result where it can. It cannot if the module is called a second time, or has several results.
        """
        name = relative_path(step.name, self.prefix) if step.name else None
        if name in self.taken and not step.keys:
            name = None
        # A name that later layers refer to must be one that a size expression can hold.
        is_usable = name not in self.taken and (is_chained or re.fullmatch(r"[\w.]+", name or "", re.ASCII))
        if len(step.outputs) == 1 and name and is_usable:
            self.assign_name(step.outputs[0], name)
        elif name or not is_chained:
            result_names = [
                self.assign_name(output, self.unique_name(name or step.type)) if output in self.used else SKIPPED
                for output in step.outputs
            ]
            if name or len(result_names) > 1 or step.keys or isinstance(step, BlockCall):
                layer.outputs = result_names
            else:  # No key depends on this layer's name, so the generated one can serve as that.
                name = result_names[0]
        layer.name = escape_dollars(name) if name else None

    def split_inputs(self, step: NodeOrBlockCall) -> tuple[list[GraphValue], Arguments]:
        """Split a step's arguments into the leading tensors, which go into `inputs`, and the rest.

        The inputs end at the first tensor parameter that is absent or holds something else, such as a number.
        They also end after a list, because `calls.bind` gives a list all the remaining inputs.
        """
        if isinstance(step, BlockCall):
            return step.inputs, step.arguments
        parameters = step.alias.mapping.signature.parameters
        rest = dict(step.arguments)
        inputs = []
        for slot in calls.tensor_slots(step.alias, {}):
            given = as_list(rest.get(slot))
            is_list = isinstance(rest.get(slot), list)
            are_tensors = bool(given) and all(isinstance(item, GraphValue) for item in given)
            if not are_tensors or is_list != takes_list(parameters[slot].annotation):
                break
            inputs += given
            del rest[slot]
            if is_list:
                break
        return inputs, rest

    def write_argument(self, own_input: GraphValue | None, thing: GraphValue | Expression | np.ndarray | str) -> object:
        """Return a value as a config writes it. `own_input` is the layer's first input, whose sizes need no name."""
        if isinstance(thing, Expression):
            return sizes.text_of(thing, self.reference, own_input)
        if isinstance(thing, np.ndarray):
            if thing.dtype == "float32" and thing.size < 100:
                # Going through text keeps only the digits that float32 needs: 0.1, not 0.10000000149011612.
                return thing.astype(str).astype("float64").tolist()
            return thing.tolist()
        return self.reference(thing) if isinstance(thing, GraphValue) else escape_dollars(thing)

    def reference(self, value: GraphValue, prefer_previous: bool = False) -> str:
        """Return the word by which the current layer refers to a value: its name, or `previous`."""
        is_previous = value is self.previous and (prefer_previous or value not in self.names)
        return PREVIOUS if is_previous else escape_dollars(self.names[value])

    def assign_name(self, value: GraphValue, name: str) -> str:
        """Give a value its name, and return the name."""
        self.names[value] = name
        self.taken.add(name)
        return name

    def unique_name(self, hint: str) -> str:
        """Return an unused name that is based on `hint`, such as `add` or `add_1`."""
        name = stem = re.sub(r"\W", "_", hint.rsplit("Tensor.", 1)[-1].lower(), flags=re.ASCII)
        while name in self.taken or name in self.module_names or name in ("size", "shape", "item", "numel"):
            self.last_suffix[stem] += 1
            name = f"{stem}_{self.last_suffix[stem]}"
        return name

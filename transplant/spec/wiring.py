"""Writes a run of steps as a spec's layers, with no more names and `inputs` than they need."""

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
    """Stands for the nodes that were folded into a block."""

    type: str
    arguments: Arguments
    inputs: list[GraphValue]
    outputs: list[GraphValue]
    name: str
    keys: list[str]

    def reads(self) -> Iterator[GraphValue]:
        return iter(self.inputs)


Step = Node | BlockCall
# In a spec, a word that could be a tensor or a constant is one.
_MISREAD = re.compile(
    r"x\d*|_\d*|previous|inf|nan|none|null|true|false|yes|no|on|off|" + "|".join(keyword.kwlist), re.I
)


def is_safe_axis(axis: str, inputs: Collection[str]) -> bool:
    """Whether a size expression can use that name. Any other axis is written as a tensor's size."""
    return axis not in inputs and not _MISREAD.fullmatch(axis)


def escaped(text: str) -> str:
    return text.replace("$", "$$")


def relative(path: str, prefix: str) -> str | None:
    """The path inside that module ("" for the module itself), or None for one outside it."""
    if not prefix or path == prefix:
        return path[len(prefix) :]
    return path[len(prefix) + 1 :] if path.startswith(prefix + ".") else None


def _is_source(step: Step) -> bool:
    return isinstance(step, Node) and not step.form.mapping.tensor_parameters


def with_inner_steps(steps: list[Step], inner_steps: Mapping[Node, list[list[Step]]]) -> Iterator[Step]:
    for step in steps:
        yield step
        for inner in inner_steps.get(step, []) if isinstance(step, Node) else []:
            yield from with_inner_steps(inner, inner_steps)


class Wiring:
    """`layers` for the steps, and `outputs`: the names of the given results, or None for the last layer's."""

    def __init__(
        self,
        steps: list[Step],
        prefix: str,
        inputs: dict[GraphValue, str],
        results: list[GraphValue],
        reserved: set[str],
        inner_steps: Mapping[Node, list[list[Step]]],
    ) -> None:
        """`inner_steps` holds those of each body."""
        self.prefix, self.names, self.inner_steps = prefix, dict(inputs), inner_steps
        self.taken = {PREVIOUS, SKIPPED, *reserved, *inputs.values()}
        self.numbers: dict[str, int] = defaultdict(int)
        self.planned = {relative(step.name, prefix) for step in with_inner_steps(steps, inner_steps) if step.name}
        self.read: set[GraphValue] = set()
        self.previous: GraphValue | None = next(iter(inputs), None)
        self.layers, self.outputs = self.wired(steps, results, may_return_last=bool(prefix))

    def wired(
        self, steps: list[Step], results: list[GraphValue], may_return_last: bool = False
    ) -> tuple[list[Layer], list[str] | None]:
        readers: dict[GraphValue, set[Step]] = defaultdict(set)
        for step in steps:
            for value in step.reads():
                readers[value].add(step)
        self.read |= {*readers, *results}
        chain = [step for step in steps if not _is_source(step)]
        # A body reads by name.
        following = {step: after for step, after in itertools.pairwise(chain) if after not in self.inner_steps}
        returns_last = may_return_last and bool(chain) and chain[-1].outputs == results and len(results) == 1
        layers = []
        for step in steps:
            first, is_source = step.outputs[0], _is_source(step)
            only_next_reads = readers[first] <= {following.get(step)} and (returns_last or first not in results)
            layers.append(self.layer(step, len(step.outputs) == 1 and not is_source and only_next_reads))
            self.previous = self.previous if is_source else first
            if isinstance(step, Node) and step.bodies:
                bodies = zip(step.bodies, self.inner_steps[step], strict=True)
                layers[-1].bodies = {body.name: self.body(body, inner) for body, inner in bodies}
                self.previous = first
        return layers, None if returns_last else [self.names[value] for value in results]

    def body(self, body: Graph, steps: list[Step]) -> Block:
        inputs = [self.name(value, self.fresh("carried")) for value in body.inputs.values()]
        self.previous = None
        layers, outputs = self.wired(steps, list(body.outputs.values()))
        return Block(inputs, {}, layers, [escaped(name) for name in outputs or []])

    def layer(self, step: Step, chained: bool) -> Layer:
        inputs, arguments = self.split_inputs(step)
        text = functools.partial(self.text, inputs[0] if inputs else None)
        layer = Layer(
            escaped(step.type), arguments=map_leaves(arguments, (GraphValue, Expression, np.ndarray, str), text)
        )
        if inputs != [self.previous] and (inputs or isinstance(step, BlockCall)):
            layer.inputs = [self.reference(value, isinstance(step, BlockCall)) for value in inputs]
        elif inputs and isinstance(step, Node) and not calls.needs_input(step.form, arguments):
            layer.inputs = [PREVIOUS]
        name = relative(step.name, self.prefix) if step.name else None
        if name in self.taken and not step.keys:
            name = None
        usable = bool(name) and name not in self.taken and (chained or re.fullmatch(r"[\w.]+", name or "", re.ASCII))
        if len(step.outputs) == 1 and name and usable:
            self.name(step.outputs[0], name)
        elif name or not chained:
            fresh = [
                self.name(output, self.fresh(name or step.type)) if output in self.read else SKIPPED
                for output in step.outputs
            ]
            if name or len(fresh) > 1 or step.keys or isinstance(step, BlockCall):
                layer.outputs = fresh
            else:
                name = fresh[0]
        layer.name = escaped(name) if name else None
        return layer

    def split_inputs(self, step: Step) -> tuple[list[GraphValue], Arguments]:
        """The leading tensors, which go into `inputs`, and the other arguments."""
        if isinstance(step, BlockCall):
            return step.inputs, step.arguments
        form, rest, inputs = step.form, dict(step.arguments), []
        for slot in calls.tensor_slots(form, {}):
            given = as_list(rest.get(slot))
            as_inputs = isinstance(rest.get(slot), list) == takes_list(
                form.mapping.signature.parameters[slot].annotation
            )
            if not given or not as_inputs or not all(isinstance(item, GraphValue) for item in given):
                break
            inputs += given
            if isinstance(rest.pop(slot), list):
                break
        return inputs, rest

    def text(self, own: GraphValue | None, thing: GraphValue | Expression | np.ndarray | str) -> object:
        if isinstance(thing, Expression):
            return sizes.text_of(thing, self.reference, own)
        if isinstance(thing, np.ndarray):  # a few numbers are written with the digits that float32 needs
            return (
                thing.astype(str).astype("float64") if thing.dtype == "float32" and thing.size < 100 else thing
            ).tolist()
        return self.reference(thing) if isinstance(thing, GraphValue) else escaped(thing)

    def reference(self, value: GraphValue, prefer_previous: bool = False) -> str:
        is_previous = value is self.previous and (prefer_previous or value not in self.names)
        return PREVIOUS if is_previous else escaped(self.names[value])

    def name(self, value: GraphValue, name: str) -> str:
        self.names[value] = name
        self.taken.add(name)
        return name

    def fresh(self, hint: str) -> str:
        name = stem = re.sub(r"\W", "_", hint.rsplit("Tensor.", 1)[-1].lower(), flags=re.ASCII)
        while name in self.taken or name in self.planned or name in ("size", "shape", "item", "numel"):
            self.numbers[stem] += 1
            name = f"{stem}_{self.numbers[stem]}"
        return name

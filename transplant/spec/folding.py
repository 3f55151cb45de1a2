"""Folds submodules that repeat into blocks, and runs of them into `repeat`."""

import inspect
import itertools
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

from transplant import registry
from transplant._support.trees import leaves
from transplant.ir import Expression, Graph, GraphValue, Node, Scope
from transplant.registry.control import BODY_KEYS
from transplant.registry.values import Arguments
from transplant.spec.model import Block, Layer
from transplant.spec.parse import LAYER_KEYS
from transplant.spec.wiring import BlockCall, Step, Wiring, relative, with_inner_steps

_NO_DEFAULT = inspect.Parameter.empty


@dataclass(eq=False)
class _Call:
    scope: Scope
    children: list["_Call | Step"] = field(default_factory=list)
    end: int = 0  # the position of its last step
    height: int = 0
    steps: list[Step] = field(default_factory=list)  # what stands for it in its parent

    def gather(self) -> list[Step]:
        return [step for child in self.children for step in (child.steps if isinstance(child, _Call) else [child])]


@dataclass
class _Candidate:
    call: _Call
    inputs: list[GraphValue]
    results: list[GraphValue]
    wiring: Wiring
    literals: dict[tuple[int, str], Any]  # by layer and argument: what may become a parameter


class Folding:
    def __init__(self, graph: Graph, axes: set[str]) -> None:
        self.blocks: dict[str, Block] = {}
        self.axes = axes
        self.inner_steps: dict[Node, list[list[Step]]] = {}
        names, results = {value: name for name, value in graph.inputs.items()}, list(graph.outputs.values())
        wiring = Wiring(self.folded(graph, ()), "", names, results, axes, self.inner_steps)
        self.layers, self.outputs = _with_repeats(wiring.layers), wiring.outputs or []

    def folded(self, graph: Graph, around: tuple[Scope, ...]) -> list[Step]:
        """`around` are the module calls that hold a body. Only those within them are folded."""
        for node in (node for node in graph.nodes if node.bodies):
            self.inner_steps[node] = [self.folded(body, node.scopes) for body in node.bodies]
        self.last_read = {value: index for index, step in enumerate(graph.nodes) for value in step.reads()}
        self.last_read.update(dict.fromkeys(graph.outputs.values(), len(graph.nodes)))
        root, calls = _tree(graph.nodes, around)
        for _, level in itertools.groupby(sorted(calls, key=lambda call: call.height), lambda call: call.height):
            groups = defaultdict(list)
            for call in level:
                call.steps = call.gather()
                if candidate := self.candidate(call):
                    groups[_structure(candidate)].append(candidate)
            for group in groups.values():
                count, length = len(group), len(group[0].wiring.layers)
                if count * length > count + length + 2:  # the spec gets shorter
                    self.fold(group)
        return root.gather()

    def candidate(self, call: _Call) -> _Candidate | None:
        steps, path = call.steps, call.scope.path
        named = (step for step in with_inner_steps(steps, self.inner_steps) if step.keys or isinstance(step, BlockCall))
        if len(steps) < 2 or any(relative(step.name or "", path) is None for step in named):
            return None
        if any(step.name == path for step in steps) and any(step.keys for step in steps):
            return None  # in a block, the layer that stands for the module would lose its name
        made = [value for step in steps for value in step.outputs]
        inside = set(made)
        inputs = list(dict.fromkeys(value for step in steps for value in step.reads() if value not in inside))
        results = [value for value in made if self.last_read.get(value, -1) > call.end]
        if not results:
            return None
        names = {value: f"x{index + 1}" if index else "x" for index, value in enumerate(inputs)}
        wiring = Wiring(steps, path, names, results, self.axes, self.inner_steps)
        literals = {
            (index, key): layer.arguments.get(key, default)
            for index, (step, layer) in enumerate(zip(steps, wiring.layers, strict=True))
            for key, default in self.defaults(step).items()
            if not any(leaves(step.arguments.get(key), GraphValue))
            and not any(leaves(step.arguments.get(key), Expression))
        }
        return _Candidate(call, inputs, results, wiring, literals)

    def defaults(self, step: Step) -> Arguments:
        """The arguments in which two calls of one block may differ, with the value that leaving one out means."""
        if isinstance(step, BlockCall):
            return self.blocks[step.type].params
        form = step.form
        parameters = form.mapping.signature.parameters
        return {
            name: parameter.default
            for name, parameter in parameters.items()
            if step.type != "tensor" and name not in form.mapping.told
            and (name in step.arguments or (parameter.default is not _NO_DEFAULT and parameter.default is not None))
        }  # fmt: skip

    def fold(self, group: list[_Candidate]) -> None:
        first = group[0]
        layers = [replace(layer, arguments=dict(layer.arguments)) for layer in first.wiring.layers]
        columns: dict[str, list[Any]] = {}
        for index, key in first.literals:
            column = [candidate.literals[index, key] for candidate in group]
            if len(set(map(repr, column))) > 1:
                names = (key if number == 1 else f"{key}{number}" for number in itertools.count(1))
                name = next(
                    option
                    for option in names
                    if repr(columns.get(option, column)) == repr(column) and option not in LAYER_KEYS
                )
                columns[name], layers[index].arguments[key] = column, f"${name}"
        params = {name: _most_common(column) for name, column in columns.items()}
        stem = re.sub(r"\W", "", first.call.scope.kind) or "Block"
        names = (stem if number == 1 else f"{stem}_{number}" for number in itertools.count(1))
        taken = {word.lower() for word in (*registry.forms(), *self.blocks, "Sequential", *BODY_KEYS)}
        kind = next(option for option in names if option.lower() not in taken)
        inputs = [first.wiring.names[value] for value in first.inputs]
        self.blocks[kind] = Block(inputs, params, _with_repeats(layers), first.wiring.outputs)
        for index, member in enumerate(group):
            own = {name: column[index] for name, column in columns.items() if repr(column[index]) != repr(params[name])}
            keys = [key for step in with_inner_steps(member.call.steps, self.inner_steps) for key in step.keys]
            member.call.steps = [BlockCall(kind, own, member.inputs, member.results, member.call.scope.path, keys)]


def _most_common(column: list[object]) -> object:
    text = Counter(map(repr, column)).most_common(1)[0][0]
    return next(literal for literal in column if repr(literal) == text)


def _structure(candidate: _Candidate) -> str:
    """Equal for calls that one block can stand for."""
    layers = [
        (
            layer.type,
            layer.name,
            layer.inputs,
            layer.outputs,
            layer.bodies,
            [kv for kv in layer.arguments.items() if (index, kv[0]) not in candidate.literals],
        )
        for index, layer in enumerate(candidate.wiring.layers)
    ]
    return repr(
        (candidate.call.scope.kind, len(candidate.inputs), layers, sorted(candidate.literals), candidate.wiring.outputs)
    )


def _tree(nodes: list[Node], around: tuple[Scope, ...]) -> tuple[_Call, list[_Call]]:
    """The nodes by module call."""
    stack, calls = [_Call(Scope("", "", ""))], []
    for position, node in enumerate(nodes):
        scopes = node.scopes[len(around) :] if node.scopes[: len(around)] == around else ()
        pairs = zip(stack[1:], scopes, strict=False)
        shared = len(list(itertools.takewhile(lambda pair: pair[0].scope == pair[1], pairs)))
        del stack[shared + 1 :]
        for scope in scopes[shared:]:
            calls.append(_Call(scope))
            stack[-1].children.append(calls[-1])
            stack.append(calls[-1])
        stack[-1].children.append(node)
        for depth, call in enumerate(reversed(stack)):
            call.end, call.height = position, max(call.height, depth)
    return stack[0], calls


def _with_repeats(layers: list[Layer]) -> list[Layer]:
    """Joins layers that differ only in a rising number at the end of their names."""
    runs: list[list[Layer]] = []
    for written in layers:
        bodies = {key: replace(body, layers=_with_repeats(body.layers)) for key, body in written.bodies.items()}
        layer = replace(written, bodies=bodies)
        stem, number = _numbered(layer)
        last = runs[-1][-1] if runs else None
        if (
            last
            and stem is not None
            and _numbered(last) == (stem, number - 1)
            and replace(last, name=layer.name) == layer
        ):
            runs[-1].append(layer)
        else:
            runs.append([layer])

    def joined(run: list[Layer]) -> Layer:
        stem, first = _numbered(run[0])
        repeat = {"i": f"{first}..{first + len(run) - 1}"} if first else len(run)
        return run[0] if len(run) == 1 else replace(run[0], name=f"{stem}$i", repeat=repeat)

    return [joined(run) for run in runs]


def _numbered(layer: Layer) -> tuple[str | None, int]:
    found = re.fullmatch(r"(|.*\D)(0|[1-9]\d*)", layer.name or "")
    return (found[1], int(found[2])) if found and not layer.outputs else (None, 0)

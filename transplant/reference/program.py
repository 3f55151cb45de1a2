"""Runs a graph in PyTorch, with PyTorch's own classes and functions. It shares no arithmetic with the builder."""

import contextlib
import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from enum import Enum

import torch

from transplant._support.trees import leaves, map_leaves
from transplant.errors import SpecError, TransplantError, first_line
from transplant.ir import Graph, GraphValue, Node, with_inner
from transplant.reference import torch_forms
from transplant.reference.binding import BARE_TENSORS, BoundModule, with_groups
from transplant.reference.draws import FedDraws
from transplant.registry.control import IF
from transplant.registry.entries import has_precondition
from transplant.registry.values import Arguments
from transplant.spec import limits

Values = dict[GraphValue, torch.Tensor]
LookUp = Callable[[GraphValue], torch.Tensor]
Observer = Callable[[Node, Values], None]  # sees, and may replace, the results after each node


class EndlessLoop(SpecError):
    """A loop has passed `most_iterations`."""


class _Within(Values):
    """The tensors of a body, which also sees those around it."""

    def __init__(self, outer: LookUp) -> None:
        self.outer = outer

    def __missing__(self, value: GraphValue) -> torch.Tensor:
        return self.outer(value)


class Mode(Enum):
    PLAIN = "as the model runs"
    DOUBLE = "in float64, to measure rounding"
    GUARDED = "refuses a result past the size limit before it takes the memory"
    TRAINING = "with the model's own noise; stock layers still run as in eval mode"
    META = "for the shapes alone"


class Program:
    def __init__(self, graph: Graph, modules: dict[Node, BoundModule], weights: Mapping[str, torch.Tensor]) -> None:
        self.graph, self.modules, self.weights = graph, modules, weights
        self.nodes = graph.live_nodes()
        self.all_nodes = list(with_inner(self.nodes))
        self.most_iterations = limits.ITERATIONS
        self.reached: set[tuple[Node, bool]] = set()  # each condition, with what it has been in the runs so far
        self._observe_bodies: Observer | None = None
        self._body_nodes = {node: [body.live_nodes() for body in node.bodies] for node in self.all_nodes}
        self._last_reader = {ref: node for node in self.nodes for ref in (*node.outputs, *node.reads())}
        for ref in (*graph.inputs.values(), *graph.outputs.values()):  # any size expression may name an input's axis
            self._last_reader.pop(ref, None)

    @property
    def has_choices(self) -> bool:
        """Whether near-ties can occur."""
        return any(node.is_discrete for node in self.nodes)

    @property
    def draws(self) -> bool:
        """Whether it draws random numbers in eval mode. Here it takes fixed ones in their place."""
        needed, nodes = set(self.graph.outputs.values()), []
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs):
                needed.update([node.arguments["otherwise"]] if node.type == "in_training" else node.reads())
                nodes.append(node)
        return any(node.form.mapping.random for node in with_inner(nodes))

    @torch_forms.one_thread()
    def run(
        self, inputs: Sequence[torch.Tensor], observe: Observer | None = None, mode: Mode = Mode.PLAIN
    ) -> list[torch.Tensor]:
        """The outputs."""
        given = torch_forms.doubled(list(inputs)) if mode is Mode.DOUBLE else inputs
        values = dict(zip(self.graph.inputs.values(), given, strict=True))
        for node in self.nodes:
            results = self.call(node, values.__getitem__, mode)
            values.update(zip(node.outputs, results, strict=False))
            if observe:
                observe(node, values)
            for ref in self.finished_at(node):
                values.pop(ref, None)
        return [values[ref] for ref in self.graph.outputs.values()]

    def run_observed(
        self, inputs: Sequence[torch.Tensor], observe: Observer, mode: Mode = Mode.PLAIN
    ) -> list[torch.Tensor]:
        """`observe` also sees the nodes inside branches and loops."""
        self._observe_bodies = observe
        try:
            return self.run(inputs, observe, mode)
        finally:
            self._observe_bodies = None

    def has_weights(self, node: Node) -> bool:
        return any(inner in self.modules and self.modules[inner].keys for inner in with_inner([node]))

    def checking(self, *nodes: Node) -> contextlib.AbstractContextManager[object]:
        """Checks the preconditions of operators, where one of these nodes has any."""
        is_needed = any(has_precondition(mapping) for mapping in {node.form.mapping for node in nodes})
        return torch_forms.Preconditions() if is_needed else contextlib.nullcontext()

    def finished_at(self, node: Node) -> Iterator[GraphValue]:
        return (ref for ref in (*node.reads(), *node.outputs) if self._last_reader.get(ref) is node)

    @torch.no_grad()
    def trace(self, inputs: Sequence[torch.Tensor], mode: Mode) -> None:
        """Gives each value of the graph its dtype, and its shape for these inputs."""

        def record(pairs: Iterable[tuple[GraphValue, torch.Tensor]]) -> None:
            for value, tensor in pairs:
                value.dtype, value.example = torch_forms.dtype_name(tensor.dtype), tuple(tensor.shape)

        record(zip(self.graph.inputs.values(), inputs, strict=True))
        self.run_observed(inputs, lambda node, tensors: record((value, tensors[value]) for value in node.outputs), mode)

    def _control(self, node: Node, look_up: LookUp, mode: Mode) -> list[torch.Tensor]:
        def holds(condition: torch.Tensor) -> bool:
            if condition.numel() != 1:
                raise SpecError(f"{node.title}: Its condition must be one value, not {list(condition.shape)}.")
            self.reached.add((node, bool(condition)))
            return bool(condition)

        condition, *carried = map(look_up, leaves(node.arguments, GraphValue))
        if node.form is IF:
            return self._run_body(node, 0 if holds(condition) else 1, [], look_up, mode)
        for count in itertools.count():
            if not holds(condition):
                break
            if count == self.most_iterations:
                raise EndlessLoop(f"{node.title}: It has not ended after {count:,} iterations.")
            condition, *carried = self._run_body(node, 0, carried, look_up, mode)
        return carried

    def _run_body(
        self, node: Node, side: int, inputs: list[torch.Tensor], outer: LookUp, mode: Mode
    ) -> list[torch.Tensor]:
        body = node.bodies[side]
        values = _Within(outer)
        values.update(zip(body.inputs.values(), inputs, strict=True))
        look_up = values.__getitem__
        for inner in self._body_nodes[node][side]:
            values.update(zip(inner.outputs, self.call(inner, look_up, mode), strict=False))
            if self._observe_bodies:
                self._observe_bodies(inner, values)
        return list(map(look_up, body.outputs.values()))

    def call(self, node: Node, look_up: LookUp, mode: Mode = Mode.PLAIN) -> list[torch.Tensor]:
        if node.bodies:
            return self._control(node, look_up, mode)
        try:
            arguments = node.resolve(look_up)
            if mode is Mode.GUARDED:
                if self.has_weights(node) and "input" in arguments:
                    bound = self.modules[node]
                    self.modules[node] = with_groups(node, bound, arguments["input"].shape) or bound
                self._check_size(node, arguments)
            with self.checking(node), FedDraws() if node.form.mapping.random else contextlib.nullcontext():
                results = self.invoke(node, arguments, mode)
        except TransplantError as problem:
            raise type(problem)(f"{node.title}: {problem}") from problem
        except Exception as problem:
            shapes = ", ".join(str(list(look_up(ref).shape)) for ref in leaves(node.arguments, GraphValue))
            on = f" on inputs of shape {shapes}" if shapes else ""
            raise SpecError(f"{node.title}: PyTorch cannot run this layer{on}: {first_line(problem)}") from problem
        if len(results) < len(node.outputs):
            raise SpecError(f"{node.title}: 'outputs' has {len(node.outputs)} names for {len(results)} result(s).")
        return results

    def invoke(self, node: Node, arguments: Arguments, mode: Mode = Mode.PLAIN) -> list[torch.Tensor]:
        """All results of one node, on resolved arguments."""
        bound = self.modules.get(node)
        tensors = {name: self.weights[key] for name, key in bound.keys.items()} if bound else {}
        if mode is Mode.DOUBLE:
            tensors = torch_forms.doubled(tensors)
            arguments = {**arguments, "dtype": "float64"} if arguments.get("dtype") == "float32" else arguments
        if mode is Mode.META:
            tensors, arguments = map_leaves([tensors, arguments], torch.Tensor, lambda tensor: tensor.to("meta"))
        with warnings.catch_warnings(action="ignore"):
            if mode is Mode.TRAINING and node.type == "in_training":
                result = arguments["input"]
            elif bound is None:
                result = torch_forms.call_function(node.form, arguments)
            elif node.form.name in BARE_TENSORS:
                result = tensors["data"]
            else:
                given = {name: arguments.get(name, argument) for name, argument in bound.arguments.items()}
                module = torch_forms.construct(node.form, given) if bound.module is None else bound.module
                result = torch_forms.call_module(node.form, module, tensors, arguments)
        results = list(leaves(result, torch.Tensor))
        return torch_forms.doubled(results) if mode is Mode.DOUBLE else results

    def _check_size(self, node: Node, arguments: Arguments) -> None:
        try:
            with torch.device("meta"):
                results = self.invoke(node, arguments, Mode.META)
        except Exception:
            return  # the real run reports the fault, or the size depends on the data
        for result in results:
            if math.prod(result.shape) * result.element_size() > limits.TENSOR_BYTES:
                raise SpecError(
                    f"Its result, of shape {list(result.shape)}, passes the limit of "
                    f"{limits.TENSOR_BYTES // 2**30} GiB. Give a smaller example."
                )

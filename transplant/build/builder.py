"""Builds the Keras model of a graph, node by node, and copies the weights into it."""

import contextlib
import functools
import gc
import math
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from transplant import ir
from transplant._support.backend import load_keras
from transplant._support.stages import stage
from transplant._support.trees import leaves, map_leaves
from transplant._support.types import Array, Variable
from transplant.build.assemble import assemble
from transplant.build.context import Context, Sharing
from transplant.build.control import Carrying, ControlBuilder, Rebuild
from transplant.build.tape import Binding, Names, Place, Step, Tape, accepted_name
from transplant.checkpoints import Weights
from transplant.checkpoints.messages import listed
from transplant.errors import InternalError, TransplantError, UnsupportedError
from transplant.ir import Node
from transplant.reference import torch_forms
from transplant.reference.binding import BARE_TENSORS, frozen_keys
from transplant.reference.program import Program
from transplant.registry import ALL_WEIGHTS
from transplant.registry.layout import Layout
from transplant.registry.sizes import is_static
from transplant.registry.values import Arguments, Kind, Stored, Value, channels_last_order
from transplant.spec.model import Spec, axis_bounds

Axes = tuple[int, ...]
_LARGEST_FOLDED_CONSTANT = 2**16  # elements; a larger one is folded only where that makes it no larger


@dataclass
class Build:
    model: Any
    input_axes: list[Axes]
    output_axes: list[Axes]
    tape: Tape
    values: dict[ir.GraphValue, Value]  # where Keras holds each tensor of the graph
    steps: dict[Node, list[Step]]
    notes: list[str]


class BuildInput(NamedTuple):
    """One entry point of a model."""

    spec: Spec
    program: Program
    weights: Weights


@stage("building the Keras model")
def build(parts: Sequence[BuildInput], layout: Layout, nested: bool = False) -> list[Build]:
    """A model for each part. They share their variables."""
    load_keras()
    from transplant._support.keras_private import filled_later

    known: dict[str, Stored] = {}
    tied: set[Stored] = set()
    carrying: dict[ir.GraphValue, Carrying] = {}
    while True:
        sharing, builders = Sharing(tied), []
        with contextlib.suppress(Rebuild), filled_later():
            for spec, program, weights in parts:
                stored = _StoredTensors(weights, spec.frozen, known)
                builders.append(_Builder(spec, program, stored, layout, sharing, carrying))
                builders[-1].add_nodes(program.nodes)
            if not (duplicated := sharing.duplicated() - tied):
                builds = [builder.finish(nested) for builder in builders]
                _fill(sharing.bindings)
                return builds
            tied |= duplicated
            raise Rebuild
        del builders, sharing
        gc.collect()


def _fill(bindings: list[Binding]) -> None:
    for binding in bindings:
        array = binding.transfer.array()
        if array.squeeze().shape != squeezed(binding.variable):
            raise ValueError(
                f"{binding.layer.name}: The rule '{binding.transfer.rule}' gives the shape {array.shape}, "
                f"but Keras' variable {binding.variable.name} has {tuple(binding.variable.shape)}."
            )
        binding.variable.assign(array.reshape(binding.variable.shape))


class _StoredTensors:
    """One `Stored` for each tensor of the checkpoint, under however many keys it is read."""

    def __init__(self, weights: Weights, frozen: Collection[str], known: dict[str, Stored]) -> None:
        self.weights, self.known = weights, known
        self.frozen = frozen_keys(weights, frozen)

    def value(self, key: str, is_parameter: bool) -> Value:
        canonical = self.weights.canonical(key)
        if canonical not in self.known:
            tensor = self.weights[key]
            dtype, read = torch_forms.dtype_name(tensor.dtype), functools.partial(self.read, key)
            kind = Kind.FROZEN if canonical in self.frozen else Kind.PARAMETER
            kind = kind if is_parameter and tensor.is_floating_point() else Kind.BUFFER
            self.known[canonical] = Stored(key, kind, tuple(tensor.shape), dtype, read)
        return Value.of(self.known[canonical])

    def read(self, key: str) -> Array:
        return torch_forms.to_numpy(self.weights[key])


class _Builder:
    def __init__(
        self,
        spec: Spec,
        program: Program,
        stored: _StoredTensors,
        layout: Layout,
        sharing: Sharing,
        carrying: dict[ir.GraphValue, Carrying],
    ) -> None:
        self.spec, self.program, self.stored, self.layout = spec, program, stored, layout
        self.keras, self.names, graph = load_keras(), Names(), program.graph
        self.values: dict[ir.GraphValue, Value] = {}
        self.steps: dict[Node, list[Step]] = {}
        self.inputs, self.input_axes = [], []
        ports = self.names.take_together([*graph.inputs, *graph.outputs])
        self.names.reserve(binding.layer.name for binding in sharing.bindings)
        for (name, ref), label in zip(graph.inputs.items(), ports, strict=False):
            given = spec.inputs[name]
            wanted = (given.layout or layout) == Layout.CHANNELS_LAST
            is_image = wanted and (given.layout is not None or self.is_read_as_image(ref))
            axes = channels_last_order(len(given.shape)) if is_image else tuple(range(len(given.shape)))
            shape = [None if isinstance(given.shape[axis], str) else given.shape[axis] for axis in axes]
            tensor = self.keras.Input(batch_shape=shape, dtype=given.dtype, name=label)
            self.values[ref] = Value(tensor, Value.of(tensor).unpermute(axes).places, is_image and len(axes) >= 3)
            self.inputs.append(tensor)
            self.input_axes.append(axes)
        self.output_names = ports[len(graph.inputs) :]
        self.context = Context(self.names, self.inputs[0], sharing)
        self.control = ControlBuilder(self.context, self.values, self.add_nodes, carrying)
        self.deciding, self.selected = graph.before_choices(), graph.after_selections()
        self.tested_for_nan = graph.before_nan_tests()
        for name, ref in graph.inputs.items():
            self.context.label = name
            self.values[ref] = self.within_bounds(self.values[ref], spec.inputs[name].shape)

    def within_bounds(self, value: Value, shape: list[int | str]) -> Value:
        for place, axis in zip(value.places, shape, strict=True):
            if isinstance(axis, str) and (bounds := axis_bounds(self.spec.inputs)[axis]).enforce:
                message = f"The axis {axis} must be {bounds}: the PyTorch model computes something else at other sizes."
                limits = [place, bounds.min, bounds.max, bounds.multiple_of, message]
                template = f"within_bounds(x, {', '.join(map(repr, limits))})"
                value = replace(value, source=self.context.formula(template, "bounds", x=Value.of(value.source)).source)
        return value

    def is_read_as_image(self, start: ir.GraphValue) -> bool:
        """Whether the first layer that needs an order, looking through those that do not, needs channels-last."""
        rank, carrying = len(start.example), {start}
        for node in self.program.all_nodes:
            read = [
                name
                for name, argument in node.arguments.items()
                if carrying.intersection(leaves(argument, ir.GraphValue))
            ]
            policy, given = node.form.mapping.layout, [y for body in node.bodies for y in body.outputs.values()]
            if (read and policy.needs is None) or carrying.intersection(given):
                carrying.update(ref for ref in node.outputs if len(ref.example or ref.shape) == rank)
            elif read:
                images = {next(iter(node.arguments)), *policy.images}
                batched = node.form.spatial_rank != rank - 1
                return policy.needs == Layout.CHANNELS_LAST and batched and bool(images.intersection(read))
        return False

    def add_nodes(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            start, place = len(self.context.tape.steps), _place_of(node)
            is_stray = place.path and not place.name and not node.label.startswith(place.path)
            own_label = f"{place.path}.{node.type.lower().rpartition('.')[2]}"
            self.context.label = own_label if is_stray and not node.form.mapping.weights else node.label
            self.context.tape.place = place
            self.context.feeds_a_choice = node in self.deciding
            self.context.follows_a_selection = node in self.selected
            self.context.feeds_a_nan_test = node in self.tested_for_nan
            with stage(f"building {node.title}"):
                try:
                    results = self.results_of(node)
                except InternalError:
                    raise
                except TransplantError as problem:
                    raise UnsupportedError(f"{node.title}: {problem}") from problem
                for ref, value in zip(node.outputs, results[: len(node.outputs)], strict=True):
                    self.values[ref] = self.checked(value, ref)
            self.steps[node] = self.context.tape.steps[start:]

    def results_of(self, node: Node) -> list[Value]:
        if node.bodies:
            return self.control.results_of(node)
        arguments = node.resolve(self.values.__getitem__)
        bound = self.program.modules.get(node)
        if not (bound and bound.keys) and self.is_foldable(node, arguments):
            constants = map_leaves(
                arguments, Value, lambda value: torch_forms.from_numpy(value.view_of(value.source.read()))
            )
            return [Value.constant(torch_forms.to_numpy(tensor)) for tensor in self.program.invoke(node, constants)]
        if bound:
            mapping = node.form.mapping
            tensors = {name: self.stored.value(key, name in bound.parameters) for name, key in bound.keys.items()}
            weights = {name.rstrip("?"): tensors.get(name.rstrip("?")) for name in mapping.weights}
            offered = {**bound.arguments, **arguments, **weights, ALL_WEIGHTS: tensors}
            arguments = {name: argument for name, argument in offered.items() if name in mapping.signature.parameters}
        return list(leaves(self.context.call(node.form.name, **arguments), Value))

    def is_foldable(self, node: Node, arguments: Arguments) -> bool:
        values, results = list(leaves(arguments, Value)), node.outputs
        if not all(value.is_constant for value in values) or not is_static(list(arguments.values())):
            return False
        if node.form.mapping.random or node.type in ("require", "in_training"):
            return False
        limit = max([_LARGEST_FOLDED_CONSTANT, *(math.prod(value.shape) for value in values)])
        return all(math.prod(result.example) <= limit and result.dtype != "bfloat16" for result in results)

    def checked(self, value: Value, traced: ir.GraphValue) -> Value:
        if not traced.dtype:  # on a side that the example does not take
            return value
        shape = [length if is_static(length) else None for length in value.shape]
        fits = len(shape) == len(traced.example) and all(
            a in (None, b) for a, b in zip(shape, traced.example, strict=True)
        )
        if (not fits and not self.context.tape.region) or value.dtype != traced.dtype:
            raise ValueError(
                f"Its mapping gives {value.dtype} {shape} where PyTorch gives {traced.dtype} {list(traced.example)}."
            )
        return value

    def finish(self, nested: bool) -> Build:
        tensors, output_axes, graph = [], [], self.program.graph
        fed_back = {
            graph.state[name]: axes
            for name, axes in zip(graph.inputs, self.input_axes, strict=True)
            if name in graph.state
        }
        for (name, ref), label in zip(self.program.graph.outputs.items(), self.output_names, strict=True):
            value, own = self.values[ref], self.spec.outputs[name].layout if self.spec.outputs else None
            last = channels_last_order(value.rank)
            is_image = (own or self.layout) == Layout.CHANNELS_LAST and (
                own or (value.image and value.is_stored_as(last))
            )
            output_axes.append(fed_back.get(name, last if is_image else tuple(range(value.rank))))
            self.context.label, self.context.tape.place = label, Place()
            tensors.append(self.context.tensor(value.permute(output_axes[-1])))
        tape = self.context.tape
        model = assemble(
            self.inputs, tape.steps, dict(zip(self.output_names, tensors, strict=True)), self.names, nested=nested
        )
        notes = [
            f"In training, {how}: {listed(list(dict.fromkeys(labels)))}."
            for how, labels in self.context.training_notes.items()
        ]
        return Build(model, self.input_axes, output_axes, tape, self.values, self.steps, notes)


def _place_of(node: Node) -> Place:
    around, _, own = node.label.rpartition(".")
    scope = max([around, *(scope.path for scope in node.scopes[-1:])], key=len)
    is_made_up = re.fullmatch(rf"{re.escape(node.type.lower().rpartition('.')[2])}(_\d+)?", own)
    is_named = scope == node.label or (node.name == node.label and (node.form.is_module or not is_made_up))
    if node.type in BARE_TENSORS or not is_named:
        return Place(scope, node)
    return Place(node.label, node, accepted_name(node.label))


def squeezed(variable: Variable) -> tuple[int, ...]:
    return tuple(length for length in variable.shape if length != 1)

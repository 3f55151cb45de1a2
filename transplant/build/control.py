"""Builds a branch or a loop: each body becomes a model, which an `If` or a `While` layer holds."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from transplant import ir
from transplant._support.trees import as_list
from transplant._support.types import KerasTensor, Model
from transplant.build.assemble import assemble
from transplant.build.context import Context
from transplant.build.tape import Region, needed_steps
from transplant.errors import UnsupportedError
from transplant.ir import Graph, Node
from transplant.registry.control import IF
from transplant.registry.sizes import is_static
from transplant.registry.values import Value

Order = tuple[int, ...]


@dataclass
class Carrying:
    """What a loop's body has shown of a carried tensor. The next build starts from it."""

    free_axes: set[int] = field(default_factory=set)
    image_order: Order | None = None


class Rebuild(BaseException):
    """A body was built for a carried tensor of too narrow a shape, or in an order that costs two transposes."""


class ControlBuilder:
    def __init__(
        self,
        ctx: Context,
        values: dict[ir.GraphValue, Value],
        add_nodes: Callable[[Iterable[Node]], None],
        carrying: dict[ir.GraphValue, Carrying],
    ) -> None:
        self.ctx, self.values, self.add_nodes, self.carrying = ctx, values, add_nodes, carrying

    def results_of(self, node: Node) -> list[Value]:
        condition = self.truth(self.values[node.arguments["condition"]])
        if node.form is not IF:
            return self.loop(node, condition)
        if not node.arguments.get("select"):
            return self.branch(node, condition)
        pairs = list(zip(*(self.run(node, body, body.live_nodes()) for body in node.bodies), strict=True))
        return [self.ctx.call("where", condition, *pair) for pair in pairs]

    def truth(self, condition: Value) -> Value:
        return self.ctx.cast(self.ctx.reshape(condition, [], "condition") if condition.rank else condition, "bool")

    def run(self, node: Node, body: Graph, nodes: list[Node]) -> list[Value]:
        self.add_nodes(nodes)
        self.ctx.label = node.label
        return [self.values[value] for value in body.outputs.values()]

    def branch(self, node: Node, condition: Value) -> list[Value]:
        regions, sides = [Region(), Region()], []
        for region, body in zip(regions, node.bodies, strict=True):
            with self.ctx._within(region):
                sides.append(self.run(node, body, body.live_nodes()))
        leads = []
        for one, other in zip(*sides, strict=True):
            _check_alike(one, other, "Its sides give")
            leads.append(max(one, other, key=lambda value: (value.image, not value.is_stored)))
        models, inputs = [], [condition]
        for region, body, results in zip(regions, node.bodies, sides, strict=True):
            with self.ctx._within(region):
                arranged = [value.permute(lead.order) for value, lead in zip(results, leads, strict=True)]
                model, outer = self.model(f"{node.label}_{body.name}", [], arranged)
            models.append(model)
            inputs += outer
        results = as_list(self.ctx.layer(self.ctx.custom.If, inputs, then=models[0], otherwise=models[1]))
        return [replace(y.unpermute(lead.order), image=lead.image) for y, lead in zip(results, leads, strict=True)]

    def loop(self, node: Node, condition: Value) -> list[Value]:
        (body,), ctx = node.bodies, self.ctx
        starts, entries = [self.values[value] for value in node.arguments["carried"]], list(body.inputs.values())
        joins = _joins(body, starts)
        with ctx._within(Region()):
            for place in range(len(starts)):
                if place not in joins:
                    self.values[entries[place]] = self.entered(entries[place], starts[place])
            outputs = dict(body.outputs) | {
                str(place + 1): join.arguments["tensors"][1] for place, join in joins.items()
            }
            lean = replace(body, outputs=outputs)
            again, *ends = self.run(node, lean, lean.live_nodes())
            for start, end in zip(starts, ends, strict=True):
                _check_alike(start, end, "A carried tensor changes from one iteration to the next:")
            leads = [ends[place] if place in joins else self.values[entry] for place, entry in enumerate(entries)]
            orders = [
                lead.order if lead.order[:1] == (0,) or place not in joins else tuple(range(lead.rank))
                for place, lead in enumerate(leads)
            ]
            kept = [place for place in range(len(starts)) if place not in joins]
            if sum(self.learn(entries[place], ends[place]) for place in kept):
                raise Rebuild
            arranged = [self.truth(again), *map(Value.permute, ends, orders)]
            model, outer = self.model(f"{node.label}_body", [leads[place].source for place in kept], arranged)
        inputs = [condition, *map(Value.permute, starts, orders), *outer]
        results = as_list(ctx.layer(ctx.custom.While, inputs, body=model, appended=list(joins)))
        return [
            replace(y.unpermute(order), image=lead.image) for y, order, lead in zip(results, orders, leads, strict=True)
        ]

    def entered(self, entry: ir.GraphValue, start: Value) -> Value:
        known = self.carrying.setdefault(entry, Carrying())
        known.free_axes |= {axis for axis, length in enumerate(entry.shape) if not isinstance(length, int)}
        order = known.image_order or start.order
        lengths = [start.shape[axis] if axis not in known.free_axes else None for axis in order]
        shape = [length if is_static(length) else None for length in lengths]
        value = Value.of(self.ctx.tape.new_input(shape, start.dtype, "carried")).unpermute(order)
        return replace(value, image=start.image or known.image_order is not None)

    def learn(self, entry: ir.GraphValue, end: Value) -> bool:
        """Whether the body's result shows that it should have been built otherwise."""
        known, taken = self.carrying[entry], self.values[entry]
        changed = {
            axis
            for axis, (before, after) in enumerate(zip(taken.shape, end.shape, strict=True))
            if is_static(before) and before != after and not (entry.shape and not is_static(after))
        }
        turns = end.image and not taken.image and end.order != taken.order
        known.free_axes |= changed
        known.image_order = end.order if turns else known.image_order
        return bool(changed) or turns

    def model(self, name: str, entries: list[KerasTensor], results: list[Value]) -> tuple[Model, list[Value]]:
        """The open body as a model, and the outer tensors that it takes after its `entries`."""
        tape = self.ctx.tape
        assert tape.region
        tensors = [tape.inside(self.ctx.tensor(value)) for value in results]
        read = {
            id(x) for x in [*tensors, *(x for step in needed_steps(tape.region.steps, tensors) for x in step.inputs)]
        }
        taken = [pair for pair in tape.region.taken.values() if id(pair[1]) in read]
        outputs = {tape.names.take(f"{name}_result"): tensor for tensor in tensors}
        model = assemble([*entries, *(inner for _, inner in taken)], tape.region.steps, outputs, tape.names, name)
        return model, [Value.of(outer) for outer, _ in taken]


def _check_alike(one: Value, other: Value, subject: str) -> None:
    if (one.rank, one.dtype) != (other.rank, other.dtype):
        raise UnsupportedError(f"{subject} {one.dtype} with {one.rank} axes, and {other.dtype} with {other.rank}.")


def _joins(body: Graph, starts: list[Value]) -> dict[int, Node]:
    """By position, the carried tensors that the body only appends rows to, each with the `cat` that does."""
    nodes, results, found = body.live_nodes(), list(body.outputs.values()), {}
    read = [value for node in nodes for value in node.reads()] + results
    for place, entry in enumerate(body.inputs.values()):
        for node in (node for node in nodes if node.type == "cat" and node.outputs == [results[place + 1]]):
            parts, is_alone = node.arguments["tensors"], read.count(entry) == read.count(node.outputs[0]) == 1
            is_alike = node.outputs[0].dtype in ("", starts[place].dtype) and parts[-1].dtype == node.outputs[0].dtype
            if len(parts) == 2 and parts[0] is entry and is_alone and is_alike and not node.arguments.get("dim"):
                found[place] = node
    return found

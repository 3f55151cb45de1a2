"""A spec with its blocks expanded: a flat list of calls, which PyTorch runs and the builder builds."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from transplant.nested import leaves, map_leaves
from transplant.registry import Form


@dataclass(frozen=True)
class Ref:
    """A tensor of the graph."""

    id: int


@dataclass(frozen=True)
class Expression:
    """A number, or a list of numbers, computed from tensors' shapes."""

    refs: tuple[Ref, ...]
    evaluate: Callable[[Callable[[Ref], Any]], Any]  # given a way to look up anything with a `shape`


@dataclass(eq=False)
class Node:
    form: Form
    name: str | None  # the prefix of its tensors in the checkpoint
    label: str  # the name, or one made up from the type
    where: str  # file and line
    arguments: dict[str, Any]  # for the build function
    module_arguments: dict[str, Any] = field(default_factory=dict)  # for the PyTorch constructor alone
    outputs: list[Ref] = field(default_factory=list)

    @property
    def title(self) -> str:
        return f"{self.where}: {self.label} ({self.form.name})"

    @property
    def is_discrete(self) -> bool:
        rule = self.form.mapping.discrete
        return bool(rule(self.arguments) if callable(rule) else rule)

    def reads(self) -> Iterator[Ref]:
        yield from leaves(self.arguments, Ref)
        for expression in leaves(self.arguments, Expression):
            yield from expression.refs

    def resolve(self, look_up: Callable[[Ref], Any]) -> dict[str, Any]:
        """The arguments, with tensors looked up and expressions computed."""

        def computed(thing: Any) -> Any:
            if isinstance(thing, Expression):
                return thing.evaluate(look_up)
            if not isinstance(thing, list):
                return thing
            # x.shape[2:] inside a list stands for its items.
            items = [(computed(item), isinstance(item, Expression)) for item in thing]
            return [part for item, spread in items for part in (item if spread and type(item) is list else [item])]

        return map_leaves({name: computed(it) for name, it in self.arguments.items()}, Ref, look_up)


@dataclass
class Graph:
    inputs: dict[str, Ref]
    nodes: list[Node]
    outputs: dict[str, Ref]

    def live_nodes(self) -> list[Node]:
        """The nodes that some output depends on."""
        needed, live = set(self.outputs.values()), []
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs):
                needed.update(node.reads())
                live.append(node)
        return live[::-1]

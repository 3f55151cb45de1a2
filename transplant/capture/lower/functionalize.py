"""Turns writes in place into operators that give new tensors, for the usual views. It needs no second trace.

A write through a view is carried back to the tensor that owns the memory, and later readers take their views anew.
"""

import contextlib
import copy
import operator
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from transplant._support.torch_private import OpOverload, memory_of, name_of, schema_of

aten = torch.ops.aten
Step = tuple[OpOverload, tuple[object, ...]]


class _Unusual(Exception):
    """PyTorch's own trace will have to do it."""


def functionalize_writes(program: ExportedProgram) -> bool:
    """Whether it could be done. If not, the program is as it was."""
    graph = copy.deepcopy(program.graph)
    with contextlib.suppress(_Unusual):
        _Unwriting(graph).run()
        replace_graph(program, graph)
        return True
    return False


def replace_graph(program: ExportedProgram, graph: fx.Graph) -> None:
    program.graph_module.graph = graph
    for described, node in zip(program.graph_signature.output_specs, graph.output_node().args[0], strict=True):
        described.arg.name = node.name


class _Unwriting:
    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self.parent: dict[fx.Node, fx.Node] = {}  # of each view
        self.owner: dict[fx.Node, fx.Node] = {}
        self.current: dict[fx.Node, dict[fx.Node, fx.Node]] = {}  # by owner: what holds its views' numbers now
        self.same_as: dict[fx.Node, fx.Node] = {}  # the result of a write is the tensor that was written

    def run(self) -> None:
        for node in list(self.graph.nodes):
            first = node.args[0] if node.args and isinstance(node.args[0], fx.Node) else None
            first = self.same_as.get(first, first)
            with self.graph.inserting_before(node):
                if "sym_size" not in str(node.target):
                    node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), self.read)
            if _is_write(node):
                if first is None:  # It writes to its `out` argument, or to a list of tensors.
                    raise _Unusual
                node.target, self.same_as[node] = _plain_twin(node), first
                with self.graph.inserting_before(node.next):
                    self.write(first, node)
            elif first and _memory(node) is not None and _memory(node) == _memory(first) and self.is_view(node, first):
                self.parent[node], self.owner[node] = first, self.owner[first]
                self.current[self.owner[node]][node] = node
                node.target = _plain_twin(node) if getattr(schema_of(node.target), "is_mutable", False) else node.target
            else:
                self.owner[node], self.current[node] = node, {node: node}

    def is_view(self, node: fx.Node, first: fx.Node) -> bool:
        """One of several results is a view only where its operator makes views."""
        return node.target is not operator.getitem or first in self.parent

    def read(self, node: fx.Node) -> fx.Node:
        node = self.same_as.get(node, node)
        current = self.current[self.owner[node]]
        if node not in current:
            current[node] = self.add(node, node.target, (self.read(self.parent[node]), *node.args[1:]), node.kwargs)
        return current[node]

    def write(self, view: fx.Node, numbers: fx.Node) -> None:
        written = {view: numbers}
        while view in self.parent:
            whole = self.parent[self.parent[view]] if view.target is operator.getitem else self.parent[view]
            if step := _undoing(view, self.parent[view], self.read(whole), numbers):
                numbers = self.add(whole, *step, {}, like=numbers)
            written[view := whole] = numbers
        self.current[view] = written

    def add(self, shaped: fx.Node, target: Any, args: Any, kwargs: Any, like: fx.Node | None = None) -> fx.Node:
        node = self.graph.call_function(target, args, kwargs)
        node.meta = {**(like or shaped).meta, "val": shaped.meta["val"]}
        node.meta.pop("unbacked_bindings", None)
        return node


def _memory(node: fx.Node) -> int | None:
    """Of its result, or of the first of them."""
    example = node.meta.get("val")
    example = example[0] if isinstance(example, list | tuple) and example else example
    return memory_of(example) if isinstance(example, torch.Tensor) else None


def _is_write(node: fx.Node) -> bool:
    schema = schema_of(node.target)
    is_view = schema and (torch.Tag.inplace_view in node.target.tags or ("dropout" in schema.name and not node.args[2]))
    return bool(schema and schema.is_mutable and not is_view)


def _plain_twin(node: fx.Node) -> OpOverload:
    schema, name = schema_of(node.target), name_of(node.target).removeprefix("aten::")
    name = name.replace("__i", "__") if name.endswith("__") else name.removesuffix("_")
    twin = getattr(getattr(aten, name, None), schema.overload_name or "default", None)
    tensors = [x.meta["val"] for x in node.all_input_nodes if torch.is_tensor(x.meta.get("val"))]
    widens = any(torch.promote_types(x.dtype, tensors[0].dtype) != tensors[0].dtype for x in tensors)
    if twin is None or schema_of(twin).is_mutable or (widens and name not in _KEEPING_THE_DTYPE):
        raise _Unusual
    if [argument.name for argument in schema_of(twin).arguments] != [argument.name for argument in schema.arguments]:
        raise _Unusual
    return twin


_KEEPING_THE_DTYPE = ("copy", "fill", "index_put", "masked_fill", "scatter", "scatter_add", "index_add", "index_fill")


def _undoing(view: fx.Node, parent: fx.Node, whole: fx.Node, numbers: fx.Node) -> Step | None:
    """The operator that gives the whole tensor with these numbers in the view's place. None if they are the whole."""
    source = parent if view.target is operator.getitem else view
    name, rest = name_of(source.target).removeprefix("aten::"), source.args[1:]
    if source.kwargs and name not in _WHOLE:
        raise _Unusual
    if name in _WHOLE:
        return None
    if name in ("select", "slice", "diagonal"):
        return getattr(aten, f"{name}_scatter").default, (whole, numbers, *rest)
    if name in ("transpose", "t"):
        return view.target, (numbers, *rest)
    if name == "permute":
        return view.target, (numbers, sorted(range(len(rest[0])), key=lambda axis: rest[0][axis] % len(rest[0])))
    if name == "unsqueeze":
        return aten.select.int, (numbers, *rest, 0)
    if name in _RESHAPES and view.meta["val"].dtype == whole.meta["val"].dtype:
        return aten.reshape_as.default, (numbers, whole)
    if name == "unbind":
        return aten.select_scatter.default, (whole, numbers, *(rest or [0]), view.args[1])
    raise _Unusual


_WHOLE = ("alias", "detach", "contiguous", "to", "type_as", "dropout", "feature_dropout", "lift_fresh")


_RESHAPES = ("view", "reshape", "flatten", "unflatten", "squeeze", "view_as", "reshape_as")

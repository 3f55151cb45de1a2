"""Replaces in-place writes by out-of-place operators, by editing the FX graph directly.

PyTorch's own functionalization needs a second trace, which is slow. This pass handles the usual views without one, and
leaves the graph to PyTorch if it meets anything else.

A write to a view is carried back, one view at a time, to the *base*: the tensor that owns the memory. Later readers
then take their views again from the new value of the base.

    row = select(x, 0, 1)            row = select(x, 0, 1)
    relu_(row)                 ->    new_row = relu(row)
                                     new_x = select_scatter(x, new_row, 0, 1)
    y = t(x)                         y = t(new_x)
"""

import copy
import operator
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import fx
from torch.export import ExportedProgram

from transplant._support.torch_private import OpOverload, name_of, schema_of, storage_id
from transplant.capture.lower.fx_nodes import first_argument, is_size_query, promotes_first_tensor, replace_graph

aten = torch.ops.aten

# Where these share their input's memory at all, they show the same elements in the same positions.
_IDENTITY_VIEWS = ("alias", "detach", "contiguous", "to", "type_as", "dropout", "feature_dropout", "lift_fresh")
_RESHAPING_VIEWS = ("view", "reshape", "flatten", "unflatten", "squeeze", "view_as", "reshape_as")
# Even out of place, these keep the dtype of their first tensor, whatever the dtypes of their indices, masks or sources.
_NON_PROMOTING = ("copy", "fill", "index_put", "masked_fill", "scatter", "scatter_add", "index_add", "index_fill")
_IN_PLACE_DROPOUTS = (
    aten.dropout_.default,
    aten.feature_dropout_.default,
    aten.alpha_dropout_.default,
    aten.feature_alpha_dropout_.default,
)


class _UnsupportedWrite(Exception):
    """The graph has a write or a view that this pass does not handle, so PyTorch must functionalize it."""


def functionalize_writes(program: ExportedProgram) -> bool:
    """Removes the program's in-place writes. Returns False, and leaves the program unchanged, if it cannot."""
    graph = copy.deepcopy(program.graph)
    try:
        _Functionalizer(graph).run()
    except _UnsupportedWrite:
        return False
    replace_graph(program, graph)
    return True


class _Functionalizer:
    """Rewrites one graph in a single forward walk, while it tracks which nodes are views of which.

    Attributes:
        parent: Maps each view to the tensor that it was taken from.
        base: Maps each node to the node that owns its memory. That is the node itself, unless it is a view.
        current: For each base, maps the base and its views to the nodes that hold their values now. A write removes the
            views that it has not updated, so that the next read takes them again.
        written_tensor: Maps each write to the tensor that it has changed. In the original graph, the result of
            `relu_(x)` is `x` itself, so later writes to `x` must show in it too.
    """

    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self.parent: dict[fx.Node, fx.Node] = {}
        self.base: dict[fx.Node, fx.Node] = {}
        self.current: dict[fx.Node, dict[fx.Node, fx.Node]] = {}
        self.written_tensor: dict[fx.Node, fx.Node] = {}

    def run(self) -> None:
        """Makes each node read current values, and then records it as a write, a view or a new tensor."""
        for node in list(self.graph.nodes):
            source = first_argument(node)
            source = self.written_tensor.get(source, source)
            if not is_size_query(node):
                with self.graph.inserting_before(node):
                    node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), self._current_value)
            if _writes_values(node):
                if source is None:  # It writes to its `out` argument, or to a list of tensors.
                    raise _UnsupportedWrite
                node.target = _out_of_place_variant(node)
                self.written_tensor[node] = source
                with self.graph.inserting_before(node.next):
                    self._write_back(source, node)
            elif source is not None and self._is_view_of(node, source):
                self.parent[node] = source
                self.base[node] = self.base[source]
                self.current[self.base[node]][node] = node
                schema = schema_of(node.target)
                if schema and schema.is_mutable:  # It changes only the shape or the strides, as `unsqueeze_` does.
                    node.target = _out_of_place_variant(node)
            else:
                self.base[node] = node
                self.current[node] = {node: node}

    def _is_view_of(self, node: fx.Node, source: fx.Node) -> bool:
        """Whether the node's result is a view of `source`, its first argument."""
        memory = _memory_of_result(node)
        if memory is None or memory != _memory_of_result(source):
            return False
        # An item of a list of results is a view only if the list consists of views, as that of `unbind` does.
        return node.target is not operator.getitem or source in self.parent

    def _current_value(self, node: fx.Node) -> fx.Node:
        """Returns the node that holds this tensor's values after all writes so far. An outdated view is taken again."""
        node = self.written_tensor.get(node, node)
        current = self.current[self.base[node]]
        if node not in current:
            args = (self._current_value(self.parent[node]), *node.args[1:])
            current[node] = self._add_node(node.target, args, node.kwargs, shaped_like=node, located_like=node)
        return current[node]

    def _write_back(self, tensor: fx.Node, new_value: fx.Node) -> None:
        """Records that `tensor` now holds `new_value`, and adds the nodes that carry the change back to its base."""
        updated = {tensor: new_value}
        while tensor in self.parent:
            view = tensor
            # An item of `unbind` has the list as its parent, and the viewed tensor is one level further up.
            view_call = self.parent[view] if view.target is operator.getitem else view
            tensor = self.parent[view_call]
            inverse = _inverse_of_view(view, view_call, self._current_value(tensor), new_value)
            if inverse is not None:
                new_value = self._add_node(inverse.target, inverse.args, {}, shaped_like=tensor, located_like=new_value)
            updated[tensor] = new_value
        self.current[tensor] = updated

    def _add_node(
        self,
        target: Callable[..., object],
        args: tuple[object, ...],
        kwargs: Mapping[str, object],
        shaped_like: fx.Node,
        located_like: fx.Node,
    ) -> fx.Node:
        """Inserts a call with the example result of `shaped_like`, and the module and source line of `located_like`."""
        node = self.graph.call_function(target, args, kwargs)
        node.meta = {**located_like.meta, "val": shaped_like.meta["val"]}
        node.meta.pop("unbacked_bindings", None)  # Only the original node defines its data-dependent sizes.
        return node


def _memory_of_result(node: fx.Node) -> int | None:
    """Identifies the memory of the node's result, or of the first of several. Returns None if that is no tensor."""
    example = node.meta.get("val")
    if isinstance(example, list | tuple) and example:
        example = example[0]
    return storage_id(example) if isinstance(example, torch.Tensor) else None


def _writes_values(node: fx.Node) -> bool:
    """Whether the node changes a tensor's values in place. `unsqueeze_` and an eval-mode `dropout_` do not."""
    schema = schema_of(node.target)
    if not schema or not schema.is_mutable or torch.Tag.inplace_view in node.target.tags:
        return False
    if node.target in _IN_PLACE_DROPOUTS:
        is_training = node.args[2]
        return bool(is_training)
    return True


def _out_of_place_variant(node: fx.Node) -> OpOverload:
    """Returns the out-of-place overload for an in-place call: `add.Tensor` for `add_.Tensor`, `__or__` for `__ior__`.

    Raises:
        _UnsupportedWrite: There is none with the same parameters, or its result would have another dtype.
    """
    schema = schema_of(node.target)
    name = schema.name.removeprefix("aten::")
    name = name.replace("__i", "__") if name.endswith("__") else name.removesuffix("_")
    variant = getattr(getattr(aten, name, None), schema.overload_name or "default", None)
    if variant is None or schema_of(variant).is_mutable:
        raise _UnsupportedWrite
    if promotes_first_tensor(node) and name not in _NON_PROMOTING:
        raise _UnsupportedWrite
    if [argument.name for argument in schema_of(variant).arguments] != [argument.name for argument in schema.arguments]:
        raise _UnsupportedWrite
    return variant


class _InverseView(NamedTuple):
    """A call that computes the new value of a tensor from the new value of one of its views."""

    target: OpOverload
    args: tuple[object, ...]


def _inverse_of_view(view: fx.Node, view_call: fx.Node, parent: fx.Node, new_value: fx.Node) -> _InverseView | None:
    """Returns the call that gives `parent` with `new_value` in place of the elements that the view shows.

    Args:
        view: The view that was written to.
        view_call: The operator call that has made the view. It is `view` itself, unless `view` is an item of its list.
        parent: The value, before the write, of the tensor that the view was taken from.
        new_value: The value of the view after the write.

    Returns:
        None if the view shows the whole parent unchanged, so that `new_value` is already the parent's new value.

    Raises:
        _UnsupportedWrite: The view has no inverse here.
    """
    name = name_of(view_call.target).removeprefix("aten::")
    view_args = view_call.args[1:]
    if name in _IDENTITY_VIEWS:
        return None
    if view_call.kwargs:
        raise _UnsupportedWrite
    if name in ("select", "slice", "diagonal"):
        return _InverseView(getattr(aten, f"{name}_scatter").default, (parent, new_value, *view_args))
    if name in ("transpose", "t"):  # Each is its own inverse.
        return _InverseView(view.target, (new_value, *view_args))
    if name == "permute":
        order = view_args[0]
        inverse_order = sorted(range(len(order)), key=lambda axis: order[axis] % len(order))
        return _InverseView(view.target, (new_value, inverse_order))
    if name == "unsqueeze":
        return _InverseView(aten.select.int, (new_value, *view_args, 0))
    if name in _RESHAPING_VIEWS and view.meta["val"].dtype == parent.meta["val"].dtype:
        return _InverseView(aten.reshape_as.default, (new_value, parent))
    if name == "unbind":
        axis = view_args[0] if view_args else 0
        return _InverseView(aten.select_scatter.default, (parent, new_value, axis, view.args[1]))
    raise _UnsupportedWrite

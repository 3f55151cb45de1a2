"""Rids an exported graph of in-place writes and unmapped operators, by PyTorch's own decompositions."""

import functools
import operator
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from transplant import registry
from transplant._support import torch_private
from transplant._support.torch_private import OpOverload, schema_of
from transplant._support.trees import as_list
from transplant.capture import locations
from transplant.capture.lower.functionalize import replace_graph
from transplant.capture.trace.export import export_adjusted
from transplant.errors import UnsupportedError, first_line
from transplant.reference import draws

_GRAD_BLOCK = "python::wrap_with_set_grad_enabled"
DROPOUTS = ("aten::dropout", "aten::feature_dropout", "aten::alpha_dropout")


def name_of(node: fx.Node) -> str:
    """The operator's name, as its out-of-place twin has it."""
    name = schema_of(node.target).name if schema_of(node.target) else f"python::{node.target.__name__}"
    return name.removesuffix("_") if not name.endswith("__") else name


def tangled_writes(graph: fx.Graph) -> set[fx.Node]:
    """The tensors whose memory is written in a way that reading `relu_` as `relu` would get wrong.

    Export already makes later readers of a written tensor read the write's result, but not those of its views.
    """
    position = {node: index for index, node in enumerate(graph.nodes)}
    sharing: dict[Any, list[Any]] = defaultdict(list)
    root, tangled = dict[Any, Any](), set()
    for node in graph.nodes:
        schema = schema_of(node.target)
        first = node.args[0] if node.args and isinstance(node.args[0], torch.fx.Node) else None
        aliases = schema and schema.arguments and (schema.arguments[0].alias_info or name_of(node) in DROPOUTS)
        root[node] = root[first] if first and (aliases or node.target is operator.getitem) else node
        if schema and schema.is_mutable and name_of(node) not in (*DROPOUTS, "aten::detach"):
            readers = (user for earlier in sharing[root[node]] for user in earlier.users)
            stale = any(position[user] > position[node] and "sym_size" not in str(user.target) for user in readers)
            if stale or not _has_plain_twin(node):
                tangled.add(root[node])
        sharing[root[node]].append(node)
    return {node for base in tangled for node in sharing[base]}


def _has_plain_twin(node: fx.Node) -> bool:
    written = [
        argument.alias_info is not None and argument.alias_info.is_write
        for argument in schema_of(node.target).arguments
    ]
    tensors = [source.meta["val"] for source in node.all_input_nodes if torch.is_tensor(source.meta.get("val"))]
    if any(written[1:]) or not tensors or not torch.is_tensor(node.meta.get("val")):
        return False
    widens = any(torch.promote_types(tensor.dtype, tensors[0].dtype) != tensors[0].dtype for tensor in tensors)
    return not widens and name_of(node) != schema_of(node.target).name


def refuse_own_control_flow(program: ExportedProgram) -> None:
    """`torch.cond` and its kin are captured like Python's own branches and loops. So is an uncertain `squeeze`."""
    for node in program.graph.nodes:
        if node.op != "call_function":
            continue
        if _is_uncertain_squeeze(node) or node.target in torch_private.control_flow():
            raise UnsupportedError(f"The model branches on a tensor's values, at {locations.of_node(node)}.")


def _is_uncertain_squeeze(node: fx.Node) -> bool:
    shape = node.args[0].meta["val"].shape if name_of(node) == "aten::squeeze" else ()
    named = [shape[axis] for axis in as_list(node.args[1])] if shape and node.args[1:] else shape
    return any(isinstance(n, torch.SymInt) and torch_private.is_from_values(n.node.expr) for n in named)


def inline_no_grad(program: ExportedProgram) -> None:
    """Export puts what runs under `no_grad` into a graph of its own. It comes back in, with its results detached."""
    graph = program.graph
    while blocks := [node for node in graph.nodes if node.op == "call_function" and name_of(node) == _GRAD_BLOCK]:
        for block in blocks:
            is_enabled, body, *operands = block.args
            inner = operator.attrgetter(body.target)(program.graph_module).graph
            entries = dict(zip((node for node in inner.nodes if node.op == "placeholder"), operands, strict=True))
            with graph.inserting_before(block):
                results = as_list(graph.graph_copy(inner, entries))
                for copied in (copied for node, copied in entries.items() if node.op == "get_attr"):
                    copied.target = f"{body.target}.{copied.target}"
                for reader in list(block.users):
                    result = results[reader.args[1]]
                    reader.replace_all_uses_with(result if is_enabled else _detached(graph, result))
                    graph.erase_node(reader)
            graph.erase_node(block)
            graph.erase_node(body)
        replace_graph(program, graph)


def decompose(program: ExportedProgram, rejected: Collection[OpOverload] | None) -> ExportedProgram:
    """The functional graph. With `rejected`, those overloads and every unmapped operator are decomposed too."""
    _protect(program)
    program.example_inputs = None  # with them, every condition on the sizes would be traced too
    tables = [{}] if rejected is None else [_table(rejected, every=True), _table(rejected, every=False)]
    for table in tables:
        try:
            with export_adjusted():
                return program.run_decompositions(table)
        except Exception as problem:
            failure = problem
    raise UnsupportedError(f"PyTorch cannot make the captured graph functional: {first_line(failure)}")


def _protect(program: ExportedProgram) -> None:
    """Retracing would erase dropout, which fine-tuning needs."""
    graph, tangled = program.graph, tangled_writes(program.graph)
    for node in list(graph.nodes):
        if node.op != "call_function":
            continue
        if name_of(node) in DROPOUTS and node not in tangled and node.args[1] and not node.args[2]:
            node.args, node.target = (*node.args[:2], name_of(node)), torch.ops.transplant.dropout.default
    program.graph_module.recompile()


def _detached(graph: fx.Graph, node: fx.Node) -> fx.Node:
    if not torch.is_tensor(node.meta.get("val")):
        return node
    detached = graph.call_function(torch.ops.aten.detach.default, (node,))
    detached.meta = dict(node.meta)
    return detached


@functools.cache
def _default_table() -> dict[OpOverload, object]:
    with export_adjusted():
        return dict(torch.export.default_decompositions().materialize())


def _table(rejected: Collection[OpOverload], every: bool) -> dict[OpOverload, object]:
    known = {**(torch_private.decomposition_table if every else {}), **_default_table()}
    known |= {op: functools.partial(draws.composed, op) for op in draws.operators()}
    mapped = registry.operators()
    return {
        op: rule
        for op, rule in known.items()
        if schema_of(op)
        and not schema_of(op).is_mutable
        and (op in rejected or schema_of(op).name not in mapped)
        and schema_of(op).name not in _NEVER_DECOMPOSED
    }


_NEVER_DECOMPOSED = (
    "aten::sym_numel",
    "aten::sym_size",
    "aten::_local_scalar_dense",
    "aten::_scaled_dot_product_flash_attention_for_cpu",  # its decomposition gives another second result
)

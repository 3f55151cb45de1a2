"""Small helpers for the FX graph of an exported program, which the lowering steps share.

Export stores an example of each node's result in `node.meta["val"]`. It is a fake tensor, a symbolic number, or a list
of them.
"""

import torch
from torch import fx
from torch.export import ExportedProgram

from transplant._support.torch_private import schema_of

_SIZE_QUERIES = (torch.ops.aten.sym_size, torch.ops.aten.sym_size.default, torch.ops.aten.sym_size.int)


def operator_name(node: fx.Node) -> str:
    """Returns the qualified name of the operator that a node calls, without the overload and the in-place suffix.

    Both `aten.add.Tensor` and `aten.add_.Scalar` give "aten::add". A Python function gives a name such as
    "python::getitem".
    """
    schema = schema_of(node.target)
    name: str = schema.name if schema else f"python::{node.target.__name__}"
    return name if name.endswith("__") else name.removesuffix("_")


def first_argument(node: fx.Node) -> fx.Node | None:
    """Returns the node's first argument if that is a node, and None if it is a list, a constant or missing."""
    return node.args[0] if node.args and isinstance(node.args[0], fx.Node) else None


def is_size_query(node: fx.Node) -> bool:
    """Whether the node reads only the size of a tensor, so that a write to the tensor's values does not affect it."""
    return node.target in _SIZE_QUERIES


def tensor_inputs(node: fx.Node) -> list[torch.Tensor]:
    """Returns the example of each distinct tensor that the node reads, in the order of its arguments."""
    examples = (source.meta.get("val") for source in node.all_input_nodes)
    return [example for example in examples if torch.is_tensor(example)]


def promotes_first_tensor(node: fx.Node) -> bool:
    """Whether type promotion with one of the node's other tensors would change the dtype of its first tensor."""
    dtypes = [tensor.dtype for tensor in tensor_inputs(node)]
    return any(torch.promote_types(dtype, dtypes[0]) != dtypes[0] for dtype in dtypes)


def replace_graph(program: ExportedProgram, graph: fx.Graph) -> None:
    """Installs a new or edited graph in the program, and updates the names of the outputs in its signature."""
    program.graph_module.graph = graph
    for output_spec, node in zip(program.graph_signature.output_specs, graph.output_node().args[0], strict=True):
        output_spec.arg.name = node.name

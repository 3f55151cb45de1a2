"""Finding and removing in-place writes in an FX graph."""

from types import SimpleNamespace

import pytest
import torch
from torch import fx

from transplant._support.torch_private import schema_of
from transplant.capture.lower.decomposition import find_aliased_mutations
from transplant.capture.lower.functionalize import functionalize_writes

pytestmark = pytest.mark.unit
aten = torch.ops.aten
EXAMPLE = torch.arange(24.0).reshape(2, 3, 4) - 10


class RecordExamples(fx.Interpreter):
    def run_node(self, node):
        node.meta["val"] = super().run_node(node)
        return node.meta["val"]


def program_of(function):
    """The parts of an exported program that these passes use. Real tensors serve as the examples, which is quicker."""
    module = fx.symbolic_trace(lambda x: (function(aten.clone.default(x)),))
    RecordExamples(module).run(EXAMPLE)
    signature = SimpleNamespace(output_specs=[SimpleNamespace(arg=SimpleNamespace())])
    return SimpleNamespace(graph=module.graph, graph_module=module, graph_signature=signature)


def writing_through(view):
    def function(x):
        earlier_view = aten.select.int(x, 0, 1)
        aten.mul_.Tensor(view(x), 3)
        return aten.add.Tensor(x, earlier_view)

    return function


VIEWS = {
    "select": lambda x: aten.select.int(x, 1, 2),
    "slice of a transpose": lambda x: aten.slice.Tensor(aten.transpose.int(x, 0, 2), 0, 1, 3),
    "slice of a permute": lambda x: aten.slice.Tensor(aten.permute.default(x, [-1, 0, 1]), 0, 1, 3),
    "slice of a reshape": lambda x: aten.slice.Tensor(aten.view.default(x, [-1]), 0, 5, 17),
    "unsqueeze of an alias": lambda x: aten.unsqueeze.default(aten.alias.default(x), 1),
    "diagonal": lambda x: aten.diagonal.default(x, 0, 1, 2),
    "unbind": lambda x: aten.unbind.int(x, 2)[1],
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_write_reaches_the_base_and_its_other_views(name):
    function = writing_through(VIEWS[name])
    program = program_of(function)
    assert find_aliased_mutations(program.graph)
    assert functionalize_writes(program)
    schemas = [schema_of(node.target) for node in program.graph_module.graph.nodes]
    assert not any(schema.is_mutable for schema in schemas if schema)
    assert torch.equal(program.graph_module(EXAMPLE)[0], function(EXAMPLE.clone()))


@pytest.mark.parametrize(
    "function",
    [
        writing_through(lambda x: aten.unfold.default(x, 2, 2, 2)),
        lambda x: aten.add_.Tensor(x, aten.to.dtype(x, torch.float64)),
        lambda x: aten.sin.out(x, out=aten.clone.default(x)),
    ],
    ids=["unknown view", "promotion", "out"],
)
def test_other_writes_are_left_to_pytorch(function):
    program = program_of(function)
    before = program.graph_module.code
    assert find_aliased_mutations(program.graph)
    assert not functionalize_writes(program)
    assert program.graph_module.code == before


def test_a_write_that_later_nodes_read_directly_needs_no_rewrite():
    def function(x):
        written = aten.relu_.default(x)
        return aten.mul.Tensor(written, aten.sym_size.int(x, 0))

    assert not find_aliased_mutations(program_of(function).graph)

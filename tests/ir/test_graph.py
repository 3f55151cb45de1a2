"""What capture puts into the graph."""

import sympy
import torch
from helpers.conversion_checks import Net
from torch import nn

import transplant


def test_a_captured_graph_keeps_shapes_modules_and_lines():
    inner = Net(lambda m, x: m.conv(x).sin(), conv=nn.Conv1d(3, 4, 3))
    model = Net(lambda m, x: m.inner(x).flatten(1), inner=inner)
    graph = transplant.convert(model, (torch.randn(2, 3, 9),), shapes=[("n", 3, "t")])._validator.plan.program.graph
    n, t = sympy.symbols("n t", integer=True)
    assert [(node.type, [scope.path for scope in node.scopes], node.outputs[0].shape) for node in graph.nodes] == [
        ("Conv1d", ["inner", "inner.conv"], [n, 4, t - 2]),
        ("sin", ["inner"], [n, 4, t - 2]),
        ("flatten", [], [n, 4 * t - 8]),
    ]
    assert all("conversion_checks.py:" in node.where and node.outputs[0].dtype == "float32" for node in graph.nodes)

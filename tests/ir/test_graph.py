"""The one graph: what capture puts into it, its sizes, and its text."""

import math
import types

import sympy
import torch
from helpers.conversion_checks import Net
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import transplant
from transplant import registry
from transplant.ir import Graph, GraphValue, Node, sizes
from transplant.ir.text import to_text
from transplant.spec.expressions import parse_expression


def test_a_captured_graph_keeps_shapes_modules_and_lines():
    inner = Net(lambda m, x: m.conv(x).sin(), conv=nn.Conv1d(3, 4, 3))
    model = Net(lambda m, x: m.inner(x).flatten(1), inner=inner)
    graph = transplant.convert(model, (torch.randn(2, 3, 9),), shapes=[("n", 3, "t")])._verifier.plan.program.graph
    n, t = sympy.symbols("n t", integer=True)
    assert [(node.type, [scope.path for scope in node.scopes], node.outputs[0].shape) for node in graph.nodes] == [
        ("Conv1d", ["inner", "inner.conv"], [n, 4, t - 2]),
        ("sin", ["inner"], [n, 4, t - 2]),
        ("flatten", [], [n, 4 * t - 8]),
    ]
    assert all("conversion_checks.py:" in node.where and node.outputs[0].dtype == "float32" for node in graph.nodes)


ATOMS = st.sampled_from(["size(0)", "x.size(1)", "x.shape[-1]", "x.numel()", "width", "2", "7", "0.1", "1.5", "-3"])
TEXTS = st.recursive(
    ATOMS,
    lambda part: (
        st.builds("({} {} {})".format, part, st.sampled_from(["+", "-", "*", "/", "//", "%"]), part)
        | st.builds(
            str.format, st.sampled_from(["int({})", "ceil({})", "round({})", "-{}", "max({}, 4)", "abs({})"]), part
        )
    ),
)


@given(st.lists(TEXTS, min_size=20, max_size=20))
def test_a_size_is_what_python_computes_also_after_it_is_written_again(texts):
    x, tensor = GraphValue(), torch.empty(5, 11, 3)
    names = {"x": tensor, "size": tensor.size, "width": 11, "ceil": math.ceil}
    for text in texts:
        try:
            expected = eval(text, names)
        except ZeroDivisionError:
            continue
        for _ in range(2):
            size = parse_expression(text, lambda name: x, x, {"width": (x, 1)})
            assert size.evaluate(lambda value: types.SimpleNamespace(shape=tensor.shape)) == expected, text
            text = sizes.text_of(size, lambda value: "x")


def test_the_text_shows_bodies_and_state():
    inner, memory, result = GraphValue("float32", [2]), GraphValue("float32", [2]), GraphValue("float32", [2])
    body = Graph({"item": inner}, [], {"same": inner}, "step")
    node = Node(registry.find("neg"), {"input": memory}, [result], where="net.py:3", label="flip", bodies=[body])
    assert to_text(Graph({"memory": memory}, [node], {"y": result}, state={"memory": "y"})).splitlines() == [
        "forward(memory: float32[2]):",
        "  v0: float32[2] = neg(input=memory)  # flip, net.py:3",
        "    step(item: float32[2]):",
        "      return same=item",
        "  next memory = v0",
        "  return y=v0",
    ]

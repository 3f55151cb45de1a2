"""The text of a graph, as dumps show it."""

import pytest

from transplant import registry
from transplant.ir import Graph, GraphValue, Node
from transplant.ir.text import to_text

pytestmark = pytest.mark.unit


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

"""Spec in, spec out: a config is expanded to a graph, folded again, and must expand to the same graph."""

import re
from dataclasses import replace

import pytest

from transplant.ir.text import to_text
from transplant.spec.digest import architecture_digest
from transplant.spec.expand import expand
from transplant.spec.folding import Folding
from transplant.spec.model import Output
from transplant.spec.output_selection import keep_outputs
from transplant.spec.parse import parse_spec

pytestmark = pytest.mark.unit

UNITS = """
inputs: {x: {shape: [batch, 3, 8, 8]}}
blocks:
  Unit:
    params: {step: 1}
    layers:
      - {name: conv, type: Conv2d, stride: $step}
      - {name: act, type: ReLU}
      - {name: sum, type: add, inputs: [previous, x]}
layers:
  - {name: body.0, type: Unit, step: 2}
  - {name: body.$i, type: Unit, repeat: {i: 1..LAST}}
"""


def units(count):
    return parse_spec(UNITS.replace("LAST", str(count - 1)))


def refolded(spec):
    folding = Folding(expand(spec), {"batch"})
    outputs = {"output_0": Output(folding.outputs[0])}
    return parse_spec(replace(spec, blocks=folding.blocks, layers=folding.layers, outputs=outputs).to_yaml())


def calls(spec):
    """Return each node's type, name, constant arguments, and the positions of the nodes that it reads."""
    graph = expand(spec)
    makers = {value: index for index, node in enumerate(graph.nodes) for value in node.outputs}
    resolved = [node.resolve(lambda value: makers.get(value, "input")) for node in graph.nodes]
    return [(node.type, node.name, arguments) for node, arguments in zip(graph.nodes, resolved, strict=True)]


def test_repeated_modules_become_a_block_whose_differences_are_parameters():
    spec = refolded(units(5))
    assert spec.blocks["Unit"].params == {"stride": 1}
    assert [(layer.name, layer.arguments, layer.repeat) for layer in spec.layers[:2]] == [
        ("body.0", {"stride": 2}, None),
        ("body.$i", {}, {"i": "1..4"}),
    ]
    with_defaults = [(kind, name, {"stride": 1, **arguments}) for kind, name, arguments in calls(units(5))]
    assert [(kind, name, {"stride": 1, **arguments}) for kind, name, arguments in calls(spec)] == with_defaults


def test_a_block_that_saves_no_lines_is_not_made():
    spec = refolded(units(2))
    assert spec.blocks == {}
    assert calls(spec) == calls(units(2))
    assert [layer.inputs for layer in spec.layers[:3]] == [None, None, ["body.0.act", "x"]]


def test_branches_survive():
    spec = parse_spec("""
inputs: {x: {shape: [batch, 3]}}
layers:
  - {name: total, type: sum}
  - {name: is_positive, type: gt, other: 0}
  - {type: If, then: {layers: [{name: fc, type: Linear, inputs: [x]}]}, else: {outputs: [x]}}
""")
    before, after = (re.sub(r"spec:\d+", "", to_text(expand(one))) for one in (spec, refolded(spec)))
    assert "Linear" in before and after == before


def test_the_digest_follows_the_layers_but_not_the_inputs():
    spec = units(3)
    assert architecture_digest(spec) == "0d9006a1ad833400"  # Users' configs hold digests, so this must never change.
    assert architecture_digest(parse_spec(spec.to_yaml().replace("8, 8", "16, 16"))) == architecture_digest(spec)
    assert architecture_digest(units(4)) != architecture_digest(spec)


def test_a_blocks_result_becomes_an_output():
    spec = units(3)
    graph = expand(spec)
    keep_outputs(spec, graph, ("body.1",))
    assert list(spec.outputs) == ["body.1"]
    assert graph.live_nodes()[-1].label == "body.1.sum"
